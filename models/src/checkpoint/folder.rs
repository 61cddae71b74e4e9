//! Opening and saving a model's folder.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;
use tefra::nn::{Duplicate, LayerMut, Module};
use tefra::{DType, Device, Error, Result};
use tefra_datasets::internal::replace_file;

use super::files::{Files, WEIGHTS};
use super::weights::{Weights, placeholder};
use super::{Checkpoint, Config, FORMAT_VERSION, Hub, WeightFormat, quantized};
use crate::error::invalid;
use crate::pretrained::Pretrained;
use crate::registry::{self, TaskRow};

const CONFIG: &str = "config.json";
/// The key that names a folder's task, where that is not the family's default.
const TASK_KEY: &str = "tefra_task";

impl Pretrained {
    /// Opens a folder, or `hf:owner/name` from the hub of [`Hub::from_env`]. The model is in `f32` and in eval mode.
    ///
    /// A setting that Tefra does not implement is refused by name. If the tensors do not match the settings, the error
    /// lists every one that is missing, extra or misshapen.
    pub fn open(source: impl AsRef<Path>, device: &Device) -> Result<Self> {
        Self::open_as(source, WeightFormat::F32, device)
    }

    /// As [`Pretrained::open`], with the weights in this format. Each is converted as it is read, so opening takes little more
    /// memory than the result.
    pub fn open_as(source: impl AsRef<Path>, format: WeightFormat, device: &Device) -> Result<Self> {
        Self::from_files(&Files::of(source.as_ref(), Hub::from_env)?, format, device)
    }

    /// As [`Pretrained::open`], with this hub.
    pub fn open_with(source: impl AsRef<Path>, hub: &Hub, device: &Device) -> Result<Self> {
        Self::from_files(&Files::of(source.as_ref(), || Ok(hub.clone()))?, WeightFormat::F32, device)
    }

    /// The task that a folder would open with, from its `config.json` alone.
    pub(crate) fn task_in(source: &Path) -> Result<TaskRow> {
        let config = Config::read(&Files::of(source, Hub::from_env)?.require(CONFIG)?)?;
        registry::task(&config, TASK_KEY, (registry::family(&config)?.default_task)(&config))
    }

    fn from_files(files: &Files, format: WeightFormat, device: &Device) -> Result<Self> {
        match Self::read(files, format, device) {
            Err(error) if error.kind() == tefra::ErrorKind::Invalid && files.discard_damaged() => {
                Self::read(files, format, device)
            }
            opened => opened,
        }
    }

    fn read(files: &Files, format: WeightFormat, device: &Device) -> Result<Self> {
        let config = &Config::read(&files.require(CONFIG)?)?;
        config.only(quantized::CONFIG_KEY, quantized::config())?;
        config.only("auto_map", Value::Null)?;
        config.only("pruned_heads", serde_json::json!({}))?;
        let family = registry::family(config)?;
        if config.model_type()?.starts_with("tefra-") && config.required::<u32>("format_version")? != FORMAT_VERSION {
            let advice = format_args!("this one reads {FORMAT_VERSION}, so use a newer one");
            return Err(config.unsupported("format_version", advice));
        }
        let mut checkpoint = Checkpoint {
            config,
            device: *device,
            layout: None,
            files,
            tokenizer_class: family.tokenizer_class,
            input_shape: None,
            outputs: None,
            weights: None,
        };
        let task_row = registry::task(config, TASK_KEY, (family.default_task)(config))?;
        let task = (task_row.open)(&checkpoint)?;
        (checkpoint.input_shape, checkpoint.outputs) = (task.input_shape(), task.outputs());
        let mut model = Self::from_parts((family.open)(&mut checkpoint)?, task, task_row.name);
        model.layout = checkpoint.layout.unwrap_or(model.layout);
        if model.layout.is_transformers {
            model.kept_config = config.values.clone();
        }

        model.origin = Some(files.name());

        let weights = checkpoint.weights()?;
        let loaded = match weights.metadata(quantized::NOTE_KEY).map(String::from) {
            Some(_) if format != WeightFormat::F32 => {
                Err(invalid(format!("it is quantized already, and cannot be {format}")))
            }
            Some(note) => weights.all().and_then(|tensors| model.load_quantized(&note, tensors)),
            None => model.network.cast_to(format.dtype()).and_then(|()| {
                model.layout.load(&mut *model.network, weights, |network, weight| format.pack(network, weight))
            }),
        };
        checkpoint.weights.map_or(Ok(()), Weights::finish)?;
        // `transformers` gives the prefix only to a model that has a head.
        model.layout.prefix = if model.head().is_some() { model.layout.prefix } else { "" };
        loaded.map_err(|error| {
            let can_shrink =
                error.kind() == tefra::ErrorKind::OutOfMemory && model.is_causal() && format != WeightFormat::Nf4;
            let advice = if can_shrink {
                "\nThe weights take less memory with --base bf16, int8 or nf4, or `open_as`."
            } else {
                ""
            };
            Error::new(error.kind(), format_args!("{}: {error}{advice}", files.describe()))
        })?;
        model.eval();
        Ok(model)
    }

