//! From nodes to kernels. Each node becomes a [`Term`], which its consumers inline, until something needs it in memory.
//! Then it is materialized: a kernel stores it, and the term becomes a load. [`crate::fuse`] may later drop it.

mod attention;
mod cells;
mod custom;
mod elementwise;
mod gemm;
mod int8;
mod materialize;
mod primitives;
mod recurrence;
mod reduce;
mod routines;
mod scan;
mod views;

pub use elementwise::DIVISOR_CHECK_SIZE;

use self::elementwise::is_narrow;
use rustc_hash::FxHashMap;
use tefra_graph::{Binary, Node, NodeId, Op, Slot};
use tefra_plan::{Access, Capabilities, Kind, Offset, Strides, Ty};

use crate::expr::Term;
use crate::kernel::{KernelIr, WORTH_FREEING};
use crate::schedule::ExtraScalar;
use crate::simplify::Simplified;
use crate::{InputStart, Request, ScheduleError};

struct Lowering<'a> {
    request: Request<'a>,
    graph: &'a Simplified,
    capabilities: &'a Capabilities,
    ir: KernelIr,
    /// `None` once nothing more will read it.
    terms: Vec<Option<Term>>,
    /// Copies of a node in a layout that some kernel demands.
    copies: FxHashMap<(NodeId, Strides), Access>,
    /// For the indices of scatters into so many rows: those, checked, and their argsort.
    sorted_indices: FxHashMap<(NodeId, usize), [Access; 2]>,
    /// The kernel of each pass of an attention.
    attentions: FxHashMap<attention::PassKey, usize>,
    slots: FxHashMap<ExtraScalar, Slot>,
    /// The kernels so far that can raise a fault, and the commits, which test for one.
    fault_raisers: Vec<usize>,
    commit_kernels: Vec<usize>,
}

pub fn lower(request: Request<'_>, graph: &Simplified, capabilities: &Capabilities) -> Result<KernelIr, ScheduleError> {
    let mut lowering = Lowering {
        request,
        graph,
        capabilities,
        ir: KernelIr { notes: graph.notes.clone(), ..KernelIr::default() },
        terms: vec![None; graph.nodes.len()],
        copies: FxHashMap::default(),
        sorted_indices: FxHashMap::default(),
        attentions: FxHashMap::default(),
        slots: FxHashMap::default(),
        fault_raisers: Vec::new(),
        commit_kernels: Vec::new(),
    };
    for (index, node) in graph.nodes.iter().enumerate() {
        if let Some(node) = node {
            lowering.lower_node(NodeId(index as u32), node);
        }
    }
    for &output in &graph.outputs {
        let access = lowering.materialize(output, KEPT);
        lowering.ir.buffers[access.buffer.0 as usize].is_output = true;
        lowering.ir.outputs.push(access);
    }
    lowering.check_limits()?;
    Ok(lowering.ir)
}

const SHARED: &str = "several kernels read it";
const KEPT: &str = "the script, or a gradient still to come, holds it";

impl<'a> Lowering<'a> {
    fn node(&self, id: NodeId) -> &'a Node {
        self.graph.nodes[id.index()].as_ref().expect("a live node's operands are live")
    }

    fn term(&self, id: NodeId) -> &Term {
        self.terms[id.index()].as_ref().expect("a term lasts until its last reader")
    }

    fn slot(&mut self, extra: ExtraScalar) -> Slot {
        *self.slots.entry(extra).or_insert_with(|| {
            self.ir.extras.push(extra);
            Slot((self.request.graph.scalars().len() + self.ir.extras.len() - 1) as u32)
        })
    }

    fn constant(&mut self, ty: Ty, bits: u64) -> Term {
        Term::leaf(ty, Kind::Scalar(self.slot(ExtraScalar::Constant(bits))))
    }

    fn lower_node(&mut self, id: NodeId, node: &Node) {
        let usage = self.graph.usage[id.index()];
        // Each reader can widen a value for itself, and then reads fewer bytes.
        if usage.readers > 1 && !usage.kept && self.widens_costly_term(node) {
            self.materialize(node.inputs[0], SHARED);
        }
        self.terms[id.index()] = Some(self.lower_op(id, node));
        if usage.kept {
            self.materialize(id, KEPT);
        } else if node.op == Op::Commit {
            self.materialize(id, "it looks for faults, which its readers may raise");
        } else if usage.readers > 1 && !node.op.is_view() && !self.term(id).expr.is_cheap() {
            self.materialize(id, SHARED);
        } else if self.is_running_sum(id, node) {
            self.materialize(id, "its terms would otherwise all stay in memory until it is read");
        }
        for input in node.inputs.iter().filter(|input| self.graph.usage[input.index()].last == id.index()) {
            self.terms[input.index()] = None;
        }
    }

    /// Whether a node is a cast to a wider dtype, whose term would not be cheap to compute in each reader.
    fn widens_costly_term(&self, node: &Node) -> bool {
        if node.op != Op::Cast || node.count() == 0 || self.node(node.inputs[0]).dtype.size() >= node.dtype.size() {
            return false;
        }
        let operand = self.term(node.inputs[0]);
        let added = usize::from(Ty::from(node.dtype) != operand.ty()) + usize::from(is_narrow(node.dtype));
        !operand.expr.is_cheap_with(added)
    }

    /// Whether a node adds up temporaries that are larger than itself, and is read only much later, as a gradient
    /// is that accumulates over micro-batches.
    fn is_running_sum(&self, id: NodeId, node: &Node) -> bool {
        const MUCH_LATER: usize = 16;
        let bytes = node.count() * node.dtype.size();
        node.op == Op::Binary(Binary::Add)
            && self.graph.usage[id.index()].last > id.index() + MUCH_LATER
            && self.ir.temporary_bytes(self.term(id).expr.accesses()) > bytes + bytes.max(WORTH_FREEING) / 2
    }

    fn input(&mut self, id: NodeId, node: &Node, input: usize) -> Term {
        let given = &self.request.inputs[input];
        let mut offset = Offset::default();
        if let InputStart::MultipleOf(unit) = given.start {
            offset.moving.push((self.slot(ExtraScalar::Start { input, unit }), unit as isize));
        }
        let access = Access { offset, ..self.allocate(id, node.dtype, given.strides.clone()) };
        self.ir.buffers[access.buffer.0 as usize].input = Some(input);
        Term::load(access)
    }

    fn check_limits(&self) -> Result<(), ScheduleError> {
        let Capabilities { max_buffer_bytes, max_elements, .. } = *self.capabilities;
        let within = |node, unit, required, available| {
            if required <= available {
                Ok(())
            } else {
                Err(ScheduleError::TooLarge { node, unit, required, available })
            }
        };
        for kernel in &self.ir.kernels {
            kernel.axes.iter().try_for_each(|&size| within(kernel.main, "elements", size, max_elements))?;
            for store in &kernel.stores {
                let bytes = self.ir.buffer(store.to.buffer).bytes;
                within(kernel.main, "bytes in one buffer", bytes, max_buffer_bytes)?;
                within(kernel.main, "elements in one buffer", bytes / store.to.dtype.size(), max_elements)?;
            }
        }
        Ok(())
    }
}
