//! Matmul, and the operations built on it.

use tefra_graph::{DType, Op, Reduction, Shape, broadcast, broadcasts_to, shape_of};

use super::options::Addmm;
use super::promotion::concat_shapes;
use crate::Tensor;
use crate::args::constant;
use crate::autocast::matmul_dtype;
use crate::autograd::ToSave;
use crate::capture::Composite;
use crate::context::{SiteGuard, current_site};

/// The batch axes of a matmul of these shapes, whose inner sizes must match.
#[track_caller]
pub(super) fn matmul_batch(name: &str, a: &[usize], b: &[usize]) -> Shape {
    let (a_batch, b_batch) = (&a[..a.len().saturating_sub(2)], &b[..b.len().saturating_sub(2)]);
    let (k, other_k) = (a[a.len() - 1], b[b_batch.len()]);
    assert!(k == other_k, "{name}: shapes {a:?} and {b:?} do not match: the inner sizes are {k} and {other_k}");
    let Some(batch) = broadcast(a_batch, b_batch) else {
        panic!("{name}: the batch axes of shapes {a:?} and {b:?} do not broadcast")
    };
    batch
}

impl Tensor {
    /// The matrix product. Batch axes broadcast; a vector stands for a row on the left and a column on the right.
    #[track_caller]
    pub fn matmul(&self, other: &Self) -> Self {
        self.autocasted().matmul_no_autocast(&other.autocasted())
    }

    /// The matmul in the dtype of its operands, whatever autocast says.
    #[track_caller]
    fn matmul_no_autocast(&self, other: &Self) -> Self {
        let (a, b) = (self.shape(), other.shape());
        assert!(
            !a.is_empty() && !b.is_empty(),
            "matmul: shapes {a:?} and {b:?} must each have an axis; use * for a 0-dim tensor"
        );
        self.expect_same_dtype("matmul", other);
        // These need none of the reshaping below, which would take longer than recording the matmul.
        if let ([rows @ .., k], &[other_k, n]) = (a, b)
            && *k == other_k
            && self.dtype().is_float()
            && (rows.len() == 1 || rows.len() > 1 && !Self::needs_grad(&[self, other]))
        {
            return Self::primitive(Op::Matmul, &[self, other], self.dtype(), concat_shapes(&[rows, &[n]]));
        }
        let (a_batch, b_batch) = (&a[..a.len().saturating_sub(2)], &b[..b.len().saturating_sub(2)]);
        let (rows, columns) = (&a[a_batch.len()..a.len() - 1], &b[b_batch.len() + 1..]);
        let (k, batch) = (a[a.len() - 1], matmul_batch("matmul", a, b));

        let (m, n) = (rows.iter().product(), columns.iter().product());
        let right = other.reshaped(&concat_shapes(&[b_batch, &[k, n]]));
        // Against one matrix, a batch is just more rows, and the matrix's gradient needs no sum over the batch.
        let (left, shape) = if b_batch.is_empty() {
            let rows = a[..a.len() - 1].iter().product();
            (self.reshaped(&[rows, k]), concat_shapes(&[&[rows, n]]))
        } else {
            (self.reshaped(&concat_shapes(&[a_batch, &[m, k]])), concat_shapes(&[&batch, &[m, n]]))
        };
        let output = if self.dtype().is_float() {
            Self::primitive(Op::Matmul, &[&left, &right], self.dtype(), shape)
        } else {
            let lifted = concat_shapes(&[&right.shape()[..b_batch.len()], &[1, k, n]]);
            let terms = left.reshaped(&concat_shapes(&[left.shape(), &[1]])) * right.reshaped(&lifted);
            terms.reduced(Reduction::Sum, [terms.rank() - 2].into_iter().collect(), false).to_dtype(self.dtype())
        };
        output.reshaped(&concat_shapes(&[&batch, rows, columns]))
    }

    /// The matmul of two batches of matrices, `[batch, m, k]` and `[batch, k, n]`, with no broadcasting.
    #[track_caller]
    pub fn bmm(&self, other: &Self) -> Self {
        let (a, b) = (self.shape(), other.shape());
        let fits = a.len() == 3 && b.len() == 3 && a[0] == b[0];
        assert!(fits, "bmm: shapes {a:?} and {b:?} are not equally long batches of matrices; matmul broadcasts");
        self.matmul(other)
    }

    /// `self + mat1 @ mat2`, where this tensor broadcasts to the result.
    #[track_caller]
    pub fn addmm(&self, mat1: &Self, mat2: &Self) -> Self {
        let (addend, mat1, mat2) = self.addmm_operands(mat1, mat2);
        if !addend.dtype().is_float() || mat1.dtype() != mat2.dtype() || mat1.size(1) != mat2.size(0) {
            return mat1.matmul_no_autocast(&mat2) + addend;
        }
        Self::gemm_with_bias(Op::Matmul, [&mat1, &mat2], shape_of(&[mat1.size(0), mat2.size(1)]), &addend)
    }

