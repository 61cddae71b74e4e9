//! Quantized layers, and training through them.

use tefra::nn::{Activations, Quantization, Quantize};
use tefra::prelude::*;
use tefra_tests::{alone, device, floats};

use super::relative_error;

fn random(shape: &[usize]) -> Tensor {
    Tensor::randn(shape, &device())
}

const ACTIVATIONS: [Activations; 3] = [Activations::Dynamic, Activations::Calibrated, Activations::Float];

/// A copy of a layer that has observed an input, and is then quantized.
fn quantized<L: Quantize + Duplicate + Forward>(layer: &L, x: &Tensor, settings: Quantization) -> L {
    let mut copy = layer.duplicate();
    copy.set_observing(true);
    let _ = copy.forward(x);
    copy.quantize(&settings).unwrap();
    copy
}

#[test]
fn a_linear_layer_stays_close_in_every_mode_and_loads_what_it_saved() {
    tefra::seed(0);
    let (layer, x) = (nn::Linear::new(64, 12, &device()), random(&[2, 3, 64]));
    let grouped = ACTIVATIONS.map(|activations| Quantization::new().with_group(32).with_activations(activations));
    for settings in grouped.into_iter().chain([Quantization::new(), Quantization::new().with_outliers(2)]) {
        let rounded = quantized(&layer, &x, settings);
        let error = relative_error(&rounded.forward(&x), &layer.forward(&x));
        assert!((1e-3..0.015).contains(&error) && rounded.weight().dtype() == DType::I8, "{settings}: {error}");
        assert!(relative_error(&rounded.forward(&x.i((0, 0))), &rounded.forward(&x).i((0, 0))) < 1e-6, "{settings}");

        let mut loaded = nn::Linear::new(64, 12, &device());
        loaded.expect_quantized(&settings).unwrap();
        loaded.load_state_dict(&rounded.state_dict()).unwrap();
        assert_eq!(floats(&loaded.forward(&x)), floats(&rounded.forward(&x)));
    }
}

#[test]
fn groups_and_outliers_contain_the_harm_of_a_huge_channel() {
    tefra::seed(0);
    let mut layer = nn::Linear::new(256, 12, &device());
    layer.set_observing(true);
    let _ = layer.forward(&(random(&[6, 256]) + Tensor::arange(256, &device()).eq(70) * 200.0));
    let errors = [Quantization::new(), Quantization::new().with_group(32), Quantization::new().with_outliers(1)];
    let [plain, grouped, apart] = errors.map(|settings| layer.quantization_error(&settings).unwrap());
    assert!(grouped < plain / 2.0 && apart < grouped / 10.0, "{plain} {grouped} {apart}");
}

#[test]
fn zeros_stay_zeros_and_a_nan_stays_in_its_row() {
    let layer = nn::Linear::new(32, 2, &device()).without_bias();
    let x = Tensor::cat([Tensor::zeros([1, 32], &device()), Tensor::full([1, 32], f32::NAN, &device())], 0);
    let y = floats(&quantized(&layer, &x, Quantization::new()).forward(&x));
    assert!(y[..2] == [0.0; 2] && y[2..].iter().all(|y| y.is_nan()), "{y:?}");
}

#[test]
fn a_convolution_takes_in_its_batch_norm_and_stays_close() {
    tefra::seed(0);
    let (device, x) = (device(), random(&[2, 4, 6, 5]));
    let (mut conv, norm) = (nn::Conv2d::new(4, 6, 3, &device).padding(1), nn::BatchNorm::new(6, &device).momentum(1.0));
    norm.weight().unwrap().assign(&random(&[6])).unwrap();
    norm.bias().unwrap().assign(&random(&[6])).unwrap();
    let _ = norm.forward(&conv.forward(&x));
    norm.eval();
    let expected = norm.forward(&conv.forward(&x));
    conv.fold_batch_norm(&norm).unwrap();
    assert!(relative_error(&conv.forward(&x), &expected) < 1e-5);
    for activations in ACTIVATIONS {
        let rounded = quantized(&conv, &x, Quantization::new().with_activations(activations));
        let error = relative_error(&rounded.forward(&x), &expected);
        assert!((1e-3..0.015).contains(&error), "{activations:?}: {error}");
    }
}

#[test]
fn an_embedding_is_quantized_alone_or_follows_its_head() {
    tefra::seed(0);
    let (mut embedding, ids) = (nn::Embedding::new(9, 64, &device()), Tensor::new([[8, 0], [3, 3]], &device()));
    let (expected, head) = (embedding.forward(&ids), nn::Linear::from_parameters(embedding.weight().tied(), None));
    let own = quantized(&embedding, &ids, Quantization::new().with_group(32));
    let head = quantized(&head, &random(&[4, 64]), Quantization::new().with_outliers(3));
    embedding.tie_to(&head);
    for embedding in [&own, &embedding] {
        assert!((1e-3..0.01).contains(&relative_error(&embedding.forward(&ids), &expected)));
    }
    assert_eq!((embedding, head).parameter_count(), 9 * 64);
    assert!(own.forward(&(ids + 1)).to_vec::<f32>().unwrap_err().to_string().contains('9'));
}

/// The gradient of the input, under a fixed cotangent.
fn input_gradient(layer: &impl Forward, x: &Tensor) -> Tensor {
    let x = x.with_grad();
    let y = layer.forward(&x);
    let weights = Tensor::arange(y.numel(), &device()).to_dtype(DType::F32).sin().reshape(y.shape());
    (y * weights).sum(..).backward().get(&x).unwrap().clone()
}

