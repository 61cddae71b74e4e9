//! Distances between vectors, and the losses that hold distances or scores apart by a margin.

use tefra_graph::DType;

use super::options::{MarginLoss, TripletMarginLoss};
use super::promotion::{common_shape, floating, promote};
use crate::args::constant;
use crate::autocast::{AutocastGuard, upcast};
use crate::autograd::ToSave;
use crate::{Tensor, keepdim};

/// From so many multiply-adds on, Euclidean distances come from a matmul.
const MATMUL_FROM: usize = 1 << 18;

/// The difference of each pair of rows. Each use computes it anew, as it is far too large to store.
#[track_caller]
fn differences(a: &Tensor, b: &Tensor) -> Tensor {
    a.opaque().unsqueeze(-2) - b.unsqueeze(-3)
}

/// The norms of [`differences`].
#[track_caller]
fn distances(a: &Tensor, b: &Tensor, p: f64) -> Tensor {
    // Without elements, every order gives zero.
    let norms = no_grad!(differences(a, b).vector_norm_with(-1, if a.size(-1) == 0 { 1.0 } else { p }));
    norms.with_grad_fn(&[a, b], ToSave::ALL, move |ctx| {
        let (g, norms) = (ctx.grad_output.unsqueeze(-1), ctx.output().unsqueeze(-1));
        ctx.grad_inputs(|operand| {
            let apart = differences(&ctx.input(0), &ctx.input(1));
            let divisor = norms.eq(constant(0)).where_cond(constant(1), &norms);
            let terms = match p {
                0.0 => apart.zeros_like(),
                1.0 => &g * apart.sign(),
                2.0 => &g / divisor * apart,
                f64::INFINITY => &g * apart.sign() * apart.abs().eq(&norms),
                _ => {
                    let share = apart.eq(constant(0)).where_cond(constant(1), apart.abs() / divisor);
                    &g * apart.sign() * share.pow(p - 1.0)
                }
            };
            if operand == 0 { terms.sum(-2) } else { -terms.sum(-3) }
        })
    })
}

/// The dtype of a loss of some tensors, which must have as many axes.
#[track_caller]
fn loss_dtype(name: &str, tensors: [&Tensor; 3]) -> DType {
    let [a, b, c] = tensors.map(Tensor::shape);
    assert!(a.len() == b.len() && b.len() == c.len(), "{name}: shapes {a:?}, {b:?} and {c:?} need as many axes");
    common_shape(name, &common_shape(name, a, b), c);
    floating(promote(promote(tensors[0].dtype(), tensors[1].dtype()), tensors[2].dtype()))
}

impl Tensor {
    /// The Euclidean distance of each row of `[.., m, width]` from each of `[.., n, width]`, as `[.., m, n]`.
    #[track_caller]
    pub fn cdist(&self, other: &Self) -> Self {
        self.cdist_with(other, 2.0)
    }

    /// As [`Tensor::cdist`], in the norm of any order from 0 on. As in PyTorch, many Euclidean distances come from a
    /// matmul, so that one near zero is off by about a thousandth of the vectors' length.
    #[track_caller]
    pub fn cdist_with(&self, other: &Self, p: f64) -> Self {
        self.expect_float("cdist");
        self.expect_same_dtype("cdist", other);
        assert!(p >= 0.0, "cdist: the order must not be negative, but is {p}");
        let (m, n) = match (self.shape(), other.shape()) {
            (&[.., m, width], &[.., n, other_width]) if width == other_width => (m, n),
            (ours, theirs) => {
                panic!("cdist: expected [.., m, width] and [.., n, width], but got {ours:?} and {theirs:?}")
            }
        };
        common_shape("cdist", self.batch_shape(), other.batch_shape());
        let (dtype, _precision, a, b) = (upcast(self.dtype()), AutocastGuard::off(), self.to_f32(), other.to_f32());
        if p != 2.0 || m.max(n) <= 25 || self.numel().saturating_mul(n).max(other.numel() * m) < MATMUL_FROM {
            return distances(&a, &b, p).to_dtype(dtype);
        }
        let (products, lengths) = ((&a * constant(-2)).matmul(&b.transpose(-1, -2)), b.square().sum(-1).unsqueeze(-2));
        let root = |x: &Self| x.le(constant(0)).where_cond(constant(0), x.abs().sqrt());
        let slope = |x: &Self| x.le(constant(0)).where_cond(constant(f64::INFINITY), x).rsqrt() * constant(0.5);
        (products + a.square().sum(keepdim(-1)) + lengths).with_derivative(root, slope).to_dtype(dtype)
    }

