//! How a GPU shares out a product.

use std::fmt;

use crate::{GpuLimits, MatrixShape, Native, hopper};

/// The work of one workgroup in a product. Tiles that multiply by the same instruction give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    /// Rows of the result.
    pub m: usize,
    /// Columns of the result.
    pub n: usize,
    /// Depth per round through shared memory.
    pub k: usize,
    /// Rows and columns that one invocation accumulates; on cooperative matrices one subgroup, and in PTX one warpgroup.
    pub per_thread: [usize; 2],
    /// The instruction that multiplies.
    pub multiplier: Multiplier,
}

/// The instruction with which a tile multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Multiplier {
    /// Each thread's fused multiply-add.
    Fma,
    /// A subgroup's, on cooperative matrices.
    Matrices(MatrixTile),
    /// A warpgroup's, on Hopper.
    Wgmma,
}

/// What a tile on cooperative matrices has beyond a plain one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatrixTile {
    /// What a subgroup multiplies at once.
    pub shape: MatrixShape,
    /// The width of a subgroup.
    pub subgroup: usize,
    /// The rounds that shared memory holds: 2, or 1 at the cost of a second barrier in each.
    pub stages: usize,
}

impl Tile {
    /// The size of the vectors in which half operands move, and of the padding after each row in shared memory.
    pub const VECTOR_BYTES: usize = 16;

    /// The invocations, or on tensor cores the subgroups, that share it.
    pub fn sharers(&self) -> usize {
        self.m / self.per_thread[0] * (self.n / self.per_thread[1])
    }

    /// The invocations of a workgroup that multiply.
    pub fn invocations(&self) -> usize {
        match self.multiplier {
            Multiplier::Fma => self.sharers(),
            Multiplier::Matrices(matrix) => self.sharers() * matrix.subgroup,
            Multiplier::Wgmma => self.sharers() * hopper::WARPGROUP,
        }
    }

    /// On tensor cores, the shared memory for one round of an operand with so many lines, whichever way it lies.
    pub fn panel_bytes(&self, lines: usize) -> usize {
        2 * lines * self.k + lines.max(self.k) * Self::VECTOR_BYTES
    }

    /// As [`crate::Step::shared_bytes`]. On cooperative matrices, the results leave through the operands' memory.
    pub fn shared_bytes(&self) -> usize {
        let MatrixTile { shape, stages, .. } = match self.multiplier {
            Multiplier::Fma => return 2 * ((self.m + self.n) * self.k + 2 * self.k.max(32)) * size_of::<f32>(),
            Multiplier::Matrices(matrix) => matrix,
            Multiplier::Wgmma => return 0,
        };
        let strips = self.sharers() * shape.m * (self.per_thread[1] * size_of::<f32>() + Self::VECTOR_BYTES);
        strips.max(stages * (self.panel_bytes(self.m) + self.panel_bytes(self.n)))
    }

    /// Whether a device can run it. In SPIR-V every size must be a power of two, and the tile's own at least 4.
    pub fn fits(&self, limits: &GpuLimits) -> bool {
        let has_matrices = |MatrixTile { shape, subgroup, stages }| {
            limits.matrices.get(shape.operands) == Some(shape)
                && shape.operands.is_float()
                && limits.subgroup_width == Some(subgroup)
                && (1..=2).contains(&stages)
                && self.per_thread[0] >= shape.m
                && self.per_thread[1] >= shape.n
                && self.k >= shape.k
                // The workgroup loads at least one whole row of a panel at once.
                && 2 * self.m.max(self.n).max(self.k) <= self.invocations() * Self::VECTOR_BYTES
        };
        let within_limits = || {
            [self.m, self.n, self.k].iter().all(|size| size.is_power_of_two() && *size >= 4)
                && self.per_thread.iter().all(|size| size.is_power_of_two())
                && (1..=limits.workgroup_invocations).contains(&self.invocations())
                && self.shared_bytes() <= limits.shared_bytes
        };
        match self.multiplier {
            Multiplier::Fma => within_limits(),
            Multiplier::Matrices(matrix) => within_limits() && has_matrices(matrix),
            Multiplier::Wgmma => limits.native == Native::Hopper && hopper::gemm_tiles().any(|tile| tile == *self),
        }
    }
}

impl fmt::Display for Tile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { m, n, k, per_thread: [down, along], multiplier } = self;
        write!(f, "{m}x{n}x{k} tiles ({down}x{along} ")?;
        match multiplier {
            Multiplier::Fma => write!(f, "an invocation)"),
            Multiplier::Matrices(MatrixTile { stages: 1, .. }) => write!(f, "a subgroup, 1 stage)"),
            Multiplier::Matrices(MatrixTile { stages, .. }) => write!(f, "a subgroup, {stages} stages)"),
            Multiplier::Wgmma => write!(f, "a warpgroup)"),
        }
    }
}
