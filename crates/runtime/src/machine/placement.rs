//! Copying a value into one of a machine's spaces.

use std::sync::atomic::Ordering;

use tefra_graph::Site;
use tefra_machine::Bytes;

use super::admission::{Destination, at};
use super::simulator::Usage;
use crate::storage::Storage;
use crate::{Error, Result, Value};

impl Value {
    /// The space that it was placed in; `None` for the main one.
    pub fn space(&self) -> Option<&str> {
        self.storage.reservation.as_ref()?.space.as_deref()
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
        device.0.machine.in_use.store(true, Ordering::Relaxed);
        let (backend, mut read) = (&device.0.backend, Ok(()));
        let storage = Storage::new_in(Destination::Placed(to), device, bytes, || {
            if device.is_dry() {
                return backend.allocate(bytes);
            }
            let mut elements = Vec::new();
            elements
                .try_reserve_exact(bytes)
                .map_err(|_| tefra_plan::BackendError::OutOfMemory { requested: bytes })?;
            elements.resize(bytes, 0);
            read = self.read(&mut elements, site);
            backend.upload_to_node(to.node, &elements)
        });
        let storage = storage.map_err(|error| Error::new(error.kind(), format_args!("{error}, at {site}")))?;
        read?;
        let because = match to.node.filter(|_| !device.is_dry()) {
            Some(node) => format!("the script placed it, bound to NUMA node {node}, where its readers are pinned"),
            None => "the script placed it".into(),
        };
        device.log_transfer(&route, &because, site);
        if let Some(meter) = device.0.machine.meter() {
            meter.record(Usage::Transfer(route));
        }
        Ok(Self::dense(storage, self.dtype, self.strides.count()))
    }
}
