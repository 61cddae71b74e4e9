//! Prediction: whether a program fits a machine, how long its step takes, and how it scales over ranks. The program runs
//! on the dry device, which plans but computes nothing. This crate knows no tensors and no traces.

mod dry;
mod dry_run;
mod fit;
mod scaling;
mod usage;

pub use dry::dry_device;
pub use dry_run::DryRun;
pub use fit::{Fit, Part, Scaling};
use tefra_decisions::Explanation;
use tefra_graph::Graph;
use tefra_machine::Machine;
use tefra_schedule::Pricing;

/// A recorded plan's explanation, with a machine's predicted times.
pub fn with_forecast(explanation: &Explanation, graph: &Graph, machine: &Machine) -> Explanation {
    let forecast = Pricing::new(machine, graph, &explanation.steps).forecast(machine);
    Explanation { forecast: Some(forecast), ..explanation.clone() }
}
