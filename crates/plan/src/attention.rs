//! The kernel of an attention step, after FlashAttention. [`tefra_graph::Attention`] says what is computed.
//!
//! Such a step has several results, of different shapes. So its fused expression is one [`crate::Kind::KernelOutput`]
//! for each result of its pass, in their order, and nothing else; each store has the axes of its result; and the step's
//! are those of the first.

use tefra_graph::Slot;

use crate::hopper::FlashTile;
use crate::{Access, GpuLimits, MatrixShape};

/// Which results a step has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AttentionPass {
    /// The output `[splits * heads, queries, value dim]`, then the row maxes and row sums, with one axis each.
    Forward,
    /// The gradient of the queries. Only on a GPU.
    QueryGrad,
    /// The gradients of the keys and of the values. Only on a GPU.
    KeyValueGrad,
    /// The gradients of the queries, the keys and the values. Only on the CPU.
    Grads,
}

/// The sizes of an attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AttentionSizes {
    /// The query heads, over the whole batch.
    pub heads: usize,
    /// How many consecutive query heads share one key and value head.
    pub group: usize,
    /// The queries of one head.
    pub queries: usize,
    /// The keys of one head.
    pub keys: usize,
    /// The length of a query and of a key.
    pub head_dim: usize,
    /// The length of a value.
    pub value_dim: usize,
}

impl AttentionSizes {
    /// The heads of the keys and values, over the whole batch.
    pub fn kv_heads(&self) -> usize {
        self.heads / self.group
    }

    /// The greater of the two head dims.
    pub fn max_head_dim(&self) -> usize {
        self.head_dim.max(self.value_dim)
    }

    /// The heads that have results in a pass, and the rows of each. These rows stay resident in a workgroup.
    pub fn resident_rows(&self, pass: AttentionPass) -> [usize; 2] {
        match pass {
            AttentionPass::KeyValueGrad => [self.kv_heads(), self.keys],
            _ => [self.heads, self.queries],
        }
    }

    /// The rows that are streamed past them.
    pub fn streamed_rows(&self, pass: AttentionPass) -> usize {
        if pass == AttentionPass::KeyValueGrad { self.group * self.queries } else { self.keys }
    }
}

/// The tile of scores that a workgroup holds. Its rows are those of the resident operand, whose results the workgroup
/// computes: keys in [`AttentionPass::KeyValueGrad`], and otherwise queries. The other operand is streamed past them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ScoreTile {
    /// The resident rows.
    pub m: usize,
    /// The streamed rows in one block, which are the tile's columns.
    pub n: usize,
}

impl ScoreTile {
    /// The size of a workgroup without tensor cores.
    pub const THREADS: usize = 128;
    /// The columns of an operand that such a workgroup has in shared memory at once.
    pub const DEPTH: usize = 32;
    /// The most result columns that a workgroup accumulates. Without tensor cores, a wider result takes several.
    pub const MAX_SLICE: usize = 128;

    /// The most shared memory that it takes: both operands, the weights, and the row statistics.
    fn shared_bytes(&self) -> usize {
        let floats = (self.m + self.n) * (Self::DEPTH + 4) + self.m * (self.n + 4 + 8) + 4 * self.n;
        floats * size_of::<f32>()
    }

    /// The same on cooperative matrices: both streamed operands, the scores in `f32`, and the weights.
    fn matrix_shared_bytes(&self, shape: MatrixShape, sizes: &AttentionSizes) -> usize {
        let padded = [sizes.head_dim, sizes.value_dim].map(|head_dim| head_dim.next_multiple_of(shape.n.max(shape.k)));
        let streamed = self.n * ((padded[0] + 8 + padded[1] + 8) * 2 + 16);
        streamed + self.m * ((self.n + 4) * 4 + (self.n + 8) * 2)
    }

    /// Whether a device can run it without tensor cores.
    pub fn fits(&self, limits: &GpuLimits) -> bool {
        self.shared_bytes() <= limits.shared_bytes
    }

