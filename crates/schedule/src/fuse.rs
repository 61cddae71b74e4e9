//! Fuses producers into their consumers, and gives each kernel that is left its dependency level.
//!
//! Kernels are visited in order, and each tries to absorb its producers. Searching for a path between each pair would
//! take quadratic time, so a pair is fused only in two cases that cannot make a cycle: nothing else waits for the
//! producer; or the consumer's other dependencies are at lower levels than the producer, and so cannot depend on it.
//! The topological sort that assigns the final levels confirms that there is no cycle.

mod column_sums;
mod horizontal;
mod vertical;

use std::cmp::Reverse;

use petgraph::Direction::Incoming;
use petgraph::algo::toposort;
use petgraph::graph::DiGraph;
use petgraph::unionfind::UnionFind;
use slotmap::{SecondaryMap, SlotMap, new_key_type};
use smallvec::SmallVec;
use tefra_decisions::{Decision, Topic};
use tefra_graph::Graph;
use tefra_plan::{BufferId, GpuLimits, Implementation, KernelKind};

use self::vertical::{can_merge, merge};
use crate::ScheduleError;
use crate::expr::{MAX_ACCESSES, MAX_INSTRUCTIONS};
use crate::kernel::{KernelIr, Numbers, PendingKernel, WORTH_FREEING};

/// At most this many of a kernel's nearest producers are tried.
const CANDIDATES: usize = 16;

struct NotFused {
    because: &'static str,
    /// Required, and available.
    figures: Option<(usize, usize)>,
}

impl From<&'static str> for NotFused {
    fn from(because: &'static str) -> Self {
        Self { because, figures: None }
    }
}

new_key_type! {
    /// A kernel that has not been absorbed by another.
    struct KernelKey;
}

struct Fusion<'a> {
    ir: &'a KernelIr,
    gpu: Option<&'a GpuLimits>,
    kernels: SlotMap<KernelKey, PendingKernel>,
    /// Each kernel's number before fusion, by which buffers and `after` refer to it.
    numbers: SecondaryMap<KernelKey, usize>,
    /// The sets of such numbers that have been fused.
    fused: UnionFind<usize>,
    /// For the representative of each set, its kernel.
    keys: Vec<KernelKey>,
    readers: Vec<Numbers>,
    /// The kernels that some `after` refers to.
    awaited: SecondaryMap<KernelKey, ()>,
}

