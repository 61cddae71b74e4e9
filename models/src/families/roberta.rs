//! RoBERTa (Liu et al., 2019): BERT whose positions count on from the padding token's id, with a pooler in its head.

use tefra::Result;

use super::bert::BertVariant;
use super::encoder::Encoder;
use super::encoder::text::{Architecture, Names, Variant};
use crate::checkpoint::Config;

/// An [`Encoder`] over byte pairs.
pub type Roberta = Encoder<RobertaVariant>;

#[derive(Debug)]
pub struct RobertaVariant;

impl Variant for RobertaVariant {
    const MODEL_TYPES: &[&str] = &["roberta"];
    const CLASS: &str = "Roberta";
    const TOKENIZER_CLASS: &str = "RobertaTokenizer";
    const NAMES: Names = Names {
        prefix: "roberta.",
        pooler: "classifier.dense",
        classifier: "classifier.out_proj",
        ..BertVariant::NAMES
    };

    fn read(config: &Config) -> Result<Architecture> {
        let (bert, vocabulary) = (BertVariant::read(config)?, config.size("vocab_size", 50_265)?);
        let padding = config.within("pad_token_id", 1, 0..=vocabulary - 1)?;
        config.check("max_position_embeddings", &bert.positions, &(padding + 2..=usize::MAX))?;
        let head_dropout = [bert.head_dropout[1]; 2];
        Ok(Architecture { vocabulary, padding, counts_from_padding: true, head_dropout, ..bert })
    }
}
