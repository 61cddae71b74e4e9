//! Measuring a device with micro-benchmarks, each of which isolates one figure. No model's step is among them.

use std::time::{Duration, Instant};

use tefra_decisions::Entry;
use tefra_machine::{Bandwidth, Bytes, Machine, Picoseconds, Quantity, quoted};
use tefra_tensor::internal::wrap_device;

use crate::device::DeviceType;
use crate::options::{Attention, Conv};
use crate::{DType, Device, Error, ErrorKind, RandomState, Result, Tensor, keepdim, no_grad, profile};

const WINDOWS: usize = 5;
/// The runs after which a plan has its specialized kernels.
const WARM_UP: usize = 4;
/// The windows for which a GPU is kept busy before a peak is measured. Its clock can fall to a fifth while kernels compile.
const WAKING: u32 = 24;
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

/// One run of some work on the device.
#[derive(Clone, Copy)]
struct Run {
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
        crate::flush()?;
    }
    device.synchronize()
}

/// To three digits, which is more than a measurement repeats to.
fn rounded(figure: f64) -> u64 {
    let step = 10_u64.pow((figure.max(1.0).log10() as u32).saturating_sub(2).min(16));
    ((figure / step as f64).round() as u64).max(1).saturating_mul(step)
}

/// Dispatches that each need the one before, and cannot be fused: they reduce along alternate axes.
fn chain(start: &Tensor, length: usize) -> Tensor {
    (0..length).fold(start.clone(), |x, link| &x - x.amax(keepdim(link % 2)))
}

/// A file in the making.
#[derive(Default)]
struct Sheet {
    compute: String,
    evidence: String,
}

impl Sheet {
    fn measured(&mut self, name: &str, value: Quantity, method: &str) -> Quantity {
        self.evidence += &format!("measured {name}: {value} {}\n", quoted(method));
        value
    }

    fn bandwidth(&mut self, name: &str, per_second: f64, method: &str) -> Quantity {
        self.measured(name, Quantity::Bandwidth(Bandwidth::PerSecond(Bytes(rounded(per_second)))), method)
    }

    fn compute(&mut self, field: &str, value: Quantity, method: &str) {
        self.measured(&format!("Cores.{field}"), value, method);
        self.compute += &format!("{field}: {value}\n");
    }

    fn rate(&mut self, field: &str, run: Run, method: &str) {
        self.compute(field, Quantity::Rate(rounded(run.flops / run.seconds)), method);
    }

    /// A difference of times that noise has made negative stands as the least time that a file can hold.
    fn latency(&mut self, field: &str, seconds: f64, method: &str) {
        self.compute(field, Quantity::Time(Picoseconds(rounded(seconds * 1e12))), method);
    }

