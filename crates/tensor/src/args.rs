//! The ways to write an axis, a shape or an operand.

use std::borrow::Cow;
use std::ops::RangeFull;

use smallvec::SmallVec;
use tefra_graph::{AxisSet, DType, Shape, element_count};

use crate::Tensor;

/// The most axes that a script may ask for. Composed operations use the rest of the graph's.
pub const MAX_RANK: usize = 12;

/// An axis, an index or a size: any of `usize`, `isize`, `i32` and `i64`. A negative axis counts from the end.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an axis, an index or a size",
    label = "expected `usize`, `isize`, `i32` or `i64`"
)]
pub trait Axis: Copy {
    #[doc(hidden)]
    fn signed(self) -> isize;

    /// Its value as an element of an array or a slice.
    #[doc(hidden)]
    fn listed(self) -> isize {
        self.signed()
    }
}

macro_rules! axis {
    ($($type:ty { $($overrides:tt)* })*) => {$(
        impl Axis for $type {
            fn signed(self) -> isize {
                isize::try_from(self).unwrap_or(isize::MAX)
            }

            $($overrides)*
        }

        impl Sizes for $type {
            fn list(&self) -> List {
                [self.signed()].into_iter().collect()
            }
        }
    )*};
}
axis! {
    isize {}
    i32 {}
    i64 {}
    usize {
        // Rust rejects the -1 of `[batch, -1]` before any trait has a say, and suggests `usize::MAX`. That must work.
        fn listed(self) -> isize {
            if self == Self::MAX { -1 } else { self.signed() }
        }
    }
}

pub type List = SmallVec<[isize; 6]>;

/// A list of sizes or axes: one integer, an array, a slice, a `Vec`, or a tuple that mixes types, as in `(batch, -1)`.
/// `()` is the empty list. In a list of `usize`, which cannot be negative, `usize::MAX` stands for -1.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a list of sizes or axes",
    label = "write one integer, `[2, 3]`, `(batch, -1)`, a slice, or `()` for none"
)]
pub trait Sizes {
    #[doc(hidden)]
    fn list(&self) -> List;
}

impl<T: Axis> Sizes for [T] {
    fn list(&self) -> List {
        self.iter().map(|size| size.listed()).collect()
    }
}

impl<T: Axis, const N: usize> Sizes for [T; N] {
    fn list(&self) -> List {
        self[..].list()
    }
}

impl<T: Axis> Sizes for Vec<T> {
    fn list(&self) -> List {
        self[..].list()
    }
}

impl<T: Sizes + ?Sized> Sizes for &T {
    fn list(&self) -> List {
        (**self).list()
    }
}

impl Sizes for () {
    fn list(&self) -> List {
        List::new()
    }
}

/// Makes axes of lists. `()` is left out, since `x.mean(())` would read as "all" and mean "none".
macro_rules! axes {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($generics)*> Axes for $type {
            fn axes(&self) -> Option<List> {
                Some(self.list())
            }
        }
    )*};
}
axes!([] usize, [] isize, [] i32, [] i64, [T: Axis] [T], [T: Axis, const N: usize] [T; N], [T: Axis] Vec<T>);

macro_rules! tuples {
    ($(($($name:ident $index:tt),*))*) => {$(
        impl<$($name: Axis),*> Sizes for ($($name,)*) {
            fn list(&self) -> List {
                [$(self.$index.signed()),*].into_iter().collect()
            }
        }

        axes!([$($name: Axis),*] ($($name,)*));
    )*};
}
tuples!((A 0) (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4) (A 0, B 1, C 2, D 3, E 4, F 5));

/// The axes of a reduction: any [`Sizes`] but `()`, `..` for all of them, or either inside [`keepdim`].
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not name the axes of a reduction",
    label = "write `..` for all axes, or some such as `-1` or `[0, 2]`; inside `keepdim( )` they stay, with size 1"
)]
pub trait Axes {
    #[doc(hidden)]
    fn axes(&self) -> Option<List>;

    #[doc(hidden)]
    fn keeps(&self) -> bool {
        false
    }
}

/// What [`keepdim`] returns.
#[derive(Clone, Copy, Debug)]
pub struct KeepDim<A>(A);

/// Reduces these axes to size 1 rather than removing them, so that the result broadcasts: `&x - x.mean(keepdim(-1))`.
pub fn keepdim<A: Axes>(axes: A) -> KeepDim<A> {
    KeepDim(axes)
}

#[diagnostic::do_not_recommend]
impl<A: Axes> Axes for KeepDim<A> {
    fn axes(&self) -> Option<List> {
        self.0.axes()
    }

    fn keeps(&self) -> bool {
        true
    }
}

#[diagnostic::do_not_recommend]
impl<T: Axes + ?Sized> Axes for &T {
    fn axes(&self) -> Option<List> {
        (**self).axes()
    }

    fn keeps(&self) -> bool {
        (**self).keeps()
    }
}

#[diagnostic::do_not_recommend]
impl Axes for RangeFull {
    fn axes(&self) -> Option<List> {
        None
    }
}

/// Resolves an axis among `rank`. As in PyTorch, a 0-dim tensor accepts 0 and -1.
#[track_caller]
pub fn resolve_axis(name: &str, axis: isize, rank: usize, shape: &[usize]) -> usize {
    let count = rank.max(1) as isize;
    assert!(
        (-count..count).contains(&axis),
        "{name}: axis {axis} is out of range for shape {shape:?}; expected {} to {}",
        -count,
        count - 1
    );
    axis.rem_euclid(count) as usize
}

