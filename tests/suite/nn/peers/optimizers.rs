use tefra::optim::{Adam, AdamW, Cosine, Custom, Muon, OneCycle, RmsProp, Sgd, StepDecay, Warmup, WeightAverage};
use tefra::prelude::*;
use tefra_tests::{device, floats, mismatch};

use super::{assert_matches, reference};
use crate::nn::own_optimizers::OwnAdamW;
use crate::nn::{exact, value};

const STEPS: usize = 20;

fn network() -> nn::Sequential {
    let layers = nn::Sequential::new().then(nn::Linear::new(3, 4, &device())).then(nn::Tanh);
    let model = layers.then(nn::Linear::new(4, 2, &device()));
    model.load_state_dict(&reference("network/state")).unwrap();
    model
}

fn data(name: &str) -> Tensor {
    reference("network").remove(name).unwrap()
}

fn squared_error(model: &nn::Sequential, _step: usize) -> Tensor {
    model.forward(&data("x")).mse_loss(&data("y"))
}

/// A loss whose gradients are exactly the reference's.
fn given_gradients(model: &nn::Sequential, step: usize) -> Tensor {
    let weights = model.named_parameters().into_iter().map(|(_, param)| param.value().reshape(-1));
    (Tensor::cat(weights, 0) * data("given").select(0, step)).sum(..)
}

/// Compares the weights after each step. Halfway, a fresh optimizer takes over from the first one's file.
#[track_caller]
fn follows_with<O: Optimizer>(case: &str, make: impl Fn() -> O, loss: impl Fn(&nn::Sequential, usize) -> Tensor) {
    let (mut model, mut optimizer) = (network(), make());
    let weights = exact(reference("weights").get(case).unwrap());
    assert_eq!(weights.len(), STEPS * model.parameter_count());
    for (step, want) in weights.chunks(model.parameter_count()).enumerate() {
        if step == STEPS / 2 {
            let file = tempfile::NamedTempFile::new().unwrap().into_temp_path();
            optimizer.save(&model, &file).unwrap();
            optimizer = make();
            optimizer.load(&model, &file).unwrap();
        }
        let gradients = loss(&model, step).backward();
        optimizer.step(&mut model, gradients).unwrap();
        let got: Vec<_> = model.named_parameters().iter().flat_map(|(_, param)| value(param)).collect();
        assert_eq!(mismatch(&got, want), None, "{case}, step {step}");
    }
}

#[track_caller]
fn follows<O: Optimizer>(case: &str, make: impl Fn() -> O) {
    follows_with(case, make, squared_error);
}

fn one_cycle() -> OneCycle {
    OneCycle::new(0.1, STEPS as u64).rising(0.15)
}

#[test]
fn sgd_follows_pytorch() {
    follows("sgd", || Sgd::new(0.1));
    follows("sgd_momentum", || Sgd::new(0.1).momentum(0.9).dampening(0.3).weight_decay(0.1));
    follows("sgd_nesterov", || Sgd::new(0.1).momentum(0.9).nesterov());
    follows("sgd_one_cycle", || Sgd::new(one_cycle()));
}

#[test]
fn adam_and_adamw_follow_pytorch() {
    follows("adam", || Adam::new(0.05));
    follows("adam_amsgrad", || Adam::new(0.05).betas(0.8, 0.7).eps(1e-2).weight_decay(0.1).amsgrad());
    follows("adamw_one_cycle", || AdamW::new(one_cycle()));
}

#[test]
fn rmsprop_follows_pytorch() {
    follows("rmsprop", || RmsProp::new(0.01));
    follows("rmsprop_centered", || RmsProp::new(0.01).alpha(0.9).eps(1e-2).weight_decay(0.1).momentum(0.5).centered());
}

#[test]
fn muon_follows_pytorch() {
    let is_bias = |_: &str, param: &nn::Param| param.rank() != 2;
    follows_with("muon", || Muon::new(0.02).group(is_bias, AdamW::new(0.01)), given_gradients);
    let plain = || Muon::new(0.02).momentum(0.8).without_nesterov().iterations(3).match_rms_adamw();
    follows_with("muon_options", || plain().group(is_bias, Sgd::new(0.01)), given_gradients);
}

