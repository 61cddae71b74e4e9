//! Shows how training goes, without ever making the device wait: a bar on a terminal, and a few plain lines elsewhere.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use indicatif::{HumanCount, HumanDuration, ProgressBar, ProgressStyle};
use tefra::Result;
use tefra::prelude::*;

use super::Training;

const REDRAW: Duration = Duration::from_millis(100);
/// How many lines stand in for the bar, besides the first step's.
const LINES: usize = 10;
/// The time between the lines that stand in for the bar during a validation.
const VALIDATION_LINE: Duration = Duration::from_secs(10);

/// A step whose loss has arrived.
#[derive(Clone, Copy)]
struct FinishedStep {
    step: usize,
    at: Instant,
    /// The time until then that went on steps.
    stepping: Duration,
}

pub struct Progress {
    /// It is hidden wherever standard error is not a capable terminal.
    bar: ProgressBar,
    is_quiet: bool,
    steps: usize,
    steps_per_epoch: usize,
    unit: (&'static str, usize),
    start: Instant,
    /// The time that went on validating and saving.
    left_out: Duration,
    first_step: usize,
    steps_started: usize,
    /// Steps to show, once the device has finished them.
    pending: VecDeque<(usize, Tensor)>,
    first: Option<FinishedStep>,
    latest: Option<FinishedStep>,
    /// When the present validation began, or was last shown.
    validation_shown: Instant,
}

impl Progress {
    pub fn new<M: Module>(training: &Training<M>, is_quiet: bool) -> Self {
        let style = ProgressStyle::with_template("{bar:20} {wide_msg}").expect("the template is valid");
        let bar = if is_quiet { ProgressBar::hidden() } else { ProgressBar::new(training.steps() as u64) };
        let bar = bar.with_style(style).with_position(training.steps_done() as u64);
        bar.set_message("preparing the first step");
        Self {
            bar,
            is_quiet,
            steps: training.steps(),
            steps_per_epoch: training.steps_per_epoch(),
            unit: training.unit,
            start: Instant::now(),
            left_out: Duration::ZERO,
            first_step: training.steps_done() + 1,
            steps_started: training.steps_done(),
            pending: VecDeque::new(),
            first: None,
            latest: None,
            validation_shown: Instant::now(),
        }
    }

    /// Takes the loss of the step that has just been started, and shows those that are ready.
    pub fn advance(&mut self, loss: &Tensor) -> Result<()> {
        self.steps_started += 1;
        if self.is_due() {
            self.pending.push_back((self.steps_started, loss.clone()));
        }
        while let Some((step, loss)) = self.pending.front()
            && let Some(loss) = loss.try_item()?
        {
            self.show(*step, loss);
            self.pending.pop_front();
        }
        Ok(())
    }

    /// Waits for the steps that are to be shown.
    pub fn catch_up(&mut self) -> Result<()> {
        while let Some((step, loss)) = self.pending.pop_front() {
            self.show(step, loss.item()?);
        }
        Ok(())
    }

    /// Keeps some time out of the speed. It still counts towards the time left.
    pub fn leave_out(&mut self, time: Duration) {
        self.left_out += time;
    }

    /// Shows how much of a validation is done, from 0 on.
    pub fn show_validating(&mut self, share: f64) {
        let line = format!("{}  validating, {:.0}% done", self.place(self.steps_started), 100.0 * share);
        if !self.bar.is_hidden() {
            self.bar.set_message(line);
        } else if share == 0.0 {
            self.validation_shown = Instant::now();
        } else if self.validation_shown.elapsed() >= VALIDATION_LINE {
            self.validation_shown = Instant::now();
            self.print(&line);
        }
    }

    /// Shows a validation of the latest step, on a line that stays.
    pub fn show_metric(&self, name: &str, value: f64) {
        self.bar.suspend(|| self.print(&format!("{}  {name} {value:.4}", self.place(self.steps_started))));
    }

    /// Waits for the last step, clears the bar, and returns the time of the steps and their speed.
    pub fn finish(mut self) -> Result<(Duration, Option<f64>)> {
        self.catch_up()?;
        Ok((self.start.elapsed().saturating_sub(self.left_out), self.speed()))
    }

    fn is_due(&self) -> bool {
        let step = self.steps_started;
        let is_time = match self.bar.is_hidden() {
            true => step.is_multiple_of(self.steps.div_ceil(LINES)),
            false => self.pending.is_empty() && self.latest.is_some_and(|finished| finished.at.elapsed() >= REDRAW),
        };
        is_time || step == self.first_step || step == self.steps
    }

    /// Units per second, after the first step.
    fn speed(&self) -> Option<f64> {
        let (first, latest) = (self.first?, self.latest?);
        let units = (latest.step - first.step) as f64 * self.unit.1 as f64;
        (latest.stepping > first.stepping).then(|| units / (latest.stepping - first.stepping).as_secs_f64())
    }

    fn time_left(&self) -> Option<Duration> {
        let (first, latest) = (self.first?, self.latest.filter(|latest| latest.step < self.steps)?);
        let per_step = (latest.at - first.at).as_secs_f64() / (latest.step - first.step) as f64;
        Duration::try_from_secs_f64(per_step * (self.steps - latest.step) as f64).ok()
    }

    fn place(&self, step: usize) -> String {
        let (steps, epochs) = (self.steps, self.steps.div_ceil(self.steps_per_epoch));
        let epoch = format!("epoch {}/{epochs}  ", step.div_ceil(self.steps_per_epoch));
        let width = steps.to_string().len();
        format!("{}step {step:>width$}/{steps}", if epochs > 1 { &epoch } else { "" })
    }

    fn show(&mut self, step: usize, loss: f32) {
        let at = Instant::now();
        let finished = FinishedStep { step, at, stepping: (at - self.start).saturating_sub(self.left_out) };
        self.first.get_or_insert(finished);
        self.latest = Some(finished);

        let mut line = format!("{}  loss {loss:.4}", self.place(step));
        line.extend(self.time_left().map(|time| format!("  {:#} left", HumanDuration(time))));
        line.extend(self.speed().map(|speed| format!("  {} {}/s", HumanCount(speed.round() as u64), self.unit.0)));
        if self.bar.is_hidden() {
            return self.print(&line);
        }
        self.bar.set_position(step as u64);
        self.bar.set_message(line);
    }

    fn print(&self, line: &str) {
        if !self.is_quiet {
            // With standard error gone there is nobody to tell, and the work is still wanted.
            drop(writeln!(io::stderr(), "{line}"));
        }
    }
}
