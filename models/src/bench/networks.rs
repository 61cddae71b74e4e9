//! The networks that only benchmarks use. They are written as a script would write them.

use tefra::nn::{Init, Param};
use tefra::options::Attention;
use tefra::prelude::*;

const HEAD_WIDTH: usize = 64;
const DROPOUT: f64 = 0.1;

/// BERT with a pooler and two classes. Token 0 is padding.
#[derive(Module)]
pub struct Bert {
    tokens: nn::Embedding,
    positions: nn::Embedding,
    segments: nn::Embedding,
    norm: nn::LayerNorm,
    layers: Vec<BertLayer>,
    pooler: nn::Linear,
    head: nn::Linear,
    dropout: nn::Dropout,
}

#[derive(Module)]
struct BertLayer {
    query: nn::Linear,
    key: nn::Linear,
    value: nn::Linear,
    out: nn::Linear,
    norm1: nn::LayerNorm,
    up: nn::Linear,
    down: nn::Linear,
    norm2: nn::LayerNorm,
}

impl Bert {
    pub fn new(vocabulary: usize, layers: usize, width: usize, device: &Device) -> Self {
        let (square, norm) =
            (|| nn::Linear::new(width, width, device), || nn::LayerNorm::new(width, device).eps(1e-12));
        let layer = |_| BertLayer {
            query: square(),
            key: square(),
            value: square(),
            out: square(),
            norm1: norm(),
            up: nn::Linear::new(width, 4 * width, device),
            down: nn::Linear::new(4 * width, width, device),
            norm2: norm(),
        };
        let [tokens, positions, segments] = [vocabulary, 512, 2].map(|rows| nn::Embedding::new(rows, width, device));
        let (layers, head) = ((0..layers).map(layer).collect(), nn::Linear::new(width, 2, device));
        Self {
            tokens,
            positions,
            segments,
            norm: norm(),
            layers,
            pooler: square(),
            head,
            dropout: nn::Dropout::new(DROPOUT),
        }
    }
}

impl Forward for Bert {
    fn forward(&self, ids: &Tensor) -> Tensor {
        let [batch, time] = ids.dims();
        let positions = self.positions.weight().value().narrow(0, 0, time);
        let embedded = self.tokens.forward(ids) + positions + self.segments.forward(&ids.zeros_like());
        let (mut x, mask) =
            (self.dropout.forward(&self.norm.forward(&embedded)), ids.ne(0).reshape([batch, 1, 1, time]));
        for layer in &self.layers {
            x = layer.forward(&x, &mask, &self.dropout);
        }
        self.head.forward(&self.dropout.forward(&self.pooler.forward(&x.i((.., 0))).tanh()))
    }
}

impl BertLayer {
    #[tefra::scoped]
    fn forward(&self, x: &Tensor, mask: &Tensor, dropout: &nn::Dropout) -> Tensor {
        let heads = |linear: &nn::Linear| {
            linear.forward(x).unflatten(-1, [x.size(-1) / HEAD_WIDTH, HEAD_WIDTH]).transpose(1, 2)
        };
        let options = Attention::new().attn_mask(mask).dropout_p(dropout.active_probability());
        let mixed =
            heads(&self.query).scaled_dot_product_attention_with(&heads(&self.key), &heads(&self.value), options);
        let x = self.norm1.forward(&(x + dropout.forward(&self.out.forward(&mixed.transpose(1, 2).flatten(2, 3)))));
        self.norm2.forward(&(&x + dropout.forward(&self.down.forward(&self.up.forward(&x).gelu()))))
    }
}

/// ConvNeXt-T, with 1,000 classes.
#[derive(Module)]
pub struct ConvNext {
    stages: Vec<Stage>,
    norm: nn::LayerNorm,
    head: nn::Linear,
}

#[derive(Module)]
struct Stage {
    /// It follows the first stage's convolution, and precedes that of the others.
    norm: nn::LayerNorm,
    downsample: nn::Conv2d,
    blocks: Vec<ConvNextBlock>,
}

#[derive(Module)]
struct ConvNextBlock {
    depthwise: nn::Conv2d,
    norm: nn::LayerNorm,
    up: nn::Linear,
    down: nn::Linear,
    scale: Param,
}

impl ConvNext {
    pub fn new(device: &Device) -> Self {
        let norm = |width| nn::LayerNorm::new(width, device).eps(1e-6);
        let block = |width| ConvNextBlock {
            depthwise: nn::Conv2d::new(width, width, 7, device).padding(3).groups(width),
            norm: norm(width),
            up: nn::Linear::new(width, 4 * width, device),
            down: nn::Linear::new(4 * width, width, device),
            scale: Param::new(width, Init::constant(1e-6), device),
        };
        let stage = |(inputs, width, stride, depth): (usize, usize, usize, usize)| Stage {
            norm: norm(inputs.max(96)),
            downsample: nn::Conv2d::new(inputs, width, stride, device).stride(stride),
            blocks: (0..depth).map(|_| block(width)).collect(),
        };
        let stages = [(3, 96, 4, 3), (96, 192, 2, 3), (192, 384, 2, 9), (384, 768, 2, 3)].map(stage).into();
        Self { stages, norm: norm(768), head: nn::Linear::new(768, 1000, device) }
    }
}

/// Applies a function of the last axis to the channels.
fn over_channels(images: &Tensor, function: impl FnOnce(&Tensor) -> Tensor) -> Tensor {
    function(&images.permute([0, 2, 3, 1])).permute([0, 3, 1, 2])
}

impl Forward for ConvNext {
    fn forward(&self, images: &Tensor) -> Tensor {
        let mut x = images.clone();
        for (number, Stage { norm, downsample, blocks }) in self.stages.iter().enumerate() {
            let normalized = |x: &Tensor| over_channels(x, |x| norm.forward(x));
            x = if number == 0 { normalized(&downsample.forward(&x)) } else { downsample.forward(&normalized(&x)) };
            x = blocks.iter().fold(x, |x, block| block.forward(&x));
        }
        self.head.forward(&self.norm.forward(&x.mean([2, 3])))
    }
}

impl Forward for ConvNextBlock {
    #[tefra::scoped]
    fn forward(&self, x: &Tensor) -> Tensor {
        let mlp = |x: &Tensor| self.down.forward(&self.up.forward(&self.norm.forward(x)).gelu()) * self.scale.value();
        x + over_channels(&self.depthwise.forward(x), mlp)
    }
}

/// A language model of two LSTM layers.
#[derive(Module)]
pub struct LstmModel {
    tokens: nn::Embedding,
    lstm: nn::Lstm,
    head: nn::Linear,
}

impl LstmModel {
    pub fn new(vocabulary: usize, width: usize, device: &Device) -> Self {
        Self {
            tokens: nn::Embedding::new(vocabulary, width, device),
            lstm: nn::Lstm::new(width, width, device).layers(2).batch_first(),
            head: nn::Linear::new(width, vocabulary, device),
        }
    }
}

impl Forward for LstmModel {
    fn forward(&self, ids: &Tensor) -> Tensor {
        self.head.forward(&self.lstm.forward(&self.tokens.forward(ids)))
    }
}
