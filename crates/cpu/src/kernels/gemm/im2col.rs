//! Packs blocks of a convolution's im2col matrix straight from the channels-last image. A row of the matrix is a pixel
//! that the kernel is placed on; its columns are the taps, each with the channels of one group.

use tefra_graph::{ConvPass, DType};
use tefra_plan::{Access, ConvShape};

use super::geometry::{Axis, PixelSpan, pixel_spans};
use super::microkernel::{Microkernel, Panels};
use crate::context::LaunchContext;
use crate::element::{Element, with_float};
use crate::isa::vectorized;
use crate::tile::Tile;
use crate::transfer::{RawMatrix, Transfer, clear_rows};
use crate::view::View;

const FLOAT: usize = size_of::<f32>();

pub struct Im2col {
    image: View,
    axes: [Axis; 2],
    /// Of the image.
    channels: usize,
    /// Of one group.
    group_channels: usize,
    /// The taps along the width whose elements are contiguous: all or one. Taking all at once keeps runs long in a
    /// first layer, which has few channels.
    merged_taps: usize,
}

/// Columns of a block that are contiguous in the image.
#[derive(Clone, Copy)]
struct TapRange {
    tap: [usize; 2],
    /// The elements of the tap that come before the block.
    skipped: usize,
    column: usize,
    length: usize,
}

impl Im2col {
    pub fn new(image: &Access, shape: &ConvShape) -> Self {
        let (axes, groups) = (Axis::of(shape), shape.conv.groups as usize);
        let channels = if shape.conv.pass == ConvPass::InputGrad { shape.output[2] } else { shape.input[2] };
        let merged_taps = if axes[1].dilation == 1 && groups == 1 { axes[1].kernel } else { 1 };
        Self { image: View::of(image), axes, channels, group_channels: channels / groups, merged_taps }
    }

    pub fn has_gaps(&self) -> bool {
        self.axes.iter().any(|axis| axis.divisor > 1)
    }

    #[inline(always)]
    fn runs(&self, block: Tile) -> impl Iterator<Item = TapRange> + Clone {
        let (merged_taps, kernel, columns) = (self.merged_taps, self.axes[1].kernel, block.size[1]);
        let whole = merged_taps * self.group_channels;
        let (taps, skipped) = (block.start[1] / whole * merged_taps, block.start[1] % whole);
        let first =
            TapRange { tap: [taps / kernel, taps % kernel], skipped, column: 0, length: columns.min(whole - skipped) };
        std::iter::successors(Some(first), move |&TapRange { tap, column, length, .. }| {
            let column = column + length;
            let tap = if tap[1] + merged_taps == kernel { [tap[0] + 1, 0] } else { [tap[0], tap[1] + merged_taps] };
            (column < columns).then(|| TapRange { tap, skipped: 0, column, length: whole.min(columns - column) })
        })
    }

    /// The element at which the image's line under a run begins, if there is such a line.
    #[inline(always)]
    fn line(&self, pixels: PixelSpan, run: TapRange) -> Option<usize> {
        let [height, width] = self.axes;
        Some((pixels.image * height.image + height.input_at(pixels.y, run.tap[0])?) * width.image * self.channels)
    }

    /// Writes a block of one group's matrix, with zeros where a tap misses the image. It must have no gaps.
    ///
    /// # Safety
    /// The block must lie within the matrix, and `to` must have room for it, with neighbouring columns.
    pub unsafe fn read(&self, context: &LaunchContext<'_>, group: usize, block: Tile, to: RawMatrix) {
        let origin = self.image.bind(context).origin;
        // SAFETY: the context has checked the image's bounds, and the caller guarantees the rest.
        unsafe {
            with_float!(self.image.dtype, T => {
                vectorized!(context.isa, self.pack(origin.cast::<T>(), group, block, to))
            })
        }
    }

