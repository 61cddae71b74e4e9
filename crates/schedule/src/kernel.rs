//! Kernels and buffers, as the passes hand them on.

use tefra_decisions::Decision;
use tefra_graph::NodeId;
use tefra_plan::{Access, BufferId, KernelKind, Store, Strides};

use crate::expr::Body;
use crate::layout::{self, Reorder};
use crate::schedule::Extra;

/// A decision, and the node that it concerns.
pub type Note = (NodeId, Decision);

/// A step to be. Its body's accesses and its stores each have one walk, over all its positions; that of a store per row
/// repeats along the row.
#[derive(Clone)]
pub struct Kernel {
    pub core: KernelKind,
    pub axes: Vec<usize>,
    pub body: Body,
    pub stores: Vec<Store>,
    /// Kernels that must finish first, although it reads nothing of theirs.
    pub after: Vec<usize>,
    /// The node that does most of its work.
    pub main: NodeId,
    pub notes: Vec<Note>,
    pub level: u32,
    /// Whether any kernel waits for it.
    pub has_dependents: bool,
}

impl Kernel {
    /// The number of positions.
    pub fn count(&self) -> usize {
        self.axes.iter().product()
    }

    pub fn reads(&self) -> impl Iterator<Item = &Access> {
        self.core.accesses().into_iter().chain(self.body.accesses())
    }

    /// Whether its results are parts of sums, which a later kernel adds up.
    pub fn is_split(&self) -> bool {
        match &self.core {
            KernelKind::Rows(rows) => rows.chunk < self.axes[1],
            KernelKind::Gemm(product) => product.chunk < product.k,
            _ => false,
        }
    }

    pub fn walks_mut(&mut self) -> impl Iterator<Item = &mut Vec<Strides>> {
        self.body.positions_mut().map(|(_, walks)| walks).chain(self.stores.iter_mut().map(|store| &mut store.to.axes))
    }

    /// This element-wise kernel with its positions in another order, each then repeated, as `axes`.
    pub fn reordered(&self, reorder: &Reorder, repeats: usize, axes: &[usize]) -> Option<Self> {
        let mut kernel = Self { axes: axes.to_vec(), ..self.clone() };
        for walks in kernel.walks_mut() {
            walks[0] = layout::join(&[reorder.apply(&walks[0])?, layout::repeated(repeats)]);
            walks[0].split(axes)?;
        }
        Some(kernel)
    }
}

/// Memory for one value.
pub struct Buffer {
    pub bytes: usize,
    /// The node whose value, or part of whose work, it holds.
    pub node: NodeId,
    /// The input that it is.
    pub input: Option<usize>,
    /// Whether it outlives the flush.
    pub is_output: bool,
    /// The kernels that write it, by their number before fusion. With several, each writes a window.
    pub writers: Vec<usize>,
    /// Why the value is written at all, if it could have stayed in registers.
    pub why: Option<Decision>,
}

/// What the passes work on.
#[derive(Default)]
pub struct Work {
    /// Until fusion, each comes after all that it depends on.
    pub kernels: Vec<Kernel>,
    pub buffers: Vec<Buffer>,
    /// Where each wanted node lies.
    pub outputs: Vec<Access>,
    pub extras: Vec<Extra>,
    /// Decisions that belong to no kernel.
    pub notes: Vec<Note>,
}

impl Work {
    pub fn buffer(&self, id: BufferId) -> &Buffer {
        &self.buffers[id.0 as usize]
    }

    /// For each buffer, the kernels that read it, in their order.
    pub fn readers(&self) -> Vec<Vec<usize>> {
        let mut readers = vec![Vec::new(); self.buffers.len()];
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
