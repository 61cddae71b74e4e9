//! A file's events in order, each checked before anyone sees it.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tefra_decisions::{Explanation, FlushReason};
use tefra_graph::{DType, Graph, NodeId, Op, Site, Slot as ScalarSlot};
use tefra_runtime::{Flush, Result, Value};

use super::catalog::Catalog;
use crate::display::Operation;
use crate::format::explanations::parse_reason;
use crate::format::framing::{Frames, Tensors};
use crate::format::{self, Call, Frame, Id, Outcome, Slot, Span, Stored, Submission, Text};

/// What came of a flush that was launched.
pub struct Results<'t> {
    pub outcome: Outcome,
    pub explanation: &'t Arc<Explanation>,
}

/// A flush whose graph is valid, and all of whose references hold.
pub struct RecordedFlush<'t> {
    pub frame: format::Flush,
    pub step: u64,
    /// Whether its step ends with it.
    pub ends_step: bool,
    pub call: &'t Call,
    pub device: &'t format::Device,
    /// Whether this release of Tefra recorded it. Another may sum in another order.
    pub same_release: bool,
    pub graph: Graph,
    pub sites: &'t Arc<[Site]>,
    pub inputs: Vec<NodeId>,
    pub outputs: Vec<NodeId>,
    pub reason: FlushReason,
    pub site: Site,
    /// Absent if it failed, or the file ends first.
    pub results: Option<Results<'t>>,
    pub failure: Option<Text>,
}

impl RecordedFlush<'_> {
    /// The flush, ready to run on these values.
    pub fn on<'a>(&'a self, inputs: &'a [Value]) -> Flush<'a> {
        Flush { graph: &self.graph, inputs, outputs: &self.outputs, reason: self.reason, site: self.site }
    }

    pub fn operation(&self, node: NodeId) -> Operation {
        Operation::of(&self.graph, node)
    }

    /// The digest of each output, if the recording has them.
    pub fn digests(&self) -> Option<&[format::Digest]> {
        self.results.as_ref()?.outcome.digests.as_deref()
    }

    pub fn stored(&self) -> Option<&Stored> {
        self.results.as_ref()?.outcome.stored.as_ref()
    }

    /// The node and the tensor of each given input, unless the trace has structure only.
    pub fn given(&self) -> impl Iterator<Item = (NodeId, Id)> {
        self.call.given.iter().map(|&number| self.inputs[number as usize]).zip(self.frame.given.iter().copied())
    }
}

pub enum Event<'t> {
    Flush(Box<RecordedFlush<'t>>),
    Read(Slot),
    Forget,
    Move(Vec<(Slot, Slot)>),
    Submission(Submission),
    Span(Span, Site),
    Decided(format::Decided, Option<Site>),
}

/// The device, dtype and number of elements of a value.
type Held = (Id, DType, usize);

pub struct Cursor<'t> {
    catalog: &'t Catalog,
    frames: Frames,
    /// A frame that was read in search of an outcome.
    ahead: Option<Frame>,
    held: FxHashMap<Slot, Held>,
}

