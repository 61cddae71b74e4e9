//! The seam between a step and its kernel: which implementation runs it, which epilogues that accepts, and what it needs.

use crate::{
    Attention, AttentionKernel, AttentionPass, Gemm, GpuLimits, Instr, Int8Path, KernelKind, Kind, Multiplier,
    ROW_GROUP, ScoreTile, Step, Store, Tile, Ty, hopper,
};

/// A family of kernels. The scheduler chooses among them by sizes, dtypes and capabilities alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Implementation {
    /// The CPU back end's.
    Cpu,
    /// SPIR-V, in which each thread does its own arithmetic.
    Simt,
    /// SPIR-V on tensor cores.
    CooperativeMatrices,
    /// PTX; see [`hopper`].
    Hopper,
}

impl Implementation {
    /// Whether one of its kernels can end with this fused expression.
    pub fn accepts_epilogue(self, body: &[Instr], stores: &[Store]) -> bool {
        self != Self::Hopper
            || body.iter().all(|instr| hopper::fuses(body, instr))
                && stores.iter().all(|store| hopper::moves(store.to.dtype))
    }
}

/// The longest sum that one thread of a kernel adds up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LongestSum {
    /// Its terms.
    pub terms: usize,
    /// The most terms for which the thread's loops surely stay within 65,535 turns in all.
    pub within_loop_limit: usize,
}

impl KernelKind {
    /// What runs it, on a GPU or else on the CPU.
    pub fn implementation(&self, gpu: Option<&GpuLimits>) -> Implementation {
        match self {
            _ if gpu.is_none() => Implementation::Cpu,
            Self::Gemm(Gemm { tile: Some(Tile { multiplier, .. }), .. }) => match multiplier {
                Multiplier::Fma => Implementation::Simt,
                Multiplier::Matrices(_) => Implementation::CooperativeMatrices,
                Multiplier::Wgmma => Implementation::Hopper,
            },
            Self::Int8Product(product) if product.path == Int8Path::Matrices => Implementation::CooperativeMatrices,
            Self::Attention(attention) => match attention.kernel {
                AttentionKernel::Matrices(..) => Implementation::CooperativeMatrices,
                AttentionKernel::Wgmma(_) => Implementation::Hopper,
                _ => Implementation::Simt,
            },
            _ => Implementation::Simt,
        }
    }

    /// Whether its kernel over these axes can make the [`Kind::ColumnSum`]s of a body.
    pub fn sums_columns(&self, axes: &[usize], body: &[Instr], gpu: &GpuLimits) -> bool {
        const MOST_SUMS: usize = 3;
        let suits_core = match self {
            // A workgroup takes one group of rows, with up to 32 invocations for each.
            Self::Rows(rows) => {
                rows.chunk >= axes[1]
                    && rows.lanes <= 128
                    && ROW_GROUP * 32 <= gpu.workgroup_invocations
                    && column_sum_bytes(body) <= gpu.shared_bytes
            }
            Self::Gemm(product) => {
                let is_phased = product.conv.is_some_and(|conv| conv.phases().is_some());
                self.implementation(Some(gpu)) == Implementation::Hopper && axes[0] == 1 && !is_phased
            }
            _ => false,
        };
        suits_core && axes[axes.len() - 2].is_multiple_of(ROW_GROUP) && column_sums(body) <= MOST_SUMS
    }
}

fn column_sums(body: &[Instr]) -> usize {
    body.iter().filter(|instr| matches!(instr.kind, Kind::ColumnSum(_))).count()
}

/// The size of one value of each type that a body reduces along rows.
fn reduced_bytes(body: &[Instr]) -> usize {
    let reduces = |ty: Ty| body.iter().any(|instr| instr.ty == ty && matches!(instr.kind, Kind::Reduce(..)));
    [(Ty::F32, 4), (Ty::I32, 4), (Ty::I64, 8)].into_iter().filter(|&(ty, _)| reduces(ty)).map(|(_, size)| size).sum()
}

