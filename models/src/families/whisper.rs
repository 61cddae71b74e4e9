//! Whisper (Radford et al., 2022): an encoder of log-mel spectrograms, and a decoder of tokens that attends to it.

use serde_json::{Map, Value};
use tefra::Result;
use tefra::nn::KvCache;
use tefra::prelude::*;

use super::decoder::{embedding, lm_head};
use super::encoder::{FeedForward, Layer, LayerNames, MultiHead, SizeKeys, Sizes, probability};
use super::{Family, Inputs, Model};
use crate::checkpoint::{Checkpoint, Config, WeightLayout};

const PROJECTIONS: [&str; 4] = ["q_proj", "k_proj", "v_proj", "out_proj"];
const NAMES: LayerNames = LayerNames {
    attention: ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.out_proj"],
    mlp: ["fc1", "fc2"],
    norms: ["self_attn_layer_norm", "final_layer_norm"],
    scales: None,
};
const HEAD: &str = "proj_out.weight";

/// A model of speech. Its main input is a spectrogram `[batch, bins, frames]` of its whole window. It takes `decoder_ids`,
/// `[batch, time]`, which by default are the start token alone, and gives the logits of each next token.
#[derive(Debug, Module)]
pub struct Whisper {
    encoder: AudioEncoder,
    decoder: TextDecoder,
    lm_head: nn::Linear,
    #[module(skip)]
    start_token: usize,
    #[module(skip)]
    config: Map<String, Value>,
}

/// What each layer of the decoder attends to: the audio's keys and values, and those of the tokens so far.
pub struct DecoderCache {
    audio: Vec<(Tensor, Tensor)>,
    tokens: Vec<KvCache>,
}

impl Whisper {
    /// The bins and the frames of a window.
    pub(crate) fn window_shape(&self) -> [usize; 2] {
        [self.encoder.bins, 2 * self.encoder.embed_positions.weight().shape()[0]]
    }

    /// The encoder's hidden states, `[batch, frames / 2, width]`.
    ///
    /// # Panics
    /// Unless the spectrogram has the model's bins, and fills its window.
    #[track_caller]
    pub fn encode(&self, spectrogram: &Tensor) -> Tensor {
        let [bins, frames] = self.window_shape();
        let fits = spectrogram.shape().get(1..) == Some(&[bins, frames]);
        assert!(fits, "Whisper expects a spectrogram [batch, {bins}, {frames}], but got {spectrogram:?}");
        self.encoder.forward(spectrogram)
    }

    /// Encodes a window, to decode it a token at a time.
    pub(crate) fn cache_for(&self, spectrogram: &Tensor) -> DecoderCache {
        let tokens = vec![KvCache::with_block(self.decoder.context()); self.decoder.layers.len()];
        DecoderCache { audio: self.decoder.keys_and_values(&self.encode(spectrogram)), tokens }
    }

    /// The logits of the token after these, which follow those in the cache.
    pub(crate) fn next_logits(&self, ids: &Tensor, cache: &mut DecoderCache) -> Tensor {
        self.logits(&self.decoder.forward(ids, cache).select(1, -1))
    }
}

impl Model for Whisper {
    fn backbone(&self, inputs: &mut Inputs<'_>) -> Tensor {
        let audio = self.encode(inputs.main());
        let start = || Tensor::zeros([audio.size(0), 1], &audio.device()).to_dtype(DType::I64) + self.start_token;
        let ids = inputs.take("decoder_ids").map_or_else(start, Tensor::clone);
        self.decoder
            .forward(&ids, &mut DecoderCache { audio: self.decoder.keys_and_values(&audio), tokens: Vec::new() })
    }

    fn logits(&self, hidden_states: &Tensor) -> Tensor {
        self.lm_head.forward(hidden_states)
    }

    fn head(&self) -> Option<&nn::Linear> {
        Some(&self.lm_head)
    }

    fn token_embedding(&self) -> Option<&nn::Embedding> {
        Some(&self.decoder.embed_tokens)
    }

