//! Materializing terms, and choosing their layouts.

use tefra_graph::{DType, NodeId};
use tefra_plan::{Access, AxisStrides, BufferId, KernelKind, Kind, Offset, Store, Strides};

use super::Lowering;
use crate::expr::Term;
use crate::kernel::{BufferInfo, PendingKernel, WhyStored};
use crate::layout;

impl Lowering<'_> {
    /// A new buffer, just large enough for these strides.
    pub(super) fn allocate(&mut self, node: NodeId, dtype: DType, strides: Strides) -> Access {
        let (low, high) = strides.extent();
        let bytes = if strides.count() == 0 { 0 } else { (high - low + 1) as usize * dtype.size() };
        self.ir.buffers.push(BufferInfo {
            bytes,
            node,
            input: None,
            is_output: false,
            writers: Default::default(),
            why: None,
            is_chained: false,
        });
        let buffer = BufferId(self.ir.buffers.len() as u32 - 1);
        Access { buffer, dtype, offset: Offset::default(), axes: [strides].into() }
    }

    /// Adds a kernel that stores a term.
    pub(super) fn add_kernel(
        &mut self,
        main: NodeId,
        kind: KernelKind,
        axes: Vec<usize>,
        term: Term,
        to: Access,
    ) -> &mut PendingKernel {
        let number = self.ir.kernels.len();
        // A commit must see the faults of all that came before it, and must not race with those that come after.
        let mut after = Vec::new();
        if term.expr.commits() {
            after.extend(&self.fault_raisers);
            self.commit_kernels.push(number);
        } else if term.expr.can_fault() {
            after.extend(&self.commit_kernels);
            self.fault_raisers.push(number);
        }
        self.ir.buffers[to.buffer.0 as usize].writers.push(number);
        let stores = vec![Store { value: term.root, to, per_row: matches!(kind, KernelKind::Reduce(_)) }];
        let mut expr = term.expr;
        if !expr.nodes.contains(&main) && kind != KernelKind::Elementwise {
            expr.nodes.push(main);
        }
        self.ir.kernels.push(PendingKernel {
            kind,
            axes,
            expr,
            stores,
            after,
            main,
            position: number,
            notes: Vec::new(),
            level: 0,
            has_dependents: false,
        });
        &mut self.ir.kernels[number]
    }

    /// Adds an element-wise kernel that stores a term, or copies it.
    pub(super) fn write(&mut self, id: NodeId, term: Term, to: Access) -> &mut PendingKernel {
        let main = term.expr.nodes.last().copied().unwrap_or(id);
        self.add_kernel(main, KernelKind::Elementwise, vec![to.axes[0].count()], term, to)
    }

    /// The node's memory, if it is nothing but a view of some.
    pub(super) fn view_of(&self, id: NodeId) -> Option<&Access> {
        self.term(id).as_load().filter(|access| access.dtype == self.node(id).dtype)
    }

    /// The layout of the last full-sized operand that this flush computes, or else of an input. So an element-wise
    /// result keeps a convolution's layout, and a parameter takes on its gradient's.
    pub(super) fn natural_order(&self, id: NodeId) -> Strides {
        let instrs = self.term(id).expr.instrs.iter();
        let loads = instrs.filter_map(|instr| if let Kind::Load(access) = &instr.kind { Some(access) } else { None });
        let full = loads.filter(|access| access.axes[0].dims().iter().all(|dim| dim.stride != 0));
        let leader = full.max_by_key(|access| (self.ir.buffer(access.buffer).input.is_none(), access.buffer));
        leader.map_or_else(|| layout::contiguous(self.node(id).count()), |access| layout::dense_like(&access.axes[0]))
    }

    fn store(&mut self, id: NodeId, strides: Strides, because: &'static str) -> Access {
        let to = self.allocate(id, self.node(id).dtype, strides);
        self.ir.buffers[to.buffer.0 as usize].why = Some(WhyStored { because, is_copy: self.view_of(id).is_some() });
        let stands_for = if self.view_of(id).is_some() { self.term(id).clone() } else { Term::load(to.clone()) };
        let term = self.terms[id.index()].replace(stands_for).expect("a term lasts until its last reader");
        self.write(id, term, to.clone());
        to
    }

    /// The node in memory, in any layout.
    pub(super) fn materialize(&mut self, id: NodeId, because: &'static str) -> Access {
        match self.view_of(id) {
            Some(access) => access.clone(),
            None => self.store(id, self.natural_order(id), because),
        }
    }

    /// The node in memory, in a given dense layout.
    pub(super) fn materialize_as(&mut self, id: NodeId, strides: Strides, because: &'static str) -> Access {
        match self.view_of(id).filter(|access| access.axes[0] == strides) {
            Some(access) => access.clone(),
            None => self.materialize_copy(id, strides, because),
        }
    }

    /// The node in a given dense layout, from the start of a buffer of its own.
    pub(super) fn materialize_copy(&mut self, id: NodeId, strides: Strides, because: &'static str) -> Access {
        if let Some(access) = self.copies.get(&(id, strides.clone())) {
            return access.clone();
        }
        let copy = self.store(id, strides.clone(), because);
        self.copies.insert((id, strides), copy.clone());
        copy
    }

    /// The node in memory, with the axes that `arrange` makes of its strides. If that fails for its present layout, it
    /// is made row-major first.
    pub(super) fn materialize_with(
        &mut self,
        id: NodeId,
        because: &'static str,
        arrange: impl Fn(&Strides) -> Option<AxisStrides>,
    ) -> Access {
        let strides = self.view_of(id).map_or_else(|| self.natural_order(id), |access| access.axes[0].clone());
        let access = match arrange(&strides) {
            Some(_) => self.materialize(id, because),
            None => self.materialize_as(id, layout::contiguous(strides.count()), because),
        };
        Access { axes: arrange(&access.axes[0]).expect("row-major memory can be arranged in every way"), ..access }
    }
}
