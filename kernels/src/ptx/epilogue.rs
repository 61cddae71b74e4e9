//! A GEMM's fused expression, as `gemm/epilogue.ptx` takes it. Each instruction names a macro of `lib/operations.ptx`.

use minijinja::{Value, context};
use tefra_graph::{Binary, DType, Unary};
use tefra_plan::{Instr, Kind, ROW_GROUP, Reg, SizeMode, Step, Tile, Ty};

use super::Hooks;
use super::hooks::words;
use super::roles::WarpRoles;
use crate::Parameter;
use crate::expr::dtype_of;

/// The bytes after each row of 16-bit values, by which eight rows lie in different banks.
const ROW_PADDING: usize = 16;

/// What the consumer warpgroups stage in shared memory for the epilogue.
#[derive(Clone, Copy)]
pub(super) struct Staging {
    /// The half type, if nothing sees the value before it is rounded to that; or else `f32`.
    dtype: DType,
    /// The staged register: the accumulator, or that plus the bias.
    value: Option<Reg>,
    /// A bias, which is the same in every row. The consumers add it, so the value can be staged in the half type.
    bias: Option<Reg>,
}

impl Staging {
    pub fn of(step: &Step, half: DType) -> Self {
        let registers = || (0..step.expr.len() as u32).map(Reg);
        let kind = |reg: Reg| &step.expr[reg.index()].kind;
        let readers = |read: Reg| registers().filter(move |&reg| kind(reg).operands().contains(&read));
        let is_stored = |reg: Reg| step.stores.iter().any(|store| store.value == reg);
        let is_only_rounded =
            |reg: Reg| !is_stored(reg) && readers(reg).all(|reader| *kind(reader) == Kind::Narrow(half, reg));
        let value = registers().find(|&reg| *kind(reg) == Kind::KernelOutput);
        let Some(sums) = value.filter(|&sums| !is_only_rounded(sums)) else {
            return Self { dtype: half, value, bias: None };
        };
        match readers(sums).map(|reader| (reader, kind(reader))).collect::<Vec<_>>()[..] {
            [(biased, &Kind::Binary(Binary::Add, first, bias))]
                if first == sums
                    && !step.varies_along(1)[bias.index()]
                    && !is_stored(sums)
                    && is_only_rounded(biased) =>
            {
                Self { dtype: half, value: Some(biased), bias: Some(bias) }
            }
            _ => Self { dtype: DType::F32, value, bias: None },
        }
    }

    /// The bytes of a row in shared memory.
    fn pitch(&self, tile: Tile) -> usize {
        self.dtype.size() / 2 * (2 * tile.subtile[1] + ROW_PADDING)
    }

    /// The shared memory between one consumer warpgroup and its epilogue warps: its rows, and then the bias.
    pub fn bytes(&self, tile: Tile) -> usize {
        let [wg_m, wg_n] = tile.subtile;
        wg_m * (2 * wg_n + ROW_PADDING) + self.bias.map_or(0, |_| wg_n * size_of::<f32>())
    }
}

/// About how many machine instructions one element takes.
fn weight(kind: &Kind) -> usize {
    match kind {
        Kind::Random(..) => 70,
        Kind::Unary(Unary::Exp | Unary::NormalCdf, _) | Kind::Binary(Binary::Div, ..) => 16,
        Kind::Unary(Unary::FastExp | Unary::Logistic, _) => 4,
        Kind::KernelOutput | Kind::Scalar(_) => 0,
        _ => 1,
    }
}

/// The results that a thread takes at a time.
#[derive(Clone, Copy)]
struct Patch {
    width: usize,
    height: usize,
    /// The rows for which it loads before it computes any.
    batch: usize,
}

impl Patch {
    /// As wide as 16 bytes of the widest dtype, so that a warp moves whole sectors; and with as large a batch as the
    /// registers hold, while the code stays short.
    fn new(step: &Step, staged: DType, tile: Tile, roles: &WarpRoles) -> Self {
        const MAX_INSTRUCTIONS: usize = 1400;
        const OTHER_REGISTERS: usize = 30;
        let (by_row, by_column) = (step.varies_along(1), step.varies_along(2));
        let per_row = || step.expr.iter().zip(&by_row).filter(|(_, varies)| **varies).map(|(instr, _)| instr);
        let loads = || per_row().filter_map(|instr| instr.kind.access());
        let stores = || step.stores.iter().filter(|store| store.is_by_element(&step.expr)).map(|store| &store.to);
        let is_held = |number: &usize| {
            let is_read = |instr: &Instr| instr.kind.operands().contains(&Reg(*number as u32));
            by_column[*number] && !by_row[*number] && per_row().any(is_read)
        };
        let held = (0..step.expr.len()).filter(is_held).count() + step.column_sums();
        let patch =
            |(width, batch)| Self { width, height: if step.column_sums() > 0 { ROW_GROUP } else { batch }, batch };
        let fits = |&Self { width, height, batch }: &Self| {
            let registers = batch * (loads().map(|load| words(load, width)).sum::<usize>() + 1) + (held + 1) * width;
            let instructions = batch * width * per_row().map(|instr| weight(&instr.kind)).sum::<usize>();
            let patches = tile.subtile[0] * tile.subtile[1] / (height * width);
            registers + OTHER_REGISTERS <= roles.epilogue
                && instructions <= MAX_INSTRUCTIONS
                && 4 * patches >= 3 * roles.epilogue_threads
        };
        let moves_words =
            loads().chain(stores()).map(|access| access.dtype).chain([staged]).any(|dtype| dtype.size() == 4);
        let shapes =
            [(8, 4), (4, 8), (8, 2), (4, 4), (4, 2), (4, 1)].into_iter().filter(|shape| shape.0 == 4 || !moves_words);
        let shapes = shapes.chain([(1, 8), (1, 4)]).filter(|shape| step.axes[2].is_multiple_of(shape.0));
        shapes.map(patch).find(fits).unwrap_or(patch((1, 1)))
    }
}

