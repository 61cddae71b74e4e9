//! Residual networks (He et al., 2015), with the parameter names of `timm` and `torchvision`.

use std::f64::consts::SQRT_2;

use serde_json::{Value, json};
use tefra::Result;
use tefra::options::MaxPool;
use tefra::prelude::*;

use super::{Family, Inputs, Model};
use crate::checkpoint::{Checkpoint, Config, FORMAT_VERSION, MAX_LAYERS, WeightLayout};

/// How many times wider a bottleneck's output is than its middle.
const EXPANSION: usize = 4;
const MAX_WIDTH: usize = 1 << 20;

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

/// A batch norm, until it is folded into the convolution before it.
type Norm = Option<nn::BatchNorm>;

/// The first layers of a [`ResNet`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stem {
    /// A 7 x 7 convolution and a max pooling, each of stride 2: for images of about 224 x 224.
    ImageNet,
    /// A 3 x 3 convolution that keeps every position: for images of about 32 x 32.
    Small,
}

/// The sizes of a [`ResNet`]. Unless they are changed, it has the ImageNet stem and takes three channels.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct ResNetConfig {
    stem: Stem,
    channels: usize,
    stem_width: usize,
    bottleneck: bool,
    /// The blocks in each stage.
    depths: [usize; 4],
    /// The channels that each stage puts out.
    widths: [usize; 4],
    classes: usize,
}

impl ResNetConfig {
    /// Eight blocks of two convolutions.
    pub fn resnet18(classes: usize) -> Self {
        Self::standard([2, 2, 2, 2], false, classes)
    }

    /// Sixteen bottleneck blocks, with the stride on the 3 x 3 convolution.
    pub fn resnet50(classes: usize) -> Self {
        Self::standard([3, 4, 6, 3], true, classes)
    }

    fn standard(depths: [usize; 4], bottleneck: bool, classes: usize) -> Self {
        let widths = [64, 128, 256, 512].map(|width| if bottleneck { EXPANSION * width } else { width });
        Self { stem: Stem::ImageNet, channels: 3, stem_width: 64, bottleneck, depths, widths, classes }
    }

    /// The first layers.
    pub fn stem(self, stem: Stem) -> Self {
        Self { stem, ..self }
    }

    /// The channels of an image.
    pub fn channels(self, channels: usize) -> Self {
        Self { channels, ..self }
    }

    /// The sizes under the names of `transformers`, which Tefra's own folders use too.
    fn read(config: &Config, classes: usize) -> Result<Self> {
        let (depths, widths) = (config.or("depths", [3, 4, 6, 3])?, config.or("hidden_sizes", [256, 512, 1024, 2048])?);
        depths.iter().try_for_each(|depth| config.check("depths", depth, &(1..=MAX_LAYERS)))?;
        widths.iter().try_for_each(|width| config.check("hidden_sizes", width, &(EXPANSION..=MAX_WIDTH)))?;
        Ok(Self {
            stem: config.choice("stem", &[("imagenet", Stem::ImageNet), ("small", Stem::Small)])?,
            channels: 3,
            stem_width: config.within("embedding_size", 64, 1..=MAX_WIDTH)?,
            bottleneck: config.choice("layer_type", &[("bottleneck", true), ("basic", false)])?,
            depths,
            widths,
            classes,
        })
    }
}

/// Classifies images of any size through a stem, four stages of residual blocks, a mean and a linear layer.
///
/// ```no_run
/// use tefra::prelude::*;
/// use tefra_models::{ResNet, ResNetConfig, Stem};
///
/// let device = Device::best()?;
/// let model = ResNet::new(&ResNetConfig::resnet18(10).stem(Stem::Small), &device);
/// let logits = model.forward(&Tensor::randn([8, 3, 32, 32], &device));
/// # Ok::<(), tefra::Error>(())
/// ```
#[derive(Debug, Module)]
pub struct ResNet {
    conv1: nn::Conv2d,
    bn1: Norm,
    layer1: Vec<Block>,
    layer2: Vec<Block>,
    layer3: Vec<Block>,
    layer4: Vec<Block>,
    fc: nn::Linear,
    #[module(skip)]
    config: ResNetConfig,
}

