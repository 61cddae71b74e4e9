//! The kinds of kernel, with every fact about each: its operands, name, work, shared memory and implementation.

use smallvec::{SmallVec, smallvec};
use tefra_graph::{Reduction, SlidingWindow};

use crate::{
    Access, Attention, AttentionKernel, ConvShape, Gemm, GpuLimits, Implementation, Instr, Int8Path, Kind, Loop,
    MmaKind, ROW_GROUP, Step, Tile, Ty,
};

/// Reductions along rows, any number of them, each of which may use those before it: a sum, a softmax, a norm.
///
/// The order of a reduction follows from the row's length, `chunk` and `partials`, and from nothing else. Within a
/// chunk, partial accumulator `p` starts from the identity and takes elements `p`, `p + partials`, ... in turn. Then,
/// for `d = partials / 2` down to 1, each `p < d` is combined with `p + d`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RowReduction {
    /// The number of interleaved partial accumulators: a power of two.
    pub partials: usize,
    /// The length of the chunks into which a row is cut, each reduced on its own; the last may be shorter. With more
    /// than one chunk, the step has one reduction, which it stores per row, and nothing else.
    pub chunk: usize,
    /// Whether neighbours in memory are mostly in neighbouring rows, not in one row. It affects only speed.
    pub across: bool,
}

/// The operands of max pooling and its gradient: floats, dense with channels last, each with one axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Pooling {
    /// `[images, h, w, channels]`: the tensor whose largest elements choose.
    pub x: Access,
    /// Forward, the values to take, shaped like `x` and often equal to it. Backward, the gradient of the output.
    pub values: Access,
    /// The geometry. An output whose taps all miss the image is negative infinity, and passes no gradient.
    pub sliding: SlidingWindow,
    /// `[h, w]`.
    pub input: [usize; 2],
    /// `[oh, ow]`.
    pub output: [usize; 2],
}

/// A convolution with one channel in each group. Its operands are floats, dense with channels last, each with one axis.
/// Each result is one chain of fused multiply-adds, over the taps, or for the weight's gradient over ascending pixels.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Depthwise {
    /// What the kernel slides over: `x`, or for the input's gradient that of `y`.
    pub image: Access,
    /// The weight as `[taps, channels]`, or for its gradient that of `y`.
    pub factors: Access,
    /// The pass and the sizes.
    pub shape: ConvShape,
    /// The terms of each partition of a sum. Only the weight's gradient has several, which a later step adds up.
    pub chunk: usize,
}

/// What a step computes before its fused expression. Each variant gives the step's axes. No kernel reads what its step
/// writes, except through that expression.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum KernelKind {
    /// `[count]`. Nothing but the fused expression.
    Elementwise,
    /// `[rows, length]`. The fused expression, which may reduce along rows.
    Reduce(RowReduction),
    /// `[splits * batch, m, n]`.
    Gemm(Gemm),
    /// `[pixels, channels]`, or for the weight's gradient `[partitions * taps, channels]`.
    Depthwise(Depthwise),
    /// The sizes for its label. It has no epilogue: its stores are the whole of the buffers that its body writes.
    Loop(Box<Loop>),
    /// `[batch, m, n]`: `I32`, or with scales `F32`.
    Int8Gemm(crate::Int8Gemm),
    /// Those of its first result. It has several, and no epilogue: see [`crate::AttentionPass`].
    Attention(Box<Attention>),
    /// `[images * oh * ow, channels]`, as [`tefra_graph::Op::MaxPool`].
    MaxPool(Pooling),
    /// `[images * h * w, channels]`. The outputs that chose an input are added in row-major order.
    MaxPoolGrad(Pooling),
    /// `[rows, length]`: an inclusive scan that restarts every `chunk` elements, in an order that follows from the sizes.
    Scan {
        /// How elements combine.
        op: Reduction,
        /// Axes `[rows, length]`.
        source: Access,
        /// Axes `[rows, length]`: set for a [`tefra_graph::Op::LinearScan`]. On the CPU, its chunk is the whole row.
        factors: Option<Access>,
        /// The length of a chunk.
        chunk: usize,
        /// Axes `[rows, chunks]`: the scan of the chunks' totals. Chunk `p > 0` goes on from element `p - 1`.
        carry: Option<Access>,
    },
    /// `[rows, length]`: the `I32` indices, counted from the row's start, that sort each `run` elements of a row, as
    /// [`tefra_graph::Op::Argsort`].
    Sort {
        /// Axes `[rows, length]`, in any dtype.
        keys: Access,
        /// Whether the largest comes first.
        descending: bool,
        /// The length of the sorted runs.
        run: usize,
        /// Axes `[rows, length]`: such indices for runs half as long, which then only need merging. On a GPU it is
        /// absent only for runs of at most [`crate::GpuLimits::sort_run`]; on the CPU, a run is the whole row.
        halves: Option<Access>,
        /// Set if only this position of each row is read, so that the others need not be in order.
        only: Option<usize>,
    },
    /// `[count]`. It has no epilogue.
    Routine(crate::Routine),
    /// `[count]`, as [`tefra_graph::Op::Custom`]. It has no epilogue: the user's code makes the step's one store.
    Custom {
        /// The call.
        kernel: std::sync::Arc<tefra_graph::CustomKernel>,
        /// Each operand that has elements, dense, with one axis.
        inputs: Vec<Option<Access>>,
        /// The dtype and shape of each operand, and then of the result.
        tensors: Vec<(tefra_graph::DType, tefra_graph::Shape)>,
        /// The scalar whose low word is the tag of its faults.
        tag: tefra_graph::Slot,
    },
    /// `[n, k]`, as [`tefra_graph::Op::Scatter`].
    Scatter {
        /// How rows combine, starting from the identity.
        op: Reduction,
        /// Axis `[m]`, `i32`: each source row's destination, or -1 for none.
        index: Access,
        /// Axis `[m]`, `i32`: the stable ascending argsort of `index`.
        order: Access,
        /// Axes `[m, k]`.
        source: Access,
        /// Only on a GPU, so that many sources of one row combine as a tree. Level `l` has axes `[blocks, k]`, and the
        /// result of each aligned block of [`SCATTER_FAN_IN`]`^(l + 1)` sorted sources that share their destination.
        levels: Vec<Access>,
        /// Whether the step makes the next such level, in place of the rows.
        makes_level: bool,
    },
}

