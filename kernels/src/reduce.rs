//! Reductions along rows: how partial sums map to threads, and how a fused expression is cut into passes.

use tefra_plan::{Kind, ROW_GROUP, Reg, RowReduction, SizeMode, Step, Ty};

use crate::access::{VECTOR, type_name};
use crate::expr::{self, Section, dtype_of, monoid};
use crate::source::{LaunchConfig, ShaderBuilder};
use crate::template::{fill, glsl};

/// The most vectors of partial sums that a thread holds by choice: the expression is unrolled for each.
const MAX_VECTORS: [usize; 2] = [8, 4];

/// The rows that a workgroup takes side by side when they are adjacent in memory: one cache line of `f32`.
const ROWS_ACROSS: usize = 32;

/// The same in vectors: one cache line of a half type.
const VECTORS_ACROSS: usize = 16;
const MAX_PARTIALS_ACROSS: usize = 128;

/// The same where rows are too few to give every multiprocessor a cache line: one sector of `f32`.
const FEW_ROWS_ACROSS: usize = 8;

/// How a row's partial sums are spread over threads. See `reduce.comp`.
struct ThreadLayout {
    width: usize,
    thread_rows: usize,
    row_threads: usize,
    vectors: usize,
    across: bool,
    threads: usize,
}

impl ThreadLayout {
    fn new(source: &ShaderBuilder<'_>, rows: &RowReduction, chunk: usize) -> Self {
        let (step, partials) = (source.step, rows.partials);
        let across = rows.across && step.axes[0] > 1;
        let (mut threads, max_vectors) = (source.default_threads(), source.by_registers(MAX_VECTORS));
        // Short rows gain too little from vectors to be worth a second kernel for all sizes.
        let fewest = if source.sizes == SizeMode::RunTime { 8 * VECTOR } else { VECTOR };
        let are_few = across
            && source.sizes == SizeMode::Specialized
            && source.knows(step.axes[0])
            && step.axes[1] <= chunk
            && step.axes[0] <= source.limits.compute_units * ROWS_ACROSS;
        let width = match across {
            _ if source.is_small() || are_few => 1,
            // A row that needs many threads leaves no room in its workgroup for vectors across rows.
            true if source.sizes == SizeMode::Specialized && partials <= MAX_PARTIALS_ACROSS => {
                expr::width_along(step, 0)
            }
            false if partials >= fewest && chunk.is_multiple_of(VECTOR) => expr::width(step),
            _ => 1,
        };
        let [thread_rows, thread_columns] = if across { [width, 1] } else { [1, width] };
        let mut row_threads = (partials / thread_columns).min(threads);
        if step.column_sums() > 0 {
            row_threads = row_threads.min(32);
            threads = ROW_GROUP * row_threads;
        }
        // Each thread may share 16 bytes a row.
        let most = source.limits.workgroup_invocations.min(source.limits.shared_bytes / 16).min(1024) / thread_rows;
        if are_few && partials <= max_vectors * most / FEW_ROWS_ACROSS {
            row_threads = partials.min(1 << (most / FEW_ROWS_ACROSS).ilog2());
            threads = row_threads * FEW_ROWS_ACROSS.max(64 / row_threads);
        } else if across {
            let groups = step.axes[0] / thread_rows;
            let side_by_side = groups.next_power_of_two().min(if width == 1 { ROWS_ACROSS } else { VECTORS_ACROSS });
            // Partial sums in one thread combine without a barrier, so a row gets only as many threads as keep the
            // device busy. But each is unrolled, and a kernel for all sizes should compile quickly.
            let items = groups * step.axes[1].div_ceil(chunk);
            let useful = match step.axes.iter().all(|&size| source.knows(size)) {
                true => (source.limits.compute_units * threads * thread_rows).div_ceil(items).next_power_of_two(),
                false => threads,
            };
            row_threads = row_threads.min(useful.min(threads / side_by_side).max(partials / max_vectors));
            // A wider workgroup wins back the rows that this takes.
            threads = (row_threads * side_by_side).min(1 << most.ilog2()).max(threads);
        }
        Self { width, thread_rows, row_threads, vectors: partials / thread_columns / row_threads, across, threads }
    }
}

