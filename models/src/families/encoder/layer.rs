//! A transformer's layer: attention and an MLP, each on a residual branch with a layer norm.

use tefra::nn::{Init, Param};
use tefra::prelude::*;

use super::sizes::Activation;
use super::{Named, Sizes};
use crate::families::decoder::{INIT_STD, linear, split_heads};

/// The paths of a [`Layer`]'s parts in a family's checkpoints.
pub struct LayerNames {
    /// The queries, the keys, the values and the output.
    pub attention: [&'static str; 4],
    pub mlp: [&'static str; 2],
    /// That of the attention, and that of the MLP.
    pub norms: [&'static str; 2],
    /// LayerScale's factors on the two branches, if there are any.
    pub scales: Option<[&'static str; 2]>,
}

#[derive(Debug, Module)]
pub struct Layer {
    #[module(flatten)]
    attention: MultiHead,
    #[module(flatten)]
    attention_branch: Residual,
    #[module(flatten)]
    mlp: FeedForward,
    #[module(flatten)]
    mlp_branch: Residual,
}

impl Layer {
    pub fn stack(sizes: &Sizes, names: &LayerNames, device: &Device) -> Vec<Self> {
        let branch = |at: usize| Residual {
            norm: Named(names.norms[at], sizes.norm(device)),
            scale: names.scales.map(|names| Named(names[at], Param::new(sizes.width, Init::ones(), device))),
            dropout: nn::Dropout::new(sizes.branch_dropout[at]),
            drop_path: nn::Dropout::new(sizes.drop_path),
            is_pre_norm: sizes.is_pre_norm,
        };
        let layer = |_| Self {
            attention: MultiHead::new(sizes, names.attention, device),
            attention_branch: branch(0),
            mlp: FeedForward::new(sizes, names.mlp, device),
            mlp_branch: branch(1),
        };
        (0..sizes.layers).map(layer).collect()
    }

    /// `mask` is bools `[batch, 1, 1, time]`, which are false at padding.
    #[tefra::scoped]
    pub fn forward(&self, x: &Tensor, mask: Option<&Tensor>) -> Tensor {
        let options = mask.into_iter().fold(Attention::new(), Attention::attn_mask);
        let x =
            self.attention_branch.around(x, |x| self.attention.attend(x, &self.attention.keys_and_values(x), options));
        self.mlp_branch.around(&x, |x| self.mlp.forward(x))
    }
}

#[derive(Debug, Module)]
struct Residual {
    #[module(flatten)]
    norm: Named<nn::LayerNorm>,
    #[module(flatten)]
    scale: Option<Named<Param>>,
    dropout: nn::Dropout,
    drop_path: nn::Dropout,
    #[module(skip)]
    is_pre_norm: bool,
}

impl Residual {
    fn around(&self, x: &Tensor, branch: impl FnOnce(&Tensor) -> Tensor) -> Tensor {
        let change = if self.is_pre_norm { branch(&self.norm.forward(x)) } else { branch(x) };
        let mut change = self.scale.iter().fold(self.dropout.forward(&change), |change, scale| change * scale.value());
        if self.drop_path.active_probability() > 0.0 {
            change = self.drop_path.forward(&change.i((.., ..1, ..1)).ones_like()) * change;
        }
        if self.is_pre_norm { x + change } else { self.norm.forward(&(x + change)) }
    }
}

/// Multi-head attention, to its own input or to another.
#[derive(Debug, Module)]
pub struct MultiHead {
    #[module(flatten)]
    query: Named<nn::Linear>,
    #[module(flatten)]
    key: Named<nn::Linear>,
    #[module(flatten)]
    value: Named<nn::Linear>,
    #[module(flatten)]
    output: Named<nn::Linear>,
    dropout: nn::Dropout,
    #[module(skip)]
    heads: usize,
}

impl MultiHead {
    pub fn new(sizes: &Sizes, names: [&'static str; 4], device: &Device) -> Self {
        let has_bias = |at: usize| sizes.has_bias.get(at) != Some(&false);
        let [query, key, value, output] =
            [0, 1, 2, 3].map(|at| Named(names[at], linear(sizes.width, sizes.width, INIT_STD, has_bias(at), device)));
        Self { query, key, value, output, dropout: nn::Dropout::new(sizes.attention_dropout), heads: sizes.heads }
    }

    /// Each is `[batch, heads, time, width]`.
    pub fn keys_and_values(&self, x: &Tensor) -> (Tensor, Tensor) {
        (split_heads(&self.key.forward(x), self.heads), split_heads(&self.value.forward(x), self.heads))
    }

    pub fn attend(&self, x: &Tensor, (keys, values): &(Tensor, Tensor), options: Attention) -> Tensor {
        let (queries, options) =
            (split_heads(&self.query.forward(x), self.heads), options.dropout_p(self.dropout.active_probability()));
        self.output
            .forward(&queries.scaled_dot_product_attention_with(keys, values, options).transpose(1, 2).flatten(2, 3))
    }
}

#[derive(Debug, Module)]
pub struct FeedForward {
    #[module(flatten)]
    up: Named<nn::Linear>,
    #[module(flatten)]
    down: Named<nn::Linear>,
    dropout: nn::Dropout,
    #[module(skip)]
    activation: Activation,
}

impl FeedForward {
    pub fn new(sizes: &Sizes, [up, down]: [&'static str; 2], device: &Device) -> Self {
        let Sizes { width, mlp_width, is_gated, .. } = *sizes;
        let swiglu: Activation = |x| x.chunk(2, -1)[0].silu() * &x.chunk(2, -1)[1];
        Self {
            up: Named(up, linear(width, if is_gated { 2 * mlp_width } else { mlp_width }, INIT_STD, true, device)),
            down: Named(down, linear(mlp_width, width, INIT_STD, true, device)),
            dropout: nn::Dropout::new(sizes.mlp_dropout),
            activation: if is_gated { swiglu } else { sizes.activation },
        }
    }

    pub fn forward(&self, x: &Tensor) -> Tensor {
        self.down.forward(&self.dropout.forward(&(self.activation)(&self.up.forward(x))))
    }
}
