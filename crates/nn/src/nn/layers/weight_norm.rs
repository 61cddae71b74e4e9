//! Layers whose weight is normalized on each call. The names are those of `torch.nn.utils.parametrizations`.

use tefra_tensor::internal::{AutocastGuard, SiteGuard};
use tefra_tensor::{DType, Tensor, keepdim, no_grad};

use crate::internal::enter;
use crate::nn::{Buffer, Copies, Duplicate, Forward, Mode, Module, Param, Visitor};

/// A layer that can compute with another weight than its own: a linear or a convolutional one.
pub trait Weighted {
    /// The axis of the weight that the outputs lie along.
    const OUTPUT_AXIS: usize = 0;

    /// All its parameters.
    fn weight_and_bias(&self) -> (&Param, Option<&Param>);

    /// Its output with this weight, and without its hooks.
    #[track_caller]
    fn forward_with_weight(&self, input: &Tensor, weight: &Tensor) -> Tensor;
}

/// The length of each slice of the first axis, in a shape that broadcasts.
#[track_caller]
fn lengths(weight: &Tensor) -> Tensor {
    weight.to_dtype(DType::F32).vector_norm(keepdim(Vec::from_iter(1..weight.rank())))
}

/// Weight normalization (Salimans and Kingma, 2016): each slice of the weight's first axis is a direction, with a
/// length that is a parameter of its own.
///
/// ```
/// # use tefra::prelude::*;
/// # let device = Device::cpu()?;
/// let layer = nn::WeightNorm::new(nn::Conv1d::new(4, 8, 3, &device).padding(1));
/// assert_eq!(layer.forward(&Tensor::zeros([2, 4, 10], &device)).shape(), [2, 8, 10]);
/// # Ok::<(), tefra::Error>(())
/// ```
#[derive(Debug)]
pub struct WeightNorm<L> {
    layer: L,
    lengths: Param,
}

impl<L: Weighted> WeightNorm<L> {
    /// Starts with the lengths that the layer's weight has, so that its outputs stay the same.
    #[track_caller]
    pub fn new(layer: L) -> Self {
        let weight = layer.weight_and_bias().0.value().detach();
        Self { lengths: Param::from_tensor(&lengths(&weight).to_dtype(weight.dtype())), layer }
    }

    /// The weight that it computes with.
    #[track_caller]
    pub fn weight(&self) -> Tensor {
        let direction = self.layer.weight_and_bias().0.value();
        (&direction * (self.lengths.value() / lengths(&direction))).to_dtype(direction.dtype())
    }
}

impl<L: Weighted> Module for WeightNorm<L> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        let (direction, bias) = self.layer.weight_and_bias();
        bias.into_iter().for_each(|bias| visitor.child("bias", bias));
        visitor.child("parametrizations.weight.original0", &self.lengths);
        visitor.child("parametrizations.weight.original1", direction);
    }
}

impl<L: Duplicate> Duplicate for WeightNorm<L> {
    fn duplicate_with(&self, copies: &mut Copies) -> Self {
        Self { layer: self.layer.duplicate_with(copies), lengths: self.lengths.duplicate_with(copies) }
    }
}

impl<L: Weighted> Forward for WeightNorm<L> {
    #[track_caller]
    fn forward(&self, input: &Tensor) -> Tensor {
        let _scope = enter(self);
        self.layer.forward_with_weight(input, &self.weight())
    }
}

/// Spectral normalization (Miyato et al., 2018): the weight is divided by its largest singular value, as a matrix with
/// a row for each output. Each call in training improves the estimate by one power iteration.
#[derive(Debug)]
pub struct SpectralNorm<L> {
    layer: L,
    /// The estimates of the left and the right singular vector.
    vectors: [Buffer; 2],
    mode: Mode,
}

/// One step from an estimate of the right singular vector to better ones of both.
fn power_iteration(matrix: &Tensor, right: &Tensor) -> [Tensor; 2] {
    let left = matrix.matmul(right).normalize(0);
    let right = left.matmul(matrix).normalize(0);
    [left, right]
}

#[track_caller]
fn as_matrix<L: Weighted>(layer: &L) -> Tensor {
    layer.weight_and_bias().0.value().to_dtype(DType::F32).movedim(L::OUTPUT_AXIS, 0).flatten(1, -1)
}

impl<L: Weighted> SpectralNorm<L> {
    /// Starts from a random vector and 15 iterations, as PyTorch does.
    #[track_caller]
    pub fn new(layer: L) -> Self {
        let _modes = (SiteGuard::here(), AutocastGuard::off());
        let matrix = as_matrix(&layer).detach();
        let first = power_iteration(&matrix, &Tensor::randn(matrix.size(1), &matrix.device()));
        let vectors = (1..15).fold(first, |[_, right], _| power_iteration(&matrix, &right));
        Self { layer, vectors: vectors.each_ref().map(Buffer::from_tensor), mode: Mode::default() }
    }

    /// The weight that it computes with. In training, this takes a step of the iteration.
    #[track_caller]
    pub fn weight(&self) -> Tensor {
        let _modes = (SiteGuard::here(), AutocastGuard::off());
        let (weight, matrix) = (self.layer.weight_and_bias().0.value(), as_matrix(&self.layer));
        let mut vectors = self.vectors.each_ref().map(|vector| vector.value().to_dtype(DType::F32));
        if self.mode.is_training() {
            vectors = no_grad(|| power_iteration(&matrix, &vectors[1]));
            // If the weight has failed, the estimates stay, and the result carries the error to a read or a step.
            drop(
                self.vectors.iter().zip(&vectors).try_for_each(|(kept, new)| kept.assign(&new.to_dtype(kept.dtype()))),
            );
        }
        weight / vectors[0].matmul(&matrix.matmul(&vectors[1]))
    }
}

impl<L: Weighted> Module for SpectralNorm<L> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        let (weight, bias) = self.layer.weight_and_bias();
        bias.into_iter().for_each(|bias| visitor.child("bias", bias));
        visitor.child("parametrizations.weight.original", weight);
        visitor.child("parametrizations.weight.0._u", &self.vectors[0]);
        visitor.child("parametrizations.weight.0._v", &self.vectors[1]);
        visitor.child("mode", &self.mode);
    }
}

impl<L: Duplicate> Duplicate for SpectralNorm<L> {
    fn duplicate_with(&self, copies: &mut Copies) -> Self {
        let (vectors, mode) = (self.vectors.duplicate_with(copies), self.mode.duplicate_with(copies));
        Self { layer: self.layer.duplicate_with(copies), vectors, mode }
    }
}

impl<L: Weighted> Forward for SpectralNorm<L> {
    #[track_caller]
    fn forward(&self, input: &Tensor) -> Tensor {
        let _scope = enter(self);
        self.layer.forward_with_weight(input, &self.weight())
    }
}
