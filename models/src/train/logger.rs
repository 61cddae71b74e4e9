//! The logs of a [`Trainer`](super::Trainer), for a loop of one's own.

use std::collections::VecDeque;
use std::path::Path;
use std::{fmt, fs, io};

use serde::Deserialize;
use tefra::{DType, Error, Result, Tensor};
use tefra_datasets::internal::Png;

use super::events;
use super::log_files::{EVENTS, Entries, LogFiles, METRICS, Number};
use crate::checkpoint::output_folder::{Lock, RUN};

/// Writes numbers to `metrics.jsonl` in a folder, and numbers and images to an event file for TensorBoard.
///
/// ```
/// # use tefra::prelude::*;
/// # let (folder, device) = (tempfile::tempdir().unwrap(), Device::cpu()?);
/// let mut log = tefra_models::Logger::create(&folder)?;
/// log.scalar(1, "loss", Tensor::new(0.25, &device))?;
/// log.scalar(1, "learning_rate", 0.001)?;
/// log.image(1, "noise", &Tensor::rand([16, 3, 8, 8], &device))?;
/// log.flush()?;
/// # Ok::<(), tefra::Error>(())
/// ```
///
/// One process writes to a folder at a time. Among several ranks, make one on rank 0 alone.
#[doc(alias = "SummaryWriter")]
pub struct Logger {
    files: LogFiles,
    /// Values in their order, from the first that the device has not finished.
    pending: VecDeque<(usize, String, Source)>,
    _lock: Lock,
}

/// What [`Logger::scalar`] takes: a number, or a tensor of one element.
#[derive(Debug)]
pub struct LogValue(Source);

#[derive(Debug)]
enum Source {
    Number(Number),
    Tensor(Tensor),
}

macro_rules! log_values {
    ($($($type:ty),+ => $make:expr;)*) => {$($(
        impl From<$type> for LogValue {
            fn from(value: $type) -> Self {
                Self($make(value))
            }
        }
    )+)*};
}
log_values! {
    f32 => |value| Source::Number(Number::F32(value));
    f64 => |value| Source::Number(Number::F64(value));
    i32, i64, u32, u64, usize => |value| Source::Number(Number::Integer(value as i128));
    Tensor => Source::Tensor;
    &Tensor => |tensor: &Tensor| Source::Tensor(tensor.clone());
}

impl Logger {
    /// Starts logs in a folder, which is made if need be. It fails if the folder has logs already.
    pub fn create(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        Self::open(folder, || {
            match [METRICS, EVENTS].iter().find(|name| folder.join(name).symlink_metadata().is_ok()) {
                None => Ok(Entries::header(events::now())),
                Some(name) => {
                    let ways = "Go on with Logger::resume, replace it with Logger::overwrite, or choose another folder";
                    Err(Error::io(folder, format_args!("it holds `{name}`. {ways}")))
                }
            }
        })
    }

    /// As [`Logger::create`], in place of any logs that the folder has.
    pub fn overwrite(folder: impl AsRef<Path>) -> Result<Self> {
        Self::open(folder.as_ref(), || Ok(Entries::header(events::now())))
    }

    /// Continues the logs in a folder, for a run that goes on from a checkpoint after this step. What was logged for later
    /// steps is removed, since they will be logged again.
    pub fn resume(folder: impl AsRef<Path>, step: usize) -> Result<Self> {
        let folder = folder.as_ref();
        if !folder.join(METRICS).exists() {
            return Err(Error::io(folder, format_args!("there is no log to resume: {METRICS} is missing")));
        }
        Self::open(folder, || {
            Ok(Entries {
                lines: lines_up_to(step, &folder.join(METRICS))?,
                events: events_up_to(step, &folder.join(EVENTS))?,
            })
        })
    }

    fn open(folder: &Path, start: impl FnOnce() -> Result<Entries>) -> Result<Self> {
        if folder.join(RUN).exists() {
            return Err(Error::io(
                folder,
                "it holds a trainer's run, which writes its own logs; choose another folder",
            ));
        }
        let _lock = Lock::take(folder)?;
        Ok(Self { files: LogFiles::create(folder, &start()?)?, pending: VecDeque::new(), _lock })
    }

