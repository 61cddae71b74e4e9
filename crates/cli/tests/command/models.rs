//! `tefra predict`, `generate` and `eval`, on small models that the tests save.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use tefra::prelude::*;
use tefra_datasets::{Images, Tokenizer};
use tefra_models::{Gpt, GptConfig, Mlp, Pretrained};
use tempfile::TempDir;

use crate::harness::{expect_error, expect_status, json, seeded_cpu, stripes, tefra, within};

fn saved(model: Pretrained) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    model.save(&folder).map(|()| folder).unwrap()
}

/// An untrained model of four characters, with a context of 8.
fn language_model() -> TempDir {
    let network = Gpt::new(&GptConfig::new(4, 8, 1, 2, 8), &seeded_cpu());
    saved(Pretrained::for_text(network, Tokenizer::characters("aé世-")))
}

#[test]
fn generate_streams_the_text_that_json_gives_and_says_when_the_context_fills() {
    let model = language_model();
    let generate = |words: &str| {
        let mut command = tefra(&format!("generate --device cpu --prompt -é {words}"));
        command.arg(model.path());
        command
    };
    let result = json(&mut generate("--tokens 20"));
    let text = result["text"].as_str().unwrap();
    assert!(result["ids"].as_array().unwrap().len() == 20 && text.chars().count() == 20, "{result}");
    assert!(result["tokens_per_s"].as_f64().unwrap() > 0.0, "{result}");
    assert_ne!(json(&mut generate("--tokens 20 --seed 1"))["text"], text);
    assert_eq!(json(&mut generate("--temperature 0"))["ids"], json(&mut generate("--top-k 1"))["ids"]);

    let printed = expect_status(0, &mut generate("--tokens 20"));
    assert_eq!(printed.stdout, format!("-é{text}\n"));
    assert!(printed.stderr.contains("context is 8 tokens"), "{}", printed.stderr);
    assert!(!expect_status(0, &mut generate("--tokens 7")).stderr.contains("context"));
    expect_error(2, &mut generate("--top-p 0"), &["more than 0"]);
    expect_error(2, &mut generate("--temperature nan"), &["0 or more"]);
    expect_error(1, tefra("generate --device cpu --prompt aaaaaaaaa").arg(model.path()), &["9 tokens", "context is 8"]);
}

#[test]
fn an_untrained_models_perplexity_is_about_the_size_of_its_vocabulary() {
    let model = language_model();
    let text = model.path().join("text.txt");
    fs::write(&text, "aé世-".repeat(25)).unwrap();
    for (flags, tokens) in [("", 99), ("--held-out", 9)] {
        let result = json(tefra(&format!("eval --device cpu {flags} --data")).arg(&text).arg(model.path()));
        assert!(result["items"] == tokens && (result["perplexity"].as_f64().unwrap() - 4.0).abs() < 0.3, "{result}");
    }
}

#[test]
fn a_text_that_was_cut_after_training_has_no_held_out_part_to_score() {
    let folder = tempfile::tempdir().unwrap();
    let run = |words: &str| within(&folder, &format!("{words} --device cpu"));
    let lines = |count| String::from_iter((0..count).map(|line| format!("{}\n", line * line * 7919 % 10_007)));
    fs::write(folder.path().join("whole.txt"), lines(400)).unwrap();
    fs::write(folder.path().join("cut.txt"), lines(300)).unwrap();
    let trained = json(&mut run("train gpt-tiny --data whole.txt --context 8 --steps 1 --out model"));
    json(&mut run("quantize model --out int8"));
    let held_out = json(&mut run("eval model --data whole.txt --held-out"));
    let ratio = held_out["perplexity"].as_f64().unwrap() / trained["val_loss"].as_f64().unwrap().exp();
    assert!((ratio - 1.0).abs() < 1e-5, "{held_out} against {trained}");
    for model in ["model", "int8"] {
        let mut eval = run(&format!("eval {model} --data cut.txt --held-out"));
        expect_error(1, &mut eval, &["cut.txt", "may have been trained on"]);
    }
    assert_eq!(json(&mut run("eval model --data cut.txt"))["items"], lines(300).len() - 1);
}

