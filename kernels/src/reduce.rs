//! Reductions along rows: how lanes map to invocations, and how a body is cut into passes.

use tefra_plan::{Kind, ROW_GROUP, Reg, Rows, Sizes, Step, Ty};

use crate::access::{VECTOR, type_name};
use crate::expr::{self, Section, dtype_of, monoid};
use crate::source::{Dispatch, Source};
use crate::template::{fill, glsl};

/// The most groups of lanes that an invocation holds by choice: the body is printed once for each.
const MOST_HELD: usize = 8;

/// The rows that a workgroup takes side by side when they are neighbours in memory: one cache line of `f32`.
const ROWS_ACROSS: usize = 32;

/// The same in vectors: one cache line of a half type.
const VECTORS_ACROSS: usize = 16;
const MOST_LANES_ABREAST: usize = 128;

/// Where the lanes of a row live. See `rows.comp`.
struct Team {
    width: usize,
    abreast: usize,
    threads: usize,
    held: usize,
    across: bool,
    invocations: usize,
}

impl Team {
    fn new(source: &Source<'_>, rows: &Rows, chunk: usize) -> Self {
        let (step, lanes) = (source.step, rows.lanes);
        let across = rows.across && step.axes[0] > 1;
        let mut invocations = source.usual_invocations();
        // Short rows gain too little from vectors to be worth a second kernel for all sizes.
        let fewest = if source.sizes == Sizes::RunTime { 8 * VECTOR } else { VECTOR };
        let width = match across {
            _ if source.is_small() => 1,
            // A team that must be large leaves no room in its workgroup for vectors side by side.
            true if source.sizes == Sizes::Specialized && lanes <= MOST_LANES_ABREAST => expr::width_along(step, 0),
            false if lanes >= fewest && chunk.is_multiple_of(VECTOR) => expr::width(step),
            _ => 1,
        };
        let [abreast, along] = if across { [width, 1] } else { [1, width] };
        let mut threads = (lanes / along).min(invocations);
        if step.column_sums() > 0 {
            threads = threads.min(32);
            invocations = ROW_GROUP * threads;
        }
        if across {
            let groups = step.axes[0] / abreast;
            let side_by_side = groups.next_power_of_two().min(if width == 1 { ROWS_ACROSS } else { VECTORS_ACROSS });
            // Lanes that one invocation holds fold without a barrier, so a team is only as large as it takes to keep
            // the device busy. But each is printed, and a kernel for all sizes should compile soon.
            let items = groups * step.axes[1].div_ceil(chunk);
            let useful = match source.sizes {
                Sizes::Specialized => {
                    (source.limits.compute_units * invocations * abreast).div_ceil(items).next_power_of_two()
                }
                Sizes::RunTime => invocations,
            };
            threads = threads.min(useful.min(invocations / side_by_side).max(lanes / MOST_HELD));
            // A wider workgroup wins back the rows that a large team takes. Each invocation may share 16 bytes a row.
            let most = source.limits.workgroup_invocations.min(source.limits.shared_bytes / 16).min(1024) / abreast;
            invocations = (threads * side_by_side).min(1 << most.ilog2()).max(invocations);
        }
        Self { width, abreast, threads, held: lanes / along / threads, across, invocations }
    }
}

/// A body, cut at its reductions.
struct Passes<'a> {
    step: &'a Step,
    varies: Vec<bool>,
    /// For each register, the number of passes that must be over before it can be computed.
    ready: Vec<usize>,
}

impl<'a> Passes<'a> {
    fn new(step: &'a Step) -> Self {
        Self { step, varies: step.varies_along(1), ready: step.passes_before() }
    }

    /// The number of the pass that stores.
    fn last(&self) -> usize {
        self.ready.iter().copied().max().unwrap_or(0)
    }

    /// The reductions that a pass makes, each with its operand.
    fn reductions(&self, pass: usize) -> Vec<(usize, Reg)> {
        let reductions = self.step.body.iter().enumerate().filter_map(|(number, instr)| match instr.kind {
            Kind::Reduce(_, operand) if self.ready[number] == pass + 1 => Some((number, operand)),
            _ => None,
        });
        reductions.collect()
    }

