//! Runs a [`Training`] to its end, with progress, validation, logs and checkpoints.

use std::collections::VecDeque;
use std::fmt;
use std::path::Path;
use std::time::{Duration, Instant};

use tefra::prelude::*;
use tefra::{Error, Result};

use super::history::{FIRST_METRIC, History, LOSS, Point, RATE};
use super::interrupt::Interrupts;
use super::progress::Progress;
use super::run_folder::{RunFolder, SavedRun};
use super::{Summary, Training, ValidationPass};
use crate::checkpoint::output_folder::BEST;
use crate::error::invalid;
use crate::tasks::Baseline;

/// A longer run logs the losses of only about this many steps, evenly spaced.
const LOGGED_STEPS: usize = 2000;
/// The most validations that a run has, unless it asks for an interval.
const MAX_VALIDATIONS: usize = 20;

/// Whether a signal has come to any rank.
type MustStop<'a> = &'a dyn Fn() -> Result<bool>;

/// Does what `tefra train` does, for any model, optimizer, data and loss.
///
/// Of several ranks, each has a trainer with the same settings. Only rank 0 shows progress and writes files; to resume, all
/// read the folder.
///
/// ```
/// use tefra::prelude::*;
/// use tefra_datasets::{FashionMnist, Loader};
/// use tefra_models::{Metric, Mlp, Trainer, Training};
///
/// # let folder = tempfile::tempdir().unwrap();
/// tefra::seed(0);
/// let (device, data) = (Device::cpu()?, FashionMnist::mini());
/// let model = Mlp::new([1, 28, 28], 10, &device);
/// let loader = Loader::new(data.train, 64).shuffled().on(&device);
/// let (images, labels) = data.test.all(&device)?;
/// let training = Training::new(model, optim::AdamW::new(1e-3), loader, 50, |model, (images, labels)| {
///     model.forward(&images).cross_entropy(&labels)
/// })
/// .validated_by(Metric::higher("accuracy"), move |model| {
///     Ok(model.forward(&images).accuracy(&labels).item::<f32>()?.into())
/// });
/// let summary = Trainer::new(training).save_every(20).out(&folder)?.run()?;
/// assert!(summary.metric > Some(0.6));
/// # Ok::<(), tefra::Error>(())
/// ```
#[must_use]
pub struct Trainer<M> {
    training: Training<M>,
    folder: Option<RunFolder>,
    save_every: Option<usize>,
    is_quiet: bool,
    catches_interrupts: bool,
    history: History,
    /// Steps to log once the device has finished them, each with its loss and its learning rate.
    pending: VecDeque<(usize, Tensor, f64)>,
    last_loss: Option<Tensor>,
    baseline: Option<Baseline>,
    time: Duration,
    speed: Option<f64>,
}

impl<M: Module> Trainer<M> {
    /// A trainer that shows progress on standard error, and writes no file.
    pub fn new(training: Training<M>) -> Self {
        Self {
            is_quiet: !training.world().is_first(),
            training,
            folder: None,
            save_every: None,
            catches_interrupts: false,
            history: History::default(),
            pending: VecDeque::new(),
            last_loss: None,
            baseline: None,
            time: Duration::ZERO,
            speed: None,
        }
    }

    /// Writes checkpoints, logs and the model to a folder, which is made if need be. It fails if the folder holds a run
    /// or any file that this one would write, or another trainer is using it.
    pub fn out(self, folder: impl AsRef<Path>) -> Result<Self> {
        Ok(Self { folder: Some(RunFolder::for_new_run(folder.as_ref(), &self.training, false)?), ..self })
    }

    /// As [`Trainer::out`], in place of any run that the folder holds. That stays whole until the first checkpoint.
    pub fn overwrite(self, folder: impl AsRef<Path>) -> Result<Self> {
        Ok(Self { folder: Some(RunFolder::for_new_run(folder.as_ref(), &self.training, true)?), ..self })
    }

    /// Continues the run in a folder from its checkpoint, or from its start if it has none. The training must have been
    /// built as it was before; the error lists what differs.
    pub fn resume(mut self, folder: impl AsRef<Path>) -> Result<Self> {
        let saved = SavedRun::open(&folder)?;
        if self.training.world().is_first() {
            saved.check(folder.as_ref(), &self.training)?;
        }
        let mut folder = RunFolder::claim(folder.as_ref(), self.training.world())?;
        self.history = folder.resume(&mut self.training)?;
        Ok(Self { folder: Some(folder), save_every: self.save_every.or(saved.save_every()), ..self })
    }

    /// Writes a checkpoint after this many steps, again and again. The default is after each validation.
    ///
    /// # Panics
    /// If `steps` is 0.
    #[track_caller]
    pub fn save_every(self, steps: usize) -> Self {
        assert!(steps > 0, "save_every: expected at least one step");
        Self { save_every: Some(steps), ..self }
    }

    /// Shows no progress.
    pub fn quiet(self) -> Self {
        Self { is_quiet: true, ..self }
    }

