//! Adapters in PEFT's folders, and the formats of the weights under them.

use serde_json::json;
use tefra::nn::StateDict;
use tefra::{Grad, RandomState};
use tefra_datasets::Tokenizer;
use tefra_models::{Inputs, Llama, LlamaConfig, Lora, Model, Recipe, Trainer, WeightFormat};
use tefra_tests::alone;

use super::*;

#[test]
fn an_adapter_of_pefts_gives_its_logits_and_is_written_as_peft_writes_it() {
    for (name, targets) in
        [("llama", json!(["model.layers.1.mlp.up_proj", "q_proj"])), ("gpt2", json!(["c_attn", "c_proj"]))]
    {
        let (mut model, theirs, ours) =
            (tiny(name), tiny_folder(&format!("{name}-adapter")), tempfile::tempdir().unwrap());
        model.load_adapter(&theirs).unwrap();
        let logits = |model: &Pretrained| next_logits(model, expected(name)["prompt"].as_str().unwrap());
        assert_within(
            1e-4,
            &logits(&model)[..16],
            &list(&read_json(tiny_folder("chats.json"))["adapted_logits"][name]),
        );

        model.save_adapter(&ours).unwrap();
        let tensors = |folder: &Path| {
            let state = StateDict::load(folder.join("adapter_model.safetensors"), &device()).unwrap();
            Vec::from_iter(state.into_iter().map(|(name, tensor)| (name, tensor.shape().to_vec(), floats(&tensor))))
        };
        assert_eq!(tensors(ours.path()), tensors(&theirs));
        let config = read_json(ours.path().join("adapter_config.json"));
        assert_eq!((&config["target_modules"], &config["fan_in_fan_out"]), (&targets, &json!(name == "gpt2")));
        let mut again = tiny(name);
        again.load_adapter(&ours).unwrap();
        assert_eq!(logits(&again), logits(&model));
    }
}

#[test]
fn an_adapter_that_does_not_fit_is_refused_and_changes_nothing() {
    let mut model = tiny("llama");
    let edit = |key, value| edited("llama-adapter", "adapter_config.json", key, value);
    assert_says(model.load_adapter(edit("use_dora", json!(true))), &["`use_dora`"]);
    assert_says(model.load_adapter(edit("init_lora_weights", json!("pissa"))), &["changes the base model"]);
    assert_says(model.load_adapter(edit("r", json!(3))), &["does not fit", "misshapen"]);
    assert_says(model.load_adapter(tiny_folder("gpt2-adapter")), &["belongs to none of its linear layers"]);
    assert_says(model.save_adapter("nowhere"), &["no adapters"]);
    assert!(model.named_parameters().iter().all(|(_, param)| param.is_trainable()));
}

/// The folder of a Llama that is wide enough to be packed.
fn wide(layers: usize) -> TempDir {
    let network =
        RandomState::new(0, 0).apply(|| Llama::new(&LlamaConfig::new(5, 16, layers, 2, 128).mlp_width(192), &device()));
    let folder = tempfile::tempdir().unwrap();
    Pretrained::for_text(network, Tokenizer::characters("abcde")).save(&folder).map(|()| folder).unwrap()
}

fn relative_error(got: &Tensor, want: &Tensor) -> f32 {
    let [got, want] = [got, want].map(|x| x.to_dtype(DType::F32));
    ((got - &want).square().sum(..) / want.square().sum(..)).sqrt().item().unwrap()
}

