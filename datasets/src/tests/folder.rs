use image::{GrayImage, ImageFormat, Luma, RgbImage};

use super::files::encoded;
use super::{Scratch, assert_close, assert_error, assert_noted, device};
use crate::{ImageOptions, Images, Preprocessing};

fn grey(side: u32, value: u8) -> Vec<u8> {
    encoded(GrayImage::from_pixel(side, side, Luma([value])), ImageFormat::Png)
}

/// Ten images of 2 x 2 in each folder, each in a shade of its own.
fn folders(names: &[&str]) -> Scratch {
    let scratch = Scratch::new();
    for (shade, (name, image)) in names.iter().flat_map(|name| (0..10).map(move |image| (name, image))).enumerate() {
        scratch.write(&format!("{name}/{image}.png"), grey(2, shade as u8));
    }
    scratch
}

fn shades(images: &Images) -> Vec<u8> {
    let pixels = images.all(&device()).unwrap().0.to_vec::<f32>().unwrap();
    let (mean, deviation) = (images.normalization().mean()[0], images.normalization().deviation()[0]);
    let firsts = pixels.iter().step_by(images.shape().iter().product());
    firsts.map(|pixel| ((pixel * deviation + mean) * 255.0).round() as u8).collect()
}

#[test]
fn an_images_side_follows_from_its_contents_and_the_seed() {
    let scratch = folders(&["car", "train"]);
    let open = |seed| Images::open_with(scratch.path(), &ImageOptions::new().held_out(0.2).seed(seed)).unwrap();
    let data = open(0);
    assert_eq!((data.train.class_names(), data.train.shape()), (&["car".into(), "train".into()][..], [1, 2, 2]));
    assert_eq!(Vec::from_iter(shades(&data.train).iter().map(|&shade| i64::from(shade / 10))), data.train.labels());
    let mut all = [shades(&data.train), shades(&data.test)].concat();
    all.sort_unstable();
    assert_eq!(all, Vec::from_iter(0..20));
    assert_eq!(shades(&open(0).test), shades(&data.test));
    assert_ne!(shades(&open(1).test), shades(&data.test));
    assert_eq!(Images::for_evaluation(scratch.path(), &ImageOptions::new()).unwrap().0.len(), 20);

    scratch.write("car/00.png", grey(2, 99));
    (0..20).for_each(|shade| drop(scratch.write(&format!("train/copy{shade}.png"), grey(2, shade))));
    let held_out =
        |data: Images| std::collections::BTreeSet::from_iter(shades(&data).into_iter().filter(|&shade| shade < 20));
    assert_eq!(held_out(open(0).test), held_out(data.test));
}

#[test]
fn the_folders_of_parts_are_never_taken_for_classes() {
    let layouts = [
        ["training_set/cat", "training_set/dog", "test_set/cat", "test_set/dog"],
        ["seg_train/seg_train/cat", "seg_train/seg_train/dog", "seg_test/seg_test/cat", "seg_test/seg_test/dog"],
        ["train/cat", "train/dog", "ValidationSet/cat", "ValidationSet/dog"],
        ["cat/train", "dog/train", "cat/test", "dog/test"],
    ];
    for layout in layouts {
        let data = Images::open(folders(&layout).path()).unwrap();
        assert_eq!(data.train.class_names(), ["cat", "dog"], "{layout:?}");
        assert_eq!((shades(&data.train), shades(&data.test)), (Vec::from_iter(0..20), Vec::from_iter(20..40)));
    }
    let unsettled = folders(&["one/cat", "one/dog", "two/cat", "two/dog"]);
    assert_error(Images::open(unsettled.path()), &["\"one\", \"two\" each hold \"cat\", \"dog\""]);
    for classes in [["test_tube", "train_station"], ["a/images", "b/images"]] {
        assert_eq!(Images::open(folders(&classes).path()).unwrap().train.classes(), 2);
    }
}

#[test]
fn sixteen_bits_keep_their_precision() {
    let scratch = Scratch::new();
    let files = [("a", 27), ("b", 127)].map(|(class, value)| {
        let image = image::ImageBuffer::<Luma<u16>, _>::from_pixel(4, 4, Luma([value]));
        scratch.write(&format!("{class}/0.png"), encoded(image, ImageFormat::Png))
    });
    for memory in [0, 1 << 20] {
        let options = ImageOptions::new().held_out(0.0).size(1, 1).memory(memory);
        let images = Images::open_with(scratch.path(), &options).unwrap().train;
        assert_close(&images.all(&device()).unwrap().0, &[-1.0, 1.0]);
        assert_close(&images.preprocessing().load(&files, &device()).unwrap(), &[-1.0, 1.0]);
    }
}

