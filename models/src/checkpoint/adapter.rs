//! LoRA adapters in the folders that PEFT reads and writes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde_json::{Value, json};
use tefra::nn::{Duplicate, Lora, Module, StateDict};
use tefra::{Error, Result};
use tefra_datasets::internal::replace_file;

use super::files::Files;
use super::{Config, Hub};
use crate::error::invalid;
use crate::pretrained::Pretrained;

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
/// What a training run writes, from its folder.
pub const ADAPTER_FILES: [&str; 2] = ["adapter/adapter_config.json", "adapter/adapter_model.safetensors"];
/// How each of an adapter's matrices ends its path, here and in PEFT.
const MATRICES: [(&str, &str); 2] = [("lora.a.weight", "lora_A.weight"), ("lora.b.weight", "lora_B.weight")];

/// Settings that Tefra lacks, with the value at which each does nothing.
fn unimplemented() -> [(&'static str, Value); 11] {
    [
        ("peft_type", json!("LORA")),
        ("bias", json!("none")),
        ("lora_bias", json!(false)),
        ("use_dora", json!(false)),
        ("use_qalora", json!(false)),
        ("rank_pattern", json!({})),
        ("alpha_pattern", json!({})),
        ("target_parameters", json!([])),
        ("layer_replication", Value::Null),
        ("trainable_token_indices", Value::Null),
        ("alora_invocation_tokens", Value::Null),
    ]
}

impl Pretrained {
    /// Writes the adapters of [`Pretrained::add_lora`] alone, as a folder that PEFT's `PeftModel.from_pretrained` opens.
    /// A classifier's head goes with them.
    pub fn save_adapter(&self, folder: impl AsRef<Path>) -> Result<()> {
        let (rank, alpha) =
            self.lora.as_ref().ok_or_else(|| invalid("the model has no adapters to save"))?.rank_and_alpha();
        if !self.layout.is_transformers {
            return Err(invalid("only the adapters of a model that `transformers` opens are saved alone"));
        }
        let (state, layers) = (self.state_dict(), self.linear_layers());
        let (adapted, plain): (Vec<_>, Vec<_>) =
            layers.iter().partition(|(path, _)| state.get(&format!("{path}.{}", MATRICES[0].0)).is_some());
        let names = adapted.iter().flat_map(|(path, module)| matrix_names(path, module));
        let names = names.chain(self.head_names());
        let tensors: StateDict = names.filter_map(|(own, theirs)| Some((theirs, state.get(&own)?.clone()))).collect();
        let head = self.trained_head().into_iter().map(|path| path.split('.').next().unwrap_or_default().to_owned());
        let head = Some(BTreeSet::from_iter(head)).filter(|modules| !modules.is_empty());

        // A layer goes by its last name, unless another of that name has no adapter.
        let last_name = |module: &str| module.rsplit('.').next().unwrap_or_default().to_owned();
        let ambiguous = BTreeSet::from_iter(plain.iter().map(|(_, module)| last_name(module)));
        let target = |module: &String| {
            Some(last_name(module)).filter(|name| !ambiguous.contains(name)).unwrap_or(module.clone())
        };
        let config = json!({
            "peft_type": "LORA",
            "task_type": self.is_causal().then_some("CAUSAL_LM"),
            "modules_to_save": head,
            "base_model_name_or_path": self.origin,
            "r": rank,
            "lora_alpha": if alpha.fract() == 0.0 { json!(alpha as u64) } else { json!(alpha) },
            "lora_dropout": 0.0,
            "bias": "none",
            "target_modules": BTreeSet::from_iter(adapted.iter().map(|(_, module)| target(module))),
            "fan_in_fan_out": adapted.iter().any(|(path, _)| self.layout.transposes(&format!("{path}.weight"), 2)),
            "inference_mode": true,
        });
        tensors.save(folder.as_ref().join(WEIGHTS))?;
        replace_file(&folder.as_ref().join(CONFIG), format!("{config:#}\n").as_bytes())
    }

    /// Adds the LoRA adapters in a folder of PEFT's, or in `hf:owner/name`, and freezes the rest. They can be trained on, with
    /// no dropout. A setting that Tefra lacks is refused by name, and on an error nothing changes.
    pub fn load_adapter(&mut self, source: impl AsRef<Path>) -> Result<()> {
        let files = Files::of(source.as_ref(), Hub::from_env)?;
        let lora = read_config(&Config::read(&files.require(CONFIG)?)?)?;
        let path = files.require(WEIGHTS)?;
        let (mut theirs, mut own, mut targets) =
            (StateDict::load(&path, &self.device())?, StateDict::new(), BTreeSet::new());
        // Older versions of `transformers` name a layer as its checkpoint does.
        let both =
            |(layer, module): (String, String)| [(layer.clone(), self.layout.layer_names(&layer).0), (layer, module)];
        for (layer, module) in self.linear_layers().into_iter().flat_map(both) {
            for (name, tensor) in
                matrix_names(&layer, &module).filter_map(|(own, name)| Some((own, theirs.remove(&name)?)))
            {
                own.insert(name, tensor);
                targets.insert(layer.clone());
            }
        }
        own.extend(self.head_names().into_iter().filter_map(|(own, name)| Some((own, theirs.remove(&name)?))));
        let unfit = |cause: &dyn std::fmt::Display| {
            Error::invalid_file(&path, format_args!("it does not fit this model: {cause}"))
        };
        if self.head().is_none() && theirs.iter().any(|(name, _)| name.contains("classifier.")) {
            let advice =
                "an adapter has no names for its classes, so open the merged model, or call `set_classes` first";
            return Err(Error::invalid_file(
                &path,
                format_args!("it has a classifier's head, and the model has none; {advice}"),
            ));
        }
        if let Some((name, _)) = theirs.iter().next() {
            return Err(unfit(&format_args!("{name:?} belongs to none of its linear layers")));
        }
        if targets.is_empty() {
            return Err(unfit(&"it has no tensors"));
        }
        let mut adapted = self.duplicate();
        adapted.add_lora(&lora.targets(targets)).map_err(|error| unfit(&error))?;
        // Of a head, PEFT may have saved only a part.
        let is_loaded = |path: &str| path.contains(".lora.") || own.get(path).is_some();
        let matrices = adapted.named_parameters().into_iter().filter(|(path, _)| is_loaded(path));
        BTreeMap::from_iter(matrices).load_state_dict(&own).map_err(|error| unfit(&error))?;
        adapted.register_paths();
        *self = adapted;
        Ok(())
    }

    /// What the tensors of a head that is trained beside adapters are called here and in PEFT.
    fn head_names(&self) -> Vec<(String, String)> {
        let paths =
            self.trained_head().into_iter().flat_map(|layer| ["weight", "bias"].map(|part| format!("{layer}.{part}")));
        paths.map(|path| (path.clone(), format!("base_model.model.{}", self.layout.published_name(&path)))).collect()
    }

    /// Each one's path, and its name in `transformers`.
    fn linear_layers(&self) -> Vec<(String, String)> {
        let paths = self.network.duplicate().linear_paths().into_iter();
        paths.filter_map(|path| self.layout.layer_names(&path).1.map(|module| (path, module))).collect()
    }
}

/// What a layer's two matrices are called here and in PEFT.
fn matrix_names(path: &str, module: &str) -> impl Iterator<Item = (String, String)> + use<> {
    MATRICES.map(|(own, theirs)| (format!("{path}.{own}"), format!("base_model.model.{module}.{theirs}"))).into_iter()
}

/// The rank and the scale. The layers follow from the tensors.
fn read_config(config: &Config) -> Result<Lora> {
    unimplemented().into_iter().try_for_each(|(key, idle)| config.only(key, idle))?;
    let start = config.get("init_lora_weights");
    if start.and_then(Value::as_str).is_some_and(|method| !["gaussian", "eva", "orthogonal"].contains(&method)) {
        return Err(config.unsupported("init_lora_weights", "that method changes the base model's weights"));
    }
    let (rank, alpha) = (config.size("r", 8)?, config.within("lora_alpha", 8.0, 1e-9..=1e9)?);
    Ok(Lora::new(rank).alpha(if config.or("use_rslora", false)? { alpha * (rank as f64).sqrt() } else { alpha }))
}
