//! Convolutions with one channel in each group. As products they would have a single column, so here vectors run along
//! the groups instead. Each element is still one chain in ascending depth.

use tefra_graph::ConvPass;
use tefra_plan::{ConvShape, Gemm, Step, Strides};

use super::geometry::{Axis, stretches};
use crate::element::{Element, with_float};
use crate::expr::Code;
use crate::frame::Frame;
use crate::isa::vectorized;
use crate::kernel::{Demand, Kernel, TASK, Worker, block_for, transposes};
use crate::tile::{Tile, Tiling};
use crate::transfer::Strided;
use crate::view::{Grid, View};

/// The most groups in a tile.
const GROUPS: usize = 128;

pub struct Depthwise {
    /// What the kernel slides over.
    image: View,
    /// Depth by groups: the weights, or for their gradient that of the output.
    factors: View,
    axes: [Axis; 2],
    is_weight_gradient: bool,
    /// Of one part: pixels, or for the weight gradient taps, by groups.
    tiling: Tiling,
    depth: usize,
    chunk: usize,
}

impl Depthwise {
    pub fn suits(shape: &ConvShape) -> bool {
        let groups = shape.conv.groups as usize;
        groups > 1 && shape.input[2] == groups && shape.output[2] == groups && shape.product()[2] > 0
    }

    pub fn new(step: &Step, product: &Gemm, shape: &ConvShape) -> (Self, Code) {
        let (groups, depth, is_weight_gradient) = (product.batch, product.k, shape.conv.pass == ConvPass::WeightGrad);
        let (whole, width) = ([step.axes[1] * step.axes[2], groups], groups.min(GROUPS));
        let (image, factors, strides, height) = if is_weight_gradient {
            (&product.b, &product.a, [groups, 1], whole[0])
        } else {
            (&product.a, &product.b, [1, depth], (TASK / width).min(whole[0]))
        };
        let grid =
            Grid::new(Strides::strided(depth, strides[0] as isize), Strides::strided(groups, strides[1] as isize));
        let (image, factors, tiling) =
            (View::of(image), View::new(factors, grid), Tiling { whole, tile: [height, width] });

        let layout = |walks: &[Strides]| Grid::of(&[walks[1].clone(), walks[2].clone(), walks[0].clone()]);
        let code = Code::new(step, &layout, block_for(tiling.tile, transposes(step, layout)), None);
        (
            Self {
                image,
                factors,
                axes: Axis::of(shape),
                is_weight_gradient,
                tiling,
                depth,
                chunk: product.chunk.min(depth),
            },
            code,
        )
    }

    /// The depths whose factors are packed at a time.
    fn packed_depth(&self) -> usize {
        if self.is_weight_gradient { self.axes[1].pixels } else { self.chunk }
    }

    /// Sums a tile over the depths of `part`, which has the tile's columns.
    #[inline(always)]
    unsafe fn sum<T: Element<Wide = f32>>(&self, frame: &Frame<'_>, tile: Tile, part: Tile, scratch: *mut f32) {
        let ([height, width], groups, columns) = (self.axes, self.tiling.whole[1], tile.size[1]);
        let (image, factors) = (self.image.bind(frame).origin.cast::<T>(), self.factors.bind(frame));
        let (pixel_range, taps) = if self.is_weight_gradient { (part, tile) } else { (tile, part) };
        // SAFETY: the frame has checked both operands' bounds, and the scratch memory holds a tile and then the
        // factors.
        unsafe {
            let (sums, packed) = (scratch, scratch.add(tile.count()));
            sums.write_bytes(0, tile.count());
            if !self.is_weight_gradient {
                factors.read(part, Strided::rows(packed, columns));
            }
            for pixels in stretches(self.axes, pixel_range.start[0], pixel_range.size[0]) {
                if self.is_weight_gradient {
                    factors
                        .read(part.with(0, part.start[0] + pixels.done, pixels.count), Strided::rows(packed, columns));
                }
                for tap in 0..taps.size[0] {
                    let (down, along) = ((taps.start[0] + tap) / width.kernel, (taps.start[0] + tap) % width.kernel);
                    let Some(y) = height.meets(pixels.y, down) else { continue };
                    let line = image.add((pixels.image * height.image + y) * width.image * groups + tile.start[1]);
                    for pixel in 0..pixels.count {
                        let Some(x) = width.meets(pixels.x + pixel, along) else { continue };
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
    for ((sum, value), &factor) in sums.iter_mut().zip(values).zip(factors) {
        *sum = value.widen().mul_add(factor, *sum);
    }
}

impl Kernel for Depthwise {
    fn demand(&self) -> Demand {
        let Tiling { whole, tile } = self.tiling;
        Demand {
            tasks: self.depth.div_ceil(self.chunk) * self.tiling.count(),
            cycles: whole[0] * self.depth * (4 + whole[1] / 8),
            scratch: (tile[0] + self.packed_depth()) * tile[1] * size_of::<f32>(),
        }
    }

    unsafe fn run(&self, mut worker: Worker<'_>) {
        let (frame, scratch, tiles) = (worker.frame, worker.scratch.cast::<f32>(), self.tiling.count());
        for task in worker.tasks {
            let (number, tile) = (task / tiles, self.tiling.get(task % tiles));
            let part = tile.with(0, number * self.chunk, self.chunk.min(self.depth - number * self.chunk));
            let placed = tile.with(1, number * self.tiling.whole[1] + tile.start[1], tile.size[1]);
            // SAFETY: the caller vouches for the worker, and the tiles of all parts partition the step.
            unsafe {
                with_float!(self.image.dtype, T => vectorized!(frame.isa, self.sum::<T>(frame, tile, part, scratch)));
                worker.body.run(placed, Some(Strided::rows(scratch, tile.size[1])));
            }
        }
    }
}
