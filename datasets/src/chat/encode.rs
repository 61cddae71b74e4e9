//! An example as tokens, with those that are learned marked.

use std::ops::Range;

use tefra::Result;

use super::example::Example;
use super::{ChatReader, ChatTemplate, Message};
use crate::messages::invalid;

/// An example's tokens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tokens {
    pub ids: Vec<u32>,
    /// The spans that the loss is on, in order.
    pub learned: Vec<Range<usize>>,
}

impl Tokens {
    /// Whether the model is to predict the token at a place. Nothing predicts the first.
    pub fn is_target(&self, place: usize) -> bool {
        (1..self.ids.len()).contains(&place) && self.learned.iter().any(|span| span.contains(&place))
    }

    pub fn targets(&self) -> usize {
        self.learned.iter().map(|span| (span.start.max(1)..span.end.min(self.ids.len())).len()).sum()
    }
}

fn common_prefix(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

impl ChatReader {
    pub(super) fn encode(&self, example: &Example) -> Result<Tokens> {
        match (example, &self.template) {
            (Example::Text(text), _) => self.plain("", text),
            (Example::Chat(turns), Some(template)) => self.chat(template, turns),
            (Example::Chat(_), None) => Err(invalid(
                "it is a chat, but the model has no chat template; fine-tune its instruct version, or give `prompt` and `completion`",
            )),
            (Example::Completion { system, prompt, completion, .. }, Some(template)) => {
                let context = system.iter().map(Message::system).chain([Message::user(prompt)]);
                let turns = context.map(|message| (message, false)).chain([(Message::assistant(completion), true)]);
                self.chat(template, &Vec::from_iter(turns))
            }
            (Example::Completion { system, prompt, separator, completion }, None) => {
                let system = system.as_ref().map_or(String::new(), |system| format!("{system}\n\n"));
                self.plain(&format!("{system}{prompt}{separator}"), completion)
            }
        }
    }

    /// A token that spans the end of the prompt is learned.
    fn plain(&self, prompt: &str, completion: &str) -> Result<Tokens> {
        let mut ids = self.tokenizer.encode_prompt(&format!("{prompt}{completion}"))?;
        ids.extend(self.end.filter(|end| ids.last() != Some(end)));
        let learned = common_prefix(&ids, &self.tokenizer.encode_prompt(prompt)?)..ids.len();
        Ok(Tokens { ids, learned: Vec::from([learned]) })
    }

    /// A reply starts where the prompt for it ends, and ends with the token that closes its turn. Some templates write a turn
    /// differently once others follow it. The reply then starts where its content does.
    fn chat(&self, template: &ChatTemplate, turns: &[(Message, bool)]) -> Result<Tokens> {
        let messages = Vec::from_iter(turns.iter().map(|(message, _)| message.clone()));
        let ids = self.tokenizer.encode(&template.render(&messages)?)?;
        let mut learned = Vec::new();
        for turn in (0..turns.len()).filter(|&turn| turns[turn].1) {
            let prompt = self.tokenizer.encode(&template.prompt(&messages[..turn])?)?;
            let start = if ids.starts_with(&prompt) {
                prompt.len()
            } else {
                let mut others = messages.clone();
                others[turn].content =
                    if messages[turn].content.trim_start().starts_with('0') { "a" } else { "0" }.into();
                common_prefix(&ids, &self.tokenizer.encode(&template.render(&others)?)?)
            };
            let so_far = self.tokenizer.encode(template.render(&messages[..=turn])?.trim_end())?;
            let closing = ids[start..].iter().position(|id| Some(id) == so_far.last()).map(|at| start + at + 1);
            let end = if ids.starts_with(&so_far) { Some(so_far.len()) } else { closing };
            let lost = || invalid(format_args!("the chat template does not show message {} as a reply", turn + 1));
            learned.push(start..end.filter(|&end| end > start).ok_or_else(lost)?);
        }
        Ok(Tokens { ids, learned })
    }
}
