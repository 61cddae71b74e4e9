//! Runs a program's nodes in order. Each records tensor operations, which the scheduler fuses as it does a script's.

use std::cell::Cell;

use tefra::nn::{Forward, Linear};
use tefra::{DType, Device, Result, Tensor};
use tefra_graph::{ScopeName, Site, SiteInfo};
use tefra_tensor::internal::SiteGuard;

use super::program::{Graph, Node, Operation, Slot};
use crate::error::{catching, invalid, unsupported, within};
use crate::operators::{Call, StepBudget, resolve_axis};
use crate::value::{Entry, Host, Number, Value};

pub struct Interpreter<'a> {
    pub slots: Vec<Option<Entry>>,
    pub layers: &'a [(String, Linear)],
    pub device: Device,
    /// The script's line, to which each node's operations are attributed under the node's name.
    pub caller: SiteInfo,
    pub budget: StepBudget,
}

fn is_true(value: &Value) -> Result<bool> {
    match value.read()?.numbers[..] {
        [number] => Ok(number.int() != 0),
        _ => Err(invalid(format_args!("expected one bool as a condition, but got the shape {:?}", value.shape()))),
    }
}

fn scalar(dtype: DType, value: i64) -> Entry {
    Value::from(Host::scalar(dtype, Number::Int(value))).into()
}

impl<'a> Interpreter<'a> {
    pub fn new(slot_count: usize, layers: &'a [(String, Linear)], device: Device, caller: Site, steps: usize) -> Self {
        let budget = StepBudget { limit: steps, taken: Cell::new(0) };
        Self { slots: vec![None; slot_count], layers, device, caller: caller.info(), budget }
    }

    pub fn run(&mut self, graph: &Graph, inputs: Vec<Entry>) -> Result<Vec<Entry>> {
        ensure!(
            inputs.len() == graph.inputs.len(),
            "a subgraph takes {} inputs, but gets {}",
            graph.inputs.len(),
            inputs.len()
        );
        graph.inputs.iter().zip(inputs).for_each(|(&slot, value)| self.slots[slot] = Some(value));
        for node in &graph.nodes {
            let scope = self.caller.scope.child(ScopeName::Path(node.name.clone()));
            let _site = SiteGuard::at(Site::new(SiteInfo { scope, ..self.caller.clone() }));
            let place = |error| within(format_args!("the node {:?} ({})", node.name, node.op_type()), error);
            catching(|| self.node(node)).map_err(place)?;
        }
        graph.outputs.iter().map(|&slot| self.entry(slot)).collect()
    }

    fn entry(&self, slot: Slot) -> Result<Entry> {
        self.slots[slot].clone().ok_or_else(|| invalid("a value is read that nothing gives"))
    }

    fn node(&mut self, node: &Node) -> Result<()> {
        let inputs =
            node.inputs.iter().map(|slot| slot.map(|slot| self.entry(slot)).transpose()).collect::<Result<Vec<_>>>()?;
        let results = match node.operation {
            Operation::Operator(operator) => operator.run(&self.call(node, &inputs))?,
            Operation::Linear(layer) => vec![self.layers[layer].1.forward(&self.call(node, &inputs).tensor(0)?).into()],
            Operation::If => {
                let holds = is_true(self.call(node, &inputs).value(0)?)?;
                self.run(&node.bodies[usize::from(!holds)], Vec::new())?
            }
            Operation::Loop => self.repeat(node, &inputs)?,
            Operation::Scan => self.scan(node, &inputs)?,
        };
        let mut results = results.into_iter();
        for (position, output) in node.outputs.iter().enumerate() {
            let result = results.next();
            ensure!(result.is_some() || output.is_none(), "it has no output number {position}");
            output.iter().for_each(|&slot| self.slots[slot] = result.clone());
        }
        node.frees.iter().for_each(|&slot| self.slots[slot] = None);
        Ok(())
    }

