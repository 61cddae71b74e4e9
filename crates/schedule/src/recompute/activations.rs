//! What a plan keeps in memory from its forward pass to its backward pass.

use std::collections::BTreeMap;
use std::ops::Range;

use super::rewrite::Rewritten;
use crate::kernel::KernelIr;

/// Bytes that are held over some of a graph's nodes.
#[derive(Clone, Debug)]
pub struct Saved {
    pub bytes: usize,
    /// From its own node to the last that reads it.
    pub span: Range<usize>,
    /// The first node of the backward pass that reads it.
    pub first_use: usize,
}

pub struct Activations {
    /// By node.
    pub saved: BTreeMap<usize, Saved>,
    /// For each node, whether some kernel reads its value from memory.
    pub is_stored: Vec<bool>,
}

impl Activations {
    /// Fusion decides which values are in memory at all, so they are read off its kernels.
    pub fn of(ir: &KernelIr, rewritten: &Rewritten) -> Self {
        let (mut saved, mut is_stored) = (BTreeMap::new(), vec![false; rewritten.origins.len()]);
        for (buffer, readers) in ir.buffers.iter().zip(ir.readers()).filter(|(buffer, _)| buffer.is_temporary()) {
            let node = buffer.node.index();
            is_stored[node] |= !readers.is_empty();
            let uses = || {
                readers.iter().map(|&reader| ir.kernels[reader].main.index()).filter(|&at| rewritten.is_backward[at])
            };
            if let Some((first_use, last_use)) = uses().min().zip(uses().max()).filter(|_| !rewritten.is_backward[node])
            {
                let entry = saved.entry(node).or_insert(Saved { bytes: 0, span: node..node, first_use });
                entry.bytes += buffer.bytes;
                (entry.span.end, entry.first_use) = (entry.span.end.max(last_use), entry.first_use.min(first_use));
            }
        }
        Self { saved, is_stored }
    }

    /// The most bytes that are held at once.
    pub fn peak(&self) -> usize {
        let spans = self.saved.values().map(|value| (value.span.clone(), value.bytes));
        live_bytes(self.is_stored.len(), spans).into_iter().max().unwrap_or(0)
    }
}

/// For each of so many nodes, the bytes of the spans that cover it.
pub fn live_bytes(nodes: usize, spans: impl Iterator<Item = (Range<usize>, usize)>) -> Vec<usize> {
    let mut changes = vec![0_isize; nodes + 1];
    for (span, bytes) in spans.filter(|(span, _)| !span.is_empty()) {
        changes[span.start] += bytes as isize;
        changes[span.end] -= bytes as isize;
    }
    let running = changes[..nodes].iter().scan(0, |total, change| {
        *total += change;
        Some(*total as usize)
    });
    running.collect()
}
