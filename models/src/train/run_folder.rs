//! The files of a run.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tefra::prelude::*;
use tefra::ranks::World;
use tefra::{Error, Result};
use tefra_datasets::internal::replace_file;

use super::history::{History, Point};
use super::log_files::{EVENTS, Entries, LogFiles, METRICS, Number};
use super::{Metric, Recipe, Training, events, plot};
use crate::checkpoint::output_folder::{BEST, Lock, RUN, remove_if_there};
use crate::checkpoint::{OutputFolder, read_bounded};

const VERSION: u64 = 1;
const CHECKPOINT: &str = "checkpoint.safetensors";
const PLOT: &str = "loss.svg";
const HISTORY: &str = "history";
/// Where a run that overwrites another is written until its first checkpoint.
const STAGING: &str = ".tefra-new";

/// The names that a run takes in its folder.
fn results<M>(training: &Training<M>) -> Vec<&'static str> {
    [&[RUN, CHECKPOINT], &training.model_files[..], &[BEST, METRICS, EVENTS, PLOT]].concat()
}

/// How the run in a folder was started: its `run.json`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedRun {
    version: u64,
    recipe: Option<Recipe>,
    device: Option<String>,
    save_every: Option<usize>,
    facts: BTreeMap<String, Value>,
}

impl SavedRun {
    /// Reads the folder's `run.json`.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let (folder, path) = (folder.as_ref(), folder.as_ref().join(RUN));
        let text = read_bounded(&path).map_err(|cause| match cause.kind() {
            io::ErrorKind::NotFound => Error::io(folder, format_args!("there is no run to resume: {RUN} is missing")),
            _ => Error::io(&path, cause),
        })?;
        let damaged = |cause| Error::invalid_file(&path, format_args!("not the description of a run: {cause}"));
        let value: Value = serde_json::from_slice(&text).map_err(damaged)?;
        if let Some(version) = value.get("version").filter(|&version| *version != VERSION) {
            let message = format!("its format version is {version}, and this Tefra reads {VERSION}; use a newer one");
            return Err(Error::invalid_file(&path, message));
        }
        serde_json::from_value(value).map_err(damaged)
    }

    /// The recipe; `None` if a script built the run with [`Training::new`].
    pub fn recipe(&self) -> Option<&Recipe> {
        self.recipe.as_ref()
    }

    /// The device that it started on, as [`Device::open`] takes it. Another one can continue it, with other rounding.
    pub fn device(&self) -> Option<&str> {
        self.device.as_deref()
    }

    pub(super) fn save_every(&self) -> Option<usize> {
        self.save_every.filter(|&steps| steps > 0)
    }

    pub(super) fn check<M: Module>(&self, folder: &Path, training: &Training<M>) -> Result<()> {
        let now = facts(training);
        let difference = |(name, saved): (&String, &Value)| {
            let now = now.get(name).unwrap_or(&Value::Null);
            (now != saved).then(|| format!("\n  {name} was {saved}, and is now {now}"))
        };
        let differences: String = self.facts.iter().filter_map(difference).collect();
        let message =
            format_args!("a run resumes only with the settings and the data that it began with:{differences}");
        if differences.is_empty() { Ok(()) } else { Err(Error::invalid_file(folder, message)) }
    }
}

fn facts<M: Module>(training: &Training<M>) -> BTreeMap<String, Value> {
    let mut facts = training.facts.clone();
    facts.insert("validate_every".into(), json!(training.validations.interval));
    facts.insert("metric".into(), json!(training.metric().map(Metric::name)));
    let others = Vec::from_iter(training.metrics().skip(1).map(Metric::name));
    facts.insert("other_metrics".into(), json!(others));
    facts
}

/// A folder that this process alone is writing a run to; or, on a rank other than 0, that it only reads.
pub struct RunFolder {
    path: PathBuf,
    lock: Option<Lock>,
    /// Whether the run is in [`STAGING`], and the folder's own files are still an earlier run's.
    is_staged: bool,
    /// Whether `run.json` describes this run.
    is_described: bool,
    logs: Option<Logs>,
}

struct Logs {
    files: LogFiles,
    /// Of each series.
    names: Vec<String>,
}

fn named<'a>(points: &'a [Point], names: &'a [String]) -> impl Iterator<Item = (&'a str, Number)> {
    points.iter().map(|point| (&*names[point.series], point.number()))
}

impl RunFolder {
    pub fn for_new_run<M: Module>(path: &Path, training: &Training<M>, overwrites: bool) -> Result<Self> {
        let world = training.world();
        let output = OutputFolder::new(path).sparing(training.recipe.iter().flat_map(Recipe::inputs));
        let taken = if world.is_first() { output.first_taken(&results(training))? } else { None };
        match taken {
            Some(RUN) if !overwrites => {
                let ways = "Continue that with --resume, replace it with --overwrite, or choose another folder";
                Err(Error::io(path, format_args!("it holds a run. {ways}")))
            }
            Some(name) if !overwrites => Err(output.holds(name)),
            _ => {
                let mut folder = Self::claim(path, world)?;
                folder.is_staged = taken.is_some();
                Ok(folder)
            }
        }
    }

    pub fn claim(path: &Path, world: &World) -> Result<Self> {
        let lock = world.is_first().then(|| Lock::take(path)).transpose()?;
        Ok(Self { path: path.into(), lock, is_staged: false, is_described: false, logs: None })
    }

