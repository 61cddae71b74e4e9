//! Bags of embeddings: the sum, the mean or the largest of each group of rows.

use tefra_graph::{DType, Reduction};

use super::options::{BagMode, Bags};
use super::sparse::Sparsity;
use crate::Tensor;
use crate::args::constant;

const NAME: &str = "embedding_bag";

/// The bounds of the bags among `count` indices. An offset that is out of order is a fault, and shows as -1.
#[track_caller]
fn bounds(offsets: &Tensor, count: usize, include_last_offset: bool) -> Tensor {
    let fits = offsets.rank() == 1 && offsets.numel() >= usize::from(include_last_offset);
    assert!(fits, "{NAME}: expected a vector of offsets, but the shape is {:?}", offsets.shape());
    let offsets = offsets.as_index(NAME);
    let is_first = offsets.arange_along(0).eq(constant(0));
    let is_in_order = is_first.where_cond(offsets.eq(constant(0)), offsets.ge(offsets.delayed(0.0)));
    let starts = is_in_order.where_cond(&offsets, constant(-1)).checked_index(count + 1);
    let end = Tensor::filled(count.into(), true, DType::I32, &[usize::from(!include_last_offset)], offsets.device());
    Tensor::cat([starts, end], 0)
}

/// The largest of each bag's rows, or zeros.
#[track_caller]
fn largest(bags: &Sparsity, weight: &Tensor) -> Tensor {
    let (index, count, [_, width]) = (bags.index.flat(), bags.rows(), weight.dims());
    // The entries that are left out make one more bag.
    let owner = index.ge(constant(0)).where_cond(bags.entry_rows(), constant(count));
    let index = index.maximum(constant(0));
    let rows = weight.detach().index_select(0, &index);
    let mut largest = rows.scattered(Reduction::Max, &owner, count + 1);
    if Tensor::needs_grad(&[weight]) && index.numel() > 0 {
        let is_largest = rows.eq(largest.index_select(0, &owner)).logical_or(rows.isnan());
        let last = constant(index.numel() - 1);
        let first = is_largest.where_cond(rows.arange_along(0), &last).scattered(Reduction::Min, &owner, count + 1);
        let chosen = index.gathered(0, &first.minimum(last).flat()).reshaped(&[count + 1, width]);
        largest = largest.with_gradient_of(&weight.gathered(0, &chosen));
    } else {
        largest = largest.with_zero_gradient(&[weight]);
    }
    owner.occurrences(count + 1).gt(constant(0)).unsqueeze(1).where_cond(largest, constant(0)).leading(0, count)
}

impl Tensor {
    /// The mean of each bag of the rows of `weight` that these integers index, without storing those rows. The bags
    /// are the rows of a matrix, or else the parts of a vector that start at `offsets`. An empty one gives zeros.
    ///
    /// ```
    /// # use tefra_tensor::*;
    /// let device = Device::cpu()?;
    /// let (weight, ids) = (Tensor::new([[1.0], [2.0], [6.0]], &device), Tensor::new([0, 1, 2], &device));
    /// assert_eq!(ids.embedding_bag(&weight, Some(&Tensor::new([0, 1], &device))).to_vec::<f32>()?, [1.0, 4.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn embedding_bag(&self, weight: &Self, offsets: Option<&Self>) -> Self {
        self.embedding_bag_with(weight, offsets, Bags::new())
    }

    /// As [`Tensor::embedding_bag`], in any mode.
    #[track_caller]
    pub fn embedding_bag_with(&self, weight: &Self, offsets: Option<&Self>, options: Bags) -> Self {
        let Bags { mode, per_sample_weights, include_last_offset, padding_idx } = options;
        weight.expect_float(NAME);
        assert!(weight.rank() == 2, "{NAME}: the weight must be [count, width], but is {:?}", weight.shape());
        let (count, table) = (weight.shape()[0] as i64, weight.to_f32());
        let mut index = self.as_index(NAME).checked_index(count as usize);
        if let Some(padding) = padding_idx {
            assert!((-count..count).contains(&padding), "{NAME}: padding_idx {padding} is not among {count} rows");
            index = index.eq(padding.rem_euclid(count)).where_cond(constant(-1), &index);
        }
        let bags = match (self.rank(), offsets) {
            (2, None) => Sparsity { index: index.t(), offsets: None },
            (1, Some(offsets)) => Sparsity { index, offsets: Some(bounds(offsets, self.numel(), include_last_offset)) },
            _ => panic!("{NAME}: expected a matrix, or a vector with offsets, but got {self:?} and {offsets:?}"),
        };
        let ones = table.zeros_of(bags.index.shape()).ones_like();
        let result = match (mode, per_sample_weights) {
            (BagMode::Sum, Some(factors)) => {
                factors.expect_shape(NAME, "per_sample_weights", self.shape());
                bags.matmul(&factors.to_f32().transpose(0, -1), &table)
            }
            (_, Some(_)) => panic!("{NAME}: per_sample_weights need BagMode::Sum, but the mode is {mode:?}"),
            (BagMode::Sum, None) => bags.matmul(&ones, &table),
            (BagMode::Mean, None) => {
                let counted = Sparsity { index: bags.index.minimum(constant(0)), ..bags.clone() };
                let sizes = counted.matmul(&ones, &Self::ones([1, 1], &self.device()));
                bags.matmul(&ones, &table) / sizes.maximum(constant(1))
            }
            (BagMode::Max, None) => largest(&bags, &table),
        };
        result.to_dtype(weight.dtype())
    }
}