    /// Whether a device can run it on matrices of a shape, with one subgroup for each `shape.m` of its resident rows.
    pub fn fits_matrices(&self, limits: &GpuLimits, shape: MatrixShape, sizes: &AttentionSizes) -> bool {
        let Some(subgroup) = limits.subgroup_width else { return false };
        let (row_threads, unit) = (Self::row_threads(subgroup, shape), shape.n.max(shape.k));
        [shape.m, shape.n, shape.k].iter().all(|size| size.is_power_of_two() && *size >= 8)
            && self.m.is_multiple_of(shape.m)
            && self.n.is_multiple_of(unit.max(8 * row_threads))
            && shape.n.is_multiple_of(4 * row_threads)
            && sizes.max_head_dim() <= Self::MAX_SLICE
            && self.m / shape.m * subgroup <= limits.workgroup_invocations
            && self.matrix_shared_bytes(shape, sizes) <= limits.shared_bytes
    }

    /// On cooperative matrices, the threads that share a row of scores.
    pub fn row_threads(subgroup: usize, shape: MatrixShape) -> usize {
        (subgroup / shape.m).max(2)
    }
}

/// Where a kernel on cooperative matrices computes the softmax.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SoftmaxLayout {
    /// In each thread's registers, which the scores reach and leave through shared memory.
    PerThread,
    /// In the matrices, which needs [`GpuLimits::matrix_elements`].
    InMatrices,
}

impl SoftmaxLayout {
    /// The faster of those that a device has.
    pub fn best(limits: &GpuLimits, shape: MatrixShape) -> Self {
        if limits.matrix_elements && shape.n == shape.k { Self::InMatrices } else { Self::PerThread }
    }
}

/// The kernel and its tiling. They set the order of sums, so they follow from sizes, dtype and capabilities alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AttentionKernel {
    /// On the CPU, which chooses its blocks itself.
    Blocked,
    /// In `f32` arithmetic.
    Tiles(ScoreTile),
    /// On cooperative matrices, for which weights and the gradients of scores are rounded to the operands' dtype.
    Matrices(ScoreTile, MatrixShape, SoftmaxLayout),
    /// In PTX, with the same roundings.
    Wgmma(FlashTile),
    /// Forward, for one query in each head.
    Decode {
        /// The size of a workgroup, and the keys in one block.
        threads: usize,
        /// The keys of each split, as in flash-decoding. A later step combines the splits.
        chunk: usize,
    },
}

/// A scalar operand of an attention.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ScalarOperand {
    /// One of [`crate::Launch::scalars`].
    Scalar(Slot),
    /// An `f32` or `i32` in memory, as one axis of length 1.
    Memory(Access),
}

/// Which weights are dropped.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct AttentionDropout {
    /// Dense `i32`: one for each query of each head, and then one for each key.
    pub seeds: Access,
    /// The `i32` that a product of seeds must reach.
    pub threshold: ScalarOperand,
    /// The `f32` scale of the weights that are kept.
    pub keep_scale: ScalarOperand,
}

/// What the gradients need beyond the forward pass's operands.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct AttentionBackward {
    /// Axes `[heads, queries, value dim]`: the gradient of the output.
    pub gradient: Access,
    /// Dense `f32`, one for each query of each head.
    pub row_maxes: Access,
    /// Likewise.
    pub row_sums: Access,
    /// Likewise: the dot products of the outputs with their gradients.
    pub deltas: Access,
}

/// One pass of an attention.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Attention {
    /// Which results it computes.
    pub pass: AttentionPass,
    /// How it runs.
    pub kernel: AttentionKernel,
    /// Its sizes.
    pub sizes: AttentionSizes,
    /// Axes `[heads, queries, head dim]`.
    pub query: Access,
    /// Axes `[kv heads, keys, head dim]`.
    pub key: Access,
    /// Axes `[kv heads, keys, value dim]`.
    pub value: Access,
    /// The `f32` factor on the scores.
    pub scale: ScalarOperand,
    /// As [`tefra_graph::Attention::causal`].
    pub causal: bool,
    /// The `i32` count of valid keys.
    pub valid: Option<ScalarOperand>,
    /// Set if weights are dropped.
    pub dropout: Option<AttentionDropout>,
    /// Axes `[heads, queries, keys]`, in bools or floats.
    pub mask: Option<Access>,
    /// Set in every pass but the forward one.
    pub backward: Option<AttentionBackward>,
}

