//! A graph that is to run.

use tefra_decisions::FlushReason;
use tefra_graph::{Graph, NodeId, Site};

use crate::Value;

/// A graph to run.
#[derive(Clone, Copy)]
pub struct Flush<'a> {
    /// The operations.
    pub graph: &'a Graph,
    /// The value of each input, through [`Faults::admit`]. One whose memory nothing else holds may be overwritten, unless
    /// the flush fails.
    pub inputs: &'a [Value],
    /// The nodes whose values are wanted.
    pub outputs: &'a [NodeId],
    /// What caused the flush.
    pub reason: FlushReason,
    /// The line that caused it.
    pub site: Site,
}
