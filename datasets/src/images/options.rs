//! Choices about how images are read.

use crate::Preprocessing;
use crate::split::Split;

/// Choices for [`Images::open_with`](crate::Images::open_with).
#[derive(Clone, Debug)]
pub struct ImageOptions {
    pub(super) size: Option<[usize; 2]>,
    pub(super) preprocessing: Option<Preprocessing>,
    pub(super) classes: Option<Vec<String>>,
    pub(super) split: Split,
    pub(super) memory: usize,
    /// Whether nobody will look at the training part.
    pub(super) only_held_out: bool,
}

impl Default for ImageOptions {
    fn default() -> Self {
        Self {
            size: None,
            preprocessing: None,
            classes: None,
            split: Split::default(),
            memory: 2 << 30,
            only_held_out: false,
        }
    }
}

impl ImageOptions {
    /// The choices of [`Images::open`](crate::Images::open).
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives every image this size: a square is cut from the centre, and any other size is made by stretching. It
    /// replaces [`ImageOptions::preprocessing`].
    #[must_use]
    pub fn size(self, height: usize, width: usize) -> Self {
        Self { size: Some([height, width]), preprocessing: None, ..self }
    }

    /// Treats the images as a trained model demands. It replaces [`ImageOptions::size`].
    #[must_use]
    pub fn preprocessing(self, preprocessing: Preprocessing) -> Self {
        Self { preprocessing: Some(preprocessing), size: None, ..self }
    }

    /// Numbers the classes as a trained model does, by name. A class of the data that is not among these is an error.
    #[must_use]
    pub fn classes(self, names: &[impl AsRef<str>]) -> Self {
        Self { classes: Some(names.iter().map(|name| name.as_ref().into()).collect()), ..self }
    }

    /// Each image's chance of being held out, where the data has no split of its own: from 0 to 1. The default is 0.1. Its
    /// side follows from its file's contents alone.
    #[must_use]
    pub fn held_out(self, fraction: f64) -> Self {
        Self { split: Split { fraction, ..self.split }, ..self }
    }

    /// Holds out nothing that training might not have.
    #[doc(hidden)]
    #[must_use]
    pub fn for_scoring(self) -> Self {
        Self { split: Split { is_for_scoring: true, ..self.split }, ..self }
    }

    /// Whether to read a folder as a run of format 1 did.
    #[doc(hidden)]
    #[must_use]
    pub fn format_1(self, is_format_1: bool) -> Self {
        Self { split: Split { is_format_1, ..self.split }, ..self }
    }

    /// The seed that picks what is held out. The default is 0, whatever [`tefra::seed`] was given.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { split: Split { seed, ..self.split }, ..self }
    }

    /// The most bytes of pixels to keep in memory. A larger folder is decoded anew for each batch, and a larger part of
    /// an IDX or CIFAR set is unpacked to a temporary file in the cache. The default is 2 GiB.
    #[must_use]
    pub fn memory(self, bytes: usize) -> Self {
        Self { memory: bytes, ..self }
    }

    /// The one that was given; or what gives images with these channels the chosen size, and does not normalize.
    pub(super) fn chosen_preprocessing(&self, channels: usize) -> Option<Preprocessing> {
        let Some([height, width]) = self.size else { return self.preprocessing.clone() };
        let stretching = Preprocessing::new([channels, height, width]);
        Some(if height == width { stretching.with_resize(crate::ResizeMode::ShorterSide(height)) } else { stretching })
    }
}
