//! A queue, the submissions in flight on it, and the publishing of their profiles.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use ash::vk;
use parking_lot::Mutex;
use smallvec::SmallVec;
use tefra_profiler::{Profile, Profiler, now};

use crate::clock::TimestampClock;
use crate::device::{Device, QueueId};
use crate::frame::Frame;
use crate::timeline::Timeline;
use crate::{Result, exit};

/// Finished frames that are kept for reuse.
const MAX_FREE_FRAMES: usize = 32;

struct QueueState {
    raw: vk::Queue,
    in_flight: VecDeque<Frame>,
    free: Vec<Frame>,
    clock: TimestampClock,
}

pub struct Queue {
    pub timeline: Arc<Timeline>,
    state: Mutex<QueueState>,
    family: u32,
    profiler: Arc<Profiler>,
    /// Another queue, which publishes this one's profiles after those of the work that it has in flight.
    after: Option<Arc<Queue>>,
    device: Arc<Device>,
}

impl Queue {
    pub fn new(device: Arc<Device>, id: QueueId, profiler: Arc<Profiler>, after: Option<Arc<Self>>) -> Result<Self> {
        let physical = &device.physical;
        let valid_bits = physical.families[id.family as usize].timestamp_valid_bits;
        let valid_bits = if physical.can_time(id.family) { valid_bits } else { 0 };
        let clock = TimestampClock::new(valid_bits, physical.properties.limits.timestamp_period);
        // SAFETY: the device was created with this queue.
        let raw = unsafe { device.raw.get_device_queue(id.family, id.index) };
        let work = if after.is_none() { "kernels" } else { "copies" };
        device.name(raw, &format!("Tefra {work}"));
        let timeline = Arc::new(Timeline::new(device.clone(), work)?);
        exit::watch(Arc::downgrade(&timeline));
        let state = Mutex::new(QueueState { raw, in_flight: VecDeque::new(), free: Vec::new(), clock });
        Ok(Self { timeline, state, family: id.family, profiler, after, device })
    }

    /// Records `count` submissions and submits all of them or none. Their last number goes to `submitted`, before
    /// any other thread can submit, and is returned.
    pub fn submit(
        &self,
        count: usize,
        mut record: impl FnMut(usize, &mut Frame) -> Result<()>,
        submitted: impl FnOnce(u64),
    ) -> Result<u64> {
        let mut state = self.state.lock();
        self.retire_locked(&mut state)?;
        let first = self.timeline.submitted() + 1;
        let mut frames = SmallVec::<[Frame; 1]>::new();
        for index in 0..count {
            let mut frame = state.free.pop().map_or_else(|| Frame::new(self.device.clone(), self.family), Ok)?;
            frame.number = first + index as u64;
            frame.begin()?;
            record(index, &mut frame)?;
            frame.end()?;
            frames.push(frame);
        }
        // Commands that the validation layer has rejected might crash the driver.
        self.device.check_health()?;
        let started = frames.iter().any(Frame::is_timed).then(now);
        self.queue_submit(state.raw, &frames)?;
        for mut frame in frames {
            frame.submitted = started;
            state.in_flight.push_back(frame);
        }
        let last = first + count as u64 - 1;
        self.timeline.set_submitted(last);
        submitted(last);
        Ok(last)
    }

    fn queue_submit(&self, queue: vk::Queue, frames: &[Frame]) -> Result<()> {
        use std::slice::from_ref;
        let mut numbers: SmallVec<[_; 1]> = frames
            .iter()
            .map(|frame| vk::TimelineSemaphoreSubmitInfo::default().signal_semaphore_values(from_ref(&frame.number)))
            .collect();
        let infos: SmallVec<[_; 1]> = (frames.iter().zip(&mut numbers))
            .map(|(frame, number)| {
                vk::SubmitInfo::default()
                    .command_buffers(from_ref(&frame.commands))
                    .signal_semaphores(from_ref(&self.timeline.semaphore))
                    .push_next(number)
            })
            .collect();
        let _serialized = self.timeline.serialize_validation();
        // SAFETY: the caller holds the queue's lock, the frames are recorded, and their numbers rise.
        self.device.check("vkQueueSubmit", unsafe { self.device.raw.queue_submit(queue, &infos, vk::Fence::null()) })
    }

