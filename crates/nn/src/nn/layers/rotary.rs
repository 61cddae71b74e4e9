//! Rotary position embeddings.

use std::f64::consts::TAU;

use tefra_tensor::{DType, Tensor};

/// Rotates pairs of features by angles that grow with the position, so that attention sees relative positions.
#[derive(Clone, Copy, Debug)]
pub struct Rotary {
    base: f64,
    interleaved: bool,
    scaling: Option<RotaryScaling>,
}

/// How a [`Rotary`] is slowed by a `factor`, for a context longer than the `original` one that a model first learned.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(missing_docs, reason = "each variant explains its fields")]
pub enum RotaryScaling {
    /// Position interpolation: every pair is slowed.
    Linear { factor: f64 },
    /// Llama 3's. Pairs that make under `low` turns in the original context are slowed, and those that make over `high` are
    /// not. Between those, the two are blended by the number of turns.
    Llama3 { factor: f64, original: usize, low: f64, high: f64 },
    /// YaRN (Peng et al., 2023). The same, but blended by the pair's index, and with queries and keys multiplied by `attention_factor`.
    Yarn { factor: f64, original: usize, low: f64, high: f64, attention_factor: f64 },
}

impl RotaryScaling {
    /// The new frequencies of a rotation with this base.
    #[track_caller]
    fn apply(self, frequencies: &Tensor, base: f64) -> Tensor {
        let (factor, unscaled) = match self {
            Self::Linear { factor } => return frequencies / factor,
            Self::Llama3 { factor, original, low, high } => {
                (factor, (frequencies * (original as f64 / TAU) - low) / (high - low))
            }
            Self::Yarn { factor, original, low, high, .. } => {
                let pairs = frequencies.numel();
                let pair_making = |turns: f64| pairs as f64 * (original as f64 / (turns * TAU)).log(base);
                let first = pair_making(high).floor().max(0.0);
                let span = pair_making(low).ceil().min((2 * pairs - 1) as f64) - first;
                let index = Tensor::arange(pairs, &frequencies.device()).to_dtype(DType::F32);
                (factor, 1.0 - (index - first) / if span == 0.0 { 1e-3 } else { span })
            }
        };
        let unscaled = unscaled.clamp(0.0, 1.0);
        frequencies * &unscaled + frequencies / factor * (1.0 - unscaled)
    }
}

impl Rotary {
    /// Pair `i` rotates by `position / base^(2i / width)`; a base of 10,000 is usual. It is features `i` and
    /// `i + width / 2`, as in `transformers`' Llama.
    #[track_caller]
    pub fn new(base: f64) -> Self {
        assert!(base > 0.0, "Rotary: expected a positive base, but got {base}");
        Self { base, interleaved: false, scaling: None }
    }

    /// Pairs features `2i` and `2i + 1`, as GPT-J does.
    #[must_use]
    pub fn interleaved(self) -> Self {
        Self { interleaved: true, ..self }
    }

    /// Stretches it to a longer context.
    #[must_use]
    pub fn scaled(self, scaling: RotaryScaling) -> Self {
        Self { scaling: Some(scaling), ..self }
    }

    /// Rotates queries or keys `[..., time, width]` whose first position is `start`. A new start needs no new plan.
    #[track_caller]
    pub fn apply(&self, input: &Tensor, start: usize) -> Tensor {
        let time = input.shape().iter().nth_back(1).copied().unwrap_or(0);
        self.apply_at(input, &(Tensor::arange(time, &input.device()) + start))
    }

    /// As [`Rotary::apply`], at these positions, which broadcast to `[..., time]`.
    #[track_caller]
    pub fn apply_at(&self, input: &Tensor, positions: &Tensor) -> Tensor {
        let width = match *input.shape() {
            [.., _, width] if width % 2 == 0 && input.dtype().is_float() => width,
            _ => panic!("Rotary: expected floats [..., time, width] with an even width, but got {input:?}"),
        };
        self.at(positions, width).apply(input)
    }

    /// The rotation of heads of an even width at these positions. Layers can share it, and save computing its angles.
    #[track_caller]
    pub fn at(&self, positions: &Tensor, width: usize) -> Rotation {
        assert!(width.is_multiple_of(2), "Rotary: expected an even width, but got {width}");
        let device = positions.device();
        let exponents = Tensor::arange(width / 2, &device).to_dtype(DType::F32) / (width / 2);
        let frequencies = 1.0 / Tensor::full((), self.base, &device).pow(exponents);
        let frequencies = match self.scaling {
            Some(scaling) => scaling.apply(&frequencies, self.base),
            None => frequencies,
        };
        let axis = if self.interleaved { -1 } else { -2 };
        let angles = (positions.to_dtype(DType::F32).unsqueeze(-1) * frequencies).unsqueeze(axis);
        let (cos, sin) = match self.scaling {
            Some(RotaryScaling::Yarn { attention_factor, .. }) => {
                (angles.cos() * attention_factor, angles.sin() * attention_factor)
            }
            _ => (angles.cos(), angles.sin()),
        };
        Rotation { cos: Tensor::cat([&cos, &cos], axis), sin: Tensor::cat([-&sin, sin], axis), axis }
    }
}

/// The angles of a [`Rotary`] at some positions.
#[derive(Clone, Debug)]
pub struct Rotation {
    /// For both features of each pair. The first one's sine is negated.
    cos: Tensor,
    sin: Tensor,
    /// The one of the last two along which a pair lies.
    axis: isize,
}

impl Rotation {
    /// Rotates queries or keys `[..., time, width]`.
    #[track_caller]
    pub fn apply(&self, input: &Tensor) -> Tensor {
        let pairs = input.to_dtype(DType::F32).unflatten(-1, [self.cos.size(-2), self.cos.size(-1)]);
        (&pairs * &self.cos + pairs.flip(self.axis) * &self.sin).flatten(-2, -1).to_dtype(input.dtype())
    }
}
