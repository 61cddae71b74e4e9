//! How a trace stores an operation: as a name and a list of integers. A released encoding never changes.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::{AxisSet, Slot};

/// An operation as a trace stores it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Encoded {
    /// The primitive's prefix, followed by the name of the function or pass that it applies, if it has one.
    pub name: String,
    /// Its other fields, in the order of their declaration.
    pub attributes: Vec<i64>,
}

/// The part of an [`Encoded`] that has not been read yet.
pub(crate) struct Decoder<'a> {
    pub name: &'a str,
    pub attributes: &'a [i64],
}

impl Decoder<'_> {
    pub fn field<T: Field>(&mut self) -> Option<T> {
        T::decode(self)
    }

    /// The count is not trusted: the list grows only as its items are found.
    pub fn list<T: Field, C: FromIterator<T>>(&mut self, count: usize) -> Option<C> {
        (0..count).map(|_| self.field()).collect()
    }
}

/// A field of an operation.
pub(crate) trait Field: Sized {
    fn encode(&self, to: &mut Encoded);
    fn decode(from: &mut Decoder<'_>) -> Option<Self>;
}

/// Stores each type as one attribute, given the conversions to and from it.
macro_rules! numbers {
    ($($($type:ty),+ => $encode:expr, $decode:expr;)*) => {$($(
        impl Field for $type {
            fn encode(&self, to: &mut Encoded) {
                let encode: fn(Self) -> i64 = $encode;
                to.attributes.push(encode(*self));
            }

            fn decode(from: &mut Decoder<'_>) -> Option<Self> {
                let decode: fn(i64) -> Option<Self> = $decode;
                decode(*from.attributes.split_off_first()?)
            }
        }
    )+)*};
}

numbers! {
    u8, i32, u32, isize, usize => |number| number as i64, |number| number.try_into().ok();
    u64 => u64::cast_signed, |bits| Some(bits.cast_unsigned());
    bool => i64::from, |flag| matches!(flag, 0 | 1).then_some(flag == 1);
    Slot, AxisSet => |wrapper| wrapper.0.into(), |number| number.try_into().ok().map(Self);
}

/// Stores a struct as its fields, in this order.
macro_rules! struct_fields {
    ($type:ident { $($field:ident),+ }) => {
        impl $crate::encoding::Field for $type {
            fn encode(&self, to: &mut $crate::encoding::Encoded) {
                $($crate::encoding::Field::encode(&self.$field, to);)+
            }

            fn decode(from: &mut $crate::encoding::Decoder<'_>) -> Option<Self> {
                Some(Self { $($field: from.field()?),+ })
            }
        }
    };
}

/// Declares an enum whose variant is stored as the end of the operation's name. Reports and kernels use the same name,
/// unless `as` gives another.
macro_rules! named_enum {
    ($(#[$doc:meta])* $type:ident {
        $($(#[$about:meta])* $variant:ident = $stored:literal $(as $name:literal)?,)+
    }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[allow(missing_docs)]
        pub enum $type {
            $($(#[$about])* $variant,)+
        }

        impl $type {
            /// Every variant.
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            /// Its name in reports and in kernels.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => [$($name,)? $stored][0],)+ }
            }

            fn stored_name(self) -> &'static str {
                match self { $(Self::$variant => $stored,)+ }
            }
        }

        impl $crate::encoding::Field for $type {
            fn encode(&self, to: &mut $crate::encoding::Encoded) {
                to.name += self.stored_name();
            }

            fn decode(from: &mut $crate::encoding::Decoder<'_>) -> Option<Self> {
                let name = std::mem::take(&mut from.name);
                Self::ALL.iter().copied().find(|variant| variant.stored_name() == name)
            }
        }
    };
}

pub(crate) use {named_enum, struct_fields};

impl Field for [u32; 2] {
    fn encode(&self, to: &mut Encoded) {
        self.iter().for_each(|number| number.encode(to));
    }

    fn decode(from: &mut Decoder<'_>) -> Option<Self> {
        Some([from.field()?, from.field()?])
    }
}

/// A permutation takes all the attributes that are left.
impl Field for SmallVec<[u8; 16]> {
    fn encode(&self, to: &mut Encoded) {
        self.iter().for_each(|axis| axis.encode(to));
    }

    fn decode(from: &mut Decoder<'_>) -> Option<Self> {
        from.list(from.attributes.len())
    }
}

/// A text is its length, and then its UTF-8 bytes.
impl Field for Arc<str> {
    fn encode(&self, to: &mut Encoded) {
        self.len().encode(to);
        self.bytes().for_each(|byte| byte.encode(to));
    }

    fn decode(from: &mut Decoder<'_>) -> Option<Self> {
        let length = from.field()?;
        String::from_utf8(from.list(length)?).ok().map(Arc::from)
    }
}
