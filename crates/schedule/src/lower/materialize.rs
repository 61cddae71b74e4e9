//! Putting terms into memory, and choosing their order there.

use tefra_decisions::{Decision, Topic};
use tefra_graph::{DType, NodeId};
use tefra_plan::{Access, BufferId, KernelKind, Kind, Offset, Store, Strides};

use super::Lowering;
use crate::expr::Term;
use crate::kernel::{Buffer, Kernel};
use crate::layout;

impl Lowering<'_> {
    /// A new buffer, just large enough for a walk.
    pub(super) fn allocate(&mut self, node: NodeId, dtype: DType, walk: Strides) -> Access {
        let (low, high) = walk.extent();
        let bytes = if walk.count() == 0 { 0 } else { (high - low + 1) as usize * dtype.size() };
        self.work.buffers.push(Buffer { bytes, node, input: None, is_output: false, writers: Vec::new(), why: None });
        Access {
            buffer: BufferId(self.work.buffers.len() as u32 - 1),
            dtype,
            offset: Offset::default(),
            axes: vec![walk],
        }
    }

    /// Adds a kernel that stores a term.
    pub(super) fn add_kernel(
        &mut self,
        main: NodeId,
        core: KernelKind,
        axes: Vec<usize>,
        term: Term,
        to: Access,
    ) -> &mut Kernel {
        let number = self.work.kernels.len();
        // A commit must see the faults of all that came before it, and must not race with those that come after.
        let mut after = Vec::new();
        if term.body.commits() {
            after.extend(&self.checkers);
            self.committers.push(number);
        } else if term.body.can_fault() {
            after.extend(&self.committers);
            self.checkers.push(number);
        }
        self.work.buffers[to.buffer.0 as usize].writers.push(number);
        let stores = vec![Store { value: term.root, to, per_row: matches!(core, KernelKind::Rows(_)) }];
        let mut body = term.body;
        if !body.nodes.contains(&main) && core != KernelKind::Map {
            body.nodes.push(main);
        }
        self.work.kernels.push(Kernel {
            core,
            axes,
            body,
            stores,
            after,
            main,
            notes: Vec::new(),
            level: 0,
            has_dependents: false,
        });
        &mut self.work.kernels[number]
    }

    /// Adds an element-wise kernel that stores a term, or copies it.
    pub(super) fn write(&mut self, id: NodeId, term: Term, to: Access) -> &mut Kernel {
        let main = term.body.nodes.last().copied().unwrap_or(id);
        self.add_kernel(main, KernelKind::Map, vec![to.axes[0].count()], term, to)
    }

    /// The node's memory, if it is nothing but a view of some.
    pub(super) fn view_of(&self, id: NodeId) -> Option<&Access> {
        self.term(id).as_load().filter(|access| access.dtype == self.node(id).dtype)
    }

    /// The order of the last full-sized operand that this flush computes, or else of an input. So an element-wise result
    /// follows a convolution's, and a parameter comes to lie as its gradient does.
    pub(super) fn natural_order(&self, id: NodeId) -> Strides {
        let loads = self
            .term(id)
            .body
            .instrs
            .iter()
            .filter_map(|instr| if let Kind::Load(access) = &instr.kind { Some(access) } else { None });
        let full = loads.filter(|access| access.axes[0].dims().iter().all(|run| run.stride != 0));
        let leader = full.max_by_key(|access| (self.work.buffer(access.buffer).input.is_none(), access.buffer));
        leader.map_or_else(|| layout::contiguous(self.node(id).count()), |access| layout::dense_like(&access.axes[0]))
    }

    fn store(&mut self, id: NodeId, walk: Strides, why: Decision) -> Access {
        let to = self.allocate(id, self.node(id).dtype, walk);
        self.work.buffers[to.buffer.0 as usize].why = Some(why);
        self.write(id, self.term(id).clone(), to.clone());
        if self.view_of(id).is_none() {
            self.terms[id.index()] = Some(Term::load(to.clone()));
        }
        to
    }

    fn why_stored(&self, id: NodeId, because: &str) -> Decision {
        let node = self.node(id);
        let chosen = format!("write {} {}{:?} to memory", node.op.name(), node.dtype, node.shape);
        Decision::new(Topic::Fusion, chosen, "keeping it in registers", because)
    }

    /// The node in memory, in any order.
    pub(super) fn in_memory(&mut self, id: NodeId, because: &str) -> Access {
        match self.view_of(id) {
            Some(access) => access.clone(),
            None => self.store(id, self.natural_order(id), self.why_stored(id, because)),
        }
    }

    /// The node in memory, in one dense order.
    pub(super) fn in_order(&mut self, id: NodeId, walk: Strides, because: &str) -> Access {
        match self.view_of(id).filter(|access| access.axes[0] == walk) {
            Some(access) => access.clone(),
            None => self.copied(id, walk, because),
        }
    }

    /// The node in one dense order, from the start of a buffer of its own.
    pub(super) fn copied(&mut self, id: NodeId, walk: Strides, because: &str) -> Access {
        if let Some(access) = self.copies.get(&(id, walk.clone())) {
            return access.clone();
        }
        let node = self.node(id);
        let why = match self.view_of(id) {
            Some(_) => Decision::new(
                Topic::Layout,
                format!("copy {}{:?} into another order", node.dtype, node.shape),
                "a view",
                because,
            ),
            None => self.why_stored(id, because),
        };
        let copy = self.store(id, walk.clone(), why);
        self.copies.insert((id, walk), copy.clone());
        copy
    }

    /// The node in memory, as `arrange` makes it from its walk; row-major if that fails for the order that it has.
    pub(super) fn arranged(
        &mut self,
        id: NodeId,
        because: &str,
        arrange: impl Fn(&Strides) -> Option<Vec<Strides>>,
    ) -> Access {
        let walk = self.view_of(id).map_or_else(|| self.natural_order(id), |access| access.axes[0].clone());
        let access = match arrange(&walk) {
            Some(_) => self.in_memory(id, because),
            None => self.in_order(id, layout::contiguous(walk.count()), because),
        };
        Access { axes: arrange(&access.axes[0]).expect("row-major memory can be arranged in every way"), ..access }
    }
}
