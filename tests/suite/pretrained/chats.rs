//! Chat templates, and the examples that are read through them. `peers/tiny_chats.py` made the references.

use serde_json::json;
use tefra_datasets::{ChatReader, ChatTemplate, Dataset, Message, PackedRows};
use tefra_models::{Part, Recipe};

use super::*;
use crate::ranks::{distance, on_ranks};

const SIMPLE: &str =
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}$ {% endfor %}{% if add_generation_prompt %}a:{% endif %}";

fn reference() -> Value {
    read_json(tiny_folder("chats.json"))
}

/// A tiny Llama with a template, in the place where older folders have it. Its texts end with `$`.
pub fn chatting(template: &str) -> TempDir {
    let end = tiny("llama").tokenizer().unwrap().id("$");
    let folder = edited("llama", "config.json", "eos_token_id", json!(end));
    let config = json!({ "chat_template": template, "bos_token": "^", "eos_token": { "content": "$" } });
    fs::write(folder.path().join("tokenizer_config.json"), config.to_string()).map(|()| folder).unwrap()
}

fn reader(template: Option<&str>, length: usize) -> ChatReader {
    let tokenizer = tiny("llama").tokenizer().unwrap().clone();
    let reader = ChatReader::new(&tokenizer, length).end_token(tokenizer.id("$").unwrap());
    let compiled = template.map(|source| ChatTemplate::new(source, [("bos_token", "^"), ("eos_token", "$")]).unwrap());
    compiled.iter().fold(reader, ChatReader::template)
}

fn read(reader: &ChatReader, name: &str, contents: impl AsRef<[u8]>) -> tefra::Result<(PackedRows, Vec<String>)> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(name), contents).unwrap();
    reader.whole(folder.path().join(name))
}

fn decode(ids: impl Iterator<Item = u32>) -> String {
    tiny("llama").tokenizer().unwrap().decode(&Vec::from_iter(ids)).unwrap()
}

/// The text of one record, and that of the tokens that are learned.
fn texts(template: Option<&str>, record: &Value) -> [String; 2] {
    let (rows, _) = read(&reader(template, 200), "a.jsonl", record.to_string()).unwrap();
    let ids = rows.batch(&[0], &device()).unwrap().ids.to_vec::<i64>().unwrap();
    [decode(ids[..rows.tokens()].iter().map(|&id| id as u32)), decode(rows.targets())]
}

#[test]
fn templates_give_the_ids_of_transformers() {
    let reference = reference();
    for (name, template) in reference["templates"].as_object().unwrap() {
        let model = Pretrained::open(chatting(template["source"].as_str().unwrap()), &device()).unwrap();
        for (chat, want) in reference["chats"].as_array().unwrap().iter().zip(list::<Vec<u32>>(&template["ids"])) {
            let message =
                |turn: &Value| Message::new(turn["role"].as_str().unwrap(), turn["content"].as_str().unwrap());
            let (chat, template) =
                (Vec::from_iter(chat.as_array().unwrap().iter().map(message)), model.chat_template().unwrap().unwrap());
            let text =
                if chat.last().unwrap().role == "user" { template.prompt(&chat) } else { template.render(&chat) };
            assert_eq!(model.tokenizer().unwrap().encode(&text.unwrap()).unwrap(), want, "{name}");
        }
    }
}

#[test]
fn the_loss_is_on_each_reply_and_its_end_even_where_a_template_rewrites_earlier_turns() {
    let reference = reference();
    for (name, learned) in [
        ("default system", "Eins.$Zwei.$"),
        ("system in the last turn", "Eins.$Zwei.$"),
        ("thoughts in the last reply", "Eins.$<think></think>Zwei.$"),
    ] {
        let template = reference["templates"][name]["source"].as_str();
        assert_eq!(texts(template, &json!({ "messages": reference["chats"][0] }))[1], learned, "{name}");
    }
}

