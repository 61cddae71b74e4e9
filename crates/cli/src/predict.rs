//! `tefra predict`.

use std::io::{BufWriter, Seek, Write};
use std::path::PathBuf;

use clap::Args;
use serde_json::{Value, json};
use tefra::Error;
use tefra_models::flags::at_least_one;
use tefra_models::{Guess, Prediction};

use crate::options::{ModelOptions, ReadingOptions};
use crate::output::{Outcome, Report, labelled, note, plain, plain_json};

/// Classify images, or predict the rows of a table
#[derive(Args)]
#[command(
    after_help = "Examples:\n  tefra predict hf:timm/resnet18.a1_in1k cat.jpg\n  tefra predict runs/prices new.csv"
)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelOptions,

    /// Image files, or for a model of a table CSV files
    #[arg(value_name = "INPUT", required = true)]
    inputs: Vec<PathBuf>,

    /// How many of the likeliest classes to show
    #[arg(long, value_name = "N", default_value = "5", value_parser = at_least_one)]
    top: usize,

    #[command(flatten)]
    reading: ReadingOptions,
}

/// The result goes through a temporary file, so that it takes no memory, and nothing is printed of one that fails.
pub fn run(arguments: Arguments, as_json: bool) -> Outcome {
    let model = arguments.model.open()?;
    let unwritable = |cause| Error::io(std::env::temp_dir(), format_args!("the result cannot be kept there: {cause}"));
    let mut spool = BufWriter::new(tempfile::tempfile().map_err(unwritable)?);
    let start = format!(r#"{{"device":{},"results":["#, json!(model.device().to_string()));
    let (mut before, between, end) = if as_json { (&start[..], ",", "]}\n") } else { ("", "\n", "\n") };
    model.predict_each(&arguments.inputs, arguments.top, arguments.reading.options(), |prediction| {
        prediction.notes.iter().for_each(|line| note(labelled("note", line)));
        let shown = if as_json { plain_json(&object(&prediction)) } else { plain(&text(&prediction)) };
        write!(spool, "{}{shown}", std::mem::replace(&mut before, between)).map_err(unwritable)
    })?;
    spool.write_all(end.as_bytes()).and_then(|()| spool.rewind()).map_err(unwritable)?;
    Ok(Report { spooled: Some(spool.into_parts().0), ..Report::new(String::new(), Value::Null) })
}

fn text(prediction: &Prediction) -> String {
    let mut text = prediction.input.display().to_string();
    text.extend(prediction.line.map(|line| format!(", line {line}")));
    text.extend(prediction.value.map(|value| format!(": {}", value as f32)));
    for Guess { class, label, probability, .. } in &prediction.top {
        // A label comes from someone else's file, and must not steer the terminal.
        let label = label.replace(char::is_control, "\u{fffd}");
        text += &format!("\n  {:5.1}%  {label} (class {class})", 100.0 * probability);
    }
    text
}

fn object(prediction: &Prediction) -> Value {
    let guess = |guess: &Guess| json!({ "class": guess.class, "label": guess.label, "probability": guess.probability });
    let top: Vec<_> = prediction.top.iter().map(guess).collect();
    let mut object = json!({ "input": prediction.input.to_string_lossy(), "top": top });
    if let Some(line) = prediction.line {
        object["line"] = line.into();
    }
    if let Some(value) = prediction.value {
        object["value"] = value.into();
    }
    object
}
