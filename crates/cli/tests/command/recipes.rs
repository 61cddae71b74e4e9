//! Each kind of recipe learns at a tiny size, and its folder is a model.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use tefra::nn::StateDict;
use tempfile::TempDir;

use crate::harness::{expect_error, json, seeded_cpu, stripes, tefra};

/// A folder with `stripes` images, `verse.txt`, `chant.txt` and `houses.csv`, in which commands run on the CPU.
struct Desk(TempDir);

impl Desk {
    fn new() -> Self {
        let folder = stripes(8, 8);
        let write = |name, text: String| fs::write(folder.path().join(name), text).unwrap();
        write("verse.txt", "the cat sat on the mat.\n".repeat(20));
        write("chant.txt", "a man sent me to the sea.\n".repeat(20));
        let row = |id: usize| {
            let (area, town) = (40 + id * 37 % 101, ["Ayr", "Bath"][id % 2]);
            let size = if area > 90 { "large" } else { "small" };
            format!("{id},{area},{town},{size},{}\n", 1000 * area + 50_000 * (id % 2))
        };
        write("houses.csv", "id,area,town,size,price\n".to_owned() + &(0..200).map(row).collect::<String>());
        Self(folder)
    }

    fn tefra(&self, words: &str) -> Command {
        let mut command = tefra(words);
        command.current_dir(self.0.path()).env("TEFRA_DEVICE", "cpu");
        command
    }

    fn json(&self, words: &str) -> Value {
        json(&mut self.tefra(words))
    }

    fn config(&self, model: &str) -> Value {
        serde_json::from_slice(&fs::read(self.0.path().join(model).join("config.json")).unwrap()).unwrap()
    }

    fn tensors(&self, path: &str) -> StateDict {
        StateDict::load(self.0.path().join(path), &tefra::Device::cpu().unwrap()).unwrap()
    }
}

#[track_caller]
fn number(result: &Value, key: &str) -> f64 {
    result[key].as_f64().unwrap_or_else(|| panic!("no {key} in {result}"))
}

#[test]
fn resnet18_learns_augmented_images() {
    let result = Desk::new().json("train resnet18 --data . --steps 12 --batch-size 10 --learning-rate 0.005");
    assert!(number(&result, "loss") < 0.8, "{result}");
}

#[test]
fn fine_tuning_gives_a_model_the_classes_of_the_data() {
    let desk = Desk::new();
    desk.json("train cnn --steps 5 --image-size 8 --out clothes");
    let result = desk.json("train cnn --from clothes --data . --steps 40 --out stripes");
    assert_eq!(result["accuracy"], 1.0);
    let classes = |model: &str| desk.tensors(&format!("{model}/model.safetensors")).get("out.bias").unwrap().numel();
    assert_eq!((classes("clothes"), classes("stripes")), (10, 3));
    assert_eq!(desk.json("eval stripes --data .")["accuracy"], 1.0);
}

#[test]
fn mlp_learns_the_classes_or_the_numbers_of_a_table() {
    let desk = Desk::new();
    let result = desk.json("train mlp --data houses.csv --target size --ignore id,price --steps 100");
    assert!(number(&result, "accuracy") >= 0.9, "{result}");
    // Prices have a deviation of about 38,000.
    let result = desk.json("train mlp --data houses.csv --target price --ignore id --steps 150 --out prices");
    assert!((1.0..4000.0).contains(&number(&result, "rmse")) && number(&result, "val_loss") < 0.01, "{result}");
    let tuned = desk.json("train mlp --data houses.csv --from prices --steps 1");
    assert!(number(&tuned, "rmse") < 4000.0, "{tuned}");
}

#[test]
fn a_gpt_learns_a_text_and_lora_adapts_it_with_its_own_weights_unchanged() {
    let desk = Desk::new();
    let result = desk.json("train gpt-tiny --data verse.txt --context 8 --batch-size 8 --steps 40 --out verse");
    assert!(number(&result, "val_loss") < 0.8, "{result}");
    assert_eq!(desk.json("generate verse --prompt on --tokens 4 --temperature 0")["text"], " the");

    let before = number(&desk.json("eval verse --data chant.txt"), "perplexity");
    desk.json("train gpt-tiny --from verse --lora 4 --data chant.txt --steps 20 --learning-rate 0.005 --out chant");
    let after = number(&desk.json("eval chant --data chant.txt"), "perplexity");
    assert!(after < before / 2.0, "{before} became {after}");
    let [base, adapted] =
        ["verse", "chant"].map(|run| desk.tensors(&format!("{run}/checkpoint.safetensors")).section("model."));
    assert!(!base.is_empty() && adapted.len() > base.len());
    for (name, tensor) in base.iter() {
        assert!(adapted.get(name).unwrap().to_bytes().unwrap() == tensor.to_bytes().unwrap(), "{name}");
    }
    assert_eq!(desk.json("train --resume chant")["steps"], 20);
}

#[test]
fn gpt_char_learns_with_dropout() {
    let result =
        Desk::new().json("train gpt-char --data verse.txt --context 8 --batch-size 4 --steps 12 --learning-rate 3e-4");
    // The frequencies of the characters alone give 2.2.
    assert!(number(&result, "val_loss") < 2.0, "{result}");
}

