//! Measuring a device for its machine file, with micro-benchmarks that each isolate one figure. They are written with
//! tensors, as a script would be. This crate knows no model, so no model's step is among them.

mod results;

use std::time::{Duration, Instant};

use tefra_attribution::{Capture, DeviceInfo, Report, Row};
use tefra_decisions::LogEntry;
use tefra_machine::{Bandwidth, Bytes, Cost, Machine, Managed, Quantity, Scope, quoted};
use tefra_profiler::Timing;
use tefra_runtime::DeviceType;
use tefra_tensor::internal::wrap_device;
use tefra_tensor::options::{Attention, Conv};
use tefra_tensor::{DType, Device, Error, ErrorKind, RandomState, Result, Tensor, flush, keepdim, no_grad};

use crate::results::Results;

/// The timed windows of which a figure is the median.
const WINDOWS: usize = 5;
/// The runs after which a plan has its specialized kernels.
const WARM_UP: usize = 4;
/// The windows for which a GPU is kept busy before a peak is measured. Its clock can fall to a fifth while kernels compile.
const CLOCK_RAMP_WINDOWS: u32 = 24;
/// More submissions than a window has.
const PROFILED_SUBMISSIONS: usize = 4096;
/// The dispatches in a chain of tiny ones.
const CHAIN: usize = 128;

/// How to measure a device, and write its machine file.
#[derive(Clone, Copy, Debug)]
#[must_use = "nothing is measured until `run` is called"]
pub struct Probe {
    window: Duration,
}

impl Default for Probe {
    fn default() -> Self {
        Self { window: Duration::from_millis(50) }
    }
}

/// The time and the work of one run of a micro-benchmark.
#[derive(Clone, Copy)]
struct Measurement {
    seconds: f64,
    flops: f64,
    bytes: f64,
    dispatches: f64,
}

/// The median of several trials.
fn median(mut trial: impl FnMut() -> Result<f64>) -> Result<f64> {
    let mut figures = (0..WINDOWS).map(|_| trial()).collect::<Result<Vec<_>>>()?;
    figures.sort_by(f64::total_cmp);
    Ok(figures[WINDOWS / 2])
}

fn timed(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work().map(|()| start.elapsed().as_secs_f64())
}

fn repeat(device: &Device, work: impl Fn() -> Tensor, runs: usize) -> Result<()> {
    for _ in 0..runs {
        let _kept = no_grad(&work);
        flush()?;
    }
    device.synchronize()
}

/// Dispatches that each need the one before, and cannot be fused: they reduce along alternate axes.
fn chain(start: &Tensor, length: usize) -> Tensor {
    (0..length).fold(start.clone(), |x, link| &x - x.amax(keepdim(link % 2)))
}

impl Probe {
    /// With windows of 50 ms.
    pub fn new() -> Self {
        Self::default()
    }

    /// About how long each of a figure's five timed windows lasts. Problems grow until they take a twentieth of it, so a
    /// much shorter one measures caches and latencies in place of peaks.
    pub fn window(self, window: Duration) -> Self {
        Self { window }
    }

    /// Measures a device, on which nothing else should be running. The result displays as its file.
    pub fn run(self, device: &Device) -> Result<Machine> {
        let _waiting = device.wait_for_kernels();
        let problem = match device.declared_machine() {
            _ if device.report().device_type == DeviceType::Dry => "it computes nothing",
            Some(_) => "it has a declared machine, which would change what is measured",
            None => return RandomState::current().apply(|| self.measure_all(device)),
        };
        Err(Error::new(ErrorKind::Unsupported, format_args!("{device} cannot be probed: {problem}")))
    }

    fn ramp_up_clock(self, device: &Device, work: impl Fn() -> Tensor) -> Result<()> {
        repeat(device, &work, WARM_UP)?;
        let start = Instant::now();
        while device.report().device_type != DeviceType::Cpu && start.elapsed() < self.window * CLOCK_RAMP_WINDOWS {
            repeat(device, &work, 4 * WARM_UP)?;
        }
        Ok(())
    }

