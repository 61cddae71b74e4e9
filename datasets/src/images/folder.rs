//! A dataset made of a folder of image files for each class.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use tefra::{Error, Result};
use xxhash_rust::xxh3::xxh3_64;

use super::listing::{Labelled, Listing, digests, list};
use super::picture::Picture;
use super::{Header, Pixels, codecs};
use crate::messages::listed;
use crate::spool::Store;
use crate::{ImageOptions, Images, Preprocessing, ResizeMode, Splits, parallel};

/// Images that all have one size keep it, up to this side.
const LARGEST_KEPT_SIDE: usize = 256;
/// The most that the side of other images is, unless a size is chosen.
const DEFAULT_SIDE: usize = 128;
/// Files decoded at once, before they join the rest in memory.
const FILES_AT_ONCE: usize = 1024;

pub fn read(root: &Path, options: &ImageOptions) -> Result<Splits<Images>> {
    let Listing { mut train, test, mut notes, is_divided } = list(root, options.split, options.classes.as_deref())?;
    if options.only_held_out && options.classes.is_some() && options.preprocessing.is_some() {
        train.clear();
    }
    let files = Vec::from_iter(train.iter().chain(&test));
    let class_names = Vec::from_iter(BTreeSet::from_iter(files.iter().map(|(_, class)| class)));
    if options.classes.is_none() {
        check_classes(root, &class_names, if is_divided { &train } else { &[] })?;
    }

    let headers: Vec<Header> = parallel::try_map(&files, |(file, _)| codecs::header(file))?;
    let transparent = headers.iter().filter(|header| header.has_alpha).count();
    if transparent > 0 {
        notes.push(format!("what is transparent is taken to be white, in the images with alpha: {transparent}"));
    }
    let channels = if headers.iter().any(|header| header.has_colour) { 3 } else { 1 };
    let chosen = options.chosen_preprocessing(channels);
    let preprocessing = chosen.unwrap_or_else(|| default_sizing(&headers, channels, &mut notes));
    preprocessing.check_sizes()?;

    let is_16_bit = !options.split.is_format_1 && headers.iter().any(|header| header.is_16_bit);
    let samples = files.len().saturating_mul(preprocessing.shape().iter().product());
    let bytes = samples.saturating_mul(if is_16_bit { size_of::<f32>() } else { 1 });
    let fits = bytes <= options.memory;
    if !fits {
        notes
            .push(format!("the images would take {} MB of memory, so each batch is read from disk", bytes / 1_000_000));
    }
    let part = |files: &[Labelled]| -> Result<Images> {
        let pixels = match fits {
            true if is_16_bit => Pixels::Floats(Store::Memory(decode_all(files, &preprocessing, Picture::floats)?)),
            true => Pixels::Bytes(Store::Memory(decode_all(files, &preprocessing, Picture::bytes)?)),
            false => {
                let checksum = xxh3_64(bytemuck::cast_slice(&digests(files)?));
                Pixels::Files(files.iter().map(|(file, _)| file.clone()).collect(), checksum)
            }
        };
        Ok(Images {
            pixels: Arc::new(pixels),
            unfitted: None,
            labels: files.iter().map(|(_, class)| class_names.partition_point(|&other| other < class) as i64).collect(),
            class_names: class_names.iter().map(|&name| name.clone()).collect(),
            preprocessing: preprocessing.clone(),
        })
    };
    Ok(Splits { train: part(&train)?, test: part(&test)?, notes })
}

fn check_classes(root: &Path, classes: &[&String], train: &[Labelled]) -> Result<()> {
    if let [only] = classes {
        let cause = format!(
            "expected a folder for each of two or more classes, but only {only:?} has images; is it the folder to give?"
        );
        return Err(Error::invalid_file(root, cause));
    }
    let trained = BTreeSet::from_iter(train.iter().map(|(_, class)| class));
    let untrained = Vec::from_iter(classes.iter().filter(|&class| !trained.contains(class)));
    if !train.is_empty() && !untrained.is_empty() {
        let cause = format!(
            "only the held-out folder has the classes {}; name its folders as those in train",
            listed(untrained)
        );
        return Err(Error::invalid_file(root, cause));
    }
    Ok(())
}

fn default_sizing(headers: &[Header], channels: usize, notes: &mut Vec<String>) -> Preprocessing {
    let [height, width] = headers[0].size;
    let are_alike = headers.iter().all(|header| header.size == [height, width]);
    if are_alike && height.max(width) <= LARGEST_KEPT_SIDE {
        return Preprocessing::new([channels, height, width]);
    }
    let mut shorter_sides = Vec::from_iter(headers.iter().map(|header| header.size[0].min(header.size[1])));
    let side = DEFAULT_SIDE.min(*shorter_sides.select_nth_unstable(headers.len() / 2).1);
    let why = if are_alike { "are large" } else { "differ in size" };
    notes.push(format!("the images {why}, so the central square of each is resized to {side} x {side}"));
    Preprocessing::new([channels, side, side]).with_resize(ResizeMode::ShorterSide(side))
}

fn decode_all<P: Send>(
    files: &[Labelled],
    preprocessing: &Preprocessing,
    pixels_of: fn(&Picture) -> Vec<P>,
) -> Result<Vec<P>> {
    let mut pixels = Vec::with_capacity(files.len() * preprocessing.shape().iter().product::<usize>());
    for files in files.chunks(FILES_AT_ONCE) {
        for image in parallel::try_map(files, |(file, _)| Ok(pixels_of(&preprocessing.read(file)?)))? {
            pixels.extend(image);
        }
    }
    Ok(pixels)
}
