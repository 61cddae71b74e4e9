//! The components that come with Tefra.

use std::ops::Range;
use std::sync::{Arc, Weak};
use std::thread::ThreadId;
use std::time::{Duration, Instant};

use cpu_time::ProcessTime;
use parking_lot::Mutex;
use tefra_profiler::ProfilerEvent;
use tefra_tensor::internal::runtime_device;

use super::{Component, Readings, Statistics, Stop};
use crate::{Device, Result, timers};

fn on_stop(read: impl FnOnce(&mut Readings) + 'static) -> Result<Stop> {
    Ok(Box::new(|readings| {
        read(readings);
        Ok(())
    }))
}

/// Reads `wall_clock`. Alone, it waits for no device, and so leaves out operations that are still pending.
#[derive(Clone, Copy, Debug)]
pub struct WallClock;

impl Component for WallClock {
    fn start(&self, _: &str) -> Result<Stop> {
        let started = Instant::now();
        on_stop(move |readings| readings.add("wall_clock", "s", started.elapsed().as_secs_f64()))
    }
}

/// Reads `cpu_time`: that of all threads of the process.
#[derive(Clone, Copy, Debug)]
pub struct CpuTime;

impl Component for CpuTime {
    fn start(&self, _: &str) -> Result<Stop> {
        let started = ProcessTime::try_now()?;
        Ok(Box::new(move |readings| {
            readings.add("cpu_time", "s", started.try_elapsed()?.as_secs_f64());
            Ok(())
        }))
    }
}

macro_rules! device_components {
    ($($(#[$doc:meta])* $name:ident => $start:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub struct $name(Device);

        impl $name {
            /// For the work of all threads on a device.
            pub fn on(device: &Device) -> Self {
                Self(*device)
            }
        }

        impl Component for $name {
            fn start(&self, region: &str) -> Result<Stop> {
                $start(self.0, region)
            }

            fn device(&self) -> Option<Device> {
                Some(self.0)
            }
        }
    )*};
}

device_components! {
    /// Reads `gpu_interval`, from the start of the device's first work to the end of its last, and `gpu_busy`, the time
    /// of its dispatches and copies. It is an error on a device whose timestamps do not advance.
    GpuInterval => start_interval;
    /// Turns in-kernel timers on, for [`Node::timers`](super::Node::timers). That slows the region down, and so
    /// disturbs the times of the other components.
    KernelTimers => start_timers;
    /// Reads `peak_memory`: the most bytes that were live on the device.
    PeakMemory => start_peak;
    /// Names the region for other tools, as a `tracing` span and through `VK_EXT_debug_utils`, and labels each dispatch
    /// within it with its scopes. It reads nothing.
    Marker => start_marker;
}

fn start_interval(device: Device, _: &str) -> Result<Stop> {
    if !device.clock_advances() {
        let message =
            format!("the GPU interval cannot be read: the timestamps of {device} are unsupported or stand still");
        return Err(crate::Error::new(crate::ErrorKind::Unsupported, message));
    }
    // From the first start to the last end, and the busy time.
    let times = Arc::new(Mutex::new((None::<Range<Duration>>, Duration::ZERO)));
    let seen = times.clone();
    let subscription = device.profiler().subscribe(move |event| {
        let ProfilerEvent::Submission(profile) = event else { return };
        let (whole, busy) = &mut *seen.lock();
        let (start, end) = (profile.started(), profile.started() + profile.whole().duration);
        *whole = Some(whole.take().map_or(start..end, |whole| whole.start.min(start)..whole.end.max(end)));
        *busy += profile.gpu_time();
    });
    on_stop(move |readings| {
        drop(subscription);
        let (whole, busy) = times.lock().clone();
        readings.add("gpu_interval", "s", whole.map_or(0.0, |whole| (whole.end - whole.start).as_secs_f64()));
        readings.add("gpu_busy", "s", busy.as_secs_f64());
    })
}

fn start_timers(device: Device, _: &str) -> Result<Stop> {
    let session = timers::start(&device)?;
    on_stop(|readings| readings.timers.push(session))
}

fn start_peak(device: Device, _: &str) -> Result<Stop> {
    let tracker = runtime_device(&device).track_peak();
    on_stop(move |readings| readings.add("peak_memory", "B", tracker.peak() as f64))
}

fn start_marker(device: Device, region: &str) -> Result<Stop> {
    let marker = runtime_device(&device).mark(region);
    on_stop(|_| drop(marker))
}

/// The values that each open region has had so far, with its thread.
type Tracked = Vec<(ThreadId, Weak<Mutex<Statistics>>)>;

/// Reads numbers of your own. Give a bundle one clone, and record through another.
#[derive(Clone, Debug)]
pub struct Tracker {
    name: Arc<str>,
    unit: Arc<str>,
    open: Arc<Mutex<Tracked>>,
}

impl Tracker {
    /// A tracker whose readings have this name and unit.
    pub fn new(name: &str, unit: &str) -> Self {
        Self { name: name.into(), unit: unit.into(), open: Arc::default() }
    }

    /// Adds a value to each region that this thread has open with this tracker. With none, it goes nowhere.
    pub fn record(&self, value: f64) {
        let (thread, open) = (std::thread::current().id(), self.open.lock());
        let own = open.iter().filter(|(owner, _)| *owner == thread).filter_map(|(_, values)| values.upgrade());
        own.for_each(|values| values.lock().merge(&Statistics::of(value)));
    }
}

impl Component for Tracker {
    fn start(&self, _: &str) -> Result<Stop> {
        let (values, mut open) = (Arc::<Mutex<Statistics>>::default(), self.open.lock());
        open.retain(|(_, values)| values.strong_count() > 0);
        open.push((std::thread::current().id(), Arc::downgrade(&values)));
        let (name, unit) = (self.name.to_string(), self.unit.to_string());
        on_stop(move |readings| {
            let values = *values.lock();
            readings.figures.extend((values.count > 0).then_some((name, unit, values)));
        })
    }
}
