//! The primitives that run as routines: FFTs, CTC's lattice, eliminations and sparse matmuls.

use tefra_graph::{DType, Node, NodeId, Op};
use tefra_plan::{Access, Fft, FftStage, KernelKind, Kind, Routine, RoutineKind, Ty};

use super::Lowering;
use crate::expr::Term;
use crate::layout::contiguous;

impl Lowering<'_> {
    /// A node in row-major memory, as one axis.
    pub(super) fn routine_operand(&mut self, id: NodeId) -> Access {
        self.materialize_as(id, contiguous(self.node(id).count()), "a routine reads it from memory, in row-major order")
    }

    /// Adds a routine, and returns its result of `count` elements.
    pub(super) fn call(&mut self, id: NodeId, routine: Routine, dtype: DType, count: usize) -> Access {
        let (to, output) = (self.allocate(id, dtype, contiguous(count)), Term::leaf(dtype.into(), Kind::KernelOutput));
        self.add_kernel(id, KernelKind::Routine(routine), vec![count], output, to.clone());
        to
    }

    pub(super) fn routine(&mut self, id: NodeId, node: &Node) -> Term {
        let operand = |number: usize| self.node(node.inputs[number]);
        if (0..node.inputs.len()).any(|number| operand(number).count() == 0) {
            return self.constant(Ty::F32, 0);
        }
        let kind = match (&node.op, &node.shape[..]) {
            (Op::Rfft, &[rows, ..]) => RoutineKind::Fft(Fft { rows, length: operand(0).shape[1], inverse: false }),
            (Op::Irfft, &[rows, length]) => RoutineKind::Fft(Fft { rows, length, inverse: true }),
            (Op::CtcLattice, &[times, batch, states]) => RoutineKind::CtcLattice { times, batch, states },
            (&Op::Lu { pivots }, &[batch, rows, _]) => {
                RoutineKind::Lu { batch, rows, columns: operand(0).shape[2], pivots }
            }
            (&Op::SolveTriangular { upper, unit }, &[batch, size, columns]) => {
                RoutineKind::SolveTriangular { batch, size, columns, upper, unit }
            }
            (Op::SparseMatmul, &[rows, width]) => {
                let (dense_rows, index) = (operand(0).shape[0], operand(1));
                let taps = (index.shape.len() == 2).then(|| index.shape[0]);
                RoutineKind::SparseMatmul { rows, dense_rows, width, entries: index.count(), taps }
            }
            _ => unreachable!("{} is no routine", node.op.name()),
        };
        let mut inputs: Vec<_> = node.inputs.iter().map(|&operand| self.routine_operand(operand)).collect();
        Term::load(match kind {
            RoutineKind::Fft(fft) if self.capabilities.gpu.is_some() => self.fft_in_stages(id, fft, inputs.remove(0)),
            _ => self.call(id, Routine { kind, inputs }, DType::F32, node.count()),
        })
    }

    /// Each stage is a dispatch, as Vulkan has no barrier between workgroups.
    fn fft_in_stages(&mut self, id: NodeId, fft: Fft, operand: Access) -> Access {
        let padded = Fft::padded(fft.length);
        let passes = |rows: usize| {
            Fft::radices(padded, &[8, 7, 6, 5, 4, 3, 2]).scan(1, move |done, radix| {
                Some((FftStage::Pass { rows, radix, done: std::mem::replace(done, *done * radix) }, 2 * rows * padded))
            })
        };
        let is_bluestein = padded != fft.length;
        let loaded = fft.rows + usize::from(is_bluestein);
        let mut stages = Vec::from_iter([(FftStage::Load, 2 * loaded * padded)].into_iter().chain(passes(loaded)));
        if is_bluestein {
            stages.push((FftStage::Convolve, 2 * fft.rows * padded));
            stages.extend(passes(fft.rows));
        }
        stages.push((FftStage::Store, self.node(id).count()));
        stages.into_iter().fold(operand, |from, (stage, count)| {
            self.call(id, Routine { kind: RoutineKind::FftStage(fft, stage), inputs: vec![from] }, DType::F32, count)
        })
    }
}
