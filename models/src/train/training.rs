//! A model, its optimizer, its data and its loss, run one step at a time.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use serde_json::{Value, json};
use tefra::nn::StateDict;
use tefra::prelude::*;
use tefra::ranks::{Replica, World};
use tefra::{Gradients, RandomState, Result};
use tefra_datasets::{Dataset, Loader};

use super::{Metric, Recipe, ValidationPass};
use crate::error::invalid;

/// The version of the state's layout, which is apart from that of the file that holds it.
const VERSION: &str = "1";
const VERSION_KEY: &str = "checkpoint";

/// Records the loss of the step with this index, and says how many items this rank has in it.
type Loss<M> = Box<dyn FnMut(&M, usize) -> Result<(Tensor, usize)> + Send>;
/// Gives `None` if the pass was stopped.
type Measure<M> = Box<dyn Fn(&M, &mut ValidationPass) -> Result<Option<f64>> + Send>;
type Save<M> = Box<dyn Fn(&M, &Path) -> Result<()> + Send>;

/// A run of a fixed number of steps. Give it to a [`Trainer`](crate::Trainer), or drive it with [`Training::step`].
///
/// It has a random generator of its own, which starts where the thread's was, so that nothing between two steps changes
/// what they draw.
///
/// If its loader is [shared among ranks](Loader::shared_among), so is the run. Each rank builds it alike, and makes the
/// same calls; the weights start from rank 0's, and losses are those of the whole batch.
#[must_use]
pub struct Training<M> {
    model: M,
    optimizer: Box<dyn Optimizer>,
    loss: Loss<M>,
    validations: Vec<(Metric, Measure<M>)>,
    save: Save<M>,
    /// The names that saving takes in a folder.
    pub(crate) model_files: Vec<&'static str>,
    precision: DType,
    world: World,
    /// Made by the first step of several ranks.
    replica: Option<Replica>,
    reduce_as: DType,
    random: RandomState,
    steps_done: usize,
    steps: usize,
    steps_per_epoch: usize,
    batch_size: usize,
    pub(crate) validate_every: Option<usize>,
    /// What speed is counted in, and how many of them a step has.
    pub(crate) unit: (&'static str, usize),
    /// What must be the same for a run to be resumed.
    pub(crate) facts: BTreeMap<String, Value>,
    pub(crate) recipe: Option<Recipe>,
    pub(crate) notes: Vec<String>,
}

impl<M: Module> Training<M> {
    /// A run of `steps` steps, over as many of the loader's epochs as that takes. `loss` maps a batch to a scalar.
    ///
    /// Every layer is put in training mode now, and again after each validation. To keep some in evaluation mode, such
    /// as a frozen backbone's batch norms, call their `eval` at the start of `loss`.
    ///
    /// # Panics
    /// If there is no step, or the loader has no batch.
    #[track_caller]
    pub fn new<D: Dataset>(
        model: M,
        optimizer: impl Optimizer + 'static,
        loader: Loader<D>,
        steps: usize,
        mut loss: impl FnMut(&M, D::Batch) -> Tensor + Send + 'static,
    ) -> Self {
        let (steps_per_epoch, batch_size) = (loader.batches(), loader.batch_size());
        assert!(steps > 0, "Training::new: the run has no steps; expected at least one");
        assert!(steps_per_epoch > 0, "Training::new: the loader has no batch: {loader:?}");
        let facts = [
            ("steps", json!(steps)),
            ("steps_per_epoch", json!(steps_per_epoch)),
            ("batch_size", json!(batch_size)),
            ("items", json!(loader.dataset().len())),
            ("loader_seed", json!(loader.seed())),
            ("precision", json!(DType::F32.name())),
        ];
        let world = loader.world().clone();
        let mut batch_of_step = batches_by_step(loader, steps);
        model.train();
        Self {
            model,
            optimizer: Box::new(optimizer),
            loss: Box::new(move |model, step| batch_of_step(step).map(|(batch, items)| (loss(model, batch), items))),
            validations: Vec::new(),
            save: Box::new(|model, folder| model.state_dict().save(folder.join("model.safetensors"))),
            model_files: vec!["model.safetensors", "config.json"],
            precision: DType::F32,
            world,
            replica: None,
            reduce_as: DType::F32,
            random: RandomState::current(),
            steps_done: 0,
            steps,
            steps_per_epoch,
            batch_size,
            validate_every: None,
            unit: ("items", batch_size),
            facts: facts.into_iter().map(|(name, value)| (name.into(), value)).collect(),
            recipe: None,
            notes: Vec::new(),
        }
    }

