//! Labelled images.

mod augmentation;
mod cifar;
#[cfg(feature = "codecs")]
mod codecs;
mod folder;
mod listing;
mod normalization;
mod options;
mod picture;
mod preprocessing;
mod save;

#[cfg(not(feature = "codecs"))]
mod codecs {
    pub use {missing as decode, missing as header};

    pub fn missing<T>(path: &std::path::Path) -> tefra::Result<T> {
        let advice = "this build cannot read image files; turn on the feature `codecs` of tefra-datasets";
        Err(tefra::Error::new(tefra::ErrorKind::Unsupported, format_args!("{}: {advice}", path.display())))
    }
}

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use augmentation::Augmentation;
pub use normalization::Normalization;
pub use options::ImageOptions;
use picture::Picture;
pub use preprocessing::{CropRounding, Preprocessing, ResizeFilter, ResizeMode};
pub use save::{Png, make_grid, save_image};
use tefra::{Device, Error, Result, Tensor};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::messages::listed;
use crate::spool::Store;
use crate::{DataKind, Dataset, FashionMnist, Splits, idx, parallel};

/// How many images stand for a set that is not in memory in its final size, when its mean and deviation are measured.
const MEASURED_IMAGES: usize = 2048;

/// Pixels as `[images, channels, height, width]`, or the files that have them.
pub enum Pixels {
    /// A byte stands for itself divided by 255.
    Bytes(Store<u8>),
    Floats(Store<f32>),
    /// With a checksum of their contents.
    Files(Vec<PathBuf>, u64),
}

/// What the start of an image file says.
struct Header {
    /// The height and width, when it is upright.
    size: [usize; 2],
    has_colour: bool,
    has_alpha: bool,
    is_16_bit: bool,
}

/// Images of one size, each with a class. Clones share the pixels.
///
/// A batch is a pair: normalized images as `f32` `[batch, channels, height, width]`, and classes as `i64` `[batch]`.
#[derive(Clone)]
pub struct Images {
    pub(crate) pixels: Arc<Pixels>,
    /// The shape of the bytes in memory, if they are resized for each batch.
    unfitted: Option<[usize; 3]>,
    labels: Arc<[i64]>,
    class_names: Arc<[String]>,
    preprocessing: Preprocessing,
}

impl Images {
    /// The images that `--data` takes: `fashion-mini`, `fashion-mnist`, or a folder. A folder that has one of those
    /// names is written `./fashion-mnist`. Both parts are normalized by the training set.
    ///
    /// The folder holds four IDX files, gzipped or not, that are named as MNIST's are; or the binary version of CIFAR-10
    /// or CIFAR-100; or a folder of image files for each class, perhaps within `train` and `val` or `test`. Files need
    /// the Cargo feature `codecs`. [`Splits::notes`] says what was passed over, and which size was picked.
    ///
    /// ```no_run
    /// use tefra_datasets::{Images, Loader};
    ///
    /// let data = Images::open("photos")?;
    /// println!("{:?} in {:?}", data.train.shape(), data.train.class_names());
    /// let loader = Loader::new(data.train, 64).shuffled();
    /// # Ok::<(), tefra::Error>(())
    /// ```
    pub fn open(source: impl AsRef<Path>) -> Result<Splits<Self>> {
        Self::open_with(source, &ImageOptions::new())
    }

    /// As [`Images::open`], with a chosen size or split, or as a trained model needs them.
    pub fn open_with(source: impl AsRef<Path>, options: &ImageOptions) -> Result<Splits<Self>> {
        let source = source.as_ref();
        if DataKind::of(source)? != DataKind::Images {
            return Err(Error::io(source, "expected a folder of images, but this is a file or a text; give a folder"));
        }
        let mut data = match Self::open_arrays(source, options.memory)? {
            Some(mut data) => {
                if let Some(preprocessing) = options.chosen_preprocessing(data.train.shape()[0]) {
                    data.train.refit(preprocessing.clone(), source)?;
                    data.test.refit(preprocessing, source)?;
                } else if options.classes.is_none() {
                    return Ok(data);
                }
                data
            }
            None => folder::read(source, options)?,
        };
        let measured = if data.train.is_empty() { &data.test } else { &data.train };
        let preprocessing = match &options.preprocessing {
            Some(preprocessing) => preprocessing.clone(),
            None => measured.preprocessing.clone().with_normalization(measured.measure()?),
        };
        preprocessing.check_normalization()?;
        for part in [&mut data.train, &mut data.test] {
            part.preprocessing = preprocessing.clone();
            if let Some(classes) = &options.classes {
                part.renumber(classes, source)?;
            }
        }
        Ok(data)
    }

