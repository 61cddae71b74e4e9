//! Keeping the last few steps in memory, and writing them when something goes wrong.
//!
//! Frames are kept in two segments: the last complete one and the current one. Each segment can be replayed alone, as
//! it begins with the contents of all the state that it uses.

use std::collections::VecDeque;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use tefra_decisions::FlushReason;
use tefra_files::{OutputKind, check_output, write_output};
use tefra_graph::{NodeId, Op, Site};
use tefra_runtime::{Device, Error, ErrorKind, Flush, LaunchFn, LaunchResult, Observer, Result, Value, WeakId};

use super::environment::is_data_forbidden;
use super::steps::StepCounter;
use super::writer::{Detail, TraceWriter, start_frame};
use super::{EXIT_TIMEOUT, print_notice};
use crate::format::{Frame, framing, nanos};
use crate::host_tensor::HostTensor;

const DEFAULT_STEPS: u64 = 16;
/// A segment also ends after this many flushes for each of its steps, so that a long evaluation cannot fill the memory.
const FLUSHES_PER_STEP: u64 = 16;

/// The settings of a flight recorder, which [`FlightRecorder::start`] starts.
///
/// It keeps what is needed to replay the last steps, and writes that as a trace when the loss stops being finite or a
/// thread panics. It takes every float result of one element for a loss; if an optimizer's step has none, it watches
/// the smallest tensor that the step changes.
#[derive(Clone, Debug)]
#[must_use = "nothing is kept until `start` is called"]
pub struct FlightRecorder {
    path: PathBuf,
    steps: u64,
    first_step: u64,
}

impl FlightRecorder {
    /// Will keep at least the last 16 steps.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), steps: DEFAULT_STEPS, first_step: 1 }
    }

    /// Keeps at least this many steps, and at most twice as many. The model's and the optimizer's state are copied to
    /// the host once in so many steps, so a larger number costs less time and more memory.
    pub fn steps(self, steps: u64) -> Self {
        Self { steps, ..self }
    }

    /// The number of the step that is under way when it starts: 1, unless a run is resumed.
    pub fn first_step(self, number: u64) -> Self {
        Self { first_step: number, ..self }
    }

    /// Checks that the file can be written, without changing it, and watches all threads and devices from now on.
    /// It fails if the file is anything but an earlier trace, or if traces must be structure only.
    pub fn start(self) -> Result<Flight> {
        if self.steps == 0 {
            return Err(Error::new(ErrorKind::Invalid, "a flight recorder must keep at least 1 step, not 0"));
        }
        if is_data_forbidden()? {
            let message = "a flight recorder's trace holds the run's data, which --structure-only and \
                           TEFRA_RECORD_STRUCTURE_ONLY forbid; use one or the other";
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        check_output(&self.path, OutputKind::Trace).map_err(|error| Error::io(&self.path, error))?;
        let segments = Arc::new(Mutex::new(Segments::default()));
        let kept = segments.clone();
        let writer = TraceWriter::new(Box::new(move |frame| kept.lock().push(frame)));
        let steps = StepCounter::new(self.first_step);
        let segment_began = (steps.by_optimizer, steps.by_flush);
        let active = Mutex::new(Some(ActiveFlight { writer, steps, segment_began, losses: VecDeque::new() }));
        let shared = Arc::new(FlightState { options: self, active, segments, written: Mutex::default() });
        tefra_runtime::observe(shared.clone());
        tefra_runtime::observe_panics();
        Ok(Flight(shared))
    }
}

#[derive(Default)]
struct Segments {
    previous: Vec<Frame>,
    current: Vec<Frame>,
    training: bool,
}

impl Segments {
    fn push(&mut self, frame: Frame) {
        match frame {
            Frame::Training(()) => self.training = true,
            Frame::Forget(()) => self.previous = std::mem::replace(&mut self.current, vec![frame]),
            _ => self.current.push(frame),
        }
    }

    fn write(&self, path: &Path, cause: &str) -> io::Result<()> {
        let (start, end) = (start_frame(false, (0, u64::MAX), Some(cause)), Frame::End(nanos(tefra_profiler::now())));
        let training = self.training.then_some(Frame::Training(()));
        let mut frames = [&start].into_iter().chain(&training).chain(&self.previous).chain(&self.current).chain([&end]);
        write_output(path, |mut out| {
            framing::write_preamble(&mut out)?;
            frames.try_for_each(|frame| frame.write(&mut out))
        })
    }
}

/// A result that is checked once the device has it.
struct PendingLoss {
    value: Value,
    step: u64,
    by_optimizer: u64,
    site: Site,
}

struct ActiveFlight {
    writer: TraceWriter,
    steps: StepCounter,
    /// Both counts, when the current segment began.
    segment_began: (u64, u64),
    losses: VecDeque<PendingLoss>,
}

impl ActiveFlight {
    fn watch(&mut self, flush: &Flush<'_>, values: &[Value]) {
        let results = || flush.outputs.iter().zip(values).filter(|(_, value)| value.dtype().is_float());
        let count = |node: &NodeId| flush.graph[*node].count();
        let is_state = |node: &NodeId| flush.graph[*node].op == Op::Commit;
        let mut watched: Vec<_> = results().filter(|(node, _)| count(node) == 1 && !is_state(node)).collect();
        if watched.is_empty() && flush.reason == FlushReason::OptimizerStep {
            watched.extend(results().filter(|(node, _)| is_state(node)).min_by_key(|(node, _)| count(node)));
        }
        let (step, by_optimizer) = (self.steps.current(), self.steps.by_optimizer);
        for (node, value) in watched {
            let site = flush.graph.sites()[node.index()];
            self.losses.push_back(PendingLoss { value: value.clone(), step, by_optimizer, site });
        }
    }

