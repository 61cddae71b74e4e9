//! Allocations, which count against their device's limit and its machine's capacity.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use tefra_plan::{BackendError, Buffer};

use crate::machine::{Destination, Reservation};
use crate::{Device, Error, ErrorKind, Result};

/// An allocation that counts among its device's live bytes.
pub(crate) struct Storage {
    pub buffer: Buffer,
    pub bytes: usize,
    pub device: Device,
    /// Set if it was admitted to a machine's space.
    pub reservation: Option<Box<Reservation>>,
}

impl Storage {
    pub fn new(device: Device, bytes: usize, make: impl FnOnce() -> Result<Buffer, BackendError>) -> Result<Arc<Self>> {
        Self::new_in(Destination::Main, device, bytes, make)
    }

    pub fn new_in(
        destination: Destination<'_>,
        device: Device,
        bytes: usize,
        make: impl FnOnce() -> Result<Buffer, BackendError>,
    ) -> Result<Arc<Self>> {
        let counters = &device.0.counters;
        let limit = device.0.memory_limit.load(Ordering::Relaxed) as u64;
        let live = counters.live_bytes.add(bytes);
        let reservation = device.reserve(bytes, destination).inspect_err(|_| counters.live_bytes.subtract(bytes))?;
        let out_of_memory = |bound: String| {
            let held = live - bytes as u64;
            let message =
                format!("out of memory on {device}: {bytes} bytes were requested with {held} in use, and {bound}");
            Error::new(ErrorKind::OutOfMemory, message)
        };
        let buffer = if live > limit {
            Err(out_of_memory(format!("the limit is {limit} bytes")))
        } else {
            make().map_err(|error| match error {
                BackendError::OutOfMemory { .. } => {
                    let heap = device.report().local_memory_bytes();
                    out_of_memory(
                        heap.map_or("the device has no more".into(), |heap| format!("the device has {heap} in all")),
                    )
                }
                other => other.into(),
            })
        };
        let buffer = buffer.inspect_err(|_| counters.live_bytes.subtract(bytes))?;
        counters.allocations.add(1);
        counters.peak_bytes.raise(live);
        device.0.peaks.raise(live);
        Ok(Arc::new(Self { buffer, bytes, device, reservation }))
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        self.device.0.counters.live_bytes.subtract(self.bytes);
    }
}
