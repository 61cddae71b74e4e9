//! Orders kernels so as to hold little memory.
//!
//! Fusion leaves each kernel at its lowest level, where independent chains, such as micro-batches, all run side by side
//! and all hold their temporaries at once. The serial order follows the script instead, except that a kernel which frees
//! as much as it takes runs as soon as it can. The CPU gains nothing from wide levels, and takes that order. A GPU
//! does, and runs as far ahead of it as half as much memory again allows.

use std::collections::BTreeSet;

use tefra_decisions::{Decision, Topic};
use tefra_plan::{BufferId, Store};

use crate::kernel::{KernelIr, Numbers};

/// A kernel that takes no more than this is not worth delaying: it is often a scalar that large ones wait for.
const NEGLIGIBLE_BYTES: usize = 1 << 10;
/// The least that a GPU may hold beyond the serial order.
const MIN_ALLOWANCE: usize = 2 << 20;

/// What decides when each kernel may run, and what it does to memory.
struct Chains<'a> {
    ir: &'a KernelIr,
    dependents: Vec<Numbers>,
    readers: Vec<Numbers>,
    /// For each kernel, the temporaries that it reads.
    operands: Vec<Numbers>,
    /// For each kernel, the bytes of temporaries that it writes, and that others read.
    written: Vec<usize>,
}

/// A level for each kernel, and the bytes of temporaries that are alive as it runs.
struct Order {
    levels: Vec<u32>,
    live: Vec<usize>,
}

impl Order {
    fn peak(&self) -> usize {
        self.live.iter().copied().max().unwrap_or(0)
    }
}

impl<'a> Chains<'a> {
    fn new(ir: &'a KernelIr) -> Self {
        let (count, readers) = (ir.kernels.len(), ir.readers());
        let (mut dependents, mut operands) = (vec![Numbers::new(); count], vec![Numbers::new(); count]);
        for (number, kernel) in ir.kernels.iter().enumerate() {
            kernel.after.iter().for_each(|&other| dependents[other].push(number));
        }
        for (buffer, readers) in readers.iter().enumerate().filter(|(buffer, _)| ir.buffers[*buffer].is_temporary()) {
            readers.iter().for_each(|&reader| operands[reader].push(buffer));
        }
        let share = |store: &Store| {
            let (BufferId(id), buffer) = (store.to.buffer, ir.buffer(store.to.buffer));
            if buffer.is_temporary() && !readers[id as usize].is_empty() {
                buffer.bytes.div_ceil(buffer.writers.len())
            } else {
                0
            }
        };
        let written = ir.kernels.iter().map(|kernel| kernel.stores.iter().map(share).sum()).collect();
        Self { ir, dependents, readers, operands, written }
    }

    /// List scheduling. Each level has the ready kernel that is first in the script, all that cost no memory, and then
    /// the next ones for as long as that first one `may_hold` the bytes.
    fn order(&self, may_hold: impl Fn(usize, usize) -> bool) -> Order {
        let count = self.written.len();
        let (mut order, mut live) = (Order { levels: vec![0; count], live: vec![0; count] }, 0_usize);
        let mut awaited = Vec::from_iter(self.ir.kernels.iter().map(|kernel| kernel.after.len()));
        let mut unread = Vec::from_iter(self.readers.iter().map(Numbers::len));
        let mut changed = Vec::from_iter((0..count).filter(|&kernel| awaited[kernel] == 0));
        let key = |kernel: usize| (self.ir.kernels[kernel].position, kernel);
        let mut ready = BTreeSet::from_iter(changed.iter().map(|&kernel| key(kernel)));
        for level in 0.. {
            let Some(&(_, first)) = ready.first() else { break };
            let is_free = |kernel: usize| {
                let last_reads = self.operands[kernel].iter().filter(|&&buffer| unread[buffer] == 1);
                self.written[kernel]
                    <= NEGLIGIBLE_BYTES + last_reads.map(|&buffer| self.ir.buffers[buffer].bytes).sum::<usize>()
            };
            let mut chosen = std::mem::take(&mut changed);
            chosen.retain(|&kernel| is_free(kernel) && ready.remove(&key(kernel)));
            live += chosen.iter().map(|&kernel| self.written[kernel]).sum::<usize>();
            while let Some(&(_, next)) =
                ready.first().filter(|&&(_, next)| next == first || may_hold(first, live + self.written[next]))
            {
                live += self.written[next];
                chosen.push(next);
                ready.pop_first();
            }
            chosen.iter().for_each(|&kernel| (order.levels[kernel], order.live[kernel]) = (level, live));
            for &kernel in &chosen {
                for &buffer in &self.operands[kernel] {
                    unread[buffer] -= 1;
                    match unread[buffer] {
                        0 => live = live.saturating_sub(self.ir.buffers[buffer].bytes),
                        1 => changed.extend(&self.readers[buffer]),
                        _ => {}
                    }
                }
                for &dependent in &self.dependents[kernel] {
                    awaited[dependent] -= 1;
                    if awaited[dependent] == 0 {
                        ready.insert(key(dependent));
                        changed.push(dependent);
                    }
                }
            }
        }
        order
    }
}

/// How far a GPU's kernels may run ahead of the serial order.
#[derive(Clone, Copy, PartialEq)]
pub enum Lookahead {
    /// Only small ones do, since memory is short.
    Least,
    Wide,
}

/// Sets the kernels' levels. Each kernel's `after` must list all that it depends on.
pub fn order(ir: &mut KernelIr, lookahead: Option<Lookahead>) {
    let chains = Chains::new(ir);
    let mut order = chains.order(|_, _| false);
    if let Some(lookahead) = lookahead {
        let allowance =
            if lookahead == Lookahead::Wide { MIN_ALLOWANCE.max(order.peak() / 2) } else { order.peak() / 128 };
        let widest = chains.order(|_, _| true).peak();
        if widest <= order.peak() + allowance {
            return;
        }
        order = chains.order(|first, live| live <= order.live[first] + allowance);
        let because = "that would hold more bytes of temporaries at once";
        let decision = Decision::new(
            Topic::Reuse,
            "finish some chains of kernels before others start",
            "running all side by side",
            because,
        );
        ir.notes.push((ir.kernels[0].main, decision.with_figures(widest, order.peak())));
    }
    ir.kernels.iter_mut().zip(order.levels).for_each(|(kernel, level)| kernel.level = level);
}