/// The shared memory of a row kernel that sums columns: a vector for each invocation, and padded ones for each sum.
fn column_sum_bytes(body: &[Instr]) -> usize {
    ROW_GROUP * 4 * (32 * reduced_bytes(body) + 40 * size_of::<f32>() * column_sums(body))
}

impl Step {
    /// The most that a workgroup takes of [`GpuLimits::shared_bytes`], apart from what a user's code declares. A PTX
    /// kernel takes none of that: it asks for up to [`hopper::SHARED_BYTES`] as it is launched.
    pub fn shared_bytes(&self, gpu: &GpuLimits) -> usize {
        /// The values of one type that a workgroup exchanges at once: 256 vectors, or one for each of 1,024 invocations.
        const EXCHANGED: usize = 1024;
        match &self.core {
            KernelKind::Gemm(product) => product.tile.map_or(0, |tile| tile.shared_bytes()),
            KernelKind::Int8Product(product) => product.tile.map_or(256 * size_of::<i32>(), |tile| tile.shared_bytes),
            KernelKind::Attention(attention) => attention.shared_bytes(),
            KernelKind::Rows(_) if self.column_sums() > 0 => column_sum_bytes(&self.body),
            KernelKind::Rows(_) => reduced_bytes(&self.body) * EXCHANGED,
            KernelKind::Scan { .. } => 256 * size_of::<i64>(),
            KernelKind::Sort { halves: None, .. } => gpu.sort_run() * (size_of::<i64>() + size_of::<i32>()),
            _ => 0,
        }
    }

    /// The number of its [`Kind::ColumnSum`]s.
    pub fn column_sums(&self) -> usize {
        column_sums(&self.body)
    }

    /// That of a SPIR-V kernel whose loops grow with its sizes.
    pub fn longest_sum(&self) -> Option<LongestSum> {
        // A turn takes in at least one term of a product, and four of a scatter. The margin is for the other loops.
        let (terms, within_loop_limit) = match &self.core {
            KernelKind::Gemm(product) => (product.chunk, 56_000),
            // Operands that cannot be read by whole words take a turn for each byte of each of a few lines.
            KernelKind::Int8Product(product) => {
                (product.k, if product.a.is_vector(2, 4) && product.b.is_vector(1, 4) { 250_000 } else { 14_000 })
            }
            KernelKind::Attention(attention) => attention_sum(attention)?,
            KernelKind::Scatter { index, .. } => (index.axes[0].count(), 250_000),
            _ => return None,
        };
        Some(LongestSum { terms, within_loop_limit })
    }
}

/// The keys or queries that a workgroup sweeps over, and the most that its loops allow.
fn attention_sum(attention: &Attention) -> Option<(usize, usize)> {
    let sizes = attention.sizes;
    let all = if attention.pass == AttentionPass::KeyValueGrad { sizes.group * sizes.queries } else { sizes.keys };
    let chunks = sizes.widest().div_ceil(ScoreTile::DEPTH);
    // Four elements that are no vector are loaded in a loop of their own.
    let gradient = attention.backward.iter().map(|back| &back.gradient);
    let mut operands = [&attention.query, &attention.key, &attention.value].into_iter().chain(gradient);
    let load = if operands.all(|operand| operand.is_vector(2, 4)) { 1 } else { 6 };
    let (terms, per_round, turns) = match attention.kernel {
        AttentionKernel::Tiles(ScoreTile { own, other }) => {
            let dots = chunks * ((own + other) / 16 * load + 12);
            let sums = chunks.min(4) * (other / 16 * load + other / 4 + 3);
            (all, other, if attention.pass == AttentionPass::Forward { 1 } else { 2 } * (dots + sums + 3))
        }
        AttentionKernel::Matrices(tile, ..) => (all, tile.other, 16 * chunks * (load - 1) + 21),
        AttentionKernel::Decode { invocations, chunk } => (chunk, invocations, (16 * chunks + 32) * load + 44),
        AttentionKernel::Blocked | AttentionKernel::Wgmma(_) => return None,
    };
    Some((terms, 56_000 / turns * per_round))
}
