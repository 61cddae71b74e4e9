//! Faults that kernels raise, such as an index out of range, and the values that depend on them.
//!
//! A fault cell is never cleared. Once its fault has been reported, the stream takes a new cell, while the values that
//! were computed from the fault keep the old one, and so keep failing.

use std::sync::Arc;

use tefra_graph::{Graph, Op, Site};
use tefra_plan::{Fault, FaultCell};

use crate::{Device, Error, ErrorKind, Result, Value, WeakId};

fn fault_error(fault: Fault) -> Error {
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
    cell: Arc<dyn FaultCell>,
    serial: u32,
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
pub struct Receipt(PendingFault);

impl Receipt {
    /// Whether the launch is known to have changed no state. It does not wait, so `false` is final only after the launch.
    pub fn is_void(&self) -> bool {
        self.0.raised().is_some()
    }
}

/// The fault cell of one stream of flushes.
#[derive(Default)]
pub struct Faults {
    cell: Option<Arc<dyn FaultCell>>,
    serial: u32,
    alive: Arc<()>,
}

impl Faults {
    /// Identifies the current cell, until its fault has been reported.
    pub(crate) fn weak_id(&self) -> WeakId {
        WeakId::of(&self.alive)
    }

    /// Whether a fault is waiting to be reported. It does not wait for the device.
    pub fn is_raised(&self) -> bool {
        self.cell.as_ref().is_some_and(|cell| cell.peek().is_some())
    }

    /// Returns the fault that is waiting, if any, which lets state change again.
    pub fn report(&mut self) -> Result<()> {
        let Some(fault) = self.cell.as_ref().and_then(|cell| cell.peek()) else { return Ok(()) };
        *self = Self::default();
        Err(fault_error(fault))
    }

    /// Prepares a value to be an input. If it has a pending fault in another cell, which this stream cannot propagate,
    /// this waits for the value and checks it.
    pub fn admit(&self, value: &Value) -> Result<Value> {
        match &value.fault {
            Some(fault) if !self.cell.as_ref().is_some_and(|cell| Arc::ptr_eq(cell, &fault.cell)) => {
                value.wait()?;
                fault.check().map(|()| Value { fault: None, ..value.clone() })
            }
            _ => Ok(value.clone()),
        }
    }

    /// The cell and the serial of the next launch. The serial saturates, which can only make more values fail.
    pub(crate) fn next(&mut self, device: Device) -> Result<(&Arc<dyn FaultCell>, u32)> {
        let cell = match self.cell.take() {
            Some(cell) => cell,
            None => device.0.backend.fault_cell()?.into(),
        };
        self.serial = self.serial.saturating_add(1);
        Ok((self.cell.insert(cell), self.serial))
    }

    /// A handle to the outcome of the next launch.
    pub fn receipt(&mut self, device: Device) -> Result<Receipt> {
        let before = self.serial;
        let receipt = self.next(device).map(|(cell, serial)| Receipt(PendingFault { cell: cell.clone(), serial }));
        self.serial = before;
        receipt
    }

    /// For each node, the latest launch whose checks it depends on, or 0.
    pub(crate) fn propagate(graph: &Graph, inputs: &[Value], serial: u32) -> Vec<u32> {
        let mut serials = Vec::with_capacity(graph.nodes().len());
        for node in graph.nodes() {
            serials.push(match node.op {
                Op::Input(number) => inputs[number as usize].fault.as_ref().map_or(0, |fault| fault.serial),
                Op::Commit => serials[node.inputs[1].index()],
                ref op if op.can_fault() => serial,
                _ => node.inputs.iter().map(|input| serials[input.index()]).max().unwrap_or(0),
            });
        }
        serials
    }

    /// What a value with this serial from [`Self::propagate`] must check when it is read.
    pub(crate) fn pending(&self, serial: u32) -> Option<PendingFault> {
        self.cell.as_ref().filter(|_| serial > 0).map(|cell| PendingFault { cell: cell.clone(), serial })
    }
}
