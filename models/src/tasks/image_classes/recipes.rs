//! The recipes for images: `mlp`, `cnn` and `resnet18`.

use std::sync::Arc;

use tefra::Result;
use tefra::options::CrossEntropy;
use tefra::prelude::*;
use tefra_datasets::{Augmentation, CropRounding, DataKind, ImageOptions, Images, Loader, Splits};

use super::{ImageClasses, preprocessing_of, test_set};
use crate::error::invalid;
use crate::families::{Cnn, Mlp, Network, ResNet, ResNetConfig, Stem};
use crate::pretrained::Pretrained;
use crate::tasks::fine_tuning::{add_adapters, new_head_note, transformer_rate};
use crate::tasks::supervised::one_cycle_adamw;
use crate::train::{FINE_TUNE, Metric, Preset, RecipeRun, RecipeSetup, Training, split_sizes};

/// Larger images get the stem that shrinks them fourfold.
const LARGEST_SMALL_IMAGE: usize = 64;
/// The fewest steps between two validations of `resnet18`.
const VALIDATION_GAP: usize = 100;
/// The fewest steps of a fine-tuning, by default: five epochs of a small folder are too few to train a new head.
const FINE_TUNING_STEPS: usize = 60;

pub const RECIPES: [Preset; 3] = [
    Preset { name: "mlp", data: DataKind::Images, options: &["image_size"], start: |setup| start(setup, mlp, false) },
    Preset { name: "cnn", data: DataKind::Images, options: &["image_size"], start: |setup| start(setup, cnn, false) },
    Preset {
        name: "resnet18",
        data: DataKind::Images,
        options: &["image_size", "no_augment"],
        start: |setup| start(setup, resnet18, true),
    },
];

pub const FINE_TUNING: Preset =
    Preset { name: FINE_TUNE, options: &["no_augment", "lora", "lora_alpha", "lora_targets"], ..RECIPES[2] };

/// Makes a network for images of a shape, in a number of classes.
type Build = fn([usize; 3], usize, &Device) -> Result<Network>;

fn mlp(shape: [usize; 3], classes: usize, device: &Device) -> Result<Network> {
    Ok(Mlp::new(shape, classes, device).into())
}

fn cnn(shape @ [_, height, width]: [usize; 3], classes: usize, device: &Device) -> Result<Network> {
    if height.min(width) < Cnn::SHRINK {
        return Err(invalid(format!("cnn needs images of at least 8 x 8, but these are {height} x {width}; try mlp")));
    }
    Ok(Cnn::new(shape, classes, device).into())
}

fn resnet18([channels, height, width]: [usize; 3], classes: usize, device: &Device) -> Result<Network> {
    let stem = if height.max(width) <= LARGEST_SMALL_IMAGE { Stem::Small } else { Stem::ImageNet };
    Ok(ResNet::new(&ResNetConfig::resnet18(classes).channels(channels).stem(stem), device).into())
}

