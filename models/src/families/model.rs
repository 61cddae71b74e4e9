//! The traits of an architecture, and a model whose architecture is chosen at run time.

use std::any::Any;
use std::fmt;

use serde_json::Value;
use tefra::Result;
use tefra::nn::{Copies, LayerMut};
use tefra::prelude::*;

use super::Inputs;
use crate::checkpoint::{Checkpoint, Config, WeightLayout};

/// A network as tasks see it: a backbone that computes hidden states, and a head that turns them into logits.
pub trait Model: Module + DuplicateModel + Any + fmt::Debug + Send + Sync {
    /// Computes the hidden states, and takes each named input that it uses. Callers want [`Model::hidden_states`].
    fn backbone(&self, inputs: &mut Inputs<'_>) -> Tensor;

    /// Maps hidden states, or a selection of them, to the outputs.
    fn logits(&self, hidden_states: &Tensor) -> Tensor;

    /// The keys of `config.json` that [`Family::open`] builds this model from, `model_type` among them.
    fn config(&self) -> Value;

    /// The last layer: the one that new classes replace, and that LoRA does not adapt.
    fn head(&self) -> Option<&nn::Linear> {
        None
    }

    /// A dense layer between an encoder's first token and its head, which LoRA does not adapt either.
    fn pooler(&self) -> Option<&nn::Linear> {
        None
    }

    /// For a family whose base checkpoints have no head: makes one with random weights, in place of any other, and says so.
    fn new_head(&mut self, _outputs: usize) -> bool {
        false
    }

    /// The embedding of the tokens. It is the only embedding that is quantized.
    fn token_embedding(&self) -> Option<&nn::Embedding> {
        None
    }

    /// For a model of sequences, the most positions that it sees at once.
    fn context(&self) -> Option<usize> {
        None
    }

    /// Whether each position sees only those before it. Such a model takes a cache.
    fn is_causal(&self) -> bool {
        false
    }

    /// How its checkpoints name and store its tensors. By default, as it does itself.
    fn layout(&self) -> WeightLayout {
        WeightLayout::default()
    }

    /// Each convolution with the batch norm after it, which quantization folds into it and removes.
    fn foldable_norms(&mut self) -> Vec<(&mut nn::Conv2d, &mut Option<nn::BatchNorm>)> {
        Vec::new()
    }

    /// What the head sees.
    ///
    /// # Panics
    /// If the model does not use one of the inputs, or the mask or the positions are misshapen.
    #[track_caller]
    fn hidden_states(&self, mut inputs: Inputs<'_>) -> Tensor {
        inputs.check_shapes();
        let states = self.backbone(&mut inputs);
        if let Some(name) = inputs.unused() {
            panic!("{} does not take the input `{name}`", std::any::type_name::<Self>());
        }
        states
    }

    /// The logits of [`Model::hidden_states`]. `forward(&x)` is short for `forward_with(Inputs::new(&x))`.
    #[track_caller]
    fn forward_with(&self, inputs: Inputs<'_>) -> Tensor {
        self.logits(&self.hidden_states(inputs))
    }
}

/// A [`Model`] that can be opened from a folder, once it is [registered](crate::register_family).
pub trait Family: Model + Sized {
    /// The values of `model_type` in `config.json` that stand for it.
    const MODEL_TYPES: &[&str];

    /// The tokenizer class that `transformers` assumes for it where `tokenizer_config.json` names none.
    const TOKENIZER_CLASS: &str = "";

    /// The name of the task of a folder that does not name one, as published ones do not.
    fn default_task(config: &Config) -> &'static str;

    /// Builds the model that a folder describes. Its weights are loaded afterwards.
    fn open(checkpoint: &mut Checkpoint<'_>) -> Result<Self>;
}

/// A [`Model`] of any family.
pub type Network = Box<dyn Model>;

impl<M: Model> From<M> for Network {
    fn from(model: M) -> Self {
        Box::new(model)
    }
}

/// [`Duplicate`] in a form that `dyn Model` can have. Every model that implements that has it.
pub trait DuplicateModel {
    fn duplicate_model(&self, copies: &mut Copies) -> Network;
}

impl<M: Model + Duplicate> DuplicateModel for M {
    fn duplicate_model(&self, copies: &mut Copies) -> Network {
        Box::new(self.duplicate_with(copies))
    }
}

impl Duplicate for Network {
    fn duplicate_with(&self, copies: &mut Copies) -> Self {
        self.duplicate_model(copies)
    }
}

impl dyn Model {
    /// The model, if it has this type.
    pub fn downcast_ref<M: Model>(&self) -> Option<&M> {
        (self as &dyn Any).downcast_ref()
    }

    /// The device that holds the weights.
    pub fn device(&self) -> Device {
        self.last_weight().device()
    }

    /// The head's weight, or without a head the last parameter.
    pub(crate) fn last_weight(&self) -> nn::Param {
        let last = || self.named_parameters().pop().expect("a model has a parameter").1;
        self.head().map_or_else(last, |head| head.weight().tied())
    }

    /// The number of logits, if it has a head.
    pub fn outputs(&self) -> Option<usize> {
        Some(self.head()?.weight().shape()[0])
    }

    /// Runs some work in eval mode and with no gradients, and leaves the mode as it was.
    pub fn infer<T>(&self, work: impl FnOnce() -> T) -> T {
        if !self.is_training() {
            return no_grad(work);
        }
        self.eval();
        let result = no_grad(work);
        self.train();
        result
    }

    pub(crate) fn linear_paths(&mut self) -> Vec<String> {
        let layers = self.named_layers_mut().into_iter().filter(|(_, layer)| matches!(layer, LayerMut::Linear(_)));
        layers.map(|(path, _)| path).collect()
    }

    /// The paths of the pooler and the head.
    pub(crate) fn head_paths(&mut self) -> Vec<String> {
        let addresses = [self.pooler(), self.head()].map(|layer| layer.map(std::ptr::from_ref));
        let is_head =
            |layer: &LayerMut<'_>| matches!(layer, LayerMut::Linear(layer) if addresses.contains(&Some(*layer)));
        self.named_layers_mut().into_iter().filter(|(_, layer)| is_head(layer)).map(|(path, _)| path).collect()
    }

    /// The head, with its path.
    pub(crate) fn head_mut(&mut self) -> Option<(String, &mut nn::Linear)> {
        let head = std::ptr::from_ref(self.head()?);
        self.named_layers_mut().into_iter().find_map(|(path, layer)| match layer {
            LayerMut::Linear(layer) if std::ptr::eq(layer, head) => Some((path, layer)),
            _ => None,
        })
    }
}

impl Forward for dyn Model {
    fn forward(&self, input: &Tensor) -> Tensor {
        self.forward_with(Inputs::new(input))
    }
}
