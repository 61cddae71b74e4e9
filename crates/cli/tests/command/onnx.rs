//! `tefra export` and `tefra run`.

use std::fs;
use std::path::Path;

use serde_json::json;
use tefra::Tensor;
use tefra::nn::StateDict;
use tefra_models::{Inputs, Pretrained};

use crate::harness::{expect_error, json, seeded_cpu, within};

#[test]
fn an_exported_model_runs_and_neither_command_replaces_anothers_file() {
    let (folder, device) = (tempfile::tempdir().unwrap(), seeded_cpu());
    let source = Path::new("../../tests/peers/checkpoints/sentence-bert").canonicalize().unwrap();
    let export = |file: &str| {
        let mut command = within(&folder, &format!("export --device cpu --onnx {file}"));
        command.arg(&source);
        command
    };
    for _ in 0..2 {
        let exported = json(&mut export("model.onnx"));
        assert_eq!(exported["inputs"]["input_ids"], json!({ "dtype": "i64", "shape": ["batch", "sequence"] }));
        assert_eq!(exported["outputs"]["sentence_embedding"]["shape"][0], "batch");
    }

    let ids = Tensor::randint(0, 20, [3, 5], &device);
    let save = |ids: &Tensor| {
        let inputs =
            [("input_ids", ids.clone()), ("attention_mask", ids.ones_like()), ("token_type_ids", ids.zeros_like())];
        StateDict::from_iter(inputs).save(folder.path().join("in.safetensors")).unwrap();
    };
    let run = |out: &str| within(&folder, &format!("run model.onnx --device cpu --inputs in.safetensors --out {out}"));
    save(&ids);
    for _ in 0..2 {
        assert_eq!(json(&mut run("out.safetensors"))["outputs"]["last_hidden_state"]["shape"][1], 5);
    }
    let (model, outputs) =
        (Pretrained::open(&source, &device).unwrap(), StateDict::load(folder.path().join("out.safetensors"), &device));
    let error =
        outputs.unwrap().get("last_hidden_state").unwrap() - model.infer(|| model.hidden_states(Inputs::new(&ids)));
    assert!(error.abs().amax(..).item::<f32>().unwrap() < 1e-5);

    fs::write(folder.path().join("notes"), "mine").unwrap();
    expect_error(1, &mut export("notes"), &["is not an ONNX file that Tefra exported"]);
    expect_error(1, &mut run("model.onnx"), &["is not the outputs of an earlier"]);
    expect_error(2, &mut run("in.safetensors"), &["the file of the inputs"]);
    expect_error(1, &mut within(&folder, "run model.onnx"), &["\"input_ids\" is missing"]);
    expect_error(1, &mut within(&folder, "run notes"), &["notes", "not a whole ONNX file"]);
    save(&(ids + 100_000));
    expect_error(1, &mut run("faulty.safetensors"), &["index"]);
    assert!(!folder.path().join("faulty.safetensors").exists());
}
