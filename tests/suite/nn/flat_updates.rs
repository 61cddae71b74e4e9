//! Parameters that an optimizer keeps in a flat bucket behave as separate ones do.

use tefra::prelude::*;
use tefra_tests::{alone, assert_close, device, floats};

use super::{contents, exact, value};

fn layers(count: usize) -> Vec<nn::Linear> {
    tefra::seed(3);
    (0..count).map(|_| nn::Linear::new(16, 16, &device())).collect()
}

/// The first layer is used three times, so the order in which its gradients add up matters.
fn loss(model: &[nn::Linear], label: i64) -> Tensor {
    let x = Tensor::arange(32, &device()).sin().reshape([2, 16]);
    let logits = model.iter().chain([&model[0]; 2]).fold(x, |x, layer| layer.forward(&x).tanh());
    logits.cross_entropy(&Tensor::from_slice(&[label, 1], 2, &device()))
}

fn adam() -> optim::AdamW {
    optim::AdamW::new(0.01).clip_norm(0.1)
}

fn step(model: &mut (impl Module + AsRef<[nn::Linear]>), optimizer: &mut optim::AdamW) {
    let gradients = loss(model.as_ref(), 0).backward();
    optimizer.step(model, gradients).unwrap();
}

#[test]
fn whatever_a_script_does_between_steps_the_weights_are_those_of_separate_parameters() {
    let run = |mut optimizer: optim::AdamW| {
        let (mut model, mut seen) = (layers(3), Vec::new());
        for number in 0..12 {
            step(&mut model, &mut optimizer);
            match number {
                1 => seen.push(model[0].weight().value()),
                2 => model[1].weight().assign(&(model[1].weight().value() * 0.5)).unwrap(),
                4 => model[2].freeze(),
                6 => model[2].unfreeze(),
                8 => seen.push(model.duplicate()[1].weight().value()),
                _ => {}
            }
        }
        seen.extend(model.state_dict().iter().map(|(_, tensor)| tensor.clone()));
        seen.extend(optimizer.state_dict(&model).unwrap().iter().map(|(_, tensor)| tensor.clone()));
        seen
    };
    let (together, apart) = (run(adam()), run(adam().allow_missing_gradients()));
    assert_eq!(together.len(), apart.len());
    together.iter().zip(&apart).for_each(|(got, want)| assert_close(got, &exact(want)));
}

#[test]
fn a_run_that_is_loaded_anew_at_every_step_has_the_same_bits() {
    let (mut model, mut optimizer, mut loaded) = (layers(3), adam(), (layers(3), adam()));
    for _ in 0..5 {
        step(&mut model, &mut optimizer);
        step(&mut loaded.0, &mut loaded.1);
        let saved = (loaded.0.state_dict(), loaded.1.state_dict(&loaded.0).unwrap());
        loaded = (layers(3), adam());
        loaded.0.load_state_dict(&saved.0).unwrap();
        loaded.1.load_state_dict(&loaded.0, &saved.1).unwrap();
    }
    assert!(contents(&model.state_dict()) == contents(&loaded.0.state_dict()));
    assert!(contents(&optimizer.state_dict(&model).unwrap()) == contents(&loaded.1.state_dict(&loaded.0).unwrap()));
}

#[test]
fn a_copy_does_not_follow_its_original_and_a_bad_label_changes_nothing() {
    let (mut model, mut optimizer) = (layers(2), adam());
    (0..3).for_each(|_| step(&mut model, &mut optimizer));
    let (copy, before) = (model.duplicate(), value(model[1].weight()));
    let gradients = loss(&model, 99).backward();
    assert!(optimizer.step(&mut model, gradients).and_then(|()| device().synchronize()).is_err());
    assert_eq!(value(model[1].weight()), before);
    step(&mut model, &mut optimizer);
    assert!(value(model[1].weight()) != before && floats(&copy[1].weight().value()) == before);
}

#[test]
fn clipping_and_the_update_take_a_handful_of_dispatches_in_place_however_many_parameters_there_are() {
    alone(&[], || {
        let (mut model, mut optimizer) = (layers(24), adam());
        (0..2).for_each(|_| step(&mut model, &mut optimizer));
        let before = device().counters().dispatches;
        let gradients = loss(&model, 0).backward();
        tefra::flush().unwrap();
        drop(gradients);
        let without = device().counters().dispatches - before;
        step(&mut model, &mut optimizer);
        let with = device().counters().dispatches - before - without;
        assert!(with <= without + 5, "{with} dispatches with the update, and {without} without");

        let (weights, held) = (4 * model.parameter_count() as u64, device().counters().live_bytes);
        assert!(held < 3 * weights + 1024, "{held} bytes are held for {weights} of weights");
    });
}