#[test]
fn groups_follow_pytorch() {
    follows("adamw_groups", || {
        let first_layer = AdamW::new(0.01).betas(0.5, 0.9).weight_decay(0.3);
        let rest = AdamW::new(0.05).weight_decay(1.0).decay_only(|_, param| param.rank() >= 2);
        rest.group(|path, _| path.starts_with("0."), first_layer)
    });
}

#[test]
fn an_own_rule_follows_pytorch_under_a_schedule_and_with_groups() {
    follows("adamw_one_cycle", || Custom::new(OwnAdamW, one_cycle()).weight_decay(0.01));
    follows("adamw_groups", || {
        let rest = Custom::new(OwnAdamW, 0.05).weight_decay(1.0).decay_only(|_, param| param.rank() >= 2);
        rest.group(|path, _| path.starts_with("0."), AdamW::new(0.01).betas(0.5, 0.9).weight_decay(0.3))
    });
}

#[test]
fn clipping_follows_pytorch() {
    follows("sgd_clipped", || Sgd::new(0.3).clip_value(0.2).clip_norm(0.3));
}

#[test]
fn a_parameter_that_misses_steps_keeps_its_own_count_as_in_pytorch() {
    let sometimes_without_the_first_layer = |model: &nn::Sequential, step: usize| {
        let [first, last] = [0, 2].map(|position| model.get::<nn::Linear>(position).unwrap());
        let hidden = first.forward(&data("x")).tanh();
        last.forward(&if step.is_multiple_of(3) { hidden.detach() } else { hidden }).mse_loss(&data("y"))
    };
    follows_with("adam_missing", || Adam::new(0.05).allow_missing_gradients(), sometimes_without_the_first_layer);
}

#[test]
fn weight_averages_follow_pytorch_and_resume_from_their_state() {
    let (mut model, mut optimizer) = (network(), Sgd::new(0.1));
    let fresh = |model: &_| [WeightAverage::uniform(model).unwrap(), WeightAverage::exponential(model, 0.9).unwrap()];
    let mut averages = fresh(&model);
    for step in 0..STEPS {
        if step == STEPS / 2 {
            let saved = averages.state_dict();
            averages = fresh(&model);
            averages.load_state_dict(&saved).unwrap();
        }
        let gradients = squared_error(&model, step).backward();
        optimizer.step(&mut model, gradients).unwrap();
        averages.iter_mut().for_each(|average| average.update(&model).unwrap());
    }
    for (average, kind) in averages.iter().zip(["uniform", "exponential"]) {
        let (got, want) = (average.state_dict(), reference(&format!("average/{kind}")));
        assert_eq!(got.len(), want.len());
        want.iter().for_each(|(name, want)| assert_matches(name, got.get(name).unwrap(), want));
    }
}

#[test]
fn schedules_follow_pytorch() {
    let schedules: [(&str, &dyn Schedule); 6] = [
        ("one_cycle", &OneCycle::new(2.0, 20)),
        ("one_cycle_options", &OneCycle::new(2.0, 20).rising(0.03).momentum_range(0.5, 0.7).divisors(4.0, 3.0)),
        ("cosine", &Cosine::new(2.0, 20).floor(0.5)),
        ("step", &StepDecay::new(2.0, 6, 0.3)),
        ("warm_up", &Warmup::new(7, 2.0)),
        ("warm_cosine", &Warmup::new(5, Cosine::new(2.0, 15)).starting_at(0.1)),
    ];
    for (name, schedule) in schedules {
        let at = |step| [schedule.rate(step) as f32, schedule.momentum(step).unwrap_or(0.0) as f32];
        let got: Vec<_> = (0..STEPS as u64).flat_map(at).collect();
        assert_eq!(got, floats(reference("schedule").get(name).unwrap()), "{name}");
    }
}
