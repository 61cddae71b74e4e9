//! The backward function of each primitive. At kinks and ties they agree with PyTorch.

use std::f64::consts::{FRAC_2_SQRT_PI, LN_2};
use std::sync::Arc;

use tefra_graph::{AxisSet, Binary, Conv, ConvPass, Op, Reduction, Shape, Site, Unary};

use super::node::{BackwardCtx, GradFn, ToSave};
use crate::Tensor;
use crate::args::constant;
use crate::primitives::SliceSpec;

impl Tensor {
    /// Puts the result of a primitive on the tape.
    pub(crate) fn with_primitive_grad_fn(self, op: Op, scalar: u64, inputs: &[&Self], site: Site) -> Self {
        if let Op::Concat(axis) = op {
            let sizes = inputs.iter().map(|input| input.shape()[axis]);
            let slices: Vec<_> = sizes.scan(0, |end, size| Some((std::mem::replace(end, *end + size), size))).collect();
            let split = GradFn::Custom(Arc::new(move |ctx| {
                ctx.grad_inputs(|input| {
                    ctx.grad_output.sliced(SliceSpec::fixed(axis, slices[input].0), slices[input].1)
                })
            }));
            return self.attach_grad_fn(split, inputs, |_| ToSave::NOTHING, site);
        }
        let to_save = to_save(&op);
        let length = if let Op::Overwrite(window) = &op { inputs[1].shape()[window.axis] } else { 0 };
        self.attach_grad_fn(GradFn::Primitive { op, scalar, length }, inputs, |input| to_save[input], site)
    }
}

/// The tensors to save for the gradient of each input.
fn to_save(op: &Op) -> [ToSave; 3] {
    let (none, output, first, second) = (ToSave::NOTHING, ToSave::OUTPUT, ToSave::input(0), ToSave::input(1));
    match op {
        Op::Unary(
            Unary::Exp
            | Unary::FastExp
            | Unary::Exp2
            | Unary::Expm1
            | Unary::Sqrt
            | Unary::Tan
            | Unary::Tanh
            | Unary::Logistic,
        ) => [output; 3],
        Op::Unary(Unary::Neg | Unary::Floor | Unary::Ceil | Unary::Round | Unary::Trunc) => [none; 3],
        Op::Binary(Binary::Add | Binary::Sub) | Op::Reduce(Reduction::Sum, _) => [none; 3],
        Op::Binary(Binary::Mul) | Op::Matmul | Op::Conv(_) => [second, first, none],
        Op::Binary(Binary::Div) => [second, first | second, none],
        Op::Binary(_) | Op::Scatter(Reduction::Prod) => [first | second; 3],
        Op::Reduce(Reduction::Max | Reduction::Min, _) => [first | output; 3],
        Op::Unary(_) | Op::Select | Op::Reduce(..) | Op::Scatter(_) | Op::MaxPool(_) | Op::MaxPoolGrad(_) => [first; 3],
        Op::Gather(_) => [second; 3],
        _ => [none; 3],
    }
}

