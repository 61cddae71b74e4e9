//! What a [`Trainer`](super::Trainer) reports.

use std::time::Duration;

use crate::tasks::Baseline;

/// How a run ended.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Summary {
    /// The steps done, those before a resume included.
    pub steps: usize,
    /// Whether Ctrl-C stopped it early. It has then been saved, and can be resumed.
    pub interrupted: bool,
    /// Whether it ended before its last step because the first metric had stopped improving.
    pub stopped_early: bool,
    /// Those of the steps that changed nothing because a gradient overflowed, as some do in `f16`.
    pub skipped_steps: usize,
    /// The last step's loss.
    pub loss: f32,
    /// The first metric after the last step, if that was validated.
    pub metric: Option<f64>,
    /// Likewise, every metric with its name.
    pub metrics: Vec<(String, f64)>,
    /// For a recipe whose last validation this trainer ran, what to hold its score against.
    pub baseline: Option<Baseline>,
    /// The step after which the metric was best, and its value then.
    pub best: Option<(usize, f64)>,
    /// The time that this trainer spent on steps, without validating and saving.
    pub time: Duration,
    /// What `speed` counts: `images`, `rows` or `tokens` for a recipe, and otherwise `items`.
    pub unit: &'static str,
    /// Units per second after the first step, which builds the plan; `None` if there was no other.
    pub speed: Option<f64>,
}
