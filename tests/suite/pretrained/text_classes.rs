//! Classes and numbers from texts: reading their tables, training and predicting.

use serde_json::json;
use tefra_datasets::{ReadOptions, Targets, Task, TextInput, TextTable};
use tefra_models::{Part, Prediction};

use super::encoders::{pairs, reference};
use super::*;

/// Different words, each with a letter that tells its class.
pub fn words() -> impl Iterator<Item = (String, usize)> {
    (0..180_u8).map(|at| {
        (
            format!("{} {}{}", ["x", "y", "z"][at as usize % 3], (97 + at / 20) as char, (97 + at % 20) as char),
            at as usize % 3,
        )
    })
}

fn table(folder: &TempDir, name: &str, target: impl Fn(usize) -> String) -> PathBuf {
    let rows = words().enumerate().map(|(id, (text, class))| format!("{id},{text},{}\n", target(class)));
    written(folder, name, format!("id,message,kind\n{}", String::from_iter(rows)))
}

fn recipe(base: &str, data: &Path) -> Recipe {
    Recipe::new("fine-tune").fine_tune(tiny_folder(base)).data(data).target("kind").steps(80).learning_rate(0.01)
}

fn open(name: &str, contents: &str, options: ReadOptions) -> tefra::Result<TextTable> {
    TextTable::open(written(&tempfile::tempdir().unwrap(), name, contents), &options)
}

#[test]
fn predictions_are_the_softmax_the_sigmoid_or_the_number_in_the_inputs_order() {
    let probabilities = |mut prediction: Prediction| {
        prediction.top.sort_by_key(|guess| guess.class);
        prediction.top.into_iter().map(|guess| guess.probability).chain(prediction.value.map(|value| value as f32))
    };
    let softmax = |row: &[f64]| Vec::from_iter(row.iter().map(|x| x.exp() / row.iter().map(|x| x.exp()).sum::<f64>()));
    for name in ["bert", "xlm-roberta", "distilbert"] {
        let (predictions, logits) =
            (tiny(name).predict_texts(pairs(), 3).unwrap(), list::<f64>(&reference(name)["logits"]));
        assert!(predictions[0].notes[0].starts_with("cut to 32 tokens: 2 of 4 texts, of which the first is text 3"));
        let want = match name {
            "bert" => logits.chunks(3).flat_map(softmax).collect(),
            "xlm-roberta" => logits.iter().map(|logit| 1.0 / (1.0 + (-logit).exp())).collect(),
            _ => logits,
        };
        assert_within(1e-4, &Vec::from_iter(predictions.into_iter().flat_map(probabilities)), &want);
    }
}

#[test]
fn a_base_checkpoint_learns_classes_and_remembers_its_columns() {
    let folder = tempfile::tempdir().unwrap();
    let data = table(&folder, "train.csv", |class| ["ex", "why", "zed"][class].into());
    for recipe in [recipe("sentence-bert", &data), recipe("roberta", &data).lora(4)] {
        let (notes, accuracy, model) = trained(recipe);
        assert!(
            notes.contains("new head with random weights and 3 outputs") && notes.contains("read from \"message\""),
            "{notes}"
        );
        assert_eq!(accuracy, 1.0);
        let model = reopened(&model);
        assert_eq!(model.predict_texts(["y ab"], 1).unwrap()[0].top[0].label, "why");
        assert_eq!(model.evaluate(&data, Part::HeldOut).unwrap().score.value, accuracy);

        let new = written(&folder, "new.jsonl", "{\"note\":\"x a\",\"message\":\"z aa\"}\n\n{\"message\":\"x bb\"}");
        let found =
            model.predict(&[new], 1).unwrap().into_iter().map(|row| (row.line.unwrap(), row.top[0].label.clone()));
        assert_eq!(Vec::from_iter(found), [(1, "zed".into()), (3, "ex".into())]);
        assert_says(model.predict_texts([("a", "b")], 1), &["trained on single texts"]);
        let other = written(&folder, "other.csv", "message,kind\nx a,ex\ny b,wye\n");
        assert_says(model.evaluate(&other, Part::All), &["line 3", "\"wye\" is none of the model's classes"]);
    }
}

#[test]
fn a_number_is_learnt_in_its_own_units_whatever_their_size() {
    let folder = tempfile::tempdir().unwrap();
    for (offset, unit) in [(2e5, 3e4), (0.5, 1e-3)] {
        let data = table(&folder, "train.csv", |class| format!("{}", offset + unit * class as f64));
        let (_, error, model) = trained(recipe("bert", &data).task(Task::Numbers).precision(DType::BF16));
        assert!(error.sqrt() < 0.2 * unit, "{}", error.sqrt() / unit);
        let value = reopened(&model).predict_texts(["z ab"], 1).unwrap()[0].value.unwrap();
        assert!((value - offset - 2.0 * unit).abs() < 0.3 * unit, "{value}");
    }
}

