//! Sorting. Each key becomes an unsigned number in the same order, with its index in the low bits: so no two are equal,
//! and an unstable sort that needs no memory gives the stable order.

use tefra_plan::{Access, Step, Ty};

use crate::element::with_register;
use crate::expr::{BLOCK, CompiledExpr};
use crate::kernel::{Kernel, Requirements, Worker, epilogue};
use crate::tile::{Tile, TileGrid};
use crate::transfer::RawMatrix;
use crate::view::View;

pub struct Sort {
    keys: View,
    descending: bool,
    /// A tile is one run of as many rows as fit a block.
    tiling: TileGrid,
}

trait Key: Copy {
    type Entry: Ord + Copy;

    fn entry(self, descending: bool, index: u32) -> Self::Entry;
    fn index(entry: Self::Entry) -> i32;
}

macro_rules! key {
    ($type:ty, $entry:ty, $rank:expr) => {
        impl Key for $type {
            type Entry = $entry;

            fn entry(self, descending: bool, index: u32) -> $entry {
                let rank = $rank(self);
                <$entry>::from(if descending { !rank } else { rank }) << 32 | <$entry>::from(index)
            }

            fn index(entry: $entry) -> i32 {
                entry as i32
            }
        }
    };
}

key!(u8, u64, u32::from);
key!(i32, u64, |key| key as u32 ^ 1 << 31);
key!(i64, u128, |key| key as u64 ^ 1 << 63);
key!(f32, u64, float_rank);

/// The two zeros are equal, as are all NaNs.
fn float_rank(key: f32) -> u32 {
    match key {
        _ if key.is_nan() => u32::MAX,
        _ if key < 0.0 => !key.to_bits(),
        _ => key.to_bits() | 1 << 31,
    }
}

impl Sort {
    pub fn new(step: &Step, keys: &Access, descending: bool, run: usize) -> (Self, CompiledExpr) {
        let whole = [step.axes[0], step.axes[1]];
        let run = run.min(whole[1]);
        let tiling = TileGrid { whole, tile: [(BLOCK / run).clamp(1, whole[0]), run] };
        (Self { keys: View::of(keys), descending, tiling }, epilogue(step, tiling.tile))
    }

    unsafe fn sort<K: Key>(&self, worker: &mut Worker<'_>, tile: Tile) {
        // A tile takes several blocks only if it has one row, so its blocks' elements come in row-major order.
        let blocks = || tile.pieces(1, BLOCK);
        let staging = worker.scratch;
        // SAFETY: the tiles partition the step, and the scratch memory holds a block of keys, then a tile of entries.
        unsafe {
            let entries = staging.add(BLOCK * size_of::<i64>()).cast::<K::Entry>();
            let entries = std::slice::from_raw_parts_mut(entries, tile.count());
            for (block, entries) in blocks().zip(entries.chunks_mut(BLOCK)) {
                self.keys.bind(worker.context).read(block, RawMatrix::rows(staging, block.size[1]));
                let keys = std::slice::from_raw_parts(staging.cast::<K>(), block.count());
                let indices = (block.start[1] as u32..block.end(1) as u32).cycle();
                for ((entry, key), index) in entries.iter_mut().zip(keys).zip(indices) {
                    *entry = key.entry(self.descending, index);
                }
            }
            entries.chunks_exact_mut(tile.size[1]).for_each(<[_]>::sort_unstable);
            for (block, entries) in blocks().zip(entries.chunks(BLOCK)) {
                for (at, &entry) in entries.iter().enumerate() {
                    *staging.cast::<i32>().add(at) = K::index(entry);
                }
                worker.expr.run(block, Some(RawMatrix::rows(staging, block.size[1])));
            }
        }
    }
}

impl Kernel for Sort {
    fn requirements(&self) -> Requirements {
        let TileGrid { whole, tile } = self.tiling;
        let entry = with_register!(Ty::from(self.keys.dtype), K => size_of::<<K as Key>::Entry>());
        let cycles = 4 * whole[0] * whole[1] * (tile[1].ilog2() as usize + 1);
        let scratch = BLOCK * size_of::<i64>() + tile[0] * tile[1] * entry;
        Requirements { tasks: self.tiling.count(), cycles, scratch }
    }

    unsafe fn run(&self, mut worker: Worker<'_>) {
        while let Some(task) = worker.tasks.next() {
            // SAFETY: the caller guarantees the worker, and the type is that of the keys' register.
            unsafe {
                with_register!(Ty::from(self.keys.dtype), K => self.sort::<K>(&mut worker, self.tiling.get(task)))
            }
        }
    }
}