fn require(holds: bool, otherwise: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

impl<'t> Cursor<'t> {
    pub fn new(catalog: &'t Catalog, frames: Frames) -> Self {
        Self { catalog, frames, ahead: None, held: FxHashMap::default() }
    }

    /// The next frame that is no definition.
    fn next_frame(&mut self) -> Result<Option<Frame>> {
        while self.ahead.is_none() {
            match self.frames.next(Tensors::Skip)? {
                None => break,
                Some(Frame::Device(_) | Frame::Site(_) | Frame::Graph(_) | Frame::Sites(_)) => {}
                Some(Frame::Call(_) | Frame::Plan(_)) => {}
                frame => self.ahead = frame,
            }
        }
        Ok(self.ahead.take())
    }

    /// The next flush, past any other events.
    pub fn next_flush(&mut self) -> Result<Option<Box<RecordedFlush<'t>>>> {
        while let Some(event) = self.next()? {
            if let Event::Flush(flush) = event {
                return Ok(Some(flush));
            }
        }
        Ok(None)
    }

    pub fn next(&mut self) -> Result<Option<Event<'t>>> {
        while let Some(frame) = self.next_frame()? {
            let offset = self.frames.offset;
            let event = match frame {
                Frame::Flush(flush) => {
                    self.ahead = self.next_frame()?;
                    let ending = self.ahead.take_if(|next| matches!(next, Frame::Outcome(_) | Frame::Failure(_)));
                    self.flush(flush, ending).map(|flush| flush.map(|flush| Event::Flush(Box::new(flush))))
                }
                Frame::Outcome(_) | Frame::Failure(_) => Err("it is the outcome of no flush".into()),
                Frame::Read(slot) => Ok(Some(Event::Read(slot))),
                Frame::Forget(()) => {
                    self.held.clear();
                    Ok(Some(Event::Forget))
                }
                Frame::Move(moves) => {
                    format::move_slots(&mut self.held, &moves);
                    Ok(Some(Event::Move(moves)))
                }
                Frame::Submission(submission) => Ok(Some(Event::Submission(submission))),
                Frame::Decided(decided) => {
                    let site = decided.site.map(|site| self.catalog.sites.get(site, "site").copied()).transpose();
                    site.map(|site| Some(Event::Decided(decided, site)))
                }
                Frame::Span(span) => {
                    self.catalog.sites.get(span.site, "site").map(|&site| Some(Event::Span(span, site)))
                }
                _ => Ok(None),
            };
            if let Some(event) = event.map_err(|cause| self.frames.invalid(offset, cause))? {
                return Ok(Some(event));
            }
        }
        Ok(None)
    }

    /// `None` for a flush outside the steps that were asked for.
    fn flush(&mut self, frame: format::Flush, ending: Option<Frame>) -> Result<Option<RecordedFlush<'t>>, String> {
        let catalog = self.catalog;
        let start = catalog.start.as_ref().ok_or("the trace has no start")?;
        let step = if catalog.training { frame.step } else { frame.count };
        if !(start.steps.0..=start.steps.1).contains(&step) {
            return Ok(None);
        }
        let call = catalog.calls.get(frame.call, "call")?;
        let sites = catalog.site_lists.get(call.sites, "list of sites")?;
        let graph = self.graph(&frame, call, sites, start.structure_only)?;
        let nodes = graph.nodes().iter().zip(0..);
        let inputs = nodes.filter(|(node, _)| matches!(node.op, Op::Input(_))).map(|(_, id)| NodeId(id)).collect();
        let outputs: Vec<_> = call.outputs.iter().map(|&(node, _)| NodeId(node)).collect();
        let exist = outputs.last().is_some_and(|last| last.index() < graph.nodes().len());
        require(exist && outputs.is_sorted_by(|a, b| a < b), "its outputs are not nodes in ascending order")?;
        let reason = parse_reason(&call.reason).unwrap_or(FlushReason::Requested);
        let ends_step = reason.ends_step(catalog.training);
        let mut flush = RecordedFlush {
            frame,
            step,
            ends_step,
            call,
            device: catalog.devices.get(call.device, "device")?,
            same_release: &*start.writer == env!("CARGO_PKG_VERSION"),
            graph,
            sites,
            inputs,
            outputs,
            reason,
            site: *catalog.sites.get(call.site, "site")?,
            results: None,
            failure: None,
        };
        match ending {
            Some(Frame::Outcome(outcome)) => flush.results = Some(self.results(&flush, outcome)?),
            Some(Frame::Failure(message)) => flush.failure = Some(message),
            _ => {}
        }
        self.move_values(&flush, start.structure_only)?;
        Ok(Some(flush))
    }

    fn graph(&self, frame: &format::Flush, call: &Call, sites: &[Site], structure_only: bool) -> Result<Graph, String> {
        let nodes = self.catalog.graphs.get(call.graph, "graph")?;
        require(nodes.len() == sites.len(), "its graph and its list of sites differ in length")?;
        let mut graph = Graph::default();
        for &bits in &frame.scalars {
            graph.push_scalar(bits);
        }
        for (node, &site) in nodes.iter().zip(sites) {
            // A node has at most one scalar, which bounds the zeros that stand in for those that were left out.
            if let (Op::Scalar(ScalarSlot(slot)) | Op::Random(ScalarSlot(slot)), true) = (&node.op, structure_only) {
                while graph.scalars().len() <= (*slot as usize).min(nodes.len()) {
                    graph.push_scalar(0);
                }
            }
            graph.push(node.clone(), site);
        }
        graph.validate().map_err(|violation| format!("in its graph, {violation}"))?;
        Ok(graph)
    }

    fn results(&self, flush: &RecordedFlush<'_>, outcome: Outcome) -> Result<Results<'t>, String> {
        let (explanation, needed) = self.catalog.plans.get(outcome.plan, "plan")?;
        let (nodes, missed) = (flush.graph.nodes().len(), outcome.miss.as_ref().and_then(|miss| miss.node));
        let exist = *needed <= nodes && missed.is_none_or(|node| (node as usize) < nodes);
        require(exist, "its plan names a node that its graph lacks")?;
        let digests = outcome.digests.as_ref().map(Vec::len);
        require(digests.is_none_or(|digests| digests == flush.outputs.len()), "it has not one digest for each output")?;
        if let Some(stored) = &outcome.stored {
            for (tensors, nodes) in [(&stored.inputs, &flush.inputs), (&stored.outputs, &flush.outputs)] {
                require(tensors.len() == nodes.len(), "it has not one stored tensor for each input and output")?;
                for (&id, &node) in tensors.iter().zip(nodes) {
                    self.catalog.check_tensor(id, &flush.graph[node])?;
                }
            }
        }
        Ok(Results { outcome, explanation })
    }

    /// Follows what a flush does to the slots, and checks that each input finds a value of its type.
    fn move_values(&mut self, flush: &RecordedFlush<'_>, structure_only: bool) -> Result<(), String> {
        let RecordedFlush { call, graph, .. } = flush;
        let type_of = |node: NodeId| (call.device, graph[node].dtype, graph[node].count());
        require(call.inputs.len() == flush.inputs.len(), "it has not one slot for each input")?;
        let exist = call.given.last().is_none_or(|&last| (last as usize) < flush.inputs.len());
        require(exist && call.given.is_sorted_by(|a, b| a < b), "its given inputs are not inputs in ascending order")?;
        let tensors = if structure_only { 0 } else { call.given.len() };
        require(flush.frame.given.len() == tensors, "it has not one tensor for each given input")?;
        flush.given().try_for_each(|(node, id)| self.catalog.check_tensor(id, &graph[node]))?;

        for slot in &call.released {
            self.held.remove(slot);
        }
        for &number in &call.given {
            self.held.insert(call.inputs[number as usize], type_of(flush.inputs[number as usize]));
        }
        for (number, (slot, &node)) in call.inputs.iter().zip(&flush.inputs).enumerate() {
            if self.held.get(slot) != Some(&type_of(node)) {
                return Err(format!("slot {slot} holds no value that fits its input {number}"));
            }
        }
        for slot in &call.donated {
            self.held.remove(slot);
        }
        if flush.results.is_some() {
            self.held.extend(call.outputs.iter().map(|&(node, slot)| (slot, type_of(NodeId(node)))));
        }
        Ok(())
    }
}
