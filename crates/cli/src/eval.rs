//! `tefra eval`.

use std::path::PathBuf;

use clap::Args;
use serde_json::json;
use tefra_models::{Part, Score};

use crate::options::{AdapterOptions, ModelOptions, ReadingOptions};
use crate::output::{Outcome, Report, counted, labelled, note};

/// Measure a model's accuracy or perplexity
#[derive(Args)]
#[command(after_help = "Examples:\n  tefra eval runs/cnn --data fashion-mnist\n  \
                        tefra eval hf:openai-community/gpt2 --data book.txt --held-out")]
pub struct Arguments {
    #[command(flatten)]
    model: ModelOptions,

    /// A built-in name, a folder of images, a text file, a CSV file, or chats in JSON Lines or Parquet
    #[arg(long, value_name = "D")]
    data: PathBuf,

    /// Use only the part that `train` holds out by default: of a text, the last tenth
    #[arg(long)]
    held_out: bool,

    #[command(flatten)]
    adapter: AdapterOptions,

    #[command(flatten)]
    reading: ReadingOptions,
}

pub fn run(arguments: Arguments) -> Outcome {
    let model = arguments.adapter.open(&arguments.model)?;
    let part = if arguments.held_out { Part::HeldOut } else { Part::All };
    let evaluation = model.evaluate_with(&arguments.data, part, arguments.reading.options())?;
    evaluation.notes.iter().for_each(|line| note(labelled("note", line)));
    let Score { name: key, value } = evaluation.score;
    let text = labelled(key, format_args!("{value:.4} over {}", counted(evaluation.items, evaluation.unit)));
    let mut json = json!({ "device": model.device().to_string(), key: value, "items": evaluation.items });
    let lines =
        evaluation.baseline.map(|baseline| crate::baseline::report(&baseline, key, &mut json)).unwrap_or_default();
    Ok(Report::new([vec![text], lines].concat().join("\n"), json))
}
