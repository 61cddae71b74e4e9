//! Continuing a text, one token at a time.

use std::fmt;

use tefra::Result;
use tefra::nn::KvCache;
use tefra::prelude::*;
use tefra_datasets::TextStream;

use super::generation_config::GenerationConfig;
use super::{LanguageModel, Sampling};
use crate::error::invalid;
use crate::families::Inputs;
use crate::pretrained::Pretrained;

/// A token that a model has chosen.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Token {
    /// Its number in the vocabulary.
    pub id: u32,
    /// The characters that it completes. It is empty if the token holds only a part of one, or ends the text.
    pub text: String,
}

/// The tokens that follow a prompt, each computed when it is asked for. Nothing follows an error.
///
/// Once the model's context is full, the earlier half of it is forgotten.
#[must_use = "nothing is computed until it is iterated"]
pub struct Generation<'a> {
    decoder: LanguageModel<'a>,
    sampling: Sampling,
    config: &'a GenerationConfig,
    /// The tokens that the tokenizer has. A model may have been padded with more.
    known: usize,
    eos: &'a [u32],
    /// The prompt, and all that has been chosen.
    ids: Vec<u32>,
    prompt_length: usize,
    /// How many of the last ids the caches have yet to see.
    unseen: usize,
    caches: Vec<KvCache>,
    stream: TextStream,
    remaining: usize,
}

impl Pretrained {
    /// How the model's `generation_config.json` says to choose tokens. Where it is silent, the temperature is 0.8.
    pub fn sampling(&self) -> Result<Sampling> {
        self.language_model("generating")?.1.generation.clone().map(|config| config.sampling)
    }

    /// Continues a prompt for this many tokens, or up to the model's token for the end of a text. Random choices follow
    /// [`tefra::seed`]. No chat template is applied. The model's own `repetition_penalty` and `suppress_tokens` are, and
    /// a setting of its that Tefra lacks is refused by name.
    ///
    /// ```no_run
    /// # use tefra::prelude::*;
    /// # use tefra_models::{Pretrained, Sampling};
    /// let model = Pretrained::open("hf:openai-community/gpt2", &Device::best()?)?;
    /// for token in model.generate("The volcano erupted in", 24, &Sampling::greedy())? {
    ///     print!("{}", token?.text);
    /// }
    /// # Ok::<(), tefra::Error>(())
    /// ```
    pub fn generate(&self, prompt: &str, tokens: usize, sampling: &Sampling) -> Result<Generation<'_>> {
        let (decoder, task) = self.language_model("generating")?;
        let tokenizer = &task.tokenizer;
        sampling.check()?;
        let config = task.generation.as_ref().map_err(Clone::clone)?;
        let mut ids = tokenizer.encode_prompt(prompt)?;
        if ids.is_empty() {
            let message = "the prompt is empty, and this model has no token that starts a text; give it a character";
            ids.push(task.bos.ok_or_else(|| invalid(message))?);
        }
        let (length, context) = (ids.len(), decoder.context);
        if length > context {
            let message = format!("the prompt has {length} tokens, but the model's context is {context}; shorten it");
            return Err(invalid(message));
        }
        // Some tokenizers decode a token differently at the start of a text.
        let stream = tokenizer.stream_after(&ids)?;
        Ok(Generation {
            decoder,
            sampling: sampling.clone(),
            config,
            known: tokenizer.len().min(decoder.vocabulary),
            eos: &task.eos,
            ids,
            prompt_length: length,
            unseen: length,
            caches: Vec::new(),
            stream,
            remaining: tokens,
        })
    }
}

impl Generation<'_> {
    /// Goes on past the model's token for the end of a text, which is then shown as any other.
    pub fn ignoring_end(self) -> Self {
        Self { eos: &[], ..self }
    }

    /// The tokens of the prompt.
    pub fn prompt_ids(&self) -> &[u32] {
        &self.ids[..self.prompt_length]
    }

    fn advance(&mut self) -> Result<Token> {
        let context = self.decoder.context;
        if self.caches.first().map_or(0, KvCache::len) + self.unseen > context {
            self.caches.clear();
            self.unseen = context.div_ceil(2);
        }
        let network = self.decoder.network;
        let unseen = self.decoder.upload(&self.ids[self.ids.len() - self.unseen..], 1)?;
        let logits = network.infer(|| {
            let last = network.hidden_states(Inputs::new(&unseen).cache(&mut self.caches)).select(1, -1);
            network.logits(&last).to_dtype(DType::F32)
        });
        let draw = Tensor::rand((), &network.device());
        let mut logits = logits.to_vec()?;
        self.config.penalize(&mut logits, &self.ids);
        let id = self.sampling.choose(&logits[..self.known], draw.item()?)?;
        self.ids.push(id);
        self.unseen = 1;

        let is_end = self.eos.contains(&id);
        self.remaining = if is_end { 0 } else { self.remaining - 1 };
        let mut text = if is_end { String::new() } else { self.stream.push(id)? };
        if self.remaining == 0 {
            text += &self.stream.clone().finish()?;
        }
        Ok(Token { id, text })
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<Token>;

    fn next(&mut self) -> Option<Self::Item> {
        (self.remaining > 0).then(|| self.advance().inspect_err(|_| self.remaining = 0))
    }
}

impl fmt::Debug for Generation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Generation").field("ids", &self.ids).field("remaining", &self.remaining).finish_non_exhaustive()
    }
}
