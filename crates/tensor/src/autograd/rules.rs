//! The gradient of each primitive. At kinks and ties they agree with PyTorch.

use std::f64::consts::FRAC_2_SQRT_PI;

use tefra_graph::{AxisSet, Binary, Conv, ConvPass, Op, Reduction, Shape, Start, Unary, Window};

use super::tape::{Backward, Needs, OperandGradients};
use crate::Tensor;
use crate::args::constant;
use crate::primitives::Span;

/// What the gradient of each operand needs.
pub fn needs(op: &Op) -> [Needs; 3] {
    let (none, output, first, second) = (Needs::NOTHING, Needs::OUTPUT, Needs::input(0), Needs::input(1));
    match op {
        Op::Unary(
            Unary::Exp | Unary::FastExp | Unary::Expm1 | Unary::Sqrt | Unary::Tan | Unary::Tanh | Unary::Logistic,
        ) => [output; 3],
        Op::Unary(Unary::Neg | Unary::Floor | Unary::Ceil | Unary::Round | Unary::Trunc) => [none; 3],
        Op::Binary(Binary::Add | Binary::Sub) | Op::Reduce(Reduction::Sum, _) => [none; 3],
        Op::Binary(Binary::Mul) | Op::Matmul | Op::Conv(_) => [second, first, none],
        Op::Binary(Binary::Div) => [second, first | second, none],
        Op::Binary(_) => [first | second; 3],
        Op::Reduce(Reduction::Max | Reduction::Min, _) => [first | output; 3],
        Op::Unary(_) | Op::Select | Op::Reduce(..) | Op::Scatter(_) | Op::MaxPool(_) | Op::MaxPoolGrad(_) => [first; 3],
        Op::Gather(_) => [second; 3],
        _ => [none; 3],
    }
}

/// The gradient of one operand.
/// `scalar` is its run-time scalar, and `count` the length of what an overwrite put in.
pub fn gradient(op: &Op, scalar: u64, count: usize, back: &Backward<'_>, operand: usize) -> Tensor {
    let (g, shape) = (back.gradient, back.shape(operand));
    let zeros = |shape: &[usize]| Tensor::filled(0.into(), true, g.dtype(), shape.into(), g.device());
    let span = |&Window { axis, start, step }: &Window| match start {
        Start::Fixed(start) => Span { axis, start, step, moving: false },
        Start::Moving(_) => Span { axis, start: scalar as usize, step, moving: true },
    };
    match (op, operand) {
        (Op::Unary(op), _) => unary(*op, back),
        (Op::Binary(op), _) => binary(*op, back, operand == 0),
        (Op::Select, 1) => back.input(0).where_cond(g, constant(0)),
        (Op::Select, _) => back.input(0).where_cond(constant(0), g),
        (Op::Cast | Op::Expand | Op::Opaque, 0) => g.clone(),
        (Op::Reshape, _) => g.reshaped(shape),
        (Op::Permute(order), _) => {
            let mut inverse: Shape = (0..order.len()).collect();
            inverse.sort_by_key(|&axis| order[axis]);
            g.permuted(&inverse)
        }
        (Op::Slice(window), _) => zeros(shape).overwritten(span(window), g),
        (Op::Overwrite(window), 0) => g.overwritten(span(window), &zeros(&g.shape_with(window.axis, count))),
        (Op::Overwrite(window), _) => g.sliced(span(window), shape[window.axis]),
        (&Op::Unfold { axis, step }, _) => fold(g, shape, axis, step),
        (&Op::Reduce(op, axes), _) => reduction(op, axes, back),
        (Op::Cumsum, _) => g.flip(-1).derive(Op::Cumsum, shape.into()).flip(-1),
        (&Op::Gather(axis), _) => scatter_into(g, shape, axis, &back.input(1)),
        (Op::Scatter(Reduction::Sum), _) => g.gathered(0, &back.input(0).reshaped(&[shape[0], 1]).expanded(shape)),
        (Op::Matmul, 0) => matmul_summed_to(g, &back.input(1).transpose(-1, -2), shape),
        (Op::Matmul, _) => matmul_summed_to(&back.input(0).transpose(-1, -2), g, shape),
        (Op::Conv(conv), _) => convolution(*conv, back, operand),
        (&Op::MaxPool(sliding), 1) => {
            Tensor::primitive(Op::MaxPoolGrad(sliding), &[&back.input(0), g], g.dtype(), shape.into())
        }
        (&Op::MaxPoolGrad(sliding), 1) => {
            Tensor::primitive(Op::MaxPool(sliding), &[&back.input(0), g], g.dtype(), shape.into())
        }
        (Op::MaxPool(_) | Op::MaxPoolGrad(_) | Op::Opaque, _) => zeros(shape),
        _ => panic!("{} has no gradient", op.name()),
    }
}

