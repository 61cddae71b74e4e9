//! Runs a compiled body over tiles.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};
use tefra_plan::Ty;

use super::loops::{Loop, Operand};
use super::reduce::Stretch;
use super::{Action, Code, Input, Op, indexing};
use crate::element::{Number, with_number};
use crate::frame::Frame;
use crate::tile::Tile;
use crate::transfer::{Strided, Transfer, width};

/// One worker's registers.
pub struct Machine<'a> {
    code: &'a Code,
    frame: &'a Frame<'a>,
    memory: *mut u8,
    /// Where each operation's value is: in its register, or where it was loaded from.
    values: SmallVec<[*mut u8; 64]>,
    /// The tile being run, and the core's values for it.
    tile: Tile,
    core: Strided,
}

impl<'a> Machine<'a> {
    /// # Safety
    /// `memory` must be aligned, have `code.bytes` bytes and be this machine's alone. The frame must have passed the
    /// bounds check of the code's plan.
    pub unsafe fn new(code: &'a Code, frame: &'a Frame<'a>, memory: *mut u8) -> Self {
        let (tile, core) = (Tile { start: [0; 2], size: code.block }, Strided::rows(memory, 0));
        let mut machine = Self { code, frame, memory, values: smallvec![memory; code.ops.len()], tile, core };
        // SAFETY: these operations read only the first row, and all its columns only if a block spans them.
        unsafe { machine.run_ops(0..code.setup, tile) };
        machine
    }

    /// Runs the body over a tile. If the body reduces, the tile must be one whole part along that axis, and at most a
    /// block along the other.
    ///
    /// # Safety
    /// The tile must lie within the step, and be run by no other thread. If the step's core yields values, `core` must
    /// hold those of the tile.
    pub unsafe fn run(&mut self, tile: Tile, core: Option<Strided>) {
        let code = self.code;
        (self.tile, self.core) = (tile, core.unwrap_or(self.core));
        for pass in &code.passes {
            let blocks = tile.pieces(0, code.block[0]).flat_map(|rows| rows.pieces(1, code.block[1]));
            for block in blocks.take(if pass.sweeps { usize::MAX } else { 1 }) {
                // SAFETY: the block is within the tile, and no larger than the registers.
                unsafe { self.run_ops(pass.ops.clone(), block) };
            }
        }
    }

    unsafe fn run_ops(&mut self, ops: Range<usize>, block: Tile) {
        for index in ops {
            // SAFETY: the caller vouches for the block, and the operands have been run on it.
            self.values[index] = unsafe { self.run_op(&self.code.ops[index], block) };
        }
    }

    fn operand(&self, op: &Op, place: usize) -> Operand {
        let Input { op, ty, single } = op.inputs[place];
        Operand { start: self.values[op], ty, single }
    }

    /// Returns where the value is.
    #[inline]
    unsafe fn run_op(&self, op: &Op, block: Tile) -> *mut u8 {
        let (frame, isa, tile) = (self.frame, self.frame.isa, op.extent.of(block));
        let out = self.memory.wrapping_add(op.home);
        let register = Strided::rows(out, tile.size[1]);
        let each = Loop { isa, out, count: tile.count() };
        let operand = |place| self.operand(op, place);
        // SAFETY: the compiler gave each operation a register for a block, apart from those of its operands, and
        // operands of its own extent. The caller vouches for the block.
        unsafe {
            match op.action {
                Action::Core => {
                    let within = [0, 1].map(|axis| block.start[axis] - self.tile.start[axis]);
                    let from = self.core.beginning_at(within, width(op.ty));
                    if from.is_dense(tile.size) {
                        return from.start;
                    }
                    Transfer { from, to: register, size: tile.size }.copy(isa, op.ty);
                }
                Action::Load { ref from, may_borrow } => {
                    let from = from.bind(frame);
                    match from.in_place(tile) {
                        Some(place) if may_borrow && place.is_dense(tile.size) => return place.start,
                        Some(from) => Transfer { from, to: register, size: tile.size }.copy(isa, op.ty),
                        None => from.read(tile, register),
                    }
                }
                Action::Scalar(slot) if op.ty == Ty::Bool => *out = u8::from(frame.scalar(slot) != 0),
                Action::Scalar(slot) => with_number!(op.ty, T => *out.cast() = T::decode(frame.scalar(slot))),
                Action::Healthy => *out = frame.is_healthy().into(),
                Action::Position(ref offset, ref grid) => indexing::positions(frame, offset, grid, tile, register),
                Action::Random(slot) => each.random(op.ty, frame.scalar(slot), operand(0)),
                Action::Unary(function) => each.unary(function, operand(0)),
                Action::Binary(function) => each.binary(function, operand(0), operand(1)),
                Action::Compare(relation) => each.compare(relation, operand(0), operand(1)),
                Action::Select if op.is_choice() => {
                    let chosen = operand(if *operand(0).start != 0 { 1 } else { 2 }).start;
                    // What a load borrowed is copied, since a store may overwrite it before it is used.
                    if (self.memory..self.memory.add(self.code.bytes)).contains(&chosen) {
                        return chosen;
                    }
                    out.copy_from_nonoverlapping(chosen, tile.count() * width(op.ty));
                }
                Action::Select => each.select(operand(0), operand(1), operand(2)),
                Action::Convert => each.convert(op.ty, operand(0)),
                Action::Narrow(dtype) => each.narrow(dtype, operand(0)),
                Action::Check { size, tag } => indexing::check(frame, tile, operand(0), size, tag, out.cast()),
                Action::Gather { ref from, stride } => indexing::gather(frame, from, stride, tile, operand(0), out),
                Action::Reduce(reduction) => {
                    let reducing = self.code.reducing.expect("only a step over rows reduces");
                    let first = block.start[reducing.axis] == self.tile.start[reducing.axis];
                    let last = block.end(reducing.axis) == self.tile.end(reducing.axis);
                    Stretch { reducing, size: block.size, first, last }.reduce(isa, reduction, operand(0), out);
                }
                Action::Spread => {
                    let [rows, columns] = self.code.ops[op.inputs[0].op].extent.0.map(isize::from);
                    let from = Strided { start: operand(0).start, strides: [rows, columns] };
                    Transfer { from, to: register, size: tile.size }.copy(isa, op.ty);
                }
                Action::Store { ref to, per_row } => {
                    let tile = match self.code.reducing {
                        Some(by) if per_row => tile.with(by.axis, block.start[by.axis] / by.chunk, 1),
                        _ => tile,
                    };
                    to.bind(frame).write(tile, Strided::rows(operand(0).start, tile.size[1]));
                }
            }
        }
        out
    }
}
