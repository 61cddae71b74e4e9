//! What goes between the brackets in Python: the argument of [`Tensor::i`] and [`Tensor::slice_assign`].
//!
//! | Python | Tefra |
//! |---|---|
//! | `x[0]` | `x.i(0)` |
//! | `x[:, -1]` | `x.i((.., -1))` |
//! | `x[1:4, 2:]` | `x.i((1..4, 2..))` |
//! | `x[1:-1]` | `x.i(slice(1, -1))`, since Clippy takes `1..-1` for a mistake |
//! | `x[::2]` | `x.i(step(.., 2))` |
//! | `x[..., None]` | `x.i((Ellipsis, NewAxis))` |
//! | `x[rows, columns]` | `x.i((&rows, &columns))` |
//! | `x[mask]` | `x.index_mask(&mask)?` |
//!
//! As in Python, negative numbers count from the end, and a range ends where its axis does. A single index outside its
//! axis is a panic, or an error from the read if it is in a tensor.

use std::ops::{Bound, Range, RangeBounds, RangeFrom, RangeFull, RangeInclusive, RangeTo, RangeToInclusive};

use smallvec::SmallVec;
use tefra_graph::{DType, Shape};

use super::promotion::common_shape;
use crate::args::{Arg, constant};
use crate::primitives::SliceSpec;
use crate::{Axis, Operand, Tensor};

/// Adds an axis of size 1: Python's `None`.
#[derive(Clone, Copy, Debug)]
pub struct NewAxis;

/// As many whole axes as the other entries leave: Python's `...`.
#[derive(Clone, Copy, Debug)]
pub struct Ellipsis;

/// A range with a step; see [`step`] and [`slice()`].
#[derive(Clone, Copy, Debug)]
pub struct Slice {
    start: Option<isize>,
    end: Option<isize>,
    step: usize,
}

/// `start..end`, for bounds of different types or signs.
pub fn slice(start: impl Axis, end: impl Axis) -> Slice {
    Slice { start: Some(start.signed()), end: Some(end.signed()), step: 1 }
}

/// Every `step`-th index of a range. To go backward, use [`Tensor::flip`].
pub fn step(range: impl Into<Slice>, step: usize) -> Slice {
    Slice { step, ..range.into() }
}

impl Slice {
    fn of<T: Axis>(range: &impl RangeBounds<T>) -> Self {
        let start = if let Bound::Included(start) = range.start_bound() { Some(start.signed()) } else { None };
        let end = match range.end_bound() {
            Bound::Excluded(end) => Some(end.signed()),
            Bound::Included(last) if last.signed() != -1 => Some(last.signed().saturating_add(1)),
            _ => None,
        };
        Self { start, end, step: 1 }
    }

    /// Its indices in an axis of some size, and their number.
    #[track_caller]
    fn spec(self, axis: usize, size: usize) -> (SliceSpec, usize) {
        assert!(self.step > 0, "the step of a slice must be positive");
        let place = |at: isize| if at < 0 { size.saturating_sub(at.unsigned_abs()) } else { size.min(at as usize) };
        let (start, end) = (self.start.map_or(0, place), self.end.map_or(size, place));
        let spec = SliceSpec { axis, start, step: self.step.min(size.max(1)) as isize, moving: self.start.is_some() };
        (spec, end.saturating_sub(start).div_ceil(self.step))
    }
}

impl From<RangeFull> for Slice {
    fn from(range: RangeFull) -> Self {
        Self::of::<usize>(&range)
    }
}

mod private {
    #[derive(Clone)]
    pub enum IndexItem {
        At(isize),
        Slice(super::Slice),
        Tensor(crate::Tensor),
        NewAxis,
        Ellipsis,
    }
}
use private::IndexItem;

type IndexItems = SmallVec<[IndexItem; 4]>;

/// An integer, a range, a [`Slice`], a tensor of integers, [`NewAxis`] or [`Ellipsis`]; or a tuple of those, for the
/// first axes in turn.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an index of a tensor",
    label = "write an integer, a range, a tensor of integers, or a tuple of those, as in `(.., 0)`"
)]
pub trait Index {
    #[doc(hidden)]
    fn push_items(self, items: &mut IndexItems);
}

