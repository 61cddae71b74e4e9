//! `tefra generate`.

use std::io::{self, Write};
use std::time::Instant;

use clap::Args;
use serde_json::json;
use tefra_datasets::Message;
use tefra_models::flags::{at_least_one, positive};
use tefra_models::{Pretrained, Prompt, Sampling};

use crate::options::{AdapterOptions, ModelOptions};
use crate::output::{Failure, Outcome, Report, counted, labelled, note};

/// Continue a text with a language model
#[derive(Args)]
#[command(after_help = "Examples:\n  tefra generate hf:openai-community/gpt2 --prompt \"The volcano\" --tokens 50\n  \
                        tefra generate runs/gpt --prompt ROMEO: --tokens 500 --top-k 20 --seed 7\n  \
                        tefra generate tuned --chat --prompt \"Plan my weekend\"")]
pub struct Arguments {
    #[command(flatten)]
    model: ModelOptions,

    /// The text to continue. Repeat it for several, which run as one batch
    #[arg(long, value_name = "T", required = true, allow_hyphen_values = true)]
    prompt: Vec<String>,

    /// Reply to the prompt, through the model's chat template
    #[arg(long)]
    chat: bool,

    /// The instructions that start the chat [default: the template's]
    #[arg(long, value_name = "T", requires = "chat", allow_hyphen_values = true)]
    system: Option<String>,

    #[command(flatten)]
    adapter: AdapterOptions,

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

    /// Divide the logits of tokens that have occurred by this [default: the model's, or else 1]
    #[arg(long, value_name = "X", value_parser = positive)]
    repetition_penalty: Option<f64>,

    /// End just before this text. It can be repeated
    #[arg(long, value_name = "T", allow_hyphen_values = true)]
    stop: Vec<String>,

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

impl Arguments {
    fn sampling(&self, model: &Pretrained) -> tefra::Result<Sampling> {
        let sampling = self.temperature.into_iter().fold(model.sampling()?, Sampling::temperature);
        let sampling = self.top_k.into_iter().fold(sampling, Sampling::top_k);
        let sampling = self.top_p.into_iter().fold(sampling, Sampling::top_p);
        let sampling = self.repetition_penalty.into_iter().fold(sampling, Sampling::repetition_penalty);
        Ok(self.stop.iter().fold(sampling, Sampling::stop_at))
    }

    fn prompts(&self) -> Vec<Prompt> {
        let chat = |text| Prompt::Chat(self.system.iter().map(Message::system).chain([Message::user(text)]).collect());
        self.prompt.iter().map(|text| if self.chat { chat(text) } else { Prompt::Text(text.clone()) }).collect()
    }
}

/// What follows one prompt.
#[derive(Clone, Default)]
struct Continuation {
    ids: Vec<u32>,
    text: String,
    /// When each token came, from the start.
    seconds: Vec<f64>,
}

impl Continuation {
    /// The first token's time is that of reading the prompt, so it is left out unless it is the only one.
    fn tokens_per_second(&self) -> f64 {
        match self.seconds[..] {
            [first, .., last] => (self.seconds.len() - 1) as f64 / (last - first),
            _ => 1.0 / self.seconds[0],
        }
    }
}

/// Without `--json`, the text of a single prompt goes to standard output as it comes.
pub fn run(arguments: Arguments, as_json: bool) -> Outcome {
    let (model, tokens) = (arguments.adapter.open(&arguments.model)?, arguments.tokens);
    tefra::seed(arguments.seed);
    let generation = model.generate_batch(&arguments.prompts(), tokens, &arguments.sampling(&model)?)?;
    let generation = if arguments.ignore_end { generation.ignoring_end() } else { generation };
    let prompts = generation.prompts().to_vec();
    if let Some(context) = model.context().filter(|&context| prompts.iter().any(|ids| tokens - 1 > context - ids.len()))
    {
        let full = "each time that it is full, the earlier half is forgotten";
        note(labelled("note", format_args!("the model's context is {}; {full}", counted(context, "token"))));
    }
    if !arguments.chat && !matches!(model.chat_template(), Ok(None)) {
        note(labelled("note", "the model has a chat template; add --chat to have it reply, and not continue the text"));
    }

    let is_streamed = !as_json && prompts.len() == 1;
    let show = |text: &str| if is_streamed { stream(text) } else { Ok(true) };
    let echo = |prompt: usize| if arguments.chat { "" } else { &arguments.prompt[prompt][..] };
    let (mut results, start) = (vec![Continuation::default(); prompts.len()], Instant::now());
    let mut is_read = show(echo(0))?;
    for token in generation {
        let token = token?;
        let result = &mut results[token.prompt];
        result.seconds.push(start.elapsed().as_secs_f64());
        result.ids.push(token.id);
        result.text += &token.text;
        is_read = is_read && show(&token.text)?;
        if !is_read {
            break;
        }
    }
    show("\n")?;
    for (prompt, result) in results.iter().enumerate().filter(|_| !as_json && !is_streamed) {
        stream(&format!("[{}] {}{}\n", prompt + 1, echo(prompt), result.text))?;
    }

    let count = counted(results.iter().map(|result| result.ids.len()).sum(), "token");
    let (first, rate) = (results[0].seconds[0], results.iter().map(Continuation::tokens_per_second).sum::<f64>());
    note(labelled("generated", format_args!("{count}: the first in {first:.2} s, then {rate:.1} a second")));
    let counters = model.device().counters();
    let object = |(result, prompt_ids): (&Continuation, &Vec<u32>)| {
        json!({
            "device": model.device().to_string(),
            "prompt_ids": prompt_ids,
            "ids": result.ids,
            "text": result.text,
            "tokens_per_s": result.tokens_per_second(),
            "first_token_s": result.seconds[0],
            "plans_built": counters.plans_built,
            "pipelines_built": counters.pipelines_built,
        })
    };
    let mut objects = Vec::from_iter(results.iter().zip(&prompts).map(object));
    Ok(Report::new(String::new(), if objects.len() == 1 { objects.remove(0) } else { json!({ "results": objects }) }))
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
