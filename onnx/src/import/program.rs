//! A model as it is run: graphs of nodes that read and write numbered slots, with functions inlined.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::DfsPostOrder;
use tefra::Result;

use crate::error::invalid;
use crate::operators::{self, Attributes, Operator};

/// The number of a value. It is unique in the whole model, so a subgraph reads the values around it like its own.
pub type Slot = usize;

/// A node, and the position of one of its inputs.
pub type Reader<'a> = (&'a Node, usize);

#[derive(Clone, Default)]
pub struct Graph {
    pub inputs: Vec<Slot>,
    pub nodes: Vec<Node>,
    pub outputs: Vec<Slot>,
    /// The slots that it reads and that are written outside it.
    pub captures: Vec<Slot>,
}

#[derive(Clone)]
pub struct Node {
    pub name: Arc<str>,
    pub operation: Operation,
    pub attributes: Attributes,
    pub opset: i64,
    /// `None` where an optional one is left out.
    pub inputs: Vec<Option<Slot>>,
    pub outputs: Vec<Option<Slot>>,
    /// The subgraphs of `If`, `Loop` or `Scan`. The branch for true comes first.
    pub bodies: Vec<Graph>,
    /// The values that nothing needs after this node. A tensor that is still held at a flush is written to memory.
    pub frees: Vec<Slot>,
}

#[derive(Clone, Copy)]
pub enum Operation {
    Operator(&'static Operator),
    /// The model's linear layer with this number.
    Linear(usize),
    If,
    Loop,
    Scan,
}

impl Node {
    pub fn identity(input: Slot, output: Option<Slot>) -> Self {
        Self {
            name: "Identity".into(),
            operation: Operation::Operator(operators::find("Identity").expect("it is an operator")),
            attributes: Attributes::default(),
            opset: 0,
            inputs: vec![Some(input)],
            outputs: vec![output],
            bodies: Vec::new(),
            frees: Vec::new(),
        }
    }

    pub fn op_type(&self) -> &'static str {
        match self.operation {
            Operation::Operator(operator) => operator.name,
            Operation::Linear(_) => "Linear",
            Operation::If => "If",
            Operation::Loop => "Loop",
            Operation::Scan => "Scan",
        }
    }

    pub fn input(&self, position: usize) -> Option<Slot> {
        *self.inputs.get(position)?
    }

    /// Its inputs, and what its subgraphs capture.
    pub fn reads(&self) -> impl Iterator<Item = Slot> {
        self.inputs.iter().flatten().chain(self.bodies.iter().flat_map(|body| &body.captures)).copied()
    }

    pub fn writes(&self) -> impl Iterator<Item = Slot> {
        self.outputs.iter().flatten().copied()
    }
}

impl Graph {
    /// The position of the node that writes each slot.
    pub fn producers(&self) -> HashMap<Slot, usize> {
        self.nodes.iter().enumerate().flat_map(|(at, node)| node.writes().map(move |slot| (slot, at))).collect()
    }

    /// Puts each node after those that it reads. An order that is already so stays.
    pub fn sort(&mut self) -> Result<()> {
        let (producers, mut needs) = (self.producers(), DiGraph::<(), ()>::new());
        self.nodes.iter().for_each(|_| _ = needs.add_node(()));
        for (at, node) in self.nodes.iter().enumerate() {
            let sources = node.reads().filter_map(|slot| producers.get(&slot));
            needs.extend_with_edges(sources.map(|&source| (at as u32, source as u32)));
        }
        if let Err(cycle) = petgraph::algo::toposort(&needs, None) {
            let name = &self.nodes[cycle.node_id().index()].name;
            return Err(invalid(format_args!("the node {name:?} depends on its own result")));
        }
        let (mut nodes, mut search) = (Vec::from_iter(self.nodes.drain(..).map(Some)), DfsPostOrder::empty(&needs));
        for start in 0..nodes.len() {
            search.move_to(NodeIndex::new(start));
            while let Some(next) = search.next(&needs) {
                self.nodes.extend(nodes[next.index()].take());
            }
        }
        Ok(())
    }

    /// Makes sorted nodes read what an `Identity` reads, so that patterns are found across those.
    pub fn skip_identities(&mut self) {
        let mut sources = HashMap::new();
        for node in &mut self.nodes {
            node.inputs.iter_mut().flatten().for_each(|slot| *slot = *sources.get(slot).unwrap_or(slot));
            if node.op_type() == "Identity" {
                sources.extend(node.writes().zip(node.input(0)));
            }
        }
    }

    /// Removes the nodes that no output needs, and finds the captures and each value's last use. Subgraphs must have had it done.
    pub fn prune(&mut self) {
        let mut own: HashSet<Slot> = self.producers().into_keys().collect();
        own.extend(&self.inputs);
        let mut needed: HashSet<Slot> = self.outputs.iter().copied().collect();
        let mut kept = Vec::new();
        for mut node in self.nodes.drain(..).rev() {
            node.outputs.iter_mut().for_each(|output| *output = output.filter(|slot| needed.contains(slot)));
            if node.writes().next().is_some() {
                node.frees = node.reads().filter(|&slot| needed.insert(slot) && own.contains(&slot)).collect();
                kept.push(node);
            }
        }
        self.nodes.extend(kept.into_iter().rev());
        self.captures = needed.difference(&own).copied().collect();
    }

    /// Applies a change to each subgraph, the innermost first, and then to this one. Each is pruned afterwards.
    pub fn rewrite(&mut self, change: &mut dyn FnMut(&mut Self)) {
        self.nodes.iter_mut().flat_map(|node| &mut node.bodies).for_each(|body| body.rewrite(change));
        change(self);
        self.prune();
    }

    /// Shows each use of a slot, in subgraphs too: as the input of a node at a position, or as the output of a graph.
    pub fn each_use(&self, visit: &mut dyn FnMut(Slot, Option<Reader<'_>>)) {
        for node in &self.nodes {
            let inputs = node.inputs.iter().enumerate().filter_map(|(position, slot)| Some(((*slot)?, position)));
            inputs.for_each(|(slot, position)| visit(slot, Some((node, position))));
            node.bodies.iter().for_each(|body| body.each_use(visit));
        }
        self.outputs.iter().for_each(|&slot| visit(slot, None));
    }
}
