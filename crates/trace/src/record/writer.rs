//! From flushes to frames.

use tefra_decisions::{FlushReason, FlushRecord};
use tefra_graph::{Graph, Op, Start, Window};
use tefra_runtime::{Device, Flush, LaunchResult, Result, Value, WeakId};

use super::definitions::{Definitions, FrameSink};
use super::slots::Slots;
use super::steps::StepCounter;
use super::timings::read_untimed;
use crate::format::explanations::reason_name;
use crate::format::{self, Call, Frame, Id, Outcome, Slot, Stored, Text, nanos};

/// How much is written about a flush. Each level includes those before it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Detail {
    /// No user's data, and so nothing is read from the device.
    Structure,
    /// All that a replay needs.
    Inputs,
    /// A digest of each result.
    Digests,
    /// Each input and result in full.
    Values,
}

/// A flush whose outcome has yet to be written.
pub struct OpenFlush {
    pub serial: u64,
    detail: Detail,
    reason: FlushReason,
    outputs: Vec<Slot>,
    stored_inputs: Vec<Id>,
}

pub struct TraceWriter {
    pub definitions: Definitions,
    slots: Slots,
    serial: u64,
}

/// The scalars that say where windows begin, which a plan's bounds depend on; zero for the rest.
fn structural_scalars(graph: &Graph) -> Vec<u64> {
    let mut scalars = Vec::new();
    for node in graph.nodes() {
        if let Op::Slice(Window { start: Start::Moving(slot), .. })
        | Op::Overwrite(Window { start: Start::Moving(slot), .. }) = node.op
        {
            let slot = slot.0 as usize;
            scalars.resize(scalars.len().max(slot + 1), 0);
            scalars[slot] = graph.scalars()[slot];
        }
    }
    scalars
}

impl TraceWriter {
    pub fn new(sink: FrameSink) -> Self {
        Self { definitions: Definitions::new(sink), slots: Slots::default(), serial: 0 }
    }

    /// Starts a section that refers to no earlier frame.
    pub fn reset(&mut self) {
        self.definitions.resolve_sites();
        self.definitions.forget();
        self.slots = Slots::default();
        self.definitions.write(Frame::Forget(()));
    }

    /// Writes a flush before it runs, so that one that never returns is in the file too.
    pub fn begin(
        &mut self,
        device: Device,
        flush: &Flush<'_>,
        faults: &WeakId,
        steps: &StepCounter,
        detail: Detail,
    ) -> Result<OpenFlush> {
        let moves = self.slots.move_idle(steps.current());
        if !moves.is_empty() {
            self.definitions.write(Frame::Move(moves));
        }
        let released = self.slots.sweep();
        let faults = self.slots.hold(faults);
        let (mut given, mut tensors, mut inputs, mut stored_inputs) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for (number, value) in flush.inputs.iter().enumerate() {
            let weak_id = value.weak_id();
            let is_given = self.slots.of(&weak_id).is_none();
            let is_stored = detail >= if is_given { Detail::Inputs } else { Detail::Values };
            let tensor = if is_stored { Some(self.definitions.tensor(read_untimed(value)?.bytes)) } else { None };
            if is_given {
                given.push(number as u32);
                tensors.extend(tensor);
            }
            stored_inputs.extend(tensor);
            inputs.push(self.slots.hold(&weak_id));
        }
        let donated = flush.inputs.iter().filter(|value| value.is_donated());
        let donated = donated.filter_map(|value| self.slots.vacate(&value.weak_id())).collect();
        let outputs: Vec<_> = flush.outputs.iter().map(|_| self.slots.reserve()).collect();

        let definitions = &mut self.definitions;
        let (graph, sites) = definitions.graph(flush.graph);
        let call = Call {
            device: definitions.device(device),
            graph,
            sites,
            reason: reason_name(flush.reason).into(),
            site: definitions.site(flush.site),
            released,
            faults,
            given,
            inputs,
            donated,
            outputs: flush.outputs.iter().map(|node| node.0).zip(outputs.iter().copied()).collect(),
        };
        self.serial += 1;
        let frame = format::Flush {
            serial: self.serial,
            step: steps.by_optimizer,
            count: steps.by_flush,
            since: nanos(steps.since),
            call: definitions.define(call, Frame::Call),
            scalars: match detail {
                Detail::Structure => structural_scalars(flush.graph),
                _ => flush.graph.scalars().to_vec(),
            },
            given: tensors,
        };
        definitions.write(Frame::Flush(frame));
        Ok(OpenFlush { serial: self.serial, detail, reason: flush.reason, outputs, stored_inputs })
    }

    /// Writes the outcome of a flush.
    pub fn end(&mut self, open: OpenFlush, launched: &LaunchResult) -> Result<()> {
        if open.reason == FlushReason::OptimizerStep && self.definitions.has_new_sites {
            self.definitions.resolve_sites();
        }
        let frame = match launched {
            Ok((values, record)) => Frame::Outcome(self.outcome(open, values, record)?),
            Err(error) => {
                self.slots.abandon(open.outputs.into_iter());
                Frame::Failure(Text(error.to_string()))
            }
        };
        self.definitions.write(frame);
        Ok(())
    }

    fn outcome(&mut self, open: OpenFlush, values: &[Value], record: &FlushRecord) -> Result<Outcome> {
        let (mut digests, mut stored_outputs) = (Vec::new(), Vec::new());
        for (&slot, value) in open.outputs.iter().zip(values) {
            self.slots.fill(slot, value.weak_id());
            if open.detail >= Detail::Digests {
                let array = read_untimed(value)?;
                digests.push(array.digest());
                stored_outputs.extend((open.detail == Detail::Values).then(|| self.definitions.tensor(array.bytes)));
            }
        }
        let stored = Stored { inputs: open.stored_inputs, outputs: stored_outputs };
        Ok(Outcome {
            plan: self.definitions.plan(&record.explanation),
            miss: record.miss.as_ref().map(Into::into),
            specialized_after: record.specialized_after.map(|runs| runs as u64),
            live_bytes: record.live_bytes,
            digests: (open.detail >= Detail::Digests).then_some(digests),
            stored: (open.detail == Detail::Values).then_some(stored),
        })
    }

    /// Notes that the program has read a value.
    pub fn note_read(&mut self, value: &Value) {
        if let Some(slot) = self.slots.of(&value.weak_id()) {
            self.definitions.write(Frame::Read(slot));
        }
    }
}

pub fn start_frame(structure_only: bool, steps: (u64, u64), cause: Option<&str>) -> Frame {
    let (writer, cause) = (env!("CARGO_PKG_VERSION").into(), cause.map(Into::into));
    Frame::Start(format::Start { writer, structure_only, steps, cause })
}
