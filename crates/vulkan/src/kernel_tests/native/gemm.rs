//! GEMMs and convolutions, on operands whose sums are exact: so they must have their references' very bits.

use tefra_graph::{Binary, Compare, Conv, ConvPass, DType, Reduction, SlidingWindow, Slot, Unary};
use tefra_plan::{
    Access, ConvShape, Dim, Gemm, KernelKind, Kind, Offset, ROW_GROUP, Reg, RowReduction, SizeMode, Step, Strides,
    Tile, Ty, hopper,
};

use super::{Case, check_all, hopper, reference, test_value};
use crate::kernel_tests::{access, step};

/// The first buffer that no case uses.
const SPARE: usize = 7;

/// A key of random numbers, 0.25, and an offset.
const SCALARS: [u64; 3] = [0x1234_5678_9abc_def0, 0x3e80_0000, 8];

#[derive(Clone, Copy, Debug)]
enum Epilogue {
    /// The sums as they are.
    Sums,
    Rounded,
    /// A bias before any rounding, and the result both before and after an activation.
    Activation,
    /// A multiplication by the slope of an activation, stored transposed.
    Gradient,
    /// Dropout, whose mask is stored, and a residual in `f32`.
    Residual,
    /// The sums of the results, and of those times a scaled tensor, over each group of rows.
    ColumnSums,
}

impl Epilogue {
    const ALL: [Self; 5] = [Self::Rounded, Self::Sums, Self::Activation, Self::Gradient, Self::Residual];

    fn after(self, gemm: Gemm, axes @ [batch_splits, m, n]: [usize; 3]) -> Step {
        let half = gemm.a.dtype;
        let dense = |buffer, dtype| access(buffer, dtype, &[(batch_splits, m * n), (m, n), (n, 1)]);
        let float = |kind| (Ty::F32, kind);
        let binary = |op, a, b| float(Kind::Binary(op, Reg(a), Reg(b)));
        let narrow = |a| float(Kind::Narrow(half, Reg(a)));
        let (rest, stores) = match self {
            Self::Sums => {
                return step(
                    KernelKind::Gemm(gemm),
                    &axes,
                    vec![float(Kind::KernelOutput)],
                    vec![(0, dense(2, DType::F32))],
                );
            }
            Self::Rounded => (vec![], vec![(1, dense(2, half))]),
            Self::Activation => {
                let bias = float(Kind::Load(access(4, DType::F32, &[(batch_splits, 0), (m, 0), (n, 1)])));
                let gate = float(Kind::Unary(Unary::Logistic, Reg(4)));
                let (biased, gated) = (binary(Binary::Add, 0, 2), binary(Binary::Mul, 4, 5));
                let expr = vec![float(Kind::KernelOutput), bias, narrow(1), biased, narrow(3), gate, gated, narrow(6)];
                return step(KernelKind::Gemm(gemm), &axes, expr, vec![(4, dense(2, half)), (7, dense(3, half))]);
            }
            Self::Gradient => {
                let by_row = float(Kind::Load(access(5, half, &[(batch_splits, m), (m, 1), (n, 0)])));
                let slope = float(Kind::Unary(Unary::NormalCdf, Reg(2)));
                let (product, scaled) = (binary(Binary::Mul, 1, 3), binary(Binary::Mul, 4, 5));
                let expr = vec![float(Kind::Load(dense(4, half))), slope, product, by_row, scaled, narrow(6)];
                (expr, vec![(7, access(2, half, &[(batch_splits, m * n), (m, 1), (n, m)]))])
            }
            Self::ColumnSums => {
                let scale = float(Kind::Load(access(5, DType::F32, &[(batch_splits, 0), (m, 0), (n, 1)])));
                let sums = [1, 5].map(|terms| float(Kind::ColumnSum(Reg(terms))));
                let terms =
                    [float(Kind::Load(dense(4, half))), scale, binary(Binary::Mul, 2, 3), binary(Binary::Mul, 1, 4)];
                let by_group = |buffer| access(buffer, DType::F32, &[(1, 0), (m / ROW_GROUP, n), (n, 1)]);
                ([&terms[..], &sums].concat(), vec![(1, dense(2, half)), (6, by_group(3)), (7, by_group(6))])
            }
            Self::Residual => {
                let expr = vec![
                    (Ty::I32, Kind::Position(Offset::default(), dense(0, half).axes)),
                    float(Kind::Random(Slot(0), Reg(2))),
                    float(Kind::Scalar(Slot(1))),
                    (Ty::Bool, Kind::Compare(Compare::Le, Reg(4), Reg(3))),
                    float(Kind::Select(Reg(5), Reg(1), Reg(4))),
                    float(Kind::Load(dense(4, DType::F32))),
                    binary(Binary::Add, 6, 7),
                ];
                (expr, vec![(8, dense(2, DType::F32)), (5, dense(3, DType::Bool))])
            }
        };
        step(KernelKind::Gemm(gemm), &axes, [vec![float(Kind::KernelOutput), narrow(0)], rest].concat(), stores)
    }
}

