//! Layers as the operators that ONNX has for them, which runtimes have kernels for.

use tefra::options::Approximate;
use tefra::{DType, Result};
use tefra_graph::{Cell, Recurrence};
use tefra_tensor::internal::{Composite, WindowAxis};

use super::draft::{AttributeValue, Id, Item, Operand, Translator};
use crate::operators::gate_order;
use crate::proto::AttributeProto;

pub fn translate(to: &mut Translator<'_>, composite: &Composite) -> Result<Id> {
    let (x, dtype) = (to.operands()[0], to.value.dtype);
    let activation = |to: &mut Translator<'_>, op_type, attributes: Vec<_>| {
        let x = to.in_dtype(x, dtype);
        to.node(op_type, &[x], attributes)
    };
    Ok(match *composite {
        Composite::Linear => linear(to, x),
        Composite::Conv { is_transposed, ref axes, groups } => convolution(to, x, is_transposed, axes, groups),
        Composite::Pool { ref axes, ceil_mode, counts_padding } => {
            let mut attributes = window_attributes(axes, vec![0; axes.len()]);
            attributes.extend(
                [ceil_mode.named("ceil_mode")]
                    .into_iter()
                    .chain(counts_padding.map(|counts| counts.named("count_include_pad"))),
            );
            let op_type = if counts_padding.is_some() { "AveragePool" } else { "MaxPool" };
            in_batch(to, x, axes.len(), |to, x| to.node(op_type, &[x], attributes))
        }
        Composite::LayerNorm(axis, epsilon) => {
            norm(to, "LayerNormalization", &x.shape[axis..], 2, epsilon, Some(axis.named("axis")))
        }
        Composite::RmsNorm(axis, epsilon) => {
            norm(to, "RMSNormalization", &x.shape[axis..], 1, epsilon, Some(axis.named("axis")))
        }
        Composite::GroupNorm(groups, epsilon) if groups == x.shape[1] && x.shape.len() > 2 => {
            norm(to, "InstanceNormalization", &x.shape[1..2], 2, epsilon, None)
        }
        Composite::GroupNorm(groups, epsilon) => {
            norm(to, "GroupNormalization", &x.shape[1..2], 2, epsilon, Some(groups.named("num_groups")))
        }
        Composite::BatchNorm(epsilon) => norm(to, "BatchNormalization", &x.shape[1..2], 2, epsilon, None),
        Composite::Attention { scale, is_causal, window } => attention(to, scale, is_causal, window),
        Composite::Recurrence(op) => return recurrence(to, op),
        // The translation of a recurrence ends with its last state, and then its hidden states.
        Composite::LastState => x.id - 1,
        Composite::IndexSelect(axis) => {
            let index = to.operands()[1];
            let index = to.in_dtype(index, if index.dtype == DType::I32 { DType::I32 } else { DType::I64 });
            to.node("Gather", &[x.id, index], [axis.named("axis")])
        }
        Composite::Softmax(axis) => activation(to, "Softmax", vec![(axis as i64).named("axis")]),
        Composite::LogSoftmax(axis) => activation(to, "LogSoftmax", vec![(axis as i64).named("axis")]),
        Composite::Gelu(Approximate::Tanh) => activation(to, "Gelu", vec!["tanh".named("approximate")]),
        Composite::Gelu(_) => activation(to, "Gelu", Vec::new()),
        Composite::Relu => activation(to, "Relu", Vec::new()),
        Composite::Sigmoid => activation(to, "Sigmoid", Vec::new()),
        Composite::Silu => {
            let gate = activation(to, "Sigmoid", Vec::new());
            to.node("Mul", &[x.id, gate], [])
        }
    })
}

/// The operands in the result's dtype.
fn alike(to: &mut Translator<'_>) -> Vec<Option<Id>> {
    to.optional_operands().into_iter().map(|operand| Some(to.in_dtype(operand?, to.value.dtype))).collect()
}

/// `Gemm` takes only matrices. Unlike `MatMul`, it takes the weight as it is stored, so tied weights stay one.
fn linear(to: &mut Translator<'_>, x: Operand<'_>) -> Id {
    let (mut inputs, (&width, batch)) = (alike(to), x.shape.split_last().expect("it has features"));
    let late_bias = inputs[2].take_if(|_| to.operands()[2].shape.len() > 1);
    if batch.len() != 1 {
        inputs[0] = inputs[0].map(|x| to.reshape(x, &[batch.iter().product(), width]));
    }
    let rows = to.node_with("Gemm", &inputs, vec![true.named("transB")]);
    let product = if batch.len() == 1 { rows } else { to.reshape(rows, &to.value.shape) };
    late_bias.map_or(product, |bias| to.node("Add", &[product, bias], []))
}

