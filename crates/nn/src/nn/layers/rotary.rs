//! Rotary position embeddings.

use tefra_tensor::{DType, Tensor};

/// Rotates pairs of features by angles that grow with the position, so that attention sees relative positions.
#[derive(Clone, Copy, Debug)]
pub struct Rotary {
    base: f64,
    interleaved: bool,
}

impl Rotary {
    /// Pair `i` rotates by `position / base^(2i / width)`; a base of 10,000 is usual. It is features `i` and
    /// `i + width / 2`, as in `transformers`' Llama.
    #[track_caller]
    pub fn new(base: f64) -> Self {
        assert!(base > 0.0, "Rotary: expected a positive base, but got {base}");
        Self { base, interleaved: false }
    }

    /// Pairs features `2i` and `2i + 1`, as GPT-J does.
    #[must_use]
    pub fn interleaved(self) -> Self {
        Self { interleaved: true, ..self }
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
        let axis = if self.interleaved { -1 } else { -2 };
        let angles = (positions.to_dtype(DType::F32).unsqueeze(-1) * frequencies).unsqueeze(axis);
        let (cos, sin) = (angles.cos(), angles.sin());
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