    /// Writes `model.safetensors`, `config.json` and the task's files, such as a tokenizer's, to a folder, which is made if need be.
    ///
    /// `transformers` opens the folder of a language model, or of any model that came from it, and `timm` that of any
    /// other ResNet with the ImageNet stem. Adapters are merged into the weights that are written. Each file is
    /// replaced atomically, and the same model gives the same bytes.
    ///
    /// Only Tefra opens the folder of a quantized model, whose adapters are written as they are.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        let folder = folder.as_ref();
        if self.lora.is_none() && self.named_parameters().iter().any(|(path, _)| path.ends_with("lora.a.weight")) {
            return Err(invalid(
                "the model's adapters cannot be saved, because `Pretrained::add_lora` did not add them",
            ));
        }
        match self.is_quantized {
            true => self.quantized_state()?.save(folder.join(WEIGHTS))?,
            false => self.save_merged(&folder.join(WEIGHTS))?,
        }
        self.task.files().into_iter().try_for_each(|(name, contents)| replace_file(&folder.join(name), contents))?;
        replace_file(&folder.join(CONFIG), format!("{:#}\n", self.saved_config()).as_bytes())
    }

    /// Each layer is unpacked and merged with its adapter only as it is written.
    fn save_merged(&self, path: &Path) -> Result<()> {
        let (mut network, mut merged) = (self.network.duplicate(), BTreeMap::new());
        let mut state = network.state_dict();
        let layers = network.named_layers_mut();
        for (owner, layer) in &layers {
            let LayerMut::Linear(layer) = layer else { continue };
            let Some(weight) = layer.merged_weight() else { continue };
            let path = format!("{owner}.weight");
            if layers.iter().filter(|(_, other)| other.weight().is_tied_to(layer.weight())).count() > 1 {
                return Err(invalid(format!("an adapter cannot be merged into `{path}`, which is tied")));
            }
            for (part, _) in layer.state_dict().iter().filter(|(part, _)| *part != "bias") {
                state.remove(&format!("{owner}.{part}"));
            }
            state.insert(&path, placeholder(weight.dtype(), weight.shape(), &weight.device()));
            merged.insert(self.layout.published_name(&path), (layer, self.layout.transposes(&path, 2)));
        }
        self.layout.publish(state).save_with(path, |name| {
            let (layer, is_transposed) = merged.get(name)?;
            layer.merged_weight().map(|weight| if *is_transposed { weight.t() } else { weight })
        })
    }

    /// The files that [`Pretrained::save`] writes.
    pub(crate) fn written_files(&self) -> Vec<&'static str> {
        [WEIGHTS, CONFIG].into_iter().chain(self.task.files().into_iter().map(|(name, _)| name)).collect()
    }

    /// Those, and the others that would be taken for this model's if they were in its folder.
    pub(crate) fn reserved_files(&self) -> Vec<&'static str> {
        [&self.written_files(), self.task.optional_files()].concat()
    }

    fn saved_config(&self) -> Value {
        let mut own = self.network.config();
        self.task.write_config(self.network(), &mut own);
        let mut config = Config { path: CONFIG.into(), values: self.kept_config.clone() };
        config.values.extend(own.as_object().cloned().unwrap_or_default());
        if !registry::family(&config).is_ok_and(|family| (family.default_task)(&config) == self.task_name) {
            config.values.insert(TASK_KEY.into(), self.task_name.into());
        }
        if self.layout.is_transformers {
            // `transformers` rounds the weights to this as it loads them.
            let dtype = match self.network.last_weight().dtype() {
                DType::F16 => "float16",
                DType::BF16 => "bfloat16",
                _ => "float32",
            };
            config.values.extend(["dtype", "torch_dtype"].map(|key| (key.into(), dtype.into())));
        }
        if self.is_quantized {
            let marked = config
                .model_type()
                .ok()
                .filter(|_| self.layout.is_transformers)
                .map(|name| format!("{}{name}", quantized::TYPE_PREFIX));
            config.values.extend(marked.map(|name| ("model_type".into(), name.into())));
            config.values.insert(quantized::CONFIG_KEY.into(), quantized::config());
        }
        config.values.sort_keys();
        config.values.into()
    }
}
