//! One dispatch: a core that yields a value at each position, a body that goes on from there, and its stores.

use crate::{Access, Instr, KernelKind, Kind, Reg, Store, Ty};

/// One dispatch.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Step {
    /// What comes before the body.
    pub core: KernelKind,
    /// The size of each axis of positions, none of them zero. Accesses in the body and stores have these axes.
    pub axes: Vec<usize>,
    /// The fused expression. Every instruction is needed by some store.
    pub body: Vec<Instr>,
    /// The results: at least one.
    pub stores: Vec<Store>,
    /// Steps of one level are independent, and may overlap. A barrier stands between levels.
    pub level: u32,
}

impl Step {
    /// A step at level 0 that stores its last register: once for each row, if it reduces rows.
    pub fn new(core: KernelKind, axes: &[usize], body: impl IntoIterator<Item = (Ty, Kind)>, to: Access) -> Self {
        let body: Vec<_> = body.into_iter().map(|(ty, kind)| Instr { ty, kind }).collect();
        let stores =
            vec![Store { value: Reg(body.len() as u32 - 1), to, per_row: matches!(core, KernelKind::Rows(_)) }];
        Self { core, axes: axes.into(), body, stores, level: 0 }
    }

    /// For each instruction, the number of passes over a row that must end before it can be computed.
    pub fn passes_before(&self) -> Vec<usize> {
        let mut passes: Vec<usize> = Vec::with_capacity(self.body.len());
        for Instr { kind, .. } in &self.body {
            let operands = kind.operands().iter().map(|reg| passes[reg.index()]).max().unwrap_or(0);
            passes.push(operands + usize::from(matches!(kind, Kind::Reduce(..))));
        }
        passes
    }

    /// The instructions that the roots depend on, themselves included, in order. The search stops at any that `is_known`.
    pub fn needed_by(&self, roots: impl IntoIterator<Item = usize>, is_known: impl Fn(usize) -> bool) -> Vec<usize> {
        let mut needed = vec![false; self.body.len()];
        roots.into_iter().for_each(|root| needed[root] = true);
        for index in (0..needed.len()).rev() {
            needed[index] &= !is_known(index);
            if needed[index] {
                self.body[index].kind.operands().iter().for_each(|reg| needed[reg.index()] = true);
            }
        }
        (0..needed.len()).filter(|&index| needed[index]).collect()
    }

    /// For each instruction, whether its value can differ along an axis. Those that cannot may be computed once.
    pub fn varies_along(&self, axis: usize) -> Vec<bool> {
        let mut varies = Vec::with_capacity(self.body.len());
        for Instr { kind, .. } in &self.body {
            varies.push(match kind {
                Kind::Core | Kind::ColumnSum(_) => true,
                Kind::Reduce(..) => axis == 0,
                _ => {
                    kind.walks().is_some_and(|walks| !walks[axis].is_constant())
                        || kind.operands().iter().any(|reg| varies[reg.index()])
                }
            });
        }
        varies
    }

    /// The memory that the core and the body read.
    pub fn reads(&self) -> impl Iterator<Item = &Access> {
        self.core.accesses().into_iter().chain(self.body.iter().filter_map(|instr| instr.kind.access()))
    }
}
