//! One capture as ONNX's nodes. Every size is in a constant of its own, and none in an attribute, so that drafts of
//! different sizes differ in nothing else.

use tefra::{DType, Error, ErrorKind, Result, Tensor};
use tefra_graph::Site;
use tefra_tensor::internal::{Capture, Captured, Composite, Origin};

use super::{composites, primitives};
use crate::array::data_type;
use crate::proto::AttributeProto;
use crate::value::{Host, Number};

/// The position of an entry.
pub type Id = usize;

pub enum Item {
    Input(usize),
    Weight(Tensor),
    /// A scalar or a list, which may depend on the inputs' sizes.
    Numbers(Host),
    /// The target of a `Reshape`, of which one size may be left to the operator.
    Shape(Host),
    Node(Node),
    /// A further output of the node before it.
    NextOutput,
}

#[derive(PartialEq)]
pub struct Node {
    pub op_type: &'static str,
    pub inputs: Vec<Option<Id>>,
    pub attributes: Vec<AttributeProto>,
}

pub struct Entry {
    pub item: Item,
    pub site: Site,
    /// Where it is a captured value.
    pub spec: Option<(DType, Vec<usize>)>,
}

pub struct Draft {
    pub entries: Vec<Entry>,
    pub outputs: Vec<Id>,
}

/// A captured value, as an operand.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    pub id: Id,
    pub dtype: DType,
    pub shape: &'a [usize],
}

/// Translates one captured value after another.
pub struct Translator<'a> {
    values: &'a [Captured],
    ids: Vec<Option<Id>>,
    entries: Vec<Entry>,
    /// The one that is being translated.
    pub value: &'a Captured,
}

pub fn refusal(site: Site, cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unsupported, format_args!("{site}: {cause}"))
}

/// The values that the ONNX form of a value reads. That of a recurrence takes in the projection of its input.
fn needs(value: &Captured, values: &[Captured]) -> Vec<Option<usize>> {
    let Origin::Composite(Composite::Recurrence(_)) = value.origin else { return value.operands.clone() };
    let mut operands = value.operands.clone();
    match operands.remove(2).map(|terms| (terms, &values[terms])) {
        Some((_, terms @ Captured { origin: Origin::Composite(Composite::Linear), .. })) => {
            operands.extend(&terms.operands)
        }
        other => operands.push(other.map(|(terms, _)| terms)),
    }
    operands
}

impl Draft {
    pub fn of(Capture { values, outputs, reads }: &Capture) -> Result<Self> {
        let mut varies: Vec<bool> = Vec::new();
        for value in values {
            varies.push(
                matches!(value.origin, Origin::Input(_)) || value.operands.iter().flatten().any(|&at| varies[at]),
            );
        }
        if let Some(&(_, site)) = reads.iter().find(|&&(at, _)| varies[at]) {
            let cause = "this reads a value that depends on the inputs, so the script may act otherwise on other inputs; \
                         use where_cond and masks in place of the read";
            return Err(refusal(site, cause));
        }
        let mut is_live = Vec::from_iter(values.iter().map(|value| matches!(value.origin, Origin::Input(_))));
        outputs.iter().for_each(|&output| is_live[output] = true);
        for at in (0..values.len()).rev() {
            let is_needed = is_live[at];
            needs(&values[at], values).into_iter().flatten().for_each(|operand| is_live[operand] |= is_needed);
        }
        let mut translator =
            Translator { values, ids: vec![None; values.len()], entries: Vec::new(), value: &values[0] };
        for (at, value) in values.iter().enumerate().filter(|&(at, _)| is_live[at]) {
            translator.value = value;
            let id = translator.translate()?;
            translator.entries[id].spec = Some((value.dtype, value.shape.clone()));
            translator.ids[at] = Some(id);
        }
        Ok(Self {
            outputs: outputs.iter().filter_map(|&output| translator.ids[output]).collect(),
            entries: translator.entries,
        })
    }
}

/// What can be the value of an attribute.
pub trait AttributeValue {
    fn named(self, name: &str) -> AttributeProto;
}

macro_rules! attribute_values {
    ($($type:ty: |$value:ident| $kind:ident $field:ident = $convert:expr;)*) => {$(
        impl AttributeValue for $type {
            fn named(self, name: &str) -> AttributeProto {
                let $value = self;
                AttributeProto { name: name.into(), kind: AttributeProto::$kind, $field: $convert, ..Default::default() }
            }
        }
    )*};
}

attribute_values! {
    i64: |value| INT i = Some(value);
    usize: |value| INT i = Some(value as i64);
    bool: |value| INT i = Some(value.into());
    DType: |value| INT i = Some(data_type(value).into());
    f64: |value| FLOAT f = Some(value as f32);
    &'static str: |value| STRING s = Some(value.into());
    Vec<usize>: |value| INTS ints = value.into_iter().map(|size| size as i64).collect();
}