    /// Runs `work` with exclusive use of the `VkQueue`.
    pub fn with_handle<T>(&self, work: impl FnOnce(vk::Queue) -> T) -> T {
        work(self.state.lock().raw)
    }

    /// As [`Self::with_handle`], once the queue is idle. `work` must leave it idle.
    pub fn when_idle<T>(&self, work: impl FnOnce(vk::Queue) -> Result<T>) -> Result<T> {
        self.with_handle(|queue| {
            self.timeline.wait(self.timeline.submitted())?;
            let _serialized = self.timeline.serialize_validation();
            work(queue)
        })
    }

    /// Waits for a submission, and publishes the profiles up to it.
    pub fn finish(&self, number: u64) -> Result<()> {
        self.timeline.wait(number)?;
        self.retire()
    }

    /// Publishes the profiles of the submissions that have finished, and takes back their frames.
    pub fn retire(&self) -> Result<()> {
        self.retire_locked(&mut self.state.lock())
    }

    fn retire_locked(&self, state: &mut QueueState) -> Result<()> {
        let finished = self.timeline.poll()?;
        while let Some(frame) = state.in_flight.front_mut().filter(|frame| frame.number <= finished) {
            let profile = frame.profile(&mut state.clock)?;
            profile.into_iter().chain(frame.later_profiles.drain(..)).for_each(|profile| self.emit(profile));
            frame.keeps = None;
            let frame = state.in_flight.pop_front();
            if state.free.len() < MAX_FREE_FRAMES {
                state.free.extend(frame);
            }
        }
        Ok(())
    }

    /// Publishes the profile of a copy made elsewhere, after those of the submissions that came before it.
    pub fn publish(&self, profile: Profile) {
        let mut state = self.state.lock();
        match state.in_flight.iter_mut().rfind(|frame| frame.is_timed()) {
            Some(frame) => frame.later_profiles.push(profile),
            None => self.emit(profile),
        }
    }

    fn emit(&self, profile: Profile) {
        match &self.after {
            Some(queue) => queue.publish(profile),
            None => self.profiler.publish(profile),
        }
    }

    /// Runs commands that write one or two timestamps on the idle queue, and publishes no profile. Returns the first
    /// timestamp, and the time from it to the last.
    pub fn time_alone(&self, record: impl FnOnce(&mut Frame)) -> Result<(u64, Duration)> {
        let mut state = self.state.lock();
        self.timeline.wait(self.timeline.submitted())?;
        let mut frame = state.free.pop().map_or_else(|| Frame::new(self.device.clone(), self.family), Ok)?;
        frame.number = self.timeline.submitted() + 1;
        frame.begin()?;
        frame.reserve_stamps(2)?;
        record(&mut frame);
        frame.end()?;
        self.device.check_health()?;
        frame.submitted = Some(now());
        self.queue_submit(state.raw, std::slice::from_ref(&frame))?;
        self.timeline.set_submitted(frame.number);
        self.timeline.wait(frame.number).inspect_err(|_| self.timeline.drain())?;
        let length = frame.profile(&mut state.clock)?.map_or(Duration::ZERO, |profile| profile.whole().duration);
        let first = frame.ticks[0];
        state.free.push(frame);
        Ok((first, length))
    }

    /// Whether timestamps advance, from a few empty submissions. They also tie the clock to the host's as closely as a
    /// submission's latency allows.
    pub fn probe_clock(&self) -> Result<bool> {
        if !self.device.physical.can_time(self.family) {
            return Ok(false);
        }
        let mut ticks = [0; 4];
        for tick in &mut ticks {
            (*tick, _) = self.time_alone(Frame::stamp)?;
            std::thread::sleep(Duration::from_micros(100));
        }
        Ok(self.state.lock().clock.between(ticks[0], ticks[3]) > Duration::ZERO)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.timeline.drain();
        if self.timeline.has_finished(self.timeline.submitted()) != Ok(false) {
            // SAFETY: nothing else holds the queue. If the wait fails the device is lost, and its work counts as finished.
            let _ = unsafe { self.device.raw.queue_wait_idle(self.state.get_mut().raw) };
        } else {
            // The device is stuck, and may yet use these.
            std::mem::forget((self.timeline.clone(), std::mem::take(&mut self.state.get_mut().in_flight)));
        }
    }
}