#[test]
fn each_form_of_record_gives_its_text_with_a_template_and_without() {
    let [user, reply] =
        [("user", "Q"), ("assistant", "A")].map(|(role, content)| json!({ "role": role, "content": content }));
    let in_parts = json!({ "role": "user", "content": [{ "type": "text", "text": "Q" }] });
    let unlearned = json!({ "role": "assistant", "content": "B", "weight": 0 });
    for (record, chat, plain) in [
        (json!({ "prompt": "Q", "completion": "A" }), ["u:Q$ a:A$ ", "A$"], Some(["QA$", "A$"])),
        (
            json!({ "instruction": "I", "input": "", "output": "A", "text": "?" }),
            ["u:I$ a:A$ ", "A$"],
            Some(["I\n\nA$", "A$"]),
        ),
        (
            json!({ "system": "S", "instruction": "I", "input": "X", "output": "A" }),
            ["s:S$ u:I\n\nX$ a:A$ ", "A$"],
            Some(["S\n\nI\n\nX\n\nA$", "A$"]),
        ),
        (json!({ "text": "abc", "messages": null }), ["abc$", "bc$"], Some(["abc$", "bc$"])),
        (json!({ "messages": [in_parts, unlearned, user, reply] }), ["u:Q$ a:B$ u:Q$ a:A$ ", "A$"], None),
        (json!({ "prompt": [user, reply, user], "completion": [reply] }), ["u:Q$ a:A$ u:Q$ a:A$ ", "A$"], None),
    ] {
        assert_eq!(texts(Some(SIMPLE), &record), chat, "{record}");
        match plain {
            Some(plain) => assert_eq!(texts(None, &record), plain, "{record}"),
            None => assert_says(read(&reader(None, 9), "a.jsonl", record.to_string()), &["line 1", "no chat template"]),
        }
    }
}

#[test]
fn files_as_people_save_them_give_the_clean_files_rows() {
    let (reader, records) =
        (reader(Some(SIMPLE), 99), [json!({ "messages": reference()["chats"][0] }), json!({ "text": "Plain." })]);
    let clean = format!("{}\n{}\n", records[0], records[1]);
    let want = read(&reader, "a.jsonl", &clean).unwrap().0.checksum();
    let utf16 = Vec::from_iter(format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes));
    for (name, contents) in [
        ("a.jsonl", format!("\u{feff}\r\n{}", clean.replace('\n', "\r\n\r\n")).into_bytes()),
        ("a.jsonl", format!("{:#}{:#}", records[0], records[1]).into()),
        ("a.JSONL", utf16),
        ("a.json", format!("{:#}", json!(records)).into()),
        ("a.parquet", fs::read(tiny_folder("chats.parquet")).unwrap()),
    ] {
        assert_eq!(read(&reader, name, contents).unwrap().0.checksum(), want, "{name}");
    }
}

