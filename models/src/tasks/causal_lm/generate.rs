//! Continuing texts, one token at a time.

use std::collections::VecDeque;
use std::fmt;

use tefra::Result;
use tefra_datasets::{Message, TextStream};

use super::decode::Decoding;
use super::stop::StopFilter;
use super::{CausalLm, Sampling};
use crate::error::invalid;
use crate::pretrained::Pretrained;

/// What a model is to continue.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Prompt {
    /// A text, as it is.
    Text(String),
    /// A chat, which the model's template makes a text of, up to the start of the next reply.
    Chat(Vec<Message>),
}

/// A token that a model has chosen.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Token {
    /// The index of its prompt.
    pub prompt: usize,
    /// Its number in the vocabulary.
    pub id: u32,
    /// The characters that it completes. It is empty if the token holds only a part of one, or of what may
    /// be a stop string, or ends the text.
    pub text: String,
}

/// The tokens that follow some prompts, each computed when it is asked for. Prompts take turns until they end, and nothing
/// follows an error.
///
/// Once the longest fills the model's context, only the latest half of a context is remembered of each.
#[must_use = "nothing is computed until it is iterated"]
pub struct Generation<'a> {
    decoding: Decoding<'a>,
    eos: &'a [u32],
    stops: Vec<String>,
    prompts: Vec<Vec<u32>>,
    /// Those that have not ended.
    rows: Vec<Row>,
    ready: VecDeque<Token>,
    remaining: usize,
}

struct Row {
    prompt: usize,
    /// The prompt, and all that has been chosen.
    ids: Vec<u32>,
    stream: TextStream,
    filter: StopFilter,
}

impl Pretrained {
    /// How the model's `generation_config.json` says to choose tokens. Where it is silent, the temperature is 0.8.
    pub fn sampling(&self) -> Result<Sampling> {
        self.language_model("generating")?.1.generation.clone().map(|config| config.sampling)
    }

    /// Continues a prompt for this many tokens, or up to the model's token for the end of a text. Random choices follow
    /// [`tefra::seed`]. No chat template is applied. The model's own `repetition_penalty`, `suppress_tokens` and `stop_strings`
    /// are, and a setting of its that Tefra lacks is refused by name.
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
        self.generate_batch(&[Prompt::Text(prompt.into())], tokens, sampling)
    }

    /// As [`Pretrained::generate`], for the model's reply in a chat. It fails if the model has no chat template.
    pub fn chat(&self, messages: &[Message], tokens: usize, sampling: &Sampling) -> Result<Generation<'_>> {
        self.generate_batch(&[Prompt::Chat(messages.into())], tokens, sampling)
    }

    /// As [`Pretrained::generate`], for several prompts in one batch. [`Token::prompt`] says whose each token is.
    pub fn generate_batch(&self, prompts: &[Prompt], tokens: usize, sampling: &Sampling) -> Result<Generation<'_>> {
        let (model, task) = self.language_model("generating")?;
        sampling.check()?;
        let config = task.generation.as_ref().map_err(Clone::clone)?;
        let prompts = prompts.iter().map(|prompt| task.encode(prompt, model.context)).collect::<Result<Vec<_>>>()?;
        let row = |(prompt, ids): (usize, &Vec<u32>)| {
            // Some tokenizers decode a token differently at the start of a text.
            Ok(Row {
                prompt,
                ids: ids.clone(),
                stream: task.tokenizer.stream_after(ids)?,
                filter: StopFilter::default(),
            })
        };
        let known = task.tokenizer.len().min(model.vocabulary);
        Ok(Generation {
            decoding: Decoding::new(model, known, config, sampling, &Vec::from_iter(prompts.iter().map(Vec::as_slice))),
            eos: &task.eos,
            stops: sampling.stops.iter().chain(&config.stops).filter(|stop| !stop.is_empty()).cloned().collect(),
            rows: prompts.iter().enumerate().map(row).collect::<Result<_>>()?,
            prompts,
            ready: VecDeque::new(),
            remaining: tokens,
        })
    }
}

impl CausalLm {
    fn encode(&self, prompt: &Prompt, context: usize) -> Result<Vec<u32>> {
        let mut ids = match prompt {
            Prompt::Text(text) => self.tokenizer.encode_prompt(text)?,
            Prompt::Chat(messages) => {
                let no_template =
                    || invalid("the model has no chat template; give it a plain text, or take its instruct version");
                self.tokenizer.encode(&self.chat_template()?.ok_or_else(no_template)?.prompt(messages)?)?
            }
        };
        if ids.is_empty() {
            let message = "the prompt is empty, and this model has no token that starts a text; give it a character";
            ids.push(self.bos.ok_or_else(|| invalid(message))?);
        }
        match ids.len() {
            length if length > context => Err(invalid(format!(
                "the prompt has {length} tokens, but the model's context is {context}; shorten it"
            ))),
            _ => Ok(ids),
        }
    }
}

impl Generation<'_> {
    /// Goes on past the model's token for the end of a text, which is then shown as any other.
    pub fn ignoring_end(self) -> Self {
        Self { eos: &[], ..self }
    }

    /// The tokens of the first prompt.
    pub fn prompt_ids(&self) -> &[u32] {
        self.prompts.first().map_or(&[], Vec::as_slice)
    }

    /// The tokens of each prompt.
    pub fn prompts(&self) -> &[Vec<u32>] {
        &self.prompts
    }

    /// Runs to the end, and gives the text that follows each prompt.
    pub fn texts(self) -> Result<Vec<String>> {
        let mut texts = vec![String::new(); self.prompts.len()];
        self.into_iter().try_for_each(|token| token.map(|token| texts[token.prompt] += &token.text)).map(|()| texts)
    }

    /// Chooses a token for each row.
    fn advance(&mut self) -> Result<()> {
        let ids = self.decoding.next_tokens(&Vec::from_iter(self.rows.iter().map(|row| &row.ids[..])))?;
        self.remaining -= 1;
        let (count, mut kept) = (ids.len(), Vec::new());
        for (place, (mut row, id)) in std::mem::take(&mut self.rows).into_iter().zip(ids).enumerate() {
            row.ids.push(id);
            let is_end = self.eos.contains(&id);
            let is_last = is_end || self.remaining == 0;
            let mut piece = if is_end { String::new() } else { row.stream.push(id)? };
            if is_last {
                piece += &row.stream.clone().finish()?;
            }
            let (mut text, has_stopped) = row.filter.push(&piece, &self.stops);
            if is_last {
                text += &row.filter.finish();
            }
            self.ready.push_back(Token { prompt: row.prompt, id, text });
            if !(is_last || has_stopped) {
                kept.push(place);
                self.rows.push(row);
            }
        }
        if (1..count).contains(&kept.len()) {
            self.decoding.keep(&kept);
        }
        Ok(())
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<Token>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.ready.is_empty()
            && self.remaining > 0
            && !self.rows.is_empty()
            && let Err(error) = self.advance()
        {
            (self.remaining, self.ready) = (0, VecDeque::new());
            return Some(Err(error));
        }
        self.ready.pop_front().map(Ok)
    }
}

impl fmt::Debug for Generation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Generation")
            .field("prompts", &self.prompts)
            .field("remaining", &self.remaining)
            .finish_non_exhaustive()
    }
}
