//! XLM-R (Conneau et al., 2020): RoBERTa with a SentencePiece vocabulary for a hundred languages.

use tefra::Result;

use super::encoder::Encoder;
use super::encoder::text::{Architecture, Names, Variant};
use super::roberta::RobertaVariant;
use crate::checkpoint::Config;

/// A multilingual [`Encoder`].
pub type XlmRoberta = Encoder<XlmRobertaVariant>;

#[derive(Debug)]
pub struct XlmRobertaVariant;

impl Variant for XlmRobertaVariant {
    const MODEL_TYPES: &[&str] = &["xlm-roberta"];
    const CLASS: &str = "XLMRoberta";
    const TOKENIZER_CLASS: &str = "XLMRobertaTokenizer";
    const NAMES: Names = RobertaVariant::NAMES;

    fn read(config: &Config) -> Result<Architecture> {
        Ok(Architecture { vocabulary: config.size("vocab_size", 30_522)?, ..RobertaVariant::read(config)? })
    }
}
