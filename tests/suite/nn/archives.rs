//! PyTorch's and NumPy's archives, which `peers/tiny_archives.py` wrote.

use std::fs;
use std::path::{Path, PathBuf};

use tefra::nn::StateDict;
use tefra::prelude::*;
use tefra_models::Pretrained;
use tefra_tests::{device, floats};

use super::{assert_mentions, contents};

fn archive(name: &str) -> PathBuf {
    Path::new("peers/archives").join(name)
}

#[test]
fn each_kind_of_archive_gives_the_same_tensors() {
    for name in ["state.pt", "legacy.pth", "arrays.npz", "compressed.npz"] {
        let state = StateDict::load(archive(name), &device()).unwrap();
        let found = |name| state.get(name).map(|tensor| (tensor.shape().to_vec(), floats(tensor))).unwrap();
        assert_eq!(found("matrix"), (vec![2, 3], vec![0.0, 1.0, 2.0, 3.0, 4.0, 5.0]), "{name}");
        assert_eq!(found("transposed"), (vec![3, 2], vec![0.0, 3.0, 1.0, 4.0, 2.0, 5.0]), "{name}");
        assert_eq!((found("wide"), state.len()), (found("matrix"), 4), "{name}");
        assert_eq!(state.get("count").unwrap().item::<i64>(), Ok(7), "{name}");
    }
}

#[test]
fn a_checkpoints_nested_state_is_a_section() {
    let layer = nn::Linear::new(3, 2, &device()).without_bias();
    layer.load_state_dict(&StateDict::load(archive("checkpoint.pt"), &device()).unwrap().section("model.")).unwrap();
    assert_eq!(floats(&layer.weight().value()), [0.0, 1.0, 2.0, 3.0, 4.0, 5.0]);
}

#[test]
fn pickled_code_is_not_run_and_a_view_cannot_outgrow_its_file() {
    let load = |name| StateDict::load(archive(name), &device());
    assert!(load("code.pt").map_or(true, |state| state.len() == 1));
    assert_mentions(&load("objects.npz").unwrap_err().to_string(), &["objects.npz", "\"code\"", "not plain numbers"]);
    assert!(!Path::new("unpickled").exists());
    assert_mentions(&load("expanded.pt").unwrap_err().to_string(), &["4294967296 bytes", "limit"]);
}

#[test]
fn an_archive_that_is_cut_short_or_changed_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("damaged");
    for name in ["state.pt", "arrays.npz"] {
        let mut bytes = fs::read(archive(name)).unwrap();
        fs::write(&path, &bytes[..bytes.len() / 2]).unwrap();
        assert_mentions(&StateDict::load(&path, &device()).unwrap_err().to_string(), &["damaged", "no whole file"]);
        let five = bytes
            .windows(8)
            .position(|pair| pair == [4_f32.to_le_bytes(), 5_f32.to_le_bytes()].as_flattened())
            .unwrap();
        bytes[five] = 1;
        fs::write(&path, bytes).unwrap();
        assert_mentions(&StateDict::load(&path, &device()).unwrap_err().to_string().to_lowercase(), &["checksum"]);
    }
}

#[test]
fn a_folder_with_pytorch_model_bin_opens_as_one_with_safetensors_does() {
    let (folder, source) = (tempfile::tempdir().unwrap(), Path::new("peers/checkpoints/bert"));
    for name in ["config.json", "tokenizer_config.json", "vocab.txt"] {
        fs::copy(source.join(name), folder.path().join(name)).unwrap();
    }
    fs::copy(archive("bert.bin"), folder.path().join("pytorch_model.bin")).unwrap();
    let [pickled, plain] =
        [folder.path(), source].map(|path| contents(&Pretrained::open(path, &device()).unwrap().state_dict()));
    assert!(pickled == plain);
}
