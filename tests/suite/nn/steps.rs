//! What an optimizer's step promises.

use tefra::ErrorKind;
use tefra::optim::{AdamW, Muon, OneCycle, Sgd};
use tefra::prelude::*;
use tefra_tests::{alone, assert_close, device, floats, tensor};

use super::{assert_mentions, assert_refused, classifier, classifier_loss, contents, param, value};

#[test]
fn steps_that_read_nothing_keep_memory_level_and_match_steps_that_read() {
    alone(&[], || {
        let steps = if std::env::var_os("TEFRA_LONG").is_some_and(|long| long == "1") { 200_000 } else { 500 };
        let train = |reads: bool| {
            let (mut weight, mut optimizer, mut warm) = (param(&[1.0, -2.0], 2), AdamW::new(1e-3), None);
            for step in 0..steps {
                let loss = (weight.value() - f64::from(step % 7)).square().sum(..);
                if reads {
                    floats(&loss);
                }
                optimizer.step(&mut weight, loss.backward()).unwrap();
                if step == 10 {
                    device().reset_peak_bytes();
                }
                warm = warm.or((step == 20).then(|| device().counters()));
            }
            let (warm, last) = (warm.unwrap(), device().counters());
            assert_eq!((last.peak_bytes, last.plans_built), (warm.peak_bytes, warm.plans_built));
            assert_eq!(last.downloads == warm.downloads, !reads);
            value(&weight)
        };
        assert_eq!(train(false), train(true));
    });
}

#[test]
fn rates_from_zero_to_nine_share_one_plan() {
    alone(&[], || {
        // The rates 0 and 1 come twice: in the first steps, and once all is warm.
        let (mut weight, mut optimizer) = (param(&[0.0], 1), Sgd::new(|step: u64| (step % 10) as f64));
        let mut counters = Vec::new();
        for step in 0..20 {
            let gradients = weight.value().sum(..).backward();
            optimizer.step(&mut weight, gradients).unwrap();
            counters.push(device().counters());
            if step == 9 {
                assert_eq!(value(&weight), [-45.0]);
            }
        }
        assert_eq!((counters[19].plans_built, counters[19].pipelines_built), (1, counters[3].pipelines_built));
    });
}

#[test]
fn a_step_updates_in_place_with_one_submission_and_the_plan_of_the_first() {
    fn check(mut optimizer: impl Optimizer, state_tensors: u64) {
        const WEIGHT_BYTES: u64 = 256 * 256 * 4;
        let (mut layer, input) = (nn::Linear::new(256, 256, &device()).without_bias(), tensor(&[0.5; 256], [1, 256]));
        let mut counters = Vec::new();
        for _ in 0..5 {
            device().reset_peak_bytes();
            let gradients = layer.forward(&input).square().sum(..).backward();
            optimizer.step(&mut layer, gradients).unwrap();
            counters.push(device().counters());
        }
        let (first, last) = (counters[0], counters[4]);
        assert_eq!((last.plans_built, last.live_bytes), (first.plans_built, first.live_bytes));
        assert_eq!((last.submissions, last.downloads), (first.submissions + 4, 0));
        assert_eq!(last.peak_bytes / WEIGHT_BYTES, 1 + state_tensors, "a copy or a gradient was stored");
    }
    alone(&[], || {
        check(Sgd::new(OneCycle::new(1e-4, 5)).dampening(0.1).weight_decay(0.1), 1);
        check(AdamW::new(OneCycle::new(1e-4, 5)), 2);
        check(optim::RmsProp::new(1e-4).centered().momentum(0.9), 3);
    });
}

#[test]
fn clipping_muon_and_averaging_read_nothing_from_the_device() {
    alone(&[], || {
        let mut model = nn::Linear::new(3, 2, &device());
        let mut optimizer =
            Muon::new(0.1).group(|path, _| path == "bias", Sgd::new(0.1)).clip_norm(1.0).clip_value(1.0);
        let mut average = optim::WeightAverage::exponential(&model, 0.9).unwrap();
        for _ in 0..2 {
            let gradients = model.forward(&tensor(&[1.0, 2.0, 3.0], [1, 3])).sum(..).backward();
            optimizer.step(&mut model, gradients).unwrap();
            average.update(&model).unwrap();
        }
        tefra::flush().unwrap();
        assert_eq!((optimizer.steps(), device().counters().downloads), (2, 0));
    });
}

