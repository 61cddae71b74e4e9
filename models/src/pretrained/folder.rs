//! Opening and saving a model's folder.

use std::path::Path;

use serde_json::Value;
use tefra::nn::{Module, StateDict};
use tefra::{DType, Device, Error, Result};
use tefra_datasets::internal::replace_file;

use super::files::{Files, WEIGHTS};
use super::names::Layout;
use super::settings::Settings;
use super::{Inputs, Network, Pretrained, generation_config, language, native, quantized, vision};
use crate::Hub;

const CONFIG: &str = "config.json";
/// In the config of a model of images. One that lacks it is of format 1, or is not Tefra's.
const HELD_OUT_BY: &str = "held_out_by";

type Open = fn(&Settings, &Files, &Device) -> Result<Pretrained>;

const MODEL_TYPES: [(&str, Open); 7] = [
    ("gpt2", language::open_gpt2),
    ("llama", language::open_llama),
    ("resnet", vision::open_transformers),
    ("timm_wrapper", vision::open_timm),
    (native::MLP, native::open),
    (native::CNN, native::open),
    (native::RESNET, native::open),
];

impl Pretrained {
    /// Opens a folder, or `hf:owner/name` from the hub of [`Hub::from_env`]. The model is in `f32` and in eval mode.
    ///
    /// A setting that Tefra does not implement is refused by name. If the tensors do not match the settings, the error
    /// lists every one that is missing, extra or misshapen.
    pub fn open(source: impl AsRef<Path>, device: &Device) -> Result<Self> {
        Self::from_files(&Files::of(source.as_ref(), Hub::from_env)?, device)
    }

    /// As [`Pretrained::open`], with this hub.
    pub fn open_with(source: impl AsRef<Path>, hub: &Hub, device: &Device) -> Result<Self> {
        Self::from_files(&Files::of(source.as_ref(), || Ok(hub.clone()))?, device)
    }

    fn from_files(files: &Files, device: &Device) -> Result<Self> {
        match Self::read(files, device) {
            Err(error) if error.kind() == tefra::ErrorKind::Invalid && files.discard_damaged() => {
                Self::read(files, device)
            }
            opened => opened,
        }
    }

    fn read(files: &Files, device: &Device) -> Result<Self> {
        let config = Settings::read(&files.require(CONFIG)?)?;
        quantized::check_config(&config)?;
        config.only("auto_map", Value::Null)?;
        config.only("pruned_heads", serde_json::json!({}))?;
        let open = match (config.get("model_type"), config.get("architecture")) {
            (Some(_), _) => config.choice("model_type", &MODEL_TYPES[..])?,
            (None, Some(_)) => vision::open_timm,
            (None, None) => return Err(config.wrong("model_type", "is missing, and so is timm's `architecture`")),
        };
        let holds_out_by_position = config.choice(HELD_OUT_BY, &[("position", true), ("content", false)])?;
        Ok(Self { holds_out_by_position, ..open(&config, files, device)? }).inspect(Self::eval)
    }

    pub(super) fn loading(mut self, tensors: StateDict, files: &Files) -> Result<Self> {
        let loaded = match tensors.metadata(quantized::NOTE_KEY) {
            Some(note) => self.load_quantized(note, &tensors),
            None => self.layout.load(&self.network, tensors),
        };
        loaded.map(|()| self).map_err(|error| Error::new(error.kind(), format_args!("{}: {error}", files.describe())))
    }

