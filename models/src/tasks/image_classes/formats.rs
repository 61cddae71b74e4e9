//! Labels and preprocessing as Tefra and `timm` store them, each with its own defaults.

use serde_json::{Value, json};
use tefra::Result;
use tefra_datasets::{CropRounding, Preprocessing, ResizeFilter, ResizeMode};

use crate::checkpoint::Config;
use crate::families::ResNet;
use crate::tasks::image_processor::{normalization, side_before_crop};
use crate::tasks::labels::numbered_labels;

/// The classes of ILSVRC-2012 in order, one a line, in the words of WordNet (Princeton University).
const IMAGENET_LABELS: &str = include_str!("imagenet-labels.txt");
/// The default comes first. PIL numbers them 3, 2 and 0.
const INTERPOLATIONS: [(&str, ResizeFilter); 3] =
    [("bicubic", ResizeFilter::Bicubic), ("bilinear", ResizeFilter::Bilinear), ("nearest", ResizeFilter::Nearest)];

pub fn read_own(config: &Config) -> Result<(Preprocessing, Vec<String>)> {
    let (preprocessing, labels): (Preprocessing, Vec<_>) =
        (config.required("preprocessing")?, config.required("labels")?);
    config.check_size("labels", labels.len())?;
    config.check_size("preprocessing", preprocessing.shape().into_iter().fold(1, usize::saturating_mul))?;
    Ok((preprocessing, labels))
}

pub fn read_timm(config: &Config) -> Result<(Preprocessing, Vec<String>)> {
    let arguments = config.section("model_args")?;
    if let Some(key) = arguments.values.keys().find(|key| !["in_chans", "num_classes"].contains(&&key[..])) {
        return Err(arguments.unsupported(key, "of `model_args` it has only `in_chans` and `num_classes`"));
    }
    // The oldest checkpoints have these at the top.
    let data = if config.get("pretrained_cfg").is_some() { config.section("pretrained_cfg")? } else { config.clone() };
    let classes = arguments.size("num_classes", config.size("num_classes", data.size("num_classes", 1000)?)?)?;
    let preprocessing = read_timm_preprocessing(&data)?;
    let channels = arguments.size("in_chans", preprocessing.shape()[0])?;
    data.check("input_size", &preprocessing.shape()[0], &(channels..=channels))?;
    Ok((preprocessing, read_timm_labels(config, classes)?))
}

fn read_timm_preprocessing(data: &Config) -> Result<Preprocessing> {
    let shape @ [_, height, width] = data.or("input_size", [3, 224, 224])?;
    shape.iter().try_for_each(|&size| data.check_size("input_size", size))?;
    let kept = data.within("crop_pct", 0.875, 0.01..=1.0)?;
    let resize = match data.choice("crop_mode", &[("center", false), ("squash", true)])? {
        true => data.check("crop_pct", &kept, &(1.0..=1.0)).map(|()| ResizeMode::Stretch)?,
        false if height == width => ResizeMode::ShorterSide(side_before_crop(height, kept)),
        false => return Err(data.unsupported("input_size", "it crops only to squares")),
    };
    let mean = data.or("mean", vec![0.485, 0.456, 0.406])?;
    let normalization = normalization(data, "std", &mean, &data.or("std", vec![0.229, 0.224, 0.225])?)?;
    let interpolation = data.choice("interpolation", &INTERPOLATIONS)?;
    Ok(Preprocessing::new(shape)
        .with_resize(resize)
        .with_interpolation(interpolation)
        .with_normalization(normalization))
}

/// As in `timm`, a thousand classes with no names are ImageNet's.
fn read_timm_labels(config: &Config, classes: usize) -> Result<Vec<String>> {
    let key = if config.get("label_names").is_some() { "label_names" } else { "labels" };
    let labels: Vec<String> = match config.get(key) {
        Some(Value::Object(_)) => numbered_labels(config, key)?,
        Some(_) => config.required(key)?,
        None if classes == 1000 => IMAGENET_LABELS.lines().map(String::from).collect(),
        None => (0..classes).map(|class| class.to_string()).collect(),
    };
    config.check(key, &labels.len(), &(classes..=classes)).map(|()| labels)
}

/// `None` if `timm` has no such model, or no such preprocessing.
pub fn write_timm(resnet: &ResNet, preprocessing: &Preprocessing, labels: &[String]) -> Option<Value> {
    let (architecture, features) = resnet.timm_architecture()?;
    let (interpolation, _) = INTERPOLATIONS.iter().find(|(_, known)| *known == preprocessing.interpolation())?;
    let [channels, height, width] = preprocessing.shape();
    let (crop_mode, kept) = match preprocessing.resize() {
        ResizeMode::Stretch => ("squash", 1.0),
        ResizeMode::ShorterSide(side)
            if height == width && side >= height && preprocessing.crop_rounding() == CropRounding::Even =>
        {
            // The side is found again by a division that rounds down, so the exact ratio may fall just short.
            let ratios = [0.0, 0.5].map(|margin| height as f64 / (side as f64 + margin));
            ("center", ratios.into_iter().find(|&kept| side_before_crop(height, kept) == side)?)
        }
        _ => return None,
    };
    Some(json!({
        "architecture": architecture,
        "num_classes": labels.len(),
        "num_features": features,
        "label_names": labels,
        "model_args": { "in_chans": channels },
        "pretrained_cfg": {
            "input_size": preprocessing.shape(),
            "interpolation": interpolation,
            "crop_mode": crop_mode,
            "crop_pct": kept,
            "mean": preprocessing.normalization().mean(),
            "std": preprocessing.normalization().deviation(),
            "num_classes": labels.len(),
            "classifier": "fc",
        },
    }))
}
