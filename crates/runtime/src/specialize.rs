//! Better kernels for a plan that recurs. They are built on a thread of their own, and no step waits for them.
//!
//! A plan starts on kernels that take all their sizes at run time. Once it has run for as long as those took to compile,
//! it gets kernels with its sizes compiled in, and its GEMMs are tuned. Plans of one graph in many shapes instead share
//! kernels in which only the sizes that stay the same are compiled in.

use std::hash::{Hash, Hasher};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, Sender, TryRecvError, channel};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHasher};
use tefra_decisions::Explanation;
use tefra_graph::{Graph, Site};
use tefra_plan::{BACKGROUND_THREAD, Program, SizeMode};
use tefra_profiler::{HostActivity, now};
use tefra_schedule::{Schedule, ShapeHistory};

use crate::tune::Group;
use crate::{Device, Error, ErrorKind, Flush, Result};

/// The runs of a plan before it is specialized.
const MIN_RUNS: usize = 3;
/// The least that specializing is taken to cost, since the general kernels may all have been at hand.
const MIN_COST: Duration = Duration::from_millis(100);
/// The most that one run counts for: the script may have been doing something else.
const LONGEST_RUN: Duration = Duration::from_secs(1);
/// A graph with so many shapes is taken to have more to come. Fewer may be just a last batch, or an evaluation.
const MANY_SHAPES: usize = 4;
/// The runs in a row after which one of many shapes is taken to have come to stay.
const LONG_STREAK: usize = 64;
/// The GEMMs whose candidates compile side by side.
const TRIALS_AT_ONCE: usize = 4;

/// A schedule, with the program that the back end made of it.
pub(crate) struct Compiled {
    pub schedule: Arc<Schedule>,
    pub program: Program,
    pub sizes: SizeMode,
    /// Made when it is first wanted, if the schedule is not explained.
    pub explanation: OnceLock<Arc<Explanation>>,
}

/// What the plans of one graph, in any shapes, have in common.
#[derive(Default)]
struct Family {
    /// The hashes of its first few shapes.
    shapes: Vec<u64>,
    history: ShapeHistory,
    /// The hash of the shape that ran last, and its runs in a row.
    streak: (u64, usize),
    run_time: Duration,
    compile_time: Duration,
    /// Alive while shared kernels are being built.
    building: Weak<()>,
    has_shared_kernels: bool,
}

/// From the thread that specializes a plan to the next that runs it.
enum Message {
    Ready(Result<Compiled>),
    /// A tuner's trial. It runs between two steps, when their scratch memory is free for it.
    Trial(Box<dyn FnOnce() + Send>),
}

/// What that thread does.
type Job = Box<dyn FnOnce(&Sender<Message>) -> Result<Compiled> + Send>;

/// How far a plan has come.
pub(crate) struct Specialization {
    pub current: Arc<Compiled>,
    /// `None` on a device that has only one kind of kernel.
    family: Option<Arc<Mutex<Family>>>,
    messages: Option<Receiver<Message>>,
    /// Whether it has shared kernels, or its own, or they are being built.
    is_shared: bool,
    is_specialized: bool,
    pub runs: usize,
    run_time: Duration,
}

/// A device's part in this.
#[derive(Default)]
pub(crate) struct Specializer {
    families: Mutex<FxHashMap<u64, Weak<Mutex<Family>>>>,
    /// In nanoseconds of the profiler's clock.
    last_flush: AtomicU64,
    waiters: AtomicUsize,
}

impl Specializer {
    fn family_of(&self, graph: &Graph) -> Arc<Mutex<Family>> {
        let mut hasher = FxHasher::default();
        graph.nodes().iter().for_each(|node| (node.op.name(), node.dtype, &node.inputs).hash(&mut hasher));
        let mut families = self.families.lock();
        families.retain(|_, family| family.strong_count() > 0);
        let known = families.entry(hasher.finish()).or_default();
        let family = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&family);
        family
    }
}