/// The gradients of the parts of a concatenation.
pub fn split(back: &Backward<'_>, axis: usize, sizes: &[usize]) -> OperandGradients {
    let starts: Vec<_> = sizes.iter().scan(0, |end, size| Some(std::mem::replace(end, *end + size))).collect();
    back.each(|part| back.gradient.sliced(Span::fixed(axis, starts[part]), sizes[part]))
}

/// `a @ b`, summed over the batch axes that `shape` lacks. Those join the inner axis, so the terms never exist apart.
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
    let depth = summed.iter().map(|&axis| a_shape[axis]).product::<usize>() * a_shape[rank - 1];
    let (rows, columns) = (rank - 2, rank - 1);
    let arranged = |x: &Tensor, own: &Shape, order: [&[usize]; 4], matrix: [usize; 2]| {
        let shape: Shape = kept.iter().map(|&axis| own[axis]).chain(matrix).collect();
        x.reshaped(own).permuted(&order.concat()).reshaped(&shape)
    };
    let a = arranged(a, &a_shape, [&kept, &[rows], &summed, &[columns]], [wanted[rows], depth]);
    let b = arranged(b, &b_shape, [&kept, &summed, &[rows], &[columns]], [depth, wanted[columns]]);
    a.matmul(&b).reshaped(shape)
}

/// A rule of several operations computes in `f32`, so that a half type is rounded once.
fn unary(op: Unary, back: &Backward<'_>) -> Tensor {
    let (g, x, y) = (back.gradient, || back.input(0).widened(), || back.output().widened());
    let g = &if matches!(op, Unary::Neg | Unary::Floor | Unary::Ceil | Unary::Round | Unary::Trunc) {
        g.clone()
    } else {
        g.widened()
    };
    match op {
        Unary::Neg => -g,
        Unary::Abs => g * x().sign(),
        Unary::Exp | Unary::FastExp => g * y(),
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
        Unary::NormalCdf => g * x().normal_density(),
        Unary::Floor | Unary::Ceil | Unary::Round | Unary::Trunc => g.zeros_like(),
    }
}

fn binary(op: Binary, back: &Backward<'_>, first: bool) -> Tensor {
    let (g, a, b) = (back.gradient, || back.input(0), || back.input(1));
    let is_long = matches!((op, first), (Binary::Div | Binary::Rem, false) | (Binary::Pow | Binary::Atan2, _));
    let widened = |tensor: Tensor| if is_long { tensor.widened() } else { tensor };
    let (g, a, b) = (&widened(g.clone()), || widened(a()), || widened(b()));
    match (op, first) {
        (Binary::Add, _) | (Binary::Sub | Binary::Rem, true) => g.clone(),
        (Binary::Sub, false) => -g,
        (Binary::Mul, _) => g * back.input(usize::from(first)),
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
        (Binary::Max | Binary::Min, _) => {
            let lost = if (op == Binary::Max) == first { a().lt(b()) } else { a().gt(b()) };
            lost.where_cond(constant(0), a().eq(b()).where_cond(g * constant(0.5), g))
        }
    }
}

