//! Fuses producers into their consumers, and gives each kernel that is left its dependency level.
//!
//! Kernels are visited in order, and each tries to absorb its producers. Searching for a path between each pair would take
//! quadratic time, so a pair is fused only in two cases that cannot make a cycle: nothing else waits for the producer; or
//! the consumer's other dependencies are at lower levels than the producer, and so cannot depend on it. The topological
//! sort that assigns the final levels confirms that there is no cycle.

mod column_sums;
mod siblings;

use std::cmp::Reverse;

use petgraph::Direction::Incoming;
use petgraph::algo::toposort;
use petgraph::graph::DiGraph;
use petgraph::unionfind::UnionFind;
use slotmap::{SecondaryMap, SlotMap, new_key_type};
use tefra_decisions::{Decision, Topic};
use tefra_graph::Graph;
use tefra_plan::{BufferId, GpuLimits, KernelKind};

use crate::ScheduleError;
use crate::expr::{MAX_ACCESSES, MAX_INSTRUCTIONS};
use crate::kernel::{Kernel, Work};
use crate::merge::merge;

/// A refusal is explained for this many of a kernel's nearest writers; no more are tried.
const CANDIDATES: usize = 16;

struct Refusal {
    because: &'static str,
    /// Required, and available.
    figures: Option<(usize, usize)>,
}

impl From<&'static str> for Refusal {
    fn from(because: &'static str) -> Self {
        Self { because, figures: None }
    }
}

new_key_type! {
    /// A kernel that has not been absorbed by another.
    struct KernelKey;
}

struct Fusion<'a> {
    work: &'a Work,
    gpu: Option<&'a GpuLimits>,
    kernels: SlotMap<KernelKey, Kernel>,
    /// Each kernel's number before fusion, by which buffers and `after` refer to it.
    numbers: SecondaryMap<KernelKey, usize>,
    /// The sets of such numbers that have been fused.
    fused: UnionFind<usize>,
    /// For the representative of each set, its kernel.
    keys: Vec<KernelKey>,
    readers: Vec<Vec<usize>>,
    /// The kernels that some `after` refers to.
    awaited: SecondaryMap<KernelKey, ()>,
}