#[test]
fn settings_that_do_not_suit_the_data_are_refused() {
    let desk = Desk::new();
    desk.json("train mlp --data . --steps 1 --out images");
    let cases = [
        ("cnn --data verse.txt", "cnn does not train on text"),
        ("gpt-tiny --data .", "gpt-tiny does not train on images"),
        ("mlp --data houses.csv", "name the column to predict with --target"),
        ("mlp --data . --target price", "--target applies only to a table"),
        ("gpt-tiny --data verse.txt --lora 4", "--lora applies only to a transformer that --from names"),
        ("gpt-tiny --data verse.txt --from images", "images is not a model of text"),
        ("gpt-tiny --data verse.txt --context 1000", "a context of 1000 needs more"),
        ("resnet18 --data . --batch-size 1", "at least 2"),
    ];
    for (words, message) in cases {
        expect_error(1, &mut desk.tefra(&format!("train {words}")), &[message]);
    }
}

#[test]
fn cifar_trains_and_its_model_has_its_names() {
    let desk = Desk::new();
    let folder = desk.0.path().join("cifar/cifar-10-batches-bin");
    fs::create_dir_all(&folder).unwrap();
    // An image of class `k` is bright in channel `k`.
    let record = |class: u8| {
        [class]
            .into_iter()
            .chain((0..3072).map(move |at| if at / 1024 == class as usize { 200 } else { at as u8 % 16 }))
    };
    for name in (1..=5).map(|batch| format!("data_batch_{batch}.bin")).chain(["test_batch.bin".into()]) {
        fs::write(folder.join(name), Vec::from_iter((0..3).flat_map(record))).unwrap();
    }
    fs::write(folder.join("batches.meta.txt"), "red\ngreen\nblue\nd\ne\nf\ng\nh\ni\nj\n").unwrap();
    assert_eq!(desk.json("train mlp --data cifar --steps 10 --out colours")["accuracy"], 1.0);
    let config = desk.config("colours");
    assert!(config["labels"][2] == "blue" && config["preprocessing"]["shape"] == json!([3, 32, 32]), "{config}");
    assert_eq!(desk.json("eval colours --data cifar")["items"], 3);
}

#[test]
fn the_flags_of_a_table_settle_what_the_file_does_not() {
    let desk = Desk::new();
    let rows = (0..20).map(|row| format!("{};1,{};{}\n", 100 + row % 3, 240 + row, row % 2));
    let rows = String::from_iter(rows);
    fs::write(desk.0.path().join("parts.csv"), format!("zip;weight;stars\n{rows}")).unwrap();
    let train = "train mlp --data parts.csv --target stars --steps 1 --out parts --overwrite";
    expect_error(1, &mut desk.tefra(train), &["line 2", "--decimal"]);
    let table = |flags: &str| {
        desk.json(&format!("{train} {flags}"));
        desk.config("parts")["table"].take()
    };
    let weight = |table: &Value| table["inputs"][1]["mean"].as_str().unwrap().parse::<f64>().unwrap();
    let plain = table("--decimal comma");
    assert!((1.2..1.3).contains(&weight(&plain)) && plain["inputs"][0]["kind"] == "number", "{plain}");
    assert_eq!(plain["target"]["categories"], json!(["0", "1"]));
    let told = table("--decimal point --task numbers --categorical zip");
    assert!((1200.0..1300.0).contains(&weight(&told)) && told["target"]["kind"] == "number", "{told}");
    assert_eq!(told["inputs"][0]["categories"], json!(["100", "101", "102"]));
}

#[test]
fn a_new_gpt_takes_and_keeps_the_given_tokenizer() {
    let desk = Desk::new();
    let vocabulary = json!({ "the": 0, "cat": 1, "sat": 2, "on": 3, "mat": 4, ".": 5, "?": 6 });
    let model = json!({ "type": "WordLevel", "vocab": vocabulary, "unk_token": "?" });
    let tokenizer = json!({ "added_tokens": [], "pre_tokenizer": { "type": "Whitespace" }, "model": model });
    fs::write(desk.0.path().join("words.json"), tokenizer.to_string()).unwrap();
    desk.json(
        "train gpt-tiny --data verse.txt --tokenizer words.json --context 4 --batch-size 4 --steps 20 --out words",
    );
    assert_eq!(desk.config("words")["vocab_size"], 7);
    assert_eq!(desk.json("generate words --prompt cat --tokens 3 --temperature 0")["ids"], json!([2, 3, 0]));
}

#[test]
fn without_augmentation_the_seed_of_a_whole_batch_changes_nothing() {
    let desk = Desk::new();
    let small = tefra_models::ResNetConfig::resnet18(3).channels(1).stem(tefra_models::Stem::Small);
    let images = tefra_datasets::Images::open(desk.0.path()).unwrap().train;
    let network = tefra_models::ResNet::new(&small, &seeded_cpu());
    let model =
        tefra_models::Pretrained::for_images(network, images.preprocessing().clone(), images.class_names().into());
    model.save(desk.0.path().join("base")).unwrap();
    // The seed then only orders the batch, and draws the flips.
    let gap = |flag: &str| {
        let loss = |seed| {
            number(&desk.json(&format!("train resnet18 --from base --data . --steps 1 --seed {seed} {flag}")), "loss")
        };
        (loss(1) - loss(2)).abs()
    };
    let (plain, augmented) = (gap("--no-augment"), gap(""));
    assert!(plain < 1e-5 && augmented > 1e-4, "{plain} and {augmented}");
}

#[test]
fn fine_tuning_runs_five_epochs_or_as_many_as_make_sixty_steps() {
    let desk = Desk::new();
    desk.json("train mlp --data . --steps 1 --out base");
    // There are 20 images.
    for (flags, steps) in [("", 60), ("--batch-size 2", 60), ("--batch-size 1", 100), ("--epochs 2", 2)] {
        assert_eq!(desk.json(&format!("train mlp --from base --data . {flags}"))["steps"], steps, "{flags}");
    }
}
