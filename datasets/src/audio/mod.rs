//! Recordings, as one channel at a chosen rate, and their log-mel spectrograms.

#[cfg(feature = "audio")]
mod decode;
mod log_mel;
#[cfg(feature = "audio")]
mod resample;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

pub use log_mel::LogMel;
use tefra::Result;

use crate::spool::Store;

pub(crate) const AUDIO_ENDINGS: [&str; 5] = ["wav", "flac", "mp3", "ogg", "oga"];

/// Samples from -1 to 1. Clones share them.
#[derive(Clone)]
pub struct Audio {
    samples: Arc<Store<f32>>,
    rate: usize,
}

impl Audio {
    /// Decodes a WAV, FLAC, MP3 or Ogg Vorbis file of up to 24 hours, averages its channels, and resamples it to this many
    /// samples a second. A long one waits on disk. It needs the Cargo feature `audio`.
    ///
    /// A file that is damaged, or that ends before its header says, is an error.
    pub fn open(path: impl AsRef<Path>, rate: usize) -> Result<Self> {
        Ok(Self { samples: Arc::new(decode::read(path.as_ref(), rate)?), rate })
    }

    /// One of samples that are at hand, with this many a second.
    pub fn new(samples: Vec<f32>, rate: usize) -> Self {
        Self { samples: Arc::new(Store::Memory(samples)), rate }
    }

    /// The samples.
    pub fn samples(&self) -> &[f32] {
        &self.samples
    }

    /// The samples in a second.
    pub fn rate(&self) -> usize {
        self.rate
    }

    /// Its length.
    pub fn seconds(&self) -> f64 {
        self.samples.len() as f64 / self.rate as f64
    }
}

impl fmt::Debug for Audio {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Audio").field("samples", &self.samples.len()).field("rate", &self.rate).finish()
    }
}

#[cfg(not(feature = "audio"))]
mod decode {
    pub fn read(path: &std::path::Path, _: usize) -> tefra::Result<crate::spool::Store<f32>> {
        let advice = format_args!("to read {}, turn on the feature `audio` of tefra-datasets", path.display());
        Err(tefra::Error::new(tefra::ErrorKind::Unsupported, advice))
    }
}
