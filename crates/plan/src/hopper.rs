//! All that a plan must know about the PTX kernels for NVIDIA's Hopper GPUs: which steps they support, which epilogues
//! they fuse, their tiles, and what they need.
//!
//! Support follows from a step's sizes and dtype, never from a layout, so it cannot depend on where a flush fell.

use tefra_graph::{Binary, ConvPass, DType, Unary};

use crate::{
    AttentionPass, AttentionSizes, ConvShape, GpuLimits, Instr, Kind, MmaKind, Native, Reg, Strides, Tile, Ty,
};

/// The shared memory that one block may have.
pub const SHARED_BYTES: usize = 227 << 10;
/// The threads that issue one `wgmma`.
pub const WARPGROUP: usize = 128;
/// The rows of one `wgmma`.
pub const WGMMA_ROWS: usize = 64;
/// The half elements in one row of a 128-byte swizzle atom. It is also a GEMM's K step.
pub const ATOM: usize = 64;
/// The half elements in 16 bytes, to which TMA needs addresses and strides aligned.
pub const VECTOR: usize = 8;

/// Why a step gets a SPIR-V kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub enum NotInPtx {
    /// The device runs no PTX.
    Device(Native),
    /// The kernels are not for such a step.
    Step(&'static str),
}

fn require(holds: bool, otherwise: &'static str) -> Result<(), NotInPtx> {
    if holds { Ok(()) } else { Err(NotInPtx::Step(otherwise)) }
}

fn supports(gpu: &GpuLimits, dtype: DType) -> Result<(), NotInPtx> {
    if gpu.native != Native::Hopper {
        return Err(NotInPtx::Device(gpu.native));
    }
    require(matches!(dtype, DType::F16 | DType::BF16), "PTX kernels multiply only f16 and bf16")
}

/// Whether they support a GEMM of sizes `[batch, m, n, k]`, or the convolution that it stands for.
pub fn supports_gemm(
    gpu: &GpuLimits,
    sizes: [usize; 4],
    dtype: DType,
    conv: Option<&ConvShape>,
) -> Result<(), NotInPtx> {
    // Below this, filling the pipeline takes longer than a SPIR-V kernel takes in all.
    const MIN_MULTIPLICATIONS: usize = 1 << 23;
    supports(gpu, dtype)?;
    let multiplications = sizes.iter().fold(1, |all: usize, &size| all.saturating_mul(size));
    let is_large = sizes[1..].iter().all(|&size| size >= 48) && multiplications >= MIN_MULTIPLICATIONS;
    require(is_large, "it is too small or too thin for PTX kernels")?;
    conv.map_or(Ok(()), supports_convolution)
}

fn supports_convolution(shape: &ConvShape) -> Result<(), NotInPtx> {
    // The gather keeps a row and a column in 16 bits each, and marks what is out of range in their top two.
    const LONGEST_SIDE: usize = 1 << 13;
    let (sliding, groups) = (shape.conv.sliding, shape.conv.groups as usize);
    let whole_vectors = [shape.input[2], shape.output[2]].iter().all(|size| size.is_multiple_of(groups * VECTOR));
    require(whole_vectors, "PTX kernels gather a group's channels in eights")?;
    let side = |axis: usize| {
        let reach = sliding.kernel[axis] as usize * sliding.dilation[axis] as usize;
        shape.input[axis] + 2 * sliding.padding[axis] as usize + reach
    };
    require(side(0).max(side(1)) < LONGEST_SIDE, "PTX kernels take images of under 8,192 pixels a side")?;
    let skips_taps = shape.conv.pass == ConvPass::InputGrad && sliding.stride != [1, 1];
    require(!skips_taps || shape.phases().is_some(), "PTX kernels take a strided input gradient only by phases")
}

/// The tiles of a GEMM. Two warpgroups share each, and all give the same bits.
pub fn gemm_tiles() -> impl Iterator<Item = Tile> {
    let tile = |[m, n]: [usize; 2], subtile| Tile { m, n, k: ATOM, subtile, mma: MmaKind::Wgmma };
    let square = [256, 192, 160, 144, 128, 112, 96, 64].map(|n| tile([128, n], [64, n]));
    let tall = [128, 64].map(|n| tile([256, n], [128, n]));
    let flat = [256, 128].map(|n| tile([64, n], [64, n / 2]));
    square.into_iter().chain(tall).chain(flat)
}

