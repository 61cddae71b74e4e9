//! Audio files, which `symphonia` decodes a packet at a time.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Take};
use std::ops::RangeInclusive;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use symphonia::core::codecs::audio::AudioDecoderOptions;
use symphonia::core::codecs::audio::well_known::{CODEC_ID_FLAC, CODEC_ID_MP3, CODEC_ID_VORBIS};
use symphonia::core::errors::Error as DecodeError;
use symphonia::core::formats::probe::Hint;
use symphonia::core::formats::{FormatReader, TrackType};
use symphonia::core::io::{MediaSourceStream, ReadOnlySource};
use symphonia::core::units::Duration;
use tefra::{Error, Result};

use super::resample::Resampling;
use crate::files::{read_up_to, regular_file_length};
use crate::messages::invalid;
use crate::spool::{Spool, Store};

const RATES: RangeInclusive<usize> = 1_000..=768_000;
const MAX_SECONDS: usize = 24 * 3600;
/// More bytes of samples than this wait on disk.
const MEMORY: usize = 16 << 20;
/// How much a file may fall short of its header. Encoders count their padding in different ways.
const SLACK_SECONDS: f64 = 0.1;
/// More than any packet's time can be off.
const GAP_SECONDS: f64 = 0.06;
/// A WAV file that was written to a pipe claims all the bytes that its header can count, which is at least so many.
const UNKNOWN_LENGTH_BYTES: u64 = (1 << 31) - (1 << 16);
const EXPECTED: &str = "expected WAV, FLAC, MP3 or Ogg Vorbis";

pub fn read(path: &Path, rate: usize) -> Result<Store<f32>> {
    if !RATES.contains(&rate) {
        return Err(invalid(format_args!("the rate is to be {rate} Hz; expected {RATES:?}")));
    }
    let (file, last_granule) = open_and_read_end(path).map_err(|cause| Error::io(path, cause))?;
    let read = || {
        // In a file that it can seek in, the crate guesses the length of an MP3 that has no header, and stops there.
        let source = MediaSourceStream::new(Box::new(ReadOnlySource::new(file)), Default::default());
        let format =
            symphonia::default::get_probe().probe(&Hint::new(), source, Default::default(), Default::default());
        let unknown = |cause| Error::invalid_file(path, format_args!("{EXPECTED}, but it cannot be read: {cause}"));
        let (mut format, mut decoding) =
            (format.map_err(unknown)?, Decoding { path, rate, last_granule, samples: Spool::new(MEMORY) });
        // An Ogg file may be a chain of streams.
        while decoding.read_stream(&mut *format)? {}
        if decoding.samples.len() == 0 {
            return Err(Error::invalid_file(path, "it holds no samples"));
        }
        decoding.samples.finish()
    };
    // The crate panics over some files that contradict themselves.
    let contradictory = |_| Err(Error::invalid_file(path, "it is damaged: its parts do not agree"));
    catch_unwind(AssertUnwindSafe(read)).unwrap_or_else(contradictory)
}

/// All but an ID3v1 tag at the end, which would spoil FLAC's last frame; and the samples that a last page of Ogg counts.
fn open_and_read_end(path: &Path) -> io::Result<(Take<File>, Option<u64>)> {
    const TAG_BYTES: usize = 128;
    const LARGEST_PAGE: usize = 1 << 16;
    let length = regular_file_length(path)?;
    let mut file = File::open(path)?;
    file.seek(SeekFrom::Start(length.saturating_sub(LARGEST_PAGE as u64)))?;
    let end = read_up_to(&mut file, LARGEST_PAGE)?;
    let has_tag = end.last_chunk::<TAG_BYTES>().is_some_and(|tag| tag.starts_with(b"TAG"));
    let last_page = end.windows(14).rfind(|header| header.starts_with(b"OggS\0"));
    let granule = last_page.and_then(<[u8]>::last_chunk).map(|&bytes| u64::from_le_bytes(bytes));
    file.rewind()?;
    Ok((file.take(length.saturating_sub(if has_tag { TAG_BYTES as u64 } else { 0 })), granule))
}

struct Decoding<'a> {
    path: &'a Path,
    rate: usize,
    last_granule: Option<u64>,
    samples: Spool<f32>,
}

