use std::fs;
use std::path::Path;

use tempfile::TempDir;

use super::{assert_error, assert_same_images, device, gzip};
use crate::idx::USUAL_NAMES;
use crate::{ImageOptions, Images};

fn idx(code: u8, shape: &[u32], elements: &[u8]) -> Vec<u8> {
    let sizes = shape.iter().flat_map(|size| size.to_be_bytes());
    [0, 0, code, shape.len() as u8].into_iter().chain(sizes).chain(elements.iter().copied()).collect()
}

/// The training pixels have mean 0.5 and deviation 0.5.
fn files() -> [Vec<u8>; 4] {
    [idx(8, &[2, 1, 2], &[0, 255, 255, 0]), idx(8, &[2], &[2, 0]), idx(8, &[1, 1, 2], &[255, 51]), idx(8, &[1], &[1])]
}

fn folder(names: [&str; 4], files: [Vec<u8>; 4]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    names.iter().zip(files).for_each(|(name, file)| fs::write(folder.path().join(name), file).unwrap());
    folder
}

fn folder_with(place: usize, file: Vec<u8>) -> TempDir {
    let mut files = files();
    files[place] = file;
    folder(USUAL_NAMES, files)
}

#[track_caller]
fn assert_holds(images: &Images, pixels: &[f32], labels: &[i64]) {
    let batch = images.all(&device()).unwrap();
    let got = batch.0.to_vec::<f32>().unwrap();
    approx::assert_abs_diff_eq!(got[..], pixels[..], epsilon = 1e-6);
    assert_eq!(batch.1.to_vec::<i64>().unwrap(), labels);
}

#[track_caller]
fn assert_is_the_sample(folder: &Path) {
    let data = Images::open(folder).unwrap();
    assert_eq!((data.train.shape(), data.test.classes()), ([1, 1, 2], 3));
    assert_holds(&data.train, &[-1.0, 1.0, 1.0, -1.0], &[2, 0]);
    assert_holds(&data.test, &[1.0, -0.6], &[1]);
}

#[test]
fn gzip_is_told_by_content_and_not_by_name() {
    let gz_names = USUAL_NAMES.map(|name| format!("{name}.gz"));
    for names in [USUAL_NAMES, gz_names.each_ref().map(String::as_str)] {
        assert_is_the_sample(folder(names, files()).path());
        assert_is_the_sample(folder(names, files().map(|file| gzip(&file))).path());
        assert_is_the_sample(folder(names, files().map(|file| [gzip(&file[..5]), gzip(&file[5..])].concat())).path());
    }
}

#[test]
fn files_are_found_under_their_usual_variants_and_among_strays() {
    let variants = [
        ["train-images.idx3-ubyte", "train-labels.idx1-ubyte", "t10k-images.idx3-ubyte", "t10k-labels.idx1-ubyte"],
        ["emnist-digits-train-images-idx3-ubyte.gz", "TRAIN_LABELS.IDX", "test_images", "test-labels-idx1-ubyte.GZ"],
    ];
    for names in variants {
        let folder = folder(names, files());
        for stray in [".DS_Store", "._train-images-idx3-ubyte", "train-images-idx3-ubyte.gz.part", "train-labels.csv"] {
            fs::write(folder.path().join(stray), "stray").unwrap();
        }
        fs::create_dir(folder.path().join(USUAL_NAMES[0])).unwrap();
        assert_is_the_sample(folder.path());
    }
}

#[test]
fn a_file_beside_its_gzipped_original_is_one_file_but_two_sets_are_refused() {
    let folder = folder(USUAL_NAMES, files());
    fs::write(folder.path().join("train-images-idx3-ubyte.gz"), gzip(&files()[0])).unwrap();
    assert_is_the_sample(folder.path());
    fs::write(folder.path().join("other-train-images-idx3-ubyte"), &files()[0]).unwrap();
    assert_error(Images::open(folder.path()), &["other-train-images-idx3-ubyte and train-images-idx3-ubyte"]);
}

#[test]
fn a_missing_file_or_folder_is_named() {
    for name in USUAL_NAMES {
        let folder = folder(USUAL_NAMES, files());
        fs::remove_file(folder.path().join(name)).unwrap();
        assert_error(Images::open(folder.path()), &[&format!("{name}: the file is missing")]);
        assert_error(Images::open(folder.path().join("nowhere")), &["nowhere: there is no such folder"]);
    }
}

#[test]
fn a_file_cut_anywhere_or_with_more_after_it_is_named() {
    for (place, file) in files().into_iter().enumerate() {
        for whole in [gzip(&file), file] {
            let cuts = (0..whole.len()).map(|length| whole[..length].to_vec());
            for damaged in cuts.chain([[&whole[..], b"\r\n"].concat()]) {
                let named = format!("{}: ", USUAL_NAMES[place]);
                assert_error(Images::open(folder_with(place, damaged).path()), &[&named]);
            }
        }
    }
}

