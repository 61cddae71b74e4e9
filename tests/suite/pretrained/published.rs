//! Published checkpoints, against what PyTorch computes from them. They run on the CPU only, and download 1.8 GB once.

use std::io::Write;

use tefra::ErrorKind;
use tefra_datasets::{Audio, Dataset};
use tefra_tests::shared_data;

use super::*;

/// The reference values under a key, if the tests can run.
fn reference(key: &str) -> Option<Value> {
    let path = shared_data("data/pretrained.json").filter(|_| tefra_tests::device() == device())?;
    Some(read_json(path)[key].take())
}

/// The model of a case. If the hub cannot be reached, it says that the test is skipped.
fn model_of(case: &Value) -> Option<Pretrained> {
    match Pretrained::open(format!("hf:{}", case["model"].as_str().unwrap()), &device()) {
        Err(error) if error.kind() == ErrorKind::Unavailable => {
            // Not `eprintln!`, which the harness hides for a test that passes.
            drop(writeln!(std::io::stderr(), "skipped: the test needs a published model, and {error}"));
            None
        }
        opened => Some(opened.unwrap()),
    }
}

#[test]
fn language_models_give_pytorchs_ids_logits_and_greedy_text() {
    let Some(cases) = reference("generate") else { return };
    for case in cases.as_array().unwrap() {
        let Some(model) = model_of(case) else { return };
        let prompt = case["prompt"].as_str().unwrap();
        assert_eq!(model.tokenizer().unwrap().encode_prompt(prompt).unwrap(), list::<u32>(&case["prompt_ids"]));

        let logits = next_logits(&model, prompt);
        let (likeliest, want): (Vec<usize>, Vec<f64>) = list::<(usize, f64)>(&case["top5_logits"]).into_iter().unzip();
        assert_within(2e-3, &likeliest.iter().map(|&id| logits[id]).collect::<Vec<_>>(), &want);

        let want: Vec<u32> = list(&case["greedy_ids"]);
        let (ids, text) = continuation(&model, prompt, want.len(), &Sampling::greedy());
        assert_eq!((ids, &text[..]), (want, case["greedy_text"].as_str().unwrap()));
    }
}

#[test]
fn resnet18_gives_pytorchs_logits() {
    let Some(case) = reference("resnet18_logits") else { return };
    let Some(model) = model_of(&case) else { return };
    assert_within(2e-3, &floats(&model.forward(&sines(224)))[..8], &list(&case["first_eight"]));
}

#[test]
fn a_photograph_gets_pytorchs_classes_and_probabilities() {
    let Some(cases) = reference("classify") else { return };
    for case in cases.as_array().unwrap() {
        let Some(model) = model_of(case) else { return };
        let image = shared_data("data").unwrap().join(case["image"].as_str().unwrap());
        let top = model.predict(&[image], 3).unwrap().remove(0).top;
        let (classes, want): (Vec<usize>, Vec<f64>) = list::<(usize, f64)>(&case["top3"]).into_iter().unzip();
        assert!(top.iter().map(|guess| guess.class).eq(classes), "{top:?}");
        assert_within(0.03, &top.iter().map(|guess| guess.probability).collect::<Vec<_>>(), &want);
        assert_eq!(model.class_names()[285], "Egyptian cat");
    }
}

#[test]
fn fine_tuning_gpt2_gives_pytorchs_losses() {
    let Some(case) = reference("finetune") else { return };
    let Some(mut model) = model_of(&case) else { return };
    let text = fs::read_to_string(shared_data("data/tinyshakespeare.txt").unwrap()).unwrap();
    let ids = model.tokenizer().unwrap().encode(&text[..4000]).unwrap();
    let (inputs, targets) = (batch_of(&ids[..256], 4), batch_of(&ids[1..257], 4).flatten(0, 1));
    let mut optimizer = optim::AdamW::new(1e-4).weight_decay(0.01);
    let losses = [(); 10].map(|()| {
        let loss = model.forward(&inputs).flatten(0, 1).cross_entropy(&targets);
        optimizer.step(&mut model, loss.backward()).unwrap();
        loss.item().unwrap()
    });
    assert_within(0.02, &losses, &list(&case["losses"]));
}

