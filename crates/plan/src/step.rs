//! One dispatch: a kernel that computes a value at each position, a fused expression on that value, and its stores.

use std::ops::Range;
use std::sync::Arc;

use crate::{Access, Instr, KernelKind, Kind, Loop, Reg, Store, Ty};

/// One dispatch.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Step {
    /// What runs before the fused expression.
    pub kind: KernelKind,
    /// The size of each axis of positions, none of them zero. Loads and stores have these axes.
    pub axes: Vec<usize>,
    /// The fused expression. Every instruction is needed by some store.
    pub expr: Vec<Instr>,
    /// The results: at least one.
    pub stores: Vec<Store>,
    /// Steps of one level are independent, and may overlap. A barrier stands between levels.
    pub level: u32,
    /// Set if the step recurs with other shapes: those of its sizes and strides that stay the same. A specialized kernel
    /// has only these compiled in, so that it serves all those shapes.
    pub stable_sizes: Option<Arc<[usize]>>,
    /// The submissions that it is spread over, so that none outlasts a watchdog. Each runs some of its workgroups, or some
    /// of a loop's turns, so the bits do not depend on this.
    pub parts: usize,
}

/// Some of the workgroups of one of a step's kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    /// The turn of a loop, or 0.
    pub turn: usize,
    /// An index into [`Step::body`].
    pub kernel: usize,
    slice: usize,
    slices: usize,
}

impl Piece {
    /// Its share of a grid of so many workgroups, which may be empty.
    pub fn workgroups(&self, all: usize) -> Range<usize> {
        self.slice * all / self.slices..(self.slice + 1) * all / self.slices
    }
}

impl Step {
    /// A step at level 0 that stores its last register: once for each row, if it reduces rows.
    pub fn new(kind: KernelKind, axes: &[usize], expr: impl IntoIterator<Item = (Ty, Kind)>, to: Access) -> Self {
        let expr: Vec<_> = expr.into_iter().map(|(ty, kind)| Instr { ty, kind }).collect();
        let stores =
            vec![Store { value: Reg(expr.len() as u32 - 1), to, per_row: matches!(kind, KernelKind::Reduce(_)) }];
        Self { kind, axes: axes.into(), expr, stores, level: 0, stable_sizes: None, parts: 1 }
    }

    /// For each instruction, the number of passes over a row that must end before it can be computed.
    pub fn passes_before(&self) -> Vec<usize> {
        let mut passes: Vec<usize> = Vec::with_capacity(self.expr.len());
        for Instr { kind, .. } in &self.expr {
            let operands = kind.operands().iter().map(|reg| passes[reg.index()]).max().unwrap_or(0);
            passes.push(operands + usize::from(matches!(kind, Kind::Reduce(..))));
        }
        passes
    }

    /// The roots and the instructions that they depend on, in order. The search stops at any that `is_known`.
    pub fn needed_by(&self, roots: impl IntoIterator<Item = usize>, is_known: impl Fn(usize) -> bool) -> Vec<usize> {
        let mut needed = vec![false; self.expr.len()];
        roots.into_iter().for_each(|root| needed[root] = true);
        for index in (0..needed.len()).rev() {
            needed[index] &= !is_known(index);
            if needed[index] {
                self.expr[index].kind.operands().iter().for_each(|reg| needed[reg.index()] = true);
            }
        }
        (0..needed.len()).filter(|&index| needed[index]).collect()
    }

    /// For each instruction, whether its value can differ along an axis. Those that cannot may be computed once.
    pub fn varies_along(&self, axis: usize) -> Vec<bool> {
        let mut varies = Vec::with_capacity(self.expr.len());
        for Instr { kind, .. } in &self.expr {
            varies.push(match kind {
                Kind::KernelOutput | Kind::ColumnSum(_) => true,
                Kind::Reduce(..) => axis == 0,
                _ => {
                    kind.axis_strides().is_some_and(|axis_strides| !axis_strides[axis].is_constant())
                        || kind.operands().iter().any(|reg| varies[reg.index()])
                }
            });
        }
        varies
    }

    /// The loop, if it is one.
    pub fn as_loop(&self) -> Option<&Loop> {
        if let KernelKind::Loop(repeated) = &self.kind { Some(repeated) } else { None }
    }

    /// The steps that have kernels: a loop's, or else itself.
    pub fn body(&self) -> &[Self] {
        self.as_loop().map_or(std::slice::from_ref(self), |repeated| &repeated.body)
    }

    /// The number of times that its [`Self::body`] runs.
    pub fn turns(&self) -> usize {
        self.as_loop().map_or(1, |repeated| repeated.count)
    }

    /// Spreads it over at least so many submissions. A loop's kernels are split only if its turns are too few.
    pub fn split(&mut self, parts: usize) {
        self.parts = parts;
        if let KernelKind::Loop(repeated) = &mut self.kind
            && parts > repeated.count
        {
            let each = parts.div_ceil(repeated.count);
            repeated.body.iter_mut().for_each(|step| step.parts = each);
            self.parts = repeated.count * repeated.body.len() * each;
        }
    }

    /// What one of its [`Self::parts`] runs, in order.
    pub fn pieces(&self, part: usize) -> impl Iterator<Item = Piece> + use<> {
        let (kernels, slices) = (self.body().len(), self.body()[0].parts);
        let [first, end] = [part, part + 1].map(|part| part * self.turns() * kernels * slices / self.parts);
        (first..end).map(move |number| Piece {
            turn: number / slices / kernels,
            kernel: number / slices % kernels,
            slice: number % slices,
            slices,
        })
    }

    /// Sets [`Self::stable_sizes`], in a loop's body too.
    pub fn set_stable_sizes(&mut self, sizes: Option<&Arc<[usize]>>) {
        self.stable_sizes = sizes.cloned();
        if let KernelKind::Loop(repeated) = &mut self.kind {
            repeated.body.iter_mut().for_each(|step| step.set_stable_sizes(sizes));
        }
    }

    /// Whether a specialized kernel may depend on a size or a stride.
    pub fn is_stable(&self, size: usize) -> bool {
        self.stable_sizes.as_ref().is_none_or(|stable| stable.contains(&size))
    }

    /// The memory that the kernel and the fused expression read.
    pub fn reads(&self) -> impl Iterator<Item = &Access> {
        self.kind.accesses().into_iter().chain(self.expr.iter().filter_map(|instr| instr.kind.access()))
    }
}
