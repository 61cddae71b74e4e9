//! Early flushes for a loop that reads a result before it records the next step, as generation does.
//!
//! Such a loop leaves a GPU idle while the host records. So each step is flushed in pieces, and all but the last run
//! meanwhile. The first and the last are about half as long as the others: nothing overlaps their recording and running.

use tefra_decisions::FlushReason;

/// The pieces of a step, counting the two short ones as one.
const PIECES: usize = 5;

/// A shorter piece is recorded in less time than its flush would take.
const MIN_PIECE_NODES: usize = 512;

/// The steps in a row that must end in a read: two reads do not make a loop.
const MIN_STEPS: usize = 3;

/// Where a stream's next early flush is due. This follows from the sequence of flushes alone, so plans recur.
#[derive(Default)]
pub struct HeadStart {
    /// The long steps in a row that a read has ended.
    steps: usize,
    /// The nodes of a recent one.
    step_nodes: usize,
    /// The nodes of this step that have been flushed.
    nodes: usize,
    due_at: Option<usize>,
}

impl HeadStart {
    #[inline]
    pub fn is_due(&self, pending_nodes: usize) -> bool {
        self.due_at.is_some_and(|nodes| pending_nodes >= nodes)
    }

    /// Makes no more early flushes in this step.
    pub fn give_up(&mut self) {
        self.due_at = None;
    }

    /// Notes a flush of so many nodes.
    pub fn flushed(&mut self, reason: FlushReason, nodes: usize) {
        let nodes = self.nodes + nodes;
        (self.steps, self.nodes) = match reason {
            FlushReason::HeadStart => (self.steps, nodes),
            FlushReason::Read if nodes >= 2 * MIN_PIECE_NODES => (self.steps + 1, 0),
            _ => (0, 0),
        };
        // Other pieces would need other plans, so a small change in a step's length is ignored.
        if reason == FlushReason::Read && self.steps > 0 && nodes.abs_diff(self.step_nodes) > nodes / 8 {
            self.step_nodes = nodes;
        }
        let piece = (self.step_nodes / PIECES).max(MIN_PIECE_NODES);
        let next = if self.nodes == 0 { piece / 2 } else { piece };
        let leaves_enough = self.nodes + next + piece / 4 <= self.step_nodes;
        self.due_at = (self.steps >= MIN_STEPS && leaves_enough).then_some(next);
    }
}
