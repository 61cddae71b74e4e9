//! From a recipe to a run: what all presets share.

use std::path::Path;

use serde_json::json;
use tefra::ranks::World;
use tefra::{DType, Device, Result};
use tefra_datasets::DataKind;

use super::options::Rate;
use super::training::check_precision;
use super::{FINE_TUNE, Precision, Preset, Recipe, RecipeOptions, RecipeRun, RecipeSetup, Training};
use crate::checkpoint::{ADAPTER_FILES, WeightFormat};
use crate::error::invalid;
use crate::pretrained::Pretrained;
use crate::registry;

impl Recipe {
    /// Reads the data, seeds this thread's generator, and makes a model that is sized to the data, or opens the one to
    /// fine-tune. No step runs yet.
    ///
    /// It fails if the settings leave no step to run, or the data, the model and the settings do not suit each other.
    /// If the device has a declared machine that a step would not fit, it fails before anything is allocated.
    pub fn start(&self, device: &Device) -> Result<Training<Pretrained>> {
        self.start_among(&World::alone(), device)
    }

    /// As [`Recipe::start`], for one of several ranks. They divide each batch, and the held-out data.
    pub fn start_among(&self, world: &World, device: &Device) -> Result<Training<Pretrained>> {
        let (preset, source) = self.preset()?;
        self.check(&preset)?;
        self.admit(world.ranks(), device)?;
        let base = self
            .options
            .from
            .as_ref()
            .map(|model| Pretrained::open_as(model, self.options.base.unwrap_or_default(), device))
            .transpose()?;
        tefra::seed(self.chosen_seed());
        let (options, data_format_1) = (&self.options, self.data_format_1);
        let run =
            (preset.start)(RecipeSetup { source, options, base, world, device, kind: preset.data, data_format_1 })?;
        let training = self.complete(source, run, device);
        let (batch_size, ranks) = (training.micro_batch_size(), world.ranks());
        if batch_size < ranks {
            return Err(invalid(format!(
                "the batch size is {batch_size}; expected at least {ranks}, one for each rank"
            )));
        }
        let facts: String = training.facts.iter().map(|(name, value)| format!("\n{name} = {value}")).collect();
        world.agree(&format!("comparing their settings and data{facts}"), 0).map(|_| training)
    }

    /// The preset of this name for the kind of data, or the one that the model's task asks for; and the data.
    fn preset(&self) -> Result<(Preset, &Path)> {
        // A saved run may name a recipe that this program has not registered.
        self.name().parse::<Self>().map(drop)?;
        let presets = Vec::from_iter(registry::recipes().into_iter().filter(|preset| preset.name == self.name()));
        if self.name() == FINE_TUNE && (self.options.from.is_none() || self.options.data.is_none()) {
            return Err(invalid("fine-tuning needs a model and data; name them with --from and --data"));
        }
        let takes_text = presets.iter().any(|preset| preset.data == DataKind::Text);
        let takes_tables = presets.iter().any(|preset| preset.data == DataKind::Table);
        let default = Path::new(if takes_text { "shakespeare" } else { "fashion-mini" });
        let source = self.options.data.as_deref().unwrap_or(default);
        let kind = match DataKind::of(source)? {
            // Only the ending of its name says that such a file is text.
            DataKind::Text | DataKind::Records if self.options.target.is_some() && takes_tables => DataKind::Table,
            kind => kind,
        };
        if let Some(model) = self.options.from.as_ref().filter(|_| self.name() == FINE_TUNE && kind != DataKind::Images)
            && let Some(preset) = (Pretrained::task_in(model)?.fine_tuning)(&self.options)
        {
            return Ok((preset, source));
        }
        let preset = presets.iter().rfind(|preset| preset.data == kind).ok_or_else(|| {
            let kinds = Vec::from_iter(presets.iter().map(|preset| preset.data.to_string())).join(" or ");
            invalid(format!(
                "{self} does not train on {kind}, which is what {} holds; it takes {kinds}",
                source.display()
            ))
        })?;
        Ok((*preset, source))
    }

