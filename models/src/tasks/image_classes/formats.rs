//! Labels and preprocessing as Tefra, `timm` and `transformers` store them, each with its own defaults.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};
use tefra::Result;
use tefra_datasets::{CropRounding, Normalization, Preprocessing, ResizeFilter, ResizeMode};

use crate::checkpoint::{Checkpoint, Config};
use crate::families::ResNet;

pub const PREPROCESSOR_CONFIG: &str = "preprocessor_config.json";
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

fn side_before_crop(side: usize, kept: f64) -> usize {
    (side as f64 / kept) as usize
}

fn normalization(settings: &Config, key: &str, mean: &[f32], deviation: &[f32]) -> Result<Normalization> {
    Normalization::new(mean, deviation).map_err(|error| settings.wrong(key, format_args!("cannot be used: {error}")))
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

/// Labels from an object whose keys are the classes' numbers.
fn numbered_labels(config: &Config, key: &str) -> Result<Vec<String>> {
    let mut labels: BTreeMap<String, String> = config.required(key)?;
    config.check_size(key, labels.len())?;
    let missing = |class| config.wrong(key, format_args!("has no label for class {class}"));
    (0..labels.len()).map(|class| labels.remove(&class.to_string()).ok_or_else(|| missing(class))).collect()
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

pub fn read_transformers(checkpoint: &Checkpoint<'_>) -> Result<(Preprocessing, Vec<String>)> {
    let config = checkpoint.config;
    config.only("problem_type", "single_label_classification")?;
    let labels = match config.get("id2label") {
        Some(_) => numbered_labels(config, "id2label")?,
        None => (0..config.size("num_labels", 2)?).map(|class| format!("LABEL_{class}")).collect(),
    };
    let preprocessor = Config::read(&checkpoint.require(PREPROCESSOR_CONFIG)?)?;
    Ok((read_preprocessor(&preprocessor, config.size("num_channels", 3)?)?, labels))
}

/// What can have changed since such a model was opened.
pub fn write_transformers(labels: &[String]) -> Value {
    let numbered = || labels.iter().enumerate();
    json!({
        "num_labels": labels.len(),
        "id2label": numbered().map(|(class, label)| (class.to_string(), json!(label))).collect::<Map<_, _>>(),
        "label2id": numbered().map(|(class, label)| (label.clone(), json!(class))).collect::<Map<_, _>>(),
    })
}

/// ConvNeXt's processor, which `transformers` uses for ResNets: it crops below this side, and stretches from it on.
const STRETCHED_SIDE: usize = 384;

fn read_preprocessor(settings: &Config, channels: usize) -> Result<Preprocessing> {
    let processors = ["ConvNextImageProcessor", "ConvNextImageProcessorFast", "ConvNextFeatureExtractor"];
    for key in ["image_processor_type", "feature_extractor_type"] {
        settings.choice(key, &processors.map(|name| (name, ())))?;
    }
    settings.only("do_resize", true)?;
    settings.only("do_rescale", true)?;
    settings.only("rescale_factor", 1.0 / 255.0)?;
    settings.only("do_center_crop", false)?;
    settings.only("do_pad", false)?;
    settings.only("auto_map", Value::Null)?;
    let side = match settings.get("size") {
        Some(Value::Object(size)) if size.contains_key("shortest_edge") => {
            settings.section("size")?.size("shortest_edge", 0)?
        }
        Some(Value::Object(_)) => return Err(settings.unsupported("size", "it has only `shortest_edge`")),
        _ => settings.size("size", STRETCHED_SIDE)?,
    };
    let kept = settings.within("crop_pct", 0.875, 0.01..=1.0)?;
    let resize =
        if side < STRETCHED_SIDE { ResizeMode::ShorterSide(side_before_crop(side, kept)) } else { ResizeMode::Stretch };
    let interpolation = match settings.or("resample", 3)? {
        0 => ResizeFilter::Nearest,
        2 => ResizeFilter::Bilinear,
        3 => ResizeFilter::Bicubic,
        _ => return Err(settings.unsupported("resample", "it has 0 (nearest), 2 (bilinear) and 3 (bicubic)")),
    };
    let (mean, deviation) = match settings.or("do_normalize", true)? {
        true => (settings.or("image_mean", vec![0.5; channels])?, settings.or("image_std", vec![0.5; channels])?),
        false => (vec![0.0; channels], vec![1.0; channels]),
    };
    let normalization = normalization(settings, "image_std", &mean, &deviation)?;
    let preprocessing =
        Preprocessing::new([channels, side, side]).with_resize(resize).with_crop_rounding(CropRounding::Down);
    Ok(preprocessing.with_interpolation(interpolation).with_normalization(normalization))
}
