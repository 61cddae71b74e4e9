//! The graph's primitives as ONNX's operators.

use std::f64::consts::FRAC_1_SQRT_2;

use tefra::{DType, Result};
use tefra_graph::{Binary, Compare, Op, Reduction, Start, Unary, Window};

use super::draft::{AttributeValue, Id, Item, Operand, Translator};

/// `start` is that of a window which moves.
pub fn translate(to: &mut Translator<'_>, op: &Op, start: usize) -> Result<Id> {
    let (operands, dtype, shape) = (to.operands(), to.value.dtype, &to.value.shape);
    let start_of = |window: &Window| if let Start::Fixed(start) = window.start { start } else { start };
    Ok(match (op, &operands[..]) {
        (Op::Iota, []) => {
            let positions = to.range(0, shape.iter().product(), 1);
            let positions = to.reshape(positions, shape);
            to.cast(positions, dtype)
        }
        (Op::Unary(op), &[x]) => unary(to, *op, x),
        (Op::Binary(op), &[a, b]) => binary(to, *op, [a.id, b.id])?,
        (Op::Compare(op), &[a, b]) => compare(to, *op, [a, b]),
        (Op::Select, &[condition, a, b]) => select(to, condition, [a, b]),
        (Op::Cast | Op::CheckIndex(_), &[x]) => to.in_dtype(x, dtype),
        (Op::Opaque | Op::CheckDivisor | Op::Commit, &[x, ..]) => x.id,
        (Op::Reshape, &[x]) => to.reshape(x.id, shape),
        (Op::Expand, &[x]) => to.expand(x.id, shape),
        (Op::Permute(order), &[x]) => {
            to.node("Transpose", &[x.id], [Vec::from_iter(order.iter().map(|&axis| usize::from(axis))).named("perm")])
        }
        (Op::Slice(window @ Window { axis, step, .. }), &[x]) => {
            // The count of a strided slice that runs to the end is rounded, which no formula gives.
            let is_open = *step > 1 && start_of(window) + shape[*axis] * step.unsigned_abs() >= x.shape[*axis];
            to.slice(x.id, *axis, start_of(window), if is_open { i32::MAX as usize } else { shape[*axis] }, *step)
        }
        (Op::Concat(axis), parts) => {
            to.node("Concat", &Vec::from_iter(parts.iter().map(|part| part.id)), [axis.named("axis")])
        }
        (&Op::Unfold { axis, step }, &[x]) => unfold(to, x, axis, step),
        (Op::Overwrite(window), &[base, update]) => {
            let positions = to.range(start_of(window), update.shape[window.axis], window.step);
            let others = Vec::from_iter((0..shape.len()).filter(|&axis| axis != window.axis));
            let positions = to.along("Unsqueeze", positions, &others);
            let index = to.expand(positions, update.shape);
            to.node("ScatterElements", &[base.id, index, update.id], [window.axis.named("axis")])
        }
        (Op::Reduce(op, axes), &[x]) => {
            let (axes, op_type) = (
                to.sizes(&Vec::from_iter(axes.iter())),
                ["ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin"][*op as usize],
            );
            to.node(
                op_type,
                &[x.id, axes],
                [(shape.len() == x.shape.len()).named("keepdims"), true.named("noop_with_empty_axes")],
            )
        }
        (Op::Cumsum | Op::Scan(Reduction::Sum), &[x]) => {
            let axis = to.number(DType::I64, -1.0);
            to.node("CumSum", &[x.id, axis], [])
        }
        (&Op::Argsort { descending }, &[x]) => argsort(to, x, descending),
        (&Op::Argselect(position), &[x]) => {
            let order = argsort(to, x, false);
            to.slice(order, shape.len() - 1, position, 1, 1)
        }
        (&Op::Gather(axis), &[x, index]) => {
            let whole = to.expand(x.id, &[&shape[..axis], &[x.shape[axis]], &shape[axis + 1..]].concat());
            let index = to.in_dtype(index, DType::I64);
            to.node("GatherElements", &[whole, index], [axis.named("axis")])
        }
        (Op::Scatter(op), &[index, source]) => {
            let (base, index) = (to.filled(op.identity(dtype), dtype, shape), to.in_dtype(index, DType::I64));
            let index = to.along("Unsqueeze", index, &[1]);
            to.node(
                "ScatterND",
                &[base, index, source.id],
                [["add", "mul", "max", "min"][*op as usize].named("reduction")],
            )
        }
        (Op::Matmul, &[a, b]) => {
            let operands = [a, b].map(|operand| to.in_dtype(operand, dtype));
            to.node("MatMul", &operands, [])
        }
        (Op::SparseMatmul, &[dense, index, factors]) => sum_taps(to, dense, index, factors),
        (Op::Custom(kernel), _) => {
            return to.refuse(format_args!("the custom kernel `{}` has no form in ONNX", kernel.name));
        }
        (Op::Random(_), _) => {
            return to.refuse("this draws random numbers even in eval mode, so no file can give the same");
        }
        (Op::Int8Matmul, _) => return to.refuse("this layer is quantized; export the model that it was made from"),
        (Op::Attention(_), _) => return to.refuse("attention with a cache or with dropout cannot be exported"),
        _ => return to.refuse(format_args!("the operation `{}` cannot be exported", op.name())),
    })
}

