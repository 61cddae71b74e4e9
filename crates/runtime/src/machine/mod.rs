//! A device under a machine file: what is admitted, where tensors are placed, and what a step would take.

mod derive;
mod dry;
mod fit;
mod ledger;
mod memory;
mod ranks;

use std::iter::repeat;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

pub use derive::this_host;
pub(crate) use dry::report as dry_report;
pub use fit::{Fit, HeldTensors, Part};
pub use ledger::Rehearsal;
pub(crate) use memory::{Charge, Destination};
use parking_lot::{Mutex, RwLock};
pub use ranks::{BUCKET_BYTES, Scaling};
use tefra_decisions::Explanation;
use tefra_graph::Graph;
use tefra_machine::{Machine, MachineError};
use tefra_plan::{Capabilities, DeviceType};
use tefra_schedule::{PlanCache, Pricing, Refusal, Schedule};
use tefra_vulkan::written_shared_bytes;

use crate::{Device, Error, ErrorKind, Result};

/// What one device knows about machines.
#[derive(Default)]
pub(crate) struct Model {
    /// Whether a machine has ever been declared, or a tensor placed. Until then, allocations are not looked at.
    in_use: AtomicBool,
    declared: RwLock<Option<Machine>>,
    derived: OnceLock<Machine>,
    accounts: Mutex<memory::Accounts>,
    /// The derived capacity, below which a launch needs no closer look.
    ceiling: OnceLock<u64>,
    /// Set on a dry device, whose capabilities follow its machine.
    dry: OnceLock<Arc<Mutex<Capabilities>>>,
    /// Set on a dry device that serves rehearsals. Its main space refuses nothing, and no observer sees it.
    ledger: OnceLock<Mutex<ledger::Ledger>>,
}

impl From<MachineError> for Error {
    fn from(error: MachineError) -> Self {
        Self::new(ErrorKind::Invalid, error)
    }
}

/// A recorded plan's account, with a machine's predictions.
pub fn with_forecast(explanation: &Explanation, graph: &Graph, machine: &Machine) -> Explanation {
    let forecast = Pricing::new(machine, graph, &explanation.steps).forecast(machine);
    Explanation { forecast: Some(forecast), ..explanation.clone() }
}

impl Device {
    /// The machine that [`Self::set_machine`] was given.
    pub fn declared_machine(self) -> Option<Machine> {
        self.0.model.in_use.load(Ordering::Relaxed).then(|| self.0.model.declared.read().clone())?
    }

    /// The model that follows from the device's report. It has capacities, and no rates.
    pub fn derived_machine(self) -> &'static Machine {
        self.0.model.derived.get_or_init(|| derive::of_device(&self.report()))
    }

    /// The declared machine, or else the derived one.
    pub fn machine(self) -> Machine {
        self.declared_machine().unwrap_or_else(|| self.derived_machine().clone())
    }

    /// Declares a machine, or goes back to the derived one. After an error nothing has changed.
    pub fn set_machine(self, machine: Option<&Machine>) -> Result<()> {
        let (model, mut plans) = (&self.0.model, self.0.plans.lock());
        if let Some(capabilities) = model.dry.get() {
            *capabilities.lock() = dry::capabilities(machine);
        } else {
            let spaces = machine.iter().flat_map(|machine| machine.spaces());
            for space in spaces.filter(|_| self.report().device_type == DeviceType::Cpu) {
                let named =
                    |error| Error::new(ErrorKind::Unavailable, format_args!("the space {}: {error}", space.name));
                space.node.map_or(Ok(()), tefra_cpu::check_node).map_err(named)?;
            }
            self.0.backend.set_home_node(machine.and_then(|machine| machine.main().node))?;
        }
        *model.declared.write() = machine.cloned();
        model.in_use.fetch_or(machine.is_some(), Ordering::Relaxed);
        *plans = PlanCache::default();
        Ok(())
    }

    /// Whether it plans, but computes nothing.
    pub fn is_dry(self) -> bool {
        self.0.model.dry.get().is_some()
    }

    /// Whether a convolution's kernel can also sum its results over each [`crate::ROW_GROUP`] pixels.
    pub fn sums_columns_in_convolutions(self) -> bool {
        self.0.backend.capabilities().gpu.is_some_and(|gpu| gpu.native == tefra_plan::Native::Hopper)
    }

    pub(crate) fn is_rehearsing(self) -> bool {
        self.0.model.ledger.get().is_some()
    }

    /// The limits that a product's tile must keep to.
    pub fn tile_limits(self) -> Capabilities {
        let capabilities = self.0.backend.capabilities();
        self.declared_machine().iter().fold(capabilities, |own, machine| tefra_schedule::narrowed(&own, machine))
    }

    /// Holds a new plan against the machine. Only a declared one changes it, or prices it.
    pub(crate) fn tailor(self, mut schedule: Schedule, graph: &Graph) -> Result<(Schedule, Option<Arc<Pricing>>)> {
        let capabilities = self.0.backend.capabilities();
        let tailored = match self.declared_machine() {
            Some(machine) => {
                let steps = capabilities.gpu.iter().flat_map(|gpu| schedule.plan.steps.iter().zip(repeat(gpu)));
                let written: Vec<_> =
                    steps.map(|(step, gpu)| written_shared_bytes(step, gpu)).collect::<Result<_, _>>()?;
                schedule.tailor(graph, &capabilities, &machine, &written).map(|pricing| Some(pricing.into()))
            }
            // The back end holds users' code to the device's own limit as it builds it.
            None => schedule.admit(&capabilities, self.derived_machine(), &[]).map(|()| None),
        };
        tailored.map(|pricing| (schedule, pricing)).map_err(|Refusal { node, reason }| {
            Error::new(ErrorKind::Unsupported, format_args!("{reason}, at {}", graph.sites()[node.index()]))
        })
    }
}
