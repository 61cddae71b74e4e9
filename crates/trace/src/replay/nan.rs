//! Finding the operation that made a NaN or an infinity.
//!
//! One matters if it ends up in the model's or the optimizer's state, in a result that the program reads, or in one that
//! nothing goes on to use. So a mask's infinities, an overflow that a division undoes, and whatever a `where` discards
//! are passed over.

use std::collections::BTreeMap;
use std::fmt;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;
use tefra_graph::{NodeId, Op};
use tefra_runtime::{Device, Result, Value};

use super::fused;
use super::mismatch::index_of;
use super::op_runner::{OpRunner, last_uses};
use super::player::Player;
use super::taint::{Origin, Taint};
use crate::Trace;
use crate::display::{Operation, counted, short_number, write_kernel};
use crate::format::{Slot, move_slots};
use crate::host_tensor::HostTensor;
use crate::read::{Event, RecordedFlush};

/// What one operand of an operation held.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct InputRange {
    /// The operation that gave it.
    pub operation: Operation,
    /// Its least finite element, if it has any.
    pub min: Option<f64>,
    /// Its greatest.
    pub max: Option<f64>,
    /// The elements that are zero.
    pub zeros: u64,
    /// The elements that are NaN or infinite.
    pub non_finite: u64,
}

impl InputRange {
    fn of(operation: Operation, array: &HostTensor) -> Self {
        let finite = || array.numbers().filter(|number| number.is_finite());
        Self {
            operation,
            min: finite().reduce(f64::min),
            max: finite().reduce(f64::max),
            zeros: finite().filter(|&number| number == 0.0).count() as u64,
            non_finite: (array.len() - finite().count()) as u64,
        }
    }
}

impl fmt::Display for InputRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.min.zip(self.max) {
            Some((min, max)) => write!(f, "{} to {}", short_number(min), short_number(max))?,
            None => write!(f, "nothing finite")?,
        }
        if self.zeros > 0 {
            write!(f, ", {}", counted(self.zeros, "zero"))?;
        }
        if self.non_finite > 0 {
            write!(f, ", {} not finite", self.non_finite)?;
        }
        write!(f, ", from {}", self.operation)
    }
}

/// The first operation that made a NaN or an infinity which mattered.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct NonFinite {
    /// Its step.
    pub step: u64,
    /// The operation; `input` if the NaN came with the data.
    pub operation: Operation,
    /// The first such element: NaN, or an infinity. JSON has it as a string.
    #[serde(serialize_with = "as_text")]
    pub value: f64,
    /// That element's index along each axis.
    pub index: Vec<usize>,
    /// How many the operation made.
    pub count: u64,
    /// What its operands held.
    pub inputs: Vec<InputRange>,
    /// Empty, unless it appears only in a fused kernel, and not when the same operations run one at a time: then these.
    pub kernel: Vec<Operation>,
}

fn as_text<S: serde::Serializer>(number: &f64, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(number)
}

impl fmt::Display for NonFinite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { step, operation, value, index, count, .. } = self;
        let verb = if operation.name == "input" { "was handed in with" } else { "made" };
        let elements = counted(operation.shape.iter().product::<usize>() as u64, "element");
        write!(f, "In step {step}, {operation}")?;
        write!(f, "\n{verb} {value} at {index:?}; {count} of its {elements} went wrong there.")?;
        self.inputs.iter().enumerate().try_for_each(|(number, input)| write!(f, "\n  operand {number}: {input}"))?;
        if !self.kernel.is_empty() {
            write!(f, "\nThat happens only in a fused kernel, so it is a fault of Tefra or of the driver.")?;
        }
        write_kernel(f, &self.kernel)
    }
}

/// A value that the program holds, and that is not all finite.
struct TaintedValue {
    taint: Taint,
    /// Whether an operation has used it. If so, it matters only through that operation's results.
    is_used: bool,
}

struct NanSearch {
    device: Device,
    cpu: OpRunner,
    tainted: FxHashMap<Slot, TaintedValue>,
    origins: BTreeMap<Origin, NonFinite>,
    next_origin: Origin,
}

