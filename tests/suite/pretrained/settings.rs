//! The settings of a tokenizer and of generation. `peers/tokenizer_settings.py` made the tokenizers' cases.

use serde_json::json;
use tefra_datasets::{Text, Tokenizer};
use tefra_models::{Gpt, GptConfig};

use super::*;

#[test]
fn tokenizers_give_the_ids_that_they_give_in_transformers() {
    let peer = read_json("peers/tokenizer_settings.json");
    for case in peer["cases"].as_array().unwrap() {
        let name = case["model"].as_str().unwrap();
        let folder = copy_of(name);
        fs::write(folder.path().join("tokenizer.json"), peer["tokenizers"][name].to_string()).unwrap();
        for (file, contents) in case["files"].as_object().unwrap() {
            fs::write(folder.path().join(file), contents.to_string()).unwrap();
        }
        let (model, saved) = (Pretrained::open(&folder, &device()).unwrap(), tempfile::tempdir().unwrap());
        model.save(&saved).unwrap();
        for model in [model, Pretrained::open(&saved, &device()).unwrap()] {
            for (text, ids) in case["ids"].as_object().unwrap() {
                let tokenizer = model.tokenizer().unwrap();
                assert_eq!(
                    tokenizer.encode_prompt(text).unwrap(),
                    list::<u32>(ids),
                    "{text:?} under {}",
                    case["files"]
                );
                let path = folder.path().join("a.txt");
                fs::write(&path, text).unwrap();
                assert_eq!(Text::whole(path, tokenizer).unwrap().0.ids(), list::<u32>(ids), "{text:?} as a file");
            }
        }
    }
}

#[test]
fn a_new_model_is_saved_with_its_start_and_end_tokens() {
    let tokenizer =
        Tokenizer::from_json(&read_json("peers/tokenizer_settings.json")["tokenizers"]["llama"].to_string()).unwrap();
    let (gpt, folder) =
        (Gpt::new(&GptConfig::new(tokenizer.len(), 4, 1, 1, 8), &device()), tempfile::tempdir().unwrap());
    Pretrained::for_text(gpt, tokenizer).save(&folder).unwrap();
    for file in ["config.json", "generation_config.json"] {
        let saved = read_json(folder.path().join(file));
        assert!(saved["bos_token_id"] == 1 && saved["eos_token_id"] == 2, "{saved}");
    }
    assert_eq!(read_json(folder.path().join("tokenizer_config.json"))["eos_token"], "</s>");
}

fn generating_with(key: &str, value: Value) -> Pretrained {
    Pretrained::open(edited("gpt2", "generation_config.json", key, value), &device()).unwrap()
}

#[test]
fn a_repetition_penalty_and_suppressed_tokens_are_applied() {
    let (plain, penalized) = (tiny("gpt2"), generating_with("repetition_penalty", json!(1.5)));
    let mut ids = plain.tokenizer().unwrap().encode("ab").unwrap();
    for _ in 0..16 {
        let logits = floats(&no_grad(|| plain.forward(&batch_of(&ids, 1)).i((0, -1))));
        let score = |id: u32| match (logits[id as usize], ids.contains(&id)) {
            (logit, true) => (logit * 1.5).min(logit / 1.5),
            (logit, false) => logit,
        };
        ids.push((0..256).max_by(|&a, &b| score(a).total_cmp(&score(b))).unwrap());
    }
    let greedy = |model: &Pretrained| continuation(model, "ab", 16, &Sampling::greedy()).0;
    assert_eq!(greedy(&penalized), ids[2..]);
    assert_ne!(greedy(&plain), ids[2..]);
    let first = greedy(&plain)[0];
    assert!(!greedy(&generating_with("suppress_tokens", json!([first]))).contains(&first));
}

#[test]
fn the_models_own_sampling_is_offered_and_what_tefra_lacks_is_refused_by_name() {
    assert_eq!(generating_with("do_sample", json!(false)).sampling().unwrap(), Sampling::greedy());
    assert_eq!(generating_with("top_p", json!(0.9)).sampling().unwrap(), Sampling::new(0.8).top_p(0.9));
    for (key, value) in [("num_beams", json!(4)), ("no_repeat_ngram_size", json!(3)), ("bad_words_ids", json!([[1]]))] {
        let model = generating_with(key, value);
        assert_says(model.generate("ab", 1, &Sampling::greedy()), &["generation_config.json", key]);
    }
    let split = copy_of("gpt2");
    fs::write(split.path().join("tokenizer_config.json"), r#"{"split_special_tokens": true}"#).unwrap();
    assert_says(Pretrained::open(&split, &device()), &["tokenizer_config.json", "split_special_tokens"]);
}

#[test]
fn streamed_text_has_nothing_of_a_prompt_that_ends_in_a_replacement_character() {
    let model = tiny("gpt2");
    let (ids, text) = continuation(&model, "a\u{fffd}", 8, &Sampling::greedy());
    assert_eq!(text, model.tokenizer().unwrap().decode(&ids).unwrap());
}
