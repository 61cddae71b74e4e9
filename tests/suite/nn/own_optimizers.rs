//! Update rules of a script's own, rates that it sets, and gradients that it edits.

use tefra::optim::{Custom, StepInfo, UpdateRule};
use tefra::prelude::*;
use tefra_tests::{alone, assert_close, device, floats, panic_of, tensor};

use super::{assert_mentions, assert_refused, contents, exact, param, value};

/// AdamW with its defaults, as a script would write it.
pub struct OwnAdamW;

impl UpdateRule for OwnAdamW {
    const NAME: &str = "OwnAdamW";
    const STATE: &[&str] = &["mean", "square"];
    const IS_ELEMENTWISE: bool = true;

    fn update(&self, step: &StepInfo, weight: &Tensor, gradient: &Tensor, state: &mut [Tensor]) -> Tensor {
        let betas = [step.momentum.unwrap_or(0.9), 0.999];
        state[0] = gradient.lerp(&state[0], betas[0]);
        state[1] = gradient.square().lerp(&state[1], betas[1]);
        let [mean, square] = [0, 1].map(|at| &state[at] / step.bias_correction(betas[at]));
        weight * (1.0 - step.rate * step.weight_decay) - mean / (square.sqrt() + 1e-8) * step.rate
    }
}

fn layers() -> Vec<nn::Linear> {
    tefra::RandomState::new(3, 0).restore();
    (0..4).map(|_| nn::Linear::new(16, 16, &device())).collect()
}

fn loss(model: &[nn::Linear]) -> Tensor {
    let x = Tensor::arange(32, &device()).sin().reshape([2, 16]);
    model.iter().fold(x, |x, layer| layer.forward(&x).tanh()).square().mean(..)
}

#[test]
fn an_own_rule_is_clipped_and_skips_an_overflow_as_the_built_in_one_does() {
    let run = |optimizer: &mut dyn Optimizer| {
        let mut model = layers();
        for factor in [1.0, f64::INFINITY, 1.0, 1.0] {
            let gradients = optimizer.scaled_backward(&(loss(&model) * factor));
            optimizer.step(&mut model, gradients).unwrap();
        }
        assert_eq!(floats(optimizer.loss_scale().unwrap().skipped_steps()), [1.0]);
        model[0].weight().value()
    };
    let own = run(&mut Custom::new(OwnAdamW, 0.01).weight_decay(0.01).clip_norm(0.1));
    assert_close(&own, &exact(&run(&mut optim::AdamW::new(0.01).clip_norm(0.1))));
}

#[test]
fn an_own_rule_fuses_as_the_built_in_one_does_and_a_changing_rate_needs_no_new_plan() {
    alone(&[], || {
        let dispatches = |mut optimizer: Box<dyn Optimizer>| {
            let (mut model, mut seen) = (layers(), Vec::new());
            for step in 1..=5 {
                optimizer.set_rate(0.01 / f64::from(step));
                let gradients = loss(&model).backward();
                optimizer.step(&mut model, gradients).unwrap();
                seen.push(device().counters());
            }
            assert_eq!(seen[4].plan_bytes, seen[2].plan_bytes);
            seen[4].dispatches - seen[3].dispatches
        };
        let own = || Custom::new(OwnAdamW, 0.01);
        let built_in = || optim::AdamW::new(0.01);
        assert_eq!(dispatches(Box::new(own())), dispatches(Box::new(built_in())));
        assert_eq!(dispatches(Box::new(own().clip_norm(1.0))), dispatches(Box::new(built_in().clip_norm(1.0))));
    });
}

/// Divides by the norm of all of a parameter's gradients so far, and keeps the last times its number.
struct NormAdagrad;

impl UpdateRule for NormAdagrad {
    const NAME: &str = "NormAdagrad";
    const STATE: &[&str] = &["total", "last", "unused"];

    fn update(&self, step: &StepInfo, weight: &Tensor, gradient: &Tensor, state: &mut [Tensor]) -> Tensor {
        state[0] += gradient.square().sum(..);
        state[1] = gradient * &step.count;
        weight - gradient / state[0].sqrt() * step.rate
    }

    fn state_shape(&self, name: &str, parameter: &[usize]) -> Vec<usize> {
        if name == "total" { Vec::new() } else { parameter.into() }
    }
}

#[test]
fn a_rule_over_whole_parameters_sees_each_alone_and_its_state_of_any_shape_is_saved() {
    let mut model = [param(&[0.0; 16], 16), param(&[0.0; 16], 16)];
    let mut saved = None;
    for _ in 0..3 {
        let mut optimizer = Custom::new(NormAdagrad, 4.0).clip_norm(1e3);
        saved.iter().for_each(|saved| optimizer.load_state_dict(&model, saved).unwrap());
        for _ in 0..2 {
            let gradients = (model[0].value() - model[1].value() * 9.0).sum(..).backward();
            optimizer.step(&mut model, gradients).unwrap();
        }
        saved = Some(optimizer.state_dict(&model).unwrap());
    }
    let (saved, moved) = (saved.unwrap(), (1..=6).map(|step| f64::from(step).sqrt().recip()).sum::<f64>());
    assert_close(&model[0].value(), &[-moved; 16]);
    assert_close(&model[1].value(), &[moved; 16]);
    assert_eq!(
        (floats(saved.get("0.total").unwrap()), floats(saved.get("1.last").unwrap())),
        (vec![96.0], vec![-54.0; 16])
    );
    let error = Custom::new(OwnAdamW, 0.1).load_state_dict(&model, &saved).unwrap_err();
    assert_mentions(&error.to_string(), &["NormAdagrad", "OwnAdamW"]);
}

