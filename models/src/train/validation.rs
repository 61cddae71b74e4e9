//! What validation measures, and what a measure is told about the pass that it is part of.

use tefra::Result;

use crate::tasks::Baseline;

/// The name of what validation measures, and which way is better.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Metric {
    name: String,
    is_higher_better: bool,
}

impl Metric {
    /// One that should rise, such as an accuracy.
    pub fn higher(name: impl Into<String>) -> Self {
        Self { name: name.into(), is_higher_better: true }
    }

    /// One that should fall, such as a loss.
    pub fn lower(name: impl Into<String>) -> Self {
        Self { name: name.into(), is_higher_better: false }
    }

    /// Its key in the logs.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn improves(&self, new: f64, old: f64) -> bool {
        if self.is_higher_better { new > old } else { new < old }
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

    pub fn stops_at(&mut self, done: usize, count: usize) -> Result<bool> {
        self.must_stop.as_mut().map_or(Ok(false), |must_stop| must_stop(done as f64 / count as f64))
    }
}
