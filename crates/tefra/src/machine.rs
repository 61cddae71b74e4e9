//! Machine files: will it fit, and how fast will it run, on hardware that is not here?
//!
//! ```
//! use tefra::machine::{self, Machine};
//! use tefra::prelude::*;
//!
//! let fit = machine::rehearse(&Machine::load("rtx-4090")?, |device| {
//!     let x = Tensor::randn([16_384, 16_384], device);
//!     let _kept = x.matmul(&x);
//!     tefra::flush()
//! })?;
//! assert!(fit.fits && fit.bound == machine::Bound::Arithmetic);
//! # Ok::<(), tefra::Error>(())
//! ```
//!
//! [`Device::set_machine`] applies a machine's limits to a real device, [`Tensor::place`](crate::Tensor::place) uses its spaces,
//! and [`Trace::fit`](crate::trace::Trace::fit) schedules a recorded run for it.

use std::path::Path;

pub use tefra_machine::{
    Admission, Bandwidth, Bound, Bytes, Compute, Cost, Crossing, Figure, Hop, Link, Location, Machine, MachineError,
    Managed, Measured, Picoseconds, Quantity, Route, Scope, Space, Topology,
};
use tefra_predict::DryRun;
pub use tefra_predict::{Fit, Part as FitPart, Scaling};
pub use tefra_probe::Probe;
pub use tefra_runtime::machine::HeldTensors;

use crate::{Device, RandomState, Result};

/// A host for [`Machine::with_host`]: this computer if it is `default`, and otherwise as [`Machine::load`]. This
/// computer has the spaces `CPU_DRAM`, and `NODE0`, `NODE1` and so on for its NUMA nodes.
pub fn host(host: impl AsRef<Path>) -> Result<Machine> {
    let is_this = host.as_ref().as_os_str() == "default";
    Ok(if is_this { tefra_runtime::machine::this_host() } else { Machine::load(host)? })
}

/// Runs `program` on a dry device of its own, and predicts its memory and time on a machine. Nothing is computed or
/// allocated, no recording sees it, and this thread's random generator stays where it was.
///
/// The program must not read a value. Give it three training steps: the first makes the optimizer's state. Too little
/// memory is an answer and not an error; [`Fit::require`] makes it one.
pub fn rehearse(machine: &Machine, program: impl FnOnce(&Device) -> Result<()>) -> Result<Fit> {
    let dry_run = DryRun::new(machine)?;
    let device = tefra_tensor::internal::wrap_device(dry_run.device());
    let result = RandomState::current().apply(|| program(&device));
    // Even after an error, nothing may stay pending for the device's next user.
    result.and(device.synchronize()).map(|()| dry_run.finish())
}
