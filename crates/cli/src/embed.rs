//! `tefra embed`.

use std::path::PathBuf;

use clap::Args;
use tefra_models::EmbeddingVector;

use crate::options::{ModelOptions, ReadingOptions};
use crate::output::Outcome;
use crate::results::{Results, place};

/// The numbers of a vector that are shown without `--json`.
const SHOWN: usize = 4;

/// Give a vector for each text or image
#[derive(Args)]
#[command(
    after_help = "Examples:\n  tefra embed hf:sentence-transformers/all-MiniLM-L6-v2 --text \"A cat\" --text \"A kitten\"\n  \
                        tefra embed hf:facebook/dinov2-small cat.jpg dog.jpg --json > vectors.json"
)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelOptions,

    /// Image files; or for a model of texts CSV, JSON Lines, Parquet, or a text on each line
    #[arg(value_name = "INPUT", required_unless_present = "text", conflicts_with = "text")]
    inputs: Vec<PathBuf>,

    /// A text to embed. Repeat it for more
    #[arg(long, value_name = "T", allow_hyphen_values = true)]
    text: Vec<String>,

    #[command(flatten)]
    reading: ReadingOptions,
}

pub fn run(arguments: Arguments, as_json: bool) -> Outcome {
    let model = arguments.model.open()?;
    let (mut results, mut first) = (Results::new("embeddings", &model, as_json)?, None);
    let mut add = |embedding: EmbeddingVector, given: Option<&String>| {
        let heading = || given.map_or_else(|| place(&embedding.input, embedding.line), |text| format!("{text:?}"));
        let json = || serde_json::to_string(&embedding.values).expect("numbers are JSON");
        results.add(&embedding.notes, || text(&heading(), &embedding, first.as_ref()), json)?;
        first.get_or_insert(embedding);
        Ok(())
    };
    if arguments.text.is_empty() {
        model.embed_each(&arguments.inputs, arguments.reading.options(), |embedding| add(embedding, None))?;
    } else {
        let embeddings = model.embed_texts(&arguments.text)?;
        embeddings.into_iter().zip(&arguments.text).try_for_each(|(embedding, text)| add(embedding, Some(text)))?;
    }
    results.finish()
}

fn text(heading: &str, embedding: &EmbeddingVector, first: Option<&EmbeddingVector>) -> String {
    let numbers: String = embedding.values.iter().take(SHOWN).map(|value| format!("{value:7.4} ")).collect();
    let remark = match first {
        Some(first) => format!("cosine {:.3} with the first", first.similarity(embedding)),
        None => format!("{} numbers, all of which --json gives", embedding.values.len()),
    };
    format!("{heading}\n  {numbers}...  {remark}")
}
