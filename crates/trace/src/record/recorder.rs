//! Recording a run to a file.

use std::fs::{File, TryLockError};
use std::io::{self, BufWriter, Write};
use std::ops::{RangeBounds, RangeInclusive};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use crossbeam::channel::{Receiver, bounded};
use parking_lot::Mutex;
use tefra_files::{OutputKind, check_output};
use tefra_runtime::{Device, Error, ErrorKind, Flush, LaunchFn, LaunchResult, Observer, Result, Value, WeakId};

use super::environment::is_data_forbidden;
use super::steps::{StepCounter, inclusive};
use super::timings::Timings;
use super::writer::{Detail, OpenFlush, TraceWriter, start_frame};
use super::{EXIT_TIMEOUT, print_notice};
use crate::format::{Decided, Frame, Rank, framing, nanos};

/// The most frames that are queued for the disk before the program blocks.
const QUEUED_FRAMES: usize = 128;
/// Beyond the budget, the values of steps 1, 16, 256, ... of a recording are stored.
const STORED_STEP_RATIO: u64 = 16;
const DEFAULT_VALUE_BUDGET: u64 = 256 << 20;

/// The settings of a recording, which [`Recorder::start`] begins.
#[derive(Clone, Debug)]
#[must_use = "nothing is recorded until `start` is called"]
pub struct Recorder {
    path: PathBuf,
    steps: RangeInclusive<u64>,
    first_step: u64,
    structure_only: bool,
    intervals: bool,
    value_budget: Option<u64>,
    /// Whether nobody holds the recording, so that its error must be printed.
    pub(super) print_errors: bool,
}

impl Recorder {
    /// Will record every step in full, with its timings.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self {
            path: path.into(),
            steps: 0..=u64::MAX,
            first_step: 1,
            structure_only: false,
            intervals: true,
            value_budget: None,
            print_errors: false,
        }
    }

    /// Records only these steps. A step ends with an optimizer's step; in a program with no optimizer, each flush is one.
    pub fn steps(self, steps: impl RangeBounds<u64>) -> Self {
        Self { steps: inclusive(steps), ..self }
    }

    /// The number of the step that is under way when the recording starts: 1, unless a run is resumed.
    pub fn first_step(self, number: u64) -> Self {
        Self { first_step: number, ..self }
    }

    /// Leaves out tensors, checksums and the values of scalars. Nothing is then read from the device.
    pub fn structure_only(self, structure_only: bool) -> Self {
        Self { structure_only, ..self }
    }

    /// Whether to time each dispatch, which reports need. It is on at first.
    pub fn intervals(self, intervals: bool) -> Self {
        Self { intervals, ..self }
    }

    /// Stores every input and result of each step until the file holds this many bytes of tensors; after that, only
    /// those of the recording's steps 1, 16, 256 and so on. Stored values let the CPU check a GPU's recording. The
    /// default is 256 MiB for a Vulkan device, and 0 for the CPU back end, which is its own reference.
    pub fn value_budget(self, bytes: u64) -> Self {
        Self { value_budget: Some(bytes), ..self }
    }

    /// Creates the file, and records the flushes of all threads and devices from now on. It fails if the file is anything
    /// but an earlier trace. `TEFRA_RECORD_STRUCTURE_ONLY=1` holds for every recording.
    pub fn start(mut self) -> Result<Recording> {
        self.structure_only |= is_data_forbidden()?;
        let (first, last) = (*self.steps.start(), *self.steps.end());
        if first.max(self.first_step) > last {
            let next = self.first_step;
            let message = format!("steps {first} to {last} were to be recorded, but none of them is {next} or later");
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        let file = create_exclusive(&self.path).map_err(|error| Error::io(&self.path, error))?;
        let failure = Arc::new(Failure { path: self.path.clone(), print: self.print_errors, error: OnceLock::new() });
        let (sender, receiver) = bounded(QUEUED_FRAMES);
        let io_thread = std::thread::Builder::new().name("tefra-trace".into()).spawn({
            let failure = failure.clone();
            move || write_frames(file, &receiver).unwrap_or_else(|error| failure.set(ErrorKind::Io, error))
        })?;
        // A send fails only after the I/O thread has, which records its own error.
        let mut writer = TraceWriter::new(Box::new(move |frame| drop(sender.send(frame))));
        writer.definitions.write(start_frame(self.structure_only, (first, last), None));
        if let Some(tefra_runtime::Rank { rank, ranks, job, joined, .. }) = tefra_runtime::Rank::current() {
            let (rank, ranks, joined) = (rank as u64, ranks as u64, nanos(joined));
            writer.definitions.write(Frame::Rank(Rank { rank, ranks, job, joined }));
        }
        let steps = StepCounter::new(self.first_step);
        let (timings, written_until) = (Timings::default(), steps.since);
        let active =
            ActiveRecording { options: self, writer, steps, timings, writing: false, written_until, io_thread };
        let shared = Arc::new(RecorderState { active: Mutex::new(Some(active)), failure });
        tefra_runtime::observe(shared.clone());
        Ok(Recording(Some(shared)))
    }
}