impl ResNet {
    /// A model with He's initialization.
    pub fn new(config: &ResNetConfig, device: &Device) -> Self {
        let &ResNetConfig { channels, stem_width, widths, .. } = config;
        let stage = |number: usize, inputs, stride| {
            let block = |inputs, stride| Block::new(inputs, widths[number], stride, config.bottleneck, device);
            let first = block(inputs, stride);
            [first].into_iter().chain((1..config.depths[number]).map(|_| block(widths[number], 1))).collect()
        };
        Self {
            conv1: match config.stem {
                Stem::ImageNet => convolution(channels, stem_width, 7, 2, device),
                Stem::Small => convolution(channels, stem_width, 3, 1, device),
            },
            bn1: Some(nn::BatchNorm::new(stem_width, device)),
            layer1: stage(0, stem_width, 1),
            layer2: stage(1, widths[0], 2),
            layer3: stage(2, widths[1], 2),
            layer4: stage(3, widths[2], 2),
            fc: nn::Linear::new(widths[3], config.classes, device),
            config: config.clone(),
        }
    }

    /// `timm`'s name for it and the width of its features, if `timm` has it.
    pub(crate) fn timm_architecture(&self) -> Option<(&'static str, usize)> {
        let ResNetConfig { classes, channels, widths, .. } = self.config;
        let standard = |&(depths, bottleneck)| ResNetConfig::standard(depths, bottleneck, classes).channels(channels);
        let (name, _) = TIMM_ARCHITECTURES.iter().find(|(_, blocks)| standard(blocks) == self.config)?;
        Some((name, widths[3]))
    }
}

impl Forward for ResNet {
    /// Maps `[batch, channels, height, width]` to logits, `[batch, classes]`.
    fn forward(&self, images: &Tensor) -> Tensor {
        self.forward_with(Inputs::new(images))
    }
}

impl Model for ResNet {
    fn backbone(&self, inputs: &mut Inputs<'_>) -> Tensor {
        let mut x = normalized(&self.conv1, &self.bn1, inputs.main()).relu();
        if self.config.stem == Stem::ImageNet {
            x = x.max_pool2d_with(3, MaxPool::new().stride(2).padding(1));
        }
        for block in [&self.layer1, &self.layer2, &self.layer3, &self.layer4].into_iter().flatten() {
            x = block.forward(&x);
        }
        x.mean([2, 3])
    }

    fn logits(&self, hidden_states: &Tensor) -> Tensor {
        self.fc.forward(hidden_states)
    }

    fn head(&self) -> Option<&nn::Linear> {
        Some(&self.fc)
    }

    fn foldable_norms(&mut self) -> Vec<(&mut nn::Conv2d, &mut Norm)> {
        let mut all = vec![(&mut self.conv1, &mut self.bn1)];
        for block in [&mut self.layer1, &mut self.layer2, &mut self.layer3, &mut self.layer4].into_iter().flatten() {
            all.extend([(&mut block.conv1, &mut block.bn1), (&mut block.conv2, &mut block.bn2)]);
            all.extend(block.conv3.as_mut().map(|conv| (conv, &mut block.bn3)));
            all.extend(block.downsample.as_mut().map(|(conv, norm)| (conv, norm)));
        }
        all
    }

    fn config(&self) -> Value {
        let sizes = &self.config;
        json!({
            "model_type": "tefra-resnet",
            "format_version": FORMAT_VERSION,
            "stem": if sizes.stem == Stem::Small { "small" } else { "imagenet" },
            "num_channels": sizes.channels,
            "embedding_size": sizes.stem_width,
            "layer_type": if sizes.bottleneck { "bottleneck" } else { "basic" },
            "depths": sizes.depths,
            "hidden_sizes": sizes.widths,
        })
    }
}

impl Family for ResNet {
    const MODEL_TYPES: &[&str] = &["resnet", "timm_wrapper", "tefra-resnet"];

    fn default_task(_: &Config) -> &'static str {
        "image-classes"
    }

    fn open(checkpoint: &mut Checkpoint<'_>) -> Result<Self> {
        let (config, classes, [channels, ..]) = (checkpoint.config, checkpoint.outputs()?, checkpoint.input_shape()?);
        let sizes = match config.model_type()? {
            "timm_wrapper" => {
                let (depths, bottleneck) = config.choice("architecture", &TIMM_ARCHITECTURES)?;
                config.only("global_pool", "avg")?;
                ResNetConfig::standard(depths, bottleneck, classes)
            }
            "resnet" => {
                config.only("architectures", ["ResNetForImageClassification"])?;
                config.only("hidden_act", "relu")?;
                config.only("downsample_in_first_stage", false)?;
                config.only("downsample_in_bottleneck", false)?;
                checkpoint.layout =
                    Some(WeightLayout { rename: transformers_name, ..WeightLayout::transformers("resnet.") });
                ResNetConfig::read(config, classes)?
            }
            _ => ResNetConfig::read(config, classes)?,
        };
        Ok(Self::new(&sizes.channels(channels), &checkpoint.device))
    }
}