/// The blocks of one level of a scatter's tree that make a block of the next.
pub const SCATTER_FAN_IN: usize = 32;

/// The longest sum that one thread of a kernel adds up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LongestSum {
    /// Its terms.
    pub terms: usize,
    /// The most terms for which the thread's loops surely stay within 65,535 iterations in all.
    pub within_loop_limit: usize,
}

impl KernelKind {
    /// The memory that it reads.
    pub fn accesses(&self) -> SmallVec<[&Access; 4]> {
        match self {
            Self::Elementwise | Self::Reduce(_) => SmallVec::new(),
            Self::Gemm(gemm) => smallvec![&gemm.a, &gemm.b],
            Self::Depthwise(conv) => smallvec![&conv.image, &conv.factors],
            Self::Loop(repeated) => repeated.inputs.iter().collect(),
            Self::Int8Gemm(gemm) => gemm.accesses().into(),
            Self::Attention(attention) => attention.accesses().into(),
            Self::MaxPool(pool) | Self::MaxPoolGrad(pool) => smallvec![&pool.x, &pool.values],
            Self::Scan { source, factors, carry, .. } => std::iter::once(source).chain(factors).chain(carry).collect(),
            Self::Sort { keys, halves, .. } => std::iter::once(keys).chain(halves).collect(),
            Self::Routine(routine) => routine.inputs.iter().collect(),
            Self::Custom { inputs, .. } => inputs.iter().flatten().collect(),
            Self::Scatter { index, order, source, levels, .. } => {
                [index, order, source].into_iter().chain(levels).collect()
            }
        }
    }

    /// What runs it, on a GPU or else on the CPU.
    pub fn implementation(&self, gpu: Option<&GpuLimits>) -> Implementation {
        match self {
            _ if gpu.is_none() => Implementation::Cpu,
            Self::Gemm(Gemm { tile: Some(Tile { mma, .. }), .. }) => match mma {
                MmaKind::Fma { .. } => Implementation::Simt,
                MmaKind::Matrices(_) => Implementation::CooperativeMatrices,
                MmaKind::Wgmma => Implementation::Hopper,
            },
            Self::Int8Gemm(gemm) if gemm.path == Int8Path::Matrices => Implementation::CooperativeMatrices,
            Self::Attention(attention) => match attention.kernel {
                AttentionKernel::Matrices(..) => Implementation::CooperativeMatrices,
                AttentionKernel::Wgmma(_) => Implementation::Hopper,
                _ => Implementation::Simt,
            },
            _ => Implementation::Simt,
        }
    }

