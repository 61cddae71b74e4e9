//! The names and shapes that tensors have in a checkpoint, against those that they have in a model.

use std::collections::BTreeMap;

use tefra::Result;
use tefra::nn::{Init, Module, Param, StateDict};

pub const HEAD: &str = "lm_head.weight";
/// Masks and frequencies that older versions of `transformers` saved. They follow from the settings.
const DERIVED: [&str; 3] = [".attn.bias", ".attn.masked_bias", "rotary_emb.inv_freq"];

/// Whose conventions a model's folder follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// Tefra's own, for a model that no other library has.
    Tefra,
    Timm,
    TransformersResNet,
    TransformersGpt2,
    TransformersLlama,
}

impl Layout {
    /// What comes before the name of every tensor but the head's. Some checkpoints leave it out.
    fn prefix(self) -> &'static str {
        match self {
            Self::Tefra | Self::Timm => "",
            Self::TransformersResNet => "resnet.",
            Self::TransformersGpt2 => "transformer.",
            Self::TransformersLlama => "model.",
        }
    }

    fn published_name(self, name: &str, prefix: &str) -> String {
        match self {
            Self::TransformersResNet => transformers_resnet_name(name, prefix),
            _ if name == HEAD => name.into(),
            _ => format!("{prefix}{name}"),
        }
    }

    /// GPT-2's checkpoints hold the matrices of its blocks as `[inputs, outputs]`.
    fn transposes(self, name: &str, rank: usize) -> bool {
        self == Self::TransformersGpt2 && name.starts_with("h.") && rank == 2
    }

    /// A model's tensors as a checkpoint holds them.
    pub fn publish(self, state: StateDict) -> StateDict {
        let published = state.into_iter().map(|(name, tensor)| {
            let tensor = if self.transposes(&name, tensor.rank()) { tensor.t() } else { tensor };
            (self.published_name(&name, self.prefix()), tensor)
        });
        published.collect()
    }

    /// Takes a checkpoint's tensors. Unless they match exactly, the error lists every difference by the checkpoint's names.
    pub fn load(self, model: &dyn Module, checkpoint: StateDict) -> Result<()> {
        let is_derived = |name: &str| DERIVED.iter().any(|ending| name.ends_with(ending));
        let checkpoint: StateDict = checkpoint.into_iter().filter(|(name, _)| !is_derived(name)).collect();
        let has_prefix = checkpoint.iter().any(|(name, _)| name.starts_with(self.prefix()));
        let prefix = if has_prefix { self.prefix() } else { "" };

        // The model's own cells under the checkpoint's names, with stand-ins for those that it holds transposed.
        let mut published = BTreeMap::<String, Box<dyn Module>>::new();
        let mut transposed = Vec::new();
        for (name, param) in model.named_parameters() {
            let cell = if self.transposes(&name, param.rank()) {
                let stand_in = Param::new([param.shape()[1], param.shape()[0]], Init::zeros(), &param.device());
                transposed.push((param, stand_in.tied()));
                stand_in
            } else {
                param
            };
            // A tied head may be left out. If it is there, it must equal the table; one that is not tied comes later.
            if matches!(&name[..], "wte.weight" | "embed_tokens.weight") && checkpoint.get(HEAD).is_some() {
                published.insert(HEAD.into(), Box::new(cell.tied()));
            }
            published.insert(self.published_name(&name, prefix), Box::new(cell));
        }
        for (name, buffer) in model.named_buffers() {
            let name = self.published_name(&name, prefix);
            // Older checkpoints lack the count, on which nothing depends.
            if checkpoint.get(&name).is_some() || !name.ends_with(".num_batches_tracked") {
                published.insert(name, Box::new(buffer));
            }
        }
        published.load_state_dict(&checkpoint)?;
        transposed.iter().try_for_each(|(param, stand_in)| param.assign(&stand_in.value().detach().t()))?;
        model.register_paths();
        // Converting the weights must not become part of the first step's plan.
        tefra::flush()
    }
}

/// `layer2.0.bn3.bias` is `encoder.stages.1.layers.0.layer.2.normalization.bias`.
fn transformers_resnet_name(name: &str, prefix: &str) -> String {
    let kind = |layer: &str| if layer.starts_with("conv") || layer == "0" { "convolution" } else { "normalization" };
    let from_zero = |counted: &str| counted.as_bytes()[counted.len() - 1] - b'1';
    match name.split('.').collect::<Vec<_>>()[..] {
        ["fc", tensor] => format!("classifier.1.{tensor}"),
        [layer, tensor] => format!("{prefix}embedder.embedder.{}.{tensor}", kind(layer)),
        [stage, block, "downsample", layer, tensor] => {
            format!("{prefix}encoder.stages.{}.layers.{block}.shortcut.{}.{tensor}", from_zero(stage), kind(layer))
        }
        [stage, block, layer, tensor] => {
            let (stage, number) = (from_zero(stage), from_zero(layer));
            format!("{prefix}encoder.stages.{stage}.layers.{block}.layer.{number}.{}.{tensor}", kind(layer))
        }
        _ => unreachable!("a ResNet has no tensor `{name}`"),
    }
}
