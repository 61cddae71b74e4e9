//! `--precision`.

use crate::harness::{expect_error, expect_status, has_vulkan, json, stripes, tefra, within};

#[test]
fn each_precision_learns_and_a_resumed_run_keeps_its_own() {
    let data = stripes(4, 4);
    let within = |words: &str| within(&data, words);
    let losses = ["f32", "bf16", "f16"].map(|precision| {
        let result =
            json(&mut within(&format!("train mlp --data . --steps 40 --precision {precision} --out {precision}")));
        assert!(result["precision"] == precision && result["accuracy"] == 1.0, "{result}");
        assert_eq!(json(&mut within(&format!("train --resume {precision}")))["precision"], precision);
        result["loss"].as_f64().unwrap()
    });
    assert!(losses[1..].iter().all(|&loss| loss != losses[0] && (loss / losses[0] - 1.0).abs() < 0.2), "{losses:?}");
    expect_error(1, &mut within("train --resume bf16 --precision f32"), &[r#"precision was "bf16", and is now "f32""#]);
}

#[test]
fn half_is_the_type_that_the_device_has_tensor_cores_for_and_a_lack_of_them_is_said_at_the_start() {
    let data = stripes(4, 4);
    let result = json(&mut within(&data, "train mlp --data . --steps 2 --precision half --device cpu --out run"));
    assert_eq!(result["precision"], "bf16");
    assert!(!std::fs::read_to_string(data.path().join("run/run.json")).unwrap().contains("half"));
    if has_vulkan() {
        let mut bench = tefra("bench matmul --size 8 --steps 1 --precision half --device vulkan");
        let said = expect_status(0, bench.env("TEFRA_TENSOR_CORES", "0")).stderr;
        assert!(said.contains("has no tensor cores for bf16"), "{said}");
    }
}

#[test]
fn bench_runs_in_the_precision_that_it_is_given() {
    let peak = |precision: &str| {
        let result = json(&mut tefra(&format!("bench matmul --size 64 --window 0.001 --precision {precision}")));
        assert_eq!(result["precision"], precision);
        result["peak_mib"].as_f64().unwrap()
    };
    assert_eq!(2.0 * peak("bf16"), peak("f32"));
    assert_eq!(json(&mut tefra("bench mlp --window 0.001 --precision f16"))["plans_built_after_warmup"], 0);
}
