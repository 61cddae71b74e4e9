//! Models' folders: opening, using, changing and saving them. `peers/tiny_checkpoints.py` made the small ones.

mod adapters;
mod chats;
mod checkpoints;
mod decoders;
mod generation;
mod hub;
mod inputs;
mod language;
mod published;
mod saving;
mod settings;

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use tefra::prelude::*;
use tefra_models::{Pretrained, Sampling};
use tefra_tests::floats;
use tempfile::TempDir;

/// Files, settings and sampling are the same on every device, so only the tests of the arithmetic leave the CPU.
fn device() -> Device {
    tefra_tests::cpu()
}

/// Cargo runs tests in their package's folder.
fn tiny_folder(name: &str) -> PathBuf {
    Path::new("peers/checkpoints").join(name)
}

fn tiny(name: &str) -> Pretrained {
    Pretrained::open(tiny_folder(name), &device()).unwrap()
}

fn tiny_on_the_device_under_test(name: &str) -> Pretrained {
    Pretrained::open(tiny_folder(name), &tefra_tests::device()).unwrap()
}

fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// What `transformers` computes from a tiny checkpoint.
fn expected(name: &str) -> Value {
    read_json(tiny_folder("expected.json"))[name].take()
}

fn list<T: serde::de::DeserializeOwned>(value: &Value) -> Vec<T> {
    serde_json::from_value(value.clone()).unwrap()
}

fn copy_of(name: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for entry in fs::read_dir(tiny_folder(name)).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    folder
}

/// A copy of a tiny checkpoint, with one key of one JSON file changed.
fn edited(name: &str, file: &str, key: &str, value: Value) -> TempDir {
    let folder = copy_of(name);
    let mut settings = read_json(folder.path().join(file));
    settings[key] = value;
    fs::write(folder.path().join(file), settings.to_string()).unwrap();
    folder
}

/// Ids as a batch of this many rows.
fn batch_of(ids: &[u32], rows: usize) -> Tensor {
    let ids: Vec<_> = ids.iter().copied().map(i64::from).collect();
    Tensor::from_slice(&ids, [rows, ids.len() / rows], &device())
}

/// The logits of the token after a prompt.
fn next_logits(model: &Pretrained, prompt: &str) -> Vec<f32> {
    let ids = model.tokenizer().unwrap().encode_prompt(prompt).unwrap();
    floats(&no_grad(|| model.forward(&batch_of(&ids, 1).to_device(&model.device())).i((0, -1))))
}

/// The ids and the text that follow a prompt.
fn continuation(model: &Pretrained, prompt: &str, tokens: usize, sampling: &Sampling) -> (Vec<u32>, String) {
    model.generate(prompt, tokens, sampling).unwrap().map(Result::unwrap).map(|token| (token.id, token.text)).unzip()
}

/// One image of three channels, whose element `i` is `sin(i / 100)`.
fn sines(side: usize) -> Tensor {
    let pixels: Vec<_> = (0..3 * side * side).map(|at| (0.01 * at as f32).sin()).collect();
    Tensor::from_slice(&pixels, [1, 3, side, side], &device())
}

#[track_caller]
fn assert_within(tolerance: f64, got: &[f32], want: &[f64]) {
    let is_close =
        got.len() == want.len() && got.iter().zip(want).all(|(&got, want)| (f64::from(got) - want).abs() <= tolerance);
    assert!(is_close, "got {got:?}, expected {want:?} within {tolerance}");
}

#[track_caller]
fn assert_says<T>(result: tefra::Result<T>, parts: &[&str]) {
    let Err(error) = result else { panic!("expected an error with {parts:?}") };
    assert!(parts.iter().all(|part| error.to_string().contains(part)), "expected {parts:?} in: {error}");
}
