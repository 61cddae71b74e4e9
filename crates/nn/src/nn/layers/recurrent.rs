//! LSTM and GRU: one stack of layers and directions, with two kinds of cell.

use tefra_graph::{Cell, Recurrence};
use tefra_tensor::internal::{RecurrenceOperands, SiteGuard, recur, valid_times};
use tefra_tensor::{Device, Tensor};

use super::Dropout;
use crate::internal::enter;
use crate::nn::{Copies, Duplicate, Forward, Init, Module, Param, Visitor};

/// One direction of one layer. PyTorch puts its position at the end of each name, as in `weight_ih_l1_reverse`.
#[derive(Debug)]
struct Direction {
    names: [String; 4],
    /// For the input, and for the hidden state.
    weights: [Param; 2],
    biases: [Option<Param>; 2],
}

/// Every direction of every layer, with no index in their paths.
#[derive(Debug)]
struct Directions(Vec<Direction>);

impl Module for Directions {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        for Direction { names, weights, biases } in &self.0 {
            names[..2].iter().zip(weights).for_each(|(name, weight)| visitor.child(name, weight));
            names[2..].iter().zip(biases).for_each(|(name, bias)| visitor.child(name, bias));
        }
    }
}

impl Duplicate for Directions {
    fn duplicate_with(&self, copies: &mut Copies) -> Self {
        let copy = |Direction { names, weights, biases }: &Direction| Direction {
            names: names.clone(),
            weights: weights.duplicate_with(copies),
            biases: biases.duplicate_with(copies),
        };
        Self(self.0.iter().map(copy).collect())
    }
}

#[derive(Clone, Copy, Debug)]
struct RnnConfig {
    kind: &'static str,
    cell: Cell,
    inputs: usize,
    hidden: usize,
    layers: usize,
    directions: usize,
    has_bias: bool,
    batch_first: bool,
}

impl RnnConfig {
    #[track_caller]
    fn passes(self, device: &Device) -> Directions {
        let (rows, init) = (self.cell.gates() * self.hidden, Init::layer_default(self.hidden));
        let mut passes = Vec::new();
        for layer in 0..self.layers {
            let inputs = if layer == 0 { self.inputs } else { self.directions * self.hidden };
            for suffix in &["", "_reverse"][..self.directions] {
                passes.push(Direction {
                    names: ["weight_ih", "weight_hh", "bias_ih", "bias_hh"]
                        .map(|name| format!("{name}_l{layer}{suffix}")),
                    weights: [inputs, self.hidden].map(|columns| Param::new([rows, columns], init.clone(), device)),
                    biases: [(); 2].map(|()| self.has_bias.then(|| Param::new(rows, init.clone(), device))),
                });
            }
        }
        Directions(passes)
    }
}

impl Direction {
    /// The hidden state at each time, and the last state, from a first one `[batch, states, hidden]`.
    fn run(&self, op: Recurrence, input: &Tensor, initial: &Tensor, valid: &Tensor) -> (Tensor, Tensor) {
        let [input_weight, weight] = &self.weights.each_ref().map(Param::value);
        let [input_bias, bias] = self.biases.each_ref().map(super::value_of);
        // One matmul projects the inputs of all time steps; only the hidden state's depends on the step before.
        let terms = &input.linear(input_weight, input_bias.as_ref());
        let bias = &bias.unwrap_or_else(|| Tensor::zeros(weight.size(0), &input.device()));
        let (outputs, last) = recur(op, RecurrenceOperands { weight, valid, terms, bias, initial });
        (outputs.to_dtype(input.dtype()), last.to_dtype(input.dtype()))
    }
}

#[derive(Debug, Module)]
struct Stack {
    #[module(flatten)]
    passes: Directions,
    dropout: Dropout,
    #[module(skip)]
    config: RnnConfig,
}