/// The macro of an instruction, and the operands that it takes before the registers that the instruction reads.
fn operation(hooks: &mut Hooks, step: &Step, number: usize, staging: Staging) -> (String, Option<Value>) {
    let instr = &step.expr[number];
    let dtype = dtype_of(instr.ty);
    let dtype_in = |reg: &Reg| dtype_of(step.expr[reg.index()].ty);
    let is_rounded = |reg: &Reg| staging.dtype == DType::BF16 && staging.value == Some(*reg);
    match &instr.kind {
        _ if staging.value == Some(Reg(number as u32)) => ("sums".into(), None),
        Kind::KernelOutput => ("sums".into(), None),
        Kind::Load(_) => ("load".into(), None),
        Kind::Position(..) => ("position".into(), None),
        Kind::ColumnSum(_) => ("column_sum".into(), None),
        Kind::Scalar(slot) => {
            let name = if instr.ty == Ty::Bool { "decode_bool" } else { "copy" };
            (name.into(), Some(hooks.parameter(Parameter::Scalar32(*slot))))
        }
        Kind::Random(key, _) => (format!("random_{dtype}"), Some(hooks.parameter(Parameter::Scalar64(*key)))),
        Kind::Unary(op, _) => (format!("{}_{dtype}", op.name()), None),
        Kind::Binary(op, ..) => (format!("{}_{dtype}", op.name()), None),
        Kind::Compare(op, a, _) => (format!("{}_{}", op.name(), dtype_in(a)), None),
        Kind::Select(..) => (if instr.ty == Ty::Bool { "choose_bool" } else { "choose" }.into(), None),
        Kind::Convert(from) => (format!("{}_to_{dtype}", dtype_in(from)), None),
        Kind::Narrow(_, from) if is_rounded(from) => ("copy".into(), None),
        Kind::Narrow(narrow, _) => (format!("narrow_{narrow}"), None),
        other => unreachable!("{other:?} is not fused in PTX"),
    }
}

fn instruction(hooks: &mut Hooks, step: &Step, number: usize, width: usize, staging: Staging) -> Value {
    let instr = &step.expr[number];
    let (operation, parameter) = operation(hooks, step, number, staging);
    let operands = |element: usize| {
        let registers = instr.kind.operands().into_iter().map(|reg| Value::from(format!("r{}_{element}", reg.0)));
        parameter.iter().cloned().chain(registers).collect::<Value>()
    };
    let access = match &instr.kind {
        Kind::Load(access) => Some(hooks.access(access, width)),
        Kind::Position(offset, axes) => Some(hooks.indices(offset, axes)),
        _ => None,
    };
    context! {
        number,
        operation,
        access,
        operands => (0..width).map(operands).collect::<Value>(),
        kind => if instr.ty == Ty::Bool { ".pred" } else { ".b32" },
    }
}

pub(super) fn epilogue(hooks: &mut Hooks, step: &Step, staging: Staging, tile: Tile, roles: &WarpRoles) -> Value {
    let (staged, varies) = (staging.dtype, step.varies_along(1));
    let Patch { width, height, batch } = Patch::new(step, staged, tile, roles);
    let mut instructions = |by_row: bool, width: usize| {
        let numbers = (0..varies.len()).filter(|&number| varies[number] == by_row);
        numbers.map(|number| instruction(hooks, step, number, width, staging)).collect::<Value>()
    };
    let (per_column, per_row) = (instructions(false, width), instructions(true, width));
    let bias = staging.bias.map(|bias| context! { number => bias.0, instructions => instructions(false, 1) });
    let [stores, column_sums] = [true, false].map(|wanted| {
        let stores = step.stores.iter().filter(|store| store.is_by_element(&step.expr) == wanted);
        stores
            .map(|store| context! { number => store.value.0, access => hooks.access(&store.to, width) })
            .collect::<Value>()
    });
    context! {
        width,
        height,
        batch,
        per_column,
        per_row,
        stores,
        column_sums,
        patches_n => Hooks::new(SizeMode::Specialized).divisor(tile.subtile[1] / width),
        bias,
        pitch => staging.pitch(tile),
        bytes => staging.bytes(tile),
        sums => context! {
            dtype => staged.name(),
            bytes => staged.size(),
            vector => width > 1,
            words => (width * staged.size()).div_ceil(4),
        },
    }
}