    #[inline(always)]
    unsafe fn pack<T: Element<Wide = f32>>(&self, origin: *mut T, group: usize, block: Tile, to: RawMatrix) {
        let (width, channels, runs) = (self.axes[1], self.channels as isize, self.runs(block));
        let (line_length, step) = (width.image as isize * channels, width.stride * channels);
        for pixels in pixel_spans(self.axes, block.start[0], block.size[0]) {
            for run in runs.clone() {
                let (to, length) = (to.beginning_at([pixels.done, run.column], FLOAT), run.length as isize);
                let Some(line) = self.line(pixels, run) else {
                    // SAFETY: the run is within the block.
                    unsafe { clear_rows(to, [pixels.count, run.length]) };
                    continue;
                };
                let first =
                    width.reach(pixels.x, run.tap[1]) * channels + (group * self.group_channels + run.skipped) as isize;
                let from =
                    RawMatrix { start: origin.wrapping_add(line).wrapping_offset(first).cast(), strides: [step, 1] };
                let start = |pixel: usize| first + pixel as isize * step;
                // Only the pixels at either end have runs that leave the line.
                let mut inside = 0..pixels.count;
                while !inside.is_empty() {
                    let edge = if start(inside.start) < 0 {
                        inside.next()
                    } else if start(inside.end - 1) + length > line_length {
                        inside.next_back()
                    } else {
                        None
                    };
                    let Some(pixel) = edge else { break };
                    let [low, high] = [0, line_length].map(|end| (end - start(pixel)).clamp(0, length) as usize);
                    // SAFETY: the run is within the block, and what is read of it is within the line.
                    unsafe {
                        clear_rows(to.beginning_at([pixel, 0], FLOAT), [1, run.length]);
                        widen_rows::<T>(from, to, Tile { start: [pixel, low], size: [1, high - low] });
                    }
                }
                // SAFETY: these runs are within the block and the line.
                unsafe {
                    widen_rows::<T>(from, to, Tile { start: [inside.start, 0], size: [inside.len(), run.length] })
                };
            }
        }
    }

    /// Adds a block's product with `right` to so many columns of `sums`, skipping the taps that miss the image. Each
    /// row takes its taps in ascending order. The matrix must be that of an input gradient.
    ///
    /// # Safety
    /// The block must lie within the matrix, and `buffer` must have room for it. The rest is as for a [`Microkernel`].
    pub unsafe fn multiply_sparse(
        &self,
        context: &LaunchContext<'_>,
        group: usize,
        block: Tile,
        buffer: *mut f32,
        right: Panels,
        (sums, columns): (RawMatrix, usize),
    ) {
        let (image, width) = (self.image.bind(context), self.axes[1]);
        let row_step = width.divisor as usize;
        for run in self.runs(block) {
            for pixels in pixel_spans(self.axes, block.start[0], block.size[0]) {
                let Some(line) = self.line(pixels, run) else { continue };
                let met =
                    (0..pixels.count).find_map(|pixel| Some((pixel, width.input_at(pixels.x + pixel, run.tap[1])?)));
                let Some((pixel, x)) = met else { continue };
                let size = [(pixels.count - pixel).div_ceil(row_step).min(width.image - x), run.length];
                let first = line + x * self.channels + group * self.group_channels + run.skipped;
                let mut left = RawMatrix::rows(image.shifted(first as isize).origin, self.channels);
                if self.image.dtype != DType::F32 {
                    let to = RawMatrix::rows(buffer, run.length);
                    // SAFETY: the runs are within the image, whose bounds the context has checked, and fit the buffer.
                    unsafe { Transfer { from: left, to, size }.widen(context.isa, self.image.dtype) };
                    left = to;
                }
                let start = right.start.wrapping_offset(run.column as isize * right.depth_stride);
                let sums = sums.beginning_at([pixels.done + pixel, 0], FLOAT);
                let sums = RawMatrix { strides: [sums.strides[0] * row_step as isize, 1], ..sums };
                let (right, size) = (Panels { start, ..right }, [size[0], columns, size[1]]);
                // SAFETY: these rows and depths are within the block.
                unsafe { Microkernel { left, right, sums, size, resume: true }.run(context.isa) };
            }
        }
    }
}

/// Moves one tile of two matrices whose columns are neighbours.
#[inline(always)]
unsafe fn widen_rows<T: Element<Wide = f32>>(from: RawMatrix, to: RawMatrix, Tile { start, size }: Tile) {
    let (from, to) = (from.beginning_at(start, size_of::<T>()), to.beginning_at(start, FLOAT));
    // SAFETY: the caller guarantees the tile on both sides.
    unsafe {
        if size_of::<T>() == FLOAT {
            return Transfer { from, to, size }.copy_rows();
        }
        for row in 0..size[0] {
            let (from, to) = (from.at::<T>(row, 0), to.at::<f32>(row, 0));
            for column in 0..size[1] {
                *to.add(column) = from.add(column).read().widen();
            }
        }
    }
}