fn sharing_layers(weight: f32, device: &Device) -> [nn::Linear; 2] {
    let weight = nn::Param::from_tensor(&Tensor::full([1, 1], weight, device));
    [nn::Linear::from_parameters(weight.tied(), None), nn::Linear::from_parameters(weight, None)]
}

#[test]
fn shared_weights_get_one_update_also_after_a_move_or_a_reload() {
    let check = |mut model: [nn::Linear; 2]| {
        let gradients = model[1].forward(&model[0].forward(&tensor(&[2.0], [1, 1]))).backward();
        assert_close(gradients.get(&model[1].weight().value()).unwrap(), &[12.0]);
        assert_close(&optim::gradient_norm(&model, &gradients).unwrap(), &[12.0]);
        Sgd::new(0.1).step(&mut model, gradients).unwrap();
        model.iter().for_each(|layer| assert_close(&layer.weight().value(), &[1.8]));
    };
    check(sharing_layers(3.0, &device()));

    let moved = sharing_layers(3.0, &Device::cpu().unwrap());
    moved.move_to(&device()).unwrap();
    check(moved);

    let (file, reloaded) = (tempfile::NamedTempFile::new().unwrap().into_temp_path(), sharing_layers(0.0, &device()));
    sharing_layers(3.0, &device()).save(&file).unwrap();
    reloaded.load(&file).unwrap();
    check(reloaded);
}

#[test]
fn momentum_follows_its_parameter_to_another_device_and_dtype() {
    let (mut weight, mut optimizer) = (param(&[0.0], 1), Sgd::new(1.0).momentum(0.5));
    for (device, dtype) in [(device(), DType::F32), (Device::cpu().unwrap(), DType::BF16), (device(), DType::F16)] {
        weight.move_to(&device).unwrap();
        weight.cast_to(dtype).unwrap();
        let gradients = weight.value().sum(..).backward();
        optimizer.step(&mut weight, gradients).unwrap();
        assert_eq!((weight.device(), weight.dtype()), (device, dtype));
    }
    assert_eq!(value(&weight), [-1.0 - 1.5 - 1.75]);
}

#[test]
fn a_parameter_with_no_gradient_is_named_unless_that_is_allowed() {
    let mut model = [(); 2].map(|()| nn::Linear::new(1, 1, &device()));
    let gradients = model[0].forward(&tensor(&[1.0], [1, 1])).backward();
    let (before, mut optimizer) = (contents(&model.state_dict()), AdamW::new(0.1));
    assert_refused(&["no gradient for `1.weight`, `1.bias`;"], || optimizer.step(&mut model, gradients.clone()));
    assert_eq!((contents(&model.state_dict()), optimizer.steps()), (before.clone(), 0));

    optimizer.allow_missing_gradients().step(&mut model, gradients).unwrap();
    let after = contents(&model.state_dict());
    assert!(after[0] != before[0] && after[1] != before[1] && after[2..] == before[2..]);
}

#[test]
fn a_misused_optimizer_panics_at_the_callers_line() {
    let mut layer = nn::Linear::new(1, 1, &device());
    let gradients = layer.forward(&tensor(&[1.0], [1, 1])).backward();
    assert_refused(&["`bias`", "only matrices"], || Muon::new(0.1).step(&mut layer, gradients.clone()));
    assert_refused(&["learning rate", "NaN"], || Sgd::new(f64::NAN));
    assert_refused(&["betas", "1"], || AdamW::new(0.1).betas(0.9, 1.0));
    assert_refused(&["momentum first"], || Sgd::new(0.1).nesterov());
    assert_refused(&["outer optimizer"], || Sgd::new(0.1).group(|_, _| true, Sgd::new(0.1).clip_norm(1.0)));
    assert_refused(&["step 11", "10 steps"], || OneCycle::new(0.1, 10).rate(11));

    let mut optimizer: Box<dyn Optimizer> = Box::new(Sgd::new(|step: u64| 0.5 - step as f64));
    optimizer.step(&mut layer, gradients.clone()).unwrap();
    assert_refused(&["learning rate", "-0.5"], || optimizer.step(&mut layer, gradients.clone()));
    layer.freeze();
    assert_refused(&["no trainable parameter"], || optimizer.step(&mut layer, gradients));
}