/// Applies an operator that needs a batch axis.
fn in_batch(
    to: &mut Translator<'_>,
    x: Operand<'_>,
    spatial: usize,
    apply: impl FnOnce(&mut Translator<'_>, Id) -> Id,
) -> Id {
    if x.shape.len() == spatial + 2 {
        return apply(to, x.id);
    }
    let batch = to.along("Unsqueeze", x.id, &[0]);
    let result = apply(to, batch);
    to.along("Squeeze", result, &[0])
}

/// `beyond` is padded at the end of each axis, besides its own padding.
fn window_attributes(axes: &[WindowAxis], beyond: Vec<usize>) -> Vec<AttributeProto> {
    let each = |field: fn(&WindowAxis) -> usize| Vec::from_iter(axes.iter().map(field));
    let after = Vec::from_iter(axes.iter().zip(beyond).map(|(axis, beyond)| axis.padding + beyond));
    vec![
        each(|axis| axis.kernel).named("kernel_shape"),
        each(|axis| axis.stride).named("strides"),
        each(|axis| axis.dilation).named("dilations"),
        [each(|axis| axis.padding), after].concat().named("pads"),
    ]
}

fn convolution(to: &mut Translator<'_>, x: Operand<'_>, is_transposed: bool, axes: &[WindowAxis], groups: usize) -> Id {
    let spatial = |shape: &[usize]| shape[shape.len() - axes.len()..].to_vec();
    let [many, few] =
        if is_transposed { [&to.value.shape[..], x.shape] } else { [x.shape, &to.value.shape] }.map(spatial);
    // How far the windows reach beyond the padded side that they slide over.
    let excess = axes
        .iter()
        .zip(many)
        .zip(few)
        .map(|((axis, many), few)| axis.reach(few) as isize - (many + 2 * axis.padding) as isize);
    let (op_type, mut attributes) = if is_transposed {
        let extra = Vec::from_iter(excess.map(isize::unsigned_abs)).named("output_padding");
        ("ConvTranspose", [window_attributes(axes, vec![0; axes.len()]), vec![extra]].concat())
    } else {
        ("Conv", window_attributes(axes, excess.map(|excess| excess.max(0) as usize).collect()))
    };
    attributes.push(groups.named("group"));
    let inputs = alike(to);
    in_batch(to, x, axes.len(), |to, x| to.node_with(op_type, &[Some(x), inputs[1], inputs[2]], attributes))
}

/// ONNX's norms need their weight, and most their bias: the first `affine` of the two.
fn norm(
    to: &mut Translator<'_>,
    op_type: &'static str,
    sizes: &[usize],
    affine: usize,
    epsilon: f64,
    other: Option<AttributeProto>,
) -> Id {
    let (mut inputs, dtype) = (alike(to), to.value.dtype);
    for (input, neutral) in inputs[1..=affine].iter_mut().zip([1.0, 0.0]) {
        input.get_or_insert_with(|| to.filled(dtype.encode_float(neutral), dtype, sizes));
    }
    to.node_with(op_type, &inputs, [epsilon.named("epsilon")].into_iter().chain(other).collect())
}

fn attention(to: &mut Translator<'_>, scale: f64, is_causal: bool, window: Option<usize>) -> Id {
    let operands = to.operands();
    let (rank, [queries, keys]) =
        (operands[0].shape.len(), [0, 1].map(|at| operands[at].shape[operands[at].shape.len() - 2]));
    let in_four_axes = |to: &mut Translator<'_>, x: Id, shape: &[usize]| match rank {
        4 => x,
        2 => to.along("Unsqueeze", x, &[0, 1]),
        _ => to.reshape(x, &[&[shape[..rank - 3].iter().product()], &shape[rank - 3..]].concat()),
    };
    let mut inputs = Vec::from_iter(operands[..3].iter().map(|x| in_four_axes(to, x.id, x.shape)));
    let mask = operands.get(3).map(|&mask| match mask.dtype {
        DType::Bool => mask,
        _ => Operand { id: to.in_dtype(mask, operands[0].dtype), dtype: operands[0].dtype, ..mask },
    });
    let near = window.map(|window| {
        let (own, reach) = (to.range(0, queries, 1), to.range(window, keys, 1));
        let own = to.along("Unsqueeze", own, &[1]);
        to.node("Less", &[own, reach], [])
    });
    let visible = match (mask, near) {
        (Some(mask), Some(near)) if mask.dtype == DType::Bool => Some(to.node("And", &[mask.id, near], [])),
        (Some(mask), Some(near)) => {
            let hidden = to.number(mask.dtype, f64::NEG_INFINITY);
            Some(to.node("Where", &[near, mask.id, hidden], []))
        }
        (mask, near) => mask.map(|mask| mask.id).or(near),
    };
    // Only the heads are left to broadcast: ONNX pads a mask of too few keys, and ONNX Runtime wants a row for each query.
    inputs.extend(visible.map(|visible| {
        let mut shape = [&operands[0].shape[..rank - 2], &[queries, keys]].concat();
        if rank > 2 && mask.is_none_or(|mask| mask.shape.iter().rev().nth(2).is_none_or(|&heads| heads == 1)) {
            shape[rank - 3] = 1;
        }
        let whole = to.expand(visible, &shape);
        in_four_axes(to, whole, &shape)
    }));
    let output = to.node("Attention", &inputs, [scale.named("scale"), is_causal.named("is_causal")]);
    if rank == 4 { output } else { to.reshape(output, &to.value.shape) }
}