impl Stack {
    #[track_caller]
    fn new(kind: &'static str, cell: Cell, inputs: usize, hidden: usize, device: &Device) -> Self {
        assert!(hidden > 0, "{kind}: expected a hidden size of at least 1");
        let config =
            RnnConfig { kind, cell, inputs, hidden, layers: 1, directions: 1, has_bias: true, batch_first: false };
        Self { passes: config.passes(device), dropout: Dropout::new(0.0), config }
    }

    #[track_caller]
    fn rebuilt(self, config: RnnConfig) -> Self {
        Self { passes: config.passes(&self.passes.0[0].weights[0].device()), config, ..self }
    }

    #[track_caller]
    fn run<const N: usize>(
        &self,
        input: &Tensor,
        lengths: Option<&Tensor>,
        first: Option<[&Tensor; N]>,
    ) -> (Tensor, [Tensor; N]) {
        let RnnConfig { kind, cell, inputs, hidden, directions, batch_first, .. } = self.config;
        let (axes, time_axis) = if batch_first { ("batch, time", 1) } else { ("time, batch", 0) };
        assert!(
            input.rank() == 3 && input.size(2) == inputs && input.size(time_axis) > 0,
            "{kind}: expected [{axes}, {inputs}] with at least one time, but got {input:?}"
        );
        let shape = [self.passes.0.len(), input.size(1 - time_axis), hidden];
        let zeros = Tensor::zeros(shape, &input.device()).to_dtype(input.dtype());
        let first = first.unwrap_or([&zeros; N]);
        for state in first {
            assert!(
                (state.shape(), state.dtype(), state.device()) == (&shape[..], input.dtype(), input.device()),
                "{kind}: expected a state [layers * directions, batch, hidden] like {zeros:?}, but got {state:?}"
            );
        }

        let (times, batch) = (input.size(time_axis), shape[1]);
        if let Some(lengths) = lengths {
            let fits = lengths.shape() == [batch] && lengths.dtype().is_integer();
            assert!(fits, "{kind}: expected a length for each of {batch} rows, as integers, but got {lengths:?}");
        }

        let _site = SiteGuard::here();
        let valid = lengths
            .map_or_else(|| Tensor::full([times, batch], true, &input.device()), |lengths| valid_times(times, lengths));
        // Whatever the padding holds, even NaN, reaches no result and no gradient.
        let masked = |x: Tensor| if lengths.is_some() { valid.unsqueeze(2).where_cond(x, 0) } else { x };
        let (first, mut last) = (Tensor::stack(first, 2).unbind(0), Vec::new());
        let mut sequence = masked(input.transpose(0, time_axis));
        for passes in self.passes.0.chunks(directions) {
            if !last.is_empty() {
                sequence = self.dropout.forward(&sequence);
            }
            let mut outputs = Vec::new();
            for (direction, pass) in passes.iter().enumerate() {
                let (output, state) =
                    pass.run(Recurrence { cell, reverse: direction == 1 }, &sequence, &first[last.len()], &valid);
                outputs.push(masked(output));
                last.push(state);
            }
            sequence = Tensor::cat(outputs, 2);
        }
        let last = Tensor::stack(last, 0).unbind(2).try_into().expect("the cell has so many states");
        (sequence.transpose(0, time_axis), last)
    }
}

