//! From an image of any size to what a model takes.

use std::path::Path;

use serde::{Deserialize, Serialize};
use tefra::{Device, Result, Tensor};

use super::codecs;
use super::picture::{Picture, Span};
use crate::messages::invalid;
use crate::{Normalization, parallel};

/// The longest side that images are resized to.
const MAX_SIDE: usize = 1 << 13;

/// How an image gets a model's height and width.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ResizeMode {
    /// The whole image is resized, whatever that does to its proportions.
    Stretch,
    /// The image keeps its proportions while its shorter side gets this length, and then its centre is cut out.
    ShorterSide(usize),
}

/// How the pixels of a resized image are computed. The two filters are antialiased, as Pillow's are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ResizeFilter {
    /// The nearest pixel.
    Nearest,
    /// A triangle filter.
    Bilinear,
    /// A cubic filter.
    Bicubic,
}

/// How an odd margin is halved when the centre of an image is cut out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CropRounding {
    /// To the even number, as in torchvision and `timm`.
    #[default]
    Even,
    /// Down, as in `transformers`.
    Down,
}

impl CropRounding {
    fn is_default(&self) -> bool {
        *self == Self::default()
    }

    /// The middle of an axis.
    fn centre(self, length: usize, kept: usize) -> Span {
        let half = (length - kept) as f64 / 2.0;
        let start = if self == Self::Even { half.round_ties_even() } else { half.floor() } as usize;
        Span { length, kept: start..start + kept }
    }
}

/// What is done to an image before a model sees it: a change to grey or colour, a resize, and a normalization.
///
/// ```no_run
/// use tefra_datasets::{ResizeFilter, Normalization, Preprocessing, ResizeMode};
///
/// let preprocessing = Preprocessing::new([3, 224, 224])
///     .with_resize(ResizeMode::ShorterSide(256))
///     .with_interpolation(ResizeFilter::Bicubic)
///     .with_normalization(Normalization::new(&[0.485, 0.456, 0.406], &[0.229, 0.224, 0.225])?);
/// let batch = preprocessing.load(&["cat.jpg"], &tefra::Device::best()?)?;
/// # Ok::<(), tefra::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Preprocessing {
    shape: [usize; 3],
    resize: ResizeMode,
    interpolation: ResizeFilter,
    normalization: Normalization,
    #[serde(default, skip_serializing_if = "CropRounding::is_default")]
    crop_rounding: CropRounding,
}

impl Preprocessing {
    /// Stretches images to `[channels, height, width]` bilinearly, and gives pixels from 0 to 1.
    ///
    /// Settings that cannot work, such as channels other than 1 or 3, are an error when they are used.
    pub fn new(shape: [usize; 3]) -> Self {
        let normalization = Normalization::none(shape[0].min(MAX_SIDE));
        Self {
            shape,
            resize: ResizeMode::Stretch,
            interpolation: ResizeFilter::Bilinear,
            normalization,
            crop_rounding: CropRounding::Even,
        }
    }

    /// Sets how images get their size.
    #[must_use]
    pub fn with_resize(self, resize: ResizeMode) -> Self {
        Self { resize, ..self }
    }

    /// Sets how resized pixels are computed.
    #[must_use]
    pub fn with_interpolation(self, interpolation: ResizeFilter) -> Self {
        Self { interpolation, ..self }
    }

    /// Sets where the centre is cut out.
    #[must_use]
    pub fn with_crop_rounding(self, crop_rounding: CropRounding) -> Self {
        Self { crop_rounding, ..self }
    }

    /// Where the centre is cut out.
    pub fn crop_rounding(&self) -> CropRounding {
        self.crop_rounding
    }

    /// Sets each channel's mean and deviation.
    #[must_use]
    pub fn with_normalization(self, normalization: Normalization) -> Self {
        Self { normalization, ..self }
    }

    /// The channels, height and width of the result.
    pub fn shape(&self) -> [usize; 3] {
        self.shape
    }

    /// How images get their size.
    pub fn resize(&self) -> ResizeMode {
        self.resize
    }

    /// How resized pixels are computed.
    pub fn interpolation(&self) -> ResizeFilter {
        self.interpolation
    }

