//! No output replaces an input, a file of another kind, or a run that lives; and none leaks data.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use crate::harness::{expect_error, json, stripes, within};
use crate::resume::{files, start_until};

const TRAIN: &str = "train mlp --data . --device cpu --steps 3";

fn train(data: &TempDir, flags: &str) -> Command {
    within(data, &format!("{TRAIN} {flags}"))
}

#[test]
fn an_output_replaces_only_an_earlier_one_of_its_kind() {
    let data = stripes(4, 4);
    json(&mut train(&data, "--record run.trace"));
    fs::write(data.path().join("mine"), "<!doctype html>\n").unwrap();
    let commands = [
        &format!("{TRAIN} --record"),
        &format!("{TRAIN} --profile-html"),
        &format!("{TRAIN} --profile-perfetto"),
        "trace export run.trace --format html --out",
        "trace export run.trace --format perfetto --out",
        "trace export run.trace --format dot --out",
        &format!("{TRAIN} --flight-recorder"),
        "machine probe --device cpu --out",
    ];
    let before = files(data.path());
    for file in ["mine", "train-labels-idx1-ubyte"] {
        for words in commands {
            expect_error(1, &mut within(&data, &format!("{words} {file}")), &[file, "it exists, and is not a"]);
        }
        for variable in ["TEFRA_RECORD", "TEFRA_FLIGHT_RECORDER"] {
            expect_error(1, train(&data, "").env(variable, file), &[variable, "it exists, and is not a trace"]);
        }
    }
    assert!(files(data.path()) == before);
    for (number, words) in commands[..6].iter().enumerate() {
        (0..2).for_each(|_| drop(json(&mut within(&data, &format!("{words} output{number}")))));
    }
}

#[test]
fn a_variable_that_is_still_set_keeps_both_traces() {
    let data = stripes(4, 4);
    for steps in [2, 3, 4] {
        let words = format!("train mlp --data . --device cpu --steps {steps}");
        json(within(&data, &words).env("TEFRA_RECORD", "a.trace"));
    }
    let last = |name| json(&mut within(&data, &format!("trace show {name}")))["last_step"].as_u64().unwrap();
    let first = last("a.trace");
    assert_eq!([last("a.2.trace"), last("a.3.trace")], [first + 1, first + 2]);
}

#[test]
fn structure_only_holds_by_whatever_road_a_recording_begins() {
    let data = stripes(4, 4);
    json(train(&data, "--record flag.trace").env("TEFRA_RECORD_STRUCTURE_ONLY", "1"));
    json(train(&data, "--record other.trace --structure-only").env("TEFRA_RECORD", "variable.trace"));
    for name in ["flag.trace", "variable.trace"] {
        let shown = json(&mut within(&data, &format!("trace show {name}")));
        assert!(shown["structure_only"] == true && shown["tensors"] == 0, "{name}: {shown}");
    }
    let with_flag = |flags: &str| train(&data, &format!("--record a.trace --structure-only {flags}"));
    expect_error(2, &mut with_flag("--flight-recorder crash.trace"), &["--structure-only", "--flight-recorder"]);
    expect_error(2, with_flag("").env("TEFRA_FLIGHT_RECORDER", "crash.trace"), &["holds the run's data"]);
    let mut flight = train(&data, "--flight-recorder crash.trace");
    expect_error(1, flight.env("TEFRA_RECORD_STRUCTURE_ONLY", "1"), &["holds the run's data"]);
}

#[test]
fn a_folder_is_refused_for_any_file_that_the_run_would_write() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("a.txt"), "to be or not\n".repeat(20)).unwrap();
    let start = "train gpt-tiny --data a.txt --device cpu --context 8 --steps 1 --out .";
    for name in ["tokenizer.json", "generation_config.json", "tokenizer_config.json", "special_tokens_map.json"] {
        let path = folder.path().join(name);
        fs::write(&path, "mine").unwrap();
        expect_error(1, &mut within(&folder, start), &[name, "--overwrite"]);
        assert_eq!(fs::read(&path).unwrap(), b"mine");
        fs::remove_file(path).unwrap();
    }
    json(&mut within(&folder, start));
    let before = files(folder.path());
    for input in ["--from .", "--from best", "--tokenizer tokenizer.json"] {
        expect_error(1, &mut within(&folder, &format!("{start} --overwrite {input}")), &["would replace the input"]);
    }
    assert!(files(folder.path()) == before);
}

#[test]
fn an_overwritten_run_stays_whole_until_the_new_one_has_a_checkpoint() {
    let data = stripes(4, 4);
    let run = data.path().join("run");
    json(&mut train(&data, "--out run"));
    let before = files(&run);
    expect_error(1, &mut train(&data, "--out run --overwrite --learning-rate 1e30 --validate-every 3"), &["diverged"]);
    assert!(files(&run) == before);

    json(&mut train(&data, "--out run --overwrite --seed 1"));
    json(&mut train(&data, "--out fresh --seed 1"));
    crate::resume::assert_same_files(&run, &data.path().join("fresh"));
}

#[test]
fn quantize_replaces_a_model_only_on_request_and_a_live_run_never() {
    let data = stripes(4, 4);
    let quantize = |flags: &str| within(&data, &format!("quantize a --device cpu --out {flags}"));
    json(&mut train(&data, "--out a"));
    json(&mut train(&data, "--out b --seed 1"));
    let before = files(&data.path().join("b"));
    expect_error(1, &mut quantize("b"), &["--overwrite"]);
    expect_error(1, &mut quantize("b/best"), &["model.safetensors", "--overwrite"]);
    assert!(files(&data.path().join("b")) == before);
    json(&mut quantize("b/best --overwrite"));
    assert!(fs::read_to_string(data.path().join("b/best/config.json")).unwrap().contains("quantization"));

    let mut endless = within(&data, "train mlp --data . --device cpu --steps 100000000 --out live");
    let mut child = start_until(&mut endless, &data.path().join("live"), 1);
    let refusals = ["live --overwrite", "live/best --overwrite"].map(|flags| quantize(flags).output().unwrap());
    child.kill().unwrap();
    child.wait().unwrap();
    for refusal in refusals {
        assert!(String::from_utf8(refusal.stderr).unwrap().contains("another run is writing there"));
    }
}
