//! Validation: what a [`Training`] measures, when, and what a measure is told about the pass that it is part of.

use tefra::Result;
use tefra::optim::Goal;
use tefra::prelude::*;
use tefra::ranks::World;

use super::Training;
use crate::error::invalid;
use crate::tasks::Baseline;

/// The name of what validation measures, and which way is better.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Metric {
    name: String,
    goal: Goal,
}

impl Metric {
    /// One that should rise, such as an accuracy.
    pub fn higher(name: impl Into<String>) -> Self {
        Self { name: name.into(), goal: Goal::Maximize }
    }

    /// One that should fall, such as a loss.
    pub fn lower(name: impl Into<String>) -> Self {
        Self { name: name.into(), goal: Goal::Minimize }
    }

    /// Its key in the logs.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether a value is better than another, by more than a margin.
    pub(crate) fn improves(&self, new: f64, old: f64, margin: f64) -> bool {
        match self.goal {
            Goal::Maximize => new > old + margin,
            Goal::Minimize => new < old - margin,
        }
    }
}

/// One pass over held-out data.
pub struct ValidationPass<'a> {
    /// Whether it must cover all the data. Between the start and the end of a run, a bounded sample will do.
    pub is_whole: bool,
    /// Takes the share that is done, and says whether to stop. All ranks must call it equally often.
    pub must_stop: Option<&'a mut dyn FnMut(f64) -> Result<bool>>,
    /// Left by a recipe's measure.
    pub baseline: Option<Baseline>,
}

impl ValidationPass<'_> {
    /// Over all the data, to the end.
    pub fn whole() -> Self {
        Self { is_whole: true, must_stop: None, baseline: None }
    }

    /// Every how many of `count` things to take, for a sample of at most about `most`.
    pub fn stride(&self, count: usize, most: usize) -> usize {
        if self.is_whole { 1 } else { count.div_ceil(most).max(1) }
    }

    /// The sums of two figures over every `stride`-th of `count` items, which the ranks take in turn; `None` if the pass was stopped.
    pub fn sum_among(
        &mut self,
        world: &World,
        count: usize,
        stride: usize,
        figures_of: impl Fn(usize) -> Result<[f64; 2]>,
    ) -> Result<Option<[f64; 2]>> {
        let mut sums = [0.0; 2];
        for (turn, item) in (0..count).step_by(stride).enumerate() {
            if turn % world.ranks() == 0 && self.stops_at(item, count)? {
                return Ok(None);
            }
            if turn % world.ranks() == world.rank() {
                let [first, second] = figures_of(item)?;
                sums = [sums[0] + first, sums[1] + second];
            }
        }
        world.sum_each(&mut sums)?;
        Ok(Some(sums))
    }

    pub fn stops_at(&mut self, done: usize, count: usize) -> Result<bool> {
        self.must_stop.as_mut().map_or(Ok(false), |must_stop| must_stop(done as f64 / count as f64))
    }
}

/// Gives the values of some metrics; `None` if the pass was stopped.
type Measure<M> = Box<dyn Fn(&M, &mut ValidationPass) -> Result<Option<Vec<f64>>> + Send>;

pub struct Validations<M> {
    metrics: Vec<Metric>,
    measures: Vec<Measure<M>>,
    /// The steps between two validations, if that was set.
    pub interval: Option<usize>,
    pub early_stopping: Option<EarlyStopping>,
}

impl<M> Default for Validations<M> {
    fn default() -> Self {
        Self { metrics: Vec::new(), measures: Vec::new(), interval: None, early_stopping: None }
    }
}

#[derive(Clone, Copy)]
pub struct EarlyStopping {
    pub patience: usize,
    pub min_delta: f64,
}

impl<M: Module> Training<M> {
    /// Adds a measure of the model on held-out data. `measure` runs in evaluation mode, without gradients. All are
    /// logged, and the first chooses the best model, stops the run early, and goes to a schedule that follows a metric.
    ///
    /// # Panics
    /// If the metric is named `step`, `loss` or `learning_rate`, or as an earlier one is.
    #[track_caller]
    pub fn validated_by(self, metric: Metric, measure: impl Fn(&M) -> Result<f64> + Send + 'static) -> Self {
        self.validated_by_all([metric], move |model| Ok([measure(model)?]))
    }

    /// As [`Training::validated_by`], for several metrics that one pass over the data gives.
    #[track_caller]
    pub fn validated_by_all<const N: usize>(
        self,
        metrics: [Metric; N],
        measure: impl Fn(&M) -> Result<[f64; N]> + Send + 'static,
    ) -> Self {
        self.with_measure(metrics, Box::new(move |model, _| Ok(Some(measure(model)?.into()))))
    }