    /// Adds a measure of the model on held-out data. `measure` runs in evaluation mode, without gradients. All are
    /// logged, and the first chooses the best model.
    ///
    /// # Panics
    /// If the metric is named `step`, `loss` or `learning_rate`, or as an earlier one is.
    #[track_caller]
    pub fn validated_by(self, metric: Metric, measure: impl Fn(&M) -> Result<f64> + Send + 'static) -> Self {
        self.validated_in_passes(metric, move |model, _| measure(model).map(Some))
    }

    /// As [`Training::validated_by`], with a measure that takes samples, shows progress and can be stopped.
    #[track_caller]
    pub(crate) fn validated_in_passes(
        mut self,
        metric: Metric,
        measure: impl Fn(&M, &mut ValidationPass) -> Result<Option<f64>> + Send + 'static,
    ) -> Self {
        let is_taken = metric.name() == "step" || self.series_names().any(|name| name == metric.name());
        assert!(!is_taken, "validated_by: the logs already have `{0}`; try `val_{0}`", metric.name());
        self.validations.push((metric, Box::new(measure)));
        self
    }

    /// Has a trainer validate after this many steps, again and again, as well as at the end.
    ///
    /// # Panics
    /// If `steps` is 0.
    #[track_caller]
    pub fn validate_every(self, steps: usize) -> Self {
        assert!(steps > 0, "validate_every: expected at least one step");
        Self { validate_every: Some(steps), ..self }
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

    /// Starts the next step and returns its loss, without waiting for the device; `None` once all have run. One of
    /// several ranks waits for the backward pass.
    ///
    /// Keeping or reading the loss does not change what later steps compute. After an error, the same step comes again.
    pub fn step(&mut self) -> Result<Option<Tensor>> {
        if self.steps_done == self.steps {
            return Ok(None);
        }
        let (world, step, steps, precision) = (&self.world, self.steps_done, self.steps, self.precision);
        if world.ranks() > 1 && self.replica.is_none() {
            world.agree(&format!("starting to train\n{step} of {steps} steps done\nthe precision {precision}"), 0)?;
            self.replica = Some(self.random.apply(|| world.replicate(&self.model))?.reduce_as(self.reduce_as));
        }
        world.own_random(self.random).apply(|| {
            let (loss, items) = autocast(precision, || (self.loss)(&self.model, step))?;
            let gradients = match &mut self.replica {
                None => gradients(&*self.optimizer, &loss, precision),
                Some(replica) if precision == DType::F16 => replica.scaled_backward(&*self.optimizer, &loss, items)?,
                Some(replica) => replica.backward(&loss, items)?,
            };
            let loss = if self.replica.is_some() { world.mean(&loss, items)? } else { loss };
            self.optimizer.step(&mut self.model, gradients)?;
            // Ranks keep what they all share, so that any number of them can go on from it.
            let now = RandomState::current();
            self.random = if self.replica.is_some() { RandomState::new(self.random.seed(), now.draws()) } else { now };
            self.steps_done += 1;
            Ok(Some(loss))
        })
    }

    /// The ranks that share the run.
    pub fn world(&self) -> &World {
        &self.world
    }

    /// See [`Replica::are_identical`].
    pub(crate) fn ranks_agree(&self) -> Result<bool> {
        self.replica.as_ref().map_or(Ok(true), Replica::are_identical)
    }

    /// The first metric's present value; `None` if there is no validation. It changes nothing that later steps compute.
    ///
    /// Every rank measures the model with rank 0's buffers, and gets rank 0's result.
    pub fn validate(&self) -> Result<Option<f64>> {
        Ok(self.measure(&mut ValidationPass::whole())?.and_then(|values| values.first().copied()))
    }

    /// The value of each metric; `None` if the pass was stopped.
    pub(crate) fn measure(&self, pass: &mut ValidationPass) -> Result<Option<Vec<f64>>> {
        if self.validations.is_empty() {
            return Ok(Some(Vec::new()));
        }
        self.model.eval();
        let each = |(_, measure): &(Metric, Measure<M>)| self.random.apply(|| no_grad(|| measure(&self.model, pass)));
        let values: Result<Option<Vec<f64>>> =
            self.world.with_first_buffers(&self.model, || self.validations.iter().map(each).collect());
        self.model.train();
        let agreed = |value: f64| self.world.agree("validating", value.to_bits()).map(f64::from_bits);
        values?.map(|values| values.into_iter().map(agreed).collect()).transpose()
    }

    /// Writes the model to a folder, which is made if need be. On a rank other than 0, it does nothing.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        if self.world.is_first() { (self.save)(&self.model, folder.as_ref()) } else { Ok(()) }
    }