/// A BMP file of 8 x 8 grey pixels, dark but for one row.
fn stripe(row: usize) -> Vec<u8> {
    let header = [246_u32, 0, 54, 40, 8, 8, 24 << 16 | 1, 0, 192, 0, 0, 0, 0].map(u32::to_le_bytes);
    let pixels = (0..8).rev().flat_map(|at| [if at == row { 255 } else { 0 }; 24]);
    b"BM".iter().copied().chain(header.into_iter().flatten()).chain(pixels).collect()
}

#[test]
fn predict_and_eval_use_a_classifiers_own_labels_and_normalization() {
    let (data, device) = (stripes(8, 8), seeded_cpu());
    let images = Images::open(&data).unwrap().train;
    let (pixels, classes) = images.all(&device).unwrap();
    let mut network = Mlp::new([1, 8, 8], 3, &device);
    let mut optimizer = optim::AdamW::new(1e-2);
    for _ in 0..20 {
        let loss = network.forward(&pixels).cross_entropy(&classes);
        optimizer.step(&mut network, loss.backward()).unwrap();
    }
    let model = saved(Pretrained::for_images(network, images.preprocessing().clone(), images.class_names().into()));
    let result = json(tefra("eval --device cpu --data").arg(data.path()).arg(model.path()));
    assert!(result["accuracy"] == 1.0 && result["items"] == 9, "{result}");

    let files = [2, 0].map(|row| {
        let path = data.path().join(format!("{row}.bmp"));
        fs::write(&path, stripe(row)).map(|()| path).unwrap()
    });
    let result = json(tefra("predict --device cpu --top 2").arg(model.path()).args(&files));
    for (result, class) in result["results"].as_array().unwrap().iter().zip([2, 0]) {
        let [first, _] = &result["top"].as_array().unwrap()[..] else { panic!("{result}") };
        assert!(first["class"] == class && first["label"] == images.class_names()[class], "{result}");
        assert!(first["probability"].as_f64().unwrap() > 0.9, "{result}");
    }
    expect_error(1, tefra("predict --device cpu").arg(model.path()).arg("nowhere.png"), &["nowhere.png"]);
}

#[test]
fn offline_a_model_that_is_not_in_the_cache_is_an_error() {
    let home = tempfile::tempdir().unwrap();
    let mut predict = tefra("predict hf:some/model cat.png --device cpu");
    predict.env("HF_HUB_CACHE", home.path()).env("HF_HOME", home.path()).env("HF_HUB_OFFLINE", "1");
    expect_error(1, &mut predict, &["hf:some/model", "HF_HUB_OFFLINE"]);
}

#[test]
fn the_hub_is_reached_through_the_proxy_unless_it_is_exempt() {
    // Each answers with a status of its own, which the error then shows.
    let [hub, proxy] = ["418 Hub", "407 Proxy"].map(|status| {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("http://{}", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
                drop(write!(stream, "HTTP/1.1 {status}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"));
            }
        });
        address
    });
    let home = tempfile::tempdir().unwrap();
    for (exempt, status) in [("elsewhere.test", "407"), ("elsewhere.test, 127.0.0.1", "answered 418")] {
        let mut predict = tefra("predict hf:some/model cat.png --device cpu");
        predict.env("HF_HUB_CACHE", home.path()).env("HF_HOME", home.path()).env("HF_HUB_OFFLINE", "0");
        predict.env_remove("HF_TOKEN").env_remove("HF_TOKEN_PATH");
        expect_error(1, predict.env("HF_ENDPOINT", &hub).env("http_proxy", &proxy).env("no_proxy", exempt), &[status]);
    }
}
