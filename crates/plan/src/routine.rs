//! Routines: kernels that read dense operands and write one dense result, with nothing fused into them.

use tefra_graph::Reduction;

use crate::{Access, LongestSum};

/// The threads of a workgroup that shares one matrix or one lattice: as many as every Vulkan device allows.
pub const ROUTINE_THREADS: usize = 128;

/// The entries of a sparse row that a GPU thread takes in one turn of its loop.
pub const SPARSE_UNROLL: usize = 8;

/// A call of a routine. Unlike other kernels, it may read back what it has written.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Routine {
    /// What it computes, and the sizes.
    pub kind: RoutineKind,
    /// The operands, in the order of the primitive's. Each is row-major, with one axis.
    pub inputs: Vec<Access>,
}

/// The routines, with their sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum RoutineKind {
    /// Only on the CPU: a whole [`tefra_graph::Op::Rfft`] or [`tefra_graph::Op::Irfft`].
    Fft(Fft),
    /// Only on a GPU: one stage of those.
    FftStage(Fft, FftStage),
    /// [`tefra_graph::Op::CtcLattice`].
    CtcLattice { times: usize, batch: usize, states: usize },
    /// [`tefra_graph::Op::Lu`].
    Lu { batch: usize, rows: usize, columns: usize, pivots: bool },
    /// [`tefra_graph::Op::SolveTriangular`].
    SolveTriangular { batch: usize, size: usize, columns: usize, upper: bool, unit: bool },
    /// [`tefra_graph::Op::SparseMatmul`], giving `[rows, width]`. Without offsets, each row has `taps` entries.
    SparseMatmul { rows: usize, dense_rows: usize, width: usize, entries: usize, taps: Option<usize> },
    /// Only on the CPU: [`tefra_graph::Op::Scatter`] in one pass over its sources, whose indices have been checked.
    Scatter { op: Reduction, width: usize },
}

/// The sizes of real FFTs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fft {
    /// The number of transforms.
    pub rows: usize,
    /// The length of each real signal.
    pub length: usize,
    /// Whether the signals are the result.
    pub inverse: bool,
}

/// A stage of FFTs on a GPU. Between stages, each row is [`Fft::padded`] complex numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FftStage {
    /// Makes complex rows of the operand. For Bluestein's algorithm, one more row holds the filter.
    Load,
    /// A pass of Stockham's algorithm over `rows` rows, which joins `radix` transforms of the length `done`.
    #[allow(missing_docs)]
    Pass { rows: usize, radix: usize, done: usize },
    /// Multiplies each row's spectrum by the filter's, and conjugates it, so that the next passes transform it back.
    Convolve,
    /// Makes the result of complex rows.
    Store,
}

impl Fft {
    /// The length of the complex transforms that give one of this length: itself if its prime factors are at most 7,
    /// and otherwise that of the convolution in Bluestein's algorithm.
    pub fn padded(length: usize) -> usize {
        let is_smooth = |&length: &usize| Self::radices(length, &[2, 3, 5, 7]).product::<usize>() == length;
        std::iter::once(length).chain(2 * length - 1..).find(is_smooth).expect("powers of two are smooth")
    }

    /// Factors of a length, each the first of `preferred` that divides what is left.
    pub fn radices(mut length: usize, preferred: &[usize]) -> impl Iterator<Item = usize> {
        std::iter::from_fn(move || {
            let radix = *preferred.iter().find(|&&radix| length.is_multiple_of(radix))?;
            length /= radix;
            Some(radix)
        })
    }

    /// The complex numbers in each half spectrum.
    pub fn bins(self) -> usize {
        self.length / 2 + 1
    }
}

impl Routine {
    /// Its name in reports.
    pub fn name(&self) -> &'static str {
        match self.kind {
            RoutineKind::Fft(fft) | RoutineKind::FftStage(fft, _) => ["rfft", "irfft"][usize::from(fft.inverse)],
            RoutineKind::CtcLattice { .. } => "ctc_lattice",
            RoutineKind::Lu { .. } => "lu",
            RoutineKind::SolveTriangular { .. } => "solve_triangular",
            RoutineKind::SparseMatmul { .. } => "spmm",
            RoutineKind::Scatter { .. } => "scatter",
        }
    }

    /// What it does, instead of what, and why.
    pub(crate) fn rationale(&self) -> (String, &'static str, &'static str) {
        let (chosen, instead_of, because) = match self.kind {
            RoutineKind::Fft(fft) | RoutineKind::FftStage(fft, _) if Fft::padded(fft.length) != fft.length => {
                ("Bluestein's FFT", "mixed radices", "the length has a prime factor above 7")
            }
            RoutineKind::Fft(_) | RoutineKind::FftStage(..) => {
                ("a mixed-radix FFT", "Bluestein's", "no prime factor of the length is above 7")
            }
            RoutineKind::CtcLattice { .. } => {
                ("all times of a lattice in one kernel", "a kernel for each time", "one worker has a whole sequence")
            }
            RoutineKind::Lu { .. } | RoutineKind::SolveTriangular { .. } => {
                ("an unblocked elimination", "GEMMs", "each of its steps needs the one before")
            }
            RoutineKind::SparseMatmul { .. } => {
                ("a sparse matmul", "a gather and a sum", "the gathered rows need never be stored")
            }
            RoutineKind::Scatter { .. } => {
                ("a scatter in one pass", "sorting its indices", "its rows are too narrow to repay that")
            }
        };
        (chosen.into(), instead_of, because)
    }

    /// Its arithmetic operations, given the elements of its result.
    pub(crate) fn flops(&self, count: usize) -> u64 {
        let factors = match self.kind {
            RoutineKind::Fft(Fft { rows, length, .. }) => {
                let padded = Fft::padded(length);
                [rows * padded, if padded == length { 3 } else { 5 }, padded.ilog2() as usize + 1]
            }
            RoutineKind::FftStage(_, FftStage::Pass { radix, .. }) => [count, radix, 12],
            RoutineKind::FftStage(..) => [count, 1, 4],
            RoutineKind::CtcLattice { .. } => [count, 1, 14],
            RoutineKind::Lu { batch, rows, columns, .. } => [batch * columns, columns, rows - columns / 3],
            RoutineKind::SolveTriangular { size, .. } => [count, size, 1],
            RoutineKind::SparseMatmul { width, entries, .. } => [entries, width, 2],
            RoutineKind::Scatter { .. } => [self.inputs[1].axes[0].count(), 1, 1],
        };
        factors.into_iter().fold(1, |flops: u64, factor| flops.saturating_mul(factor as u64))
    }

    /// A bound on the turns of a GPU thread's loops, if they grow with the sizes.
    pub(crate) fn longest_sum(&self) -> Option<LongestSum> {
        const TURNS: usize = 60_000;
        let shares = |count: usize| count.div_ceil(ROUTINE_THREADS);
        let (terms, within_loop_limit) = match self.kind {
            RoutineKind::CtcLattice { times, states, .. } => (times, TURNS / (shares(states) + 2)),
            RoutineKind::Lu { rows, columns, .. } => (shares(rows) * columns * (columns / 2 + 8), TURNS),
            RoutineKind::SolveTriangular { size, .. } => (size * (size / 2 + 2), TURNS),
            RoutineKind::SparseMatmul { entries, taps, .. } => (taps.unwrap_or(entries), TURNS * SPARSE_UNROLL),
            _ => return None,
        };
        Some(LongestSum { terms, within_loop_limit })
    }
}
