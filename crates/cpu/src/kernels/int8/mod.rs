//! Products of 8-bit integers. A task sums one tile in scratch memory over the whole depth, and runs the body on it there.

#[cfg_attr(target_arch = "x86_64", path = "x86.rs")]
#[cfg_attr(target_arch = "aarch64", path = "arm.rs")]
#[cfg_attr(not(any(target_arch = "x86_64", target_arch = "aarch64")), path = "other.rs")]
pub mod arch;
mod engine;
mod microkernel;

use std::slice;

use tefra_graph::DType;
use tefra_plan::{Access, Int8Path, Int8Product, IntegerUnits, Run, Step};

use self::engine::Plain;
use self::microkernel::{Block, DEPTH_UNIT, PANEL, Routines, STRIP, routines};
use crate::expr::Code;
use crate::frame::Frame;
use crate::isa::vectorized;
use crate::kernel::{Demand, Kernel, Worker, epilogue};
use crate::tile::{Tile, Tiling};
use crate::transfer::Strided;

/// The elements of the right operand in a task of few rows, and in the panels that stay in the second-level cache.
const STREAMED: usize = 48 << 10;
const HELD: usize = 128 << 10;

fn dot_feature() -> Option<&'static str> {
    arch::DOT_FEATURES.iter().copied().find(|name| arch::has_dot_feature(name))
}

/// What this processor has.
pub fn units() -> IntegerUnits {
    IntegerUnits { dot: dot_feature(), vectors: arch::vector_feature(), ..IntegerUnits::NONE }
}

fn routines_for<const LEFT_SIGNED: bool>(path: Int8Path) -> Routines {
    let found = match path {
        Int8Path::Dot => arch::dot_routines::<LEFT_SIGNED>(),
        Int8Path::Vectors => arch::vector_routines::<LEFT_SIGNED>(),
        Int8Path::Plain => Some(routines::<Plain<LEFT_SIGNED>>()),
        _ => None,
    };
    found.expect("a plan uses only the instructions that its device has")
}

/// The element of an access at these coordinates.
fn address(access: &Access, frame: &Frame<'_>, at: [usize; 3]) -> *mut u8 {
    let distance: isize = access.axes.iter().zip(at).filter(|(_, at)| *at > 0).map(|(walk, at)| walk.at(at)).sum();
    let elements = frame.resolve(&access.offset) + distance;
    frame.buffer(access.buffer).start.wrapping_offset(elements * access.dtype.size() as isize)
}

/// How the bytes of one row or column lie: in equal runs, at these distances.
struct Depths {
    run: Run,
    starts: Vec<isize>,
}

impl Depths {
    fn of(access: &Access, axis: usize) -> Self {
        let walk = &access.axes[axis];
        let run = walk.dims().last().copied().unwrap_or(Run { size: 1, stride: 1 });
        Self { run, starts: (0..walk.count()).step_by(run.size).map(|first| walk.at(first)).collect() }
    }

