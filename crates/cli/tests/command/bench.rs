//! `tefra bench`, and the cache of shaders as it shows there.

use std::fs;
use std::path::Path;

use crate::harness::{expect_error, has_vulkan, json, tefra};

#[test]
fn a_step_is_one_submission_and_nothing_is_built_after_warm_up() {
    for workload in ["mlp", "matmul --size 48"] {
        let result = json(&mut tefra(&format!("bench {workload} --window 0.001")));
        assert_eq!(result["submissions"], 1, "{result}");
        assert!(result["plans_built_after_warmup"] == 0 && result["pipelines_built_after_warmup"] == 0, "{result}");
        assert!(result["precision"] == "f32" && result["device"].is_string(), "{result}");
        for key in ["step_ms", "first_step_s", "peak_mib", "dispatches"] {
            assert!(result[key].as_f64().unwrap() > 0.0, "{key}: {result}");
        }
    }
}

#[test]
fn a_product_counts_two_operations_for_each_term() {
    let result = json(&mut tefra("bench matmul --size 50 --window 0.001"));
    let operations = result["tflops"].as_f64().unwrap() * 1e12 * result["step_ms"].as_f64().unwrap() / 1e3;
    assert!((operations / 250_000.0 - 1.0).abs() < 0.01, "{result}");
}

#[test]
fn each_operation_that_memory_bounds_is_one_dispatch_and_counts_each_operand_once() {
    for (workload, per_element) in [("copy", 8), ("chain", 12), ("layer-norm", 8), ("softmax", 8), ("adamw", 28)] {
        let result = json(&mut tefra(&format!("bench {workload} --size 100 --window 0.001")));
        let bytes = result["gb_per_s"].as_f64().unwrap() * 1e6 * result["step_ms"].as_f64().unwrap();
        assert!(result["dispatches"] == 1 && (bytes / 1e4 / f64::from(per_element) - 1.0).abs() < 0.01, "{result}");
    }
}

#[test]
fn a_product_that_is_too_large_fails_with_the_limit() {
    for size in [46_341, usize::MAX] {
        expect_error(1, &mut tefra(&format!("bench matmul --size {size}")), &["expected 1 to 46340"]);
    }
    expect_error(1, tefra("bench matmul --size 1024").env("TEFRA_MEMORY_LIMIT", "1000000"), &["out of memory"]);
}

fn halve_files(folder: &Path) {
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            halve_files(&path);
        } else {
            let contents = fs::read(&path).unwrap();
            fs::write(&path, &contents[..contents.len() / 2]).unwrap();
        }
    }
}

#[test]
fn a_second_process_compiles_no_shader_and_a_truncated_cache_is_rebuilt() {
    if !has_vulkan() {
        return;
    }
    let cache = tempfile::tempdir().unwrap();
    // The clock decides when a graph that recurs is specialized, as in more steps or a model's initialization.
    let shaders_compiled = || {
        let result =
            json(tefra("bench softmax --size 48 --device vulkan --steps 2").env("TEFRA_CACHE_DIR", cache.path()));
        result["shaders_compiled"].as_u64().unwrap()
    };
    let cold = shaders_compiled();
    assert!(cold > 0);
    assert_eq!(shaders_compiled(), 0);
    halve_files(cache.path());
    assert_eq!(shaders_compiled(), cold);
    assert_eq!(shaders_compiled(), 0);
}
