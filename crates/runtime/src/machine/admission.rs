//! Admitting memory to a machine's spaces, and routing the inputs of a launch.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, RwLock};
use tefra_decisions::{Decision, LogEntry, Topic};
use tefra_graph::Site;
use tefra_machine::{Admission, Bytes, Machine, Route, Space};
use tefra_schedule::{Pricing, Schedule};

use super::live_tensors::largest_tensors;
use super::simulator::{Simulator, Usage};
use crate::{Device, Error, ErrorKind, Flush, Result};

/// A device's machine, and the memory that has been admitted to it.
#[derive(Default)]
pub struct MachineState {
    /// Whether a machine has ever been declared, or a tensor placed. Until then, allocations skip admission.
    pub(super) in_use: AtomicBool,
    pub(super) declared: RwLock<Option<Machine>>,
    pub(super) derived: OnceLock<Machine>,
    /// Set on a dry device.
    pub(super) simulator: OnceLock<Box<dyn Simulator>>,
    occupancy: Mutex<Occupancy>,
}

impl MachineState {
    /// The simulator, if it takes [`Usage`].
    pub fn meter(&self) -> Option<&dyn Simulator> {
        self.simulator.get().map(|simulator| &**simulator).filter(|simulator| simulator.is_metered())
    }
}

/// How a device's live bytes are spread over the machine's spaces.
#[derive(Default)]
struct Occupancy {
    /// The main space's bytes minus the live bytes: padding to the granule, less what is placed elsewhere.
    correction: i128,
    placed: BTreeMap<Arc<str>, u64>,
    /// The spaces whose `overcommit` has been warned of.
    warned: BTreeSet<String>,
}

/// Where an allocation goes.
#[derive(Clone, Copy)]
pub enum Destination<'a> {
    Main,
    /// The main space, from the host.
    Upload,
    Placed(&'a Space),
}

/// An allocation's claim on a space, which is released on drop.
pub struct Reservation {
    device: Device,
    /// `None` for the main one.
    pub space: Option<Arc<str>>,
    footprint: u64,
    correction: i128,
    /// Whether it is an upload that no plan has used yet.
    is_fresh_upload: AtomicBool,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut occupancy = self.device.0.machine.occupancy.lock();
        occupancy.correction -= self.correction;
        self.space.iter().for_each(|space| *occupancy.placed.entry(space.clone()).or_default() -= self.footprint);
    }
}

fn footprint(space: &Space, bytes: usize) -> u64 {
    space.footprint(Bytes(bytes as u64)).map_or(u64::MAX, |size| size.0)
}

/// Adds the caller's line to an error.
pub(super) fn at(site: Site) -> impl Fn(tefra_machine::MachineError) -> Error {
    move |error| Error::new(ErrorKind::Invalid, format_args!("{error}, at {site}"))
}

impl Device {
    /// The bytes that the main space holds.
    fn main_space_bytes(self) -> u64 {
        let bytes = i128::from(self.0.counters.live_bytes.get()) + self.0.machine.occupancy.lock().correction;
        bytes.clamp(0, u64::MAX.into()) as u64
    }

    /// The bytes that a launch can still allocate: within the limit, the declared machine, and the device itself. A driver
    /// and a display take some of that, which the device does not report.
    pub(crate) fn memory_left(self) -> usize {
        const KEPT_FOR_OTHERS: u64 = 16;
        let (live, capacity) = (self.0.counters.live_bytes.get(), |machine: &Machine| {
            machine.main().capacity.map_or(u64::MAX, |size| size.0)
        });
        let own = capacity(self.derived_machine());
        let mut left =
            (own - own / KEPT_FOR_OTHERS).min(self.0.memory_limit.load(Ordering::Relaxed) as u64).saturating_sub(live);
        if let Some(declared) = self.declared_machine() {
            left = left.min(capacity(&declared).saturating_sub(self.main_space_bytes()));
        }
        left as usize
    }