    /// While a run with a folder trains, Ctrl-C or `SIGTERM` makes it save and return. Another one, a second
    /// later, ends the process at once. The handlers belong to the whole process, and otherwise act as the default ones.
    pub fn save_on_interrupt(self) -> Self {
        Self { catches_interrupts: true, ..self }
    }

    /// The run.
    pub fn training(&self) -> &Training<M> {
        &self.training
    }

    /// Gives up the folder and the run, and returns the model in evaluation mode.
    pub fn into_model(self) -> M {
        self.training.into_model()
    }

    /// Runs the remaining steps, validates, and saves. It fails if the loss or the metric is not finite; the last
    /// checkpoint then stays as it was.
    pub fn run(&mut self) -> Result<Summary> {
        self.run_then(|| ())
    }

    /// As [`Trainer::run`], and calls `after_steps` once the steps have ended, well or not, and before the last
    /// validation: the place to end a profile or a recording.
    pub fn run_then(&mut self, after_steps: impl FnOnce()) -> Result<Summary> {
        let interrupts = (self.catches_interrupts && self.folder.is_some()).then(Interrupts::catch).transpose()?;
        let world = self.training.world().clone();
        // A signal reaches the ranks at different moments, and they must stop after the same step.
        let must_stop = || interrupts.as_ref().map_or(Ok(false), |caught| world.any(caught.received()));
        let stepped = self.run_steps(&must_stop);
        after_steps();
        stepped
            .and_then(|()| self.finish(&must_stop))
            .map_err(|error| if world.ranks() > 1 { world.fail(error) } else { error })
    }

    fn run_steps(&mut self, must_stop: MustStop) -> Result<()> {
        self.training.check_steering()?;
        if let Some(folder) = &mut self.folder {
            folder.begin(&self.training, self.save_every, &self.history)?;
        }
        let steps = self.training.steps();
        let (log_every, validate_every) = (steps.div_ceil(LOGGED_STEPS), self.validate_every());
        let save_every = self.save_every.unwrap_or(validate_every);
        let mut progress = Progress::new(&self.training, self.is_quiet);
        let resumed_at = self.training.steps_done();
        // A run that was told to stop left out the validation that was due.
        let is_due = (1..steps).contains(&resumed_at) && resumed_at.is_multiple_of(validate_every);
        if is_due && !self.validate(&mut progress, must_stop)? {
            return Ok(());
        }
        while self.training.steps_done() < steps && !self.stops_early() {
            let step = self.training.steps_done() + 1;
            let validates = step.is_multiple_of(validate_every);
            let may_be_last = step == steps || (validates && self.training.validations.early_stopping.is_some());
            let is_logged = self.folder.is_some() && (step.is_multiple_of(log_every) || step == 1 || may_be_last);
            let rate = is_logged.then(|| self.training.learning_rate());
            let loss = self.training.step()?.expect("a step is left");
            progress.advance(&loss)?;
            self.pending.extend(rate.map(|rate| (step, loss.clone(), rate)));
            self.last_loss = Some(loss);
            self.log_finished_steps()?;
            if step == steps || must_stop()? {
                break;
            }
            let saves = self.folder.is_some() && step.is_multiple_of(save_every);
            if validates || saves {
                self.synchronize()?;
                progress.catch_up()?;
                let start = Instant::now();
                let goes_on = !validates || self.validate(&mut progress, must_stop)?;
                if saves && goes_on {
                    self.save_checkpoint()?;
                }
                progress.leave_out(start.elapsed());
                if !goes_on {
                    break;
                }
            }
        }
        (self.time, self.speed) = progress.finish()?;
        Ok(())
    }

    fn finish(&mut self, must_stop: MustStop) -> Result<Summary> {
        let loss = self.synchronize()?;
        let step = self.training.steps_done();
        // Saving comes first, so that a failure in the validation cannot cost the weights.
        if let Some(folder) = &self.folder {
            self.training.save(folder.path())?;
        }
        let (stopped_early, mut progress) = (self.stops_early(), Progress::new(&self.training, self.is_quiet));
        let interrupted =
            !stopped_early && (step < self.training.steps() || !self.validate(&mut progress, must_stop)?);
        self.save_checkpoint()?;
        let mut values = Vec::from_iter((FIRST_METRIC..).map_while(|series| self.history.at(step, series)));
        // The validation that stopped a recipe may have taken a sample.
        if stopped_early && self.training.recipe.is_some() {
            values = self.measure(true, &mut progress, must_stop)?.unwrap_or(values);
        }
        if !self.training.ranks_agree()? && self.training.world().is_first() {
            tracing::warn!("the ranks' weights have drifted apart; those of rank 0 are the result");
        }
        Ok(Summary {
            steps: step,
            interrupted,
            stopped_early,
            skipped_steps: self.training.skipped_steps()?,
            loss,
            metric: values.first().copied(),
            metrics: self.training.metrics().map(|metric| metric.name().into()).zip(values).collect(),
            baseline: self.baseline.clone(),
            best: self.best(),
            time: self.time,
            unit: self.training.unit.0,
            speed: self.speed,
        })
    }

