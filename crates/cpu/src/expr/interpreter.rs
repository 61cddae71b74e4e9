//! Runs a compiled expression over tiles.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};
use tefra_plan::{Kind, Ty};

use super::loops::{Loop, Operand};
use super::reduce::ReduceBlock;
use super::{CompiledExpr, Op, Opcode, indexing};
use crate::context::LaunchContext;
use crate::element::{Number, with_number};
use crate::isa::prefetch;
use crate::memory::LINE;
use crate::tile::Tile;
use crate::transfer::{RawMatrix, Transfer, width};

/// One worker's registers.
pub struct Interpreter<'a> {
    compiled: &'a CompiledExpr,
    context: &'a LaunchContext<'a>,
    memory: *mut u8,
    /// Where each operation's value is: in its register, or where it was loaded from.
    values: SmallVec<[*mut u8; 64]>,
    /// The tile being run, and the kernel's outputs for it.
    tile: Tile,
    outputs: RawMatrix,
}

impl<'a> Interpreter<'a> {
    /// # Safety
    /// `memory` must be aligned, have `compiled.bytes` bytes and be this interpreter's alone. The context must have
    /// passed the bounds check of the expression's plan.
    pub unsafe fn new(compiled: &'a CompiledExpr, context: &'a LaunchContext<'a>, memory: *mut u8) -> Self {
        let (tile, outputs) = (Tile { start: [0; 2], size: compiled.block }, RawMatrix::rows(memory, 0));
        let mut interpreter =
            Self { compiled, context, memory, values: smallvec![memory; compiled.ops.len()], tile, outputs };
        // SAFETY: these operations read only the first row, and all its columns only if a block spans them.
        unsafe { interpreter.run_ops(0..compiled.setup, tile) };
        interpreter
    }

    /// Runs the expression over a tile. If it reduces, the tile must be one whole chunk along that axis, and at most a
    /// block along the other.
    ///
    /// # Safety
    /// The tile must lie within the step, and be run by no other thread. If the step's kernel has outputs, `outputs`
    /// must hold those of the tile.
    pub unsafe fn run(&mut self, tile: Tile, outputs: Option<RawMatrix>) {
        let compiled = self.compiled;
        (self.tile, self.outputs) = (tile, outputs.unwrap_or(self.outputs));
        for pass in &compiled.passes {
            let blocks = tile.pieces(0, compiled.block[0]).flat_map(|rows| rows.pieces(1, compiled.block[1]));
            for block in blocks.take(if pass.visits_all_blocks { usize::MAX } else { 1 }) {
                // SAFETY: the block is within the tile, and no larger than the registers.
                unsafe { self.run_ops(pass.ops.clone(), block) };
            }
        }
    }

    /// Each operation prefetches its share of the next block. All at once would stall, and then leave the bus idle.
    unsafe fn run_ops(&mut self, ops: Range<usize>, block: Tile) {
        let mut ahead = SmallVec::<[_; 8]>::new();
        if self.compiled.prefetches {
            ahead.extend(self.compiled.ops[ops.clone()].iter().filter_map(|op| self.lines_after(op, block)));
        }
        for (done, index) in ops.clone().enumerate() {
            for &(start, lines) in &ahead {
                let share = lines.div_ceil(ops.len());
                (done * share..lines.min((done + 1) * share))
                    .for_each(|line| prefetch(start.wrapping_add(line * LINE)));
            }
            // SAFETY: the caller guarantees the block, and the operands have been run on it.
            self.values[index] = unsafe { self.run_op(&self.compiled.ops[index], block) };
        }
    }

    /// Where a dense load or store ends, and how many cache lines it has.
    fn lines_after(&self, op: &Op, block: Tile) -> Option<(*mut u8, usize)> {
        let (Opcode::Load { from: view, .. } | Opcode::Store { to: view, .. }) = &op.opcode else { return None };
        let place = view.bind(self.context).in_place(block).filter(|place| place.is_dense(block.size))?;
        let bytes = block.count() * width(op.ty);
        Some((place.start.wrapping_add(bytes), bytes / LINE))
    }

    fn operand(&self, op: &Op, place: usize) -> Operand {
        let input = op.inputs[place];
        let Op { ty, variation, .. } = self.compiled.ops[input];
        Operand { start: self.values[input], ty, is_scalar: variation.is_narrower_than(op.variation) }
    }

    /// An operand as a matrix of its user's size, without broadcasting it.
    fn repeated(&self, op: &Op, columns: usize) -> RawMatrix {
        let strides = match self.compiled.ops[op.inputs[0]].variation.0 {
            [true, true] => [columns as isize, 1],
            varies => varies.map(isize::from),
        };
        RawMatrix { start: self.values[op.inputs[0]], strides }
    }

    /// Where the one store puts a block, if that can serve as the register of the operation before it.
    #[inline]
    fn destination(&self, op: &Op, block: Tile) -> Option<*mut u8> {
        let Opcode::Store { to, .. } = &self.compiled.ops.last()?.opcode else { return None };
        let start = to.bind(self.context).in_place(block).filter(|place| place.is_dense(block.size))?.start;
        // An update in place has borrowed that very memory.
        op.inputs.iter().all(|&input| self.values[input] != start).then_some(start)
    }

