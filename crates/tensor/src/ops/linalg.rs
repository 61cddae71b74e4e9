//! Matrix products.

use tefra_graph::{Op, Reduction, Shape, broadcast, shape_of};

use super::options::Addmm;
use crate::args::constant;
use crate::autograd::Needs;
use crate::{Tensor, autocast};

impl Tensor {
    /// The matrix product. Batch axes broadcast; a vector stands for a row on the left and a column on the right.
    #[track_caller]
    pub fn matmul(&self, other: &Self) -> Self {
        self.autocasted().product(&other.autocasted())
    }

    #[track_caller]
    fn product(&self, other: &Self) -> Self {
        let (a, b) = (self.shape(), other.shape());
        assert!(
            !a.is_empty() && !b.is_empty(),
            "matmul: shapes {a:?} and {b:?} must each have an axis; use * for a 0-dim tensor"
        );
        assert!(
            self.dtype() == other.dtype(),
            "matmul: {self:?} and {other:?} differ in dtype; convert one with to_dtype"
        );
        // Two matrices need none of the reshaping below, which would take longer than recording the product.
        if let (&[m, k], &[depth, n]) = (a, b)
            && k == depth
            && self.dtype().is_float()
        {
            return Self::primitive(Op::Matmul, &[self, other], self.dtype(), shape_of(&[m, n]));
        }
        let (a_batch, b_batch) = (&a[..a.len().saturating_sub(2)], &b[..b.len().saturating_sub(2)]);
        let (rows, columns) = (&a[a_batch.len()..a.len() - 1], &b[b_batch.len() + 1..]);
        let (k, depth) = (a[a.len() - 1], b[b_batch.len()]);
        assert!(k == depth, "matmul: shapes {a:?} and {b:?} do not match: the inner sizes are {k} and {depth}");
        let Some(batch) = broadcast(a_batch, b_batch) else {
            panic!("matmul: the batch axes of shapes {a:?} and {b:?} do not broadcast")
        };

        let join = |parts: &[&[usize]]| parts.iter().flat_map(|part| part.iter().copied()).collect::<Shape>();
        let (m, n) = (rows.iter().product(), columns.iter().product());
        let right = other.reshaped(&join(&[b_batch, &[k, n]]));
        // Against one matrix, a batch is just more rows, and the matrix's gradient needs no sum over the batch.
        let (left, shape) = if b_batch.is_empty() {
            let rows = a[..a.len() - 1].iter().product();
            (self.reshaped(&[rows, k]), join(&[&[rows, n]]))
        } else {
            (self.reshaped(&join(&[a_batch, &[m, k]])), join(&[&batch, &[m, n]]))
        };
        let product = if self.dtype().is_float() {
            Self::primitive(Op::Matmul, &[&left, &right], self.dtype(), shape)
        } else {
            let lifted = join(&[&right.shape()[..b_batch.len()], &[1, k, n]]);
            let terms = left.reshaped(&join(&[left.shape(), &[1]])) * right.reshaped(&lifted);
            terms.reduced(Reduction::Sum, [terms.rank() - 2].into_iter().collect(), false).to_dtype(self.dtype())
        };
        product.reshaped(&join(&[&batch, rows, columns]))
    }

    /// The products of two batches of matrices, `[batch, m, k]` and `[batch, k, n]`, with no broadcasting.
    #[track_caller]
    pub fn bmm(&self, other: &Self) -> Self {
        let (a, b) = (self.shape(), other.shape());
        let fits = a.len() == 3 && b.len() == 3 && a[0] == b[0];
        assert!(fits, "bmm: shapes {a:?} and {b:?} are not equally long batches of matrices; matmul broadcasts");
        self.matmul(other)
    }

    /// `self + mat1 @ mat2`, where this tensor broadcasts to the product.
    #[track_caller]
    pub fn addmm(&self, mat1: &Self, mat2: &Self) -> Self {
        self.addmm_product(mat1, mat2) + &*self.autocasted()
    }

    /// `beta * self + alpha * (mat1 @ mat2)`.
    #[track_caller]
    pub fn addmm_with(&self, mat1: &Self, mat2: &Self, options: Addmm) -> Self {
        let Addmm { beta, alpha } = options;
        let addend = Self::full((), beta.to_f64() == 0.0, &self.device()).where_cond(constant(false), self * beta);
        (self.addmm_product(mat1, mat2) * alpha + addend).to_dtype(autocast::lowered(self.dtype()))
    }

    #[track_caller]
    fn addmm_product(&self, mat1: &Self, mat2: &Self) -> Self {
        let (a, b) = (mat1.shape(), mat2.shape());
        assert!(a.len() == 2 && b.len() == 2, "addmm: expected two matrices, but got shapes {a:?} and {b:?}");
        let mat1 = mat1.autocasted();
        self.autocasted().expect_same_dtype("addmm", &mat1);
        self.expect_stretches_to("addmm", "an addend", &[a[0], b[1]]);
        mat1.matmul(mat2)
    }

    /// The product of each element of one vector with each of another, as a matrix.
    #[track_caller]
    pub fn outer(&self, other: &Self) -> Self {
        let (a, b) = (self.shape(), other.shape());
        assert!(a.len() == 1 && b.len() == 1, "outer: expected two vectors, but got shapes {a:?} and {b:?}");
        self.unsqueeze(1) * other
    }

    /// `self @ weight^T + bias`, for a weight `[outputs, inputs]`.
    #[track_caller]
    pub fn linear(&self, weight: &Self, bias: Option<&Self>) -> Self {
        let (x, w) = (self.shape(), weight.shape());
        let fits = matches!(w.len(), 1 | 2) && x.last() == w.last();
        assert!(
            fits,
            "linear: an input of shape {x:?} does not match a weight of shape {w:?}; their last sizes must be equal"
        );
        let product = if let &[outputs, inputs] = w {
            let rows = self.autocasted().reshaped(&[x[..x.len() - 1].iter().product(), inputs]);
            let weight = &*weight.autocasted();
            let product = untracked!(rows.matmul(&weight.transpose(0, 1)));
            // The general rule would give the weight's gradient transposed in memory, and the weight would follow it.
            let product = product.with_rule(
                &[&rows, weight],
                |operand| Needs::input(1 - operand),
                |back| {
                    let g = back.gradient;
                    back.each(|operand| {
                        if operand == 0 { g.matmul(&back.input(1)) } else { g.transpose(0, 1).matmul(&back.input(0)) }
                    })
                },
            );
            product.reshaped(&self.shape_with(x.len() - 1, outputs))
        } else {
            self.matmul(weight)
        };
        let Some(bias) = bias else { return product };
        let fits = broadcast(bias.shape(), product.shape()).is_some_and(|shape| shape[..] == *product.shape());
        assert!(
            fits,
            "linear: a bias of shape {:?} does not match an output of shape {:?}",
            bias.shape(),
            product.shape()
        );
        product + &*bias.autocasted()
    }
}