/// A fused expression, cut at its reductions.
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
        let reductions = self.step.expr.iter().enumerate().filter_map(|(number, instr)| match instr.kind {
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
                && !matches!(self.step.expr[number].kind, Kind::Reduce(..))
        })
    }
}

pub(crate) fn rows(source: &mut ShaderBuilder<'_>, rows: &RowReduction) -> LaunchConfig {
    let step = source.step;
    let (count, columns) = (step.axes[0], step.axes[1]);
    let chunk = rows.chunk.min(columns);
    let chunks = columns.div_ceil(chunk);
    let layout = ThreadLayout::new(source, rows, chunk);
    for (name, size) in [("ROWS", count), ("COLUMNS", columns), ("CHUNK", chunk), ("CHUNKS", chunks)] {
        source.size(name, size);
    }
    source.define("ROW_THREADS", layout.row_threads);
    source.define("VECTORS", layout.vectors);
    let (passes, steps) = (Passes::new(step), chunk.div_ceil(rows.partials));
    let in_flight = steps_in_flight(source, &layout, steps, passes.last());
    let row_in_registers = source.knows(chunk) && in_flight == steps;
    source.define("IN_FLIGHT", layout.vectors * in_flight);
    let items = count / layout.thread_rows * chunks;
    let whole = columns.is_multiple_of(chunk)
        && chunk.is_multiple_of(in_flight * rows.partials)
        && items.is_multiple_of(layout.threads / layout.row_threads);
    source.define("NO_EDGES", whole && source.knows(count) && source.knows(columns));
    source.define("ROW_IN_REGISTERS", u8::from(row_in_registers));
    source.define("ACROSS", layout.across);
    source.vector_axis = layout.across.then_some(0);
    source.set_width(layout.width);
    if row_in_registers {
        let varying: Vec<_> = (0..step.expr.len()).filter(|&number| passes.varies[number]).collect();
        source.fetch("", &varying, layout.width);
    }

    // The hooks of the passes use the kernel's globals, and its `main` uses the passes.
    let (head, tail) = glsl!("reduce.comp").split_once("$passes").expect("the kernel has a hook for its passes");
    source.push(&fill(head, &[("declarations", &declarations(&passes))]));
    if step.column_sums() > 0 {
        column_sums(source);
    }
    let calls: Vec<_> =
        (0..=passes.last()).map(|number| pass(source, &passes, number, layout.width, row_in_registers)).collect();
    let mut stores = Vec::new();
    for (number, store) in step.stores.iter().enumerate().filter(|(_, store)| store.per_row) {
        source.storer(&format!("store_result{number}"), &store.to, 1);
        stores.push(format!("store_result{number}(at, {}[](r{}));", type_name(store.to.dtype.into()), store.value.0));
    }
    source.push(&fill(tail, &[("calls", &calls.join("\n")), ("stores", &stores.join("\n"))]));

    let subgroup = source.limits.subgroup_width.filter(|&width| width > 1 && layout.row_threads > 1);
    LaunchConfig { subgroup, ..LaunchConfig::covering(items, layout.threads / layout.row_threads, layout.threads) }
}

fn column_sums(source: &mut ShaderBuilder<'_>) {
    let (step, mut stores) = (source.step, Vec::new());
    for (number, store) in step.stores.iter().enumerate().filter(|(_, store)| store.is_column_sum(&step.expr)) {
        source.storer(&format!("store_result{number}"), &store.to, 1);
        let sum = expr::column_sum_number(step, store.value.index());
        stores.push(format!("if (sum == {sum}u) store_result{number}(at, total);"));
    }
    source.define("COLUMN_SUMS", step.column_sums());
    source.push(&fill(glsl!("include/column_sums.glsl"), &[("stores", &stores.join("\n"))]));
}