    /// All that later steps depend on: the model, the optimizer with its place in the schedule, the place in the data,
    /// and the random state. It waits for the device.
    pub fn state_dict(&self) -> Result<StateDict> {
        let mut state = StateDict::new();
        state.insert_section("optimizer.", self.optimizer.state_dict(&self.model)?);
        state.insert_section("model.", self.model.state_dict());
        state.set_metadata(VERSION_KEY, VERSION);
        state.set_metadata("step", self.steps_done.to_string());
        state.set_metadata("random.seed", self.random.seed().to_string());
        state.set_metadata("random.draws", self.random.draws().to_string());
        Ok(state)
    }

    /// Continues from a [`Training::state_dict`] of a run that was built in the same way. An error changes nothing.
    pub fn load_state_dict(&mut self, state: &StateDict) -> Result<()> {
        match state.metadata(VERSION_KEY) {
            Some(VERSION) => {}
            Some(other) => {
                return Err(invalid(format!("the checkpoint's version is {other:?}, and this Tefra reads {VERSION}")));
            }
            None => return Err(invalid(format!("not a checkpoint of a run: it lacks the note `{VERSION_KEY}`"))),
        }
        let number = |key| {
            let number = state.metadata(key).and_then(|text| text.parse::<u64>().ok());
            number.ok_or_else(|| invalid(format!("the note `{key}` is missing, or is not a whole number")))
        };
        let (step, random) = (number("step")?, RandomState::new(number("random.seed")?, number("random.draws")?));
        if step > self.steps as u64 {
            return Err(invalid(format!("the checkpoint is of step {step}, but the run has {}", self.steps)));
        }
        let before = self.optimizer.state_dict(&self.model)?;
        self.optimizer.load_state_dict(&self.model, &state.section("optimizer."))?;
        if let Err(error) = self.model.load_state_dict(&state.section("model.")) {
            return self.optimizer.load_state_dict(&self.model, &before).and(Err(error));
        }
        (self.steps_done, self.random) = (step as usize, random);
        Ok(())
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

    /// The first of [`Training::metrics`], which chooses the best model.
    pub fn metric(&self) -> Option<&Metric> {
        self.metrics().next()
    }

    /// What validation measures.
    pub fn metrics(&self) -> impl Iterator<Item = &Metric> {
        self.validations.iter().map(|(metric, _)| metric)
    }

    /// What is logged beside the step.
    pub(super) fn series_names(&self) -> impl Iterator<Item = &str> {
        ["loss", "learning_rate"].into_iter().chain(self.metrics().map(Metric::name))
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

    /// The steps in one pass over the data.
    pub fn steps_per_epoch(&self) -> usize {
        self.steps_per_epoch
    }

    /// The passes over the data. The last may be partial.
    pub fn epochs(&self) -> usize {
        self.steps.div_ceil(self.steps_per_epoch)
    }

    /// The items in a step.
    pub fn batch_size(&self) -> usize {
        self.batch_size
    }

    /// For the run of a [`Recipe`], lines to show the user: what the data is, and what was skipped, filled or inferred.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }
}

/// Gives the batch of the step with an index, and the number of items that this rank has in it.
fn batches_by_step<D: Dataset>(loader: Loader<D>, steps: usize) -> impl FnMut(usize) -> Result<(D::Batch, usize)> {
    // The rest of the epoch, and the step that it starts with.
    let mut ahead = None;
    move |step| {
        let (per_epoch, next) = (loader.batches(), step + 1);
        let mut epoch = match ahead.take() {
            Some((first, epoch)) if first == step => epoch,
            _ => loader.epoch_from(step / per_epoch, step % per_epoch),
        };
        let batch = epoch.next().expect("the epoch has a batch for each of its steps")?;
        ahead = (!next.is_multiple_of(per_epoch) && next < steps).then_some((next, epoch));
        Ok((batch, loader.items_in(step % per_epoch)))
    }
}

/// The gradients of a loss that was computed in this precision.
#[track_caller]
pub(crate) fn gradients(optimizer: &dyn Optimizer, loss: &Tensor, precision: DType) -> Gradients {
    if precision == DType::F16 { optimizer.scaled_backward(loss) } else { loss.backward() }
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