    /// Each channel's mean and deviation.
    pub fn normalization(&self) -> &Normalization {
        &self.normalization
    }

    /// Reads image files, in parallel, as one `f32` batch `[files, channels, height, width]`. It needs the Cargo
    /// feature `codecs`.
    ///
    /// An image is turned upright as its EXIF data says, and laid on white where it is transparent.
    #[track_caller]
    pub fn load(&self, files: &[impl AsRef<Path>], device: &Device) -> Result<Tensor> {
        self.check_sizes()?;
        self.check_normalization()?;
        let files = Vec::from_iter(files.iter().map(AsRef::as_ref));
        let images = parallel::try_map(&files, |file| self.read(file))?;
        Ok(self.upload_pictures(&images, device))
    }

    /// A file's image, in this shape.
    pub(crate) fn read(&self, file: &Path) -> Result<Picture> {
        Ok(self.fit(codecs::decode(file)?))
    }

    /// A batch of images that have this shape. `append` normalizes each into it.
    #[track_caller]
    pub(crate) fn upload<T>(&self, images: &[T], device: &Device, append: impl Fn(&T, &mut Vec<f32>)) -> Tensor {
        let [channels, height, width] = self.shape;
        let mut pixels = Vec::with_capacity(images.len() * channels * height * width);
        images.iter().for_each(|image| append(image, &mut pixels));
        Tensor::from_slice(&pixels, [images.len(), channels, height, width], device)
    }

    /// As [`Preprocessing::upload`], each image in its own precision.
    #[track_caller]
    pub(crate) fn upload_pictures(&self, images: &[Picture], device: &Device) -> Tensor {
        self.upload(images, device, |image, batch| match image.is_16_bit() {
            true => self.normalization.append_floats(&image.floats(), batch),
            false => self.normalization.append_bytes(&image.bytes(), batch),
        })
    }

    /// Whether images of this shape need nothing but normalizing.
    pub(crate) fn leaves(&self, shape: [usize; 3]) -> bool {
        shape == self.shape && self.resized([shape[1], shape[2]]) == [shape[1], shape[2]]
    }

    pub(crate) fn fit(&self, picture: Picture) -> Picture {
        let [channels, height, width] = self.shape;
        let picture = if channels == 1 { picture.into_grey() } else { picture };
        let [tall, wide] = self.resized([picture.shape[1], picture.shape[2]]);
        let picture = picture.resized(
            self.crop_rounding.centre(tall, height),
            self.crop_rounding.centre(wide, width),
            self.interpolation,
        );
        if channels == 3 { picture.into_colour() } else { picture }
    }

    /// An image's height and width before its centre is cut out.
    fn resized(&self, size: [usize; 2]) -> [usize; 2] {
        match self.resize {
            ResizeMode::Stretch => [self.shape[1], self.shape[2]],
            ResizeMode::ShorterSide(length) => size.map(|side| side.saturating_mul(length) / size[0].min(size[1])),
        }
    }

    pub(crate) fn check_sizes(&self) -> Result<()> {
        let [channels, height, width] = self.shape;
        if !matches!(channels, 1 | 3) || ![height, width].iter().all(|side| (1..=MAX_SIDE).contains(side)) {
            let expected = format!("1 or 3 channels, and sides from 1 to {MAX_SIDE}");
            return Err(invalid(format_args!(
                "images cannot be given the shape {:?}; expected {expected}",
                self.shape
            )));
        }
        match self.resize {
            ResizeMode::ShorterSide(length) if !(height.max(width)..=MAX_SIDE).contains(&length) => {
                let expected =
                    format!("from {} to {MAX_SIDE}, so that {width} x {height} can be cut out", height.max(width));
                Err(invalid(format_args!("the shorter side of images is to be {length}; expected {expected}")))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn check_normalization(&self) -> Result<()> {
        let (channels, means) = (self.shape[0], self.normalization.mean().len());
        if means != channels {
            return Err(invalid(format_args!(
                "the images have {channels} channels, but their normalization has {means}"
            )));
        }
        Ok(())
    }
}
