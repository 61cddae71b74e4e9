//! `tefra quantize`, and the commands that load what it writes.

use std::fs;

use tefra::prelude::*;
use tefra_datasets::Tokenizer;
use tefra_models::{Gpt, GptConfig, Pretrained};

use crate::harness::{expect_error, expect_status, json, seeded_cpu, within};

#[test]
fn a_quantized_model_is_small_generates_evaluates_and_takes_adapters() {
    let folder = tempfile::tempdir().unwrap();
    let network = Gpt::new(&GptConfig::new(4, 8, 1, 2, 128), &seeded_cpu());
    let parameters = network.parameter_count();
    Pretrained::for_text(network, Tokenizer::characters("abcd")).save(folder.path().join("floats")).unwrap();
    fs::write(folder.path().join("text.txt"), "abcdd".repeat(40)).unwrap();
    let run = |words: &str| within(&folder, &format!("{words} --device cpu"));

    let result = json(&mut run("quantize floats --out bytes"));
    let size = fs::metadata(folder.path().join("bytes/model.safetensors")).unwrap().len();
    assert!(result["bytes_before"] == 4 * parameters && result["bytes_after"] == size, "{result}");
    assert!(size as usize * 10 <= 4 * parameters * 3 && result["layers"][0]["error"].as_f64() > Some(0.0), "{result}");
    assert_eq!(json(&mut run("generate bytes --prompt ab --tokens 3"))["ids"].as_array().unwrap().len(), 3);
    json(&mut run("train gpt2 --from bytes --lora 2 --data text.txt --steps 10 --out tuned"));
    let perplexity = |model| json(&mut run(&format!("eval {model} --data text.txt")))["perplexity"].as_f64().unwrap();
    let [floats, bytes, tuned] = ["floats", "bytes", "tuned"].map(perplexity);
    assert!(bytes != floats && (bytes / floats - 1.0).abs() < 0.02 && tuned < bytes, "{floats} {bytes} {tuned}");

    let printed =
        expect_status(0, &mut run("quantize floats --out other --keep-float 1 --per-channel --activations float"));
    assert_eq!(
        ["%  f32\n", "%  i8, per channel, weights only"].map(|words| printed.stdout.matches(words).count()),
        [1, 4]
    );
    expect_error(2, &mut run("quantize floats --out ./floats"), &["own folder"]);
    expect_error(2, &mut run("quantize floats --out other --activations calibrated"), &["--data"]);
    expect_error(1, &mut run("quantize bytes --out third"), &["quantized already"]);
}
