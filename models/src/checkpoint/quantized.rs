//! The files of a quantized model. Its tensors have the model's own names, and a note beside them says how each layer is
//! quantized.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tefra::nn::{Activations, Lora, Quantization, StateDict};
use tefra::prelude::*;
use tefra::{Error, Result};

use crate::error::invalid;
use crate::pretrained::Pretrained;

/// Comes before the `model_type` of a folder that `transformers` would otherwise open, taking the integers for weights.
pub const TYPE_PREFIX: &str = "tefra_int8_";
/// The key in `config.json`, and that of the note.
pub const CONFIG_KEY: &str = "quantization_config";
pub const NOTE_KEY: &str = "quantization";
const METHOD: &str = "tefra-int8";
const VERSION: u32 = 1;
const ACTIVATIONS: [(&str, Activations); 3] =
    [("dynamic", Activations::Dynamic), ("calibrated", Activations::Calibrated), ("float", Activations::Float)];

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Note {
    version: u32,
    layers: BTreeMap<String, Layer>,
    /// The rank and the alpha.
    lora: Option<(usize, f64)>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Layer {
    group: Option<usize>,
    activations: String,
    outliers: usize,
}

impl Layer {
    fn of(settings: Quantization) -> Self {
        let (name, _) = ACTIVATIONS.iter().find(|(_, known)| *known == settings.activations()).expect("all are listed");
        Self { group: settings.group(), activations: (*name).into(), outliers: settings.outliers() }
    }

    fn settings(&self) -> Result<Quantization> {
        let known = ACTIVATIONS.iter().find(|(name, _)| *name == self.activations);
        let (_, activations) = known.ok_or_else(|| damaged(format!("it has activations {:?}", self.activations)))?;
        let settings = Quantization::new().with_activations(*activations).with_outliers(self.outliers);
        Ok(self.group.map_or(settings, |group| settings.with_group(group)))
    }
}

fn damaged(because: impl std::fmt::Display) -> Error {
    invalid(format_args!("the weights' note `{NOTE_KEY}` cannot be used: {because}"))
}

/// The value of [`CONFIG_KEY`]. Any other is refused: that of another method, or of another version.
pub fn config() -> Value {
    json!({ "quant_method": METHOD, "version": VERSION })
}

impl Pretrained {
    /// What a quantized model saves. Adapters are not merged: rounding again would undo their small changes.
    pub(super) fn quantized_state(&self) -> Result<StateDict> {
        let mut note =
            Note { version: VERSION, layers: BTreeMap::new(), lora: self.lora.as_ref().map(Lora::rank_and_alpha) };
        self.network.duplicate().each_layer(&mut |name, _, layer| {
            note.layers.extend(layer.quantization().map(|settings| (name.into(), Layer::of(settings))));
            Ok(())
        })?;
        let mut state = self.network.state_dict();
        state.set_metadata(NOTE_KEY, json!(note).to_string());
        Ok(state)
    }

    /// Gives a new model the layers that a note describes, and then their tensors.
    pub(super) fn load_quantized(&mut self, note: &str, tensors: &StateDict) -> Result<()> {
        let note: Value = serde_json::from_str(note).map_err(damaged)?;
        let version = &note["version"];
        if *version != VERSION {
            return Err(damaged(format!("its version is {version}, and this Tefra reads {VERSION}; use a newer one")));
        }
        let mut note = Note::deserialize(note).map_err(damaged)?;
        self.network.remove_norms(|conv, _| {
            conv.add_bias();
            Ok(())
        })?;
        self.network.each_layer(&mut |name, _, layer| match note.layers.remove(name) {
            Some(saved) => {
                layer.expect_quantized(&saved.settings()?).map_err(|error| damaged(format!("{name}: {error}")))
            }
            None => Ok(()),
        })?;
        if let Some(name) = note.layers.keys().next() {
            return Err(damaged(format!("the model has no layer {name:?}")));
        }
        self.is_quantized = true;
        if let Some((rank, alpha)) = note.lora {
            let adapted = tensors.iter().filter_map(|(name, _)| name.strip_suffix(".lora.a.weight"));
            self.add_lora(&Lora::new(rank).alpha(alpha).targets(adapted))?;
        }
        self.network.load_state_dict(tensors)?;
        tefra::flush()
    }
}