impl NanSearch {
    /// If these values have an origin that is not deliberate: the earliest among them and all that nothing has used.
    fn find_origin<'a>(&'a self, values: impl Iterator<Item = &'a TaintedValue>) -> Option<NonFinite> {
        let earliest = values.flat_map(|value| value.taint.origins()).min()?;
        let unused = self.tainted.values().filter(|value| !value.is_used);
        self.origins.get(&unused.flat_map(|value| value.taint.origins()).fold(earliest, Origin::min)).cloned()
    }

    fn find_origin_in_unused<'a>(&'a self, slots: impl Iterator<Item = &'a Slot>) -> Option<NonFinite> {
        self.find_origin(slots.filter_map(|slot| self.tainted.get(slot)).filter(|value| !value.is_used))
    }

    fn propagate(
        &mut self,
        flush: &RecordedFlush<'_>,
        id: NodeId,
        operands: &[(Value, Option<Taint>)],
        value: &Value,
    ) -> Result<Option<Taint>> {
        let node = &flush.graph[id];
        if !node.dtype.is_float() || (node.op.is_view() && operands[0].1.is_none()) {
            return Ok(None);
        }
        let result = HostTensor::read(value)?;
        if result.is_finite() {
            return Ok(None);
        }
        let inherited = match node.op {
            Op::Input(number) => self.tainted.get(&flush.call.inputs[number as usize]).map(|held| held.taint.clone()),
            _ => Taint::inherited(&flush.graph, id, operands, &mut self.cpu)?,
        };
        let taint = Taint::of(&node.op, &result, inherited.as_ref(), self.next_origin);
        if let Some(first) = taint.positions(self.next_origin).next() {
            let range = |(&input, (value, _)): (&NodeId, &(Value, _))| {
                let source = fused::view_base(&flush.graph, input);
                Ok(InputRange::of(flush.operation(source), &HostTensor::read(value)?))
            };
            let found = NonFinite {
                step: flush.step,
                operation: flush.operation(id),
                value: result.get(first),
                index: index_of(first, &node.shape),
                count: taint.positions(self.next_origin).count() as u64,
                inputs: node.inputs.iter().zip(operands).map(range).collect::<Result<_>>()?,
                kernel: Vec::new(),
            };
            self.origins.insert(self.next_origin, found);
            self.next_origin += 1;
        }
        Ok(Some(taint))
    }

    /// The kernel that makes what the same operations, one at a time, do not.
    fn find_bad_kernel(&self, flush: &RecordedFlush<'_>, inputs: &[Value]) -> Result<Option<NonFinite>> {
        let inputs = HostTensor::read_all(inputs)?;
        let (results, record) = fused::run_whole(flush, self.device, &inputs, &flush.outputs)?;
        let mismatch = fused::locate(flush, self.device, &inputs, &results, &record.explanation)?;
        Ok(mismatch.and_then(|mismatch| {
            let (element, operation, kernel) = (mismatch.element?, mismatch.operation, mismatch.kernel);
            let (step, value, index) = (flush.step, element.got, element.index);
            Some(NonFinite { step, operation, value, index, count: 1, inputs: Vec::new(), kernel })
        }))
    }

    fn flush(&mut self, flush: &RecordedFlush<'_>, player: &mut Player<'_>) -> Result<Option<NonFinite>> {
        let call = flush.call;
        if let Some(found) = self.find_origin_in_unused(call.released.iter()) {
            return Ok(Some(found));
        }
        let replaced = call.given.iter().map(|&number| &call.inputs[number as usize]);
        call.released.iter().chain(replaced).for_each(|slot| drop(self.tainted.remove(slot)));

        let inputs = player.take_inputs(flush, self.device)?;
        // Clones keep the inputs from being overwritten, in case the flush must run again.
        let outputs = player.launch(flush, self.device, &inputs.clone())?.unwrap_or_default();
        let is_finite = |value: &Value| Ok(!value.dtype().is_float() || HostTensor::read(value)?.is_finite());
        let are_finite = outputs.iter().map(is_finite).collect::<Result<Vec<_>>>()?;
        let mut taint = vec![None; flush.outputs.len()];
        if are_finite.contains(&false) {
            let mut runner = OpRunner::new(self.device);
            let propagate = |id, operands: &[_], value: &Value| self.propagate(flush, id, operands, value);
            let stepped = runner.run_unfused(flush, &inputs, propagate)?;
            taint = stepped.into_iter().map(|(_, taint)| taint).collect();
            if taint.iter().zip(&are_finite).any(|(taint, &is_finite)| taint.is_none() && !is_finite)
                && let Some(found) = self.find_bad_kernel(flush, &inputs)?
            {
                return Ok(Some(found));
            }
        }

        let needed = last_uses(flush);
        let nodes = flush.graph.nodes().iter().zip(&needed).filter(|(_, last)| last.is_some());
        let used: FxHashSet<_> = nodes.flat_map(|(node, _)| &node.inputs).collect();
        for (slot, _) in call.inputs.iter().zip(&flush.inputs).filter(|(_, node)| used.contains(node)) {
            self.tainted.entry(*slot).and_modify(|value| value.is_used = true);
        }
        call.donated.iter().for_each(|slot| drop(self.tainted.remove(slot)));
        for (&(node, slot), taint) in call.outputs.iter().zip(taint) {
            self.tainted.remove(&slot);
            self.tainted
                .extend(taint.map(|taint| (slot, TaintedValue { taint, is_used: used.contains(&NodeId(node)) })));
        }
        if !self.origins.is_empty() {
            let alive: FxHashSet<_> = self.tainted.values().flat_map(|value| value.taint.origins()).collect();
            self.origins.retain(|origin, _| alive.contains(origin));
        }
        let state = call.outputs.iter().filter(|&&(node, _)| flush.graph[NodeId(node)].op == Op::Commit);
        Ok(self.find_origin(state.filter_map(|(_, slot)| self.tainted.get(slot))))
    }
}

impl Trace {
    /// Replays on a device until a NaN or an infinity matters, and names the operation that made it.
    pub fn find_nan(&self, device: Device) -> Result<Option<NonFinite>> {
        self.require_values("the search for a NaN")?;
        let cpu = OpRunner::new(Device::open(Some("cpu"))?);
        let mut search =
            NanSearch { device, cpu, tainted: FxHashMap::default(), origins: BTreeMap::new(), next_origin: 0 };
        let mut player = Player::new(self)?;
        while let Some(event) = player.next()? {
            let found = match event {
                Event::Flush(flush) => search.flush(&flush, &mut player)?,
                Event::Read(slot) => search.find_origin(search.tainted.get(&slot).into_iter()),
                Event::Forget => {
                    let found = search.find_origin_in_unused(search.tainted.keys());
                    search.tainted.clear();
                    found
                }
                Event::Move(moves) => {
                    move_slots(&mut search.tainted, &moves);
                    None
                }
                Event::Submission(_) | Event::Span(..) | Event::Decided(..) => None,
            };
            if found.is_some() {
                return Ok(found);
            }
        }
        Ok(search.find_origin_in_unused(search.tainted.keys()))
    }
}
