//! `tefra eval`.

use std::path::PathBuf;

use clap::Args;
use serde_json::json;
use tefra_datasets::ReadOptions;
use tefra_models::{Part, Score};

use crate::options::{AdapterOptions, ModelOptions, ReadingOptions};
use crate::output::{Outcome, Report, counted, labelled, note};

/// Measure a model's accuracy, error or perplexity
#[derive(Args)]
#[command(after_help = "Examples:\n  tefra eval runs/cnn --data fashion-mnist\n  \
                        tefra eval hf:openai-community/gpt2 --data book.txt --held-out")]
pub struct Arguments {
    #[command(flatten)]
    model: ModelOptions,

    /// A built-in name, a folder of images, a text file, or a table or chats in CSV, JSON Lines or Parquet
    #[arg(long, value_name = "D")]
    data: PathBuf,

    /// In a table of texts or recordings, the column of labels or transcripts [default: as in training]
    #[arg(long, value_name = "COLUMN")]
    target: Option<String>,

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
    let reading = arguments.target.into_iter().fold(arguments.reading.options(), ReadOptions::target);
    let evaluation = model.evaluate_with(&arguments.data, part, reading)?;
    evaluation.notes.iter().for_each(|line| note(labelled("note", line)));
    let Score { name: key, value } = evaluation.score;
    let text = labelled(key, format_args!("{value:.4} over {}", counted(evaluation.items, evaluation.unit)));
    let mut json = json!({ "device": model.device().to_string(), key: value, "items": evaluation.items });
    let lines =
        evaluation.baseline.map(|baseline| crate::baseline::report(&baseline, key, &mut json)).unwrap_or_default();
    Ok(Report::new([vec![text], lines].concat().join("\n"), json))
}