    /// Whether its kernel over these axes can make the [`Kind::ColumnSum`]s of an expression.
    pub fn sums_columns(&self, axes: &[usize], expr: &[Instr], gpu: &GpuLimits) -> bool {
        const MAX_SUMS: usize = 3;
        let suits_kernel = match self {
            // A workgroup takes one group of rows, with up to 32 threads for each.
            Self::Reduce(rows) => {
                rows.chunk >= axes[1]
                    && rows.partials <= 128
                    && ROW_GROUP * 32 <= gpu.workgroup_invocations
                    && column_sum_bytes(expr) <= gpu.shared_bytes
            }
            Self::Gemm(gemm) => {
                let is_phased = gemm.conv.is_some_and(|conv| conv.phases().is_some());
                self.implementation(Some(gpu)) == Implementation::Hopper && axes[0] == 1 && !is_phased
            }
            _ => false,
        };
        suits_kernel && axes[axes.len() - 2].is_multiple_of(ROW_GROUP) && column_sums(expr) <= MAX_SUMS
    }
}

fn column_sums(expr: &[Instr]) -> usize {
    expr.iter().filter(|instr| matches!(instr.kind, Kind::ColumnSum(_))).count()
}

/// The size of one value of each type that an expression reduces along rows.
fn reduced_bytes(expr: &[Instr]) -> usize {
    let reduces = |ty: Ty| expr.iter().any(|instr| instr.ty == ty && matches!(instr.kind, Kind::Reduce(..)));
    [(Ty::F32, 4), (Ty::I32, 4), (Ty::I64, 8)].into_iter().filter(|&(ty, _)| reduces(ty)).map(|(_, size)| size).sum()
}

/// The shared memory of a row kernel that sums columns: a vector for each thread, and padded ones for each sum.
fn column_sum_bytes(expr: &[Instr]) -> usize {
    ROW_GROUP * 4 * (32 * reduced_bytes(expr) + 40 * size_of::<f32>() * column_sums(expr))
}

