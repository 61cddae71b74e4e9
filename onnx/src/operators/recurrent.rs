//! Recurrent layers. Those that PyTorch has too are one operation for each direction, and the rest a loop over time.

use tefra::{DType, Result, Tensor};
use tefra_graph::{Cell, Recurrence};
use tefra_tensor::internal::{RecurrenceOperands, recur, valid_times};

use super::{Call, Operator, many};
use crate::error::unsupported;

pub const OPERATORS: &[Operator] = &[
    many("RNN", "activations clip direction hidden_size layout", |c| run(c, None)),
    many("GRU", "activations clip direction hidden_size layout linear_before_reset", |c| run(c, Some(Cell::Gru))),
    many("LSTM", "activations clip direction hidden_size input_forget layout", |c| run(c, Some(Cell::Lstm))),
];

/// Where each of PyTorch's gates lies among ONNX's.
pub fn gate_order(cell: Cell) -> &'static [usize] {
    if cell == Cell::Lstm { &[0, 2, 3, 1] } else { &[1, 0, 2] }
}

/// One direction of a layer, with its gates in PyTorch's order.
struct Direction<'a> {
    call: &'a Call<'a>,
    /// `None` for a plain RNN.
    cell: Option<Cell>,
    number: usize,
    reverse: bool,
    weight: Tensor,
    bias: Tensor,
    /// The input's terms, `[time, batch, gates * hidden]`.
    terms: Tensor,
}

fn run(call: &Call<'_>, cell: Option<Cell>) -> Result<Vec<Tensor>> {
    if call.flag("input_forget")? {
        return Err(unsupported("input_forget"));
    }
    let reversals = call.choice::<&[bool]>(
        "direction",
        &[("forward", &[false]), ("reverse", &[true]), ("bidirectional", &[false, true])],
    )?;
    let is_batch_first = call.flag("layout")?;
    let swapped = |x: Tensor| if is_batch_first { x.transpose(0, 1) } else { x };
    let ([x, input_weights, weights], gates) = (call.tensors()?, cell.map_or(1, Cell::gates));
    let (x, hidden) = (swapped(x), weights.size(2));
    let [times, batch, _] = x.dims();
    let zeros = |shape: &[usize]| Tensor::zeros(shape, call.device).to_dtype(x.dtype());
    let biases =
        call.optional_tensor(3).unwrap_or_else(|| zeros(&[reversals.len(), 2 * gates * hidden])).unflatten(1, (2, -1));
    let lengths = call.optional_tensor(4);
    let valid = lengths
        .as_ref()
        .map_or_else(|| Tensor::full([times, batch], true, call.device), |lengths| valid_times(times, lengths));
    let state = |at| call.optional_tensor(5 + at).map_or_else(|| zeros(&[reversals.len(), batch, hidden]), swapped);
    let initial = Tensor::stack((0..cell.map_or(1, Cell::states)).map(state), 2);

    let (mut outputs, mut last) = (Vec::new(), Vec::new());
    for (number, &reverse) in reversals.iter().enumerate() {
        let own = |all: &Tensor| {
            let parts = all.select(0, number).chunk(gates, 0);
            Tensor::cat(cell.map_or(&[0][..], gate_order).iter().map(|&gate| &parts[gate]), 0)
        };
        let terms = x.linear(&own(&input_weights), Some(&own(&biases.select(1, 0))));
        let direction =
            Direction { call, cell, number, reverse, weight: own(&weights), bias: own(&biases.select(1, 1)), terms };
        let (output, state) = direction.run(&valid, &initial.select(0, number))?;
        outputs.push(if lengths.is_some() { valid.unsqueeze(2).where_cond(output, 0) } else { output });
        last.push(state);
    }
    let outputs = Tensor::stack(outputs, 1);
    let outputs = if is_batch_first { outputs.movedim(2, 0) } else { outputs };
    let last = Tensor::stack(last, 0).unbind(2).into_iter().map(swapped);
    Ok([outputs].into_iter().chain(last).map(|y| y.to_dtype(x.dtype())).collect())
}