    /// The time inside submissions, where the device has a clock.
    fn measure(self, device: &Device, work: impl Fn() -> Tensor) -> Result<Measurement> {
        let repeat = |runs: usize| repeat(device, &work, runs);
        repeat(WARM_UP)?;
        let runs = ((self.window.as_secs_f64() / timed(|| repeat(1))?) as usize).clamp(1, 200);
        let (report, clock_advances) = (device.report(), device.clock_advances());
        let info = DeviceInfo { is_gpu: report.index.is_some(), clock_advances, ..DeviceInfo::default() };
        let mut run = Measurement { seconds: 0.0, flops: 0.0, bytes: 0.0, dispatches: 0.0 };
        run.seconds = median(|| {
            let capture = Capture::start(device.profiler(), device.decisions(), Timing::On, PROFILED_SUBMISSIONS);
            repeat(runs)?;
            let report = Report::new(&capture.window(info.clone()));
            let each = |figure: fn(&Row) -> u64| report.by_kernel.iter().map(figure).sum::<u64>() as f64 / runs as f64;
            (run.flops, run.bytes, run.dispatches) =
                (each(|row| row.flops), each(|row| row.bytes), each(|row| row.count));
            Ok((report.wall_ms - report.host_ms.unwrap_or(0.0)).max(1e-6) / 1e3 / runs as f64)
        })?;
        Ok(run)
    }

    /// Measures a problem at sizes that grow by a factor, until it takes so many twentieths of a window.
    fn sweep_sizes<W: Fn() -> Tensor>(
        self,
        device: &Device,
        (sizes, factor, twentieths): (std::ops::RangeInclusive<usize>, usize, f64),
        make: impl Fn(usize) -> W,
    ) -> Result<Vec<(usize, Measurement)>> {
        let (mut size, mut runs) = (*sizes.start(), Vec::new());
        loop {
            let work = make(size);
            device.synchronize()?;
            let is_last = factor * size > *sizes.end();
            if is_last {
                self.ramp_up_clock(device, &work)?;
            }
            let run = self.measure(device, work)?;
            runs.push((size, run));
            if is_last || run.seconds >= self.window.as_secs_f64() * twentieths / 20.0 {
                return Ok(runs);
            }
            size *= factor;
        }
    }

    /// The host's seconds for a submission, a launch and a recorded operation, from a run of `CHAIN` tiny dispatches.
    fn host_latencies(self, device: &Device, tiny: Measurement) -> Result<[f64; 3]> {
        let x = Tensor::randn([8, 8], device);
        let time_flush = |length: usize| {
            let once = || {
                let _kept = chain(&x, length);
                timed(flush).and_then(|seconds| device.synchronize().map(|()| seconds))
            };
            (0..WARM_UP).try_for_each(|_| once().map(drop))?;
            median(|| median(once))
        };
        let (one, all) = (time_flush(1)?, time_flush(CHAIN)?);
        // On the CPU a flush runs its kernels too.
        let running = if device.report().device_type == DeviceType::Cpu { tiny.seconds / tiny.dispatches } else { 0.0 };
        Ok([one, (all - one) / (tiny.dispatches - 1.0) - running, recording_latency(self.window)?])
    }

