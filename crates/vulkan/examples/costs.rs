//! Measures what the back end itself costs on the best device: allocations, copies, launches and timing.
//!
//! `cargo run --release -p tefra-vulkan --example costs`

use std::sync::Arc;
use std::time::{Duration, Instant};

use tefra_graph::{Binary, DType, DispatchIds, Slot};
use tefra_plan::{
    Access, Backend, BackendError, Buffer, BufferId, FaultCell, Instr, KernelKind, Kind, Launch, Offset, Place, Plan,
    Program, Reg, SizeMode, Step, Store, Strides, Ty,
};
use tefra_profiler::{Profiler, Timing};

type Result<T> = std::result::Result<T, BackendError>;

/// A step that adds one of several scalars to a buffer in place. Neighbouring steps differ in their kernels.
fn step(index: usize, level: usize, elements: usize) -> Step {
    let (buffer, axes) = (BufferId(index as u32 % 2), [Strides::strided(elements, 1)].into());
    let access = Access { buffer, dtype: DType::F32, offset: Offset::default(), axes };
    let sums = (0..=index as u32 % 5).map(|sum| Kind::Binary(Binary::Add, Reg(sum + 1), Reg(0)));
    let kinds = [Kind::Scalar(Slot(0)), Kind::Load(access.clone())].into_iter().chain(sums);
    let expr: Vec<_> = kinds.map(|kind| Instr { ty: Ty::F32, kind }).collect();
    let stores = vec![Store { value: Reg(expr.len() as u32 - 1), to: access, per_row: false }];
    Step {
        kind: KernelKind::Elementwise,
        axes: vec![elements],
        expr,
        stores,
        level: level as u32,
        stable_sizes: None,
        parts: 1,
    }
}

struct Job<'a> {
    backend: &'a dyn Backend,
    plan: Plan,
    program: Program,
    buffers: [Buffer; 2],
    faults: Box<dyn FaultCell>,
}

impl<'a> Job<'a> {
    /// A plan with at most two dispatches in each level.
    fn new(backend: &'a dyn Backend, dispatches: usize, levels: usize, elements: usize) -> Result<Self> {
        let plan = Plan {
            steps: (0..dispatches).map(|index| step(index, index * levels / dispatches, elements)).collect(),
            labels: vec!["add".into(); dispatches],
            batches: std::iter::once(0..dispatches).collect(),
            buffers: (0..2).map(|binding| Place { binding, offset: 0 }).collect(),
        };
        let ones = 1f32.to_le_bytes().repeat(elements);
        let buffers = [backend.upload(&ones)?, backend.upload(&ones)?];
        Ok(Self {
            backend,
            program: backend.prepare(&plan, SizeMode::RunTime)?,
            plan,
            buffers,
            faults: backend.fault_cell()?,
        })
    }

    fn launch(&self) -> Result<()> {
        self.backend.launch(&Launch {
            plan: &self.plan,
            program: &self.program,
            bindings: &[&*self.buffers[0], &*self.buffers[1]],
            scalars: &[0.5f32.to_bits().into()],
            faults: &*self.faults,
            serial: 0,
            ids: DispatchIds::reserve(self.plan.steps.len()),
        })
    }
}

/// Microseconds for one call of `work`: the median over rounds of `calls` calls. `settle` runs between rounds, untimed.
fn microseconds<T>(calls: u32, work: impl Fn() -> Result<T>, settle: impl Fn() -> Result<()>) -> Result<f64> {
    let (begun, mut rounds) = (Instant::now(), Vec::new());
    while rounds.len() < 3 || begun.elapsed() < Duration::from_millis(100) {
        let start = Instant::now();
        (0..calls).try_for_each(|_| work().map(drop))?;
        rounds.push(start.elapsed());
        settle()?;
    }
    rounds.sort_unstable();
    Ok(rounds[rounds.len() / 2].as_secs_f64() * 1e6 / f64::from(calls))
}

fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    if let Some(reason) = tefra_vulkan::unavailable() {
        return Err(reason.to_string().into());
    }
    let usable = tefra_vulkan::reports().into_iter().filter(|report| report.unusable.is_none());
    let report = usable.min_by_key(|report| report.device_type).expect("a device is usable");
    let (profiler, start) = (Arc::new(Profiler::default()), Instant::now());
    let backend = &*tefra_vulkan::open(report.index.expect("it has an index"), profiler.clone(), Arc::default())?;
    println!("{} ({}), opened in {:.0?}; all figures in microseconds", report.name, report.driver, start.elapsed());
    let idle = || backend.synchronize();

    println!("allocate and drop: {:.3}", microseconds(1000, || backend.allocate(4096), idle)?);
    for bytes in [4, 200_000, 64 << 20] {
        let data = vec![1; bytes];
        let (buffer, back) = (backend.upload(&data)?, std::cell::RefCell::new(data.clone()));
        let up = microseconds(1, || backend.upload(&data), idle)?;
        let down = microseconds(1, || backend.download(&*buffer, 0, &mut back.borrow_mut()), idle)?;
        println!("{bytes} bytes: upload {up:.1}, download {down:.1}");
    }

    profiler.set_capacity(64);
    for (dispatches, levels, elements) in [(1, 1, 64), (12, 8, 1 << 12), (25, 14, 1 << 22)] {
        let job = Job::new(backend, dispatches, levels, elements)?;
        for (timing, name) in [(Timing::Off, "off"), (Timing::On, "on"), (Timing::Isolated, "isolated")] {
            profiler.set_timing(timing);
            let host = microseconds(2, || job.launch(), idle)?;
            let alone = microseconds(1, || job.launch().and_then(|()| idle()), idle)?;
            let stream = microseconds(100, || job.launch(), || Ok(()))?;
            idle()?;
            println!(
                "{dispatches} dispatches in {levels} levels, timing {name}: \
                 host {host:.1}, launch and wait {alone:.1}, back to back {stream:.1}"
            );
        }
    }
    Ok(())
}
