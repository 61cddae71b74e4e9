//! Named inputs and hidden states.

use serde_json::json;
use tefra_models::{Inputs, Lora};
use tefra_tests::panic_of;

use super::*;

#[track_caller]
fn assert_same(got: &Tensor, want: &Tensor) {
    assert_within(1e-4, &floats(got), &Vec::from_iter(floats(want).into_iter().map(f64::from)));
}

#[test]
fn the_head_maps_the_hidden_states_to_the_logits_of_the_short_form() {
    for (name, input) in [("gpt2", batch_of(&[5, 9, 2], 1)), ("llama", batch_of(&[5, 9, 2], 1)), ("resnet", sines(32))]
    {
        let model = tiny(name);
        let states = model.hidden_states(Inputs::new(&input));
        assert_eq!(states.size(-1), model.network().head().unwrap().weight().shape()[1], "{name}");
        assert_eq!(floats(&model.network().logits(&states)), floats(&model.forward(&input)), "{name}");
    }
}

#[test]
fn a_left_padded_row_gives_the_logits_that_it_gives_alone_with_a_cache_or_without() {
    for name in ["gpt2", "llama"] {
        let model = tiny_on_the_device_under_test(name);
        let tensor = |rows: [[i64; 5]; 2]| Tensor::new(rows, &model.device());
        let ids = tensor([[7, 7, 5, 9, 2], [1, 2, 3, 4, 5]]);
        let (mask, positions) = (tensor([[0, 0, 1, 1, 1], [1; 5]]), tensor([[0, 0, 0, 1, 2], [0, 1, 2, 3, 4]]));
        let padded = model.forward_with(Inputs::new(&ids).mask(&mask).positions(&positions));
        assert_same(&padded.i((0, 2..)), &model.forward(&ids.i((..1, 2..))).i(0));
        assert_same(&padded.i(1), &model.forward(&ids.i(1..)).i(0));

        let mut cache = Vec::new();
        for (start, time) in [(0, 4), (4, 1)] {
            let [ids, positions] = [&ids, &positions].map(|all| all.narrow(1, start, time));
            let mask = mask.narrow(1, 0, start + time).ne(0);
            let logits = model.forward_with(Inputs::new(&ids).mask(&mask).positions(&positions).cache(&mut cache));
            assert_same(&logits.select(1, -1), &padded.select(1, start + time - 1));
        }
    }
}

#[test]
fn positions_change_the_logits() {
    let (ids, spread) = (batch_of(&[5, 9, 2], 1), batch_of(&[0, 7, 20], 1));
    for model in ["gpt2", "llama"].map(tiny) {
        assert_ne!(floats(&model.forward_with(Inputs::new(&ids).positions(&spread))), floats(&model.forward(&ids)));
    }
}

#[test]
fn an_input_that_a_model_does_not_take_is_refused_by_name_at_the_callers_line() {
    let (gpt, resnet, ids, image) = (tiny("gpt2"), tiny("resnet"), batch_of(&[5, 9], 1), sines(32));
    let refusals = [
        (panic_of(|| gpt.forward_with(Inputs::new(&ids).with("token_type_ids", &ids))), "`token_type_ids`"),
        (panic_of(|| resnet.forward_with(Inputs::new(&image).mask(&ids))), "`mask`"),
        (panic_of(|| resnet.hidden_states(Inputs::new(&image).cache(&mut Vec::new()))), "`cache`"),
        (panic_of(|| gpt.forward_with(Inputs::new(&ids).mask(&ids.i((.., 1..))))), "`mask` of shape [1, 2]"),
    ];
    for (panic, words) in refusals {
        let (message, place) = panic.unwrap();
        assert!(message.contains(words) && place.contains("pretrained/inputs.rs"), "{place}: {message}");
    }
}

#[test]
fn a_family_or_a_task_that_is_not_registered_is_refused_by_name() {
    let open = |key, name| Pretrained::open(edited("gpt2", "config.json", key, json!(name)), &device());
    assert_says(open("model_type", "mamba"), &["`model_type` is \"mamba\"", "\"llama\""]);
    assert_says(open("tefra_task", "riddles"), &["\"riddles\"", "register_task"]);
}

#[test]
fn lora_adapts_the_layers_that_are_named_and_never_the_head() {
    let mut model = tiny("llama");
    assert_says(model.add_lora(&Lora::new(2).targets(["lm_head"])), &["`lm_head` matches no"]);
    model.add_lora(&Lora::new(2).targets(["layers.0.self_attn.q_proj"])).unwrap();
    let trained = model.named_parameters().into_iter().filter(|(_, param)| param.is_trainable()).map(|(path, _)| path);
    assert!(trained.eq(["a", "b"].map(|side| format!("layers.0.self_attn.q_proj.lora.{side}.weight"))));

    let mut bypassed = tiny("llama");
    Lora::new(2).apply(&mut bypassed).unwrap();
    assert_says(bypassed.save(tempfile::tempdir().unwrap()), &["add_lora"]);
}
