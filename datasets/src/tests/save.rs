//! Saving tensors as images.

use std::io::Cursor;

use tefra::Tensor;

use super::{Scratch, assert_close, assert_error, device};
use crate::{Normalization, make_grid, save_image};

/// The channels, height and width of what a tensor is saved as, and its samples.
fn saved(image: &Tensor) -> ([usize; 3], Vec<u8>) {
    let folder = Scratch::new();
    let path = folder.path().join("new/image.PNG");
    save_image(image, &path).unwrap();
    let mut reader = png::Decoder::new(Cursor::new(std::fs::read(path).unwrap())).read_info().unwrap();
    let mut samples = vec![0; reader.output_buffer_size().unwrap()];
    let frame = reader.next_frame(&mut samples).unwrap();
    ([frame.color_type.samples(), frame.height as usize, frame.width as usize], samples)
}

#[test]
fn floats_are_rounded_and_saturate_and_channels_are_interleaved() {
    let grey = Tensor::new([[-0.5, 0.0, 0.1], [0.5, 1.0, f32::INFINITY]], &device());
    assert_eq!(saved(&grey), ([1, 2, 3], vec![0, 0, 26, 128, 255, 255]));
    assert_eq!(saved(&grey.gt(0.2)).1, [0, 0, 0, 255, 255, 255]);
    let colour = Tensor::new([[[1_u8, 2]], [[3, 4]], [[5, 6]]], &device());
    assert_eq!(saved(&colour), ([3, 1, 2], vec![1, 3, 5, 2, 4, 6]));
    assert_eq!(saved(&colour.unsqueeze(0)), saved(&colour));
}

#[test]
fn a_grid_has_gaps_and_black_cells_after_the_last_image() {
    let images = Tensor::new([[1_u8, 2], [3, 4], [5, 6]], &device()).reshape([3, 1, 1, 2]);
    let (shape, samples) = saved(&make_grid(&images, 2));
    let lit = Vec::from_iter((0..).zip(samples).filter(|(_, sample)| *sample > 0));
    assert_eq!((shape, lit), ([1, 8, 10], vec![(22, 1), (23, 2), (26, 3), (27, 4), (52, 5), (53, 6)]));
    assert_eq!(saved(&Tensor::ones([9, 3, 4, 5], &device())).0, [3, 14, 58]);
}

#[test]
fn a_nan_or_another_format_is_refused_and_the_old_file_stays() {
    let (folder, image) = (Scratch::new(), Tensor::new([[0.0, f32::NAN]], &device()));
    let path = folder.write("old.png", "old");
    assert_error(save_image(&image, &path), &["NaN in 1 of its 2"]);
    assert_error(save_image(&image, folder.path().join("a.jpg")), &["a.jpg", ".png"]);
    assert_eq!(std::fs::read(path).unwrap(), b"old");
}

#[test]
#[should_panic(expected = "use permute if the channels come last")]
fn an_image_with_its_channels_last_is_refused() {
    saved(&Tensor::zeros([8, 8, 3], &device()));
}

#[test]
fn denormalizing_gives_each_channel_its_own_mean_and_deviation() {
    let normalization = Normalization::new(&[0.5, 0.25], &[0.1, 0.5]).unwrap();
    let images = Tensor::new([[[[0.0, 1.0]], [[-0.5, 1.0]]]], &device());
    assert_close(&normalization.denormalize(&images), &[0.5, 0.6, 0.0, 0.75]);
}
