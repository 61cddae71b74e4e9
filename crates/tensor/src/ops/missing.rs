//! Operations that replace NaN or leave it out.

use tefra_graph::{DType, Reduction};

use super::options::NanToNum;
use super::reduction::ReduceDims;
use crate::args::constant;
use crate::{Axes, Tensor};

impl Tensor {
    /// Zero in place of NaN, and the largest and the lowest number in place of the infinities.
    #[track_caller]
    pub fn nan_to_num(&self) -> Self {
        self.nan_to_num_with(NanToNum::new())
    }

    /// As [`Tensor::nan_to_num`], with any replacements.
    #[track_caller]
    pub fn nan_to_num_with(&self, options: NanToNum) -> Self {
        let largest: f64 = match self.dtype() {
            DType::F32 => f32::MAX.into(),
            DType::F16 => half::f16::MAX.into(),
            DType::BF16 => half::bf16::MAX.into(),
            _ => return self.alias(),
        };
        let x = self.eq(constant(f64::INFINITY)).where_cond(options.posinf.unwrap_or(largest), self);
        let x = self.eq(constant(f64::NEG_INFINITY)).where_cond(options.neginf.unwrap_or(-largest), x);
        self.isnan().where_cond(options.nan, x).to_dtype(self.dtype())
    }

    /// As [`Tensor::sum`], without the NaNs.
    #[track_caller]
    pub fn nansum(&self, axes: impl Axes) -> Self {
        ReduceDims::new("nansum", self, &axes);
        self.isnan().where_cond(constant(false), self).sum(axes)
    }

    /// As [`Tensor::mean`], without the NaNs.
    #[track_caller]
    pub fn nanmean(&self, axes: impl Axes) -> Self {
        self.expect_float("nanmean");
        let (dims, is_number) = (ReduceDims::new("nanmean", self, &axes), self.eq(self));
        let sum = dims.reduce(Reduction::Sum, &is_number.where_cond(self, constant(0)));
        dims.finish(&(sum / is_number.count(dims)), self.dtype())
    }
}
