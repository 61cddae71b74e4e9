//! A scatter of narrow rows, in one pass and on one thread. Sources combine in their order, as they do after a sort.

use tefra_graph::{DType, Reduction};
use tefra_plan::Ty;

use super::{Body, Call};
use crate::element::{Number, with_number, with_reduction};
use crate::kernel::Requirements;

pub struct Scatter {
    pub op: Reduction,
    pub dtype: DType,
    pub width: usize,
    /// The elements of the result.
    pub count: usize,
}

impl Scatter {
    /// An index of -1 lands far beyond the last row, and is left out.
    fn combine<T: Copy>(&self, result: &mut [T], indices: &[i32], source: &[T], combine: impl Fn(T, T) -> T) {
        if self.width == 1 {
            for (&index, &value) in indices.iter().zip(source) {
                if let Some(total) = result.get_mut(index as u32 as usize) {
                    *total = combine(*total, value);
                }
            }
            return;
        }
        for (&index, row) in indices.iter().zip(source.chunks_exact(self.width)) {
            let totals = result.get_mut(index as u32 as usize * self.width..).unwrap_or_default();
            totals.iter_mut().zip(row).for_each(|(total, &value)| *total = combine(*total, value));
        }
    }
}

impl Body for Scatter {
    fn requirements(&self) -> Requirements {
        Requirements { tasks: 1, cycles: self.count, scratch: 0 }
    }

    unsafe fn run(&self, call: &Call<'_>, _: usize) {
        with_number!(Ty::from(self.dtype), T => {
            // SAFETY: those are the primitive's types, and this is the only task.
            let (indices, source, result) = unsafe { (call.input(0), call.input(1), call.result::<T>(0..self.count)) };
            result.fill(T::decode(self.op.identity(self.dtype)));
            with_reduction!(self.op, T, combine => self.combine(result, indices, source, combine))
        })
    }
}
