//! The tensors that are live at a plan's peak, by source line, for reports and out-of-memory errors.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;
use tefra_decisions::Explanation;
use tefra_graph::Graph;
use tefra_machine::{Bytes, printable};

/// The most lines that are reported.
const SHOWN: usize = 8;

/// The tensors of one line that are alive when a plan's memory peaks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct HeldTensors {
    /// The line that made them; for those from before the plan, the first that uses them.
    pub source: String,
    /// Their total.
    pub bytes: u64,
    /// Their number.
    pub count: u64,
    /// The dtype and the shape of the largest.
    pub largest: String,
}

impl fmt::Display for HeldTensors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let more = if self.count > 1 { format!(" and {} more", self.count - 1) } else { String::new() };
        write!(f, "{:>9}  {}{more}, at {}", Bytes(self.bytes).rounded(), self.largest, printable(&self.source))
    }
}

/// The lines that hold the most memory, largest first.
pub fn largest_tensors(explanation: &Explanation, graph: &Graph) -> Vec<HeldTensors> {
    let mut buffers: Vec<_> = explanation.peak.iter().collect();
    buffers.sort_by_key(|buffer| std::cmp::Reverse(buffer.bytes));
    let mut lines = BTreeMap::new();
    for buffer in buffers {
        let (node, site) = (&graph[buffer.node], graph.sites()[buffer.node.index()].info());
        let backward = if site.phase == tefra_graph::Phase::Backward { " (backward)" } else { "" };
        let source = format!("{}:{}{backward}", site.file, site.line);
        let first = || HeldTensors {
            source: source.clone(),
            bytes: 0,
            count: 0,
            largest: format!("{}{:?}", node.dtype, node.shape),
        };
        let held = lines.entry(source.clone()).or_insert_with(first);
        (held.bytes, held.count) = (held.bytes.saturating_add(buffer.bytes), held.count + 1);
    }
    let mut lines: Vec<_> = lines.into_values().collect();
    lines.sort_by_key(|held| std::cmp::Reverse(held.bytes));
    lines.truncate(SHOWN);
    lines
}
