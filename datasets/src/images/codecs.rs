//! Image files, which the `image` crate decodes. A format is told by its contents, whatever the file is called.

use std::fs::File;
use std::io::{BufRead, BufReader, Cursor, Seek};
use std::path::Path;

use image::metadata::Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
use image::{ColorType, DynamicImage, ImageDecoder, ImageError, ImageReader};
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
    let (has_colour, has_alpha) = (colours.has_color(), colours.has_alpha());
    Ok(Header { size: size.map(|side| side as usize), has_colour, has_alpha, is_16_bit: is_16_bit(colours) })
}

fn is_16_bit(colours: ColorType) -> bool {
    colours.bytes_per_pixel() > colours.channel_count()
}

/// The image upright, and laid on white where it is transparent.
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
    let channels = if image.color().has_color() { 3 } else { 1 };
    let (samples, white) = match (channels, is_16_bit(image.color())) {
        (3, false) => (on_white(&image.into_rgba8().into_raw(), 3, u8::MAX), u8::MAX.into()),
        (_, false) => (on_white(&image.into_luma_alpha8().into_raw(), 1, u8::MAX), u8::MAX.into()),
        (3, true) => (on_white(&image.into_rgba16().into_raw(), 3, u16::MAX), u16::MAX),
        (_, true) => (on_white(&image.into_luma_alpha16().into_raw(), 1, u16::MAX), u16::MAX),
    };
    Ok(Picture { shape: [channels, height, width], samples, white })
}

/// The planes of pixels that each have these channels and then an alpha.
fn on_white<S: Copy + Into<u32>>(pixels: &[S], channels: usize, white: S) -> Vec<u16> {
    let white = white.into();
    let blend = |value: u32, alpha: u32| match alpha == white {
        true => value as u16,
        false => (white - ((white - value) * alpha + white / 2) / white) as u16,
    };
    let mut samples = Vec::with_capacity(pixels.len());
    for channel in 0..channels {
        let each = pixels.chunks_exact(channels + 1);
        samples.extend(each.map(|pixel| blend(pixel[channel].into(), pixel[channels].into())));
    }
    samples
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
