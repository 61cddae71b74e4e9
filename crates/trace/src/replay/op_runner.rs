//! Running a graph one operation at a time. Fused code gives the same bits as unfused, so this shows the values that a
//! fused kernel keeps in its registers.

use tefra_decisions::FlushReason;
use tefra_graph::{DType, Graph, Node, NodeId, Op, Shape, Site, Start, Window};
use tefra_runtime::{Device, Faults, Flush, Result, Value};

use crate::read::RecordedFlush;

/// Runs single operations on a device.
pub struct OpRunner {
    pub device: Device,
    faults: Faults,
}

/// For each node, the last that uses it on the way to an output; `usize::MAX` for an output, and `None` if none needs it.
pub fn last_uses(flush: &RecordedFlush<'_>) -> Vec<Option<usize>> {
    let mut last = vec![None; flush.graph.nodes().len()];
    flush.outputs.iter().for_each(|output| last[output.index()] = Some(usize::MAX));
    for (index, node) in flush.graph.nodes().iter().enumerate().rev() {
        if last[index].is_some() {
            for input in &node.inputs {
                last[input.index()].get_or_insert(index);
            }
        }
    }
    last
}

impl OpRunner {
    pub fn new(device: Device) -> Self {
        Self { device, faults: Faults::default() }
    }

    /// Whether an operation has met a bad index.
    pub fn has_fault(&self) -> Result<bool> {
        self.device.synchronize().map(|()| self.faults.is_raised())
    }

    /// Runs an operation whose run-time scalar, if it has one, is among `scalars`.
    pub fn apply(
        &mut self,
        mut op: Op,
        scalars: &[u64],
        operands: &[(Value, &Shape)],
        (dtype, shape): (DType, &Shape),
        site: Site,
    ) -> Result<Value> {
        let mut graph = Graph::default();
        if let Op::Scalar(slot)
        | Op::Random(slot)
        | Op::Slice(Window { start: Start::Moving(slot), .. })
        | Op::Overwrite(Window { start: Start::Moving(slot), .. }) = &mut op
        {
            *slot = graph.push_scalar(scalars[slot.0 as usize]);
        }
        let input = |((value, shape), number): (&(Value, &Shape), u32)| {
            let (op, dtype) = (Op::Input(number), value.dtype());
            graph.push(Node { op, inputs: Default::default(), dtype, shape: (*shape).clone() }, site)
        };
        let inputs = operands.iter().zip(0..).map(input).collect();
        let result = graph.push(Node { op, inputs, dtype, shape: shape.clone() }, site);
        let inputs: Vec<_> = operands.iter().map(|(value, _)| value.clone()).collect();
        let flush = Flush { graph: &graph, inputs: &inputs, outputs: &[result], reason: FlushReason::Replay, site };
        let (mut outputs, _) = self.device.execute_with_record(flush, &mut self.faults)?;
        Ok(outputs.swap_remove(0).ignoring_faults())
    }

    /// Runs a graph's node on other operands of the same shapes, to give a result of this dtype.
    pub fn run(&mut self, graph: &Graph, id: NodeId, operands: Vec<Value>, dtype: DType) -> Result<Value> {
        let node = &graph[id];
        let operands: Vec<_> = operands.into_iter().zip(node.inputs.iter().map(|&input| &graph[input].shape)).collect();
        self.apply(node.op.clone(), graph.scalars(), &operands, (dtype, &node.shape), graph.sites()[id.index()])
    }

    /// Runs each operation that a flush's outputs need, in order, and shows it to `visit` with its operands and its value.
    /// What `visit` returns for a node is kept beside its value, and returned for the outputs.
    pub fn run_unfused<T: Clone>(
        &mut self,
        flush: &RecordedFlush<'_>,
        inputs: &[Value],
        mut visit: impl FnMut(NodeId, &[(Value, T)], &Value) -> Result<T>,
    ) -> Result<Vec<(Value, T)>> {
        let last = last_uses(flush);
        let mut live: Vec<Option<(Value, T)>> = vec![None; last.len()];
        let get = |live: &[Option<(Value, T)>], id: &NodeId| live[id.index()].clone().expect("it has a use to come");
        for (index, node) in flush.graph.nodes().iter().enumerate().filter(|(index, _)| last[*index].is_some()) {
            let id = NodeId(index as u32);
            let operands: Vec<_> = node.inputs.iter().map(|input| get(&live, input)).collect();
            let value = match node.op {
                Op::Input(number) => inputs[number as usize].clone(),
                _ => {
                    self.run(&flush.graph, id, operands.iter().map(|(value, _)| value.clone()).collect(), node.dtype)?
                }
            };
            let made = visit(id, &operands, &value)?;
            live[index] = Some((value, made));
            for input in node.inputs.iter().filter(|input| last[input.index()] == Some(index)) {
                live[input.index()] = None;
            }
        }
        Ok(flush.outputs.iter().map(|output| get(&live, output)).collect())
    }
}
