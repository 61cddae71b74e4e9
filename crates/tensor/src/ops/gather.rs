//! Reading and writing at the positions that a tensor holds. An index that is negative or too large is an error from the
//! read, which names it and the script's line.

use tefra_graph::{DType, Reduction, Shape};

use crate::args::{Arg, constant};
use crate::autograd::ToSave;
use crate::capture::Composite;
use crate::{Axis, Operand, Tensor};

impl Tensor {
    /// The slices of an axis that a vector of indices names, in its order.
    ///
    /// ```
    /// # use tefra_tensor::*;
    /// let device = Device::cpu()?;
    /// let rows = Tensor::new([[1, 2], [3, 4]], &device).index_select(0, &Tensor::new([1, 1, 0], &device));
    /// assert_eq!(rows.to_vec::<i32>()?, [3, 4, 3, 4, 1, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn index_select(&self, axis: impl Axis, index: &Self) -> Self {
        let (axis, x) = (self.axis("index_select", axis), self.at_least_1d());
        let fits = index.rank() <= 1 && (self.rank() > 0 || index.numel() == 1);
        assert!(fits, "index_select: an index of shape {:?} is no vector for shape {:?}", index.shape(), self.shape());
        let (index, size) = (index.as_index("index_select").flat(), x.shape()[axis]);
        assert!(size > 0 || index.numel() == 0, "index_select: axis {axis} of shape {:?} is empty", self.shape());
        let expanded = index.along(axis, x.rank()).expanded(&x.shape_with(axis, index.numel()));
        let rows = index.clone();
        // Whole slices move together, so the gradient sorts one index for each, not one for each element.
        let result = x
            .detach()
            .gathered(axis, &expanded)
            .with_unary_grad_fn(&x, ToSave::NOTHING, move |ctx| ctx.grad_output.scatter_add_slices(axis, &rows, size))
            .captured_as(|| Composite::IndexSelect(axis), &[Some(&x), Some(&index)]);
        if self.rank() == 0 { result.reshaped(&[]) } else { result }
    }

    /// This tensor, with slice `i` of `source` added to slice `index[i]` of an axis. Repeats add up in their order.
    #[track_caller]
    pub fn index_add(&self, axis: impl Axis, index: &Self, source: &Self) -> Self {
        let (axis, x) = (self.axis("index_add", axis), self.at_least_1d());
        self.expect_same_dtype("index_add", source);
        assert!(index.rank() <= 1, "index_add: the index must be a vector, but its shape is {:?}", index.shape());
        let source = if self.rank() == 0 { source.at_least_1d() } else { source.alias() };
        source.expect_shape("index_add", "a source", &x.shape_with(axis, index.numel()));
        let added = source.scatter_add_slices(axis, &index.as_index("index_add").flat(), x.shape()[axis]);
        (x + added).to_dtype(self.dtype()).reshaped(self.shape())
    }

    /// The transpose of `index_select` from an axis of `size`, in the accumulator's dtype.
    #[track_caller]
    fn scatter_add_slices(&self, axis: usize, index: &Self, size: usize) -> Self {
        let slices = self.movedim(axis, 0);
        let rows = slices.reshaped(&[index.numel(), slices.shape()[1..].iter().product()]);
        rows.scattered(Reduction::Sum, index, size).reshaped(&slices.shape_with(0, size)).movedim(0, axis)
    }

    /// The rows of an embedding matrix `[count, width]` that these integers index, in a new last axis.
    #[track_caller]
    pub fn embedding(&self, weight: &Self) -> Self {
        assert!(weight.rank() == 2, "embedding: the weight must be [count, width], but is {:?}", weight.shape());
        let rows = weight.index_select(0, &self.as_index("embedding").flat());
        rows.reshaped(&[self.shape(), &weight.shape()[1..]].concat())
    }

    /// As [`Tensor::embedding`], but the row `padding_idx`, which may count from the end, gets no gradient.
    #[track_caller]
    pub fn embedding_with(&self, weight: &Self, padding_idx: impl Axis) -> Self {
        let (rows, padding, count) = (self.embedding(weight), padding_idx.signed(), weight.size(0) as isize);
        assert!((-count..count).contains(&padding), "embedding: padding_idx {padding} is not among {count} rows");
        self.eq(padding.rem_euclid(count) as usize).unsqueeze(-1).where_cond(rows.detach(), &rows)
    }

    /// `i64` zeros with a new last axis of `num_classes`, and a one where each of these integers says.
    #[track_caller]
    pub fn one_hot(&self, num_classes: usize) -> Self {
        assert!(num_classes > 0, "one_hot: there must be at least one class");
        let index = self.as_index("one_hot").checked_index(num_classes).unsqueeze(-1);
        index.eq(Self::iota([num_classes][..].into(), self.device())).to_dtype(DType::I64)
    }

    /// For each position of `index`, the element there, with the index in place of the position along `axis`: for a
    /// matrix and axis 1, `result[i][j] = self[i][index[i][j]]`.
    #[track_caller]
    pub fn gather(&self, axis: impl Axis, index: &Self) -> Self {
        let axis = self.axis("gather", axis);
        let Some(expanded) = self.index_per_element("gather", axis, index) else {
            return self.flat().leading(0, 0).reshaped(index.shape());
        };
        let x = self.at_least_1d().narrow_to(&expanded.shape_with(axis, self.shape().get(axis).copied().unwrap_or(1)));
        if expanded.shape()[axis] == 1 { x.gather_one(axis, &expanded) } else { x.gathered(axis, &expanded) }
            .reshaped(index.shape())
    }

    /// A gather of one element from each line along an axis. Its gradient is a comparison, with no scatter.
    #[track_caller]
    pub(super) fn gather_one(&self, axis: usize, index: &Self) -> Self {
        let index = index.clone();
        self.detach().gathered(axis, &index).with_unary_grad_fn(self, ToSave::NOTHING, move |ctx| {
            let positions = ctx.grad_output.zeros_of(ctx.input_shape(0)).arange_along(axis);
            positions.eq(index.checked_index(positions.numel())).where_cond(ctx.grad_output, constant(0))
        })
    }

    /// This tensor with a number, or the elements of a tensor, where [`Tensor::gather`] would read. Of several for one
    /// place the last stays, and it alone gets a gradient.
    #[track_caller]
    pub fn scatter(&self, axis: impl Axis, index: &Self, src: impl Operand) -> Self {
        let (axis, src) = (self.axis("scatter", axis), src.arg());
        let values = match &src {
            Arg::Tensor(src) => self.scatter_source("scatter", index, src),
            _ => src.to_tensor(self.dtype(), self.device()).expanded(&[index.numel()]),
        };
        self.put(&self.scatter_offsets("scatter", axis, index), &values)
    }

    /// This tensor with the elements of `src` added where [`Tensor::gather`] would read. Repeats add up in their order.
    #[track_caller]
    pub fn scatter_add(&self, axis: impl Axis, index: &Self, src: &Self) -> Self {
        let offsets = self.scatter_offsets("scatter_add", self.axis("scatter_add", axis), index);
        self.flat().index_add(0, &offsets, &self.scatter_source("scatter_add", index, src)).reshaped(self.shape())
    }

    /// This tensor with a vector of values at flat offsets, as `torch.put`.
    #[track_caller]
    pub(super) fn put(&self, offsets: &Self, values: &Self) -> Self {
        self.flat().put_slices(0, offsets, values).reshaped(self.shape())
    }

    /// The flat offsets that an index names, as a vector.
    #[track_caller]
    pub(super) fn scatter_offsets(&self, name: &str, axis: usize, index: &Self) -> Self {
        let Some(index) = self.index_per_element(name, axis, index) else { return index.flat() };
        let shape: Shape = if self.rank() == 0 { [1][..].into() } else { self.shape().into() };
        let stride: usize = shape[axis + 1..].iter().product();
        let origins = Self::iota(shape.clone(), self.device()).narrow_to(&index.shape_with(axis, 1));
        (origins + index.checked_index(shape[axis]) * constant(stride)).flat()
    }

    /// The elements of a source that an index uses, as a vector.
    #[track_caller]
    pub(super) fn scatter_source(&self, name: &str, index: &Self, source: &Self) -> Self {
        self.expect_same_dtype(name, source);
        if index.numel() == 0 {
            return source.flat().leading(0, 0);
        }
        let (wanted, given) = (index.at_least_1d(), source.at_least_1d());
        let fits = wanted.rank() == given.rank() && wanted.shape().iter().zip(given.shape()).all(|(a, b)| a <= b);
        assert!(fits, "{name}: a source of shape {:?} does not cover an index of {:?}", source.shape(), index.shape());
        given.narrow_to(wanted.shape()).flat()
    }

    /// An index for `gather` or a scatter, with at least one axis; `None` if it is empty, and then any shape will do.
    #[track_caller]
    fn index_per_element(&self, name: &str, axis: usize, index: &Self) -> Option<Self> {
        let expanded = index.as_index(name).at_least_1d();
        if index.numel() == 0 {
            return None;
        }
        let shape = if self.rank() == 0 { &[1] } else { self.shape() };
        let within =
            |other: usize| if other == axis { shape[axis] > 0 } else { expanded.shape()[other] <= shape[other] };
        assert!(
            expanded.rank() == shape.len() && (0..shape.len()).all(within),
            "{name}: an index of shape {:?} does not fit shape {:?}; it needs as many axes, and no larger ones off axis {axis}",
            index.shape(),
            self.shape()
        );
        Some(expanded)
    }

    /// The first `sizes[axis]` indices of each axis.
    #[track_caller]
    fn narrow_to(&self, sizes: &[usize]) -> Self {
        let mut result = self.alias();
        for (axis, &size) in sizes.iter().enumerate() {
            result = result.leading(axis, size);
        }
        result
    }
}
