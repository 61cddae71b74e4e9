//! GEMMs, convolutions as implicit GEMMs, and their tiles on a GPU.

use std::fmt;

use tefra_graph::{Conv, ConvPass, SlidingWindow};

use crate::{Access, GpuLimits, MatrixShape, Native, hopper};

/// The sizes of a convolution. All three tensors are dense with channels last: `x` is `[images, h, w, c]`, `w` is `[o,
/// kh, kw, c / groups]` and `y` is `[images, oh, ow, o]`. Each group is one GEMM of the batch:
///
/// | Pass | `a`, `b` | `m` | `n` | `k` |
/// |---|---|---|---|---|
/// | `Forward` | `x`, `w` | `(image, oh, ow)` | `o / groups` | `(kh, kw, c / groups)` |
/// | `InputGrad` | `y`, `w` | `(image, h, w)` | `c / groups` | `(kh, kw, o / groups)` |
/// | `WeightGrad` | `y`, `x` | `o / groups` | `(kh, kw, c / groups)` | `(image, oh, ow)` |
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ConvShape {
    /// The pass and the geometry.
    pub conv: Conv,
    /// The number of images.
    pub images: usize,
    /// `[h, w, c]` of `x`.
    pub input: [usize; 3],
    /// `[oh, ow, o]` of `y`.
    pub output: [usize; 3],
}

impl ConvShape {
    /// `[m, n, k]` of each group's GEMM.
    pub fn gemm_sizes(&self) -> [usize; 3] {
        let groups = self.conv.groups as usize;
        let taps = self.conv.sliding.kernel.iter().map(|&size| size as usize).product::<usize>();
        let ([h, w, c], [oh, ow, o]) = (self.input, self.output);
        match self.conv.pass {
            ConvPass::Forward => [self.images * oh * ow, o / groups, taps * (c / groups)],
            ConvPass::InputGrad => [self.images * h * w, c / groups, taps * (o / groups)],
            ConvPass::WeightGrad => [o / groups, taps * (c / groups), self.images * oh * ow],
        }
    }

    /// For a strided input gradient that can be computed by phases: their number, and the most rows and the greatest K
    /// of one. A phase is the pixels with one remainder modulo the stride, which all use the same few taps.
    pub fn phases(&self) -> Option<[usize; 3]> {
        let SlidingWindow { kernel, stride, dilation, .. } = self.conv.sliding;
        let ([stride_y, stride_x], [h, w, _]) = (stride.map(|size| size as usize), self.input);
        let taps = (kernel[0] as usize).div_ceil(stride_y) * (kernel[1] as usize).div_ceil(stride_x);
        let strided = stride_y * stride_x > 1 && stride_y <= h && stride_x <= w;
        (self.conv.pass == ConvPass::InputGrad && strided && dilation == [1, 1]).then(|| {
            let rows = self.images * h.div_ceil(stride_y) * w.div_ceil(stride_x);
            [stride_y * stride_x, rows, taps * (self.output[2] / self.conv.groups as usize)]
        })
    }
}

/// A batched GEMM, accumulated in `f32` whatever the float dtype of the operands.
///
/// The order of each sum may follow from the sizes, `chunk`, the device and the tile's [`MmaKind`], but
/// never from the operands' layouts, the tile's sizes, the epilogue or the number of threads. One chain of fused
/// multiply-adds, or of multiplications of one shape of matrices, in ascending `k` meets that.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Gemm {
    /// Axes `[batch, m, k]`, of which the last two have one stride each. In a convolution: one axis, the whole tensor.
    pub a: Access,
    /// Axes `[batch, k, n]`, likewise.
    pub b: Access,
    /// The number of GEMMs.
    pub batch: usize,
    /// K.
    pub k: usize,
    /// The K extent of each split-K partition; the last may be shorter. The step's first coordinate is `partition *
    /// batch + batch index`. A later step adds the partitions up.
    pub chunk: usize,
    /// Set on a GPU.
    pub tile: Option<Tile>,
    /// Set if the operands are those of a convolution.
    pub conv: Option<ConvShape>,
}

/// The work of one workgroup in a GEMM. Tiles that multiply by the same instruction give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    /// Rows of the result.
    pub m: usize,
    /// Columns of the result.
    pub n: usize,
    /// The K step.
    pub k: usize,
    /// The rows and columns of a thread tile; on cooperative matrices of a warp tile, and in PTX of a warpgroup's.
    pub subtile: [usize; 2],
    /// The instruction that multiplies.
    pub mma: MmaKind,
}

/// The instruction with which a tile multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MmaKind {
    /// Each thread's fused multiply-add.
    Fma {
        /// Sliced-K, for a GEMM with too few results to fill the device: so many threads share a thread tile. They
        /// take the `k` in turns of four, and their sums are added in ascending order.
        slices: usize,
    },
    /// A subgroup's, on cooperative matrices.
    Matrices(MatrixTile),
    /// A warpgroup's, on Hopper.
    Wgmma,
}

