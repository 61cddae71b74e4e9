//! `tefra run`.

use std::path::PathBuf;

use clap::Args;
use serde_json::json;
use tefra::nn::{Module, StateDict};
use tefra::no_grad;
use tefra_files::OutputKind;
use tefra_onnx::{Dimension, OnnxModel, ValueInfo};

use crate::export::by_name;
use crate::options::{DeviceOption, check_output, is_same_file};
use crate::output::{Failure, Outcome, Report, counted, labelled, note};
use crate::profile::ProfileOptions;

/// Run an ONNX file on tensors from a file
#[derive(Args)]
#[command(after_help = "Example:\n  tefra run model.onnx --inputs batch.safetensors --out results.safetensors")]
pub struct Arguments {
    /// The ONNX file
    #[arg(value_name = "FILE")]
    model: PathBuf,
    /// A safetensors, .npz or .pt file with a tensor for each of the model's inputs, under its name
    #[arg(long, value_name = "FILE")]
    inputs: Option<PathBuf>,
    /// Write the outputs to this safetensors file
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    device: DeviceOption,
    #[command(flatten)]
    profile: ProfileOptions,
}

pub fn run(arguments: Arguments) -> Outcome {
    if arguments.out.as_ref().zip(arguments.inputs.as_ref()).is_some_and(|(out, inputs)| is_same_file(out, inputs)) {
        return Err(Failure::Usage("--out is the file of the inputs; choose another".into()));
    }
    arguments.out.iter().try_for_each(|path| check_output(path, OutputKind::Outputs))?;
    let device = arguments.device.open()?;
    let model = OnnxModel::open(&arguments.model, &device)?;
    note(labelled(
        "model",
        format_args!("{}, {}", arguments.model.display(), counted(model.parameter_count(), "parameter")),
    ));
    let inputs = arguments.inputs.map(|path| StateDict::load(path, &device)).transpose()?.unwrap_or_default();

    let session = arguments.profile.start(&device)?;
    let mut outputs = StateDict::from_iter(no_grad(|| model.run(inputs.iter()))?);
    // Only a read reports a fault, such as an index out of range.
    outputs.iter().try_for_each(|(_, tensor)| tensor.to_bytes().map(drop))?;
    let profile = session.map(|session| session.finish()).transpose()?;

    let found = |info: &ValueInfo| {
        let tensor = outputs.get(&info.name)?;
        let shape = Some(tensor.shape().iter().copied().map(Dimension::Fixed).collect());
        Some(ValueInfo { name: info.name.clone(), dtype: tensor.dtype(), shape })
    };
    let infos = Vec::from_iter(model.signature().outputs.iter().filter_map(found));
    let mut lines = Vec::from_iter(infos.iter().map(|info| labelled("output", info)));
    if let Some(path) = arguments.out {
        outputs.set_metadata("outputs_of", "tefra run");
        outputs.save(&path)?;
        lines.push(labelled("wrote", path.display()));
    }
    let mut report = Report::new(lines.join("\n"), json!({ "outputs": by_name(&infos) }));
    arguments.profile.attach(profile, &mut report);
    Ok(report)
}
