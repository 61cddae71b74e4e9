//! Checks and times GEMMs under many tiles and splits: the measurements to which the scheduler's cost models are
//! fitted.
//!
//! Each argument is a GEMM: `matmul,M,N,K,AB`, where `A` and `B` are `n` or `t` (transposed), or
//! `PASS,IMAGES,SIDE,IN,OUT[,STRIDE]` for a pass (`forward`, `input` or `weight`) of a padded 3 x 3 convolution. With
//! `f16:` or `bf16:` before it, it runs on every tile of the tensor cores, after one SIMT tile: in PTX where the device
//! and the GEMM allow, unless `TEFRA_NATIVE=0`. Without arguments it takes a set that reaches every variant of the
//! kernels. It prints a line of CSV for each candidate, and fails at the end if two tiles gave different bits, or one
//! strayed from the first.

use std::collections::HashMap;
use std::error::Error;
use std::num::NonZero;
use std::sync::Arc;

use std::time::{Duration, Instant};

use half::{bf16, f16};
use rayon::prelude::*;
use tefra_graph::{Conv, ConvPass, DType, DispatchIds, Reduction, SlidingWindow, random};
use tefra_plan::{
    Access, Backend, Buffer, BufferId, ConvShape, Gemm, GpuLimits, Instr, KernelKind, Kind, Launch, MatrixTile,
    MmaKind, Offset, Place, Plan, Reg, RowReduction, SizeMode, Step, Store, Strides, Tile, Ty, hopper,
};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const WARM_UP: Duration = Duration::from_millis(300);

const USUAL: &[&str] = &[
    "bf16:matmul,1000,1001,999,nn",
    "bf16:matmul,1004,996,1012,tt",
    "f16:matmul,1001,1000,999,tn",
    "bf16:matmul,4096,4096,4096,nt",
    "bf16:matmul,4096,4096,4096,nn",
    "bf16:matmul,4096,4096,4096,tn",
    "f16:matmul,4096,4096,4096,nt",
    "bf16:matmul,8192,3072,768,nt",
    "bf16:matmul,768,3072,8192,tn",
    "bf16:matmul,16384,384,384,nt",
    "bf16:forward,256,32,3,64",
    "bf16:forward,256,32,64,64",
    "bf16:input,256,32,64,64",
    "bf16:weight,256,32,64,64",
    "bf16:forward,256,4,512,512",
    "bf16:input,256,32,64,128,2",
    "bf16:weight,256,32,64,128,2",
    "matmul,4096,4096,4096,nt",
];

const RESULT: u32 = 2;
const PARTIAL: u32 = 3;

/// `[m, n, k]`, the rows and columns of each thread, and the slices of K.
const TILES: &[[usize; 6]] = &[
    [256, 128, 8, 16, 8, 1],
    [128, 128, 8, 8, 16, 1],
    [128, 128, 8, 8, 8, 1],
    [128, 64, 8, 8, 8, 1],
    [128, 64, 16, 8, 8, 1],
    [128, 64, 16, 8, 4, 1],
    [64, 64, 16, 8, 4, 1],
    [64, 64, 16, 4, 4, 1],
    [64, 64, 32, 4, 4, 1],
    [128, 32, 16, 4, 4, 1],
    [128, 32, 32, 4, 4, 1],
    [64, 32, 16, 4, 4, 1],
    [64, 32, 32, 4, 4, 1],
    [32, 64, 16, 4, 4, 1],
    [32, 32, 16, 2, 4, 1],
    [32, 32, 32, 2, 4, 1],
    [16, 16, 16, 1, 1, 1],
    [16, 16, 64, 2, 2, 1],
    [8, 16, 64, 1, 1, 1],
    [4, 32, 64, 1, 1, 1],
    [128, 128, 16, 8, 8, 1],
    [32, 32, 64, 2, 4, 1],
    [64, 64, 32, 8, 4, 2],
    [64, 64, 32, 4, 4, 2],
    [64, 64, 16, 8, 8, 2],
    [128, 32, 8, 8, 4, 1],
    [64, 32, 32, 8, 4, 2],
    [32, 64, 32, 8, 4, 4],
    [64, 32, 32, 8, 4, 4],
    [64, 32, 32, 4, 4, 4],
    [64, 32, 32, 4, 4, 2],
    [64, 32, 32, 8, 8, 4],
    [32, 64, 32, 4, 4, 4],
    [32, 32, 32, 4, 4, 2],
    [32, 32, 32, 4, 4, 4],
    [32, 32, 64, 4, 4, 4],
    [32, 32, 64, 8, 4, 4],
    [32, 32, 64, 8, 4, 8],
    [32, 32, 32, 8, 4, 8],
    [16, 32, 64, 4, 4, 4],
    [32, 16, 64, 8, 4, 8],
    [16, 16, 128, 8, 4, 8],
    [16, 16, 128, 4, 4, 4],
];

