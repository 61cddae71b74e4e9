//! BERT, ViT and their descendants, against what `peers/tiny_encoders.py` had `transformers` compute.

use serde_json::json;
use tefra::nn::StateDict;
use tefra_models::{Inputs, Lora, QuantizeOptions, WeightFormat};

use super::*;

const TEXT_ENCODERS: [&str; 4] = ["bert", "distilbert", "roberta", "xlm-roberta"];
const VISION_ENCODERS: [&str; 2] = ["vit", "dinov2"];

pub fn reference(name: &str) -> Value {
    read_json(tiny_folder("encoders.json"))["models"][name].take()
}

pub fn texts() -> Vec<String> {
    list(&read_json(tiny_folder("encoders.json"))["texts"])
}

pub fn pairs() -> Vec<(String, String)> {
    texts().into_iter().zip(list(&read_json(tiny_folder("encoders.json"))["pairs"])).collect()
}

/// Those of the pairs, or of the image.
fn logits(model: &Pretrained) -> Tensor {
    match model.preprocessing() {
        Some(images) => model.forward(&images.load(&[tiny_folder("pattern.png")], &model.device()).unwrap()),
        None => {
            model.forward_with(Inputs::tokens(&model.text_encoder().unwrap().batch(pairs(), &model.device()).unwrap()))
        }
    }
}

#[test]
fn each_encoder_of_text_gives_the_ids_logits_and_gradients_of_transformers_padded_and_alone() {
    for name in TEXT_ENCODERS {
        let (model, want) = (tiny_on_the_device_under_test(name), reference(name));
        let (encoder, device) = (model.text_encoder().unwrap(), model.device());
        let ids = encoder.batch(pairs(), &device).unwrap().ids.to_vec::<i64>().unwrap();
        assert_eq!(ids, list::<i64>(&want["ids"]), "{name}");
        assert_logits_and_gradients(&model, &logits(&model), &want);
        let alone = pairs().into_iter().map(|pair| {
            let batch = encoder.batch([pair], &device).unwrap();
            model.forward_with(Inputs::new(&batch.ids).with("token_types", &batch.token_types))
        });
        assert_within(1e-4, &floats(&Tensor::cat(alone, 0)), &list(&want["logits"]));
    }
}

#[test]
fn each_encoder_of_images_gives_the_class_token_logits_and_gradients_of_transformers() {
    for name in VISION_ENCODERS {
        let (model, want) = (tiny_on_the_device_under_test(name), reference(name));
        assert_logits_and_gradients(&model, &logits(&model), &want);
        assert_within(1e-4, &model.embed(&[tiny_folder("pattern.png")]).unwrap()[0].values, &list(&want["embedding"]));
    }
}

#[test]
fn each_encoder_is_saved_with_the_tensors_that_it_came_with() {
    let names = |folder: &Path| {
        let state = StateDict::load(folder.join("model.safetensors"), &device()).unwrap();
        Vec::from_iter(state.iter().map(|(name, _)| name.to_owned()))
    };
    for name in TEXT_ENCODERS.into_iter().chain(VISION_ENCODERS) {
        let (model, folder) = (tiny(name), tempfile::tempdir().unwrap());
        model.save(&folder).unwrap();
        assert_eq!(names(folder.path()), names(&tiny_folder(name)));
        assert_eq!(floats(&logits(&reopened(&model))), floats(&logits(&model)), "{name}");
    }
}

#[test]
fn each_encoder_opens_without_its_head_and_takes_a_new_one() {
    for name in TEXT_ENCODERS.into_iter().chain(VISION_ENCODERS) {
        let base =
            Pretrained::open(edited(name, "config.json", "architectures", json!(["OtherModel"])), &device()).unwrap();
        let (mut base, folder) = (reopened(&base), tempfile::tempdir().unwrap());
        assert_says(base.predict(&[tiny_folder("pattern.png")], 1), &["the checkpoint has no", "tefra train"]);
        let embedding = |model: &Pretrained| match model.preprocessing() {
            Some(_) => model.embed(&[tiny_folder("pattern.png")]).unwrap(),
            None => model.embed_texts(texts()).unwrap(),
        };
        assert_eq!(embedding(&base), embedding(&tiny(name)), "{name}");

        base.set_classes(["no", "yes"].map(String::from).into()).unwrap();
        base.save(&folder).unwrap();
        let [saved, original] = [folder.path(), &tiny_folder(name)].map(|folder| read_json(folder.join("config.json")));
        assert_eq!(
            (&saved["architectures"], &saved["id2label"]),
            (&original["architectures"], &json!({ "0": "no", "1": "yes" }))
        );
        assert_eq!(floats(&logits(&reopened(&base))), floats(&logits(&base)), "{name}");
    }
}

