//! Whole models and their files, which are the same on every device.

use std::path::Path;

use tefra::nn::{Activations, StateDict};
use tefra::prelude::*;
use tefra_datasets::Tokenizer;
use tefra_models::{Gpt, GptConfig, Lora, Part, Pretrained, QuantizeOptions, Recipe, Score, Trainer};
use tefra_tests::floats;

use super::relative_error;

use tefra_tests::cpu;

fn tiny(name: &str) -> Pretrained {
    Pretrained::open(Path::new("peers/checkpoints").join(name), &cpu()).unwrap()
}

/// A GPT with no biases whose last norm makes one channel huge, as GPT-2's does.
fn lopsided() -> Pretrained {
    tefra::seed(0);
    let network = Gpt::new(&GptConfig::new(8, 8, 1, 2, 64).bias(false), &cpu());
    let (_, gain) = network.named_parameters().into_iter().find(|(name, _)| name == "ln_f.weight").unwrap();
    gain.assign(&(Tensor::arange(64, &cpu()).eq(5) * 50.0 + 1.0)).unwrap();
    Pretrained::for_text(network, Tokenizer::characters("abcdefgh"))
}

fn ids() -> Tensor {
    Tensor::new([[1, 7, 0, 3, 3, 5, 2]], &cpu())
}

fn reopened(model: &Pretrained) -> Pretrained {
    let folder = tempfile::tempdir().unwrap();
    model.save(&folder).and_then(|()| Pretrained::open(&folder, &cpu())).unwrap()
}

#[test]
fn every_family_stays_close_and_opens_with_the_same_bits() {
    tefra::seed(0);
    let images = Tensor::randn([2, 3, 32, 32], &cpu());
    for (mut model, x) in [(tiny("gpt2"), ids()), (tiny("llama"), ids()), (lopsided(), ids()), (tiny("resnet"), images)]
    {
        let before = model.forward(&x);
        let report = model.quantize(&QuantizeOptions::new()).unwrap();
        let (after, again) = (model.forward(&x), reopened(&model));
        assert!((1e-5..0.05).contains(&relative_error(&after, &before)), "{}", relative_error(&after, &before));
        assert!(again.is_quantized() && floats(&again.forward(&x)) == floats(&after));
        let integers = again.state_dict().iter().filter(|(_, tensor)| tensor.dtype() == DType::I8).count();
        assert!(integers == report.layers.len() && !again.summary().contains("running_mean"));
    }
}

#[test]
fn outliers_are_kept_where_they_pay_and_the_worst_layers_stay_floats() {
    let report = lopsided().quantize(&QuantizeOptions::new()).unwrap();
    let with_outliers = report.layers.iter().filter(|layer| layer.quantization.unwrap().outliers() > 0);
    assert_eq!(with_outliers.map(|layer| &layer.name[..]).collect::<Vec<_>>(), ["wte"]);
    assert!(report.bytes_after * 10 <= report.bytes_before * 3);

    let mut model = lopsided();
    let mut layers = model.quantize(&QuantizeOptions::new().keep_float(2)).unwrap().layers;
    layers.sort_by(|a, b| b.error.total_cmp(&a.error));
    let state = reopened(&model).state_dict();
    let dtypes: Vec<_> =
        layers.iter().map(|layer| state.get(&format!("{}.weight", layer.name)).unwrap().dtype()).collect();
    assert_eq!(dtypes, [DType::F32, DType::F32, DType::I8, DType::I8, DType::I8]);
}

#[test]
fn a_trained_classifier_keeps_its_accuracy() {
    let folder = tempfile::tempdir().unwrap();
    let training = Recipe::new("cnn").data("fashion-mini").steps(20).start(&cpu()).unwrap();
    Trainer::new(training).out(folder.path()).unwrap().quiet().run().unwrap();
    let accuracy = |model: &Pretrained| match model.evaluate("fashion-mini", Part::All).unwrap().score {
        Score { name: "accuracy", value: accuracy } => accuracy,
        other => panic!("{other:?}"),
    };
    let open = || Pretrained::open(&folder, &cpu()).unwrap();
    let (before, mut model) = (accuracy(&open()), open());
    model.quantize(&QuantizeOptions::new().activations(Activations::Calibrated).data("fashion-mini")).unwrap();
    let after = accuracy(&reopened(&model));
    assert!(before > 0.5 && before - after < 0.01, "{before} {after}");
}

#[test]
fn adapters_learn_over_integers_that_stay_as_they_are_and_are_saved_beside_them() {
    let mut model = lopsided();
    model.quantize(&QuantizeOptions::new()).unwrap();
    model.add_lora(&Lora::new(4)).unwrap();
    let frozen = |model: &Pretrained| {
        let state = model.state_dict();
        state.iter().filter(|(name, _)| !name.contains("lora")).map(|(_, x)| x.to_bytes().unwrap()).collect::<Vec<_>>()
    };
    let (before, mut optimizer, mut losses) = (frozen(&model), optim::AdamW::new(3e-3), Vec::new());
    for _ in 0..15 {
        let loss = model.forward(&ids()).flatten(0, 1).cross_entropy(&ids().flatten(0, 1).flip(0));
        optimizer.step(&mut model, loss.backward()).unwrap();
        losses.extend(floats(&loss));
    }
    assert!(losses.is_sorted_by(|a, b| b < a) && frozen(&model) == before, "{losses:?}");
    assert_eq!(floats(&reopened(&model).forward(&ids())), floats(&model.forward(&ids())));
}

#[test]
fn a_model_under_fake_quantization_foretells_the_quantized_one() {
    let (mut model, options) = (tiny("llama"), QuantizeOptions::new());
    let exact = model.forward(&ids());
    model.fake_quantize(Some(&options)).unwrap();
    let fake = model.forward(&ids());
    model.quantize(&options).unwrap();
    assert!(relative_error(&model.forward(&ids()), &fake) < relative_error(&fake, &exact) / 10.0);
}

#[test]
fn what_cannot_be_quantized_or_opened_is_refused_with_its_cause() {
    let (mut model, options) = (lopsided(), QuantizeOptions::new());
    for (options, words) in [
        (options.clone().keep_float(5), "none of the 5"),
        (options.clone().group(Some(20)), "multiple of 32"),
        (options.clone().activations(Activations::Calibrated), "need data"),
    ] {
        assert!(model.quantize(&options).unwrap_err().to_string().contains(words) && !model.is_quantized(), "{words}");
    }
    model.quantize(&options).unwrap();
    assert!(model.quantize(&options).unwrap_err().to_string().contains("already"));

    let folder = tempfile::tempdir().unwrap();
    model.save(&folder).unwrap();
    let path = folder.path().join("model.safetensors");
    let mut state = StateDict::load(&path, &cpu()).unwrap();
    let note = state.metadata("quantization").unwrap().to_owned();
    for (from, to, words) in [
        ("\"version\":1", "\"version\":2", "version is 2"),
        ("\"group\":64", "\"group\":32", "misshapen"),
        ("\"group\":64", "\"group\":0", "multiple of 32"),
        ("\"outliers\":1", "\"outliers\":99999999999", "leave none"),
        ("wte", "wpe", "no layer \"wpe\""),
        ("dynamic", "static", "activations \"static\""),
        ("}", "", "cannot be used"),
    ] {
        state.set_metadata("quantization", note.replace(from, to));
        state.save(&path).unwrap();
        let message = Pretrained::open(&folder, &cpu()).unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
}
