//! Int8 GEMMs. A task accumulates one tile in scratch memory over all of K, and runs the epilogue on it there.

#[cfg(target_arch = "aarch64")]
mod arm;
mod isa;
mod microkernel;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::slice;

use tefra_graph::DType;
use tefra_plan::{Access, Dim, Int8Gemm, Int8Path, IntegerUnits, Step};

use self::isa::Plain;
use self::microkernel::{Block, DEPTH_UNIT, Microkernels, PANEL, STRIP};
use crate::context::LaunchContext;
use crate::expr::CompiledExpr;
use crate::isa::vectorized;
use crate::kernel::{Kernel, Requirements, Worker, epilogue};
use crate::tile::{Tile, TileGrid};
use crate::transfer::RawMatrix;
use crate::view::origin;

/// The elements of the right operand in a task of few rows, and in the panels that stay in the second-level cache.
const STREAMED: usize = 48 << 10;
const CACHED: usize = 128 << 10;

/// Every instruction set of this architecture, best first.
pub fn instruction_sets<const LEFT_SIGNED: bool>() -> impl Iterator<Item = Microkernels> {
    let sets: [&[Microkernels]; _] = [
        #[cfg(target_arch = "x86_64")]
        &x86::instruction_sets::<LEFT_SIGNED>(),
        #[cfg(target_arch = "aarch64")]
        &arm::instruction_sets::<LEFT_SIGNED>(),
        &[Microkernels::new::<Plain<LEFT_SIGNED>>("plain", Int8Path::Plain, true)],
    ];
    sets.concat().into_iter()
}

/// The best that this processor has for a path.
fn best<const LEFT_SIGNED: bool>(path: Int8Path) -> Option<Microkernels> {
    instruction_sets::<LEFT_SIGNED>().find(|set| set.path == path && set.present)
}

/// What this processor has.
pub fn units() -> IntegerUnits {
    let [dot, vectors] = [Int8Path::Dot, Int8Path::Vectors].map(|path| Some(best::<true>(path)?.name));
    IntegerUnits { dot, vectors, ..IntegerUnits::NONE }
}

/// The element of an access at these coordinates.
fn address(access: &Access, context: &LaunchContext<'_>, at: [usize; 3]) -> *mut u8 {
    let distance: isize =
        access.axes.iter().zip(at).filter(|(_, at)| *at > 0).map(|(strides, at)| strides.at(at)).sum();
    origin(access, context).wrapping_offset(distance * access.dtype.size() as isize)
}

/// The layout along K of a row of `a` or a column of `b`: an innermost dim, which repeats at these offsets.
struct KStrides {
    inner: Dim,
    starts: Vec<isize>,
}

impl KStrides {
    fn of(access: &Access, axis: usize) -> Self {
        let strides = &access.axes[axis];
        let inner = strides.dims().last().copied().unwrap_or(Dim { size: 1, stride: 1 });
        Self { inner, starts: (0..strides.count()).step_by(inner.size).map(|first| strides.at(first)).collect() }
    }

    /// Copies a row of `a` or a column of `b`, and fills the rest of `to` with zeros.
    unsafe fn gather(&self, line: *const u8, to: &mut [u8]) {
        let Dim { size, stride } = self.inner;
        for (to, &start) in to.chunks_exact_mut(size).zip(&self.starts) {
            // SAFETY: the caller guarantees that the line is one of the operand's.
            unsafe {
                match stride {
                    1 => to.copy_from_slice(slice::from_raw_parts(line.offset(start), size)),
                    _ => (0..size).for_each(|at| to[at] = *line.offset(start + at as isize * stride)),
                }
            }
        }
        to[size * self.starts.len()..].fill(0);
    }
}

pub struct Int8Kernel {
    gemm: Int8Gemm,
    k_strides: [KStrides; 2],
    microkernels: Microkernels,
    /// The rows of each GEMM.
    m: usize,
    /// K, with its padding.
    depth: usize,
    group: usize,
    /// Whether the right operand lacks the signedness that the instructions take.
    flips: bool,
    /// Over the columns, and the rows of all GEMMs: so consecutive tiles share their columns.
    tiling: TileGrid,
}

/// One worker's scratch memory, and the parts of the operands that it holds.
struct Buffers {
    results: *mut u32,
    left: *mut u8,
    right: *mut u8,
    corrections: *mut i32,
    line: *mut u8,
    packed_rows: Option<usize>,
    packed_columns: Option<(isize, usize)>,
}