    /// Where the run's files go for now.
    pub fn path(&self) -> PathBuf {
        if self.is_staged { self.path.join(STAGING) } else { self.path.clone() }
    }

    /// Takes the folder's run as this one, and loads its checkpoint if it has one.
    pub fn resume<M: Module>(&mut self, training: &mut Training<M>) -> Result<History> {
        self.is_described = true;
        let path = self.path.join(CHECKPOINT);
        if !path.try_exists().map_err(|cause| Error::io(&path, cause))? {
            return Ok(History::default());
        }
        let state = training.read_checkpoint(&path, &device_of(training.model())?)?;
        let loaded = training
            .load_state_dict(&state)
            .and_then(|()| History::from_tensor(state.get(HISTORY), training.metrics().count()));
        loaded.map_err(|error| Error::new(error.kind(), format_args!("{}: {error}", path.display())))
    }

    /// Describes a new run, and brings the logs to where the history is.
    pub fn begin<M: Module>(
        &mut self,
        training: &Training<M>,
        save_every: Option<usize>,
        past: &History,
    ) -> Result<()> {
        if self.lock.is_none() {
            return Ok(());
        }
        [&self.path, &self.path.join(BEST)].into_iter().for_each(|folder| tefra_files::remove_partial_files(folder));
        if !self.is_described {
            drop(fs::remove_dir_all(self.path.join(STAGING)));
            let (recipe, device) = (training.recipe.clone(), Some(device_of(training.model())?.to_string()));
            let run = SavedRun { version: VERSION, recipe, device, save_every, facts: facts(training) };
            let text = serde_json::to_string_pretty(&run);
            let path = self.path().join(RUN);
            replace_file(&path, (text.map_err(|cause| Error::io(&path, cause))? + "\n").as_bytes())?;
            self.is_described = true;
        }
        // The checkpoint has no times, so that it depends only on what was computed. They come from the earlier log.
        let earlier = fs::read(self.path().join(EVENTS)).unwrap_or_default();
        let mut records = events::records(&earlier).fuse();
        let mut time = || records.next().map_or_else(events::now, |record| record.time);
        let (mut start, names) = (Entries::header(time()), Vec::from_iter(training.series_names().map(String::from)));
        past.entries().for_each(|points| start.push_scalars(points[0].step, named(points, &names), &mut time));
        self.logs = Some(Logs { files: LogFiles::create(&self.path(), &start)?, names });
        Ok(())
    }

    /// Appends points of one step to both logs.
    pub fn log(&mut self, points: &[Point]) -> Result<()> {
        let Some(Logs { files, names }) = &mut self.logs else { return Ok(()) };
        let mut entries = Entries::default();
        entries.push_scalars(points[0].step, named(points, names), events::now);
        files.append(&entries)
    }

    pub fn save_checkpoint<M: Module>(&mut self, training: &Training<M>, history: &History) -> Result<()> {
        if self.lock.is_none() {
            return Ok(());
        }
        let mut state = training.state_dict()?;
        state.insert(HISTORY, history.to_tensor(&device_of(training.model())?));
        state.save(self.path().join(CHECKPOINT))?;
        let (path, svg) = (self.path().join(PLOT), plot::svg(history, training.steps(), training.metrics()));
        let plotted = tefra_files::write_output(&path, |to| to.write_all(svg.as_bytes()));
        plotted.map_err(|cause| Error::io(&path, format_args!("cannot be written: {cause}")))?;
        if self.is_staged { self.replace_earlier_run(training) } else { Ok(()) }
    }

    /// Moves the staged run, with its present model, into the place of the earlier one.
    fn replace_earlier_run<M: Module>(&mut self, training: &Training<M>) -> Result<()> {
        let staging = self.path();
        training.save(&staging)?;
        self.is_staged = false;
        // A checkpoint goes first and comes last, so that it never stands beside another run's description.
        remove_if_there(&self.path.join(CHECKPOINT))?;
        let mut folders = vec![PathBuf::new()];
        folders.extend(self.path.join(BEST).is_dir().then(|| BEST.into()));
        for name in folders.iter().flat_map(|folder| training.model_files.iter().map(|name| folder.join(name))) {
            if !staging.join(&name).exists() {
                remove_if_there(&self.path.join(name))?;
            }
        }
        let moved = move_contents(&staging, &self.path);
        moved.map_err(|cause| Error::io(&staging, format_args!("the new run cannot be moved out of here: {cause}")))
    }
}

/// Moves all that a folder has into another, the checkpoint last, and removes it.
fn move_contents(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to)?;
    let mut entries = fs::read_dir(from)?.collect::<io::Result<Vec<_>>>()?;
    entries.sort_by_key(|entry| entry.file_name() == CHECKPOINT);
    for entry in entries {
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        if entry.file_type()?.is_dir() { move_contents(&from, &to) } else { fs::rename(from, to) }?;
    }
    fs::remove_dir(from)
}

impl Drop for RunFolder {
    fn drop(&mut self) {
        // A staged run with a checkpoint failed only in moving, and is worth keeping.
        if self.is_staged && !self.path().join(CHECKPOINT).exists() {
            self.logs = None;
            drop(fs::remove_dir_all(self.path()));
        }
    }
}

fn device_of(model: &impl Module) -> Result<Device> {
    model.named_parameters().first().map_or_else(Device::cpu, |(_, param)| Ok(param.device()))
}
