//! Fine-tuning an encoder to classify texts, or to give them a number.

use std::sync::Arc;

use tefra::Result;
use tefra::nn::Init;
use tefra::prelude::*;
use tefra_datasets::{DataKind, Dataset, Loader, Splits, Targets, Task, TextTable};

use super::examples::LabelledTexts;
use super::{Problem, TextClasses};
use crate::families::Inputs;
use crate::pretrained::Pretrained;
use crate::tasks::fine_tuning::{
    add_adapters, default_steps, divide, linear_adamw, linear_schedule, new_head_note, transformer_rate,
};
use crate::train::{FINE_TUNE, Metric, Preset, RecipeRun, RecipeSetup, Training, split_sizes};

const EPOCHS: usize = 5;
const BATCH_SIZE: usize = 32;

pub const FINE_TUNING: Preset = Preset {
    name: FINE_TUNE,
    data: DataKind::Table,
    options: &[
        "target",
        "task",
        "text_column",
        "test_data",
        "encoding",
        "decimal",
        "context",
        "lora",
        "lora_alpha",
        "lora_targets",
    ],
    start,
};

fn start(mut setup: RecipeSetup<'_>) -> Result<RecipeRun> {
    let RecipeSetup { options, world, device, .. } = setup;
    let mut model = setup.base.take().expect("fine-tuning has a model");
    let before = model.task_as::<TextClasses>().cloned();
    let mut task = TextClasses::with_labels(model.task(), Vec::new())?;
    options.context.into_iter().try_for_each(|tokens| task.inputs.set_max_length(tokens, model.network()))?;

    let (encoder, known) =
        (task.encoder(model.network()), before.as_ref().filter(|task| task.problem == Problem::OneLabel));
    let remembered = before.as_ref().and_then(|task| task.trained_on.as_ref()?.target.as_ref());
    let (Splits { train, test, mut notes, .. }, trained_on) =
        divide(&setup, options.target.as_ref().or(remembered), |path, reading| {
            let mut table = TextTable::open(path, reading)?;
            let targets = match (&task.labels[..], task.problem) {
                ([], _) => training_targets(&mut table, options.task, known.map_or(&[], |task| &task.labels))?,
                (_, Problem::Number) => table.targets(Some(Task::Numbers))?,
                (labels, _) => table.targets_among(labels)?,
            };
            (task.problem, task.labels) = match &targets {
                Targets::Classes(labels, _) => (Problem::OneLabel, labels.clone()),
                Targets::Numbers(_) => (Problem::Number, Vec::from_iter(table.target_name().map(String::from))),
            };
            LabelledTexts::new(&mut table, targets, &encoder, model.network()).map(|examples| (table, examples))
        })?;

    let (has_classes, outputs) = (task.problem == Problem::OneLabel, task.labels.len());
    let kind = if has_classes { format!("has {outputs} classes") } else { "is a number".into() };
    let noun = if trained_on.inputs.len() == 1 { "texts" } else { "pairs" };
    let target = trained_on.target.as_deref().unwrap_or_default();
    let data = format!("{}; the target {target:?} {kind}", split_sizes(train.len(), test.len(), noun));
    let checksum = RecipeRun::checksum(&(&task.labels, train.all.checksum(), test.all.checksum()), &[]);

    let (mean, deviation) = train.mean_and_deviation();
    task.trained_on = Some(trained_on);
    if before.is_some_and(|before| before.problem == task.problem && (!has_classes || before.labels == task.labels)) {
        model.task = Arc::new(task);
    } else {
        notes.push(new_head_note(&model, outputs));
        model.replace_head(task)?;
        model.head().and_then(nn::Linear::bias).inspect(|bias| bias.reset(Init::constant(mean)));
        model.head().filter(|_| !has_classes).inspect(|head| head.weight().reset(Init::zeros()));
    }
    add_adapters(&mut model, options)?;

    let batch_size = setup.batch_size_or(BATCH_SIZE, train.len(), noun)?;
    let steps_per_epoch = train.len().div_ceil(batch_size);
    let steps = setup.steps_or(default_steps(EPOCHS, steps_per_epoch), steps_per_epoch);
    let rate = setup.rate_or(transformer_rate(&model, options).unwrap_or(5e-5));
    let (lengths, validation) = (train.lengths(), test.test_set(mean).validation(world));
    let loader = Loader::new(train, batch_size).shuffled().grouped_by_length(lengths).shared_among(world).on(device);
    let training = if has_classes {
        Training::new(model, linear_adamw(rate, steps), loader, steps, |model, (texts, classes)| {
            model.forward_with(Inputs::tokens(&texts)).cross_entropy(&classes)
        })
        .validated_in_passes(Metric::higher("accuracy"), validation)
    } else {
        let optimizer = regression_optimizer(&model, rate, steps, deviation);
        Training::new(model, optimizer, loader, steps, move |model, (texts, numbers)| {
            let states = model.hidden_states(Inputs::tokens(&texts));
            // A half dtype would round away all but the mean.
            autocast(DType::F32, || {
                ((model.logits(&states.to_dtype(DType::F32)) - numbers) / deviation).square().mean(..)
            })
        })
        .validated_in_passes(Metric::lower("val_loss"), validation)
    };
    Ok(RecipeRun { training, rate, unit: (noun, batch_size), data, notes, checksum })
}

/// The classes are those that the model has, if the data has no others.
fn training_targets(table: &mut TextTable, task: Option<Task>, known: &[String]) -> Result<Targets> {
    Ok(match table.targets(task)? {
        Targets::Classes(labels, places) => {
            let own: Option<Vec<_>> =
                labels.iter().map(|label| known.iter().position(|other| other == label)).collect();
            match own {
                Some(own) => Targets::Classes(known.into(), places.into_iter().map(|place| own[place]).collect()),
                None => Targets::Classes(labels, places),
            }
        }
        numbers => numbers,
    })
}

/// The head gives the target in its own units, so that the saved model needs nothing after it. Adam's steps have a size of
/// their own, so with a rate that is scaled by the target's deviation, it learns as if the target were standardized.
fn regression_optimizer(model: &Pretrained, rate: f64, steps: usize, deviation: f64) -> optim::AdamW {
    let head = model.trained_head().pop().expect("the model has a head");
    let is_head = move |path: &str, _: &nn::Param| path.rsplit_once('.').is_some_and(|(layer, _)| layer == head);
    let scaled = optim::AdamW::new(linear_schedule(rate.max(1e-3) * deviation, steps)).eps(1e-8 / deviation);
    linear_adamw(rate, steps).group(is_head, scaled.weight_decay(0.0))
}