    /// Unless the run says otherwise: each epoch if the metric steers it, whole epochs if there is a folder for the best
    /// model, and else only at the end. A stream has no epochs to go by.
    fn validate_every(&self) -> usize {
        let training = &self.training;
        training.validations.interval.unwrap_or(match (training.is_steered_by_metric(), training.epoch_steps()) {
            (false, _) if self.folder.is_none() => training.steps(),
            (false, Some(epoch)) => epoch * training.epochs().div_ceil(MAX_VALIDATIONS),
            (true, Some(epoch)) => epoch,
            (_, None) => training.steps().div_ceil(MAX_VALIDATIONS),
        })
    }

    /// Whether a validation after the latest step has ended the run. That follows from the history, so it holds on resuming.
    fn stops_early(&self) -> bool {
        let training = &self.training;
        let (Some(rule), Some(metric)) = (training.validations.early_stopping, training.metric()) else { return false };
        let latest = self.history.0.last().filter(|point| point.series >= FIRST_METRIC).map(|point| point.step);
        latest == Some(training.steps_done())
            && training.steps_done() < training.steps()
            && self.history.has_stalled(metric, rule)
    }

    fn log_finished_steps(&mut self) -> Result<()> {
        while let Some((step, loss, rate)) = self.pending.front()
            && let Some(loss) = loss.try_item::<f32>()?
        {
            let point = |series, value| Point { step: *step, series, value };
            let points = [point(LOSS, loss.into()), point(RATE, *rate)];
            self.pending.pop_front();
            self.log(&points)?;
        }
        Ok(())
    }

    fn log(&mut self, points: &[Point]) -> Result<()> {
        self.history.0.extend(points);
        self.folder.as_mut().map_or(Ok(()), |folder| folder.log(points))
    }

    /// Waits for the steps that have been started, logs them, and returns the last loss if it is finite.
    fn synchronize(&mut self) -> Result<f32> {
        let step = self.training.steps_done();
        let loss = match &self.last_loss {
            Some(loss) => loss.device().synchronize().and_then(|()| loss.item::<f32>())?,
            None => self.history.of(LOSS).last().ok_or_else(|| invalid("the run has no step left"))?.1 as f32,
        };
        self.log_finished_steps()?;
        if loss.is_finite() { Ok(loss) } else { Err(diverged("the loss", loss, step)) }
    }

    /// Measures the model, unless that has been done after this step, and saves it if it is the best so far. Returns
    /// `false` if it was told to stop.
    fn validate(&mut self, progress: &mut Progress, must_stop: MustStop) -> Result<bool> {
        let step = self.training.steps_done();
        if self.training.metric().is_none() || self.history.at(step, FIRST_METRIC).is_some() {
            return Ok(true);
        }
        let is_last = step == self.training.steps();
        let Some(values) = self.measure(is_last, progress, must_stop)? else { return Ok(false) };
        if self.training.optimizer().goal().is_some() {
            self.training.optimizer_mut().observe(values[0]);
        }
        for (index, &value) in values.iter().enumerate() {
            self.log(&[Point { step, series: FIRST_METRIC + index, value }])?;
        }
        if !is_last {
            self.training.metrics().zip(values).for_each(|(metric, value)| progress.show_metric(metric.name(), value));
        }
        if let Some(folder) = &self.folder
            && self.best().is_some_and(|(best_step, _)| best_step == step)
        {
            self.training.save(folder.path().join(BEST))?;
        }
        Ok(true)
    }

    /// The value of each metric, if all are finite; `None` if it was told to stop.
    fn measure(&mut self, is_whole: bool, progress: &mut Progress, must_stop: MustStop) -> Result<Option<Vec<f64>>> {
        let mut advance = |share| {
            progress.show_validating(share);
            must_stop()
        };
        let mut pass = ValidationPass { is_whole, must_stop: Some(&mut advance), baseline: None };
        let Some(values) = self.training.measure(&mut pass)? else { return Ok(None) };
        self.baseline = pass.baseline.filter(|_| is_whole);
        match values.iter().find(|value| !value.is_finite()) {
            Some(value) => Err(diverged("the result of validation", value, self.training.steps_done())),
            None => Ok(Some(values)),
        }
    }

    fn best(&self) -> Option<(usize, f64)> {
        self.history.best(FIRST_METRIC, self.training.metric()?)
    }

    fn save_checkpoint(&mut self) -> Result<()> {
        self.folder.as_mut().map_or(Ok(()), |folder| folder.save_checkpoint(&self.training, &self.history))
    }
}

fn diverged(what: &str, value: impl fmt::Display, step: usize) -> Error {
    invalid(format!("training diverged: {what} at step {step} is {value}; try a lower learning rate"))
}

impl<M> fmt::Debug for Trainer<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let folder = self.folder.as_ref().map(RunFolder::path);
        f.debug_struct("Trainer").field("training", &self.training).field("folder", &folder).finish_non_exhaustive()
    }
}
