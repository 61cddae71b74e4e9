//! Collecting intervals from the profilers of the devices that flush.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use tefra_graph::DispatchIds;
use tefra_profiler::{HostSpan, Interval, Profile, ProfileObserver, Timing};
use tefra_runtime::{Device, Result, Value};

use super::definitions::Definitions;
use crate::format::explanations::activity_name;
use crate::format::{Frame, Id, Span, Submission, Work, nanos};
use crate::host_tensor::HostTensor;

/// Far more flushes than a device has in flight.
const REMEMBERED_FLUSHES: usize = 64;

thread_local! {
    static RECORDER_IS_READING: Cell<bool> = const { Cell::new(false) };
}

/// Reads a value, and leaves the download out of the trace: it is no part of the program.
pub fn read_untimed(value: &Value) -> Result<HostTensor> {
    RECORDER_IS_READING.set(true);
    let result = HostTensor::read(value);
    RECORDER_IS_READING.set(false);
    result
}

#[derive(Default)]
struct PendingIntervals {
    profiles: Mutex<Vec<Arc<Profile>>>,
    spans: Mutex<Vec<HostSpan>>,
}

impl ProfileObserver for PendingIntervals {
    fn profile(&self, profile: &Arc<Profile>) {
        if !(RECORDER_IS_READING.get() && profile.parts().iter().all(|part| &*part.label == "download")) {
            self.profiles.lock().push(profile.clone());
        }
    }

    fn span(&self, span: &HostSpan) {
        self.spans.lock().push(span.clone());
    }
}

pub struct TimedDevice {
    device: Device,
    pending: Arc<PendingIntervals>,
    /// The dispatches and the serial of each recent flush, newest first.
    flushes: VecDeque<(DispatchIds, u64)>,
}

impl TimedDevice {
    /// `None` for one that was launched before the recording began.
    fn submission(&self, device: Id, profile: &Profile) -> Option<Submission> {
        let flush = match profile.parts().iter().find_map(|part| part.dispatch) {
            Some(id) => Some(self.flushes.iter().find(|(ids, _)| ids.step_of(id).is_some())?),
            None => None,
        };
        let interval = |part: &Interval| {
            let work = match part.dispatch {
                Some(id) => Work::Dispatch(flush?.0.step_of(id)? as u32),
                None => Work::Copy((*part.label).into()),
            };
            Some((work, nanos(part.start), nanos(part.duration)))
        };
        Some(Submission {
            device,
            flush: flush.map(|&(_, serial)| serial),
            started: nanos(profile.started()),
            duration: nanos(profile.whole().duration),
            intervals: profile.parts().iter().map(interval).collect::<Option<_>>()?,
        })
    }
}

#[derive(Default)]
pub struct Timings(Vec<TimedDevice>);

impl Timings {
    /// Makes sure that what a device does next is timed.
    pub fn watch(&mut self, device: Device) -> &mut TimedDevice {
        let place = self.0.iter().position(|timed| timed.device == device).unwrap_or_else(|| {
            let pending = Arc::new(PendingIntervals::default());
            device.profiler().subscribe(Arc::<PendingIntervals>::downgrade(&pending));
            device.profiler().claim(Timing::On, 0);
            self.0.push(TimedDevice { device, pending, flushes: VecDeque::new() });
            self.0.len() - 1
        });
        &mut self.0[place]
    }

    pub fn launched(&mut self, device: Device, ids: DispatchIds, serial: u64) {
        let flushes = &mut self.watch(device).flushes;
        flushes.truncate(REMEMBERED_FLUSHES);
        flushes.push_front((ids, serial));
    }

    /// Writes what has been published so far.
    pub fn write(&mut self, definitions: &mut Definitions) {
        for timed in &self.0 {
            let device = definitions.device(timed.device);
            let profiles = std::mem::take(&mut *timed.pending.profiles.lock());
            for submission in profiles.iter().filter_map(|profile| timed.submission(device, profile)) {
                definitions.write(Frame::Submission(submission));
            }
            let spans = std::mem::take(&mut *timed.pending.spans.lock());
            for span in spans {
                let (started, duration) = (nanos(span.range.start), nanos(span.range.end - span.range.start));
                let (activity, site) = (activity_name(span.activity).into(), definitions.site(span.site));
                definitions.write(Frame::Span(Span { device, activity, started, duration, site }));
            }
        }
    }

    /// Waits for the last intervals, writes them, and leaves each profiler as it was found.
    pub fn stop(&mut self, definitions: &mut Definitions) {
        // The program learns of a lost device from its own next read.
        self.0.iter().for_each(|timed| drop(timed.device.synchronize()));
        self.write(definitions);
        self.0.drain(..).for_each(|timed| timed.device.profiler().release(Timing::On, 0));
    }
}
