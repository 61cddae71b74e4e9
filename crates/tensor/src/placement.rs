//! Machine files, as scripts see them: declaring one, and placing tensors in its spaces.

use std::sync::Arc;

use tefra_decisions::FlushReason;
use tefra_machine::Machine;

use crate::autograd::ToSave;
use crate::context::current_site;
use crate::stream::{DataSource, TensorData};
use crate::{Device, Result, Tensor};

impl Device {
    /// The device that records and plans, but computes nothing and holds no memory: for tracing a step that is too large
    /// for this computer. Reading from it is an error. It plans as for its machine, or else as for a CPU.
    pub fn dry() -> Result<Self> {
        Self::open("dry")
    }

    /// Declares the machine that this device stands for; `None` goes back to the model derived from its report.
    ///
    /// From the next flush on, memory is admitted against the machine as well as the device, transfers are routed and
    /// priced, and profiles show predictions. No result changes. On the CPU, it fails if a space names a NUMA node that
    /// does not exist.
    pub fn set_machine(&self, machine: Option<&Machine>) -> Result<()> {
        self.0.set_machine(machine)
    }

    /// The machine that [`Device::set_machine`] declared.
    pub fn declared_machine(&self) -> Option<Machine> {
        self.0.declared_machine()
    }

    /// The declared machine, or else one derived from the device's report, which has capacities but no rates.
    pub fn machine(&self) -> Machine {
        self.0.machine()
    }
}

impl Tensor {
    /// A copy in a space of the device's [machine](Device::machine), named as `L2` or `Memory::L2`; gradients flow back.
    /// It runs what is pending, and waits.
    ///
    /// It fails if the space is unknown or full, or the machine declares no route to it. On the CPU, a space with a
    /// `node` binds the copy to that NUMA node. Any other placement is admitted and priced, but the bytes stay in the
    /// device's own memory. Results that are computed from the copy are in the main space.
    #[track_caller]
    pub fn place(&self, space: &str) -> Result<Self> {
        let site = current_site();
        let stored =
            if let DataSource::Filled { .. } = self.data.source { self.detach().opaque() } else { self.detach() };
        let value = stored.materialize(FlushReason::Read, site)?.expect("it is no mere number").place(space, site)?;
        let placed: Self =
            Arc::new(TensorData::materialized(self.data.shape.clone(), self.dtype(), self.device(), Ok(value))).into();
        Ok(placed.with_grad_fn(&[self], ToSave::NOTHING, |ctx| ctx.grad_inputs(|_| ctx.grad_output.clone())))
    }

    /// The space that [`Tensor::place`] put it in, or else the main one.
    pub fn space(&self) -> String {
        let placed = self.data.result.get().and_then(|result| result.as_ref().ok()?.space());
        placed.map_or_else(|| self.device().machine().main().name.clone(), String::from)
    }
}