    /// Copies a line, and fills the rest of `to` with zeros.
    unsafe fn gather(&self, line: *const u8, to: &mut [u8]) {
        let Run { size, stride } = self.run;
        for (to, &start) in to.chunks_exact_mut(size).zip(&self.starts) {
            // SAFETY: the caller vouches that the line is one of the operand's.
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
    product: Int8Product,
    depths: [Depths; 2],
    routines: Routines,
    /// The rows of each product.
    m: usize,
    /// The depth with its padding.
    depth: usize,
    group: usize,
    /// Whether the right operand has not the signedness that the instructions take.
    flips: bool,
    /// Over the columns, and the rows of all products: so consecutive tiles share their columns.
    tiling: Tiling,
}

/// One worker's scratch memory, and the parts of the operands that it holds.
struct Buffers {
    results: *mut u32,
    left: *mut u8,
    right: *mut u8,
    corrections: *mut i32,
    line: *mut u8,
    rows_held: Option<usize>,
    columns_held: Option<(isize, usize)>,
}

impl Int8Kernel {
    pub fn new(step: &Step, product: &Int8Product) -> (Self, Code) {
        let (rows, m, n) = (step.axes[0] * step.axes[1], step.axes[1], step.axes[2]);
        let routines = if product.a.dtype == DType::I8 { routines_for::<true> } else { routines_for::<false> };
        let (routines, depth) = (routines(product.path), product.k.next_multiple_of(DEPTH_UNIT));
        let columns = (if m <= STRIP { STREAMED } else { HELD } / depth).clamp(1, 256).next_multiple_of(PANEL).min(n);
        let height = (HELD / 2 / depth).clamp(1, 64).next_multiple_of(STRIP).min(rows);
        let kernel = Self {
            product: product.clone(),
            depths: [Depths::of(&product.a, 2), Depths::of(&product.b, 1)],
            routines,
            m,
            depth,
            group: product.group().unwrap_or(depth),
            flips: routines.right_signed != (product.b.dtype == DType::I8),
            tiling: Tiling { whole: [n, rows], tile: [columns, height] },
        };
        (kernel, epilogue(step, [height, columns]))
    }

    /// The bytes of one packed row or column.
    fn line_bytes(&self) -> usize {
        self.depth * 4 / self.routines.pack
    }

    /// The bytes of each of the [`Buffers`].
    fn buffer_sizes(&self) -> [usize; 5] {
        let (columns, rows) = (self.tiling.tile[0].next_multiple_of(PANEL), self.tiling.tile[1]);
        let (line, groups) = (self.line_bytes(), self.depth / self.group);
        [4 * rows * columns, rows * line, columns * line, 4 * rows * groups, self.depth].map(|n| n.next_multiple_of(64))
    }

    /// Packs some rows of one product, and finds their corrections.
    unsafe fn pack_rows(&self, frame: &Frame<'_>, buffers: &Buffers, product: usize, first: usize, rows: usize) {
        let (is_signed, widens) = (self.product.a.dtype == DType::I8, self.routines.pack == 2);
        let shift: i32 = if self.routines.right_signed { 128 } else { -128 };
        // A byte's value, with no branch in a loop over them.
        let sign: i16 = if is_signed { 128 } else { 0 };
        let value = move |byte: &u8| (i16::from(*byte) ^ sign) - sign;
        for row in 0..rows {
            // SAFETY: the caller vouches that the rows exist, and the buffers were sized for them.
            unsafe {
                let packed = buffers.left.add(row * self.line_bytes());
                let bytes = slice::from_raw_parts_mut(if widens { buffers.line } else { packed }, self.depth);
                self.depths[0].gather(address(&self.product.a, frame, [product, first + row, 0]), bytes);
                vectorized!(frame.isa, {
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

    /// Packs some columns of one product into panels. The last one stands in for those that a panel lacks.
    unsafe fn pack_panels(&self, frame: &Frame<'_>, buffers: &Buffers, product: usize, first: usize, columns: usize) {
        let (words, flip) = (self.depth / self.routines.pack, if self.flips { 0x80 } else { 0 });
        for column in 0..columns.next_multiple_of(PANEL) {
            // SAFETY: the caller vouches that the columns exist, and the buffers were sized for them.
            unsafe {
                let bytes = slice::from_raw_parts_mut(buffers.line, self.depth);
                if column < columns {
                    self.depths[1].gather(address(&self.product.b, frame, [product, 0, first + column]), bytes);
                    bytes.iter_mut().for_each(|byte| *byte ^= flip);
                }
                let to = buffers.right.cast::<u32>().add(column / PANEL * PANEL * words + column % PANEL);
                if self.routines.pack == 4 {
                    bytes
                        .as_chunks()
                        .0
                        .iter()
                        .zip(0..)
                        .for_each(|(&four, at)| *to.add(at * PANEL).cast::<[u8; 4]>() = four);
                } else {
                    let wide = |pair: &[u8; 2]| pair.map(|byte| i16::from(byte as i8));
                    bytes.as_chunks().0.iter().zip(0..).for_each(|(pair, at)| *to.add(at * PANEL).cast() = wide(pair));
                }
            }
        }
    }

    /// Sums a part of a tile that lies within one product.
    unsafe fn run_block(&self, frame: &Frame<'_>, buffers: &mut Buffers, part: Tile, results: Strided) {
        let Int8Product { b, scales, k, .. } = &self.product;
        let ([rows, columns], product, row, column) =
            (part.size, part.start[0] / self.m, part.start[0] % self.m, part.start[1]);
        let matrix = |access: &Access, at| Strided {
            start: address(access, frame, at),
            strides: [1, 2].map(|axis| access.axes[axis].stride().expect("scales lie in straight lines")),
        };
        let block = Block {
            size: part.size,
            depth: self.depth,
            group: self.group,
            left: buffers.left.cast(),
            corrections: buffers.corrections,
            scales: scales.as_ref().map(|[a, b]| [matrix(a, [product, row, 0]), matrix(b, [product, 0, column])]),
            results,
        };
        let place = (b.axes[0].at(product), column);
        let is_held = buffers.columns_held.replace(place) == Some(place);
        // SAFETY: the part lies within the operands, and the routines are those of this processor.
        unsafe {
            if buffers.rows_held.replace(part.start[0]) != Some(part.start[0]) {
                self.pack_rows(frame, buffers, product, row, rows);
            }
            if self.m > STRIP {
                if !is_held {
                    self.pack_panels(frame, buffers, product, column, columns);
                }
                return (self.routines.many_rows)(&block, buffers.right.cast());
            }
            let few_rows = self.routines.few_rows[usize::from(self.flips)];
            if let (Some(1), Some(apart), true) = (b.axes[1].stride(), b.axes[2].stride(), *k == self.depth) {
                return few_rows(&block, address(b, frame, [product, 0, column]), apart);
            }
            for at in (0..columns).filter(|_| !is_held) {
                let to = slice::from_raw_parts_mut(buffers.right.add(at * self.depth), self.depth);
                self.depths[1].gather(address(b, frame, [product, 0, column + at]), to);
            }
            few_rows(&block, buffers.right, self.depth as isize);
        }
    }
}

impl Kernel for Int8Kernel {
    fn demand(&self) -> Demand {
        let [columns, rows] = self.tiling.whole;
        // However few the rows, the right operand has to come from memory.
        let cycles = (rows.max(STRIP) * columns).saturating_mul(self.depth) / 24;
        Demand { tasks: self.tiling.count(), cycles, scratch: self.buffer_sizes().iter().sum() }
    }

    unsafe fn run(&self, mut worker: Worker<'_>) {
        let mut next = worker.scratch;
        let [results, left, right, corrections, line] = self.buffer_sizes().map(|bytes| {
            next = next.wrapping_add(bytes);
            next.wrapping_sub(bytes)
        });
        let (results, corrections) = (results.cast(), corrections.cast());
        let mut buffers = Buffers { results, left, right, corrections, line, rows_held: None, columns_held: None };
        for task in worker.tasks {
            let tile = self.tiling.get(task).transposed();
            let results = Strided::rows(buffers.results, tile.size[1].next_multiple_of(PANEL));
            let mut row = tile.start[0];
            // SAFETY: the tiles partition the step, and the caller vouches for the worker.
            unsafe {
                while row < tile.end(0) {
                    let part = tile.with(0, row, (self.m - row % self.m).min(tile.end(0) - row));
                    self.run_block(worker.frame, &mut buffers, part, results.beginning_at([row - tile.start[0], 0], 4));
                    row = part.end(0);
                }
                worker.body.run(tile, Some(results));
            }
        }
    }
}