fn case(name: String, number: usize, gemm: Gemm, [m, n]: [usize; 2], epilogue: Epilogue) -> Case {
    let batch_splits = gemm.batch * gemm.k.div_ceil(gemm.chunk);
    let sizes = if number % 3 == 1 { SizeMode::RunTime } else { SizeMode::Specialized };
    let name = format!("{name} in {}, {}, {epilogue:?}, {sizes:?}", gemm.a.dtype, gemm.tile.unwrap());
    Case { name, step: epilogue.after(gemm, [batch_splits, m, n]), sizes, scalars: SCALARS.into() }
}

fn dtype(number: usize) -> DType {
    if number % 7 < 2 { DType::F16 } else { DType::BF16 }
}

/// Each tile meets each transposition, by TMA and with gathers of every unit.
fn gemms() -> Vec<Case> {
    // Sizes, and then the split-K partition size. The first has more tiles than the device has multiprocessors.
    let problems =
        [([6, 1416, 840, 200], 200), ([6, 200, 264, 712], 192), ([2, 302, 170, 134], 134), ([1, 259, 333, 77], 64)];
    let mut cases = Vec::new();
    for (place, tile) in hopper::gemm_tiles().enumerate() {
        for (kind, ([batch, m, n, k], chunk)) in problems.into_iter().enumerate() {
            let (number, flips) = (cases.len(), place + kind);
            let operand = |buffer: usize, rows: usize, columns: usize| {
                let [down, along] = if flips >> buffer & 1 == 1 { [1, rows] } else { [columns, 1] };
                access(buffer, dtype(number), &[(batch, rows * columns), (rows, down), (columns, along)])
            };
            let (mut a, mut b) = (operand(0, m, k), operand(1, k, n));
            if kind == 1 {
                // Two batch axes: one operand repeats along the inner, and the other may go backward along the outer.
                let dims =
                    |strides: [isize; 2]| [2, 3].into_iter().zip(strides).map(|(size, stride)| Dim { size, stride });
                let (one, direction) = ((k * n) as isize, if place % 3 == 0 { -1 } else { 1 });
                a.axes[0] = dims([(m * k) as isize, 0]).collect();
                b.axes[0] = dims([direction * one, 2 * one]).collect::<Strides>();
                b.offset = Offset { fixed: one, moving: [(Slot(2), 8)].into() };
            }
            let gemm = Gemm { a, b, batch, k, chunk, tile: Some(tile), conv: None };
            let epilogue = if chunk < k && place % 2 == 0 { Epilogue::Sums } else { Epilogue::ALL[number % 5] };
            cases.push(case(format!("{batch}x{m}x{n}x{k} flipped {}", flips % 4), number, gemm, [m, n], epilogue));
        }
    }
    cases
}

