//! `tefra predict`.

use std::path::PathBuf;

use clap::Args;
use serde_json::{Value, json};
use tefra_datasets::TextInput;
use tefra_models::flags::at_least_one;
use tefra_models::{Guess, Prediction};

use crate::options::{ModelOptions, ReadingOptions};
use crate::output::{Failure, Outcome};
use crate::results::{Results, place};

/// Classify images or texts, or predict the rows of a table
#[derive(Args)]
#[command(
    after_help = "Examples:\n  tefra predict hf:timm/resnet18.a1_in1k cat.jpg\n  tefra predict runs/prices new.csv\n  \
                        tefra predict intents --text \"My card has not come\""
)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelOptions,

    /// Image files or tables; for a model of texts also JSON Lines, Parquet, or a text on each line
    #[arg(value_name = "INPUT", required_unless_present = "text", conflicts_with = "text")]
    inputs: Vec<PathBuf>,

    /// A text to classify. Repeat it for more
    #[arg(long, value_name = "T", allow_hyphen_values = true)]
    text: Vec<String>,

    /// The second text of a pair: one for each --text
    #[arg(long, value_name = "T", allow_hyphen_values = true, requires = "text")]
    pair: Vec<String>,

    /// How many of the likeliest classes to show
    #[arg(long, value_name = "N", default_value = "5", value_parser = at_least_one)]
    top: usize,

    #[command(flatten)]
    reading: ReadingOptions,
}

pub fn run(arguments: Arguments, as_json: bool) -> Outcome {
    let Arguments { model, inputs, text: texts, pair: pairs, top, reading } = arguments;
    if !pairs.is_empty() && pairs.len() != texts.len() {
        return Err(Failure::Usage(format!(
            "expected a --pair for each of {} --text, but got {}",
            texts.len(),
            pairs.len()
        )));
    }
    let model = model.open()?;
    let mut results = Results::new("results", &model, as_json)?;
    let mut add = |prediction: Prediction, given: Option<&String>| {
        let heading = || given.map_or_else(|| place(&prediction.input, prediction.line), |text| format!("{text:?}"));
        results.add(&prediction.notes, || text(heading(), &prediction), || object(given, &prediction).to_string())
    };
    if texts.is_empty() {
        model.predict_each(&inputs, top, reading.options(), |prediction| add(prediction, None))?;
    } else {
        let input = |(at, text): (usize, &String)| TextInput { text: text.clone(), pair: pairs.get(at).cloned() };
        let predictions = model.predict_texts(texts.iter().enumerate().map(input), top)?;
        predictions.into_iter().zip(&texts).try_for_each(|(prediction, text)| add(prediction, Some(text)))?;
    }
    results.finish()
}

fn text(mut text: String, prediction: &Prediction) -> String {
    text.extend(prediction.value.map(|value| format!(": {}", value as f32)));
    for Guess { class, label, probability, .. } in &prediction.top {
        // A label comes from someone else's file, and must not steer the terminal.
        let label = label.replace(char::is_control, "\u{fffd}");
        text += &format!("\n  {:5.1}%  {label} (class {class})", 100.0 * probability);
    }
    text
}

fn object(given: Option<&String>, prediction: &Prediction) -> Value {
    let guess = |guess: &Guess| json!({ "class": guess.class, "label": guess.label, "probability": guess.probability });
    let top: Vec<_> = prediction.top.iter().map(guess).collect();
    let mut object = json!({ "input": given.map_or(prediction.input.to_string_lossy(), Into::into), "top": top });
    if let Some(line) = prediction.line {
        object["line"] = line.into();
    }
    if let Some(value) = prediction.value {
        object["value"] = value.into();
    }
    object
}
