//! What is saved opens again as the same model.

use serde_json::json;
use tefra_datasets::{FashionMnist, Preprocessing, ResizeFilter, ResizeMode, Table, TableOptions, Task, Tokenizer};
use tefra_models::{Cnn, Gpt, GptConfig, Llama, LlamaConfig, Mlp, Network, Part, ResNet, ResNetConfig, Score, Stem};

use super::*;

/// Saves a model and opens it, checks that nothing has changed, and returns the folder.
fn round_trip(model: &Pretrained) -> TempDir {
    let [first, second] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    model.save(&first).unwrap();
    let opened = Pretrained::open(&first, &device()).unwrap();
    let facts = |model: &Pretrained| {
        (
            model.class_names().to_vec(),
            model.preprocessing().cloned(),
            model.encoding().cloned(),
            model.parameter_count(),
        )
    };
    assert_eq!(facts(&opened), facts(model));
    opened.save(&second).unwrap();
    for name in fs::read_dir(&first).unwrap().map(|entry| entry.unwrap().file_name()) {
        assert!(
            fs::read(first.path().join(&name)).unwrap() == fs::read(second.path().join(&name)).unwrap(),
            "{name:?}"
        );
    }
    first
}

fn tensor_shapes(folder: &Path) -> Vec<(String, Vec<usize>)> {
    let tensors = nn::StateDict::load(folder.join("model.safetensors"), &device()).unwrap();
    tensors.iter().map(|(name, tensor)| (name.into(), tensor.shape().into())).collect()
}

#[test]
fn a_checkpoint_is_saved_with_the_names_and_shapes_that_transformers_gave_it() {
    for name in ["gpt2", "resnet"] {
        assert_eq!(tensor_shapes(round_trip(&tiny(name)).path()), tensor_shapes(&tiny_folder(name)));
    }
    let llama = round_trip(&tiny("llama"));
    let index = read_json(tiny_folder("llama/model.safetensors.index.json"));
    assert!(
        tensor_shapes(llama.path()).iter().map(|(name, _)| name).eq(index["weight_map"].as_object().unwrap().keys())
    );
    assert_eq!(read_json(llama.path().join("config.json"))["dtype"], "float32");
}

#[test]
fn a_new_language_model_keeps_its_vocabulary_and_its_lack_of_biases() {
    let gpt = Gpt::new(&GptConfig::new(5, 8, 1, 2, 8).bias(false), &device());
    let llama = Llama::new(&LlamaConfig::new(5, 8, 1, 2, 8).kv_heads(1), &device());
    for network in [Network::from(gpt), llama.into()] {
        let model = Pretrained::for_text(network, Tokenizer::characters("aé \n"));
        let opened = Pretrained::open(round_trip(&model), &device()).unwrap();
        assert_eq!(next_logits(&opened, "é a"), next_logits(&model, "é a"));
        let (ids, text) = continuation(&opened, "é", 6, &Sampling::new(100.0));
        assert!(ids.iter().all(|&id| id < 4) && text.chars().count() == 6, "{ids:?}: {text:?}");
    }
}

#[test]
fn a_model_saved_over_another_does_not_inherit_its_token_for_the_end() {
    let folder = edited("llama", "generation_config.json", "eos_token_id", json!(0));
    let network = Gpt::new(&GptConfig::new(1, 8, 1, 1, 4), &device());
    Pretrained::for_text(network, Tokenizer::characters("a")).save(&folder).unwrap();
    assert_eq!(continuation(&Pretrained::open(&folder, &device()).unwrap(), "a", 3, &Sampling::greedy()).1, "aaa");
}

