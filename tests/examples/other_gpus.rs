//! Compiles the kernels of `tefra doctor` and of the benchmark workloads, and runs none. `tests/run-other-gpus` calls it.
//!
//! `other_gpus spills [WORKLOAD..]` builds them with the first Vulkan driver, prints their registers and spills, and fails
//! if any spills more than the book says. `other_gpus metal DIR [WORKLOAD..]` writes the SPIR-V that MoltenVK would get on an Apple GPU.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::{Arc, Mutex};

use tefra::DType;
use tefra::device::PipelineStatistics;
use tefra_kernels::Kernel;
use tefra_models::{Bench, Workload};
use tefra_plan::{
    Backend, BackendError, Buffer, Capabilities, DeviceReport, DiskCache, Fault, FaultCell, GpuLimits, IntegerUnits,
    Launch, Memory, Plan, Program, SizeMode,
};

type Result<T> = std::result::Result<T, BackendError>;
type Compile = dyn Fn(&Plan, SizeMode) -> Result<()> + Send + Sync;

/// The chips, kernels and counts in the book's table of spills.
const KNOWN_SPILLS: [(&str, &str, u64); 4] = [
    ("NAVI21", "sum+", 15),
    ("NAVI31", "sum+", 3),
    ("NAVI31", "attention_key_value_grad", 51),
    ("NAVI31", "attention_query_grad", 20),
];

/// What MoltenVK reports of an M1.
const APPLE: GpuLimits = GpuLimits {
    workgroup_invocations: 1024,
    shared_bytes: 32_768,
    push_constant_bytes: 256,
    compute_units: 8,
    subgroup_width: Some(32),
    registers: 128,
    int64: true,
    storage8: true,
    storage16: true,
    preserves_special_floats: true,
    ..GpuLimits::MINIMUM
};

/// A back end that compiles each plan, with its sizes and without, and whose memory reads as zeros.
struct CompileOnly(Capabilities, Box<Compile>);

struct Nothing;

impl Memory for Nothing {}

impl FaultCell for Nothing {
    fn peek(&self) -> Option<Fault> {
        None
    }
}

impl Backend for CompileOnly {
    fn report(&self) -> DeviceReport {
        DeviceReport::dry()
    }

    fn capabilities(&self) -> Capabilities {
        self.0.clone()
    }

    fn allocate(&self, _: usize) -> Result<Buffer> {
        Ok(Box::new(Nothing))
    }

    fn upload(&self, _: &[u8]) -> Result<Buffer> {
        Ok(Box::new(Nothing))
    }

    fn download(&self, _: &dyn Memory, _: usize, into: &mut [u8]) -> Result<()> {
        into.fill(0);
        Ok(())
    }

    fn is_ready(&self, _: &dyn Memory) -> Result<bool> {
        Ok(true)
    }

    fn fault_cell(&self) -> Result<Box<dyn FaultCell>> {
        Ok(Box::new(Nothing))
    }

    fn prepare(&self, plan: &Plan, _: SizeMode) -> Result<Program> {
        for sizes in [SizeMode::RunTime, SizeMode::Specialized] {
            // The doctor would take an error for one more failed check, and here all its checks fail.
            self.1(plan, sizes).unwrap_or_else(|error| panic!("{error}"));
        }
        Ok(Box::new(Nothing))
    }