    /// Logs a value. It never waits for the device: a tensor is written by the first call that finds it finished, and
    /// later values keep their order behind it. It does start pending work, so call it after the optimizer's step.
    ///
    /// # Panics
    /// If the name is `step`, or a tensor does not have exactly one element.
    #[track_caller]
    pub fn scalar(&mut self, step: usize, name: &str, value: impl Into<LogValue>) -> Result<()> {
        assert!(name != "step", "scalar: every line has the key `step` already; choose another name");
        let source = match value.into().0 {
            Source::Tensor(tensor) => {
                assert!(tensor.numel() == 1, "scalar: expected one element for {name:?}, but got {tensor:?}");
                Source::Tensor(tensor.detach().to_dtype(DType::F32))
            }
            number => number,
        };
        self.pending.push_back((step, name.into(), source));
        self.write_pending(false)
    }

    /// Logs an image, or a batch as a grid, as [`save_image`](tefra_datasets::save_image) takes them. It waits for the device.
    #[track_caller]
    pub fn image(&mut self, step: usize, name: &str, image: &Tensor) -> Result<()> {
        let png = Png::of("image", image)?;
        self.flush()?;
        self.files.append(&Entries { lines: Vec::new(), events: events::image(events::now(), step, name, &png) })
    }

    /// Waits for the device, and writes all that is pending. Dropping the logger does so too, but can only warn of an error.
    #[track_caller]
    pub fn flush(&mut self) -> Result<()> {
        self.write_pending(true)
    }

    /// A tensor that has failed is reported once, and left out.
    #[track_caller]
    fn write_pending(&mut self, waits: bool) -> Result<()> {
        while let Some((step, name, source)) = self.pending.pop_front() {
            let number = match &source {
                Source::Number(number) => *number,
                Source::Tensor(tensor) if waits || tensor.is_ready()? => Number::F32(tensor.item()?),
                Source::Tensor(_) => {
                    self.pending.push_front((step, name, source));
                    break;
                }
            };
            let mut entries = Entries::default();
            entries.push_scalars(step, [(&*name, number)], events::now);
            self.files.append(&entries)?;
        }
        Ok(())
    }
}

/// The whole lines of a log, but for those of later steps.
fn lines_up_to(last: usize, path: &Path) -> Result<Vec<u8>> {
    #[derive(Deserialize)]
    struct Line {
        step: usize,
    }

    let (file, mut kept) = (fs::read(path).map_err(|cause| Error::io(path, cause))?, Vec::new());
    // A kill may have left the last one without its end.
    let lines = file.split_inclusive(|&byte| byte == b'\n').filter(|line| line.ends_with(b"\n"));
    for (number, line) in (1..).zip(lines) {
        let foreign = |_| Error::invalid_file(path, format_args!("line {number} is not a JSON object with a `step`"));
        if serde_json::from_slice::<Line>(line).map_err(foreign)?.step <= last {
            kept.extend(line);
        }
    }
    Ok(kept)
}

/// The whole records of an event file, but for those of later steps.
fn events_up_to(last: usize, path: &Path) -> Result<Vec<u8>> {
    let file = match fs::read(path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Vec::new(),
        read => read.map_err(|cause| Error::io(path, cause))?,
    };
    let kept = events::records(&file).filter(|record| record.step.is_none_or(|step| step <= last));
    let kept = Vec::from_iter(kept.map(|record| record.bytes)).concat();
    Ok(if kept.is_empty() { events::header(events::now()) } else { kept })
}

impl Drop for Logger {
    fn drop(&mut self) {
        if !std::thread::panicking()
            && let Err(error) = self.flush()
        {
            tracing::warn!("the last values could not be logged: {error}");
        }
    }
}

impl fmt::Debug for Logger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Logger").field("files", &self.files).finish_non_exhaustive()
    }
}