fn recurrence(to: &mut Translator<'_>, Recurrence { cell, reverse }: Recurrence) -> Result<Id> {
    let &[Some(weight), Some(valid), Some(bias), Some(initial), Some(x), Some(input_weight), input_bias] =
        &to.optional_operands()[..]
    else {
        return to.refuse("a recurrent layer can be exported only in f32");
    };
    let hidden = weight.shape[1];
    // In ONNX's order of gates, and with an axis for the one direction.
    let arranged = |to: &mut Translator<'_>, rows: Id| {
        let places = (0..cell.gates()).filter_map(|gate| gate_order(cell).iter().position(|&place| place == gate));
        let parts = Vec::from_iter(places.map(|place| to.slice(rows, 0, place * hidden, hidden, 1)));
        let joined = to.node("Concat", &parts, [0_usize.named("axis")]);
        to.along("Unsqueeze", joined, &[0])
    };
    let input_bias = input_bias.map_or_else(|| to.filled(0, DType::F32, bias.shape), |bias| bias.id);
    let biases = [input_bias, bias.id].map(|bias| arranged(to, bias));
    let counts = [to.cast(valid.id, DType::I32), to.sizes(&[0])];
    let lengths = to.node("ReduceSum", &counts, [false.named("keepdims")]);
    let mut inputs = vec![
        x.id,
        arranged(to, input_weight.id),
        arranged(to, weight.id),
        to.node("Concat", &biases, [1_usize.named("axis")]),
        lengths,
    ];
    let states = to.node("Transpose", &[initial.id], [vec![1, 0, 2].named("perm")]);
    inputs.extend((0..cell.states()).map(|state| to.slice(states, 0, state, 1, 1)));

    let mut attributes =
        vec![hidden.named("hidden_size"), if reverse { "reverse" } else { "forward" }.named("direction")];
    attributes.extend((cell == Cell::Gru).then(|| true.named("linear_before_reset")));
    let outputs = to.node(if cell == Cell::Lstm { "LSTM" } else { "GRU" }, &inputs, attributes);
    let last = Vec::from_iter((0..cell.states()).map(|_| to.push(Item::NextOutput)));
    let last = to.node("Concat", &last, [0_usize.named("axis")]);
    let last = to.node("Transpose", &[last], [vec![1, 0, 2].named("perm")]);
    // ONNX Runtime gives a row of no times zeros, and not the state that it came with.
    let (has_times, direction_axis) = (to.cast(lengths, DType::Bool), to.sizes(&[1]));
    let has_times = to.along("Unsqueeze", has_times, &[1, 2]);
    to.node("Where", &[has_times, last, initial.id], []);
    Ok(to.node("Squeeze", &[outputs, direction_axis], []))
}
