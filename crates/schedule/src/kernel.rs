//! The intermediate representation between lowering and the finished plan: kernels and buffers.

use std::borrow::Cow;

use smallvec::SmallVec;
use tefra_decisions::Decision;
use tefra_graph::NodeId;
use tefra_plan::{Access, AxisStrides, BufferId, KernelKind, Store};

use crate::expr::FusedExpr;
use crate::layout::{self, Reorder};
use crate::schedule::ExtraScalar;

/// The least memory for which a fusion is given up.
pub const WORTH_FREEING: usize = 16 << 10;

/// Some kernels or buffers, by their numbers.
pub type Numbers = SmallVec<[usize; 4]>;

/// A decision, and the node that it concerns.
pub type Note = (NodeId, Decision);

/// A future step. Each access has one [`Strides`] over all positions; a per-row store's is broadcast along the row.
#[derive(Clone)]
pub struct PendingKernel {
    pub kind: KernelKind,
    pub axes: Vec<usize>,
    pub expr: FusedExpr,
    pub stores: Vec<Store>,
    /// Kernels that must finish first, although it reads nothing of theirs. After fusion: all that it depends on.
    pub after: Vec<usize>,
    /// The node that does most of its work.
    pub main: NodeId,
    /// Its place in the script's order: the number, before fusion, of the kernel that does most of its work.
    pub position: usize,
    pub notes: Vec<Note>,
    pub level: u32,
    /// Whether any kernel waits for it.
    pub has_dependents: bool,
}

impl PendingKernel {
    /// The number of positions.
    pub fn count(&self) -> usize {
        self.axes.iter().product()
    }

    pub fn reads(&self) -> impl Iterator<Item = &Access> {
        self.kind.accesses().into_iter().chain(self.expr.accesses())
    }

    /// Whether its results are partial sums, which a later kernel adds up.
    pub fn is_split(&self) -> bool {
        match &self.kind {
            KernelKind::Reduce(rows) => rows.chunk < self.axes[1],
            KernelKind::Gemm(gemm) => gemm.chunk < gemm.k,
            KernelKind::Depthwise(conv) => conv.chunk < conv.shape.gemm_sizes()[2],
            _ => false,
        }
    }

    pub fn axis_strides_mut(&mut self) -> impl Iterator<Item = &mut AxisStrides> {
        let stores = self.stores.iter_mut().map(|store| &mut store.to.axes);
        self.expr.positions_mut().map(|(_, axis_strides)| axis_strides).chain(stores)
    }

    /// This element-wise kernel with its positions reordered, each then repeated, if its strides then split at these axes.
    pub fn reordered(&self, reorder: &Reorder, repeats: usize, axes: &[usize]) -> Option<Cow<'_, Self>> {
        let mut kernel = Cow::Borrowed(self);
        if !reorder.is_identity() || repeats > 1 {
            for axis_strides in kernel.to_mut().axis_strides_mut() {
                axis_strides[0] = layout::join(&[reorder.apply(&axis_strides[0])?, layout::repeated(repeats)]);
            }
        }
        let positions = kernel.expr.instrs.iter().filter_map(|instr| instr.kind.axis_strides());
        let mut all = positions.chain(kernel.stores.iter().map(|store| &store.to.axes[..]));
        let splits = all.all(|strides| strides[0].dims().len() <= 1 || strides[0].splits_at(axes));
        drop(all);
        splits.then_some(kernel)
    }
}

/// The reason for writing a value to memory, or for copying it to another layout.
#[derive(Clone, Copy)]
pub struct WhyStored {
    pub because: &'static str,
    pub is_copy: bool,
}

/// Memory for one value.
pub struct BufferInfo {
    pub bytes: usize,
    /// The node whose value, or whose intermediate result, it holds.
    pub node: NodeId,
    /// Its number, if it is an input.
    pub input: Option<usize>,
    /// Whether it outlives the flush.
    pub is_output: bool,
    /// The kernels that write it, by their number before fusion. With several, each writes a window.
    pub writers: Numbers,
    /// Why the value is written at all, if it could have stayed in registers.
    pub why: Option<WhyStored>,
    /// Whether its last writer waits for all the others, so that a reader need only wait for that one.
    pub is_chained: bool,
}

impl BufferInfo {
    /// The kernels that a reader must wait for.
    pub fn awaited(&self) -> &[usize] {
        &self.writers[if self.is_chained { self.writers.len() - 1 } else { 0 }..]
    }

    /// Whether it lives only within the flush.
    pub fn is_temporary(&self) -> bool {
        self.input.is_none() && !self.is_output
    }
}

/// What the passes work on.
#[derive(Default)]
pub struct KernelIr {
    /// Until fusion, each comes after all that it depends on.
    pub kernels: Vec<PendingKernel>,
    pub buffers: Vec<BufferInfo>,
    /// Where each output lies.
    pub outputs: Vec<Access>,
    pub extras: Vec<ExtraScalar>,
    /// Whether the kernels' decisions are written down.
    pub explains: bool,
    /// Decisions that belong to no kernel.
    pub notes: Vec<Note>,
}

impl KernelIr {
    /// Notes a decision about a kernel, if decisions are wanted.
    pub fn note(&mut self, kernel: usize, note: impl FnOnce(&Self) -> Note) {
        if self.explains {
            let note = note(self);
            self.kernels[kernel].notes.push(note);
        }
    }

    pub fn buffer(&self, id: BufferId) -> &BufferInfo {
        &self.buffers[id.0 as usize]
    }

    /// The bytes of the distinct temporaries among some accesses.
    pub fn temporary_bytes<'a>(&self, accesses: impl Iterator<Item = &'a Access>) -> usize {
        let mut ids = SmallVec::<[_; 16]>::from_iter(accesses.map(|access| access.buffer));
        ids.sort_unstable();
        ids.dedup();
        ids.into_iter()
            .map(|id| self.buffer(id))
            .filter(|buffer| buffer.is_temporary())
            .map(|buffer| buffer.bytes)
            .sum()
    }

    /// For each buffer, the kernels that read it, in their order.
    pub fn readers(&self) -> Vec<Numbers> {
        let mut readers = vec![Numbers::new(); self.buffers.len()];
        for (number, kernel) in self.kernels.iter().enumerate() {
            for access in kernel.reads() {
                let readers = &mut readers[access.buffer.0 as usize];
                if readers.last() != Some(&number) {
                    readers.push(number);
                }
            }
        }
        readers
    }
}