impl Fusion<'_> {
    /// The kernel that now does an original one's work.
    fn owner(&self, number: usize) -> KernelKey {
        self.keys[self.fused.find(number)]
    }

    /// Replaces two kernels by one, which keeps the key and the number of `kept`.
    fn absorb(&mut self, kept: KernelKey, absorbed: KernelKey, both: PendingKernel) {
        self.kernels.remove(absorbed);
        self.kernels[kept] = both;
        self.fused.union(self.numbers[kept], self.numbers[absorbed]);
        self.keys[self.fused.find(self.numbers[kept])] = kept;
        if self.awaited.contains_key(absorbed) {
            self.awaited.insert(kept, ());
        }
    }

    /// The kernels that are left, in their original order.
    fn remaining(&self) -> Vec<KernelKey> {
        let mut keys: Vec<_> = self.kernels.keys().collect();
        keys.sort_by_key(|&key| self.numbers[key]);
        keys
    }

    fn dependencies(&self, key: KernelKey) -> SmallVec<[KernelKey; 8]> {
        let kernel = &self.kernels[key];
        let writers = kernel.reads().flat_map(|access| self.ir.buffer(access.buffer).awaited());
        let mut all: SmallVec<[_; 8]> = writers.chain(&kernel.after).map(|&number| self.owner(number)).collect();
        all.sort_unstable_by_key(|&other| self.numbers[other]);
        all.dedup();
        all
    }

    fn readers_of(&self, buffer: BufferId) -> impl DoubleEndedIterator<Item = KernelKey> {
        self.readers[buffer.0 as usize].iter().map(|&number| self.owner(number))
    }

    /// Whether a kernel reads more bytes of temporaries than it writes, so that delaying it would cost memory.
    fn frees_memory(&self, key: KernelKey) -> bool {
        let kernel = &self.kernels[key];
        self.ir.temporary_bytes(kernel.reads()) > self.ir.temporary_bytes(kernel.stores.iter().map(|store| &store.to))
    }

    /// Whether a consumer reads a large buffer that the script computes well after a producer.
    fn reads_later_result(&self, consumer: KernelKey, producer: KernelKey) -> bool {
        const WELL_AFTER: usize = 4;
        let is_later =
            |&writer: &usize| self.kernels[self.owner(writer)].position > self.kernels[producer].position + WELL_AFTER;
        let mut buffers = self.kernels[consumer].reads().map(|access| self.ir.buffer(access.buffer));
        buffers.any(|buffer| buffer.bytes >= WORTH_FREEING && buffer.writers.last().is_some_and(is_later))
    }

    fn try_fuse(
        &self,
        producer: KernelKey,
        consumer: KernelKey,
        dependencies: &[KernelKey],
    ) -> Result<PendingKernel, NotFused> {
        if self.kernels[consumer].after.iter().any(|&other| self.owner(other) == producer) {
            return Err("it must wait for that kernel to finish".into());
        }
        if self.reads_later_result(consumer, producer) && self.frees_memory(producer) {
            return Err(
                "it also needs a result from much later in the script, and that kernel's operands would stay in memory"
                    .into(),
            );
        }
        let is_private = |id: &BufferId| self.readers_of(*id).rev().all(|other| other == producer || other == consumer);
        let has_no_earlier_reader = |id: &BufferId| {
            self.readers_of(*id).all(|other| other == producer || self.numbers[other] >= self.numbers[consumer])
        };
        can_merge(self.ir, &self.kernels[producer], &self.kernels[consumer])?;

        let written: SmallVec<[_; 4]> = self.kernels[producer].stores.iter().map(|store| store.to.buffer).collect();
        let private: SmallVec<[_; 4]> = written.iter().copied().filter(is_private).collect();
        let earliest =
            dependencies.iter().filter(|&&other| other != producer).map(|&other| self.kernels[other].level + 1).max();
        let delay = earliest.unwrap_or(0).saturating_sub(self.kernels[producer].level);
        // Later consumers cannot make a cycle. For a commit's producer they are usually the other commits of the same
        // optimizer step, which would wait just as long.
        let may_wait = private.len() == written.len()
            || (delay == 1 && self.kernels[consumer].expr.commits() && written.iter().all(has_no_earlier_reader));
        if delay > 0 && (!may_wait || self.awaited.contains_key(producer)) {
            return Err("it also needs a later result, and others wait for that kernel".into());
        }
        // A term of a running sum may as well wait for the terms before it, and then needs no memory of its own.
        let position = |key: KernelKey| self.kernels[key].position;
        let is_next_term = || {
            written.iter().any(|&id| self.ir.buffer(id).bytes >= WORTH_FREEING)
                && dependencies.iter().all(|&other| position(other) <= position(producer))
                && !self.frees_memory(producer)
        };
        if delay > 1 && self.kernels[producer].kind != KernelKind::Elementwise && !is_next_term() {
            return Err("it also needs a much later result, which would hold that kernel up".into());
        }

        // A PTX epilogue could not go on to the commits, which would then have to copy what it wrote.
        let commits = |key: KernelKey| self.kernels[key].expr.commits();
        if self.kernels[producer].kind.implementation(self.gpu) == Implementation::Hopper
            && self.kernels[consumer].stores.iter().any(|store| self.readers_of(store.to.buffer).any(commits))
        {
            return Err("that is a PTX kernel, which cannot commit state, and the update is faster in one piece".into());
        }

        let mut merged = merge(&self.kernels[producer], &self.kernels[consumer])?;
        merged.stores.retain(|store| {
            let buffer = self.ir.buffer(store.to.buffer);
            buffer.is_output
                || buffer.writers.len() > 1
                || !private.contains(&store.to.buffer)
                || self.readers[store.to.buffer.0 as usize].is_empty()
        });
        merged.expr.retain(merged.stores.iter_mut().map(|store| &mut store.value));
        if !merged.kind.implementation(self.gpu).accepts_epilogue(&merged.expr.instrs, &merged.stores) {
            return Err(
                "that is a PTX kernel, whose epilogue has only operations known to give their GLSL's bits".into()
            );
        }
        let accesses = merged.expr.accesses().count() + merged.stores.len();
        for (because, required, available) in [
            ("one kernel would have too many instructions", merged.expr.instrs.len(), MAX_INSTRUCTIONS),
            ("one kernel would have too many loads and stores", accesses, MAX_ACCESSES),
        ] {
            if required > available {
                return Err(NotFused { because, figures: Some((required, available)) });
            }
        }
        Ok(merged)
    }

    /// Fuses one producer into a kernel. If none can be, it returns the reasons that are wanted.
    fn fuse_one(&mut self, consumer: KernelKey) -> Result<(), Vec<(KernelKey, NotFused)>> {
        let mut dependencies = self.dependencies(consumer);
        let level = dependencies.iter().map(|&other| self.kernels[other].level + 1).max().unwrap_or(0);
        self.kernels[consumer].level = level;
        // Element-wise producers come first: once they are fused, their own producers become candidates.
        dependencies.sort_by_key(|&other| {
            (
                self.kernels[other].kind != KernelKind::Elementwise,
                Reverse((self.kernels[other].level, self.numbers[other])),
            )
        });
        let mut reasons = Vec::new();
        for &producer in dependencies.iter().take(CANDIDATES) {
            match self.try_fuse(producer, consumer, &dependencies) {
                Ok(merged) => {
                    self.absorb(consumer, producer, merged);
                    return Ok(());
                }
                Err(reason) => reasons.extend(self.ir.explains.then_some((producer, reason))),
            }
        }
        Err(reasons)
    }

    /// Fuses producers into a kernel until none is left that can be, and records why not.
    fn fuse_producers(&mut self, consumer: KernelKey, graph: &Graph) {
        let reasons = loop {
            if let Err(reasons) = self.fuse_one(consumer) {
                break reasons;
            }
        };
        let note = |(producer, reason): (KernelKey, NotFused)| {
            let main = &graph[self.kernels[producer].main];
            let instead_of = format!("fusing with the kernel of {} {}{:?}", main.op.name(), main.dtype, main.shape);
            let decision = Decision::new(Topic::Fusion, "a kernel of its own", instead_of, reason.because);
            (
                self.kernels[consumer].main,
                reason.figures.iter().fold(decision, |decision, &(a, b)| decision.with_figures(a, b)),
            )
        };
        let notes = reasons.into_iter().map(note).collect();
        self.kernels[consumer].notes = notes;
    }

    /// Gives each kernel its lowest possible level: fusion may have lowered a producer since its consumers got theirs.
    fn assign_levels(&mut self) -> Result<(), ScheduleError> {
        let mut graph = DiGraph::<KernelKey, ()>::new();
        let nodes: SecondaryMap<_, _> = self.kernels.keys().map(|key| (key, graph.add_node(key))).collect();
        for (key, &node) in &nodes {
            graph.extend_with_edges(self.dependencies(key).into_iter().map(|other| (nodes[other], node)));
        }
        let order = toposort(&graph, None).map_err(|_| ScheduleError::Unsound("its kernels form a cycle".into()))?;
        for node in order {
            let levels = graph.neighbors_directed(node, Incoming).map(|other| self.kernels[graph[other]].level + 1);
            self.kernels[graph[node]].level = levels.max().unwrap_or(0);
            self.kernels[graph[node]].has_dependents |= graph.neighbors(node).next().is_some();
        }
        Ok(())
    }
}

