//! Collecting intervals from the profilers of the devices that flush.

use std::cell::Cell;
use std::collections::VecDeque;

use crossbeam::channel::{Receiver, unbounded};
use tefra_graph::DispatchIds;
use tefra_profiler::{ClaimGuard, HostSpan, Interval, Profile, ProfilerEvent};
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

fn is_recorders_download(event: &ProfilerEvent) -> bool {
    let ProfilerEvent::Submission(profile) = event else { return false };
    RECORDER_IS_READING.get() && profile.parts().iter().all(|part| &*part.label == "download")
}

pub struct TimedDevice {
    device: Device,
    pending: Receiver<ProfilerEvent>,
    _subscription: ClaimGuard<'static>,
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
            let (sender, pending) = unbounded();
            let _subscription = device.profiler().subscribe(move |event| {
                if !is_recorders_download(event) {
                    drop(sender.send(event.clone()));
                }
            });
            self.0.push(TimedDevice { device, pending, _subscription, flushes: VecDeque::new() });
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
            for event in timed.pending.try_iter() {
                let frame = match event {
                    ProfilerEvent::Submission(profile) => timed.submission(device, &profile).map(Frame::Submission),
                    ProfilerEvent::Span(HostSpan { activity, range, site, .. }) => {
                        let (started, duration) = (nanos(range.start), nanos(range.end - range.start));
                        let (activity, site) = (activity_name(activity).into(), definitions.site(site));
                        Some(Frame::Span(Span { device, activity, started, duration, site }))
                    }
                };
                frame.into_iter().for_each(|frame| definitions.write(frame));
            }
        }
    }

    /// Waits for the last intervals, writes them, and leaves each profiler as it was found.
    pub fn stop(&mut self, definitions: &mut Definitions) {
        // The program learns of a lost device from its own next read.
        self.0.iter().for_each(|timed| drop(timed.device.synchronize()));
        self.write(definitions);
        self.0.clear();
    }
}
