//! Labelled images in the IDX format, as MNIST and its kin are published.

mod array;
mod names;

use std::path::Path;
use std::sync::Arc;

pub use array::{IdxArray, read_error, unpacked};
use bytemuck::Pod;
pub use names::{USUAL_NAMES, is_in};
use tefra::Result;

use crate::images::Pixels;
use crate::spool::{Spool, Store};
use crate::{Images, Splits};

/// The largest label sizes a model's last layer, so a damaged one must not be believed.
const MAX_CLASSES: usize = 1 << 16;
/// Grey, grey with alpha, colour, colour with alpha.
const MAX_CHANNELS: usize = 4;

pub fn read_folder(folder: &Path, memory: usize) -> Result<Splits<Images>> {
    let [train_images, train_labels, test_images, test_labels] =
        names::find(folder)?.map(|path| IdxArray::open(&path, memory));
    assemble([train_images?, train_labels?, test_images?, test_labels?], None, memory)
}

/// Checks the arrays of [`USUAL_NAMES`] against each other, and makes a dataset of them.
pub fn assemble(arrays: [IdxArray; 4], class_names: Option<&[&str]>, memory: usize) -> Result<Splits<Images>> {
    let [train_images, train_labels, test_images, test_labels] = arrays;
    let (layout, test_layout) = (ImageLayout::of(&train_images)?, ImageLayout::of(&test_images)?);
    let (shape, train_path) = (layout.shape, train_images.path.display());
    if test_layout.shape != shape {
        let found = test_layout.shape;
        return Err(
            test_images.invalid(format_args!("the images are {found:?}, but those of {train_path} are {shape:?}"))
        );
    }
    if test_images.holds_bytes() != train_images.holds_bytes() {
        let cause = format!("only one of this file and {train_path} holds unsigned bytes, so their scales differ");
        return Err(test_images.invalid(cause));
    }

    let labels = labels_of(&train_labels, &train_images, MAX_CLASSES, "")?;
    let classes = labels.iter().max().map_or(0, |&largest| largest as usize + 1);
    let test_labels = labels_of(&test_labels, &test_images, classes, ", as in the training set")?;
    let class_names = match class_names {
        Some(names) => names.iter().map(ToString::to_string).collect(),
        None => (0..classes).map(|class| class.to_string()).collect(),
    };

    let (train, test) =
        ((layout.pixels(train_images, memory)?, labels), (test_layout.pixels(test_images, memory)?, test_labels));
    Ok(Images::of_arrays(train, test, shape, class_names))
}

fn labels_of(labels: &IdxArray, images: &IdxArray, classes: usize, why: &str) -> Result<Arc<[i64]>> {
    let ([count] | [count, 1]) = labels.shape[..] else {
        let shape = &labels.shape;
        return Err(labels.invalid(format_args!("expected labels, one number per image, but the shape is {shape:?}")));
    };
    if count != images.shape[0] {
        let (path, expected) = (images.path.display(), images.shape[0]);
        return Err(labels.invalid(format_args!("there are {count} labels, but {path} has {expected} images")));
    }
    let check = |index| {
        let label = labels.number(index);
        if label.fract() == 0.0 && (0.0..classes as f64).contains(&label) {
            return Ok(label as i64);
        }
        let expected = format!("a whole number from 0 to {}{why}", classes - 1);
        Err(labels.invalid(format_args!("the label of image {index} is {label}; expected {expected}")))
    };
    (0..count).map(check).collect()
}

/// How an array holds its images.
struct ImageLayout {
    /// Channels, height and width.
    shape: [usize; 3],
    channels_last: bool,
}

impl ImageLayout {
    fn of(images: &IdxArray) -> Result<Self> {
        let expected =
            |what: &str| images.invalid(format_args!("expected {what}, but the shape is {:?}", images.shape));
        let is_channels = |size| size <= MAX_CHANNELS;
        let (shape, channels_last) = match images.shape[..] {
            _ if images.shape.contains(&0) => return Err(expected("at least one image, of at least one pixel")),
            [_, width] => ([1, 1, width], false),
            [_, height, width] => ([1, height, width], false),
            [_, first, height, width] if is_channels(first) && !is_channels(width) => ([first, height, width], false),
            [_, height, width, last] if is_channels(last) && !is_channels(height) => ([last, height, width], true),
            [_, _, _, _] => return Err(expected("the channels, at most 4, to be plainly the second or the last axis")),
            _ => return Err(expected("images, such as [count, height, width]")),
        };
        Ok(Self { shape, channels_last })
    }

    fn pixels(&self, images: IdxArray, memory: usize) -> Result<Pixels> {
        if images.holds_bytes() && !self.channels_last {
            return Ok(Pixels::Bytes(images.bytes));
        }
        if images.holds_bytes() {
            return self.channels_first(&images, memory, |pixel, _| Ok(pixel as u8)).map(Pixels::Bytes);
        }
        let finite = |pixel: f64, image| match pixel as f32 {
            pixel if pixel.is_finite() => Ok(pixel),
            pixel => Err(images.invalid(format_args!("image {image} holds {pixel}; expected finite numbers"))),
        };
        self.channels_first(&images, memory, finite).map(Pixels::Floats)
    }

    /// `convert` is given each pixel, and the number of its image.
    fn channels_first<T: Pod>(
        &self,
        images: &IdxArray,
        memory: usize,
        convert: impl Fn(f64, usize) -> Result<T>,
    ) -> Result<Store<T>> {
        let (channels, area) = (self.shape[0], self.shape[1] * self.shape[2]);
        let [per_channel, per_pixel] = if self.channels_last { [1, channels] } else { [area, 1] };
        let (mut pixels, mut plane) = (Spool::new(memory), Vec::new());
        for (image, channel) in (0..images.shape[0]).flat_map(|image| (0..channels).map(move |at| (image, at))) {
            let first = image * channels * area + channel * per_channel;
            plane.clear();
            for pixel in 0..area {
                plane.push(convert(images.number(first + pixel * per_pixel), image)?);
            }
            pixels.extend(&plane)?;
        }
        pixels.finish()
    }
}