#[test]
fn a_classifier_keeps_its_labels_and_preprocessing_and_is_measured_on_its_data() {
    let data = FashionMnist::mini();
    let (preprocessing, labels) = (data.train.preprocessing(), data.train.class_names());
    let of = |network: Network| Pretrained::for_images(network, preprocessing.clone(), labels.into());
    round_trip(&of(Cnn::new([1, 28, 28], 10, &device()).into()));

    let model = of(Mlp::new([1, 28, 28], 10, &device()).into());
    let opened = Pretrained::open(round_trip(&model), &device()).unwrap();
    let (images, classes) = data.test.all(&device()).unwrap();
    let right = model.forward(&images).argmax(-1).eq(&classes).sum(..).item::<i64>().unwrap();
    let evaluation = opened.evaluate("fashion-mini", Part::All).unwrap();
    assert_eq!((evaluation.score, evaluation.items), (Score { name: "accuracy", value: right as f64 / 1000.0 }, 1000));
}

#[test]
fn a_resnet_is_saved_for_timm_where_timm_has_it() {
    if tefra_tests::device() != device() {
        return;
    }
    let preprocessing = Preprocessing::new([1, 224, 224])
        .with_resize(ResizeMode::ShorterSide(235))
        .with_interpolation(ResizeFilter::Bilinear);
    for (stem, key, value) in
        [(Stem::ImageNet, "architecture", "resnet18"), (Stem::Small, "model_type", "tefra-resnet")]
    {
        let network = ResNet::new(&ResNetConfig::resnet18(2).channels(1).stem(stem), &device());
        let folder =
            round_trip(&Pretrained::for_images(network, preprocessing.clone(), vec!["no".into(), "\"yes\"".into()]));
        let path = folder.path().join("config.json");
        let mut config = read_json(&path);
        assert_eq!(config[key], value);

        config["format_version"] = json!(2);
        config["model_args"]["output_stride"] = json!(8);
        fs::write(&path, config.to_string()).unwrap();
        let refused = if stem == Stem::Small { "`format_version` is 2" } else { "`output_stride` is 8" };
        assert_says(Pretrained::open(&folder, &device()), &[refused]);
    }
}

#[test]
fn new_classes_get_a_new_head_and_the_same_ones_do_not() {
    let mut model = tiny("resnet");
    let before = model.state_dict();
    let changed = |model: &Pretrained| -> Vec<String> {
        let state = model.state_dict().into_iter();
        state
            .filter(|(name, tensor)| floats(tensor) != floats(before.get(name).unwrap()))
            .map(|(name, _)| name)
            .collect()
    };
    model.set_classes(model.class_names().into()).unwrap();
    assert!(changed(&model).is_empty());
    model.set_classes(vec!["dog".into(), "eel".into()]).unwrap();
    assert_eq!(changed(&model), ["fc.bias", "fc.weight"]);
    assert_eq!(read_json(round_trip(&model).path().join("config.json"))["label2id"], json!({ "dog": 0, "eel": 1 }));
}

#[test]
fn a_tables_model_predicts_and_is_measured_in_the_targets_units() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("prices.csv");
    let prices: Vec<_> = (0..20).map(|row| 1000.5 + 30.0 * f64::from(row)).collect();
    let rows = prices.iter().enumerate().map(|(row, price)| format!("{row},{},{price}\n", ["old", "new"][row % 2]));
    fs::write(&path, rows.fold("size,state,price\n".to_owned(), |text, row| text + &row)).unwrap();
    let data = Table::open(&path, &TableOptions::new("price").task(Task::Numbers)).unwrap();
    let encoding = data.train.encoding().clone();
    let model = Pretrained::for_table(Mlp::new([encoding.features(), 1, 1], 1, &device()), encoding);
    let model = Pretrained::open(round_trip(&model), &device()).unwrap();

    let predictions = model.predict(&[&path], 1).unwrap();
    assert!(predictions.iter().map(|prediction| prediction.line.unwrap()).eq(2..=21));
    let errors = predictions.iter().zip(&prices).map(|(prediction, price)| (prediction.value.unwrap() - price).powi(2));
    let Score { name: "rmse", value: rmse } = model.evaluate(&path, Part::All).unwrap().score else {
        panic!("expected an error in units")
    };
    assert!((rmse / (errors.sum::<f64>() / 20.0).sqrt() - 1.0).abs() < 1e-4 && rmse < 500.0, "{rmse}");
    assert_eq!(model.evaluate(&path, Part::HeldOut).unwrap().items, data.test.len());
}
