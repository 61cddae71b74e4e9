//! The recurrence primitive: its cells, its operands and their invariants.

use crate::encoding::{named_enum, struct_fields};
use crate::invariants::{Checked, NodeCheck, require};
use crate::{DType, Node};

named_enum! {
    /// What a recurrence computes at each time, from the input's and the hidden state's terms of its gates.
    Cell {
        /// Its planes are `h, c, i, f, g, o`. Its gradient's are those of `i, f, g, o`, and what is carried to `h` and `c`.
        Lstm = "lstm",
        /// Its planes are `h, r, z, n`, and the hidden state's term of `n`. Its gradient's are those of `r`, `z` and
        /// that term, what is carried to `h`, and that of the input's term of `n`.
        Gru = "gru",
    }
}

impl Cell {
    /// The gates, each as wide as the hidden state.
    pub fn gates(self) -> usize {
        if self == Self::Lstm { 4 } else { 3 }
    }

    /// The tensors of its state, of which the hidden state is the first.
    pub fn states(self) -> usize {
        if self == Self::Lstm { 2 } else { 1 }
    }

    /// The planes of a trajectory that has all that its gradient needs, and those of that gradient.
    pub fn planes(self) -> usize {
        if self == Self::Lstm { 6 } else { 5 }
    }

    pub(crate) fn gradient_name(self) -> &'static str {
        if self == Self::Lstm { "lstm_grad" } else { "gru_grad" }
    }
}

/// One direction of one recurrent layer, in `f32`.
///
/// Its result is a trajectory, `[time + 1, batch, planes, hidden]`. Time `t` leads from row `t` to row `t + 1`, or in
/// reverse from `t + 1` to `t`. It writes the state, and if there are planes for them its gates, to the row that it leads
/// to. Where a time is not valid, the state stays as it is.
///
/// The gradient has the same shape. Each time writes to the row that it leads from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Recurrence {
    /// What is computed at each time.
    pub cell: Cell,
    /// Whether the last time comes first.
    pub reverse: bool,
}

struct_fields!(Recurrence { cell, reverse });

impl Recurrence {
    /// Checks what both passes have: `[weight, valid]`, and other operands in the shapes that `expected` gives for a
    /// time, a batch and a hidden size.
    fn check<const N: usize>(
        self,
        node: &NodeCheck<'_>,
        [weight, valid]: [&Node; 2],
        others: [&Node; N],
        expected: impl Fn(usize, usize, usize) -> [Vec<usize>; N],
    ) -> Checked {
        let [rows @ (2..), batch, _, hidden] = node.shape[..] else { return Err("a trajectory of at least one time") };
        let fits = weight.shape[..] == [self.cell.gates().saturating_mul(hidden), hidden]
            && valid.shape[..] == [rows - 1, batch]
            && others.iter().zip(expected(rows - 1, batch, hidden)).all(|(x, shape)| x.shape[..] == shape);
        require(fits, "operands in the shapes of its cell")?;
        require(node.dtype == DType::F32 && valid.dtype == DType::Bool, "f32, and bools for the valid times")?;
        node.dtype_of(&others).and(node.dtype_of(&[weight]))
    }

    pub(crate) fn check_forward(self, node: &NodeCheck<'_>, shared: [&Node; 2], others: [&Node; 3]) -> Checked {
        let (gates, states) = (self.cell.gates(), self.cell.states());
        self.check(node, shared, others, |time, batch, hidden| {
            let terms = gates.saturating_mul(hidden);
            [vec![time, batch, terms], vec![terms], vec![batch, states, hidden]]
        })?;
        require([states, self.cell.planes()].contains(&node.shape[2]), "planes for the state alone, or for all")
    }

    pub(crate) fn check_gradient(self, node: &NodeCheck<'_>, shared: [&Node; 2], others: [&Node; 2]) -> Checked {
        self.check(node, shared, others, |time, batch, hidden| {
            [self.cell.planes(), self.cell.states()].map(|planes| vec![time + 1, batch, planes, hidden])
        })?;
        node.shape_of(others[0])
    }
}
