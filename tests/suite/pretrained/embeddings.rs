//! Embeddings of texts and images, and training them on pairs.

use serde_json::json;
use tefra_models::{EmbeddingVector, Part};

use super::encoders::{reference, texts};
use super::*;

fn values(embeddings: Vec<EmbeddingVector>) -> Vec<f32> {
    embeddings.into_iter().flat_map(|embedding| embedding.values).collect()
}

#[test]
fn a_folder_gives_the_embeddings_of_sentence_transformers_and_again_once_saved() {
    let (model, want) =
        (tiny_on_the_device_under_test("sentence-bert"), list(&reference("sentence-bert")["embeddings"]));
    assert_within(1e-5, &values(model.embed_texts(texts()).unwrap()), &want);
    assert_within(1e-5, &values(reopened(&model).embed_texts(texts()).unwrap()), &want);
}

#[test]
fn the_older_keys_choose_the_same_pooling() {
    let folder = copy_of("sentence-bert");
    let embedded = |config: Value| {
        written(&folder, "1_Pooling/config.json", config.to_string());
        values(Pretrained::open(&folder, &device()).unwrap().embed_texts(texts()).unwrap())
    };
    let older = embedded(json!({ "pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false }));
    assert_eq!(older, embedded(json!({ "pooling_mode": "cls" })));
    assert_ne!(older, embedded(json!({ "pooling_mode": "mean" })));
}

#[test]
fn a_module_that_tefra_lacks_is_refused_by_name() {
    let folder = copy_of("sentence-bert");
    let modules = fs::read_to_string(folder.path().join("modules.json")).unwrap();
    written(&folder, "modules.json", modules.replace("models.Normalize", "models.Dense"));
    assert_says(Pretrained::open(&folder, &device()).unwrap().embed_texts(["a"]), &["modules.json", "Dense"]);
}

#[test]
fn the_rows_of_a_file_come_back_in_their_order_across_many_batches() {
    let (model, folder) = (tiny("sentence-bert"), tempfile::tempdir().unwrap());
    let kinds = Vec::from_iter((0..7).map(|length| "ab ".repeat(length)));
    let file = written(&folder, "texts.txt", String::from_iter((0..5000).map(|line| format!("{}\n", kinds[line % 7]))));
    let (all, each) = (model.embed(&[file]).unwrap(), model.embed_texts(&kinds).unwrap());
    assert_eq!(all.len(), 5000);
    for (at, embedding) in all.iter().enumerate() {
        assert_eq!(embedding.line, Some(at + 1));
        assert_within(1e-5, &embedding.values, &Vec::from_iter(each[at % 7].values.iter().map(|&x| x.into())));
    }
}

#[test]
fn training_on_pairs_brings_each_anchor_to_its_positive() {
    let folder = tempfile::tempdir().unwrap();
    let rows = super::text_classes::words().map(|(text, class)| format!("{text},{}\n", ["two", "three", "one"][class]));
    let data = written(&folder, "pairs.csv", format!("anchor,positive\n{}", String::from_iter(rows)));
    let recipe =
        Recipe::new("fine-tune").fine_tune(tiny_folder("sentence-bert")).data(&data).steps(300).learning_rate(0.004);
    assert!(tiny("sentence-bert").evaluate(&data, Part::All).unwrap().score.value < 0.7);
    for recipe in [recipe.clone(), recipe.clone().lora(4)] {
        let (_, accuracy, model) = trained(recipe);
        assert_eq!((accuracy, reopened(&model).evaluate(&data, Part::HeldOut).unwrap().score.value), (1.0, 1.0));
    }
    assert_says(recipe.clone().accumulate(2).start(&device()), &["--accumulate"]);
    for header in ["text,category", "sentence1,sentence2,label"] {
        let data = written(&folder, "labelled.csv", format!("{header}\n{header}s\n"));
        assert_says(recipe.clone().data(data).start(&device()), &["--target", "--text-column A,B"]);
    }
}

#[test]
fn images_are_trained_on_a_table_of_pairs_of_files() {
    let (base, folder) =
        (edited("vit", "config.json", "architectures", json!(["ViTModel"])), tempfile::tempdir().unwrap());
    let mut table = String::from("anchor,positive\n");
    for number in 0..4_u8 {
        let colour = [number % 2 * 255, number / 2 * 255, 0];
        for (side, colour) in [("a", colour), ("b", colour.map(|channel| 255 - channel))] {
            image::RgbImage::from_pixel(16, 16, image::Rgb(colour))
                .save(folder.path().join(format!("{side}{number}.png")))
                .unwrap();
        }
        table += &format!("a{number}.png,b{number}.png\n");
    }
    let data = written(&folder, "pairs.csv", &table);
    assert!(Pretrained::open(&base, &device()).unwrap().evaluate(&data, Part::All).unwrap().score.value < 1.0);
    let recipe =
        Recipe::new("fine-tune").fine_tune(base.path()).data(&data).test_data(&data).steps(60).learning_rate(0.01);
    assert_eq!(trained(recipe.clone()).1, 1.0);
    written(&folder, "pairs.csv", table + "a0.png,gone.png\n");
    assert_says(recipe.start(&device()), &["line 6", "gone.png"]);
}