/// The gradient of one input. See [`GradFn::Primitive`] for `scalar` and `length`.
pub fn grad_input(op: &Op, scalar: u64, length: usize, ctx: &BackwardCtx<'_>, input: usize) -> Tensor {
    let (g, shape) = (ctx.grad_output, ctx.input_shape(input));
    let spec = |window| SliceSpec::of(window, scalar);
    match (op, input) {
        (Op::Unary(op), _) => unary(*op, ctx),
        (Op::Binary(op), _) => binary(*op, ctx, input == 0),
        (Op::Select, 1) => ctx.input(0).where_cond(g, constant(0)),
        (Op::Select, _) => ctx.input(0).where_cond(constant(0), g),
        (Op::Cast | Op::Expand | Op::Opaque, 0) => g.clone(),
        (Op::Reshape, _) => g.reshaped(shape),
        (Op::Permute(order), _) => {
            let mut inverse: Shape = (0..order.len()).collect();
            inverse.sort_by_key(|&axis| order[axis]);
            g.permuted(&inverse)
        }
        // A flip undoes itself.
        (Op::Slice(window), _) if window.step == -1 && g.shape() == shape => g.sliced(spec(window), shape[window.axis]),
        (Op::Slice(window), _) => g.zeros_of(shape).overwritten(spec(window), g),
        (Op::Overwrite(window), 0) => g.overwritten(spec(window), &g.zeros_of(&g.shape_with(window.axis, length))),
        (Op::Overwrite(window), _) => g.sliced(spec(window), shape[window.axis]),
        (&Op::Unfold { axis, step }, _) => fold(g, shape, axis, step),
        (&Op::Reduce(op, axes), _) => reduction(op, axes, ctx),
        (Op::Cumsum, _) => g.flip(-1).unary_op(Op::Cumsum, shape.into()).flip(-1),
        (&Op::Gather(axis), _) => scatter_into(g, shape, axis, &ctx.input(1)),
        (Op::Scatter(Reduction::Sum), _) => g.gathered(0, &ctx.input(0).reshaped(&[shape[0], 1]).expanded(shape)),
        (Op::Scatter(Reduction::Prod), _) => {
            let index = ctx.input(0);
            let among = |op, x: &Tensor| x.scattered(op, &index, g.shape()[0]).index_select(0, &index);
            product_gradient(&g.index_select(0, &index), &ctx.input(1), among)
        }
        (Op::Matmul, 0) => matmul_summed_to(g, &ctx.input(1).transpose(-1, -2), shape),
        (Op::Matmul, _) => matmul_summed_to(&ctx.input(0).transpose(-1, -2), g, shape),
        (Op::Conv(conv), _) => convolution(*conv, ctx, input),
        (&Op::MaxPool(sliding), 1) => {
            Tensor::primitive(Op::MaxPoolGrad(sliding), &[&ctx.input(0), g], g.dtype(), shape.into())
        }
        (&Op::MaxPoolGrad(sliding), 1) => {
            Tensor::primitive(Op::MaxPool(sliding), &[&ctx.input(0), g], g.dtype(), shape.into())
        }
        (Op::MaxPool(_) | Op::MaxPoolGrad(_) | Op::Opaque, _) => g.zeros_of(shape),
        _ => panic!("{} has no gradient", op.name()),
    }
}

/// `a @ b`, summed over the batch axes that `shape` lacks. They are folded into K, so the terms are never stored.
fn matmul_summed_to(a: &Tensor, b: &Tensor, shape: &[usize]) -> Tensor {
    let rank = a.rank().max(b.rank());
    let padded = |shape: &[usize]| -> Shape {
        std::iter::repeat_n(1, rank - shape.len()).chain(shape.iter().copied()).collect()
    };
    let (a_shape, b_shape, wanted) = (padded(a.shape()), padded(b.shape()), padded(shape));
    let is_summed = |axis: &usize| wanted[*axis] == 1 && a_shape[*axis] != 1;
    if !(0..rank - 2).any(|axis| is_summed(&axis)) {
        return a.matmul(b);
    }
    let (summed, kept): (Shape, Shape) = (0..rank - 2).partition(is_summed);
    let k = summed.iter().map(|&axis| a_shape[axis]).product::<usize>() * a_shape[rank - 1];
    let (rows, columns) = (rank - 2, rank - 1);
    let arranged = |x: &Tensor, own: &Shape, order: [&[usize]; 4], matrix: [usize; 2]| {
        let shape: Shape = kept.iter().map(|&axis| own[axis]).chain(matrix).collect();
        x.reshaped(own).permuted(&order.concat()).reshaped(&shape)
    };
    let a = arranged(a, &a_shape, [&kept, &[rows], &summed, &[columns]], [wanted[rows], k]);
    let b = arranged(b, &b_shape, [&kept, &summed, &[rows], &[columns]], [k, wanted[columns]]);
    a.matmul(&b).reshaped(shape)
}

