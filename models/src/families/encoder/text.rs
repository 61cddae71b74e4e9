//! BERT and its descendants.

use std::fmt::Debug;
use std::marker::PhantomData;

use serde_json::{Map, Value};
use tefra::Result;
use tefra::prelude::*;

use super::sizes::Activation;
use super::{Layer, LayerNames, Named, Sizes, config_of_class, is_classifier, layout};
use crate::checkpoint::{Checkpoint, Config, WeightLayout};
use crate::families::decoder::{INIT_STD, embedding, linear};
use crate::families::{Family, Inputs, Model};

/// How the names start in the heads for masked tokens, the next sentence and answers' spans.
const OTHER_HEADS: [&str; 4] = ["cls.", "lm_head.", "vocab_", "qa_outputs."];

/// One family of [`Encoder`].
pub trait Variant: Debug + Send + Sync + 'static {
    const MODEL_TYPES: &[&str];
    /// How its classes' names start in `transformers`.
    const CLASS: &str;
    const TOKENIZER_CLASS: &str;
    const NAMES: Names;

    fn read(config: &Config) -> Result<Architecture>;
}

/// The paths in a family's checkpoints.
pub struct Names {
    pub prefix: &'static str,
    pub layers: &'static str,
    pub layer: LayerNames,
    pub pooler: &'static str,
    pub classifier: &'static str,
}

#[derive(Clone, Copy, Debug)]
pub struct Architecture {
    pub sizes: Sizes,
    pub vocabulary: usize,
    pub positions: usize,
    /// 0 if it has no embedding of them.
    pub token_types: usize,
    pub padding: usize,
    /// Whether padding has the position of its own id, and the other tokens count on from there.
    pub counts_from_padding: bool,
    pub pooler_activation: Activation,
    /// Before the pooler, and after it.
    pub head_dropout: [f64; 2],
}

/// A model of post-norm layers over learned positions, in which each token sees all others. Each family has its name for it,
/// such as [`Bert`](crate::Bert).
///
/// It takes a `mask`, `positions` and `token_types`. Its logits are those of a whole text, from the first token; without a
/// head, they are what one would be given.
#[derive(Debug, Module)]
pub struct Encoder<V: Variant> {
    embeddings: Embeddings,
    #[module(flatten)]
    layers: Named<Vec<Layer>>,
    #[module(flatten)]
    pooler: Option<Named<nn::Linear>>,
    #[module(flatten)]
    classifier: Option<Named<nn::Linear>>,
    head_dropout: [nn::Dropout; 2],
    #[module(skip)]
    architecture: Architecture,
    #[module(skip)]
    config: Map<String, Value>,
    variant: PhantomData<V>,
}

impl<V: Variant> Encoder<V> {
    /// In the dtype of the other weights.
    fn dense(&self, name: &'static str, outputs: usize) -> Named<nn::Linear> {
        let like = self.embeddings.position_embeddings.weight();
        let layer = linear(self.architecture.sizes.width, outputs, INIT_STD, true, &like.device());
        layer.cast_to(like.dtype()).expect("a new layer has no value to convert");
        Named(name, layer)
    }
}

impl<V: Variant> Forward for Encoder<V> {
    /// Maps ids `[batch, time]`, with no padding, to `[batch, classes]`.
    fn forward(&self, ids: &Tensor) -> Tensor {
        self.forward_with(Inputs::new(ids))
    }
}

impl<V: Variant> Model for Encoder<V> {
    fn backbone(&self, inputs: &mut Inputs<'_>) -> Tensor {
        let (ids, context) = (inputs.main(), self.context().unwrap_or(0));
        assert!(ids.rank() == 2, "an encoder of text expects ids [batch, time], but got {ids:?}");
        assert!(ids.size(1) <= context, "the model's context is {context} tokens, but it was given {}", ids.size(1));
        let Architecture { padding, counts_from_padding, .. } = self.architecture;
        let counted = counts_from_padding.then(|| {
            let is_real = ids.ne(padding).to_dtype(DType::I32);
            is_real.cumsum(1) * is_real + padding
        });
        let x = self.embeddings.forward(ids, inputs.take("positions").or(counted.as_ref()), inputs.take("token_types"));
        let mask = inputs.take("mask").map(|mask| mask.to_dtype(DType::Bool).unsqueeze(1).unsqueeze(1));
        self.layers.iter().fold(x, |x, layer| layer.forward(&x, mask.as_ref()))
    }

    fn logits(&self, hidden_states: &Tensor) -> Tensor {
        let ([before, after], activation) = (&self.head_dropout, self.architecture.pooler_activation);
        let first = hidden_states.select(-2, 0);
        let pooled = self.pooler.iter().fold(first, |x, pooler| activation(&pooler.forward(&before.forward(&x))));
        self.classifier.iter().fold(pooled, |x, classifier| classifier.forward(&after.forward(&x)))
    }