impl Decoding<'_> {
    fn damaged(&self, cause: impl std::fmt::Display) -> Error {
        let seconds = self.samples.len() as f64 / self.rate as f64;
        Error::invalid_file(self.path, format_args!("it is damaged after {seconds:.1} s: {cause}"))
    }

    /// Appends one stream's samples, and says whether another follows.
    fn read_stream(&mut self, format: &mut dyn FormatReader) -> Result<bool> {
        let path = self.path;
        let unsupported =
            || Error::invalid_file(path, format_args!("{EXPECTED}, but it has another codec, such as Opus"));
        let track = format.default_track(TrackType::Audio).ok_or_else(unsupported)?.clone();
        let codec = track.codec_params.as_ref().and_then(|codec| codec.audio()).ok_or_else(unsupported)?;
        let options = AudioDecoderOptions::default().verify(codec.codec == CODEC_ID_FLAC);
        let mut decoder =
            symphonia::default::get_codecs().make_audio_decoder(codec, &options).map_err(|_| unsupported())?;
        let rate = codec.sample_rate.unwrap_or(0) as usize;
        if !RATES.contains(&rate) {
            return Err(Error::invalid_file(path, format_args!("its rate is {rate} Hz; expected {RATES:?}")));
        }

        let (mut resampling, mut interleaved, mut frames) = (Resampling::new(rate, self.rate), Vec::<f32>::new(), 0);
        let (is_mp3, mut unsent, mut next_time) = (codec.codec == CODEC_ID_MP3, Vec::new(), 0);
        let mut end = track.num_frames.filter(|_| is_mp3);
        let has_more = loop {
            let mut packet = match format.next_packet() {
                Ok(Some(packet)) if packet.track_id != track.id => continue,
                Ok(Some(packet)) => packet,
                Ok(None) => break false,
                // Ogg marks its end. The other formats are held to their headers.
                Err(DecodeError::IoError(cause)) if cause.kind() == ErrorKind::UnexpectedEof => match codec.codec {
                    CODEC_ID_VORBIS => return Err(self.damaged("it is cut short")),
                    _ => break false,
                },
                Err(DecodeError::ResetRequired) => break true,
                Err(cause) => return Err(self.damaged(cause)),
            };
            // The crate passes over a frame or a page that has the wrong checksum.
            if packet.pts.get().saturating_sub(next_time) as f64 > GAP_SECONDS * rate as f64 {
                return Err(self.damaged("a part is missing, or has the wrong checksum"));
            }
            if is_mp3 {
                packet.trim_end = Duration::ZERO;
            }
            let decoded = decoder.decode(&packet).map_err(|cause| self.damaged(cause))?;
            decoded.copy_to_vec_interleaved(&mut interleaved);
            if decoded.spec().rate() as usize != rate || interleaved.iter().any(|sample| !sample.is_finite()) {
                return Err(self.damaged("its rate changes, or a sample is not a number"));
            }
            let channels = decoded.num_planes().max(1);
            next_time = packet.pts.get().max(0) + decoded.frames() as i64;
            frames += decoded.frames();
            // What follows the end in an MP3's header is padding, unless there is so much that it is another file.
            unsent.extend(interleaved.chunks(channels).map(|frame| frame.iter().sum::<f32>() / channels as f32));
            end = end.filter(|&end| frames as f64 <= end as f64 + 2.0 * SLACK_SECONDS * rate as f64);
            let beyond = end.map_or(0, |end| frames.saturating_sub(end as usize));
            self.samples.extend(&resampling.push(unsent.drain(..unsent.len() - beyond)))?;
            if self.samples.len() > MAX_SECONDS * self.rate {
                return Err(Error::invalid_file(path, "expected at most 24 hours of audio; cut it into parts"));
            }
        };
        self.samples.extend(&resampling.finish())?;

        let frame_bytes = codec.channels.as_ref().map_or(0, |all| all.count()) as u64
            * u64::from(codec.bits_per_sample.unwrap_or(0) / 8);
        let counted = self.last_granule.filter(|_| codec.codec == CODEC_ID_VORBIS && !has_more);
        let claimed =
            counted.or(track.num_frames).filter(|claimed| claimed.saturating_mul(frame_bytes) < UNKNOWN_LENGTH_BYTES);
        let [claimed, found] = [claimed.unwrap_or(0) as f64, frames as f64].map(|frames| frames / rate as f64);
        if found + SLACK_SECONDS < claimed {
            let cause =
                format!("it is damaged or cut short: its header says {claimed:.1} s, but it holds {found:.1} s");
            return Err(Error::invalid_file(path, cause));
        }
        if decoder.finalize().verify_ok == Some(false) {
            return Err(Error::invalid_file(path, "it is damaged: its samples do not have the checksum in its header"));
        }
        Ok(has_more)
    }
}
