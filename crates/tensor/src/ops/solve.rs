//! Linear systems, inverses, determinants and Cholesky factors of batches of matrices, computed in `f32`.
//!
//! Nothing here reads a value, so nothing can refuse one: a singular matrix gives infinities or NaN.

use tefra_graph::DType;

use super::factor::{Lu, Triangle, upper_cholesky};
use super::options::SolveTriangular;
use super::promotion::common_shape;
use crate::Tensor;
use crate::args::constant;
use crate::autocast::AutocastGuard;
use crate::autograd::ToSave;

#[track_caller]
fn transposed_if(transposes: bool, x: &Tensor) -> Tensor {
    if transposes { x.transpose(-1, -2) } else { x.alias() }
}

/// [`Triangle::substitute`], with gradients.
#[track_caller]
fn substitute(triangle: Triangle, a: &Tensor, b: &Tensor) -> Tensor {
    no_grad!(triangle.substitute(a, b)).with_grad_fn(&[a, b], ToSave::input(0) | ToSave::OUTPUT, move |ctx| {
        let of_b = substitute(triangle.transposed(), &ctx.input(0).transpose(-1, -2), ctx.grad_output);
        ctx.grad_inputs(|operand| {
            if operand == 1 {
                return of_b.clone();
            }
            let (of_a, skipped) = (-of_b.matmul(&ctx.output().transpose(-1, -2)), i32::from(triangle.unit));
            if triangle.upper { of_a.triu(skipped) } else { of_a.tril(-skipped) }
        })
    })
}

/// [`Lu::solve`] with the factors of `a`, and with gradients, which use the same factors.
#[track_caller]
fn solve(lu: Lu, a: &Tensor, b: &Tensor, transposed: bool) -> Tensor {
    no_grad!(lu.solve(b, transposed)).with_grad_fn(&[a, b], ToSave::input(0) | ToSave::OUTPUT, move |ctx| {
        let of_b = solve(lu.clone(), &ctx.input(0), ctx.grad_output, !transposed);
        ctx.grad_inputs(|operand| match operand {
            0 => transposed_if(transposed, &-of_b.matmul(&ctx.output().transpose(-1, -2))),
            _ => of_b.clone(),
        })
    })
}

