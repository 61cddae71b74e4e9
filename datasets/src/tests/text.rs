use std::collections::BTreeSet;

use super::{Scratch, assert_error, device, gzip, mutations, utf16};
use crate::shuffle::below;
use crate::text::Division;
use crate::text::ids::Limits;
use crate::{DataKind, Dataset, Loader, Splits, Text, TextEncoding, Tokenizer};

const VERSE: &str = "Caf\u{e9} noir,\n\u{201c}so\u{201d} it goes.\n\nAnd on it goes, and on.\n";

fn open(contents: impl AsRef<[u8]>) -> tefra::Result<Splits<Text>> {
    Text::open(Scratch::new().write("a.txt", contents))
}

fn text_of(data: &Splits<Text>) -> String {
    data.train.tokenizer().decode(&[data.train.ids(), data.test.ids()].concat()).unwrap()
}

#[test]
fn the_last_tenth_of_the_characters_is_held_out() {
    let data = open("\u{e9}".repeat(18) + "ba").unwrap();
    assert_eq!((data.train.ids(), data.test.ids()), (&[2; 18][..], &[1, 0][..]));
    assert!(data.notes.is_empty());
}

fn random_words(seed: u64, characters: u64) -> String {
    (0..characters).map(|at| char::from(b"abcdefgh \n"[below(10, seed, at)])).collect()
}

fn sides(text: &str) -> [String; 2] {
    let data = open(text).unwrap();
    [&data.train, &data.test].map(|side| side.tokenizer().decode(side.ids()).unwrap())
}

#[test]
fn a_repeated_passage_is_never_on_the_other_side_from_its_original() {
    let (text, other) = (random_words(1, 40_000), random_words(2, 5000));
    let texts = [
        text.repeat(5),
        format!("{text}{}", &text[..20_000]),
        format!("{text}{}{other}", &text[1000..4000]),
        format!("{}{text}", &text[30_000..]),
    ];
    for repeating in texts {
        let [train, test] = sides(&repeating);
        let trained = test.as_bytes().chunks_exact(40).filter(|line| train.contains(str::from_utf8(line).unwrap()));
        // A repeat is recognized once the rolling hash has seen its first characters.
        assert!(trained.count() <= 3 && (3900..4700).contains(&test.len()), "{}", test.len());
        assert!(open(repeating).unwrap().notes[0].contains("repeat earlier passages"));
    }
}

#[test]
fn short_repeats_and_a_text_of_one_short_passage_are_divided_by_position() {
    let with_refrain = String::from_iter((0..100).map(|verse| random_words(verse, 300) + &random_words(999, 100)));
    for (text, notes) in [(with_refrain, 0), (VERSE.repeat(100), 1)] {
        let [train, test] = sides(&text);
        assert_eq!(test.chars().count(), text.chars().count() / 10);
        assert!(train + &test == text && open(text).unwrap().notes.len() == notes);
    }
}

#[test]
fn every_usual_encoding_and_line_end_gives_the_same_text() {
    let marked = format!("\u{feff}{VERSE}");
    let files = [
        marked.clone().into(),
        VERSE.replace('\n', "\r\n").into(),
        VERSE.replace('\n', "\r").into(),
        utf16(&marked, u16::to_le_bytes),
        utf16(&marked, u16::to_be_bytes),
    ];
    for file in files {
        assert_eq!(text_of(&open(file).unwrap()), VERSE);
    }
}

#[test]
fn an_encoding_is_named_and_never_guessed_and_a_byte_order_mark_overrules_it() {
    let open_as =
        |file: &[u8], label: &str| Text::open_as(Scratch::new().write("a.txt", file), None, label.parse().unwrap());
    let polish = "a\nZa\u{17c}\u{f3}\u{142}\u{107} one word in a long line\n";
    let files = [
        ("windows-1252", VERSE, encoding_rs::WINDOWS_1252.encode(VERSE).0.into_owned(), "line 1"),
        ("windows-1250", polish, encoding_rs::WINDOWS_1250.encode(polish).0.into_owned(), "line 2"),
        ("utf-16be", VERSE, utf16(VERSE, u16::to_be_bytes), "line 1"),
    ];
    for (label, text, file, line) in files {
        assert_error(open(&file), &[line, "--encoding"]);
        assert_eq!(text_of(&open_as(&file, label).unwrap()), text);
        assert_eq!(text_of(&open_as(format!("\u{feff}{text}").as_bytes(), label).unwrap()), text);
    }
    assert_error("klingon".parse::<TextEncoding>(), &["\"klingon\"", "windows-1252"]);
}

#[test]
fn characters_and_line_ends_survive_the_edges_of_pieces() {
    let text = "\u{1f980}\r\n\u{e9}x".repeat(70_000);
    assert!(text_of(&open(&text).unwrap()) == text.replace('\r', ""));
}

