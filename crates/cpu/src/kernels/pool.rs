//! Max pooling and its gradient, with vectors along the channels. A task is a band of lines of one image.

use std::ops::Range;

use tefra_graph::SlidingWindow;
use tefra_plan::{Pooling, Step};

use crate::element::{Element, with_float};
use crate::expr::CompiledExpr;
use crate::isa::{VECTOR, prefetch, vectorized};
use crate::kernel::{Kernel, Requirements, TASK, Worker, epilogue};
use crate::tile::Tile;
use crate::transfer::RawMatrix;
use crate::view::View;

/// The geometry along the height or the width.
#[derive(Clone, Copy)]
struct Axis {
    input: usize,
    output: usize,
    kernel: usize,
    stride: usize,
    padding: usize,
    dilation: usize,
}

/// The inputs `first`, `first + dilation`, ... under an output's kernel.
#[derive(Clone, Copy)]
struct Taps {
    first: usize,
    count: usize,
}

impl Axis {
    #[inline(always)]
    fn taps(self, output: usize) -> Taps {
        let start = output * self.stride;
        if start >= self.padding && start + (self.kernel - 1) * self.dilation < self.input + self.padding {
            return Taps { first: start - self.padding, count: self.kernel };
        }
        let before = |limit: usize| limit.saturating_sub(start).div_ceil(self.dilation).min(self.kernel);
        let (skipped, end) = (before(self.padding), before(self.input + self.padding));
        Taps { first: (start + skipped * self.dilation).saturating_sub(self.padding), count: end - skipped }
    }

    /// The outputs whose kernels may reach these inputs.
    fn reaching(self, inputs: &Range<usize>) -> Range<usize> {
        let first = (inputs.start + self.padding).saturating_sub((self.kernel - 1) * self.dilation);
        first.div_ceil(self.stride)..(inputs.end + self.padding).div_ceil(self.stride).min(self.output)
    }
}

pub struct PoolKernel {
    x: View,
    values: View,
    geometry: Geometry,
    gradient: bool,
    images: usize,
    /// The height and width of the step's result.
    result: [usize; 2],
    /// Lines in a band.
    band: usize,
}

#[derive(Clone, Copy)]
struct Geometry {
    axes: [Axis; 2],
    channels: usize,
}

/// One band's memory. The operands point at the band's image.
#[derive(Clone)]
struct Band<T> {
    geometry: Geometry,
    lines: Range<usize>,
    x: *const T,
    values: *const T,
    out: *mut f32,
}

impl PoolKernel {
    pub fn new(step: &Step, pool: &Pooling, gradient: bool) -> (Self, CompiledExpr) {
        let SlidingWindow { kernel, stride, padding, dilation } = pool.sliding;
        let axes = [0, 1].map(|axis| {
            let [kernel, stride, padding, dilation] = [kernel, stride, padding, dilation].map(|v| v[axis] as usize);
            Axis { input: pool.input[axis], output: pool.output[axis], kernel, stride, padding, dilation }
        });
        let (channels, result) = (step.axes[1], if gradient { pool.input } else { pool.output });
        // Outputs whose kernels cross the edge of a band choose again for each band, so bands hold whole kernels.
        let unit = if gradient { axes[0].kernel.next_multiple_of(axes[0].stride) } else { 1 };
        let band = (TASK / (result[1] * channels)).max(1).next_multiple_of(unit).min(result[0]);
        let (x, values, geometry) = (View::of(&pool.x), View::of(&pool.values), Geometry { axes, channels });
        let images = step.axes[0] / (result[0] * result[1]);
        (Self { x, values, geometry, gradient, images, result, band }, epilogue(step, [band * result[1], channels]))
    }

    unsafe fn pool<T: Element<Wide = f32>>(&self, worker: &Worker<'_>, image: usize, lines: Range<usize>) {
        let Geometry { axes: [height, width], channels } = self.geometry;
        let [input, output] =
            [height.input * width.input, height.output * width.output].map(|pixels| pixels * channels);
        let at = |view: &View, size: usize| view.bind(worker.context).origin.cast::<T>().wrapping_add(image * size);
        let (x, values) = (at(&self.x, input), at(&self.values, if self.gradient { output } else { input }));
        let band = &Band { geometry: self.geometry, lines, x, values, out: worker.scratch.cast() };
        // SAFETY: the context has checked both operands' bounds, and the scratch memory holds a band.
        unsafe {
            if self.gradient {
                vectorized!(worker.context.isa, band.clone().backward())
            } else {
                vectorized!(worker.context.isa, band.clone().forward())
            }
        }
    }
}

impl Kernel for PoolKernel {
    fn requirements(&self) -> Requirements {
        let Geometry { axes: [height, width], channels } = self.geometry;
        let taps = self.images * height.output * width.output * height.kernel * width.kernel;
        Requirements {
            tasks: self.images * self.result[0].div_ceil(self.band),
            cycles: 6 * taps * channels.div_ceil(VECTOR),
            scratch: self.band * self.result[1] * channels * size_of::<f32>(),
        }
    }

    unsafe fn run(&self, mut worker: Worker<'_>) {
        let ([height, width], channels) = (self.result, self.geometry.channels);
        let bands = height.div_ceil(self.band);
        while let Some(task) = worker.tasks.next() {
            let (image, first) = (task / bands, task % bands * self.band);
            let lines = first..height.min(first + self.band);
            let tile = Tile { start: [(image * height + first) * width, 0], size: [lines.len() * width, channels] };
            // SAFETY: the caller guarantees the worker, and the bands partition the step.
            unsafe {
                with_float!(self.x.dtype, T => self.pool::<T>(&worker, image, lines));
                worker.expr.run(tile, Some(RawMatrix::rows(worker.scratch, channels)));
            }
        }
    }
}

