//! Learning rates as functions of the step. Restoring an optimizer restores its place in them.

use std::f64::consts::PI;

use super::rule::{fraction, non_negative};

/// The learning rate at each step, counted from 0. A number is a schedule, and so is a closure from `u64` to `f64`.
///
/// ```
/// # use tefra::prelude::*;
/// let schedule = optim::Warmup::new(3, optim::Cosine::new(1.0, 100).floor(0.1));
/// assert_eq!([0, 3, 103].map(|step| schedule.rate(step)), [0.25, 1.0, 0.1]);
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a learning rate",
    label = "expected an `f64`, a closure `|step: u64| -> f64`, or a schedule such as `optim::Cosine`"
)]
pub trait Schedule: Send + Sync {
    /// The rate of a step.
    #[track_caller]
    fn rate(&self, step: u64) -> f64;

    /// The momentum of a step, or Adam's first beta, in place of the optimizer's own. A schedule gives it at every step,
    /// or at none.
    #[track_caller]
    fn momentum(&self, _step: u64) -> Option<f64> {
        None
    }

    /// For a schedule that follows a metric, as [`ReduceOnPlateau`](super::ReduceOnPlateau) does, the part that does so.
    fn feedback(&self) -> Option<&dyn Feedback> {
        None
    }

    /// The same part as [`Schedule::feedback`] gives.
    fn feedback_mut(&mut self) -> Option<&mut dyn Feedback> {
        None
    }
}

/// The part of a [`Schedule`] that follows a metric, and so has state.
pub trait Feedback {
    /// Which way the metric should go.
    fn goal(&self) -> Goal;

    /// Takes the metric's next value.
    fn observe(&mut self, value: f64);

    /// Goes on from a rate that a script has set.
    fn set_rate(&mut self, rate: f64);

    /// All that those two have changed, to be saved with the optimizer.
    fn state(&self) -> Vec<f64>;

    /// Continues from as many numbers as [`Feedback::state`] gives.
    fn load_state(&mut self, state: &[f64]);
}

/// Which way a metric should go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Goal {
    /// Down, as a loss.
    Minimize,
    /// Up, as an accuracy.
    Maximize,
}

impl Schedule for f64 {
    fn rate(&self, _: u64) -> f64 {
        *self
    }
}

#[diagnostic::do_not_recommend]
impl<F: Fn(u64) -> f64 + Send + Sync> Schedule for F {
    fn rate(&self, step: u64) -> f64 {
        self(step)
    }
}

/// A loader counts in `usize`, and an optimizer in `u64`.
#[track_caller]
fn count(name: &str, steps: impl TryInto<u64>) -> u64 {
    let Ok(steps) = steps.try_into() else { panic!("{name}: expected a number of steps from 0 to 2^64 - 1") };
    steps
}

/// Half a cosine wave from `start` to `end`.
fn anneal(start: f64, end: f64, progress: f64) -> f64 {
    end + (start - end) / 2.0 * ((PI * progress).cos() + 1.0)
}

/// `OneCycleLR`: the rate rises along a cosine from a 25th of its peak, and falls along another to a 10,000th of where
/// it began. Meanwhile the momentum falls from 0.95 to 0.85, and rises again.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct OneCycle {
    peak: f64,
    steps: u64,
    rising: f64,
    divisors: (f64, f64),
    momentum: Option<(f64, f64)>,
}

impl OneCycle {
    /// A cycle over this many steps. Asking for a later one panics.
    #[track_caller]
    pub fn new(peak: f64, steps: impl TryInto<u64>) -> Self {
        let steps = count("OneCycle", steps);
        assert!(steps > 0, "OneCycle: expected at least one step");
        let peak = non_negative("the learning rate", peak);
        Self { peak, steps, rising: 0.3, divisors: (25.0, 1e4), momentum: Some((0.85, 0.95)) }
    }

    /// Sets the share of the steps in which the rate rises, `pct_start`: 0.3 by default.
    #[track_caller]
    pub fn rising(mut self, share: f64) -> Self {
        self.rising = fraction("rising", share);
        self
    }

    /// Sets the peak over the first rate, and the first rate over the last: `div_factor` and `final_div_factor`.
    #[track_caller]
    pub fn divisors(mut self, first: f64, last: f64) -> Self {
        assert!(first > 0.0 && last > 0.0, "divisors: expected positive numbers, but got {first} and {last}");
        self.divisors = (first, last);
        self
    }

