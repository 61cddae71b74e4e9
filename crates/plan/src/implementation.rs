//! The implementations that can run a step, and the epilogues that each accepts.

use crate::{Instr, Store, hopper};

/// A family of kernels. The scheduler chooses among them by sizes, dtypes and capabilities alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Implementation {
    /// The CPU back end's.
    Cpu,
    /// SPIR-V, in which each thread does its own arithmetic.
    Simt,
    /// SPIR-V on tensor cores.
    CooperativeMatrices,
    /// PTX; see [`hopper`].
    Hopper,
}

impl Implementation {
    /// Whether one of its kernels can end with this fused expression.
    pub fn accepts_epilogue(self, expr: &[Instr], stores: &[Store]) -> bool {
        self != Self::Hopper
            || expr.iter().all(|instr| hopper::can_fuse(expr, instr))
                && stores.iter().all(|store| hopper::can_load_and_store(store.to.dtype))
    }
}
