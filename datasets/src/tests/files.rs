use std::io::Cursor;

use image::{DynamicImage, GrayImage, ImageEncoder, ImageFormat, Luma, RgbImage, RgbaImage};

use super::{Scratch, assert_error, device, mutations};
use crate::{Normalization, Preprocessing, ResizeFilter, ResizeMode};

pub fn encoded(image: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    image.into().write_to(&mut file, format).unwrap();
    file.into_inner()
}

/// Seven pixels wide and five high.
fn noise() -> DynamicImage {
    GrayImage::from_fn(7, 5, |x, y| Luma([((y * 7 + x).pow(2) * 37 + 11) as u8])).into()
}

fn load(file: &[u8], preprocessing: &Preprocessing) -> tefra::Result<Vec<u8>> {
    let pixels = preprocessing.load(&[Scratch::new().write("a.png", file)], &device())?.to_vec::<f32>()?;
    Ok(pixels.iter().map(|pixel| (pixel * 255.0).round() as u8).collect())
}

/// Pillow resized the width and then the height. Left to choose, it may take the other order, which rounds differently.
#[test]
fn resizing_gives_the_bytes_that_pillow_does() {
    use ResizeFilter::{Bicubic, Bilinear, Nearest};
    let cases: [(_, &[u8]); 6] = [
        (Nearest, &[75, 127, 219, 255, 75, 191]),
        (Nearest, &[32, 75, 75, 192, 127, 136, 219, 219, 120, 200, 255, 255, 128, 75, 96, 191, 191, 104]),
        (Bilinear, &[85, 134, 145, 144, 126, 118]),
        (Bilinear, &[47, 76, 111, 136, 131, 138, 153, 151, 124, 134, 171, 138, 93, 160, 113, 120, 127, 108]),
        (Bicubic, &[79, 138, 147, 149, 122, 118]),
        (Bicubic, &[41, 68, 112, 141, 128, 140, 160, 154, 124, 135, 185, 138, 77, 165, 109, 116, 127, 107]),
    ];
    let file = encoded(noise(), ImageFormat::Png);
    for (interpolation, expected) in cases {
        let preprocessing = Preprocessing::new([1, 2, expected.len() / 2]).with_interpolation(interpolation);
        assert_eq!(load(&file, &preprocessing).unwrap(), expected);
    }
    let cropping = Preprocessing::new([1, 2, 2]).with_resize(ResizeMode::ShorterSide(3)).with_interpolation(Bicubic);
    assert_eq!(load(&file, &cropping).unwrap(), [135, 127, 116, 166]);
}

#[test]
fn depth_channels_and_format_do_not_change_an_image() {
    let image = noise();
    let files = [
        encoded(image.to_luma16(), ImageFormat::Png),
        encoded(image.to_luma_alpha8(), ImageFormat::Png),
        encoded(image.to_rgb8(), ImageFormat::Png),
        encoded(image.to_rgba16(), ImageFormat::Png),
        encoded(image.to_rgb8(), ImageFormat::Bmp),
        encoded(image.to_rgb8(), ImageFormat::WebP),
        encoded(image.to_rgba8(), ImageFormat::Gif),
    ];
    for (file, channels) in files.iter().flat_map(|file| [(file, 1), (file, 3)]) {
        assert_eq!(load(file, &Preprocessing::new([channels, 5, 7])).unwrap(), image.as_bytes().repeat(channels));
    }
}

#[test]
fn colour_becomes_luma_and_transparency_white() {
    let orange = encoded(RgbImage::from_raw(1, 1, vec![200, 100, 50]).unwrap(), ImageFormat::Png);
    assert_eq!(load(&orange, &Preprocessing::new([1, 1, 1])).unwrap(), [124]);
    let faint = encoded(RgbaImage::from_raw(2, 1, vec![0, 0, 0, 0, 0, 255, 55, 51]).unwrap(), ImageFormat::Png);
    assert_eq!(load(&faint, &Preprocessing::new([3, 1, 2])).unwrap(), [255, 204, 255, 255, 255, 215]);
}

#[test]
fn a_photograph_is_turned_as_its_exif_data_says() {
    let mut file = Vec::new();
    let mut encoder = image::codecs::jpeg::JpegEncoder::new_with_quality(&mut file, 100);
    // One entry: the orientation is 6, a quarter turn clockwise.
    encoder.set_exif_metadata(b"MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0".into()).unwrap();
    noise().rotate270().write_with_encoder(encoder).unwrap();
    let pixels = load(&file, &Preprocessing::new([1, 5, 7])).unwrap();
    assert!(pixels.iter().zip(noise().as_bytes()).all(|(a, &b)| a.abs_diff(b) <= 2), "{pixels:?}");
}

#[test]
fn a_damaged_image_is_named() {
    let preprocessing = Preprocessing::new([1, 5, 7]);
    for format in [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::Bmp, ImageFormat::WebP] {
        let file = encoded(noise(), format);
        for length in [0, 3, file.len() / 2, file.len() - 24] {
            assert_error(load(&file[..length], &preprocessing), &["a.png: "]);
        }
    }
    for file in mutations(&encoded(noise(), ImageFormat::Png), b"\0\x01\xff", 50) {
        match load(&file, &preprocessing) {
            Ok(pixels) => assert_eq!(pixels, noise().as_bytes()),
            error => assert_error(error, &["a.png: "]),
        }
    }
    let mut vast = encoded(noise(), ImageFormat::Bmp);
    vast[18..26].copy_from_slice(&[60_000_u32.to_le_bytes(); 2].concat());
    assert_error(load(&vast, &preprocessing), &["60000 x 60000"]);
}

#[test]
fn preprocessing_is_saved_and_checked() {
    let normalization = Normalization::new(&[0.1], &[0.3]).unwrap();
    let preprocessing =
        Preprocessing::new([1, 4, 4]).with_resize(ResizeMode::ShorterSide(5)).with_normalization(normalization);
    let saved = serde_json::to_string(&preprocessing).unwrap();
    assert_eq!(serde_json::from_str::<Preprocessing>(&saved).unwrap(), preprocessing);
    assert!(serde_json::from_str::<Preprocessing>(&saved.replace("0.3", "0")).is_err());
    let file = encoded(noise(), ImageFormat::Png);
    for (from, to, cause) in [(":5", ":3", "shorter side"), ("[1,", "[2,", "1 or 3"), ("[1,", "[3,", "normalization")] {
        assert_error(load(&file, &serde_json::from_str(&saved.replace(from, to)).unwrap()), &[cause]);
    }
}