fn reduction(op: Reduction, axes: AxisSet, back: &Backward<'_>) -> Tensor {
    let shape = back.shape(0);
    let kept: Shape =
        shape.iter().enumerate().map(|(axis, &size)| if axes.contains(axis) { 1 } else { size }).collect();
    let g = back.gradient.reshaped(&kept);
    let total = |x: &Tensor| x.reduced(Reduction::Sum, axes, true);
    match op {
        Reduction::Sum => g.expanded(shape),
        Reduction::Max | Reduction::Min => {
            let chosen = back.input(0).eq(back.output().reshaped(&kept)).to_dtype(g.dtype());
            g / total(&chosen) * chosen
        }
        // The product of the others, without dividing by zero. The sum of the other zeros is zero too, but it has the
        // right derivative where there is exactly one.
        Reduction::Prod => {
            let x = back.input(0);
            let is_zero = x.eq(constant(0));
            let (zero_part, rest) = (is_zero.where_cond(&x, constant(0)), is_zero.where_cond(constant(1), &x));
            let other_zeros = total(&is_zero) - is_zero;
            let with_one = other_zeros.eq(constant(1)).where_cond(total(&zero_part) - zero_part, constant(0));
            g * (rest.reduced(Reduction::Prod, axes, true) / rest)
                * other_zeros.eq(constant(0)).where_cond(constant(1), with_one)
        }
    }
}

/// The three passes are the partial derivatives of one trilinear form, so each one's gradients are the other two.
fn convolution(conv: Conv, back: &Backward<'_>, operand: usize) -> Tensor {
    let (g, other) = (back.gradient, &back.input(1 - operand));
    let (pass, operands) = match (conv.pass, operand) {
        (ConvPass::Forward, 0) => (ConvPass::InputGrad, [g, other]),
        (ConvPass::Forward, _) => (ConvPass::WeightGrad, [g, other]),
        (ConvPass::InputGrad, 0) => (ConvPass::Forward, [g, other]),
        (ConvPass::InputGrad, _) => (ConvPass::WeightGrad, [other, g]),
        (ConvPass::WeightGrad, 0) => (ConvPass::Forward, [other, g]),
        (ConvPass::WeightGrad, _) => (ConvPass::InputGrad, [other, g]),
    };
    Tensor::primitive(Op::Conv(Conv { pass, ..conv }), &operands, g.dtype(), back.shape(operand).into())
}

/// The transpose of a gather: adds each element of `values` where it came from, in zeros of `shape`.
fn scatter_into(values: &Tensor, shape: &[usize], axis: usize, index: &Tensor) -> Tensor {
    let count = shape.iter().product();
    if count == 0 {
        return Tensor::filled(0.into(), true, values.dtype(), shape.into(), values.device());
    }
    let origin = Tensor::iota(shape.into(), values.device()).sliced(Span::fixed(axis, 0), 1);
    let flat = origin + index.checked_index(shape[axis]) * constant(shape[axis + 1..].iter().product::<usize>());
    values
        .reshaped(&[values.numel(), 1])
        .scattered(Reduction::Sum, &flat.reshaped(&[values.numel()]), count)
        .reshaped(shape)
}

/// The transpose of an unfolding: adds each run back where it lay.
fn fold(runs: &Tensor, shape: &[usize], axis: usize, step: usize) -> Tensor {
    let (count, size, last) = (runs.shape()[axis], runs.size(-1), shape.len());
    let zeros = Tensor::filled(0.into(), true, runs.dtype(), shape.into(), runs.device());
    // Taps `step` apart never overlap, so each group of `step` taps is one copy, padded to a whole step and cut to fit.
    let order: Shape = (0..=axis).chain([last]).chain(axis + 1..last).collect();
    let runs = runs.permuted(&order);
    let group = |first: usize| {
        let taps = runs.sliced(Span::fixed(axis + 1, first), step.min(size - first));
        let room = Tensor::filled(0.into(), true, runs.dtype(), taps.shape_with(axis + 1, step), runs.device());
        let padded =
            if taps.shape() == room.shape() { taps } else { room.overwritten(Span::fixed(axis + 1, 0), &taps) };
        let part = padded.reshaped(&zeros.shape_with(axis, count * step));
        let part = part.sliced(Span::fixed(axis, 0), (count * step).min(shape[axis] - first));
        if part.shape() == shape { part } else { zeros.overwritten(Span::fixed(axis, first), &part) }
    };
    (0..size).step_by(step).map(group).reduce(|sum, part| sum + part).unwrap_or_else(|| zeros.clone())
}