/// `layer2.0.bn3.bias` is `encoder.stages.1.layers.0.layer.2.normalization.bias`.
fn transformers_name(name: &str, prefix: &str) -> String {
    let kind = |layer: &str| if layer.starts_with("conv") || layer == "0" { "convolution" } else { "normalization" };
    let from_zero = |counted: &str| counted.as_bytes()[counted.len() - 1] - b'1';
    match name.split('.').collect::<Vec<_>>()[..] {
        ["fc", tensor] => format!("classifier.1.{tensor}"),
        [layer, tensor] => format!("{prefix}embedder.embedder.{}.{tensor}", kind(layer)),
        [stage, block, "downsample", layer, tensor] => {
            format!("{prefix}encoder.stages.{}.layers.{block}.shortcut.{}.{tensor}", from_zero(stage), kind(layer))
        }
        [stage, block, layer, tensor] => {
            let (stage, number) = (from_zero(stage), from_zero(layer));
            format!("{prefix}encoder.stages.{stage}.layers.{block}.layer.{number}.{}.{tensor}", kind(layer))
        }
        _ => unreachable!("a ResNet has no tensor `{name}`"),
    }
}

/// `relu(F(x) + x)`, where `F` is two 3 x 3 convolutions, or in a bottleneck a 3 x 3 between two 1 x 1.
#[derive(Debug, Module)]
struct Block {
    conv1: nn::Conv2d,
    bn1: Norm,
    conv2: nn::Conv2d,
    bn2: Norm,
    conv3: Option<nn::Conv2d>,
    bn3: Norm,
    /// The projection that stands for `x` where the block changes its shape.
    downsample: Option<(nn::Conv2d, Norm)>,
}

impl Block {
    fn new(inputs: usize, outputs: usize, stride: usize, bottleneck: bool, device: &Device) -> Self {
        let conv = |inputs, outputs, size, stride| convolution(inputs, outputs, size, stride, device);
        let norm = |channels| Some(nn::BatchNorm::new(channels, device));
        let middle = if bottleneck { outputs / EXPANSION } else { outputs };
        let (conv1, conv2, conv3) = if bottleneck {
            (conv(inputs, middle, 1, 1), conv(middle, middle, 3, stride), Some(conv(middle, outputs, 1, 1)))
        } else {
            (conv(inputs, middle, 3, stride), conv(middle, outputs, 3, 1), None)
        };
        Self {
            conv1,
            bn1: norm(middle),
            conv2,
            bn2: norm(middle),
            conv3,
            bn3: bottleneck.then(|| norm(outputs)).flatten(),
            downsample: (stride > 1 || inputs != outputs).then(|| (conv(inputs, outputs, 1, stride), norm(outputs))),
        }
    }

    #[tefra::scoped]
    fn forward(&self, x: &Tensor) -> Tensor {
        let mut residual = normalized(&self.conv1, &self.bn1, x);
        residual = normalized(&self.conv2, &self.bn2, &residual.relu());
        if let Some(conv3) = &self.conv3 {
            residual = normalized(conv3, &self.bn3, &residual.relu());
        }
        match &self.downsample {
            Some((conv, norm)) => (residual + normalized(conv, norm, x)).relu(),
            None => (residual + x).relu(),
        }
    }
}

#[track_caller]
fn normalized(conv: &nn::Conv2d, norm: &Norm, x: &Tensor) -> Tensor {
    let x = conv.forward(x);
    if let Some(norm) = norm { norm.forward(&x) } else { x }
}

/// A convolution whose padding keeps the size at stride 1. It has no bias, since a norm follows.
fn convolution(inputs: usize, outputs: usize, size: usize, stride: usize, device: &Device) -> nn::Conv2d {
    let layer = nn::Conv2d::new(inputs, outputs, size, device).stride(stride).padding(size / 2).without_bias();
    layer.weight().reset(nn::Init::kaiming_normal_fan_out(SQRT_2));
    layer
}