fn unary(to: &mut Translator<'_>, op: Unary, Operand { id: x, dtype, .. }: Operand<'_>) -> Id {
    let with_number = |to: &mut Translator<'_>, op_type, x, number| {
        let number = to.number(dtype, number);
        to.node(op_type, &[x, number], [])
    };
    let op_type = match op {
        Unary::Neg => "Neg",
        Unary::Abs => "Abs",
        Unary::Exp | Unary::FastExp => "Exp",
        Unary::Log => "Log",
        Unary::Sqrt => "Sqrt",
        Unary::Sin => "Sin",
        Unary::Cos => "Cos",
        Unary::Tan => "Tan",
        Unary::Tanh => "Tanh",
        Unary::Atan => "Atan",
        Unary::Erf => "Erf",
        Unary::Floor => "Floor",
        Unary::Ceil => "Ceil",
        Unary::Round => "Round",
        Unary::Logistic => "Sigmoid",
        Unary::Expm1 => {
            let power = to.node("Exp", &[x], []);
            return with_number(to, "Sub", power, 1.0);
        }
        Unary::Log1p => {
            let sum = with_number(to, "Add", x, 1.0);
            return to.node("Log", &[sum], []);
        }
        Unary::Exp2 => {
            let base = to.number(dtype, 2.0);
            return to.node("Pow", &[base, x], []);
        }
        Unary::Trunc => {
            let choices = [with_number(to, "Less", x, 0.0), to.node("Ceil", &[x], []), to.node("Floor", &[x], [])];
            return to.node("Where", &choices, []);
        }
        Unary::NormalCdf => {
            let scaled = with_number(to, "Mul", x, FRAC_1_SQRT_2);
            let erf = to.node("Erf", &[scaled], []);
            let sum = with_number(to, "Add", erf, 1.0);
            return with_number(to, "Mul", sum, 0.5);
        }
    };
    to.node(op_type, &[x], [])
}

fn binary(to: &mut Translator<'_>, op: Binary, operands: [Id; 2]) -> Result<Id> {
    let op_type = match op {
        Binary::Max if to.value.dtype == DType::Bool => "Or",
        Binary::Min if to.value.dtype == DType::Bool => "And",
        Binary::Add => "Add",
        Binary::Sub => "Sub",
        Binary::Mul => "Mul",
        Binary::Div => "Div",
        Binary::Pow => "Pow",
        Binary::Max => "Max",
        Binary::Min => "Min",
        Binary::And => "BitwiseAnd",
        Binary::Or => "BitwiseOr",
        Binary::Xor => "BitwiseXor",
        Binary::Rem => return Ok(to.node("Mod", &operands, [true.named("fmod")])),
        Binary::Atan2 | Binary::Copysign => {
            return to.refuse(format_args!("the operation `{}` cannot be exported", op.name()));
        }
    };
    Ok(to.node(op_type, &operands, []))
}