/// Creates or truncates a file, unless another recording is writing it. A trace is written in place, so that a killed
/// run leaves one.
fn create_exclusive(path: &Path) -> io::Result<File> {
    check_output(path, OutputKind::Trace)?;
    let file = File::options().write(true).create(true).truncate(false).open(path)?;
    if file.metadata()?.is_file() {
        // A file system without locks is no reason not to record.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return Err(io::Error::other("another recording is writing this file; choose another"));
        }
        file.set_len(0)?;
    }
    Ok(file)
}

/// Flushes whenever the queue is empty, so a killed process loses almost nothing.
fn write_frames(file: File, frames: &Receiver<Frame>) -> io::Result<()> {
    let mut out = BufWriter::new(file);
    framing::write_preamble(&mut out)?;
    for frame in frames {
        frame.write(&mut out)?;
        if frames.is_empty() {
            out.flush()?;
        }
    }
    out.flush()
}

/// Why a recording stopped early.
struct Failure {
    path: PathBuf,
    print: bool,
    error: OnceLock<Error>,
}

impl Failure {
    fn set(&self, kind: ErrorKind, cause: impl std::fmt::Display) {
        self.error.get_or_init(|| {
            let error = Error::new(kind, format_args!("the recording to {} has stopped: {cause}", self.path.display()));
            if self.print {
                print_notice(&error);
            } else {
                tracing::error!("{error}");
            }
            error
        });
    }
}

struct ActiveRecording {
    options: Recorder,
    writer: TraceWriter,
    steps: StepCounter,
    timings: Timings,
    /// Whether the last flush was among the wanted steps.
    writing: bool,
    /// When the last wanted flush returned.
    written_until: Duration,
    io_thread: JoinHandle<()>,
}

impl ActiveRecording {
    fn detail(&self, device: Device) -> Detail {
        if self.options.structure_only {
            return Detail::Structure;
        }
        let default = || if device.to_string() == "cpu" { 0 } else { DEFAULT_VALUE_BUDGET };
        let within_budget = self.writer.definitions.tensor_bytes < self.options.value_budget.unwrap_or_else(default);
        let index = self.steps.current() - self.options.first_step.max(*self.options.steps.start()) + 1;
        let is_sampled = STORED_STEP_RATIO.pow(index.ilog(STORED_STEP_RATIO)) == index;
        if within_budget || is_sampled { Detail::Values } else { Detail::Digests }
    }

    /// Starts or pauses, depending on whether the current step is wanted.
    fn update_step_window(&mut self) {
        let wanted = self.options.steps.contains(&self.steps.current());
        if self.writing && !wanted {
            self.written_until = self.steps.since;
            self.timings.stop(&mut self.writer.definitions);
            self.writer.reset();
        }
        self.writing = wanted;
    }

    /// Writes a flush that is about to run.
    fn begin(&mut self, device: Device, flush: &Flush<'_>, faults: &WeakId) -> Result<OpenFlush> {
        if self.options.intervals {
            self.timings.watch(device);
        }
        self.writer.begin(device, flush, faults, &self.steps, self.detail(device))
    }