/// A formula of several operations is computed in `f32`, so that a half type is rounded once.
fn unary(op: Unary, ctx: &BackwardCtx<'_>) -> Tensor {
    let (x, y) = (|| ctx.input(0).to_f32(), || ctx.output().to_f32());
    let is_exact = matches!(op, Unary::Neg | Unary::Floor | Unary::Ceil | Unary::Round | Unary::Trunc);
    let g = &if is_exact { ctx.grad_output.clone() } else { ctx.grad_output.to_f32() };
    match op {
        Unary::Neg => -g,
        Unary::Abs => g * x().sign(),
        Unary::Exp | Unary::FastExp => g * y(),
        Unary::Exp2 => g * y() * constant(LN_2),
        Unary::Atan => g / (x().square() + constant(1)),
        Unary::Expm1 => g * (y() + constant(1)),
        Unary::Log => g / x(),
        Unary::Log1p => g / (x() + constant(1)),
        Unary::Sqrt => g / (y() + y()),
        Unary::Sin => g * x().cos(),
        Unary::Cos => -g * x().sin(),
        Unary::Tan => g * (y().square() + constant(1)),
        Unary::Tanh => g * (-y().square() + constant(1)),
        Unary::Erf => g * (-x().square()).exp() * constant(FRAC_2_SQRT_PI),
        Unary::Logistic => g * (-y() + constant(1)) * y(),
        Unary::NormalCdf => g * x().normal_pdf(),
        Unary::Floor | Unary::Ceil | Unary::Round | Unary::Trunc => g.zeros_like(),
    }
}

fn binary(op: Binary, ctx: &BackwardCtx<'_>, first: bool) -> Tensor {
    let is_multi_step = matches!((op, first), (Binary::Div | Binary::Rem, false) | (Binary::Pow | Binary::Atan2, _));
    let to_f32 = |tensor: Tensor| if is_multi_step { tensor.to_f32() } else { tensor };
    let (g, a, b) = (&to_f32(ctx.grad_output.clone()), || to_f32(ctx.input(0)), || to_f32(ctx.input(1)));
    match (op, first) {
        (Binary::Add, _) | (Binary::Sub | Binary::Rem, true) => g.clone(),
        (Binary::Sub, false) => -g,
        (Binary::Mul, _) => g * ctx.input(usize::from(first)),
        (Binary::Div, true) => g / b(),
        (Binary::Div, false) => -g * (a() / b() / b()),
        (Binary::Rem, false) => -g * (a() / b()).trunc(),
        (Binary::Pow, true) => b().eq(constant(0)).where_cond(constant(0), g * (b() * a().pow(b() - constant(1)))),
        (Binary::Pow, false) => {
            let flat = a().eq(constant(0)).logical_and(b().ge(constant(0)));
            g * flat.where_cond(constant(0), a().pow(b()) * a().log())
        }
        (Binary::Atan2, _) => {
            let radius = a().square() + b().square();
            radius.eq(constant(0)).where_cond(constant(0), g * if first { b() } else { -a() } / &radius)
        }
        (Binary::Copysign, true) => g * a().sign() * g.ones_like().copysign(b()),
        (Binary::Copysign | Binary::And | Binary::Or | Binary::Xor, _) => g.zeros_like(),
        (Binary::Max | Binary::Min, _) => {
            let lost = if (op == Binary::Max) == first { a().lt(b()) } else { a().gt(b()) };
            lost.where_cond(constant(0), a().eq(b()).where_cond(g * constant(0.5), g))
        }
    }
}

fn reduction(op: Reduction, axes: AxisSet, ctx: &BackwardCtx<'_>) -> Tensor {
    let shape = ctx.input_shape(0);
    let kept: Shape =
        shape.iter().enumerate().map(|(axis, &size)| if axes.contains(axis) { 1 } else { size }).collect();
    let g = ctx.grad_output.reshaped(&kept);
    let total = |x: &Tensor| x.reduced(Reduction::Sum, axes, true);
    match op {
        Reduction::Sum => g.expanded(shape),
        Reduction::Max | Reduction::Min => {
            let chosen = ctx.input(0).eq(ctx.output().reshaped(&kept)).to_dtype(g.dtype());
            g / total(&chosen) * chosen
        }
        Reduction::Prod => product_gradient(&g, &ctx.input(0), |op, x| x.reduced(op, axes, true)),
    }
}

