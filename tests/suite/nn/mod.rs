//! Modules, layers, optimizers and their files.

mod archives;
mod attention;
mod files;
mod flat_updates;
mod half_copies;
mod layers;
mod lora;
mod modules;
mod own_optimizers;
mod peers;
mod precision;
mod reports;
mod statistics;
mod steps;

use tefra::prelude::*;
use tefra_tests::{device, floats, panic_of, tensor};

fn param(elements: &[f32], shape: impl tefra::Sizes) -> nn::Param {
    nn::Param::from_tensor(&tensor(elements, shape))
}

fn paths(module: &impl Module) -> Vec<String> {
    module.named_parameters().into_iter().map(|(path, _)| path).collect()
}

/// Every tensor's bytes, for comparing states exactly.
fn contents(state: &nn::StateDict) -> Vec<(String, Vec<u8>)> {
    state.iter().map(|(name, tensor)| (name.into(), tensor.to_bytes().unwrap())).collect()
}

fn value(param: &nn::Param) -> Vec<f32> {
    floats(&param.value())
}

fn exact(tensor: &Tensor) -> Vec<f64> {
    floats(tensor).into_iter().map(f64::from).collect()
}

/// A classifier of four features into three classes, with every kind of state.
fn classifier() -> nn::Sequential {
    let device = device();
    nn::Sequential::new()
        .then(nn::Linear::new(4, 8, &device))
        .then(nn::BatchNorm::new(8, &device))
        .then(nn::Dropout::new(0.25))
        .then(nn::Linear::new(8, 3, &device))
}

/// The loss of a fixed batch whose first label is given.
fn classifier_loss(model: &nn::Sequential, label: i64) -> Tensor {
    let features: Vec<_> = (0..16).map(|at| (at as f32).sin()).collect();
    model.forward(&tensor(&features, [4, 4])).cross_entropy(&Tensor::from_slice(&[label, 1, 2, 0], 4, &device()))
}

#[track_caller]
fn assert_mentions(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "expected all of {parts:?} in: {text}");
}

/// Requires a panic that mentions each part, and is laid at the caller's line.
#[track_caller]
fn assert_refused<T>(parts: &[&str], work: impl FnOnce() -> T) {
    let (message, at) = panic_of(work).expect("a panic");
    assert_mentions(&message, parts);
    assert_eq!(at, format!("{}:{}", std::panic::Location::caller().file(), std::panic::Location::caller().line()));
}