#[test]
fn twenty_lora_steps_on_packed_chats_follow_pefts_losses_on_padded_ones() {
    let case = read_json("peers/lora_losses.json");
    let Some(data) = shared_data("data/instructions.jsonl").filter(|_| tefra_tests::device() == device()) else {
        return;
    };
    let Some(mut model) = model_of(&case) else { return };
    model.add_lora(&tefra_models::Lora::new(8)).unwrap();
    for (_, param) in model.named_parameters().iter().filter(|(path, _)| path.ends_with("lora.a.weight")) {
        let sines = Tensor::arange(param.numel(), &device()).to_dtype(DType::F32).sin() * 0.05;
        param.assign(&sines.reshape(param.shape())).unwrap();
    }
    let (text, file) = (fs::read_to_string(data).unwrap(), tempfile::NamedTempFile::new().unwrap());
    let lines = Vec::from_iter(
        text.lines().filter(|line| line.chars().count() as u64 <= case["max_characters"].as_u64().unwrap()),
    );
    let mut optimizer = optim::AdamW::new(1e-3).weight_decay(0.0);
    for (chats, want) in lines.chunks(2).zip(list::<f32>(&case["losses"])) {
        fs::write(&file, chats.join("\n")).unwrap();
        let (rows, _) = model.chat_reader(256).unwrap().whole(&file).unwrap();
        let (loss, _) = model.packed_loss(&rows.batch(&Vec::from_iter(0..rows.len()), &device()).unwrap());
        optimizer.step(&mut model, loss.backward()).unwrap();
        let got = loss.item::<f32>().unwrap();
        assert!((got / want - 1.0).abs() < 1e-3, "{got}, where PEFT has {want}");
    }
}

/// Against `peers/published_encoders.py`.
#[test]
fn encoders_give_the_outputs_of_transformers() {
    let Some(image) = shared_data("data/chelsea.png").filter(|_| tefra_tests::device() == device()) else { return };
    let reference = read_json("peers/published_encoders.json");
    let texts: Vec<String> = list(&reference["texts"]);
    let is_wanted = |case: &&Value| case["is_large"] == false || std::env::var_os("TEFRA_LONG").is_some();
    for case in reference["encoders"].as_array().unwrap().iter().filter(is_wanted) {
        let Some(model) = model_of(case) else { return };
        let runs = match model.preprocessing() {
            Some(_) => vec![model.embed(&[&image]).unwrap()],
            None => {
                let alone = texts.iter().flat_map(|text| model.embed_texts([text]).unwrap()).collect();
                vec![alone, model.embed_texts(&texts).unwrap()]
            }
        };
        for vectors in runs {
            let firsts = Vec::from_iter(vectors.into_iter().flat_map(|vector| vector.values.into_iter().take(8)));
            assert_within(1e-4, &firsts, &list(&case["first_eight"]));
        }
    }
}

#[test]
fn whisper_gives_the_logits_of_transformers_and_its_text_of_a_speech_alone_and_repeated() {
    let Some(speech) = shared_data("data/jfk.flac").filter(|_| tefra_tests::device() == device()) else { return };
    let case = read_json("peers/published_encoders.json")["speech"].take();
    let Some(model) = model_of(&case) else { return };
    let sines = (Tensor::arange(80 * 3000, &device()).to_dtype(DType::F32) % 100).sin().reshape([1, 80, 3000]);
    assert_within(1e-4, &floats(&no_grad(|| model.forward(&sines)))[..8], &list(&case["first_eight"]));

    assert_eq!(model.transcribe(&speech).unwrap().text, case["alone"]);
    let repeated = Audio::new(Audio::open(&speech, 16_000).unwrap().samples().repeat(4), 16_000);
    assert_eq!(model.transcribe_with(&repeated, None, |_| {}).unwrap().text, case["four_times"]);
}