    /// Remembers settings and files that mean nothing here, to give them back to the library that wrote them.
    pub(super) fn keeping(self, config: &Settings, files: &Files, companions: &[&'static str]) -> Result<Self> {
        Ok(Self { kept_settings: config.values.clone(), kept_files: files.contents(companions)?, ..self })
    }

    /// Writes `model.safetensors`, `config.json` and a tokenizer's files to a folder, which is made if need be.
    ///
    /// `transformers` opens the folder of a language model, or of a ResNet that came from it, and `timm` that of any
    /// other ResNet with the ImageNet stem. Adapters are merged into the weights that are written. Each file is
    /// replaced atomically, and the same model gives the same bytes.
    ///
    /// Only Tefra opens the folder of a quantized model, whose adapters are written as they are.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        let folder = folder.as_ref();
        let state = if self.is_quantized { self.quantized_state()? } else { self.published_state() };
        state.save(folder.join(WEIGHTS))?;

        if let Inputs::Text(tokenizer, boundaries) = &self.inputs {
            replace_file(&folder.join(language::TOKENIZER), tokenizer.json().as_bytes())?;
            // One that an earlier model left in the folder would overrule `config.json`.
            if !self.kept_files.contains_key(language::GENERATION_CONFIG) {
                let kept = self.kept_settings.iter().filter(|(key, _)| generation_config::is_key(key));
                let mut generation = Value::Object(kept.map(|(key, value)| (key.clone(), value.clone())).collect());
                language::write_boundaries(boundaries, &mut generation);
                write_json(&folder.join(language::GENERATION_CONFIG), &generation)?;
            }
        }
        self.kept_files.iter().try_for_each(|(name, contents)| replace_file(&folder.join(name), contents))?;
        let mut config = self.config();
        if self.preprocessing().is_some() {
            config[HELD_OUT_BY] = if self.holds_out_by_position { "position" } else { "content" }.into();
        }
        if self.is_quantized {
            config[quantized::CONFIG_KEY] = quantized::write_config();
        }
        write_json(&folder.join(CONFIG), &config)
    }

    /// The files that [`Pretrained::save`] writes.
    pub(crate) fn written_files(&self) -> Vec<&'static str> {
        let of_text = self.tokenizer().map(|_| [language::TOKENIZER, language::GENERATION_CONFIG]);
        [WEIGHTS, CONFIG]
            .into_iter()
            .chain(of_text.into_iter().flatten())
            .chain(self.kept_files.keys().copied())
            .collect()
    }

    /// Those, and the others that would be taken for this model's if they were in its folder.
    pub(crate) fn reserved_files(&self) -> Vec<&'static str> {
        self.written_files()
            .into_iter()
            .chain(self.tokenizer().into_iter().flat_map(|_| language::COMPANIONS))
            .collect()
    }

    fn published_state(&self) -> StateDict {
        let mut state = self.network.state_dict();
        if let Some(lora) = &self.lora {
            lora.merge(&mut state);
        }
        language::add_zero_biases(&self.network, &mut state);
        self.layout.publish(state)
    }

    fn config(&self) -> Value {
        let present = match (&self.network, &self.inputs) {
            (Network::Gpt(gpt), Inputs::Text(_, boundaries)) => language::write_gpt2(&gpt.config, boundaries),
            (Network::Llama(llama), Inputs::Text(_, boundaries)) => language::write_llama(&llama.config, boundaries),
            _ if self.layout == Layout::TransformersResNet => vision::write_transformers(self.class_names()),
            (Network::ResNet(resnet), Inputs::Images(preprocessing, labels)) => {
                let timm = vision::write_timm(&resnet.config, preprocessing, labels);
                return timm.unwrap_or_else(|| native::write(&self.network, &self.inputs));
            }
            _ => return native::write(&self.network, &self.inputs),
        };
        let mut config = self.kept_settings.clone();
        config.extend(present.as_object().into_iter().flatten().map(|(key, value)| (key.clone(), value.clone())));
        // `transformers` rounds the weights to this as it loads them.
        let dtype = match self.network.head().weight().dtype() {
            DType::F16 => "float16",
            DType::BF16 => "bfloat16",
            _ => "float32",
        };
        config.extend(["dtype", "torch_dtype"].map(|key| (key.into(), dtype.into())));
        config.sort_keys();
        config.into()
    }
}

fn write_json(path: &Path, value: &Value) -> Result<()> {
    replace_file(path, format!("{value:#}\n").as_bytes())
}
