//! The graph's primitives as functions of tensors. They take resolved axes and matching dtypes: the operations in `ops`
//! validate a script's arguments, and compose these.

use smallvec::SmallVec;
use tefra_graph::{
    AxisSet, DType, MAX_RANK, Op, Reduction, Shape, Slot, Start, Window, element_count, same_items, shape_of,
};

use crate::context::{GradModeGuard, current_site};
use crate::stream::{OpRequest, Stream};
use crate::{Device, Tensor, generator};

/// The indices `start`, `start + step`, ... of one axis.
#[derive(Clone, Copy)]
pub struct SliceSpec {
    pub axis: usize,
    pub start: usize,
    pub step: isize,
    /// Whether the start is a run-time input of the plan, because a script chose it and may change it in every step.
    pub moving: bool,
}

impl SliceSpec {
    /// Consecutive indices, from a start that is a constant of the plan.
    pub fn fixed(axis: usize, start: usize) -> Self {
        Self { axis, start, step: 1, moving: false }
    }

    /// That of a node's window, given the node's run-time scalar.
    pub fn of(&Window { axis, start, step }: &Window, scalar: u64) -> Self {
        match start {
            Start::Fixed(start) => Self { axis, start, step, moving: false },
            Start::Moving(_) => Self { axis, start: scalar as usize, step, moving: true },
        }
    }

    fn window(self) -> Window {
        let start = if self.moving { Start::Moving(Slot(0)) } else { Start::Fixed(self.start) };
        Window { axis: self.axis, start, step: self.step }
    }
}

/// Updates state atomically: the result is `new`, or `old` if the flush fails or the device has an unreported fault.
/// All state should change through this. It is an error only if `new` has failed already.
#[track_caller]
pub fn commit(new: &Tensor, old: &Tensor) -> crate::Result<Tensor> {
    assert!(same_items(new.shape(), old.shape()) && new.dtype() == old.dtype(), "cannot replace {old:?} with {new:?}");
    let _no_grad = GradModeGuard::set(false);
    Tensor::primitive(Op::Commit, &[new, old], old.dtype(), shape_of(old.shape())).into_result()
}

impl Tensor {
    /// Every operation comes through here: it adds a node to the stream, and one to the autograd tape if that is needed.
    #[track_caller]
    fn record(device: Device, op: Op, scalar: u64, operands: &[&Self], dtype: DType, shape: &[usize]) -> Self {
        for operand in operands {
            let other = operand.device();
            assert!(
                other == device,
                "{}: the operands are on {device} and on {other}; move one with to_device",
                op.name()
            );
        }
        let addressable = shape.len() <= MAX_RANK && element_count(shape).is_some();
        assert!(addressable, "{}: the shape {shape:?} has too many axes or elements", op.name());
        let site = current_site();
        let tracked = dtype.is_float() && Self::needs_grad(operands);
        // Pushing builds the list in place, where `collect` would reserve and then move it, for every operation.
        let mut datas = SmallVec::<[_; 4]>::new();
        operands.iter().for_each(|operand| datas.push(&operand.data));
        let operation = OpRequest { op: &op, scalar, operands: &datas, dtype, shape, site };
        let result = Self::from(Stream::record(device, &operation));
        if tracked { result.with_primitive_grad_fn(op, scalar, operands, site) } else { result }
    }

    /// Records an operation that has operands and no run-time scalar.
    #[track_caller]
    #[inline]
    pub(crate) fn primitive(op: Op, operands: &[&Self], dtype: DType, shape: Shape) -> Self {
        if operands[0].dtype() == DType::U64 && op.reads_sign(dtype) {
            return Self::unsigned_primitive(op, operands, dtype, shape);
        }
        Self::record(operands[0].device(), op, 0, operands, dtype, &shape)
    }

    /// Records an operation of this tensor alone, which keeps its dtype.
    #[track_caller]
    pub(crate) fn unary_op(&self, op: Op, shape: Shape) -> Self {
        Self::primitive(op, &[self], self.dtype(), shape)
    }

    /// Each element's row-major position, as `i32`.
    #[track_caller]
    pub(crate) fn iota(shape: Shape, device: Device) -> Self {
        Self::positional(Op::Iota, 0, DType::I32, shape, device)
    }

    /// Uniform in `[0, 1)` as `f32`, or 32 random bits as `i32`.
    #[track_caller]
    pub(crate) fn random(dtype: DType, shape: Shape, device: Device) -> Self {
        Self::positional(Op::Random(Slot(0)), generator::next_key(), dtype, shape, device)
    }

