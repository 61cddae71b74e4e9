//! Flags that several commands share.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use tefra::nn::Module;
use tefra::{DType, Device, ErrorKind};
use tefra_datasets::{Decimal, ReadOptions, TextEncoding};
use tefra_files::OutputKind;
use tefra_models::flags::{decimal, positive};
use tefra_models::{Pretrained, WeightFormat};

use crate::output::{Failure, counted, labelled, note};

/// `--device`, for every command that computes.
#[derive(Args)]
pub struct DeviceOption {
    /// auto, cpu, vulkan, vulkan:N, or a type such as discrete [default: TEFRA_DEVICE, or else auto]
    #[arg(long = "device", value_name = "DEVICE")]
    selector: Option<String>,
}

impl DeviceOption {
    /// Opens the device, and says which it is and why.
    pub fn open(&self) -> Result<Device, Failure> {
        self.open_or(None)
    }

    /// As [`DeviceOption::open`], with a selector that stands in for a missing flag.
    pub fn open_or(&self, selector: Option<&str>) -> Result<Device, Failure> {
        let selector = self.selector.as_deref().or(selector);
        let device = selector.map_or_else(Device::best, Device::open).map_err(device_failure)?;
        let report = device.report();
        note(labelled("device", format_args!("{device}: {} ({})", report.name, report.device_type)));
        note(labelled("because", device.reason()));
        Ok(device)
    }
}

/// Says so if a GPU is to multiply in a half type that it has no tensor cores for.
pub fn note_missing_tensor_cores(device: &Device, dtype: DType) {
    let report = device.report();
    let has = |dtype| report.matrices.iter().any(|shape| shape.operands == dtype);
    if report.index.is_none() || dtype == DType::F32 || has(dtype) {
        return;
    }
    let other = [DType::BF16, DType::F16].into_iter().find(|&other| has(other));
    let advice =
        other.map_or(String::new(), |other| format!("; it has them for {other}, which --precision half takes"));
    note(labelled(
        "note",
        format_args!("{device} has no tensor cores for {dtype}, which so saves memory but little time{advice}"),
    ));
}

/// MODEL and `--device`, for every command that applies a model.
#[derive(Args)]
pub struct ModelOptions {
    /// A model's folder, or hf:owner/name
    pub model: PathBuf,

    #[command(flatten)]
    device: DeviceOption,
}

impl ModelOptions {
    /// Opens the device and the model, and says what they are.
    pub fn open(&self) -> Result<Pretrained, Failure> {
        self.open_as(WeightFormat::F32)
    }

    fn open_as(&self, format: WeightFormat) -> Result<Pretrained, Failure> {
        let model = Pretrained::open_as(&self.model, format, &self.device.open()?)?;
        let parameters = counted(model.parameter_count(), "parameter");
        note(labelled("model", format_args!("{}, {parameters}", self.model.display())));
        Ok(model)
    }
}

/// `--base` and `--adapter`, for the commands that apply a language model.
#[derive(Args)]
pub struct AdapterOptions {
    /// Add the LoRA adapters in this folder of PEFT's, or hf:owner/name
    #[arg(long, value_name = "DIR")]
    adapter: Option<PathBuf>,

    /// How the weights are held; all but f32 compute in bf16
    #[arg(long, value_name = "B", default_value = "f32")]
    base: WeightFormat,
}

impl AdapterOptions {
    pub fn open(&self, options: &ModelOptions) -> Result<Pretrained, Failure> {
        let mut model = options.open_as(self.base)?;
        self.adapter.iter().try_for_each(|adapter| model.load_adapter(adapter))?;
        Ok(model)
    }
}

/// `--encoding`, `--decimal` and `--text-column`, for every command that reads a text or a table.
#[derive(Args)]
pub struct ReadingOptions {
    /// The encoding of a text or a table with no byte order mark, such as windows-1252 [default: utf-8]
    #[arg(long, value_name = "NAME", help_heading = "Reading data")]
    encoding: Option<TextEncoding>,

    /// The decimal mark of a table [default: inferred]
    #[arg(long, value_name = "MARK", value_parser = decimal(), help_heading = "Reading data")]
    decimal: Option<Decimal>,

    /// The column of texts or of files' paths, or the columns of a pair [default: as in training, or else found]
    #[arg(long, value_name = "A,B", value_delimiter = ',', help_heading = "Reading data")]
    text_column: Vec<String>,
}

impl ReadingOptions {
    pub fn options(&self) -> ReadOptions {
        let options = ReadOptions::new().encoding(self.encoding.unwrap_or_default()).text_columns(&self.text_column);
        self.decimal.into_iter().fold(options, ReadOptions::decimal)
    }
}

/// Finds out before the work, rather than after, that a file cannot be written or must not be replaced.
pub fn check_output(path: &Path, kind: OutputKind) -> tefra::Result<()> {
    let refused = |cause| tefra::Error::io(path, format_args!("cannot be written: {cause}"));
    tefra_files::check_output(path, kind).map_err(refused)
}

/// Whether two paths lead to one file or folder that exists.
pub fn is_same_file(a: &Path, b: &Path) -> bool {
    a.canonicalize().is_ok_and(|a| b.canonicalize().is_ok_and(|b| a == b))
}

/// A selector that means nothing is wrong usage; a device that is not there is a failure.
pub fn device_failure(error: tefra::Error) -> Failure {
    if error.kind() == ErrorKind::Invalid { Failure::Usage(error.to_string()) } else { error.into() }
}

/// Parses a positive number of seconds.
pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    Duration::try_from_secs_f64(positive(text)?).map_err(|_| "that is too long")
}
