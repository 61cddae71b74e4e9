//! Mixed precision: a scope in which matmuls run in a half type, and rounding-sensitive operations give `f32`.

use std::borrow::Cow;
use std::cell::Cell;

use tefra_graph::DType;

use crate::Tensor;

thread_local! {
    static DTYPE: Cell<DType> = const { Cell::new(DType::F32) };
}

/// Runs `work` on this thread with matmuls, convolutions and attention in `bf16` or `f16`. They still accumulate in
/// `f32`, and parameters and their gradients keep their dtype. Losses, sums, softmax, norms other than batch norm,
/// powers and logarithms give `f32`. With `DType::F32`, nothing is converted: that is how to leave part of a model out.
///
/// Put the forward pass and the loss inside. A gradient has the dtypes of its forward operation, wherever `backward` is
/// called. In `f16`, small gradients vanish unless the optimizer's `scaled_backward` stands in for `backward`.
///
/// ```
/// # use tefra_tensor::*;
/// let x = Tensor::ones([2, 2], &Device::cpu()?);
/// let (product, total) = autocast(DType::BF16, || (x.matmul(&x), x.matmul(&x).sum(..)));
/// assert_eq!((product.dtype(), total.dtype()), (DType::BF16, DType::F32));
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn autocast<T>(dtype: DType, work: impl FnOnce() -> T) -> T {
    assert!(dtype.is_float(), "autocast: expected bf16, f16 or f32, but got {dtype}");
    let _guard = AutocastGuard::set(dtype);
    work()
}

/// The dtype of the innermost [`autocast`] on this thread; `F32` outside any.
pub fn autocast_dtype() -> DType {
    DTYPE.get()
}

thread_local_guard! {
    /// Sets the autocast dtype until it is dropped.
    pub struct AutocastGuard(DTYPE: DType)
}

impl AutocastGuard {
    /// Disables autocast, for work whose precision must not depend on its caller.
    pub fn off() -> Self {
        Self::set(DType::F32)
    }
}

/// The dtype of a matmul that would have this one without autocast.
pub fn matmul_dtype(dtype: DType) -> DType {
    if dtype.is_float() && DTYPE.get() != DType::F32 { DTYPE.get() } else { dtype }
}

/// The dtype of a result that is sensitive to rounding or overflow, and would otherwise have this one.
pub fn upcast(dtype: DType) -> DType {
    if dtype.is_float() && DTYPE.get() != DType::F32 { DType::F32 } else { dtype }
}

impl Tensor {
    /// This tensor as an operand of a matmul, a convolution or an attention.
    #[track_caller]
    pub(crate) fn autocasted(&self) -> Cow<'_, Self> {
        let dtype = matmul_dtype(self.dtype());
        match if dtype == self.dtype() { None } else { self.half_copy(dtype) } {
            Some(copy) => Cow::Owned(copy),
            None => self.in_dtype(dtype),
        }
    }

    /// This tensor as the operand of an operation that is sensitive to rounding or overflow.
    #[track_caller]
    pub(crate) fn autocast_to_f32(&self) -> Cow<'_, Self> {
        self.in_dtype(upcast(self.dtype()))
    }

    #[track_caller]
    fn in_dtype(&self, dtype: DType) -> Cow<'_, Self> {
        if self.dtype() == dtype { Cow::Borrowed(self) } else { Cow::Owned(self.to_dtype(dtype)) }
    }
}
