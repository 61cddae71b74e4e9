//! A recorded stream of operations.

use std::hash::{Hash, Hasher};

use rustc_hash::FxHasher;
use smallvec::SmallVec;

use crate::invariants::{NodeCheck, require};
use crate::{DType, MAX_RANK, Op, Shape, Site, element_count, same_items};

/// A node's index in its graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct NodeId(pub u32);

impl NodeId {
    /// The index.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A run-time scalar's index among those of a graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Slot(pub u32);

/// One operation and the type of its result.
#[derive(Debug, Eq)]
pub struct Node {
    /// The operation.
    pub op: Op,
    /// Its operands, all earlier in the graph.
    pub inputs: SmallVec<[NodeId; 4]>,
    /// The result's dtype.
    pub dtype: DType,
    /// The result's shape.
    pub shape: Shape,
}

// Every flush hashes and compares all nodes. Deriving these would call `memcmp` and a byte hasher for each short list.
impl PartialEq for Node {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        let Self { op, inputs, dtype, shape } = self;
        *dtype == other.dtype && same_items(inputs, &other.inputs) && same_items(shape, &other.shape) && *op == other.op
    }
}

impl Clone for Node {
    #[inline]
    fn clone(&self) -> Self {
        let Self { op, inputs, dtype, shape } = self;
        Self { op: op.clone(), inputs: SmallVec::from_slice(inputs), dtype: *dtype, shape: Shape::from_slice(shape) }
    }
}

impl Hash for Node {
    #[inline]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        let Self { op, inputs, dtype, shape } = self;
        (op, dtype, inputs.len()).hash(hasher);
        inputs.iter().for_each(|input| input.hash(hasher));
        shape.iter().for_each(|size| size.hash(hasher));
    }
}

impl Node {
    /// The number of elements in the result.
    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }
}

/// Nodes in the order of their recording. The nodes are the structure, on which a plan depends; sites and scalars are
/// kept apart, and may differ between two runs of one plan.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    nodes: Vec<Node>,
    sites: Vec<Site>,
    scalars: Vec<u64>,
    hash: u64,
}

impl Graph {
    /// Appends a node.
    #[inline(always)]
    pub fn push(&mut self, node: Node, site: Site) -> NodeId {
        let mut hasher = FxHasher::with_seed(self.hash as usize);
        node.hash(&mut hasher);
        self.hash = hasher.finish();
        self.nodes.push(node);
        self.sites.push(site);
        NodeId(self.nodes.len() as u32 - 1)
    }

    /// Appends a run-time scalar.
    #[inline]
    pub fn push_scalar(&mut self, bits: u64) -> Slot {
        self.scalars.push(bits);
        Slot(self.scalars.len() as u32 - 1)
    }

    /// Empties the graph and keeps its memory.
    pub fn clear(&mut self) {
        self.nodes.clear();
        self.sites.clear();
        self.scalars.clear();
        self.hash = 0;
    }

    /// The structure.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// Where each node was recorded.
    pub fn sites(&self) -> &[Site] {
        &self.sites
    }

    /// The run-time scalars. A float of any dtype is the bits of an `f32`, in the low word; an integer is extended to
    /// `i64`; a bool is 0 or 1.
    pub fn scalars(&self) -> &[u64] {
        &self.scalars
    }

    /// The scheduler assumes every invariant, so a graph from a file is checked first. Checks every node, with the
    /// present values of the scalars. Inputs must be numbered in their order.
    pub fn validate(&self) -> Result<(), Violation> {
        let mut inputs = 0;
        for (index, node) in self.nodes().iter().enumerate() {
            let mut check = || {
                require(node.inputs.iter().all(|input| input.index() < index), "operands that come earlier")?;
                require(node.shape.len() <= MAX_RANK, "at most 16 axes")?;
                require(element_count(&node.shape).is_some(), "a size that can be addressed")?;
                if let Op::Input(number) = node.op {
                    require(number == inputs, "inputs numbered in order")?;
                    inputs += 1;
                }
                let operands: &SmallVec<[_; 4]> = &node.inputs.iter().map(|&input| &self[input]).collect();
                let is_u64 = operands.first().is_some_and(|x| x.dtype == DType::U64);
                require(!(is_u64 && node.op.reads_sign(node.dtype)), "no u64, where the sign matters")?;
                node.op.check(&NodeCheck { node, operands, scalars: &self.scalars })
            };
            check().map_err(|expected| Violation { node: NodeId(index as u32), op: node.op.name(), expected })?;
        }
        Ok(())
    }

    /// A hash of the structure alone.
    pub fn structure_hash(&self) -> u64 {
        self.hash
    }
}

/// A node that breaks an invariant.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("node {} ({op}) is invalid: expected {expected}", node.0)]
pub struct Violation {
    /// The first such node.
    pub node: NodeId,
    /// The name of its operation.
    pub op: &'static str,
    /// What should have held.
    pub expected: &'static str,
}

impl std::ops::Index<NodeId> for Graph {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.index()]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_that_differ_in_any_part_are_unequal_and_hash_apart() {
        let node = |op, inputs: &[u32], dtype, shape: &[usize]| Node {
            op,
            inputs: inputs.iter().copied().map(NodeId).collect(),
            dtype,
            shape: shape.into(),
        };
        let nodes = [
            node(Op::Concat(0), &[1, 2], DType::F32, &[3, 4]),
            node(Op::Concat(1), &[1, 2], DType::F32, &[3, 4]),
            node(Op::Concat(0), &[2, 1], DType::F32, &[3, 4]),
            node(Op::Concat(0), &[1, 2, 3], DType::F32, &[3, 4]),
            node(Op::Concat(0), &[1, 2, 3], DType::F32, &[4]),
            node(Op::Concat(0), &[1, 2], DType::I32, &[3, 4]),
            node(Op::Concat(0), &[1, 2], DType::F32, &[3, 5]),
            node(Op::Concat(0), &[1, 2], DType::F32, &[3, 4, 1]),
        ];
        let hash = |node: &Node| std::hash::BuildHasher::hash_one(&rustc_hash::FxBuildHasher, node);
        for (i, a) in nodes.iter().enumerate() {
            for (j, b) in nodes.clone().iter().enumerate() {
                assert_eq!((a == b, hash(a) == hash(b)), (i == j, i == j), "{a:?} and {b:?}");
            }
        }
    }
}
