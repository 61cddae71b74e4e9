use serde_json::{Value, json};

use super::{Scratch, assert_error};
use crate::text::ids::Limits;
use crate::{Text, Tokenizer};

/// A tokenizer in the manner of Llama's: it marks the start of a text as a space, and spells rare characters in bytes.
fn file() -> Value {
    let special = json!({ "SpecialToken": { "id": "<s>", "type_id": 0 } });
    let sequence = json!({ "Sequence": { "id": "A", "type_id": 0 } });
    json!({
        "truncation": { "max_length": 2, "strategy": "LongestFirst", "stride": 0 },
        "added_tokens": [],
        "normalizer": { "type": "Sequence", "normalizers": [
            { "type": "Prepend", "prepend": "_" },
            { "type": "Replace", "pattern": { "String": " " }, "content": "_" },
        ] },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [special, sequence],
            "pair": [sequence],
            "special_tokens": { "<s>": { "id": "<s>", "ids": [0], "tokens": ["<s>"] } },
        },
        "decoder": { "type": "Sequence", "decoders": [
            { "type": "Replace", "pattern": { "String": "_" }, "content": " " },
            { "type": "ByteFallback" },
            { "type": "Fuse" },
            { "type": "Strip", "content": " ", "start": 1, "stop": 0 },
        ] },
        "model": {
            "type": "BPE",
            "byte_fallback": true,
            "vocab": { "<s>": 0, "_": 1, "a": 2, "b": 3, "_a": 4, "_ab": 5, "<0xC3>": 6, "<0xA9>": 7 },
            "merges": ["_ a", "_a b"],
        },
    })
}

fn tokenizer() -> Tokenizer {
    Tokenizer::from_json(&file().to_string()).unwrap()
}

#[test]
fn a_published_tokenizer_merges_and_never_truncates() {
    let tokenizer = tokenizer();
    assert_eq!(tokenizer.encode("ab a\u{e9}").unwrap(), [5, 4, 6, 7]);
    assert_eq!(tokenizer.encode_prompt("ab").unwrap(), [0, 5]);
    assert_eq!(tokenizer.decode(&[5, 4, 6, 7]).unwrap(), "ab a\u{e9}");
    assert_eq!((tokenizer.len(), tokenizer.json()), (8, &*file().to_string()));
    assert_error(tokenizer.decode(&[8]), &["no token 8"]);
}

#[test]
fn a_stream_keeps_spaces_and_holds_back_half_characters() {
    let mut stream = tokenizer().stream();
    assert_eq!([5, 4, 6, 7, 5, 6].map(|id| stream.push(id).unwrap()), ["ab", " a", "", "\u{e9}", " ab", ""]);
    assert_error(stream.push(99), &["no token 99"]);
    assert_eq!(stream.finish().unwrap(), "\u{fffd}");
}

#[test]
fn a_text_tokenized_in_stretches_has_the_tokens_of_the_whole() {
    let (scratch, text) = (Scratch::new(), "ab  a\u{e9} bab ab ".repeat(10_000));
    let limits = Limits { chunk_bytes: 100, ids_in_memory: usize::MAX };
    let data = Text::read(
        &scratch.write("a.txt", &text),
        Some(&tokenizer()),
        Default::default(),
        crate::text::Division::Whole,
        limits,
    )
    .unwrap();
    assert!(data.train.ids() == tokenizer().encode_prompt(&text).unwrap());
}

#[test]
fn the_file_for_characters_means_the_same_to_the_tokenizers_crate() {
    let text = "To be,\n or \u{e9}";
    let ours = Tokenizer::characters(text);
    let theirs: tokenizers::Tokenizer = ours.json().parse().unwrap();
    let ids = ours.encode(text).unwrap();
    assert_eq!(theirs.encode(text, true).unwrap().get_ids(), ids);
    assert_eq!(theirs.decode(&ids, false).unwrap(), text);
}

#[test]
fn a_damaged_tokenizer_is_named() {
    let (scratch, whole) = (Scratch::new(), file().to_string());
    let damaged = [whole[..99].into(), "{}".into(), "[".repeat(100_000), whole.replace("_a b", "_a c")];
    for file in damaged {
        assert_error(Tokenizer::load(scratch.write("t.json", file)), &["t.json: this is not a valid tokenizer"]);
    }
    assert_error(Tokenizer::from_json(&whole.replace(":7", ":4000000000")), &["4000000000"]);
}
