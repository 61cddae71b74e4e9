//! Depthwise convolutions, which have one channel in each group. As GEMMs they would have a single column, so here
//! vectors run along the groups instead. Each element is still one chain in ascending depth.

use std::ops::Range;

use tefra_graph::ConvPass;
use tefra_plan::{Depthwise, Step, Strides};

use super::geometry::{Axis, PixelSpan, pixel_spans};
use crate::context::LaunchContext;
use crate::element::{Element, with_float};
use crate::expr::CompiledExpr;
use crate::isa::{inlined, vectorized};
use crate::kernel::{Kernel, Requirements, TASK, Worker, epilogue};
use crate::tile::{Tile, TileGrid};
use crate::transfer::RawMatrix;
use crate::view::{MatrixStrides, View};

/// The most groups in a tile.
const GROUPS: usize = 128;

pub struct DepthwiseKernel {
    /// What the kernel slides over.
    image: View,
    /// Depth by groups: the weights, or for their gradient that of the output.
    factors: View,
    axes: [Axis; 2],
    is_weight_gradient: bool,
    /// Of one split-K partition: pixels, or for the weight gradient taps, by groups.
    tiling: TileGrid,
    depth: usize,
    chunk: usize,
}

impl DepthwiseKernel {
    pub fn new(step: &Step, Depthwise { image, factors, shape, chunk }: &Depthwise) -> (Self, CompiledExpr) {
        let (groups, [m, n, depth]) = (step.axes[1], shape.gemm_sizes());
        let (is_weight_gradient, width) = (shape.conv.pass == ConvPass::WeightGrad, groups.min(GROUPS));
        let height = if is_weight_gradient { m * n } else { (TASK / width).min(m * n) };
        let grid = MatrixStrides::new(Strides::strided(depth, groups as isize), Strides::strided(groups, 1));
        let (image, factors, tiling) =
            (View::of(image), View::new(factors, grid), TileGrid { whole: [m * n, groups], tile: [height, width] });
        (
            Self { image, factors, axes: Axis::of(shape), is_weight_gradient, tiling, depth, chunk: *chunk },
            epilogue(step, tiling.tile),
        )
    }

    /// The depths whose factors are packed at a time.
    fn packed_depth(&self) -> usize {
        if self.is_weight_gradient { self.axes[1].pixels } else { self.chunk }
    }

    /// Sums a tile over the depths of `split`, which has the tile's columns.
    #[inline(always)]
    unsafe fn sum<T: Element<Wide = f32>>(
        &self,
        context: &LaunchContext<'_>,
        tile: Tile,
        split: Tile,
        scratch: *mut f32,
    ) {
        let ([height, width], groups, columns) = (self.axes, self.tiling.whole[1], tile.size[1]);
        let (image, factors) = (self.image.bind(context).origin.cast::<T>(), self.factors.bind(context));
        let (pixel_range, taps) = if self.is_weight_gradient { (split, tile) } else { (tile, split) };
        // SAFETY: the context has checked both operands' bounds, and the scratch holds a tile, then the factors.
        unsafe {
            let (sums, packed) = (scratch, scratch.add(tile.count()));
            if self.is_weight_gradient {
                sums.write_bytes(0, tile.count());
            } else {
                factors.read(split, RawMatrix::rows(packed, columns));
            }
            for pixels in pixel_spans(self.axes, pixel_range.start[0], pixel_range.size[0]) {
                if self.is_weight_gradient {
                    factors.read(
                        split.with(0, split.start[0] + pixels.done, pixels.count),
                        RawMatrix::rows(packed, columns),
                    );
                }
                let mut column = 0;
                macro_rules! in_pieces {
                    ($($piece:literal)*) => {$(
                        while columns - column >= $piece {
                            let image = image.add(pixels.image * height.image * width.image * groups + tile.start[1] + column);
                            let piece = Piece { image, sums: sums.add(column), factors: packed.add(column), columns };
                            self.sum_span::<T, $piece>(piece, &pixels, taps.start[0]..taps.end(0));
                            column += $piece;
                        }
                    )*};
                }
                in_pieces!(64 32 16 8 4 1);
            }
        }
    }

