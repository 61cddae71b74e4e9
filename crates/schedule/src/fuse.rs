//! Decides which kernels to join, and gives each that is left its dependency level.
//!
//! Kernels are taken in order, and each tries to take in those that it reads from. A join is safe from cycles, with no
//! search, in two cases: nothing else waits for the writer; or all else that the reader waits for is at a lower level than
//! the writer, and so cannot depend on it.

mod column_sums;
mod siblings;

use tefra_decisions::{Decision, Topic};
use tefra_graph::Graph;
use tefra_plan::{GpuLimits, KernelKind};

use crate::body::{MAX_ACCESSES, MAX_INSTRUCTIONS};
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

struct Fusion<'a> {
    work: &'a Work,
    gpu: Option<&'a GpuLimits>,
    /// `None` for one that a later kernel has taken in.
    kernels: Vec<Option<Kernel>>,
    /// The kernel that took each in, or itself.
    taken_by: Vec<usize>,
    readers: Vec<Vec<usize>>,
    /// Whether some kernel has this one, or one that it took in, in its `after`.
    awaited: Vec<bool>,
}

impl Fusion<'_> {
    fn kernel(&self, number: usize) -> &Kernel {
        self.kernels[number].as_ref().expect("the kernel has not been taken in")
    }

    /// The kernel that now does an original one's work.
    fn owner(&mut self, mut number: usize) -> usize {
        while self.taken_by[number] != number {
            self.taken_by[number] = self.taken_by[self.taken_by[number]];
            number = self.taken_by[number];
        }
        number
    }

    fn dependencies(&mut self, number: usize) -> Vec<usize> {
        let kernel = self.kernel(number);
        let writers = kernel.reads().flat_map(|access| &self.work.buffer(access.buffer).writers);
        let mut all: Vec<_> = writers.chain(&kernel.after).copied().collect();
        all.iter_mut().for_each(|other| *other = self.owner(*other));
        all.sort_unstable();
        all.dedup();
        all
    }

    /// Whether every reader of a buffer is one of two kernels.
    fn read_only_by(&mut self, buffer: usize, pair: [usize; 2]) -> bool {
        (0..self.readers[buffer].len()).rev().all(|at| pair.contains(&self.owner(self.readers[buffer][at])))
    }

    /// Whether no kernel before `reader`, other than its writer, reads a buffer.
    fn is_unread(&mut self, buffer: usize, writer: usize, reader: usize) -> bool {
        (0..self.readers[buffer].len()).all(|at| {
            let owner = self.owner(self.readers[buffer][at]);
            owner == writer || owner >= reader
        })
    }

    fn join(&mut self, writer: usize, reader: usize, dependencies: &[usize]) -> Result<Kernel, Refusal> {
        if self.kernel(reader).after.clone().into_iter().any(|other| self.owner(other) == writer) {
            return Err("it must wait for that kernel to finish".into());
        }
        let mut merged = merge(self.work, self.kernel(writer), self.kernel(reader))?;

        let written: Vec<_> = self.kernel(writer).stores.iter().map(|store| store.to.buffer).collect();
        let private: Vec<_> =
            written.iter().copied().filter(|buffer| self.read_only_by(buffer.0 as usize, [writer, reader])).collect();
        let earliest =
            dependencies.iter().filter(|&&other| other != writer).map(|&other| self.kernel(other).level + 1).max();
        let delay = earliest.unwrap_or(0).saturating_sub(self.kernel(writer).level);
        // Readers that are still to come can make no cycle. Those of a commit's writer are as a rule the other commits of
        // one update, which would wait just as long.
        let may_wait = private.len() == written.len()
            || (delay == 1
                && self.kernel(reader).body.commits()
                && written.iter().all(|id| self.is_unread(id.0 as usize, writer, reader)));
        if delay > 0 && (!may_wait || self.awaited[writer]) {
            return Err("it also needs a later result, and others wait for that kernel".into());
        }
        if delay > 1 && self.kernel(writer).core != KernelKind::Map {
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
    fn take_one(&mut self, reader: usize) -> Result<(), Vec<(usize, Refusal)>> {
        let mut dependencies = self.dependencies(reader);
        let level = dependencies.iter().map(|&other| self.kernel(other).level + 1).max().unwrap_or(0);
        self.kernels[reader].as_mut().expect("it is the newest").level = level;
        // Element-wise writers come first: with them taken in, their own writers become candidates.
        dependencies.sort_by_key(|&other| {
            (self.kernel(other).core != KernelKind::Map, std::cmp::Reverse((self.kernel(other).level, other)))
        });
        let mut refusals = Vec::new();
        for &writer in dependencies.iter().take(CANDIDATES) {
            match self.join(writer, reader, &dependencies) {
                Ok(merged) => {
                    (self.kernels[writer], self.kernels[reader], self.taken_by[writer]) = (None, Some(merged), reader);
                    self.awaited[reader] |= self.awaited[writer];
                    return Ok(());
                }
                Err(refusal) => refusals.push((writer, refusal)),
            }
        }
        Err(refusals)
    }

    /// Lets a kernel take in all that it can, and notes why it takes in no more.
    fn grow(&mut self, reader: usize, graph: &Graph) {
        let refusals = loop {
            if let Err(refusals) = self.take_one(reader) {
                break refusals;
            }
        };
        let note = |(writer, refusal): (usize, Refusal)| {
            let main = &graph[self.kernel(writer).main];
            let instead_of = format!("joining the kernel of {} {}{:?}", main.op.name(), main.dtype, main.shape);
            let decision = Decision::new(Topic::Fusion, "a kernel of its own", instead_of, refusal.because);
            (
                self.kernel(reader).main,
                refusal.figures.iter().fold(decision, |decision, &(a, b)| decision.with_figures(a, b)),
            )
        };
        let notes = refusals.into_iter().map(note).collect();
        self.kernels[reader].as_mut().expect("it is the newest").notes = notes;
    }

    /// Gives each kernel the lowest level that it can have. Joins may have lowered a writer since its readers got their
    /// levels, which are still a valid order.
    fn settle_levels(&mut self) {
        let mut order: Vec<_> = (0..self.kernels.len()).filter(|&number| self.kernels[number].is_some()).collect();
        order.sort_by_key(|&number| self.kernel(number).level);
        for &number in &order {
            let mut level = 0;
            for other in self.dependencies(number) {
                let other = self.kernels[other].as_mut().expect("an owner is present");
                other.has_dependents = true;
                level = level.max(other.level + 1);
            }
            self.kernels[number].as_mut().expect("it is present").level = level;
        }
    }
}

pub fn fuse(work: &mut Work, graph: &Graph, gpu: Option<&GpuLimits>) {
    let readers = work.readers();
    let count = work.kernels.len();
    let mut awaited = vec![false; count];
    work.kernels.iter().flat_map(|kernel| &kernel.after).for_each(|&other| awaited[other] = true);
    let kernels = work.kernels.drain(..).map(Some).collect();
    let mut fusion = Fusion { work, gpu, kernels, taken_by: (0..count).collect(), readers, awaited };
    (0..count).for_each(|reader| fusion.grow(reader, graph));
    fusion.settle_levels();
    if fusion.move_column_sums() {
        fusion.settle_levels();
    }
    work.kernels = fusion.kernels.into_iter().flatten().collect();
    siblings::join_siblings(work);
}
