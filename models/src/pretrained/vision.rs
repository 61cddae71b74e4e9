//! The folders of ResNets, as `timm` and `transformers` read and write them. Defaults are theirs.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};
use tefra::{Device, Result};
use tefra_datasets::{CropRounding, Interpolation, Normalization, Preprocessing, Resize};

use super::files::Files;
use super::names::Layout;
use super::settings::{MOST_LAYERS, Settings};
use super::{Inputs, Pretrained};
use crate::resnet::EXPANSION;
use crate::{ResNet, ResNetConfig, Stem};

const PREPROCESSOR_CONFIG: &str = "preprocessor_config.json";
/// The classes of ILSVRC-2012 in order, one a line, in the words of WordNet (Princeton University).
const IMAGENET_LABELS: &str = include_str!("imagenet-labels.txt");
const WIDEST_LAYER: usize = 1 << 20;

/// `timm`'s names for the plain ResNets, with the depths of their stages and whether their blocks are bottlenecks.
const TIMM_ARCHITECTURES: [(&str, ([usize; 4], bool)); 7] = [
    ("resnet18", ([2, 2, 2, 2], false)),
    ("resnet26", ([2, 2, 2, 2], true)),
    ("resnet34", ([3, 4, 6, 3], false)),
    ("resnet50", ([3, 4, 6, 3], true)),
    ("resnet101", ([3, 4, 23, 3], true)),
    ("resnet152", ([3, 8, 36, 3], true)),
    ("resnet200", ([3, 24, 36, 3], true)),
];
/// The default comes first. PIL numbers them 3, 2 and 0.
const INTERPOLATIONS: [(&str, Interpolation); 3] =
    [("bicubic", Interpolation::Bicubic), ("bilinear", Interpolation::Bilinear), ("nearest", Interpolation::Nearest)];

pub fn open_timm(config: &Settings, files: &Files, device: &Device) -> Result<Pretrained> {
    let (depths, bottleneck) = config.choice("architecture", &TIMM_ARCHITECTURES)?;
    let arguments = config.section("model_args")?;
    if let Some(key) = arguments.values.keys().find(|key| !["in_chans", "num_classes"].contains(&&key[..])) {
        return Err(arguments.unsupported(key, "of `model_args` it has only `in_chans` and `num_classes`"));
    }
    config.only("global_pool", "avg")?;
    // The oldest checkpoints have these at the top.
    let data = if config.get("pretrained_cfg").is_some() { config.section("pretrained_cfg")? } else { config.clone() };
    let classes = arguments.size("num_classes", config.size("num_classes", data.size("num_classes", 1000)?)?)?;
    let preprocessing = read_timm_preprocessing(&data)?;
    let channels = arguments.size("in_chans", preprocessing.shape()[0])?;
    data.check("input_size", &preprocessing.shape()[0], &(channels..=channels))?;

    let sizes = ResNetConfig::standard(depths, bottleneck, classes).channels(channels);
    let inputs = Inputs::Images(preprocessing, read_timm_labels(config, classes)?);
    Pretrained::new(ResNet::new(&sizes, device).into(), inputs, Layout::Timm).loading(files.tensors(device)?, files)
}

