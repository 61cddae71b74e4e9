//! The options of sampling, patches, bags and the losses over sequences and distances.

use std::convert::identity;

use super::{Interpolation, Reduction, list, some_tensor};
use crate::args::List;
use crate::{Sizes, Tensor};

builders! {
    /// For [`Tensor::grid_sample_with`].
    GridSample {
        /// [`Interpolation::Linear`], as by default, [`Interpolation::Nearest`] or [`Interpolation::Cubic`].
        mode(Interpolation): Interpolation = Interpolation::Linear, identity;
        /// What lies outside the image; zeros by default.
        padding_mode(GridPadding): GridPadding = GridPadding::Zeros, identity;
        /// Whether -1 and 1 are the centres of the corner pixels, rather than their outer edges.
        align_corners(bool): bool = false, identity;
    }

    /// For [`Tensor::im2col_with`] and [`Tensor::fold_with`]. A size is one number, or one for each of the two axes.
    Patches {
        /// The distance between patches; 1 by default.
        stride(impl Sizes): List = list(1), list;
        /// The zeros on each side; none by default.
        padding(impl Sizes): List = list(0), list;
        /// The distance between a patch's elements; 1 by default.
        dilation(impl Sizes): List = list(1), list;
    }

    /// For [`Tensor::embedding_bag_with`].
    Bags {
        /// How the rows of a bag combine; [`BagMode::Mean`] by default.
        mode(BagMode): BagMode = BagMode::Mean, identity;
        /// A factor for each index. The mode must be [`BagMode::Sum`].
        per_sample_weights(&Tensor): Option<Tensor> = None, some_tensor;
        /// Whether the last offset is the end of the last bag, and not the start of one.
        include_last_offset(bool): bool = false, identity;
        /// A row that is left out of every bag. It may count from the end.
        padding_idx(i64): Option<i64> = None, Some;
    }

    /// For [`Tensor::ctc_loss_with`].
    CtcLoss {
        /// The class that stands for no label; 0 by default.
        blank(usize): usize = 0, identity;
        /// The mean by default, of each sequence's loss over its target's length.
        reduction(Reduction): Reduction = Reduction::Mean, identity;
        /// Whether a sequence that is too short for its target counts as zero, and not as infinity.
        zero_infinity(bool): bool = false, identity;
    }

    /// For [`Tensor::cosine_embedding_loss_with`] and [`Tensor::margin_ranking_loss_with`].
    MarginLoss {
        /// The margin; 0 by default.
        margin(f64): f64 = 0.0, identity;
        /// The mean by default.
        reduction(Reduction): Reduction = Reduction::Mean, identity;
    }

    /// For [`Tensor::triplet_margin_loss_with`].
    TripletMarginLoss {
        /// How much farther the negative should be than the positive; 1 by default.
        margin(f64): f64 = 1.0, identity;
        /// The order of the norm; 2 by default.
        p(f64): f64 = 2.0, identity;
        /// What is added to each difference; 1e-6 by default.
        eps(f64): f64 = 1e-6, identity;
        /// Whether the negative's distance is to the nearer of the anchor and the positive.
        swap(bool): bool = false, identity;
        /// The mean by default.
        reduction(Reduction): Reduction = Reduction::Mean, identity;
    }
}

from_reduction!(CtcLoss MarginLoss TripletMarginLoss);

/// What [`Tensor::grid_sample_with`] finds outside an image.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum GridPadding {
    /// Zeros.
    #[default]
    Zeros,
    /// The nearest pixel of the edge.
    Border,
    /// The mirror image.
    Reflection,
}

/// How [`Tensor::embedding_bag_with`] combines the rows of a bag.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum BagMode {
    /// Their sum.
    Sum,
    /// Their mean.
    #[default]
    Mean,
    /// The largest in each column. The first of equals gets the gradient.
    Max,
}
