//! Connectionist temporal classification (Graves et al., 2006).
//!
//! The states of a sequence are its labels, with a blank before, between and after them. Beyond its length, a sequence
//! can only stay in its last state, at no cost. So the kernel needs no lengths, and runs backward on flipped operands.

use tefra_graph::{DType, Op, Reduction::Sum};

use super::options::{CtcLoss, PadMode, Reduction};
use crate::args::constant;
use crate::autograd::ToSave;
use crate::{Tensor, is_grad_enabled};

const NAME: &str = "ctc_loss";

/// The logarithm of a mask.
#[track_caller]
fn allowed(mask: &Tensor) -> Tensor {
    mask.where_cond(constant(0.0), constant(f64::NEG_INFINITY))
}

/// The log-probability of arriving at each state at each time, given the class of each state and the first states.
#[track_caller]
fn arrivals(emissions: &Tensor, classes: &Tensor, initial: &Tensor) -> Tensor {
    let skips = allowed(&classes.ne(classes.delayed(0.0).delayed(0.0)));
    Tensor::primitive(Op::CtcLattice, &[emissions, &skips, initial], DType::F32, emissions.shape().into())
}

/// A length for each of `batch` sequences, as a column. One above `most` is a fault.
#[track_caller]
fn lengths(role: &str, given: &Tensor, batch: usize, most: usize) -> Tensor {
    let fits = given.rank() <= 1 && given.numel() == batch;
    assert!(fits, "{NAME}: expected {batch} {role}, but the shape is {:?}", given.shape());
    given.as_index(NAME).reshaped(&[batch, 1]).checked_index(most + 1)
}

/// The class of each state, `[batch, 2 * longest + 1]`. A target that is longer than that has no alignment anyway.
#[track_caller]
fn state_classes(targets: &Tensor, lengths: &Tensor, longest: usize, blank: usize) -> Tensor {
    let (place, batch) = (Tensor::iota([1, longest][..].into(), targets.device()), lengths.size(0));
    let is_label = place.lt(lengths);
    let labels = if targets.rank() == 2 {
        targets.leading(1, longest)
    } else {
        let offsets = is_label.where_cond(lengths.cumsum(0) - lengths + place, constant(0));
        targets.gathered(0, &offsets.flat()).reshaped(&[batch, longest])
    };
    let blanks = PadMode::Constant(blank.into());
    is_label.where_cond(labels, blank).unsqueeze(2).pad_with([1, 0], blanks).flatten(1, 2).pad_with([0, 1], blanks)
}

impl Tensor {
    /// The mean over sequences of minus the log-probability of each target, divided by its length.
    ///
    /// This tensor holds log-probabilities `[time, batch, classes]`, and class 0 is the blank. The targets are padded,
    /// `[batch, longest]`, or concatenated. The batch axis may be left out.
    ///
    /// The gradient is the true one, where PyTorch's is right only behind a `log_softmax`. It has no gradient itself.
    #[track_caller]
    pub fn ctc_loss(&self, targets: &Self, input_lengths: &Self, target_lengths: &Self) -> Self {
        self.ctc_loss_with(targets, input_lengths, target_lengths, CtcLoss::new())
    }

    /// As [`Tensor::ctc_loss`], with another blank or reduction.
    #[track_caller]
    pub fn ctc_loss_with(
        &self,
        targets: &Self,
        input_lengths: &Self,
        target_lengths: &Self,
        options: impl Into<CtcLoss>,
    ) -> Self {
        let CtcLoss { blank, reduction, zero_infinity } = options.into();
        self.expect_float(NAME);
        let fits = matches!(self.rank(), 2 | 3) && self.numel() > 0;
        assert!(fits, "{NAME}: expected [time, batch, classes] with elements, but the shape is {:?}", self.shape());
        let logs = if self.rank() == 2 { self.to_f32().unsqueeze(1) } else { self.to_f32() };
        let [times, batch, count] = logs.dims();
        assert!(blank < count, "{NAME}: the blank {blank} is not among {count} classes");
        let (&[width] | &[_, width]) = targets.shape() else {
            panic!("{NAME}: expected targets [batch, longest] or concatenated, but got {:?}", targets.shape())
        };
        if targets.rank() == 2 {
            targets.expect_shape(NAME, "targets", &[batch, width]);
        }
        let input_lengths = lengths("input_lengths", input_lengths, batch, times);
        let target_lengths = lengths("target_lengths", target_lengths, batch, width);
        let classes = state_classes(&targets.as_index(NAME), &target_lengths, width.min(times), blank);
        let losses =
            logs.alignment_losses(classes.checked_index(count), &input_lengths, &target_lengths, zero_infinity);
        let losses = match reduction {
            Reduction::Mean => losses / target_lengths.flat().maximum(constant(1)),
            _ => losses.reshaped(&self.shape()[1..self.rank() - 1]),
        };
        losses.reduce_losses(reduction, self.dtype())
    }

    /// Minus the logarithm of the sum over each sequence's alignments.
    #[track_caller]
    fn alignment_losses(
        &self,
        classes: Self,
        input_lengths: &Self,
        target_lengths: &Self,
        zero_infinity: bool,
    ) -> Self {
        let ([times, batch, count], states) = (self.dims(), classes.size(1));
        let (state, last) = (classes.arange_along(1), target_lengths * constant(2));
        let is_running = self.arange_along(0).lt(input_lengths);
        let emitted = self.detach().gathered(2, &classes.expanded(&[times, batch, states]));
        let emitted = state.le(&last).where_cond(emitted, constant(f64::NEG_INFINITY));
        let emissions = is_running.where_cond(emitted, allowed(&state.eq(&last)));
        let starts = allowed(&state.le(constant(1))).expanded(classes.shape());
        let ends = allowed(&state.ge(last - constant(1)));
        let alphas = arrivals(&emissions, &classes, &starts);
        let losses = -(alphas.select(0, -1) + emissions.select(0, -1) + &ends).logsumexp(1);
        let counts = losses.ne(constant(f64::INFINITY)).logical_or(!zero_infinity);

        counts.where_cond(losses, constant(0)).with_unary_grad_fn(self, ToSave::NOTHING, move |ctx| {
            assert!(!is_grad_enabled(), "{NAME} has no second derivative, so its gradient cannot be differentiable");
            let betas = arrivals(&emissions.flip([0, 2]), &classes.flip(1), &ends.flip(1)).flip([0, 2]);
            // Each time is normalized by its own sum, which cancels the rounding that its states share.
            let visits = (&alphas + &emissions + betas).softmax(2).reshaped(&[times, batch * states]);
            let rows = (classes.arange_along(0) * constant(count) + &classes).flat();
            let expected = visits.t().scattered(Sum, &rows, batch * count).t().reshaped(&[times, batch, count]);
            let gradient = -expected * ctx.grad_output.unsqueeze(1);
            is_running.logical_and(counts.unsqueeze(1)).where_cond(gradient, constant(0))
        })
    }
}