impl Int8Kernel {
    pub fn new(step: &Step, gemm: &Int8Gemm) -> (Self, CompiledExpr) {
        let (rows, m, n) = (step.axes[0] * step.axes[1], step.axes[1], step.axes[2]);
        let found = if gemm.a.dtype == DType::I8 { best::<true>(gemm.path) } else { best::<false>(gemm.path) };
        let microkernels = found.expect("a plan uses only the instructions that its device has");
        let depth = gemm.k.next_multiple_of(DEPTH_UNIT);
        let columns = (if m <= STRIP { STREAMED } else { CACHED } / depth).clamp(1, 256).next_multiple_of(PANEL).min(n);
        let height = (CACHED / 2 / depth).clamp(1, 64).next_multiple_of(STRIP).min(rows);
        let kernel = Self {
            gemm: gemm.clone(),
            k_strides: [KStrides::of(&gemm.a, 2), KStrides::of(&gemm.b, 1)],
            microkernels,
            m,
            depth,
            group: gemm.group().unwrap_or(depth),
            flips: microkernels.right_signed != (gemm.b.dtype == DType::I8),
            tiling: TileGrid { whole: [n, rows], tile: [columns, height] },
        };
        (kernel, epilogue(step, [height, columns]))
    }

    /// The bytes of one packed row or column.
    fn line_bytes(&self) -> usize {
        self.depth * 4 / self.microkernels.pack
    }

    /// The bytes of each of the [`Buffers`].
    fn buffer_sizes(&self) -> [usize; 5] {
        let (columns, rows) = (self.tiling.tile[0].next_multiple_of(PANEL), self.tiling.tile[1]);
        let (line, groups) = (self.line_bytes(), self.depth / self.group);
        [4 * rows * columns, rows * line, columns * line, 4 * rows * groups, self.depth].map(|n| n.next_multiple_of(64))
    }

    /// Packs some rows of one GEMM, from `at = [batch index, row]`, and finds their corrections.
    unsafe fn pack_rows(&self, context: &LaunchContext<'_>, buffers: &Buffers, at: [usize; 2], rows: usize) {
        let (is_signed, widens) = (self.gemm.a.dtype == DType::I8, self.microkernels.pack == 2);
        let shift: i32 = if self.microkernels.right_signed { 128 } else { -128 };
        // A byte's value, with no branch in a loop over them.
        let sign: i16 = if is_signed { 128 } else { 0 };
        let value = move |byte: &u8| (i16::from(*byte) ^ sign) - sign;
        for row in 0..rows {
            // SAFETY: the caller guarantees that the rows exist, and the buffers were sized for them.
            unsafe {
                let packed = buffers.left.add(row * self.line_bytes());
                let bytes = slice::from_raw_parts_mut(if widens { buffers.line } else { packed }, self.depth);
                self.k_strides[0].gather(address(&self.gemm.a, context, [at[0], at[1] + row, 0]), bytes);
                vectorized!(context.isa, {
                    if widens {
                        let wide = slice::from_raw_parts_mut(packed.cast::<i16>(), self.depth);
                        wide.iter_mut().zip(&*bytes).for_each(|(wide, byte)| *wide = value(byte));
                    }
                    for (number, group) in bytes.chunks_exact(self.group).enumerate() {
                        let sum = || group.iter().fold(0_i32, |sum, byte| sum.wrapping_add(value(byte).into()));
                        *buffers.corrections.add(number * rows + row) =
                            if self.flips { sum().wrapping_mul(shift) } else { 0 };
                    }
                });
            }
        }
    }

    /// Packs some columns into panels, from `at = [batch index, column]`. The last stands in for those that a panel lacks.
    unsafe fn pack_panels(&self, context: &LaunchContext<'_>, buffers: &Buffers, at: [usize; 2], columns: usize) {
        let (words, flip) = (self.depth / self.microkernels.pack, if self.flips { 0x80 } else { 0 });
        for column in 0..columns.next_multiple_of(PANEL) {
            // SAFETY: the caller guarantees that the columns exist, and the buffers were sized for them.
            unsafe {
                let bytes = slice::from_raw_parts_mut(buffers.line, self.depth);
                if column < columns {
                    self.k_strides[1].gather(address(&self.gemm.b, context, [at[0], 0, at[1] + column]), bytes);
                    bytes.iter_mut().for_each(|byte| *byte ^= flip);
                }
                let to = buffers.right.cast::<u32>().add(column / PANEL * PANEL * words + column % PANEL);
                if self.microkernels.pack == 4 {
                    let fours = bytes.as_chunks().0.iter().zip(0..);
                    fours.for_each(|(&four, at)| *to.add(at * PANEL).cast::<[u8; 4]>() = four);
                } else {
                    let wide = |pair: &[u8; 2]| pair.map(|byte| i16::from(byte as i8));
                    bytes.as_chunks().0.iter().zip(0..).for_each(|(pair, at)| *to.add(at * PANEL).cast() = wide(pair));
                }
            }
        }
    }