    /// `beta * self + alpha * (mat1 @ mat2)`.
    #[track_caller]
    pub fn addmm_with(&self, mat1: &Self, mat2: &Self, options: Addmm) -> Self {
        let Addmm { beta, alpha } = options;
        let (addend, mat1, mat2) = self.addmm_operands(mat1, mat2);
        let dtype = addend.dtype();
        mat1.expect_same_dtype("addmm", &mat2);
        // A half type is rounded once, at the end.
        let (addend, mat1, mat2) =
            if dtype.is_float() { (addend.to_f32(), mat1.to_f32(), mat2.to_f32()) } else { (addend, mat1, mat2) };
        let addend = Self::full((), beta.to_f64() == 0.0, &self.device()).where_cond(constant(false), addend * beta);
        (mat1.matmul_no_autocast(&mat2) * alpha + addend).to_dtype(dtype)
    }

    /// All three in the dtype of the result.
    #[track_caller]
    fn addmm_operands(&self, mat1: &Self, mat2: &Self) -> (Self, Self, Self) {
        let (a, b) = (mat1.shape(), mat2.shape());
        assert!(a.len() == 2 && b.len() == 2, "addmm: expected two matrices, but got shapes {a:?} and {b:?}");
        let (addend, mat1, mat2) = (self.autocasted(), mat1.autocasted(), mat2.autocasted());
        addend.expect_same_dtype("addmm", &mat1);
        self.expect_broadcasts_to("addmm", "an addend", &[a[0], b[1]]);
        (addend.into_owned(), mat1.into_owned(), mat2.into_owned())
    }

    /// A matmul or a convolution, plus an addend of its operands' dtype. A half type is rounded once, after the addition.
    #[track_caller]
    pub(super) fn gemm_with_bias(op: Op, operands: [&Self; 2], shape: Shape, addend: &Self) -> Self {
        if addend.dtype() == DType::F32 {
            return Self::primitive(op, &operands, DType::F32, shape) + addend;
        }
        let sums = no_grad!(Self::primitive(op.clone(), &operands, DType::F32, shape));
        let mut proxy = addend.zeros_of(sums.shape());
        if Self::needs_grad(&operands) {
            proxy = proxy.with_primitive_grad_fn(op, 0, &operands, current_site());
        }
        sums.add_bias_and_round(&proxy, addend)
    }

    /// These `f32` sums plus a bias, rounded once to the bias's half type. The gradient goes to the bias and to `proxy`,
    /// which stands on the tape for the sums, so that their backward function runs in the half type.
    #[track_caller]
    fn add_bias_and_round(&self, proxy: &Self, bias: &Self) -> Self {
        let result = no_grad!((self + bias.to_f32()).to_dtype(bias.dtype()));
        result.with_grad_fn(&[proxy, bias], ToSave::NOTHING, |ctx| ctx.grad_inputs(|_| ctx.grad_output.clone()))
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
        let shape = concat_shapes(&[&x[..x.len() - 1], &w[..w.len() - 1]]);
        if let Some(bias) = bias {
            let fits = broadcasts_to(bias.shape(), &shape);
            assert!(fits, "linear: a bias of shape {:?} does not match an output of shape {shape:?}", bias.shape());
        }
        if w.len() == 1 {
            return self.matmul(weight).add_bias(bias);
        }
        self.linear_by_matrix(weight, bias, &shape).captured_as(|| Composite::Linear, &[Some(self), Some(weight), bias])
    }

    #[track_caller]
    fn linear_by_matrix(&self, weight: &Self, bias: Option<&Self>, shape: &[usize]) -> Self {
        let (x, [outputs, inputs]) = (self.shape(), weight.dims());
        if bias.is_none() && !Self::needs_grad(&[self, weight]) {
            return self.autocasted().matmul_no_autocast(&weight.autocasted().transpose(0, 1));
        }
        let count = x[..x.len() - 1].iter().product();
        let (rows, weight) = (self.autocasted().reshaped(&[count, inputs]), &*weight.autocasted());
        // Matmul's own backward function would give the weight's gradient transposed in memory, and the updated weight
        // would take that layout.
        let to_save = ToSave::needed_by(&[&rows, weight], |operand| ToSave::input(1 - operand));
        let with_backward = |output: Self| {
            output.with_grad_fn(&[&rows, weight], to_save, move |ctx| {
                let g = ctx.grad_output.reshaped(&[count, outputs]);
                ctx.grad_inputs(|operand| {
                    if operand == 0 { g.matmul(&ctx.input(1)) } else { g.transpose(0, 1).matmul(&ctx.input(0)) }
                })
            })
        };
        let (_site, dtype) = (SiteGuard::here(), rows.dtype());
        let is_half = matches!(dtype, DType::BF16 | DType::F16) && weight.dtype() == dtype;
        match bias.filter(|bias| is_half && matmul_dtype(bias.dtype()) == dtype) {
            Some(bias) => {
                let operands = [&rows, &no_grad!(weight.transpose(0, 1))];
                let sums = no_grad!(
                    Self::primitive(Op::Matmul, &operands, DType::F32, shape_of(&[count, outputs])).reshaped(shape)
                );
                sums.add_bias_and_round(&with_backward(rows.zeros_of(shape)), &bias.autocasted())
            }
            None => with_backward(no_grad!(rows.matmul(&weight.transpose(0, 1)).reshaped(shape))).add_bias(bias),
        }
    }

    #[track_caller]
    fn add_bias(self, bias: Option<&Self>) -> Self {
        match bias {
            Some(bias) => self + &*bias.autocasted(),
            None => self,
        }
    }
}