/// `g` times the product of each element's fellow factors, without dividing by zero. `among` reduces each group of
/// factors, in a shape that broadcasts to `x`.
fn product_gradient(g: &Tensor, x: &Tensor, among: impl Fn(Reduction, &Tensor) -> Tensor) -> Tensor {
    let is_zero = x.eq(constant(0));
    let (zero_part, rest) = (is_zero.where_cond(x, constant(0)), is_zero.where_cond(constant(1), x));
    let other_zeros = among(Reduction::Sum, &is_zero) - is_zero;
    // The sum of the other zeros is zero too, but it has the right derivative where there is exactly one.
    let with_one = other_zeros.eq(constant(1)).where_cond(among(Reduction::Sum, &zero_part) - zero_part, constant(0));
    g * (among(Reduction::Prod, &rest) / rest) * other_zeros.eq(constant(0)).where_cond(constant(1), with_one)
}

/// The pass that gives the gradient of one operand of another, and its operands. The three passes are the partial
/// derivatives of one trilinear form, so each one's gradients are the other two.
pub fn conv_gradient_pass<'a>(
    pass: ConvPass,
    input: usize,
    g: &'a Tensor,
    other: &'a Tensor,
) -> (ConvPass, [&'a Tensor; 2]) {
    match (pass, input) {
        (ConvPass::Forward, 0) => (ConvPass::InputGrad, [g, other]),
        (ConvPass::Forward, _) => (ConvPass::WeightGrad, [g, other]),
        (ConvPass::InputGrad, 0) => (ConvPass::Forward, [g, other]),
        (ConvPass::InputGrad, _) => (ConvPass::WeightGrad, [other, g]),
        (ConvPass::WeightGrad, 0) => (ConvPass::Forward, [other, g]),
        (ConvPass::WeightGrad, _) => (ConvPass::InputGrad, [other, g]),
    }
}

fn convolution(conv: Conv, ctx: &BackwardCtx<'_>, input: usize) -> Tensor {
    let (g, other) = (ctx.grad_output, &ctx.input(1 - input));
    let (pass, operands) = conv_gradient_pass(conv.pass, input, g, other);
    Tensor::primitive(Op::Conv(Conv { pass, ..conv }), &operands, g.dtype(), ctx.input_shape(input).into())
}

/// The transpose of a gather: adds each element of `values` where it came from, in zeros of `shape`.
fn scatter_into(values: &Tensor, shape: &[usize], axis: usize, index: &Tensor) -> Tensor {
    let count = shape.iter().product();
    if count == 0 {
        return values.zeros_of(shape);
    }
    let origin = Tensor::iota(shape.into(), values.device()).sliced(SliceSpec::fixed(axis, 0), 1);
    let flat = origin + index.checked_index(shape[axis]) * constant(shape[axis + 1..].iter().product::<usize>());
    values
        .reshaped(&[values.numel(), 1])
        .scattered(Reduction::Sum, &flat.reshaped(&[values.numel()]), count)
        .reshaped(shape)
}

/// The transpose of `unfold`: adds each window back where it came from.
fn fold(windows: &Tensor, shape: &[usize], axis: usize, step: usize) -> Tensor {
    let (count, size, last) = (windows.shape()[axis], windows.size(-1), shape.len());
    let zeros = windows.zeros_of(shape);
    // Taps `step` apart never overlap, so each group of `step` taps is one copy, padded to a whole step and cut to fit.
    let order: Shape = (0..=axis).chain([last]).chain(axis + 1..last).collect();
    let windows = windows.permuted(&order);
    let group = |first: usize| {
        let taps = windows.sliced(SliceSpec::fixed(axis + 1, first), step.min(size - first));
        let zero_step = windows.zeros_of(&taps.shape_with(axis + 1, step));
        let padded = if taps.shape() == zero_step.shape() {
            taps
        } else {
            zero_step.overwritten(SliceSpec::fixed(axis + 1, 0), &taps)
        };
        let part = padded.reshaped(&zeros.shape_with(axis, count * step));
        let part = part.sliced(SliceSpec::fixed(axis, 0), (count * step).min(shape[axis] - first));
        if part.shape() == shape { part } else { zeros.overwritten(SliceSpec::fixed(axis, first), &part) }
    };
    (0..size).step_by(step).map(group).reduce(|sum, part| sum + part).unwrap_or_else(|| zeros.clone())
}
