//! What a score is to be held against: guessing, and how each class fares.

use tefra::Result;
use tefra::ranks::World;

use super::Score;

/// What puts a score in its place.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Baseline {
    /// The same measure of a guess that ignores the inputs: the commonest class among the measured items, the mean of the
    /// training targets, or each token's frequency in the measured text.
    pub guessing: f64,
    /// For a classifier, each of its classes.
    pub classes: Vec<ClassScore>,
}

/// How a classifier did on the items of one class.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ClassScore {
    /// The class's name.
    pub label: String,
    /// The measured items that belong to it.
    pub items: usize,
    /// The fraction of those that were classified rightly, if there were any.
    pub recall: Option<f64>,
}

impl Baseline {
    /// The perplexity of every token but the first, by their frequencies.
    pub(crate) fn of_text(ids: &[u32]) -> Self {
        let predicted = ids.get(1..).unwrap_or_default();
        let mut counts = vec![0_usize; predicted.iter().max().map_or(0, |&largest| largest as usize + 1)];
        predicted.iter().for_each(|&id| counts[id as usize] += 1);
        let shares = counts.into_iter().filter(|&count| count > 0).map(|count| count as f64 / predicted.len() as f64);
        Self { guessing: shares.map(|share| -share * share.ln()).sum::<f64>().exp(), classes: Vec::new() }
    }
}

/// Sums over measured items.
pub(crate) struct Tally {
    items: usize,
    /// For each class, its items and the right guesses among them. For numbers, one pair: the squared errors of the model
    /// and those of the mean, in standardized units.
    sums: Vec<[f64; 2]>,
    has_classes: bool,
}

impl Tally {
    pub fn new(items: usize, classes: usize) -> Self {
        Self { items, sums: vec![[0.0; 2]; classes.max(1)], has_classes: classes > 0 }
    }

    pub fn add_guesses(&mut self, guesses: &[i64], labels: &[i64]) {
        for (guess, label) in guesses.iter().zip(labels) {
            let [items, right] = &mut self.sums[*label as usize];
            (*items, *right) = (*items + 1.0, *right + f64::from(u8::from(guess == label)));
        }
    }

    pub fn add_squared_errors(&mut self, of_model: f64, of_mean: f64) {
        self.sums[0] = [self.sums[0][0] + of_model, self.sums[0][1] + of_mean];
    }

    pub fn summed_over(mut self, world: &World) -> Result<Self> {
        world.sum_each(self.sums.as_flattened_mut()).map(|()| self)
    }

    /// What a run logs: the accuracy, or the mean squared error in standardized units.
    pub fn metric(&self) -> f64 {
        let total = if self.has_classes { self.sums.iter().map(|[_, right]| right).sum() } else { self.sums[0][0] };
        total / self.items as f64
    }

    /// `scale` is the size of a standardized unit.
    pub fn scores(&self, labels: &[String], scale: f64) -> (Score, Baseline) {
        let count = self.items as f64;
        if !self.has_classes {
            let guessing = scale * (self.sums[0][1] / count).sqrt();
            return (Score::Rmse(scale * self.metric().sqrt()), Baseline { guessing, classes: Vec::new() });
        }
        let class = |(label, &[items, right]): (&String, &[f64; 2])| ClassScore {
            label: label.clone(),
            items: items as usize,
            recall: (items > 0.0).then_some(right / items),
        };
        let guessing = self.sums.iter().map(|&[items, _]| items).fold(0.0, f64::max) / count;
        (
            Score::Accuracy(self.metric()),
            Baseline { guessing, classes: labels.iter().zip(&self.sums).map(class).collect() },
        )
    }
}
