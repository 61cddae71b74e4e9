//! `--profile` and its flags.

use serde_json::Value;

use crate::harness::{expect_error, expect_status, json, stripes, tefra};

fn rows<'a>(profile: &'a Value, table: &str) -> &'a [Value] {
    profile[table].as_array().unwrap()
}

#[test]
fn every_dispatch_of_a_hundred_steps_joins_to_a_decision_and_a_line_and_none_draws_advice() {
    let data = stripes(8, 8);
    let result = json(tefra("train cnn --steps 100 --batch-size 4 --profile --data").arg(data.path()));
    let profile = &result["profile"];
    assert_eq!([&profile["steps"], &profile["unjoined_dispatches"]], [100, 0]);
    assert_eq!(profile["truncated"], false);
    // On a loaded machine, a loader may truly fall behind steps this small.
    assert!(rows(profile, "advice").iter().all(|advice| advice["kind"] == "starved_loader"), "{}", profile["advice"]);

    let is_copy = |row: &&Value| row["name"] == "upload" || row["name"] == "download";
    let mut dispatches = 0;
    for kernel in rows(profile, "by_kernel").iter().filter(|row| !is_copy(row)) {
        assert!(kernel["decisions"][0]["chosen"].is_string(), "{kernel}");
        let is_in_models = |operation: &Value| operation["source"].as_str().unwrap().contains("models");
        assert!(kernel["source"].is_string() && rows(kernel, "operations").iter().all(is_in_models), "{kernel}");
        dispatches += kernel["count"].as_u64().unwrap();
    }
    assert_eq!(profile["dispatches"], dispatches);
    for (module, backward) in
        ["conv1", "conv2", "conv3", "out"].into_iter().flat_map(|name| [(name, false), (name, true)])
    {
        let row = rows(profile, "by_scope").iter().find(|row| row["name"] == module && row["backward"] == backward);
        assert!(row.is_some_and(|row| row["count"].as_u64() >= Some(100)), "{module} {backward}: {row:?}");
    }
}

#[test]
fn a_small_window_is_stated_on_the_first_line_and_the_result_still_follows() {
    let data = stripes(4, 4);
    let text = expect_status(0, tefra("train mlp --steps 10 --profile-window 2 --data").arg(data.path())).stdout;
    assert!(text.starts_with("! Truncated") && text.contains("\naccuracy "), "{text}");
    assert!(text.lines().all(|line| line.chars().count() <= 120), "{text}");
}

#[test]
fn profiling_changes_no_result() {
    let data = stripes(4, 4);
    let results = ["", "--profile", "--profile-isolated"]
        .map(|flag| json(tefra(&format!("train mlp --steps 6 {flag} --data")).arg(data.path())));
    assert!(results.iter().all(|result| result["loss"] == results[0]["loss"]));
    assert_eq!(results.map(|result| result["profile"]["isolated"].as_bool()), [None, Some(false), Some(true)]);
}

#[test]
fn a_benchmark_is_profiled_while_it_is_timed_and_writes_both_files() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = tefra("bench matmul --size 32 --window 0.001 --profile-html p.html --profile-perfetto p.json");
    let result = json(command.current_dir(folder.path()));
    let matmul = rows(&result["profile"], "by_kernel").iter().find(|row| row["name"] == "matmul 32x32x32").unwrap();
    assert!(matmul["count"].as_u64() >= result["steps"].as_u64(), "{result}");
    let [page, timeline] = ["p.html", "p.json"].map(|name| std::fs::read_to_string(folder.path().join(name)).unwrap());
    assert!(page.starts_with("<!doctype html>") && page.contains("matmul 32x32x32"));
    let timeline: Value = serde_json::from_str(&timeline).unwrap();
    assert!(rows(&timeline, "traceEvents").iter().any(|event| event["name"] == "matmul 32x32x32"));
}

#[test]
fn a_file_that_cannot_be_written_or_an_empty_window_stops_the_command_before_it_trains() {
    let folder = tempfile::tempdir().unwrap();
    for path in [folder.path().join("missing/p.html"), folder.path().into()] {
        let printed = expect_status(1, tefra("train mlp --profile-html").arg(&path));
        assert!(
            printed.stderr.contains(path.to_str().unwrap()) && !printed.stderr.contains("loss"),
            "{}",
            printed.stderr
        );
    }
    expect_error(2, &mut tefra("bench mlp --profile-window 0"), &["--profile-window", "at least 1"]);
}
