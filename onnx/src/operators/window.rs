//! The sliding windows of convolutions and pools, as their attributes describe them.

use tefra::options::PadMode;
use tefra::{Result, Scalar, Tensor};
use tefra_tensor::internal::WindowAxis;

use super::Call;
use super::call::sizes;
use super::shape::pad_axes;
use crate::error::unsupported;

/// Sizes beyond this could overflow in what follows.
const MAX_SIZE: usize = 1 << 30;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AutoPad {
    None,
    /// As much as keeps the size, with the odd one at the end.
    Upper,
    Lower,
}

impl AutoPad {
    pub fn of(call: &Call<'_>) -> Result<Self> {
        call.choice(
            "auto_pad",
            &[("NOTSET", Self::None), ("VALID", Self::None), ("SAME_UPPER", Self::Upper), ("SAME_LOWER", Self::Lower)],
        )
    }

    /// The padding before and after an axis.
    pub fn split(self, total: i64) -> [i64; 2] {
        let half = total.div_euclid(2);
        if self == Self::Upper { [half, total - half] } else { [total - half, half] }
    }
}

/// An entry for each spatial axis.
pub struct Window {
    pub kernel: Vec<usize>,
    pub strides: Vec<usize>,
    pub dilations: Vec<usize>,
    pub pads: Vec<[i64; 2]>,
}

impl Window {
    /// Over the first input, with only the padding that is listed.
    pub fn as_listed(call: &Call<'_>, kernel: &[usize]) -> Result<Self> {
        let shape = call.value(0)?.shape();
        ensure!(shape.len() == kernel.len() + 2, "a kernel of {kernel:?} does not fit an input of shape {shape:?}");
        Self::of_attributes(call, kernel)
    }

    pub fn of_attributes(call: &Call<'_>, kernel: &[usize]) -> Result<Self> {
        let count = kernel.len();
        if !(1..=3).contains(&count) {
            return Err(unsupported(format_args!("a window of {count} axes")));
        }
        let list = |name, length, least| {
            let list = call.ints(name)?.map_or(Ok(vec![least; length]), sizes)?;
            ensure!(
                list.len() == length && list.iter().all(|size| (least..MAX_SIZE).contains(size)),
                "its {name} are {list:?}"
            );
            Ok(list)
        };
        ensure!(kernel.iter().all(|size| (1..MAX_SIZE).contains(size)), "its kernel is {kernel:?}");
        let pads = list("pads", 2 * count, 0)?;
        let pads = (0..count).map(|axis| [pads[axis] as i64, pads[count + axis] as i64]).collect();
        Ok(Self {
            kernel: kernel.into(),
            strides: list("strides", count, 1)?,
            dilations: list("dilations", count, 1)?,
            pads,
        })
    }

    /// With the padding that `auto_pad` asks for.
    pub fn new(call: &Call<'_>, kernel: &[usize]) -> Result<Self> {
        let (mut window, auto_pad) = (Self::as_listed(call, kernel)?, AutoPad::of(call)?);
        for (axis, &size) in call.value(0)?.shape()[2..].iter().enumerate().filter(|_| auto_pad != AutoPad::None) {
            let total = window.reach(axis, size.div_ceil(window.strides[axis])).saturating_sub(size);
            window.pads[axis] = auto_pad.split(total as i64);
        }
        Ok(window)
    }

    /// The elements that so many windows span.
    pub fn reach(&self, axis: usize, count: usize) -> usize {
        let [kernel, stride, dilation] = [&self.kernel, &self.strides, &self.dilations].map(|list| list[axis]);
        WindowAxis { kernel, stride, padding: 0, dilation }.reach(count.max(1))
    }

    /// The padding of each axis, if it is the same at both ends.
    pub fn symmetric_padding(&self) -> Option<Vec<usize>> {
        self.pads.iter().map(|&[before, after]| usize::try_from(before).ok().filter(|_| before == after)).collect()
    }

    pub fn padded(&self, x: &Tensor, value: impl Into<Scalar>) -> Tensor {
        pad_spatial(x, self.pads.iter().copied(), value)
    }
}

pub fn pad_spatial(x: &Tensor, pads: impl IntoIterator<Item = [i64; 2]>, value: impl Into<Scalar>) -> Tensor {
    pad_axes(x, (2..).zip(pads), PadMode::Constant(value.into()))
}
