//! A model, its optimizer, its data and its loss, run one step at a time.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use serde_json::{Value, json};
use tefra::prelude::*;
use tefra::ranks::{Replica, World};
use tefra::{RandomState, Result};
use tefra_datasets::BatchSource;
use tefra_datasets::internal::{Cut, Place, SourceFacts};

use super::Recipe;
use super::feed::{Feed, LoaderFeed, MeanLoss};
use super::validation::Validations;
use crate::error::invalid;

type Save<M> = Box<dyn Fn(&M, &Path) -> Result<()> + Send>;

/// A run of a fixed number of steps. Give it to a [`Trainer`](crate::Trainer), or drive it with [`Training::step`].
///
/// It has a random generator of its own, which starts where the thread's was, so that nothing between two steps changes
/// what they draw.
///
/// If its loader is [shared among ranks](tefra_datasets::Loader::shared_among), so is the run. Each rank builds it alike, and makes the
/// same calls; the weights start from rank 0's, and losses are those of the whole batch.
#[must_use]
pub struct Training<M> {
    pub(super) model: M,
    pub(super) optimizer: Box<dyn Optimizer>,
    pub(super) feed: Box<dyn Feed<M>>,
    source: SourceFacts,
    pub(super) cut: Cut,
    /// Where the next step is, if that does not follow from `steps_done`.
    pub(super) stream_place: Place,
    pub(super) validations: Validations<M>,
    save: Save<M>,
    /// The names that saving takes in a folder.
    pub(crate) model_files: Vec<&'static str>,
    pub(super) precision: DType,
    /// Made by the first step of several ranks, or of several micro-batches.
    pub(super) replica: Option<Replica>,
    pub(super) reduce_as: DType,
    pub(super) random: RandomState,
    pub(super) steps_done: usize,
    pub(super) steps: usize,
    /// What speed is counted in, and how many of them a step has.
    pub(crate) unit: (&'static str, usize),
    /// What must be the same for a run to be resumed.
    pub(crate) facts: BTreeMap<String, Value>,
    pub(crate) recipe: Option<Recipe>,
    pub(crate) notes: Vec<String>,
}

impl<M: Module> Training<M> {
    /// A run of `steps` steps, over as many of the loader's epochs as that takes. `loss` maps a batch to the mean
    /// over its items, or to another [`MeanLoss`].
    ///
    /// Every layer is put in training mode now, and again after each validation. To keep some in evaluation mode, such
    /// as a frozen backbone's batch norms, call their `eval` at the start of `loss`.
    ///
    /// # Panics
    /// If there is no step, or the loader has no batch.
    #[track_caller]
    pub fn new<S: BatchSource, L: Into<MeanLoss>>(
        model: M,
        optimizer: impl Optimizer + 'static,
        loader: S,
        steps: usize,
        loss: impl FnMut(&M, S::Batch) -> L + Send + 'static,
    ) -> Self {
        let source = loader.facts();
        let cut = Cut::whole(source.batch_size);
        assert!(steps > 0, "Training::new: the run has no steps; expected at least one");
        assert!(source.steps(cut.step_size) != Some(0), "Training::new: the loader has no batch: {loader:?}");
        let facts = [
            ("steps", json!(steps)),
            ("items", json!(source.items)),
            ("loader_seed", json!(source.seed)),
            ("sampling", json!(source.sampling)),
            ("drop_last", json!(source.drop_last)),
            ("precision", json!(DType::F32.name())),
        ];
        model.train();
        let training = Self {
            model,
            optimizer: Box::new(optimizer),
            feed: Box::new(LoaderFeed::new(loader, loss, cut)),
            source,
            cut,
            stream_place: Place::default(),
            validations: Validations::default(),
            save: Box::new(|model, folder| model.state_dict().save(folder.join("model.safetensors"))),
            model_files: vec!["model.safetensors", "config.json"],
            precision: DType::F32,
            replica: None,
            reduce_as: DType::F32,
            random: RandomState::current(),
            steps_done: 0,
            steps,
            unit: ("items", 0),
            facts: facts.into_iter().map(|(name, value)| (name.into(), value)).collect(),
            recipe: None,
            notes: Vec::new(),
        };
        training.with_cut(cut)
    }

    /// Adds up the gradients of this many of the loader's batches for each step, so that a large batch fits in memory.
    ///
    /// The run is then that of a loader whose batches are so many times larger, but for rounding, random draws and batch
    /// norms: it has the same items in each step, a mean over all of them, and `drop_last` leaves out a short step.
    ///
    /// # Panics
    /// If `batches` is 0, if that leaves no step in an epoch, or if a step has been taken.
    #[track_caller]
    pub fn accumulate(self, batches: usize) -> Self {
        assert!(batches > 0, "accumulate: expected at least one batch");
        assert!(self.steps_done == 0, "accumulate: set it before the first step or load");
        let batch_size = self.source.batch_size;
        let step_size = batch_size.saturating_mul(batches);
        assert!(
            self.source.steps(step_size) != Some(0),
            "accumulate: the data has fewer items than {batches} batches of {batch_size}, and drop_last leaves no step"
        );
        self.with_cut(Cut { step_size, batch_size })
    }

