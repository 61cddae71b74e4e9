//! The recipes for text, with nanoGPT's optimizer and schedule.

use std::sync::Arc;

use tefra::Result;
use tefra::prelude::*;
use tefra_datasets::{DataKind, Loader, Splits, Text, Tokenizer};

use super::perplexity::unigram_baseline;
use super::{CausalLm, LanguageModel, checksum_of};
use crate::error::{check_context, invalid};
use crate::families::{Gpt, GptConfig, Inputs, Llama, LlamaConfig, Network};
use crate::pretrained::Pretrained;
use crate::tasks::fine_tuning::add_adapters;
use crate::train::{FINE_TUNE, Metric, Preset, RecipeOptions, RecipeRun, RecipeSetup, Training, split_sizes};

/// The steps over which the rate rises, unless that is more than a tenth of the run.
const WARM_UP: usize = 100;
const VALIDATE_EVERY: usize = 250;

/// What a recipe has unless it is told otherwise.
struct Defaults {
    context: usize,
    batch_size: usize,
    steps: usize,
    rate: f64,
}

const TINY: Defaults = Defaults { context: 64, batch_size: 12, steps: 2000, rate: 1e-3 };
const CHAR: Defaults = Defaults { context: 256, batch_size: 64, steps: 5000, rate: 1e-3 };
const LARGE: Defaults = Defaults { context: 256, batch_size: 4, steps: 5000, rate: 6e-4 };

pub const RECIPES: [Preset; 8] = [
    preset("gpt-tiny", |setup| gpt(setup, TINY, GptConfig::tiny)),
    preset("gpt-char", |setup| gpt(setup, CHAR, GptConfig::char)),
    preset("gpt2", |setup| gpt(setup, LARGE, |vocabulary| GptConfig::gpt2().vocabulary(vocabulary))),
    preset("llama", llama),
    preset(FINE_TUNE, llama),
    on_records("gpt2"),
    on_records("llama"),
    on_records(FINE_TUNE),
];

const fn preset(name: &'static str, start: fn(RecipeSetup<'_>) -> Result<RecipeRun>) -> Preset {
    let options = &["encoding", "context", "tokenizer", "lora", "lora_alpha", "lora_targets", "base", "adapter_only"];
    Preset { name, data: DataKind::Text, options, start }
}

const fn on_records(name: &'static str) -> Preset {
    let options = &["encoding", "context", "test_data", "lora", "lora_alpha", "lora_targets", "base", "adapter_only"];
    Preset { name, data: DataKind::Records, options, start: super::chats::start }
}

fn llama(setup: RecipeSetup<'_>) -> Result<RecipeRun> {
    start(setup, LARGE, |vocabulary, context, device| {
        Llama::new(&LlamaConfig::smollm2_135m().vocabulary(vocabulary).context(context), device).into()
    })
}

fn gpt(setup: RecipeSetup<'_>, defaults: Defaults, config: fn(usize) -> GptConfig) -> Result<RecipeRun> {
    start(setup, defaults, |vocabulary, context, device| Gpt::new(&config(vocabulary).context(context), device).into())
}

/// `build` makes a network with a vocabulary and a context.
fn start(
    setup: RecipeSetup<'_>,
    defaults: Defaults,
    build: impl Fn(usize, usize, &Device) -> Network,
) -> Result<RecipeRun> {
    let RecipeSetup { source, options, world, device, data_format_1, .. } = setup;
    let (tokenizer, defaults) = match setup.base_task::<CausalLm>()? {
        Some(task) => {
            let rate = if options.lora.is_some() { 1e-3 } else { 1e-4 };
            (Some(task.tokenizer.clone()), Defaults { steps: 200, rate, ..defaults })
        }
        None => (options.tokenizer.as_ref().map(Tokenizer::load).transpose()?, defaults),
    };
    let open = if data_format_1 { Text::open_format_1 } else { Text::open_as };
    let Splits { train, test, notes, .. } = open(source, tokenizer.as_ref(), options.encoding.unwrap_or_default())?;
    let longest = setup.base.as_ref().and_then(|base| base.context()).unwrap_or(usize::MAX);
    let context = options.context.unwrap_or(defaults.context.min(longest));
    check_context(context, longest)?;
    // Windows are drawn with replacement, so a step may have any number.
    let batch_size = setup.batch_size_or(defaults.batch_size, usize::MAX, "windows")?;
    let rate = setup.rate_or(defaults.rate);
    // An epoch is as many tokens as the text has.
    let steps_per_epoch = train.windows(context)?.len().div_ceil(batch_size);
    let steps = setup.steps_or(defaults.steps, steps_per_epoch);
    if test.len() < 2 {
        return Err(invalid(format!("the last tenth of {} is too short to validate on", source.display())));
    }
    let too_long = || invalid(format!("{steps} steps of {batch_size} windows are more than can be counted"));
    let count = steps.checked_mul(batch_size).ok_or_else(too_long)?;
    let windows = train.random_windows(context, count, options.seed.unwrap_or(0))?;

    let tokenizer = train.tokenizer();
    let mut model =
        setup.base.unwrap_or_else(|| Pretrained::for_text(build(tokenizer.len(), context, device), tokenizer.clone()));
    let task = model.task_as::<CausalLm>().expect("the base model's task was checked").clone();
    adapt(&mut model, CausalLm { held_out: (!data_format_1).then(|| checksum_of(&test)), ..task }, options)?;
    let data = format!("{}, of {} kinds", split_sizes(train.len(), test.len(), "tokens"), tokenizer.len());
    let of_train = RecipeRun::checksum(&tokenizer.json(), bytemuck::cast_slice(train.ids()));
    let checksum =
        if data_format_1 { of_train } else { RecipeRun::checksum(&of_train, bytemuck::cast_slice(test.ids())) };

    let loader = Loader::new(windows, batch_size).shared_among(world).on(device);
    let world = world.clone();
    let training = Training::new(model, optimizer(rate, steps), loader, steps, |model, (ids, next)| {
        model.cross_entropy(&model.hidden_states(Inputs::new(&ids)), &next)
    })
    .validated_in_passes(Metric::lower("val_loss"), move |model, pass| {
        pass.baseline = pass.is_whole.then(|| unigram_baseline(&test.ids()[1..]));
        Ok(LanguageModel::of(model.network())?.perplexity_among(test.ids(), &world, pass)?.map(f64::ln))
    })
    .validate_every(VALIDATE_EVERY);
    Ok(RecipeRun { training, rate, unit: ("tokens", batch_size * context), data, notes, checksum })
}

/// Gives a model the task that it will be saved with, and the adapters that the options ask for.
pub(super) fn adapt(model: &mut Pretrained, task: CausalLm, options: &RecipeOptions) -> Result<()> {
    model.task = Arc::new(task);
    add_adapters(model, options)
}

/// A linear rise, and a cosine to a tenth of the peak.
pub(super) fn optimizer(rate: f64, steps: usize) -> optim::AdamW {
    let rising = WARM_UP.min(steps / 10);
    let schedule =
        optim::Warmup::new(rising as u64, optim::Cosine::new(rate, (steps - rising) as u64).floor(rate / 10.0));
    optim::AdamW::new(schedule)
        .betas(0.9, 0.99)
        .weight_decay(0.1)
        .decay_only(|_, param| param.rank() >= 2)
        .clip_norm(1.0)
}