fn compare(to: &mut Translator<'_>, op: Compare, operands: [Operand<'_>; 2]) -> Id {
    let is_ordering = matches!(op, Compare::Lt | Compare::Le);
    let operands =
        operands.map(|x| to.in_dtype(x, if is_ordering && x.dtype == DType::Bool { DType::I32 } else { x.dtype }));
    let result = to.node(["Equal", "Equal", "Less", "LessOrEqual"][op as usize], &operands, []);
    if op == Compare::Ne { to.node("Not", &[result], []) } else { result }
}

fn select(to: &mut Translator<'_>, condition: Operand<'_>, [a, b]: [Operand<'_>; 2]) -> Id {
    // An embedding selects between its rows and the same without a gradient.
    if a.id == b.id && a.shape == to.value.shape {
        return a.id;
    }
    // ONNX Runtime has no `Where` of bools or of narrow integers.
    let dtype = if a.dtype.is_float() || a.dtype.size() >= 4 { a.dtype } else { DType::I32 };
    let inputs = [condition.id, to.in_dtype(a, dtype), to.in_dtype(b, dtype)];
    let id = to.node("Where", &inputs, []);
    to.in_dtype(Operand { id, dtype, ..a }, a.dtype)
}

fn unfold(to: &mut Translator<'_>, x: Operand<'_>, axis: usize, step: usize) -> Id {
    let (shape, rank) = (&to.value.shape, x.shape.len());
    // The number of windows is rounded down, which no formula gives. Their last possible start is not.
    let bounds = [0, x.shape[axis] - shape[rank] + 1, step].map(|bound| to.number(DType::I64, bound as f64));
    let (starts, taps) = (to.node("Range", &bounds, []), to.range(0, shape[rank], 1));
    let starts = to.along("Unsqueeze", starts, &[1]);
    let index = to.node("Add", &[starts, taps], []);
    let windows = to.node("Gather", &[x.id, index], [axis.named("axis")]);
    let order = Vec::from_iter((0..=rank).filter(|&other| other != axis + 1).chain([axis + 1]));
    to.node("Transpose", &[windows], [order.named("perm")])
}

fn argsort(to: &mut Translator<'_>, x: Operand<'_>, descending: bool) -> Id {
    let count = to.sizes(&x.shape[x.shape.len() - 1..]);
    to.node("TopK", &[x.id, count], [descending.named("largest")]);
    let indices = to.push(Item::NextOutput);
    to.cast(indices, DType::I32)
}

/// The rows that each tap names, times its factor. A tap outside the rows is left out.
fn sum_taps(to: &mut Translator<'_>, dense: Operand<'_>, index: Operand<'_>, factors: Operand<'_>) -> Id {
    let [first, last] = [0, dense.shape[0] - 1].map(|bound| to.number(index.dtype, bound as f64));
    let held = to.node("Clip", &[index.id, first, last], []);
    let (rows, factors) = (to.node("Gather", &[dense.id, held], []), to.along("Unsqueeze", factors.id, &[2]));
    let (terms, is_inside) = (to.node("Mul", &[rows, factors], []), to.node("Equal", &[index.id, held], []));
    let inputs = [to.along("Unsqueeze", is_inside, &[2]), terms, to.number(dense.dtype, 0.0)];
    let inputs = [to.node("Where", &inputs, []), to.sizes(&[0])];
    to.node("ReduceSum", &inputs, [false.named("keepdims")])
}
