//! Small steps that run the same kernels as large ones.

use tefra_graph::{ConvPass, DType, SlidingWindow, Slot};
use tefra_plan::{
    Access, Attention, AttentionBackward, AttentionDropout, AttentionPass, AttentionSizes, ConvShape, Gemm, Instr,
    Int8Gemm, KernelKind, Kind, MmaKind, Offset, Reg, ScalarOperand, Step, Store, Strides, Tile, Ty,
};

use super::{FIRST_FREE, ROW_MAXES, ROW_SUMS};

/// What a miniature is launched with: 3/32 as an `f32`, and a count of valid keys.
pub const SCALARS: [u64; 2] = [0x3dc0_0000, 121];

/// Hands out dense accesses, each in a buffer of its own.
struct Buffers(u32);

impl Buffers {
    fn next(&mut self, dtype: DType, sizes: &[usize]) -> Access {
        self.0 += 1;
        Access::contiguous(self.0 - 1, dtype, sizes)
    }
}

/// It has the step's tile and transpositions, at ragged sizes of several tiles and K steps. Only in PTX does it have the
/// epilogue too: cooperative matrices hand their results to the same code as in the SIMT kernel.
pub fn miniature(step: &Step) -> Step {
    match &step.kind {
        KernelKind::Gemm(gemm) => of_gemm(step, gemm),
        KernelKind::Attention(attention) => of_attention(attention),
        KernelKind::Int8Gemm(gemm) => of_int8_gemm(gemm),
        _ => unreachable!("no kernel on tensor cores runs {}", step.kernel_name()),
    }
}

/// The `[m, n, k]` of a GEMM with ragged edges and several K steps.
fn ragged_sizes(tile: Tile) -> [usize; 3] {
    [tile.m + 8, tile.n + 8, 2 * tile.k + 8]
}

fn matrix(buffer: u32, dtype: DType, [rows, columns]: [usize; 2], transposed: bool) -> Access {
    let mut access = Access::contiguous(buffer, dtype, &[1, rows, columns]);
    if transposed {
        access.axes[1..].clone_from_slice(&[Strides::strided(rows, 1), Strides::strided(columns, rows as isize)]);
    }
    access
}

fn of_int8_gemm(gemm: &Int8Gemm) -> Step {
    let tile = gemm.tile.expect("a GEMM on matrices has a tile");
    let (m, n, k) = (tile.m + 8, tile.n + 8, if gemm.scales.is_some() { 2 * tile.k } else { 2 * tile.k + 16 });
    let (a, b) = (matrix(0, gemm.a.dtype, [m, k], false), matrix(1, gemm.b.dtype, [k, n], true));
    let mut buffers = Buffers(FIRST_FREE);
    let scales = gemm.scales.as_ref().map(|_| [[1, m, 2], [1, 2, n]].map(|sizes| buffers.next(DType::F32, &sizes)));
    let dtype = if scales.is_some() { DType::F32 } else { DType::I32 };
    let kind = KernelKind::Int8Gemm(Int8Gemm { a, b, k, scales, ..*gemm });
    Step::new(kind, &[1, m, n], [(dtype.into(), Kind::KernelOutput)], buffers.next(dtype, &[1, m, n]))
}

fn small_convolution(shape: &ConvShape) -> ConvShape {
    let stride = if shape.conv.sliding.stride == [1, 1] { 1 } else { 2 };
    let sliding = SlidingWindow { kernel: [3, 3], stride: [stride; 2], padding: [1, 1], dilation: [1, 1] };
    let (conv, side) = (tefra_graph::Conv { sliding, groups: 1, ..shape.conv }, 9_usize.div_ceil(stride as usize));
    ConvShape { conv, images: 4, input: [9, 9, 72], output: [side, side, 64] }
}