    fn arithmetic(self, device: &Device, dispatch: f64, results: &mut Results) -> Result<()> {
        let largest = |runs: Vec<(usize, Measurement)>| *runs.last().expect("the first size is always measured");
        let square = |size: usize, dtype| Tensor::randn([size, size], device).to_dtype(dtype);
        let mut start = 0.0;
        for dtype in [DType::F32, DType::BF16, DType::F16] {
            let (size, run) = largest(self.sweep_sizes(device, (64..=4096, 4, 1.0), |size| {
                let (a, b) = (square(size, dtype), square(size, dtype));
                move || a.matmul(&b)
            })?);
            results.rate(dtype.name(), run.flops / run.seconds, &format!("a GEMM of {size} x {size} x {size}"));
            if dtype == DType::F32 {
                let side = (size / 8).max(16);
                let small = square(side, dtype) / (side as f64).sqrt();
                let chained = self.measure(device, || (0..16).fold(small.clone(), |x, _| x.matmul(&small)))?;
                start = (chained.seconds - chained.flops * run.seconds / run.flops) / 16.0 - dispatch;
            }
        }
        results.latency("product", start, "what a small GEMM takes beyond its arithmetic and its dispatch");

        for (dtype, prefix) in [(DType::F32, ""), (DType::BF16, "bf16_"), (DType::F16, "f16_")] {
            let random = |shape: [usize; 4]| Tensor::randn(shape, device).to_dtype(dtype);
            let (images, run) = largest(self.sweep_sizes(device, (1..=512, 8, 1.0), |images| {
                let weight = random([128, 128, 3, 3]);
                let convolve = move |x: &Tensor| x.conv2d_with(&weight, None, Conv::new().padding(1));
                // The first convolution leaves the images in the layout of the second.
                let x = convolve(&random([images, 128, 16, 16]));
                move || convolve(&x)
            })?);
            let method = format!("3 x 3 from 128 channels to 128, on {images} images of 16 x 16");
            results.rate(&format!("{prefix}convolution"), run.flops / run.seconds, &method);

            let (heads, run) = largest(self.sweep_sizes(device, (1..=512, 8, 1.0), |heads| {
                let [query, key, value] = [(); 3].map(|()| random([1, heads, 512, 64]));
                move || query.scaled_dot_product_attention_with(&key, &value, Attention::new().is_causal(true))
            })?);
            let method = format!("causal, in {heads} heads of 512 x 64");
            results.rate(&format!("{prefix}attention"), run.flops / run.seconds, &method);
        }

        let (_, run) = largest(self.sweep_sizes(device, (1 << 12..=1 << 24, 4, 1.0), |count| {
            let x = Tensor::randn(count, device);
            move || (0..4).fold(x.clone(), |y, _| (((&y * &y + 1.0) * &x - &y) * 0.5 + &x).tanh())
        })?);
        results.rate("elementwise", run.flops / run.seconds, "a fused chain in which one operation of seven is tanh");
        Ok(())
    }

    /// Adds the main space with its bandwidth, and a cache if the measurements show one.
    fn memory(self, device: &Device, main: &str, dispatch: f64, results: &mut Results) -> Result<()> {
        let most = device.machine().main().capacity.map_or(u64::MAX, |capacity| capacity.0 / 64).min(1 << 27);
        let runs = self.sweep_sizes(device, (1 << 14..=most as usize, 2, 4.0), |count| {
            let [a, b] = [(); 2].map(|()| Tensor::randn(count, device));
            move || &a + &b
        })?;
        let rate = |run: &Measurement| run.bytes / (run.seconds - dispatch).max(run.seconds / 2.0);
        let method = |run: &Measurement| format!("a sum of two vectors, {} in all", Bytes(run.bytes as u64).rounded());
        let (_, largest) = runs.last().expect("the first size is always measured");
        let bandwidth = results.bandwidth(&format!("{main}.bandwidth"), rate(largest), &method(largest));
        results.machine.space(main).bandwidth = Some(Bandwidth::PerSecond(bandwidth));
        if let Some((_, run)) = runs.iter().rfind(|(_, run)| rate(run) >= 1.5 * rate(largest)) {
            let (size, how) = (Bytes(run.bytes as u64), "the largest such sum that is half as fast again as the last");
            results.machine.measured("CACHE.capacity", Quantity::Size(size), how);
            let bandwidth = results.bandwidth("CACHE.bandwidth", rate(run), &method(run));
            let cache = results.machine.space("CACHE");
            (cache.within, cache.managed) = (Some(main.into()), Some(Managed::Cached));
            (cache.capacity, cache.bandwidth) = (Some(size), Some(Bandwidth::PerSecond(bandwidth)));
        }
        Ok(())
    }

