//! Turns a step's instructions into operations, and gives each a register.

use std::collections::HashMap;

use smallvec::SmallVec;
use tefra_graph::Cost;
use tefra_plan::{Kind, Reg, Step, Store, Strides, Ty};

use super::{Action, Code, Extent, Input, Op, Pass, Reducing};
use crate::memory::LINE;
use crate::transfer::width;
use crate::view::{Grid, View};

/// Lays a step's axes out as a matrix.
pub type Layout<'a> = &'a dyn Fn(&[Strides]) -> Grid;

struct Compiler<'a> {
    step: &'a Step,
    layout: Layout<'a>,
    /// The extent of a value that is the same along each of the step's rows.
    per_row: Extent,
    extents: Vec<Extent>,
    ops: Vec<Op>,
    /// The operation that holds each instruction's value, where one does.
    values: Vec<Option<usize>>,
    spreads: HashMap<(usize, Extent), usize>,
}

impl Code {
    /// Compiles a body for blocks of at most this size. Along a reduced axis, a block holds a whole part or a multiple
    /// of the lanes; and if that axis is the columns and a part takes several blocks, a block has one row.
    pub fn new(step: &Step, layout: Layout<'_>, block: [usize; 2], reducing: Option<Reducing>) -> Self {
        let per_row = Extent([0, 1].map(|axis| reducing.is_none_or(|reducing| reducing.axis != axis)));
        let mut compiler = Compiler::new(step, layout, per_row);
        let columns = layout(&Vec::from_iter(step.axes.iter().map(|&size| Strides::strided(size, 0)))).columns();
        compiler.emit_setup(block[0] > 1 && block[1] == columns);
        let setup = compiler.ops.len();
        let streams = reducing.is_some_and(|reducing| reducing.chunk > block[reducing.axis]);
        let mut passes = if streams { compiler.emit_reducing_passes(setup) } else { Vec::new() };
        passes.push(compiler.emit_stores(streams));
        let mut code = Self { ops: compiler.ops, setup, passes, reducing, block, bytes: 0 };
        code.assign_registers(streams);
        code
    }

    /// A result never shares a register with an operand.
    fn assign_registers(&mut self, streams: bool) {
        let accumulators = match self.reducing {
            Some(Reducing { axis: 0, lanes, .. }) => lanes * self.block[1],
            Some(Reducing { lanes, .. }) => self.block[0] + lanes,
            None => 0,
        };
        let widest = self.ops.iter().map(|op| width(op.ty)).max().unwrap_or(0);
        // The extra line keeps registers from falling on the same cache sets.
        let register = (accumulators.max(self.block[0] * self.block[1]) * widest).next_multiple_of(LINE) + LINE;
        let mut last_use = vec![0; self.ops.len()];
        for (index, op) in self.ops.iter().enumerate().rev() {
            // A choice passes on an operand's register, which must then last as long as its own.
            let until = if op.is_choice() { last_use[index].max(index) } else { index };
            op.inputs.iter().for_each(|input| last_use[input.op] = until.max(last_use[input.op]));
        }
        let mut freed_after = vec![Vec::new(); self.ops.len()];
        let mut free = Vec::new();
        for (index, op) in self.ops.iter_mut().enumerate() {
            let is_store = matches!(op.action, Action::Store { .. });
            let lasts = index < self.setup || (streams && matches!(op.action, Action::Reduce(_)));
            if !is_store {
                op.home = if lasts { None } else { free.pop() }.unwrap_or_else(|| {
                    let home = self.bytes;
                    self.bytes += if lasts && op.extent == Extent::UNIFORM { LINE } else { register };
                    home
                });
            }
            if !is_store && !lasts {
                freed_after[last_use[index].max(index)].push(op.home);
            }
            free.append(&mut freed_after[index]);
        }
    }
}

impl<'a> Compiler<'a> {
    fn new(step: &'a Step, layout: Layout<'a>, per_row: Extent) -> Self {
        let mut extents: Vec<Extent> = Vec::with_capacity(step.body.len());
        for instr in &step.body {
            let own = instr.kind.walks().map_or(Extent::UNIFORM, |walks| Extent(layout(walks).varies()));
            extents.push(match instr.kind {
                Kind::Core => Extent::FULL,
                Kind::Reduce(..) => per_row,
                _ => instr.kind.operands().iter().fold(own, |extent, reg| extent.union(extents[reg.index()])),
            });
        }
        Self {
            step,
            layout,
            per_row,
            extents,
            ops: Vec::new(),
            values: vec![None; step.body.len()],
            spreads: HashMap::new(),
        }
    }