fn convolutions() -> Vec<Case> {
    let sliding = |kernel, stride, padding, dilation| SlidingWindow { kernel, stride, padding, dilation };
    let problems = [
        (sliding([3, 3], [1, 1], [1, 1], [1, 1]), [13, 11, 64], [13, 11, 128], 1, 0),
        (sliding([3, 2], [1, 1], [1, 2], [1, 2]), [9, 10, 48], [9, 12, 80], 2, 0),
        (sliding([3, 3], [2, 2], [1, 1], [1, 1]), [16, 16, 144], [8, 8, 128], 2, 0),
        // Cells overhang the image, and the tensors are not aligned.
        (sliding([5, 3], [3, 2], [2, 0], [1, 1]), [7, 9, 56], [3, 4, 72], 1, 2),
        (sliding([2, 3], [2, 1], [0, 1], [1, 1]), [8, 5, 56], [4, 5, 64], 1, 1),
        // Three of four phases meet no tap.
        (sliding([1, 1], [2, 2], [0, 0], [1, 1]), [5, 6, 72], [3, 3, 64], 1, 0),
    ];
    let mut tiles = hopper::gemm_tiles().collect::<Vec<_>>().into_iter().cycle().step_by(5);
    let mut cases = Vec::new();
    for (sliding, input, output, groups, fixed) in problems {
        for pass in [ConvPass::Forward, ConvPass::InputGrad, ConvPass::WeightGrad] {
            let shape = ConvShape { conv: Conv { pass, sliding, groups }, images: 7, input, output };
            let ([m, n, k], number, batch) = (shape.gemm_sizes(), cases.len(), groups as usize);
            let weights = output[2] * (sliding.kernel[0] * sliding.kernel[1]) as usize * input[2] / batch;
            let counts = [7 * input.iter().product::<usize>(), weights, 7 * output.iter().product::<usize>()];
            let [a, b] = [0, 1].map(|operand| {
                let role = pass.roles(0, 1, 2).iter().position(|&other| other == operand).unwrap();
                let offset = Offset { fixed, ..Offset::default() };
                Access { offset, ..access(operand, dtype(number), &[(counts[role], 1)]) }
            });
            let (chunk, epilogue) = match pass {
                ConvPass::WeightGrad => (k.min(128), Epilogue::Sums),
                _ => (k, Epilogue::ALL[number % 5]),
            };
            let gemm = Gemm { a, b, batch, k, chunk, tile: tiles.next(), conv: Some(shape) };
            cases.push(case(format!("{pass:?} of {input:?} to {output:?}"), number / 2, gemm, [m, n], epilogue));
        }
    }
    cases
}

fn with_column_sums() -> Vec<Case> {
    let one = |(number, tile): (usize, Tile)| {
        let (m, [n, k]) = (19 * ROW_GROUP, [[328, 72], [300, 64], [131, 70]][number % 3]);
        let a = access(0, dtype(number), &[(1, 0), (m, k), (k, 1)]);
        let b = access(1, dtype(number), &[(1, 0), (k, 1), (n, k)]);
        let gemm = Gemm { a, b, batch: 1, k, chunk: k, tile: Some(tile), conv: None };
        case(format!("{m}x{n}x{k}"), number / 2, gemm, [m, n], Epilogue::ColumnSums)
    };
    hopper::gemm_tiles().enumerate().map(one).collect()
}

pub(super) fn cases() -> Vec<Case> {
    [gemms(), convolutions(), with_column_sums()].into_iter().flatten().collect()
}

/// The SIMT kernel. It has no column sums, so it stores their terms, and a row reduction adds those up.
fn references(step: &Step) -> Vec<Step> {
    let (mut reference, mut summing, [m, n]) = (reference(step), Vec::new(), [step.axes[1], step.axes[2]]);
    for store in reference.stores.iter_mut().filter(|store| store.is_column_sum(&step.expr)) {
        let Kind::ColumnSum(terms) = step.expr[store.value.index()].kind else { unreachable!() };
        let (sums, spare, groups) = (store.to.buffer.0 as usize, SPARE + summing.len(), m / ROW_GROUP);
        (store.value, store.to) = (terms, access(spare, DType::F32, &[(1, 0), (m, n), (n, 1)]));
        let mut terms = access(spare, DType::F32, &[(groups, ROW_GROUP * n), (ROW_GROUP, n)]);
        terms.axes[0] = [terms.axes[0].dims()[0], Dim { size: n, stride: 1 }].into_iter().collect();
        let expr = vec![(Ty::F32, Kind::Load(terms)), (Ty::F32, Kind::Reduce(Reduction::Sum, Reg(0)))];
        let (kind, to) = (
            KernelKind::Reduce(RowReduction { partials: 1, chunk: ROW_GROUP, across: true }),
            access(sums, DType::F32, &[(groups * n, 1), (1, 0)]),
        );
        let mut sum = crate::kernel_tests::step(kind, &[groups * n, ROW_GROUP], expr, vec![(1, to)]);
        sum.stores[0].per_row = true;
        summing.push(sum);
    }
    reference.expr.retain(|instr| !matches!(instr.kind, Kind::ColumnSum(_)));
    [vec![reference], summing].concat()
}

#[test]
fn gemms_and_convolutions_have_the_bits_of_their_spirv_references_at_ragged_sizes() {
    let Some(device) = hopper() else { return };
    check_all(&cases(), |case| {
        case.compare_with_reference(device, references(&case.step), |buffer, _, noise| test_value(buffer, noise))
    });
}