#[test]
fn gradients_pass_through_frozen_integers() {
    tefra::seed(0);
    let (linear, rows) = (nn::Linear::new(64, 12, &device()), random(&[6, 64]));
    let rounded = quantized(&linear, &rows, Quantization::new().with_outliers(2));
    assert!(relative_error(&input_gradient(&rounded, &rows), &input_gradient(&linear, &rows)) < 0.01);
    rounded.unfreeze();
    assert!(!rounded.weight().is_trainable() && rounded.bias().unwrap().is_trainable());

    let (conv, images) = (nn::Conv2d::new(4, 6, 3, &device()).padding(1), random(&[2, 4, 6, 5]));
    let rounded = quantized(&conv, &images, Quantization::new());
    assert!(relative_error(&input_gradient(&rounded, &images), &input_gradient(&conv, &images)) < 0.01);
}

#[test]
fn a_step_through_integers_never_holds_all_their_floats() {
    alone(&[], || {
        let (device, settings) = (device(), Quantization::new().with_activations(Activations::Float));
        let mut layers: Vec<_> = (0..12).map(|_| nn::Linear::new(128, 128, &device).without_bias()).collect();
        layers.iter_mut().for_each(|layer| layer.quantize(&settings).unwrap());
        let x = random(&[2, 128]).with_grad();
        device.synchronize().unwrap();
        device.reset_peak_bytes();
        let before = device.counters().live_bytes;
        let y = layers.iter().fold(x.clone(), |x, layer| layer.forward(&x));
        floats(y.square().sum(..).backward().get(&x).unwrap());
        assert!(device.counters().peak_bytes - before < 4 * 128 * 128 * 4);
    });
}

#[test]
fn fake_quantization_computes_what_the_real_one_will_and_trains_the_floats() {
    tefra::seed(0);
    let (mut layer, x, settings) =
        (nn::Linear::new(64, 12, &device()), random(&[6, 64]), Quantization::new().with_group(32));
    let (exact, real) = (layer.forward(&x), quantized(&layer, &x, settings).forward(&x));
    layer.fake_quantize(Some(&settings)).unwrap();
    let fake = layer.forward(&x);
    assert!(relative_error(&fake, &real) < 1e-5 && relative_error(&fake, &exact) > 1e-3);
    let gradient = |y: Tensor| y.sum(..).backward().get(&layer.weight().value()).unwrap().clone();
    assert!(relative_error(&gradient(fake), &gradient(exact)) < 0.02);

    let (mut conv, images) = (nn::Conv2d::new(4, 6, 3, &device()).padding(1), random(&[2, 4, 6, 5]));
    let real = quantized(&conv, &images, Quantization::new()).forward(&images);
    conv.fake_quantize(Some(&Quantization::new())).unwrap();
    assert!(relative_error(&conv.forward(&images), &real) < 1e-5);
}

#[test]
fn settings_that_cannot_be_met_are_refused_and_change_nothing() {
    let (mut layer, plain) = (nn::Linear::new(96, 2, &device()), Quantization::new());
    for (settings, words) in [
        (plain.with_group(64), "divides its 96 inputs"),
        (plain.with_group(48), "multiple of 32"),
        (plain.with_group(0), "multiple of 32"),
        (plain.with_outliers(96), "leave none"),
        (plain.with_activations(Activations::Calibrated), "set_observing"),
    ] {
        assert!(layer.quantize(&settings).unwrap_err().to_string().contains(words), "{settings}");
    }
    layer.weight().reset(nn::Init::constant(f64::INFINITY));
    assert!(layer.quantize(&plain).unwrap_err().to_string().contains("infinity"));
    assert_eq!((layer.quantization(), layer.weight().dtype()), (None, DType::F32));
    let mut conv = nn::Conv2d::new(32, 2, 1, &device());
    assert!(
        conv.quantize(&plain.with_group(32)).is_err()
            && conv.fold_batch_norm(&nn::BatchNorm::new(3, &device())).is_err()
    );
    conv.quantize(&plain).unwrap();
    assert!(conv.quantize(&plain).unwrap_err().to_string().contains("already"));
}

#[test]
fn a_layer_keeps_its_weight_when_memory_runs_out_as_it_is_replaced() {
    tefra_tests::alone(&[], || {
        let device = tefra_tests::device();
        type Layers = (nn::Linear, nn::Conv2d, nn::BatchNorm);
        let changes: [fn(&mut Layers) -> tefra::Result<()>; 3] = [
            |(linear, ..)| linear.quantize(&Quantization::new()),
            |(linear, ..)| linear.pack(nn::BlockFormat::Nf4),
            |(_, conv, norm)| conv.fold_batch_norm(norm),
        ];
        let read =
            |layers: &Layers| layers.state_dict().iter().for_each(|(_, tensor)| drop(tensor.to_bytes().unwrap()));
        for change in changes {
            let succeeds_within = |spare: &usize| {
                let mut layers = (
                    nn::Linear::new(128, 128, &device),
                    nn::Conv2d::new(128, 128, 1, &device),
                    nn::BatchNorm::new(128, &device),
                );
                read(&layers);
                device.set_memory_limit(Some(device.counters().live_bytes as usize + spare));
                let changed = change(&mut layers);
                device.set_memory_limit(None);
                read(&layers);
                changed.is_ok()
            };
            assert!((0..64).map(|step| step << 13).find(succeeds_within) > Some(0));
        }
    });
}