#[test]
fn each_encoder_trains_adapters_and_its_head_and_gets_both_back_from_the_adapter() {
    for name in TEXT_ENCODERS.into_iter().chain(VISION_ENCODERS) {
        let (mut model, folder) = (tiny(name), tempfile::tempdir().unwrap());
        let before = floats(&logits(&model));
        model.add_lora(&Lora::new(2)).unwrap();
        for (path, param) in model.named_parameters() {
            let is_head = path.contains("classifier") || path.starts_with("pooler");
            assert_eq!(param.is_trainable(), is_head != path.contains(".lora."), "{path}");
        }
        let gradients = logits(&model).square().sum(..).backward();
        optim::Sgd::new(0.05).step(&mut model, gradients).unwrap();
        let after = floats(&logits(&model));
        assert_ne!(after, before);

        model.save_adapter(&folder).unwrap();
        let targets: Vec<String> = list(&read_json(folder.path().join("adapter_config.json"))["target_modules"]);
        assert_eq!(targets.contains(&"o_proj".into()), VISION_ENCODERS.contains(&name), "{targets:?}");
        let mut adapted = tiny(name);
        adapted.load_adapter(&folder).unwrap();
        assert_eq!(floats(&logits(&adapted)), after, "{name}");
        assert_within(1e-4, &floats(&logits(&reopened(&model))), &Vec::from_iter(after.into_iter().map(f64::from)));
    }
}

#[test]
fn each_encoder_quantizes_and_opens_in_bf16() {
    for name in TEXT_ENCODERS.into_iter().chain(VISION_ENCODERS) {
        let (mut model, want) = (tiny(name), list(&reference(name)["logits"]));
        model.quantize(&QuantizeOptions::new()).unwrap();
        assert_within(0.15, &floats(&logits(&model)), &want);
        assert_eq!(floats(&logits(&reopened(&model))), floats(&logits(&model)), "{name}");
        let folder = tempfile::tempdir().unwrap();
        model.save(&folder).unwrap();
        assert_eq!(read_json(folder.path().join("config.json"))["model_type"], format!("tefra_int8_{name}"));
        let half = Pretrained::open_as(tiny_folder(name), WeightFormat::Bf16, &device()).unwrap();
        assert_within(0.15, &floats(&logits(&half).to_dtype(DType::F32)), &want);
    }
}

#[test]
fn the_first_berts_names_for_a_norm_and_its_stored_positions_are_read() {
    let (folder, model) = (copy_of("bert"), tiny("bert"));
    let path = folder.path().join("model.safetensors");
    let old =
        |name: String| name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta");
    let mut state: StateDict =
        StateDict::load(&path, &device()).unwrap().into_iter().map(|(name, x)| (old(name), x)).collect();
    state.insert("bert.embeddings.position_ids", Tensor::arange(40, &device()));
    state.save(&path).unwrap();
    assert_eq!(floats(&logits(&Pretrained::open(&folder, &device()).unwrap())), floats(&logits(&model)));

    state.insert("bert.encoder.layer.2.output.dense.bias", Tensor::zeros(16, &device()));
    state.save(&path).unwrap();
    assert_says(Pretrained::open(&folder, &device()), &["bert.encoder.layer.2.output.dense.bias"]);
}

#[test]
fn settings_that_an_encoder_lacks_are_refused_by_name() {
    for (name, file, key, value) in [
        ("bert", "config.json", "position_embedding_type", json!("relative_key")),
        ("bert", "config.json", "num_attention_heads", json!(5)),
        ("bert", "tokenizer_config.json", "truncation_side", json!("left")),
        ("bert", "config.json", "problem_type", json!("regression")),
        ("roberta", "config.json", "is_decoder", json!(true)),
        ("roberta", "config.json", "max_position_embeddings", json!(2)),
        ("distilbert", "config.json", "activation", json!("mish")),
        ("vit", "preprocessor_config.json", "do_center_crop", json!(true)),
        ("dinov2", "preprocessor_config.json", "image_processor_type", json!("CLIPImageProcessor")),
        ("dinov2", "config.json", "patch_size", json!(13)),
    ] {
        assert_says(Pretrained::open(edited(name, file, key, value), &device()), &[file, key]);
    }
}

#[test]
fn a_base_vision_transformer_is_fine_tuned_on_a_folder_whole_or_with_adapters() {
    let (base, folder) =
        (edited("dinov2", "config.json", "architectures", json!(["Dinov2Model"])), tempfile::tempdir().unwrap());
    for (class, name) in ["red", "green"].into_iter().enumerate() {
        fs::create_dir(folder.path().join(name)).unwrap();
        for shade in 0..40 {
            let colour = image::Rgb([0, 1, 2].map(|channel| if channel == class { 255 - shade } else { shade }));
            image::RgbImage::from_pixel(16, 16, colour)
                .save(folder.path().join(format!("{name}/{shade}.png")))
                .unwrap();
        }
    }
    let recipe = Recipe::new("fine-tune").fine_tune(base.path()).data(folder.path()).steps(20).learning_rate(0.02);
    for recipe in [recipe.clone(), recipe.lora(2)] {
        let (notes, accuracy, model) = trained(recipe);
        assert!(notes.contains("new head with random weights and 2 outputs") && accuracy == 1.0, "{notes}: {accuracy}");
        assert_eq!(reopened(&model).predict(&[folder.path().join("red/3.png")], 1).unwrap()[0].top[0].label, "red");
    }
}
