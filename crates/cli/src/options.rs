//! Flags that several commands share.

use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use tefra::nn::Module;
use tefra::{DType, Device, ErrorKind};
use tefra_datasets::{Decimal, ReadOptions, TextEncoding};
use tefra_files::OutputKind;
use tefra_models::Pretrained;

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
        let model = Pretrained::open(&self.model, &self.device.open()?)?;
        let parameters = counted(model.parameter_count(), "parameter");
        note(labelled("model", format_args!("{}, {parameters}", self.model.display())));
        Ok(model)
    }
}

/// `--encoding` and `--decimal`, for every command that reads a text or a table.
#[derive(Args)]
pub struct ReadingOptions {
    /// The encoding of a text or a table with no byte order mark, such as windows-1252 [default: utf-8]
    #[arg(long, value_name = "NAME", help_heading = "Reading data")]
    pub encoding: Option<TextEncoding>,

    /// The decimal mark of a table [default: inferred]
    #[arg(long, value_name = "MARK", help_heading = "Reading data")]
    decimal: Option<DecimalName>,
}

#[derive(Clone, Copy, ValueEnum)]
enum DecimalName {
    Point,
    Comma,
}

impl ReadingOptions {
    pub fn options(&self) -> ReadOptions {
        let options = ReadOptions::new().encoding(self.encoding.unwrap_or_default());
        match self.decimal {
            Some(DecimalName::Point) => options.decimal(Decimal::Point),
            Some(DecimalName::Comma) => options.decimal(Decimal::Comma),
            None => options,
        }
    }
}

/// Finds out before the work, rather than after, that a file cannot be written or must not be replaced.
pub fn check_output(path: &Path, kind: OutputKind) -> tefra::Result<()> {
    let refused = |cause| tefra::Error::io(path, format_args!("cannot be written: {cause}"));
    tefra_files::check_output(path, kind).map_err(refused)
}

/// A selector that means nothing is wrong usage; a device that is not there is a failure.
pub fn device_failure(error: tefra::Error) -> Failure {
    if error.kind() == ErrorKind::Invalid { Failure::Usage(error.to_string()) } else { error.into() }
}

/// The values of `--precision`.
#[derive(Clone, Copy, ValueEnum)]
pub enum Precision {
    F32,
    Bf16,
    F16,
}

impl Precision {
    pub fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::Bf16 => DType::BF16,
            Self::F16 => DType::F16,
        }
    }
}

/// Parses a count that cannot be 0.
pub fn at_least_one(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|&count| count > 0).ok_or("expected a whole number, at least 1")
}

/// Parses a finite number above 0.
pub fn positive(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|&number: &f64| number.is_finite() && number > 0.0).ok_or("expected a positive number")
}
