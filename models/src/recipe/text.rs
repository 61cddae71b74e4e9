//! The recipes for text, with nanoGPT's optimizer and schedule.

use std::path::Path;

use tefra::Result;
use tefra::prelude::*;
use tefra::ranks::World;
use tefra_datasets::{DataKind, Loader, Splits, Text, Tokenizer};

use super::start::{Started, fingerprint, sizes};
use super::{Kind, Length, Recipe};
use crate::training::invalid;
use crate::{Baseline, Gpt, GptConfig, Llama, LlamaConfig, Lora, Metric, Network, Pretrained, Training};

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

impl Recipe {
    pub(super) fn start_on_text(
        &self,
        source: &Path,
        base: Option<Pretrained>,
        world: &World,
        device: &Device,
    ) -> Result<Started> {
        let tokenizer = match &base {
            Some(base) => Some(base.tokenizer().ok_or_else(|| self.unsuited_base(DataKind::Text))?.clone()),
            None => self.tokenizer.as_ref().map(Tokenizer::load).transpose()?,
        };
        let tokenizer = tokenizer.map(|tokenizer| tokenizer.format_1(self.data_format_1));
        let Splits { train, test, notes, .. } =
            Text::open_as(source, tokenizer.as_ref(), self.encoding.unwrap_or_default())?;
        let defaults = self.defaults();
        let longest = base.as_ref().and_then(Pretrained::context).unwrap_or(usize::MAX);
        let context = self.context.unwrap_or(defaults.context.min(longest));
        if context > longest {
            return Err(invalid(format!("the context is {context}, but the model sees at most {longest} tokens")));
        }
        let (batch_size, rate) = (self.batch_size.unwrap_or(defaults.batch_size), self.rate_or(defaults.rate));
        // An epoch is as many tokens as the text has.
        let steps_per_epoch = train.windows(context)?.len().div_ceil(batch_size);
        let steps = self.steps_or(Length::Steps(defaults.steps), steps_per_epoch);
        if test.len() < 2 {
            return Err(invalid(format!("the last tenth of {} is too short to validate on", source.display())));
        }
        let too_long = || invalid(format!("{steps} steps of {batch_size} windows are more than can be counted"));
        let windows = train.random_windows(context, steps.checked_mul(batch_size).ok_or_else(too_long)?, self.seed)?;

        let tokenizer = train.tokenizer();
        let mut model = base.unwrap_or_else(|| {
            Pretrained::for_text(self.language_model(tokenizer.len(), context, device), tokenizer.clone())
        });
        if let Some(rank) = self.lora {
            model.add_lora(&Lora::new(rank))?;
        }
        let data = format!("{}, of {} kinds", sizes(train.len(), test.len(), "tokens"), tokenizer.len());
        let of_train = fingerprint(&tokenizer.json(), bytemuck::cast_slice(train.ids()));
        let fingerprint =
            if self.data_format_1 { of_train } else { fingerprint(&of_train, bytemuck::cast_slice(test.ids())) };

        let loader = Loader::new(windows, batch_size).shared_among(world).on(device);
        let world = world.clone();
        let training = Training::new(model, optimizer(rate, steps), loader, steps, |model, (ids, next)| {
            model.forward(&ids).flatten(0, 1).cross_entropy(&next.flatten(0, 1))
        })
        .validated_in_passes(Metric::lower("val_loss"), move |model, pass| {
            pass.baseline = pass.is_whole.then(|| Baseline::of_text(test.ids()));
            Ok(model.perplexity_among(test.ids(), &world, pass)?.map(f64::ln))
        })
        .validate_every(VALIDATE_EVERY);
        Ok(Started { training, rate, unit: ("tokens", batch_size * context), data, notes, fingerprint })
    }

    fn defaults(&self) -> Defaults {
        let new = match self.name {
            Kind::GptTiny => Defaults { context: 64, batch_size: 12, steps: 2000, rate: 1e-3 },
            Kind::GptChar => Defaults { context: 256, batch_size: 64, steps: 5000, rate: 1e-3 },
            _ => Defaults { context: 256, batch_size: 4, steps: 5000, rate: 6e-4 },
        };
        match (&self.from, self.lora) {
            (None, _) => new,
            (Some(_), None) => Defaults { steps: 200, rate: 1e-4, ..new },
            (Some(_), Some(_)) => Defaults { steps: 200, rate: 1e-3, ..new },
        }
    }

    fn language_model(&self, vocabulary: usize, context: usize, device: &Device) -> Network {
        let config = match self.name {
            Kind::Llama => {
                return Llama::new(&LlamaConfig { vocabulary, context, ..LlamaConfig::smollm2_135m() }, device).into();
            }
            Kind::GptTiny => GptConfig::tiny(vocabulary),
            Kind::GptChar => GptConfig::char(vocabulary),
            _ => GptConfig::gpt2().vocabulary(vocabulary),
        };
        Gpt::new(&config.context(context), device).into()
    }
}

/// A linear rise, and a cosine to a tenth of the peak.
fn optimizer(rate: f64, steps: usize) -> optim::AdamW {
    let rising = WARM_UP.min(steps / 10);
    let schedule =
        optim::Warmup::new(rising as u64, optim::Cosine::new(rate, (steps - rising) as u64).floor(rate / 10.0));
    optim::AdamW::new(schedule)
        .betas(0.9, 0.99)
        .weight_decay(0.1)
        .decay_only(|_, param| param.rank() >= 2)
        .clip_norm(1.0)
}