    fn check(&self, preset: &Preset) -> Result<()> {
        let options = &self.options;
        options.check(preset.options)?;
        if options.length.and_then(|length| length.steps.or(length.epochs)) == Some(0) {
            return Err(invalid("the length of the run is 0; expected at least 1"));
        }
        options.check_adapters()?;
        if let Some(Precision::Exactly(dtype)) = options.precision {
            check_precision(dtype)?;
        }
        if let Some(dtype) = options.reduce_as.filter(|dtype| !matches!(dtype.0, DType::F32 | DType::BF16)) {
            return Err(invalid(format!("gradients are to be sent as {}; expected f32 or bf16", dtype.0)));
        }
        match options.learning_rate {
            Some(Rate(rate)) if !(rate.is_finite() && rate > 0.0) => {
                Err(invalid(format!("the learning rate is {rate}; expected a positive number")))
            }
            _ => Ok(()),
        }
    }

    fn complete(&self, source: &Path, run: RecipeRun, device: &Device) -> Training<Pretrained> {
        let RecipeRun { training, rate, unit, data, notes, checksum } = run;
        let precision = match self.options.base.unwrap_or_default() {
            WeightFormat::F32 => self.options.precision.map_or(DType::F32, |precision| precision.on(device)),
            narrow => narrow.dtype(),
        };
        let training = self.options.reduce_as.iter().fold(training, |training, dtype| training.reduce_as(dtype.0));
        let training = self.options.accumulate.into_iter().fold(training, Training::split_batches);
        let training = self.options.patience.into_iter().fold(training, Training::stop_early);
        let (has_adapters, adapter_only) =
            (self.options.lora.is_some() && training.model().layout.is_transformers, self.options.adapter_only);
        let mut training = training.in_precision(precision).saved_by(move |model, folder| {
            has_adapters.then(|| model.save_adapter(folder.join("adapter"))).transpose()?;
            if adapter_only { Ok(()) } else { model.save(folder) }
        });
        let facts = [
            ("recipe", json!(self.name())),
            ("seed", json!(self.chosen_seed())),
            ("learning_rate", json!(Rate(rate))),
            ("fine_tuning", json!(self.options.from.is_some())),
            ("no_augment", json!(self.options.no_augment)),
            ("lora", json!(self.options.lora)),
            ("lora_alpha", json!(self.options.lora_alpha)),
            ("lora_targets", json!(self.options.lora_targets)),
            ("base", json!(self.options.base.unwrap_or_default())),
            ("adapter_only", json!(adapter_only)),
            ("step_size", json!(unit.1)),
            ("data_checksum", json!(format!("{checksum:08x}"))),
        ];
        training.facts.extend(facts.map(|(name, value)| (name.into(), value)));
        training.validations.interval = self.options.validate_every.or(training.validations.interval);
        training.unit = unit;
        training.model_files = training.model().reserved_files();
        training.model_files.extend(ADAPTER_FILES.into_iter().filter(|_| training.model.layout.is_transformers));
        // A resumed run keeps the dtype that `half` meant at its start.
        let settled = self.options.precision.map(|_| precision.into());
        training.recipe =
            Some(self.anchored().with_options(RecipeOptions { precision: settled, ..Default::default() }));
        training.notes = [format!("{}: {data}", source.display())].into_iter().chain(notes).collect();
        training
    }
}

impl RecipeOptions {
    /// Refuses what means nothing without adapters, or beside a base that is not in `f32`.
    fn check_adapters(&self) -> Result<()> {
        let is_narrow = self.base.is_some_and(|base| base != WeightFormat::F32);
        let needs_lora = [
            ("--lora-alpha", self.lora_alpha.is_some()),
            ("--lora-targets", !self.lora_targets.is_empty()),
            ("--adapter-only", self.adapter_only),
            ("a --base other than f32", is_narrow),
        ];
        if let Some((option, _)) = needs_lora.iter().find(|(_, is_set)| *is_set && self.lora.is_none()) {
            return Err(invalid(format!("{option} is for training adapters; add --lora with their rank, such as 8")));
        }
        match self.precision {
            Some(Precision::Exactly(dtype)) if is_narrow && dtype != DType::BF16 => {
                Err(invalid(format!("a --base other than f32 computes in bf16, and not in {dtype}")))
            }
            _ => Ok(()),
        }
    }
}
