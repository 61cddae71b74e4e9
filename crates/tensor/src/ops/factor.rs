//! Factorizations and substitution in `f32`, without gradients. Each halves its matrix until a kernel takes it, so that
//! nearly all the work of a large one is in matmuls. Batch axes broadcast.

use tefra_graph::{DType, Op};

use super::promotion::{common_shape, concat_shapes};
use crate::Tensor;
use crate::args::constant;
use crate::primitives::SliceSpec;

/// The most columns that one kernel eliminates.
const BLOCK: usize = 64;

const ROWS: usize = 2;
const COLUMNS: usize = 1;

/// About half of a size, in whole blocks.
fn half(size: usize) -> usize {
    (size / 2).next_multiple_of(BLOCK)
}

impl Tensor {
    pub(super) fn batch_shape(&self) -> &[usize] {
        &self.shape()[..self.rank() - 2]
    }

    /// The first `count` of the [`ROWS`] or the [`COLUMNS`], and the rest.
    #[track_caller]
    fn cut_at(&self, from_end: usize, count: usize) -> [Self; 2] {
        let axis = self.rank() - from_end;
        [self.leading(axis, count), self.sliced(SliceSpec::fixed(axis, count), self.shape()[axis] - count)]
    }

    /// The four blocks, by rows, of which the first has `count` rows and columns.
    #[track_caller]
    fn quartered(&self, count: usize) -> [[Self; 2]; 2] {
        let [top, bottom] = self.cut_at(ROWS, count);
        [top.cut_at(COLUMNS, count), bottom.cut_at(COLUMNS, count)]
    }

    /// The matrices broadcast to some batch axes, which are then merged.
    #[track_caller]
    fn matrices(&self, batch: &[usize]) -> Self {
        let matrix = &self.shape()[self.rank() - 2..];
        self.expanded(&concat_shapes(&[batch, matrix])).reshaped(&concat_shapes(&[&[batch.iter().product()], matrix]))
    }

    /// The rows that `order`, `[.., rows, 1]`, names.
    #[track_caller]
    fn reordered(&self, order: &Self) -> Self {
        let shape = common_shape("solve", self.shape(), order.shape());
        self.expanded(&shape).gathered(shape.len() - ROWS, &order.expanded(&shape))
    }

    /// [`Op::Lu`] with any batch axes.
    #[track_caller]
    fn eliminated(&self, pivots: bool) -> Self {
        let (matrices, columns) = (self.matrices(self.batch_shape()), self.size(-1) + 2);
        let shape = self.shape_with(self.rank() - 1, columns);
        match self.numel() {
            0 => self.zeros_of(&shape),
            _ => matrices.unary_op(Op::Lu { pivots }, matrices.shape_with(2, columns)).reshaped(&shape),
        }
    }
}

/// Which part of a matrix is read.
#[derive(Clone, Copy)]
pub(super) struct Triangle {
    pub upper: bool,
    /// Whether the diagonal is taken for ones.
    pub unit: bool,
}

impl Triangle {
    pub const LOWER: Self = Self { upper: false, unit: false };
    pub const UPPER: Self = Self { upper: true, unit: false };
    const UNIT_LOWER: Self = Self { upper: false, unit: true };

    pub fn transposed(self) -> Self {
        Self { upper: !self.upper, ..self }
    }

    /// The `x` of `a @ x = b`.
    #[track_caller]
    pub fn substitute(self, a: &Tensor, b: &Tensor) -> Tensor {
        let (Self { upper, unit }, size) = (self, a.size(-1));
        if size <= BLOCK {
            let batch = common_shape("solve", a.batch_shape(), b.batch_shape());
            let (a, b) = (a.matrices(&batch), b.matrices(&batch));
            let x = Tensor::primitive(Op::SolveTriangular { upper, unit }, &[&a, &b], DType::F32, b.shape().into());
            return x.reshaped(&concat_shapes(&[&batch, &b.shape()[1..]]));
        }
        let (blocks, mut x) = (a.quartered(half(size)), b.cut_at(ROWS, half(size)));
        let (first, second) = if upper { (1, 0) } else { (0, 1) };
        x[first] = self.substitute(&blocks[first][first], &x[first]);
        x[second] = self.substitute(&blocks[second][second], &(&x[second] - blocks[second][first].matmul(&x[first])));
        Tensor::cat(x, -2)
    }
}

