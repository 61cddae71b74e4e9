//! GEMMs on tensor cores, with whatever matrices the device has.

use half::{bf16, f16};
use tefra_graph::{Binary, Conv, ConvPass, DType, SlidingWindow, Slot};
use tefra_plan::{
    Access, Attention, AttentionKernel, AttentionPass, AttentionSizes, Backend, ConvShape, Gemm, Int8Gemm, Int8Path,
    Int8Tile, KernelKind, Kind, MatrixShape, MatrixTile, MmaKind, Reg, ScalarOperand, ScoreTile, SizeMode,
    SoftmaxLayout, Step, Tile, Ty, settings,
};

use super::order::terms;
use super::{access, device, noise, run, step, to_bytes, to_floats};
use crate::backend::Vulkan;
use crate::check::miniature::miniature;
use crate::check::plan_of;
use crate::instance::Instance;
use crate::options::Options;
use crate::tests::driver::{self, FaultPlan};

/// The device with each of its shapes for floats.
fn shapes() -> Vec<(&'static dyn Backend, MatrixShape)> {
    let with_shapes = |device: &'static dyn Backend| {
        device.report().matrices.into_iter().filter(|shape| shape.operands.is_float()).map(move |shape| (device, shape))
    };
    let all: Vec<_> = device().into_iter().flat_map(with_shapes).collect();
    if all.is_empty() {
        assert!(!settings::switch("TEFRA_REQUIRE_TENSOR_CORES", false).unwrap(), "tensor cores are required");
        eprintln!("skipped: no cooperative matrices");
    }
    all
}

/// A tile whose sizes are counted in matrices.
fn tile(device: &dyn Backend, shape: MatrixShape, [m, n, k]: [usize; 3], subtile: [usize; 2], stages: usize) -> Tile {
    let subgroup = device.capabilities().gpu.unwrap().subgroup_width.unwrap();
    let (subtile, mma) =
        ([subtile[0] * shape.m, subtile[1] * shape.n], MmaKind::Matrices(MatrixTile { shape, subgroup, stages }));
    Tile { m: m * shape.m, n: n * shape.n, k: k * shape.k, subtile, mma }
}

fn halves(dtype: DType, values: &[f32]) -> Vec<u8> {
    let bits = |&value: &f32| {
        if dtype == DType::F16 { f16::from_f32(value).to_bits() } else { bf16::from_f32(value).to_bits() }
    };
    values.iter().map(bits).flat_map(u16::to_le_bytes).collect()
}

/// Numbers of many sizes, which both half dtypes hold exactly, and whose sums `f32` does not.
fn rough(seed: u64, count: usize) -> Vec<f32> {
    let scaled = |(x, scale): (f32, f32)| (x * 128.0).round() / 128.0 * (5.0 * scale - 5.0).round().exp2();
    noise(seed, count).into_iter().zip(noise(seed + 100, count)).map(scaled).collect()
}

