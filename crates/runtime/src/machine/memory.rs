//! Admitting memory to a machine's spaces, and routing what moves between them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tefra_decisions::{Decision, Entry, Topic};
use tefra_graph::Site;
use tefra_machine::{Admission, Bytes, Machine, Route, Space};
use tefra_plan::Strides;
use tefra_schedule::Schedule;

use super::fit::largest;
use crate::value::Storage;
use crate::{Device, Error, ErrorKind, Flush, Result, Value};

/// What a device's live bytes do not say.
#[derive(Default)]
pub struct Accounts {
    /// What the main space holds beyond them: more by its granule, and less by what is placed elsewhere.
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

/// An allocation's entry in the accounts, which lasts until it is dropped.
pub struct Charge {
    device: Device,
    /// `None` for the main one.
    pub space: Option<Arc<str>>,
    footprint: u64,
    correction: i128,
    /// Whether it is an upload that no plan has used yet.
    arriving: AtomicBool,
}

impl Drop for Charge {
    fn drop(&mut self) {
        let mut accounts = self.device.0.model.accounts.lock();
        accounts.correction -= self.correction;
        self.space.iter().for_each(|space| *accounts.placed.entry(space.clone()).or_default() -= self.footprint);
    }
}

fn footprint(space: &Space, bytes: usize) -> u64 {
    space.footprint(Bytes(bytes as u64)).map_or(u64::MAX, |size| size.0)
}

fn at(site: Site) -> impl Fn(tefra_machine::MachineError) -> Error {
    move |error| Error::new(ErrorKind::Invalid, format_args!("{error}, at {site}"))
}

impl Device {
    /// The bytes that the main space holds.
    pub(super) fn held(self) -> u64 {
        let held = i128::from(self.0.counters.live_bytes.get()) + self.0.model.accounts.lock().correction;
        held.clamp(0, u64::MAX.into()) as u64
    }

    /// Refuses what is not admitted, and warns once of what only `overcommit` lets in.
    fn judge(self, machine: &Machine, admission: &Admission, detail: impl FnOnce() -> String) -> Result<()> {
        if !admission.admitted {
            let message = format!("out of memory on {self}, by {}: {admission}{}", machine.name(), detail());
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        if !admission.fits && self.0.model.accounts.lock().warned.insert(admission.space.clone()) {
            tracing::warn!("by {}, {admission}", machine.name());
        }
        Ok(())
    }

    /// Admits one allocation, which is already among the live bytes.
    #[inline]
    pub(crate) fn charge(self, bytes: usize, destination: Destination<'_>) -> Result<Option<Box<Charge>>> {
        if self.0.model.in_use.load(Ordering::Relaxed) { self.charge_in_full(bytes, destination) } else { Ok(None) }
    }

    fn charge_in_full(self, bytes: usize, destination: Destination<'_>) -> Result<Option<Box<Charge>>> {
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
        let mut accounts = self.0.model.accounts.lock();
        let elsewhere = placed.as_ref().map(|name| {
            let total = accounts.placed.entry(name.clone()).or_default();
            total.checked_add(footprint).inspect(|sum| *total = *sum)
        });
        let too_many = || Error::new(ErrorKind::OutOfMemory, format_args!("{} would hold over 2^64 bytes", space.name));
        let elsewhere = elsewhere.map(|total| total.ok_or_else(too_many)).transpose()?;
        accounts.correction += correction;
        drop(accounts);

        let charge = Charge { device: self, space: placed, footprint, correction, arriving: is_upload.into() };
        let required = elsewhere.unwrap_or_else(|| self.held());
        match self.0.model.ledger.get().filter(|_| elsewhere.is_none()) {
            Some(ledger) => ledger.lock().reach(required),
            None => self.judge(&machine, &space.admit_total(Bytes(required)), || {
                format!("; the tensor that was asked for has {bytes} bytes")
            })?,
        }
        Ok(Some(Box::new(charge)))
    }

    /// Admits all that a launch will allocate, before any of it is, and routes its inputs. A declared machine can only
    /// narrow what the device allows.
    pub(crate) fn admit_launch(self, schedule: &Schedule, flush: &Flush<'_>) -> Result<Vec<Route>> {
        let (model, derived) = (&self.0.model, || self.derived_machine());
        let sizes = || schedule.allocations.iter();
        let detail = || {
            let tensors = largest(&schedule.explanation, flush.graph);
            tensors
                .iter()
                .fold("\nits largest tensors, by line:".into(), |text: String, held| format!("{text}\n  {held}"))
        };
        let mut routes = Vec::new();
        if model.in_use.load(Ordering::Relaxed) {
            let machine = self.machine();
            let required =
                sizes().map(|&bytes| footprint(machine.main(), bytes)).fold(self.held(), u64::saturating_add);
            match model.ledger.get() {
                Some(ledger) => ledger.lock().reach_in(required, || largest(&schedule.explanation, flush.graph)),
                None => self.judge(&machine, &machine.main().admit_total(Bytes(required)), detail)?,
            }
            routes = self.route_inputs(&machine, flush)?;
        }
        let required = sizes().fold(self.0.counters.live_bytes.get(), |sum, &bytes| sum.saturating_add(bytes as u64));
        if required > *model.ceiling.get_or_init(|| derived().main().capacity.map_or(u64::MAX, |size| size.0)) {
            let detail = || format!("; that is what the device has in all{}", detail());
            self.judge(derived(), &derived().main().admit_total(Bytes(required)), detail)?;
        }
        Ok(routes)
    }

    /// The way of each input that is outside the main space, or that has just been uploaded.
    fn route_inputs(self, machine: &Machine, flush: &Flush<'_>) -> Result<Vec<Route>> {
        let mut routes = Vec::new();
        for input in flush.inputs {
            let Some(charge) = &input.storage.charge else { continue };
            let (from, bytes) = match &charge.space {
                Some(space) if machine.is_local(machine.space(space)?) => continue,
                Some(space) => (&**space, input.dense_bytes().min(input.held_bytes())),
                None if charge.arriving.swap(false, Ordering::Relaxed) => (Machine::HOST_MEMORY, input.held_bytes()),
                None => continue,
            };
            let route = machine.route(from, &machine.main().name, Bytes(bytes as u64)).map_err(at(flush.site))?;
            routes.extend(Some(route).filter(|route| !route.hops.is_empty()));
        }
        Ok(routes)
    }

    pub(super) fn note_transfer(self, route: &Route, because: &str, site: Site) {
        if self.decisions().capacity() > 0 {
            let doubt = if route.unverified.is_empty() { "" } else { ", by unverified figures" };
            let mut decision =
                Decision::new(Topic::Transfer, format!("move {route}{doubt}"), "a dearer route", because);
            decision.source = Some(site);
            self.decisions().publish(Entry::Single(decision));
        }
    }
}

impl Value {
    /// The space that it was placed in; `None` for the main one.
    pub fn space(&self) -> Option<&str> {
        self.storage.charge.as_ref()?.space.as_deref()
    }

