//! Tests on files and servers of their own making.

mod cifar;
mod columns;
#[cfg(feature = "download")]
mod download;
mod fashion;
#[cfg(feature = "codecs")]
mod files;
#[cfg(feature = "codecs")]
mod folder;
#[cfg(feature = "download")]
mod http;
mod idx;
mod loader;
mod sampling;
mod save;
mod table;
mod text;
#[cfg(feature = "tokenizers")]
mod tokenizer;

use std::io::Write;
use std::path::PathBuf;

use flate2::Compression;
use flate2::write::GzEncoder;
use tefra::{Device, Tensor};
use tempfile::TempDir;

use crate::{Images, Splits};

fn device() -> Device {
    Device::best().unwrap()
}

fn gzip(contents: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(contents).unwrap();
    encoder.finish().unwrap()
}

#[track_caller]
fn assert_error<T>(result: tefra::Result<T>, parts: &[&str]) {
    let message = result.err().unwrap_or_else(|| panic!("expected an error with {parts:?}")).to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "expected {parts:?} in: {message}");
}

#[track_caller]
fn assert_noted(notes: &[String], parts: &[&str]) {
    assert!(notes.iter().any(|note| parts.iter().all(|part| note.contains(part))), "expected {parts:?} in {notes:?}");
}

#[track_caller]
fn assert_close(tensor: &Tensor, expected: &[f32]) {
    let got = tensor.to_vec::<f32>().unwrap();
    let is_close = approx::abs_diff_eq!(got[..], expected[..], epsilon = 1e-5);
    assert!(is_close, "expected {expected:?}, but got {got:?}");
}

/// Holds a set that is on disk against the same one in memory.
#[track_caller]
fn assert_same_images(streamed: &Splits<Images>, held: &Splits<Images>) {
    assert_noted(&streamed.notes, &["read from disk"]);
    assert!(held.notes.is_empty());
    for (streamed, held) in [(&streamed.train, &held.train), (&streamed.test, &held.test)] {
        let pixels = |images: &Images| images.all(&device()).unwrap().0.to_vec::<f32>().unwrap();
        assert!(pixels(streamed) == pixels(held) && streamed.labels() == held.labels());
    }
}

/// A folder that lasts as long as this does.
struct Scratch(TempDir);

impl Scratch {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self) -> &std::path::Path {
        self.0.path()
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, contents).unwrap();
        path
    }
}

fn utf16(text: &str, bytes_of: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes_of).collect()
}

/// Seeded copies of a file, each with a few bytes changed to some of `alphabet`, removed or added.
fn mutations(file: &[u8], alphabet: &[u8], count: u64) -> Vec<Vec<u8>> {
    let mutated = |seed| {
        let mut file = file.to_vec();
        for change in 0..=seed % 3 {
            let draw = |end, place| crate::shuffle::below(end, seed, 3 * change + place);
            let (at, byte) = (draw(file.len(), 0), alphabet[draw(alphabet.len(), 1)]);
            match draw(3, 2) {
                0 => file[at] = byte,
                1 => file.insert(at, byte),
                _ => drop(file.remove(at)),
            }
        }
        file
    };
    (0..count).map(mutated).collect()
}
