//! The autotuner. It times the tiles that could run a recurring plan's GEMMs, and hands the scheduler the fastest.
//!
//! Every candidate must give the planned tile's bits, so tuning changes only a plan's speed.

mod store;
#[cfg(test)]
mod tests;
mod trial;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use tefra_graph::Site;
use tefra_plan::{Capabilities, DeviceType, MmaKind, Plan, Program, SizeMode, Tile, settings};
use tefra_profiler::HostActivity;
use tefra_schedule::{Schedule, TunedTile};

use self::store::{Outcome, TuningCache};
use self::trial::GemmProblem;
use crate::{Device, Error, ErrorKind, Result};

/// The budget where none is set.
const DEFAULT_BUDGET: Duration = Duration::from_secs(15);

/// Where no budget is set, the least work in one run of a plan for which a GEMM is tuned.
const MIN_FLOPS: u64 = 1 << 30;
/// The same without tensor cores. A trial runs with warm caches, which misleads about all but long kernels.
const MIN_SIMT_FLOPS: u64 = 1 << 34;

/// One device's tuner.
pub(crate) struct Tuner {
    /// The time for all trials of this process. If set, every GEMM is tuned; if not, large ones on a GPU's tensor
    /// cores.
    budget: Option<Duration>,
    spent: Duration,
    store: TuningCache,
}

/// The steps of a plan that are one problem, and their work together.
pub(crate) struct Group {
    pub problem: GemmProblem,
    pub steps: Vec<usize>,
    flops: u64,
}

fn parse_budget(text: &str) -> Result<Duration> {
    text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).ok_or_else(|| {
        let message = format!("TEFRA_TUNE_SECONDS is `{text}`; expected a number of seconds, or 0 to tune nothing");
        Error::new(ErrorKind::Invalid, message)
    })
}

/// The plan's GEMMs, those with the most work first.
fn groups(schedule: &Schedule, capabilities: &Capabilities) -> Vec<Group> {
    let mut groups = Vec::<Group>::new();
    for (number, (step, info)) in schedule.plan.steps.iter().zip(&schedule.explanation.steps).enumerate() {
        let Some(problem) = capabilities.gpu.as_ref().and_then(|gpu| GemmProblem::of(step, gpu)) else { continue };
        match groups.iter_mut().find(|group| group.problem == problem) {
            Some(group) => {
                group.steps.push(number);
                group.flops += info.flops;
            }
            None => groups.push(Group { problem, steps: vec![number], flops: info.flops }),
        }
    }
    groups.sort_by_key(|group| std::cmp::Reverse(group.flops));
    groups
}

fn list(tiles: impl Iterator<Item = Tile>) -> String {
    tiles.map(|tile| tile.to_string()).collect::<Vec<_>>().join(" or ")
}

impl Tuner {
    pub fn new(budget: Option<Duration>, folder: Option<PathBuf>) -> Self {
        Self { budget, spent: Duration::ZERO, store: TuningCache::new(folder) }
    }

    pub fn from_environment() -> Result<Self> {
        let budget = settings::text("TEFRA_TUNE_SECONDS").map(|text| parse_budget(&text)).transpose()?;
        Ok(Self::new(budget, settings::cache_dir().map(|folder| folder.join("tuning"))))
    }

    /// Those of a plan's GEMMs that are to be tuned.
    pub fn groups(&self, device: Device, schedule: &Schedule) -> Vec<Group> {
        let is_real = device.report().device_type != DeviceType::Software;
        let is_large = |group: &Group| {
            let is_simt = matches!(group.problem.tiles[0].mma, MmaKind::Fma { .. });
            is_real && group.flops >= if is_simt { MIN_SIMT_FLOPS } else { MIN_FLOPS }
        };
        let mut groups = groups(schedule, &device.tile_limits());
        groups.retain(|group| self.budget.map_or_else(|| is_large(group), |budget| !budget.is_zero()));
        groups
    }

    /// What is known of a problem. One that a budget did not reach stays untuned under that budget, or every process
    /// would spend it again.
    fn known(&self, device: Device, problem: &GemmProblem) -> Option<Outcome> {
        let known = self.store.load(TuningCache::key(&device.report(), problem), problem.tiles.len());
        known.filter(|outcome| !matches!(outcome, Outcome::OutOfBudget { under } if *under < self.budget.unwrap_or(DEFAULT_BUDGET)))
    }

    /// Whether [`Self::winner`] would run anything.
    pub fn needs_trial(&self, device: Device, group: &Group) -> bool {
        self.spent < self.budget.unwrap_or(DEFAULT_BUDGET) && self.known(device, &group.problem).is_none()
    }

    /// The tile of a problem, from a trial if that is needed.
    pub fn winner(&mut self, device: Device, problem: &GemmProblem, site: Site) -> Result<TunedTile> {
        let (budget, tiles) = (self.budget.unwrap_or(DEFAULT_BUDGET), &problem.tiles);
        let key = TuningCache::key(&device.report(), problem);
        let planned =
            |because: String| TunedTile { tile: tiles[0], instead_of: list(tiles[1..].iter().copied()), because };
        let known = self.known(device, problem);
        let outcome = match known.clone() {
            Some(outcome) => outcome,
            None if self.spent >= budget => Outcome::OutOfBudget { under: budget },
            None => {
                let started = Instant::now();
                let trial = || problem.benchmark(&problem.plan(), device, site, budget - self.spent);
                let result = device.profiler().host(HostActivity::Compile, site, trial);
                self.spent += started.elapsed();
                match result {
                    Ok(outcome) => outcome,
                    Err(error) if error.kind() == ErrorKind::DeviceLost => return Err(error),
                    Err(error) => {
                        tracing::warn!("{} at {site} was not tuned: {error}", problem.label());
                        return Ok(planned(format!("it was planned, and the tuner's trial failed: {error}")));
                    }
                }
            }
        };
        if known.is_none() {
            self.store.keep(key, &outcome);
        }
        let Outcome::Won { winner, refused, spilling } = outcome else {
            let budget = budget.as_secs_f64();
            return Ok(planned(format!("it was planned, and the tuner's {budget} s ran out; see TEFRA_TUNE_SECONDS")));
        };
        let trial = if known.is_some() { "an earlier trial" } else { "a trial" };
        let mut because = match winner {
            0 => format!("it was planned, and in {trial} the tuner found none clearly faster"),
            _ => format!("in {trial} the tuner found it the fastest"),
        };
        if !refused.is_empty() {
            because += &format!("; it refused {}, for giving other bits", list(refused.iter().map(|&at| tiles[at])));
        }
        if !spilling.is_empty() {
            because += &format!("; it dropped {}, for spilling registers", list(spilling.iter().map(|&at| tiles[at])));
        }
        let others = tiles.iter().copied().filter(|&tile| tile != tiles[winner]);
        Ok(TunedTile { tile: tiles[winner], instead_of: list(others), because })
    }
}

impl Device {
    /// Compiles the kernels of some trials, at the tuner's expense. They stay built while the result lives. A failure is
    /// left for the trials to meet.
    pub(crate) fn build_candidates<'a>(self, groups: impl Iterator<Item = &'a Group>) -> Option<Program> {
        let (started, steps) = (Instant::now(), Vec::from_iter(groups.flat_map(|group| group.problem.plan().steps)));
        let plan = Plan::sequential(steps, 0, |step| format!("tuning {}", step.kernel_name()));
        let program = self.0.backend.prepare(&plan, SizeMode::Specialized).ok();
        self.0.tuner.lock().spent += started.elapsed();
        program
    }
}
