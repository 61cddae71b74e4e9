//! The tape: for each result that needs a gradient, its rule and the tensors that the rule needs. It stands apart from
//! the graph, and so survives flushes.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use smallvec::SmallVec;
use tefra_graph::{DType, Op, Shape, Site, shape_of};

use super::checkpoint::{Kept, Replay};
use super::rules;
use crate::Tensor;
use crate::context::{current_site, is_grad_enabled};

/// A number that is larger than all before it: the id of a parameter, or the place of an operation on the tape.
pub fn fresh_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// The tensors that the gradient of one operand needs.
#[derive(Clone, Copy, Default)]
pub struct Needs(u64);

impl Needs {
    pub const NOTHING: Self = Self(0);
    pub const OUTPUT: Self = Self(1 << 63);
    /// Every operand, and the output.
    pub const ALL: Self = Self(u64::MAX);

    pub const fn input(number: usize) -> Self {
        Self(1 << number)
    }

    fn has_input(self, number: usize) -> bool {
        self.0 >> number.min(62) & 1 == 1
    }
}

impl std::ops::BitOr for Needs {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// The gradient of each operand that wants one. It may have any shape that sums to the operand's, and any float dtype.
pub type OperandGradients = SmallVec<[Option<Tensor>; 3]>;

#[derive(Clone)]
pub(super) enum Rule {
    /// See [`rules::gradient`].
    Primitive {
        op: Op,
        scalar: u64,
        count: usize,
    },
    Custom(Arc<dyn Fn(&Backward<'_>) -> OperandGradients + Send + Sync>),
}

#[derive(Clone)]
pub(super) struct Edge {
    pub tape: Option<Arc<Tape>>,
    data: Option<Kept>,
}

/// What `backward` frees.
#[derive(Clone)]
pub(super) struct Saved {
    pub rule: Rule,
    pub edges: SmallVec<[Edge; 3]>,
    output: Option<Kept>,
}

/// One entry of the tape.
pub struct Tape {
    /// Larger than that of every operand.
    pub(super) order: u64,
    /// Set on a leaf: the key of its gradient.
    pub(super) leaf: Option<u64>,
    pub(super) shape: Shape,
    pub(super) dtype: DType,
    pub(super) site: Site,
    pub(super) saved: Mutex<Option<Saved>>,
}

impl Drop for Tape {
    /// Unlinks a chain of any length without recursion.
    fn drop(&mut self) {
        if self.saved.get_mut().is_none() {
            return;
        }
        let parents = |tape: &mut Self| {
            tape.saved.get_mut().take().into_iter().flat_map(|saved| saved.edges).filter_map(|edge| edge.tape)
        };
        let mut pending: SmallVec<[_; 8]> = parents(self).collect();
        while let Some(tape) = pending.pop() {
            if let Some(mut last) = Arc::into_inner(tape) {
                pending.extend(parents(&mut last));
            }
        }
    }
}

/// What a rule sees.
pub struct Backward<'a> {
    /// The gradient of the result.
    pub gradient: &'a Tensor,
    pub(super) tape: &'a Arc<Tape>,
    pub(super) saved: &'a Saved,
    pub(super) replay: &'a RefCell<Replay>,
}

impl Backward<'_> {
    fn fetch(&self, kept: Option<&Kept>, tape: Option<Arc<Tape>>) -> Tensor {
        let kept = kept.expect("the rule declared that it needs this");
        Tensor { data: self.replay.borrow_mut().fetch(kept, self.gradient), tape, half: None }
    }

    /// An operand that the rule said it needs.
    pub fn input(&self, number: usize) -> Tensor {
        let edge = &self.saved.edges[number];
        self.fetch(edge.data.as_ref(), edge.tape.clone())
    }

    /// The result, if the rule said it needs it.
    pub fn output(&self) -> Tensor {
        self.fetch(self.saved.output.as_ref(), Some(self.tape.clone()))
    }

    /// The shape of an operand that wants a gradient.
    pub fn shape(&self, number: usize) -> &[usize] {
        &self.saved.edges[number].tape.as_ref().expect("the operand wants a gradient").shape
    }