    fn links(self, device: &Device, main: &str, results: &mut Results) -> Result<()> {
        let bytes = vec![1_u8; ((self.window.as_secs_f64() * 1e9) as usize).clamp(1 << 16, 64 << 20) / 4 * 4];
        let upload = || Tensor::from_bytes(&bytes, DType::I32, bytes.len() / 4, device);
        let tensor = upload();
        let up = median(|| timed(|| Ok(upload()).and_then(|_kept| device.synchronize())))?;
        let down = median(|| timed(|| tensor.to_bytes().map(drop)))?;
        let method = format!("a tensor of {}, with its copy on the host", Bytes(bytes.len() as u64).rounded());
        for (from, to, seconds) in [(Machine::HOST_MEMORY, main, up), (main, Machine::HOST_MEMORY, down)] {
            let rate = results.bandwidth(&format!("{from} -> {to}"), bytes.len() as f64 / seconds, &method);
            results.machine.link(from, to, Cost::Rate(rate));
        }
        Ok(())
    }

    fn measure_all(self, device: &Device) -> Result<Machine> {
        let (report, derived, mut results) = (device.report(), device.machine(), Results::default());
        let main = &derived.main().name;
        let x = Tensor::randn([8, 8], device);
        let tiny = self.measure(device, || chain(&x, CHAIN))?;
        let dispatch = tiny.seconds / tiny.dispatches;
        results.latency("dispatch", dispatch, "a chain of tiny reductions, each of which waits for the last");

        // A shared host can run at half speed for seconds, so it is timed at moments that are far apart.
        let early = self.host_latencies(device, tiny)?;
        self.arithmetic(device, dispatch, &mut results)?;
        let midway = self.host_latencies(device, tiny)?;
        self.memory(device, main, dispatch, &mut results)?;
        results.host_latencies([early, midway, self.host_latencies(device, tiny)?]);

        results.machine.spaces[0].capacity = derived.main().capacity;
        let mut reported = vec![(format!("{main}.capacity"), derived.main().capacity.map(Quantity::Size))];
        if let Some(shared) = derived.shared_memory() {
            let space = results.machine.space("SMEM");
            (space.within, space.scope) = (Some(main.clone()), Scope::Sm);
            (space.capacity, space.replicas) = (shared.capacity, shared.replicas);
            reported.push(("SMEM.capacity".into(), shared.capacity.map(Quantity::Size)));
            reported.push(("SMEM.replicas".into(), shared.replicas.map(Quantity::Count)));
            self.links(device, main, &mut results)?;
        }
        for (figure, value) in reported {
            value.into_iter().for_each(|value| results.machine.measured(&figure, value, "the system's report"));
        }
        let name = quoted(&format!("{}, {}", report.name, report.driver));
        results.machine.title = Some(format!("{name}, as probed by Tefra {}", env!("CARGO_PKG_VERSION")));
        Ok(results.machine.build(&format!("the probe of {device}"), Some("Device"))?)
    }
}

/// The host's seconds for each operation that it records, on a device that computes nothing.
fn recording_latency(window: Duration) -> Result<f64> {
    let device = wrap_device(tefra_predict::dry_device()?);
    let [x, weight] = [(); 2].map(|()| Tensor::randn([8, 8], &device).with_grad());
    let once = || {
        let _kept = (0..CHAIN).fold(x.clone(), |y, _| (y.matmul(&weight) + &x).relu()).sum(..).backward();
        // An optimizer's arithmetic, on scalars and with no gradient, is recorded several times as fast.
        let _moved = no_grad(|| (0..CHAIN).fold(x.clone(), |y, _| y * 0.9 + &x * 0.1));
        flush()
    };
    device.decisions().set_capacity(1);
    (0..WARM_UP).try_for_each(|_| once())?;
    let operations = match device.decisions().entries().last() {
        Some(LogEntry::Flush(record)) => record.sites.len(),
        _ => unreachable!("the log keeps the last flush"),
    };
    device.decisions().set_capacity(0);
    let runs = (window.as_secs_f64() / timed(once)?).clamp(1.0, 1000.0) as usize;
    Ok(median(|| timed(|| (0..runs).try_for_each(|_| once())))? / (runs * operations) as f64)
}
