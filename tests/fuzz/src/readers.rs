//! Fuzzes the reader that `TEFRA_FUZZ_READER` names, among those of `tefra_tests::readers`. `tests/long fuzz` runs it.
//!
//! With `TEFRA_FUZZ_CORPUS=DIR`, it only writes each reader's samples to `DIR/READER`.

#![no_main]

use std::path::Path;
use std::sync::LazyLock;
use std::{env, fs, panic};

use tefra_tests::readers::{READERS, Reader};

static CHOSEN: LazyLock<&Reader> = LazyLock::new(|| {
    let name = env::var("TEFRA_FUZZ_READER").unwrap_or_default();
    let names = Vec::from_iter(READERS.iter().map(|reader| reader.name));
    let chosen = READERS.iter().find(|reader| reader.name == name);
    chosen.unwrap_or_else(|| panic!("TEFRA_FUZZ_READER is {name:?}; expected one of {names:?}"))
});

fn write_samples(corpus: &Path) {
    for reader in READERS {
        let folder = corpus.join(reader.name);
        fs::create_dir_all(&folder).expect("the corpus can be written");
        for (number, sample) in (reader.samples)().iter().enumerate() {
            fs::write(folder.join(format!("sample-{number}")), sample).expect("the corpus can be written");
        }
    }
}

/// libFuzzer stops at every panic, but Tefra turns those of these crates into errors. One that escapes still stops
/// it, when it has unwound to libFuzzer.
fn let_decoders_unwind() {
    const CAUGHT: [&str; 3] = ["/tokenizers-", "/parquet-", "/symphonia-"];
    let stop = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        if !panic.location().is_some_and(|place| CAUGHT.iter().any(|name| place.file().contains(name))) {
            stop(panic);
        }
    }));
}

libfuzzer_sys::fuzz_target!(
    init: {
        let_decoders_unwind();
        if let Some(corpus) = env::var_os("TEFRA_FUZZ_CORPUS") {
            write_samples(corpus.as_ref());
            std::process::exit(0);
        }
    },
    |bytes: &[u8]| {
        drop(CHOSEN.read(bytes));
    }
);
