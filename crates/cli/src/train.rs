//! `tefra train`.

use std::path::{Path, PathBuf};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgGroup, Args};
use indicatif::HumanCount;
use serde_json::json;
use tefra::prelude::*;
use tefra::ranks::World;
use tefra_models::flags::at_least_one;
use tefra_models::{Metric, Pretrained, Recipe, RecipeOptions, SavedRun, Score, Summary, Trainer, Training};

use crate::machine_options::MachineOptions;
use crate::options::{DeviceOption, note_missing_tensor_cores};
use crate::output::{Failure, Outcome, Report, counted, labelled, note};
use crate::profile::ProfileOptions;
use crate::record::RecordOptions;

/// What shells report for a command that Ctrl-C ended.
const INTERRUPTED: u8 = 130;

const EXAMPLES: &str = "Examples:
  tefra train cnn
  tefra train resnet18 --from hf:timm/resnet18.a1_in1k --data photos --out runs/photos
  tefra train mlp --data houses.csv --target price --out runs/houses
  tefra train gpt-tiny --data poems.txt --out runs/poems
  tefra train --from hf:HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --lora 8 --out tuned
  tefra train --from hf:sentence-transformers/all-MiniLM-L6-v2 --data queries.csv --target intent --out intents
  tefra train --resume runs/poems
  mpirun -n 4 tefra train resnet18 --data fashion-mnist";

/// Train or fine-tune a model, and measure it on held-out data
#[derive(Args)]
#[command(after_help = EXAMPLES, group = ArgGroup::new("folder").args(["out", "resume"]).multiple(true))]
pub struct Arguments {
    /// The model, with the settings that train it [default with --from: fine-tune]
    #[arg(value_parser = recipe_parser(), required_unless_present_any = ["resume", "from"])]
    recipe: Option<Recipe>,

    #[command(flatten)]
    options: RecipeOptions,

    /// Write the model, checkpoints, metrics and a plot to this folder
    #[arg(long, value_name = "DIR", help_heading = "Saving")]
    out: Option<PathBuf>,

    /// Replace the run or the model that --out holds
    #[arg(long, requires = "out", conflicts_with = "resume", help_heading = "Saving")]
    overwrite: bool,

    /// Write a checkpoint every N steps [default: after each validation]
    #[arg(long, value_name = "N", value_parser = at_least_one, requires = "folder", help_heading = "Saving")]
    save_every: Option<usize>,

    /// Continue the run in this folder. No other flag need be repeated
    #[arg(long, value_name = "DIR", help_heading = "Saving")]
    resume: Option<PathBuf>,

    #[command(flatten)]
    device: DeviceOption,

    #[command(flatten)]
    machine: MachineOptions,

    #[command(flatten)]
    profile: ProfileOptions,

    #[command(flatten)]
    record: RecordOptions,
}

fn recipe_parser() -> impl TypedValueParser<Value = Recipe> {
    PossibleValuesParser::new(Recipe::names()).try_map(|name| name.parse::<Recipe>())
}

impl Arguments {
    /// The recipe before the flags change it, and the device: those of the saved run, if one is resumed.
    fn origin(&self, world: &World) -> Result<(Recipe, Device), Failure> {
        let Some(folder) = &self.resume else {
            return Ok((self.recipe.clone().unwrap_or_else(|| Recipe::new("fine-tune")), self.device.open()?));
        };
        let (saved, shown) = (SavedRun::open(folder)?, folder.display());
        let unknown = || Failure::Failed(format!("a script started the run in {shown}, and only it can resume it"));
        let recipe = saved.recipe().ok_or_else(unknown)?;
        if let Some(given) = self.recipe.as_ref().filter(|given| given.name() != recipe.name()) {
            return Err(Failure::Usage(format!("the run in {shown} is of {recipe}, and not of {given}")));
        }
        if self.out.as_ref().is_some_and(|out| out.canonicalize().ok() != folder.canonicalize().ok()) {
            let message =
                format!("a run resumes in its own folder; leave out --out, or copy {shown} and resume the copy");
            return Err(Failure::Usage(message));
        }
        // The index is that of rank 0's GPU, and each rank needs its own.
        let selector =
            saved.device().map(|saved| if world.ranks() > 1 && saved.starts_with("vulkan") { "vulkan" } else { saved });
        let device = self.device.open_or(selector)?;
        if let Some(before) = saved.device().filter(|&before| before != device.to_string()) {
            note(labelled("note", format_args!("the run began on {before}, which rounds differently")));
        }
        Ok((recipe.clone(), device))
    }
}

