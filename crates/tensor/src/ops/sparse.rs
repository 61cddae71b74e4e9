//! A sparse matrix times a dense one, on which bags of embeddings, grid sampling and resampling are built.

use tefra_graph::{DType, Op, Reduction};

use crate::Tensor;
use crate::args::constant;
use crate::autograd::ToSave;
use crate::primitives::SliceSpec;

/// So few columns, such as the colours of a pixel, are faster one by one than as an axis.
const MAX_UNROLLED_COLUMNS: usize = 4;

/// Where the entries of a sparse matrix are.
#[derive(Clone)]
pub(super) struct Sparsity {
    /// The column of each entry as `i32`, or -1 to leave it out: `[taps, rows]`, or `[entries]` with offsets.
    pub index: Tensor,
    /// `[rows + 1]` in ascending `i32` from 0: where each row's entries start, and where the last one's end.
    pub offsets: Option<Tensor>,
}

impl Sparsity {
    pub fn rows(&self) -> usize {
        self.offsets.as_ref().map_or_else(|| self.index.shape()[1], |offsets| offsets.numel() - 1)
    }

    /// The row of each entry, as a vector. One after the last row's end has the number of rows.
    #[track_caller]
    pub fn entry_rows(&self) -> Tensor {
        let Some(offsets) = &self.offsets else {
            return self.index.arange_along(1).expanded(self.index.shape()).flat();
        };
        let (ends, entries) = (offsets.sliced(SliceSpec::fixed(0, 1), self.rows()), self.index.numel());
        ends.occurrences(entries + 1).scanned(Reduction::Sum).leading(0, entries)
    }

    /// The matrix with these `f32` values at its entries, times a dense one in `f32`.
    #[track_caller]
    pub fn matmul(&self, factors: &Tensor, dense: &Tensor) -> Tensor {
        let operands = Vec::from_iter([dense, &self.index, factors].into_iter().chain(&self.offsets));
        let ([count, width], sparsity) = (dense.dims(), self.clone());
        let product =
            no_grad!(Tensor::primitive(Op::SparseMatmul, &operands, DType::F32, [self.rows(), width][..].into()));
        let to_save = ToSave::needed_by(&[dense, factors], |operand| ToSave::input(1 - operand));
        product.with_grad_fn(&[dense, factors], to_save, move |ctx| {
            let index = &sparsity.index;
            // Each use spreads the gradient over the entries anew, so that it is never stored.
            let spread = || match sparsity.offsets {
                Some(_) => ctx.grad_output.opaque().pad([0, 0, 0, 1]).index_select(0, &sparsity.entry_rows()),
                None => ctx.grad_output.unsqueeze(0),
            };
            let is_narrow = (1..=MAX_UNROLLED_COLUMNS).contains(&width);
            ctx.grad_inputs(|operand| {
                if operand == 0 {
                    // The entries that are left out go to a row before the first.
                    let places = index.flat() + constant(1);
                    let scatter = |terms: Tensor, width| {
                        terms.reshaped(&[index.numel(), width]).scattered(Reduction::Sum, &places, count + 1)
                    };
                    // A GPU would sort the places for each column.
                    let sums = if is_narrow && !index.device().0.is_vulkan() {
                        Tensor::cat(spread().unbind(-1).into_iter().map(|g| scatter(g * ctx.input(1), 1)), 1)
                    } else {
                        scatter(spread() * ctx.input(1).unsqueeze(-1), width)
                    };
                    return sums.sliced(SliceSpec::fixed(0, 1), count);
                }
                let (rows, dense) = (index.maximum(constant(0)), ctx.input(0));
                let products: Tensor = if is_narrow {
                    let columns = dense.unbind(1).into_iter().zip(spread().unbind(-1));
                    columns.map(|(column, g)| column.gathered(0, &rows.flat()).reshaped(rows.shape()) * g).sum()
                } else {
                    (rows.embedding(&dense) * spread()).sum(-1)
                };
                index.ge(constant(0)).where_cond(products, constant(0))
            })
        })
    }

    /// The product along one axis of a tensor, which then has as many elements as the matrix has rows.
    #[track_caller]
    pub fn resample(&self, factors: &Tensor, x: &Tensor, axis: usize) -> Tensor {
        let (lines, size) = (x.movedim(axis, 0), x.shape()[axis]);
        let resampled = self.matmul(factors, &lines.reshaped(&[size, x.numel() / size]));
        resampled.reshaped(&lines.shape_with(0, self.rows())).movedim(0, axis)
    }
}
