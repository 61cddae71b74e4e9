//! The plan cache. A hash finds the candidates and a full comparison confirms one, so a collision is harmless.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use slotmap::{DefaultKey, SlotMap};
use tefra_decisions::CacheMiss;
use tefra_graph::{Node, NodeId, Op};

use crate::{InputLayout, Request};

/// So many plans are kept whatever their size: one step of a loop may take several.
const MIN_PLANS: usize = 8;
/// A miss is explained against this many of the most recently used plans.
const COMPARED: usize = 16;
/// The hashes of so many evicted plans are remembered.
const GHOSTS: usize = 1024;

struct Entry<T> {
    hash: u64,
    nodes: Vec<Node>,
    scalars: usize,
    inputs: Vec<InputLayout>,
    outputs: Vec<NodeId>,
    used: u64,
    /// Whether it has been asked for more than once.
    recurs: bool,
    bytes: usize,
    value: T,
}

impl<T> Entry<T> {
    fn serves(&self, request: Request<'_>) -> bool {
        self.outputs == request.outputs
            && self.inputs == request.inputs
            && self.scalars == request.graph.scalars().len()
            && self.nodes == request.graph.nodes()
    }

    /// How similar the request is to this entry's, and the first difference.
    fn compare(&self, request: Request<'_>) -> ((usize, usize), CacheMiss) {
        let nodes = request.graph.nodes();
        let pairs = || self.nodes.iter().zip(nodes);
        let same_ops = pairs().take_while(|(old, new)| old.op.name() == new.op.name()).count();
        let shared = pairs().take_while(|(old, new)| old == new).count();
        let miss = |node: Option<usize>, shape_changed, difference: String| CacheMiss {
            difference,
            node: node.map(|node| NodeId(node as u32)),
            shape_changed,
        };
        let miss = match (self.nodes.get(shared), nodes.get(shared)) {
            (Some(old), Some(new)) if old.op.name() == new.op.name() && old.shape != new.shape => {
                let difference = format!("{} has shape {:?} where it had {:?}", new.op.name(), new.shape, old.shape);
                miss(Some(shared), same_ops == nodes.len().max(self.nodes.len()), difference)
            }
            (Some(old), Some(new)) if old.op.name() == new.op.name() => {
                miss(Some(shared), false, format!("{} has other operands, options or dtype than it had", new.op.name()))
            }
            (Some(old), Some(new)) => {
                miss(Some(shared), false, format!("{} stands where {} stood", new.op.name(), old.op.name()))
            }
            (None, None) => match self.inputs.iter().zip(request.inputs).position(|(old, new)| old != new) {
                Some(input) => {
                    let node = nodes.iter().position(|node| node.op == Op::Input(input as u32));
                    let difference = match (self.inputs[input].donated, request.inputs[input].donated) {
                        (true, false) => "an input that could be overwritten is now still held",
                        (false, true) => "an input that was still held can now be overwritten",
                        _ => "an input lies differently in memory",
                    };
                    miss(node, false, difference.into())
                }
                None => {
                    let added = request.outputs.iter().find(|node| !self.outputs.contains(node));
                    let (now, before) = (request.outputs.len(), self.outputs.len());
                    let difference = format!("other results are still held: {now}, where there were {before}");
                    miss(added.map(|node| node.index()), false, difference)
                }
            },
            (_, new) => {
                let difference =
                    format!("{} operations are pending where there were {}", nodes.len(), self.nodes.len());
                miss(new.map(|_| shared), false, difference)
            }
        };
        ((same_ops, shared), miss)
    }
}

/// Recently used plans, or anything else that is a function of a [`Request`]. It is bounded in bytes.
pub struct PlanCache<T> {
    entries: SlotMap<DefaultKey, Entry<T>>,
    by_hash: FxHashMap<u64, Vec<DefaultKey>>,
    ghosts: VecDeque<u64>,
    bytes: usize,
    clock: u64,
}

impl<T> Default for PlanCache<T> {
    fn default() -> Self {
        Self { entries: SlotMap::new(), by_hash: FxHashMap::default(), ghosts: VecDeque::new(), bytes: 0, clock: 0 }
    }
}

impl<T> PlanCache<T> {
    /// What is kept for this request.
    pub fn find(&mut self, request: Request<'_>) -> Option<&T> {
        self.clock += 1;
        let mut candidates = self.by_hash.get(&request.graph.structure_hash())?.iter();
        let &key = candidates.find(|&&key| self.entries[key].serves(request))?;
        let entry = &mut self.entries[key];
        (entry.used, entry.recurs) = (self.clock, true);
        Some(&entry.value)
    }

    /// How a request differs from the most similar recent one.
    pub fn explain_miss(&self, request: Request<'_>) -> CacheMiss {
        let mut recent: Vec<_> = self.entries.values().collect();
        recent.sort_unstable_by_key(|entry| std::cmp::Reverse(entry.used));
        let nearest = recent
            .iter()
            .take(COMPARED)
            .rev()
            .map(|entry| entry.compare(request))
            .max_by_key(|(likeness, _)| *likeness);
        let unlike =
            || CacheMiss { difference: "no recent flush resembles it".into(), node: None, shape_changed: false };
        nearest
            .filter(|((same_ops, _), _)| 2 * same_ops >= request.graph.nodes().len())
            .map_or_else(unlike, |(_, miss)| miss)
    }

    /// The bytes that its entries take.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Inserts a value of so many bytes, and evicts entries beyond the budget. A request that has come before displaces
    /// the least recently used. Any other displaces the latest like itself, whose memory is still in the processor's
    /// caches; so a stream of new shapes also leaves the plans that recur in place.
    pub fn insert(&mut self, request: Request<'_>, value: T, bytes: usize, budget: usize) {
        let (graph, hash) = (request.graph, request.graph.structure_hash());
        let bytes = bytes + size_of::<Entry<T>>() + size_of_val(graph.nodes()) + size_of_val(request.inputs);
        self.bytes += bytes;
        let recurs = self.ghosts.contains(&hash);
        while self.entries.len() >= MIN_PLANS && self.bytes > budget {
            let seen_once = self.entries.iter().filter(|(_, entry)| !recurs && !entry.recurs);
            let latest = seen_once.max_by_key(|(_, entry)| entry.used);
            let oldest = || self.entries.iter().min_by_key(|(_, entry)| entry.used);
            let Some((victim, entry)) = latest.or_else(oldest) else { break };
            self.bytes -= entry.bytes;
            self.ghosts.truncate(GHOSTS - 1);
            self.ghosts.push_front(entry.hash);
            let keys = self.by_hash.entry(entry.hash).or_default();
            keys.retain(|&key| key != victim);
            if keys.is_empty() {
                self.by_hash.remove(&entry.hash);
            }
            self.entries.remove(victim);
        }
        self.clock += 1;
        let key = self.entries.insert(Entry {
            hash,
            nodes: graph.nodes().to_vec(),
            scalars: graph.scalars().len(),
            inputs: request.inputs.to_vec(),
            outputs: request.outputs.to_vec(),
            used: self.clock,
            recurs,
            bytes,
            value,
        });
        self.by_hash.entry(hash).or_default().push(key);
    }
}