#[test]
fn a_split_batch_with_a_bias_has_the_same_bits_under_every_tile_and_layout() {
    for (device, shape) in shapes() {
        let tiles = [
            ([4, 4, 2], [2, 2], 1, [false, true], SizeMode::RunTime),
            ([2, 4, 2], [1, 2], 2, [true, false], SizeMode::Specialized),
            ([2, 2, 4], [1, 1], 1, [false, false], SizeMode::RunTime),
            ([1, 1, 2], [1, 1], 2, [true, true], SizeMode::RunTime),
        ];
        // Loads of eight, four and one element. A software driver takes a second for each kernel, so there are few.
        let cases = [([72, 40, 96], 64, [0, 1]), ([76, 36, 52], 32, [2, 3]), ([19, 35, 77], 48, [2, 3])];
        for ([m, n, k], chunk, chosen) in cases {
            let (a, b, bias) = (rough(2, 2 * m * k), rough(3, 2 * k * n), noise(4, n));
            let results = chosen.map(|number| tiles[number]).map(|(counts, subtile, stages, flips, sizes)| {
                let operand = |buffer: usize, values: &[f32], rows: usize, columns: usize| {
                    let ([down, along], count) = (if flips[buffer] { [1, rows] } else { [columns, 1] }, rows * columns);
                    let mut laid = values.to_vec();
                    for (i, value) in values.iter().enumerate() {
                        laid[i / count * count + i / columns % rows * down + i % columns * along] = *value;
                    }
                    let axes = [(2, count), (rows, down), (columns, along)];
                    (access(buffer, shape.operands, &axes), halves(shape.operands, &laid))
                };
                let ((a, a_bytes), (b, b_bytes)) = (operand(0, &a, m, k), operand(1, &b, k, n));
                let tile = Some(tile(device, shape, counts, subtile, stages));
                let kind = KernelKind::Gemm(Gemm { a, b, batch: 2, k, chunk, tile, conv: None });
                let load = Kind::Load(access(2, DType::F32, &[(4, 0), (m, 0), (n, 1)]));
                let expr =
                    [Kind::KernelOutput, load, Kind::Binary(Binary::Add, Reg(0), Reg(1))].map(|kind| (Ty::F32, kind));
                let stores = vec![(2, access(3, DType::F32, &[(4, m * n), (m, n), (n, 1)]))];
                let inputs = [a_bytes, b_bytes, to_bytes(&bias)];
                run(device, &step(kind, &[4, m, n], expr.into(), stores), sizes, &inputs).remove(0)
            });
            assert!(results.iter().all(|result| *result == results[0]), "{shape}, {m}x{n}x{k}");
            for (i, got) in to_floats(&results[0]).into_iter().enumerate() {
                let (split, batch, row, column) = (i / (2 * m * n), i / (m * n) % 2, i / n % m, i % n);
                let term = |depth| f64::from(a[(batch * m + row) * k + depth] * b[(batch * k + depth) * n + column]);
                let want = f64::from(bias[column]) + (split * chunk..k.min((split + 1) * chunk)).map(term).sum::<f64>();
                assert!((f64::from(got) - want).abs() < 1e-5, "{shape}: element {i} is {got}, not {want}");
            }
        }
    }
}

#[test]
fn each_pass_of_a_convolution_sums_its_terms_with_and_without_phases() {
    let all = [ConvPass::Forward, ConvPass::InputGrad, ConvPass::WeightGrad];
    let sliding = |kernel, stride, padding, dilation| SlidingWindow { kernel, stride, padding, dilation };
    let cases = [
        (sliding([3, 2], [2, 1], [1, 2], [1, 2]), [6, 5, 6], [3, 7, 10], &all[1..], 1, SizeMode::RunTime),
        (sliding([3, 3], [2, 2], [1, 1], [1, 1]), [8, 8, 16], [4, 4, 64], &all[..], 1, SizeMode::Specialized),
        // Cells overhang the image, and split-K partitions run past a phase's K.
        (sliding([5, 3], [3, 2], [2, 0], [1, 1]), [7, 9, 8], [3, 4, 24], &all[1..2], 3, SizeMode::RunTime),
        // Three of four phases meet no tap.
        (sliding([1, 1], [2, 2], [0, 0], [1, 1]), [5, 6, 6], [3, 3, 64], &all[1..2], 1, SizeMode::Specialized),
    ];
    for (device, matrices) in shapes() {
        for (sliding, input, output, passes, splits, sizes) in cases {
            for &pass in passes {
                let shape = ConvShape { conv: Conv { pass, sliding, groups: 2 }, images: 2, input, output };
                let weights = output[2] * (sliding.kernel[0] * sliding.kernel[1]) as usize * input[2] / 2;
                let counts = [2 * input.iter().product::<usize>(), weights, 2 * output.iter().product::<usize>()];
                let roles =
                    [0, 1, 2].map(|operand| pass.roles(0, 1, 2).iter().position(|&other| other == operand).unwrap());
                let whole = |i: usize| noise(i as u64, counts[roles[i]]).iter().map(|x| (9.0 * x).round()).collect();
                let [a, b]: [Vec<f32>; 2] = [0, 1].map(whole);
                let mut want = vec![0.0; counts[roles[2]]];
                terms(&shape).iter().for_each(|term| want[term[roles[2]]] += a[term[roles[0]]] * b[term[roles[1]]]);

                let ([m, n, k], dtype) = (shape.gemm_sizes(), matrices.operands);
                let gemm = Gemm {
                    a: access(0, dtype, &[(a.len(), 1)]),
                    b: access(1, dtype, &[(b.len(), 1)]),
                    batch: 2,
                    k,
                    chunk: k.div_ceil(splits),
                    tile: Some(tile(device, matrices, [2, 2, 2], [1, 1], 1)),
                    conv: Some(shape),
                };
                let stores = vec![(0, access(2, DType::F32, &[(2 * splits, m * n), (m, n), (n, 1)]))];
                let step =
                    step(KernelKind::Gemm(gemm), &[2 * splits, m, n], vec![(Ty::F32, Kind::KernelOutput)], stores);
                let sums = to_floats(&run(device, &step, sizes, &[halves(dtype, &a), halves(dtype, &b)])[0]);
                let mut got = vec![0.0; want.len()];
                for (i, sum) in sums.into_iter().enumerate() {
                    let (group, row, column) = (i / (m * n) % 2, i / n % m, i % n);
                    let line = if pass == ConvPass::WeightGrad { group * m + row } else { 2 * row + group };
                    got[line * n + column] += sum;
                }
                assert_eq!(got, want, "{matrices}, {shape:?}");
            }
        }
    }
}