    fn call<'c>(&'c self, node: &'c Node, inputs: &'c [Option<Entry>]) -> Call<'c> {
        let Node { attributes, opset, outputs, .. } = node;
        Call { inputs, attributes, opset: *opset, outputs, device: &self.device, budget: &self.budget }
    }

    /// One turn of a loop's body. Returns what it carries on, and adds the rest of its outputs to `rows`.
    fn turn(
        &mut self,
        body: &Graph,
        inputs: Vec<Entry>,
        carried: usize,
        rows: &mut [Vec<Tensor>],
    ) -> Result<Vec<Entry>> {
        self.budget.take(body.nodes.len().max(1))?;
        let mut outputs = self.run(body, inputs)?;
        for (rows, row) in rows.iter_mut().zip(outputs.drain(carried..)) {
            rows.push(row.value()?.tensor(&self.device));
        }
        Ok(outputs)
    }

    fn repeat(&mut self, node: &Node, inputs: &[Option<Entry>]) -> Result<Vec<Entry>> {
        let (body, call) = (&node.bodies[0], self.call(node, inputs));
        let count = if node.input(0).is_some() { call.number(0)?.int() } else { i64::MAX };
        let mut state = vec![call.entry(1).cloned().unwrap_or_else(|_| scalar(DType::Bool, 1))];
        for position in 2..inputs.len() {
            state.push(call.entry(position)?.clone());
        }
        let mut rows = vec![Vec::new(); scanned_outputs(body, state.len())?];
        for turn in 0..count {
            if !is_true(state[0].value()?)? {
                break;
            }
            let inputs = [vec![scalar(DType::I64, turn)], state.clone()].concat();
            state = self.turn(body, inputs, state.len(), &mut rows)?;
        }
        let stacked = rows.iter().map(|rows| stack(rows, 0));
        state.into_iter().skip(1).map(Ok).chain(stacked).collect()
    }

    fn scan(&mut self, node: &Node, inputs: &[Option<Entry>]) -> Result<Vec<Entry>> {
        let (body, mut state) = (&node.bodies[0], self.call(node, inputs).values_from(0)?);
        let count = usize::try_from(node.attributes.int("num_scan_inputs", 0)?).unwrap_or(0);
        ensure!((1..=state.len()).contains(&count), "it scans {count} of {} inputs", state.len());
        let setting = |name, at: usize| {
            Result::<_>::Ok(node.attributes.ints(name)?.and_then(|list| list.get(at).copied()).unwrap_or(0))
        };
        let mut sequences = Vec::new();
        for (at, input) in state.split_off(state.len() - count).into_iter().enumerate() {
            let sequence =
                input.tensor(&self.device).movedim(resolve_axis(setting("scan_input_axes", at)?, input.rank())?, 0);
            sequences.push(if setting("scan_input_directions", at)? == 0 { sequence } else { sequence.flip(0) });
        }
        let length = sequences[0].size(0);
        ensure!(sequences.iter().all(|sequence| sequence.size(0) == length), "its sequences differ in length");
        let mut state = Vec::from_iter(state.into_iter().map(Entry::from));
        let mut rows = vec![Vec::new(); scanned_outputs(body, state.len())?];
        for turn in 0..length {
            let inputs = state.iter().cloned().chain(sequences.iter().map(|sequence| sequence.select(0, turn).into()));
            state = self.turn(body, inputs.collect(), state.len(), &mut rows)?;
        }
        for (at, mut rows) in rows.into_iter().enumerate() {
            if setting("scan_output_directions", at)? != 0 {
                rows.reverse();
            }
            state.push(stack(&rows, setting("scan_output_axes", at)?)?);
        }
        Ok(state)
    }
}

fn scanned_outputs(body: &Graph, carried: usize) -> Result<usize> {
    body.outputs.len().checked_sub(carried).ok_or_else(|| invalid("its body gives fewer values than it carries"))
}

fn stack(rows: &[Tensor], axis: i64) -> Result<Entry> {
    if rows.is_empty() {
        return Err(unsupported("collecting the outputs of no turns"));
    }
    Ok(Tensor::stack(rows, axis).into())
}