#[test]
fn a_changed_byte_in_a_header_or_under_gzip_never_gives_other_data() {
    const GZIP_HEADER: usize = 10;
    let (plain, packed) = (files()[0].clone(), gzip(&files()[0]));
    for (whole, positions) in [(&plain, 0..16), (&packed, GZIP_HEADER..packed.len())] {
        for (position, change) in positions.flat_map(|position| [(position, 1), (position, 0xff)]) {
            let mut damaged = whole.clone();
            damaged[position] ^= change;
            let folder = folder_with(0, damaged);
            match Images::open(folder.path()) {
                Ok(_) => assert_is_the_sample(folder.path()),
                error => assert_error(error, &[USUAL_NAMES[0]]),
            }
        }
    }
}

#[test]
fn each_kind_of_damage_is_told_apart() {
    let cases = [
        (0, idx(8, &[1 << 20, 1 << 10, 1 << 10], &[1, 2]), "but 2 follow"),
        (0, idx(8, &[1 << 20, 1 << 10, 1 << 11], &[1, 2]), "1 TiB"),
        (0, idx(8, &[1, 1 << 15, 1 << 14], &[1, 2]), "2^28 elements"),
        (1, idx(8, &[u32::MAX], &[1, 2]), "2^28 items"),
        (0, idx(8, &[u32::MAX; 3], &[]), "no file can hold"),
        (0, idx(8, &[0, 1, 2], &[]), "at least one image"),
        (0, idx(8, &[], &[1]), "expected images"),
        (0, files()[1].clone(), "expected images"),
        (0, idx(8, &[2, 1, 1, 2], &[0; 4]), "the second or the last axis"),
        (0, b"<!DOCTYPE html>".to_vec(), "web page"),
        (0, vec![3, 8, 0, 0], "little-endian"),
        (1, files()[0].clone(), "expected labels"),
        (1, idx(8, &[3], &[0, 1, 2]), "3 labels, but"),
        (1, idx(9, &[2], &[2, 255]), "image 1 is -1"),
        (1, idx(12, &[2], &[0, 0, 0, 0, 127, 0, 0, 0]), "from 0 to 65535"),
        (1, idx(13, &[2], &[2.0_f32, 0.5].map(f32::to_be_bytes).concat()), "image 1 is 0.5"),
        (2, idx(8, &[1, 2, 1], &[0, 0]), "[1, 2, 1], but"),
        (2, idx(11, &[1, 1, 2], &[0; 4]), "scales differ"),
        (3, idx(8, &[1], &[3]), "is 3; expected a whole number from 0 to 2"),
    ];
    for (place, file, cause) in cases {
        assert_error(Images::open(folder_with(place, file).path()), &[&format!("{}: ", USUAL_NAMES[place]), cause]);
    }
}

#[test]
fn every_element_type_is_read_and_must_be_finite() {
    let set = |code, encode: fn(f32) -> Vec<u8>, last: f32| {
        let array =
            |shape, values: &[f32]| idx(code, shape, &values.iter().flat_map(|&v| encode(v)).collect::<Vec<_>>());
        let train = array(&[2, 2], &[-4.0, 6.0, 6.0, -4.0]);
        folder(USUAL_NAMES, [train, array(&[2, 1], &[2.0, 0.0]), array(&[1, 2], &[6.0, last]), array(&[1], &[1.0])])
    };
    assert_is_the_sample(set(0x09, |v| (v as i8).to_be_bytes().into(), -2.0).path());
    assert_is_the_sample(set(0x0b, |v| (v as i16).to_be_bytes().into(), -2.0).path());
    assert_is_the_sample(set(0x0c, |v| (v as i32).to_be_bytes().into(), -2.0).path());
    assert_is_the_sample(set(0x0d, |v| v.to_be_bytes().into(), -2.0).path());
    assert_is_the_sample(set(0x0e, |v| f64::from(v).to_be_bytes().into(), -2.0).path());
    assert_error(Images::open(set(0x0d, |v| v.to_be_bytes().into(), f32::NAN).path()), &["image 0 holds NaN"]);
}

#[test]
fn channels_may_come_first_or_last_and_a_constant_one_becomes_zeros() {
    let varying = [0, 255].repeat(15);
    let first = idx(8, &[1, 2, 5, 6], &[&varying[..], &[7; 30]].concat());
    let last = idx(8, &[1, 5, 6, 2], &varying.iter().flat_map(|&pixel| [pixel, 7]).collect::<Vec<_>>());
    let (labels, expected) = (idx(8, &[1], &[0]), [[-1.0, 1.0].repeat(15), vec![0.0; 30]].concat());
    let data = Images::open(folder(USUAL_NAMES, [last, labels.clone(), first, labels]).path()).unwrap();
    assert_eq!(data.train.shape(), [2, 5, 6]);
    assert_holds(&data.train, &expected, &[0]);
    assert_holds(&data.test, &expected, &[0]);
}

#[test]
fn a_set_that_is_larger_than_its_memory_gives_the_same_batches_from_disk() {
    let pixels = Vec::from_iter((0..240).map(|at| (at * 7) as u8));
    for images in [idx(8, &[2, 10, 12], &pixels), idx(8, &[2, 5, 8, 3], &pixels), idx(11, &[2, 6, 10], &pixels)] {
        let labels = idx(8, &[2], &[1, 0]);
        let folder = folder(USUAL_NAMES, [gzip(&images), labels.clone(), images, labels]);
        let streamed = Images::open_with(&folder, &ImageOptions::new().memory(100)).unwrap();
        assert_same_images(&streamed, &Images::open(&folder).unwrap());
    }
}
