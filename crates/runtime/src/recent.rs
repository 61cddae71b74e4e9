//! A device's latest launches, for the error of a lost device. The loss shows only at a later wait, when their graphs
//! are gone.

use std::collections::VecDeque;
use std::fmt::Write;
use std::sync::Arc;

use smallvec::SmallVec;
use tefra_graph::{Graph, NodeId, Op, Site};

/// One more than a back end keeps in flight.
const LAUNCHES: usize = 4;
const SHOWN: usize = 6;

/// A graph's largest operations, which identify it in an error message.
pub(crate) struct GraphSummary {
    /// The number of operations other than views and inputs.
    pub count: usize,
    nodes: Vec<(NodeId, String)>,
}

impl GraphSummary {
    pub fn of(graph: &Graph) -> Self {
        let nodes = (0..).map(NodeId).zip(graph.nodes());
        let mut work = Vec::from_iter(nodes.filter(|(_, node)| !node.op.is_view() && !matches!(node.op, Op::Input(_))));
        work.sort_by_cached_key(|(_, node)| std::cmp::Reverse(node.count() * node.dtype.size()));
        let description = work
            .iter()
            .take(SHOWN)
            .map(|&(id, node)| (id, format!("{} {}{:?}", node.op.name(), node.dtype, node.shape)));
        Self { count: work.len(), nodes: description.collect() }
    }

    /// Where they came from in a graph of the same structure.
    pub fn sites(&self, graph: &Graph) -> SmallVec<[Site; SHOWN]> {
        self.nodes.iter().map(|(id, _)| graph.sites()[id.index()]).collect()
    }

    pub fn lines(&self, sites: &[Site]) -> String {
        self.nodes.iter().zip(sites).map(|((_, description), site)| format!("\n  {description} at {site}")).collect()
    }
}

struct RecentLaunch {
    summary: Arc<GraphSummary>,
    sites: SmallVec<[Site; SHOWN]>,
    flushed_at: Site,
}

#[derive(Default)]
pub(crate) struct RecentLaunches(VecDeque<RecentLaunch>);

impl RecentLaunches {
    pub fn push(&mut self, summary: &Arc<GraphSummary>, graph: &Graph, flushed_at: Site) {
        if self.0.len() == LAUNCHES {
            self.0.pop_back();
        }
        self.0.push_front(RecentLaunch { summary: summary.clone(), sites: summary.sites(graph), flushed_at });
    }

    /// Lines to end a message with, the latest launch first. Identical launches are listed once.
    pub fn lines(&self) -> String {
        let (mut text, mut seen) = (String::new(), Vec::new());
        for RecentLaunch { summary, sites, flushed_at } in &self.0 {
            let (count, lines) = (summary.count, summary.lines(sites));
            if !seen.contains(&lines) {
                let _ = write!(
                    text,
                    "\n{count} operations that may not have finished were started at {flushed_at}; the largest:{lines}"
                );
                seen.push(lines);
            }
        }
        text
    }
}
