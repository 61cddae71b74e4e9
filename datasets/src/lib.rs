//! Datasets for Tefra, and the [`Loader`] that feeds them to a device in batches. This crate knows no model.
//!
//! ```
//! use tefra::prelude::*;
//! use tefra_datasets::{FashionMnist, Loader};
//!
//! let data = FashionMnist::mini();
//! let loader = Loader::new(data.train, 100).shuffled().on(&Device::cpu()?);
//! for batch in loader.epoch(0) {
//!     let (images, labels) = batch?;
//!     assert_eq!(images.shape(), [100, 1, 28, 28]);
//!     assert_eq!(labels.shape(), [100]);
//! }
//! # Ok::<(), tefra::Error>(())
//! ```
//!
//! [`Images`], [`Text`], [`Table`], [`TextTable`], [`ChatReader`] and [`Audio`] read one's own data, and [`Dataset`] and
//! [`IterableDataset`] are for the rest.
//! The heavy parts are Cargo features; without one, the call that needs it returns an error that names it.
//!
//! | Feature | What it adds |
//! |---|---|
//! | `audio` | WAV, FLAC, MP3 and Ogg files |
//! | `codecs` | PNG, JPEG, WebP, BMP and GIF files |
//! | `tokenizers` | The `tokenizer.json` of a published model |
//! | `parquet` | Records in Parquet files |
//! | `download` | Fetching `fashion-mnist` and `shakespeare` when they are not on the machine |

mod audio;
mod charset;
mod chat;
mod dataset;
#[cfg(feature = "download")]
mod download;
mod fashion;
mod files;
#[cfg(feature = "download")]
mod http;
mod idx;
mod images;
mod kind;
mod loader;
mod messages;
mod parallel;
mod published;
mod reading;
mod records;
mod shuffle;
mod split;
mod spool;
mod table;
#[cfg(test)]
mod tests;
mod text;

/// What Tefra's sibling crates need. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::files::{file_digest, read_up_to, replace_file};
    #[cfg(feature = "download")]
    pub use crate::http::client_for;
    pub use crate::images::Png;
    pub use crate::loader::{Cut, MicroBatch, Place, SourceFacts};
    pub use crate::messages::{invalid, listed};
    pub use crate::parallel::try_map;
}

pub use audio::{Audio, LogMel};
pub use charset::TextEncoding;
pub use chat::{ChatReader, ChatTemplate, Message, PackedBatch, PackedRows};
pub use dataset::{Dataset, Splits};
pub use fashion::FashionMnist;
pub use images::{
    Augmentation, CropRounding, ImageOptions, Images, Normalization, Preprocessing, ResizeFilter, ResizeMode,
    make_grid, save_image,
};
pub use kind::DataKind;
pub use loader::{BatchSource, Epoch, IterableDataset, Loader, StreamLoader};
pub use reading::ReadOptions;
pub use table::{Decimal, Table, TableEncoding, TableOptions, Targets, Task, TextTable};
pub use text::{EncodedTexts, Text, TextEncoder, TextInput, TextStream, TokenBatch, Tokenizer, Windows};
