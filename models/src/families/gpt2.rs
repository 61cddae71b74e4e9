//! GPT-2 (Radford et al., 2019), with the parameter names of `transformers` and the initialization of nanoGPT.

use serde::Serialize;
use serde_json::{Value, json};
use tefra::Result;
use tefra::nn::StateDict;
use tefra::options::Approximate;
use tefra::prelude::*;

use super::decoder::{INIT_STD, Sequence, embedding, linear, lm_head, split_heads};
use super::{Family, Inputs, Model};
use crate::checkpoint::{Checkpoint, Config, MAX_LAYERS, WeightLayout};

/// The sizes of a [`Gpt`]. Its fields are the keys of `config.json`.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "model_type", rename = "gpt2")]
#[must_use]
pub struct GptConfig {
    pub(crate) vocab_size: usize,
    pub(crate) n_positions: usize,
    n_layer: usize,
    n_head: usize,
    n_embd: usize,
    /// The width inside the MLPs.
    n_inner: usize,
    embd_pdrop: f64,
    attn_pdrop: f64,
    resid_pdrop: f64,
    bias: bool,
    layer_norm_epsilon: f64,
    /// `gelu`, or `gelu_new` for its approximation by tanh.
    activation_function: &'static str,
    tie_word_embeddings: bool,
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
            vocab_size: vocabulary,
            n_positions: context,
            n_layer: layers,
            n_head: heads,
            n_embd: width,
            n_inner: 4 * width,
            embd_pdrop: 0.0,
            attn_pdrop: 0.0,
            resid_pdrop: 0.0,
            bias: true,
            layer_norm_epsilon: 1e-5,
            activation_function: "gelu_new",
            tie_word_embeddings: true,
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
        Self { vocab_size: vocabulary, ..self }
    }

    /// The most tokens that the model sees at once.
    pub fn context(self, context: usize) -> Self {
        Self { n_positions: context, ..self }
    }

    /// The probability of dropout on the embeddings, the attention weights and each block's two outputs.
    pub fn dropout(self, probability: f64) -> Self {
        Self { embd_pdrop: probability, attn_pdrop: probability, resid_pdrop: probability, ..self }
    }

    /// Whether linear layers and norms have biases.
    pub fn bias(self, bias: bool) -> Self {
        Self { bias, ..self }
    }

    fn norm(&self, device: &Device) -> nn::LayerNorm {
        let norm = nn::LayerNorm::new(self.n_embd, device).eps(self.layer_norm_epsilon);
        if self.bias { norm } else { norm.without_bias() }
    }

    /// A layer that reads the residual stream.
    fn input_projection(&self, outputs: usize, device: &Device) -> nn::Linear {
        linear(self.n_embd, outputs, INIT_STD, self.bias, device)
    }

    /// A layer that adds to the residual stream. It starts smaller, so that the sum of them all does not grow with depth.
    fn output_projection(&self, inputs: usize, device: &Device) -> nn::Linear {
        linear(inputs, self.n_embd, INIT_STD / (2.0 * self.n_layer as f64).sqrt(), self.bias, device)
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
        let wte = embedding(config.vocab_size, config.n_embd, device);
        Self {
            wpe: embedding(config.n_positions, config.n_embd, device),
            drop: nn::Dropout::new(config.embd_pdrop),
            blocks: (0..config.n_layer).map(|_| Block::new(config, device)).collect(),
            ln_f: config.norm(device),
            lm_head: lm_head(&wte, config.tie_word_embeddings),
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
        let mut sequence = Sequence::take(inputs, self.blocks.len(), self.config.n_positions);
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
        Some(self.config.n_positions)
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
        let mut config = json!(self.config);
        config["architectures"] = json!(["GPT2LMHeadModel"]);
        config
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
        config.tie_word_embeddings =
            config.tie_word_embeddings && !checkpoint.has_untied_head("lm_head.weight", "wte.weight")?;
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
    let tanh = "gelu_new";
    let activations = [("gelu_new", tanh), ("gelu_pytorch_tanh", tanh), ("gelu_fast", tanh), ("gelu", "gelu")];
    Ok(GptConfig {
        vocab_size: config.size("vocab_size", 50_257)?,
        n_positions: config.size(key("max_position_embeddings", "n_positions"), 1024)?,
        n_layer: config.within(key("num_hidden_layers", "n_layer"), 12, 1..=MAX_LAYERS)?,
        n_head: heads,
        n_embd: width,
        n_inner: config.size("n_inner", 4 * width)?,
        embd_pdrop: dropout("embd_pdrop")?,
        attn_pdrop: dropout("attn_pdrop")?,
        resid_pdrop: dropout("resid_pdrop")?,
        bias: true,
        layer_norm_epsilon: config.within("layer_norm_epsilon", 1e-5, 0.0..=1.0)?,
        activation_function: config.choice("activation_function", &activations)?,
        tie_word_embeddings: config.or("tie_word_embeddings", true)?,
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
                c_attn: config.input_projection(3 * config.n_embd, device),
                attn_dropout: nn::Dropout::new(config.attn_pdrop),
                c_proj: config.output_projection(config.n_embd, device),
                resid_dropout: nn::Dropout::new(config.resid_pdrop),
                heads: config.n_head,
            },
            ln_2: config.norm(device),
            mlp: GptMlp {
                c_fc: config.input_projection(config.n_inner, device),
                c_proj: config.output_projection(config.n_inner, device),
                dropout: nn::Dropout::new(config.resid_pdrop),
                exact_gelu: config.activation_function == "gelu",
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
        let mixed = sequence.attend(layer, qkv, Attention::new().dropout_p(self.attn_dropout.active_probability()));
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