#[test]
fn a_split_of_the_folders_own_is_kept() {
    let scratch = folders(&["Train/a", "Train/b", "val/b", "test/a"]);
    let data = Images::open(scratch.path()).unwrap();
    assert_eq!((shades(&data.train), shades(&data.test)), (Vec::from_iter(0..20), Vec::from_iter(20..30)));
    assert_eq!(data.test.labels(), [1; 10]);
    assert_noted(&data.notes, &["not used", "test"]);
    scratch.write("val/B2/0.png", grey(2, 0));
    assert_error(Images::open(scratch.path()), &["only the held-out folder", "B2"]);
}

#[test]
fn strays_are_passed_over_with_a_note() {
    let scratch = folders(&["a", "b/nested"]);
    let strays = [".DS_Store", "a/._0.png", "a/Thumbs.db", "__MACOSX/a/0.png", "README.txt", "empty/notes.txt"];
    for stray in strays {
        scratch.write(stray, "stray");
    }
    let data = Images::open(scratch.path()).unwrap();
    assert_eq!((data.train.len() + data.test.len(), data.train.classes()), (20, 2));
    assert_noted(&data.notes, &[".DS_Store", "._0.png", "Thumbs.db", "__MACOSX", "README.txt"]);
    assert_noted(&data.notes, &["folder with no image", "empty"]);
}

#[test]
fn mixed_sizes_and_colours_get_one_shape() {
    let scratch = folders(&["a", "b"]);
    scratch.write("a/photo.JPG", encoded(RgbImage::new(9, 5), ImageFormat::Jpeg));
    let data = Images::open(scratch.path()).unwrap();
    assert_eq!((data.train.len() + data.test.len(), data.train.shape()), (21, [3, 2, 2]));
    assert_noted(&data.notes, &["differ in size", "2 x 2"]);
    assert_eq!(Images::open_with(scratch.path(), &ImageOptions::new().size(3, 4)).unwrap().test.shape(), [3, 3, 4]);
}

#[test]
fn a_streamed_folder_and_a_single_file_give_what_memory_does() {
    let scratch = folders(&["a", "b"]);
    let held = Images::open(scratch.path()).unwrap().train;
    let expected = held.all(&device()).unwrap().0.to_vec::<f32>().unwrap();
    let streamed = Images::open_with(scratch.path(), &ImageOptions::new().memory(79)).unwrap();
    assert_noted(&streamed.notes, &["read from disk"]);
    assert_close(&streamed.train.all(&device()).unwrap().0, &expected);
    let first = scratch.path().join(format!("a/{}.png", shades(&held)[0]));
    assert_close(&held.preprocessing().load(&[&first], &device()).unwrap(), &expected[..4]);
    std::fs::remove_file(first).unwrap();
    assert_error(streamed.train.all(&device()), &[".png: "]);
}

#[test]
fn a_model_sets_the_shape_the_scale_and_the_numbering() {
    let scratch = Scratch::new();
    scratch.write("b/0.png", grey(5, 51));
    let options = ImageOptions::new().preprocessing(Preprocessing::new([3, 1, 1])).classes(&["c", "b"]);
    let (images, _) = Images::for_evaluation(scratch.path(), &options).unwrap();
    assert_close(&images.all(&device()).unwrap().0, &[0.2; 3]);
    assert_eq!((images.labels(), images.classes()), (&[1][..], 2));
}

#[test]
fn a_folder_that_cannot_be_learned_from_says_why() {
    let cases: [(&[&str], _); 4] = [
        (&[], "but there are none"),
        (&["."], "images of no class"),
        (&["pets/cat", "pets/dog"], "only \"pets\" has images"),
        (&["train", "test"], "inside the train folder"),
    ];
    for (names, cause) in cases {
        assert_error(Images::open(folders(names).path()), &[cause]);
    }
    for (file, cause) in [("a/x.jpg", "x.jpg: "), ("a/x.HEIC", "convert it")] {
        let scratch = folders(&["a", "b"]);
        scratch.write(file, "<html>");
        assert_error(Images::open(scratch.path()), &[cause]);
    }
    assert_error(Images::open_with(folders(&["a", "b"]).path(), &ImageOptions::new().held_out(10.0)), &["from 0 to 1"]);
}