#[test]
fn a_bad_record_is_an_error_with_its_line() {
    let alternating = reference()["templates"]["system in the last turn"]["source"].take();
    let (reader, user) = (reader(alternating.as_str(), 99), r#"{"role": "user", "content": "Q"}"#);
    let reply = r#"{"role": "assistant", "content": "A"}"#;
    for (record, words) in [
        (r#"{"text": "cut"#.to_owned(), "is not JSON"),
        ("[1]".into(), "expected an object, but this is a list"),
        (r#"{"question": "Q"}"#.into(), r#"Its keys are "question""#),
        (r#"{"prompt": "Q"}"#.into(), "`completion` is missing"),
        (r#"{"prompt": "Q", "completion": 4}"#.into(), "`completion` is a number"),
        (r#"{"messages": [{"role": "human", "content": "Q"}]}"#.into(), r#"in message 1, its role is "human""#),
        (format!(r#"{{"messages": [{user}]}}"#), "no reply"),
        (format!(r#"{{"messages": [{reply}]}}"#), "starts with a reply"),
        (format!(r#"{{"messages": [{user}, {reply}], "tools": [{{}}]}}"#), "`tools`"),
        (format!(r#"{{"messages": [{user}, {user}, {reply}]}}"#), "Roles must alternate"),
    ] {
        assert_says(
            read(&reader, "a.jsonl", format!("{{\"text\": \"fine\"}}\n\n{record}\n")),
            &["a.jsonl", "line 3", words],
        );
    }
    assert_says(read(&reader, "a.json", r#"[{"text": "fine"}, 7]"#), &["record 2"]);
    assert_says(read(&reader, "a.jsonl", ""), &["no example"]);
    assert_says(read(&reader, "a.parquet", "PAR1"), &["not a Parquet file"]);
}

#[test]
fn an_endless_or_broken_template_is_an_error_only_for_a_chat() {
    let endless = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
    for (template, words) in [(endless, "fuel"), ("{% if %}", "syntax")] {
        let model = Pretrained::open(chatting(template), &device()).unwrap();
        assert_says(model.chat(&[Message::user("Q")], 1, &Sampling::greedy()), &["chat template", words]);
        assert!(model.generate("Q", 1, &Sampling::greedy()).is_ok());
    }
    assert_says(tiny("llama").chat(&[Message::user("Q")], 1, &Sampling::greedy()), &["no chat template"]);
}

#[test]
fn what_is_cut_or_left_out_is_counted_and_the_rest_is_packed_whole() {
    let pairs = [("a", "bb"), ("cccccccccccc", "d"), ("e", " "), ("f", "gggggggggg"), ("h", "iii"), ("j", "k")];
    let lines = pairs.map(|(prompt, completion)| json!({ "prompt": prompt, "completion": completion }).to_string());
    let (rows, notes) = read(&reader(None, 8), "a.jsonl", lines.join("\n")).unwrap();
    assert_eq!(
        notes,
        [
            "left out for having only blank text to learn: 1, the first at line 3",
            "cut to 8 tokens: 2 of the examples, the first at line 2; that loses 10 tokens",
            "left out for having no token to learn within 8: 1",
        ]
    );
    let batch = rows.batch(&[1, 2], &device()).unwrap();
    let [positions, segments, targets] =
        [batch.positions, batch.segments, batch.targets].map(|part| part.to_vec::<i64>().unwrap());
    assert_eq!((rows.len(), rows.examples(), batch.count), (3, 4, 9));
    assert_eq!(positions, [0, 1, 2, 3, 4, 0, 1, 2, 0, 1, 2, 3, 0, 0, 0, 0]);
    assert_eq!(segments, [1, 1, 1, 1, 1, 2, 2, 2, 1, 1, 1, 1, 0, 0, 0, 0]);
    assert_eq!(decode(targets.iter().filter_map(|&id| u32::try_from(id).ok())), "iii$k$bb$");
}

/// Forty questions, whose answers differ in length.
pub fn questions(folder: &Path) -> PathBuf {
    let record = |number: usize| json!({ "prompt": format!("{number}?"), "completion": "ok".repeat(1 + number % 5) });
    let path = folder.join("chats.jsonl");
    fs::write(&path, (0..40).map(|number| format!("{}\n", record(number))).collect::<String>()).map(|()| path).unwrap()
}

#[test]
fn the_loss_is_a_mean_over_replies_however_they_are_packed_accumulated_or_shared() {
    let (base, folder) = (chatting(SIMPLE), tempfile::tempdir().unwrap());
    let (model, data) = (Pretrained::open(&base, &device()).unwrap(), questions(folder.path()));
    let loss = |length| {
        let (rows, _) = model.chat_reader(length).unwrap().whole(&data).unwrap();
        model.packed_loss(&rows.batch(&Vec::from_iter(0..rows.len()), &device()).unwrap()).0.item::<f32>().unwrap()
    };
    assert!((loss(21) - loss(48)).abs() < 1e-4);
    assert!((model.evaluate(&data, Part::All).unwrap().score.value.ln() - f64::from(loss(48))).abs() < 1e-4);

    let recipe = Recipe::new("fine-tune").fine_tune(base.path()).data(&data).lora(2).steps(3);
    let losses = |recipe: Recipe, world: &tefra::ranks::World| {
        let mut training = recipe.start_among(world, &device()).unwrap();
        Vec::from_iter(std::iter::from_fn(|| Some(training.step().unwrap()?.item::<f32>().unwrap())))
    };
    let whole = losses(recipe.clone().batch_size(4), &tefra::ranks::World::alone());
    let shared = on_ranks(2, |world| losses(recipe.clone().batch_size(2).accumulate(2), &world));
    assert!(distance(&shared[0], &whole) < 1e-4, "{shared:?} against {whole:?}");
}
