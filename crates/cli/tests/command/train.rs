//! `tefra train`.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use crate::harness::{expect_error, expect_status, json, stripes, tefra};

/// On the CPU: for what no device changes, and where a software driver would take long to build its pipelines.
fn train(words: &str, data: &TempDir) -> Command {
    let mut command = tefra(&format!("train {words} --device cpu --data"));
    command.arg(data.path());
    command
}

#[test]
fn the_default_data_needs_no_file_and_is_learned() {
    let result = json(&mut tefra("train mlp --steps 30"));
    assert_eq!(result["steps"], 30);
    assert!(result["accuracy"].as_f64().unwrap() > 0.65 && result["loss"].as_f64().unwrap() < 1.0, "{result}");
}

#[test]
fn both_models_are_sized_to_the_data_and_learn_it() {
    let data = stripes(9, 17);
    for recipe in ["mlp", "cnn"] {
        let result = json(&mut train(&format!("{recipe} --epochs 6 --batch-size 6"), &data));
        assert!(result["steps"] == 18 && result["accuracy"] == 1.0, "{result}");
    }
}

#[test]
fn two_runs_with_one_seed_write_identical_weights() {
    let data = stripes(8, 8);
    let weights = |seed| {
        let out = data.path().join("runs/nested");
        let mut command = tefra(&format!("train cnn --steps 5 --batch-size 8 --seed {seed} --overwrite --data"));
        expect_status(0, command.arg(data.path()).arg("--out").arg(&out));
        fs::read(out.join("model.safetensors")).unwrap()
    };
    let first = weights(1);
    assert!(first == weights(1));
    assert!(first != weights(2));
}

#[test]
fn steps_run_exactly_over_as_many_epochs_as_they_take() {
    let data = stripes(4, 4);
    for (flags, steps) in [("", 5), ("--steps 1", 1), ("--steps 7 --epochs 1 --batch-size 8", 7)] {
        let result = json(&mut train(&format!("mlp {flags}"), &data));
        assert!(result["steps"] == steps && result["loss"].is_f64(), "{flags}: {result}");
    }
}

#[test]
fn accumulated_batches_follow_one_that_is_so_many_times_larger() {
    let data = stripes(4, 4);
    let [large, accumulated] = ["--batch-size 6", "--batch-size 2 --accumulate 3"]
        .map(|flags| json(&mut train(&format!("mlp --epochs 2 {flags}"), &data)));
    assert!(large["steps"] == 6 && accumulated["steps"] == 6);
    let [large, accumulated] = [large, accumulated].map(|result| result["loss"].as_f64().unwrap());
    assert!((large - accumulated).abs() < 1e-5 * large, "{large} and {accumulated}");
    expect_error(1, &mut train("mlp --batch-size 8 --accumulate 3", &data), &["3 batches of 8", "at most 20"]);
}

#[test]
fn a_run_stops_early_and_succeeds_once_its_accuracy_no_longer_rises() {
    let result = json(&mut train("mlp --epochs 100 --batch-size 4 --patience 20", &stripes(4, 4)));
    assert!(result["stopped_early"] == true && result["interrupted"] == false && result["accuracy"] == 1.0, "{result}");
    assert_eq!(result["steps"], result["best_step"].as_u64().unwrap() + 20 * 5);
}

#[test]
fn a_pipe_gets_the_device_and_plain_lines_but_no_bar() {
    let printed = expect_status(0, &mut train("mlp --steps 200", &stripes(4, 4)));
    for part in ["cpu: ", "`cpu` was asked for", "step 200/200  loss ", " left  ", "images/s"] {
        assert!(printed.stderr.contains(part), "expected {part:?} in\n{}", printed.stderr);
    }
    assert!(printed.stderr.lines().count() < 20 && !printed.stderr.contains(['\r', '\x1b']), "{}", printed.stderr);
    assert!(printed.stdout.contains("accuracy   1.0000"), "{}", printed.stdout);
}

#[test]
fn a_damaged_or_missing_file_fails_by_name() {
    let data = stripes(8, 8);
    let path = data.path().join("t10k-images-idx3-ubyte");
    fs::write(&path, &fs::read(&path).unwrap()[..100]).unwrap();
    expect_error(1, &mut train("cnn", &data), &[path.to_str().unwrap(), "cut short"]);
    fs::remove_file(&path).unwrap();
    expect_error(1, &mut train("cnn", &data), &[path.to_str().unwrap(), "missing"]);
    expect_error(1, &mut tefra("train cnn --data fashion"), &["fashion: there is no such folder", "fashion-mini"]);
}

#[test]
fn data_that_does_not_suit_the_recipe_is_refused() {
    let data = stripes(7, 30);
    expect_error(1, &mut train("cnn", &data), &["at least 8 x 8", "7 x 30"]);
    expect_error(1, &mut train("mlp --batch-size 21", &data), &["batch size is 21; expected 1 to 20"]);
}

#[test]
fn an_unwritable_out_fails_before_any_training() {
    let data = stripes(4, 4);
    let file = data.path().join("train-labels-idx1-ubyte");
    let printed = expect_status(1, train("mlp", &data).arg("--out").arg(&file));
    assert!(printed.stderr.contains(file.to_str().unwrap()) && !printed.stderr.contains("loss"), "{}", printed.stderr);
}

#[test]
fn a_run_that_diverges_fails_and_keeps_the_earlier_weights() {
    let data = stripes(4, 4);
    let weights = data.path().join("model.safetensors");
    fs::write(&weights, "earlier").unwrap();
    expect_error(1, train("mlp --learning-rate 1e30 --overwrite", &data).arg("--out").arg(data.path()), &["diverged"]);
    assert_eq!(fs::read(weights).unwrap(), b"earlier");
}
