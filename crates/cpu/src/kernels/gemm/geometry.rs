//! Where a convolution's taps fall in the image that it reads: `x`, or for the input gradient that of `y`.

use tefra_graph::{ConvPass, SlidingWindow};
use tefra_plan::ConvShape;

/// The height or the width. Tap `t` of pixel `p` reads the image at `(p * stride + t * dilation + shift) / divisor`, if
/// that is a whole number within it.
#[derive(Clone, Copy)]
pub struct Axis {
    /// The positions of the sliding window.
    pub pixels: usize,
    pub image: usize,
    pub kernel: usize,
    pub stride: isize,
    pub dilation: isize,
    shift: isize,
    pub divisor: isize,
}

impl Axis {
    /// The height and the width.
    pub fn of(shape: &ConvShape) -> [Self; 2] {
        let SlidingWindow { kernel, stride, padding, dilation } = shape.conv.sliding;
        [0, 1].map(|axis| {
            let [stride, padding, dilation] = [stride, padding, dilation].map(|pair| pair[axis] as isize);
            let (x, y, kernel) = (shape.input[axis], shape.output[axis], kernel[axis] as usize);
            if shape.conv.pass == ConvPass::InputGrad {
                Self { pixels: x, image: y, kernel, stride: 1, dilation: -dilation, shift: padding, divisor: stride }
            } else {
                Self { pixels: y, image: x, kernel, stride, dilation, shift: -padding, divisor: 1 }
            }
        })
    }

    /// Where a tap falls, before the division.
    #[inline(always)]
    pub fn reach(self, pixel: usize, tap: usize) -> isize {
        pixel as isize * self.stride + tap as isize * self.dilation + self.shift
    }

    #[inline(always)]
    pub fn input_at(self, pixel: usize, tap: usize) -> Option<usize> {
        let at = usize::try_from(self.reach(pixel, tap)).ok()?;
        let divisor = self.divisor as usize;
        let at = if divisor == 1 { at } else { at.is_multiple_of(divisor).then_some(at / divisor)? };
        (at < self.image).then_some(at)
    }
}

/// Pixels that follow one another on one line.
#[derive(Clone, Copy)]
pub struct PixelSpan {
    pub image: usize,
    pub y: usize,
    pub x: usize,
    pub count: usize,
    /// How many pixels came before it.
    pub done: usize,
}

/// Cuts consecutive pixels, numbered over all images, at the ends of lines.
#[inline(always)]
pub fn pixel_spans([height, width]: [Axis; 2], first: usize, count: usize) -> impl Iterator<Item = PixelSpan> {
    let (line, x) = (first / width.pixels, first % width.pixels);
    let (image, y) = (line / height.pixels, line % height.pixels);
    let first = PixelSpan { image, y, x, count: count.min(width.pixels - x), done: 0 };
    std::iter::successors(Some(first), move |last| {
        let done = last.done + last.count;
        let (image, y) = if last.y + 1 == height.pixels { (last.image + 1, 0) } else { (last.image, last.y + 1) };
        (done < count).then(|| PixelSpan { image, y, x: 0, count: width.pixels.min(count - done), done })
    })
}
