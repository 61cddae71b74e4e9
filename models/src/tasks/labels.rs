//! A classifier's labels in the `config.json` of `transformers`.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};
use tefra::Result;

use crate::checkpoint::Config;

pub fn read_labels(config: &Config) -> Result<Vec<String>> {
    match config.get("id2label") {
        Some(_) => numbered_labels(config, "id2label"),
        None => Ok((0..config.size("num_labels", 2)?).map(|class| format!("LABEL_{class}")).collect()),
    }
}

/// Labels from an object whose keys are the classes' numbers.
pub fn numbered_labels(config: &Config, key: &str) -> Result<Vec<String>> {
    let mut labels: BTreeMap<String, String> = config.required(key)?;
    config.check_size(key, labels.len())?;
    let missing = |class| config.wrong(key, format_args!("has no label for class {class}"));
    (0..labels.len()).map(|class| labels.remove(&class.to_string()).ok_or_else(|| missing(class))).collect()
}

pub fn write_labels(labels: &[String], config: &mut Value) {
    let numbered = || labels.iter().enumerate();
    config["num_labels"] = labels.len().into();
    config["id2label"] = Map::from_iter(numbered().map(|(class, label)| (class.to_string(), json!(label)))).into();
    config["label2id"] = Map::from_iter(numbered().map(|(class, label)| (label.clone(), json!(class)))).into();
}
