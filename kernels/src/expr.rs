//! Prints a step's fused expression. Register `n` is `rn`, and each instruction one call into `glsl/lib`.

use tefra_graph::{DType, Reduction};
use tefra_plan::{Instr, Kind, Reg, Step, Ty};

use crate::Parameter;
use crate::access::{VECTOR, bits, moves_as_vector, type_name, unit};
use crate::source::ShaderBuilder;
use crate::template::{fill, glsl};

/// The dtype that holds a register exactly. Its name ends the names of the register's functions.
pub(crate) fn dtype_of(ty: Ty) -> DType {
    match ty {
        Ty::Bool => DType::Bool,
        Ty::I32 => DType::I32,
        Ty::I64 => DType::I64,
        Ty::F32 => DType::F32,
    }
}

/// The function that combines two registers, and an expression for its identity.
pub(crate) fn monoid(op: Reduction, ty: Ty) -> (String, String) {
    let dtype = dtype_of(ty);
    let identity = op.identity(dtype);
    let (low, high) = (identity as u32, identity >> 32);
    let literal = if ty == Ty::I64 { format!("uvec2({low:#x}u, {high:#x}u)") } else { format!("{low:#x}u") };
    let start = if (op, ty) == (Reduction::Sum, Ty::F32) {
        "hidden_zero()".into()
    } else {
        format!("decode_{dtype}({literal})")
    };
    (format!("{}_{dtype}", op.binary().name()), start)
}

/// The index of a column sum among the expression's.
pub(crate) fn column_sum_number(step: &Step, register: usize) -> usize {
    step.expr[..register].iter().filter(|instr| matches!(instr.kind, Kind::ColumnSum(_))).count()
}

/// How many neighbouring positions of the last axis a thread should take: a vector, if any access gains by it.
pub(crate) fn width(step: &Step) -> usize {
    width_along(step, step.axes.len() - 1)
}

/// The same for any axis.
pub(crate) fn width_along(step: &Step, axis: usize) -> usize {
    let loads = step.expr.iter().filter_map(|instr| instr.kind.access());
    let stores = step.stores.iter().filter(|store| store.is_by_element(&step.expr)).map(|store| &store.to);
    if loads.chain(stores).any(|access| moves_as_vector(access, axis)) { VECTOR } else { 1 }
}

/// The part of a fused expression that one `evaluate` computes.
pub(crate) struct Section<'a> {
    /// What ends the function's name.
    pub suffix: &'a str,
    /// Its parameters after the position. One is `loaded`, from a `fetch` of these registers or more.
    pub arguments: &'a str,
    /// The instructions, in order. Any other register that they read is a global variable.
    pub registers: &'a [usize],
    /// Statements that follow them at each position.
    pub statements: Vec<String>,
    /// Whether it makes the stores that are not per row.
    pub stores: bool,
}

