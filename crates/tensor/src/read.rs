//! Uploads and reads. A read flushes the stream.

use std::sync::Arc;

use tefra_decisions::FlushReason;
use tefra_graph::{DType, Site};
use tefra_runtime::{Error, ErrorKind, Result, Value};

use crate::args::resolve_shape;
use crate::context::current_site;
use crate::stream::{DataSource, Stream, TensorData};
use crate::{Device, Element, Sizes, Tensor, element};

/// Copies out a tensor's elements for another rank. Reports do not count it among the script's reads.
#[track_caller]
pub fn export(tensor: &Tensor, bytes: &mut [u8]) -> Result<()> {
    if let DataSource::Filled { bits, .. } = tensor.data.source {
        element::fill(bytes, tensor.dtype(), bits);
    }
    tensor.materialize(FlushReason::Read, current_site())?.map_or(Ok(()), |value| value.export(bytes))
}

impl Tensor {
    /// Copies elements, in row-major order, to a device. If that fails, the error comes from the first read.
    #[track_caller]
    pub fn from_slice<T: Element>(elements: &[T], shape: impl Sizes, device: &Device) -> Self {
        let shape = resolve_shape("from_slice", &shape.list());
        let count: usize = shape.iter().product();
        assert!(
            count == elements.len(),
            "from_slice: shape {shape:?} has {count} elements, but {} were given",
            elements.len()
        );
        Self::from_bytes(bytemuck::cast_slice(elements), T::DTYPE, &shape[..], device)
    }

    /// As [`Tensor::from_slice`], from little-endian bytes. For `Bool`, any byte but 0 is true.
    #[track_caller]
    pub fn from_bytes(bytes: &[u8], dtype: DType, shape: impl Sizes, device: &Device) -> Self {
        let shape = resolve_shape("from_bytes", &shape.list());
        let size = shape.iter().product::<usize>() * dtype.size();
        assert!(size == bytes.len(), "from_bytes: {dtype}{shape:?} takes {size} bytes, but {} were given", bytes.len());
        let bools: Option<Vec<u8>> =
            (dtype == DType::Bool).then(|| bytes.iter().map(|&byte| (byte != 0).into()).collect());
        let value = Value::upload(device.0, dtype, bools.as_deref().unwrap_or(bytes), current_site());
        Arc::new(TensorData::materialized(shape, dtype, *device, value)).into()
    }

    /// The tensor's device memory, after a flush if it is pending; `None` for a filled tensor, which has none.
    pub(crate) fn materialize(&self, reason: FlushReason, site: Site) -> Result<Option<&Value>> {
        if let (DataSource::Recorded(stream), None) = (&self.data.source, self.data.result.get()) {
            // The tensor carries any error that concerns it.
            drop(stream.flush(reason, site));
            let lost = || Err(Error::new(ErrorKind::Internal, crate::stream::PANICKED));
            self.data.result.get_or_init(lost);
        }
        self.data.result.get().map(|result| result.as_ref().map_err(Clone::clone)).transpose()
    }

    /// This tensor, or its error if it has failed already. It runs nothing.
    #[doc(hidden)]
    pub fn into_result(self) -> Result<Self> {
        match self.data.result.get() {
            Some(Err(error)) => Err(error.clone()),
            _ => Ok(self),
        }
    }

    #[track_caller]
    fn read_into(&self, bytes: &mut [u8]) -> Result<()> {
        let site = current_site();
        self.log_read(site);
        if let DataSource::Filled { bits, .. } = self.data.source {
            element::fill(bytes, self.dtype(), bits);
        }
        let read = self.materialize(FlushReason::Read, site)?.map_or(Ok(()), |value| value.read(bytes, site));
        // A read that fails through a fault has thereby reported it.
        let fault = Stream::current(self.device()).report_fault(site);
        read.and(fault)
    }

    /// The elements in row-major order. It runs what is pending, and waits.
    ///
    /// # Panics
    /// If `T` is not the tensor's dtype.
    #[track_caller]
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        let (have, want) = (self.dtype(), T::DTYPE);
        assert!(
            have == want,
            "the tensor is {have}, but is read as {want}; read it as {have}, or call to_dtype(DType::{want:?}) first"
        );
        self.materialize(FlushReason::Read, current_site())?;
        let mut raw = self.alloc_host_buffer(self.numel())?;
        self.read_into(bytemuck::cast_slice_mut(&mut raw))?;
        Ok(T::from_raw(raw))
    }

    /// The elements as little-endian bytes, in row-major order.
    #[track_caller]
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.materialize(FlushReason::Read, current_site())?;
        let mut bytes = self.alloc_host_buffer(self.numel() * self.dtype().size())?;
        self.read_into(&mut bytes).map(|()| bytes)
    }

    /// The only element. It runs what is pending, and waits.
    ///
    /// # Panics
    /// If there is not exactly one, or `T` is not the tensor's dtype.
    #[track_caller]
    pub fn item<T: Element>(&self) -> Result<T> {
        assert!(self.numel() == 1, "item: expected one element, but the shape is {:?}; use to_vec", self.shape());
        Ok(self.to_vec()?[0])
    }

    /// Starts what is pending, and says whether a read would return without waiting for the device.
    #[track_caller]
    pub fn is_ready(&self) -> Result<bool> {
        self.materialize(FlushReason::Read, current_site())?.map_or(Ok(true), Value::is_ready)
    }

    /// As [`Tensor::item`], but `None` rather than a wait: for a progress bar that must not stall the device.
    #[track_caller]
    pub fn try_item<T: Element>(&self) -> Result<Option<T>> {
        if self.is_ready()? { self.item().map(Some) } else { Ok(None) }
    }

    /// A zeroed host buffer for the tensor's elements, or an error where `vec!` would abort.
    fn alloc_host_buffer<T: bytemuck::Pod>(&self, count: usize) -> Result<Vec<T>> {
        bytemuck::try_zeroed_vec(count).map_err(|()| {
            let message = format!("out of memory on the host: reading {self:?} takes {} bytes", count * size_of::<T>());
            Error::new(ErrorKind::OutOfMemory, message)
        })
    }
}