/// What a tile on cooperative matrices has beyond a SIMT one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatrixTile {
    /// What a subgroup multiplies at once.
    pub shape: MatrixShape,
    /// The width of a subgroup.
    pub subgroup: usize,
    /// The K steps that shared memory holds: 2, or 1 at the cost of a second barrier in each.
    pub stages: usize,
}

impl Tile {
    /// The size of the vectors in which half operands move, and of the padding after each row in shared memory.
    pub const VECTOR_BYTES: usize = 16;

    /// A SIMT tile of sizes `[m, n, k]`.
    pub const fn simt([m, n, k]: [usize; 3], subtile: [usize; 2], slices: usize) -> Self {
        Self { m, n, k, subtile, mma: MmaKind::Fma { slices } }
    }

    /// The number of thread, warp or warpgroup tiles in it.
    pub fn subtiles(&self) -> usize {
        self.m / self.subtile[0] * (self.n / self.subtile[1])
    }

    /// The threads that share a thread tile.
    pub fn slices(&self) -> usize {
        if let MmaKind::Fma { slices } = self.mma { slices } else { 1 }
    }

    /// The threads of a workgroup that multiply.
    pub fn threads(&self) -> usize {
        match self.mma {
            MmaKind::Fma { slices } => self.subtiles() * slices,
            MmaKind::Matrices(matrix) => self.subtiles() * matrix.subgroup,
            MmaKind::Wgmma => self.subtiles() * hopper::WARPGROUP,
        }
    }

    /// In a SIMT kernel, the shared memory for two K steps of an operand with so many rows or columns.
    pub fn simt_operand_floats(&self, lines: usize) -> usize {
        2 * (lines * self.k + self.k.max(32))
    }

    /// On tensor cores, the shared memory for one K step of an operand with so many rows or columns, in either layout.
    pub fn operand_tile_bytes(&self, lines: usize) -> usize {
        2 * lines * self.k + lines.max(self.k) * Self::VECTOR_BYTES
    }

    /// As [`crate::Step::shared_bytes`]. Slices' sums and cooperative matrices leave through the operands' memory.
    pub fn shared_bytes(&self) -> usize {
        let MatrixTile { shape, stages, .. } = match self.mma {
            MmaKind::Fma { slices } => {
                let sums = if slices > 1 { slices * self.m * self.n } else { 0 };
                return sums.max(self.simt_operand_floats(self.m) + self.simt_operand_floats(self.n))
                    * size_of::<f32>();
            }
            MmaKind::Matrices(matrix) => matrix,
            MmaKind::Wgmma => return 0,
        };
        let strips = self.subtiles() * shape.m * (self.subtile[1] * size_of::<f32>() + Self::VECTOR_BYTES);
        strips.max(stages * (self.operand_tile_bytes(self.m) + self.operand_tile_bytes(self.n)))
    }

    /// Whether a device can run it. In SPIR-V every size must be a power of two, and the tile's own at least 4.
    pub fn fits(&self, limits: &GpuLimits) -> bool {
        let has_matrices = |MatrixTile { shape, subgroup, stages }| {
            limits.matrices.get(shape.operands) == Some(shape)
                && shape.operands.is_float()
                && limits.subgroup_width == Some(subgroup)
                && (1..=2).contains(&stages)
                && self.subtile[0] >= shape.m
                && self.subtile[1] >= shape.n
                && self.k >= shape.k
                // The workgroup loads at least one whole row of a shared-memory tile at once.
                && 2 * self.m.max(self.n).max(self.k) <= self.threads() * Self::VECTOR_BYTES
        };
        let within_limits = || {
            [self.m, self.n, self.k].iter().all(|size| size.is_power_of_two() && *size >= 4)
                && self.subtile.iter().all(|size| size.is_power_of_two())
                && (1..=limits.workgroup_invocations).contains(&self.threads())
                && self.shared_bytes() <= limits.shared_bytes
        };
        match self.mma {
            MmaKind::Fma { slices: 1 } => within_limits(),
            MmaKind::Fma { slices } => {
                within_limits() && slices <= self.subtile[0].min(self.k / 4) && self.subtile[1] >= 4
            }
            MmaKind::Matrices(matrix) => within_limits() && has_matrices(matrix),
            MmaKind::Wgmma => limits.native == Native::Hopper && hopper::gemm_tiles().any(|tile| tile == *self),
        }
    }
}

impl fmt::Display for Tile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { m, n, k, subtile: [rows, columns], mma } = self;
        write!(f, "{m}x{n}x{k} tiles ({rows}x{columns} ")?;
        match mma {
            MmaKind::Fma { slices: 1 } => write!(f, "an invocation)"),
            MmaKind::Fma { slices } => write!(f, "an invocation, K in {slices} slices)"),
            MmaKind::Matrices(MatrixTile { stages: 1, .. }) => write!(f, "a subgroup, 1 stage)"),
            MmaKind::Matrices(MatrixTile { stages, .. }) => write!(f, "a subgroup, {stages} stages)"),
            MmaKind::Wgmma => write!(f, "a warpgroup)"),
        }
    }
}
