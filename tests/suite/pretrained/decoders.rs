//! Llama's descendants, against what `peers/tiny_decoders.py` had `transformers` compute.

use serde_json::json;
use tefra::nn::RotaryScaling;
use tefra_datasets::Tokenizer;
use tefra_models::*;

use super::*;

pub const DECODERS: [&str; 5] = ["llama3", "mistral", "qwen2", "qwen3", "gemma3"];

pub fn prompts() -> Vec<String> {
    list(&read_json(tiny_folder("decoders.json"))["prompts"])
}

pub fn reference(name: &str) -> Value {
    read_json(tiny_folder("decoders.json"))["models"][name].take()
}

fn rows(model: &Pretrained) -> Vec<Tensor> {
    let encode = |prompt: &String| model.tokenizer().unwrap().encode(prompt).unwrap();
    prompts().iter().map(|prompt| batch_of(&encode(prompt), 1).to_device(&model.device()).i(0)).collect()
}

#[test]
fn each_family_gives_the_logits_and_gradients_of_transformers_alone_padded_and_packed() {
    for name in DECODERS {
        let (model, want) = (tiny_on_the_device_under_test(name), reference(name));
        let (rows, device) = (rows(&model), model.device());
        let [long, short] = [0, 1].map(|row| rows[row].size(0));
        let counting = |length| Tensor::arange(length, &device);

        let alone = rows.iter().map(|row| model.forward(&row.unsqueeze(0)).i(0)).collect();
        let ids = Tensor::stack([rows[0].clone(), rows[1].pad([long - short, 0])], 0);
        let positions = Tensor::stack([counting(long), counting(long) - (long - short)], 0);
        let padded = model.forward_with(Inputs::new(&ids).mask(&positions.ge(0)).positions(&positions.clamp_min(0)));
        let ids = Tensor::cat(&rows, 0).unsqueeze(0);
        let positions = Tensor::cat([counting(long), counting(short)], 0).unsqueeze(0);
        let segments = counting(long + short).ge(long).unsqueeze(0);
        let packed = model.forward_with(Inputs::new(&ids).segments(&segments).positions(&positions));

        let padded = vec![padded.i(0), padded.i((1, long - short..))];
        for logits in [alone, padded, vec![packed.i((0, ..long)), packed.i((0, long..))]] {
            assert_within(1e-4, &floats(&Tensor::cat(&logits, 0).i((.., ..3))), &list(&want["logits"]));
            let predicting = Tensor::cat(logits.iter().map(|logits| logits.i(..-1)), 0);
            let gradients = predicting.cross_entropy(&Tensor::cat(rows.iter().map(|row| row.i(1..)), 0)).backward();
            assert_eq!(model.named_parameters().len(), want["gradients"].as_object().unwrap().len());
            for (path, param) in model.named_parameters() {
                assert_sketch(gradients.get(&param.value()).unwrap(), &want["gradients"][&path]);
            }
        }
    }
}

#[test]
fn each_family_is_the_same_once_saved_with_only_the_keys_that_it_writes() {
    for name in DECODERS {
        let (model, folder) = (tiny(name), tempfile::tempdir().unwrap());
        model.save(&folder).unwrap();
        let reopened = || next_logits(&Pretrained::open(&folder, &device()).unwrap(), "0123456789");
        assert_eq!(reopened(), next_logits(&model, "0123456789"), "{name}");
        fs::write(folder.path().join("config.json"), model.network().config().to_string()).unwrap();
        assert_eq!(reopened(), next_logits(&model, "0123456789"), "{name}");
    }
}

#[test]
fn a_script_builds_each_family_and_saves_it() {
    let scaling = RotaryScaling::Linear { factor: 2.0 };
    let networks: [Network; 4] = [
        Mistral::new(&MistralConfig::new(4, 16, 1, 2, 8).sliding_window(2).untied(), &device()).into(),
        Qwen2::new(&Qwen2Config::new(4, 16, 1, 2, 8).rope_scaling(scaling), &device()).into(),
        Qwen3::new(&Qwen3Config::new(4, 16, 1, 2, 8).head_dim(6).kv_heads(1), &device()).into(),
        Gemma3::new(&Gemma3Config::new(4, 16, 7, 2, 8).sliding_window(2).mlp_width(4), &device()).into(),
    ];
    for network in networks {
        let (model, folder) =
            (Pretrained::for_text(network, Tokenizer::characters("abcd")), tempfile::tempdir().unwrap());
        model.save(&folder).unwrap();
        assert_eq!(next_logits(&Pretrained::open(&folder, &device()).unwrap(), "abcda"), next_logits(&model, "abcda"));
    }
}

#[test]
fn published_sizes_have_the_published_numbers_of_parameters() {
    let counts = [
        Llama::new(&LlamaConfig::llama3_2_3b(), &device()).parameter_count(),
        Llama::new(&LlamaConfig::llama3_1_8b(), &device()).parameter_count(),
        Mistral::new(&MistralConfig::mistral_7b(), &device()).parameter_count(),
        Qwen2::new(&Qwen2Config::qwen2_5_500m(), &device()).parameter_count(),
        Qwen3::new(&Qwen3Config::qwen3_600m(), &device()).parameter_count(),
        Gemma3::new(&Gemma3Config::gemma3_1b(), &device()).parameter_count(),
    ];
    assert_eq!(counts, [3_212_749_824, 8_030_261_248, 7_248_023_552, 494_032_768, 596_049_920, 999_885_952]);
}

#[test]
fn settings_that_a_family_lacks_or_that_contradict_each_other_are_refused_by_name() {
    let crossed = json!({ "rope_type": "llama3", "factor": 2, "low_freq_factor": 4, "high_freq_factor": 1 });
    for (name, key, value, words) in [
        ("llama3", "rope_parameters", json!({ "rope_type": "dynamic", "factor": 2 }), "does not implement"),
        ("llama3", "rope_parameters", crossed, "`high_freq_factor` is 1"),
        ("qwen2", "rope_scaling", json!({ "type": "yarn", "factor": 2, "mscale": 3 }), "does not implement"),
        ("qwen2", "use_sliding_window", json!(false), "there is no window"),
        ("qwen3", "layer_types", json!(["full_attention"]), "has 1 entries; expected 2"),
        ("mistral", "sliding_window", json!(0), "`sliding_window` gives 0"),
        ("gemma3", "attn_logit_softcapping", json!(50), "does not implement"),
        ("gemma3", "use_bidirectional_attention", json!(true), "does not implement"),
    ] {
        assert_says(Pretrained::open(edited(name, "config.json", key, value), &device()), &[words]);
    }
}
