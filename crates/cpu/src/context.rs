//! What one launch gives its steps: addresses, scalars, and a place for faults.

use std::sync::OnceLock;

use parking_lot::Mutex;
use tefra_graph::Slot;
use tefra_plan::{BufferId, Fault, FaultCell, Launch, Offset};

use crate::isa::Isa;
use crate::memory::Allocation;

#[derive(Default)]
pub struct FirstFault(OnceLock<Fault>);

impl FaultCell for FirstFault {
    fn peek(&self) -> Option<Fault> {
        self.0.get().copied()
    }
}

/// From the start of a buffer to the end of its binding.
#[derive(Clone, Copy)]
pub struct Span {
    pub start: *mut u8,
    pub bytes: usize,
}

pub struct LaunchContext<'a> {
    pub isa: Isa,
    buffers: Vec<Span>,
    scalars: Vec<u64>,
    serial: u32,
    faults: &'a FirstFault,
    /// The running step's fault at the least position. Unlike the first in time, that does not depend on scheduling.
    pending: Mutex<Option<([usize; 2], Fault)>>,
}

// SAFETY: the addresses are of bindings that outlive the context, and the tasks of a step write different elements.
unsafe impl Sync for LaunchContext<'_> {}

impl<'a> LaunchContext<'a> {
    pub fn new(isa: Isa, launch: &Launch<'a>, bindings: &[&'a Allocation], faults: &'a FirstFault) -> Self {
        let buffers = launch.plan.buffers.iter().map(|place| {
            let binding = bindings[place.binding];
            Span {
                start: binding.start().wrapping_add(place.offset),
                bytes: binding.bytes().saturating_sub(place.offset),
            }
        });
        let (scalars, serial) = (launch.scalars.to_vec(), launch.serial);
        Self { isa, buffers: buffers.collect(), scalars, serial, faults, pending: Mutex::new(None) }
    }

    pub fn buffer(&self, buffer: BufferId) -> Span {
        self.buffers[buffer.0 as usize]
    }

    pub fn scalar(&self, slot: Slot) -> u64 {
        self.scalars[slot.0 as usize]
    }

    pub fn set_scalar(&mut self, slot: Slot, value: u64) {
        self.scalars[slot.0 as usize] = value;
    }

    #[inline]
    pub fn resolve(&self, offset: &Offset) -> isize {
        if offset.moving.is_empty() { offset.fixed } else { offset.resolve(&self.scalars) }
    }

    pub fn has_no_fault(&self) -> bool {
        self.faults.peek().is_none()
    }

    /// Notes an index outside `0..size` at a position of the running step.
    pub fn raise(&self, position: [usize; 2], tag: Slot, index: i64, size: usize) {
        let mut pending = self.pending.lock();
        if pending.is_none_or(|(least, _)| position < least) {
            let fault = Fault { tag: self.scalar(tag) as u32, serial: self.serial, index, size: size as u32 };
            *pending = Some((position, fault));
        }
    }

    /// Ends a step: its fault goes to the cell, unless that has one already.
    pub fn end_step(&mut self) {
        if let Some((_, fault)) = self.pending.get_mut().take() {
            self.faults.0.get_or_init(|| fault);
        }
    }
}