macro_rules! recurrent {
    ($(#[$doc:meta])* $type:ident) => {
        $(#[$doc])*
        #[derive(Debug, Module)]
        pub struct $type(Stack);

        impl $type {
            /// One layer in one direction, with parameters that start uniform within `1 / sqrt(hidden)`.
            #[track_caller]
            pub fn new(inputs: usize, hidden: usize, device: &Device) -> Self {
                Self(Stack::new(stringify!($type), Cell::$type, inputs, hidden, device))
            }

            /// Stacks this many layers. The parameters are new.
            #[track_caller]
            #[must_use]
            pub fn layers(self, layers: usize) -> Self {
                assert!(layers > 0, "layers: expected at least 1");
                let config = RnnConfig { layers, ..self.0.config };
                Self(self.0.rebuilt(config))
            }

            /// Runs each layer backward too, which doubles the output's width. The parameters are new.
            #[track_caller]
            #[must_use]
            pub fn bidirectional(self) -> Self {
                let config = RnnConfig { directions: 2, ..self.0.config };
                Self(self.0.rebuilt(config))
            }

            /// Without biases.
            #[must_use]
            pub fn without_bias(mut self) -> Self {
                self.0.config.has_bias = false;
                self.0.passes.0.iter_mut().for_each(|pass| pass.biases = [None, None]);
                self
            }

            /// Takes and gives `[batch, time, width]`. States keep their shape.
            #[must_use]
            pub fn batch_first(mut self) -> Self {
                self.0.config.batch_first = true;
                self
            }

            /// Sets the probability of dropout between layers: 0 by default.
            #[track_caller]
            #[must_use]
            pub fn dropout(self, probability: f64) -> Self {
                Self(Stack { dropout: self.0.dropout.with_probability(probability), ..self.0 })
            }
        }

        impl Forward for $type {
            /// The last layer's hidden state at each time, from a state of zeros.
            #[track_caller]
            fn forward(&self, input: &Tensor) -> Tensor {
                self.forward_with(input, None).0
            }
        }
    };
}

recurrent! {
    /// `torch.nn.LSTM`. As there, inputs are `[time, batch, inputs]` unless it is [`batch_first`](Self::batch_first).
    ///
    /// ```
    /// # use tefra::prelude::*;
    /// # let device = Device::cpu()?;
    /// let lstm = nn::Lstm::new(8, 16, &device).layers(2).batch_first();
    /// let (output, (hidden, _cell_state)) = lstm.forward_with(&Tensor::randn([4, 10, 8], &device), None);
    /// assert_eq!((output.shape(), hidden.shape()), (&[4, 10, 16][..], &[2, 4, 16][..]));
    /// # Ok::<(), tefra::Error>(())
    /// ```
    Lstm
}

recurrent! {
    /// `torch.nn.GRU`. As there, inputs are `[time, batch, inputs]` unless it is [`batch_first`](Self::batch_first).
    Gru
}

impl Lstm {
    /// The output, and the last hidden state and cell state. Like the first, they are `[layers * directions, batch, hidden]`.
    #[track_caller]
    pub fn forward_with(&self, input: &Tensor, state: Option<(&Tensor, &Tensor)>) -> (Tensor, (Tensor, Tensor)) {
        let _scope = enter(self);
        let (output, state) = self.0.run(input, None, state.map(Into::into));
        (output, state.into())
    }

    /// As [`Lstm::forward_with`], with the length of each row, as integers `[batch]`: PyTorch's packed sequence. A row's
    /// padding is ignored, its output there is zero, and its last state is that of its own last time.
    #[track_caller]
    pub fn forward_padded(
        &self,
        input: &Tensor,
        lengths: &Tensor,
        state: Option<(&Tensor, &Tensor)>,
    ) -> (Tensor, (Tensor, Tensor)) {
        let _scope = enter(self);
        let (output, state) = self.0.run(input, Some(lengths), state.map(Into::into));
        (output, state.into())
    }
}

impl Gru {
    /// The output, and the last hidden state. Like the first, it is `[layers * directions, batch, hidden]`.
    #[track_caller]
    pub fn forward_with(&self, input: &Tensor, hidden: Option<&Tensor>) -> (Tensor, Tensor) {
        let _scope = enter(self);
        let (output, [hidden]) = self.0.run(input, None, hidden.map(|hidden| [hidden]));
        (output, hidden)
    }

    /// As [`Gru::forward_with`], with the length of each row; see [`Lstm::forward_padded`].
    #[track_caller]
    pub fn forward_padded(&self, input: &Tensor, lengths: &Tensor, hidden: Option<&Tensor>) -> (Tensor, Tensor) {
        let _scope = enter(self);
        let (output, [hidden]) = self.0.run(input, Some(lengths), hidden.map(|hidden| [hidden]));
        (output, hidden)
    }
}