/// `is_resnet` chooses ResNet's way of training: augmentation, and from scratch SGD and label smoothing.
fn start(setup: RecipeSetup<'_>, build: Build, is_resnet: bool) -> Result<RecipeRun> {
    let RecipeSetup { source, options, world, device, data_format_1, .. } = setup;
    let Splits { train, test, mut notes, .. } = Images::open_with(source, &image_options(&setup)?)?;
    let is_tuned = setup.base.is_some();
    let transformer_rate = setup.base.as_ref().and_then(|base| transformer_rate(base, options));
    let (epochs, batch_size, rate) = match (is_tuned, is_resnet) {
        (true, _) => (5, 32, transformer_rate.unwrap_or(1e-3)),
        (false, true) => (40, 256, 0.2),
        (false, false) => (5, 64, 3e-3),
    };
    let (batch_size, rate) = (setup.batch_size_or(batch_size, train.len(), "images")?, setup.rate_or(rate));
    let steps_per_epoch = train.len() / batch_size;
    let epochs = if is_tuned { FINE_TUNING_STEPS.div_ceil(steps_per_epoch).max(epochs) } else { epochs };
    let steps = setup.steps_or(epochs * steps_per_epoch, steps_per_epoch);

    let (preprocessing, labels) = (train.preprocessing().clone(), train.class_names().to_vec());
    let checksum = match data_format_1 {
        true => RecipeRun::checksum(&(&preprocessing, &labels), bytemuck::cast_slice(train.labels())),
        false => RecipeRun::checksum(&(&preprocessing, &labels, train.checksum(), test.checksum()), &[]),
    };
    let names = class_list(&labels);
    let mut model = match setup.base {
        Some(mut model) => {
            notes.extend((model.class_names() != labels).then(|| new_head_note(&model, labels.len())));
            model.set_classes(labels)?;
            add_adapters(&mut model, options).map(|()| model)?
        }
        None => Pretrained::for_images(build(train.shape(), labels.len(), device)?, preprocessing, labels),
    };
    let task = model.task_as::<ImageClasses>().expect("the model is of images");
    model.task = Arc::new(ImageClasses { holds_out_by_position: data_format_1, ..task.clone() });
    let micro_batch_size = batch_size / options.accumulate.unwrap_or(1);
    if micro_batch_size < 2 * world.ranks() && model.network().downcast_ref::<ResNet>().is_some() {
        let each = if world.ranks() > 1 { " on each rank" } else { "" };
        return Err(invalid(format!(
            "the batch size is {micro_batch_size}; expected at least 2{each}, for a ResNet's batch norm"
        )));
    }

    let [channels, height, width] = train.shape();
    let (counts, classes) = (split_sizes(train.len(), test.len(), "images"), train.classes());
    let side = height.min(width);
    let augmentation = match (is_resnet && !options.no_augment, is_tuned) {
        (false, _) => Augmentation::new(),
        (true, true) => Augmentation::new().flip(),
        // Crops of 2 and a cutout of 9 at a side of 28, and in proportion at another.
        (true, false) => Augmentation::new().crop(side * 2 / 28).flip().cutout(side * 9 / 28),
    };
    let accuracy = test_set(test, model.class_names()).validation(world);
    let smoothing = if is_resnet && !is_tuned { CrossEntropy::new().label_smoothing(0.1) } else { CrossEntropy::new() };
    let loss = move |model: &Pretrained, (images, labels): (Tensor, Tensor)| {
        let logits = model.forward(&augmentation.apply(&images));
        logits.cross_entropy_with(&labels, smoothing.clone())
    };
    let loader = Loader::new(train, batch_size).shuffled().drop_last().shared_among(world).on(device);
    let mut training = if is_resnet && !is_tuned {
        let optimizer = optim::Sgd::new(optim::OneCycle::new(rate, steps as u64)).momentum(0.9).nesterov();
        Training::new(model, optimizer.weight_decay(5e-4), loader, steps, loss)
    } else {
        Training::new(model, one_cycle_adamw(rate, steps), loader, steps, loss)
    };
    if is_resnet {
        training = training.validate_every(VALIDATION_GAP.next_multiple_of(steps_per_epoch));
    }
    Ok(RecipeRun {
        training: training.validated_in_passes(Metric::higher("accuracy"), accuracy),
        rate,
        unit: ("images", batch_size),
        data: format!("{counts}, {channels} x {height} x {width}, in {classes} classes: {names}"),
        notes,
        checksum,
    })
}

fn image_options(setup: &RecipeSetup<'_>) -> Result<ImageOptions> {
    let options = ImageOptions::new().format_1(setup.data_format_1);
    let own = setup.base.as_ref().map(|base| preprocessing_of(base.task()).ok_or_else(|| setup.unsuited_base()));
    Ok(match (own.transpose()?.cloned(), setup.options.image_size) {
        (Some(own), _) if setup.data_format_1 => options.preprocessing(own.with_crop_rounding(CropRounding::Even)),
        (Some(own), _) => options.preprocessing(own),
        (None, Some(side)) => options.size(side, side),
        (None, None) => options,
    })
}

/// The first classes' names, quoted.
fn class_list(names: &[String]) -> String {
    const SHOWN: usize = 20;
    let shown = Vec::from_iter(names.iter().take(SHOWN).map(|name| format!("{name:?}"))).join(", ");
    if names.len() > SHOWN { format!("{shown} and {} more", names.len() - SHOWN) } else { shown }
}