/// A model and its optimizer, stepped so that a step's random numbers depend only on how many steps took effect.
struct Training(nn::Sequential, AdamW);

impl Training {
    fn after(steps: usize) -> Self {
        tefra::seed(0);
        let mut training = Self(classifier(), AdamW::new(optim::Warmup::new(10, 0.1)));
        (0..steps).for_each(|_| training.step(0).unwrap());
        training
    }

    fn step(&mut self, label: i64) -> tefra::Result<()> {
        tefra::seed(self.1.steps());
        let gradients = classifier_loss(&self.0, label).backward();
        self.1.step(&mut self.0, gradients)
    }

    #[track_caller]
    fn assert_is(&self, other: &Self) {
        let states = |Self(model, optimizer): &Self| {
            let state = optimizer.state_dict(model).unwrap();
            let counts = ["steps", "updates.0.weight"].map(|key| state.metadata(key).map(String::from));
            (counts, contents(&state), contents(&model.state_dict()))
        };
        assert_eq!(self.1.steps(), other.1.steps());
        assert_eq!(states(self), states(other));
    }
}

#[test]
fn a_bad_label_leaves_weights_moments_and_counts_whole() {
    let mut training = Training::after(2);
    // A GPU may go on for a few steps before the fault is known.
    let error = [3, 0, 0].into_iter().try_for_each(|label| training.step(label)).and_then(|()| device().synchronize());
    assert_mentions(&error.unwrap_err().to_string(), &["index 3", "size 3", "nn/mod.rs"]);

    // The running statistics took in the batch before its label was looked at, and no batch after it.
    let mut twin = Training::after(2);
    drop(classifier_loss(&twin.0, 0));
    training.assert_is(&twin);
    training.step(0).unwrap();
    twin.step(0).unwrap();
    training.assert_is(&twin);
}

#[test]
fn a_step_on_a_loss_that_has_failed_changes_nothing() {
    let (mut layer, mut optimizer) = (nn::Linear::new(2, 3, &device()), AdamW::new(0.1));
    let before = contents(&layer.state_dict());
    let loss = layer.forward(&tensor(&[1.0, 2.0], [1, 2])).cross_entropy(&Tensor::from_slice(&[3_i64], 1, &device()));
    assert_eq!(loss.item::<f32>().unwrap_err().kind(), ErrorKind::Fault);
    let result = optimizer.step(&mut layer, loss.backward()).and_then(|()| device().synchronize());
    assert_eq!(result.unwrap_err().kind(), ErrorKind::Fault);
    assert_eq!((contents(&layer.state_dict()), optimizer.steps()), (before, 0));
}

#[test]
fn a_step_that_runs_out_of_memory_can_be_taken_again() {
    alone(&[], || {
        let mut training = Training::after(2);
        // Room for the batch, and for nothing else.
        device().set_memory_limit(Some(device().counters().live_bytes as usize + 100));
        assert_eq!(training.step(0).unwrap_err().kind(), ErrorKind::OutOfMemory);
        device().set_memory_limit(None);
        training.assert_is(&Training::after(2));
        training.step(0).unwrap();
        training.assert_is(&Training::after(3));
    });
}

#[test]
fn a_schedule_counts_its_steps_in_any_integer_type() {
    let schedule = optim::Warmup::new(3_usize, optim::StepDecay::new(1.0, 2_u32, 0.5));
    assert_eq!([0, 4, 5].map(|step| schedule.rate(step)), [0.25, 1.0, 0.5]);
    assert_eq!(optim::Cosine::new(1.0, 4_usize).rate(4), 0.0);
    assert_eq!(optim::OneCycle::new(1.0, 10_usize).rising(0.5).rate(4), 1.0);
    assert_refused(&["Warmup", "number of steps"], || optim::Warmup::new(-1, 0.1));
}