macro_rules! indices {
    ($([$($generics:tt)*] $type:ty => $item:expr;)*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($generics)*> Index for $type {
            fn push_items(self, items: &mut IndexItems) {
                items.push($item(self));
            }
        }
    )*};
}
indices! {
    [T: Axis] T => |at: T| IndexItem::At(at.signed());
    [] Slice => IndexItem::Slice;
    [] RangeFull => |range: Self| IndexItem::Slice(range.into());
    [] &Tensor => |tensor: &Tensor| IndexItem::Tensor(tensor.clone());
    [] Tensor => IndexItem::Tensor;
    [] NewAxis => |_| IndexItem::NewAxis;
    [] Ellipsis => |_| IndexItem::Ellipsis;
}

macro_rules! ranges {
    ($($range:ident)*) => {$(
        impl<T: Axis> From<$range<T>> for Slice {
            fn from(range: $range<T>) -> Self {
                Self::of(&range)
            }
        }

        indices!([T: Axis] $range<T> => |range: Self| IndexItem::Slice(range.into()););
    )*};
}
ranges!(Range RangeFrom RangeTo RangeInclusive RangeToInclusive);

macro_rules! tuples {
    ($(($($name:ident $index:tt),*))*) => {$(
        impl<$($name: Index),*> Index for ($($name,)*) {
            fn push_items(self, items: &mut IndexItems) {
                $(self.$index.push_items(items);)*
            }
        }
    )*};
}
tuples! {
    (A 0) (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4) (A 0, B 1, C 2, D 3, E 4, F 5)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6) (A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7)
}

/// An index, resolved against a shape.
#[derive(Default)]
struct ResolvedIndex {
    /// The slices of the axes that are not taken whole, each with its length.
    slices: SmallVec<[(SliceSpec, usize); 4]>,
    /// The shape after slicing, without the axes that integers index, and with the new axes.
    shape: Shape,
    /// The axes of that shape that tensors index.
    tensors: Vec<(usize, Tensor)>,
}

impl ResolvedIndex {
    #[track_caller]
    fn new(index: impl Index, shape: &[usize]) -> Self {
        let (mut items, mut selection, mut axis) = (IndexItems::new(), Self::default(), 0);
        index.push_items(&mut items);
        let named = items.iter().filter(|item| !matches!(item, IndexItem::NewAxis | IndexItem::Ellipsis)).count();
        assert!(named <= shape.len(), "{named} indices are too many for shape {shape:?}");
        let ellipses = items.iter().filter(|item| matches!(item, IndexItem::Ellipsis)).count();
        assert!(ellipses <= 1, "an index may have one Ellipsis");
        for item in items {
            let taken = match item {
                IndexItem::NewAxis => 0,
                IndexItem::Ellipsis => shape.len() - named,
                _ => 1,
            };
            match item {
                IndexItem::NewAxis => selection.shape.push(1),
                IndexItem::Ellipsis => selection.shape.extend_from_slice(&shape[axis..axis + taken]),
                IndexItem::At(at) => {
                    let size = shape[axis] as isize;
                    assert!((-size..size).contains(&at), "index {at} is outside axis {axis} of shape {shape:?}");
                    let start = at.rem_euclid(size) as usize;
                    selection.slices.push((SliceSpec { axis, start, step: 1, moving: true }, 1));
                }
                IndexItem::Slice(slice) => {
                    let (spec, count) = slice.spec(axis, shape[axis]);
                    selection.slices.extend((count < shape[axis]).then_some((spec, count)));
                    selection.shape.push(count);
                }
                IndexItem::Tensor(tensor) => {
                    let fits = matches!(tensor.dtype(), DType::I32 | DType::I64);
                    assert!(
                        fits,
                        "an index must be i64 or i32, but got {tensor:?}; for bools, use index_mask or masked_fill"
                    );
                    selection.tensors.push((selection.shape.len(), tensor));
                    selection.shape.push(shape[axis]);
                }
            }
            axis += taken;
        }
        selection.shape.extend_from_slice(&shape[axis..]);
        selection
    }

