//! Views, which change the strides of a term, and the operations that write through one.

use tefra_graph::{Node, NodeId, Op, Start, Window};
use tefra_plan::{Access, Offset, Strides};

use super::Lowering;
use crate::expr::Term;
use crate::layout::{self, join, repeated};

/// Narrows strides over `shape` to `count` indices of a window.
fn slice(offset: &mut Offset, strides: &Strides, shape: &[usize], window: Window, count: usize) -> Option<Strides> {
    let mut axes = strides.split(shape)?;
    let stride = axes[window.axis].stride()?;
    match window.start {
        Start::Fixed(start) => offset.fixed += start as isize * stride,
        Start::Moving(_) if stride == 0 => {}
        Start::Moving(slot) => offset.moving.push((slot, stride)),
    }
    axes[window.axis] = Strides::strided(count, if count > 1 { stride * window.step } else { 0 });
    Some(join(&axes))
}

/// Broadcasts strides from one shape to another.
pub(super) fn broadcast_strides(strides: &Strides, from: &[usize], to: &[usize]) -> Option<Strides> {
    let added = to.len() - from.len();
    if from == &to[added..] {
        return Some(join([&repeated(to[..added].iter().product()), strides]));
    }
    let axes = strides.split(from)?;
    let axis = |(axis, &size): (usize, &usize)| match axis.checked_sub(added) {
        Some(own) if from[own] == size => axes[own].clone(),
        _ => repeated(size),
    };
    Some(join(&to.iter().enumerate().map(axis).collect::<Vec<_>>()))
}

impl Lowering<'_> {
    /// A node's term for one reader to build on, which is the term itself if there is no other.
    pub(super) fn take_term(&mut self, id: NodeId) -> Term {
        let is_only_use = self.graph.usage[id.index()].uses == 1;
        self.terms[id.index()].take_if(|_| is_only_use).unwrap_or_else(|| self.term(id).clone())
    }

    /// A node's term with the strides of each access changed. If some cannot be, the node is made row-major first.
    pub(super) fn with_strides(
        &mut self,
        id: NodeId,
        change: impl Fn(&mut Offset, &Strides) -> Option<Strides>,
    ) -> Term {
        let attempt = |mut term: Term| {
            for (offset, axis_strides) in term.expr.positions_mut() {
                axis_strides[0] = change(offset, &axis_strides[0])?;
            }
            Some(term)
        };
        attempt(self.term(id).clone()).unwrap_or_else(|| {
            let row_major = layout::contiguous(self.node(id).count());
            let copy = self.materialize_as(id, row_major, "its layout cannot be viewed in that way");
            attempt(Term::load(copy)).expect("row-major memory can be viewed in every way")
        })
    }

    fn before_broadcast(&mut self, id: NodeId) {
        if !self.term(id).expr.is_cheap() {
            self.materialize(id, "each element is read many times");
        }
    }

    /// A node's term, broadcast.
    pub(super) fn broadcast(&mut self, id: NodeId, to: &[usize]) -> Term {
        let from = self.node(id);
        if from.count() == to.iter().product() {
            return self.take_term(id);
        }
        self.before_broadcast(id);
        self.with_strides(id, |_, strides| broadcast_strides(strides, &from.shape, to))
    }

    /// A node's term with its axes in another order.
    pub(super) fn permuted(&mut self, id: NodeId, order: Vec<usize>) -> Term {
        let reorder = layout::Reorder { shape: self.node(id).shape.to_vec(), order };
        self.with_strides(id, |_, strides| reorder.apply(strides))
    }

    pub(super) fn view(&mut self, node: &Node) -> Term {
        let operand = node.inputs[0];
        let from = &self.node(operand).shape;
        match node.op {
            Op::Permute(ref order) => self.permuted(operand, order.iter().map(|&axis| axis.into()).collect()),
            Op::Expand => self.broadcast(operand, &node.shape),
            Op::Slice(window) => {
                // Every index must be checked, not only those within the slice.
                if self.term(operand).expr.can_fault() {
                    self.materialize(operand, "every index must be checked");
                }
                self.with_strides(operand, |offset, strides| {
                    slice(offset, strides, from, window, node.shape[window.axis])
                })
            }
            Op::Unfold { axis, step } => {
                self.before_broadcast(operand);
                self.with_strides(operand, |_, strides| {
                    let mut axes = strides.split(from)?;
                    let stride = axes[axis].stride()?;
                    axes[axis] = Strides::strided(node.shape[axis], stride * step.min(from[axis]) as isize);
                    axes.push(Strides::strided(node.shape[from.len()], stride));
                    Some(join(&axes))
                })
            }
            _ => self.take_term(operand),
        }
    }

    pub(super) fn opaque(&mut self, id: NodeId, node: &Node) -> Term {
        let &[operand, after] = &node.inputs[..] else { return self.term(node.inputs[0]).clone() };
        let awaited = self.materialize(after, "a recomputation waits for it").buffer;
        let writers = self.ir.buffer(awaited).writers.clone();
        let to = self.allocate(id, node.dtype, self.natural_order(operand));
        self.write(id, self.term(operand).clone(), to.clone()).after.extend(writers);
        Term::load(to)
    }

    /// Writes a node into a window of memory that holds `whole`, once the kernels `after` have finished.
    fn write_window(&mut self, id: NodeId, whole: &Access, window: Window, update: NodeId, after: Vec<usize>) {
        let count = self.node(update).shape[window.axis];
        if count > 0 {
            let mut to = whole.clone();
            to.axes[0] = slice(&mut to.offset, &whole.axes[0], &self.node(id).shape, window, count)
                .expect("the memory was made for it");
            self.write(id, self.term(update).clone(), to).after.extend(after);
        }
    }

    pub(super) fn concat(&mut self, id: NodeId, node: &Node, axis: usize) -> Term {
        let whole = self.allocate(id, node.dtype, layout::contiguous(node.count()));
        let mut start = 0;
        for &update in &node.inputs {
            self.write_window(id, &whole, Window { axis, start: Start::Fixed(start), step: 1 }, update, Vec::new());
            start += self.node(update).shape[axis];
        }
        // Otherwise each of many readers would wait for each of many writers.
        const MANY_PARTS: usize = 64;
        let buffer = &mut self.ir.buffers[whole.buffer.0 as usize];
        if let Some((&last, others)) = buffer.writers.split_last().filter(|(_, others)| others.len() >= MANY_PARTS) {
            self.ir.kernels[last].after.extend(others);
            buffer.is_chained = true;
        }
        Term::load(whole)
    }

    pub(super) fn overwrite(&mut self, id: NodeId, node: &Node, window: Window) -> Term {
        let base = node.inputs[0];
        // A chain of overwrites shares one buffer. The copy of a donated input is removed when memory is planned.
        let goes_on = matches!(self.node(base).op, Op::Overwrite(_)) && self.graph.usage[base.index()].readers == 1;
        let whole = self.view_of(base).filter(|_| goes_on).cloned().unwrap_or_else(|| {
            let whole = self.allocate(id, node.dtype, layout::contiguous(node.count()));
            self.write(id, self.term(base).clone(), whole.clone());
            whole
        });
        let after = self.ir.buffer(whole.buffer).writers.last().copied().into_iter().collect();
        self.write_window(id, &whole, window, node.inputs[1], after);
        self.ir.buffers[whole.buffer.0 as usize].is_chained = true;
        Term::load(whole)
    }
}