    /// The images to evaluate a model on, and the notes on them: the held-out part if the source has its own, and
    /// otherwise every image.
    pub fn for_evaluation(source: impl AsRef<Path>, options: &ImageOptions) -> Result<(Self, Vec<String>)> {
        let data = Self::open_with(source, &ImageOptions { only_held_out: true, ..options.clone().held_out(1.0) })?;
        Ok((data.test, data.notes))
    }

    /// The set that a source holds as arrays, unless it is a folder of image files.
    fn open_arrays(source: &Path, memory: usize) -> Result<Option<Splits<Self>>> {
        match source.to_str() {
            Some("fashion-mini") => Ok(Some(FashionMnist::mini())),
            Some("fashion-mnist") => FashionMnist::full().map(Some),
            _ if idx::is_in(source) => idx::read_folder(source, memory).map(Some),
            _ => cifar::find(source)?.map(|(version, folder)| version.read(&folder, memory)).transpose(),
        }
    }

    /// Two parts, each of pixels and labels, normalized by the first.
    pub(crate) fn of_arrays(
        train: (Pixels, Arc<[i64]>),
        test: (Pixels, Arc<[i64]>),
        shape: [usize; 3],
        class_names: Arc<[String]>,
    ) -> Splits<Self> {
        let preprocessing = Preprocessing::new(shape);
        let mut train = Self { pixels: train.0.into(), unfitted: None, labels: train.1, class_names, preprocessing };
        let normalization = train.measure().expect("arrays can be read");
        train.preprocessing = train.preprocessing.with_normalization(normalization);
        let test = Self { pixels: test.0.into(), labels: test.1, ..train.clone() };
        let is_mapped =
            |part: &Self| matches!(*part.pixels, Pixels::Bytes(Store::Mapped(_)) | Pixels::Floats(Store::Mapped(_)));
        let note = "the images are too many to hold in memory, so batches are read from disk";
        let notes = Vec::from_iter((is_mapped(&train) || is_mapped(&test)).then(|| note.into()));
        Splits { train, test, notes }
    }

    /// The number of images.
    pub fn len(&self) -> usize {
        self.labels.len()
    }

    /// Whether there is no image.
    pub fn is_empty(&self) -> bool {
        self.labels.is_empty()
    }

    /// One image's channels, height and width.
    pub fn shape(&self) -> [usize; 3] {
        self.preprocessing.shape()
    }

    /// The number of classes. Every label is below it.
    pub fn classes(&self) -> usize {
        self.class_names.len()
    }

    /// The name of each class, or its number where the data gives no names.
    pub fn class_names(&self) -> &[String] {
        &self.class_names
    }

    /// Each image's class.
    pub fn labels(&self) -> &[i64] {
        &self.labels
    }

    /// The mean and deviation that the pixels of a batch are measured against.
    pub fn normalization(&self) -> &Normalization {
        self.preprocessing.normalization()
    }

    /// All that is done to these images. A trained model expects the same of any other image, so save it with one.
    pub fn preprocessing(&self) -> &Preprocessing {
        &self.preprocessing
    }

    /// A checksum of every image and its label.
    pub fn checksum(&self) -> u64 {
        let pixels = match &*self.pixels {
            Pixels::Bytes(bytes) => xxh3_64(bytes),
            Pixels::Floats(floats) => xxh3_64(bytemuck::cast_slice(floats)),
            Pixels::Files(_, checksum) => *checksum,
        };
        xxh3_64_with_seed(bytemuck::cast_slice(&self.labels), pixels)
    }

    /// All images and labels as one batch.
    #[track_caller]
    pub fn all(&self, device: &Device) -> Result<(Tensor, Tensor)> {
        self.batch(&Vec::from_iter(0..self.len()), device)
    }

