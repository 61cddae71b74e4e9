//! Int8 GEMMs: what a device offers for them, and the kernel that runs one.

use std::fmt;

use serde::{Serialize, Serializer};
use tefra_graph::DType;

use crate::{Access, Capabilities, GpuLimits, MatrixShape};

/// Which of the thirty forms of `VK_KHR_shader_integer_dot_product` a device says that it accelerates. In JSON it is an
/// object from the name of each property to a bool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DotProperties(u32);

impl DotProperties {
    /// From the flags, in the order of `VkPhysicalDeviceShaderIntegerDotProductProperties`.
    #[doc(hidden)]
    pub fn new(flags: [bool; 30]) -> Self {
        Self(flags.into_iter().rev().fold(0, |bits, flag| bits << 1 | u32::from(flag)))
    }

    fn property(self, number: usize) -> (String, bool) {
        let saturating = ["", "AccumulatingSaturating"][number / 15];
        let width = ["8Bit", "4x8BitPacked", "16Bit", "32Bit", "64Bit"][number / 3 % 5];
        let signs = ["Unsigned", "Signed", "MixedSignedness"][number % 3];
        (format!("integerDotProduct{saturating}{width}{signs}Accelerated"), self.0 >> number & 1 == 1)
    }

    /// Each property under the specification's name for it, and whether it holds.
    pub fn iter(self) -> impl Iterator<Item = (String, bool)> {
        (0..30).map(move |number| self.property(number))
    }

    /// The property of the packed form that multiplies these two 8-bit dtypes.
    #[doc(hidden)]
    pub fn packed(self, dtypes: [DType; 2]) -> (String, bool) {
        self.property(if dtypes[0] == dtypes[1] { 3 + usize::from(dtypes[0] == DType::I8) } else { 5 })
    }
}

impl Serialize for DotProperties {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

/// The instructions that multiply 8-bit integers. All give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Int8Path {
    /// Vulkan's cooperative matrices.
    Matrices,
    /// An instruction that adds up four products of bytes: Vulkan's packed dot product, VNNI, or NEON's `sdot`.
    Dot,
    /// AVX2 or NEON, with the products widened on the way.
    Vectors,
    /// Plain arithmetic, which every device has.
    Plain,
}

impl Int8Path {
    /// Every path, fastest first.
    pub const ALL: &[Self] = &[Self::Matrices, Self::Dot, Self::Vectors, Self::Plain];
}

impl fmt::Display for Int8Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Matrices => "cooperative matrices",
            Self::Dot => "the dot-product instruction",
            Self::Vectors => "widening vector instructions",
            Self::Plain => "plain arithmetic",
        })
    }
}

/// What a device has for integer GEMMs, besides cooperative matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IntegerUnits {
    /// The feature that gives it [`Int8Path::Dot`].
    pub dot: Option<&'static str>,
    /// The feature that gives it [`Int8Path::Vectors`].
    pub vectors: Option<&'static str>,
    /// On a GPU, the forms of the dot product that are worth using.
    pub accelerated: DotProperties,
    /// The path that a test demands, which the device has.
    pub forced: Option<Int8Path>,
}

impl IntegerUnits {
    /// Nothing but plain arithmetic.
    pub const NONE: Self = Self { dot: None, vectors: None, accelerated: DotProperties(0), forced: None };
}

impl GpuLimits {
    /// The cooperative matrices for a GEMM whose second operand has this dtype, if they serve every such GEMM: a
    /// quantization group must hold whole ones, and its scales need `f32` sums of the same size.
    pub fn int8_matrices(&self, dtype: DType) -> Option<MatrixShape> {
        let (shape, floats) = (self.matrices.get(dtype)?, self.matrices.get(DType::F16)?);
        let fits = 4 * self.subgroup_width? <= self.workgroup_invocations && shape.m.max(shape.n) <= 16;
        (fits && shape.k <= tefra_graph::GROUP_UNIT && [shape.m, shape.n] == [floats.m, floats.n]).then_some(shape)
    }
}

