//! Several prompts at once, penalties and stop strings.

use serde_json::json;
use tefra_models::{Inputs, Prompt};
use tefra_tests::alone;

use super::decoders::{DECODERS, prompts, reference};
use super::*;

fn batch(model: &Pretrained, prompts: &[String], tokens: usize, sampling: &Sampling) -> Vec<Vec<u32>> {
    let (prompts, mut ids) =
        (Vec::from_iter(prompts.iter().cloned().map(Prompt::Text)), vec![Vec::new(); prompts.len()]);
    model
        .generate_batch(&prompts, tokens, sampling)
        .unwrap()
        .map(Result::unwrap)
        .for_each(|token| ids[token.prompt].push(token.id));
    ids
}

#[test]
fn each_family_gives_the_greedy_and_the_penalized_text_of_transformers_alone_and_in_a_batch() {
    for name in DECODERS {
        let (model, want) = (tiny_on_the_device_under_test(name), reference(name));
        for (sampling, key) in
            [(Sampling::greedy(), "greedy_ids"), (Sampling::greedy().repetition_penalty(1.5), "penalized_ids")]
        {
            let want = list::<Vec<u32>>(&want[key]);
            assert_eq!(batch(&model, &prompts(), 16, &sampling), want, "{name}");
            assert_eq!(continuation(&model, &prompts()[1], 16, &sampling).0, want[1], "{name}");
        }
    }
}

#[test]
fn a_row_that_ends_leaves_the_others_as_they_were() {
    let (want, sampling) =
        (list::<Vec<u32>>(&reference("mistral")["penalized_ids"]), Sampling::greedy().repetition_penalty(1.5));
    let (place, end) = want[0].iter().enumerate().skip(2).find(|(_, id)| !want[1].contains(id)).unwrap();
    let model = Pretrained::open(edited("mistral", "config.json", "eos_token_id", json!(end)), &device()).unwrap();
    assert_eq!(batch(&model, &prompts(), 16, &sampling), [&want[0][..=place], &want[1]]);
    assert!(batch(&model, &[], 16, &sampling).is_empty());
}

#[test]
fn a_text_ends_before_the_first_stop_string_of_the_callers_or_the_models() {
    let (model, greedy) = (tiny("llama"), Sampling::greedy());
    let whole = continuation(&model, "abc", 40, &greedy).1;
    let at = whole.char_indices().skip(4).find(|(_, character)| character.is_ascii()).unwrap().0;
    let stop: String = whole[at..].chars().take(2).collect();
    let want = &whole[..whole.find(&stop).unwrap()];
    let (ids, text) = continuation(&model, "abc", 40, &greedy.clone().stop_at("never").stop_at(&stop));
    assert!(text == want && ids.len() < 40, "{text:?} of {whole:?}");
    let own =
        Pretrained::open(edited("llama", "generation_config.json", "stop_strings", json!([stop])), &device()).unwrap();
    assert_eq!(own.generate("abc", 40, &greedy).unwrap().texts().unwrap(), [want]);
    assert_says(model.generate("abc", 1, &greedy.stop_at("")), &["stop string is empty"]);
}

#[test]
fn a_padded_batch_needs_no_plan_for_each_token_and_reads_back_only_ids() {
    alone(&[], || {
        let model = tiny_on_the_device_under_test("gemma3");
        let prompts = Vec::from_iter(prompts().into_iter().map(Prompt::Text));
        let mut tokens = model
            .generate_batch(&prompts, 20, &Sampling::new(0.8).top_k(9).top_p(0.9).repetition_penalty(1.2))
            .unwrap();
        let counters = [24, 16].map(|count| (tokens.by_ref().take(count).count(), model.device().counters()).1);
        assert_eq!(counters[1].plans_built, counters[0].plans_built);
        assert_eq!(counters[1].downloaded_bytes - counters[0].downloaded_bytes, 16 * 8);
    });
}

#[test]
fn a_cache_that_is_cut_and_reordered_goes_on_from_what_it_kept() {
    let (model, mut cache) = (tiny("mistral"), Vec::new());
    drop(model.forward_with(Inputs::new(&batch_of(&[1, 2, 3, 4, 5, 6, 7, 8], 2)).cache(&mut cache)));
    for layer in &mut cache {
        layer.truncate(2);
        layer.reorder(&Tensor::new([1_i64, 1, 0], &device()));
    }
    let got = model.forward_with(Inputs::new(&batch_of(&[9, 10, 11], 3)).cache(&mut cache));
    let want = model.forward(&batch_of(&[5, 6, 9, 5, 6, 10, 1, 2, 11], 3)).i((.., 2..));
    assert!(floats(&(got - want)).iter().all(|difference| difference.abs() < 1e-4));
}
