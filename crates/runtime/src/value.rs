//! Computed tensors: memory on a device, and a view of it.

use std::sync::Arc;

use tefra_graph::{DType, Site};
use tefra_plan::Strides;
use tefra_profiler::HostActivity;
use tefra_schedule::{InputLayout, InputStart};

use crate::faults::PendingFault;
use crate::machine::Destination;
pub(crate) use crate::storage::Storage;
use crate::{Device, Error, Result, WeakId, observer};

/// The elements of a tensor, in row-major order. Launches that write them may still be in flight.
#[derive(Clone)]
pub struct Value {
    pub(crate) storage: Arc<Storage>,
    pub(crate) dtype: DType,
    pub(crate) offset: usize,
    pub(crate) strides: Strides,
    pub(crate) fault: Option<PendingFault>,
    /// Shared only by its clones, so that a [`WeakId`] can tell when all are gone.
    pub(crate) alive: Arc<()>,
}

impl Value {
    /// Copies dense elements to a device. Bools must be 0 or 1.
    pub fn upload(device: Device, dtype: DType, bytes: &[u8], site: Site) -> Result<Self> {
        let upload = || Storage::new_in(Destination::Upload, device, bytes.len(), || device.0.backend.upload(bytes));
        let storage = device.profiler().host(HostActivity::Upload, site, || device.retry_on_oom(upload));
        let located = |error: Error| Error::new(error.kind(), format_args!("{error}\nin the upload at {site}"));
        let storage = storage.map_err(|error| device.with_loss_context(located(error)))?;
        device.0.counters.uploads.add(1);
        device.0.counters.uploaded_bytes.add(bytes.len());
        Ok(Self::dense(storage, dtype, bytes.len() / dtype.size()))
    }

    /// Counts as an upload, but has no contents: for a dry device.
    pub fn empty(device: Device, dtype: DType, count: usize) -> Result<Self> {
        let bytes = count.saturating_mul(dtype.size());
        let storage = Storage::new_in(Destination::Upload, device, bytes, || device.0.backend.allocate(bytes))?;
        Ok(Self::dense(storage, dtype, count))
    }

    pub(crate) fn dense(storage: Arc<Storage>, dtype: DType, count: usize) -> Self {
        Self { storage, dtype, offset: 0, strides: Strides::strided(count, 1), fault: None, alive: Arc::default() }
    }

    /// Identifies it and its clones.
    pub fn weak_id(&self) -> WeakId {
        WeakId::of(&self.alive)
    }

    /// The same elements, which can be read and used even if they depend on a fault.
    pub fn ignoring_faults(self) -> Self {
        Self { fault: None, ..self }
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
        self.strides.count() * self.dtype.size()
    }

    /// The size of the allocation that it keeps alive.
    pub fn held_bytes(&self) -> usize {
        self.storage.bytes
    }

    /// Whether reading it would not wait.
    pub fn is_ready(&self) -> Result<bool> {
        self.device().wait_on(|| self.device().0.backend.is_ready(&*self.storage.buffer))
    }

    /// Waits for the elements, and copies them out densely. It fails if they depend on a fault.
    pub fn read(&self, into: &mut [u8], site: Site) -> Result<()> {
        assert_eq!(into.len(), self.dense_bytes(), "the destination of a read has the value's size");
        if into.is_empty() {
            self.wait()?;
        } else {
            self.device().profiler().host(HostActivity::Read, site, || self.copy_out(into))?;
        }
        observer::current().iter().for_each(|observer| observer.read(self));
        self.fault.as_ref().map_or(Ok(()), PendingFault::check)
    }

    /// As [`Self::read`], for tools: it ignores faults, and is not counted among the program's reads.
    pub fn peek(&self, into: &mut [u8]) -> Result<()> {
        assert_eq!(into.len(), self.dense_bytes(), "the destination of a read has the value's size");
        if into.is_empty() { Ok(()) } else { self.copy_out(into) }
    }

    /// As [`Self::read`], for elements that go to another rank: no observer is told, so it never waits for a flush.
    pub fn export(&self, into: &mut [u8]) -> Result<()> {
        self.peek(into)?;
        self.fault.as_ref().map_or(Ok(()), PendingFault::check)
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
            device.wait_on(|| device.0.backend.download(&*self.storage.buffer, offset, into))
        };
        let Some((inner, outer)) = self.strides.dims().split_last().filter(|_| self.strides.stride() != Some(1)) else {
            return download(0, into);
        };
        let (low, high) = self.strides.extent();
        let mut span = vec![0; (high - low + 1) as usize * size];
        download(low, &mut span)?;
        let outer: Strides = outer.iter().copied().collect();
        for (row, elements) in into.chunks_exact_mut(inner.size * size).enumerate() {
            let first = outer.at(row) - low;
            for (column, element) in elements.chunks_exact_mut(size).enumerate() {
                let at = (first + column as isize * inner.stride) as usize * size;
                element.copy_from_slice(&span[at..at + size]);
            }
        }
        Ok(())
    }

    /// Whether dropping it would free its memory.
    pub fn is_last_reference(&self) -> bool {
        Arc::strong_count(&self.storage) == 1
    }

    /// Whether a flush may overwrite it, because nothing else can see its memory, and it is in the main space.
    pub fn is_donated(&self) -> bool {
        let whole = self.offset == 0 && self.storage.bytes == self.dense_bytes();
        whole && self.is_last_reference() && self.space().is_none()
    }

    /// Whether a value other than its own clones lies in the same memory, as a view does.
    pub fn shares_memory(&self) -> bool {
        Arc::strong_count(&self.storage) > Arc::strong_count(&self.alive)
    }

    /// What a plan may know about it.
    pub(crate) fn layout(&self) -> InputLayout {
        let donated = self.is_donated();
        InputLayout { strides: self.strides.clone(), start: InputStart::of(self.offset), donated }
    }
}