    /// Refuses what is not admitted, and warns once of what only `overcommit` lets in.
    fn enforce(self, machine: &Machine, admission: &Admission, detail: impl FnOnce() -> String) -> Result<()> {
        if !admission.admitted {
            let message = format!("out of memory on {self}, by {}: {admission}{}", machine.name(), detail());
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        if !admission.fits && self.0.machine.occupancy.lock().warned.insert(admission.space.clone()) {
            tracing::warn!("by {}, {admission}", machine.name());
        }
        Ok(())
    }

    /// Admits one allocation, which is already among the live bytes.
    pub(crate) fn reserve(self, bytes: usize, destination: Destination<'_>) -> Result<Option<Box<Reservation>>> {
        if !self.0.machine.in_use.load(Ordering::Relaxed) {
            return Ok(None);
        }
        let machine = self.machine();
        let (space, placed) = match destination {
            Destination::Placed(space) if space != machine.main() => (space, Some(Arc::<str>::from(&*space.name))),
            _ => (machine.main(), None),
        };
        let is_upload = matches!(destination, Destination::Upload);
        if is_upload {
            machine.route(Machine::HOST_MEMORY, &space.name, Bytes(bytes as u64))?;
        }
        let footprint = footprint(space, bytes);
        let correction = if placed.is_some() { 0 } else { i128::from(footprint) } - bytes as i128;
        let mut occupancy = self.0.machine.occupancy.lock();
        let elsewhere = placed.as_ref().map(|name| {
            let total = occupancy.placed.entry(name.clone()).or_default();
            total.checked_add(footprint).inspect(|sum| *total = *sum)
        });
        let too_many = || Error::new(ErrorKind::OutOfMemory, format_args!("{} would hold over 2^64 bytes", space.name));
        let elsewhere = elsewhere.map(|total| total.ok_or_else(too_many)).transpose()?;
        occupancy.correction += correction;
        drop(occupancy);

        let reservation =
            Reservation { device: self, space: placed, footprint, correction, is_fresh_upload: is_upload.into() };
        let required = elsewhere.unwrap_or_else(|| self.main_space_bytes());
        match self.0.machine.meter().filter(|_| elsewhere.is_none()) {
            Some(meter) => meter.record(Usage::Allocation(required)),
            None => self.enforce(&machine, &space.admit_total(Bytes(required)), || {
                format!("; the tensor that was asked for has {bytes} bytes")
            })?,
        }
        Ok(Some(Box::new(reservation)))
    }

    /// Admits all that a launch will allocate, before any of it is, and routes its inputs. A declared machine can only
    /// narrow what the device allows.
    pub(crate) fn admit_launch(self, schedule: &Schedule, flush: &Flush<'_>) -> Result<Vec<Route>> {
        let (state, derived) = (&self.0.machine, self.derived_machine());
        let sizes = || schedule.allocations.iter();
        let detail = || {
            let tensors = largest_tensors(&schedule.explanation, flush.graph);
            format!(
                "\nits largest tensors, by line:{}",
                String::from_iter(tensors.iter().map(|line| format!("\n  {line}")))
            )
        };
        let mut routes = Vec::new();
        if state.in_use.load(Ordering::Relaxed) {
            let machine = self.machine();
            let required = sizes()
                .map(|&bytes| footprint(machine.main(), bytes))
                .fold(self.main_space_bytes(), u64::saturating_add);
            match state.meter() {
                Some(meter) => meter.record(Usage::Plan(required, schedule, flush)),
                None => self.enforce(&machine, &machine.main().admit_total(Bytes(required)), detail)?,
            }
            routes = self.route_inputs(&machine, flush)?;
        }
        let required = sizes().fold(self.0.counters.live_bytes.get(), |sum, &bytes| sum.saturating_add(bytes as u64));
        if derived.main().capacity.is_some_and(|capacity| required > capacity.0) {
            let detail = || format!("; that is what the device has in all{}", detail());
            self.enforce(derived, &derived.main().admit_total(Bytes(required)), detail)?;
        }
        Ok(routes)
    }

    /// The route of each input that is outside the main space, or that has just been uploaded.
    fn route_inputs(self, machine: &Machine, flush: &Flush<'_>) -> Result<Vec<Route>> {
        let mut routes = Vec::new();
        for input in flush.inputs {
            let Some(reservation) = &input.storage.reservation else { continue };
            let (from, bytes) = match &reservation.space {
                Some(space) if machine.is_local(machine.space(space)?) => continue,
                Some(space) => (&**space, input.dense_bytes().min(input.held_bytes())),
                None if reservation.is_fresh_upload.swap(false, Ordering::Relaxed) => {
                    (Machine::HOST_MEMORY, input.held_bytes())
                }
                None => continue,
            };
            let route = machine.route(from, &machine.main().name, Bytes(bytes as u64)).map_err(at(flush.site))?;
            routes.extend(Some(route).filter(|route| !route.hops.is_empty()));
        }
        Ok(routes)
    }

    /// Logs the transfers of a launch's inputs, and reports the launch to the meter.
    pub(crate) fn log_launch(
        self,
        schedule: &Schedule,
        pricing: Option<&Arc<Pricing>>,
        flush: &Flush<'_>,
        routes: Vec<Route>,
    ) {
        routes.iter().for_each(|route| self.log_transfer(route, "the plan reads it", flush.site));
        if let Some((meter, pricing)) = self.0.machine.meter().zip(pricing) {
            meter.record(Usage::Launch(schedule, pricing, flush, routes));
        }
    }

    pub(super) fn log_transfer(self, route: &Route, because: &str, site: Site) {
        if self.decisions().capacity() > 0 {
            let caveat = if route.unverified.is_empty() { "" } else { ", by unverified figures" };
            let mut decision =
                Decision::new(Topic::Transfer, format!("move {route}{caveat}"), "a dearer route", because);
            decision.source = Some(site);
            self.decisions().publish(LogEntry::Single(decision));
        }
    }
}
