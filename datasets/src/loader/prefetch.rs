//! Making batches ahead of their use.

use std::collections::VecDeque;
use std::thread::JoinHandle;

use crossbeam::channel::{Receiver, bounded};
use tefra::device::DeviceType;
use tefra::internal::current_site;
use tefra::{Device, Error, ErrorKind, Result};
use tefra_runtime::HostActivity;

/// Batches that may wait on the device: one more than the steps that can be in flight. The thread holds one more.
const WAITING: usize = 4;

pub(crate) enum Prefetch<B> {
    Thread {
        device: Device,
        batches: Receiver<Result<B>>,
        thread: JoinHandle<()>,
    },
    /// On a dry device, whose peak memory must not depend on timing: always as far ahead as a thread can get.
    InLine {
        ready: VecDeque<Result<B>>,
        rest: Box<dyn Iterator<Item = Result<B>> + Send>,
    },
}

impl<B> Prefetch<B> {
    pub fn start(mut rest: impl Iterator<Item = Result<B>> + Send + 'static, device: Device) -> Result<Self>
    where
        B: Send + 'static,
    {
        if device.report().device_type == DeviceType::Dry {
            return Ok(Self::InLine { ready: VecDeque::new(), rest: Box::new(rest) });
        }
        let (sender, batches) = bounded(WAITING);
        let work = move || drop(rest.try_for_each(|batch| sender.send(batch)));
        let thread = std::thread::Builder::new().name("tefra-loader".into()).spawn(work);
        let thread = thread
            .map_err(|cause| Error::new(ErrorKind::Io, format_args!("a loader's thread cannot start: {cause}")))?;
        Ok(Self::Thread { device, batches, thread })
    }

    /// The next batch; `None` after the last, or after a panic in making one.
    #[track_caller]
    pub fn take(&mut self) -> Option<Result<B>> {
        match self {
            Self::Thread { device, batches, .. } => {
                // Taking a batch that is ready wakes the thread, which may displace this one. That is no wait for data.
                let ready = batches.try_recv();
                let wait = || ready.or_else(|_| batches.recv());
                device.profiler().host(HostActivity::LoaderWait, current_site(), wait).ok()
            }
            Self::InLine { ready, rest } => {
                ready.extend(rest.take(WAITING + 2 - ready.len()));
                ready.pop_front()
            }
        }
    }

    /// Makes no more, and returns how the thread ended.
    pub fn stop(self) -> std::thread::Result<()> {
        let Self::Thread { batches, thread, .. } = self else { return Ok(()) };
        drop(batches);
        thread.join()
    }
}
