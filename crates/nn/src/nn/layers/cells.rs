//! Single steps of recurrent layers, for loops that decide each input from the output before it.

use tefra_tensor::{Device, Tensor};

use super::value_of;
use crate::internal::enter;
use crate::nn::{Init, Module, Param};

/// The two linear maps of a cell, to all its gates.
#[derive(Debug, Module)]
struct Gates {
    weight_ih: Param,
    weight_hh: Param,
    bias_ih: Option<Param>,
    bias_hh: Option<Param>,
}

impl Gates {
    /// A state `[batch, hidden]` or `[hidden]` for an input: the given one, or zeros.
    #[track_caller]
    fn state(&self, kind: &str, input: &Tensor, given: Option<&Tensor>) -> Tensor {
        let (inputs, hidden) = (self.weight_ih.sizes()[1], self.weight_hh.sizes()[1]);
        let fits = matches!(input.rank(), 1 | 2) && input.size(-1) == inputs;
        assert!(fits, "{kind}: expected [batch, {inputs}] or one input alone, but got {input:?}");
        let shape = [&input.shape()[..input.rank() - 1], &[hidden]].concat();
        let Some(given) = given else { return Tensor::zeros(shape, &input.device()).to_dtype(input.dtype()) };
        assert!(given.shape() == shape, "{kind}: expected a state of shape {shape:?}, but got {given:?}");
        given.clone()
    }

    /// The input's terms of the gates, and the hidden state's.
    #[track_caller]
    fn terms(&self, input: &Tensor, hidden: &Tensor) -> (Tensor, Tensor) {
        (
            input.linear(&self.weight_ih.value(), value_of(&self.bias_ih).as_ref()),
            hidden.linear(&self.weight_hh.value(), value_of(&self.bias_hh).as_ref()),
        )
    }
}

macro_rules! cell {
    ($(#[$doc:meta])* $type:ident, $gates:literal $(, $setting:ident: $kind:ty = $default:expr)?) => {
        $(#[$doc])*
        #[derive(Debug, Module)]
        pub struct $type {
            #[module(flatten)]
            gates: Gates,
            $(#[module(skip)] $setting: $kind,)?
        }

        impl $type {
            /// A cell whose parameters start uniform within `1 / sqrt(hidden)`.
            #[track_caller]
            pub fn new(inputs: usize, hidden: usize, device: &Device) -> Self {
                let (rows, init) = ($gates * hidden, Init::layer_default(hidden));
                let gates = Gates {
                    weight_ih: Param::new([rows, inputs], init.clone(), device),
                    weight_hh: Param::new([rows, hidden], init.clone(), device),
                    bias_ih: Some(Param::new(rows, init.clone(), device)),
                    bias_hh: Some(Param::new(rows, init, device)),
                };
                Self { gates $(, $setting: $default)? }
            }

            /// Without biases.
            #[must_use]
            pub fn without_bias(mut self) -> Self {
                (self.gates.bias_ih, self.gates.bias_hh) = (None, None);
                self
            }
        }
    };
}

cell! {
    /// `torch.nn.RNNCell`: Elman's.
    RnnCell, 1, is_relu: bool = false
}

cell! {
    /// `torch.nn.GRUCell`. For a whole sequence, [`Gru`](super::Gru) is faster.
    GruCell, 3
}

cell! {
    /// `torch.nn.LSTMCell`. For a whole sequence, [`Lstm`](super::Lstm) is faster.
    ///
    /// ```
    /// # use tefra::prelude::*;
    /// # let device = Device::cpu()?;
    /// let (cell, input) = (nn::LstmCell::new(8, 16, &device), Tensor::randn([4, 8], &device));
    /// let (hidden, cell_state) = cell.forward(&input, None);
    /// assert_eq!(cell.forward(&input, Some((&hidden, &cell_state))).0.shape(), [4, 16]);
    /// # Ok::<(), tefra::Error>(())
    /// ```
    LstmCell, 4
}

impl RnnCell {
    /// With ReLU in place of `tanh`.
    #[must_use]
    pub fn relu(self) -> Self {
        Self { is_relu: true, ..self }
    }

    /// The next hidden state, from an input `[batch, inputs]` and the last one, or zeros.
    #[track_caller]
    pub fn forward(&self, input: &Tensor, hidden: Option<&Tensor>) -> Tensor {
        let _scope = enter(self);
        let (x, h) = self.gates.terms(input, &self.gates.state("RnnCell", input, hidden));
        if self.is_relu { (x + h).relu() } else { (x + h).tanh() }
    }
}

impl GruCell {
    /// The next hidden state, from an input `[batch, inputs]` and the last one, or zeros.
    #[track_caller]
    pub fn forward(&self, input: &Tensor, hidden: Option<&Tensor>) -> Tensor {
        let (_scope, hidden) = (enter(self), self.gates.state("GruCell", input, hidden));
        let (x, h) = self.gates.terms(input, &hidden);
        let (x, h) = (x.chunk(3, -1), h.chunk(3, -1));
        let (reset, update) = ((&x[0] + &h[0]).sigmoid(), (&x[1] + &h[1]).sigmoid());
        let new = (&x[2] + reset * &h[2]).tanh();
        &new + update * (hidden - &new)
    }
}

impl LstmCell {
    /// The next hidden state and cell state, from an input `[batch, inputs]` and the last two, or zeros.
    #[track_caller]
    pub fn forward(&self, input: &Tensor, state: Option<(&Tensor, &Tensor)>) -> (Tensor, Tensor) {
        let (_scope, (hidden, cell_state)) = (enter(self), state.unzip());
        let (x, h) = self.gates.terms(input, &self.gates.state("LstmCell", input, hidden));
        let (gates, before) = ((x + h).chunk(4, -1), self.gates.state("LstmCell", input, cell_state));
        let cell_state = gates[1].sigmoid() * before + gates[0].sigmoid() * gates[2].tanh();
        (gates[3].sigmoid() * cell_state.tanh(), cell_state)
    }
}
