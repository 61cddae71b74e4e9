//! GPT-2 (Radford et al., 2019), with the parameter names of `transformers` and the initialization of nanoGPT.

use serde_json::{Value, json};
use tefra::Result;
use tefra::nn::StateDict;
use tefra::options::Approximate;
use tefra::prelude::*;

use super::decoder::{INIT_STD, Sequence, embedding, linear, lm_head, split_heads};
use super::{Family, Inputs, Model};
use crate::checkpoint::{Checkpoint, Config, MAX_LAYERS, WeightLayout};

/// The sizes of a [`Gpt`].
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct GptConfig {
    pub(crate) vocabulary: usize,
    pub(crate) context: usize,
    layers: usize,
    heads: usize,
    width: usize,
    /// The width inside the MLPs.
    hidden: usize,
    embedding_dropout: f64,
    attention_dropout: f64,
    residual_dropout: f64,
    bias: bool,
    eps: f64,
    exact_gelu: bool,
    tied: bool,
}

impl GptConfig {
    /// A model of these sizes, with biases and no dropout.
    ///
    /// # Panics
    /// If the heads do not divide the width.
    #[track_caller]
    pub fn new(vocabulary: usize, context: usize, layers: usize, heads: usize, width: usize) -> Self {
        assert!(heads > 0 && width.is_multiple_of(heads), "GptConfig: {heads} heads do not divide a width of {width}");
        Self {
            vocabulary,
            context,
            layers,
            heads,
            width,
            hidden: 4 * width,
            embedding_dropout: 0.0,
            attention_dropout: 0.0,
            residual_dropout: 0.0,
            bias: true,
            eps: 1e-5,
            exact_gelu: false,
            tied: true,
        }
    }

    /// `gpt-tiny`: 4 layers, 4 heads, a width of 128 and a context of 64, with no biases.
    pub fn tiny(vocabulary: usize) -> Self {
        Self::new(vocabulary, 64, 4, 4, 128).bias(false)
    }

    /// `gpt-char`: 6 layers, 6 heads, a width of 384 and a context of 256, with no biases and a dropout of 0.2.
    pub fn char(vocabulary: usize) -> Self {
        Self::new(vocabulary, 256, 6, 6, 384).bias(false).dropout(0.2)
    }

    /// The smallest GPT-2: 50,257 tokens, 12 layers, 12 heads, a width of 768 and a context of 1,024.
    pub fn gpt2() -> Self {
        Self::new(50_257, 1024, 12, 12, 768)
    }

    /// The number of distinct tokens.
    pub fn vocabulary(self, vocabulary: usize) -> Self {
        Self { vocabulary, ..self }
    }

    /// The most tokens that the model sees at once.
    pub fn context(self, context: usize) -> Self {
        Self { context, ..self }
    }

    /// The probability of dropout on the embeddings, the attention weights and each block's two outputs.
    pub fn dropout(self, probability: f64) -> Self {
        Self { embedding_dropout: probability, attention_dropout: probability, residual_dropout: probability, ..self }
    }

    /// Whether linear layers and norms have biases.
    pub fn bias(self, bias: bool) -> Self {
        Self { bias, ..self }
    }

    fn norm(&self, device: &Device) -> nn::LayerNorm {
        let norm = nn::LayerNorm::new(self.width, device).eps(self.eps);
        if self.bias { norm } else { norm.without_bias() }
    }

    /// A layer that reads the residual stream.
    fn input_projection(&self, outputs: usize, device: &Device) -> nn::Linear {
        linear(self.width, outputs, INIT_STD, self.bias, device)
    }

    /// A layer that adds to the residual stream. It starts smaller, so that the sum of them all does not grow with depth.
    fn output_projection(&self, inputs: usize, device: &Device) -> nn::Linear {
        linear(inputs, self.width, INIT_STD / (2.0 * self.layers as f64).sqrt(), self.bias, device)
    }
}

/// A language model: embeddings of tokens and positions, pre-norm transformer blocks, and a head that is tied to
/// the token embedding.
///
/// ```
/// use tefra::prelude::*;
/// use tefra_models::{Gpt, GptConfig};
///
/// let device = Device::cpu()?;
/// let model = Gpt::new(&GptConfig::tiny(65).dropout(0.1), &device);
/// let ids = Tensor::from_slice(&[7_i64, 0, 64], [1, 3], &device);
/// assert_eq!(model.forward(&ids).shape(), [1, 3, 65]);
/// # Ok::<(), tefra::Error>(())
/// ```
#[derive(Debug, Module)]
pub struct Gpt {
    wte: nn::Embedding,
    wpe: nn::Embedding,
    drop: nn::Dropout,
    #[module(rename = "h")]
    blocks: Vec<Block>,
    ln_f: nn::LayerNorm,
    lm_head: nn::Linear,
    #[module(skip)]
    config: GptConfig,
}

