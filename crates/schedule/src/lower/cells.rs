//! The cells of recurrences and their gradients, as fused expressions. [`tefra_graph::Cell`] lists their planes.

use std::cell::RefCell;
use std::ops::{Add, Mul, Sub};

use tefra_graph::{Binary, Cell, Unary};
use tefra_plan::{Kind, Reg, Ty};

use crate::expr::FusedExpr;

/// A register of an expression that is being written, so that formulas read as formulas.
#[derive(Clone, Copy)]
pub struct Value<'a> {
    expr: &'a RefCell<FusedExpr>,
    pub reg: Reg,
}

impl<'a> Value<'a> {
    pub fn new(expr: &'a RefCell<FusedExpr>, ty: Ty, kind: Kind) -> Self {
        Self { expr, reg: expr.borrow_mut().push(ty, kind) }
    }

    fn then(self, kind: Kind) -> Self {
        Self::new(self.expr, Ty::F32, kind)
    }

    fn sigmoid(self) -> Self {
        self.then(Kind::Unary(Unary::Logistic, self.reg))
    }

    fn tanh(self) -> Self {
        self.then(Kind::Unary(Unary::Tanh, self.reg))
    }

    pub fn select(self, if_true: Self, if_false: Self) -> Self {
        self.then(Kind::Select(self.reg, if_true.reg, if_false.reg))
    }
}

macro_rules! operators {
    ($($op:ident $method:ident),+) => {$(
        impl $op for Value<'_> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.then(Kind::Binary(Binary::$op, self.reg, other.reg))
            }
        }
    )+};
}
operators!(Add add, Sub sub, Mul mul);

/// The planes after a valid time, from the input's and the hidden state's terms of each gate, and the state before.
pub fn forward<'a>(cell: Cell, x: &[Value<'a>], hidden: &[Value<'a>], before: &[Value<'a>]) -> Vec<Value<'a>> {
    let gate = |number: usize| (x[number] + hidden[number]).sigmoid();
    match cell {
        Cell::Lstm => {
            let (i, f, g, o) = (gate(0), gate(1), (x[2] + hidden[2]).tanh(), gate(3));
            let c = f * before[1] + i * g;
            vec![o * c.tanh(), c, i, f, g, o]
        }
        Cell::Gru => {
            let (r, z) = (gate(0), gate(1));
            let n = (x[2] + r * hidden[2]).tanh();
            vec![n + z * (before[0] - n), r, z, n, hidden[2]]
        }
    }
}

/// The gradient's planes at a valid time, from the gradient of the state after it, and the trajectory on both sides.
pub fn backward<'a>(
    cell: Cell,
    gradient: &[Value<'a>],
    [before, after]: [&[Value<'a>]; 2],
    [zero, one]: [Value<'a>; 2],
) -> Vec<Value<'a>> {
    let through_sigmoid = |gradient: Value<'a>, y: Value<'a>| gradient * (one - y) * y;
    let through_tanh = |gradient: Value<'a>, y: Value<'a>| gradient * (one - y * y);
    match (cell, gradient, after) {
        (Cell::Lstm, &[dh, dc], &[_, c, i, f, g, o]) => {
            let dc = dc + through_tanh(dh * o, c.tanh());
            let (di, df) = (through_sigmoid(dc * g, i), through_sigmoid(dc * before[1], f));
            vec![di, df, through_tanh(dc * i, g), through_sigmoid(dh * c.tanh(), o), zero, dc * f]
        }
        (Cell::Gru, &[dh], &[_, r, z, n, hidden_n]) => {
            let dn = through_tanh(dh * (one - z), n);
            vec![through_sigmoid(dn * hidden_n, r), through_sigmoid(dh * (before[0] - n), z), dn * r, dh * z, dn]
        }
        _ => unreachable!("a trajectory has its cell's planes"),
    }
}
