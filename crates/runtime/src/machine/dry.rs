//! A back end that computes nothing, and holds no memory.

use std::sync::Arc;

use parking_lot::Mutex;
use tefra_graph::DType;
use tefra_machine::Machine;
use tefra_plan::{
    ALIGNMENT, Backend, BackendError, Buffer, Capabilities, DeviceReport, DeviceType, Fault, FaultCell, GpuLimits,
    IntegerUnits, Launch, MatrixShape, MatrixShapes, Memory, Native, Plan, Program, Sizes,
};

use crate::{Device, Result};

struct Dry(Arc<Mutex<Capabilities>>);

struct Nothing;

impl Memory for Nothing {}

impl FaultCell for Nothing {
    fn peek(&self) -> Option<Fault> {
        None
    }
}

pub fn report() -> DeviceReport {
    DeviceReport::new("no hardware".into(), DeviceType::Dry, "none".into())
}

/// A machine with shared memory is planned for as a GPU, with the limits that Vulkan drivers usually have.
pub fn capabilities(machine: Option<&Machine>) -> Capabilities {
    const MOST_SHARED_BYTES: u64 = 48 << 10;
    let Some(machine) = machine.filter(|machine| machine.shared_memory().is_some()) else {
        let most = isize::MAX as usize;
        return Capabilities {
            max_buffer_bytes: most,
            max_elements: most,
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
        shared_bytes: (shared.min(MOST_SHARED_BYTES) as usize).max(GpuLimits::MINIMUM.shared_bytes),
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
        report()
    }

    fn capabilities(&self) -> Capabilities {
        self.0.lock().clone()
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

    fn prepare(&self, _: &Plan, _: Sizes) -> Result<Program, BackendError> {
        Ok(Box::new(Nothing))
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

impl Device {
    /// Another device that records and plans, but computes nothing. This computer's limit on memory is not its own.
    pub fn idle() -> Result<Self> {
        let shared = Arc::new(Mutex::new(capabilities(None)));
        let device = Self::with_backend(|_, _| Ok(Box::new(Dry(shared.clone()))))?;
        device.0.model.dry.get_or_init(|| shared);
        device.set_memory_limit(None);
        Ok(device)
    }
}