impl Gpt {
    /// A model with random weights.
    pub fn new(config: &GptConfig, device: &Device) -> Self {
        let wte = embedding(config.vocabulary, config.width, device);
        Self {
            wpe: embedding(config.context, config.width, device),
            drop: nn::Dropout::new(config.embedding_dropout),
            blocks: (0..config.layers).map(|_| Block::new(config, device)).collect(),
            ln_f: config.norm(device),
            lm_head: lm_head(&wte, config.tied),
            wte,
            config: config.clone(),
        }
    }
}

impl Forward for Gpt {
    /// Maps ids `[batch, time]` to the logits of each next token, `[batch, time, vocabulary]`.
    fn forward(&self, ids: &Tensor) -> Tensor {
        self.forward_with(Inputs::new(ids))
    }
}

impl Model for Gpt {
    fn backbone(&self, inputs: &mut Inputs<'_>) -> Tensor {
        let mut sequence = Sequence::take(inputs, self.blocks.len(), self.config.context);
        let positions = match sequence.positions {
            Some(positions) => self.wpe.forward(positions),
            None => self.wpe.weight().value().narrow(0, sequence.start, sequence.ids.size(1)),
        };
        let mut x = self.drop.forward(&(self.wte.forward(sequence.ids) + positions));
        for (layer, block) in self.blocks.iter().enumerate() {
            x = block.forward(&x, &mut sequence, layer);
        }
        self.ln_f.forward(&x)
    }

    fn logits(&self, hidden_states: &Tensor) -> Tensor {
        self.lm_head.forward(hidden_states)
    }

    fn head(&self) -> Option<&nn::Linear> {
        Some(&self.lm_head)
    }

    fn token_embedding(&self) -> Option<&nn::Embedding> {
        Some(&self.wte)
    }

    fn context(&self) -> Option<usize> {
        Some(self.config.context)
    }

    fn is_causal(&self) -> bool {
        true
    }

    fn layout(&self) -> WeightLayout {
        WeightLayout {
            // `transformers` makes the blocks' layers `Conv1D`s, whose weights are `[inputs, outputs]`.
            is_transposed: |path| path.starts_with("h."),
            before_saving: add_zero_biases,
            ..WeightLayout::transformers("transformer.")
        }
    }

    fn config(&self) -> Value {
        let sizes = &self.config;
        json!({
            "model_type": "gpt2",
            "architectures": ["GPT2LMHeadModel"],
            "vocab_size": sizes.vocabulary,
            "n_positions": sizes.context,
            "n_layer": sizes.layers,
            "n_head": sizes.heads,
            "n_embd": sizes.width,
            "n_inner": sizes.hidden,
            "embd_pdrop": sizes.embedding_dropout,
            "attn_pdrop": sizes.attention_dropout,
            "resid_pdrop": sizes.residual_dropout,
            "bias": sizes.bias,
            "layer_norm_epsilon": sizes.eps,
            "activation_function": if sizes.exact_gelu { "gelu" } else { "gelu_new" },
            "tie_word_embeddings": sizes.tied,
        })
    }
}

impl Family for Gpt {
    const MODEL_TYPES: &[&str] = &["gpt2"];
    const TOKENIZER_CLASS: &str = "GPT2Tokenizer";

    fn default_task(_: &Config) -> &'static str {
        "causal-lm"
    }

    fn open(checkpoint: &mut Checkpoint<'_>) -> Result<Self> {
        let mut config = read_config(checkpoint.config)?;
        config.tied = config.tied && !checkpoint.has_untied_head("wte.weight")?;
        // A model with no biases is saved with zeros in their place, which `transformers` may since have trained.
        if !checkpoint.config.or("bias", true)? {
            let tensors = checkpoint.tensors()?;
            let biases = tensors.iter().filter(|(name, _)| name.ends_with(".bias"));
            let (names, are_set): (Vec<_>, Vec<_>) =
                biases.map(|(name, bias)| (name.to_owned(), bias.ne(0).any(..))).unzip();
            config.bias =
                are_set.iter().try_fold(false, |any, is_set| is_set.item().map(|is_set: bool| any | is_set))?;
            if !config.bias {
                names.iter().for_each(|name| drop(tensors.remove(name)));
            }
        }
        Ok(Self::new(&config, &checkpoint.device))
    }
}

