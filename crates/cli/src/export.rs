//! `tefra export`.

use std::path::PathBuf;

use clap::Args;
use serde_json::{Map, Value, json};
use tefra::Error;
use tefra_files::OutputKind;
use tefra_onnx::{Dimension, ValueInfo};

use crate::options::{ModelOptions, check_output};
use crate::output::{Outcome, Report, labelled};

/// Write a model as an ONNX file
#[derive(Args)]
#[command(after_help = "Examples:\n  tefra export runs/cnn --onnx cnn.onnx\n  \
                        tefra export hf:sentence-transformers/all-MiniLM-L6-v2 --onnx minilm.onnx")]
pub struct Arguments {
    #[command(flatten)]
    model: ModelOptions,
    /// The file to write. Weights of over 2 GB go into FILE.data
    #[arg(long, value_name = "FILE")]
    onnx: PathBuf,
}

pub fn run(Arguments { model, onnx: path }: Arguments) -> Outcome {
    check_output(&path, OutputKind::Onnx)?;
    let data = PathBuf::from(format!("{}.data", path.display()));
    if data.exists() && !path.exists() {
        return Err(Error::io(data, "it exists, and belongs to no earlier export; choose another name").into());
    }
    let signature = model.open()?.export_onnx(&path)?;
    let listed = |label, infos: &[ValueInfo]| Vec::from_iter(infos.iter().map(|info| labelled(label, info)));
    let lines = [
        listed("input", &signature.inputs),
        listed("output", &signature.outputs),
        vec![labelled("wrote", path.display())],
    ];
    let json = json!({ "inputs": by_name(&signature.inputs), "outputs": by_name(&signature.outputs), "file": path.to_string_lossy() });
    Ok(Report::new(lines.concat().join("\n"), json))
}

/// An object with each one's dtype and shape. A dynamic size is its name.
pub fn by_name(infos: &[ValueInfo]) -> Value {
    let size = |dimension: &Dimension| match dimension {
        Dimension::Fixed(size) => json!(size),
        Dimension::Dynamic(name) => json!(name),
    };
    let entry = |info: &ValueInfo| {
        (
            info.name.clone(),
            json!({ "dtype": info.dtype.name(), "shape": Vec::from_iter(info.shape.iter().flatten().map(size)) }),
        )
    };
    Map::from_iter(infos.iter().map(entry)).into()
}
