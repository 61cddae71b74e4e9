//! A device under a machine file: memory admission, placement of tensors, and the machine's limits on plans.

mod admission;
mod derive;
mod live_tensors;
mod placement;
mod simulator;

use std::sync::Arc;
use std::sync::atomic::Ordering;

pub(crate) use admission::{Destination, MachineState, Reservation};
pub use derive::this_host;
pub use live_tensors::{HeldTensors, largest_tensors};
pub use simulator::{Simulator, Usage};
use tefra_graph::Graph;
use tefra_machine::{Machine, MachineError};
use tefra_plan::{Capabilities, DeviceType};
use tefra_schedule::{PlanCache, Pricing, Refusal, Schedule};

use crate::{Device, Error, ErrorKind, Result, backends};

/// The size at which a bucket of gradients is all-reduced, unless a script sets another.
pub const BUCKET_BYTES: usize = 8 << 20;

impl From<MachineError> for Error {
    fn from(error: MachineError) -> Self {
        Self::new(ErrorKind::Invalid, error)
    }
}

impl Device {
    /// The machine that [`Self::set_machine`] was given.
    pub fn declared_machine(self) -> Option<Machine> {
        self.0.machine.in_use.load(Ordering::Relaxed).then(|| self.0.machine.declared.read().clone())?
    }

    /// The machine that is derived from the device's report. It has capacities, but no rates.
    pub(crate) fn derived_machine(self) -> &'static Machine {
        self.0.machine.derived.get_or_init(|| derive::from_report(&self.report()))
    }

    /// The declared machine, or else the derived one.
    pub fn machine(self) -> Machine {
        self.declared_machine().unwrap_or_else(|| self.derived_machine().clone())
    }

    /// Declares a machine, or goes back to the derived one. After an error nothing has changed.
    pub fn set_machine(self, machine: Option<&Machine>) -> Result<()> {
        let (state, mut plans) = (&self.0.machine, self.0.plans.lock());
        if let Some(simulator) = state.simulator.get() {
            simulator.set_machine(machine);
        } else {
            let spaces = machine.iter().flat_map(|machine| machine.spaces());
            for space in spaces.filter(|_| self.report().device_type == DeviceType::Cpu) {
                let named =
                    |error| Error::new(ErrorKind::Unavailable, format_args!("the space {}: {error}", space.name));
                space.node.map_or(Ok(()), backends::check_numa_node).map_err(named)?;
            }
            self.0.backend.set_home_node(machine.and_then(|machine| machine.main().node))?;
        }
        *state.declared.write() = machine.cloned();
        state.in_use.fetch_or(machine.is_some(), Ordering::Relaxed);
        *plans = PlanCache::default();
        Ok(())
    }

    /// Makes it a dry device, before its first use. Its back end must compute nothing.
    pub fn set_simulator(self, simulator: impl Simulator + 'static) {
        assert!(self.0.machine.simulator.set(Box::new(simulator)).is_ok(), "{self} already has a simulator");
    }

    /// Whether it plans, but computes nothing.
    pub fn is_dry(self) -> bool {
        self.0.machine.simulator.get().is_some()
    }

    /// Whether a convolution's kernel can also sum its results over each [`crate::ROW_GROUP`] pixels.
    pub fn sums_columns_in_convolutions(self) -> bool {
        self.0.backend.capabilities().gpu.is_some_and(|gpu| gpu.native == tefra_plan::Native::Hopper)
    }

    /// The limits that a GEMM's tile must stay within.
    pub fn tile_limits(self) -> Capabilities {
        let capabilities = self.0.backend.capabilities();
        self.declared_machine().iter().fold(capabilities, |own, machine| tefra_schedule::narrowed(&own, machine))
    }

    /// Applies the machine's limits to a new plan. Only a declared machine changes the plan, or prices it.
    pub(crate) fn apply_machine_limits(
        self,
        mut schedule: Schedule,
        graph: &Graph,
    ) -> Result<(Schedule, Option<Arc<Pricing>>)> {
        let capabilities = self.0.backend.capabilities();
        let pricing = match self.declared_machine() {
            Some(machine) => {
                let steps = schedule.plan.steps.iter().filter(|_| capabilities.gpu.is_some());
                let custom: Vec<_> =
                    steps.map(|step| self.0.backend.custom_shared_bytes(step)).collect::<Result<_, _>>()?;
                schedule.tailor(graph, &capabilities, &machine, &custom).map(|pricing| Some(pricing.into()))
            }
            // The back end checks custom kernels against the device's own limit when it builds them.
            None => schedule.admit(&capabilities, self.derived_machine(), &[]).map(|()| None),
        };
        pricing.map(|pricing| (schedule, pricing)).map_err(|Refusal { node, reason }| {
            Error::new(ErrorKind::Unsupported, format_args!("{reason}, at {}", graph.sites()[node.index()]))
        })
    }
}