    fn context(&self) -> Option<usize> {
        Some(self.decoder.context())
    }

    fn layout(&self) -> WeightLayout {
        let rename =
            |path: &str, prefix: &str| if path == "lm_head.weight" { HEAD.into() } else { format!("{prefix}{path}") };
        WeightLayout { rename, ..WeightLayout::transformers("model.") }
    }

    fn config(&self) -> Value {
        self.config.clone().into()
    }
}

impl Family for Whisper {
    const MODEL_TYPES: &[&str] = &["whisper"];
    const TOKENIZER_CLASS: &str = "WhisperTokenizer";

    fn default_task(_: &Config) -> &'static str {
        "speech"
    }

    /// `scale_embedding` does nothing in `transformers` either.
    fn open(checkpoint: &mut Checkpoint<'_>) -> Result<Self> {
        let (config, device) = (checkpoint.config, &checkpoint.device.clone());
        let is_tied =
            config.or("tie_word_embeddings", true)? && !checkpoint.has_untied_head(HEAD, "embed_tokens.weight")?;
        let (encoder, decoder) = (AudioEncoder::new(config, device)?, TextDecoder::new(config, device)?);
        let last_token = decoder.embed_tokens.weight().shape()[0] - 1;
        let mut values = config.values.clone();
        values.insert("tie_word_embeddings".into(), is_tied.into());
        Ok(Self {
            lm_head: lm_head(&decoder.embed_tokens, is_tied),
            encoder,
            decoder,
            start_token: config.within("decoder_start_token_id", 50_257, 0..=last_token)?,
            config: values,
        })
    }
}