impl ShaderBuilder<'_> {
    /// Declares `fetch` and `evaluate` for the whole expression. The latter takes the kernel's outputs, if it has any.
    pub fn emit_epilogue(&mut self, width: usize, output: Option<Ty>) {
        self.set_width(width);
        let registers = &(0..self.step.expr.len()).collect::<Vec<_>>();
        let output = output.map_or(String::new(), |ty| format!(", {} outputs[WIDTH]", type_name(ty)));
        let arguments = &format!("Loaded loaded{output}");
        self.fetch("", registers, width);
        self.section(Section { suffix: "", arguments, registers, statements: Vec::new(), stores: true }, width);
    }

    /// Defines the constants that every section needs.
    pub fn set_width(&mut self, width: usize) {
        self.define("WIDTH", width);
        self.define("NEXT", unit(self.vector_axis.unwrap_or(self.step.axes.len() - 1)));
    }

    /// Declares a `fetch` of the loads among these registers.
    pub fn fetch(&mut self, suffix: &str, registers: &[usize], width: usize) {
        let (mut fields, mut loads) = (Vec::new(), Vec::new());
        for &number in registers {
            if let Instr { ty, kind: Kind::Load(access) } = &self.step.expr[number] {
                self.loader(&format!("load_r{number}{suffix}"), access, width);
                fields.push(format!("{} r{number}[WIDTH];", type_name(*ty)));
                let repeats = self.period.is_some_and(|period| period.is_multiple_of(access.axes[0].period()));
                let at = if repeats { "in_period" } else { "first" };
                loads.push(format!("loaded.r{number} = load_r{number}{suffix}({at});"));
            }
        }
        let hooks = [("suffix", suffix), ("fields", &fields.join("\n")), ("loads", &loads.join("\n"))];
        self.push(&fill(glsl!("include/fetch.glsl"), &hooks));
    }

    /// Declares an `evaluate`.
    pub fn section(&mut self, section: Section<'_>, width: usize) {
        let step = self.step;
        let [mut results, mut instructions, mut stores] = [const { Vec::new() }; 3];
        for &number in section.registers {
            let Instr { ty, kind } = &step.expr[number];
            let value = if let Kind::Load(_) = kind { format!("loaded.r{number}[e]") } else { self.expression(number) };
            instructions.push(format!("{} r{number} = {value};", type_name(*ty)));
        }
        instructions.extend(section.statements);
        for (number, store) in
            step.stores.iter().enumerate().filter(|(_, store)| section.stores && store.is_by_element(&step.expr))
        {
            self.storer(&format!("store_result{number}"), &store.to, width);
            results.push(format!("{} result{number}[WIDTH];", type_name(store.to.dtype.into())));
            instructions.push(format!("result{number}[e] = r{};", store.value.0));
            stores.push(format!("store_result{number}(first, result{number});"));
        }
        let hooks = [
            ("suffix", section.suffix),
            ("arguments", section.arguments),
            ("results", &results.join("\n")),
            ("instructions", &instructions.join("\n")),
            ("stores", &stores.join("\n")),
        ];
        self.push(&fill(glsl!("include/evaluate.glsl"), &hooks));
    }

    /// An instruction's value at the position `at`.
    pub fn expression(&mut self, number: usize) -> String {
        let step = self.step;
        let Instr { ty, kind } = &step.expr[number];
        let dtype = dtype_of(*ty);
        let dtype_in = |reg: &Reg| dtype_of(step.expr[reg.index()].ty);
        let convert = |reg: &Reg, to: DType| match dtype_in(reg) {
            from if from == to => format!("r{}", reg.0),
            from => format!("{from}_to_{to}(r{})", reg.0),
        };
        match kind {
            Kind::KernelOutput => "outputs[e]".into(),
            Kind::Load(access) => {
                self.loader(&format!("load_r{number}"), access, 1);
                format!("load_r{number}(at)[0]")
            }
            Kind::Scalar(slot) => {
                let scalar = if *ty == Ty::I64 { Parameter::Scalar64(*slot) } else { Parameter::Scalar32(*slot) };
                format!("decode_{dtype}({})", self.parameter(scalar))
            }
            Kind::Position(offset, axis_strides) => format!("int({}(at))", self.indexer(offset, axis_strides)),
            Kind::Random(key, position) => {
                format!("random_{dtype}({}, r{})", self.parameter(Parameter::Scalar64(*key)), position.0)
            }
            Kind::NoFault => format!("healthy({})", self.parameter(Parameter::FaultCell)),
            Kind::Unary(op, x) => format!("{}_{dtype}(r{})", op.name(), x.0),
            Kind::Binary(op, a, b) => format!("{}_{dtype}(r{}, r{})", op.name(), a.0, b.0),
            Kind::Compare(op, a, b) => {
                format!("{}_{}(r{}, r{})", op.name(), dtype_in(a), a.0, b.0)
            }
            Kind::Select(condition, a, b) if *ty == Ty::F32 => format!("choose(r{}, r{}, r{})", condition.0, a.0, b.0),
            Kind::Select(condition, a, b) => format!("r{} ? r{} : r{}", condition.0, a.0, b.0),
            Kind::Convert(x) => convert(x, dtype),
            Kind::Narrow(narrow, x) => format!("narrow_{narrow}(r{})", x.0),
            Kind::Check { index, size, tag } => {
                let size = self.word(*size as isize);
                let context = [Parameter::Scalar32(*tag), Parameter::FaultCell, Parameter::Serial];
                let context = context.map(|parameter| self.parameter(parameter)).join(", ");
                format!("check({}, {size}, {context})", convert(index, DType::I64))
            }
            Kind::Gather { from, index: Reg(index), stride } => {
                let (buffer, stride) = (self.address(from.buffer), self.word(*stride));
                let element = format!("{}(at) + uint(r{index}) * {stride}", self.indexer(&from.offset, &from.axes));
                let load = format!("decode_{}(load{}({buffer}, {element}))", from.dtype, bits(from.dtype));
                format!("r{index} < 0 ? {}(0) : {load}", type_name(*ty))
            }
            Kind::ColumnSum(terms) => format!("stage_term({}u, e, r{})", column_sum_number(step, number), terms.0),
            Kind::Reduce(..) => unreachable!("a reduction is no expression"),
        }
    }
}