pub fn fuse(ir: &mut KernelIr, graph: &Graph, gpu: Option<&GpuLimits>) -> Result<(), ScheduleError> {
    let (readers, mut kernels) = (ir.readers(), SlotMap::with_key());
    let keys: Vec<_> = ir.kernels.drain(..).map(|kernel| kernels.insert(kernel)).collect();
    let awaited = kernels.values().flat_map(|kernel| &kernel.after).map(|&number| (keys[number], ())).collect();
    let (numbers, fused) = (keys.iter().copied().zip(0..).collect(), UnionFind::new(keys.len()));
    let mut fusion = Fusion { ir, gpu, kernels, numbers, fused, keys, readers, awaited };
    fusion.remaining().into_iter().for_each(|consumer| fusion.fuse_producers(consumer, graph));
    fusion.assign_levels()?;
    if fusion.move_column_sums() {
        fusion.assign_levels()?;
    }
    let remaining = fusion.remaining();
    let places: SecondaryMap<_, _> = remaining.iter().copied().zip(0..).collect();
    let after = |&key: &KernelKey| fusion.dependencies(key).into_iter().map(|other| places[other]).collect();
    let after: Vec<_> = remaining.iter().map(after).collect();
    let kernel = |(key, after)| Some(PendingKernel { after, ..fusion.kernels.remove(key)? });
    ir.kernels = remaining.into_iter().zip(after).filter_map(kernel).collect();
    horizontal::fuse_horizontally(ir);
    Ok(())
}
