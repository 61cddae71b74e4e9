//! What all commands share: help, exit statuses, `--json`, `--device` and pipes.

use serde_json::Value;

use crate::harness::{expect_error, expect_status, json, tefra};

#[test]
fn wrong_usage_exits_with_2_and_says_what_was_expected() {
    let cases = [
        ("", "Usage"),
        ("trian cnn", "train"),
        ("train", "<RECIPE>"),
        ("train resnet", "mlp, cnn"),
        ("train mlp --steps 0", "at least 1"),
        ("train mlp --epochs many", "at least 1"),
        ("train mlp --learning-rate nan", "positive"),
        ("train mlp --precision f64", "f32"),
        ("train mlp --device cuda", "expected auto, cpu, vulkan"),
        ("bench gpt9", "mlp, cnn, gpt-tiny, resnet18, gpt-char, gpt2, bert, bert-ragged"),
        ("bench mlp --size 8", "only to matmul"),
        ("bench mlp --window 1e300", "too long"),
    ];
    for (words, expected) in cases {
        expect_error(2, &mut tefra(words), &[expected]);
    }
}

#[test]
fn the_flag_beats_the_variable_and_a_missing_device_is_never_replaced() {
    let matmul = "bench matmul --size 8 --window 0.001";
    expect_error(1, tefra(matmul).env("TEFRA_DEVICE", "vulkan:99"), &["vulkan:99", "TEFRA_DEVICE"]);
    assert_eq!(json(tefra(matmul).args(["--device", "cpu"]).env("TEFRA_DEVICE", "vulkan:99"))["device"], "cpu");
}

#[test]
fn a_failure_under_json_is_one_object_too() {
    let printed = expect_status(1, &mut tefra("--json train mlp --data nowhere"));
    let object: Value = serde_json::from_str(&printed.stdout).unwrap();
    assert!(object["error"].as_str().unwrap().contains("nowhere") && printed.stderr.contains("error: nowhere"));
}

#[test]
fn the_help_of_every_command_has_an_example() {
    let (mut waiting, mut seen) = (vec![String::new()], Vec::new());
    while let Some(command) = waiting.pop() {
        let help = expect_status(0, &mut tefra(&format!("{command} --help"))).stdout;
        assert!(help.contains("Example") && help.contains(&format!("\n  tefra{command}")), "{help}");
        let listed = help.lines().skip_while(|&line| line != "Commands:").skip(1).take_while(|line| !line.is_empty());
        let names = listed.filter_map(|line| line.split_whitespace().next()).filter(|&name| name != "help");
        waiting.extend(names.map(|name| format!("{command} {name}")));
        seen.push(command);
    }
    assert!([" train", " trace replay", " machine fit"].iter().all(|command| seen.contains(&command.to_string())));
}

#[test]
fn completions_know_the_commands_and_their_flags() {
    for shell in ["bash", "zsh", "fish", "powershell", "elvish"] {
        let script = expect_status(0, &mut tefra(&format!("completions {shell}"))).stdout;
        assert!(["find-nan", "learning-rate"].iter().all(|word| script.contains(word)), "{shell}");
    }
    expect_error(2, &mut tefra("completions csh"), &["bash"]);
}

#[test]
fn closed_pipes_neither_panic_nor_stop_the_work() {
    let out = tempfile::tempdir().unwrap();
    let mut train = tefra("train mlp --steps 2 --device cpu --out");
    train.arg(out.path());
    for mut command in [train, tefra("devices"), tefra("devices --json"), tefra("--help"), tefra("completions bash")] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let status = command.env("TEFRA_LOG", "info").stdout(writer.try_clone().unwrap()).stderr(writer).status();
        assert_eq!(status.unwrap().code(), Some(0), "{command:?}");
    }
    assert!(out.path().join("model.safetensors").is_file());
}

#[test]
fn without_a_vulkan_driver_the_cpu_is_best_and_the_reason_is_given() {
    let mut command = tefra("devices");
    command.env_remove("TEFRA_DEVICE").env("VK_DRIVER_FILES", "none").env("VK_ICD_FILENAMES", "none");
    let result = json(&mut command);
    assert_eq!(result["devices"].as_array().unwrap().len(), 1);
    assert_eq!(result["best"]["device"], "cpu");
    assert!(result["best"]["reason"].as_str().unwrap().contains(result["unavailable_reason"].as_str().unwrap()));
}
