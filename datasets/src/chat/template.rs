//! Chat templates, rendered as `transformers` renders them.

use std::collections::BTreeMap;
use std::fmt::{self, Write};
use std::sync::Arc;
use std::time::SystemTime;

use chrono::{DateTime, Utc};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, Value};
use serde::Serialize;
use tefra::Result;

use crate::messages::invalid;

const NAME: &str = "chat_template";
/// The instructions that one rendering may take, and so many more for each message. Published templates need hundreds.
const FUEL: u64 = 100_000;

/// A turn in a chat.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks: `system`, `user`, `assistant`, or another that the template knows.
    pub role: String,
    /// What they say.
    pub content: String,
}

impl Message {
    /// One of any role.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }

    /// Instructions for the whole chat.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content)
    }

    /// What the model is asked.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content)
    }

    /// What the model replies.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content)
    }
}

/// The Jinja template that turns a chat into the text that a model was trained on. Clones are cheap.
///
/// ```
/// use tefra_datasets::{ChatTemplate, Message};
///
/// let source = "{% for m in messages %}{{ m.role }}: {{ m.content.strip() }}{{ eos_token }}{% endfor %}";
/// let template = ChatTemplate::new(source, [("eos_token", "</s>")])?;
/// assert_eq!(template.render(&[Message::user(" Hello ")])?, "user: Hello</s>");
/// # Ok::<(), tefra::Error>(())
/// ```
#[derive(Clone)]
pub struct ChatTemplate {
    environment: Arc<Environment<'static>>,
    /// In place of the present.
    time: Option<DateTime<Utc>>,
}

impl ChatTemplate {
    /// Compiles a template, which can use these special tokens by their names, such as `bos_token`.
    pub fn new(source: &str, tokens: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>) -> Result<Self> {
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        environment.set_syntax(syntax.map_err(failure)?);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |message: String| {
            Err::<String, _>(minijinja::Error::new(ErrorKind::InvalidOperation, message))
        });
        tokens.into_iter().for_each(|(name, token)| environment.add_global(name.into(), token.into()));
        // `transformers` has these tags to mark the replies, which are found without them here.
        let mut source = source.replace("\r\n", "\n");
        for (open, (tag, plain)) in ["{% ", "{%- "]
            .into_iter()
            .flat_map(|open| [("generation ", "if true "), ("endgeneration ", "endif ")].map(|tags| (open, tags)))
        {
            source = source.replace(&format!("{open}{tag}"), &format!("{open}{plain}"));
        }
        environment.add_template_owned(NAME, source).map_err(failure)?;
        Ok(Self { environment: environment.into(), time: None })
    }

    /// The text of a whole chat. Encode it with no tokens added, since it has its own.
    pub fn render(&self, messages: &[Message]) -> Result<String> {
        self.apply(messages, false)
    }

    /// The text of a chat and the start of the model's next reply: `add_generation_prompt` in `transformers`.
    pub fn prompt(&self, messages: &[Message]) -> Result<String> {
        self.apply(messages, true)
    }

    /// The same, with 26 July 2024 as the date, which is Llama 3's own default. Training data must not change overnight.
    pub(super) fn on_a_fixed_day(&self) -> Self {
        Self { time: DateTime::from_timestamp(1_721_952_000, 0), ..self.clone() }
    }

    fn apply(&self, messages: &[Message], starts_reply: bool) -> Result<String> {
        let time = self.time.unwrap_or_else(|| SystemTime::now().into());
        let strftime = move |format: String| {
            let mut text = String::new();
            let written = write!(text, "{}", time.format(&format));
            written
                .map(|()| text)
                .map_err(|_| minijinja::Error::new(ErrorKind::InvalidOperation, "a bad format of time"))
        };
        let variables = BTreeMap::from([
            ("messages", Value::from(Serde(messages))),
            ("add_generation_prompt", starts_reply.into()),
            ("tools", Value::from(())),
            ("documents", Value::from(())),
            ("strftime_now", Value::from_function(strftime)),
        ]);
        let mut environment = Environment::clone(&self.environment);
        environment.set_fuel(Some(FUEL * (messages.len() as u64 + 1)));
        environment.get_template(NAME).and_then(|template| template.render(variables)).map_err(failure)
    }
}

fn failure(cause: minijinja::Error) -> tefra::Error {
    invalid(format_args!("the chat template fails: {cause}"))
}

impl fmt::Debug for ChatTemplate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ChatTemplate").finish_non_exhaustive()
    }
}