    /// As [`Training::accumulate`], for a loader whose batches are whole steps.
    pub(super) fn split_batches(self, parts: usize) -> Self {
        let step_size = self.cut.step_size;
        self.with_cut(Cut { step_size, batch_size: step_size.div_ceil(parts) })
    }

    fn with_cut(mut self, cut: Cut) -> Self {
        (self.cut, self.unit.1) = (cut, cut.step_size);
        self.facts.insert("batch_size".into(), json!(cut.step_size));
        self.facts.insert("steps_per_epoch".into(), json!(self.epoch_steps()));
        self
    }

    /// Computes each step's loss under [`autocast`], and in `f16` scales it too. The weights, the optimizer and
    /// validation stay in `f32`, which is the default.
    ///
    /// # Panics
    /// If `precision` is not a float dtype.
    #[track_caller]
    pub fn in_precision(mut self, precision: DType) -> Self {
        assert!(precision.is_float(), "in_precision: expected f32, bf16 or f16, but got {precision}");
        self.facts.insert("precision".into(), json!(precision.name()));
        Self { precision, ..self }
    }

    /// Sets the dtype in which several ranks send their gradients; see [`Replica::reduce_as`].
    ///
    /// # Panics
    /// If it is neither `f32` nor `bf16`.
    #[track_caller]
    pub fn reduce_as(self, dtype: DType) -> Self {
        assert!(matches!(dtype, DType::F32 | DType::BF16), "reduce_as: expected f32 or bf16, but got {dtype}");
        Self { reduce_as: dtype, replica: self.replica.map(|replica| replica.reduce_as(dtype)), ..self }
    }

    /// Sets how the model is written to a folder. The default is its weights, as `model.safetensors`.
    pub fn saved_by(self, save: impl Fn(&M, &Path) -> Result<()> + Send + 'static) -> Self {
        Self { save: Box::new(save), ..self }
    }

    /// The ranks that share the run.
    pub fn world(&self) -> &World {
        &self.source.world
    }

    /// See [`Replica::are_identical`].
    pub(crate) fn ranks_agree(&self) -> Result<bool> {
        self.replica.as_ref().map_or(Ok(true), Replica::are_identical)
    }

    /// Writes the model to a folder, which is made if need be. On a rank other than 0, it does nothing.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        if self.world().is_first() { (self.save)(&self.model, folder.as_ref()) } else { Ok(()) }
    }

    /// The model, as trained so far. It is in training mode.
    pub fn model(&self) -> &M {
        &self.model
    }

    /// Ends the run, and gives up the model, in evaluation mode.
    pub fn into_model(self) -> M {
        self.model.eval();
        self.model
    }

    /// The optimizer.
    pub fn optimizer(&self) -> &dyn Optimizer {
        &*self.optimizer
    }

    /// The optimizer, to set its rate or give it a metric between two steps.
    pub fn optimizer_mut(&mut self) -> &mut dyn Optimizer {
        &mut *self.optimizer
    }

    /// The learning rate of the next step.
    pub fn learning_rate(&self) -> f64 {
        self.optimizer.rate()
    }

    /// The dtype of the matmuls in a step.
    pub fn precision(&self) -> DType {
        self.precision
    }

    /// The steps that changed nothing because a gradient overflowed, as some do in `f16`. It waits for the device.
    pub fn skipped_steps(&self) -> Result<usize> {
        let Some(scale) = self.optimizer.loss_scale() else { return Ok(0) };
        Ok(scale.skipped_steps().item::<i32>()? as usize)
    }

    /// The steps of the whole run.
    pub fn steps(&self) -> usize {
        self.steps
    }

    /// The steps that have been started.
    pub fn steps_done(&self) -> usize {
        self.steps_done
    }

    /// The steps in one pass over the data. A stream has no known length, so its whole run counts as one.
    pub fn steps_per_epoch(&self) -> usize {
        self.epoch_steps().unwrap_or(self.steps)
    }

    /// `None` for a stream.
    pub(super) fn epoch_steps(&self) -> Option<usize> {
        self.source.steps(self.cut.step_size)
    }

    /// The passes over the data. The last may be partial.
    pub fn epochs(&self) -> usize {
        self.steps.div_ceil(self.steps_per_epoch())
    }

    /// The items in a step.
    #[expect(clippy::misnamed_getters, reason = "the field of that name is the size of a micro-batch")]
    pub fn batch_size(&self) -> usize {
        self.cut.step_size
    }

    /// The items in a forward pass, on all ranks together: fewer than in a step, if gradients are accumulated.
    pub fn micro_batch_size(&self) -> usize {
        self.cut.batch_size
    }

    /// For the run of a [`Recipe`], lines to show the user: what the data is, and what was skipped, filled or inferred.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }
}

pub(crate) fn check_precision(precision: DType) -> Result<()> {
    let refusal = || invalid(format!("the precision is {precision}; expected f32, bf16 or f16"));
    precision.is_float().then_some(()).ok_or_else(refusal)
}

impl<M> fmt::Debug for Training<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (done, steps) = (self.steps_done, self.steps);
        f.debug_struct("Training").field("steps_done", &done).field("steps", &steps).finish_non_exhaustive()
    }
}
