//! Sorting. Each key becomes an unsigned number in the same order, with its index in the low bits: so no two are equal,
//! and an unstable sort that needs no memory gives the stable order.

use tefra_plan::{Access, Step, Ty};

use crate::expr::{BLOCK, CompiledExpr};
use crate::kernel::{Kernel, Requirements, Worker, epilogue};
use crate::tile::{Tile, TileGrid};
use crate::transfer::RawMatrix;
use crate::view::View;

pub struct Sort {
    keys: View,
    descending: bool,
    only: Option<usize>,
    /// A tile is one run of as many rows as fit a block.
    tiling: TileGrid,
}

/// The two zeros are equal, as are all NaNs.
fn float_rank(key: f32) -> u32 {
    match key {
        _ if key.is_nan() => u32::MAX,
        _ if key < 0.0 => !key.to_bits(),
        _ => key.to_bits() | 1 << 31,
    }
}

impl Sort {
    pub fn new(step: &Step, keys: &Access, descending: bool, run: usize, only: Option<usize>) -> (Self, CompiledExpr) {
        let whole = [step.axes[0], step.axes[1]];
        let run = run.min(whole[1]);
        let tiling = TileGrid { whole, tile: [(BLOCK / run).clamp(1, whole[0]), run] };
        (Self { keys: View::of(keys), descending, only, tiling }, epilogue(step, tiling.tile))
    }

    /// `entry_of` takes a key and its index.
    unsafe fn sort<K: Copy, Entry: Ord + Copy + Into<u128>>(
        &self,
        worker: &mut Worker<'_>,
        tile: Tile,
        entry_of: impl Fn(K, u32) -> Entry,
    ) {
        // A tile takes several blocks only if it has one row, so its blocks' elements come in row-major order.
        let blocks = || tile.pieces(1, BLOCK);
        let staging = worker.scratch;
        // SAFETY: the tiles partition the step, and the scratch memory holds a block of keys, then a tile of entries.
        unsafe {
            let entries = staging.add(BLOCK * size_of::<i64>()).cast::<Entry>();
            let entries = std::slice::from_raw_parts_mut(entries, tile.count());
            for (block, entries) in blocks().zip(entries.chunks_mut(BLOCK)) {
                self.keys.bind(worker.context).read(block, RawMatrix::rows(staging, block.size[1]));
                let keys = std::slice::from_raw_parts(staging.cast::<K>(), block.count());
                let indices = (block.start[1] as u32..block.end(1) as u32).cycle();
                for ((entry, key), index) in entries.iter_mut().zip(keys).zip(indices) {
                    *entry = entry_of(*key, index);
                }
            }
            for run in entries.chunks_exact_mut(tile.size[1]) {
                match self.only {
                    Some(position) => _ = run.select_nth_unstable(position),
                    None => run.sort_unstable(),
                }
            }
            for (block, entries) in blocks().zip(entries.chunks(BLOCK)) {
                for (at, &entry) in entries.iter().enumerate() {
                    *staging.cast::<i32>().add(at) = entry.into() as i32;
                }
                worker.expr.run(block, Some(RawMatrix::rows(staging, block.size[1])));
            }
        }
    }
}

impl Kernel for Sort {
    fn requirements(&self) -> Requirements {
        let TileGrid { whole, tile } = self.tiling;
        let entry = if Ty::from(self.keys.dtype) == Ty::I64 { size_of::<u128>() } else { size_of::<u64>() };
        let cycles = 4 * whole[0] * whole[1] * (tile[1].ilog2() as usize + 1);
        let scratch = BLOCK * size_of::<i64>() + tile[0] * tile[1] * entry;
        Requirements { tasks: self.tiling.count(), cycles, scratch }
    }

    unsafe fn run(&self, mut worker: Worker<'_>) {
        let flip = if self.descending { u64::MAX } else { 0 };
        let narrow = |rank: u32, index: u32| u64::from(rank ^ flip as u32) << 32 | u64::from(index);
        let wide = |rank: u64, index: u32| u128::from(rank ^ flip) << 32 | u128::from(index);
        while let Some(task) = worker.tasks.next() {
            let (worker, tile) = (&mut worker, self.tiling.get(task));
            // SAFETY: the caller guarantees the worker, and the type is that of the keys' register.
            unsafe {
                match Ty::from(self.keys.dtype) {
                    Ty::Bool => self.sort(worker, tile, |key: u8, index| narrow(key.into(), index)),
                    Ty::I32 => self.sort(worker, tile, |key: i32, index| narrow(key as u32 ^ 1 << 31, index)),
                    Ty::I64 => self.sort(worker, tile, |key: i64, index| wide(key as u64 ^ 1 << 63, index)),
                    Ty::F32 => self.sort(worker, tile, |key: f32, index| narrow(float_rank(key), index)),
                }
            }
        }
    }
}
