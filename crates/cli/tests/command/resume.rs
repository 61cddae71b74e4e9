//! The folder of `tefra train --out`: stopping, resuming, and what is never overwritten.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use crate::harness::{expect_error, expect_status, json, stripes, tefra, within};

const RUN: &str = "train mlp --data . --device cpu --steps 120 --batch-size 3 --learning-rate 0.0031415926535897933 \
                   --seed 5 --validate-every 25 --save-every 7";

/// Every file under a folder, by its path there.
pub fn files(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut found = BTreeMap::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let name = PathBuf::from(entry.file_name());
        if entry.path().is_dir() {
            found.extend(files(&entry.path()).into_iter().map(|(path, bytes)| (name.join(path), bytes)));
        } else {
            found.insert(name, fs::read(entry.path()).unwrap());
        }
    }
    found
}

#[track_caller]
pub fn assert_same_files(got: &Path, want: &Path) {
    let (got, want) = (files(got), files(want));
    assert_eq!(Vec::from_iter(got.keys()), Vec::from_iter(want.keys()));
    for (name, bytes) in &want {
        // Events have the time of day.
        let has_times = name.ends_with("events.out.tfevents.tefra");
        let is_same = if has_times { got[name].len() == bytes.len() } else { got[name] == *bytes };
        assert!(is_same, "{} differs", name.display());
    }
}

/// Starts a command, and returns once the run has logged this many lines, or has ended.
pub fn start_until(command: &mut Command, run: &Path, lines: usize) -> Child {
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let logged = || fs::read_to_string(run.join("metrics.jsonl")).ok().map(|text| text.lines().count());
    let start = Instant::now();
    while logged() < Some(lines) && child.try_wait().unwrap().is_none() && start.elapsed().as_secs() < 120 {
        std::thread::sleep(Duration::from_micros(200));
    }
    child
}

#[test]
fn a_run_killed_again_and_again_writes_the_bytes_of_one_never_stopped() {
    let data = stripes(6, 6);
    let expected = json(&mut within(&data, &format!("{RUN} --out whole")));
    let run = data.path().join("killed");
    // From another folder, and with no flag.
    let resume = || {
        let mut command = tefra("train --resume");
        command.arg(&run);
        command
    };
    // Before any checkpoint, as one is written, between two, as the best model is written, and as the run ends.
    let mut command = within(&data, &format!("{RUN} --out killed"));
    for lines in [0, 14, 18, 26, 71, 124] {
        let mut child = start_until(&mut command, &run, lines);
        child.kill().unwrap();
        child.wait().unwrap();
        command = resume();
    }
    // The second time, the run has already ended.
    for _ in 0..2 {
        let result = json(&mut resume());
        for key in ["device", "steps", "seed", "loss", "accuracy", "best_accuracy", "best_step"] {
            assert_eq!(result[key], expected[key], "{key}");
        }
        assert_same_files(&run, &data.path().join("whole"));
    }
}

#[cfg(unix)]
#[test]
fn ctrl_c_saves_the_step_that_it_stops_at() {
    let (data, endless) = (stripes(4, 4), "train mlp --data . --device cpu --steps 100000000 --out run --json");
    let run = data.path().join("run");
    let child = start_until(&mut within(&data, endless), &run, 1);
    assert!(Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]).status().unwrap().success());
    let output = child.wait_with_output().unwrap();
    let result: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(output.status.code() == Some(130) && result["interrupted"] == true, "{result}");
    let checkpoint = tefra::nn::StateDict::load(run.join("checkpoint.safetensors"), &tefra::Device::cpu().unwrap());
    assert_eq!(checkpoint.unwrap().metadata("step"), Some(&*result["steps"].to_string()));
}

