//! The baseline and the recall of each class, which are printed beside a score.

use serde_json::{Value, json};
use tefra_models::{Baseline, ClassScore};

use crate::output::{counted, labelled};

/// The most classes that get a line: those that fare worst.
const SHOWN_CLASSES: usize = 20;

/// Adds the baseline of the score under `key` to a result, and gives its lines.
pub fn report(baseline: &Baseline, key: &str, json: &mut Value) -> Vec<String> {
    let Baseline { guessing, method, classes, .. } = baseline;
    json[format!("guessing_{key}")] = json!(guessing);
    let mut lines = vec![labelled("guessing", format_args!("{guessing:.4} by {method}"))];
    if classes.is_empty() {
        return lines;
    }
    let object = |class: &ClassScore| json!({ "label": class.label, "items": class.items, "recall": class.recall });
    json["classes"] = classes.iter().map(object).collect();
    let mut worst = Vec::from_iter(classes);
    if worst.len() > SHOWN_CLASSES {
        worst.sort_by(|a, b| a.recall.unwrap_or(f64::INFINITY).total_cmp(&b.recall.unwrap_or(f64::INFINITY)));
    }
    lines.extend(worst.iter().take(SHOWN_CLASSES).map(|ClassScore { label, items, recall, .. }| match recall {
        Some(recall) => labelled("recall", format_args!("{recall:.4} for {label:?}, over {}", counted(*items, "item"))),
        None => labelled("recall", format_args!("unknown for {label:?}, of which no item was measured")),
    }));
    let others = worst.len().saturating_sub(SHOWN_CLASSES);
    lines.extend((others > 0).then(|| labelled("recall", format_args!("of {others} more classes under --json"))));
    lines
}