    /// Adds the terms of some pixels and taps to `N` columns, each sum staying in registers meanwhile.
    #[inline(always)]
    unsafe fn sum_span<T: Element<Wide = f32>, const N: usize>(
        &self,
        piece: Piece<T>,
        pixels: &PixelSpan,
        taps: Range<usize>,
    ) {
        let ([height, width], groups) = (self.axes, self.tiling.whole[1]);
        let Piece { image, sums, factors, columns } = piece;
        let first_tap = [taps.start / width.kernel, taps.start % width.kernel];
        // SAFETY: `input_at` keeps within the image, and the caller guarantees the rest.
        unsafe {
            let add = inlined!(|sum: &mut [f32; N], y: usize, x: usize, factor: usize| {
                let (values, factors) = (image.add((y * width.image + x) * groups), factors.add(factor * columns));
                for (lane, sum) in sum.iter_mut().enumerate() {
                    *sum = (*values.add(lane)).widen().mul_add(*factors.add(lane), *sum);
                }
            });
            let sum_at = |row: usize| sums.add(row * columns).cast::<[f32; N]>();
            if self.is_weight_gradient {
                for (row, tap) in taps.enumerate() {
                    let Some(y) = height.input_at(pixels.y, tap / width.kernel) else { continue };
                    let (mut sum, tap_x) = (*sum_at(row), tap % width.kernel);
                    for pixel in 0..pixels.count {
                        if let Some(x) = width.input_at(pixels.x + pixel, tap_x) {
                            add(&mut sum, y, x, pixel);
                        }
                    }
                    *sum_at(row) = sum;
                }
                return;
            }
            for pixel in 0..pixels.count {
                let (mut sum, [mut tap_y, mut first_x], mut done) = ([0.0; N], first_tap, 0);
                while done < taps.len() {
                    let count = (width.kernel - first_x).min(taps.len() - done);
                    if let Some(y) = height.input_at(pixels.y, tap_y) {
                        for tap in 0..count {
                            if let Some(x) = width.input_at(pixels.x + pixel, first_x + tap) {
                                add(&mut sum, y, x, done + tap);
                            }
                        }
                    }
                    (tap_y, first_x, done) = (tap_y + 1, 0, done + count);
                }
                *sum_at(pixels.done + pixel) = sum;
            }
        }
    }
}

/// Where some columns start: in one image, and in the sums and the packed factors, whose rows have `columns`.
struct Piece<T> {
    image: *const T,
    sums: *mut f32,
    factors: *const f32,
    columns: usize,
}

impl Kernel for DepthwiseKernel {
    fn requirements(&self) -> Requirements {
        let TileGrid { whole, tile } = self.tiling;
        Requirements {
            tasks: self.depth.div_ceil(self.chunk) * self.tiling.count(),
            cycles: whole[0] * self.depth * (4 + whole[1] / 8),
            scratch: (tile[0] + self.packed_depth()) * tile[1] * size_of::<f32>(),
        }
    }

    unsafe fn run(&self, mut worker: Worker<'_>) {
        let (context, scratch, tiles) = (worker.context, worker.scratch.cast::<f32>(), self.tiling.count());
        for task in worker.tasks {
            let (number, tile) = (task / tiles, self.tiling.get(task % tiles));
            let split = tile.with(0, number * self.chunk, self.chunk.min(self.depth - number * self.chunk));
            let placed = tile.with(0, number * self.tiling.whole[0] + tile.start[0], tile.size[0]);
            // SAFETY: the caller guarantees the worker, and the tiles of all splits partition the step.
            unsafe {
                with_float!(self.image.dtype, T => {
                    vectorized!(context.isa, self.sum::<T>(context, tile, split, scratch))
                });
                worker.expr.run(placed, Some(RawMatrix::rows(scratch, tile.size[1])));
            }
        }
    }
}
