//! `tefra generate`.

use std::io::{self, Write};
use std::time::Instant;

use clap::Args;
use serde_json::json;
use tefra_models::Sampling;
use tefra_models::flags::at_least_one;

use crate::options::ModelOptions;
use crate::output::{Failure, Outcome, Report, counted, labelled, note};

/// Continue a text with a language model
#[derive(Args)]
#[command(after_help = "Examples:\n  tefra generate hf:openai-community/gpt2 --prompt \"The volcano\" --tokens 50\n  \
                        tefra generate runs/gpt --prompt ROMEO: --tokens 500 --top-k 20 --seed 7")]
pub struct Arguments {
    #[command(flatten)]
    model: ModelOptions,

    /// The text to continue, as it is: no chat template is applied
    #[arg(long, value_name = "T", allow_hyphen_values = true)]
    prompt: String,

    /// The most tokens to add
    #[arg(long, value_name = "N", default_value = "100", value_parser = at_least_one)]
    tokens: usize,

    /// What the logits are divided by; 0 takes the likeliest token [default: the model's, or else 0.8]
    #[arg(long, value_name = "X", value_parser = temperature)]
    temperature: Option<f64>,

    /// Draw only among the N likeliest tokens [default: the model's, or else all]
    #[arg(long, value_name = "N", value_parser = at_least_one)]
    top_k: Option<usize>,

    /// Draw only among the likeliest tokens that together have this probability [default: the model's, or else 1]
    #[arg(long, value_name = "P", value_parser = probability)]
    top_p: Option<f64>,

    /// The seed of the draws
    #[arg(long, value_name = "N", default_value = "0")]
    seed: u64,

    /// Go on past the model's token for the end of a text
    #[arg(long)]
    ignore_end: bool,
}

fn temperature(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|&number: &f64| number.is_finite() && number >= 0.0).ok_or("expected 0 or more")
}

fn probability(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|&number| number > 0.0 && number <= 1.0).ok_or("expected more than 0, and at most 1")
}

/// Without `--json`, the text goes to standard output as it comes.
pub fn run(arguments: Arguments, as_json: bool) -> Outcome {
    let Arguments { prompt, tokens, .. } = &arguments;
    let model = arguments.model.open()?;
    let sampling = arguments.temperature.into_iter().fold(model.sampling()?, Sampling::temperature);
    let sampling = arguments.top_k.into_iter().fold(sampling, Sampling::top_k);
    let sampling = arguments.top_p.into_iter().fold(sampling, Sampling::top_p);
    tefra::seed(arguments.seed);
    let generation = model.generate(prompt, *tokens, &sampling)?;
    let generation = if arguments.ignore_end { generation.ignoring_end() } else { generation };
    let prompt_ids = generation.prompt_ids().to_vec();
    if let Some(context) = model.context().filter(|&context| *tokens - 1 > context - prompt_ids.len()) {
        let full = "each time that it is full, the earlier half is forgotten";
        note(labelled("note", format_args!("the model's context is {}; {full}", counted(context, "token"))));
    }

    let show = |text: &str| if as_json { Ok(true) } else { stream(text) };
    let (mut ids, mut text, mut times) = (Vec::new(), String::new(), vec![Instant::now()]);
    let mut is_read = show(prompt)?;
    for token in generation {
        let token = token?;
        times.push(Instant::now());
        is_read = is_read && show(&token.text)?;
        ids.push(token.id);
        text += &token.text;
        if !is_read {
            break;
        }
    }
    show("\n")?;

    // The first token's time is that of reading the prompt, so it is left out of the rate unless it is the only one.
    let timed = &times[usize::from(ids.len() > 1)..];
    let rate = (timed.len() - 1) as f64 / (timed[timed.len() - 1] - timed[0]).as_secs_f64();
    let first_token = (times[1] - times[0]).as_secs_f64();
    let count = counted(ids.len(), "token");
    note(labelled("generated", format_args!("{count}: the first in {first_token:.2} s, then {rate:.1} a second")));
    let counters = model.device().counters();
    let object = json!({
        "device": model.device().to_string(),
        "prompt_ids": prompt_ids,
        "ids": ids,
        "text": text,
        "tokens_per_s": rate,
        "first_token_s": first_token,
        "plans_built": counters.plans_built,
        "pipelines_built": counters.pipelines_built,
    });
    Ok(Report::new(String::new(), object))
}

/// Writes to standard output at once, and says whether anyone still reads it.
fn stream(text: &str) -> Result<bool, Failure> {
    let mut output = io::stdout().lock();
    let text = if io::IsTerminal::is_terminal(&output) { &crate::output::plain(text) } else { text };
    match output.write_all(text.as_bytes()).and_then(|()| output.flush()) {
        Ok(()) => Ok(true),
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        Err(cause) => Err(Failure::Failed(format!("the text cannot be written: {cause}"))),
    }
}
