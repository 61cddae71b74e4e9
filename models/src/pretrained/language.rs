//! The folders of language models, as `transformers` reads and writes them. Defaults are its own.

use serde::Deserialize;
use serde_json::{Value, json};
use tefra::nn::StateDict;
use tefra::{Device, Error, Result};
use tefra_datasets::Tokenizer;

use super::files::Files;
use super::generation_config::GenerationConfig;
use super::names::{HEAD, Layout};
use super::settings::{MOST_LAYERS, Settings};
use super::{Inputs, Network, Pretrained};
use crate::{Gpt, GptConfig, Llama, LlamaConfig};

pub const TOKENIZER: &str = "tokenizer.json";
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub const GENERATION_CONFIG: &str = "generation_config.json";
pub const SPECIAL_TOKENS_MAP: &str = "special_tokens_map.json";
pub const ADDED_TOKENS: &str = "added_tokens.json";
/// Files that `transformers` needs beside a model, and that are saved as they came.
pub const COMPANIONS: [&str; 5] =
    [TOKENIZER_CONFIG, GENERATION_CONFIG, SPECIAL_TOKENS_MAP, ADDED_TOKENS, "chat_template.jinja"];

/// What tokenizers call the token that ends a text.
const END_TOKENS: [&str; 6] = ["<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<|im_end|>"];

/// The tokens that stand before and after a text, and how those between are chosen.
#[derive(Clone, Debug)]
pub struct Boundaries {
    pub start: Option<u32>,
    pub ends: Vec<u32>,
    /// A setting that Tefra lacks is an error only for whoever generates.
    pub generation: Result<GenerationConfig>,
}

impl Boundaries {
    /// Those of a new model, and its `tokenizer_config.json`. That tells `transformers` to use `tokenizer.json` as it is,
    /// where it would otherwise assume the architecture's own.
    pub fn of_new(tokenizer: &Tokenizer) -> (Self, Vec<u8>) {
        let end = END_TOKENS.into_iter().find(|token| tokenizer.id(token).is_some());
        let mut config = json!({ "tokenizer_class": "PreTrainedTokenizerFast" });
        end.into_iter().for_each(|end| config["eos_token"] = end.into());
        let ends = Vec::from_iter(end.and_then(|end| tokenizer.id(end)));
        let start = tokenizer.around_a_text().ok().and_then(|[before, _]| before.first().copied());
        (Self { start, ends, generation: Ok(GenerationConfig::default()) }, format!("{config:#}\n").into())
    }

    fn read(config: &Settings, files: &Files) -> Result<Self> {
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Ids {
            One(i64),
            Several(Vec<i64>),
        }
        let generation = files.find(GENERATION_CONFIG)?.map(|path| Settings::read(&path)).transpose()?;
        let ids = |key| {
            let settings = generation.as_ref().filter(|generation| generation.get(key).is_some()).unwrap_or(config);
            let ids = match settings.optional(key)? {
                Some(Ids::One(id)) => vec![id],
                Some(Ids::Several(ids)) => ids,
                None => Vec::new(),
            };
            // A negative id stands for none.
            Ok::<_, Error>(Vec::from_iter(ids.into_iter().filter_map(|id| u32::try_from(id).ok())))
        };
        let (start, ends) = (ids("bos_token_id")?.first().copied(), ids("eos_token_id")?);
        Ok(Self { start, ends, generation: GenerationConfig::read(generation.as_ref().unwrap_or(config)) })
    }
}

pub fn open_gpt2(config: &Settings, files: &Files, device: &Device) -> Result<Pretrained> {
    let mut sizes = read_gpt2(config)?;
    let inputs = read_inputs(config, files, "GPT2Tokenizer")?;
    let mut tensors = files.tensors(device)?;
    sizes.tied = sizes.tied && !has_own_head(&tensors, "wte.weight")?;
    // A model with no biases is saved with zeros in their place, which `transformers` may since have trained.
    if !config.or("bias", true)? {
        let is_bias = |name: &str| name.ends_with(".bias");
        let biases = tensors.iter().filter(|(name, _)| is_bias(name));
        let are_set: Vec<_> = biases.map(|(_, bias)| bias.ne(0).any(..)).collect();
        sizes.bias = are_set.iter().try_fold(false, |any, is_set| Ok::<_, Error>(any | is_set.item::<bool>()?))?;
        let zeros = tensors.iter().filter(|(name, _)| !sizes.bias && is_bias(name)).map(|(name, _)| name.to_owned());
        zeros.collect::<Vec<_>>().iter().for_each(|name| drop(tensors.remove(name)));
    }
    let model = Pretrained::new(Gpt::new(&sizes, device).into(), inputs, Layout::TransformersGpt2);
    model.loading(tensors, files)?.keeping(config, files, &COMPANIONS)
}

pub fn open_llama(config: &Settings, files: &Files, device: &Device) -> Result<Pretrained> {
    let (mut sizes, inputs) = (read_llama(config)?, read_inputs(config, files, "LlamaTokenizer")?);
    let tensors = files.tensors(device)?;
    sizes.tied = sizes.tied && !has_own_head(&tensors, "embed_tokens.weight")?;
    let model = Pretrained::new(Llama::new(&sizes, device).into(), inputs, Layout::TransformersLlama);
    model.loading(tensors, files)?.keeping(config, files, &COMPANIONS)
}

