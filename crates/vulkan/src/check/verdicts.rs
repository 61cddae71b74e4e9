//! Which kernels have passed their check, and what a device goes without because others have not.

use std::fmt;

use rustc_hash::FxHashSet;
use tefra_graph::DType;
use tefra_plan::{DeviceReport, GpuLimits, Implementation, KernelKind, Native, Step};

/// What is given up when a kernel fails. It is more than that kernel, or a result's bits would depend on which tile and
/// epilogue it happened to get.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TensorCores {
    Ptx,
    Matrices(DType),
}

impl TensorCores {
    /// Those that a step runs on.
    pub fn of(step: &Step) -> Option<Self> {
        Some(match (step.kind.implementation(Some(&GpuLimits::MINIMUM)), &step.kind) {
            (Implementation::Hopper, _) => Self::Ptx,
            (Implementation::Simt, _) => return None,
            (_, KernelKind::Gemm(gemm)) => Self::Matrices(gemm.b.dtype),
            (_, KernelKind::Int8Gemm(gemm)) => Self::Matrices(gemm.b.dtype),
            (_, KernelKind::Attention(attention)) => Self::Matrices(attention.query.dtype),
            _ => unreachable!("{} does not run on matrices", step.kernel_name()),
        })
    }
}

impl fmt::Display for TensorCores {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ptx => f.write_str("Hopper's instructions"),
            Self::Matrices(dtype) => write!(f, "cooperative matrices of {dtype}"),
        }
    }
}

#[derive(Default)]
pub struct Verdicts {
    /// The miniatures that have passed.
    pub passed: FxHashSet<Step>,
    /// What is no longer used, and why.
    pub failed: Vec<(TensorCores, String)>,
}

impl Verdicts {
    /// The limits without what has failed.
    pub fn narrow(&self, mut limits: GpuLimits) -> GpuLimits {
        for (cores, _) in &self.failed {
            match *cores {
                TensorCores::Ptx => limits.native = Native::FailedCheck,
                TensorCores::Matrices(dtype) => limits.matrices = limits.matrices.without(dtype),
            }
        }
        limits
    }

    /// The report likewise.
    pub fn amend(&self, mut report: DeviceReport) -> DeviceReport {
        for (cores, failure) in &self.failed {
            match *cores {
                TensorCores::Ptx => report.native = Some(Native::FailedCheck),
                TensorCores::Matrices(dtype) => report.matrices.retain(|shape| shape.operands != dtype),
            }
            report.failed_checks.push(failure.clone());
        }
        report
    }
}
