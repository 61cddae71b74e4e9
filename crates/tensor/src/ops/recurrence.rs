//! One direction of a recurrent layer as a single operation, and its composite of plain ones, which can be differentiated
//! again.

use tefra_graph::{Cell, DType, Op, Recurrence, shape_of};

use crate::autocast::AutocastGuard;
use crate::autograd::{BackwardCtx, GradInputs, ToSave};
use crate::capture::Composite;
use crate::context::{SiteGuard, is_grad_enabled};
use crate::primitives::SliceSpec;
use crate::{Grad, Tensor};

/// The operands of [`Op::Recurrence`], in their order.
#[derive(Clone, Copy)]
pub struct RecurrenceOperands<'a> {
    /// `[gates * hidden, hidden]`.
    pub weight: &'a Tensor,
    /// Bools, `[time, batch]`.
    pub valid: &'a Tensor,
    /// The input's terms of the gates, `[time, batch, gates * hidden]`.
    pub terms: &'a Tensor,
    /// That of the hidden state's terms, `[gates * hidden]`.
    pub bias: &'a Tensor,
    /// `[batch, states, hidden]`.
    pub initial: &'a Tensor,
}

/// The positions of those operands, and of the trajectory that is saved after them.
const WEIGHT: usize = 0;
const VALID: usize = 1;
const TERMS: usize = 2;
const BIAS: usize = 3;
const TRAJECTORY: usize = 5;

fn part(x: &Tensor, axis: usize, start: usize, count: usize) -> Tensor {
    x.sliced(SliceSpec::fixed(axis, start), count)
}

/// The hidden state at each time, `[time, batch, hidden]`, and the last state, `[batch, states, hidden]`; both in `f32`.
#[track_caller]
pub fn recur(op: Recurrence, operands: RecurrenceOperands<'_>) -> (Tensor, Tensor) {
    let _modes = (SiteGuard::here(), AutocastGuard::off());
    let RecurrenceOperands { weight, valid, terms, bias, initial } = operands;
    let [weight, terms, bias, initial] = [weight, terms, bias, initial].map(Tensor::to_f32);
    let (operands, times) = ([&weight, valid, &terms, &bias, &initial], valid.size(0));
    let [batch, states, hidden] = initial.dims();
    let shape = [times + 1, batch, if Tensor::needs_grad(&operands) { op.cell.planes() } else { states }, hidden];
    let trajectory = no_grad!(Tensor::primitive(Op::Recurrence(op), &operands, DType::F32, shape_of(&shape)));
    let states = part(&trajectory, 2, 0, states).with_grad_fn(
        &[&operands[..], &[&trajectory]].concat(),
        ToSave::ALL,
        move |ctx| {
            if is_grad_enabled() { composite_gradients(op, ctx) } else { gradients(op, ctx) }
        },
    );
    let outputs = part(&part(&states, 0, usize::from(!op.reverse), times), 2, 0, 1);
    let outputs = outputs.squeeze(2).captured_as(|| Composite::Recurrence(op), &operands.map(Some));
    let last = part(&states, 0, if op.reverse { 0 } else { times }, 1).squeeze(0);
    let last = last.captured_as(|| Composite::LastState, &[Some(&outputs)]);
    (outputs, last)
}

fn gradients(op: Recurrence, ctx: &BackwardCtx<'_>) -> GradInputs {
    let (weight, trajectory, incoming) = (ctx.input(WEIGHT), ctx.input(TRAJECTORY), ctx.grad_output);
    let operands = [&weight, &ctx.input(VALID), &trajectory, incoming];
    let all = Tensor::primitive(Op::RecurrenceGrad(op), &operands, DType::F32, trajectory.shape().into());
    let (gates, times) = (op.cell.gates(), all.size(0) - 1);
    // Planes of the rows that the times lead from, as a matrix.
    let planes = |of: &Tensor, first, count| {
        part(&part(of, 0, op.reverse.into(), times), 2, first, count).flatten(2, 3).flatten(0, 1)
    };
    let of_hidden = planes(&all, 0, gates);
    ctx.grad_inputs(|input| match (input, op.cell) {
        (WEIGHT, _) => of_hidden.transpose(0, 1).matmul(&planes(&trajectory, 0, 1)),
        (TERMS, Cell::Lstm) => of_hidden.reshaped(ctx.input_shape(TERMS)),
        (TERMS, Cell::Gru) => Tensor::cat([planes(&all, 0, 2), planes(&all, 4, 1)], 1).reshaped(ctx.input_shape(TERMS)),
        (BIAS, _) => of_hidden.reshaped(&[times, all.size(1), weight.size(0)]).sum([0, 1]),
        _ => {
            let [first, incoming] =
                [&all, incoming].map(|rows| part(rows, 0, usize::from(op.reverse) * times, 1).squeeze(0));
            let mut carried = (incoming + part(&first, 1, gates, op.cell.states())).unbind(1);
            carried[0] += part(&first, 1, 0, gates).flatten(1, 2).matmul(&weight);
            Tensor::stack(carried, 1)
        }
    })
}

fn composite_gradients(op: Recurrence, ctx: &BackwardCtx<'_>) -> GradInputs {
    // Nodes of their own keep each operand's gradient apart from those of the operands that it was computed from.
    let operands: [_; TRAJECTORY] = std::array::from_fn(|input| ctx.input(input).opaque());
    let wanted = Vec::from_iter(operands.iter().filter(|operand| operand.requires_grad()));
    let gradients = Grad::weighted(&composite(op, &operands), ctx.grad_output).differentiable().wrt_slice(&wanted);
    let mut gradients = gradients.into_iter();
    ctx.grad_inputs(|_| gradients.next().expect("each operand that requires a gradient has one"))
}

/// The states of the trajectory.
fn composite(op: Recurrence, [weight, valid, terms, bias, initial]: &[Tensor; TRAJECTORY]) -> Tensor {
    let mut times = Vec::from_iter(terms.unbind(0).into_iter().zip(valid.unbind(0)));
    if op.reverse {
        times.reverse();
    }
    let mut rows = vec![initial.clone()];
    for (terms, valid) in times {
        let row = &rows[rows.len() - 1];
        let before = row.unbind(1);
        let [x, hidden] = [terms, before[0].linear(weight, Some(bias))].map(|terms| terms.chunk(op.cell.gates(), 1));
        let gate = |number: usize| (&x[number] + &hidden[number]).sigmoid();
        let after = match op.cell {
            Cell::Lstm => {
                let c = gate(1) * &before[1] + gate(0) * (&x[2] + &hidden[2]).tanh();
                vec![gate(3) * c.tanh(), c]
            }
            Cell::Gru => {
                let n = (&x[2] + gate(0) * &hidden[2]).tanh();
                vec![&n + gate(1) * (&before[0] - &n)]
            }
        };
        rows.push(valid.unsqueeze(1).unsqueeze(2).where_cond(Tensor::stack(after, 1), row));
    }
    if op.reverse {
        rows.reverse();
    }
    Tensor::stack(rows, 0)
}

/// Which times of each row lie within its length, as `[times, batch]`. A length outside `0..=times` is a fault.
#[track_caller]
pub fn valid_times(times: usize, lengths: &Tensor) -> Tensor {
    Tensor::iota(shape_of(&[times, 1]), lengths.device()).lt(lengths.checked_index(times + 1))
}