    /// Has arrays resized as they are asked for, so that they stay small in memory.
    fn refit(&mut self, preprocessing: Preprocessing, source: &Path) -> Result<()> {
        let shape = self.shape();
        if !preprocessing.leaves(shape) {
            preprocessing.check_sizes()?;
            if !matches!((&*self.pixels, shape[0]), (Pixels::Bytes(_), 1 | 3)) {
                let wanted = preprocessing.shape();
                let cause = format!("the images are {shape:?}, and only grey or colour bytes can be made {wanted:?}");
                return Err(Error::invalid_file(source, cause));
            }
            self.unfitted = Some(shape);
        }
        self.preprocessing = preprocessing;
        Ok(())
    }

    fn renumber(&mut self, classes: &[String], source: &Path) -> Result<()> {
        let places = Vec::from_iter(self.class_names.iter().map(|name| classes.iter().position(|class| class == name)));
        let renumbered = |&label: &i64| {
            places[label as usize].map(|place| place as i64).ok_or_else(|| {
                let (name, known) = (&self.class_names[label as usize], listed(classes));
                Error::invalid_file(source, format_args!("the model has no class {name:?}; its classes are {known}"))
            })
        };
        self.labels = self.labels.iter().map(renumbered).collect::<Result<_>>()?;
        self.class_names = classes.into();
        Ok(())
    }

    fn measure(&self) -> Result<Normalization> {
        let shape = self.shape();
        Ok(match (&*self.pixels, self.unfitted) {
            (Pixels::Floats(floats), _) => Normalization::of_floats(floats, shape),
            (Pixels::Bytes(bytes), None) => Normalization::of_bytes(bytes, shape),
            _ => {
                let sample = Vec::from_iter((0..self.len()).step_by(self.len().div_ceil(MEASURED_IMAGES).max(1)));
                let images = self.fitted(&sample)?;
                match images.iter().any(Picture::is_16_bit) {
                    true => Normalization::of_floats(&Vec::from_iter(images.iter().flat_map(Picture::floats)), shape),
                    false => Normalization::of_bytes(&Vec::from_iter(images.iter().flat_map(Picture::bytes)), shape),
                }
            }
        })
    }

    /// Decodes or resizes images that are not in memory as a batch needs them.
    fn fitted(&self, indices: &[usize]) -> Result<Vec<Picture>> {
        parallel::try_map(indices, |&index| match (&*self.pixels, self.unfitted) {
            (Pixels::Files(files, _), _) => self.preprocessing.read(&files[index]),
            (Pixels::Bytes(bytes), Some(shape)) => {
                Ok(self.preprocessing.fit(Picture::of_bytes(shape, image_at(bytes, index, shape))))
            }
            _ => unreachable!("these pixels are in memory in their final size"),
        })
    }
}

fn image_at<P>(pixels: &[P], index: usize, shape: [usize; 3]) -> &[P] {
    let size: usize = shape.iter().product();
    &pixels[index * size..][..size]
}

impl Dataset for Images {
    type Batch = (Tensor, Tensor);

    fn len(&self) -> usize {
        self.len()
    }

    #[track_caller]
    fn batch(&self, indices: &[usize], device: &Device) -> Result<(Tensor, Tensor)> {
        crate::dataset::check_indices("image", indices, self.len());
        let (preprocessing, normalization, shape) = (&self.preprocessing, self.normalization(), self.shape());
        let images = match (&*self.pixels, self.unfitted) {
            (Pixels::Floats(floats), _) => preprocessing
                .upload(indices, device, |&at, batch| normalization.append_floats(image_at(floats, at, shape), batch)),
            (Pixels::Bytes(bytes), None) => preprocessing
                .upload(indices, device, |&at, batch| normalization.append_bytes(image_at(bytes, at, shape), batch)),
            _ => preprocessing.upload_pictures(&self.fitted(indices)?, device),
        };
        let labels: Vec<i64> = indices.iter().map(|&index| self.labels[index]).collect();
        Ok((images, Tensor::from_slice(&labels, indices.len(), device)))
    }
}

impl fmt::Debug for Images {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (len, classes) = (self.len(), self.classes());
        f.debug_struct("Images").field("len", &len).field("shape", &self.shape()).field("classes", &classes).finish()
    }
}
