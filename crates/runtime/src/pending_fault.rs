//! A fault that a launch may raise, which is known only once the launch has finished.

use std::sync::Arc;

use tefra_graph::Site;
use tefra_plan::{Fault, FaultCell};

use crate::{Error, ErrorKind, Result};

pub(crate) fn fault_error(fault: Fault) -> Error {
    let at = Site::from_tag(fault.tag).map_or("an unknown line".into(), |site| site.to_string());
    let message = if fault.size == tefra_schedule::DIVISOR_CHECK_SIZE && fault.index == i64::from(i32::MIN) {
        format!("integer division by zero, at {at}")
    } else {
        format!("index {} is out of range for size {}, at {at}", fault.index, fault.size)
    };
    Error::new(ErrorKind::Fault, message)
}

/// Marks a value that depends on a bounds check in this launch, or in an earlier one with the same cell.
#[derive(Clone)]
pub(crate) struct PendingFault {
    pub cell: Arc<dyn FaultCell>,
    pub serial: u32,
}

impl PendingFault {
    fn raised(&self) -> Option<Fault> {
        self.cell.peek().filter(|fault| fault.serial <= self.serial)
    }

    /// Fails if the fault was raised. The answer is final once the value is ready.
    pub fn check(&self) -> Result<()> {
        self.raised().map_or(Ok(()), |fault| Err(fault_error(fault)))
    }
}

/// Tells, later, whether a fault stopped the commits of one launch.
pub struct Receipt(pub(crate) PendingFault);

impl Receipt {
    /// Whether the launch is known to have changed no state. It does not wait, so `false` is final only after the launch.
    pub fn is_void(&self) -> bool {
        self.0.raised().is_some()
    }
}
