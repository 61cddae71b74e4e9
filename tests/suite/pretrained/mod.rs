//! Models' folders: opening, using, changing and saving them. The scripts `peers/tiny_*.py` made the small ones.

mod adapters;
mod chats;
mod checkpoints;
mod decoders;
mod embeddings;
mod encoders;
mod generation;
mod hub;
mod inputs;
mod language;
mod published;
mod saving;
mod settings;
mod speech;
mod text_classes;

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use tefra::prelude::*;
use tefra_models::{Pretrained, Recipe, Sampling};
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
    copy_folder(&tiny_folder(name), folder.path());
    folder
}

fn copy_folder(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        match entry.path().is_dir() {
            true => copy_folder(&entry.path(), &to.join(entry.file_name())),
            false => drop(fs::copy(entry.path(), to.join(entry.file_name())).unwrap()),
        }
    }
}

fn written(folder: &TempDir, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
    fs::write(folder.path().join(name), contents).map(|()| folder.path().join(name)).unwrap()
}

/// Runs a recipe to its end, and gives its notes, its metric and its model.
fn trained(recipe: Recipe) -> (String, f64, Pretrained) {
    let mut training = recipe.start(&device()).unwrap();
    while training.step().unwrap().is_some() {}
    (training.notes().join("\n"), training.validate().unwrap().unwrap(), training.into_model())
}

#[track_caller]
fn assert_two_ranks_train_as_one(recipe: &Recipe) {
    let run = |world: tefra::ranks::World| {
        let mut training = recipe.start_among(&world, &device()).unwrap();
        let mut figures =
            Vec::from_iter(std::iter::from_fn(|| training.step().unwrap()).map(|loss| loss.item::<f32>().unwrap()));
        figures.push(training.validate().unwrap().unwrap() as f32);
        figures
    };
    let alone = Vec::from_iter(run(tefra::ranks::World::alone()).into_iter().map(f64::from));
    crate::ranks::on_ranks(2, run).iter().for_each(|shared| assert_within(1e-3, shared, &alone));
}

fn reopened(model: &Pretrained) -> Pretrained {
    let folder = tempfile::tempdir().unwrap();
    model.save(&folder).and_then(|()| Pretrained::open(&folder, &model.device())).unwrap()
}

/// A tensor's norm and its dot product with a sine, against `sketch` of `peers/tiny_decoders.py`.
#[track_caller]
fn assert_sketch(tensor: &Tensor, want: &Value) {
    let values = Vec::from_iter(floats(tensor).into_iter().map(f64::from));
    let norm = values.iter().map(|x| x * x).sum::<f64>().sqrt();
    let along_sine: f64 = values.iter().enumerate().map(|(at, x)| x * (at as f64).sin()).sum();
    assert_within(1e-4 * norm.max(1.0), &[norm as f32, along_sine as f32], &list(want));
}

/// For a classifier or Whisper, against `outputs` of `peers/tiny_encoders.py`.
#[track_caller]
fn assert_logits_and_gradients(model: &Pretrained, logits: &Tensor, want: &Value) {
    let logits = logits.narrow(-1, 0, logits.size(-1).min(3)).flatten(0, -1);
    assert_within(1e-4, &floats(&logits), &list(&want["logits"]));
    let gradients =
        (Tensor::arange(logits.numel(), &model.device()).to_dtype(DType::F32).cos() * logits).sum(..).backward();
    let trained = Vec::from_iter(model.named_parameters().into_iter().filter(|(_, param)| param.is_trainable()));
    assert_eq!(trained.len(), want["gradients"].as_object().unwrap().len());
    for (path, param) in trained {
        assert_sketch(gradients.get(&param.value()).unwrap(), &want["gradients"][path.replace("lm_head", "proj_out")]);
    }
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
