//! Tensors as pictures, as in `torchvision.utils`.

use std::io;
use std::path::Path;

use png::{ColorType, Encoder};
use tefra::{DType, Error, ErrorKind, Result, Tensor};

use crate::messages::invalid;

/// The pixels between the images of a grid, and around them.
const GAP: usize = 2;
/// The images in a row, where a batch is saved as it is.
const COLUMNS: usize = 8;

/// Lays images `[batch, channels, height, width]` out in rows of `columns`, as one image `[channels, height, width]` with
/// two black pixels between and around them.
///
/// # Panics
/// If the tensor is not a batch of at least one image, or `columns` is 0.
#[track_caller]
pub fn make_grid(images: &Tensor, columns: usize) -> Tensor {
    let &[count @ 1..=usize::MAX, channels, height, width] = images.shape() else {
        panic!("make_grid: expected [batch, channels, height, width] with at least one image, but got {images:?}")
    };
    assert!(columns > 0, "make_grid: expected at least one column");
    let (rows, columns) = (count.div_ceil(columns), columns.min(count));
    let (height, width) = (height + GAP, width + GAP);
    let cells = images.pad([GAP, 0, GAP, 0, 0, 0, 0, rows * columns - count]);
    let tiled = cells.reshape([rows, columns, channels, height, width]).permute([2, 0, 3, 1, 4]);
    tiled.reshape([channels, rows * height, columns * width]).pad([0, GAP, 0, GAP])
}

/// Writes a tensor as a PNG file, in a folder that is made if need be. It waits for the device.
///
/// The tensor is `[height, width]`, or `[channels, height, width]` with 1, 3 or 4 channels. A batch of the latter is saved as
/// a [grid](make_grid) of eight columns. Black is 0, and white is 255 for `u8` and 1 for floats and bools. Floats beyond
/// those saturate, and a NaN is an error.
///
/// ```
/// # use tefra::prelude::*;
/// # let folder = tempfile::tempdir().unwrap();
/// let data = tefra_datasets::FashionMnist::mini().test;
/// let (images, _) = data.all(&Device::cpu()?)?;
/// let pixels = data.normalization().denormalize(&images.i(..32));
/// tefra_datasets::save_image(&pixels, folder.path().join("clothes.png"))?;
/// # Ok::<(), tefra::Error>(())
/// ```
///
/// # Panics
/// For any other shape or dtype.
#[track_caller]
pub fn save_image(image: &Tensor, path: impl AsRef<Path>) -> Result<()> {
    let path = path.as_ref();
    if path.extension().is_some_and(|extension| !extension.eq_ignore_ascii_case("png")) {
        let message = format!("{}: images are saved as PNG; end the name in .png", path.display());
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    crate::files::replace_file(path, &Png::of("save_image", image)?.bytes)
}

/// An encoded image.
pub struct Png {
    /// Its channels, height and width.
    pub shape: [usize; 3],
    /// The contents of its file.
    pub bytes: Vec<u8>,
}

impl Png {
    /// Encodes what [`save_image`] takes, on behalf of a public function.
    #[track_caller]
    pub fn of(caller: &str, tensor: &Tensor) -> Result<Self> {
        assert!(tensor.numel() > 0, "{caller}: expected at least one pixel, but got {tensor:?}");
        let image = match *tensor.shape() {
            [_, _] => tensor.detach().unsqueeze(0),
            [1 | 3 | 4, _, _] => tensor.detach(),
            [1, 1 | 3 | 4, _, _] => tensor.detach().squeeze(0),
            [_, 1 | 3 | 4, _, _] => make_grid(&tensor.detach(), COLUMNS),
            _ => panic!(
                "{caller}: expected [height, width], [channels, height, width] with 1, 3 or 4 channels, or a batch of \
                 those, but got {tensor:?}; use permute if the channels come last, and unsqueeze(1) if a batch has none"
            ),
        };
        let samples = bytes_of(caller, &image.permute([1, 2, 0]))?;
        let shape = image.dims();
        let bytes = encode(shape, &samples).map_err(|cause| invalid(format_args!("{caller}: {tensor:?}: {cause}")))?;
        Ok(Self { shape, bytes })
    }
}

#[track_caller]
fn bytes_of(caller: &str, pixels: &Tensor) -> Result<Vec<u8>> {
    let dtype = pixels.dtype();
    if dtype == DType::U8 {
        return pixels.to_vec();
    }
    assert!(!dtype.is_integer(), "{caller}: expected floats from 0 to 1, bools or u8, but the image is {dtype}");
    let floats: Vec<f32> = pixels.to_dtype(DType::F32).to_vec()?;
    match floats.iter().filter(|float| float.is_nan()).count() {
        0 => Ok(floats.iter().map(|float| (float * 255.0 + 0.5) as u8).collect()),
        count => Err(invalid(format_args!("{caller}: the image is NaN in {count} of its {} values", floats.len()))),
    }
}

fn encode([channels, height, width]: [usize; 3], samples: &[u8]) -> io::Result<Vec<u8>> {
    let side = |pixels| u32::try_from(pixels).map_err(io::Error::other);
    let mut file = Vec::new();
    let mut encoder = Encoder::new(&mut file, side(width)?, side(height)?);
    encoder.set_color(match channels {
        1 => ColorType::Grayscale,
        3 => ColorType::Rgb,
        _ => ColorType::Rgba,
    });
    let mut writer = encoder.write_header()?;
    writer.write_image_data(samples)?;
    writer.finish()?;
    Ok(file)
}