impl Capabilities {
    /// Whether the device can run every 8-bit GEMM in this way.
    pub fn has_int8_path(&self, path: Int8Path) -> bool {
        let has_matrices = |gpu: &GpuLimits| gpu.int8_matrices(DType::I8).and(gpu.int8_matrices(DType::U8)).is_some();
        match path {
            Int8Path::Matrices => self.gpu.as_ref().is_some_and(has_matrices),
            Int8Path::Dot => self.integers.dot.is_some(),
            Int8Path::Vectors => self.integers.vectors.is_some(),
            Int8Path::Plain => true,
        }
    }
}

/// A batch of GEMMs of `i8` or `u8` matrices, as [`tefra_graph::Op::Int8Matmul`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Int8Gemm {
    /// Axes `[batch, m, k]`, with any strides: so the windows of a convolution need no copy.
    pub a: Access,
    /// Axes `[batch, k, n]`, likewise.
    pub b: Access,
    /// K.
    pub k: usize,
    /// In `f32`, with axes `[batch, m, groups]` and `[batch, groups, n]`, of which the last two have one stride each.
    pub scales: Option<[Access; 2]>,
    /// The instructions to use.
    pub path: Int8Path,
    /// Set on a GPU, except for a GEMV-like result without cooperative matrices.
    pub tile: Option<Int8Tile>,
}

/// What one workgroup computes of an [`Int8Gemm`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Int8Tile {
    /// Rows.
    pub m: usize,
    /// Columns.
    pub n: usize,
    /// The K step.
    pub k: usize,
    /// The accumulators of a thread, or the matrices of a subgroup, as rows and columns.
    pub subtile: [usize; 2],
    /// The size of a workgroup.
    pub threads: usize,
    /// The most shared memory that it takes.
    pub shared_bytes: usize,
}

impl Int8Tile {
    /// For the SIMT kernel, which multiplies words of four bytes, with 16 threads along N.
    pub fn words(threads: usize, subtile: [usize; 2]) -> Self {
        let (m, n, k) = (threads / 16 * subtile[0], 16 * subtile[1], 32);
        Self { m, n, k, subtile, threads, shared_bytes: 2 * k * (m + 4 + n + 4) }
    }

    /// For cooperative matrices, with two rows of `subgroups_n` subgroups.
    pub fn matrices(shape: MatrixShape, subgroup: usize, subgroups_n: usize, subtile: [usize; 2], k: usize) -> Self {
        let (m, n) = (2 * subtile[0] * shape.m, subgroups_n * subtile[1] * shape.n);
        // Each row of A and column of B has 16 bytes of padding and a scale, and each subgroup stages a result matrix.
        let shared_bytes = (m + n) * (k + 20) + 2 * subgroups_n * 4 * shape.m * shape.n;
        Self { m, n, k, subtile, threads: 2 * subgroups_n * subgroup, shared_bytes }
    }

    /// How many cover a result.
    pub fn count(&self, [batch, m, n]: [usize; 3]) -> usize {
        batch * m.div_ceil(self.m) * n.div_ceil(self.n)
    }
}

impl fmt::Display for Int8Tile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}x{} tiles", self.m, self.n, self.k)
    }
}

impl Int8Gemm {
    /// The size of a quantization group along K, if there are scales.
    pub fn group(&self) -> Option<usize> {
        self.scales.as_ref().map(|[a, _]| self.k / a.axes[2].count())
    }

    /// The memory that it reads.
    pub fn accesses(&self) -> Vec<&Access> {
        [&self.a, &self.b].into_iter().chain(self.scales.iter().flatten()).collect()
    }

    /// Whether results of this many rows and columns would leave most of a tile empty.
    pub fn is_gemv(m: usize, n: usize) -> bool {
        m.min(n) <= 4
    }
}
