//! A shader as it is put together: its constants, its parameter block and its text.

use std::fmt::Display;

use tefra_graph::{Cost, DType, SlidingWindow};
use tefra_plan::{
    AxisStrides, BackendError, BufferId, GpuLimits, KernelKind, Kind, MatrixShape, Offset, SizeMode, Step, Ty,
};

use crate::shader::intern;
use crate::template::{fill, glsl};
use crate::{Parameter, Shader};

/// How a kernel is dispatched.
pub(crate) struct LaunchConfig {
    pub workgroups: usize,
    pub threads: usize,
    /// The width of the subgroups that it shuffles within, if it does.
    pub subgroup: Option<usize>,
}

impl LaunchConfig {
    /// Enough workgroups for `items`, at `per_workgroup` each.
    pub fn covering(items: usize, per_workgroup: usize, threads: usize) -> Self {
        Self { workgroups: items.div_ceil(per_workgroup), threads, subgroup: None }
    }
}

/// The shader of one step, under construction.
pub(crate) struct ShaderBuilder<'a> {
    pub step: &'a Step,
    pub limits: &'a GpuLimits,
    pub sizes: SizeMode,
    /// The maps from positions to indices that have a function already; each is named after its index here.
    pub indexers: Vec<(Offset, AxisStrides)>,
    /// The axis along which the fused expression takes neighbouring positions, if it is not the last.
    pub vector_axis: Option<usize>,
    /// Set if the kernel fetches several groups of positions, this far apart. A load that repeats at that distance is
    /// then made at the global `in_period`, so that the compiler sees it to be one.
    pub period: Option<usize>,
    /// Whether the kernel itself, apart from its fused expression, calls `lib/i64.glsl`.
    pub needs_i64: bool,
    parameters: Vec<Parameter>,
    constants: Vec<String>,
    pub text: String,
}

impl<'a> ShaderBuilder<'a> {
    pub fn new(step: &'a Step, limits: &'a GpuLimits, sizes: SizeMode) -> Self {
        let (indexers, parameters, constants) = Default::default();
        Self {
            step,
            limits,
            sizes,
            indexers,
            vector_axis: None,
            period: None,
            needs_i64: false,
            parameters,
            constants,
            text: String::new(),
        }
    }

    /// Defines `EACH_STEP`, a GEMM's loop within a K step. It is rolled in a kernel for all sizes, to compile fast.
    pub fn define_each_step(&mut self) {
        self.define("EACH_STEP", if self.sizes == SizeMode::Specialized { "UNROLLED" } else { "ROLLED" });
    }

    /// Whether a size is compiled in, so that the kernel may be shaped by it.
    pub fn knows(&self, size: usize) -> bool {
        self.sizes == SizeMode::Specialized && self.step.is_stable(size)
    }

    /// The first of two budgets, or the second where a thread is short of registers.
    pub fn by_registers(&self, [ample, short]: [usize; 2]) -> usize {
        if self.limits.is_short_of_registers() { short } else { ample }
    }

    /// The size of a workgroup whose threads need not be many.
    pub fn default_threads(&self) -> usize {
        if self.limits.workgroup_invocations >= 256 { 256 } else { 128 }
    }

    /// Whether the step has too few positions to fill the device even at one for each thread. Its time then goes into
    /// fetching instructions, so it should have few.
    pub fn is_small(&self) -> bool {
        let positions: usize = self.step.axes.iter().product();
        self.step.axes.iter().all(|&size| self.knows(size))
            && positions <= 2 * self.default_threads() * self.limits.compute_units
    }

    /// Appends declarations.
    pub fn push(&mut self, text: &str) {
        self.text.push('\n');
        self.text.push_str(text);
    }

    /// Defines a macro ahead of all text.
    pub fn define(&mut self, name: &str, value: impl Display) {
        self.constants.push(format!("#define {name} {value}"));
    }

    /// Requires an extension of GLSL.
    pub fn require(&mut self, extension: &str) {
        self.constants.push(format!("#extension {extension} : require"));
    }