/// Resolves distinct axes of a shape. For a 0-dim shape the set is empty.
#[track_caller]
pub fn resolve_axes(name: &str, axes: Option<List>, shape: &[usize]) -> AxisSet {
    let Some(axes) = axes else { return AxisSet::all(shape.len()) };
    let mut set = 0;
    for &axis in &axes {
        let bit = 1 << resolve_axis(name, axis, shape.len(), shape);
        assert!(set & bit == 0, "{name}: the axes {axes:?} name one axis of shape {shape:?} twice");
        set |= bit;
    }
    AxisSet(set & AxisSet::all(shape.len()).0)
}

/// A shape from sizes, none of which may be negative.
#[track_caller]
pub fn resolve_shape(name: &str, sizes: &[isize]) -> Shape {
    assert!(sizes.iter().all(|&size| size >= 0), "{name}: the shape {sizes:?} has a negative size");
    assert!(sizes.len() <= MAX_RANK, "{name}: the shape {sizes:?} has more than {MAX_RANK} axes");
    let shape: Shape = sizes.iter().map(|&size| size as usize).collect();
    assert!(element_count(&shape).is_some(), "{name}: the shape {sizes:?} has too many elements to address");
    shape
}

/// A number or a bool, of no particular dtype.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Scalar {
    Bool(bool),
    Integer(i64),
    Float(f64),
}

impl Scalar {
    /// The dtype that a tensor of it has by default.
    pub(crate) fn dtype(self) -> DType {
        match self {
            Self::Bool(_) => DType::Bool,
            Self::Integer(_) => DType::I64,
            Self::Float(_) => DType::F32,
        }
    }

    pub(crate) fn to_f64(self) -> f64 {
        match self {
            Self::Bool(value) => u8::from(value).into(),
            Self::Integer(value) => value as f64,
            Self::Float(value) => value,
        }
    }

    pub(crate) fn encode(self, dtype: DType) -> u64 {
        match self {
            Self::Bool(value) => dtype.encode_integer(value.into()),
            Self::Integer(value) => dtype.encode_integer(value),
            Self::Float(value) => dtype.encode_float(value),
        }
    }

    /// Whether an integer dtype holds it without wrapping. Other dtypes round, or test for zero.
    pub(crate) fn fits(self, dtype: DType) -> bool {
        match self {
            _ if dtype.is_unsigned() && self.to_f64() <= -1.0 => false,
            Self::Integer(value) if dtype.is_integer() => self.encode(dtype) as i64 == value,
            Self::Float(value) if dtype.is_integer() => self.encode(dtype) as i64 as f64 == value.trunc(),
            _ => true,
        }
    }
}

/// An operand, whichever way it was written.
#[derive(Clone)]
pub enum Arg<'a> {
    Tensor(Cow<'a, Tensor>),
    /// A script's number: a run-time input of the plan, so that changing it costs nothing.
    Scalar(Scalar),
    /// A number in one of Tefra's own formulas: a constant of the graph, so that common subexpressions are found.
    Constant(Scalar),
}

/// A number in one of Tefra's own formulas. Never make one from a value that a script can vary.
pub fn constant(value: impl Into<Scalar>) -> Arg<'static> {
    Arg::Constant(value.into())
}

/// A tensor, owned or borrowed, or a number.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is neither a tensor nor a number",
    note = "for the tensor in an `nn::Param` or an `nn::Buffer`, call `.value()`; for one in a `Result`, add `?`"
)]
pub trait Operand {
    #[doc(hidden)]
    fn arg(&self) -> Arg<'_>;
}

impl Operand for Tensor {
    fn arg(&self) -> Arg<'_> {
        Arg::Tensor(Cow::Borrowed(self))
    }
}

impl Operand for Scalar {
    fn arg(&self) -> Arg<'_> {
        Arg::Scalar(*self)
    }
}

#[doc(hidden)]
impl Operand for Arg<'_> {
    fn arg(&self) -> Arg<'_> {
        match self {
            Self::Tensor(tensor) => Arg::Tensor(Cow::Borrowed(tensor)),
            other => other.clone(),
        }
    }
}

impl<T: Operand + ?Sized> Operand for &T {
    fn arg(&self) -> Arg<'_> {
        (**self).arg()
    }
}

macro_rules! scalars {
    ($($($type:ty),+ => $make:expr;)*) => {$($(
        impl From<$type> for Scalar {
            fn from(value: $type) -> Self {
                $make(value)
            }
        }

        impl Operand for $type {
            fn arg(&self) -> Arg<'_> {
                Arg::Scalar((*self).into())
            }
        }
    )+)*};
}
scalars! {
    bool => Scalar::Bool;
    u8, i8, u16, i16, u32, i32 => |value| Scalar::Integer(i64::from(value));
    i64 => Scalar::Integer;
    u64 => |value| i64::try_from(value).map_or(Scalar::Float(value as f64), Scalar::Integer);
    usize => |value| Scalar::from(value as u64);
    isize => |value| Scalar::Integer(value as i64);
    f32, half::f16, half::bf16 => |value| Scalar::Float(f64::from(value));
    f64 => Scalar::Float;
}