#[test]
fn what_is_not_text_is_refused_with_its_cause() {
    assert_error(open(""), &["a.txt", "empty"]);
    assert_error(open(b"caf\xc3\xa9\n\ncaf\xe9\n"), &["line 3 is not valid UTF-8"]);
    assert_error(open("one\ntwo\0three"), &["line 2", "zero byte"]);
    assert_error(open(gzip(b"words")), &["gzip"]);
    assert_error(Text::open(Scratch::new().path()), &["expected a text file"]);
    let scratch = Scratch::new();
    assert_error(Text::open(scratch.write("chat.JSONL", "{\"text\": \"hello\"}\n")), &["holds records"]);
    let unknown = Text::open_with(scratch.write("a.txt", "ab\nb\nac"), &Tokenizer::characters("ab\n"));
    assert_error(unknown, &["line 3", "'c'"]);
}

#[test]
fn a_damaged_text_is_read_or_named() {
    for file in [VERSE.into(), utf16(VERSE, u16::to_le_bytes)] {
        for file in mutations(&file, b"\0\r\n\xff\xfe\xd8\xc3a", 40) {
            if let error @ Err(_) = open(file) {
                assert_error(error, &["a.txt: "]);
            }
        }
    }
}

#[test]
fn a_large_text_is_mapped_and_has_the_same_tokens() {
    let (scratch, text) = (Scratch::new(), VERSE.repeat(4000));
    let limits = Limits { chunk_bytes: 100, ids_in_memory: 50_000 };
    let data =
        Text::read(&scratch.write("a.txt", &text), None, TextEncoding::default(), Division::ByContent, limits).unwrap();
    assert!(data.train.ids.is_mapped() && !data.test.ids.is_mapped());
    assert!(text_of(&data) == text);
}

#[test]
fn windows_lie_end_to_end_and_their_targets_come_next() {
    let text = open("abcdefghij").unwrap().train;
    let windows = text.windows(4).unwrap();
    let (tokens, next) = windows.batch(&[1, 0], &device()).unwrap();
    assert_eq!((windows.len(), tokens.shape()), (2, &[2, 4][..]));
    assert_eq!(tokens.to_vec::<i64>().unwrap(), [4, 5, 6, 7, 0, 1, 2, 3]);
    assert_eq!(next.to_vec::<i64>().unwrap(), [5, 6, 7, 8, 1, 2, 3, 4]);
    assert_eq!(text.windows(3).unwrap().len(), 2);
    assert_error(text.windows(9), &["9 tokens in the first nine tenths", "context of 9"]);
    assert_error(text.random_windows(0, 1, 0), &["context is 0"]);
}

#[test]
fn random_windows_start_anywhere_and_resume_exactly() {
    let text = open("abcdefghij").unwrap().train;
    let steps = |count, seed, first| {
        let loader = Loader::new(text.random_windows(4, count, seed).unwrap(), 10).on(&device());
        Vec::from_iter(loader.epoch_from(0, first).map(|batch| batch.unwrap().0.to_vec::<i64>().unwrap()))
    };
    let run = steps(50, 1, 0);
    assert_eq!(BTreeSet::from_iter(run.concat().into_iter().step_by(4)), BTreeSet::from_iter(0..5));
    assert_eq!(steps(80, 1, 3)[..2], run[3..]);
    assert_ne!(steps(50, 2, 0), run);
}

#[test]
fn a_tokenizer_of_characters_is_saved_and_loaded() {
    let (scratch, text) = (Scratch::new(), "\"\\\n\u{1f980} a");
    let path = scratch.write("tokenizer.json", "old");
    Tokenizer::characters(text).save(&path).unwrap();
    let tokenizer = Tokenizer::load(&path).unwrap();
    assert_eq!(tokenizer.encode(text).unwrap(), [2, 3, 0, 5, 1, 4]);
    assert_eq!((tokenizer.len(), tokenizer.id("a"), tokenizer.id("aa")), (6, Some(4), None));
    assert_error(tokenizer.encode("b"), &["'b'"]);
    assert_error(tokenizer.decode(&[6]), &["no token 6"]);
}

#[test]
fn the_kind_of_data_is_told_from_its_name() {
    let scratch = Scratch::new();
    let kinds = [
        ("fashion-mini".into(), DataKind::Images),
        ("shakespeare".into(), DataKind::Text),
        (scratch.path().into(), DataKind::Images),
        (scratch.write("a.CSV", ""), DataKind::Table),
        (scratch.write("a.tsv", ""), DataKind::Table),
        (scratch.write("notes", ""), DataKind::Text),
    ];
    for (source, kind) in kinds {
        assert_eq!(DataKind::of(source).unwrap(), kind);
    }
    assert_error(DataKind::of(scratch.path().join("b.csv")), &["b.csv: there is no such", "shakespeare"]);
}