/// The upper triangular `r` of `r^T @ r = a`, from the upper triangle of `a`.
#[track_caller]
pub(super) fn upper_cholesky(a: &Tensor) -> Tensor {
    let size = a.size(-1);
    if size <= BLOCK {
        // Without pivoting, the `U` of a symmetric matrix is `r` with each row scaled by its diagonal element.
        let symmetric = a.diagonals("cholesky").ge(constant(0)).where_cond(a, a.transpose(-1, -2));
        let [u, _] = symmetric.eliminated(false).cut_at(COLUMNS, size);
        return (&u / u.diagonal_with(0, -2, -1).sqrt().unsqueeze(-1)).triu(0);
    }
    let [[a11, a12], [a21, a22]] = a.quartered(half(size));
    let r11 = upper_cholesky(&a11);
    let r12 = Triangle::LOWER.substitute(&r11.transpose(-1, -2), &a12);
    let r22 = upper_cholesky(&(a22 - r12.transpose(-1, -2).matmul(&r12)));
    Tensor::cat([Tensor::cat([r11, r12], -1), Tensor::cat([a21.zeros_like(), r22], -1)], -2)
}

/// An LU factorization with partial pivoting.
#[derive(Clone)]
pub(super) struct Lu {
    /// `L` below the diagonal, and `U` from it on.
    factors: Tensor,
    /// `[.., rows, 1]`: the row of the matrix that each row of `L @ U` is.
    order: Tensor,
    /// `[.., columns, 1]`: -1 for each step that swapped two rows, and otherwise 1.
    swaps: Tensor,
}

impl Lu {
    /// Of matrices with at least as many rows as columns.
    #[track_caller]
    pub fn of(a: &Tensor) -> Self {
        let columns = a.size(-1);
        if columns <= BLOCK {
            let [factors, notes] = a.eliminated(true).cut_at(COLUMNS, columns);
            let [order, swaps] = notes.cut_at(COLUMNS, 1);
            return Self { factors, order: order.to_dtype(DType::I32), swaps: swaps.leading(a.rank() - ROWS, columns) };
        }
        let count = half(columns);
        let [left, right] = a.cut_at(COLUMNS, count);
        let first = Self::of(&left);
        let ([top, bottom], [a12, a22]) =
            (first.factors.cut_at(ROWS, count), right.reordered(&first.order).cut_at(ROWS, count));
        let u12 = Triangle::UNIT_LOWER.substitute(&top, &a12);
        let second = Self::of(&(a22 - bottom.matmul(&u12)));
        let [settled, rest] = first.order.cut_at(ROWS, count);
        let left = Tensor::cat([top, bottom.reordered(&second.order)], -2);
        Self {
            factors: Tensor::cat([left, Tensor::cat([u12, second.factors], -2)], -1),
            order: Tensor::cat([settled, rest.reordered(&second.order)], -2),
            swaps: Tensor::cat([first.swaps, second.swaps], -2),
        }
    }

    /// The `x` of `a @ x = b`, or of the same with `a` transposed.
    #[track_caller]
    pub fn solve(&self, b: &Tensor, transposed: bool) -> Tensor {
        if !transposed {
            let y = Triangle::UNIT_LOWER.substitute(&self.factors, &b.reordered(&self.order));
            return Triangle::UPPER.substitute(&self.factors, &y);
        }
        let factors = self.factors.transpose(-1, -2);
        let y = Triangle::LOWER.substitute(&factors, b);
        Triangle::UNIT_LOWER.transposed().substitute(&factors, &y).reordered(&self.order.argsort(-2))
    }

    /// The sign of the determinant, and the logarithm of its magnitude.
    #[track_caller]
    pub fn slogdet(&self) -> (Tensor, Tensor) {
        let pivots = self.factors.diagonal_with(0, -2, -1);
        ((pivots.sign() * self.swaps.squeeze(-1)).prod(-1), pivots.abs().log().sum(-1))
    }
}