/// Runs `$work` for each vector of channels, and then for each channel left over.
macro_rules! by_channels {
    ($channels:expr, |$channel:ident, $N:ident| $work:expr) => {{
        let whole = $channels / VECTOR;
        for vector in 0..whole {
            const $N: usize = VECTOR;
            let $channel = vector * VECTOR;
            $work
        }
        for $channel in whole * VECTOR..$channels {
            const $N: usize = 1;
            $work
        }
    }};
}

#[inline(always)]
unsafe fn load<T: Element<Wide = f32>, const N: usize>(from: *const T) -> [f32; N] {
    let mut wide = [0.0; N];
    for (lane, wide) in wide.iter_mut().enumerate() {
        // SAFETY: the caller guarantees `N` elements.
        *wide = unsafe { *from.add(lane) }.widen();
    }
    wide
}

impl<T: Element<Wide = f32>> Band<T> {
    /// Where a tap's channels begin, in elements from the start of the image.
    #[inline(always)]
    fn offset(&self, [rows, columns]: [Taps; 2], row: usize, column: usize) -> usize {
        let Geometry { axes: [height, width], channels } = self.geometry;
        ((rows.first + row * height.dilation) * width.input + columns.first + column * width.dilation) * channels
    }

    /// For `N` channels, the label of the tap where `x` is largest. There must be a tap.
    #[inline(always)]
    unsafe fn choose<const N: usize>(
        &self,
        taps: [Taps; 2],
        channel: usize,
        label: impl Fn(usize, u32) -> [u32; N],
    ) -> [u32; N] {
        let Geometry { axes: [height, width], channels } = self.geometry;
        let next_line = self.x.wrapping_add(height.stride * width.input * channels);
        let (mut best, mut chosen) = ([f32::NEG_INFINITY; N], label(self.offset(taps, 0, 0) + channel, 0));
        for row in 0..taps[0].count {
            for column in 0..taps[1].count {
                let offset = self.offset(taps, row, column) + channel;
                // SAFETY: the tap is within the image, and the caller guarantees the channels.
                let x = unsafe { load::<T, N>(self.x.add(offset)) };
                prefetch(next_line.wrapping_add(offset));
                let label = label(offset, (row * taps[1].count + column) as u32);
                for lane in 0..N {
                    let wins = (x[lane] > best[lane]) | x[lane].is_nan();
                    best[lane] = if wins { x[lane] } else { best[lane] };
                    chosen[lane] = if wins { label[lane] } else { chosen[lane] };
                }
            }
        }
        chosen
    }

    #[inline(always)]
    unsafe fn forward(self) {
        let Geometry { axes: [height, width], channels } = self.geometry;
        let mut out = self.out;
        for line in self.lines.clone() {
            let rows = height.taps(line);
            for column in 0..width.output {
                let taps = [rows, width.taps(column)];
                // SAFETY: the taps are within the image, and the output within the band.
                unsafe {
                    if taps[0].count == 0 || taps[1].count == 0 {
                        std::slice::from_raw_parts_mut(out, channels).fill(f32::NEG_INFINITY);
                    } else {
                        by_channels!(channels, |channel, N| {
                            *out.add(channel).cast() = self.choose::<N>(
                                taps,
                                channel,
                                #[inline(always)]
                                |offset, _| std::mem::transmute::<[f32; N], _>(load(self.values.add(offset))),
                            );
                        });
                    }
                    out = out.add(channels);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn backward(self) {
        let Geometry { axes: [height, width], channels } = self.geometry;
        // SAFETY: the output holds the band.
        unsafe { self.out.write_bytes(0, self.lines.len() * width.input * channels) };
        for line in height.reaching(&self.lines) {
            let rows = height.taps(line);
            for column in 0..width.output {
                let taps = [rows, width.taps(column)];
                if taps[0].count > 0 && taps[1].count > 0 {
                    let gradient = self.values.wrapping_add((line * width.output + column) * channels);
                    // SAFETY: the output is within the image, and there is a tap.
                    unsafe { by_channels!(channels, |channel, N| self.pass_back::<N>(taps, channel, gradient)) }
                }
            }
        }
    }

    /// Adds an output's gradient, for `N` channels, to the inputs in the band that it chose.
    #[inline(always)]
    unsafe fn pass_back<const N: usize>(&self, taps: [Taps; 2], channel: usize, gradient: *const T) {
        let Geometry { axes: [height, width], channels } = self.geometry;
        let band_start = self.lines.start * width.input * channels;
        // SAFETY: the caller guarantees the channels, and only taps within the band are written.
        unsafe {
            let (chosen, gradient) =
                (self.choose(taps, channel, |_, tap| [tap; N]), load::<T, N>(gradient.add(channel)));
            for row in (0..taps[0].count).filter(|row| self.lines.contains(&(taps[0].first + row * height.dilation))) {
                for column in 0..taps[1].count {
                    let tap = (row * taps[1].count + column) as u32;
                    let sums =
                        &mut *self.out.add(self.offset(taps, row, column) + channel - band_start).cast::<[f32; N]>();
                    for lane in 0..N {
                        sums[lane] += if chosen[lane] == tap { gradient[lane] } else { 0.0 };
                    }
                }
            }
        }
    }
}