    /// The registers, other than reductions, that are constant along the row and can first be computed in a pass.
    fn constants(&self, pass: usize) -> impl Iterator<Item = usize> {
        (0..self.varies.len()).filter(move |&number| {
            !self.varies[number]
                && self.ready[number] == pass
                && !matches!(self.step.body[number].kind, Kind::Reduce(..))
        })
    }
}

pub(crate) fn rows(source: &mut Source<'_>, rows: &Rows) -> Dispatch {
    let step = source.step;
    let (count, columns) = (step.axes[0], step.axes[1]);
    let chunk = rows.chunk.min(columns);
    let parts = columns.div_ceil(chunk);
    let team = Team::new(source, rows, chunk);
    for (name, size) in [("ROWS", count), ("COLUMNS", columns), ("CHUNK", chunk), ("PARTS", parts)] {
        source.size(name, size);
    }
    source.constant("THREADS", team.threads);
    source.constant("HELD", team.held);
    let (passes, rounds) = (Passes::new(step), chunk.div_ceil(rows.lanes));
    let in_flight = rounds_in_flight(source, &team, rounds, passes.last());
    let keeps = source.sizes == Sizes::Specialized && in_flight == rounds;
    source.constant("BATCH", team.held * in_flight);
    let items = count / team.abreast * parts;
    let whole = columns.is_multiple_of(chunk)
        && chunk.is_multiple_of(in_flight * rows.lanes)
        && items.is_multiple_of(team.invocations / team.threads);
    source.define("NO_EDGES", whole && source.sizes == Sizes::Specialized);
    source.define("KEEPS", u8::from(keeps));
    source.define("ACROSS", team.across);
    source.vector_axis = team.across.then_some(0);
    source.set_width(team.width);
    if keeps {
        let varying: Vec<_> = (0..step.body.len()).filter(|&number| passes.varies[number]).collect();
        source.fetch("", &varying, team.width);
    }

    // The hooks of the passes use the kernel's globals, and its `main` uses the passes.
    let (head, tail) = glsl!("rows.comp").split_once("$passes").expect("the kernel has a hook for its passes");
    source.push(&fill(head, &[("declarations", &declarations(&passes))]));
    if step.column_sums() > 0 {
        column_sums(source);
    }
    let calls: Vec<_> = (0..=passes.last()).map(|number| pass(source, &passes, number, team.width, keeps)).collect();
    let mut stores = Vec::new();
    for (number, store) in step.stores.iter().enumerate().filter(|(_, store)| store.per_row) {
        source.storer(&format!("store_result{number}"), &store.to, 1);
        stores.push(format!("store_result{number}(at, {}[](r{}));", type_name(store.to.dtype.into()), store.value.0));
    }
    source.push(&fill(tail, &[("calls", &calls.join("\n")), ("stores", &stores.join("\n"))]));

    let subgroup = source.limits.subgroup_width.filter(|&width| width > 1 && team.threads > 1);
    Dispatch { subgroup, ..Dispatch::covering(items, team.invocations / team.threads, team.invocations) }
}

fn column_sums(source: &mut Source<'_>) {
    let (step, mut stores) = (source.step, Vec::new());
    for (number, store) in step.stores.iter().enumerate().filter(|(_, store)| store.is_column_sum(&step.body)) {
        source.storer(&format!("store_result{number}"), &store.to, 1);
        let sum = expr::column_sum_number(step, store.value.index());
        stores.push(format!("if (sum == {sum}u) store_result{number}(at, total);"));
    }
    source.constant("COLUMN_SUMS", step.column_sums());
    source.push(&fill(glsl!("parts/column_sums.glsl"), &[("stores", &stores.join("\n"))]));
}