/// A GEMM without its tile and split.
struct Case {
    name: String,
    gemm: Gemm,
    m: usize,
    n: usize,
}

fn access(buffer: u32, axes: &[(usize, usize)]) -> Access {
    let axes = axes.iter().map(|&(size, stride)| Strides::strided(size, stride as isize)).collect();
    Access { buffer: BufferId(buffer), dtype: DType::F32, offset: Offset::default(), axes }
}

fn parse(text: &str) -> Result<Case> {
    let (dtype, shape) = match text.split_once(':') {
        Some(("f16", shape)) => (DType::F16, shape),
        Some(("bf16", shape)) => (DType::BF16, shape),
        _ => (DType::F32, text),
    };
    let words: Vec<_> = shape.split(',').collect();
    let number = |place: usize| {
        words[place].parse::<NonZero<usize>>().map(NonZero::get).map_err(|error| format!("in `{text}`: {error}"))
    };
    let (a, b, [m, n, k], conv) = match words[..] {
        ["matmul", _, _, _, layout @ ("nn" | "nt" | "tn" | "tt")] => {
            let (m, n, k) = (number(1)?, number(2)?, number(3)?);
            let matrix = |buffer, rows, columns, transposed| {
                let strides = if transposed { [1, rows] } else { [columns, 1] };
                access(buffer, &[(1, 0), (rows, strides[0]), (columns, strides[1])])
            };
            (matrix(0, m, k, layout.starts_with('t')), matrix(1, k, n, layout.ends_with('t')), [m, n, k], None)
        }
        [pass @ ("forward" | "input" | "weight"), _, _, _, _, ref rest @ ..] if rest.len() <= 1 => {
            let (images, side, inputs, outputs) = (number(1)?, number(2)?, number(3)?, number(4)?);
            let stride = if rest.is_empty() { 1 } else { number(5)? };
            let out = side.div_ceil(stride);
            let (x, w, y) = (images * side * side * inputs, 9 * inputs * outputs, images * out * out * outputs);
            let (pass, a, b) = match pass {
                "forward" => (ConvPass::Forward, x, w),
                "input" => (ConvPass::InputGrad, y, w),
                _ => (ConvPass::WeightGrad, y, x),
            };
            let sliding =
                SlidingWindow { kernel: [3, 3], stride: [stride as u32; 2], padding: [1, 1], dilation: [1, 1] };
            let conv = Conv { pass, sliding, groups: 1 };
            let shape = ConvShape { conv, images, input: [side, side, inputs], output: [out, out, outputs] };
            (access(0, &[(a, 1)]), access(1, &[(b, 1)]), shape.gemm_sizes(), Some(shape))
        }
        _ => return Err(format!("expected `matmul,M,N,K,nt` or `forward,IMAGES,SIDE,IN,OUT`, but got `{text}`").into()),
    };
    let [a, b] = [a, b].map(|operand| Access { dtype, ..operand });
    Ok(Case { name: text.into(), gemm: Gemm { a, b, batch: 1, k, chunk: k, tile: None, conv }, m, n })
}

impl Case {
    fn flops(&self) -> f64 {
        2.0 * (self.m * self.n * self.gemm.k) as f64
    }

    /// A SIMT tile, and then each tile of the tensor cores, whole and in the splits that would fill the device.
    fn on_tensor_cores(&self, limits: &GpuLimits) -> Option<Vec<(Tile, usize)>> {
        let (shape, k) = (limits.matrices.get(self.gemm.a.dtype)?, self.gemm.k);
        let plain = Tile::simt([64, 64, 16], [8, 4], 1);
        let mma = MmaKind::Matrices(MatrixTile { shape, subgroup: limits.subgroup_width?, stages: 1 });
        let like = |mma| tefra_schedule::tile_candidates(limits, &self.plan(Tile { mma, ..plain }, k, 1).steps[0]);
        let (sizes, conv) = ([1, self.m, self.n, k], self.gemm.conv.as_ref());
        let is_native = hopper::supports_gemm(limits, sizes, shape.operands, conv).is_ok();
        let tiles = like(if is_native { MmaKind::Wgmma } else { mma });
        let with_splits = |tile: Tile| {
            let count = self.m.div_ceil(tile.m) * self.n.div_ceil(tile.n);
            let splits = |waves: usize| (waves * limits.compute_units / count).max(k.div_ceil(32_768));
            [0, 1, 2, 4, 6].map(|waves| (tile, k.div_ceil(splits(waves)).next_multiple_of(tile.k).min(k)))
        };
        let mut candidates: Vec<_> =
            [with_splits(plain)[1]].into_iter().chain(tiles.into_iter().flat_map(with_splits)).collect();
        candidates.dedup();
        Some(candidates)
    }