fn read_timm_preprocessing(data: &Settings) -> Result<Preprocessing> {
    let shape @ [_, height, width] = data.or("input_size", [3, 224, 224])?;
    shape.iter().try_for_each(|&size| data.check_size("input_size", size))?;
    let kept = data.within("crop_pct", 0.875, 0.01..=1.0)?;
    let resize = match data.choice("crop_mode", &[("center", false), ("squash", true)])? {
        true => data.check("crop_pct", &kept, &(1.0..=1.0)).map(|()| Resize::Stretch)?,
        false if height == width => Resize::ShorterSide(side_before_crop(height, kept)),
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

fn normalization(settings: &Settings, key: &str, mean: &[f32], deviation: &[f32]) -> Result<Normalization> {
    Normalization::new(mean, deviation).map_err(|error| settings.wrong(key, format_args!("cannot be used: {error}")))
}

/// As in `timm`, a thousand classes with no names are ImageNet's.
fn read_timm_labels(config: &Settings, classes: usize) -> Result<Vec<String>> {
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
fn numbered_labels(config: &Settings, key: &str) -> Result<Vec<String>> {
    let mut labels: BTreeMap<String, String> = config.required(key)?;
    config.check_size(key, labels.len())?;
    let missing = |class| config.wrong(key, format_args!("has no label for class {class}"));
    (0..labels.len()).map(|class| labels.remove(&class.to_string()).ok_or_else(|| missing(class))).collect()
}

/// `None` if `timm` has no such model, or no such preprocessing.
pub fn write_timm(sizes: &ResNetConfig, preprocessing: &Preprocessing, labels: &[String]) -> Option<Value> {
    let standard =
        |&(depths, bottleneck)| ResNetConfig::standard(depths, bottleneck, sizes.classes).channels(sizes.channels);
    let (architecture, _) = TIMM_ARCHITECTURES.iter().find(|(_, blocks)| standard(blocks) == *sizes)?;
    let (interpolation, _) = INTERPOLATIONS.iter().find(|(_, known)| *known == preprocessing.interpolation())?;
    let [_, height, width] = preprocessing.shape();
    let (crop_mode, kept) = match preprocessing.resize() {
        Resize::Stretch => ("squash", 1.0),
        Resize::ShorterSide(side)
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
        "num_classes": sizes.classes,
        "num_features": sizes.widths[3],
        "label_names": labels,
        "model_args": { "in_chans": sizes.channels },
        "pretrained_cfg": {
            "input_size": preprocessing.shape(),
            "interpolation": interpolation,
            "crop_mode": crop_mode,
            "crop_pct": kept,
            "mean": preprocessing.normalization().mean(),
            "std": preprocessing.normalization().deviation(),
            "num_classes": sizes.classes,
            "classifier": "fc",
        },
    }))
}

pub fn open_transformers(config: &Settings, files: &Files, device: &Device) -> Result<Pretrained> {
    config.only("architectures", ["ResNetForImageClassification"])?;
    config.only("problem_type", "single_label_classification")?;
    config.only("hidden_act", "relu")?;
    config.only("downsample_in_first_stage", false)?;
    config.only("downsample_in_bottleneck", false)?;
    let labels = match config.get("id2label") {
        Some(_) => numbered_labels(config, "id2label")?,
        None => (0..config.size("num_labels", 2)?).map(|class| format!("LABEL_{class}")).collect(),
    };
    let sizes = read_sizes(config, labels.len())?;
    let preprocessing = read_preprocessor(&Settings::read(&files.require(PREPROCESSOR_CONFIG)?)?, sizes.channels)?;
    let inputs = Inputs::Images(preprocessing, labels);
    let model = Pretrained::new(ResNet::new(&sizes, device).into(), inputs, Layout::TransformersResNet);
    model.loading(files.tensors(device)?, files)?.keeping(config, files, &[PREPROCESSOR_CONFIG])
}

/// The sizes under the names of `transformers`, which Tefra's own folders use too.
pub fn read_sizes(config: &Settings, classes: usize) -> Result<ResNetConfig> {
    let (depths, widths) = (config.or("depths", [3, 4, 6, 3])?, config.or("hidden_sizes", [256, 512, 1024, 2048])?);
    depths.iter().try_for_each(|depth| config.check("depths", depth, &(1..=MOST_LAYERS)))?;
    widths.iter().try_for_each(|width| config.check("hidden_sizes", width, &(EXPANSION..=WIDEST_LAYER)))?;
    Ok(ResNetConfig {
        stem: config.choice("stem", &[("imagenet", Stem::ImageNet), ("small", Stem::Small)])?,
        channels: config.size("num_channels", 3)?,
        stem_width: config.within("embedding_size", 64, 1..=WIDEST_LAYER)?,
        bottleneck: config.choice("layer_type", &[("bottleneck", true), ("basic", false)])?,
        depths,
        widths,
        classes,
    })
}

pub fn write_sizes(sizes: &ResNetConfig) -> Value {
    json!({
        "stem": if sizes.stem == Stem::Small { "small" } else { "imagenet" },
        "num_channels": sizes.channels,
        "embedding_size": sizes.stem_width,
        "layer_type": if sizes.bottleneck { "bottleneck" } else { "basic" },
        "depths": sizes.depths,
        "hidden_sizes": sizes.widths,
    })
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

fn read_preprocessor(settings: &Settings, channels: usize) -> Result<Preprocessing> {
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
        if side < STRETCHED_SIDE { Resize::ShorterSide(side_before_crop(side, kept)) } else { Resize::Stretch };
    let interpolation = match settings.or("resample", 3)? {
        0 => Interpolation::Nearest,
        2 => Interpolation::Bilinear,
        3 => Interpolation::Bicubic,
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
