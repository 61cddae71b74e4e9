//! The hook through which a crate above the runtime stands in for hardware.

use std::sync::Arc;

use tefra_machine::{Machine, Route};
use tefra_schedule::{Pricing, Schedule};

use crate::Flush;

/// What a device would have asked of its machine.
pub enum Usage<'a> {
    /// After an allocation, the main space holds this many bytes.
    Allocation(u64),
    /// A plan needs this many bytes in the main space, with what is already there.
    Plan(u64, &'a Schedule, &'a Flush<'a>),
    /// A tensor was placed in another space.
    Transfer(Route),
    /// A plan was launched, after its inputs came along these routes.
    Launch(&'a Schedule, &'a Arc<Pricing>, &'a Flush<'a>, Vec<Route>),
}

/// The counterpart of a back end that computes nothing.
pub trait Simulator: Send + Sync {
    /// Makes the back end's capabilities those of this machine.
    fn set_machine(&self, machine: Option<&Machine>);

    /// Whether it takes [`Usage`]. If so, the main space refuses nothing, and observers do not see the device.
    fn is_metered(&self) -> bool;

    /// Called only if it is metered.
    fn record(&self, usage: Usage<'_>);
}