    /// Tiles and split-K partition sizes that could plausibly win.
    fn candidates(&self, limits: &GpuLimits) -> Vec<(Tile, usize)> {
        let (k, units) = (self.gemm.k, limits.compute_units);
        let tiles = TILES.iter().map(|&[m, n, k, down, along, slices]| Tile::simt([m, n, k], [down, along], slices));
        let snug = |tile: &Tile| tile.m < 2 * self.m.max(4) && tile.n < 2 * self.n.max(16) && tile.k <= 2 * k.max(16);
        let mut candidates = Vec::new();
        for tile in tiles.filter(snug).filter(|tile| tile.fits(limits)) {
            let count = self.m.div_ceil(tile.m) * self.n.div_ceil(tile.n);
            if count > 16 * units && tile.m * tile.n < (self.m * self.n / (32 * units)).min(64 * 64) {
                continue;
            }
            for waves in [0, 1, 2, 4] {
                let chunk = k.div_ceil((waves * units / count).max(1)).next_multiple_of(tile.k).min(k);
                let busy = 3 * count * k.div_ceil(chunk) > units || tile.m * tile.n * chunk <= 1 << 18;
                candidates.extend(busy.then_some((tile, chunk)));
            }
        }
        candidates.dedup();
        candidates
    }

    /// The GEMM and its split-K reduction, many times over, each waiting for the last.
    fn plan(&self, tile: Tile, chunk: usize, repeats: usize) -> Plan {
        let (m, n, splits) = (self.m, self.n, self.gemm.k.div_ceil(chunk));
        let float = |kind| Instr { ty: Ty::F32, kind };
        let to = access(if splits > 1 { PARTIAL } else { RESULT }, &[(splits, m * n), (m, n), (n, 1)]);
        let gemm = Step {
            kind: KernelKind::Gemm(Gemm { chunk, tile: Some(tile), ..self.gemm.clone() }),
            axes: vec![splits, m, n],
            expr: vec![float(Kind::KernelOutput)],
            stores: vec![Store { value: Reg(0), to, per_row: false }],
            level: 0,
            stable_sizes: None,
            parts: 1,
        };
        let sum = (splits > 1).then(|| Step {
            kind: KernelKind::Reduce(RowReduction {
                partials: (splits / 2).next_power_of_two().clamp(4, 64),
                chunk: splits,
                across: true,
            }),
            axes: vec![m * n, splits],
            expr: vec![
                float(Kind::Load(access(PARTIAL, &[(m * n, 1), (splits, m * n)]))),
                float(Kind::Reduce(Reduction::Sum, Reg(0))),
            ],
            stores: vec![Store { value: Reg(1), to: access(RESULT, &[(m * n, 1), (1, 0)]), per_row: true }],
            level: 0,
            stable_sizes: None,
            parts: 1,
        });
        let once = || std::iter::once(&gemm).chain(&sum);
        let steps = (0..repeats).flat_map(|_| once()).zip(0..).map(|(step, level)| Step { level, ..step.clone() });
        let steps: Vec<_> = steps.collect();
        Plan {
            labels: steps
                .iter()
                .map(|step| format!("{} {} {tile:?} {chunk}", self.name, step.kernel_name()).into())
                .collect(),
            batches: std::iter::once(0..steps.len()).collect(),
            buffers: (0..4).map(|binding| Place { binding, offset: 0 }).collect(),
            steps,
        }
    }
}

fn random_operand(backend: &dyn Backend, access: &Access) -> Result<Buffer> {
    let count: usize = access.axes.iter().map(Strides::count).product();
    let value = |position| random::uniform(random::bits(access.buffer.0.into(), position)) - 0.5;
    let values = (0..count as u32).map(value);
    Ok(backend.upload(&match access.dtype {
        DType::F16 => values.flat_map(|value| f16::from_f32(value).to_le_bytes()).collect::<Vec<_>>(),
        DType::BF16 => values.flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect(),
        _ => values.flat_map(f32::to_le_bytes).collect(),
    })?)
}

/// The greatest difference between two results, in units of a typical sum of this length. It is NaN if any element is.
fn distance(got: &[u8], wanted: &[u8], depth: usize) -> f32 {
    let pairs = got.as_chunks().0.iter().zip(wanted.as_chunks().0);
    let differences = pairs.map(|(&got, &wanted)| (f32::from_le_bytes(got) - f32::from_le_bytes(wanted)).abs());
    differences.max_by(f32::total_cmp).unwrap_or(0.0) * 12.0 / (depth as f32).sqrt()
}

