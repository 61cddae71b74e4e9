//! DistilBERT (Sanh et al., 2019): BERT without token types, and with other names for everything.

use tefra::{Result, Tensor};

use super::encoder::text::{Architecture, Names, Variant};
use super::encoder::{Encoder, LayerNames, SizeKeys, Sizes, probability};
use crate::checkpoint::Config;

/// An [`Encoder`] that is distilled from BERT.
pub type DistilBert = Encoder<DistilBertVariant>;

#[derive(Debug)]
pub struct DistilBertVariant;

const KEYS: SizeKeys = SizeKeys {
    layers: ("n_layers", 6),
    heads: ("n_heads", 12),
    width: ("dim", 768),
    mlp_width: ("hidden_dim", 3072),
    activation: "activation",
    dropout: ("dropout", 0.1),
    attention_dropout: ("attention_dropout", 0.1),
};

impl Variant for DistilBertVariant {
    const MODEL_TYPES: &[&str] = &["distilbert"];
    const CLASS: &str = "DistilBert";
    const TOKENIZER_CLASS: &str = "DistilBertTokenizer";
    const NAMES: Names = Names {
        prefix: "distilbert.",
        layers: "transformer.layer",
        layer: LayerNames {
            attention: ["attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin"],
            mlp: ["ffn.lin1", "ffn.lin2"],
            norms: ["sa_layer_norm", "output_layer_norm"],
            scales: None,
        },
        pooler: "pre_classifier",
        classifier: "classifier",
    };

    /// `sinusoidal_pos_embds` only says how the stored positions began.
    fn read(config: &Config) -> Result<Architecture> {
        let (sizes, vocabulary) = (KEYS.read(config, 1e-12)?, config.size("vocab_size", 30_522)?);
        Ok(Architecture {
            sizes: Sizes { branch_dropout: [0.0, sizes.dropout], ..sizes },
            vocabulary,
            positions: config.size("max_position_embeddings", 512)?,
            token_types: 0,
            padding: config.within("pad_token_id", 0, 0..=vocabulary - 1)?,
            counts_from_padding: false,
            pooler_activation: Tensor::relu,
            head_dropout: [0.0, probability(config, "seq_classif_dropout", 0.2)?],
        })
    }
}
