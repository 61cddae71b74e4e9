//! Classifying, embedding and transcribing, with the tiny checkpoints of the suite.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;

use crate::harness::{expect_error, expect_status, json, within};

fn checkpoints() -> PathBuf {
    Path::new("../../tests/peers/checkpoints").canonicalize().unwrap()
}

#[test]
fn a_table_of_texts_gives_a_classifier_that_resumes_and_predicts() {
    let folder = tempfile::tempdir().unwrap();
    let rows = ('a'..='z').flat_map(|letter| [format!("x {letter},ex\n"), format!("y {letter},why\n")]);
    fs::write(folder.path().join("train.csv"), format!("text,category\n{}", String::from_iter(rows))).unwrap();
    let train = "train --data train.csv --target category --test-data train.csv --steps 60 --learning-rate 0.01 --lora 4 \
                 --device cpu --out intents --from";
    let result = json(within(&folder, train).arg(checkpoints().join("sentence-bert")));
    assert_eq!((&result["accuracy"], &result["adapter"]), (&json!(1.0), &json!("intents/adapter")));
    assert_eq!(json(&mut within(&folder, "train --resume intents"))["accuracy"], 1.0);
    assert_eq!(json(&mut within(&folder, "eval intents --data train.csv"))["accuracy"], 1.0);

    let results =
        json(within(&folder, "predict intents --top 1").args(["--text", "y b", "--text", "x c"]))["results"].take();
    assert_eq!(
        [&results[0]["input"], &results[0]["top"][0]["label"], &results[1]["top"][0]["label"]],
        ["y b", "why", "ex"]
    );
    assert!(
        expect_status(0, &mut within(&folder, "predict intents train.csv")).stdout.starts_with("train.csv, line 2\n")
    );
    expect_error(2, &mut within(&folder, "predict intents --text a --text b --pair c"), &["--pair for each"]);
}

#[test]
fn embed_gives_a_list_for_each_text_or_image() {
    let lengths = |words: &str| {
        let embeddings = json(&mut within(checkpoints(), words))["embeddings"].take();
        Vec::from_iter(embeddings.as_array().unwrap().iter().map(|vector| vector.as_array().unwrap().len()))
    };
    assert_eq!(lengths("embed sentence-bert --text a --text b"), [96, 96]);
    assert_eq!(lengths("embed vit pattern.png"), [16]);
    assert_eq!(lengths("embed resnet pattern.png pattern.png"), [16, 16]);
    let printed = expect_status(0, &mut within(checkpoints(), "embed bert --text a --text a")).stdout;
    assert!(printed.ends_with("cosine 1.000 with the first\n"), "{printed}");
    expect_error(1, &mut within(checkpoints(), "embed vit --text a"), &["this is a model of images"]);
}

#[test]
fn transcribe_keeps_the_other_results_when_one_file_cannot_be_read() {
    let alone =
        json(&mut within(checkpoints(), "transcribe whisper recordings/tone.flac --language de"))["results"][0].take();
    assert_eq!((&alone["language"], &alone["seconds"]), (&json!("de"), &json!(0.5)));
    let both = "transcribe whisper recordings/opus.ogg recordings/tone.flac --language de --json";
    let printed = expect_status(1, &mut within(checkpoints(), both));
    let results = serde_json::from_str::<serde_json::Value>(&printed.stdout).unwrap()["results"].take();
    assert!(printed.stderr.contains("opus.ogg") && results[0]["error"].is_string());
    assert_eq!(results[1], alone);
    expect_error(1, &mut within(checkpoints(), "transcribe bert recordings/tone.flac"), &["needs a model of speech"]);
}