    /// As [`Training::validated_by`], with a measure that takes samples, shows progress and can be stopped.
    #[track_caller]
    pub(crate) fn validated_in_passes(
        self,
        metric: Metric,
        measure: impl Fn(&M, &mut ValidationPass) -> Result<Option<f64>> + Send + 'static,
    ) -> Self {
        self.with_measure([metric], Box::new(move |model, pass| Ok(measure(model, pass)?.map(|value| vec![value]))))
    }

    #[track_caller]
    fn with_measure(mut self, metrics: impl IntoIterator<Item = Metric>, measure: Measure<M>) -> Self {
        for metric in metrics {
            let is_taken = metric.name() == "step" || self.series_names().any(|name| name == metric.name());
            assert!(!is_taken, "validated_by: the logs already have `{0}`; try `val_{0}`", metric.name());
            self.validations.metrics.push(metric);
        }
        self.validations.measures.push(measure);
        self
    }

    /// Has a trainer validate after this many steps, again and again, as well as at the end.
    ///
    /// # Panics
    /// If `steps` is 0.
    #[track_caller]
    pub fn validate_every(mut self, steps: usize) -> Self {
        assert!(steps > 0, "validate_every: expected at least one step");
        self.validations.interval = Some(steps);
        self
    }

    /// Has a trainer end the run once this many validations in a row have not improved on the first metric's best value.
    ///
    /// # Panics
    /// If `patience` is 0.
    #[doc(alias = "EarlyStopping")]
    #[track_caller]
    pub fn stop_early(self, patience: usize) -> Self {
        self.stop_early_with(patience, 0.0)
    }

    /// As [`Training::stop_early`], where a gain of no more than `min_delta` is no improvement.
    #[track_caller]
    pub fn stop_early_with(mut self, patience: usize, min_delta: f64) -> Self {
        assert!(patience > 0, "stop_early: expected a patience of at least one validation");
        assert!(min_delta.is_finite() && min_delta >= 0.0, "stop_early: min_delta is {min_delta}; expected at least 0");
        self.validations.early_stopping = Some(EarlyStopping { patience, min_delta });
        self
    }

    /// The first of [`Training::validate_all`]; `None` if there is no validation.
    pub fn validate(&self) -> Result<Option<f64>> {
        Ok(self.validate_all()?.first().copied())
    }

    /// The present value of each of the [`Training::metrics`]. It changes nothing that later steps compute.
    ///
    /// Every rank measures the model with rank 0's buffers, and gets rank 0's result.
    pub fn validate_all(&self) -> Result<Vec<f64>> {
        Ok(self.measure(&mut ValidationPass::whole())?.expect("nothing stops the pass"))
    }

    /// The value of each metric; `None` if the pass was stopped.
    pub(crate) fn measure(&self, pass: &mut ValidationPass) -> Result<Option<Vec<f64>>> {
        let (measures, world) = (&self.validations.measures, self.world());
        if measures.is_empty() {
            return Ok(Some(Vec::new()));
        }
        self.model.eval();
        let each = |measure: &Measure<M>| self.random.apply(|| no_grad(|| measure(&self.model, pass)));
        let values: Result<Option<Vec<_>>> =
            world.with_first_buffers(&self.model, || measures.iter().map(each).collect());
        self.model.train();
        let agreed = |value: f64| world.agree("validating", value.to_bits()).map(f64::from_bits);
        values?.map(|values| values.into_iter().flatten().map(agreed).collect()).transpose()
    }

    /// The first of [`Training::metrics`], which chooses the best model.
    pub fn metric(&self) -> Option<&Metric> {
        self.metrics().next()
    }

    /// What validation measures.
    pub fn metrics(&self) -> impl Iterator<Item = &Metric> {
        self.validations.metrics.iter()
    }

    /// What is logged beside the step.
    pub(super) fn series_names(&self) -> impl Iterator<Item = &str> {
        ["loss", "learning_rate"].into_iter().chain(self.metrics().map(Metric::name))
    }

    /// Whether the first metric decides when the run ends, or what its rate is.
    pub(super) fn is_steered_by_metric(&self) -> bool {
        self.validations.early_stopping.is_some() || self.optimizer.goal().is_some()
    }

    /// Refuses a run that is steered by a metric which it lacks, or which goes the other way.
    pub(super) fn check_steering(&self) -> Result<()> {
        let Some(Metric { name, goal }) = self.metric() else {
            let refusal = "stopping early, or a schedule that follows a metric, needs one; add it with `validated_by`";
            return if self.is_steered_by_metric() { Err(invalid(refusal)) } else { Ok(()) };
        };
        let (way, advice) = match (self.optimizer.goal(), goal) {
            (Some(Goal::Minimize), Goal::Maximize) => ("rise", "call `maximize()` on the schedule"),
            (Some(Goal::Maximize), Goal::Minimize) => ("fall", "leave out the schedule's `maximize()`"),
            _ => return Ok(()),
        };
        Err(invalid(format!(
            "the first metric, {name:?}, should {way}, but the schedule expects the opposite; {advice}"
        )))
    }
}
