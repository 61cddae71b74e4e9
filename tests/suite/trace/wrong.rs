//! The CPU back end under another name, or with a planted fault.

use tefra::Device;
use tefra_graph::{Binary, Slot};
use tefra_plan::{
    Backend, BackendError, Buffer, Capabilities, DeviceReport, FaultCell, Instr, KernelKind, Kind, Launch, Memory,
    Plan, Program, Reg, ScalarOperand, SizeMode, Step, Ty,
};

/// Says which instruction of a step goes wrong.
pub type Choice = fn(&Step, &Kind) -> bool;

struct Wrong {
    inner: Box<dyn Backend>,
    name: Option<&'static str>,
    choice: Choice,
    factor: f32,
}

/// A device on which the chosen instructions' results are multiplied by `factor`. Without a name, it passes for the
/// CPU.
pub fn wrong_device(name: Option<&'static str>, factor: f32, choice: Choice) -> Device {
    let device = tefra_runtime::Device::with_backend(|profiler, counters| {
        Ok(Box::new(Wrong { inner: tefra_cpu::open(profiler, counters)?, name, choice, factor }))
    });
    tefra_tensor::internal::wrap_device(device.unwrap())
}

/// Multiplies the result of one instruction by a scalar, for all that uses it. An attention has no instructions to
/// speak of, and gets the scalar as its scale.
fn scale(step: &mut Step, at: usize, factor: Slot) {
    if let KernelKind::Attention(attention) = &mut step.kind {
        attention.scale = ScalarOperand::Scalar(factor);
        return;
    }
    let moved = Vec::from_iter((0..step.expr.len()).map(|reg| Reg(if reg >= at { reg + 2 } else { reg } as u32)));
    step.expr[at + 1..].iter_mut().for_each(|instr| instr.kind.renumber(&moved));
    step.stores.iter_mut().for_each(|store| store.value = moved[store.value.index()]);
    let kinds = [Kind::Scalar(factor), Kind::Binary(Binary::Mul, Reg(at as u32), Reg(at as u32 + 1))];
    step.expr.splice(at + 1..at + 1, kinds.map(|kind| Instr { ty: Ty::F32, kind }));
}

impl Backend for Wrong {
    fn launch(&self, launch: &Launch<'_>) -> Result<(), BackendError> {
        let mut plan = launch.plan.clone();
        for step in &mut plan.steps {
            if let Some(at) = step.expr.iter().position(|instr| (self.choice)(step, &instr.kind)) {
                scale(step, at, Slot(launch.scalars.len() as u32));
            }
        }
        let scalars = [launch.scalars, &[self.factor.to_bits().into()]].concat();
        let program = self.inner.prepare(&plan, SizeMode::RunTime)?;
        self.inner.launch(&Launch { plan: &plan, program: &program, scalars: &scalars, ..*launch })
    }

    fn prepare(&self, _: &Plan, _: SizeMode) -> Result<Program, BackendError> {
        Ok(Box::new(()))
    }

    fn report(&self) -> DeviceReport {
        let mut report = self.inner.report();
        report.name = self.name.map_or(report.name, String::from);
        report
    }

    fn capabilities(&self) -> Capabilities {
        self.inner.capabilities()
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer, BackendError> {
        self.inner.allocate(bytes)
    }

    fn upload(&self, bytes: &[u8]) -> Result<Buffer, BackendError> {
        self.inner.upload(bytes)
    }

    fn download(&self, memory: &dyn Memory, offset: usize, into: &mut [u8]) -> Result<(), BackendError> {
        self.inner.download(memory, offset, into)
    }

    fn is_ready(&self, memory: &dyn Memory) -> Result<bool, BackendError> {
        self.inner.is_ready(memory)
    }

    fn fault_cell(&self) -> Result<Box<dyn FaultCell>, BackendError> {
        self.inner.fault_cell()
    }

    fn synchronize(&self) -> Result<(), BackendError> {
        self.inner.synchronize()
    }

    fn release_memory(&self) {
        self.inner.release_memory();
    }

    fn clock_advances(&self) -> bool {
        self.inner.clock_advances()
    }
}