    /// Keeps the fastest trial of each, since other work can only slow one.
    fn host(&mut self, trials: [[f64; 3]; 3]) {
        let fields = [
            ("submission", "the host's time to flush one tiny dispatch"),
            ("launch", "the host's time for each further one"),
            ("record", "recording and flushing chains with and without a gradient, for each operation"),
        ];
        for (place, (field, method)) in fields.into_iter().enumerate() {
            let least = trials.iter().map(|trial| trial[place]).fold(f64::INFINITY, f64::min);
            self.latency(field, least, &format!("{method}; the least of three"));
        }
    }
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
        let problem = match device.declared_machine() {
            _ if device.report().device_type == DeviceType::Dry => "it computes nothing",
            Some(_) => "it has a declared machine, which would change what is measured",
            None => return RandomState::current().apply(|| self.measure_all(device)),
        };
        Err(Error::new(ErrorKind::Unsupported, format_args!("{device} cannot be probed: {problem}")))
    }

    fn wake(self, device: &Device, work: impl Fn() -> Tensor) -> Result<()> {
        repeat(device, &work, WARM_UP)?;
        let start = Instant::now();
        while device.report().device_type != DeviceType::Cpu && start.elapsed() < self.window * WAKING {
            repeat(device, &work, 4 * WARM_UP)?;
        }
        Ok(())
    }

    /// The time inside submissions, where the device has a clock.
    fn measure(self, device: &Device, work: impl Fn() -> Tensor) -> Result<Run> {
        let repeat = |runs: usize| repeat(device, &work, runs);
        repeat(WARM_UP)?;
        let runs = ((self.window.as_secs_f64() / timed(|| repeat(1))?) as usize).clamp(1, 200);
        let mut run = Run { seconds: 0.0, flops: 0.0, bytes: 0.0, dispatches: 0.0 };
        run.seconds = median(|| {
            let (ran, report) = profile::run(device, || repeat(runs))?;
            let each = |figure: fn(&profile::Row) -> u64| {
                report.by_kernel.iter().map(figure).sum::<u64>() as f64 / runs as f64
            };
            (run.flops, run.bytes, run.dispatches) =
                (each(|row| row.flops), each(|row| row.bytes), each(|row| row.count));
            ran.map(|()| (report.wall_ms - report.host_ms.unwrap_or(0.0)).max(1e-6) / 1e3 / runs as f64)
        })?;
        Ok(run)
    }

    /// Measures a problem at sizes that grow by a factor, until it takes so many twentieths of a window.
    fn grow<W: Fn() -> Tensor>(
        self,
        device: &Device,
        (sizes, factor, twentieths): (std::ops::RangeInclusive<usize>, usize, f64),
        make: impl Fn(usize) -> W,
    ) -> Result<Vec<(usize, Run)>> {
        let (mut size, mut runs) = (*sizes.start(), Vec::new());
        loop {
            let work = make(size);
            device.synchronize()?;
            let is_last = factor * size > *sizes.end();
            if is_last {
                self.wake(device, &work)?;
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
    fn host(self, device: &Device, tiny: Run) -> Result<[f64; 3]> {
        let x = Tensor::randn([8, 8], device);
        let flush = |length: usize| {
            let once = || {
                let _kept = chain(&x, length);
                timed(crate::flush).and_then(|seconds| device.synchronize().map(|()| seconds))
            };
            (0..WARM_UP).try_for_each(|_| once().map(drop))?;
            median(|| median(once))
        };
        let (one, all) = (flush(1)?, flush(CHAIN)?);
        // On the CPU a flush runs its kernels too.
        let running = if device.report().device_type == DeviceType::Cpu { tiny.seconds / tiny.dispatches } else { 0.0 };
        Ok([one, (all - one) / (tiny.dispatches - 1.0) - running, recording(self.window)?])
    }

    fn arithmetic(self, device: &Device, dispatch: f64, sheet: &mut Sheet) -> Result<()> {
        let largest = |runs: Vec<(usize, Run)>| *runs.last().expect("the first size is always measured");
        let square = |size: usize, dtype| Tensor::randn([size, size], device).to_dtype(dtype);
        let mut start = 0.0;
        for dtype in [DType::F32, DType::BF16, DType::F16] {
            let (size, run) = largest(self.grow(device, (64..=4096, 4, 1.0), |size| {
                let (a, b) = (square(size, dtype), square(size, dtype));
                move || a.matmul(&b)
            })?);
            sheet.rate(dtype.name(), run, &format!("a product of {size} x {size} x {size}"));
            if dtype == DType::F32 {
                let side = (size / 8).max(16);
                let small = square(side, dtype) / (side as f64).sqrt();
                let chained = self.measure(device, || (0..16).fold(small.clone(), |x, _| x.matmul(&small)))?;
                start = (chained.seconds - chained.flops * run.seconds / run.flops) / 16.0 - dispatch;
            }
        }
        sheet.latency("product", start, "what a small product takes beyond its arithmetic and its dispatch");

        for (dtype, prefix) in [(DType::F32, ""), (DType::BF16, "bf16_"), (DType::F16, "f16_")] {
            let random = |shape: [usize; 4]| Tensor::randn(shape, device).to_dtype(dtype);
            let (images, run) = largest(self.grow(device, (1..=512, 8, 1.0), |images| {
                let weight = random([128, 128, 3, 3]);
                let convolve = move |x: &Tensor| x.conv2d_with(&weight, None, Conv::new().padding(1));
                // The first convolution leaves the images in the layout of the second.
                let x = convolve(&random([images, 128, 16, 16]));
                move || convolve(&x)
            })?);
            let method = format!("3 x 3 from 128 channels to 128, on {images} images of 16 x 16");
            sheet.rate(&format!("{prefix}convolution"), run, &method);

            let (heads, run) = largest(self.grow(device, (1..=512, 8, 1.0), |heads| {
                let [query, key, value] = [(); 3].map(|()| random([1, heads, 512, 64]));
                move || query.scaled_dot_product_attention_with(&key, &value, Attention::new().is_causal(true))
            })?);
            sheet.rate(&format!("{prefix}attention"), run, &format!("causal, in {heads} heads of 512 x 64"));
        }

        let (_, run) = largest(self.grow(device, (1 << 12..=1 << 24, 4, 1.0), |count| {
            let x = Tensor::randn(count, device);
            move || (0..4).fold(x.clone(), |y, _| (((&y * &y + 1.0) * &x - &y) * 0.5 + &x).tanh())
        })?);
        sheet.rate("elementwise", run, "a fused chain in which one operation of seven is tanh");
        Ok(())
    }

    /// Returns the fields of the main space's bandwidth, and the block of a cache if one shows.
    fn memory(self, device: &Device, main: &str, dispatch: f64, sheet: &mut Sheet) -> Result<(Quantity, String)> {
        let most = device.machine().main().capacity.map_or(u64::MAX, |capacity| capacity.0 / 64).min(1 << 27);
        let runs = self.grow(device, (1 << 14..=most as usize, 2, 4.0), |count| {
            let [a, b] = [(); 2].map(|()| Tensor::randn(count, device));
            move || &a + &b
        })?;
        let rate = |run: &Run| run.bytes / (run.seconds - dispatch).max(run.seconds / 2.0);
        let method = |run: &Run| format!("a sum of two vectors, {} in all", Bytes(run.bytes as u64).rounded());
        let (_, largest) = runs.last().expect("the first size is always measured");
        let bandwidth = sheet.bandwidth(&format!("{main}.bandwidth"), rate(largest), &method(largest));
        let cache = runs.iter().rfind(|(_, run)| rate(run) >= 1.5 * rate(largest)).map(|(_, run)| {
            let size = Quantity::Size(Bytes(run.bytes as u64));
            sheet.measured("CACHE.capacity", size, "the largest such sum that is half as fast again as the last");
            let bandwidth = sheet.bandwidth("CACHE.bandwidth", rate(run), &method(run));
            format!(
                "Memory CACHE {{ within: Memory::{main}, capacity: {size}, bandwidth: {bandwidth}, managed: cached }}"
            )
        });
        Ok((bandwidth, cache.unwrap_or_default()))
    }

    fn links(self, device: &Device, main: &str, sheet: &mut Sheet) -> Result<String> {
        let bytes = vec![1_u8; ((self.window.as_secs_f64() * 1e9) as usize).clamp(1 << 16, 64 << 20) / 4 * 4];
        let upload = || Tensor::from_bytes(&bytes, DType::I32, bytes.len() / 4, device);
        let tensor = upload();
        let up = median(|| timed(|| Ok(upload()).and_then(|_kept| device.synchronize())))?;
        let down = median(|| timed(|| tensor.to_bytes().map(drop)))?;
        let links =
            [(Machine::HOST_MEMORY, main, up), (main, Machine::HOST_MEMORY, down)].map(|(from, to, seconds)| {
                let method = format!("a tensor of {}, with its copy on the host", Bytes(bytes.len() as u64).rounded());
                let rate = sheet.bandwidth(&format!("{from} -> {to}"), bytes.len() as f64 / seconds, &method);
                format!("transfer Memory::{from} -> Memory::{to} : {rate}\n")
            });
        Ok(links.concat())
    }

    fn measure_all(self, device: &Device) -> Result<Machine> {
        let (report, derived, mut sheet) = (device.report(), device.machine(), Sheet::default());
        let main = &derived.main().name;
        let x = Tensor::randn([8, 8], device);
        let tiny = self.measure(device, || chain(&x, CHAIN))?;
        let dispatch = tiny.seconds / tiny.dispatches;
        sheet.latency("dispatch", dispatch, "a chain of tiny reductions, each of which waits for the last");

        // A shared host can be half as fast for seconds on end, so it is timed at moments that lie far apart.
        let early = self.host(device, tiny)?;
        self.arithmetic(device, dispatch, &mut sheet)?;
        let midway = self.host(device, tiny)?;
        let (bandwidth, mut spaces) = self.memory(device, main, dispatch, &mut sheet)?;
        sheet.host([early, midway, self.host(device, tiny)?]);

        let mut reported = |space: &str, field: &str, value: Option<Quantity>| {
            let value = value.map(|value| sheet.measured(&format!("{space}.{field}"), value, "the system's report"));
            value.map_or(String::new(), |value| format!("{field}: {value}"))
        };
        let capacity = reported(main, "capacity", derived.main().capacity.map(Quantity::Size));
        let mut links = String::new();
        if let Some(shared) = derived.shared_memory() {
            let capacity = reported("SMEM", "capacity", shared.capacity.map(Quantity::Size));
            let replicas = reported("SMEM", "replicas", shared.replicas.map(Quantity::Count));
            spaces += &format!("Memory SMEM {{ within: Memory::{main}, scope: sm, {capacity} {replicas} }}");
            links = self.links(device, main, &mut sheet)?;
        }
        let title = quoted(&format!("{}, {}", report.name, report.driver));
        let Sheet { compute, evidence } = sheet;
        let text = format!(
            "// {title}, as probed by Tefra {}
             Memory {main} {{ {capacity} bandwidth: {bandwidth} }} {spaces}
             Topology Device {{ memory: Memory::{main}, {links} }}
             Compute Cores {{ {compute} }} Evidence {{ {evidence} }}",
            env!("CARGO_PKG_VERSION"),
        );
        Ok(Machine::parse(&format!("the probe of {device}"), &text)?)
    }
}

/// The host's seconds for each operation that it records, on a device that computes nothing.
fn recording(window: Duration) -> Result<f64> {
    let device = wrap_device(tefra_runtime::Device::idle()?);
    let [x, weight] = [(); 2].map(|()| Tensor::randn([8, 8], &device).with_grad());
    let once = || {
        let _kept = (0..CHAIN).fold(x.clone(), |y, _| (y.matmul(&weight) + &x).relu()).sum(..).backward();
        // An optimizer's arithmetic, on scalars and with no gradient, is recorded several times as fast.
        let _moved = no_grad(|| (0..CHAIN).fold(x.clone(), |y, _| y * 0.9 + &x * 0.1));
        crate::flush()
    };
    device.decisions().set_capacity(1);
    (0..WARM_UP).try_for_each(|_| once())?;
    let operations = match device.decisions().entries().last() {
        Some(Entry::Flush(record)) => record.sites.len(),
        _ => unreachable!("the log keeps the last flush"),
    };
    device.decisions().set_capacity(0);
    let runs = (window.as_secs_f64() / timed(once)?).clamp(1.0, 1000.0) as usize;
    Ok(median(|| timed(|| (0..runs).try_for_each(|_| once())))? / (runs * operations) as f64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_spell_of_the_host_does_not_reach_the_file() {
        let mut sheet = Sheet::default();
        sheet.host([[16e-6, 2e-6, 500e-9], [8e-6, 3e-6, 400e-9], [9e-6, 1e-6, 250e-9]]);
        assert_eq!(sheet.compute, "submission: 8 us\nlaunch: 1 us\nrecord: 250 ns\n");
    }
}