#[test]
fn a_rule_that_changes_a_shape_is_named_and_changes_nothing() {
    struct Collapse;
    impl UpdateRule for Collapse {
        const NAME: &str = "Collapse";
        const STATE: &[&str] = &["mean"];

        fn update(&self, _: &StepInfo, weight: &Tensor, gradient: &Tensor, state: &mut [Tensor]) -> Tensor {
            state[0] = gradient.mean(..);
            weight - gradient
        }
    }
    let mut weight = param(&[1.0, 2.0], 2);
    let gradients = weight.value().sum(..).backward();
    let (message, _) = panic_of(|| Custom::new(Collapse, 0.1).step(&mut weight, gradients)).unwrap();
    assert_mentions(&message, &["Collapse", "`mean`", "[2]"]);
    assert_eq!(value(&weight), [1.0, 2.0]);
}

#[test]
fn a_rate_set_by_hand_replaces_its_groups_schedule_and_is_saved() {
    let make = || optim::Sgd::new(optim::OneCycle::new(1.0, 1)).group(|path, _| path == "1", optim::Sgd::new(2.0));
    let (mut model, mut optimizer) = ([param(&[0.0], 1), param(&[0.0], 1)], make());
    optimizer.set_rate(0.0);
    for rate in [0.5, 0.25, 0.125] {
        optimizer.set_group_rate(1, rate);
        let gradients = (model[0].value() + model[1].value()).backward();
        optimizer.step(&mut model, gradients).unwrap();
    }
    assert_eq!([value(&model[0]), value(&model[1])], [[0.0], [-0.875]]);

    let (mut saved, mut loaded) = (optimizer.state_dict(&model).unwrap(), make());
    loaded.load_state_dict(&model, &saved).unwrap();
    assert_eq!((loaded.rate(), loaded.group_rate(1)), (0.0, 0.125));
    assert!(contents(&loaded.state_dict(&model).unwrap()) == contents(&saved));
    saved.set_metadata("rate.1", "fixed -1 0");
    assert_mentions(&loaded.load_state_dict(&model, &saved).unwrap_err().to_string(), &["`rate.1`"]);
    assert_refused(&["learning rate", "NaN"], || loaded.set_rate(f64::NAN));
    assert_refused(&["no group 2"], || loaded.set_group_rate(2, 0.1));
    assert_refused(&["ReduceOnPlateau"], || loaded.observe(1.0));
}

#[test]
fn a_plateau_reduces_the_rate_when_pytorch_does_and_resumes_at_any_point() {
    let (early, late) = ([5.0, 4.0, 4.0, 3.9, 3.9, 4.2, 3.0, 2.99, f64::NAN], [6.0, 6.1, 6.1, 6.1, 6.1]);
    let (values, halving) = ([&early[..], &[3.1; 6], &late].concat(), optim::ReduceOnPlateau::new(1.0).factor(0.5));
    // Where `ReduceLROnPlateau` lowers the rate, and the last rate.
    let cases: [(_, &[usize], f64); 6] = [
        (optim::ReduceOnPlateau::new(1.0), &[18], 0.1),
        (halving.patience(1), &[5, 9, 11, 13, 15, 17, 19], 0.0078125),
        (halving.patience(1).threshold(0.05).cooldown(2).floor(0.1), &[3, 8, 12, 16], 0.1),
        (halving.patience(1).absolute_threshold(0.05), &[5, 8, 10, 12, 14, 16, 18], 0.0078125),
        (halving.patience(2).maximize(), &[3, 6, 9, 12, 19], 0.03125),
        (halving.patience(2).maximize().absolute_threshold(0.5), &[3, 6, 9, 12, 18], 0.03125),
    ];
    let model = param(&[0.0], 1);
    for (schedule, expected, last) in cases {
        let (mut optimizer, mut reductions) = (optim::Sgd::new(schedule), Vec::new());
        for (at, &value) in values.iter().enumerate() {
            let (saved, rate) = (optimizer.state_dict(&model).unwrap(), optimizer.rate());
            optimizer = optim::Sgd::new(schedule);
            optimizer.load_state_dict(&model, &saved).unwrap();
            optimizer.observe(value);
            reductions.extend((optimizer.rate() < rate).then_some(at));
        }
        assert_eq!((&reductions[..], optimizer.rate()), (expected, last), "{schedule:?}");
    }
    let mut optimizer = optim::Sgd::new(halving.patience(0));
    optimizer.set_rate(8.0);
    [1.0, 1.0].into_iter().for_each(|value| optimizer.observe(value));
    assert_eq!(optimizer.rate(), 4.0);
}

#[test]
fn a_step_takes_gradients_as_they_have_been_scaled_and_edited() {
    let mut model = [(); 3].map(|()| param(&[0.0, 0.0], 2));
    let sum: Tensor = model.iter().map(nn::Param::value).sum();
    let mut gradients = (sum * tensor(&[2.0, 8.0], 2)).sum(..).backward();
    gradients.scale(0.5);
    gradients.apply(|gradient| gradient.clamp_max(3.0));
    let earlier = gradients.insert(&model[1].value(), tensor(&[5.0, 6.0], 2));
    assert!(floats(&earlier.unwrap()) == [1.0, 3.0] && gradients.remove(&model[2].value()).is_some());
    assert_refused(&["insert", "[2]", "[1]"], || gradients.insert(&model[0].value(), tensor(&[1.0], 1)));
    assert_refused(&["apply", "[2]"], || gradients.apply(|gradient| gradient.sum(..)));
    optim::Sgd::new(1.0).allow_missing_gradients().step(&mut model, gradients).unwrap();
    assert_eq!(model.each_ref().map(value), [[-1.0, -3.0], [-5.0, -6.0], [0.0, 0.0]]);
}