pub fn run(arguments: Arguments, world: &World) -> Outcome {
    arguments.record.restrict_variables();
    let (recipe, device) = arguments.origin(world)?;
    arguments.machine.declare(&device)?;
    let recipe = recipe.with_options(arguments.options);
    let training = recipe.start_among(world, &device)?;
    note_run(&recipe, &training);
    note_missing_tensor_cores(&device, training.precision());

    let trainer = Trainer::new(training).save_on_interrupt();
    let trainer = arguments.save_every.into_iter().fold(trainer, Trainer::save_every);
    let mut trainer = match (&arguments.resume, &arguments.out) {
        (Some(folder), _) => trainer.resume(folder)?,
        (None, Some(folder)) if arguments.overwrite => trainer.overwrite(folder)?,
        (None, Some(folder)) => trainer.out(folder)?,
        (None, None) => trainer,
    };
    let steps_before = trainer.training().steps_done();
    if arguments.resume.is_some() {
        note(labelled("resumed", format_args!("after step {steps_before}")));
    }

    let recorders = arguments.record.start(steps_before + 1, world)?;
    let session = if world.is_first() { arguments.profile.start(&device)? } else { None };
    let mut watched = None;
    let summary = trainer.run_then(|| watched = Some((session.map(|session| session.finish()), recorders.finish())))?;
    let (profile, recorded) = watched.expect("the trainer says when its steps have ended");

    let mut report = report(&summary, trainer.training(), arguments.resume.or(arguments.out).as_deref());
    report.json["recipe"] = json!(recipe.name());
    report.json["ranks"] = json!(world.ranks());
    report.json["seed"] = json!(recipe.chosen_seed());
    report.json["device"] = json!(device.to_string());
    report.json["precision"] = json!(trainer.training().precision().name());
    arguments.profile.attach(profile.transpose()?, &mut report);
    Ok(recorded.add_to(report))
}

fn report(summary: &Summary, training: &Training<Pretrained>, folder: Option<&Path>) -> Report {
    let &Summary { steps, interrupted, stopped_early, skipped_steps, loss, metric, best, time, unit, speed, .. } =
        summary;
    let name = training.metric().map(Metric::name).expect("every recipe validates");
    let written = |name| {
        folder.map(|folder| folder.join(name)).filter(|path| path.exists()).map(|path| path.display().to_string())
    };
    let (weights, adapter) =
        (written("model.safetensors"), written("adapter/adapter_config.json").and(written("adapter")));
    let mut json = json!({
        "steps": steps,
        "interrupted": interrupted,
        "stopped_early": stopped_early,
        "skipped_steps": skipped_steps,
        "loss": loss,
        name: metric,
        format!("best_{name}"): best.map(|(_, value)| value),
        "best_step": best.map(|(step, _)| step),
        "train_s": time.as_secs_f64(),
        format!("{unit}_per_s"): speed,
        "weights": weights,
    });
    adapter.iter().for_each(|path| json["adapter"] = json!(path));
    let speed = speed.map_or_else(String::new, |speed| format!(", at {} {unit}/s", HumanCount(speed.round() as u64)));
    let mut lines = vec![
        labelled("time", format_args!("{:.1} s{speed}", time.as_secs_f64())),
        labelled("loss", format_args!("{loss:.4} at the last step")),
    ];
    if stopped_early {
        let planned = training.steps();
        lines.push(labelled(
            "stopped",
            format_args!("after step {steps} of {planned}, as {name} had stopped improving"),
        ));
    }
    if skipped_steps > 0 {
        let skipped = counted(skipped_steps, "step");
        let why = "in which a gradient overflowed and the loss scale fell";
        lines.push(labelled("skipped", format_args!("{skipped}, {why}")));
    }
    if let Some(value) = metric {
        lines.push(labelled(name, format_args!("{value:.4} on the held-out {unit}")));
        let score = training.model().task().score(value);
        if let Some(Score { name, value }) = score {
            lines.push(labelled(name, format_args!("{value:.4}")));
            json[name] = json!(value);
        }
        let key = score.map_or(name, |score| score.name);
        lines.extend(summary.baseline.iter().flat_map(|baseline| crate::baseline::report(baseline, key, &mut json)));
    }
    if let Some((step, value)) = best.filter(|&(_, value)| Some(value) != metric) {
        let place = folder.map_or_else(String::new, |folder| format!(", in {}", folder.join("best").display()));
        lines.push(labelled("best", format_args!("{value:.4} at step {step}{place}")));
    }
    lines.extend(weights.iter().map(|path| labelled("weights", path)));
    lines.extend(adapter.iter().map(|path| labelled("adapter", path)));
    let Some(folder) = folder.filter(|_| interrupted) else { return Report::new(lines.join("\n"), json) };
    let how = format!("continue with: tefra train --resume {}", folder.display());
    lines.push(labelled("stopped", format_args!("after step {steps} of {}; {how}", training.steps())));
    Report { status: INTERRUPTED.into(), ..Report::new(lines.join("\n"), json) }
}

fn note_run(recipe: &Recipe, training: &Training<Pretrained>) {
    training.notes().iter().for_each(|line| note(labelled("data", line)));
    let parameters = training.model().named_parameters();
    let trained: usize =
        parameters.iter().filter(|(_, param)| param.is_trainable()).map(|(_, param)| param.numel()).sum();
    let all = training.model().parameter_count();
    let share = if trained < all { format!(", {} of them trained", HumanCount(trained as u64)) } else { String::new() };
    let (parameters, steps) = (counted(all, "parameter"), counted(training.steps(), "step"));
    let ranks = training.world().ranks();
    let shared = if ranks > 1 { format!(" shared among {ranks} ranks") } else { String::new() };
    let (whole, micro) = (training.batch_size(), training.micro_batch_size());
    let parts = if micro < whole { format!(" ({} x {micro}, accumulated)", whole / micro) } else { String::new() };
    let batches = format!("batches of {whole}{parts}{shared}, in {}", training.precision());
    note(labelled("model", format_args!("{recipe}: {parameters}{share}; {steps}, in {batches}")));
}
