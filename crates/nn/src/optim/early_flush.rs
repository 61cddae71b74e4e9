//! Flushing gradients before their update, in a loop whose shapes keep changing.
//!
//! Each new shape needs a plan, and in a small model most of a plan is the update, which is the same for all shapes.
//! Flushed apart, the update is planned once. It is then no longer fused with the gradients, which changes no bit.

use tefra_tensor::internal::{FlushReason, flush_silently};
use tefra_tensor::{DType, Device, Result};

use super::flat::GradBucket;

/// A loop of one shape settles on its plan in fewer steps.
const NEW_PLANS_IN_A_ROW: usize = 8;

/// Writing and reading a larger gradient takes longer than planning its update.
const MAX_MEAN_BYTES: usize = 256 << 10;

#[derive(Default)]
pub struct EarlyFlush {
    /// The steps in a row that needed a plan. It stays at the limit, or the loop would need its earlier plans again.
    new_plans: usize,
}

impl EarlyFlush {
    #[track_caller]
    pub fn before_update(&self, buckets: &[GradBucket]) {
        let bytes = || buckets.iter().map(|bucket| bucket.gradient.numel() * DType::F32.size()).sum::<usize>();
        if self.new_plans == NEW_PLANS_IN_A_ROW && bytes() <= buckets.len() * MAX_MEAN_BYTES {
            flush_silently(FlushReason::Gradients);
        }
    }

    /// Runs the flush that ends a step on these devices, and notes whether it needed a plan.
    pub fn watch(&mut self, devices: &[Device], flush: impl FnOnce() -> Result<()>) -> Result<()> {
        let plans = || devices.iter().map(|device| device.counters().plans_built).sum::<u64>();
        let (before, result) = (plans(), flush());
        if self.new_plans < NEW_PLANS_IN_A_ROW {
            self.new_plans = if plans() > before { self.new_plans + 1 } else { 0 };
        }
        result
    }
}