fn read_config(config: &Config) -> Result<GptConfig> {
    config.only("architectures", ["GPT2LMHeadModel"])?;
    config.only("scale_attn_weights", true)?;
    config.only("scale_attn_by_inverse_layer_idx", false)?;
    config.only("add_cross_attention", false)?;
    config.only("is_causal", true)?;
    // `transformers` also takes the names that its other models use, and lets them win.
    let key = |usual, own| if config.get(usual).is_some() { usual } else { own };
    let (width_key, heads_key) = (key("hidden_size", "n_embd"), key("num_attention_heads", "n_head"));
    let (width, heads) = (config.size(width_key, 768)?, config.size(heads_key, 12)?);
    if !width.is_multiple_of(heads) {
        return Err(config.wrong(heads_key, format_args!("is {heads}, which does not divide `{width_key}`, {width}")));
    }
    let dropout = |key| config.within(key, 0.1, 0.0..=1.0);
    let activations = [("gelu_new", false), ("gelu_pytorch_tanh", false), ("gelu_fast", false), ("gelu", true)];
    Ok(GptConfig {
        vocabulary: config.size("vocab_size", 50_257)?,
        context: config.size(key("max_position_embeddings", "n_positions"), 1024)?,
        layers: config.within(key("num_hidden_layers", "n_layer"), 12, 1..=MAX_LAYERS)?,
        heads,
        width,
        hidden: config.size("n_inner", 4 * width)?,
        embedding_dropout: dropout("embd_pdrop")?,
        attention_dropout: dropout("attn_pdrop")?,
        residual_dropout: dropout("resid_pdrop")?,
        bias: true,
        eps: config.within("layer_norm_epsilon", 1e-5, 0.0..=1.0)?,
        exact_gelu: config.choice("activation_function", &activations)?,
        tied: config.or("tie_word_embeddings", true)?,
    })
}

/// `transformers` has no GPT-2 without biases, so such a model's checkpoint gets zeros.
fn add_zero_biases(state: &mut StateDict) {
    let layers = state.iter().filter(|(name, _)| name.starts_with("h.") || name.starts_with("ln_f."));
    let zeros = layers.filter_map(|(name, weight)| {
        let bias = Some(format!("{}.bias", name.strip_suffix(".weight")?)).filter(|bias| state.get(bias).is_none())?;
        Some((bias, Tensor::zeros(weight.size(0), &weight.device()).to_dtype(weight.dtype())))
    });
    state.extend(zeros.collect::<Vec<_>>());
}

#[derive(Debug, Module)]
struct Block {
    ln_1: nn::LayerNorm,
    attn: SelfAttention,
    ln_2: nn::LayerNorm,
    mlp: GptMlp,
}

impl Block {
    fn new(config: &GptConfig, device: &Device) -> Self {
        Self {
            ln_1: config.norm(device),
            attn: SelfAttention {
                c_attn: config.input_projection(3 * config.width, device),
                attn_dropout: nn::Dropout::new(config.attention_dropout),
                c_proj: config.output_projection(config.width, device),
                resid_dropout: nn::Dropout::new(config.residual_dropout),
                heads: config.heads,
            },
            ln_2: config.norm(device),
            mlp: GptMlp {
                c_fc: config.input_projection(config.hidden, device),
                c_proj: config.output_projection(config.hidden, device),
                dropout: nn::Dropout::new(config.residual_dropout),
                exact_gelu: config.exact_gelu,
            },
        }
    }

    #[tefra::scoped]
    fn forward(&self, x: &Tensor, sequence: &mut Sequence<'_>, layer: usize) -> Tensor {
        let x = x + self.attn.forward(&self.ln_1.forward(x), sequence, layer);
        &x + self.mlp.forward(&self.ln_2.forward(&x))
    }
}

#[derive(Debug, Module)]
struct SelfAttention {
    c_attn: nn::Linear,
    attn_dropout: nn::Dropout,
    c_proj: nn::Linear,
    resid_dropout: nn::Dropout,
    #[module(skip)]
    heads: usize,
}

impl SelfAttention {
    #[tefra::scoped]
    fn forward(&self, x: &Tensor, sequence: &mut Sequence<'_>, layer: usize) -> Tensor {
        let parts = self.c_attn.forward(x).chunk(3, -1);
        let qkv = [0, 1, 2].map(|part| split_heads(&parts[part], self.heads));
        let mixed = sequence.attend(layer, qkv, &self.attn_dropout);
        self.resid_dropout.forward(&self.c_proj.forward(&mixed))
    }
}

#[derive(Debug, Module)]
struct GptMlp {
    c_fc: nn::Linear,
    c_proj: nn::Linear,
    dropout: nn::Dropout,
    #[module(skip)]
    exact_gelu: bool,
}

impl GptMlp {
    #[tefra::scoped]
    fn forward(&self, x: &Tensor) -> Tensor {
        let hidden = self.c_fc.forward(x);
        let hidden = if self.exact_gelu { hidden.gelu() } else { hidden.gelu_with(Approximate::Tanh) };
        self.dropout.forward(&self.c_proj.forward(&hidden))
    }
}
