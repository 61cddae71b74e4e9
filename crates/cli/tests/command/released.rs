//! Files that the first release wrote, in `tests/released`, still give what they did.

use std::fs;

use serde_json::Value;

use crate::harness::{json, within};

/// Cargo runs tests in their package's folder.
const FOLDER: &str = "tests/released";

fn on_cpu(words: &str) -> Value {
    json(&mut within(FOLDER, &format!("{words} --device cpu")))
}

#[track_caller]
fn assert_near(got: &Value, want: f64, tolerance: f64) {
    assert!((got.as_f64().unwrap() / want - 1.0).abs() < tolerance, "{got}, expected {want}");
}

#[test]
fn a_stopped_run_opens_and_resumes_with_the_rows_that_it_held_out() {
    assert_near(&on_cpu("eval run-stopped --data houses.csv")["rmse"], 1582.37, 1e-4);
    assert_near(&on_cpu("predict run-stopped new.csv")["results"][1]["value"], 489_698.9, 1e-5);

    let copy = tempfile::tempdir().unwrap();
    for entry in fs::read_dir(format!("{FOLDER}/run-stopped")).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), copy.path().join(entry.file_name())).unwrap();
    }
    let resumed = json(within(FOLDER, "train --data houses.csv --resume").arg(copy.path()));
    // Two thousand steps magnify the rounding of another processor.
    assert_near(&resumed["rmse"], 4211.59, 0.1);
    let measured = json(within(FOLDER, "eval --data houses.csv --held-out --device cpu").arg(copy.path()));
    assert_near(&measured["rmse"], resumed["rmse"].as_f64().unwrap(), 1e-6);
    assert_eq!(measured["items"], 6);
}

#[test]
fn quantized_models_traces_and_machine_files_open() {
    assert_near(&on_cpu("eval cnn-int8 --data fashion-mini")["accuracy"], 0.759, 3e-3);
    assert_near(&on_cpu("eval gpt-int8 --data text.txt")["perplexity"], 6.63, 2e-3);
    let mut generate = within(FOLDER, "generate gpt-int8 --device cpu --tokens 24 --temperature 0 --prompt");
    assert_eq!(json(generate.arg("The "))["text"], "sores so sores she are s");
    assert_eq!(on_cpu("trace replay table.trace --check")["passed"], true);
    assert_eq!(on_cpu("trace find-nan nan.trace")["found"], true);
    json(&mut within(FOLDER, "machine fit table.trace --machine probe.vx"));
}