#[test]
fn a_packed_layer_is_a_plain_one_with_the_nearest_levels_forward_and_backward() {
    // What quantizing normal numbers costs: 0.092 of their deviation in NF4.
    for (format, errors) in [(nn::BlockFormat::Nf4, 0.085..0.098), (nn::BlockFormat::Int8, 0.005..0.007)] {
        let device = tefra_tests::device();
        let (floats_before, x) = RandomState::new(0, 0)
            .apply(|| (Tensor::randn([96, 192], &device), Tensor::randn([2, 3, 192], &device).with_grad()));
        let floats_before = floats_before.slice_assign(0, floats_before.i(0).zeros_like());
        let mut layer = nn::Linear::from_parameters(
            nn::Param::from_tensor(&floats_before),
            Some(nn::Param::new(96, nn::Init::ones(), &device)),
        );
        layer.pack(format).unwrap();
        let weight = layer.merged_weight().unwrap();
        assert!(errors.contains(&relative_error(&weight, &floats_before)), "{format:?}");
        assert_eq!((floats(&weight.i(0)), layer.parameter_count()), (vec![0.0; 192], 96 * 193));

        let results =
            [layer.forward(&x), x.linear(&weight, None) + 1].map(|y| (Grad::of(&y.square().sum(..)).wrt([&x]), y));
        assert!(
            relative_error(&results[0].1, &results[1].1) < 1e-6
                && relative_error(&results[0].0[0], &results[1].0[0]) < 1e-6
        );
        assert_says(layer.pack(format), &["quantized already"]);
    }
    assert_says(nn::Linear::new(100, 2, &device()).pack(nn::BlockFormat::Nf4), &["blocks of 64"]);
}

#[test]
fn each_format_trains_adapters_and_saves_what_it_computes() {
    let (folder, device) = (wide(2), tefra_tests::device());
    let ids = batch_of(&[0, 1, 2, 3, 4, 0, 1, 2], 1).to_device(&device);
    let exact = Pretrained::open(&folder, &device).unwrap().forward(&ids).detach();
    for (format, error) in [(WeightFormat::Bf16, 0.02), (WeightFormat::Int8, 0.03), (WeightFormat::Nf4, 0.25)] {
        let mut model = Pretrained::open_as(&folder, format, &device).unwrap();
        assert!(relative_error(&model.forward(&ids), &exact) < error, "{format}");
        RandomState::new(1, 0).apply(|| model.add_lora(&Lora::new(4))).unwrap();
        let (mut optimizer, mut losses) = (optim::AdamW::new(0.01), Vec::new());
        for _ in 0..6 {
            let loss = model.cross_entropy(&model.hidden_states(Inputs::new(&ids.i((.., ..7)))), &ids.i((.., 1..)));
            losses.push(loss.to_dtype(DType::F32).detach());
            optimizer.step(&mut model, loss.backward()).unwrap();
        }
        let (losses, merged) = (floats(&Tensor::stack(losses, 0)), tempfile::tempdir().unwrap());
        assert!(losses[5] < losses[0] / 2.0, "{format}: {losses:?}");
        model.save(&merged).unwrap();
        assert!(
            relative_error(&Pretrained::open(&merged, &device).unwrap().forward(&ids), &model.forward(&ids)) < 0.02
        );
    }
}

#[test]
fn opening_and_saving_never_hold_a_second_copy_of_the_weights() {
    alone(&[], || {
        let (folder, device) = (wide(24), tefra_tests::device());
        let in_f32 = fs::metadata(folder.path().join("model.safetensors")).unwrap().len() as f64;
        for (format, share) in [(WeightFormat::F32, 1.0), (WeightFormat::Bf16, 0.5), (WeightFormat::Nf4, 0.134)] {
            device.reset_peak_bytes();
            let mut model = Pretrained::open_as(&folder, format, &device).unwrap();
            model.add_lora(&Lora::new(1)).unwrap();
            model.save(tempfile::tempdir().unwrap()).unwrap();
            let peak = device.counters().peak_bytes as f64 / in_f32;
            assert!((share..share + 0.06).contains(&peak), "{format}: {peak}");
        }
    });
}

