//! The recipes for images: `mlp`, `cnn` and `resnet18`.

use std::path::Path;

use tefra::Result;
use tefra::options::CrossEntropy;
use tefra::prelude::*;
use tefra::ranks::World;
use tefra_datasets::{Augmentation, CropRounding, DataKind, ImageOptions, Images, Loader, Splits};

use super::start::{Started, class_list, fingerprint, measure, one_cycle_adamw, sizes};
use super::{Kind, Length, Recipe};
use crate::training::invalid;
use crate::{Cnn, Metric, Mlp, Network, Pretrained, ResNet, ResNetConfig, Stem, Training};

/// Larger images get the stem that shrinks them fourfold.
const LARGEST_SMALL_IMAGE: usize = 64;
/// The fewest steps between two validations of `resnet18`.
const VALIDATION_GAP: usize = 100;
/// The fewest steps of a fine-tuning, by default: five epochs of a small folder are too few to train a new head.
const FINE_TUNING_STEPS: usize = 60;

impl Recipe {
    pub(super) fn start_on_images(
        &self,
        source: &Path,
        base: Option<Pretrained>,
        world: &World,
        device: &Device,
    ) -> Result<Started> {
        let Splits { train, test, notes, .. } = Images::open_with(source, &self.image_options(base.as_ref())?)?;
        let is_tuned = base.is_some();
        let is_resnet = self.name == Kind::Resnet18;
        let (epochs, batch_size, rate) = match (is_tuned, is_resnet) {
            (true, _) => (5, 32, 1e-3),
            (false, true) => (40, 256, 0.2),
            (false, false) => (5, 64, 3e-3),
        };
        let (batch_size, rate) = (self.batch_size_or(batch_size, train.len(), "images")?, self.rate_or(rate));
        let steps_per_epoch = train.len() / batch_size;
        let epochs = if is_tuned { FINE_TUNING_STEPS.div_ceil(steps_per_epoch).max(epochs) } else { epochs };
        let steps = self.steps_or(Length::Epochs(epochs), steps_per_epoch);

        let (preprocessing, labels) = (train.preprocessing().clone(), train.class_names().to_vec());
        let fingerprint = match self.data_format_1 {
            true => fingerprint(&(&preprocessing, &labels), bytemuck::cast_slice(train.labels())),
            false => fingerprint(&(&preprocessing, &labels, train.checksum(), test.checksum()), &[]),
        };
        let names = class_list(&labels);
        let mut model = match base {
            Some(mut model) => model.set_classes(labels).map(|()| model)?,
            None => Pretrained::for_images(self.network_for(&train, device)?, preprocessing, labels),
        };
        model.holds_out_by_position = self.data_format_1;
        if batch_size < 2 * world.ranks() && matches!(model.network(), Network::ResNet(_)) {
            let each = if world.ranks() > 1 { " on each rank" } else { "" };
            return Err(invalid(format!(
                "the batch size is {batch_size}; expected at least 2{each}, for a ResNet's batch norm"
            )));
        }

        let [channels, height, width] = train.shape();
        let (counts, classes) = (sizes(train.len(), test.len(), "images"), train.classes());
        let augmentation = self.augmentation(height.min(width), is_tuned);
        let options =
            if is_resnet && !is_tuned { CrossEntropy::new().label_smoothing(0.1) } else { CrossEntropy::new() };
        let loss = move |model: &Pretrained, (images, labels): (Tensor, Tensor)| {
            let logits = model.forward(&augmentation.apply(&images));
            logits.cross_entropy_with(&labels, options.clone())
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
        let accuracy = measure(test, channels * height * width, world);
        Ok(Started {
            training: training.validated_in_passes(Metric::higher("accuracy"), accuracy),
            rate,
            unit: ("images", batch_size),
            data: format!("{counts}, {channels} x {height} x {width}, in {classes} classes: {names}"),
            notes,
            fingerprint,
        })
    }

    fn image_options(&self, base: Option<&Pretrained>) -> Result<ImageOptions> {
        let options = ImageOptions::new().format_1(self.data_format_1);
        match (base.map(Pretrained::preprocessing), self.image_size) {
            (Some(Some(preprocessing)), _) if self.data_format_1 => {
                Ok(options.preprocessing(preprocessing.clone().with_crop_rounding(CropRounding::Even)))
            }
            (Some(Some(preprocessing)), _) => Ok(options.preprocessing(preprocessing.clone())),
            (Some(None), _) => Err(self.unsuited_base(DataKind::Images)),
            (None, Some(side)) => Ok(options.size(side, side)),
            (None, None) => Ok(options),
        }
    }

    fn network_for(&self, images: &Images, device: &Device) -> Result<Network> {
        let (shape @ [channels, height, width], classes) = (images.shape(), images.classes());
        match self.name {
            Kind::Cnn if height.min(width) < Cnn::SHRINK => {
                Err(invalid(format!("cnn needs images of at least 8 x 8, but these are {height} x {width}; try mlp")))
            }
            Kind::Cnn => Ok(Cnn::new(shape, classes, device).into()),
            Kind::Resnet18 => {
                let stem = if height.max(width) <= LARGEST_SMALL_IMAGE { Stem::Small } else { Stem::ImageNet };
                Ok(ResNet::new(&ResNetConfig::resnet18(classes).channels(channels).stem(stem), device).into())
            }
            _ => Ok(Mlp::new(shape, classes, device).into()),
        }
    }

    /// Crops of 2 and a cutout of 9 at a side of 28, and in proportion at another. Fine-tuning only flips.
    fn augmentation(&self, side: usize, is_tuned: bool) -> Augmentation {
        match self.name {
            Kind::Resnet18 if self.no_augment => Augmentation::new(),
            Kind::Resnet18 if is_tuned => Augmentation::new().flip(),
            Kind::Resnet18 => Augmentation::new().crop(side * 2 / 28).flip().cutout(side * 9 / 28),
            _ => Augmentation::new(),
        }
    }
}