    /// Looks at the losses that are ready, or at all of them, and describes the first that is not finite.
    fn find_bad_loss(&mut self, wait: bool) -> Result<Option<String>> {
        while let Some(loss) = self.losses.front() {
            if !wait && !loss.value.is_ready()? {
                break;
            }
            if let Some(number) = HostTensor::read(&loss.value)?.numbers().find(|number| !number.is_finite()) {
                self.writer.note_read(&loss.value);
                let step = if self.steps.training { loss.by_optimizer } else { loss.step };
                return Ok(Some(format!("a result of step {step} is {number}, at {}", loss.site)));
            }
            self.losses.pop_front();
        }
        Ok(None)
    }

    fn segment_is_over(&self, steps: u64) -> bool {
        let (taken, flushes) =
            (self.steps.by_optimizer - self.segment_began.0, self.steps.by_flush - self.segment_began.1);
        if self.steps.training { taken >= steps || flushes / FLUSHES_PER_STEP >= steps } else { flushes >= steps }
    }
}

struct FlightState {
    options: FlightRecorder,
    /// Held across each flush, and so perhaps by a thread that panics.
    active: Mutex<Option<ActiveFlight>>,
    segments: Arc<Mutex<Segments>>,
    /// Why the file was last written, or why it could not be.
    written: Mutex<Option<Result<String>>>,
}

impl FlightState {
    fn write(&self, cause: &str) {
        let path = &self.options.path;
        let written = self.segments.lock().write(path, cause).map_err(|error| Error::io(path, error));
        print_notice(match &written {
            Ok(()) => format!("{cause}; the flight recorder wrote the last steps to {}", path.display()),
            Err(error) => format!("{cause}; the flight recorder could not write {error}"),
        });
        *self.written.lock() = Some(written.map(|()| cause.into()));
    }

    /// Writes the file if a loss was not finite or could not be read. That stops the recorder, so that the first
    /// finding stays on disk.
    fn handle_finding(&self, active: &mut Option<ActiveFlight>, found: Result<Option<String>>) {
        let cause = match found {
            Ok(None) => return,
            Ok(Some(cause)) => cause,
            Err(error) => format!("the device could not be read ({error})"),
        };
        active.iter_mut().for_each(|active| active.writer.definitions.resolve_sites());
        self.write(&cause);
        self.stop(active);
    }

    fn stop(&self, active: &mut Option<ActiveFlight>) {
        tefra_runtime::stop_observing(self);
        *active = None;
        *self.segments.lock() = Segments::default();
    }

    fn close(&self, active: &mut Option<ActiveFlight>) {
        let found = active.as_mut().map_or(Ok(None), |active| active.find_bad_loss(true));
        self.handle_finding(active, found);
        self.stop(active);
    }
}

impl Observer for FlightState {
    fn flush(&self, device: Device, flush: &Flush<'_>, faults: &WeakId, launch: LaunchFn<'_>) -> LaunchResult {
        let mut guard = self.active.lock();
        // A segment is not dropped while one of its losses is unread.
        let found =
            guard.as_mut().map_or(Ok(None), |active| active.find_bad_loss(active.segment_is_over(self.options.steps)));
        self.handle_finding(&mut guard, found);
        let Some(active) = guard.as_mut() else { return launch() };
        if active.segment_is_over(self.options.steps) {
            active.writer.reset();
            active.segment_began = (active.steps.by_optimizer, active.steps.by_flush);
        }
        if active.steps.begin(flush.reason) {
            active.writer.definitions.write(Frame::Training(()));
        }
        let begun = active.writer.begin(device, flush, faults, &active.steps, Detail::Inputs);
        let launched = launch();
        let kept = begun.and_then(|begun| active.writer.end(begun, &launched));
        if let Ok((values, _)) = &launched {
            active.watch(flush, values);
        }
        active.steps.end(flush.reason);
        let found = kept.and_then(|()| active.find_bad_loss(false));
        self.handle_finding(&mut guard, found);
        launched
    }

    fn read(&self, value: &Value) {
        let mut guard = self.active.lock();
        let Some(active) = guard.as_mut() else { return };
        active.writer.note_read(value);
        let found = active.find_bad_loss(false);
        self.handle_finding(&mut guard, found);
    }

    fn on_exit(&self) {
        if let Some(mut active) = self.active.try_lock_for(EXIT_TIMEOUT) {
            self.close(&mut active);
        }
    }

    /// It touches no device, since the thread may have panicked inside one. The panic may be caught, so recording goes on.
    fn on_panic(&self, cause: &str) {
        let has_steps = !self.segments.lock().current.is_empty();
        if has_steps {
            self.write(cause);
        }
    }
}

/// A running flight recorder. It runs until this is finished or dropped, or a loss is not finite.
#[must_use = "the flight recorder stops when this is dropped"]
pub struct Flight(Arc<FlightState>);

impl Flight {
    /// Why the file has been written, if it has; an error if it should have been, and could not.
    pub fn written(&self) -> Result<Option<String>> {
        self.0.written.lock().clone().transpose()
    }

    /// Waits for the last losses, stops, and returns [`Flight::written`].
    pub fn finish(self) -> Result<Option<String>> {
        self.0.close(&mut self.0.active.lock());
        self.written()
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        self.0.close(&mut self.0.active.lock());
    }
}

impl std::fmt::Debug for Flight {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Flight").field("written", &self.written()).finish_non_exhaustive()
    }
}
