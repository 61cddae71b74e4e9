//! What was chosen, instead of what, and why. The log knows a dispatch only by its id, and nothing of time.

mod decision;
mod explanation;
mod log;

pub use decision::{Decision, FlushReason, Topic};
pub use explanation::{
    CacheMiss, Explanation, FlushRecord, Forecast, MemoryRole, PeakBuffer, PlanDecision, Predicted, StepInfo,
};
pub use log::{DecisionLog, LogEntry};

/// How the label of a step ends, if it repeats work of the forward pass to save memory.
pub const RECOMPUTED: &str = "(recomputed)";