fn sweep(backend: &dyn Backend, limits: &GpuLimits, case: &Case) -> Result<()> {
    let (name, dtype) = (&case.name, case.gemm.a.dtype);
    let candidates = if dtype == DType::F32 { Some(case.candidates(limits)) } else { case.on_tensor_cores(limits) };
    let Some(candidates) = candidates else {
        eprintln!("{name}: skipped, as the device has no tensor cores for {dtype}");
        return Ok(());
    };
    let repeats =
        ((1.5e8 * limits.compute_units as f64 / case.flops()) as usize).clamp(1, limits.compute_units.min(64));
    let plans: Vec<_> = candidates.iter().map(|&(tile, chunk)| case.plan(tile, chunk, repeats)).collect();
    let programs = plans.par_iter().map(|plan| backend.prepare(plan, SizeMode::Specialized));
    let programs: Vec<_> = programs.collect::<std::result::Result<_, _>>()?;

    for statistics in backend.pipeline_statistics().iter().filter(|statistics| statistics.kernel.starts_with(name)) {
        eprintln!("{}: {:?}", statistics.kernel, statistics.figures);
    }

    let bytes = 4 * case.m * case.n;
    let max_splits = plans.iter().map(|plan| plan.steps[0].axes[0]).max().unwrap_or(1);
    let [a, b] = [random_operand(backend, &case.gemm.a)?, random_operand(backend, &case.gemm.b)?];
    let (partial, faults) = (backend.allocate(max_splits * bytes)?, backend.fault_cell()?);
    let (mut digests, mut output, poison) = (HashMap::new(), vec![0; bytes], vec![0xff; bytes]);
    let (started, mut first, mut faulty) = (Instant::now(), None, 0);
    for ((&(tile, chunk), plan), program) in candidates.iter().zip(&plans).zip(&programs) {
        let result = backend.upload(&poison)?;
        let bindings = [&*a, &*b, &*result, &*partial];
        let ids = DispatchIds::reserve(plan.steps.len());
        let launch = Launch { plan, program, bindings: &bindings, scalars: &[], faults: &*faults, serial: 0, ids };
        let window = |launches: usize| -> Result<f64> {
            let start = Instant::now();
            (0..launches).try_for_each(|_| backend.launch(&launch))?;
            backend.synchronize()?;
            Ok(start.elapsed().as_secs_f64() / (launches * repeats) as f64)
        };
        // A GPU that has been idle while pipelines were built is slow for a while.
        window(1)?;
        while started.elapsed() < WARM_UP {
            window(1)?;
        }
        let seconds = window(4)?.min(window(4)?);

        backend.download(&*result, 0, &mut output)?;
        let digest = xxhash_rust::xxh3::xxh3_64(&output);
        let slices = if let MmaKind::Fma { slices } = tile.mma { slices } else { 0 };
        let same_bits = *digests.entry((slices, chunk)).or_insert(digest) == digest;
        let error = distance(&output, first.get_or_insert_with(|| output.clone()), case.gemm.k);
        let sound = same_bits && error < 1e-3;
        faulty += usize::from(!sound);
        let (Tile { m, n, k, subtile: [down, along], mma }, rate) = (tile, case.flops() / seconds / 1e12);
        let sizes = format!("{},{},{}", case.m, case.n, case.gemm.k);
        let stages = if let MmaKind::Matrices(matrix) = mma { matrix.stages } else { 0 };
        let time = seconds * 1e6;
        println!(
            "\"{name}\",{sizes},{m},{n},{k},{down},{along},{slices},{stages},{chunk},{time:.2},{rate:.2},{error:.1e},{sound}"
        );
    }
    if faulty > 0 {
        return Err(format!("{faulty} candidates gave other bits than their like, or strayed from the first").into());
    }
    Ok(())
}

fn main() -> Result<()> {
    let mut cases = std::env::args().skip(1).map(|name| parse(&name)).collect::<Result<Vec<_>>>()?;
    if cases.is_empty() {
        cases = USUAL.iter().map(|name| parse(name)).collect::<Result<_>>()?;
    }
    let usable = tefra_vulkan::reports().into_iter().filter(|report| report.unusable.is_none());
    let best = usable.min_by_key(|report| report.device_type).and_then(|report| report.index);
    let backend = tefra_vulkan::open(best.unwrap_or(0), Arc::default(), Arc::default())?;
    let limits = backend.capabilities().gpu.ok_or("the device has no GPU limits")?;
    eprintln!("{}: {limits:?}", backend.report().name);
    println!(
        "case,m,n,k,tile_m,tile_n,tile_k,thread_m,thread_n,slices,tensor_stages,chunk,microseconds,tflops,error,sound"
    );
    // One failure must not cost the figures of the other cases.
    let failure = |case: &Case| sweep(&*backend, &limits, case).err().map(|error| format!("{}: {error}", case.name));
    let failures: Vec<_> = cases.iter().filter_map(failure).inspect(|failure| eprintln!("{failure}")).collect();
    if failures.is_empty() { Ok(()) } else { Err(format!("{} cases failed", failures.len()).into()) }
}
