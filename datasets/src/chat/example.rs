//! The forms in which people write an example to fine-tune on.

use serde_json::{Map, Value};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::Message;
use crate::messages::{listed, quoted};

const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];
/// Keys whose content would be lost.
const UNSUPPORTED: [&str; 5] = ["tools", "tool_calls", "function_call", "reasoning_content", "thinking"];

/// What one record teaches.
#[derive(Debug, PartialEq)]
pub enum Example {
    /// All of it is learned.
    Text(String),
    /// Each message, and whether it is learned.
    Chat(Vec<(Message, bool)>),
    /// As a chat if there is a template, and otherwise the one straight after the other.
    Completion { system: Option<String>, prompt: String, separator: &'static str, completion: String },
}

type Record = Map<String, Value>;

/// A key that is `null` is absent, as a table's empty cell is.
fn get<'a>(record: &'a Record, key: &str) -> Option<&'a Value> {
    record.get(key).filter(|value| !value.is_null())
}

fn kind_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "a boolean",
        Value::Number(_) => "a number",
        Value::String(_) => "text",
        Value::Array(_) => "a list",
        Value::Object(_) => "an object",
    }
}

fn object(value: &Value) -> Result<&Record, String> {
    let record = value.as_object().ok_or_else(|| format!("expected an object, but this is {}", kind_of(value)))?;
    let has_content =
        |key: &&str| get(record, key).is_some_and(|value| *value != "" && *value != Value::Array(Vec::new()));
    UNSUPPORTED.into_iter().find(has_content).map_or(Ok(record), |key| Err(format!("Tefra does not train on `{key}`")))
}

fn optional_text(record: &Record, key: &str) -> Result<Option<String>, String> {
    let as_text = |value: &Value| {
        value.as_str().map(String::from).ok_or_else(|| format!("`{key}` is {}; expected text", kind_of(value)))
    };
    get(record, key).map(as_text).transpose()
}

fn text(record: &Record, key: &str) -> Result<String, String> {
    optional_text(record, key)?.ok_or_else(|| format!("`{key}` is missing"))
}

/// The messages under a key. A reply is learned if replies are, unless its `weight` is 0.
fn messages(record: &Record, key: &str, learns_replies: bool) -> Result<Vec<(Message, bool)>, String> {
    let message = |value: &Value| {
        let message = object(value)?;
        let role = text(message, "role")?;
        if !ROLES.contains(&&role[..]) {
            return Err(format!("its role is {}; expected one of {}", quoted(&role), ROLES.join(", ")));
        }
        let content = match get(message, "content") {
            Some(Value::Array(parts)) => {
                parts.iter().map(|part| text(object(part)?, "text")).collect::<Result<_, _>>()?
            }
            _ => text(message, "content")?,
        };
        let weight =
            get(message, "weight").map_or(Some(1.0), Value::as_f64).filter(|weight| [0.0, 1.0].contains(weight));
        let is_learned =
            weight.ok_or("its `weight` is neither 0 nor 1")? == 1.0 && learns_replies && role == "assistant";
        Ok((Message { role, content }, is_learned))
    };
    let value = get(record, key).ok_or_else(|| format!("`{key}` is missing"))?;
    let list = value.as_array().ok_or_else(|| format!("`{key}` is {}; expected a list of messages", kind_of(value)))?;
    (1..)
        .zip(list)
        .map(|(number, value)| message(value).map_err(|cause| format!("in message {number}, {cause}")))
        .collect()
}

impl Example {
    /// Of a record with several forms, the first is taken: published ones often add a `text` that joins the rest.
    pub fn parse(record: &Value) -> Result<Self, String> {
        let record = object(record)?;
        let has = |key| get(record, key).is_some();
        let completion = |prompt, separator, key| {
            let system = optional_text(record, "system")?.filter(|system| !system.is_empty());
            Ok::<_, String>(Self::Completion { system, prompt, separator, completion: text(record, key)? })
        };
        let example = if has("messages") {
            Self::Chat(messages(record, "messages", true)?)
        } else if get(record, "completion").is_some_and(Value::is_array) {
            Self::Chat([messages(record, "prompt", false)?, messages(record, "completion", true)?].concat())
        } else if has("completion") || has("prompt") && !has("instruction") && !has("text") {
            completion(text(record, "prompt")?, "", "completion")?
        } else if has("instruction") {
            let input = optional_text(record, "input")?.filter(|input| !input.trim().is_empty());
            let prompt =
                input.into_iter().fold(text(record, "instruction")?, |task, input| format!("{task}\n\n{input}"));
            completion(prompt, "\n\n", "output")?
        } else if has("text") {
            Self::Text(text(record, "text")?)
        } else {
            let forms = "`messages`; `prompt` and `completion`; `instruction`, `input` and `output`; or `text`";
            return Err(format!("expected {forms}. Its keys are {}", listed(record.keys())));
        };
        match &example {
            Self::Chat(turns) if !turns.iter().any(|(_, is_learned)| *is_learned) => {
                Err("it has no reply of the `assistant` to learn".into())
            }
            Self::Chat(turns) if turns[0].1 => Err("it starts with a reply; expected a message before that".into()),
            _ => Ok(example),
        }
    }

    /// Whether all that it would teach is blank.
    pub fn is_blank(&self) -> bool {
        match self {
            Self::Text(text) | Self::Completion { completion: text, .. } => text.trim().is_empty(),
            Self::Chat(turns) => {
                turns.iter().all(|(message, is_learned)| !is_learned || message.content.trim().is_empty())
            }
        }
    }

    /// That of the first thing that the user says, so that two answers to one question are held out together.
    pub fn digest(&self) -> u64 {
        let opening = match self {
            Self::Text(text) | Self::Completion { prompt: text, .. } => text,
            Self::Chat(turns) => {
                &turns.iter().find(|(message, _)| message.role == "user").unwrap_or(&turns[0]).0.content
            }
        };
        xxh3_64_with_seed(opening.as_bytes(), 0)
    }
}
