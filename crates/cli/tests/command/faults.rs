//! The command under kills, full disks, memory limits and hostile names.

use std::fs;
use std::time::Duration;

use tefra::nn::StateDict;

use crate::harness::{expect_error, expect_status, has_vulkan, json, stripes, tefra, within};
use crate::resume::{assert_same_files, start_until};

const RUN: &str = "train mlp --data . --device cpu --batch-size 3 --validate-every 5 --save-every 2";

/// The step of a run's checkpoint, which must open whole if it is there.
fn saved_step(run: &std::path::Path) -> usize {
    let path = run.join("checkpoint.safetensors");
    let checkpoint = path.exists().then(|| StateDict::load(path, &tefra::Device::cpu().unwrap()).unwrap());
    checkpoint.map_or(0, |checkpoint| checkpoint.metadata("step").unwrap().parse().unwrap())
}

#[test]
fn a_run_killed_at_random_moments_keeps_a_whole_checkpoint_and_ends_with_the_same_bytes() {
    let kills = if std::env::var_os("TEFRA_LONG").is_some_and(|long| long == "1") { 200 } else { 8 };
    let (data, words) = (stripes(6, 6), format!("{RUN} --steps {}", 20 * kills));
    json(&mut within(&data, &format!("{words} --out whole")));
    let (run, mut step, mut landed) = (data.path().join("killed"), 0, 0);
    for kill in 0..kills {
        let words = if kill == 0 { &format!("{words} --out killed") } else { "train --resume killed" };
        // Three kills in four wait for new work, and the rest strike while the run starts or resumes.
        let (draw, logged) =
            (kill as u64 * 7919 % 4001, fs::read_to_string(run.join("metrics.jsonl")).unwrap_or_default());
        let mut child =
            start_until(&mut within(&data, words), &run, if kill % 4 == 3 { 0 } else { logged.lines().count() + 1 });
        std::thread::sleep(Duration::from_micros(draw * if kill % 4 == 3 { 3 } else { 1 }));
        child.kill().unwrap();
        landed += usize::from(!child.wait().unwrap().success());
        assert!(saved_step(&run) >= step);
        step = saved_step(&run);
    }
    eprintln!("{landed} of {kills} kills met a live run, whose checkpoint reached step {step}");
    assert!(landed > 0);
    json(&mut within(&data, "train --resume killed"));
    assert_same_files(&run, &data.path().join("whole"));
}

/// A bound on the size of files fails a write part-way, as a full disk does.
#[cfg(unix)]
#[test]
fn a_disk_that_fills_during_a_save_costs_no_checkpoint() {
    use std::process::{Command, Stdio};

    let (data, words) = (stripes(6, 6), format!("{RUN} --steps 300 --save-every 40").replace("--save-every 2 ", ""));
    json(&mut within(&data, &format!("{words} --out whole")));
    let run = data.path().join("full");
    let mut child = start_until(&mut within(&data, &format!("{words} --out full")), &run, 60);
    child.kill().and_then(|()| child.wait()).unwrap();
    let (step, size) = (saved_step(&run), fs::metadata(run.join("checkpoint.safetensors")).unwrap().len());
    // In the logs, in the model's weights, and in the checkpoint.
    for bytes in [512, size / 4, size - 512] {
        let mut command = Command::new("sh");
        command.args(["-c", &format!("trap '' XFSZ; ulimit -f {}; exec \"$0\" train --resume full", bytes / 512)]);
        command.arg(tefra("").get_program()).current_dir(&data).stdin(Stdio::null());
        expect_error(1, &mut command, &["full/", "File too large"]);
        assert_eq!(saved_step(&run), step);
    }
    json(&mut within(&data, "train --resume full"));
    assert_same_files(&run, &data.path().join("whole"));
}

#[test]
fn past_the_memory_limit_a_command_fails_with_both_sizes_on_either_back_end() {
    let data = stripes(16, 16);
    for device in ["cpu", "vulkan"].into_iter().filter(|&device| device == "cpu" || has_vulkan()) {
        // The first layer has 256 x 128 weights. They fit the second limit, and their moments do not.
        for (limit, bytes) in [("100KiB", "limit is 102400 bytes"), ("0.25 MB", "limit is 250000 bytes")] {
            let mut train = within(&data, &format!("train mlp --data . --steps 1 --device {device}"));
            expect_error(1, train.env("TEFRA_MEMORY_LIMIT", limit), &["out of memory", "bytes were requested", bytes]);
        }
    }
    let unclear = expect_status(2, tefra("train mlp --device cpu").env("TEFRA_MEMORY_LIMIT", "lots"));
    assert!(unclear.stderr.contains("256MiB"), "{}", unclear.stderr);
}

#[cfg(unix)]
#[test]
fn no_name_of_a_file_or_a_column_steers_the_terminal() {
    let (folder, name) = (tempfile::tempdir().unwrap(), "a\u{1b}[2J\u{9b}\r");
    let rows = String::from_iter((0..20).map(|row| format!("{row},\u{1b}[1m{}\n", row % 2)));
    fs::write(folder.path().join(format!("{name}.csv")), format!("x\u{7},y\n{rows}")).unwrap();
    let commands = [
        (0, "train mlp --target y --steps 1 --device cpu --data NAME.csv --out NAME"),
        (0, "predict --device cpu NAME NAME.csv"),
        (1, "trace show NAME.csv"),
    ];
    for (status, words) in commands {
        let mut command = within(&folder, "");
        let printed = expect_status(status, command.args(words.split(' ').map(|word| word.replace("NAME", name))));
        let all = printed.stdout + &printed.stderr;
        assert!(all.contains(r"a\u{1b}[2J") && !all.contains(|c: char| c.is_control() && c != '\n'), "{all:?}");
    }
}

#[test]
fn the_doctor_reports_each_check_and_fails_if_one_does() {
    let printed = expect_status(0, &mut tefra("doctor --device cpu --json"));
    let result: serde_json::Value = serde_json::from_str(&printed.stdout).unwrap();
    assert!(printed.stderr.contains("checking   1 of 19: elementary functions"), "{}", printed.stderr);
    let rates = result["rates"].as_array().unwrap();
    assert!(rates.len() == 4 && rates.iter().all(|rate| rate["value"].as_f64() > Some(0.0)), "{rates:?}");
    assert!(result["passed"] == true && result["checks"][0]["against"] == "f64", "{result}");
    let report = expect_status(1, tefra("doctor --device cpu").env("TEFRA_MEMORY_LIMIT", "100kB")).stdout;
    for part in ["TEFRA_MEMORY_LIMIT=100kB", "driver", "ok     random bits", "FAILED long sums", "out of memory"] {
        assert!(report.contains(part), "{part} is not in\n{report}");
    }
}
