//! The dry device: a back end that computes nothing and holds no memory, with the capabilities of a declared machine.

use std::sync::Arc;

use parking_lot::Mutex;
use tefra_graph::DType;
use tefra_machine::Machine;
use tefra_plan::{
    ALIGNMENT, Backend, BackendError, Buffer, Capabilities, DeviceReport, Fault, FaultCell, GpuLimits, IntegerUnits,
    Launch, MatrixShape, MatrixShapes, Memory, Native, Plan, Program, SizeMode, Step,
};
use tefra_runtime::machine::{Simulator, Usage};
use tefra_runtime::{Device, Result};

use crate::usage::UsageLog;

#[derive(Clone)]
struct Dry {
    capabilities: Arc<Mutex<Capabilities>>,
    log: Option<Arc<Mutex<UsageLog>>>,
}

struct Nothing;

impl Memory for Nothing {}

impl FaultCell for Nothing {
    fn peek(&self) -> Option<Fault> {
        None
    }
}

/// A machine with shared memory is planned for as a GPU, with the limits that Vulkan drivers usually have.
fn capabilities(machine: Option<&Machine>) -> Capabilities {
    const MAX_SHARED_BYTES: u64 = 48 << 10;
    let Some(machine) = machine.filter(|machine| machine.shared_memory().is_some()) else {
        let max = isize::MAX as usize;
        return Capabilities {
            max_buffer_bytes: max,
            max_elements: max,
            submission_flops: u64::MAX,
            gpu: None,
            integers: IntegerUnits::NONE,
        };
    };
    let rate = |dtype: DType| machine.compute().and_then(|compute| compute.rates.get(dtype.name()));
    let on_tensor_cores = [(DType::F16, 16), (DType::BF16, 16), (DType::I8, 32)].into_iter();
    let shapes = on_tensor_cores.filter(|&(dtype, _)| rate(dtype) > rate(DType::F32));
    let shared = machine.shared_memory().and_then(|space| space.capacity).map_or(u64::MAX, |capacity| capacity.0);
    let compute_units = machine.multiprocessors().unwrap_or(1).min(1 << 20);
    let gpu = GpuLimits {
        workgroup_invocations: 1024,
        // Less than Vulkan's minimum is for admission to refuse, as it would on a real device.
        shared_bytes: (shared.min(MAX_SHARED_BYTES) as usize).max(GpuLimits::MINIMUM.shared_bytes),
        compute_units: compute_units as usize,
        subgroup_width: Some(32),
        int64: true,
        storage8: true,
        storage16: true,
        matrices: shapes.fold(MatrixShapes::NONE, |all, (dtype, k)| all.with(MatrixShape::new(dtype, [16, 16, k]))),
        native: if machine.is_hopper() { Native::Hopper } else { Native::OtherGpu },
        ..GpuLimits::MINIMUM
    };
    Capabilities {
        max_buffer_bytes: u32::MAX as usize / ALIGNMENT * ALIGNMENT,
        max_elements: i32::MAX as usize,
        submission_flops: tefra_vulkan::SUBMISSION_FLOPS_PER_UNIT * compute_units,
        gpu: Some(gpu),
        integers: IntegerUnits::NONE,
    }
}

impl Backend for Dry {
    fn report(&self) -> DeviceReport {
        DeviceReport::dry()
    }

    fn capabilities(&self) -> Capabilities {
        self.capabilities.lock().clone()
    }

    fn allocate(&self, _: usize) -> Result<Buffer, BackendError> {
        Ok(Box::new(Nothing))
    }

    fn upload(&self, _: &[u8]) -> Result<Buffer, BackendError> {
        Ok(Box::new(Nothing))
    }

    fn download(&self, _: &dyn Memory, _: usize, _: &mut [u8]) -> Result<(), BackendError> {
        let message = "the dry device computes nothing, so no value can be read from it, and a recording of it must be \
                       of structure only";
        Err(BackendError::Unsupported(message.into()))
    }

    fn is_ready(&self, _: &dyn Memory) -> Result<bool, BackendError> {
        Ok(true)
    }

    fn fault_cell(&self) -> Result<Box<dyn FaultCell>, BackendError> {
        Ok(Box::new(Nothing))
    }

    fn prepare(&self, _: &Plan, _: SizeMode) -> Result<Program, BackendError> {
        Ok(Box::new(Nothing))
    }

    fn custom_shared_bytes(&self, step: &Step) -> Result<u64, BackendError> {
        self.capabilities().gpu.map_or(Ok(0), |gpu| tefra_vulkan::custom_shared_bytes(step, &gpu))
    }

    fn launch(&self, _: &Launch<'_>) -> Result<(), BackendError> {
        Ok(())
    }

    fn synchronize(&self) -> Result<(), BackendError> {
        Ok(())
    }

    fn release_memory(&self) {}

    fn clock_advances(&self) -> bool {
        false
    }
}

impl Simulator for Dry {
    fn set_machine(&self, machine: Option<&Machine>) {
        *self.capabilities.lock() = capabilities(machine);
    }

    fn is_metered(&self) -> bool {
        self.log.is_some()
    }

    fn record(&self, usage: Usage<'_>) {
        self.log.as_ref().expect("it is metered").lock().record(usage);
    }
}

/// Opens a dry device, which is metered if it has a log. `TEFRA_MEMORY_LIMIT` does not apply to it.
pub(crate) fn open(log: Option<Arc<Mutex<UsageLog>>>) -> Result<Device> {
    let dry = Dry { capabilities: Arc::new(Mutex::new(capabilities(None))), log };
    let device = Device::with_backend(|_, _| Ok(Box::new(dry.clone())))?;
    device.set_simulator(dry);
    device.set_memory_limit(None);
    Ok(device)
}

/// Opens a new device that records and plans, but computes nothing.
pub fn dry_device() -> Result<Device> {
    open(None)
}
