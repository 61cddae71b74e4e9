//! Which activations to drop.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use tefra_graph::Op;

use super::activations::{Activations, Saved, live_bytes};
use super::rewrite::{Region, Rewritten};

/// The most operations that stand between a cheap value and saved ones.
const MAX_CHEAP_OPERATIONS: usize = 32;
/// A value under this share of the largest is not worth a kernel.
const MIN_SHARE: usize = 64;

/// Whether its time is that of moving its operands and its result.
fn is_cheap(op: &Op) -> bool {
    use Op::*;
    op.is_view() || matches!(op, Unary(_) | Binary(_) | Compare(_) | Select | Cast | Opaque | Concat(_) | Reduce(..))
}

/// The operations that make a value from saved ones and inputs, and those saved ones; unless one of the operations is dear.
fn cheap_cone(rewritten: &Rewritten, saved: &BTreeMap<usize, Saved>, value: usize) -> Option<[BTreeSet<usize>; 2]> {
    let (mut cone, mut leaves, mut pending) = (BTreeSet::new(), BTreeSet::new(), vec![value]);
    while let Some(at) = pending.pop() {
        let node = &rewritten.graph.nodes()[at];
        if at != value && saved.contains_key(&at) {
            leaves.insert(at);
        } else if rewritten.may_repeat(at) && cone.insert(at) {
            (is_cheap(&node.op) && cone.len() <= MAX_CHEAP_OPERATIONS).then_some(())?;
            pending.extend(node.inputs.iter().map(|input| input.index()));
        }
    }
    Some([cone, leaves]).filter(|[cone, _]| !cone.is_empty())
}

/// Drops about so many bytes of values that cheap operations make from other saved ones. Those that need the least reading
/// for each of their bytes go first.
pub fn cheap_values(rewritten: &Rewritten, activations: &Activations, bytes: usize) -> Region {
    let (saved, nodes) = (&activations.saved, rewritten.graph.nodes());
    let least = saved.values().map(|value| value.bytes).max().unwrap_or(0) / MIN_SHARE;
    let large = saved.iter().filter(|(_, value)| value.bytes > least);
    let mut candidates = Vec::from_iter(large.filter_map(|(&at, _)| Some((at, cheap_cone(rewritten, saved, at)?))));
    let cost = |(at, [_, leaves]): &(usize, [BTreeSet<usize>; 2])| {
        leaves.iter().map(|leaf| saved[leaf].bytes).sum::<usize>() as f64 / saved[at].bytes as f64
    };
    candidates.sort_by(|a, b| cost(a).total_cmp(&cost(b)));

    let (mut region, mut needed, mut freed) = (Region::default(), BTreeSet::new(), 0);
    for (at, [cone, leaves]) in candidates {
        if freed < bytes && !needed.contains(&at) && leaves.is_disjoint(&region.dropped) {
            freed += saved[&at].bytes;
            region.dropped.insert(at);
            region.operations.extend(cone);
            needed.extend(leaves);
        }
    }
    // What is computed from a dropped value inside the kernels that read it would keep that alive.
    for (at, node) in nodes.iter().enumerate().filter(|(at, node)| is_cheap(&node.op) && !activations.is_stored[*at]) {
        if rewritten.may_repeat(at) && node.inputs.iter().any(|input| region.dropped.contains(&input.index())) {
            region.dropped.insert(at);
            region.operations.insert(at);
        }
    }
    region
}

/// The places at which the forward pass can be cut.
struct Cuts<'a> {
    rewritten: &'a Rewritten,
    /// For each node, the last of the forward pass that reads its memory, through any views.
    last_read: Vec<usize>,
    /// For each node, the bytes that later nodes of the forward pass need of it and of earlier ones.
    crossing: Vec<usize>,
}

impl<'a> Cuts<'a> {
    fn new(rewritten: &'a Rewritten) -> Self {
        let nodes = rewritten.graph.nodes();
        let mut last_read = vec![0; nodes.len()];
        for (at, node) in nodes.iter().enumerate().filter(|(at, _)| !rewritten.is_backward[*at]) {
            node.inputs.iter().for_each(|input| last_read[rewritten.base(input.index())] = at);
        }
        let computed = (0..nodes.len()).filter(|&at| rewritten.may_repeat(at));
        let crossing = live_bytes(nodes.len(), computed.map(|at| (at..last_read[at], rewritten.bytes(at))));
        Self { rewritten, last_read, crossing }
    }

    fn crosses(&self, node: usize, cut: usize) -> bool {
        self.last_read[self.rewritten.base(node)] > cut
    }

    /// Segments that leave at most so many bytes held at any time. Whenever a sweep would hold more, it ends a segment where
    /// that frees most for what crosses; or sooner, at a cut as narrow, if that frees enough for the rest of the graph.
    fn segments(&self, saved: &BTreeMap<usize, Saved>, most: usize) -> Option<Vec<Region>> {
        let (mut held, mut regions, mut start) = (saved.clone(), Vec::new(), 0);
        loop {
            let totals = live_bytes(self.crossing.len(), held.values().map(|value| (value.span.clone(), value.bytes)));
            let Some(full) = totals.iter().position(|&total| total > most) else { return Some(regions) };
            let excess = totals.iter().max()? - most;
            let can_go = |at: usize, value: &Saved| value.first_use > full && self.rewritten.may_repeat(at);
            let freeing = held.range(start..).filter(|(at, value)| can_go(**at, value));
            let from = |at: usize| at.max(self.last_read[self.rewritten.base(at)]).min(full + 1);
            let freed = live_bytes(full + 1, freeing.map(|(&at, value)| (from(at)..full + 1, value.bytes)));
            let worth = |cut: &usize| freed[*cut] as f64 / (self.crossing[*cut] + 1) as f64;
            let best = (start..=full).filter(|&cut| freed[cut] > 0).max_by(|a, b| worth(a).total_cmp(&worth(b)))?;
            let suffices =
                |&cut: &usize| freed[cut] >= excess + self.crossing[cut] && self.crossing[cut] <= self.crossing[best];
            let cut = (start..best).find(suffices).unwrap_or(best);

            let members = (start..=cut).filter(|&at| self.rewritten.may_repeat(at) && self.rewritten.base(at) >= start);
            let (checkpoints, operations): (BTreeSet<_>, BTreeSet<_>) = members.partition(|&at| self.crosses(at, cut));
            let needed_until = operations.iter().filter_map(|at| held.get(at)).map(|value| value.span.end).max()?;
            held.retain(|at, value| !(operations.contains(at) && can_go(*at, value)));
            let checkpoints = Vec::from_iter(checkpoints.into_iter().filter(|&at| self.rewritten.base(at) == at));
            for &at in &checkpoints {
                let first_use = totals.len();
                held.entry(at).or_insert(Saved { bytes: self.rewritten.bytes(at), span: at..needed_until, first_use });
            }
            regions.push(Region { dropped: operations.clone(), operations, checkpoints, from: full });
            start = cut + 1;
        }
    }
}

/// Segments that hold no more than the start of this range, or as little above it as can be within the range; and that bound.
pub fn segments_near(
    rewritten: &Rewritten,
    activations: &Activations,
    mut bounds: Range<usize>,
) -> Option<(Vec<Region>, usize)> {
    let (cuts, mut found, mut most) = (Cuts::new(rewritten), None, bounds.start);
    let precision = bounds.end / 64;
    while bounds.len() > precision {
        match cuts.segments(&activations.saved, most) {
            Some(regions) => (found, bounds.end) = (Some((regions, most)), most),
            None => bounds.start = most + 1,
        }
        most = bounds.start.midpoint(bounds.end);
    }
    found
}