    /// Calls `gradient` for each operand that wants one.
    pub fn each(&self, mut gradient: impl FnMut(usize) -> Tensor) -> OperandGradients {
        self.saved
            .edges
            .iter()
            .enumerate()
            .map(|(number, edge)| edge.tape.is_some().then(|| gradient(number)))
            .collect()
    }
}

/// The tensor's value as a leaf whose gradient is filed under `id`.
#[track_caller]
pub fn leaf(tensor: &Tensor, id: u64) -> Tensor {
    assert!(tensor.dtype().is_float(), "only floats have gradients, but this is {tensor:?}");
    tensor.clone().taped(Some(id), None, current_site())
}

impl Tensor {
    /// The same value, as a new leaf whose gradient [`Tensor::backward`] computes.
    #[track_caller]
    pub fn with_grad(&self) -> Self {
        leaf(self, fresh_id())
    }

    /// Whether a gradient would flow back through this tensor.
    pub fn requires_grad(&self) -> bool {
        self.tape.is_some()
    }

    /// The same value, through which no gradient flows.
    pub fn detach(&self) -> Self {
        self.data.clone().into()
    }

    /// The result of an operation that changes nothing.
    pub(crate) fn same(&self) -> Self {
        if is_grad_enabled() { self.clone() } else { self.detach() }
    }

    /// Whether a float result of these operands belongs on the tape.
    pub(crate) fn any_tracked(operands: &[&Self]) -> bool {
        operands.iter().any(|operand| operand.requires_grad()) && is_grad_enabled()
    }

    #[inline(always)]
    fn taped(mut self, leaf: Option<u64>, saved: Option<Saved>, site: Site) -> Self {
        let (order, dtype) = (fresh_id(), self.dtype());
        let make = || Tape { order, leaf, shape: shape_of(self.shape()), dtype, site, saved: saved.into() };
        self.tape = Some(crate::spares::tape(make));
        self
    }

    fn attach(self, rule: Rule, operands: &[&Self], needs: impl Fn(usize) -> Needs, site: Site) -> Self {
        let wanting = operands.iter().enumerate().filter(|(_, operand)| operand.requires_grad());
        let needs = wanting.fold(Needs::NOTHING, |all, (number, _)| all | needs(number));
        let edge = |(number, operand): (usize, &&Self)| Edge {
            tape: operand.tape.clone(),
            data: needs.has_input(number).then(|| Kept::new(&operand.data)),
        };
        let output = (needs.0 & Needs::OUTPUT.0 != 0).then(|| Kept::new(&self.data));
        self.taped(None, Some(Saved { rule, edges: operands.iter().enumerate().map(edge).collect(), output }), site)
    }

    pub(crate) fn with_primitive_rule(self, op: Op, scalar: u64, operands: &[&Self], site: Site) -> Self {
        if let Op::Concat(axis) = op {
            let sizes: Vec<_> = operands.iter().map(|operand| operand.shape()[axis]).collect();
            return self.attach(
                Rule::Custom(Arc::new(move |back| rules::split(back, axis, &sizes))),
                operands,
                |_| Needs::NOTHING,
                site,
            );
        }
        let needs = rules::needs(&op);
        let count = if let Op::Overwrite(window) = &op { operands[1].shape()[window.axis] } else { 0 };
        self.attach(Rule::Primitive { op, scalar, count }, operands, |number| needs[number], site)
    }

    /// Gives a result, computed with gradients off, a rule of its own in place of those of its parts.
    ///
    /// The rule reaches tensors through [`Backward`], so that it can be differentiated again. One that it captures is a
    /// constant to a second derivative, and must have no tape.
    #[track_caller]
    pub(crate) fn with_rule(
        self,
        operands: &[&Self],
        needs: impl Fn(usize) -> Needs,
        rule: impl Fn(&Backward<'_>) -> OperandGradients + Send + Sync + 'static,
    ) -> Self {
        if self.dtype().is_float() && Self::any_tracked(operands) {
            self.attach(Rule::Custom(Arc::new(rule)), operands, needs, current_site())
        } else {
            self
        }
    }
}
