//! Depthwise convolutions, which have one channel in each group. As GEMMs they would have a single column, so here
//! vectors run along the groups instead. Each element is still one chain in ascending depth.

use tefra_graph::ConvPass;
use tefra_plan::{Depthwise, Step, Strides};

use super::geometry::{Axis, pixel_spans};
use crate::context::LaunchContext;
use crate::element::{Element, with_float};
use crate::expr::CompiledExpr;
use crate::isa::vectorized;
use crate::kernel::{Kernel, Requirements, TASK, Worker, epilogue};
use crate::tile::{Tile, TileGrid};
use crate::transfer::RawMatrix;
use crate::view::{MatrixStrides, View};

/// The most groups in a tile.
const GROUPS: usize = 128;
const VECTOR: usize = 16;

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
            sums.write_bytes(0, tile.count());
            if !self.is_weight_gradient {
                factors.read(split, RawMatrix::rows(packed, columns));
            }
            for pixels in pixel_spans(self.axes, pixel_range.start[0], pixel_range.size[0]) {
                if self.is_weight_gradient {
                    factors.read(
                        split.with(0, split.start[0] + pixels.done, pixels.count),
                        RawMatrix::rows(packed, columns),
                    );
                }
                for tap in 0..taps.size[0] {
                    let (tap_y, tap_x) = ((taps.start[0] + tap) / width.kernel, (taps.start[0] + tap) % width.kernel);
                    let Some(y) = height.input_at(pixels.y, tap_y) else { continue };
                    let line = image.add((pixels.image * height.image + y) * width.image * groups + tile.start[1]);
                    for pixel in 0..pixels.count {
                        let Some(x) = width.input_at(pixels.x + pixel, tap_x) else { continue };
                        let (sum, factor) =
                            if self.is_weight_gradient { (tap, pixel) } else { (pixels.done + pixel, tap) };
                        multiply_add(
                            std::slice::from_raw_parts_mut(sums.add(sum * columns), columns),
                            std::slice::from_raw_parts(line.add(x * groups), columns),
                            std::slice::from_raw_parts(packed.add(factor * columns), columns),
                        );
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn multiply_add<T: Element<Wide = f32>>(sums: &mut [f32], values: &[T], factors: &[f32]) {
    // Left to itself, the compiler makes a loop of several vectors at a time, which few channels never enter.
    let ((vectors, sums), (whole_values, values)) = (sums.as_chunks_mut::<VECTOR>(), values.as_chunks::<VECTOR>());
    let (whole_factors, factors) = factors.as_chunks::<VECTOR>();
    for ((sums, values), factors) in vectors.iter_mut().zip(whole_values).zip(whole_factors) {
        let mut vector = *sums;
        for lane in 0..VECTOR {
            vector[lane] = values[lane].widen().mul_add(factors[lane], vector[lane]);
        }
        *sums = vector;
    }
    for ((sum, value), &factor) in sums.iter_mut().zip(values).zip(factors) {
        *sum = value.widen().mul_add(factor, *sum);
    }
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
