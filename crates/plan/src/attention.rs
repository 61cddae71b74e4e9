//! The core of an attention step. [`tefra_graph::Attention`] says what is computed.
//!
//! Such a step has several results, of different shapes. So its body is one [`crate::Kind::Core`] for each result of its
//! pass, in their order, and nothing else; each store has the axes of its result; and the step's are those of the first.

use tefra_graph::Slot;

use crate::hopper::FlashTile;
use crate::{Access, GpuLimits, MatrixShape};

/// Which results a step has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AttentionPass {
    /// The output `[parts * heads, queries, value width]`, then the peaks and the totals, which have one axis each.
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
    /// The heads of the queries, over the whole batch.
    pub heads: usize,
    /// How many consecutive ones share their keys and values.
    pub group: usize,
    /// The queries of one head.
    pub queries: usize,
    /// The keys of one head.
    pub keys: usize,
    /// The length of a query and of a key.
    pub width: usize,
    /// The length of a value.
    pub value_width: usize,
}

impl AttentionSizes {
    /// The heads of the keys and values, over the whole batch.
    pub fn shared_heads(&self) -> usize {
        self.heads / self.group
    }

    /// The greater of the two widths.
    pub fn widest(&self) -> usize {
        self.width.max(self.value_width)
    }

    /// The number of heads that have results in a pass, and of rows in each.
    pub fn owners(&self, pass: AttentionPass) -> [usize; 2] {
        match pass {
            AttentionPass::KeyValueGrad => [self.shared_heads(), self.keys],
            _ => [self.heads, self.queries],
        }
    }
}

/// The scores that a workgroup has at once. It owns some rows of the results, which belong to keys in
/// [`AttentionPass::KeyValueGrad`] and otherwise to queries, and sweeps over the other kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ScoreTile {
    /// The rows that it owns.
    pub own: usize,
    /// The others in one round.
    pub other: usize,
}

impl ScoreTile {
    /// The size of a workgroup without tensor cores.
    pub const INVOCATIONS: usize = 128;
    /// The columns of an operand that such a workgroup has in shared memory at once.
    pub const DEPTH: usize = 32;
    /// The most columns of a result that a workgroup accumulates. Without tensor cores, several share a wider one.
    pub const WIDEST: usize = 128;

    /// The most shared memory that it takes: both operands, the weights, and what rows and others exchange.
    fn shared_bytes(&self) -> usize {
        let floats = (self.own + self.other) * (Self::DEPTH + 4) + self.own * (self.other + 4 + 8) + 4 * self.other;
        floats * size_of::<f32>()
    }

    /// The same on matrices: the others of both widths, the scores in `f32`, and the weights.
    fn matrix_shared_bytes(&self, shape: MatrixShape, sizes: &AttentionSizes) -> usize {
        let padded = [sizes.width, sizes.value_width].map(|width| width.next_multiple_of(shape.n.max(shape.k)));
        let others = self.other * ((padded[0] + 8 + padded[1] + 8) * 2 + 16);
        others + self.own * ((self.other + 4) * 4 + (self.other + 8) * 2)
    }

    /// Whether a device can run it without tensor cores.
    pub fn fits(&self, limits: &GpuLimits) -> bool {
        self.shared_bytes() <= limits.shared_bytes
    }

    /// Whether a device can run it on matrices of a shape, with one subgroup for each `shape.m` of its own rows.
    pub fn fits_matrices(&self, limits: &GpuLimits, shape: MatrixShape, sizes: &AttentionSizes) -> bool {
        let Some(subgroup) = limits.subgroup_width else { return false };
        let (lanes, unit) = (Self::lanes(subgroup, shape), shape.n.max(shape.k));
        [shape.m, shape.n, shape.k].iter().all(|size| size.is_power_of_two() && *size >= 8)
            && self.own.is_multiple_of(shape.m)
            && self.other.is_multiple_of(unit.max(8 * lanes))
            && shape.n.is_multiple_of(4 * lanes)
            && sizes.widest() <= Self::WIDEST
            && self.own / shape.m * subgroup <= limits.workgroup_invocations
            && self.matrix_shared_bytes(shape, sizes) <= limits.shared_bytes
    }

    /// On matrices, the invocations that share a row of scores.
    pub fn lanes(subgroup: usize, shape: MatrixShape) -> usize {
        (subgroup / shape.m).max(2)
    }
}

/// Where a kernel on cooperative matrices turns scores into weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scores {
    /// In each invocation's own variables, which they reach and leave through shared memory.
    Seated,
    /// In the matrices, which takes [`GpuLimits::matrix_elements`].
    InPlace,
}

impl Scores {
    /// The faster of those that a device has.
    pub fn best(limits: &GpuLimits, shape: MatrixShape) -> Self {
        if limits.matrix_elements && shape.n == shape.k { Self::InPlace } else { Self::Seated }
    }
}

