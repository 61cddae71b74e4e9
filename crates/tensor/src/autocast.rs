//! Mixed precision: a scope in which products run in a half type, and what is sensitive to rounding gives `f32`.

use std::borrow::Cow;
use std::cell::Cell;
use std::marker::PhantomData;

use tefra_graph::DType;

use crate::Tensor;

thread_local! {
    static DTYPE: Cell<DType> = const { Cell::new(DType::F32) };
}

/// Runs `work` on this thread with products, convolutions and attention in `bf16` or `f16`. They still add up in `f32`,
/// and parameters and their gradients keep their dtype. Losses, sums, softmax, norms other than batch norm, powers and
/// logarithms give `f32`. With `DType::F32`, nothing is converted: that is how to leave part of a model out.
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

/// Sets the dtype of products until it is dropped.
pub struct AutocastGuard(DType, PhantomData<*const ()>);

impl AutocastGuard {
    fn set(dtype: DType) -> Self {
        Self(DTYPE.replace(dtype), PhantomData)
    }

    /// For work whose precision must not depend on where it is called from.
    pub fn off() -> Self {
        Self::set(DType::F32)
    }
}

impl Drop for AutocastGuard {
    fn drop(&mut self) {
        DTYPE.set(self.0);
    }
}

/// The dtype of a product that would otherwise have this one.
pub fn lowered(dtype: DType) -> DType {
    if dtype.is_float() && DTYPE.get() != DType::F32 { DTYPE.get() } else { dtype }
}

/// The dtype of a result that is sensitive to rounding or overflow, and would otherwise have this one.
pub fn precise(dtype: DType) -> DType {
    if dtype.is_float() && DTYPE.get() != DType::F32 { DType::F32 } else { dtype }
}

impl Tensor {
    /// This tensor as an operand of a product.
    #[track_caller]
    pub(crate) fn autocasted(&self) -> Cow<'_, Self> {
        let dtype = lowered(self.dtype());
        match if dtype == self.dtype() { None } else { self.half_copy(dtype) } {
            Some(copy) => Cow::Owned(copy),
            None => self.in_dtype(dtype),
        }
    }

    /// This tensor as the operand of an operation that is sensitive to rounding or overflow.
    #[track_caller]
    pub(crate) fn made_precise(&self) -> Cow<'_, Self> {
        self.in_dtype(precise(self.dtype()))
    }

    #[track_caller]
    fn in_dtype(&self, dtype: DType) -> Cow<'_, Self> {
        if self.dtype() == dtype { Cow::Borrowed(self) } else { Cow::Owned(self.to_dtype(dtype)) }
    }
}