    #[track_caller]
    fn positional(op: Op, scalar: u64, dtype: DType, shape: Shape, device: Device) -> Self {
        let count: usize = shape.iter().product();
        assert!(i32::try_from(count).is_ok(), "{}: shape {shape:?} is over the limit of 2^31 - 1 elements", op.name());
        Self::record(device, op, scalar, &[], dtype, &shape)
    }

    /// The same value, hidden from common subexpression elimination.
    #[track_caller]
    pub(crate) fn opaque(&self) -> Self {
        self.unary_op(Op::Opaque, self.data.shape.clone())
    }

    /// As `opaque`, detached, and scheduled no earlier than `other`.
    #[doc(hidden)]
    #[track_caller]
    pub fn computed_after(&self, other: &Self) -> Self {
        Self::primitive(Op::Opaque, &[&self.detach(), &other.detach()], self.dtype(), self.shape().into())
    }

    /// As `reshape`, unchecked.
    #[track_caller]
    pub(crate) fn reshaped(&self, shape: &[usize]) -> Self {
        if same_items(self.shape(), shape) { self.alias() } else { self.unary_op(Op::Reshape, shape_of(shape)) }
    }

    /// As `expand`, unchecked.
    #[track_caller]
    pub(crate) fn expanded(&self, shape: &[usize]) -> Self {
        if same_items(self.shape(), shape) { self.alias() } else { self.unary_op(Op::Expand, shape_of(shape)) }
    }

    /// As `permute`, unchecked.
    #[track_caller]
    pub(crate) fn permuted(&self, order: &[usize]) -> Self {
        let shape = order.iter().map(|&axis| self.shape()[axis]).collect();
        if order.is_sorted() {
            self.alias()
        } else {
            self.unary_op(Op::Permute(order.iter().map(|&axis| axis as u8).collect()), shape)
        }
    }

    /// `count` indices of a slice.
    #[track_caller]
    pub(crate) fn sliced(&self, spec: SliceSpec, count: usize) -> Self {
        let shape = self.shape_with(spec.axis, count);
        Self::record(self.device(), Op::Slice(spec.window()), spec.start as u64, &[self], self.dtype(), &shape)
    }

    /// The elements of a flat buffer from `offset` on, in a shape, detached.
    #[track_caller]
    pub(crate) fn view_at(&self, offset: usize, shape: &[usize]) -> Self {
        self.detach().sliced(SliceSpec::fixed(0, offset), shape.iter().product()).reshaped(shape)
    }

    /// This tensor with a slice replaced by `part`.
    #[track_caller]
    pub(crate) fn overwritten(&self, spec: SliceSpec, part: &Self) -> Self {
        let op = Op::Overwrite(spec.window());
        Self::record(self.device(), op, spec.start as u64, &[self, part], self.dtype(), self.shape())
    }

    /// The dtype in which reductions of this tensor are computed.
    pub(crate) fn accumulator(&self) -> DType {
        match self.dtype() {
            dtype if dtype.is_float() => DType::F32,
            DType::I64 | DType::U32 | DType::U64 => DType::I64,
            _ => DType::I32,
        }
    }

    /// A reduction, computed and returned in [`Self::accumulator`].
    #[track_caller]
    pub(crate) fn reduced(&self, op: Reduction, axes: AxisSet, keepdim: bool) -> Self {
        if self.dtype() == DType::U64 && matches!(op, Reduction::Max | Reduction::Min) {
            return self.unsigned_extreme(op, axes, keepdim);
        }
        let sizes = self.shape().iter().enumerate();
        let shape =
            sizes.filter_map(|(axis, &size)| if axes.contains(axis) { keepdim.then_some(1) } else { Some(size) });
        self.to_dtype(self.accumulator()).unary_op(Op::Reduce(op, axes), shape.collect())
    }

    /// These integers as `i32`; one outside `0..size` is a fault at the caller's line.
    #[track_caller]
    pub(crate) fn checked_index(&self, size: usize) -> Self {
        assert!(i32::try_from(size).is_ok(), "an axis of {size} is over the limit of 2^31 - 1 for indexing");
        Self::primitive(Op::CheckIndex(size), &[self], DType::I32, self.data.shape.clone())
    }

    /// See [`Op::Gather`].
    #[track_caller]
    pub(crate) fn gathered(&self, axis: usize, index: &Self) -> Self {
        Self::primitive(Op::Gather(axis), &[self, index], self.dtype(), index.data.shape.clone())
    }

    /// Combines the rows of this `[m, k]` tensor into `rows` rows, in [`Self::accumulator`]; see [`Op::Scatter`].
    #[track_caller]
    pub(crate) fn scattered(&self, op: Reduction, index: &Self, rows: usize) -> Self {
        let dtype = self.accumulator();
        Self::primitive(Op::Scatter(op), &[index, &self.to_dtype(dtype)], dtype, self.shape_with(0, rows))
    }
}