    fn head(&self) -> Option<&nn::Linear> {
        self.classifier.as_deref()
    }

    fn pooler(&self) -> Option<&nn::Linear> {
        self.pooler.as_deref()
    }

    fn new_head(&mut self, outputs: usize) -> bool {
        let pooler = self.pooler.take().unwrap_or_else(|| self.dense(V::NAMES.pooler, self.architecture.sizes.width));
        self.pooler.insert(pooler).unfreeze();
        self.classifier = Some(self.dense(V::NAMES.classifier, outputs));
        true
    }

    fn token_embedding(&self) -> Option<&nn::Embedding> {
        Some(&self.embeddings.word_embeddings)
    }

    fn context(&self) -> Option<usize> {
        let Architecture { positions, padding, counts_from_padding, .. } = self.architecture;
        Some(if counts_from_padding { positions - padding - 1 } else { positions })
    }

    fn layout(&self) -> WeightLayout {
        layout(V::NAMES.prefix)
    }

    fn config(&self) -> Value {
        let ending = if self.classifier.is_some() { "ForSequenceClassification" } else { "Model" };
        config_of_class(&self.config, &format!("{}{ending}", V::CLASS))
    }
}

impl<V: Variant> Family for Encoder<V> {
    const MODEL_TYPES: &[&str] = V::MODEL_TYPES;
    const TOKENIZER_CLASS: &str = V::TOKENIZER_CLASS;

    fn default_task(config: &Config) -> &'static str {
        if config.has_architecture("ForSequenceClassification") { "text-classes" } else { "text-embeddings" }
    }

    fn open(checkpoint: &mut Checkpoint<'_>) -> Result<Self> {
        let (architecture, device) = (V::read(checkpoint.config)?, &checkpoint.device);
        let mut model = Self {
            embeddings: Embeddings::new(&architecture, device),
            layers: Named(V::NAMES.layers, Layer::stack(&architecture.sizes, &V::NAMES.layer, device)),
            pooler: None,
            classifier: None,
            head_dropout: architecture.head_dropout.map(nn::Dropout::new),
            architecture,
            config: checkpoint.config.values.clone(),
            variant: PhantomData,
        };
        let has_own_pooler = V::NAMES.pooler.starts_with("pooler.");
        if let Ok(outputs) = checkpoint.outputs() {
            model.new_head(outputs);
        } else if has_own_pooler && checkpoint.has_tensor(V::NAMES.pooler)? {
            // It is kept for a later head, and until then has no gradient.
            model.pooler = Some(model.dense(V::NAMES.pooler, architecture.sizes.width));
            model.pooler.freeze();
        }
        let has_head = model.classifier.is_some();
        checkpoint.leave_out(|name| {
            OTHER_HEADS.iter().any(|head| name.starts_with(head))
                || !has_head && is_classifier(name)
                || !has_own_pooler && name.contains("pooler.")
        })?;
        checkpoint.rename_endings("LayerNorm.gamma", "LayerNorm.weight")?;
        checkpoint.rename_endings("LayerNorm.beta", "LayerNorm.bias")?;
        Ok(model)
    }
}

#[derive(Debug, Module)]
struct Embeddings {
    word_embeddings: nn::Embedding,
    position_embeddings: nn::Embedding,
    token_type_embeddings: Option<nn::Embedding>,
    #[module(rename = "LayerNorm")]
    norm: nn::LayerNorm,
    dropout: nn::Dropout,
}

impl Embeddings {
    fn new(architecture: &Architecture, device: &Device) -> Self {
        let Architecture { sizes, vocabulary, positions, token_types, padding, counts_from_padding, .. } =
            *architecture;
        let table = |rows, padding: Option<usize>| {
            padding.into_iter().fold(embedding(rows, sizes.width, device), nn::Embedding::padding_idx)
        };
        Self {
            word_embeddings: table(vocabulary, Some(padding)),
            position_embeddings: table(positions, counts_from_padding.then_some(padding)),
            token_type_embeddings: (token_types > 0).then(|| table(token_types, None)),
            norm: sizes.norm(device),
            dropout: nn::Dropout::new(sizes.dropout),
        }
    }

    /// A model that has under two token types takes no notice of them.
    #[tefra::scoped]
    fn forward(&self, ids: &Tensor, positions: Option<&Tensor>, types: Option<&Tensor>) -> Tensor {
        let first_rows = |table: &nn::Embedding, rows| table.weight().value().narrow(0, 0, rows);
        let mut x = self.word_embeddings.forward(ids);
        if let Some(table) = &self.token_type_embeddings {
            let types = types.filter(|_| table.weight().shape()[0] > 1);
            x += types.map_or_else(|| first_rows(table, 1), |types| table.forward(types));
        }
        let table = &self.position_embeddings;
        let x = x + positions.map_or_else(|| first_rows(table, ids.size(1)), |positions| table.forward(positions));
        self.dropout.forward(&self.norm.forward(&x))
    }
}
