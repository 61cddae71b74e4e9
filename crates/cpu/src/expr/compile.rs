//! Turns a step's instructions into operations, and gives each a register.

use smallvec::SmallVec;
use tefra_graph::{Compare, Cost};
use tefra_plan::{Instr, Kind, Reg, Step, Store, Strides, Ty};

use super::{CompiledExpr, Op, Opcode, Pass, ReduceSpec, Variation};
use crate::memory::LINE;
use crate::transfer::width;
use crate::view::{MatrixStrides, View};

/// With fewer elements loaded and stored, the caches hold a step's tensors, and prefetching costs more than it gains.
const MIN_PREFETCHED: usize = 6 << 20;

/// Lays a step's axes out as a matrix.
pub type Layout<'a> = &'a dyn Fn(&[Strides]) -> MatrixStrides;

struct Compiler<'a> {
    step: &'a Step,
    layout: Layout<'a>,
    /// The variation of a value that is the same along each of the step's rows.
    per_row: Variation,
    /// Whether a block has one row, so that a value for each row is a scalar in it.
    has_one_row: bool,
    variations: Vec<Variation>,
    ops: Vec<Op>,
    /// The operation that holds each instruction's value, where one does.
    values: Vec<Option<usize>>,
    /// The broadcasts that may still be used.
    broadcasts: SmallVec<[usize; 8]>,
}

impl CompiledExpr {
    /// Compiles an expression for blocks up to this size. Along a reduced axis, a block holds a whole chunk or a
    /// multiple of the partial sums; and if that axis is the columns and a chunk takes several blocks, a block has one
    /// row.
    pub fn new(step: &Step, layout: Layout<'_>, block: [usize; 2], reducing: Option<ReduceSpec>) -> Self {
        let per_row = Variation([0, 1].map(|axis| reducing.is_none_or(|reducing| reducing.axis != axis)));
        let mut compiler = Compiler::new(step, layout, per_row, block[0] == 1);
        let columns = layout(&Vec::from_iter(step.axes.iter().map(|&size| Strides::strided(size, 0)))).columns();
        compiler.emit_setup(block[0] > 1 && block[1] == columns);
        let setup = compiler.ops.len();
        let streams = reducing.is_some_and(|reducing| reducing.chunk > block[reducing.axis]);
        let mut passes = if streams { compiler.emit_reducing_passes(setup) } else { Vec::new() };
        passes.push(compiler.emit_stores(streams));
        compiler.ops.shrink_to_fit();
        let moves_memory = |op: &&Op| {
            op.variation == Variation::FULL && matches!(op.opcode, Opcode::Load { .. } | Opcode::Store { .. })
        };
        let prefetches =
            step.axes.iter().product::<usize>() * compiler.ops.iter().filter(moves_memory).count() >= MIN_PREFETCHED;
        let mut compiled = Self { ops: compiler.ops, setup, passes, reducing, block, prefetches, bytes: 0 };
        compiled.assign_registers(streams);
        compiled
    }

    /// A result never shares a register with an operand.
    fn assign_registers(&mut self, streams: bool) {
        let accumulators = match self.reducing {
            Some(ReduceSpec { axis: 0, partials, .. }) => partials * self.block[1],
            Some(ReduceSpec { partials, .. }) => self.block[0] + partials,
            None => 0,
        };
        let widest = self.ops.iter().map(|op| width(op.ty)).max().unwrap_or(0);
        // The extra line keeps registers from falling on the same cache sets.
        let register = (accumulators.max(self.block[0] * self.block[1]) * widest).next_multiple_of(LINE) + LINE;
        let mut last_use = vec![0; self.ops.len()];
        for (index, op) in self.ops.iter().enumerate().rev() {
            // A uniform select passes on an operand's register, which must then last as long as its own.
            let until = if matches!(op.opcode, Opcode::UniformSelect) { last_use[index].max(index) } else { index };
            op.inputs.iter().for_each(|&input| last_use[input] = until.max(last_use[input]));
        }
        let mut freed_after = vec![SmallVec::<[usize; 2]>::new(); self.ops.len()];
        let mut free = Vec::new();
        for (index, op) in self.ops.iter_mut().enumerate() {
            let is_store = matches!(op.opcode, Opcode::Store { .. });
            let lasts = index < self.setup || (streams && matches!(op.opcode, Opcode::Instr(Kind::Reduce(..))));
            if !is_store {
                op.offset = if lasts { None } else { free.pop() }.unwrap_or_else(|| {
                    let offset = self.bytes;
                    self.bytes += if lasts && op.variation == Variation::UNIFORM { LINE } else { register };
                    offset
                });
            }
            if !is_store && !lasts {
                freed_after[last_use[index].max(index)].push(op.offset);
            }
            free.extend_from_slice(&freed_after[index]);
        }
    }
}