    /// An upload without contents, for a dry device.
    pub fn blank(device: Device, dtype: tefra_graph::DType, count: usize) -> Result<Self> {
        let bytes = count.saturating_mul(dtype.size());
        let storage = Storage::towards(Destination::Upload, device, bytes, || device.0.backend.allocate(bytes))?;
        Ok(Self { storage, dtype, offset: 0, walk: Strides::strided(count, 1), doubt: None, life: Arc::default() })
    }

    /// A dense copy in one of the machine's spaces, once that is routed and admitted.
    pub fn place(&self, space: &str, site: Site) -> Result<Self> {
        let (device, bytes) = (self.device(), self.dense_bytes());
        let machine = device.machine();
        let (from, to) = (self.space().unwrap_or(&machine.main().name), machine.space(space).map_err(at(site))?);
        let route = machine.route(from, &to.name, Bytes(bytes as u64)).map_err(at(site))?;
        if route.hops.is_empty() {
            return Ok(self.clone());
        }
        device.0.model.in_use.store(true, Ordering::Relaxed);
        let (backend, mut unread) = (&device.0.backend, Ok(()));
        let storage = Storage::towards(Destination::Placed(to), device, bytes, || {
            if device.is_dry() {
                return backend.allocate(bytes);
            }
            let mut elements = Vec::new();
            elements
                .try_reserve_exact(bytes)
                .map_err(|_| tefra_plan::BackendError::OutOfMemory { requested: bytes })?;
            elements.resize(bytes, 0);
            unread = self.read(&mut elements, site);
            backend.upload_to_node(to.node, &elements)
        });
        let storage = storage.map_err(|error| Error::new(error.kind(), format_args!("{error}, at {site}")))?;
        unread?;
        let because = match to.node.filter(|_| !device.is_dry()) {
            Some(node) => format!("the script placed it, bound to NUMA node {node}, where its readers are pinned"),
            None => "the script placed it".into(),
        };
        device.note_transfer(&route, &because, site);
        device.0.model.ledger.get().into_iter().for_each(|ledger| ledger.lock().transfer(route.clone()));
        let walk = Strides::strided(self.walk.count(), 1);
        Ok(Self { storage, dtype: self.dtype, offset: 0, walk, doubt: None, life: Arc::default() })
    }
}
