//! From a file of chats to a model that replies.

use std::fs;

use serde_json::json;
use tefra_datasets::Tokenizer;
use tefra_models::{Llama, LlamaConfig, Pretrained};
use tempfile::TempDir;

use crate::harness::{expect_error, expect_status, json, seeded_cpu, within};

const TRAIN: &str = "train --from base --data chats.jsonl --device cpu --batch-size 4 --learning-rate 0.01";

/// An untrained model in `base`, and chats in which every question is answered with `ok`.
fn workplace() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let network = Llama::new(&LlamaConfig::new(16, 24, 1, 2, 64).mlp_width(64).untied(), &seeded_cpu());
    Pretrained::for_text(network, Tokenizer::characters("0123456789ok>.su")).save(folder.path().join("base")).unwrap();
    let template = "{% for m in messages %}{{ '>' if m.role == 'assistant' else m.role[0] }}{{ m.content }}.{% endfor %}\
                    {% if add_generation_prompt %}>{% endif %}";
    fs::write(folder.path().join("base/chat_template.jinja"), template).unwrap();
    let chats = (0..60).map(|number| format!("{}\n", json!({ "prompt": number.to_string(), "completion": "ok" })));
    fs::write(folder.path().join("chats.jsonl"), chats.collect::<String>()).map(|()| folder).unwrap()
}

#[test]
fn a_model_learns_to_reply_merged_or_through_its_adapter() {
    let folder = workplace();
    let run = |words: &str| json(&mut within(&folder, words));
    let result = run(&format!("{TRAIN} --lora 8 --steps 40 --out tuned"));
    assert!(result["recipe"] == "fine-tune" && result["adapter"].is_string(), "{result}");
    let measured = run("eval tuned --data chats.jsonl --held-out --device cpu");
    assert!((measured["perplexity"].as_f64().unwrap().ln() - result["val_loss"].as_f64().unwrap()).abs() < 1e-4);

    let asking = "--chat --prompt 7 --temperature 0 --stop . --tokens 6 --device cpu";
    assert_ne!(run(&format!("generate base {asking}"))["text"], "ok");
    for model in ["tuned", "base --adapter tuned/adapter", "base --adapter tuned/adapter --base int8"] {
        assert_eq!(
            expect_status(0, &mut within(&folder, &format!("generate {model} {asking}"))).stdout,
            "ok\n",
            "{model}"
        );
    }
    let several = run(&format!("generate tuned {asking} --prompt 1234 --system 0"));
    assert_eq!([0, 1].map(|at| several["results"][at]["prompt_ids"].as_array().unwrap().len()), [7, 10]);
    let plain = expect_status(0, &mut within(&folder, "generate tuned --prompt 7 --tokens 1 --device cpu"));
    assert!(plain.stderr.contains("add --chat"), "{}", plain.stderr);
}

#[test]
fn an_adapter_alone_is_trained_over_nf4_on_chosen_layers_and_resumes() {
    let folder = workplace();
    fs::write(folder.path().join("test.jsonl"), r#"{"text": "ok.ok"}"#).unwrap();
    let flags =
        "--lora 2 --lora-alpha 3 --lora-targets q_proj,up_proj --base nf4 --adapter-only --test-data test.jsonl";
    let result = json(&mut within(&folder, &format!("{TRAIN} {flags} --steps 3 --out tuned")));
    assert!(result["precision"] == "bf16" && result["weights"].is_null(), "{result}");
    let config = fs::read(folder.path().join("tuned/adapter/adapter_config.json")).unwrap();
    let config: serde_json::Value = serde_json::from_slice(&config).unwrap();
    assert_eq!((&config["lora_alpha"], &config["target_modules"]), (&json!(3), &json!(["q_proj", "up_proj"])));
    assert_eq!(json(&mut within(&folder, "train --resume tuned"))["val_loss"], result["val_loss"]);

    fs::write(folder.path().join("test.jsonl"), r#"{"text": "ok.ko"}"#).unwrap();
    expect_error(1, &mut within(&folder, "train --resume tuned"), &["data_checksum"]);
}

#[test]
fn settings_that_cannot_work_are_refused_before_training() {
    let folder = workplace();
    for (words, cause) in [
        (&format!("{TRAIN} --base nf4")[..], "add --lora"),
        (&format!("{TRAIN} --lora 2 --base int8 --precision f16"), "computes in bf16"),
        (&format!("{TRAIN} --lora 2 --lora-targets query"), "`query` matches no linear layer"),
        (&format!("{TRAIN} --context 25"), "at most 24 tokens"),
        ("train --from base --device cpu", "--from and --data"),
        ("train llama --data chats.jsonl --device cpu", "name the model with --from"),
    ] {
        expect_error(1, &mut within(&folder, words), &[cause]);
    }
}