impl Attention {
    /// The memory that it reads.
    pub fn accesses(&self) -> Vec<&Access> {
        let mut all = vec![&self.query, &self.key, &self.value];
        all.extend(self.mask.iter().chain(self.dropout.iter().map(|dropout| &dropout.seeds)));
        all.extend(
            self.backward.iter().flat_map(|back| [&back.gradient, &back.row_maxes, &back.row_sums, &back.deltas]),
        );
        let dropout = self.dropout.iter().flat_map(|dropout| [&dropout.threshold, &dropout.keep_scale]);
        all.extend([&self.scale].into_iter().chain(&self.valid).chain(dropout).filter_map(|setting| match setting {
            ScalarOperand::Scalar(_) => None,
            ScalarOperand::Memory(access) => Some(access),
        }));
        all
    }

    /// As [`crate::Step::shared_bytes`].
    pub fn shared_bytes(&self) -> usize {
        match self.kernel {
            AttentionKernel::Blocked | AttentionKernel::Wgmma(_) => 0,
            AttentionKernel::Tiles(tile) => tile.shared_bytes(),
            AttentionKernel::Matrices(tile, shape, _) => tile.matrix_shared_bytes(shape, &self.sizes),
            AttentionKernel::Decode { threads, .. } => (5 * threads + threads / 16) * size_of::<f32>(),
        }
    }

    /// The rows that a workgroup streams, and the most that the loop limit allows.
    pub(crate) fn longest_sum(&self) -> Option<(usize, usize)> {
        let (sizes, all) = (self.sizes, self.sizes.streamed_rows(self.pass));
        let chunks = sizes.max_head_dim().div_ceil(ScoreTile::DEPTH);
        // Four elements that are not one vector are loaded in a loop of their own.
        let gradient = self.backward.iter().map(|back| &back.gradient);
        let mut operands = [&self.query, &self.key, &self.value].into_iter().chain(gradient);
        let load = if operands.all(|operand| operand.is_vector(2, 4)) { 1 } else { 6 };
        let (terms, per_block, turns) = match self.kernel {
            AttentionKernel::Tiles(ScoreTile { m, n }) => {
                let dots = chunks * ((m + n) / 16 * load + 12);
                let sums = chunks.min(4) * (n / 16 * load + n / 4 + 3);
                (all, n, if self.pass == AttentionPass::Forward { 1 } else { 2 } * (dots + sums + 3))
            }
            AttentionKernel::Matrices(tile, ..) => (all, tile.n, 16 * chunks * (load - 1) + 21),
            AttentionKernel::Decode { threads, chunk } => (chunk, threads, (16 * chunks + 32) * load + 44),
            AttentionKernel::Blocked | AttentionKernel::Wgmma(_) => return None,
        };
        Some((terms, 56_000 / turns * per_block))
    }

    /// The kind of kernel, for reports.
    pub fn name(&self) -> &'static str {
        match self.pass {
            AttentionPass::Forward => "attention",
            AttentionPass::QueryGrad => "attention_query_grad",
            AttentionPass::KeyValueGrad => "attention_key_value_grad",
            AttentionPass::Grads => "attention_grad",
        }
    }

    /// The floating-point operations of its matmuls, over the scores that causality leaves if every key is valid.
    pub fn flops(&self) -> u64 {
        let AttentionSizes { heads, queries, keys, head_dim, value_dim, .. } = self.sizes;
        let (short, [queries, keys]) = (queries.min(keys) as u64, [queries, keys].map(|size| size as u64));
        let scores = match (self.causal, self.valid.is_some()) {
            (false, _) => queries * keys,
            (true, false) => short * queries - short * (short - 1) / 2,
            (true, true) => short * keys - short * (short - 1) / 2,
        };
        let depth = match self.pass {
            AttentionPass::Forward => head_dim + value_dim,
            AttentionPass::QueryGrad => 2 * head_dim + value_dim,
            AttentionPass::KeyValueGrad => 2 * head_dim + 2 * value_dim,
            AttentionPass::Grads => 3 * head_dim + 2 * value_dim,
        };
        scores.saturating_mul(heads as u64).saturating_mul(2 * depth as u64)
    }
}
