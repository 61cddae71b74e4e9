//! Image files, which the `image` crate decodes. A format is told by its contents, whatever the file is called.

use std::fs::File;
use std::io::{BufRead, BufReader, Cursor, Seek};
use std::path::Path;

use image::metadata::Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
use image::{DynamicImage, ImageDecoder, ImageError, ImageReader};
use tefra::{Error, Result};

use super::Header;
use super::picture::Picture;
use crate::files::read_up_to;

const MAX_FILE_BYTES: usize = 1 << 29;
const MAX_PIXELS: u64 = 1 << 28;

pub fn header(path: &Path) -> Result<Header> {
    let file = File::open(path).map_err(|cause| Error::io(path, cause))?;
    let mut decoder = decoder(Box::new(BufReader::new(file)), path)?;
    let orientation = decoder.orientation().map_err(|cause| undecodable(path, cause))?;
    let ((width, height), colours) = (decoder.dimensions(), decoder.color_type());
    let is_on_its_side = matches!(orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH);
    let size = if is_on_its_side { [width, height] } else { [height, width] };
    Ok(Header { size: size.map(|side| side as usize), has_colour: colours.has_color(), has_alpha: colours.has_alpha() })
}

/// The image upright, in 8 bits, and laid on white where it is transparent.
pub fn decode(path: &Path) -> Result<Picture> {
    let file = File::open(path).and_then(|file| read_up_to(file, MAX_FILE_BYTES + 1));
    let file = file.map_err(|cause| Error::io(path, cause))?;
    if file.len() > MAX_FILE_BYTES {
        return Err(Error::invalid_file(path, "expected an image of at most 512 MiB, but the file is larger"));
    }
    let mut decoder = decoder(Box::new(Cursor::new(&file)), path)?;
    if is_cut_jpeg(&file) {
        return Err(Error::invalid_file(path, "the JPEG file is cut short; get it again, or remove it"));
    }
    let orientation = decoder.orientation().map_err(|cause| undecodable(path, cause))?;
    let mut image = DynamicImage::from_decoder(decoder).map_err(|cause| undecodable(path, cause))?;
    image.apply_orientation(orientation);

    let (height, width) = (image.height() as usize, image.width() as usize);
    let (channels, pixels) = match image.color().has_color() {
        true => (3, image.into_rgba8().into_raw()),
        false => (1, image.into_luma_alpha8().into_raw()),
    };
    let mut bytes = Vec::with_capacity(channels * height * width);
    for channel in 0..channels {
        bytes.extend(pixels.chunks_exact(channels + 1).map(|pixel| on_white(pixel[channel], pixel[channels])));
    }
    Ok(Picture { shape: [channels, height, width], bytes })
}

fn on_white(value: u8, alpha: u8) -> u8 {
    255 - ((u32::from(255 - value) * u32::from(alpha) + 127) / 255) as u8
}

/// Every decoder is compiled again for each type of reader, so there is one.
trait Source: BufRead + Seek {}
impl<T: BufRead + Seek> Source for T {}

fn decoder<'a>(file: Box<dyn Source + 'a>, path: &Path) -> Result<impl ImageDecoder + 'a> {
    let reader = ImageReader::new(file).with_guessed_format().map_err(|cause| Error::io(path, cause))?;
    let decoder = reader.into_decoder().map_err(|cause| undecodable(path, cause))?;
    let (width, height) = decoder.dimensions();
    if !(1..=MAX_PIXELS).contains(&(u64::from(width) * u64::from(height))) {
        let cause = format!("the image is {width} x {height}; expected from 1 to {MAX_PIXELS} pixels");
        return Err(Error::invalid_file(path, cause));
    }
    Ok(decoder)
}

fn undecodable(path: &Path, cause: ImageError) -> Error {
    let advice = match cause {
        ImageError::Unsupported(_) => "expected a PNG, JPEG, WebP, BMP or GIF image; convert this file, or remove it",
        _ => "the image is damaged or cut short; get it again, or remove it",
    };
    Error::invalid_file(path, format_args!("{advice} ({})", cause.to_string().trim()))
}

/// Whether a JPEG file lacks the marker that ends its pixels. The decoder would fill the rest with grey.
fn is_cut_jpeg(file: &[u8]) -> bool {
    const START_OF_SCAN: u8 = 0xda;
    let [0xff, 0xd8, segments @ ..] = file else { return false };
    // A thumbnail in one of the first segments has an end marker of its own.
    let mut rest = segments;
    while let [0xff, marker, high, low, ..] = *rest
        && marker != START_OF_SCAN
    {
        let length = if marker == 0xff { 1 } else { 2 + usize::from(u16::from_be_bytes([high, low])) };
        rest = rest.get(length..).unwrap_or_default();
    }
    !rest.windows(2).rev().any(|pair| pair == [0xff, 0xd9])
}
