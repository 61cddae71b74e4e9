//! Fused expressions being built. Each access has one [`Strides`] over all positions; see [`crate::layout`].

use smallvec::SmallVec;
use tefra_graph::{Cost, NodeId};
use tefra_plan::{Access, AxisStrides, Instr, Kind, Offset, Reg, Ty};

/// The most instructions in one kernel, which bounds its registers and its time to compile.
pub const MAX_INSTRUCTIONS: usize = 128;
/// The most loads and stores in one kernel.
pub const MAX_ACCESSES: usize = 16;

/// Whether an instruction computes, rather than loads.
pub fn computes(kind: &Kind) -> bool {
    !matches!(kind, Kind::KernelOutput | Kind::Load(_) | Kind::Scalar(_) | Kind::Position(..) | Kind::NoFault)
}

/// Instructions without duplicates, and the nodes that they came from.
#[derive(Default)]
pub struct FusedExpr {
    pub instrs: Vec<Instr>,
    pub nodes: SmallVec<[NodeId; 8]>,
}

/// A new expression has room for so many more instructions, since nearly all grow.
const SPARE_INSTRUCTIONS: usize = 4;

impl Clone for FusedExpr {
    fn clone(&self) -> Self {
        let mut instrs = Vec::with_capacity(self.instrs.len() + SPARE_INSTRUCTIONS);
        instrs.extend_from_slice(&self.instrs);
        Self { instrs, nodes: SmallVec::from_slice(&self.nodes) }
    }
}

impl FusedExpr {
    pub fn push(&mut self, ty: Ty, kind: Kind) -> Reg {
        let instr = Instr { ty, kind };
        let index = self.instrs.iter().position(|other| *other == instr).unwrap_or_else(|| {
            self.instrs.push(instr);
            self.instrs.len() - 1
        });
        Reg(index as u32)
    }

    /// Appends another expression, and returns where its registers went. `known` may replace a load by a register.
    pub fn append(&mut self, other: &Self, known: impl Fn(&Access) -> Option<Reg>) -> SmallVec<[Reg; 32]> {
        let mut moved = SmallVec::<[Reg; 32]>::new();
        self.instrs.reserve(other.instrs.len() + 1);
        for Instr { ty, kind } in &other.instrs {
            let answer = if let Kind::Load(access) = kind { known(access) } else { None };
            let reg = answer.unwrap_or_else(|| {
                let mut kind = kind.clone();
                kind.renumber(&moved);
                self.push(*ty, kind)
            });
            moved.push(reg);
        }
        if !other.nodes.is_empty() {
            self.nodes.extend_from_slice(&other.nodes);
            self.nodes.sort_unstable();
            self.nodes.dedup();
        }
        moved
    }

    /// Removes dead instructions, and renumbers the roots.
    pub fn retain<'a>(&mut self, roots: impl IntoIterator<Item = &'a mut Reg>) {
        let mut roots: SmallVec<[_; 8]> = roots.into_iter().collect();
        let mut needed = SmallVec::<[_; MAX_INSTRUCTIONS]>::from_elem(false, self.instrs.len());
        roots.iter().for_each(|root| needed[root.index()] = true);
        for index in (0..needed.len()).rev() {
            if needed[index] {
                self.instrs[index].kind.operands().iter().for_each(|reg| needed[reg.index()] = true);
            }
        }
        if !needed.contains(&false) {
            return;
        }
        let moved: Vec<_> =
            needed.iter().scan(0, |next, &keep| Some(Reg(std::mem::replace(next, *next + u32::from(keep))))).collect();
        let mut keep = needed.into_iter();
        self.instrs.retain(|_| keep.next() == Some(true));
        self.instrs.iter_mut().for_each(|instr| instr.kind.renumber(&moved));
        roots.iter_mut().for_each(|root| **root = moved[root.index()]);
    }

    pub fn accesses(&self) -> impl Iterator<Item = &Access> {
        self.instrs.iter().filter_map(|instr| instr.kind.access())
    }

    /// The offset and the strides of everything that depends on the position.
    pub fn positions_mut(&mut self) -> impl Iterator<Item = (&mut Offset, &mut AxisStrides)> {
        self.instrs.iter_mut().filter_map(|instr| match &mut instr.kind {
            Kind::Load(access) | Kind::Gather { from: access, .. } => Some((&mut access.offset, &mut access.axes)),
            Kind::Position(offset, axis_strides) => Some((offset, axis_strides)),
            _ => None,
        })
    }

    pub fn has(&self, test: impl Fn(&Kind) -> bool) -> bool {
        self.instrs.iter().any(|instr| test(&instr.kind))
    }

    pub fn can_fault(&self) -> bool {
        self.has(|kind| matches!(kind, Kind::Check { .. }))
    }

    pub fn commits(&self) -> bool {
        self.has(|kind| *kind == Kind::NoFault)
    }

    /// The number of instructions that compute, rather than load.
    pub fn arithmetic(&self) -> usize {
        self.instrs.iter().filter(|instr| computes(&instr.kind)).count()
    }

    /// Whether computing it again costs less than writing it to memory and reading it back.
    pub fn is_cheap(&self) -> bool {
        self.is_cheap_with(0)
    }

    /// The same, with so many more trivial instructions.
    pub fn is_cheap_with(&self, more: usize) -> bool {
        let costly = self.has(|kind| match kind {
            Kind::Unary(op, _) => op.cost() > Cost::Trivial,
            Kind::Binary(op, ..) => op.cost() > Cost::Trivial,
            Kind::Random(..) | Kind::Check { .. } | Kind::NoFault => true,
            _ => false,
        });
        !costly && matches!((self.accesses().count(), self.arithmetic() + more), (0, 0..=10) | (1, 0..=3))
    }
}

/// A node's value as a fused expression that is not yet in any kernel.
#[derive(Clone)]
pub struct Term {
    pub expr: FusedExpr,
    pub root: Reg,
}

impl Term {
    pub fn leaf(ty: Ty, kind: Kind) -> Self {
        let mut instrs = Vec::with_capacity(1 + SPARE_INSTRUCTIONS);
        instrs.push(Instr { ty, kind });
        Self { expr: FusedExpr { instrs, nodes: SmallVec::new() }, root: Reg(0) }
    }

    pub fn load(access: Access) -> Self {
        Self::leaf(access.dtype.into(), Kind::Load(access))
    }

    pub fn ty(&self) -> Ty {
        self.expr.instrs[self.root.index()].ty
    }

    /// Appends an instruction that reads the root, and makes that the root.
    pub fn then(mut self, ty: Ty, kind: impl FnOnce(Reg) -> Kind) -> Self {
        self.root = self.expr.push(ty, kind(self.root));
        self
    }

    /// Inlines another term, and returns its root.
    pub fn include(&mut self, other: &Self) -> Reg {
        self.expr.append(&other.expr, |_| None)[other.root.index()]
    }

    /// The memory that it reads, if that is all that it does.
    pub fn as_load(&self) -> Option<&Access> {
        match &self.expr.instrs[..] {
            [Instr { kind: Kind::Load(access), .. }] => Some(access),
            _ => None,
        }
    }
}
