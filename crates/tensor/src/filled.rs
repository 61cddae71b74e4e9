//! Tensors that hold one number everywhere: scalar operands, zeros and ones. They take no device memory.

use std::cell::RefCell;
use std::sync::Arc;

use tefra_graph::{DType, shape_of};

use crate::free_list::FreeList;
use crate::stream::{DataSource, TensorData};
use crate::{Device, Scalar, Tensor};

/// This thread's filled tensors. Nothing signals that one is dropped, so a periodic sweep finds them.
struct FilledPool {
    free: FreeList<TensorData>,
    live: Vec<Arc<TensorData>>,
    /// The length of `live` at which to sweep next: twice what survived the last sweep.
    sweep_at: usize,
}

thread_local! {
    static POOL: RefCell<FilledPool> = const { RefCell::new(FilledPool { free: FreeList::new(), live: Vec::new(), sweep_at: 0 }) };
}

impl Tensor {
    /// One number everywhere. See [`DataSource::Filled`] for `structural`.
    pub(crate) fn filled(value: Scalar, structural: bool, dtype: DType, shape: &[usize], device: Device) -> Self {
        let source = DataSource::Filled { bits: value.encode(dtype), structural };
        POOL.with_borrow_mut(|FilledPool { free, live, sweep_at }| {
            if free.is_empty() && live.len() >= *sweep_at {
                live.extract_if(.., |data| Arc::strong_count(data) == 1).for_each(|data| free.recycle(data));
                *sweep_at = 2 * live.len() + 16;
            }
            let data = free.allocate(|| TensorData::new(shape_of(shape), dtype, device, source));
            live.push(data.clone());
            data.into()
        })
    }

    /// Zeros of any shape, with this tensor's dtype and device.
    pub(crate) fn zeros_of(&self, shape: &[usize]) -> Self {
        Self::filled(0.into(), true, self.dtype(), shape, self.device())
    }
}