impl<'a> Compiler<'a> {
    fn new(step: &'a Step, layout: Layout<'a>, per_row: Variation, has_one_row: bool) -> Self {
        let mut variations: Vec<Variation> = Vec::with_capacity(step.expr.len());
        for instr in &step.expr {
            let own = instr
                .kind
                .axis_strides()
                .map_or(Variation::UNIFORM, |axis_strides| Variation(layout(axis_strides).varies()));
            // In a block of one row, what varies along it is whole already.
            let own = if has_one_row && own.0[1] && per_row == Variation::FULL { Variation::FULL } else { own };
            variations.push(match instr.kind {
                Kind::KernelOutput => Variation::FULL,
                Kind::Reduce(..) => per_row,
                _ => instr.kind.operands().iter().fold(own, |variation, reg| variation.union(variations[reg.index()])),
            });
        }
        let values = vec![None; step.expr.len()];
        Self {
            step,
            layout,
            per_row,
            has_one_row,
            variations,
            ops: Vec::with_capacity(step.expr.len() + 2 * step.stores.len() + 2),
            values,
            broadcasts: SmallVec::new(),
        }
    }

    /// The values that are the same in every block, broadcast as their users need them. If every block spans all the
    /// columns, those include what varies only from column to column, such as a bias.
    fn emit_setup(&mut self, spans_columns: bool) {
        let step = self.step;
        for (index, instr) in step.expr.iter().enumerate() {
            let operands = instr.kind.operands();
            let Variation([rows, columns]) = self.variations[index];
            let is_fixed = !rows && (!columns || spans_columns) && !matches!(instr.kind, Kind::Reduce(..));
            if is_fixed && operands.iter().all(|reg| self.values[reg.index()].is_some()) {
                self.emit(index);
                continue;
            }
            for (place, reg) in operands.into_iter().enumerate() {
                if self.values[reg.index()].is_some() {
                    self.operand(index, place, reg);
                }
            }
        }
        for store in &step.stores {
            if self.values[store.value.index()].is_some() {
                self.broadcast(store.value, self.stored_variation(store));
            }
        }
    }

    fn stored_variation(&self, store: &Store) -> Variation {
        if store.per_row { self.per_row } else { Variation::FULL }
    }

    /// One pass for each generation of reductions. Only their results outlast it: the rest is computed again.
    fn emit_reducing_passes(&mut self, setup: usize) -> Vec<Pass> {
        let expr = &self.step.expr;
        let is_reduce = |index: usize| matches!(expr[index].kind, Kind::Reduce(..));
        let generations = self.step.passes_before();
        let passes = (1..=generations.iter().copied().max().unwrap_or(0)).map(|generation| {
            let start = self.ops.len();
            self.emit_needed((0..expr.len()).filter(|&index| is_reduce(index) && generations[index] == generation));
            for (index, value) in self.values.iter_mut().enumerate() {
                value.take_if(|op| *op >= setup && !is_reduce(index));
            }
            self.broadcasts.retain(|op| *op < setup);
            Pass { ops: start..self.ops.len(), visits_all_blocks: true }
        });
        passes.collect()
    }

    fn emit_stores(&mut self, streams: bool) -> Pass {
        let (start, stores) = (self.ops.len(), &self.step.stores);
        self.emit_needed(stores.iter().map(|store| store.value.index()));
        // Every value is ready before the first store, which may overwrite what a load borrowed.
        let values: Vec<_> =
            stores.iter().map(|store| self.broadcast(store.value, self.stored_variation(store))).collect();
        if let ([value], Some(last)) = (&values[..], self.ops.len().checked_sub(1).filter(|&last| last >= start)) {
            let op = &mut self.ops[last];
            op.feeds_store = *value == last
                && op.variation == Variation::FULL
                && !stores[0].per_row
                && matches!(
                    op.opcode,
                    Opcode::Instr(Kind::Unary(..) | Kind::Binary(..) | Kind::Select(..))
                        | Opcode::CompareSelect(_)
                        | Opcode::Gather { .. }
                );
        }
        for (store, value) in stores.iter().zip(values) {
            let (to, variation) = (View::new(&store.to, (self.layout)(&store.to.axes)), self.stored_variation(store));
            self.push(Opcode::Store { to, per_row: store.per_row }, self.ops[value].ty, variation, &[value]);
        }
        Pass { ops: start..self.ops.len(), visits_all_blocks: !streams || stores.iter().any(|store| !store.per_row) }
    }

    /// Emits these instructions, and whatever they need that has not been computed.
    fn emit_needed(&mut self, roots: impl Iterator<Item = usize>) {
        for index in self.step.needed_by(roots, |index| self.values[index].is_some()) {
            if self.deferred_comparison(index).is_none() {
                self.emit(index);
            }
        }
    }