impl Tensor {
    /// The `x` of `self @ x = b`. Batch axes broadcast. `b` is matrices, or else vectors: one, or one for each matrix.
    ///
    /// ```
    /// # use tefra_tensor::*;
    /// let device = Device::cpu()?;
    /// let x = Tensor::new([[0.0, 2.0], [4.0, 1.0]], &device).solve(&Tensor::new([6.0, 7.0], &device));
    /// assert_eq!(x.to_vec::<f32>()?, [1.0, 3.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn solve(&self, b: &Self) -> Self {
        self.solve_with(b, true)
    }

    /// As [`Tensor::solve`]. Without `left`, the `x` of `x @ self = b`.
    #[track_caller]
    pub fn solve_with(&self, b: &Self, left: bool) -> Self {
        let (_precision, a) = (AutocastGuard::off(), self.square_matrices("solve"));
        if left && (b.rank() == 1 || b.shape() == &a.shape()[..a.rank() - 1]) {
            return self.solve_with(&b.unsqueeze(-1), true).squeeze(-1);
        }
        let x = solve(Lu::of(&a.detach()), &a, &self.right_hand_sides("solve", b, left), !left);
        transposed_if(!left, &x).to_dtype(self.dtype())
    }

    /// As [`Tensor::solve`] for matrices `b`, reading only the upper or the lower triangle of this tensor.
    #[track_caller]
    pub fn solve_triangular(&self, b: &Self, upper: bool) -> Self {
        self.solve_triangular_with(b, SolveTriangular::new().upper(upper))
    }

    /// As [`Tensor::solve_triangular`], from either side or with a diagonal of ones.
    #[track_caller]
    pub fn solve_triangular_with(&self, b: &Self, options: SolveTriangular) -> Self {
        const NAME: &str = "solve_triangular";
        let (_precision, SolveTriangular { upper, left, unitriangular }) = (AutocastGuard::off(), options);
        let (a, b) = (transposed_if(!left, &self.square_matrices(NAME)), self.right_hand_sides(NAME, b, left));
        let x = substitute(Triangle { upper: upper == left, unit: unitriangular }, &a, &b);
        transposed_if(!left, &x).to_dtype(self.dtype())
    }

    /// The inverse of each matrix. To multiply by it, [`Tensor::solve`] is faster and more accurate.
    #[track_caller]
    pub fn inv(&self) -> Self {
        let (_precision, a) = (AutocastGuard::off(), self.square_matrices("inv"));
        let inverse = Lu::of(&a.detach()).solve(&Self::eye(a.size(-1), &a.device()), false);
        let inverse = inverse.with_unary_grad_fn(&a, ToSave::OUTPUT, |ctx| {
            let transposed = ctx.output().transpose(-1, -2);
            -transposed.matmul(ctx.grad_output).matmul(&transposed)
        });
        inverse.to_dtype(self.dtype())
    }

    /// The sign of each matrix's determinant, and the logarithm of its magnitude.
    #[track_caller]
    pub fn slogdet(&self) -> (Self, Self) {
        let (_precision, a) = (AutocastGuard::off(), self.square_matrices("slogdet"));
        let lu = Lu::of(&a.detach());
        let (sign, log) = lu.slogdet();
        let log = log.with_unary_grad_fn(&a, ToSave::input(0), move |ctx| {
            let a = ctx.input(0);
            let inverse = solve(lu.clone(), &a, &Self::eye(a.size(-1), &a.device()), false);
            ctx.grad_output.unsqueeze(-1).unsqueeze(-1) * inverse.transpose(-1, -2)
        });
        (sign.to_dtype(self.dtype()), log.to_dtype(self.dtype()))
    }

    /// The lower triangular `l` of `l @ l^T = self`. Only the lower triangle is read, and the gradient is symmetric. A
    /// matrix that is not positive definite gives NaN.
    #[track_caller]
    pub fn cholesky(&self) -> Self {
        self.cholesky_with(false)
    }

    /// As [`Tensor::cholesky`]. With `upper`, its transpose, from the upper triangle.
    #[track_caller]
    pub fn cholesky_with(&self, upper: bool) -> Self {
        let (_precision, a) = (AutocastGuard::off(), self.square_matrices("cholesky"));
        let factor = upper_cholesky(&transposed_if(!upper, &a.detach()));
        let factor = factor.with_unary_grad_fn(&a, ToSave::OUTPUT, |ctx| {
            // After Murray, *Differentiation of the Cholesky decomposition*, 2016.
            let r = ctx.output();
            let inner = ctx.grad_output.matmul(&r.transpose(-1, -2));
            let symmetric = inner.diagonals("cholesky").ge(constant(0)).where_cond(&inner, inner.transpose(-1, -2));
            let half = substitute(Triangle::UPPER, &r, &(symmetric * constant(0.5)));
            substitute(Triangle::UPPER, &r, &half.transpose(-1, -2))
        });
        transposed_if(!upper, &factor).to_dtype(self.dtype())
    }

    /// These square matrices, in `f32`.
    #[track_caller]
    fn square_matrices(&self, name: &str) -> Self {
        self.expect_float(name);
        let is_square = matches!(self.shape(), [.., rows, columns] if rows == columns);
        assert!(is_square, "{name}: expected square matrices [.., n, n], but the shape is {:?}", self.shape());
        self.to_dtype(DType::F32)
    }

    /// The `b` of a system with these matrices, in `f32` and with a column for each right-hand side.
    #[track_caller]
    fn right_hand_sides(&self, name: &str, b: &Self, left: bool) -> Self {
        self.expect_same_dtype(name, b);
        let (size, shape) = (self.size(-1), b.shape());
        let expected = if left { format!("[.., {size}, k]") } else { format!("[.., k, {size}]") };
        let fits = shape.len() >= 2 && shape[shape.len() - 1 - usize::from(left)] == size;
        assert!(fits, "{name}: matrices of shape {:?} need a b of shape {expected}, but got {shape:?}", self.shape());
        common_shape(name, self.batch_shape(), b.batch_shape());
        transposed_if(!left, &b.to_f32())
    }
}