    /// Declares cooperative matrices of a shape. See `include/cooperative.glsl`.
    pub fn matrices(&mut self, shape: MatrixShape) {
        let (extension, factor, sum) = match shape.operands {
            DType::BF16 => ("GL_EXT_bfloat16", "bfloat16_t", "float"),
            DType::F16 => ("GL_EXT_shader_explicit_arithmetic_types_float16", "float16_t", "float"),
            DType::I8 => ("GL_EXT_shader_explicit_arithmetic_types_int8", "int8_t", "int"),
            DType::U8 => ("GL_EXT_shader_explicit_arithmetic_types_int8", "uint8_t", "uint"),
            other => unreachable!("no device lists matrices of {other}"),
        };
        for name in ["GL_KHR_cooperative_matrix", "GL_KHR_memory_scope_semantics", extension] {
            self.require(name);
        }
        self.define("OPERAND_TYPE", factor);
        self.define("ACCUMULATOR_TYPE", sum);
        self.constants([("MATRIX_M", shape.m), ("MATRIX_N", shape.n), ("MATRIX_K", shape.k)]);
        self.push(glsl!("include/cooperative.glsl"));
    }

    /// Defines numbers that are always compiled in.
    pub fn constants<const N: usize>(&mut self, constants: [(&str, usize); N]) {
        constants.into_iter().for_each(|(name, value)| self.define(name, value));
    }

    /// Defines a number that is compiled in only when sizes are.
    pub fn size(&mut self, name: &str, value: usize) {
        let word = self.word(value as isize);
        self.define(name, word);
    }

    /// Defines a pair of such numbers.
    pub fn size_pair(&mut self, name: &str, values: [usize; 2]) {
        let [first, second] = values.map(|value| self.word(value as isize));
        self.define(name, format!("uvec2({first}, {second})"));
    }

    /// Defines the geometry that pooling and convolution share.
    pub fn geometry(&mut self, sliding: &SlidingWindow, input: [usize; 2], output: [usize; 2]) {
        let SlidingWindow { kernel, stride, padding, dilation } = *sliding;
        for (name, pair) in [("KERNEL", kernel), ("STRIDE", stride), ("PADDING", padding), ("DILATION", dilation)] {
            self.size_pair(name, pair.map(|size| size as usize));
        }
        self.size_pair("INPUT", input);
        self.size_pair("OUTPUT", output);
    }

    /// An expression for a size or a stride, modulo 2^32.
    pub fn word(&mut self, value: isize) -> String {
        if self.knows(value.unsigned_abs()) {
            format!("{}u", value as u32)
        } else {
            self.parameter(Parameter::Word(value as u32))
        }
    }

    /// An expression for an offset.
    pub fn offset(&mut self, offset: &Offset) -> String {
        if !offset.moving.is_empty() {
            self.parameter(Parameter::Offset(offset.clone()))
        } else if offset.fixed == 0 {
            "0u".into()
        } else {
            self.word(offset.fixed)
        }
    }

    /// An expression for a buffer's address.
    pub fn address(&mut self, buffer: BufferId) -> String {
        self.parameter(Parameter::Address(buffer))
    }

    /// An expression for a field of the parameter block.
    pub fn parameter(&mut self, parameter: Parameter) -> String {
        let number = intern(&mut self.parameters, parameter);
        format!("parameters.{}", field_name(number, &self.parameters[number]))
    }

    /// The complete shader.
    pub fn finish(mut self, dispatch: LaunchConfig) -> Result<Shader, BackendError> {
        let grid = fold(dispatch.workgroups, self.limits.workgroup_count)?;
        self.size("WORKGROUPS", dispatch.workgroups);
        self.define("INVOCATIONS", dispatch.threads);
        self.define("SUBGROUP", dispatch.subgroup.unwrap_or(1));

        // Pairs go first, so that each is aligned.
        let mut fields: Vec<_> = std::mem::take(&mut self.parameters).into_iter().enumerate().collect();
        fields.sort_by_key(|(_, parameter)| !is_pair(parameter));
        let bytes: usize = fields.iter().map(|(_, parameter)| parameter.bytes()).sum();
        let is_sliced = self.step.parts > 1;
        let in_table = bytes + 4 * usize::from(is_sliced) > self.limits.push_constant_bytes;
        let declare = |(number, parameter): &(usize, Parameter)| {
            format!("{} {};", if is_pair(parameter) { "uvec2" } else { "uint" }, field_name(*number, parameter))
        };
        let declarations: Vec<_> = fields.iter().map(declare).collect();

        let stores = |size| self.step.stores.iter().any(|store| store.to.dtype.size() == size);
        for (name, on) in [
            ("IN_TABLE", in_table),
            ("SLICED", is_sliced),
            ("PRESERVES_SPECIAL_FLOATS", self.limits.preserves_special_floats),
            ("STORAGE8", self.limits.storage8 && stores(1)),
            ("STORAGE16", self.limits.storage16 && stores(2)),
        ] {
            self.define(name, u8::from(on));
        }

        let hooks = [("constants", &*self.constants.join("\n")), ("parameters", &*declarations.join("\n"))];
        let prelude = fill(glsl!("lib/prelude.glsl"), &hooks);
        Ok(Shader {
            source: ["#version 460", &prelude, &libraries(self.step, self.needs_i64).join("\n"), &self.text].join("\n"),
            parameters: fields.into_iter().map(|(_, parameter)| parameter).collect(),
            in_table,
            grid,
            is_sliced,
            full_subgroups: dispatch.subgroup.is_some(),
        })
    }
}