/// How many elements of each partial sum are loaded before the first is used. A kernel that must serve every size takes
/// one, as it is then compiled sooner.
fn steps_in_flight(source: &ShaderBuilder<'_>, layout: &ThreadLayout, steps: usize, passes: usize) -> usize {
    let (max_vectors, registers) = (source.by_registers(MAX_VECTORS), source.by_registers([32, 16]));
    // A whole row is worth more registers, since it is then loaded only once.
    let registers_for_a_row = source.by_registers([96, 32]);
    let loads = source.step.reads().filter(|access| !access.axes[1].is_constant()).count().max(1);
    let per_step = loads * layout.width * layout.vectors;
    match source.sizes {
        SizeMode::RunTime => 1,
        SizeMode::Specialized if !source.knows(source.step.axes[1]) => {
            (registers / per_step).min(4 / layout.vectors).max(1)
        }
        SizeMode::Specialized if layout.vectors * steps <= max_vectors && per_step * steps <= registers_for_a_row => {
            steps
        }
        // A long row that is passed over again has much to compute, and gains more from other rows beside it.
        SizeMode::Specialized if steps > 2 * max_vectors && passes > 1 => (2 / layout.vectors).max(1),
        SizeMode::Specialized => (registers / per_step).min(max_vectors / layout.vectors).clamp(1, steps),
    }
}

/// The registers that are constant along the row, and shared memory for each type that is reduced.
fn declarations(passes: &Passes<'_>) -> String {
    let expr = &passes.step.expr;
    let reduced = |ty: &Ty| expr.iter().any(|instr| instr.ty == *ty && matches!(instr.kind, Kind::Reduce(..)));
    let exchanges = [Ty::F32, Ty::I32, Ty::I64].into_iter().filter(reduced);
    let exchanges =
        exchanges.map(|ty| format!("shared {} exchange_{}[WIDTH * INVOCATIONS];", type_name(ty), dtype_of(ty)));
    let constants = (0..expr.len()).filter(|&number| !passes.varies[number]);
    let constants = constants.map(|number| {
        format!(
            "{} r{number}_rows[THREAD_ROWS];\n#define r{number} r{number}_rows[e % THREAD_ROWS]",
            type_name(expr[number].ty)
        )
    });
    exchanges.chain(constants).collect::<Vec<_>>().join("\n")
}

/// Declares a pass, and returns its call.
fn pass(
    source: &mut ShaderBuilder<'_>,
    passes: &Passes<'_>,
    number: usize,
    width: usize,
    row_in_registers: bool,
) -> String {
    let (step, suffix) = (source.step, format!("_{number}"));
    let constants: Vec<_> =
        passes.constants(number).map(|reg| format!("r{reg} = {};", source.expression(reg))).collect();
    let [mut starts, mut statements, mut ends] = [const { Vec::new() }; 3];
    let mut results = Vec::new();
    for (reg, operand) in passes.reductions(number) {
        reduction(source, reg);
        starts.push(format!("r{reg}_start();"));
        statements.push(format!("r{reg}_accumulate(vector * WIDTH + e, r{});", operand.0));
        ends.push(format!("r{reg}_reduce();"));
        results.push(operand);
    }
    let stores = number == passes.last();
    results.extend(step.stores.iter().filter(|store| stores && !store.per_row).map(|store| store.value));
    if !results.is_empty() {
        let registers = &step.needed_by(results.iter().map(|reg| reg.index()), |reg| !passes.varies[reg]);
        if !row_in_registers {
            source.fetch(&suffix, registers, width);
        }
        let arguments = &format!("Loaded{} loaded, uint vector", if row_in_registers { "" } else { &suffix });
        source.section(Section { suffix: &suffix, arguments, registers, statements, stores }, width);
    }
    let hooks = [
        ("suffix", &*suffix),
        ("starts", &starts.join("\n")),
        ("constants", &constants.join("\n")),
        ("reads", if results.is_empty() { "0" } else { "1" }),
        ("sumscolumns", if stores && step.column_sums() > 0 { "1" } else { "0" }),
        ("ends", &ends.join("\n")),
    ];
    source.push(&fill(glsl!("include/reduce_pass.glsl"), &hooks));
    format!("pass{suffix}();")
}

fn reduction(source: &mut ShaderBuilder<'_>, reg: usize) {
    let instr = &source.step.expr[reg];
    let Kind::Reduce(op, _) = instr.kind else { unreachable!("register {reg} is no reduction") };
    let (combine, identity) = monoid(op, instr.ty);
    let hooks = [
        ("name", &*format!("r{reg}")),
        ("type", type_name(instr.ty)),
        ("combine", &combine),
        ("identity", &identity),
        ("exchange", &format!("exchange_{}", dtype_of(instr.ty))),
    ];
    source.push(&fill(glsl!("include/reduce_tree.glsl"), &hooks));
}
