//! BERT (Devlin et al., 2019), which is the architecture of MiniLM, E5 and BGE too.

use tefra::{Result, Tensor};

use super::encoder::text::{Architecture, Names, Variant};
use super::encoder::{Encoder, LayerNames, SizeKeys, probability};
use crate::checkpoint::Config;

/// The [`Encoder`] that the others descend from.
pub type Bert = Encoder<BertVariant>;

#[derive(Debug)]
pub struct BertVariant;

impl Variant for BertVariant {
    const MODEL_TYPES: &[&str] = &["bert"];
    const CLASS: &str = "Bert";
    const TOKENIZER_CLASS: &str = "BertTokenizer";
    const NAMES: Names = Names {
        prefix: "bert.",
        layers: "encoder.layer",
        layer: LayerNames {
            attention: ["attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense"],
            mlp: ["intermediate.dense", "output.dense"],
            norms: ["attention.output.LayerNorm", "output.LayerNorm"],
            scales: None,
        },
        pooler: "pooler.dense",
        classifier: "classifier",
    };

    fn read(config: &Config) -> Result<Architecture> {
        config.only("position_embedding_type", "absolute")?;
        config.only("is_decoder", false)?;
        config.only("add_cross_attention", false)?;
        let sizes = SizeKeys::bert(0.1).read(config, config.within("layer_norm_eps", 1e-12, 0.0..=1.0)?)?;
        let vocabulary = config.size("vocab_size", 30_522)?;
        Ok(Architecture {
            sizes,
            vocabulary,
            positions: config.size("max_position_embeddings", 512)?,
            token_types: config.size("type_vocab_size", 2)?,
            padding: config.within("pad_token_id", 0, 0..=vocabulary - 1)?,
            counts_from_padding: false,
            pooler_activation: Tensor::tanh,
            head_dropout: [0.0, probability(config, "classifier_dropout", sizes.dropout)?],
        })
    }
}
