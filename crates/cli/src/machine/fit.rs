//! `tefra machine fit`.

use std::path::PathBuf;

use clap::Args;
use serde_json::{Value, json};
use tefra::machine::{Bytes, Fit, Machine};
use tefra::trace::Trace;
use tefra_models::{LargestBatch, Recipe, RecipeOptions};

use crate::machine_options::HostOptions;
use crate::output::{Failure, Outcome, Report, labelled, note, table};

const EXAMPLES: &str = "Examples:
  tefra machine fit run.trace --machine h100
  tefra machine fit resnet18 --precision bf16 --machine h100,a100,rtx-4090
  tefra machine fit run.trace --machine h100-x8 --ranks 64";

/// Schedule a trace or a recipe for machines: whether it fits, its peak memory, and its step's time
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// A trace; or a recipe of `tefra train`, with its flags, for which the largest batch is found too
    #[arg(value_name = "TRACE|RECIPE")]
    subject: PathBuf,

    /// A file, or a name in `tefra machine list`. Several give one table
    #[arg(long, value_name = "M", required = true, value_delimiter = ',', help_heading = "Machine")]
    machine: Vec<PathBuf>,

    /// Predict the step of N ranks, each with this batch, from the links of a node such as h100-x8
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=Fit::MAX_RANKS), help_heading = "Machine")]
    ranks: Option<u64>,

    #[command(flatten)]
    host: HostOptions,

    #[command(flatten)]
    options: RecipeOptions,
}

enum Subject {
    Trace(Box<Trace>),
    Recipe(Box<Recipe>),
}

/// One machine's answer; for a recipe, with its batch size and the largest.
struct Answer {
    fit: Fit,
    batches: Option<(usize, Option<LargestBatch>)>,
}

impl Subject {
    fn new(subject: PathBuf, options: RecipeOptions) -> Result<Self, Failure> {
        let unknown = match subject.to_string_lossy().parse::<Recipe>() {
            Ok(recipe) => return Ok(Self::Recipe(recipe.with_options(options).into())),
            Err(unknown) => unknown,
        };
        if !options.is_empty() {
            let message = format!("{} is taken for a trace, to which a recipe's flags do not apply", subject.display());
            return Err(Failure::Usage(message));
        }
        if !subject.exists() {
            return Err(Failure::Failed(format!("there is no file {}, and {unknown}", subject.display())));
        }
        let trace = Trace::open(&subject)?;
        trace.summary().warnings.iter().for_each(|warning| note(format_args!("warning: {warning}")));
        Ok(Self::Trace(trace.into()))
    }

    fn ask(&self, machine: &Machine) -> tefra::Result<Answer> {
        match self {
            Self::Trace(trace) => Ok(Answer { fit: trace.fit(machine)?, batches: None }),
            Self::Recipe(recipe) => {
                let found = recipe.fit(machine)?;
                Ok(Answer { fit: found.fit, batches: Some((found.batch_size, recipe.largest_batch(machine)?)) })
            }
        }
    }
}

impl Answer {
    fn object(&self) -> Value {
        let mut object = json!(self.fit);
        if let Some((size, largest)) = &self.batches {
            object["batch_size"] = json!(size);
            object["largest_batch"] = json!(largest.as_ref().map(|largest| largest.size));
            object["batch_limit"] = json!(largest.as_ref().map(|largest| &largest.limit));
        }
        object
    }

    fn text(&self) -> String {
        let batch = match &self.batches {
            None => return self.fit.to_string().trim_end().into(),
            Some((size, None)) => format!("{size}; the machine has no capacity, so none is largest"),
            Some((size, Some(LargestBatch { size: most, limit, .. }))) => {
                format!("{size}; the largest that fits is {most}. With one more, {limit}")
            }
        };
        format!("{}\n{}", labelled("batch", batch), self.fit.to_string().trim_end())
    }

    fn row(&self) -> [String; 8] {
        let Fit { machine, fits, peak_bytes, admission, step_ms, bound, unverified, .. } = &self.fit;
        let sign = if *fits { "" } else { "-" };
        let largest =
            self.batches.as_ref().map(|(_, largest)| largest.as_ref().map_or("-".into(), |most| most.size.to_string()));
        [
            machine.clone(),
            if *fits { "yes" } else { "no" }.into(),
            Bytes(*peak_bytes).rounded(),
            admission.margin.map_or("-".into(), |margin| format!("{sign}{}", Bytes(margin.unsigned_abs()).rounded())),
            format!("{step_ms:.3}"),
            bound.to_string(),
            if unverified.is_empty() { "measured" } else { "unverified" }.into(),
            largest.unwrap_or_default(),
        ]
    }
}

fn comparison(answers: &[Answer]) -> String {
    let last = answers[0].batches.as_ref().map_or("", |_| "largest batch");
    let headings = ["machine", "fits", "peak", "margin", "step, ms", "bound by", "figures", last].map(String::from);
    let mut text = table(std::iter::once(headings).chain(answers.iter().map(Answer::row)));
    if let Some(scaling) = &answers[0].fit.scaling {
        text += &format!("\nThese are predictions for {} ranks, each with this batch.", scaling.ranks);
    }
    for Answer { fit, .. } in answers.iter().filter(|answer| !answer.fit.notices.is_empty()) {
        text += &format!("\n! {}: {}.", fit.machine, fit.notices.join("; "));
    }
    text
}

pub fn run(mut arguments: Arguments) -> Outcome {
    let sent_as = arguments.options.reduce_as.take().map(|dtype| dtype.0);
    if sent_as.is_some() && arguments.ranks.is_none() {
        return Err(Failure::Usage("--reduce-as applies only with --ranks".into()));
    }
    let machines = arguments.machine.iter().map(|name| arguments.host.load(name)).collect::<tefra::Result<Vec<_>>>()?;
    let subject = Subject::new(arguments.subject, arguments.options)?;
    let ask = |machine: &Machine| {
        let answer = subject.ask(machine)?;
        let Some(ranks) = arguments.ranks else { return Ok(answer) };
        Ok(Answer { fit: answer.fit.across(machine, ranks, sent_as.unwrap_or(tefra::DType::F32))?, ..answer })
    };
    let answers = machines.iter().map(ask).collect::<tefra::Result<Vec<_>>>()?;
    let report = match &answers[..] {
        [only] => Report::new(only.text(), only.object()),
        all => Report::new(comparison(all), json!({ "machines": all.iter().map(Answer::object).collect::<Vec<_>>() })),
    };
    Ok(report.succeeds_if(answers.iter().any(|answer| answer.fit.fits)))
}