    /// The mean of `1 - cos` where the target is 1, and of the positive part of `cos` where it is -1, for the angles
    /// between the rows of two matrices, or between two vectors.
    #[track_caller]
    pub fn cosine_embedding_loss(&self, other: &Self, target: &Self) -> Self {
        self.cosine_embedding_loss_with(other, target, MarginLoss::new())
    }

    /// As [`Tensor::cosine_embedding_loss`], where a cosine up to the margin costs nothing.
    #[track_caller]
    pub fn cosine_embedding_loss_with(&self, other: &Self, target: &Self, options: impl Into<MarginLoss>) -> Self {
        const NAME: &str = "cosine_embedding_loss";
        const EPS: f64 = 1e-12;
        let MarginLoss { margin, reduction } = options.into();
        assert!(target.rank() <= 1, "{NAME}: expected a target for each row, but its shape is {:?}", target.shape());
        let dtype = loss_dtype(NAME, [self, other, &target.unsqueeze(-1)]);
        let (a, b) = (self.to_f32(), other.to_f32());
        let lengths = ((a.square().sum(-1) + constant(EPS)) * (b.square().sum(-1) + constant(EPS))).sqrt();
        let cosine = (a * b).sum(-1) / lengths;
        let unlike = target.eq(constant(-1)).where_cond((&cosine - margin).clamp_min(constant(0)), constant(0));
        target.eq(constant(1)).where_cond(-cosine + constant(1), unlike).reduce_losses(reduction, dtype)
    }

    /// The mean of the positive part of `target * (other - self)`: a target of 1 ranks this tensor higher.
    #[track_caller]
    pub fn margin_ranking_loss(&self, other: &Self, target: &Self) -> Self {
        self.margin_ranking_loss_with(other, target, MarginLoss::new())
    }

    /// As [`Tensor::margin_ranking_loss`], with a margin added first.
    #[track_caller]
    pub fn margin_ranking_loss_with(&self, other: &Self, target: &Self, options: impl Into<MarginLoss>) -> Self {
        let MarginLoss { margin, reduction } = options.into();
        let dtype = loss_dtype("margin_ranking_loss", [self, other, target]);
        let shortfall = target.to_f32() * (other.to_f32() - self.to_f32()) + margin;
        shortfall.clamp_min(constant(0)).reduce_losses(reduction, dtype)
    }

    /// The mean of the positive part of `1 + |self - positive| - |self - negative|`, for norms along the last axis.
    #[track_caller]
    pub fn triplet_margin_loss(&self, positive: &Self, negative: &Self) -> Self {
        self.triplet_margin_loss_with(positive, negative, TripletMarginLoss::new())
    }

    /// As [`Tensor::triplet_margin_loss`], with any margin and norm.
    #[track_caller]
    pub fn triplet_margin_loss_with(
        &self,
        positive: &Self,
        negative: &Self,
        options: impl Into<TripletMarginLoss>,
    ) -> Self {
        let TripletMarginLoss { margin, p, eps, swap, reduction } = options.into();
        assert!(margin > 0.0, "triplet_margin_loss: the margin must be positive, but is {margin}");
        let dtype = loss_dtype("triplet_margin_loss", [self, positive, negative]);
        let (anchor, positive, negative) = (self.to_f32(), positive.to_f32(), negative.to_f32());
        let near = (&anchor - &positive + eps).vector_norm_with(-1, p);
        let mut far = (anchor - &negative + eps).vector_norm_with(-1, p);
        if swap {
            far = far.minimum((positive - negative + eps).vector_norm_with(-1, p));
        }
        (near + margin - far).clamp_min(constant(0)).reduce_losses(reduction, dtype)
    }
}