fn is_pair(parameter: &Parameter) -> bool {
    parameter.bytes() == 8
}

fn field_name(number: usize, parameter: &Parameter) -> String {
    let kind = match parameter {
        Parameter::Address(_) => "address",
        Parameter::FaultCell => "faults",
        Parameter::Timers => "timers",
        Parameter::TensorMaps => "maps",
        Parameter::Serial => "serial",
        Parameter::Word(_) => "size",
        Parameter::Scalar32(_) | Parameter::Scalar64(_) => "scalar",
        Parameter::Offset(_) => "offset",
    };
    format!("{kind}{number}")
}

/// The files of `glsl/lib` that a step needs. Parsing the others would be most of a small kernel's compile time.
fn libraries(step: &Step, needs_i64: bool) -> Vec<&'static str> {
    let has = |test: fn(&Kind) -> bool| step.expr.iter().any(|instr| test(&instr.kind));
    let faults = has(|kind| matches!(kind, Kind::NoFault | Kind::Check { .. }))
        || matches!(step.kind, KernelKind::Custom { .. });
    let wide = faults
        || needs_i64
        || step.expr.iter().any(|instr| instr.ty == Ty::I64)
        || step.reads().any(|access| Ty::from(access.dtype) == Ty::I64);
    let elementary = has(|kind| match kind {
        Kind::Unary(op, _) => op.cost() >= Cost::Polynomial,
        Kind::Binary(op, ..) => op.cost() >= Cost::Polynomial,
        _ => false,
    }) || matches!(step.kind, KernelKind::Routine(_));
    let files = [
        (true, glsl!("lib/memory.glsl")),
        (true, glsl!("lib/arithmetic.glsl")),
        (wide, glsl!("lib/i64.glsl")),
        (elementary, glsl!("lib/elementary.glsl")),
        (has(|kind| matches!(kind, Kind::Random(..))), glsl!("lib/random.glsl")),
        (faults, glsl!("lib/fault.glsl")),
    ];
    files.into_iter().filter_map(|(needed, text)| needed.then_some(text)).collect()
}

/// A grid within the limits that has at least this many workgroups, and few more.
fn fold(workgroups: usize, most: [usize; 3]) -> Result<[u32; 3], BackendError> {
    let layers = workgroups.div_ceil(most[0].saturating_mul(most[1]));
    let rows = workgroups.div_ceil(layers).div_ceil(most[0]);
    let grid = [workgroups.div_ceil(layers * rows), rows, layers];
    if layers > most[2] || grid.iter().product::<usize>() > u32::MAX as usize {
        return Err(BackendError::Unsupported(format!(
            "a kernel needs {workgroups} workgroups, more than maxComputeWorkGroupCount {most:?} or 2^32 allows; \
             split the tensor"
        )));
    }
    Ok(grid.map(|count| count as u32))
}

#[cfg(test)]
mod tests {
    use super::fold;

    #[test]
    fn a_folded_grid_covers_every_workgroup_within_the_limits() {
        for workgroups in 1..=343 {
            let grid = fold(workgroups, [7; 3]).unwrap();
            assert!(grid.iter().all(|&count| count <= 7), "{grid:?}");
            assert!(grid.iter().product::<u32>() as usize >= workgroups, "{grid:?} for {workgroups}");
        }
        assert!(fold(344, [7; 3]).unwrap_err().to_string().contains("maxComputeWorkGroupCount"));
    }
}