    /// Writes its outcome.
    fn end(&mut self, device: Device, open: OpenFlush, launched: &LaunchResult) -> Result<()> {
        if let (Ok((_, record)), true) = (launched, self.options.intervals) {
            self.timings.launched(device, record.ids, open.serial);
        }
        self.writer.end(open, launched)
    }

    fn finish(mut self, failure: &Failure) {
        self.timings.stop(&mut self.writer.definitions);
        self.writer.definitions.resolve_sites();
        if failure.error.get().is_none() {
            let end = if self.writing { tefra_profiler::now() } else { self.written_until };
            self.writer.definitions.write(Frame::End(nanos(end)));
        }
        drop(self.writer);
        if self.io_thread.join().is_err() {
            failure.set(ErrorKind::Internal, "the thread that writes it panicked");
        }
    }
}

struct RecorderState {
    /// Held across each flush, so that the file's order is the devices'.
    active: Mutex<Option<ActiveRecording>>,
    failure: Arc<Failure>,
}

impl RecorderState {
    fn close(&self, active: &mut Option<ActiveRecording>) {
        active.take().into_iter().for_each(|active| active.finish(&self.failure));
        // Last, so that an exit meanwhile waits for the file.
        tefra_runtime::stop_observing(self);
    }
}

impl Observer for RecorderState {
    fn flush(&self, device: Device, flush: &Flush<'_>, faults: &WeakId, launch: LaunchFn<'_>) -> LaunchResult {
        let mut guard = self.active.lock();
        let Some(active) = guard.as_mut() else { return launch() };
        if active.steps.begin(flush.reason) {
            active.writer.definitions.write(Frame::Training(()));
        }
        active.update_step_window();
        // The flush is launched whether or not it can be recorded.
        let begun = active.writing.then(|| active.begin(device, flush, faults));
        let launched = launch();
        if let Some(Err(error)) = begun.map(|begun| active.end(device, begun?, &launched)) {
            self.failure.set(error.kind(), error);
        }
        active.timings.write(&mut active.writer.definitions);
        active.steps.end(flush.reason);
        // Until an optimizer has been seen, the step count may still restart.
        let is_over = active.steps.training && active.steps.current() > *active.options.steps.end();
        if is_over || self.failure.error.get().is_some() {
            self.close(&mut guard);
        }
        launched
    }

    fn read(&self, value: &Value) {
        self.active.lock().iter_mut().for_each(|active| active.writer.note_read(value));
    }

    fn decided(&self, device: Device, decision: &tefra_decisions::Decision) {
        if let Some(active) = self.active.lock().as_mut().filter(|active| active.writing) {
            let definitions = &mut active.writer.definitions;
            let (device, site) = (definitions.device(device), decision.source.map(|site| definitions.site(site)));
            let at = nanos(tefra_profiler::now());
            definitions.write(Frame::Decided(Decided { device, at, site, decision: decision.into() }));
        }
    }

    fn on_exit(&self) {
        if let Some(mut active) = self.active.try_lock_for(EXIT_TIMEOUT) {
            self.close(&mut active);
        }
    }
}

/// A recording in progress. It ends when this is finished or dropped, after the last wanted step, or when the process
/// exits. If the file cannot be written, the recording stops and the program goes on.
#[must_use = "the recording ends when this is dropped"]
pub struct Recording(Option<Arc<RecorderState>>);

impl Recording {
    /// Why the recording has stopped early, if it has.
    pub fn error(&self) -> Option<Error> {
        self.0.as_ref()?.failure.error.get().cloned()
    }

    /// Ends the recording, and waits until the file is written. Operations that are still pending are not in it.
    pub fn finish(mut self) -> Result<()> {
        self.close()
    }

    fn close(&mut self) -> Result<()> {
        let Some(shared) = self.0.take() else { return Ok(()) };
        shared.close(&mut shared.active.lock());
        shared.failure.error.get().cloned().map_or(Ok(()), Err)
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.close().unwrap_or_else(print_notice);
    }
}

impl std::fmt::Debug for Recording {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Recording").field("error", &self.error()).finish_non_exhaustive()
    }
}
