use std::io::Write;
use std::path::Path;

use approx::assert_abs_diff_eq;

use super::device;
use crate::fashion::DEBIAN_FOLDER;
use crate::images::Pixels;
use crate::{FashionMnist, Images};

#[test]
fn the_embedded_set_is_normalized_by_its_training_images() {
    let data = FashionMnist::mini();
    assert_eq!((data.train.len(), data.test.len(), data.train.shape()), (6000, 1000, [1, 28, 28]));
    assert_eq!(data.train.labels()[..5], [9, 0, 0, 3, 0]);
    assert_eq!(data.test.class_names()[9], "Ankle boot");
    let normalization = data.test.normalization();
    assert_eq!(normalization, data.train.normalization());
    assert_abs_diff_eq!(normalization.mean()[0], 0.286, epsilon = 1e-3);
    assert_abs_diff_eq!(normalization.deviation()[0], 0.353, epsilon = 2e-3);

    let pixels = data.train.all(&device()).unwrap().0.to_vec::<f32>().unwrap();
    let moment = |power| pixels.iter().map(|&pixel| f64::from(pixel).powi(power)).sum::<f64>() / pixels.len() as f64;
    assert_abs_diff_eq!([moment(1), moment(2)][..], [0.0, 1.0][..], epsilon = 1e-5);
}

#[test]
fn the_embedded_set_is_the_start_of_the_full_one() {
    if !Path::new(DEBIAN_FOLDER).is_dir() {
        // Not `eprintln!`, which the harness hides for a test that passes.
        return drop(writeln!(std::io::stderr(), "skipped: the test needs Debian's dataset-fashion-mnist"));
    }
    let (mini, full) = (FashionMnist::mini(), FashionMnist::full().unwrap());
    assert_eq!((full.train.len(), full.test.len()), (60_000, 10_000));
    let starts_with = |full: &Images, mini: &Images| match (&*full.pixels, &*mini.pixels) {
        (Pixels::Bytes(all), Pixels::Bytes(some)) => all.starts_with(some) && full.labels().starts_with(mini.labels()),
        _ => false,
    };
    assert!(starts_with(&full.train, &mini.train) && starts_with(&full.test, &mini.test));
}
