//! Embedding layers.

use tefra_tensor::options::{BagMode, Bags};
use tefra_tensor::{Device, Tensor};

use crate::nn::hooks::ForwardHooks;
use crate::nn::{Forward, Init, Module, Param};

/// Maps integers of any shape to the rows of `weight`, of shape `[count, width]`. An integer out of range is an error
/// from the next read or step.
///
/// ```
/// # use tefra::prelude::*;
/// # let device = Device::cpu()?;
/// let tokens = nn::Embedding::new(1000, 64, &device);
/// let head = nn::Linear::from_parameters(tokens.weight().tied(), None);
/// let logits = head.forward(&tokens.forward(&Tensor::from_slice(&[7_i64, 3], [1, 2], &device)));
/// assert_eq!(logits.shape(), [1, 2, 1000]);
/// # Ok::<(), tefra::Error>(())
/// ```
#[derive(Debug, Module)]
#[tefra_layer]
pub struct Embedding {
    pub(crate) weight: Param,
    #[module(flatten)]
    pub(crate) hooks: ForwardHooks<Self>,
    #[module(skip)]
    padding: Option<usize>,
}

impl Embedding {
    /// An embedding that starts standard normal.
    #[track_caller]
    pub fn new(count: usize, width: usize, device: &Device) -> Self {
        Self::from_parameter(Param::new([count, width], Init::normal(0.0, 1.0), device))
    }

    /// An embedding with this parameter, which may be [tied](Param::tied) to another's.
    #[track_caller]
    pub fn from_parameter(weight: Param) -> Self {
        assert!(weight.dtype().is_float(), "Embedding: {weight:?} is quantized, and has scales too; use tie_to");
        assert!(weight.rank() == 2, "Embedding: expected a weight [count, width], but got {weight:?}");
        Self { weight, hooks: ForwardHooks::new(), padding: None }
    }

    /// Gives one row no gradient. If the weight has not been given a value yet, that row starts as zeros.
    #[track_caller]
    #[must_use]
    pub fn padding_idx(self, row: usize) -> Self {
        let count = self.weight.sizes()[0];
        assert!(row < count, "padding_idx: expected a row below {count}, but got {row}");
        self.weight.cell.amend_initializer(|init| {
            Init::from_fn(move |shape, device| {
                init.make(shape, device).masked_fill(&Tensor::arange(count, device).eq(row).unsqueeze(1), 0.0)
            })
        });
        Self { padding: Some(row), ..self }
    }

    /// The weight.
    pub fn weight(&self) -> &Param {
        &self.weight
    }

    #[track_caller]
    fn plain(&self, ids: &Tensor) -> Tensor {
        match self.padding {
            Some(row) => ids.embedding_with(&self.weight.value(), row),
            None => ids.embedding(&self.weight.value()),
        }
    }
}

impl Forward for Embedding {
    #[track_caller]
    fn forward(&self, input: &Tensor) -> Tensor {
        let _scope = self.weight.enter_owner("Embedding");
        if self.hooks.is_empty() {
            return self.plain(input);
        }
        self.hooks.run(self, input, &|input| self.plain(input))
    }
}

/// The mean, the sum or the largest of each bag of rows of `weight`; see [`Tensor::embedding_bag`].
#[derive(Debug, Module)]
pub struct EmbeddingBag {
    weight: Param,
    #[module(skip)]
    options: Bags,
}

impl EmbeddingBag {
    /// With a weight `[count, width]` that starts standard normal.
    #[track_caller]
    pub fn new(count: usize, width: usize, device: &Device) -> Self {
        Self { weight: Embedding::new(count, width, device).weight, options: Bags::new() }
    }

    settings! {
        /// Sets how the rows of a bag combine: their mean by default.
        mode(BagMode);
        /// Sets whether the last offset ends the last bag: not by default.
        include_last_offset(bool);
    }

    /// Leaves one row out of every bag. If the weight has not been given a value yet, that row starts as zeros.
    #[track_caller]
    #[must_use]
    pub fn padding_idx(self, row: usize) -> Self {
        let weight = Embedding::from_parameter(self.weight).padding_idx(row).weight;
        Self { weight, options: self.options.padding_idx(row as i64) }
    }

    /// The weight.
    pub fn weight(&self) -> &Param {
        &self.weight
    }

    /// The bags of a vector of ids that start at `offsets`, or the rows of a matrix; each id with a factor or without.
    #[track_caller]
    pub fn forward_with(&self, ids: &Tensor, offsets: Option<&Tensor>, per_sample_weights: Option<&Tensor>) -> Tensor {
        let _scope = self.weight.enter_owner("EmbeddingBag");
        let options = per_sample_weights.into_iter().fold(self.options.clone(), Bags::per_sample_weights);
        ids.embedding_bag_with(&self.weight.value(), offsets, options)
    }
}

impl Forward for EmbeddingBag {
    /// Each row of a matrix of ids is a bag.
    #[track_caller]
    fn forward(&self, input: &Tensor) -> Tensor {
        self.forward_with(input, None, None)
    }
}
