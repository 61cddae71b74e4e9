//! A kernel that a user wrote.

use std::sync::Arc;

use crate::encoding::{Decoder, Encoded, Field};
use crate::invariants::{Checked, require};
use crate::{DType, Node};

/// A custom kernel's GLSL, with its location for error messages.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct KernelSource {
    /// The text.
    pub text: Arc<str>,
    /// The file that holds it.
    pub file: Arc<str>,
    /// The line of that file on which it starts, counted from 1.
    pub line: u32,
}

/// One call of a user's kernel. Nothing is known of what it computes, except that it writes all of its result.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CustomKernel {
    /// What reports call it.
    pub name: Arc<str>,
    /// Its code.
    pub source: KernelSource,
    /// What the code calls each operand.
    pub inputs: Vec<Arc<str>>,
    /// The macros that are defined ahead of the code.
    pub constants: Vec<(Arc<str>, i32)>,
    /// The size of a workgroup.
    pub invocations: u32,
    /// The number of workgroups.
    pub workgroups: u32,
    /// Its arithmetic operations, as its author counts them.
    pub flops: u64,
}

impl CustomKernel {
    /// Whether GLSL lets a program declare this name.
    pub fn is_identifier(name: &str) -> bool {
        name.starts_with(|c: char| c.is_ascii_alphabetic())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
            && !(name.starts_with("gl_") || name.starts_with("GL_") || name.ends_with('_') || name.contains("__"))
    }

    /// Whether the dtype's values fit a `float`, an `int` or a `bool`.
    pub fn takes(dtype: DType) -> bool {
        !matches!(dtype, DType::I64 | DType::U32 | DType::U64)
    }

    /// The invariants of a call.
    pub(crate) fn check(&self, operands: &[&Node], result: &Node) -> Checked {
        let mut names = self.inputs.iter().chain(self.constants.iter().map(|(name, _)| name));
        let fits = |node: &Node| Self::takes(node.dtype) && i32::try_from(node.count()).is_ok();
        let named = self.inputs.len() == operands.len() && names.all(|name| Self::is_identifier(name));
        require(named, "a GLSL identifier for each operand and constant")?;
        let all_fit = operands.iter().copied().chain([result]).all(fits);
        require(all_fit, "tensors of at most 2^31 - 1 elements, whose integers fit i32")?;
        require(self.invocations > 0 && (self.workgroups > 0 || result.count() == 0), "at least one invocation")?;
        require(self.source.line <= i32::MAX as u32 / 2, "a line that a file can have")
    }
}

impl Field for Arc<CustomKernel> {
    fn encode(&self, to: &mut Encoded) {
        let CustomKernel { name, source, inputs, constants, invocations, workgroups, flops } = &**self;
        to.attributes.extend([(*invocations).into(), (*workgroups).into(), *flops as i64, source.line.into()]);
        to.attributes.extend([inputs.len() as i64, constants.len() as i64]);
        constants.iter().for_each(|(_, value)| value.encode(to));
        let names = inputs.iter().chain(constants.iter().map(|(name, _)| name));
        [name, &source.file, &source.text].into_iter().chain(names).for_each(|text| text.encode(to));
    }

    fn decode(from: &mut Decoder<'_>) -> Option<Self> {
        let (invocations, workgroups, flops, line) = (from.field()?, from.field()?, from.field()?, from.field()?);
        let (inputs, constants) = (from.field()?, from.field()?);
        let values: Vec<i32> = from.list(constants)?;
        let (name, source) = (from.field()?, KernelSource { file: from.field()?, text: from.field()?, line });
        let (inputs, names): (_, Vec<_>) = (from.list(inputs)?, from.list(constants)?);
        let constants = names.into_iter().zip(values).collect();
        Some(Arc::new(CustomKernel { name, source, inputs, constants, invocations, workgroups, flops }))
    }
}