    /// A comparison that selects can make in their own loops. It is emitted only if something else asks for it.
    fn deferred_comparison(&self, index: usize) -> Option<(Compare, [Reg; 2])> {
        let Kind::Compare(relation, a, b) = self.step.expr[index].kind else { return None };
        let is_full = self.variations[index] == Variation::FULL;
        (is_full && self.step.expr[a.index()].ty == Ty::F32).then_some((relation, [a, b]))
    }

    /// A select's condition and what that compares, if the select makes the comparison in its own loop.
    fn fused_comparison(&self, index: usize) -> Option<(Reg, (Compare, [Reg; 2]))> {
        let Instr { kind: Kind::Select(condition, ..), ty: Ty::F32 } = self.step.expr[index] else { return None };
        Some((condition, self.deferred_comparison(condition.index())?))
    }

    /// Whether an instruction's value is one number in a block, where its user has many.
    fn is_scalar(&self, reg: Reg, user: usize) -> bool {
        let own @ Variation([rows, columns]) = self.variations[reg.index()];
        own != self.variations[user] && !columns && (!rows || self.has_one_row)
    }

    /// The operation that holds an instruction's operand as its loop takes it.
    fn operand(&mut self, index: usize, place: usize, reg: Reg) -> usize {
        let kind = &self.step.expr[index].kind;
        let takes_scalar = match kind {
            Kind::Binary(op, ..) if op.cost() == Cost::Scalar => false,
            Kind::Binary(..) | Kind::Compare(..) => self.step.expr[reg.index()].ty == Ty::F32,
            Kind::Select(..) => place == 0 || self.fused_comparison(index).is_some(),
            _ => false,
        };
        let variation = match kind {
            Kind::Reduce(..) => Variation::FULL,
            _ if takes_scalar && self.is_scalar(reg, index) => self.variations[reg.index()],
            Kind::Gather { .. } if !self.variations[reg.index()].0[1] => self.variations[reg.index()],
            _ => self.variations[index],
        };
        self.broadcast(reg, variation)
    }

    fn emit(&mut self, index: usize) {
        let (instr, variation) = (&self.step.expr[index], self.variations[index]);
        let view = |access: &tefra_plan::Access| View::new(access, (self.layout)(&access.axes));
        let opcode = match &instr.kind {
            Kind::Load(access) => {
                let stored_late = self.step.stores[1..].iter().any(|store| store.value.index() == index);
                Opcode::Load { from: view(access), may_borrow: !stored_late }
            }
            Kind::Position(offset, axis_strides) => Opcode::Position(offset.clone(), (self.layout)(axis_strides)),
            Kind::Gather { from, stride, .. } => Opcode::Gather { from: view(from), stride: *stride },
            &Kind::Select(condition, ..) if self.is_scalar(condition, index) => Opcode::UniformSelect,
            other => Opcode::Instr(other.clone()),
        };
        let (mut opcode, mut operands, mut skipped) = (opcode, SmallVec::<[usize; 4]>::new(), 0);
        if let Some((condition, (relation, compared))) = self.fused_comparison(index) {
            (opcode, skipped) = (Opcode::CompareSelect(relation), 1);
            operands.extend([0, 1].map(|place| self.operand(condition.index(), place, compared[place])));
        }
        let own = instr.kind.operands().into_iter().enumerate().skip(skipped);
        operands.extend(own.map(|(place, reg)| self.operand(index, place, reg)));
        self.values[index] = Some(self.push(opcode, instr.ty, variation, &operands));
    }

    /// The operation with an instruction's value, broadcast to a variation. A full block of one number serves them all.
    fn broadcast(&mut self, reg: Reg, variation: Variation) -> usize {
        if self.values[reg.index()].is_none() && self.deferred_comparison(reg.index()).is_some() {
            self.emit(reg.index());
        }
        let value = self.values[reg.index()].expect("an operand comes before its users");
        let variation = match self.ops[value].variation {
            own if own == variation => return value,
            Variation::UNIFORM => Variation::FULL,
            _ => variation,
        };
        let serves = |&&op: &&usize| self.ops[op].inputs[0] == value && self.ops[op].variation == variation;
        if let Some(&broadcast) = self.broadcasts.iter().find(serves) {
            return broadcast;
        }
        let broadcast = self.push(Opcode::Broadcast, self.ops[value].ty, variation, &[value]);
        self.broadcasts.push(broadcast);
        broadcast
    }

    fn push(&mut self, opcode: Opcode, ty: Ty, variation: Variation, operands: &[usize]) -> usize {
        self.ops.push(Op { opcode, ty, variation, inputs: operands.into(), feeds_store: false, offset: 0 });
        self.ops.len() - 1
    }
}