#[test]
fn a_model_that_does_not_fit_fails_as_it_opens() {
    alone(&[], || {
        let (folder, device) = (wide(4), tefra_tests::device());
        for format in [WeightFormat::F32, WeightFormat::Bf16, WeightFormat::Int8, WeightFormat::Nf4] {
            let opens_within = |limit: &usize| {
                device.set_memory_limit(Some(*limit));
                let opened = Pretrained::open_as(&folder, format, &device);
                device.set_memory_limit(None);
                opened
                    .map(|model| model.state_dict().iter().for_each(|(_, tensor)| drop(tensor.to_bytes().unwrap())))
                    .is_ok()
            };
            let least = (1..64).map(|step| step << 16).find(opens_within);
            assert!(least > Some(1 << 17), "{format}: {least:?}");
        }
        device.set_memory_limit(Some(1 << 17));
        assert_says(Pretrained::open(&folder, &device), &["out of memory", "--base"]);
    });
}

#[test]
fn resuming_and_loading_an_adapter_never_hold_a_second_copy_of_the_base() {
    alone(&[], || {
        let (base, run, device) = (wide(24), tempfile::tempdir().unwrap(), tefra_tests::device());
        let in_f32 = fs::metadata(base.path().join("model.safetensors")).unwrap().len() as f64;
        let data = base.path().join("texts.jsonl");
        fs::write(&data, ["abc", "bcd", "cde"].map(|text| json!({ "text": text }).to_string()).join("\n")).unwrap();
        let recipe = Recipe::new("fine-tune").fine_tune(base.path()).data(&data).lora(1).steps(1);
        let trainer = || Trainer::new(recipe.start(&device).unwrap()).quiet();
        trainer().out(&run).unwrap().run().unwrap();

        device.reset_peak_bytes();
        drop(trainer().resume(&run).unwrap());
        Pretrained::open(&base, &device).unwrap().load_adapter(run.path().join("adapter")).unwrap();
        let peak = device.counters().peak_bytes as f64 / in_f32;
        assert!((1.0..1.2).contains(&peak), "{peak}");
    });
}

#[test]
fn a_saved_model_keeps_the_files_that_other_programs_need() {
    let (base, saved) = (wide(1), tempfile::tempdir().unwrap());
    let files = [("tokenizer.model", &b"\n\xff"[..]), ("chat_template.jinja", b"{{ messages[0].content }}")];
    files.iter().for_each(|(name, contents)| fs::write(base.path().join(name), contents).unwrap());
    Pretrained::open(&base, &device()).unwrap().save(&saved).unwrap();
    files.iter().for_each(|(name, contents)| assert_eq!(fs::read(saved.path().join(name)).unwrap(), *contents));
}

#[test]
fn a_large_head_gives_the_same_loss_and_gradients_in_chunks_without_its_whole_logits() {
    if tefra_tests::device() != device() {
        return;
    }
    alone(&[], || {
        let (vocabulary, rows) = (1 << 20, 300);
        let llama = Llama::new(&LlamaConfig::new(vocabulary, 8, 1, 1, 2), &device());
        let (model, states) = (&llama as &dyn Model, Tensor::randn([rows, 2], &device()).with_grad());
        let targets = Tensor::randint(0, 99, rows, &device());
        let targets = targets.lt(20).where_cond(-100, targets);
        let head = model.head().unwrap().weight();
        for is_frozen in [false, true] {
            is_frozen.then(|| model.freeze());
            let results = |loss: &dyn Fn() -> Tensor| {
                device().reset_peak_bytes();
                let loss = loss();
                let gradients = loss.backward();
                let of_head = (!is_frozen).then(|| gradients.get(&head.value()).unwrap().clone());
                let results =
                    Vec::from_iter([loss.detach(), gradients.get(&states).unwrap().clone()].into_iter().chain(of_head));
                drop((loss, gradients));
                device().synchronize().map(|()| (results, device().counters().peak_bytes)).unwrap()
            };
            let (chunked, small) = results(&|| model.cross_entropy(&states, &targets));
            let (whole, large) = results(&|| model.logits(&states).cross_entropy(&targets));
            assert!(chunked.iter().zip(&whole).all(|(got, want)| relative_error(got, want) < 1e-4));
            assert!(small < large / 2, "{small} against {large}");
        }
    });
}