    fn was_stored(&self, value: usize) -> bool {
        let op = &self.compiled.ops[value];
        op.feeds_store && self.values[value] != self.memory.wrapping_add(op.offset)
    }

    /// Returns where the value is.
    #[inline]
    unsafe fn run_op(&self, op: &Op, block: Tile) -> *mut u8 {
        let (context, isa, tile) = (self.context, self.context.isa, op.variation.of(block));
        let stored = if op.feeds_store { self.destination(op, block) } else { None };
        let out = stored.unwrap_or(self.memory.wrapping_add(op.offset));
        let register = RawMatrix::rows(out, tile.size[1]);
        let each = Loop { isa, out, count: tile.count() };
        let operand = |place| self.operand(op, place);
        // SAFETY: the compiler gave each operation a register for a block, apart from those of its operands, and
        // operands of its own variation. The caller guarantees the block.
        unsafe {
            match op.opcode {
                Opcode::Instr(Kind::KernelOutput) => {
                    let within = [0, 1].map(|axis| block.start[axis] - self.tile.start[axis]);
                    let from = self.outputs.beginning_at(within, width(op.ty));
                    if from.is_dense(tile.size) {
                        return from.start;
                    }
                    Transfer { from, to: register, size: tile.size }.copy(isa, op.ty);
                }
                Opcode::Load { ref from, may_borrow } => {
                    let from = from.bind(context);
                    match from.in_place(tile) {
                        Some(place) if may_borrow && place.is_dense(tile.size) => return place.start,
                        Some(from) => Transfer { from, to: register, size: tile.size }.copy(isa, op.ty),
                        None => from.read(tile, register),
                    }
                }
                Opcode::Instr(Kind::Scalar(slot)) if op.ty == Ty::Bool => *out = u8::from(context.scalar(slot) != 0),
                Opcode::Instr(Kind::Scalar(slot)) => {
                    with_number!(op.ty, T => *out.cast() = T::decode(context.scalar(slot)))
                }
                Opcode::Instr(Kind::NoFault) => *out = context.has_no_fault().into(),
                Opcode::Position(ref offset, ref grid) => indexing::positions(context, offset, grid, tile, register),
                Opcode::Instr(Kind::Random(slot, _)) => each.random(op.ty, context.scalar(slot), operand(0)),
                Opcode::Instr(Kind::Unary(function, _)) => each.unary(function, operand(0)),
                Opcode::Instr(Kind::Binary(function, ..)) => each.binary(function, operand(0), operand(1)),
                Opcode::Instr(Kind::Compare(relation, ..)) => each.compare(relation, operand(0), operand(1)),
                Opcode::UniformSelect => {
                    let chosen = operand(if *operand(0).start != 0 { 1 } else { 2 }).start;
                    // What a load borrowed is copied, since a store may overwrite it before it is used.
                    if (self.memory..self.memory.add(self.compiled.bytes)).contains(&chosen) {
                        return chosen;
                    }
                    out.copy_from_nonoverlapping(chosen, tile.count() * width(op.ty));
                }
                Opcode::Instr(Kind::Select(..)) => each.select(operand(0), operand(1), operand(2)),
                Opcode::CompareSelect(relation) => {
                    each.compare_select(relation, [operand(0), operand(1)], operand(2), operand(3))
                }
                Opcode::Instr(Kind::Convert(_)) => each.convert(op.ty, operand(0)),
                Opcode::Instr(Kind::Narrow(dtype, _)) => each.narrow(dtype, operand(0)),
                Opcode::Instr(Kind::Check { size, tag, .. }) => {
                    indexing::check(context, tile, operand(0), size, tag, out.cast())
                }
                Opcode::Gather { ref from, stride } => {
                    indexing::gather(context, from, stride, tile, self.repeated(op, tile.size[1]), out)
                }
                // After the last block of a chunk, the start of the register holds the results.
                Opcode::Instr(Kind::Reduce(reduction, _)) => {
                    let reducing = self.compiled.reducing.expect("only a step over rows reduces");
                    let first = block.start[reducing.axis] == self.tile.start[reducing.axis];
                    let last = block.end(reducing.axis) == self.tile.end(reducing.axis);
                    ReduceBlock { reducing, size: block.size, first, last }.reduce(isa, reduction, operand(0), out);
                }
                Opcode::Instr(ref other) => unreachable!("the CPU back end does not run {other:?}"),
                Opcode::Broadcast => {
                    Transfer { from: self.repeated(op, tile.size[1]), to: register, size: tile.size }.copy(isa, op.ty)
                }
                Opcode::Store { .. } if self.was_stored(op.inputs[0]) => {}
                Opcode::Store { ref to, per_row } => {
                    let tile = match self.compiled.reducing {
                        Some(by) if per_row => tile.with(by.axis, block.start[by.axis] / by.chunk, 1),
                        _ => tile,
                    };
                    to.bind(context).write(tile, RawMatrix::rows(operand(0).start, tile.size[1]));
                }
            }
        }
        out
    }
}