/// Whether a checkpoint's head differs from its embedding. As in `transformers`, that overrules `tie_word_embeddings`.
fn has_own_head(tensors: &StateDict, embedding: &str) -> Result<bool> {
    let table = tensors.iter().find(|(name, _)| name.ends_with(embedding)).map(|(_, table)| table);
    match tensors.get(HEAD).zip(table).filter(|(head, table)| head.shape() == table.shape()) {
        Some((head, table)) => head.ne(table).any(..).item(),
        None => Ok(false),
    }
}

fn read_inputs(config: &Settings, files: &Files, tokenizer_class: &str) -> Result<Inputs> {
    Ok(Inputs::Text(super::tokenizer::read(files, tokenizer_class)?, Boundaries::read(config, files)?))
}

fn read_gpt2(config: &Settings) -> Result<GptConfig> {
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
        layers: config.within(key("num_hidden_layers", "n_layer"), 12, 1..=MOST_LAYERS)?,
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

pub fn write_gpt2(sizes: &GptConfig, boundaries: &Boundaries) -> Value {
    let mut config = json!({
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
    });
    write_boundaries(boundaries, &mut config);
    config
}

fn read_llama(config: &Settings) -> Result<LlamaConfig> {
    config.only("architectures", ["LlamaForCausalLM"])?;
    config.only("hidden_act", "silu")?;
    config.only("is_causal", true)?;
    config.only("rope_interleaved", false)?;
    config.only("partial_rotary_factor", 1)?;
    config.only("sliding_window", Value::Null)?;
    // The older key replaces the newer whole.
    let key = if config.section("rope_scaling")?.values.is_empty() { "rope_parameters" } else { "rope_scaling" };
    let rotary = config.section(key)?;
    let is_plain = |(name, value): (&String, &Value)| match &name[..] {
        "rope_type" | "type" => value == "default",
        "partial_rotary_factor" => value.as_f64() == Some(1.0),
        _ => name == "rope_theta",
    };
    if !rotary.values.iter().all(is_plain) {
        return Err(config.unsupported(key, "it has only rotary positions that are not scaled"));
    }
    let rotary_base = rotary.within("rope_theta", config.within("rope_theta", 10_000.0, 1.0..=1e30)?, 1.0..=1e30)?;

    let (width, heads) = (config.size("hidden_size", 4096)?, config.size("num_attention_heads", 32)?);
    let (kv_heads, head_width) = (config.size("num_key_value_heads", heads)?, config.size("head_dim", width / heads)?);
    config.check_size("head_dim", heads * head_width)?;
    if !heads.is_multiple_of(kv_heads) {
        return Err(
            config.wrong("num_key_value_heads", format_args!("is {kv_heads}, which does not divide the {heads} heads"))
        );
    }
    if !head_width.is_multiple_of(2) {
        return Err(config.wrong("head_dim", format_args!("is {head_width}; rotary positions need an even width")));
    }
    Ok(LlamaConfig {
        vocabulary: config.size("vocab_size", 32_000)?,
        context: config.size("max_position_embeddings", 2048)?,
        layers: config.within("num_hidden_layers", 32, 1..=MOST_LAYERS)?,
        heads,
        kv_heads,
        head_width,
        width,
        hidden: config.size("intermediate_size", 11_008)?,
        rotary_base,
        eps: config.within("rms_norm_eps", 1e-6, 0.0..=1.0)?,
        attention_dropout: config.within("attention_dropout", 0.0, 0.0..=1.0)?,
        attention_bias: config.or("attention_bias", false)?,
        mlp_bias: config.or("mlp_bias", false)?,
        tied: config.or("tie_word_embeddings", false)?,
    })
}

pub fn write_llama(sizes: &LlamaConfig, boundaries: &Boundaries) -> Value {
    let mut config = json!({
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": sizes.vocabulary,
        "max_position_embeddings": sizes.context,
        "num_hidden_layers": sizes.layers,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.kv_heads,
        "head_dim": sizes.head_width,
        "hidden_size": sizes.width,
        "intermediate_size": sizes.hidden,
        "hidden_act": "silu",
        "rope_theta": sizes.rotary_base,
        "rms_norm_eps": sizes.eps,
        "attention_dropout": sizes.attention_dropout,
        "attention_bias": sizes.attention_bias,
        "mlp_bias": sizes.mlp_bias,
        "tie_word_embeddings": sizes.tied,
    });
    write_boundaries(boundaries, &mut config);
    config
}

/// They are written even where there are none, since the defaults are ids in other vocabularies.
pub fn write_boundaries(boundaries: &Boundaries, config: &mut Value) {
    config["bos_token_id"] = boundaries.start.into();
    config["eos_token_id"] =
        if let [_, _, ..] = boundaries.ends[..] { json!(boundaries.ends) } else { json!(boundaries.ends.first()) };
}

/// `transformers` has no GPT-2 without biases, so such a model's checkpoint gets zeros.
pub fn add_zero_biases(network: &Network, state: &mut StateDict) {
    if matches!(network, Network::Gpt(gpt) if !gpt.config.bias) {
        let layers = state.iter().filter(|(name, _)| name.starts_with("h.") || name.starts_with("ln_f."));
        let zeros = layers.filter_map(|(name, weight)| {
            let zeros = tefra::Tensor::zeros(weight.size(0), &weight.device()).to_dtype(weight.dtype());
            Some((format!("{}.bias", name.strip_suffix(".weight")?), zeros))
        });
        state.extend(zeros.collect::<Vec<_>>());
    }
}