impl Fusion<'_> {
    /// The kernel that now does an original one's work.
    fn owner(&self, number: usize) -> KernelKey {
        self.keys[self.fused.find(number)]
    }

    /// Replaces two kernels by one, which keeps the key and the number of `kept`.
    fn absorb(&mut self, kept: KernelKey, absorbed: KernelKey, both: Kernel) {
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

    fn dependencies(&self, key: KernelKey) -> Vec<KernelKey> {
        let kernel = &self.kernels[key];
        let writers = kernel.reads().flat_map(|access| &self.work.buffer(access.buffer).writers);
        let mut all: Vec<_> = writers.chain(&kernel.after).map(|&number| self.owner(number)).collect();
        all.sort_unstable_by_key(|&other| self.numbers[other]);
        all.dedup();
        all
    }

    fn readers_of(&self, buffer: BufferId) -> impl DoubleEndedIterator<Item = KernelKey> {
        self.readers[buffer.0 as usize].iter().map(|&number| self.owner(number))
    }

    fn join(&self, writer: KernelKey, reader: KernelKey, dependencies: &[KernelKey]) -> Result<Kernel, Refusal> {
        if self.kernels[reader].after.iter().any(|&other| self.owner(other) == writer) {
            return Err("it must wait for that kernel to finish".into());
        }
        let is_private = |id: &BufferId| self.readers_of(*id).rev().all(|other| other == writer || other == reader);
        let has_no_earlier_reader = |id: &BufferId| {
            self.readers_of(*id).all(|other| other == writer || self.numbers[other] >= self.numbers[reader])
        };
        let mut merged = merge(self.work, &self.kernels[writer], &self.kernels[reader])?;

        let written: Vec<_> = self.kernels[writer].stores.iter().map(|store| store.to.buffer).collect();
        let private: Vec<_> = written.iter().copied().filter(is_private).collect();
        let earliest =
            dependencies.iter().filter(|&&other| other != writer).map(|&other| self.kernels[other].level + 1).max();
        let delay = earliest.unwrap_or(0).saturating_sub(self.kernels[writer].level);
        // Readers that are still to come can make no cycle. Those of a commit's writer are as a rule the other commits of
        // one update, which would wait just as long.
        let may_wait = private.len() == written.len()
            || (delay == 1 && self.kernels[reader].body.commits() && written.iter().all(has_no_earlier_reader));
        if delay > 0 && (!may_wait || self.awaited.contains_key(writer)) {
            return Err("it also needs a later result, and others wait for that kernel".into());
        }
        if delay > 1 && self.kernels[writer].core != KernelKind::Map {
            return Err("it also needs a much later result, which would hold that kernel up".into());
        }

        merged.stores.retain(|store| {
            let buffer = self.work.buffer(store.to.buffer);
            buffer.is_output
                || buffer.writers.len() > 1
                || !private.contains(&store.to.buffer)
                || self.readers[store.to.buffer.0 as usize].is_empty()
        });
        merged.body.retain(merged.stores.iter_mut().map(|store| &mut store.value));
        if !merged.core.implementation(self.gpu).accepts_epilogue(&merged.body.instrs, &merged.stores) {
            return Err(
                "that is a PTX kernel, whose epilogue has only operations known to give their GLSL's bits".into()
            );
        }
        let accesses = merged.body.accesses().count() + merged.stores.len();
        for (because, required, available) in [
            ("one kernel would have too many instructions", merged.body.instrs.len(), MAX_INSTRUCTIONS),
            ("one kernel would have too many loads and stores", accesses, MAX_ACCESSES),
        ] {
            if required > available {
                return Err(Refusal { because, figures: Some((required, available)) });
            }
        }
        Ok(merged)
    }

    /// Lets a kernel take in one of its writers. Returns the refusals if none will do.
    fn take_one(&mut self, reader: KernelKey) -> Result<(), Vec<(KernelKey, Refusal)>> {
        let mut dependencies = self.dependencies(reader);
        let level = dependencies.iter().map(|&other| self.kernels[other].level + 1).max().unwrap_or(0);
        self.kernels[reader].level = level;
        // Element-wise writers come first: with them taken in, their own writers become candidates.
        dependencies.sort_by_key(|&other| {
            (self.kernels[other].core != KernelKind::Map, Reverse((self.kernels[other].level, self.numbers[other])))
        });
        let mut refusals = Vec::new();
        for &writer in dependencies.iter().take(CANDIDATES) {
            match self.join(writer, reader, &dependencies) {
                Ok(merged) => {
                    self.absorb(reader, writer, merged);
                    return Ok(());
                }
                Err(refusal) => refusals.push((writer, refusal)),
            }
        }
        Err(refusals)
    }

    /// Lets a kernel take in all that it can, and notes why it takes in no more.
    fn grow(&mut self, reader: KernelKey, graph: &Graph) {
        let refusals = loop {
            if let Err(refusals) = self.take_one(reader) {
                break refusals;
            }
        };
        let note = |(writer, refusal): (KernelKey, Refusal)| {
            let main = &graph[self.kernels[writer].main];
            let instead_of = format!("joining the kernel of {} {}{:?}", main.op.name(), main.dtype, main.shape);
            let decision = Decision::new(Topic::Fusion, "a kernel of its own", instead_of, refusal.because);
            (
                self.kernels[reader].main,
                refusal.figures.iter().fold(decision, |decision, &(a, b)| decision.with_figures(a, b)),
            )
        };
        let notes = refusals.into_iter().map(note).collect();
        self.kernels[reader].notes = notes;
    }

    /// Gives each kernel the lowest level that it can have: fusion may have lowered a producer since its consumers got theirs.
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

pub fn fuse(work: &mut Work, graph: &Graph, gpu: Option<&GpuLimits>) -> Result<(), ScheduleError> {
    let (readers, mut kernels) = (work.readers(), SlotMap::with_key());
    let keys: Vec<_> = work.kernels.drain(..).map(|kernel| kernels.insert(kernel)).collect();
    let awaited = kernels.values().flat_map(|kernel| &kernel.after).map(|&number| (keys[number], ())).collect();
    let (numbers, fused) = (keys.iter().copied().zip(0..).collect(), UnionFind::new(keys.len()));
    let mut fusion = Fusion { work, gpu, kernels, numbers, fused, keys, readers, awaited };
    fusion.remaining().into_iter().for_each(|reader| fusion.grow(reader, graph));
    fusion.assign_levels()?;
    if fusion.move_column_sums() {
        fusion.assign_levels()?;
    }
    work.kernels = fusion.remaining().into_iter().filter_map(|key| fusion.kernels.remove(key)).collect();
    siblings::join_siblings(work);
    Ok(())
}