    fn launch(&self, _: &Launch<'_>) -> Result<()> {
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn release_memory(&self) {}

    fn clock_advances(&self) -> bool {
        false
    }
}

/// Runs the doctor and two steps of each workload, or those that are named, in its usual precision and in `half`.
fn rehearse(backend: CompileOnly, names: &[String]) -> tefra::Result<()> {
    let device = tefra_runtime::Device::with_backend(|_, _| Ok(Box::new(backend)))?;
    let device = tefra_tensor::internal::wrap_device(device);
    let is_wanted = |name: &str| names.is_empty() || names.iter().any(|wanted| wanted == name);
    if is_wanted("doctor") {
        tefra::doctor::examine(&device)?;
    }
    for workload in Workload::all(4096).into_iter().filter(|workload| is_wanted(workload.name())) {
        let half = device.half_dtype();
        let other = (workload.precision() == DType::BF16 && half != DType::BF16).then_some(half);
        for precision in [workload.precision()].into_iter().chain(other) {
            Bench::in_precision(workload, precision, &device)?.run(1)?;
        }
    }
    Ok(())
}

fn registers(pipeline: &PipelineStatistics) -> f64 {
    let counts = |name: &str| ["VGPRs", "Max live registers", "Register Count"].contains(&name);
    pipeline.figures.iter().find(|(name, _)| counts(name)).map_or(0.0, |figure| figure.1)
}

fn spills(names: &[String]) -> tefra::Result<bool> {
    let vulkan: Arc<dyn Backend> = tefra_vulkan::open(0, Arc::default(), Arc::default())?.into();
    // The programs are kept, because the statistics are those of live pipelines.
    let (programs, spilling) = (Mutex::new(Vec::new()), Arc::new(Mutex::new(BTreeSet::new())));
    let (driver, found) = (vulkan.clone(), spilling.clone());
    let compile = move |plan: &Plan, sizes| {
        let program = tefra_vulkan::compile_only(&*driver, plan, sizes)?;
        for (step, label) in plan.labels.iter().enumerate() {
            let (count, axes) = (driver.spills(&program, step), &plan.steps[step].axes);
            found.lock().unwrap().extend((count > 0).then(|| (count, format!("{label}, {axes:?}, {sizes:?}"))));
        }
        programs.lock().unwrap().push(program);
        Ok(())
    };
    let (report, capabilities) = (vulkan.report(), vulkan.capabilities());
    let gpu = capabilities.gpu.clone().expect("a Vulkan device has limits");
    println!("{}; {}", report.name, report.driver);
    println!(
        "subgroups of {}, {} registers, {} GFLOP in a submission, matrices: {:?}",
        gpu.subgroup_width.unwrap_or(1),
        gpu.registers,
        capabilities.submission_flops as f64 / 1e9,
        Vec::from_iter(gpu.matrices.iter().map(|shape| shape.operands.name())),
    );
    rehearse(CompileOnly(capabilities, Box::new(compile)), names)?;

    let mut by_kernel = BTreeMap::<_, Vec<_>>::new();
    for pipeline in vulkan.pipeline_statistics() {
        let kernel =
            pipeline.kernel.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap_or_default().to_owned();
        let spills = pipeline.spills().expect("the driver counts spills");
        by_kernel.entry(kernel).or_default().push((registers(&pipeline) as u64, spills));
    }
    println!("{:<28} {:>9} {:>14} {:>8}", "kernel", "pipelines", "most registers", "spilling");
    for (kernel, all) in &by_kernel {
        let (most, spilling) = (all.iter().max().map_or(0, |most| most.0), all.iter().filter(|one| one.1 > 0).count());
        println!("{kernel:<28} {:>9} {most:>14} {spilling:>8}", all.len());
    }
    let spilling = spilling.lock().unwrap();
    spilling.iter().rev().for_each(|(count, step)| println!("{count:>5} spills in {step}"));
    let is_known = |(count, step): &(u64, String)| {
        KNOWN_SPILLS
            .iter()
            .any(|(chip, kernel, most)| report.name.contains(chip) && step.starts_with(kernel) && count <= most)
    };
    Ok(!by_kernel.is_empty() && spilling.iter().all(is_known))
}

fn metal(folder: PathBuf, names: &[String]) -> tefra::Result<()> {
    let compile = move |plan: &Plan, sizes| {
        for kernel in tefra_kernels::kernels(&plan.steps, &APPLE, sizes)? {
            let Kernel::Shader(shader) = kernel else { unreachable!("only Hopper has PTX") };
            let path = folder.join(format!("{:032x}.spv", DiskCache::key(&shader.source)));
            if !path.exists() {
                let words = tefra_vulkan::spirv_for_metal("a kernel", &shader.source)?;
                std::fs::write(path, Vec::from_iter(words.into_iter().flat_map(u32::to_le_bytes))).unwrap();
            }
        }
        Ok(())
    };
    let capabilities = Capabilities {
        max_buffer_bytes: u32::MAX as usize / 256 * 256,
        max_elements: i32::MAX as usize,
        submission_flops: 16_000_000_000,
        gpu: Some(APPLE),
        integers: IntegerUnits::NONE,
    };
    rehearse(CompileOnly(capabilities, Box::new(compile)), names)
}

fn main() -> tefra::Result<ExitCode> {
    let passed = match &Vec::from_iter(std::env::args().skip(1))[..] {
        [mode, names @ ..] if mode == "spills" => spills(names)?,
        [mode, folder, names @ ..] if mode == "metal" => metal(folder.into(), names).map(|()| true)?,
        _ => {
            eprintln!("usage: other_gpus spills [WORKLOAD..] | other_gpus metal DIR [WORKLOAD..]");
            false
        }
    };
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
