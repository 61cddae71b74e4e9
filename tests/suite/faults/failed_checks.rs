//! A kernel on tensor cores that fails its check is replaced. `crates/vulkan` shows that the check finds a wrong one.

use std::sync::{Arc, Mutex};

use tefra::decisions::Topic;
use tefra::prelude::*;
use tefra_plan::{
    Backend, BackendError, Buffer, Capabilities, Counters, DeviceReport, FaultCell, Implementation, Launch,
    MatrixShape, MatrixShapes, Memory, Plan, Program, SizeMode,
};
use tefra_tests::{device, floats, stderr_alone};

/// A Vulkan device that lists matrices of `f16` until a plan uses them.
struct Boastful {
    real: Box<dyn Backend>,
    counters: Arc<Counters>,
    failures: Mutex<Vec<String>>,
}

impl Backend for Boastful {
    fn report(&self) -> DeviceReport {
        let mut report = self.real.report();
        report.failed_checks = self.failures.lock().unwrap().clone();
        report
    }

    fn capabilities(&self) -> Capabilities {
        let mut capabilities = self.real.capabilities();
        let gpu = capabilities.gpu.as_mut().unwrap();
        gpu.matrices = MatrixShapes::NONE;
        if self.failures.lock().unwrap().is_empty() {
            (gpu.matrices, gpu.subgroup_width) = (gpu.matrices.with(MatrixShape::new(DType::F16, [16; 3])), Some(32));
        }
        capabilities
    }

    fn prepare(&self, plan: &Plan, sizes: SizeMode) -> Result<Program, BackendError> {
        let gpu = self.capabilities().gpu;
        if plan.steps.iter().all(|step| step.kind.implementation(gpu.as_ref()) == Implementation::Simt) {
            return self.real.prepare(plan, sizes);
        }
        self.failures.lock().unwrap().push("matmul gave 7".into());
        self.counters.failed_checks.add(1);
        Err(BackendError::Driver("matmul gave 7".into()))
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer, BackendError> {
        self.real.allocate(bytes)
    }

    fn upload(&self, bytes: &[u8]) -> Result<Buffer, BackendError> {
        self.real.upload(bytes)
    }

    fn download(&self, memory: &dyn Memory, offset: usize, into: &mut [u8]) -> Result<(), BackendError> {
        self.real.download(memory, offset, into)
    }

    fn is_ready(&self, memory: &dyn Memory) -> Result<bool, BackendError> {
        self.real.is_ready(memory)
    }

    fn fault_cell(&self) -> Result<Box<dyn FaultCell>, BackendError> {
        self.real.fault_cell()
    }

    fn launch(&self, launch: &Launch<'_>) -> Result<(), BackendError> {
        self.real.launch(launch)
    }

    fn synchronize(&self) -> Result<(), BackendError> {
        self.real.synchronize()
    }

    fn release_memory(&self) {
        self.real.release_memory();
    }

    fn clock_advances(&self) -> bool {
        self.real.clock_advances()
    }
}

#[test]
fn the_flush_goes_on_with_the_plain_kernel_a_warning_and_a_decision() {
    let Some(index) = device().report().index else { return };
    let printed = stderr_alone(&[("TEFRA_LOG", "warn")], || {
        let boastful = tefra_runtime::Device::with_backend(|profiler, counters| {
            let real = tefra_vulkan::open(index, profiler, counters.clone())?;
            Ok(Box::new(Boastful { real, counters, failures: Mutex::default() }))
        });
        let device = tefra_tensor::internal::wrap_device(boastful.unwrap());
        device.decisions().set_capacity(100);
        assert_eq!(device.half_dtype(), DType::F16);
        let ones = Tensor::ones([32, 32], &device).to_dtype(DType::F16);
        assert_eq!(floats(&ones.matmul(&ones)), [32.0; 1024]);
        let decisions = device.decisions().decisions();
        let about =
            decisions.iter().filter(|decision| decision.topic == Topic::Kernel && decision.because == "matmul gave 7");
        assert_eq!((about.count(), device.counters().failed_checks, device.half_dtype()), (1, 1, DType::BF16));
    });
    assert!(printed.is_none_or(|printed| printed.contains("matmul gave 7. Slower kernels take their place")));
}
