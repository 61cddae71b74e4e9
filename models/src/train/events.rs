//! TensorBoard's event files: `Event` protocol buffers in TFRecord frames.

use std::time::SystemTime;

use tefra_datasets::internal::Png;

/// The keys of the fields that are used: a field's number times eight, plus its wire type.
const EVENT_WALL_TIME: u8 = 1 << 3 | 1;
const EVENT_STEP: u8 = 2 << 3;
const EVENT_FILE_VERSION: u8 = 3 << 3 | 2;
const EVENT_SUMMARY: u8 = 5 << 3 | 2;
const SUMMARY_VALUE: u8 = 1 << 3 | 2;
const VALUE_TAG: u8 = 1 << 3 | 2;
const VALUE_SCALAR: u8 = 2 << 3 | 5;
const VALUE_IMAGE: u8 = 4 << 3 | 2;
/// `colorspace`, which is the number of channels, `height` and `width`.
const IMAGE_SHAPE: [u8; 3] = [3 << 3, 1 << 3, 2 << 3];
const IMAGE_FILE: u8 = 4 << 3 | 2;

/// Seconds since 1970.
pub fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

/// One record of a file.
pub struct Record<'a> {
    /// All of it, in its frame.
    pub bytes: &'a [u8],
    pub time: f64,
    /// The header has none.
    pub step: Option<usize>,
}

/// The records of a file, as far as they are whole and have a time.
pub fn records(mut file: &[u8]) -> impl Iterator<Item = Record<'_>> {
    std::iter::from_fn(move || {
        let (length, rest) = file.split_first_chunk()?;
        let (event, rest) = rest.get(4..)?.split_at_checked(u64::from_le_bytes(*length).try_into().ok()?)?;
        let bytes;
        (bytes, file) = file.split_at(file.len() - rest.get(4..)?.len());
        let (time, fields) = event.strip_prefix(&[EVENT_WALL_TIME])?.split_first_chunk()?;
        Some(Record {
            bytes,
            time: f64::from_le_bytes(*time),
            step: fields.strip_prefix(&[EVENT_STEP]).map(read_varint),
        })
    })
}

/// The record that a file starts with.
pub fn header(time: f64) -> Vec<u8> {
    record(time, &field(EVENT_FILE_VERSION, b"brain.Event:2"))
}

/// The record of one scalar.
pub fn scalar(time: f64, step: usize, tag: &str, value: f32) -> Vec<u8> {
    summary(time, step, tag, &[&[VALUE_SCALAR][..], &value.to_le_bytes()].concat())
}

/// The record of one image.
pub fn image(time: f64, step: usize, tag: &str, png: &Png) -> Vec<u8> {
    let sizes = IMAGE_SHAPE.into_iter().zip(png.shape).flat_map(|(key, size)| [vec![key], varint(size)].concat());
    let image = Vec::from_iter(sizes.chain(field(IMAGE_FILE, &png.bytes)));
    summary(time, step, tag, &field(VALUE_IMAGE, &image))
}

fn summary(time: f64, step: usize, tag: &str, content: &[u8]) -> Vec<u8> {
    let value = [&field(VALUE_TAG, tag.as_bytes()), content].concat();
    record(time, &[vec![EVENT_STEP], varint(step), field(EVENT_SUMMARY, &field(SUMMARY_VALUE, &value))].concat())
}

fn field(key: u8, content: &[u8]) -> Vec<u8> {
    [&[key][..], &varint(content.len()), content].concat()
}

fn varint(mut number: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
    bytes
}

fn read_varint(bytes: &[u8]) -> usize {
    let length = bytes.iter().position(|&byte| byte < 0x80).map_or(bytes.len(), |last| last + 1);
    bytes[..length].iter().rfold(0, |number, &byte| number << 7 | usize::from(byte & 0x7f))
}

fn record(time: f64, fields: &[u8]) -> Vec<u8> {
    let event = &[&[EVENT_WALL_TIME][..], &time.to_le_bytes(), fields].concat()[..];
    let checksum = |bytes| crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
    let length = (event.len() as u64).to_le_bytes();
    [&length[..], &checksum(&length), event, &checksum(event)].concat()
}

fn crc32c(bytes: &[u8]) -> u32 {
    let shift = |crc: u32, _| if crc & 1 == 1 { (crc >> 1) ^ 0x82f6_3b78 } else { crc >> 1 };
    !bytes.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), shift))
}
