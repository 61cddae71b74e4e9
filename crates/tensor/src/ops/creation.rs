//! Tensors from nothing.

use tefra_graph::DType;

use super::promotion::promote;
use crate::args::{constant, resolve_shape};
use crate::{Device, Scalar, Sizes, Tensor};

impl Tensor {
    /// `f32` zeros.
    #[track_caller]
    pub fn zeros(shape: impl Sizes, device: &Device) -> Self {
        Self::filled(0.into(), true, DType::F32, &resolve_shape("zeros", &shape.list()), *device)
    }

    /// `f32` ones.
    #[track_caller]
    pub fn ones(shape: impl Sizes, device: &Device) -> Self {
        Self::filled(1.into(), true, DType::F32, &resolve_shape("ones", &shape.list()), *device)
    }

    /// One value everywhere: `f32` for a float, `i64` for an integer, or `bool`.
    #[track_caller]
    pub fn full(shape: impl Sizes, value: impl Into<Scalar>, device: &Device) -> Self {
        let value = value.into();
        Self::filled(value, false, value.dtype(), &resolve_shape("full", &shape.list()), *device)
    }

    /// Zeros with this tensor's shape, dtype and device.
    pub fn zeros_like(&self) -> Self {
        self.zeros_of(self.shape())
    }

    /// Ones with this tensor's shape, dtype and device.
    pub fn ones_like(&self) -> Self {
        Self::filled(1.into(), true, self.dtype(), self.shape(), self.device())
    }

    /// One value everywhere, with this tensor's shape, dtype and device.
    #[track_caller]
    pub fn full_like(&self, value: impl Into<Scalar>) -> Self {
        let (value, dtype) = (value.into(), self.dtype());
        assert!(value.fits(dtype), "full_like: the number {value:?} does not fit in {dtype}");
        Self::filled(value, false, dtype, self.shape(), self.device())
    }

    /// `0, 1, ...` up to but not including `end`: `i64` for an integer, and `f32` for a float.
    #[track_caller]
    pub fn arange(end: impl Into<Scalar>, device: &Device) -> Self {
        let end = end.into();
        Self::iota([steps_between(0.into(), end, 1.into())][..].into(), *device)
            .to_dtype(promote(end.dtype(), DType::I64))
    }

    /// `start, start + step, ...` up to but not including `end`: `i64` if all three are integers, and otherwise `f32`.
    #[track_caller]
    pub fn arange_with(
        start: impl Into<Scalar>,
        end: impl Into<Scalar>,
        step: impl Into<Scalar>,
        device: &Device,
    ) -> Self {
        let (start, end, step) = (start.into(), end.into(), step.into());
        let dtype = [start, end, step].map(Scalar::dtype).into_iter().fold(DType::I64, promote);
        Self::iota([steps_between(start, end, step)][..].into(), *device).to_dtype(dtype) * step + start
    }

    /// `steps` evenly spaced `f32` numbers from `start` to `end`, both included.
    #[track_caller]
    pub fn linspace(start: f64, end: f64, steps: usize, device: &Device) -> Self {
        let (position, last) = (Self::iota([steps][..].into(), *device), steps.saturating_sub(1));
        let step = (end - start) / last.max(1) as f64;
        // Each half is measured from its own end, so both ends are exact.
        position.le(constant(last / 2)).where_cond(&position * step + start, (&position - constant(last)) * step + end)
    }

    /// The `f32` identity matrix.
    #[track_caller]
    pub fn eye(size: usize, device: &Device) -> Self {
        let shape = resolve_shape("eye", &[size, size].list());
        let position = Self::iota(shape[..1].into(), *device);
        position.unsqueeze(1).eq(&position).to_dtype(DType::F32)
    }

    /// The indices of an axis as `i32`, in a shape that broadcasts to this tensor's.
    #[track_caller]
    pub(crate) fn arange_along(&self, axis: usize) -> Self {
        let sizes = self.shape().iter().enumerate().map(|(other, &size)| if other == axis { size } else { 1 });
        Self::iota(sizes.collect(), self.device())
    }
}

#[track_caller]
fn steps_between(start: Scalar, end: Scalar, step: Scalar) -> usize {
    let [from, to, by] = [start, end, step].map(Scalar::to_f64);
    let leads_there = by != 0.0 && (to - from) / by >= 0.0 && [from, to, by].iter().all(|value| value.is_finite());
    assert!(leads_there, "arange: steps of {by} do not lead from {from} to {to}");
    match (start, end, step) {
        (Scalar::Integer(start), Scalar::Integer(end), Scalar::Integer(step)) => {
            end.abs_diff(start).div_ceil(step.unsigned_abs()) as usize
        }
        _ => ((to - from) / by).ceil() as usize,
    }
}