impl Step {
    /// The kind of kernel, for reports.
    pub fn kernel_name(&self) -> &'static str {
        match &self.kind {
            KernelKind::Elementwise => "map",
            KernelKind::Reduce(_) => "rows",
            KernelKind::Gemm(Gemm { conv: Some(shape), .. }) | KernelKind::Depthwise(Depthwise { shape, .. }) => {
                shape.conv.pass.name()
            }
            KernelKind::Loop(_) => "loop",
            KernelKind::Gemm(_) => "matmul",
            KernelKind::Int8Gemm(_) => "matmul_int8",
            KernelKind::Attention(attention) => attention.name(),
            KernelKind::MaxPool(_) => "max_pool",
            KernelKind::MaxPoolGrad(_) => "max_pool_grad",
            KernelKind::Scan { .. } => "scan",
            KernelKind::Sort { .. } => "sort",
            KernelKind::Routine(routine) => routine.name(),
            KernelKind::Custom { .. } => "custom",
            KernelKind::Scatter { .. } => "scatter",
        }
    }

    /// For the decision log: what a kernel with no tile to choose does, instead of what, and why.
    pub fn rationale(&self) -> (String, &'static str, &'static str) {
        match &self.kind {
            KernelKind::Elementwise => {
                ("an element-wise kernel".into(), "a tiled one", "each result needs only its own position")
            }
            KernelKind::MaxPool(_) | KernelKind::MaxPoolGrad(_) => {
                let chosen = format!("{} over whole pixels", self.kernel_name());
                (chosen, "storing the argmax", "finding it again reads no more")
            }
            KernelKind::Scan { chunk, .. } => {
                (format!("a scan in chunks of {chunk}"), "other chunks", "they run in parallel")
            }
            KernelKind::Routine(routine) => routine.rationale(),
            KernelKind::Sort { only: Some(_), .. } => ("a selection".into(), "a sort", "only one position is read"),
            KernelKind::Sort { run, halves: None, .. } => {
                (format!("sort runs of {run}"), "longer runs", "a run must fit one worker")
            }
            KernelKind::Sort { run, .. } => {
                (format!("merge into runs of {run}"), "sorting anew", "their halves are sorted")
            }
            KernelKind::Custom { kernel, .. } => {
                let chosen = format!("a custom kernel in {} workgroups of {}", kernel.workgroups, kernel.invocations);
                (chosen, "a built-in one", "the script supplied it")
            }
            KernelKind::Depthwise(_) => {
                (format!("a depthwise {}", self.kernel_name()), "a GEMM for each channel", "that would have one column")
            }
            KernelKind::Loop(repeated) => {
                let chosen = format!("{} turns of a GEMM and a fused cell", repeated.count);
                (chosen, "steps of their own for each time", "the same two kernels then serve every length")
            }
            KernelKind::Scatter { makes_level: true, .. } => {
                ("a level of a scatter's tree".into(), "one thread for each result", "many sources may go to one row")
            }
            KernelKind::Scatter { .. } => {
                ("a scatter through sorted indices".into(), "atomic updates", "their order would vary from run to run")
            }
            _ => (self.kernel_name().into(), "a composition", "it has a kernel of its own"),
        }
    }

    /// The arithmetic operations of the kernel, without those of its fused expression.
    pub fn kernel_flops(&self) -> u64 {
        let count = self.axes.iter().product::<usize>() as u64;
        match &self.kind {
            KernelKind::Elementwise | KernelKind::Reduce(_) => 0,
            KernelKind::Gemm(gemm) => {
                // A strided convolution's gradient skips the taps that fall between its outputs.
                let strides = gemm.conv.and_then(|conv| conv.phases()).map_or(1, |[phases, ..]| phases);
                (2 * gemm.batch * self.axes[1] * self.axes[2]) as u64 * gemm.k as u64 / strides as u64
            }
            KernelKind::MaxPool(pool) | KernelKind::MaxPoolGrad(pool) => {
                count * pool.sliding.kernel.iter().map(|&size| u64::from(size)).product::<u64>()
            }
            KernelKind::Depthwise(Depthwise { shape, .. }) => {
                shape.gemm_sizes().iter().fold(2 * u64::from(shape.conv.groups), |flops, &size| flops * size as u64)
            }
            KernelKind::Loop(repeated) => {
                repeated.count as u64 * repeated.body.iter().map(Self::kernel_flops).sum::<u64>()
            }
            KernelKind::Int8Gemm(gemm) => 2 * count * gemm.k as u64,
            KernelKind::Attention(attention) => attention.flops(),
            KernelKind::Custom { kernel, .. } => kernel.flops,
            KernelKind::Routine(routine) => routine.flops(self.axes[0]),
            KernelKind::Scan { .. } | KernelKind::Sort { only: Some(_), .. } => count,
            KernelKind::Sort { run, .. } => count * u64::from(run.ilog2()),
            KernelKind::Scatter { source, .. } => source.axes.iter().map(|strides| strides.count() as u64).product(),
        }
    }

    /// The most that a workgroup takes of [`GpuLimits::shared_bytes`], apart from what a user's code declares. A PTX
    /// kernel takes none of that: it asks for up to [`crate::hopper::SHARED_BYTES`] as it is launched.
    pub fn shared_bytes(&self, gpu: &GpuLimits) -> usize {
        /// The values of one type that a workgroup exchanges at once: 256 vectors, or one for each of 1,024 threads.
        const EXCHANGED: usize = 1024;
        match &self.kind {
            KernelKind::Gemm(gemm) => gemm.tile.map_or(0, |tile| tile.shared_bytes()),
            KernelKind::Int8Gemm(gemm) => gemm.tile.map_or(256 * size_of::<i32>(), |tile| tile.shared_bytes),
            KernelKind::Attention(attention) => attention.shared_bytes(),
            KernelKind::Loop(repeated) => repeated.body.iter().map(|step| step.shared_bytes(gpu)).max().unwrap_or(0),
            KernelKind::Reduce(_) if self.column_sums() > 0 => column_sum_bytes(&self.expr),
            KernelKind::Reduce(_) => reduced_bytes(&self.expr) * EXCHANGED,
            KernelKind::Routine(crate::Routine { kind: crate::RoutineKind::Lu { .. }, .. }) => 2 * size_of::<u32>(),
            KernelKind::Scan { .. } => 256 * size_of::<i64>(),
            KernelKind::Sort { halves: None, .. } => gpu.sort_run() * (size_of::<i64>() + size_of::<i32>()),
            _ => 0,
        }
    }

    /// The number of its [`Kind::ColumnSum`]s.
    pub fn column_sums(&self) -> usize {
        column_sums(&self.expr)
    }

    /// The longest sum of a SPIR-V kernel whose loops grow with its sizes.
    pub fn longest_sum(&self) -> Option<LongestSum> {
        // An iteration adds at least one term. The margin is for the other loops.
        let (terms, within_loop_limit) = match &self.kind {
            KernelKind::Gemm(gemm) => (gemm.chunk, 56_000),
            // Operands that cannot be read by whole words take an iteration for each byte of each of a few rows.
            KernelKind::Int8Gemm(gemm) => {
                (gemm.k, if gemm.a.is_vector(2, 4) && gemm.b.is_vector(1, 4) { 250_000 } else { 14_000 })
            }
            KernelKind::Attention(attention) => attention.longest_sum()?,
            KernelKind::Depthwise(conv) => (conv.chunk, 14_000),
            KernelKind::Routine(routine) => return routine.longest_sum(),
            _ => return None,
        };
        Some(LongestSum { terms, within_loop_limit })
    }
}
