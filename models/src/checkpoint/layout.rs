//! The names and shapes that tensors have in a checkpoint, against those that they have in a model.

use std::collections::BTreeMap;

use tefra::Result;
use tefra::nn::{Init, Module, Param, StateDict};

pub const HEAD: &str = "lm_head.weight";
/// Masks and frequencies that older versions of `transformers` saved. They follow from the settings.
const DERIVED: [&str; 3] = [".attn.bias", ".attn.masked_bias", "rotary_emb.inv_freq"];

/// How a family's checkpoints differ from its modules. The default is not at all.
#[derive(Clone, Copy, Debug)]
pub struct WeightLayout {
    /// Whether the folder is in the format of `transformers`. Its `config.json` then keeps the keys that Tefra does not
    /// read, and states the weights' dtype.
    pub is_transformers: bool,
    /// What comes before the name of every tensor but the head's. Some checkpoints leave it out.
    pub prefix: &'static str,
    /// A tensor's name in a checkpoint, from its path in the model and the prefix.
    pub rename: fn(&str, &str) -> String,
    /// Whether a checkpoint holds the matrix at this path as `[inputs, outputs]`.
    pub is_transposed: fn(&str) -> bool,
    /// Adds what the format requires and the model lacks, under the model's paths.
    pub before_saving: fn(&mut StateDict),
}

impl Default for WeightLayout {
    fn default() -> Self {
        let rename = |path: &str, prefix: &str| if path == HEAD { path.into() } else { format!("{prefix}{path}") };
        Self { is_transformers: false, prefix: "", rename, is_transposed: |_| false, before_saving: |_| {} }
    }
}

impl WeightLayout {
    /// That of `transformers` for a model whose paths are the same but for this prefix.
    pub fn transformers(prefix: &'static str) -> Self {
        Self { is_transformers: true, prefix, ..Self::default() }
    }

    fn transposes(self, path: &str, rank: usize) -> bool {
        rank == 2 && (self.is_transposed)(path)
    }

    /// A model's tensors as a checkpoint holds them.
    pub(super) fn publish(self, mut state: StateDict) -> StateDict {
        (self.before_saving)(&mut state);
        let published = state.into_iter().map(|(name, tensor)| {
            let tensor = if self.transposes(&name, tensor.rank()) { tensor.t() } else { tensor };
            ((self.rename)(&name, self.prefix), tensor)
        });
        published.collect()
    }

    /// Takes a checkpoint's tensors. Unless they match exactly, the error lists every difference by the checkpoint's names.
    pub(super) fn load(self, model: &dyn Module, tokens: Option<&Param>, checkpoint: StateDict) -> Result<()> {
        let is_derived = |name: &str| DERIVED.iter().any(|ending| name.ends_with(ending));
        let checkpoint: StateDict = checkpoint.into_iter().filter(|(name, _)| !is_derived(name)).collect();
        let has_prefix = checkpoint.iter().any(|(name, _)| name.starts_with(self.prefix));
        let prefix = if has_prefix { self.prefix } else { "" };

        // The model's own cells under the checkpoint's names, with placeholders for those that it holds transposed.
        let mut published = BTreeMap::<String, Box<dyn Module>>::new();
        let mut transposed = Vec::new();
        for (name, param) in model.named_parameters() {
            // A tied head may be left out. If it is there, it must equal the embedding; an untied one replaces this.
            if tokens.is_some_and(|tokens| tokens.is_tied_to(&param)) && checkpoint.get(HEAD).is_some() {
                published.entry(HEAD.into()).or_insert_with(|| Box::new(param.tied()));
            }
            let cell = if self.transposes(&name, param.rank()) {
                let placeholder = Param::new([param.shape()[1], param.shape()[0]], Init::zeros(), &param.device());
                transposed.push((param, placeholder.tied()));
                placeholder
            } else {
                param
            };
            published.insert((self.rename)(&name, prefix), Box::new(cell));
        }
        for (name, buffer) in model.named_buffers() {
            let name = (self.rename)(&name, prefix);
            // Older checkpoints lack the count, on which nothing depends.
            if checkpoint.get(&name).is_some() || !name.ends_with(".num_batches_tracked") {
                published.insert(name, Box::new(buffer));
            }
        }
        published.load_state_dict(&checkpoint)?;
        transposed.iter().try_for_each(|(param, placeholder)| param.assign(&placeholder.value().detach().t()))?;
        model.register_paths();
        // Converting the weights must not become part of the first step's plan.
        tefra::flush()
    }
}