/// One step of each kernel on the device's matrices, with the dtype of those.
fn kernels_on_matrices(device: &dyn Backend, shape: MatrixShape) -> Vec<(Step, DType)> {
    let (gpu, dtype) = (device.capabilities().gpu.unwrap(), shape.operands);
    let dense = |buffer, dtype| Access::contiguous(buffer, dtype, &[1, 64, 64]);
    let of =
        |kind, result: DType| Step::new(kind, &[1, 64, 64], [(result.into(), Kind::KernelOutput)], dense(9, result));
    let tile = Some(tile(device, shape, [1, 1, 2], [1, 1], 2));
    let gemm = Gemm { a: dense(0, dtype), b: dense(1, dtype), batch: 1, k: 64, chunk: 64, tile, conv: None };
    let attention = Attention {
        pass: AttentionPass::Forward,
        kernel: AttentionKernel::Matrices(ScoreTile { m: 4 * shape.m, n: 32 }, shape, SoftmaxLayout::PerThread),
        sizes: AttentionSizes { heads: 1, group: 1, queries: 64, keys: 64, head_dim: 16, value_dim: 16 },
        query: dense(0, dtype),
        key: dense(1, dtype),
        value: dense(2, dtype),
        scale: ScalarOperand::Scalar(Slot(0)),
        causal: false,
        valid: None,
        dropout: None,
        mask: None,
        backward: None,
    };
    let int8 = gpu.int8_matrices(DType::I8).map(|shape| {
        let tile = Some(Int8Tile::matrices(shape, gpu.subgroup_width.unwrap(), 2, [1, 1], 32));
        let (a, b) = (dense(0, DType::U8), dense(1, DType::I8));
        let gemm = Int8Gemm { a, b, k: 64, scales: None, path: Int8Path::Matrices, tile };
        (of(KernelKind::Int8Gemm(gemm), DType::I32), DType::I8)
    });
    let floats = [KernelKind::Gemm(gemm), KernelKind::Attention(Box::new(attention))];
    floats.map(|kind| (of(kind, DType::F32), dtype)).into_iter().chain(int8).collect()
}

#[test]
fn each_kernel_passes_its_check_and_a_driver_with_wrong_matrices_loses_them() {
    for (device, shape) in shapes().into_iter().take(1) {
        let mock = driver::lock_mock().unwrap();
        let options = Options { any_tensor_cores: true, ..Options::default() };
        let instance = Instance::new(mock.entry.clone(), &options).unwrap();
        for (step, dtype) in kernels_on_matrices(device, shape) {
            for idle_matrices in [false, true] {
                driver::inject(FaultPlan { idle_matrices, ..FaultPlan::default() });
                let index = device.report().index.unwrap();
                let vulkan = Vulkan::open(&instance, index, &options, Default::default(), Default::default()).unwrap();
                let error = vulkan.prepare(&plan_of(vec![miniature(&step)], 0), SizeMode::RunTime).err();
                let failures = vulkan.report().failed_checks;
                assert_eq!(failures, Vec::from_iter(error.map(|error| error.to_string())));
                assert_eq!(failures.len(), usize::from(idle_matrices), "{}: {failures:?}", step.kernel_name());
                assert!(
                    failures.iter().all(|failure| failure.contains("where the plain kernel gives")),
                    "{failures:?}"
                );
                assert_eq!(vulkan.capabilities().gpu.unwrap().matrices.get(dtype).is_none(), idle_matrices);
            }
        }
    }
}