#[cfg(unix)]
#[test]
fn a_second_ctrl_c_ends_a_save_that_hangs_and_leaves_a_whole_checkpoint() {
    use std::os::unix::process::ExitStatusExt;

    let data = stripes(4, 4);
    let run = data.path().join("run");
    let endless = "train mlp --data . --device cpu --steps 100000000 --out run";
    let mut child = start_until(&mut within(&data, endless), &run, 1);
    // The plot is written after the checkpoint, and opening a pipe that nobody reads never ends.
    assert!(Command::new("mkfifo").arg(run.join("loss.svg")).status().unwrap().success());
    let interrupt = |child: &Child| Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]).status();
    interrupt(&child).unwrap();
    let (checkpoint, start) = (run.join("checkpoint.safetensors"), Instant::now());
    while child.try_wait().unwrap().is_none() && start.elapsed().as_secs() < 120 {
        if checkpoint.exists() {
            interrupt(&child).unwrap();
        }
        std::thread::sleep(Duration::from_millis(50));
    }
    child.kill().unwrap();
    assert_eq!(child.wait().unwrap().signal(), Some(2));
    tefra::nn::StateDict::load(checkpoint, &tefra::Device::cpu().unwrap()).unwrap();
}

#[cfg(unix)]
#[test]
fn a_run_told_to_stop_resumes_to_the_bytes_of_one_never_stopped() {
    let data = stripes(6, 6);
    json(&mut within(&data, &format!("{RUN} --out whole")));
    let run = data.path().join("stopped");
    let child = start_until(&mut within(&data, &format!("{RUN} --out stopped")), &run, 1);
    Command::new("sh").args(["-c", &format!("kill -TERM {}", child.id())]).status().unwrap();
    child.wait_with_output().unwrap();
    // Flags may be repeated.
    json(&mut within(&data, &format!("{RUN} --out stopped --resume stopped")));
    assert_same_files(&run, &data.path().join("whole"));
}

#[cfg(unix)]
#[test]
fn a_long_validation_gives_way_to_a_signal_and_the_run_is_saved() {
    let folder = tempfile::tempdir().unwrap();
    // One window a step, and fifty thousand held out.
    fs::write(folder.path().join("a.txt"), "to be or not, that is\n".repeat(180_000)).unwrap();
    let words = "train gpt-tiny --data a.txt --device cpu --context 8 --batch-size 1 --steps 2 --out run --json";
    let run = folder.path().join("run");
    let child = start_until(&mut within(&folder, words), &run, 2);
    assert!(Command::new("sh").args(["-c", &format!("kill -TERM {}", child.id())]).status().unwrap().success());
    let output = child.wait_with_output().unwrap();
    let result: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(output.status.code() == Some(130) && result["val_loss"].is_null(), "{result}");
    let checkpoint = tefra::nn::StateDict::load(run.join("checkpoint.safetensors"), &tefra::Device::cpu().unwrap());
    assert_eq!(checkpoint.unwrap().metadata("step"), Some("2"));
}

#[test]
fn a_run_is_replaced_only_on_request_and_resumed_only_as_it_began() {
    let (data, other) = (stripes(4, 4), stripes(4, 5));
    let start = "train mlp --data . --device cpu --steps 3 --out run";
    json(&mut within(&data, start));
    let before = files(&data.path().join("run"));
    let cases = [
        (1, start, "holds a run. Continue that with --resume"),
        (1, "train mlp --data . --device cpu --out run/best", "holds `model.safetensors`"),
        (1, "train --resume run --steps 4", "steps was 3, and is now 4"),
        (1, "train --resume nowhere", "no run to resume"),
        (2, "train cnn --resume run", "is of mlp"),
        (2, "train --resume run --out elsewhere", "its own folder"),
        (2, "train mlp --save-every 2", "--out"),
    ];
    for (status, words, message) in cases {
        expect_error(status, &mut within(&data, words), &[message]);
    }
    expect_error(1, within(&data, "train --resume run --data").arg(other.path()), &["data_checksum was"]);
    assert!(files(&data.path().join("run")) == before);

    json(&mut within(&data, &format!("{start} --overwrite --seed 1")));
    assert_eq!(json(&mut within(&data, "train --resume run"))["seed"], 1);

    let checkpoint = data.path().join("run/checkpoint.safetensors");
    fs::write(&checkpoint, &fs::read(&checkpoint).unwrap()[..2000]).unwrap();
    let printed = expect_status(1, &mut within(&data, "train --resume run"));
    assert!(printed.stderr.contains("checkpoint.safetensors: not a whole"), "{}", printed.stderr);
}