    /// Sets the momentum at the peak, and at both ends.
    #[track_caller]
    pub fn momentum_range(mut self, low: f64, high: f64) -> Self {
        self.momentum = Some((fraction("momentum_range", low), fraction("momentum_range", high)));
        self
    }

    /// Leaves the optimizer's own momentum as it is.
    pub fn without_momentum(mut self) -> Self {
        self.momentum = None;
        self
    }

    #[track_caller]
    fn at(&self, step: u64, [first, top, last]: [f64; 3]) -> f64 {
        // One past the end is what an optimizer's `rate` asks for after its last step.
        assert!(step <= self.steps, "OneCycle: step {step} is past the end of a cycle of {} steps", self.steps);
        let (step, turn, end) = (step as f64, self.rising * self.steps as f64 - 1.0, self.steps as f64 - 1.0);
        if step < turn {
            anneal(first, top, step / turn)
        } else {
            anneal(top, last, (step.min(end) - turn) / (end - turn))
        }
    }
}

impl Schedule for OneCycle {
    fn rate(&self, step: u64) -> f64 {
        let first = self.peak / self.divisors.0;
        self.at(step, [first, self.peak, first / self.divisors.1])
    }

    fn momentum(&self, step: u64) -> Option<f64> {
        let (low, high) = self.momentum?;
        Some(self.at(step, [high, low, high]))
    }
}

/// `CosineAnnealingLR`: half a cosine wave down to a floor. It then stays there, where PyTorch's would rise again.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Cosine {
    peak: f64,
    steps: u64,
    floor: f64,
}

impl Cosine {
    /// From the peak at step 0, to 0 at `steps`.
    #[track_caller]
    pub fn new(peak: f64, steps: impl TryInto<u64>) -> Self {
        let steps = count("Cosine", steps);
        assert!(steps > 0, "Cosine: expected at least one step");
        Self { peak: non_negative("the learning rate", peak), steps, floor: 0.0 }
    }

    /// Sets the last rate, `eta_min`.
    #[track_caller]
    pub fn floor(mut self, rate: f64) -> Self {
        self.floor = non_negative("floor", rate);
        self
    }
}

impl Schedule for Cosine {
    fn rate(&self, step: u64) -> f64 {
        anneal(self.peak, self.floor, step.min(self.steps) as f64 / self.steps as f64)
    }
}

/// `StepLR`: a rate that is multiplied by a factor at regular intervals.
#[derive(Clone, Copy, Debug)]
pub struct StepDecay {
    first: f64,
    interval: u64,
    factor: f64,
}

impl StepDecay {
    /// From a first rate, times `factor` after every `interval` steps.
    #[track_caller]
    pub fn new(first: f64, interval: impl TryInto<u64>, factor: f64) -> Self {
        let interval = count("StepDecay", interval);
        assert!(interval > 0, "StepDecay: expected an interval of at least one step");
        Self { first: non_negative("the learning rate", first), interval, factor: non_negative("factor", factor) }
    }
}

impl Schedule for StepDecay {
    fn rate(&self, step: u64) -> f64 {
        self.first * self.factor.powf((step / self.interval) as f64)
    }
}

/// A linear rise to the first rate of another schedule, which then runs from its own step 0: `LinearLR` before another
/// in a `SequentialLR`.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Warmup<S> {
    steps: u64,
    start: f64,
    then: S,
}

impl<S: Schedule> Warmup<S> {
    /// Over `steps` steps, of which step `i` has `(i + 1) / (steps + 1)` of the rate: none is wasted at 0.
    #[track_caller]
    pub fn new(steps: impl TryInto<u64>, then: S) -> Self {
        let steps = count("Warmup", steps);
        Self { steps, start: 1.0 / (steps as f64 + 1.0), then }
    }

    /// Sets the share of the rate that step 0 has, `start_factor`.
    #[track_caller]
    pub fn starting_at(mut self, share: f64) -> Self {
        self.start = fraction("starting_at", share);
        self
    }
}

impl<S: Schedule> Schedule for Warmup<S> {
    fn rate(&self, step: u64) -> f64 {
        match step.checked_sub(self.steps) {
            Some(later) => self.then.rate(later),
            None => self.then.rate(0) * (self.start + (1.0 - self.start) * step as f64 / self.steps as f64),
        }
    }

    fn momentum(&self, step: u64) -> Option<f64> {
        self.then.momentum(step.saturating_sub(self.steps))
    }

    fn feedback(&self) -> Option<&dyn Feedback> {
        self.then.feedback()
    }

    fn feedback_mut(&mut self) -> Option<&mut dyn Feedback> {
        self.then.feedback_mut()
    }
}
