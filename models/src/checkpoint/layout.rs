//! The names and shapes that tensors have in a checkpoint, against those that they have in a model.

use std::collections::BTreeMap;

use tefra::Result;
use tefra::nn::{Init, Mismatch, Module, Param, StateDict};

use super::weights::Weights;
use crate::error::invalid;
use crate::families::Model;

const HEAD: &str = "lm_head.weight";
/// Masks, frequencies and counts that older versions of `transformers` saved. They follow from the settings.
const DERIVED: [&str; 4] = [".attn.bias", ".attn.masked_bias", "rotary_emb.inv_freq", "embeddings.position_ids"];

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
    /// What `transformers`, and so PEFT, calls the linear layer that a checkpoint names so; `None` if it has no such layer.
    pub module_name: fn(&str) -> Option<String>,
    /// Adds what the format requires and the model lacks, under the model's paths.
    pub before_saving: fn(&mut StateDict),
}

impl Default for WeightLayout {
    fn default() -> Self {
        let rename = |path: &str, prefix: &str| if path == HEAD { path.into() } else { format!("{prefix}{path}") };
        Self {
            is_transformers: false,
            prefix: "",
            rename,
            is_transposed: |_| false,
            module_name: |name| Some(name.into()),
            before_saving: |_| {},
        }
    }
}

impl WeightLayout {
    /// That of `transformers` for a model whose paths are the same but for this prefix.
    pub fn transformers(prefix: &'static str) -> Self {
        Self { is_transformers: true, prefix, ..Self::default() }
    }

    pub(super) fn transposes(self, path: &str, rank: usize) -> bool {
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

    /// What a checkpoint calls the tensor at a path.
    pub(super) fn published_name(self, path: &str) -> String {
        (self.rename)(path, self.prefix)
    }

    /// What a checkpoint calls the layer at a path, and what `transformers` does.
    pub(crate) fn layer_names(self, path: &str) -> (String, Option<String>) {
        let stored = self.published_name(&format!("{path}.weight")).trim_end_matches(".weight").to_owned();
        let module = (self.module_name)(&stored);
        (stored, module)
    }

    /// Takes a checkpoint's tensors one at a time, and calls `loaded` with each parameter once it has its value. Unless they
    /// match exactly, the error lists every difference by the checkpoint's names.
    pub(super) fn load(
        self,
        model: &mut dyn Model,
        weights: &mut Weights,
        mut loaded: impl FnMut(&mut dyn Model, Param) -> Result<()>,
    ) -> Result<()> {
        let is_derived = |name: &str| DERIVED.iter().any(|ending| name.ends_with(ending));
        let listing: StateDict = weights.listing().into_iter().filter(|(name, _)| !is_derived(name)).collect();
        let has_prefix = listing.iter().any(|(name, _)| name.starts_with(self.prefix));
        let prefix = if has_prefix { self.prefix } else { "" };

        let mut targets = Vec::new();
        for (path, param) in model.named_parameters() {
            let mut names = vec![(self.rename)(&path, prefix)];
            // A tied head may be left out. If it is there, it must equal the embedding.
            let is_tokens = model.token_embedding().is_some_and(|tokens| tokens.weight().is_tied_to(&param));
            let is_head = model.head().is_some_and(|head| head.weight().is_tied_to(&param));
            names.extend(
                Some((self.rename)(HEAD, prefix)).filter(|head| is_tokens && is_head && listing.get(head).is_some()),
            );
            let transposed = self
                .transposes(&path, param.rank())
                .then(|| Param::new([param.shape()[1], param.shape()[0]], Init::zeros(), &param.device()));
            targets.push(Target { names, param, transposed });
        }
        // Older checkpoints lack the count, on which nothing depends.
        let buffers = model.named_buffers().into_iter().map(|(path, buffer)| ((self.rename)(&path, prefix), buffer));
        let buffers = BTreeMap::from_iter(
            buffers.filter(|(name, _)| listing.get(name).is_some() || !name.ends_with(".num_batches_tracked")),
        );

        let mut whole = BTreeMap::<String, Box<dyn Module>>::new();
        whole.extend(targets.iter().flat_map(Target::cells).map(|(name, cell)| (name, Box::new(cell) as _)));
        whole.extend(buffers.iter().map(|(name, buffer)| (name.clone(), Box::new(buffer.tied()) as _)));
        let mismatch = Mismatch::between(&whole, &listing);
        drop((whole, listing));
        if !mismatch.is_empty() {
            return Err(invalid(mismatch));
        }
        load_named(&buffers, weights)?;
        for target in targets {
            load_named(&target.cells(), weights)?;
            if let Some(transposed) = target.transposed {
                target.param.load_state_dict(&StateDict::from_iter([("", transposed.value().t())]))?;
            }
            loaded(model, target.param)?;
        }
        model.register_paths();
        // Converting the weights must not become part of the first step's plan.
        tefra::flush()
    }
}

/// A parameter, and what a checkpoint calls it.
struct Target {
    names: Vec<String>,
    param: Param,
    /// Takes the checkpoint's matrix first, if that is transposed.
    transposed: Option<Param>,
}

impl Target {
    fn cells(&self) -> BTreeMap<String, Param> {
        self.names.iter().map(|name| (name.clone(), self.transposed.as_ref().unwrap_or(&self.param).tied())).collect()
    }
}

fn load_named(cells: &BTreeMap<String, impl Module>, weights: &mut Weights) -> Result<()> {
    let mut state = StateDict::new();
    for name in cells.keys() {
        state.extend(weights.take(name)?.map(|tensor| (name, tensor)));
    }
    cells.load_state_dict(&state)
}