/// Those of one half, from its keys for the layers, the heads and the MLP's width.
fn read_sizes(config: &Config, [layers, heads, mlp_width]: [&'static str; 3]) -> Result<Sizes> {
    let keys = SizeKeys {
        layers: (layers, 4),
        heads: (heads, 6),
        width: ("d_model", 384),
        mlp_width: (mlp_width, 1536),
        activation: "activation_function",
        dropout: ("dropout", 0.0),
        attention_dropout: ("attention_dropout", 0.0),
    };
    let mlp_dropout = probability(config, "activation_dropout", 0.0)?;
    Ok(Sizes { mlp_dropout, has_bias: [true, false, true], is_pre_norm: true, ..keys.read(config, 1e-5)? })
}

#[derive(Debug, Module)]
struct AudioEncoder {
    conv1: nn::Conv1d,
    conv2: nn::Conv1d,
    /// Sinusoids, which are stored but not trained.
    embed_positions: nn::Embedding,
    layers: Vec<Layer>,
    layer_norm: nn::LayerNorm,
    dropout: nn::Dropout,
    #[module(skip)]
    bins: usize,
}

impl AudioEncoder {
    fn new(config: &Config, device: &Device) -> Result<Self> {
        let sizes = read_sizes(config, ["encoder_layers", "encoder_attention_heads", "encoder_ffn_dim"])?;
        let (bins, width) = (config.size("num_mel_bins", 80)?, sizes.width);
        let embed_positions = embedding(config.size("max_source_positions", 1500)?, width, device);
        embed_positions.freeze();
        Ok(Self {
            conv1: nn::Conv1d::new(bins, width, 3, device).padding(1),
            conv2: nn::Conv1d::new(width, width, 3, device).stride(2).padding(1),
            embed_positions,
            layers: Layer::stack(&sizes, &NAMES, device),
            layer_norm: sizes.norm(device),
            dropout: nn::Dropout::new(sizes.dropout),
            bins,
        })
    }

    #[tefra::scoped]
    fn forward(&self, spectrogram: &Tensor) -> Tensor {
        let positions = self.embed_positions.weight().value();
        let x = self.conv1.forward(&spectrogram.to_dtype(positions.dtype())).gelu();
        let x = self.dropout.forward(&(self.conv2.forward(&x).gelu().transpose(1, 2) + positions));
        self.layer_norm.forward(&self.layers.iter().fold(x, |x, layer| layer.forward(&x, None)))
    }
}

#[derive(Debug, Module)]
struct TextDecoder {
    embed_tokens: nn::Embedding,
    embed_positions: nn::Embedding,
    layers: Vec<DecoderLayer>,
    layer_norm: nn::LayerNorm,
    dropout: nn::Dropout,
}

impl TextDecoder {
    fn new(config: &Config, device: &Device) -> Result<Self> {
        let sizes = read_sizes(config, ["decoder_layers", "decoder_attention_heads", "decoder_ffn_dim"])?;
        let vocabulary = config.size("vocab_size", 51_865)?;
        let padding = config.within("pad_token_id", 50_256, 0..=vocabulary - 1)?;
        let layer = |_| DecoderLayer {
            self_attn: MultiHead::new(&sizes, PROJECTIONS, device),
            self_attn_layer_norm: sizes.norm(device),
            encoder_attn: MultiHead::new(&sizes, PROJECTIONS, device),
            encoder_attn_layer_norm: sizes.norm(device),
            mlp: FeedForward::new(&sizes, NAMES.mlp, device),
            final_layer_norm: sizes.norm(device),
            dropout: nn::Dropout::new(sizes.dropout),
        };
        Ok(Self {
            embed_tokens: embedding(vocabulary, sizes.width, device).padding_idx(padding),
            embed_positions: embedding(config.size("max_target_positions", 448)?, sizes.width, device),
            layers: (0..sizes.layers).map(layer).collect(),
            layer_norm: sizes.norm(device),
            dropout: nn::Dropout::new(sizes.dropout),
        })
    }

    fn context(&self) -> usize {
        self.embed_positions.weight().shape()[0]
    }

    fn keys_and_values(&self, audio: &Tensor) -> Vec<(Tensor, Tensor)> {
        self.layers.iter().map(|layer| layer.encoder_attn.keys_and_values(audio)).collect()
    }

    #[tefra::scoped]
    fn forward(&self, ids: &Tensor, cache: &mut DecoderCache) -> Tensor {
        assert!(ids.rank() == 2, "Whisper expects `decoder_ids` [batch, time], but got {ids:?}");
        let (start, context) = (cache.tokens.first().map_or(0, KvCache::len), self.context());
        assert!(start + ids.size(1) <= context, "the model's context is {context} tokens, but it was given more");
        let positions = self.embed_positions.forward(&(Tensor::arange(ids.size(1), &ids.device()) + start));
        let mut x = self.dropout.forward(&(self.embed_tokens.forward(ids) + positions));
        for (number, layer) in self.layers.iter().enumerate() {
            x = layer.forward(&x, &cache.audio[number], cache.tokens.get_mut(number));
        }
        self.layer_norm.forward(&x)
    }
}

#[derive(Debug, Module)]
struct DecoderLayer {
    self_attn: MultiHead,
    self_attn_layer_norm: nn::LayerNorm,
    encoder_attn: MultiHead,
    encoder_attn_layer_norm: nn::LayerNorm,
    #[module(flatten)]
    mlp: FeedForward,
    final_layer_norm: nn::LayerNorm,
    dropout: nn::Dropout,
}

impl DecoderLayer {
    #[tefra::scoped]
    fn forward(&self, x: &Tensor, audio: &(Tensor, Tensor), cache: Option<&mut KvCache>) -> Tensor {
        let normed = self.self_attn_layer_norm.forward(x);
        let (mut seen, mut causal) = (self.self_attn.keys_and_values(&normed), Attention::new().is_causal(true));
        if let Some(cache) = cache {
            seen = cache.append(&seen.0, &seen.1);
            causal = causal.valid_keys(cache.len());
        }
        let x = x + self.dropout.forward(&self.self_attn.attend(&normed, &seen, causal));
        let cross = self.encoder_attn.attend(&self.encoder_attn_layer_norm.forward(&x), audio, Attention::new());
        let x = x + self.dropout.forward(&cross);
        &x + self.dropout.forward(&self.mlp.forward(&self.final_layer_norm.forward(&x)))
    }
}