/// How many of each lane's elements are loaded before the first is used. A kernel that must serve every size takes one,
/// as it is then compiled sooner.
fn rounds_in_flight(source: &Source<'_>, team: &Team, rounds: usize, passes: usize) -> usize {
    const REGISTERS: usize = 32;
    // A whole row is worth more registers, since it is then loaded only once.
    const REGISTERS_FOR_A_ROW: usize = 96;
    let loads = source.step.reads().filter(|access| !access.axes[1].is_constant()).count().max(1);
    let per_round = loads * team.width * team.held;
    match source.sizes {
        Sizes::RunTime => 1,
        Sizes::Specialized if team.held * rounds <= MOST_HELD && per_round * rounds <= REGISTERS_FOR_A_ROW => rounds,
        // A long row that is passed over again has much to compute, and gains more from other rows beside it.
        Sizes::Specialized if rounds > 2 * MOST_HELD && passes > 1 => (2 / team.held).max(1),
        Sizes::Specialized => (REGISTERS / per_round).min(MOST_HELD / team.held).clamp(1, rounds),
    }
}

/// The registers that are constant along the row, and shared memory for each type that is reduced.
fn declarations(passes: &Passes<'_>) -> String {
    let body = &passes.step.body;
    let reduced = |ty: &Ty| body.iter().any(|instr| instr.ty == *ty && matches!(instr.kind, Kind::Reduce(..)));
    let exchanges = [Ty::F32, Ty::I32, Ty::I64].into_iter().filter(reduced);
    let exchanges =
        exchanges.map(|ty| format!("shared {} exchange_{}[WIDTH * INVOCATIONS];", type_name(ty), dtype_of(ty)));
    let constants = (0..body.len()).filter(|&number| !passes.varies[number]);
    let constants = constants.map(|number| {
        format!(
            "{} r{number}_rows[ABREAST];\n#define r{number} r{number}_rows[e % ABREAST]",
            type_name(body[number].ty)
        )
    });
    exchanges.chain(constants).collect::<Vec<_>>().join("\n")
}

/// Declares a pass, and returns its call.
fn pass(source: &mut Source<'_>, passes: &Passes<'_>, number: usize, width: usize, keeps: bool) -> String {
    let (step, suffix) = (source.step, format!("_{number}"));
    let constants: Vec<_> =
        passes.constants(number).map(|reg| format!("r{reg} = {};", source.expression(reg))).collect();
    let [mut starts, mut statements, mut ends] = [const { Vec::new() }; 3];
    let mut results = Vec::new();
    for (reg, operand) in passes.reductions(number) {
        reduction(source, reg);
        starts.push(format!("r{reg}_start();"));
        statements.push(format!("r{reg}_take(held * WIDTH + e, r{});", operand.0));
        ends.push(format!("r{reg}_end();"));
        results.push(operand);
    }
    let stores = number == passes.last();
    results.extend(step.stores.iter().filter(|store| stores && !store.per_row).map(|store| store.value));
    if !results.is_empty() {
        let registers = &step.needed_by(results.iter().map(|reg| reg.index()), |reg| !passes.varies[reg]);
        if !keeps {
            source.fetch(&suffix, registers, width);
        }
        let arguments = &format!("Loaded{} loaded, uint held", if keeps { "" } else { &suffix });
        source.section(Section { suffix: &suffix, arguments, registers, statements, stores }, width);
    }
    let hooks = [
        ("suffix", &*suffix),
        ("starts", &starts.join("\n")),
        ("constants", &constants.join("\n")),
        ("walks", if results.is_empty() { "0" } else { "1" }),
        ("sumscolumns", if stores && step.column_sums() > 0 { "1" } else { "0" }),
        ("ends", &ends.join("\n")),
    ];
    source.push(&fill(glsl!("parts/rows_pass.glsl"), &hooks));
    format!("pass{suffix}();")
}

fn reduction(source: &mut Source<'_>, reg: usize) {
    let instr = &source.step.body[reg];
    let Kind::Reduce(op, _) = instr.kind else { unreachable!("register {reg} is no reduction") };
    let (combine, identity) = monoid(op, instr.ty);
    let hooks = [
        ("name", &*format!("r{reg}")),
        ("type", type_name(instr.ty)),
        ("combine", &combine),
        ("identity", &identity),
        ("exchange", &format!("exchange_{}", dtype_of(instr.ty))),
    ];
    source.push(&fill(glsl!("parts/rows_reduce.glsl"), &hooks));
}