    /// Accumulates a part of a tile that lies within one GEMM.
    unsafe fn run_block(&self, context: &LaunchContext<'_>, buffers: &mut Buffers, part: Tile, results: RawMatrix) {
        let Int8Gemm { b, scales, k, .. } = &self.gemm;
        let ([rows, columns], batch_index, row, column) =
            (part.size, part.start[0] / self.m, part.start[0] % self.m, part.start[1]);
        let matrix = |access: &Access, at| RawMatrix {
            start: address(access, context, at),
            strides: [1, 2].map(|axis| access.axes[axis].stride().expect("scales have one stride on each axis")),
        };
        let block = Block {
            size: part.size,
            depth: self.depth,
            group: self.group,
            left: buffers.left.cast(),
            corrections: buffers.corrections,
            scales: scales
                .as_ref()
                .map(|[a, b]| [matrix(a, [batch_index, row, 0]), matrix(b, [batch_index, 0, column])]),
            results,
        };
        let place = (b.axes[0].at(batch_index), column);
        let is_packed = buffers.packed_columns.replace(place) == Some(place);
        // SAFETY: the part lies within the operands, and the routines are those of this processor.
        unsafe {
            if buffers.packed_rows.replace(part.start[0]) != Some(part.start[0]) {
                self.pack_rows(context, buffers, [batch_index, row], rows);
            }
            if self.m > STRIP {
                if !is_packed {
                    self.pack_panels(context, buffers, [batch_index, column], columns);
                }
                return (self.microkernels.many_rows)(&block, buffers.right.cast());
            }
            let few_rows = self.microkernels.few_rows[usize::from(self.flips)];
            if let (Some(1), Some(stride), true) = (b.axes[1].stride(), b.axes[2].stride(), *k == self.depth) {
                return few_rows(&block, address(b, context, [batch_index, 0, column]), stride);
            }
            for at in (0..columns).filter(|_| !is_packed) {
                let to = slice::from_raw_parts_mut(buffers.right.add(at * self.depth), self.depth);
                self.k_strides[1].gather(address(b, context, [batch_index, 0, column + at]), to);
            }
            few_rows(&block, buffers.right, self.depth as isize);
        }
    }
}

impl Kernel for Int8Kernel {
    fn requirements(&self) -> Requirements {
        let [columns, rows] = self.tiling.whole;
        // However few the rows, the right operand has to come from memory.
        let cycles = (rows.max(STRIP) * columns).saturating_mul(self.depth) / 24;
        Requirements { tasks: self.tiling.count(), cycles, scratch: self.buffer_sizes().iter().sum() }
    }

    unsafe fn run(&self, mut worker: Worker<'_>) {
        let mut next = worker.scratch;
        let [results, left, right, corrections, line] = self.buffer_sizes().map(|bytes| {
            next = next.wrapping_add(bytes);
            next.wrapping_sub(bytes)
        });
        let (results, corrections) = (results.cast(), corrections.cast());
        let mut buffers = Buffers { results, left, right, corrections, line, packed_rows: None, packed_columns: None };
        for task in worker.tasks {
            let tile = self.tiling.get(task).transposed();
            let results = RawMatrix::rows(buffers.results, tile.size[1].next_multiple_of(PANEL));
            let mut row = tile.start[0];
            // SAFETY: the tiles partition the step, and the caller guarantees the worker.
            unsafe {
                while row < tile.end(0) {
                    let part = tile.with(0, row, (self.m - row % self.m).min(tile.end(0) - row));
                    let block_results = results.beginning_at([row - tile.start[0], 0], 4);
                    self.run_block(worker.context, &mut buffers, part, block_results);
                    row = part.end(0);
                }
                worker.expr.run(tile, Some(results));
            }
        }
    }
}
