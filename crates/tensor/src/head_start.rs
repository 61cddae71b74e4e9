//! Early flushes for a loop that reads a result before it records the next step, as generation does.
//!
//! Such a loop leaves a GPU idle while the host records. So the start of each step is flushed, and runs meanwhile.

use tefra_decisions::FlushReason;

/// The nodes of the first early flush. Each further one has twice as many, since the device is then busy for longer.
const FIRST_NODES: usize = 256;
const MAX_FLUSHES: u32 = 3;

/// A shorter step is recorded in less time than its extra flushes would take.
const MIN_STEP_NODES: usize = 4 * FIRST_NODES;

/// The steps in a row that must end in a read: two reads do not make a loop.
const MIN_STEPS: usize = 3;

/// Where a stream's next early flush is due. This follows from the sequence of flushes alone, so plans recur.
#[derive(Default)]
pub struct HeadStart {
    /// The long steps in a row that a read has ended.
    steps: usize,
    /// The early flushes of this step, and the nodes in them.
    flushes: u32,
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
        (self.steps, self.flushes, self.nodes) = match reason {
            FlushReason::HeadStart => (self.steps, self.flushes + 1, nodes),
            FlushReason::Read if nodes >= MIN_STEP_NODES => (self.steps + 1, 0, 0),
            _ => (0, 0, 0),
        };
        self.due_at = (self.steps >= MIN_STEPS && self.flushes < MAX_FLUSHES).then_some(FIRST_NODES << self.flushes);
    }
}