    /// The values that are the same in every block, spread as their users need them. If every block spans all the
    /// columns, those include what varies only from column to column, such as a bias.
    fn emit_setup(&mut self, spans_columns: bool) {
        let step = self.step;
        for (index, instr) in step.body.iter().enumerate() {
            let operands = instr.kind.operands();
            let Extent([rows, columns]) = self.extents[index];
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
                self.spread(store.value, self.stored_extent(store));
            }
        }
    }

    fn stored_extent(&self, store: &Store) -> Extent {
        if store.per_row { self.per_row } else { Extent::FULL }
    }

    /// One pass for each generation of reductions. Only their results outlast it: the rest is computed again.
    fn emit_reducing_passes(&mut self, setup: usize) -> Vec<Pass> {
        let body = &self.step.body;
        let is_reduce = |index: usize| matches!(body[index].kind, Kind::Reduce(..));
        let generations = self.step.passes_before();
        let passes = (1..=generations.iter().copied().max().unwrap_or(0)).map(|generation| {
            let start = self.ops.len();
            self.emit_needed((0..body.len()).filter(|&index| is_reduce(index) && generations[index] == generation));
            for (index, value) in self.values.iter_mut().enumerate() {
                value.take_if(|op| *op >= setup && !is_reduce(index));
            }
            self.spreads.retain(|_, op| *op < setup);
            Pass { ops: start..self.ops.len(), sweeps: true }
        });
        passes.collect()
    }

    fn emit_stores(&mut self, streams: bool) -> Pass {
        let (start, stores) = (self.ops.len(), &self.step.stores);
        self.emit_needed(stores.iter().map(|store| store.value.index()));
        // Every value is ready before the first store, which may overwrite what a load borrowed.
        let values: Vec<_> = stores.iter().map(|store| self.spread(store.value, self.stored_extent(store))).collect();
        for (store, value) in stores.iter().zip(values) {
            let (to, extent) = (View::new(&store.to, (self.layout)(&store.to.axes)), self.stored_extent(store));
            self.push(Action::Store { to, per_row: store.per_row }, self.ops[value].ty, extent, &[value]);
        }
        Pass { ops: start..self.ops.len(), sweeps: !streams || stores.iter().any(|store| !store.per_row) }
    }

    /// Emits these instructions, and whatever they need that is not at hand.
    fn emit_needed(&mut self, roots: impl Iterator<Item = usize>) {
        self.step.needed_by(roots, |index| self.values[index].is_some()).into_iter().for_each(|index| self.emit(index));
    }

    /// The operation that holds an instruction's operand as its loop takes it.
    fn operand(&mut self, index: usize, place: usize, reg: Reg) -> usize {
        let kind = &self.step.body[index].kind;
        let takes_single = match kind {
            Kind::Binary(op, ..) if op.cost() == Cost::Scalar => false,
            Kind::Binary(..) | Kind::Compare(..) => self.step.body[reg.index()].ty == Ty::F32,
            Kind::Select(..) => place == 0,
            _ => false,
        };
        let extent = match kind {
            Kind::Reduce(..) => Extent::FULL,
            _ if takes_single && self.extents[reg.index()] == Extent::UNIFORM => Extent::UNIFORM,
            _ => self.extents[index],
        };
        self.spread(reg, extent)
    }

    fn emit(&mut self, index: usize) {
        let (instr, extent) = (&self.step.body[index], self.extents[index]);
        let view = |access: &tefra_plan::Access| View::new(access, (self.layout)(&access.axes));
        let action = match &instr.kind {
            Kind::Core => Action::Core,
            Kind::Load(access) => {
                let stored_late = self.step.stores[1..].iter().any(|store| store.value.index() == index);
                Action::Load { from: view(access), may_borrow: !stored_late }
            }
            Kind::Scalar(slot) => Action::Scalar(*slot),
            Kind::Position(offset, walks) => Action::Position(offset.clone(), (self.layout)(walks)),
            Kind::Random(slot, _) => Action::Random(*slot),
            Kind::Healthy => Action::Healthy,
            Kind::Unary(op, _) => Action::Unary(*op),
            Kind::Binary(op, ..) => Action::Binary(*op),
            Kind::Compare(op, ..) => Action::Compare(*op),
            Kind::Select(..) => Action::Select,
            Kind::Convert(_) => Action::Convert,
            Kind::Narrow(dtype, _) => Action::Narrow(*dtype),
            Kind::Check { size, tag, .. } => Action::Check { size: *size, tag: *tag },
            Kind::Gather { from, stride, .. } => Action::Gather { from: view(from), stride: *stride },
            Kind::Reduce(op, _) => Action::Reduce(*op),
            Kind::ColumnSum(_) => unreachable!("only a GPU's kernels sum columns"),
        };
        let operands =
            instr.kind.operands().into_iter().enumerate().map(|(place, reg)| self.operand(index, place, reg));
        let operands: SmallVec<[usize; 3]> = operands.collect();
        self.values[index] = Some(self.push(action, instr.ty, extent, &operands));
    }

    /// The operation that holds an instruction's value at an extent. A full block of one number serves every extent.
    fn spread(&mut self, reg: Reg, extent: Extent) -> usize {
        let value = self.values[reg.index()].expect("an operand comes before its users");
        let extent = match self.ops[value].extent {
            own if own == extent => return value,
            Extent::UNIFORM => Extent::FULL,
            _ => extent,
        };
        if let Some(&spread) = self.spreads.get(&(value, extent)) {
            return spread;
        }
        let spread = self.push(Action::Spread, self.ops[value].ty, extent, &[value]);
        self.spreads.insert((value, extent), spread);
        spread
    }

    fn push(&mut self, action: Action, ty: Ty, extent: Extent, operands: &[usize]) -> usize {
        let inputs = operands.iter().map(|&op| {
            let single = self.ops[op].extent == Extent::UNIFORM && extent != Extent::UNIFORM;
            Input { op, ty: self.ops[op].ty, single }
        });
        self.ops.push(Op { action, ty, extent, inputs: inputs.collect(), home: 0 });
        self.ops.len() - 1
    }
}