    #[track_caller]
    fn read(&self, x: &Tensor) -> Tensor {
        let mut x = x.alias();
        for &(spec, count) in &self.slices {
            x = x.sliced(spec, count);
        }
        let x = x.reshaped(&self.shape);
        let Some(&(first, _)) = self.tensors.first() else { return x };

        // The indexed axes become one: in their place if they are adjacent, and otherwise in front.
        let indexed: Shape = self.tensors.iter().map(|&(axis, _)| axis).collect();
        let place = if indexed[indexed.len() - 1] - first < indexed.len() { first } else { 0 };
        let mut order: Shape = (0..x.rank()).filter(|axis| !indexed.contains(axis)).collect();
        order.insert_from_slice(place, &indexed);
        let merged = x.permuted(&order).flatten(place, place + indexed.len() - 1);
        let mut flat = Tensor::filled(0.into(), true, DType::I32, &[], x.device());
        for (axis, index) in &self.tensors {
            let size = self.shape[*axis];
            common_shape("index", flat.shape(), index.shape());
            flat = flat * constant(size) + index.wrapped_index(size);
        }
        let shape = [&merged.shape()[..place], flat.shape(), &merged.shape()[place + 1..]].concat();
        merged.index_select(place, &flat.flat()).reshaped(&shape)
    }
}

/// A value for a part of `whole` with some shape. As in PyTorch, it may have extra leading axes of size 1.
#[track_caller]
fn broadcast_value(value: &Arg<'_>, whole: &Tensor, shape: &[usize]) -> Tensor {
    if let Some(tensor) = value.tensor() {
        whole.expect_same_dtype("slice_assign", tensor);
    }
    let value = value.to_tensor(whole.dtype(), whole.device());
    let value = value.squeeze((0..value.rank().saturating_sub(shape.len())).collect::<Vec<_>>());
    value.expect_broadcasts_to("slice_assign", "a value", shape);
    value.expanded(shape)
}

impl Tensor {
    /// Python's `x[index]`; see [`crate::index`]. Integers and ranges copy nothing, and where they start may change from
    /// step to step without a new plan.
    ///
    /// ```
    /// # use tefra_tensor::{index::step, *};
    /// let x = Tensor::arange(12, &Device::cpu()?).reshape([3, 4]);
    /// assert_eq!(x.i((.., -1)).to_vec::<i64>()?, [3, 7, 11]);
    /// assert_eq!(x.i((1, step(.., 2))).to_vec::<i64>()?, [4, 6]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn i(&self, index: impl Index) -> Self {
        ResolvedIndex::new(index, self.shape()).read(self)
    }

    /// What this tensor would be after Python's `x[index] = value`. The value is a number, or a tensor of this dtype that
    /// broadcasts to `self.i(index)`. Where tensors name a place twice, the last value stays.
    ///
    /// ```
    /// # use tefra_tensor::*;
    /// let x = Tensor::zeros([2, 2], &Device::cpu()?).slice_assign((.., 0), 7.0);
    /// assert_eq!(x.to_vec::<f32>()?, [7.0, 0.0, 7.0, 0.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn slice_assign(&self, index: impl Index, value: impl Operand) -> Self {
        let selection = ResolvedIndex::new(index, self.shape());
        if !selection.tensors.is_empty() {
            let offsets = selection.read(&Self::iota(self.shape().into(), self.device()));
            return self.put(&offsets.flat(), &broadcast_value(&value.arg(), self, offsets.shape()).flat());
        }
        let mut nested = vec![self.alias()];
        for &(spec, count) in &selection.slices {
            nested.push(nested[nested.len() - 1].sliced(spec, count));
        }
        let mut part = broadcast_value(&value.arg(), self, &selection.shape).reshaped(nested[nested.len() - 1].shape());
        for (outer, &(spec, _)) in nested.iter().zip(&selection.slices).rev() {
            part = outer.overwritten(spec, &part);
        }
        part
    }
}