/// Whether an instruction may be in a GEMM's epilogue: those whose PTX has the bits of their GLSL.
pub fn can_fuse(expr: &[Instr], instr: &Instr) -> bool {
    let ty = |reg: &Reg| expr[reg.index()].ty;
    match (instr.ty, &instr.kind) {
        (Ty::I64, _) => false,
        (_, Kind::KernelOutput | Kind::Scalar(_) | Kind::Position(..) | Kind::Random(..) | Kind::Select(..)) => true,
        (_, Kind::Load(access)) => can_load_and_store(access.dtype),
        (Ty::F32, Kind::Unary(op, _)) => {
            matches!(op, Unary::Neg | Unary::Abs | Unary::Exp | Unary::FastExp | Unary::Logistic | Unary::NormalCdf)
        }
        (_, Kind::Binary(Binary::Add | Binary::Sub | Binary::Mul | Binary::Max | Binary::Min, ..)) => true,
        (Ty::F32, Kind::Binary(Binary::Div, ..) | Kind::Narrow(..) | Kind::Convert(_) | Kind::ColumnSum(_)) => true,
        (_, Kind::Compare(_, operand, _)) => ty(operand) != Ty::Bool,
        _ => false,
    }
}

/// Whether an epilogue loads and stores a dtype.
pub fn can_load_and_store(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::BF16 | DType::F16 | DType::I32 | DType::Bool)
}

/// Whether TMA can address a batch of matrices of a half type, with rows that are contiguous, from an aligned start.
pub fn tma_can_address([stack, rows, columns]: [&Strides; 3]) -> bool {
    let aligned = |stride: isize| stride >= 0 && stride % VECTOR as isize == 0;
    stack.dims().len() <= 2
        && stack.dims().iter().all(|dim| aligned(dim.stride))
        && rows.stride().is_some_and(|stride| stride > 0 && aligned(stride))
        && columns.stride() == Some(1)
}

/// Whether they support the passes of an attention.
pub fn supports_attention(gpu: &GpuLimits, sizes: &AttentionSizes, dtype: DType) -> Result<(), NotInPtx> {
    supports(gpu, dtype)?;
    let whole_vectors = [sizes.head_dim, sizes.value_dim].iter().all(|head_dim| head_dim.is_multiple_of(VECTOR));
    let head_dims = whole_vectors && (40..=256).contains(&sizes.max_head_dim());
    require(head_dims, "PTX kernels take heads whose width is a multiple of 8, from 40 to 256")?;
    require(sizes.queries.min(sizes.keys) >= 32, "PTX kernels take 32 queries and keys or more")
}

/// The tiling of one pass of flash attention. A block keeps some rows resident, as with a [`crate::ScoreTile`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FlashTile {
    /// Each computes [`WGMMA_ROWS`] rows.
    pub warpgroups: usize,
    /// The streamed rows in one iteration of the main loop.
    pub n: usize,
    /// The stages of the shared-memory pipeline.
    pub stages: usize,
    /// The blocks that a multiprocessor must hold at once, which bounds their registers.
    pub blocks_per_sm: usize,
}

impl FlashTile {
    /// The tile of a pass. `op` says which options it has, each of which takes a few registers.
    pub fn of(pass: AttentionPass, sizes: &AttentionSizes, op: tefra_graph::Attention) -> Self {
        let tile = |warpgroups, n, stages, blocks_per_sm| Self { warpgroups, n, stages, blocks_per_sm };
        let length = sizes.queries.min(sizes.keys);
        let (is_short, is_long, is_plain) = (length <= 512, length > 1024, !op.masked && !op.counted);
        // The driver gives a multiprocessor several blocks only if each has at most 48 KiB of shared memory. Small
        // blocks waste less along a short diagonal, and start while others run; large ones share what they copy.
        match (pass, Self::atoms(sizes)) {
            (AttentionPass::Forward, 1) => tile(1, 64, 2, if is_plain && !op.dropout { 5 } else { 4 }),
            (AttentionPass::Forward, 2) if is_short && is_plain && !op.dropout => tile(4, 64, 4, 1),
            (AttentionPass::Forward, 2) if is_long => tile(3, 64, 4, 1),
            (AttentionPass::Forward, 2) => tile(2, 128, 2, 1),
            (AttentionPass::Forward, _) => tile(2, 64, 2, 1),
            (AttentionPass::QueryGrad, 1) if is_plain => tile(4, 64, 6, 1),
            (AttentionPass::QueryGrad, 1) => tile(3, 64, 4, 1),
            (AttentionPass::QueryGrad, 2) if is_long && is_plain && !op.dropout => tile(3, 64, 3, 1),
            (_, 1) if is_long && is_plain && !op.dropout => tile(3, 64, 4, 1),
            (_, 1) => tile(1, 32, 3, if is_plain && sizes.group == 1 { 4 } else { 3 }),
            (_, 2) => tile(2, 64, 4, 1),
            _ => tile(1, 64, 2, 1),
        }
    }

    /// The swizzle atoms that a row of any operand takes.
    pub fn atoms(sizes: &AttentionSizes) -> usize {
        sizes.max_head_dim().div_ceil(ATOM).next_power_of_two()
    }

    /// The resident rows of a block.
    pub fn m(&self) -> usize {
        self.warpgroups * WGMMA_ROWS
    }
}