fn of_gemm(step: &Step, gemm: &Gemm) -> Step {
    let (tile, dtype) = (gemm.tile.expect("a product on a GPU has a tile"), gemm.a.dtype);
    let conv = gemm.conv.as_ref().map(small_convolution);
    let [m, n, k] = conv.map_or(ragged_sizes(tile), |shape| shape.gemm_sizes());
    let operand = |buffer, like: &Access, sizes| matrix(buffer, dtype, sizes, like.axes[2].stride() != Some(1));
    let [a, b] = match conv {
        None => [operand(0, &gemm.a, [m, k]), operand(1, &gemm.b, [k, n])],
        Some(shape) => {
            let [x, y] = [shape.input, shape.output].map(|sizes| shape.images * sizes.iter().product::<usize>());
            let w = 9 * shape.input[2] * shape.output[2];
            let counts = match shape.conv.pass {
                ConvPass::Forward => [x, w],
                ConvPass::InputGrad => [y, w],
                ConvPass::WeightGrad => [y, x],
            };
            [0, 1].map(|buffer| Access::contiguous(buffer, dtype, &[counts[buffer as usize]]))
        }
    };

    let (axes, mut buffers) = (vec![1, m, n], Buffers(FIRST_FREE));
    let kind = KernelKind::Gemm(Gemm { a, b, batch: 1, k, chunk: k, tile: Some(tile), conv });
    if tile.mma != MmaKind::Wgmma {
        return Step::new(kind, &axes, [(Ty::F32, Kind::KernelOutput)], buffers.next(DType::F32, &axes));
    }
    let mut expr = step.expr.clone();
    for Instr { kind, .. } in &mut expr {
        match kind {
            Kind::Load(access) => {
                let mut small = buffers.next(access.dtype, &axes);
                // A bias stays one.
                if access.axes[1].is_constant() {
                    small.axes[1] = Strides::strided(m, 0);
                }
                *access = small;
            }
            Kind::Position(..) => *kind = Kind::Position(Offset::default(), Access::contiguous(0, dtype, &axes).axes),
            Kind::Scalar(slot) | Kind::Random(slot, _) => *slot = Slot(0),
            // Its reference could not sum them, so it stores the terms' negatives.
            Kind::ColumnSum(terms) => *kind = Kind::Unary(tefra_graph::Unary::Neg, *terms),
            _ => {}
        }
    }
    let stores = step.stores.iter().map(|store| Store { to: buffers.next(store.to.dtype, &axes), ..*store }).collect();
    Step { kind, axes, expr, stores, level: 0, stable_sizes: None, parts: 1 }
}

fn of_attention(attention: &Attention) -> Step {
    let (group, dtype) = (attention.sizes.group.min(2), attention.query.dtype);
    let sizes = AttentionSizes { heads: 2 * group, group, queries: 270, keys: 300, ..attention.sizes };
    let AttentionSizes { heads, queries, keys, head_dim, value_dim, .. } = sizes;
    let mut buffers = Buffers(FIRST_FREE);
    let attention = Attention {
        sizes,
        query: buffers.next(dtype, &[heads, queries, head_dim]),
        key: buffers.next(dtype, &[2, keys, head_dim]),
        value: buffers.next(dtype, &[2, keys, value_dim]),
        scale: ScalarOperand::Scalar(Slot(0)),
        valid: attention.valid.as_ref().map(|_| ScalarOperand::Scalar(Slot(1))),
        dropout: attention.dropout.as_ref().map(|_| AttentionDropout {
            seeds: buffers.next(DType::I32, &[heads * queries + keys]),
            threshold: ScalarOperand::Scalar(Slot(1)),
            keep_scale: ScalarOperand::Scalar(Slot(0)),
        }),
        mask: attention.mask.as_ref().map(|mask| buffers.next(mask.dtype, &[heads, queries, keys])),
        backward: attention.backward.as_ref().map(|_| AttentionBackward {
            gradient: buffers.next(dtype, &[heads, queries, value_dim]),
            row_maxes: Access::contiguous(ROW_MAXES, DType::F32, &[heads * queries]),
            row_sums: Access::contiguous(ROW_SUMS, DType::F32, &[heads * queries]),
            deltas: buffers.next(DType::F32, &[heads * queries]),
        }),
        ..*attention
    };
    let each_query = (DType::F32, vec![heads * queries]);
    let results = match attention.pass {
        AttentionPass::Forward => vec![(dtype, vec![heads, queries, value_dim]), each_query.clone(), each_query],
        AttentionPass::QueryGrad => vec![(dtype, vec![heads, queries, head_dim])],
        _ => vec![(dtype, vec![2, keys, head_dim]), (dtype, vec![2, keys, value_dim])],
    };
    let store = |(number, (dtype, sizes)): (u32, &(DType, Vec<usize>))| Store {
        value: Reg(number),
        to: buffers.next(*dtype, sizes),
        per_row: false,
    };
    Step {
        kind: KernelKind::Attention(Box::new(attention)),
        axes: results[0].1.clone(),
        expr: vec![Instr { ty: Ty::F32, kind: Kind::KernelOutput }; results.len()],
        stores: (0..).zip(&results).map(store).collect(),
        level: 0,
        stable_sizes: None,
        parts: 1,
    }
}
