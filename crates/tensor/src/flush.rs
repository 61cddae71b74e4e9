//! The ways to flush a stream without reading a tensor.

use tefra_decisions::FlushReason;

use crate::autocast::AutocastGuard;
use crate::context::{GradModeGuard, SiteGuard, current_site};
use crate::stream::{DataSource, Stream};
use crate::{Device, Result, Tensor};

impl Device {
    /// Runs this thread's pending operations on the device, and waits until the device has finished all its work.
    #[track_caller]
    pub fn synchronize(&self) -> Result<()> {
        let (stream, site) = (Stream::current(*self), current_site());
        stream.flush(FlushReason::Requested, site)?;
        self.profiler().host(tefra_runtime::HostActivity::Read, site, || self.0.synchronize())?;
        stream.report_fault(site)
    }
}

/// Starts this thread's pending operations, on every device, without waiting for them.
#[track_caller]
pub fn flush() -> Result<()> {
    flush_because(FlushReason::Requested)
}

/// Flushes each of this thread's streams, even if one fails, and reports a fault that is already known.
#[track_caller]
pub fn flush_because(reason: FlushReason) -> Result<()> {
    let site = current_site();
    let mut result = Ok(());
    for stream in Stream::all() {
        let flushed = stream.flush(reason, site);
        result = result.and(flushed).and_then(|()| stream.report_fault(site));
    }
    result
}

/// Flushes each of this thread's streams. Their tensors carry any error, and a fault stays unreported.
#[track_caller]
pub fn flush_silently(reason: FlushReason) {
    let site = current_site();
    Stream::all().iter().for_each(|stream| drop(stream.flush(reason, site)));
}

/// A handle to the outcome of this thread's next flush on a device.
pub fn next_launch(device: &Device) -> Result<tefra_runtime::Receipt> {
    Stream::current(*device).next_launch()
}

/// Computes a tensor into memory of its own, now, and leaves this thread's pending operations as they are. If that
/// fails, the tensor carries the error; see [`Tensor::into_result`].
#[track_caller]
pub fn evaluate_eagerly(device: &Device, make: impl FnOnce() -> Tensor) -> Tensor {
    let (site, _no_grad) = (current_site(), GradModeGuard::set(false));
    let _autocast = AutocastGuard::off();
    Stream::with_side_stream(*device, || {
        let _site = SiteGuard::at(site);
        let made = make();
        let tensor = if let DataSource::Filled { .. } = made.data.source { made.opaque() } else { made.detach() };
        drop(made);
        drop(tensor.materialize(FlushReason::Initializer, site));
        tensor
    })
}
