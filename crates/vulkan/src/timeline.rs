//! A queue's progress: a timeline semaphore that each submission increments.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use ash::prelude::VkResult;
use ash::vk;
use parking_lot::{Mutex, MutexGuard};
use tefra_plan::DeviceType;

use crate::Result;
use crate::device::Device;

/// Waking from the driver's wait takes longer than a small step runs, so a wait starts by polling for this long.
const SPIN_TIME: Duration = Duration::from_micros(400);

/// A blocking wait wakes this often, in case another thread has learned that the device is lost.
const WAKE_INTERVAL: Duration = Duration::from_millis(200);

pub struct Timeline {
    device: Arc<Device>,
    pub semaphore: vk::Semaphore,
    submitted: AtomicU64,
    finished: AtomicU64,
    /// What its queue runs, for an error.
    work: &'static str,
    validation_lock: Option<Mutex<()>>,
}

impl Timeline {
    pub fn new(device: Arc<Device>, work: &'static str) -> Result<Self> {
        let mut kind = vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        let info = vk::SemaphoreCreateInfo::default().push_next(&mut kind);
        // SAFETY: timeline semaphores are enabled.
        let semaphore = device.check("vkCreateSemaphore", unsafe { device.raw.create_semaphore(&info, None) })?;
        let validation_lock = device.validated.then(Mutex::default);
        Ok(Self { device, work, validation_lock, semaphore, submitted: AtomicU64::new(0), finished: AtomicU64::new(0) })
    }

    /// Under the validation layer, serializes reads of the semaphore with submissions. The layer records a submission
    /// after the driver has it, and times out if another thread sees it finish before that.
    pub fn serialize_validation(&self) -> Option<MutexGuard<'_, ()>> {
        self.validation_lock.as_ref().map(Mutex::lock)
    }

    /// The number of the latest submission.
    pub fn submitted(&self) -> u64 {
        self.submitted.load(Ordering::Acquire)
    }

    pub fn set_submitted(&self, number: u64) {
        self.submitted.store(number, Ordering::Release);
    }

    /// The latest submission that is known to have finished, without asking the driver.
    pub fn finished(&self) -> u64 {
        self.finished.load(Ordering::Acquire)
    }

    /// The latest submission that has finished.
    pub fn poll(&self) -> Result<u64> {
        if self.finished() >= self.submitted() {
            return Ok(self.finished());
        }
        let _serialized = self.serialize_validation();
        // SAFETY: the semaphore is a live timeline of this device.
        let value = unsafe { self.device.raw.get_semaphore_counter_value(self.semaphore) };
        // Some systems release the waiters of a lost device by raising its semaphores as far as they go.
        let value = if value == Ok(u64::MAX) { Err(vk::Result::ERROR_DEVICE_LOST) } else { value };
        let value = self.device.check("vkGetSemaphoreCounterValue", value)?;
        Ok(self.finished.fetch_max(value, Ordering::AcqRel).max(value))
    }

    pub fn has_finished(&self, number: u64) -> Result<bool> {
        Ok(self.finished() >= number || self.poll()? >= number)
    }

    /// Waits for a submission. If none finishes within the device's timeout, the device is given up for lost.
    pub fn wait(&self, number: u64) -> Result<()> {
        if self.has_finished(number)? {
            return Ok(());
        }
        let start = Instant::now();
        let mut progress = (self.finished(), start);
        // A software device needs the core more than the poll does.
        let polls = self.device.physical.identity.device_type != DeviceType::Software;
        while !self.has_finished(number)? {
            if polls && start.elapsed() < SPIN_TIME {
                std::hint::spin_loop();
                continue;
            }
            self.device.check_health()?;
            let (finished, timeout) = (self.finished(), self.device.timeout.unwrap_or(Duration::MAX));
            if finished > progress.0 {
                progress = (finished, Instant::now());
            } else if progress.1.elapsed() >= timeout {
                let (first, last) = (finished + 1, self.submitted());
                return Err(self.device.time_out(format_args!("submissions {first} to {last} of {}", self.work)));
            }
            match self.sleep(number, WAKE_INTERVAL) {
                Err(vk::Result::TIMEOUT) => {}
                woken => self.device.check("vkWaitSemaphores", woken)?,
            }
        }
        Ok(())
    }

    fn sleep(&self, number: u64, timeout: Duration) -> VkResult<()> {
        let (semaphores, values) = ([self.semaphore], [number]);
        let info = vk::SemaphoreWaitInfo::default().semaphores(&semaphores).values(&values);
        // SAFETY: the semaphore is a live timeline of this device.
        unsafe { self.device.raw.wait_semaphores(&info, timeout.as_nanos().try_into().unwrap_or(u64::MAX)) }
    }

    /// Waits for everything submitted, for a teardown that has no way to report a failure.
    pub fn drain_within(&self, time: Duration) {
        if self.finished() < self.submitted() && !self.device.is_stuck() {
            let _ = self.sleep(self.submitted(), time);
        }
    }

    /// The same within the device's timeout.
    pub fn drain(&self) {
        self.drain_within(self.device.timeout.unwrap_or(Duration::MAX));
    }
}

impl Drop for Timeline {
    fn drop(&mut self) {
        // SAFETY: the queue that signals it holds this timeline, and drains it when dropped.
        unsafe { self.device.raw.destroy_semaphore(self.semaphore, None) }
    }
}