/// How the work is cut up. That sets the order of sums, so it follows from sizes, dtype and capabilities alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AttentionKernel {
    /// On the CPU, which chooses its blocks itself.
    Blocked,
    /// In `f32` arithmetic.
    Tiles(ScoreTile),
    /// On cooperative matrices, for which weights and the gradients of scores are rounded to the operands' dtype.
    Matrices(ScoreTile, MatrixShape, Scores),
    /// In PTX, with the same roundings.
    Wgmma(FlashTile),
    /// Forward, for one query in each head.
    Decode {
        /// The size of a workgroup, and the keys in one round.
        invocations: usize,
        /// The keys of each part, which is attended to as if there were no others. A later step joins the parts.
        chunk: usize,
    },
}

/// One number that a core needs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Setting {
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
    pub threshold: Setting,
    /// The `f32` factor on the weights that are left.
    pub boost: Setting,
}

/// What the gradients need beyond the forward pass's operands.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct AttentionBackward {
    /// Axes `[heads, queries, value width]`: the gradient of the output.
    pub gradient: Access,
    /// Dense `f32`, one for each query of each head.
    pub peaks: Access,
    /// Likewise.
    pub totals: Access,
    /// Likewise: the dot products of the outputs with their gradients.
    pub deltas: Access,
}

/// One pass of an attention.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Attention {
    /// What it gives.
    pub pass: AttentionPass,
    /// How it runs.
    pub kernel: AttentionKernel,
    /// Its sizes.
    pub sizes: AttentionSizes,
    /// Axes `[heads, queries, width]`.
    pub query: Access,
    /// Axes `[shared heads, keys, width]`.
    pub key: Access,
    /// Axes `[shared heads, keys, value width]`.
    pub value: Access,
    /// The `f32` factor on the scores.
    pub scale: Setting,
    /// As [`tefra_graph::Attention::causal`].
    pub causal: bool,
    /// The `i32` count of valid keys.
    pub valid: Option<Setting>,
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
        all.extend(self.backward.iter().flat_map(|back| [&back.gradient, &back.peaks, &back.totals, &back.deltas]));
        let dropout = self.dropout.iter().flat_map(|dropout| [&dropout.threshold, &dropout.boost]);
        all.extend([&self.scale].into_iter().chain(&self.valid).chain(dropout).filter_map(|setting| match setting {
            Setting::Scalar(_) => None,
            Setting::Memory(access) => Some(access),
        }));
        all
    }

    /// As [`crate::Step::shared_bytes`].
    pub fn shared_bytes(&self) -> usize {
        match self.kernel {
            AttentionKernel::Blocked | AttentionKernel::Wgmma(_) => 0,
            AttentionKernel::Tiles(tile) => tile.shared_bytes(),
            AttentionKernel::Matrices(tile, shape, _) => tile.matrix_shared_bytes(shape, &self.sizes),
            AttentionKernel::Decode { invocations, .. } => (5 * invocations + invocations / 16) * size_of::<f32>(),
        }
    }

    /// The keys or queries that a workgroup sweeps over, and the most that its loops allow.
    pub(crate) fn longest_sum(&self) -> Option<(usize, usize)> {
        let sizes = self.sizes;
        let all = if self.pass == AttentionPass::KeyValueGrad { sizes.group * sizes.queries } else { sizes.keys };
        let chunks = sizes.widest().div_ceil(ScoreTile::DEPTH);
        // Four elements that are no vector are loaded in a loop of their own.
        let gradient = self.backward.iter().map(|back| &back.gradient);
        let mut operands = [&self.query, &self.key, &self.value].into_iter().chain(gradient);
        let load = if operands.all(|operand| operand.is_vector(2, 4)) { 1 } else { 6 };
        let (terms, per_round, turns) = match self.kernel {
            AttentionKernel::Tiles(ScoreTile { own, other }) => {
                let dots = chunks * ((own + other) / 16 * load + 12);
                let sums = chunks.min(4) * (other / 16 * load + other / 4 + 3);
                (all, other, if self.pass == AttentionPass::Forward { 1 } else { 2 } * (dots + sums + 3))
            }
            AttentionKernel::Matrices(tile, ..) => (all, tile.other, 16 * chunks * (load - 1) + 21),
            AttentionKernel::Decode { invocations, chunk } => (chunk, invocations, (16 * chunks + 32) * load + 44),
            AttentionKernel::Blocked | AttentionKernel::Wgmma(_) => return None,
        };
        Some((terms, 56_000 / turns * per_round))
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

    /// The floating-point operations of its products, over the scores that causality leaves if every key is valid.
    pub fn flops(&self) -> u64 {
        let AttentionSizes { heads, queries, keys, width, value_width, .. } = self.sizes;
        let (short, [queries, keys]) = (queries.min(keys) as u64, [queries, keys].map(|size| size as u64));
        let scores = match (self.causal, self.valid.is_some()) {
            (false, _) => queries * keys,
            (true, false) => short * queries - short * (short - 1) / 2,
            (true, true) => short * keys - short * (short - 1) / 2,
        };
        let depth = match self.pass {
            AttentionPass::Forward => width + value_width,
            AttentionPass::QueryGrad => 2 * width + value_width,
            AttentionPass::KeyValueGrad => 2 * width + 2 * value_width,
            AttentionPass::Grads => 3 * width + 2 * value_width,
        };
        scores.saturating_mul(heads as u64).saturating_mul(2 * depth as u64)
    }
}
