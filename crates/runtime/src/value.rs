//! Computed tensors: memory on a device, and a view of it.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use tefra_graph::{DType, Site};
use tefra_plan::{BackendError, Buffer, Strides};
use tefra_profiler::HostActivity;
use tefra_schedule::{InputLayout, InputStart};

use crate::faults::Doubt;
use crate::machine::{Charge, Destination};
use crate::{Device, Error, ErrorKind, Identity, Result, observer};

/// An allocation that counts among its device's live bytes.
pub(crate) struct Storage {
    pub buffer: Buffer,
    pub bytes: usize,
    device: Device,
    /// Set if it was admitted to a machine's space.
    pub charge: Option<Box<Charge>>,
}

impl Storage {
    pub fn new(device: Device, bytes: usize, make: impl FnOnce() -> Result<Buffer, BackendError>) -> Result<Arc<Self>> {
        Self::towards(Destination::Main, device, bytes, make)
    }

    pub fn towards(
        destination: Destination<'_>,
        device: Device,
        bytes: usize,
        make: impl FnOnce() -> Result<Buffer, BackendError>,
    ) -> Result<Arc<Self>> {
        let counters = &device.0.counters;
        let limit = device.0.memory_limit.load(Ordering::Relaxed) as u64;
        let live = counters.live_bytes.add(bytes);
        let charge = device.charge(bytes, destination).inspect_err(|_| counters.live_bytes.subtract(bytes))?;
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
                    let heap =
                        device.report().heaps.iter().filter(|heap| heap.device_local).map(|heap| heap.bytes).max();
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
        Ok(Arc::new(Self { buffer, bytes, device, charge }))
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        self.device.0.counters.live_bytes.subtract(self.bytes);
    }
}

/// The elements of a tensor, in row-major order. Launches that write them may still be in flight.
#[derive(Clone)]
pub struct Value {
    pub(crate) storage: Arc<Storage>,
    pub(crate) dtype: DType,
    pub(crate) offset: usize,
    pub(crate) walk: Strides,
    pub(crate) doubt: Option<Doubt>,
    /// Shared by its clones alone.
    pub(crate) life: Arc<()>,
}

impl Value {
    /// Copies dense elements to a device. Bools must be 0 or 1.
    pub fn upload(device: Device, dtype: DType, bytes: &[u8], site: Site) -> Result<Self> {
        let upload = || Storage::towards(Destination::Upload, device, bytes.len(), || device.0.backend.upload(bytes));
        let storage = device.profiler().host(HostActivity::Upload, site, || device.retrying(upload));
        let located = |error: Error| Error::new(error.kind(), format_args!("{error}\nin the upload at {site}"));
        let storage = storage.map_err(|error| device.explaining_loss(located(error)))?;
        device.0.counters.uploads.add(1);
        device.0.counters.uploaded_bytes.add(bytes.len());
        let walk = Strides::strided(bytes.len() / dtype.size(), 1);
        Ok(Self { storage, dtype, offset: 0, walk, doubt: None, life: Arc::default() })
    }

    /// Stands for it and its clones.
    pub fn identity(&self) -> Identity {
        Identity::of(&self.life)
    }

    /// The same elements, which can be read and used even if they follow from a fault.
    pub fn undoubted(self) -> Self {
        Self { doubt: None, ..self }
    }

    /// The device that holds it.
    pub fn device(&self) -> Device {
        self.storage.device
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of its elements, were they dense.
    pub fn dense_bytes(&self) -> usize {
        self.walk.count() * self.dtype.size()
    }

    /// The size of the allocation that it keeps alive.
    pub fn held_bytes(&self) -> usize {
        self.storage.bytes
    }

    /// Whether reading it would not wait.
    pub fn is_ready(&self) -> Result<bool> {
        self.device().waiting(|| self.device().0.backend.is_ready(&*self.storage.buffer))
    }

    /// Waits for the elements, and copies them out densely. It fails if they follow from a fault.
    pub fn read(&self, into: &mut [u8], site: Site) -> Result<()> {
        assert_eq!(into.len(), self.dense_bytes(), "the destination of a read has the value's size");
        if into.is_empty() {
            self.wait()?;
        } else {
            self.device().profiler().host(HostActivity::Read, site, || self.copy_out(into))?;
        }
        observer::current().iter().for_each(|observer| observer.read(self));
        self.doubt.as_ref().map_or(Ok(()), Doubt::verdict)
    }

    /// As [`Self::read`], for tools: it ignores faults, and is not counted among the program's reads.
    pub fn peek(&self, into: &mut [u8]) -> Result<()> {
        assert_eq!(into.len(), self.dense_bytes(), "the destination of a read has the value's size");
        if into.is_empty() { Ok(()) } else { self.copy_out(into) }
    }

    /// As [`Self::read`], for elements that go to another rank: no observer is told, so it never waits for a flush.
    pub fn export(&self, into: &mut [u8]) -> Result<()> {
        self.peek(into)?;
        self.doubt.as_ref().map_or(Ok(()), Doubt::verdict)
    }

    pub(crate) fn wait(&self) -> Result<()> {
        if self.is_ready()? { Ok(()) } else { self.device().synchronize() }
    }

    fn copy_out(&self, into: &mut [u8]) -> Result<()> {
        let (size, device) = (self.dtype.size(), self.device());
        let download = |first: isize, into: &mut [u8]| {
            device.0.counters.downloads.add(1);
            device.0.counters.downloaded_bytes.add(into.len());
            let offset = self.offset.wrapping_add_signed(first) * size;
            device.waiting(|| device.0.backend.download(&*self.storage.buffer, offset, into))
        };
        let Some((inner, outer)) = self.walk.dims().split_last().filter(|_| self.walk.stride() != Some(1)) else {
            return download(0, into);
        };
        let (low, high) = self.walk.extent();
        let mut reached = vec![0; (high - low + 1) as usize * size];
        download(low, &mut reached)?;
        let outer: Strides = outer.iter().copied().collect();
        for (row, elements) in into.chunks_exact_mut(inner.size * size).enumerate() {
            let first = outer.at(row) - low;
            for (column, element) in elements.chunks_exact_mut(size).enumerate() {
                let at = (first + column as isize * inner.stride) as usize * size;
                element.copy_from_slice(&reached[at..at + size]);
            }
        }
        Ok(())
    }

    /// Whether a flush may overwrite it, because nothing else can see its memory, and it is in the main space.
    pub fn is_donated(&self) -> bool {
        let whole = self.offset == 0 && self.storage.bytes == self.dense_bytes();
        whole && Arc::strong_count(&self.storage) == 1 && self.space().is_none()
    }

    /// Whether a value other than its own clones lies in the same memory, as a view does.
    pub fn shares_memory(&self) -> bool {
        Arc::strong_count(&self.storage) > Arc::strong_count(&self.life)
    }

    /// What a plan may know about it.
    pub(crate) fn layout(&self) -> InputLayout {
        let donated = self.is_donated();
        InputLayout { walk: self.walk.clone(), start: InputStart::of(self.offset), donated }
    }
}