/// While it lives, steps wait for their better kernels.
#[must_use]
#[derive(Debug)]
pub struct WaitForKernels(&'static AtomicUsize);

impl Drop for WaitForKernels {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

fn internal(error: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Internal, error)
}

impl Device {
    /// Makes each plan's third run wait for its best kernels, until the guard is dropped.
    pub fn wait_for_kernels(self) -> WaitForKernels {
        self.0.specializer.waiters.fetch_add(1, Ordering::Relaxed);
        WaitForKernels(&self.0.specializer.waiters)
    }

    fn compile(self, schedule: Arc<Schedule>, sizes: SizeMode) -> Result<Compiled> {
        let program = self.retry_on_oom(|| Ok(self.0.backend.prepare(&schedule.plan, sizes)?))?;
        Ok(Compiled { schedule, program, sizes, explanation: OnceLock::new() })
    }

    /// Gives a new plan its first kernels.
    pub(crate) fn compile_initial_program(self, mut schedule: Schedule, flush: Flush<'_>) -> Result<Specialization> {
        let family = (self.is_vulkan() && !self.is_dry()).then(|| self.0.specializer.family_of(flush.graph));
        let mut shared = None;
        if let Some(mut family) = family.as_ref().map(|family| family.lock()) {
            if family.shapes.len() < MANY_SHAPES && !family.shapes.contains(&flush.graph.structure_hash()) {
                family.shapes.push(flush.graph.structure_hash());
            }
            family.history.observe(&schedule);
            if family.has_shared_kernels {
                family
                    .history
                    .share_kernels(&mut schedule, &self.tile_limits(), SizeMode::Specialized)
                    .map_err(internal)?;
                shared = self.0.backend.prepare_if_built(&schedule.plan, SizeMode::Specialized)?;
            }
            if shared.is_none() {
                family
                    .history
                    .share_kernels(&mut schedule, &self.tile_limits(), SizeMode::RunTime)
                    .map_err(internal)?;
            }
        }
        let (schedule, is_shared, started) = (Arc::new(schedule), shared.is_some(), Instant::now());
        let current = match shared {
            Some(program) => Compiled { schedule, program, sizes: SizeMode::Specialized, explanation: OnceLock::new() },
            None => self.compile(schedule, SizeMode::RunTime)?,
        };
        if let Some(mut family) = family.as_ref().map(|family| family.lock()) {
            family.compile_time = family.compile_time.max(started.elapsed());
        }
        Ok(Specialization {
            current: current.into(),
            family,
            messages: None,
            is_shared,
            is_specialized: false,
            runs: 0,
            run_time: Duration::ZERO,
        })
    }

    /// Counts a run that is about to start, starts what it has earned, and takes what is ready. Says whether that
    /// gave it other kernels.
    pub(crate) fn poll_specialization(self, plan: &mut Specialization, flush: Flush<'_>) -> Result<bool> {
        let specializer = &self.0.specializer;
        let (clock, waits) =
            (now().as_nanos() as u64, specializer.waiters.load(Ordering::Relaxed) > 0 || self.0.inspection.is_on());
        let elapsed = Duration::from_nanos(clock.saturating_sub(specializer.last_flush.swap(clock, Ordering::Relaxed)));
        plan.runs += 1;
        self.start_if_earned(plan, flush, elapsed.min(LONGEST_RUN), waits);

        let mut has_changed = false;
        while let Some(messages) = &plan.messages {
            let wait = || messages.recv().map_err(|_| TryRecvError::Disconnected);
            match if waits {
                self.profiler().host(HostActivity::Compile, flush.site, wait)
            } else {
                messages.try_recv()
            } {
                Ok(Message::Ready(Ok(compiled))) => (plan.current, has_changed) = (compiled.into(), true),
                Ok(Message::Ready(Err(error))) if waits => return Err(error),
                Ok(Message::Ready(Err(error))) => {
                    tracing::warn!("the plan from {} keeps its general kernels: {error}", flush.site)
                }
                Ok(Message::Trial(trial)) => trial(),
                Err(TryRecvError::Disconnected) => plan.messages = None,
                Err(TryRecvError::Empty) => {}
            }
            if !waits {
                break;
            }
        }
        Ok(has_changed)
    }

    fn start_if_earned(self, plan: &mut Specialization, flush: Flush<'_>, run_time: Duration, waits: bool) {
        let Some(handle) = plan.family.clone().filter(|_| !plan.is_specialized) else { return };
        let (family, shape) = (&mut *handle.lock(), flush.graph.structure_hash());
        family.streak = (shape, if family.streak.0 == shape { family.streak.1 + 1 } else { 1 });
        (family.run_time, plan.run_time) = (family.run_time + run_time, plan.run_time + run_time);
        let has_paid =
            |time: Duration| if waits { plan.runs >= MIN_RUNS } else { time >= family.compile_time.max(MIN_COST) };
        let (varies, streak) = (family.shapes.len() == MANY_SHAPES, if waits { MIN_RUNS } else { LONG_STREAK });
        let stays = plan.runs >= MIN_RUNS && (!varies || family.streak.1 >= streak);

        let job: Job = if stays && has_paid(plan.run_time) {
            let (schedule, sites) = (Schedule::clone(&plan.current.schedule), flush.graph.sites().to_vec());
            plan.is_specialized = true;
            Box::new(move |sender| self.specialize(schedule, &sites, sender, waits))
        } else if varies
            && !plan.is_shared
            && has_paid(family.run_time)
            && (waits || family.building.strong_count() == 0)
        {
            let (mut schedule, building) = (Schedule::clone(&plan.current.schedule), Arc::new(()));
            let shared = family
                .history
                .share_kernels(&mut schedule, &self.tile_limits(), SizeMode::Specialized)
                .map_err(internal);
            (family.building, family.has_shared_kernels, plan.is_shared) = (Arc::downgrade(&building), true, true);
            Box::new(move |_| {
                shared.and_then(|()| self.compile(schedule.into(), SizeMode::Specialized)).inspect(|_| drop(building))
            })
        } else {
            return;
        };
        let (thread, (sender, messages)) = (std::thread::Builder::new().name(BACKGROUND_THREAD.into()), channel());
        match thread.spawn(move || drop(sender.send(Message::Ready(job(&sender))))) {
            Ok(_) => plan.messages = Some(messages),
            Err(error) => tracing::warn!("the system refused a thread to specialize kernels on: {error}"),
        }
    }

    /// Tunes a plan's GEMMs, and compiles it with its sizes. `sites` are those of its nodes.
    fn specialize(
        self,
        mut schedule: Schedule,
        sites: &[Site],
        sender: &Sender<Message>,
        waits: bool,
    ) -> Result<Compiled> {
        let abandoned = || internal("the plan has left the cache");
        schedule.plan.steps.iter_mut().for_each(|step| step.set_stable_sizes(None));
        let groups = self.0.tuner.lock().groups(self, &schedule);
        let is_untried = |group: &&Group| self.0.tuner.lock().needs_trial(self, group);
        if !waits && groups.iter().any(|group| is_untried(&group)) {
            // Tuning takes far longer than this, and gains less.
            sender
                .send(Message::Ready(self.compile(schedule.clone().into(), SizeMode::Specialized)))
                .map_err(|_| abandoned())?;
        }
        let mut winners = Vec::new();
        for groups in groups.chunks(TRIALS_AT_ONCE) {
            let _candidates = self.build_candidates(groups.iter().filter(is_untried));
            for group in groups {
                let (site, (reply, winner)) =
                    (sites[schedule.explanation.steps[group.steps[0]].main.index()], channel());
                let problem = group.problem.clone();
                let choose = move || drop(reply.send(self.0.tuner.lock().winner(self, &problem, site)));
                match is_untried(&group) {
                    true => sender.send(Message::Trial(Box::new(choose))).map_err(|_| abandoned())?,
                    false => choose(),
                }
                let winner = winner.recv().map_err(|_| abandoned())??;
                winners.extend(group.steps.iter().map(|&step| (step, winner.clone())));
            }
        }
        schedule.retile(&self.tile_limits(), &winners).map_err(internal)?;
        self.compile(schedule.into(), SizeMode::Specialized)
    }
}
