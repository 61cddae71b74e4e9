//! The image processors of `transformers`, from `preprocessor_config.json`. Each has its own defaults.

use serde_json::Value;
use tefra::Result;
use tefra_datasets::{CropRounding, Normalization, Preprocessing, ResizeFilter, ResizeMode};

use crate::checkpoint::{Checkpoint, Config};

pub const PREPROCESSOR_CONFIG: &str = "preprocessor_config.json";
/// ConvNeXt's processor crops below this side, and stretches from it on.
const STRETCHED_SIDE: usize = 384;
const CLIP_MEAN_AND_STD: [[f32; 3]; 2] =
    [[0.481_454_66, 0.457_827_5, 0.408_210_73], [0.268_629_54, 0.261_302_6, 0.275_777_1]];

#[derive(Clone, Copy, PartialEq)]
enum Processor {
    ConvNext,
    Vit,
    Bit,
}

const PROCESSORS: [(&str, Processor); 8] = [
    ("ConvNextImageProcessor", Processor::ConvNext),
    ("ConvNextImageProcessorFast", Processor::ConvNext),
    ("ConvNextFeatureExtractor", Processor::ConvNext),
    ("ViTImageProcessor", Processor::Vit),
    ("ViTImageProcessorFast", Processor::Vit),
    ("ViTFeatureExtractor", Processor::Vit),
    ("BitImageProcessor", Processor::Bit),
    ("BitImageProcessorFast", Processor::Bit),
];

pub fn read_preprocessor(checkpoint: &Checkpoint<'_>) -> Result<Preprocessing> {
    let (config, settings) = (checkpoint.config, &Config::read(&checkpoint.require(PREPROCESSOR_CONFIG)?)?);
    let named = ["image_processor_type", "feature_extractor_type"].into_iter().find(|key| settings.get(key).is_some());
    let processor = match (named, config.model_type()?) {
        (Some(key), _) => settings.choice(key, &PROCESSORS)?,
        (None, "vit") => Processor::Vit,
        (None, "dinov2") => Processor::Bit,
        (None, _) => Processor::ConvNext,
    };
    settings.only("do_resize", true)?;
    settings.only("do_rescale", true)?;
    settings.only("rescale_factor", 1.0 / 255.0)?;
    settings.only("do_center_crop", processor == Processor::Bit)?;
    settings.only("do_pad", false)?;
    settings.only("auto_map", Value::Null)?;
    let ([height, width], resize) = match processor {
        Processor::Vit => (height_and_width(settings, "size")?, ResizeMode::Stretch),
        Processor::Bit => {
            (height_and_width(settings, "crop_size")?, ResizeMode::ShorterSide(shortest_edge(settings, 224)?))
        }
        Processor::ConvNext => {
            let (side, kept) =
                (shortest_edge(settings, STRETCHED_SIDE)?, settings.within("crop_pct", 0.875, 0.01..=1.0)?);
            let cropped = ResizeMode::ShorterSide(side_before_crop(side, kept));
            ([side; 2], if side < STRETCHED_SIDE { cropped } else { ResizeMode::Stretch })
        }
    };
    let interpolation = match settings.or("resample", if processor == Processor::Vit { 2 } else { 3 })? {
        0 => ResizeFilter::Nearest,
        2 => ResizeFilter::Bilinear,
        3 => ResizeFilter::Bicubic,
        _ => return Err(settings.unsupported("resample", "it has 0 (nearest), 2 (bilinear) and 3 (bicubic)")),
    };
    let channels = config.size("num_channels", 3)?;
    let usual =
        |at: usize| if processor == Processor::Bit { CLIP_MEAN_AND_STD[at].into() } else { vec![0.5; channels] };
    let (mean, deviation) = match settings.or("do_normalize", true)? {
        true => (settings.or("image_mean", usual(0))?, settings.or("image_std", usual(1))?),
        false => (vec![0.0; channels], vec![1.0; channels]),
    };
    let normalization = normalization(settings, "image_std", &mean, &deviation)?;
    let preprocessing =
        Preprocessing::new([channels, height, width]).with_resize(resize).with_crop_rounding(CropRounding::Down);
    Ok(preprocessing.with_interpolation(interpolation).with_normalization(normalization))
}

fn shortest_edge(settings: &Config, default: usize) -> Result<usize> {
    match settings.get("size") {
        Some(Value::Object(size)) if size.contains_key("shortest_edge") => {
            settings.section("size")?.size("shortest_edge", 0)
        }
        Some(Value::Object(_)) => Err(settings.unsupported("size", "it has only `shortest_edge`")),
        _ => settings.size("size", default),
    }
}

fn height_and_width(settings: &Config, key: &str) -> Result<[usize; 2]> {
    match settings.get(key) {
        Some(Value::Object(size)) if size.contains_key("height") => {
            settings.section(key).and_then(|size| Ok([size.size("height", 0)?, size.size("width", 0)?]))
        }
        Some(Value::Object(_)) => Err(settings.unsupported(key, "it has only `height` and `width`")),
        _ => settings.size(key, 224).map(|side| [side; 2]),
    }
}

pub fn side_before_crop(side: usize, kept: f64) -> usize {
    (side as f64 / kept) as usize
}

pub fn normalization(settings: &Config, key: &str, mean: &[f32], deviation: &[f32]) -> Result<Normalization> {
    Normalization::new(mean, deviation).map_err(|error| settings.wrong(key, format_args!("cannot be used: {error}")))
}