impl Direction<'_> {
    fn usual_activations(&self) -> &'static [&'static str] {
        &["Sigmoid", "Tanh", "Tanh"][self.cell.map_or(1..2, |cell| 0..1 + cell.states())]
    }

    fn activations(&self) -> Result<Vec<&str>> {
        let usual = self.usual_activations();
        let Some(names) = self.call.texts("activations")? else { return Ok(usual.into()) };
        Ok(names.iter().skip(self.number * usual.len()).take(usual.len()).map(String::as_str).collect())
    }

    fn activate(&self, which: usize, x: Tensor) -> Result<Tensor> {
        let x = self.call.optional_float("clip")?.into_iter().fold(x, |x, bound| x.clamp(-bound, bound));
        match self.activations()?.get(which).copied().unwrap_or("none") {
            "Sigmoid" => Ok(x.sigmoid()),
            "Tanh" => Ok(x.tanh()),
            "Relu" => Ok(x.relu()),
            other => Err(unsupported(format_args!("the activation {other}"))),
        }
    }

    /// The hidden state at each time, and the last state, `[batch, states, hidden]`.
    fn run(&self, valid: &Tensor, initial: &Tensor) -> Result<(Tensor, Tensor)> {
        let Self { call, reverse, weight, bias, terms, .. } = self;
        let is_usual =
            self.activations()? == self.usual_activations() && !call.has("clip") && call.optional(7).is_none();
        let resets_late = call.flag("linear_before_reset")?;
        if let Some(cell) = self.cell.filter(|&cell| is_usual && (cell == Cell::Lstm || resets_late)) {
            call.budget.take(terms.size(0) / 8)?;
            return Ok(recur(
                Recurrence { cell, reverse: *reverse },
                RecurrenceOperands { weight, valid, terms, bias, initial },
            ));
        }
        let (times, mut state, mut outputs) = (terms.size(0), initial.clone(), Vec::new());
        call.budget.take(times.saturating_mul(8))?;
        for time in (0..times).map(|step| if *reverse { times - 1 - step } else { step }) {
            let next = Tensor::stack(self.step(&terms.select(0, time), &state.unbind(1))?, 1);
            state = valid.select(0, time).reshape([-1, 1, 1]).where_cond(next, state);
            outputs.push(state.select(1, 0));
        }
        let outputs = Tensor::stack(outputs, 0).to_dtype(DType::F32);
        Ok((if *reverse { outputs.flip(0) } else { outputs }, state))
    }

    fn step(&self, terms: &Tensor, state: &[Tensor]) -> Result<Vec<Tensor>> {
        let project =
            |hidden: &Tensor| hidden.linear(&self.weight, Some(&self.bias)).chunk(self.cell.map_or(1, Cell::gates), 1);
        let (own, hidden) = (terms.chunk(self.cell.map_or(1, Cell::gates), 1), project(&state[0]));
        let sum = |gate: usize| &own[gate] + &hidden[gate];
        match self.cell {
            None => Ok(vec![self.activate(0, sum(0))?]),
            Some(Cell::Gru) => {
                let (reset, update) = (self.activate(0, sum(0))?, self.activate(0, sum(1))?);
                let gated = if self.call.flag("linear_before_reset")? {
                    reset * &hidden[2]
                } else {
                    project(&(reset * &state[0])).remove(2)
                };
                Ok(vec![self.activate(1, &own[2] + gated)?.lerp(&state[0], update)])
            }
            Some(Cell::Lstm) => {
                // They are in the order input, output, forget.
                let peepholes = self.call.optional_tensor(7).map(|all| all.select(0, self.number).chunk(3, 0));
                let gate = |gate, peephole: usize, c: &Tensor| {
                    self.activate(0, peepholes.iter().fold(sum(gate), |sum, all| sum + &all[peephole] * c))
                };
                let c = gate(1, 2, &state[1])? * &state[1] + gate(0, 0, &state[1])? * self.activate(1, sum(2))?;
                Ok(vec![gate(3, 1, &c)? * self.activate(2, c.clone())?, c])
            }
        }
    }
}