impl<'a> Translator<'a> {
    fn translate(&mut self) -> Result<Id> {
        let Captured { origin, dtype, shape, .. } = self.value;
        match origin {
            &Origin::Input(number) => Ok(self.push(Item::Input(number))),
            Origin::Stored(tensor) => Ok(self.push(Item::Weight(tensor.clone()))),
            &Origin::Filled(bits) => Ok(self.filled(bits, *dtype, shape)),
            Origin::Primitive(op, start) => primitives::translate(self, op, *start as usize),
            Origin::Composite(composite) => composites::translate(self, composite),
        }
    }

    /// The operands, each unless it is absent.
    pub fn optional_operands(&self) -> Vec<Option<Operand<'a>>> {
        let operand = |at: usize| {
            let (Captured { dtype, shape, .. }, id) = (&self.values[at], self.ids[at].expect("operands come first"));
            Operand { id, dtype: *dtype, shape }
        };
        needs(self.value, self.values).into_iter().map(|at| at.map(operand)).collect()
    }

    pub fn operands(&self) -> Vec<Operand<'a>> {
        self.optional_operands().into_iter().flatten().collect()
    }

    pub fn refuse<T>(&self, cause: impl std::fmt::Display) -> Result<T> {
        Err(refusal(self.value.site, cause))
    }

    pub fn push(&mut self, item: Item) -> Id {
        self.entries.push(Entry { item, site: self.value.site, spec: None });
        self.entries.len() - 1
    }

    pub fn node_with(&mut self, op_type: &'static str, inputs: &[Option<Id>], attributes: Vec<AttributeProto>) -> Id {
        let count = inputs.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        self.push(Item::Node(Node { op_type, inputs: inputs[..count].into(), attributes }))
    }

    pub fn node(&mut self, op_type: &'static str, inputs: &[Id], attributes: impl Into<Vec<AttributeProto>>) -> Id {
        self.node_with(op_type, &Vec::from_iter(inputs.iter().copied().map(Some)), attributes.into())
    }

    pub fn number(&mut self, dtype: DType, value: f64) -> Id {
        self.push(Item::Numbers(Host::scalar(
            dtype,
            if dtype.is_float() { Number::Float(value) } else { Number::Int(value as i64) },
        )))
    }

    pub fn sizes(&mut self, sizes: &[usize]) -> Id {
        self.push(Item::Numbers(Host::sizes(sizes)))
    }

    /// A tensor of one number, which is encoded as a scalar is.
    pub fn filled(&mut self, bits: u64, dtype: DType, shape: &[usize]) -> Id {
        let number =
            if dtype.is_float() { Number::Float(f32::from_bits(bits as u32).into()) } else { Number::Int(bits as i64) };
        let scalar = self.push(Item::Numbers(Host::scalar(dtype, number)));
        if shape.is_empty() { scalar } else { self.expand(scalar, shape) }
    }

    /// `count` integers in `i64`, from `start` on.
    pub fn range(&mut self, start: usize, count: usize, step: isize) -> Id {
        let end = start as isize + count as isize * step;
        let bounds = [start as isize, end, step].map(|bound| self.number(DType::I64, bound as f64));
        self.node("Range", &bounds, [])
    }

    pub fn reshape(&mut self, x: Id, shape: &[usize]) -> Id {
        let shape = self.push(Item::Shape(Host::sizes(shape)));
        self.node("Reshape", &[x, shape], [true.named("allowzero")])
    }

    pub fn expand(&mut self, x: Id, shape: &[usize]) -> Id {
        let shape = self.sizes(shape);
        self.node("Expand", &[x, shape], [])
    }

    /// An operator whose second input is a list of axes.
    pub fn along(&mut self, op_type: &'static str, x: Id, axes: &[usize]) -> Id {
        let axes = self.sizes(axes);
        self.node(op_type, &[x, axes], [])
    }

    pub fn slice(&mut self, x: Id, axis: usize, start: usize, count: usize, step: isize) -> Id {
        let end = start as i64 + count as i64 * step as i64;
        // An end of -1 would be the last element.
        let bounds = [start as i64, if end < 0 { i64::MIN } else { end }, axis as i64, step as i64];
        let [start, end, axis, step] = bounds.map(|bound| self.push(Item::Numbers(Host::ints([bound]))));
        self.node("Slice", &[x, start, end, axis, step], [])
    }

    pub fn cast(&mut self, x: Id, dtype: DType) -> Id {
        self.node("Cast", &[x], [dtype.named("to")])
    }

    pub fn in_dtype(&mut self, x: Operand<'_>, dtype: DType) -> Id {
        if x.dtype == dtype { x.id } else { self.cast(x.id, dtype) }
    }
}
