//! ViT and its descendants.

use std::fmt::Debug;
use std::marker::PhantomData;

use serde_json::{Map, Value};
use tefra::Result;
use tefra::nn::{Init, Param};
use tefra::prelude::*;

use super::{Layer, LayerNames, Sizes, config_of_class, is_classifier, layout};
use crate::checkpoint::{Checkpoint, Config, WeightLayout};
use crate::families::decoder::{INIT_STD, linear};
use crate::families::{Family, Inputs, Model};

/// One family of [`VisionEncoder`].
pub trait Variant: Debug + Send + Sync + 'static {
    const MODEL_TYPES: &[&str];
    /// How its classes' names start in `transformers`.
    const CLASS: &str;
    const PREFIX: &str;
    const PATCH_SIZE: usize;
    /// Whether the head sees the mean of the patches beside the class token.
    const POOLS_PATCHES: bool;

    fn read(config: &Config) -> Result<(Sizes, LayerNames)>;

    /// See [`WeightLayout::module_name`].
    fn module_name(stored: &str) -> Option<String>;
}

/// A model of pre-norm layers over a class token and an image's patches. Each family has its name for it, such as
/// [`Vit`](crate::Vit).
///
/// For an image of another size than it was trained at, the positions are interpolated. Without a head, its logits are what
/// one would be given.
#[derive(Debug, Module)]
pub struct VisionEncoder<V: Variant> {
    embeddings: Embeddings,
    #[module(rename = "encoder.layer")]
    layers: Vec<Layer>,
    layernorm: nn::LayerNorm,
    classifier: Option<nn::Linear>,
    #[module(skip)]
    config: Map<String, Value>,
    variant: PhantomData<V>,
}

impl<V: Variant> Forward for VisionEncoder<V> {
    /// Maps `[batch, channels, height, width]` to `[batch, classes]`.
    fn forward(&self, images: &Tensor) -> Tensor {
        self.forward_with(Inputs::new(images))
    }
}

impl<V: Variant> Model for VisionEncoder<V> {
    fn backbone(&self, inputs: &mut Inputs<'_>) -> Tensor {
        let x = self.embeddings.forward(inputs.main());
        self.layernorm.forward(&self.layers.iter().fold(x, |x, layer| layer.forward(&x, None)))
    }

    fn logits(&self, hidden_states: &Tensor) -> Tensor {
        let mut pooled = hidden_states.select(1, 0);
        if V::POOLS_PATCHES {
            pooled = Tensor::cat([pooled, hidden_states.i((.., 1..)).mean(1)], 1);
        }
        self.classifier.iter().fold(pooled, |x, classifier| classifier.forward(&x))
    }

    fn head(&self) -> Option<&nn::Linear> {
        self.classifier.as_ref()
    }

    fn new_head(&mut self, outputs: usize) -> bool {
        let like = &self.embeddings.cls_token;
        let inputs = if V::POOLS_PATCHES { 2 * like.numel() } else { like.numel() };
        let head = self.classifier.insert(linear(inputs, outputs, INIT_STD, true, &like.device()));
        head.cast_to(like.dtype()).expect("a new layer has no value to convert");
        true
    }

    fn layout(&self) -> WeightLayout {
        WeightLayout { module_name: V::module_name, ..layout(V::PREFIX) }
    }

    fn config(&self) -> Value {
        let ending = if self.classifier.is_some() { "ForImageClassification" } else { "Model" };
        config_of_class(&self.config, &format!("{}{ending}", V::CLASS))
    }
}

impl<V: Variant> Family for VisionEncoder<V> {
    const MODEL_TYPES: &[&str] = V::MODEL_TYPES;

    fn default_task(config: &Config) -> &'static str {
        if config.has_architecture("ForImageClassification") { "image-classes" } else { "image-embeddings" }
    }

    fn open(checkpoint: &mut Checkpoint<'_>) -> Result<Self> {
        let (config, device) = (checkpoint.config, &checkpoint.device.clone());
        let (sizes, names) = V::read(config)?;
        let sizes = Sizes { is_pre_norm: true, has_bias: [config.or("qkv_bias", true)?; 3], ..sizes };
        let (patch, channels) = (config.size("patch_size", V::PATCH_SIZE)?, config.size("num_channels", 3)?);
        config.check_size("patch_size", (patch * patch).saturating_mul(channels))?;
        let [_, height, width] = checkpoint.input_shape()?;
        config.check("patch_size", &patch, &(1..=height.min(width)))?;
        let side = config.size("image_size", 224)? / patch;
        config.check_size("image_size", side * side)?;

        let param = |shape: &[usize]| Param::new(shape, Init::normal(0.0, INIT_STD), device);
        let has_mask_token =
            !config.has_architecture("ForMaskedImageModeling") && checkpoint.has_tensor("mask_token")?;
        let embeddings = Embeddings {
            cls_token: param(&[1, 1, sizes.width]),
            mask_token: has_mask_token.then(|| param(&[1, sizes.width])),
            position_embeddings: param(&[1, 1 + side * side, sizes.width]),
            projection: nn::Conv2d::new(channels, sizes.width, patch, device).stride(patch),
            dropout: nn::Dropout::new(sizes.dropout),
        };
        embeddings.mask_token.freeze();
        let mut model = Self {
            embeddings,
            layers: Layer::stack(&sizes, &names, device),
            layernorm: sizes.norm(device),
            classifier: None,
            config: config.values.clone(),
            variant: PhantomData,
        };
        let has_head = checkpoint.outputs().is_ok_and(|outputs| model.new_head(outputs));
        checkpoint.leave_out(|name| {
            name.contains("pooler.")
                || name.starts_with("decoder.")
                || !has_head && is_classifier(name)
                || !has_mask_token && name.ends_with("mask_token")
        })?;
        Ok(model)
    }
}

#[derive(Debug, Module)]
struct Embeddings {
    cls_token: Param,
    /// Only pretraining uses it, but `transformers` expects it back.
    mask_token: Option<Param>,
    position_embeddings: Param,
    #[module(rename = "patch_embeddings.projection")]
    projection: nn::Conv2d,
    dropout: nn::Dropout,
}

impl Embeddings {
    #[tefra::scoped]
    fn forward(&self, images: &Tensor) -> Tensor {
        let patches = self.projection.forward(&images.to_dtype(self.cls_token.dtype()));
        let [batch, width, rows, columns] = patches.dims();
        let patches = patches.flatten(2, 3).transpose(1, 2).to_dtype(self.cls_token.dtype());
        let tokens = Tensor::cat([self.cls_token.value().expand([batch, 1, width]), patches], 1);
        self.dropout.forward(&(tokens + self.positions([rows, columns])))
    }

    fn positions(&self, grid: [usize; 2]) -> Tensor {
        let stored = self.position_embeddings.value();
        let side = (stored.size(1) - 1).isqrt();
        if grid == [side; 2] {
            return stored;
        }
        let image = stored.i((.., 1..)).transpose(1, 2).unflatten(2, [side, side]);
        let resized = image.interpolate_with(Resize::Size(&grid), Interpolate::new().mode(Interpolation::Cubic));
        Tensor::cat([stored.i((.., ..1)), resized.flatten(2, 3).transpose(1, 2)], 1)
    }
}
