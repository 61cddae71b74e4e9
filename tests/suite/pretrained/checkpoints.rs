//! Opening what `transformers` wrote, and refusing what would compute something else.

use serde_json::json;
use tefra_datasets::{ResizeFilter, ResizeMode};

use super::*;

#[test]
fn gpt2_in_f16_and_a_sharded_llama_in_bf16_compute_what_transformers_does() {
    assert!(tiny_folder("llama/model.safetensors.index.json").is_file());
    for name in ["gpt2", "llama"] {
        let (model, want) = (tiny_on_the_device_under_test(name), expected(name));
        let prompt = want["prompt"].as_str().unwrap();
        assert_within(1e-4, &next_logits(&model, prompt)[..16], &list(&want["last_logits"]));

        let (ids, text) = continuation(&model, prompt, 24, &Sampling::greedy());
        assert_eq!((ids, &text[..]), (list(&want["greedy_ids"]), want["greedy_text"].as_str().unwrap()), "{name}");

        let perplexity = model.perplexity(&model.tokenizer().unwrap().encode(&prompt.repeat(7)).unwrap()).unwrap();
        let ratio = perplexity / want["perplexity_of_seven_prompts"].as_f64().unwrap();
        assert!((ratio - 1.0).abs() < 1e-4, "{name}: {perplexity}");
    }
}

#[test]
fn a_resnet_of_transformers_comes_with_its_labels_and_preprocessing() {
    let model = tiny("resnet");
    assert_within(1e-4, &floats(&model.forward(&sines(40))), &list(&expected("resnet")["logits_of_sines"]));
    assert_eq!(model.class_names(), ["ant", "bee", "cat"]);
    let preprocessing = model.preprocessing().unwrap();
    let steps = (preprocessing.shape(), preprocessing.resize(), preprocessing.interpolation());
    assert_eq!(steps, ([3, 40, 40], ResizeMode::ShorterSide(45), ResizeFilter::Bicubic));
}

#[test]
fn a_setting_that_is_not_implemented_or_makes_no_sense_is_refused_by_name() {
    let cases = [
        ("gpt2", "model_type", json!("t5")),
        ("gpt2", "architectures", json!(["GPT2ForSequenceClassification"])),
        ("gpt2", "activation_function", json!("relu")),
        ("gpt2", "scale_attn_weights", json!(false)),
        ("gpt2", "scale_attn_by_inverse_layer_idx", json!(true)),
        ("gpt2", "is_causal", json!(false)),
        ("llama", "is_causal", json!(false)),
        ("gpt2", "pruned_heads", json!({ "0": [1] })),
        ("gpt2", "n_head", json!(3)),
        ("gpt2", "n_head", json!(0)),
        ("gpt2", "n_layer", json!(1_000_000_000)),
        ("gpt2", "n_embd", json!("wide")),
        ("gpt2", "attn_pdrop", json!(2.0)),
        ("llama", "rope_scaling", json!({ "rope_type": "dynamic", "factor": 8.0 })),
        ("llama", "rope_parameters", json!({ "rope_type": "longrope" })),
        ("llama", "rope_interleaved", json!(true)),
        ("llama", "hidden_act", json!("gelu")),
        ("llama", "quantization_config", json!({ "bits": 4 })),
        ("llama", "num_key_value_heads", json!(3)),
        ("llama", "head_dim", json!(5)),
        ("resnet", "downsample_in_bottleneck", json!(true)),
        ("resnet", "depths", json!([1, 1])),
        ("resnet", "id2label", json!({ "0": "ant", "2": "cat" })),
    ];
    for (name, key, value) in cases {
        let folder = edited(name, "config.json", key, value);
        assert_says(Pretrained::open(&folder, &device()), &["config.json", &format!("`{key}`")]);
    }
    for (key, value) in [("resample", json!(1)), ("image_processor_type", json!("CLIPImageProcessor"))] {
        let folder = edited("resnet", "preprocessor_config.json", key, value);
        assert_says(Pretrained::open(&folder, &device()), &["preprocessor_config.json", key, "does not implement"]);
    }
}

/// Opens the tiny GPT-2 after a change to its tensors.
fn with_tensors(change: impl FnOnce(nn::StateDict) -> nn::StateDict) -> tefra::Result<Pretrained> {
    let folder = copy_of("gpt2");
    let path = folder.path().join("model.safetensors");
    change(nn::StateDict::load(&path, &device())?).save(&path)?;
    Pretrained::open(&folder, &device())
}