#[test]
fn a_head_is_kept_for_its_own_classes_and_test_data_must_have_those_of_training() {
    let folder = tempfile::tempdir().unwrap();
    let data = table(&folder, "train.csv", |class| ["cat", "ant", "ant"][class].into());
    let training = recipe("bert", &data).start(&device()).unwrap();
    assert!(!training.notes().concat().contains("new head"));
    assert_eq!(training.into_model().predict_texts(["ok"], 3).unwrap(), tiny("bert").predict_texts(["ok"], 3).unwrap());

    let test = written(&folder, "test.csv", "message,kind\nx a,ant\ny b,dog\n");
    assert_says(recipe("bert", &data).test_data(&test).start(&device()), &["test.csv", "line 3", "\"dog\""]);
    let (_, _, model) = trained(recipe("bert", &data).test_data(&data).context(9).steps(1));
    assert_says(model.evaluate(&data, Part::HeldOut), &["may have been trained on"]);
    assert_eq!(reopened(&model).text_encoder().unwrap().limit(), 9);
}

#[test]
fn every_kind_of_file_gives_the_same_texts_and_classes() {
    let want = Targets::Classes(vec!["a".into(), "b".into()], vec![1, 0, 1]);
    let records = [
        json!({ "body": "#1 of all", "y": "b" }),
        json!({ "body": "Köln, \"am\" Rhein", "y": "a" }),
        json!({ "y": "b" }),
    ];
    for (name, contents) in [
        ("a.csv", "body,y\n#1 of all,b\n\"Köln, \"\"am\"\" Rhein\",a\n,b\nno label here,\n".into()),
        ("a.csv", "\u{feff}My export\r\n\r\nY;Body\r\nb;#1 of all\r\na;Ko\u{308}ln, \"am\" Rhein\r\nb;\r\n".into()),
        ("a.jsonl", records.iter().map(|record| format!("{record}\n")).collect()),
        ("a.json", json!(records).to_string()),
    ] {
        let mut table = open(name, &contents, ReadOptions::new().target("y")).unwrap();
        assert_eq!(Vec::from_iter(table.texts(0)), ["#1 of all", "Köln, \"am\" Rhein", ""], "{contents}");
        assert_eq!(table.targets(None).unwrap(), want);
        assert!(table.notes().iter().any(|note| note.starts_with("the text is empty")));
    }
    let parquet = TextTable::open(tiny_folder("chats.parquet"), &ReadOptions::new().text_columns(["messages"]));
    assert_says(parquet, &["record 1", "\"messages\" is a list"]);
}

#[test]
fn no_row_to_predict_is_lost_for_being_empty_or_like_a_remark() {
    for (name, contents) in [
        ("a.txt", "# one\n\nthe end"),
        ("a.csv", "text\n# one\n\"\"\nthe end\n"),
        ("a.csv", "text,label\n# one,\n,x\nthe end,\n"),
    ] {
        assert_eq!(
            Vec::from_iter(open(name, contents, ReadOptions::new()).unwrap().texts(0)),
            ["# one", "", "the end"]
        );
    }
}

#[test]
fn columns_are_found_where_that_is_clear_and_must_be_named_otherwise() {
    let first = |contents, options| open("a.csv", contents, options).map(|table| table.inputs().next().unwrap());
    assert_eq!(first("hypothesis,premise\na b,c d\n", ReadOptions::new()).unwrap(), ("c d", "a b").into());
    assert_eq!(first("Title\nid;text\n1;a b\n", ReadOptions::new()).unwrap(), TextInput::from("a b"));
    let two = "title,body\na b,c d\ne f,g h\n";
    assert_says(first(two, ReadOptions::new()), &["\"title\", \"body\"", "--text-column"]);
    assert_eq!(first(two, ReadOptions::new().text_columns(["body", "title"])).unwrap(), ("c d", "a b").into());
    assert_says(first(two, ReadOptions::new().text_columns(["body"]).target("body")), &["named twice"]);
    assert_says(first("Where is my card?\nIt is late\n", ReadOptions::new()), &["a header or a text"]);
}

#[test]
fn whole_numbers_that_count_up_are_classes_and_others_are_quantities() {
    let targets = |cells: Vec<String>| {
        let rows = String::from_iter(cells.iter().map(|cell| format!("a b;{cell}\n")));
        open("a.csv", &format!("text;y\n{rows}"), ReadOptions::new().target("y")).unwrap().targets(None)
    };
    let counted = targets((0..60).map(|row| (row % 30).to_string()).collect()).unwrap();
    assert!(matches!(counted, Targets::Classes(names, places) if names[12] == "12" && places[42] == 12));
    assert_eq!(
        targets(["0,5", "12", "NA", "3"].map(String::from).into()).unwrap(),
        Targets::Numbers(vec![0.5, 12.0, 3.0])
    );
    assert_says(targets(["1", "2", "x", "3"].map(String::from).into()), &["line 4", "is not a number"]);
}

#[test]
fn a_run_on_texts_is_shared_with_a_rank_that_has_none() {
    let folder = copy_of("bert");
    let mut config = read_json(folder.path().join("config.json"));
    ["hidden_dropout_prob", "attention_probs_dropout_prob"].into_iter().for_each(|key| config[key] = json!(0));
    written(&folder, "config.json", config.to_string());
    let data = written(&folder, "table.csv", "text,kind\na,ant\nb c,bee\nd,cat\n");
    assert_two_ranks_train_as_one(
        &recipe("bert", &data).fine_tune(folder.path()).test_data(&data).batch_size(2).steps(2),
    );
}
