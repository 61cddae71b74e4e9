//! Kernels that users wrote.

use tefra_graph::{CustomKernel, DType, KernelSource, Shape, Slot};
use tefra_plan::{Access, BackendError, SizeMode};

use crate::Parameter;
use crate::access::fill_typed;
use crate::source::{LaunchConfig, ShaderBuilder};
use crate::template::glsl;

/// Stands before a user's text, with the name of its file. The compiler's messages have that text as string 1.
const ORIGIN: &str = "// Written in ";

/// The user's code within a shader.
pub struct Origin<'a> {
    /// Its file, with anything unprintable escaped.
    pub file: &'a str,
    first_line: usize,
    text: &'a str,
}

impl<'a> Origin<'a> {
    /// The user's part of a shader's source, if it has one.
    pub fn of(source: &'a str) -> Option<Self> {
        let (file, rest) = source.split_once(ORIGIN)?.1.split_once(".\n#line ")?;
        let (first_line, text) = rest.split_once(" 1\n")?;
        Some(Self { file, first_line: first_line.parse().ok()?, text: text.rsplit_once("\n#line ")?.0 })
    }

    /// The line with this number in the file.
    pub fn line(&self, number: usize) -> Option<&'a str> {
        self.text.lines().nth(number.checked_sub(self.first_line)?)
    }
}

/// The text, numbered as its file is. What follows it is string 2.
fn numbered(KernelSource { text, file, line }: &KernelSource) -> String {
    let printable = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
    format!("{ORIGIN}{}.\n#line {line} 1\n{text}\n\n#line 1 2", file.chars().map(printable).collect::<String>())
}

/// Declares a tensor's sizes, and a load if it has `memory`: its address and its offset, as arguments.
fn tensor(source: &mut ShaderBuilder<'_>, name: &str, (dtype, shape): &(DType, Shape), memory: Option<&str>) -> String {
    let choice = |(axis, &size): (usize, &usize)| format!("axis == {axis}u ? {} : ", source.word(size as isize));
    let sizes = shape.iter().enumerate().map(choice).collect::<String>() + "1u";
    let hooks = [
        ("name", name),
        ("count", &source.word(shape.iter().product::<usize>() as isize)),
        ("sizes", &sizes),
        ("readable", if memory.is_some() { "1" } else { "0" }),
        ("memory", memory.unwrap_or_default()),
    ];
    fill_typed(glsl!("include/custom_tensor.glsl"), *dtype, &hooks)
}

pub(crate) fn custom(
    source: &mut ShaderBuilder<'_>,
    kernel: &CustomKernel,
    inputs: &[Option<Access>],
    tensors: &[(DType, Shape)],
    tag: Slot,
) -> Result<LaunchConfig, BackendError> {
    let (invocations, most) = (kernel.invocations as usize, source.limits.workgroup_invocations);
    if invocations > most {
        return Err(BackendError::Unsupported(format!(
            "the kernel `{}` has {invocations} invocations in a workgroup, and the device allows {most}",
            kernel.name
        )));
    }
    // A compiler that knew the sizes might round the user's code in another way, once the plan had recurred.
    source.sizes = SizeMode::RunTime;
    let mut declarations = String::new();
    for ((name, access), facts) in kernel.inputs.iter().zip(inputs).zip(tensors) {
        let memory = match access {
            Some(access) => format!("{}, {}", source.address(access.buffer), source.offset(&access.offset)),
            None => "uvec2(0u), 0u".into(),
        };
        declarations += &tensor(source, name, facts, Some(&memory));
    }
    declarations += &tensor(source, "result", &tensors[inputs.len()], None);

    let to = &source.step.stores[0].to;
    let context = [Parameter::Scalar32(tag), Parameter::FaultCell, Parameter::Serial];
    let define = |(name, value): &(_, i32)| format!("#define {name} ({value})");
    let hooks = [
        ("context", &*context.map(|parameter| source.parameter(parameter)).join(", ")),
        ("tensors", &declarations),
        ("buffer", &source.address(to.buffer)),
        ("narrow", if to.dtype == DType::BF16 { "narrow_bf16" } else { "" }),
        ("constants", &kernel.constants.iter().map(define).collect::<Vec<_>>().join("\n")),
        ("written", &numbered(&kernel.source)),
    ];
    source.push(&fill_typed(glsl!("custom.comp"), to.dtype, &hooks));
    Ok(LaunchConfig::covering(kernel.workgroups as usize, 1, invocations))
}
