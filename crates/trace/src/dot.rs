//! A step's graphs in Graphviz's DOT language.

use petgraph::dot::{Config, Dot};
use petgraph::graph::{DiGraph, NodeIndex};
use tefra_attribution::printable;
use tefra_graph::{NodeId, Op};
use tefra_runtime::Result;

use crate::Trace;
use crate::read::RecordedFlush;

/// Lines of text as a quoted label. Graphviz interprets both backslashes and HTML entities inside one.
fn label(lines: &[&str]) -> String {
    let escape = |line: &&str| printable(line).replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;");
    format!("\"{}\"", lines.iter().map(escape).collect::<Vec<_>>().join("\\n"))
}

/// Adds a flush's operations to `graph`, whose weights are DOT attributes. Returns the cluster of the flush, with one
/// inside it for each kernel.
fn add_flush(graph: &mut DiGraph<String, ()>, flush: &RecordedFlush<'_>) -> String {
    let first = graph.node_count();
    let index = |node: NodeId| first + node.index();
    for (node, id) in flush.graph.nodes().iter().zip((0..).map(NodeId)) {
        let operation = flush.operation(id);
        let colour = match node.op {
            Op::Input(_) => "#dbe9f6",
            _ if operation.backward => "#fde3c8",
            _ => "#ffffff",
        };
        let text = label(&[&operation.signature(), &operation.location()]);
        let borders = if flush.outputs.binary_search(&id).is_ok() { 2 } else { 1 };
        let user = graph.add_node(format!("label={text}, fillcolor=\"{colour}\", peripheries={borders}"));
        graph.extend_with_edges(node.inputs.iter().map(|&input| (NodeIndex::new(index(input)), user)));
    }
    let title = format!("step {} on {}: {}, at {}", flush.step, flush.device.selector.0, flush.reason, flush.site);
    let members: String = (first..graph.node_count()).map(|node| format!(" {node};")).collect();
    let mut cluster = format!("    subgraph cluster_{first} {{ label={};{members}\n", label(&[&title]));
    // A cheap operation may be repeated in several kernels, but a node can be in only one cluster.
    let mut is_placed = vec![false; flush.graph.nodes().len()];
    for (kernel, step) in flush.results.iter().flat_map(|results| &results.explanation.steps).enumerate() {
        let nodes = step.operations.iter().filter(|(_, node)| !std::mem::replace(&mut is_placed[node.index()], true));
        let members: String = nodes.map(|&(_, node)| format!(" {};", index(node))).collect();
        let title = label(&[&step.label]);
        cluster += &format!("        subgraph cluster_{first}_{kernel} {{ label={title}; style=dashed;{members} }}\n");
    }
    cluster + "    }\n"
}

impl Trace {
    /// The graphs of a step, or else of the last whole one, in Graphviz's language, with a box around each kernel.
    pub fn to_dot(&self, step: Option<u64>) -> Result<String> {
        let step = step.or(self.summary.last_step);
        let (mut cursor, mut graph, mut clusters) = (self.cursor()?, DiGraph::new(), String::new());
        while let Some(flush) = cursor.next_flush()? {
            if step.is_none_or(|step| step == flush.step) {
                clusters += &add_flush(&mut graph, &flush);
            }
        }
        if clusters.is_empty() {
            let step = step.unwrap_or(1);
            return Err(self.missing_steps(&(step..=step)));
        }
        let config = [Config::GraphContentOnly, Config::NodeNoLabel, Config::EdgeNoLabel];
        let nodes = Dot::with_attr_getters(&graph, &config, &|_, _| String::new(), &|_, (_, node)| node.clone());
        let style = "node [shape=box, style=filled, fontname=\"monospace\", fontsize=10];";
        Ok(format!("digraph trace {{\n    {style}\n{nodes:?}{clusters}}}\n"))
    }
}
