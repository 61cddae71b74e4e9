//! `tefra quantize`.

use std::fs;
use std::path::PathBuf;

use clap::{Args, ValueEnum};
use indicatif::BinaryBytes;
use serde_json::{Value, json};
use tefra::nn::Activations;
use tefra_models::{OutputFolder, QuantizeOptions, QuantizeReport, QuantizedLayer};

use crate::options::{ModelOptions, ReadingOptions, is_same_file};
use crate::output::{Failure, Outcome, Report, labelled};

/// Write a model with 8-bit weights, which predict, generate and eval load
#[derive(Args)]
#[command(after_help = "Examples:\n  tefra quantize hf:openai-community/gpt2 --out gpt2-int8\n  \
                        tefra quantize runs/cnn --out cnn-int8 --activations calibrated --data fashion-mnist")]
pub struct Arguments {
    #[command(flatten)]
    model: ModelOptions,

    /// The folder to write
    #[arg(long, value_name = "DIR")]
    out: PathBuf,

    /// Replace the model that --out holds
    #[arg(long)]
    overwrite: bool,

    /// What layers do with their inputs
    #[arg(long, value_name = "HOW", default_value = "dynamic")]
    activations: ActivationsFlag,

    /// The inputs that share a scale, a multiple of 32 [default: 64 in a model of text or speech, and else --per-channel]
    #[arg(long, value_name = "N", value_parser = group)]
    group: Option<usize>,

    /// One scale for each output channel
    #[arg(long, conflicts_with = "group")]
    per_channel: bool,

    /// Data to calibrate on, find outliers in and measure errors on
    #[arg(long, value_name = "D", required_if_eq("activations", "calibrated"))]
    data: Option<PathBuf>,

    /// Leave the N layers with the largest errors in floating point
    #[arg(long, value_name = "N", default_value_t = 0)]
    keep_float: usize,

    #[command(flatten)]
    reading: ReadingOptions,
}

#[derive(Clone, Copy, ValueEnum)]
enum ActivationsFlag {
    /// Round them to 8 bits, with scales found as they come
    Dynamic,
    /// Round them with a fixed scale, found from --data
    Calibrated,
    /// Leave them: only the weights are quantized
    Float,
}

fn group(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|&size: &usize| size > 0 && size.is_multiple_of(32)).ok_or("expected a multiple of 32")
}

pub fn run(arguments: Arguments) -> Outcome {
    let Arguments { model, out, overwrite, activations, group, per_channel, data, keep_float, reading } = arguments;
    if is_same_file(&out, &model.model) {
        let message = "--out is the model's own folder, whose weights would be lost; name another";
        return Err(Failure::Usage(message.into()));
    }
    let mut options = QuantizeOptions::new().keep_float(keep_float).activations(match activations {
        ActivationsFlag::Dynamic => Activations::Dynamic,
        ActivationsFlag::Calibrated => Activations::Calibrated,
        ActivationsFlag::Float => Activations::Float,
    });
    if per_channel || group.is_some() {
        options = options.group(group);
    }
    let folder = OutputFolder::new(&out).overwrite(overwrite).sparing(data.iter().chain([&model.model]));
    if let Some(data) = data {
        options = options.data(data).reading(reading.options());
    }
    let mut model = model.open()?;
    folder.check(&model)?;
    let report = model.quantize(&options)?;
    folder.save(&model)?;
    let weights = out.join("model.safetensors");
    let after = fs::metadata(&weights).map_err(|cause| tefra::Error::io(&weights, cause))?.len();

    let share = 100.0 * after as f64 / report.bytes_before as f64;
    let lines = [
        layer_table(&report),
        labelled("before", format_args!("{} in f32", BinaryBytes(report.bytes_before as u64))),
        labelled("after", format_args!("{} ({share:.1}%) in {}", BinaryBytes(after), weights.display())),
    ];
    let json = json!({
        "device": model.device().to_string(),
        "bytes_before": report.bytes_before,
        "bytes_after": after,
        "error_of": measured(&report),
        "layers": report.layers.iter().map(object).collect::<Vec<_>>(),
    });
    Ok(Report::new(lines.join("\n"), json))
}

fn measured(report: &QuantizeReport) -> &'static str {
    if report.observed { "output" } else { "weight" }
}

fn layer_table(report: &QuantizeReport) -> String {
    let width = report.layers.iter().map(|layer| layer.name.len()).fold("layer".len(), usize::max);
    let line =
        |name: &str, shape: &str, error: &str, how: &str| format!("{name:<width$}  {shape:<16}  {error:>12}  {how}\n");
    let mut text = line("layer", "weight", &format!("{} error", measured(report)), "stored as");
    for layer in &report.layers {
        let shape = layer.shape.iter().map(usize::to_string).collect::<Vec<_>>().join("x");
        let how = layer.quantization.map_or_else(|| "f32".into(), |settings| format!("i8, {settings}"));
        text += &line(&layer.name, &shape, &format!("{:.2}%", 100.0 * layer.error), &how);
    }
    text
}

fn object(layer: &QuantizedLayer) -> Value {
    json!({
        "name": layer.name,
        "shape": layer.shape,
        "error": layer.error,
        "quantized": layer.quantization.is_some(),
        "group": layer.quantization.and_then(|settings| settings.group()),
        "outliers": layer.quantization.map_or(0, |settings| settings.outliers()),
    })
}