#[test]
fn a_mismatch_lists_every_name_as_the_checkpoint_has_it() {
    let opened = with_tensors(|mut tensors| {
        tensors.remove("transformer.h.0.ln_1.bias");
        tensors.remove("transformer.ln_f.weight");
        tensors.insert("score.weight", Tensor::zeros(2, &device()));
        tensors.insert("transformer.h.1.mlp.c_fc.weight", Tensor::zeros([24, 16], &device()));
        tensors
    });
    let lines = [
        "2 missing, 1 extra, 1 misshapen",
        "missing: transformer.h.0.ln_1.bias",
        "missing: transformer.ln_f.weight",
        "extra: score.weight",
        "misshapen: transformer.h.1.mlp.c_fc.weight: expected f32[16, 24], found f32[24, 16]",
    ];
    assert_says(opened, &lines);
}

#[test]
fn an_older_gpt2_may_lack_the_prefix_and_hold_masks_and_its_tied_head() {
    let older = |shift: f64| {
        with_tensors(|tensors| {
            let mut tensors = tensors.section("transformer.");
            tensors.insert("h.0.attn.bias", Tensor::ones([1, 1, 48, 48], &device()));
            tensors.insert("lm_head.weight", tensors.get("wte.weight").unwrap() + shift);
            tensors
        })
    };
    assert_eq!(next_logits(&older(0.0).unwrap(), "ab"), next_logits(&tiny("gpt2"), "ab"));
    // A head that differs is the model's own, whatever the settings say.
    let own = older(1.0).unwrap().state_dict();
    assert_eq!(
        floats(own.get("lm_head.weight").unwrap()),
        floats(&(own.get("wte.weight").unwrap() + 1.0).to_dtype(DType::F16))
    );
}

#[test]
fn a_tensor_in_f64_and_a_negative_start_token_do_not_keep_a_model_shut() {
    let folder = edited("gpt2", "generation_config.json", "bos_token_id", json!(-1));
    let path = folder.path().join("model.safetensors");
    let tensors = nn::StateDict::load(&path, &device()).unwrap();
    let wide = |tensor| Vec::from_iter(floats(tensor).into_iter().flat_map(|number| f64::from(number).to_le_bytes()));
    let wide = Vec::from_iter(tensors.iter().map(|(name, tensor)| (name, tensor.shape().to_vec(), wide(tensor))));
    let views = wide.iter().map(|(name, shape, bytes)| {
        (name, safetensors::tensor::TensorView::new(safetensors::Dtype::F64, shape.clone(), bytes).unwrap())
    });
    fs::write(&path, safetensors::serialize(views, None).unwrap()).unwrap();
    assert_eq!(next_logits(&Pretrained::open(&folder, &device()).unwrap(), "ab"), next_logits(&tiny("gpt2"), "ab"));
}

#[test]
fn rope_scaling_replaces_rope_parameters() {
    let logits = |key, value| {
        next_logits(&Pretrained::open(edited("llama", "config.json", key, value), &device()).unwrap(), "abc")
    };
    let replaced = logits("rope_scaling", json!({ "rope_type": "default" }));
    assert_eq!(replaced, logits("rope_parameters", json!({ "rope_theta": 10_000.0 })));
    assert_ne!(replaced, next_logits(&tiny("llama"), "abc"));
}

#[test]
fn a_resnet_of_transformers_is_cropped_as_transformers_crops() {
    // A margin of 43 columns is 21 and 22 there, and 22 and 21 in torchvision.
    let (folder, model) = (tempfile::tempdir().unwrap(), tiny("resnet"));
    let path = folder.path().join("columns.png");
    image::GrayImage::from_fn(83, 45, |column, _| image::Luma([column as u8])).save(&path).unwrap();
    let first = floats(&model.preprocessing().unwrap().load(&[path], &device()).unwrap())[0];
    assert_eq!(((first * 0.5 + 0.5) * 255.0).round(), 21.0);
}

#[test]
fn an_index_cannot_name_a_file_outside_its_folder() {
    for shard in ["../model.safetensors", "/model.safetensors", "sub\\model.safetensors", "..", ""] {
        let folder = edited("llama", "model.safetensors.index.json", "weight_map", json!({ "norm.weight": shard }));
        assert_says(Pretrained::open(&folder, &device()), &["weight_map", "in the same folder"]);
    }
}

#[test]
fn a_file_that_is_missing_is_named() {
    for (name, file) in [("gpt2", "config.json"), ("gpt2", "tokenizer.json"), ("gpt2", "model.safetensors")] {
        let folder = copy_of(name);
        fs::remove_file(folder.path().join(file)).unwrap();
        assert_says(Pretrained::open(&folder, &device()), &[&format!("has no {file}")]);
    }
    assert_says(Pretrained::open("owner/name", &device()), &["owner/name", "not a folder", "hf:"]);
}
