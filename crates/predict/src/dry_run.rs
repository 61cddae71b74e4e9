//! Running a program on a metered dry device, and turning its usage into a [`Fit`].

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tefra_decisions::FlushReason;
use tefra_machine::{Bound, Bytes, Machine, Picoseconds};
use tefra_runtime::{Device, Result};
use tefra_schedule::Pricing;

use crate::usage::{BackwardStats, LoggedFlush, UsageLog};
use crate::{Fit, Part, dry};

/// The times of one step.
#[derive(Default)]
struct StepTimes {
    /// By name and bound: the time, and the number of times.
    parts: BTreeMap<(Arc<str>, Bound), (Picoseconds, u64)>,
    device: Picoseconds,
    host: Picoseconds,
    total: Picoseconds,
    used: Pricing,
    unverified: Vec<String>,
}

impl StepTimes {
    fn add(&mut self, name: Arc<str>, bound: Bound, time: Picoseconds, count: u64) {
        let part = self.parts.entry((name, bound)).or_default();
        *part = (part.0 + time, part.1 + count);
        self.device += time;
    }

    fn of(step: &[LoggedFlush], machine: &Machine, with_uploads: bool) -> Self {
        let mut times = Self::default();
        let [record, launch, submission] =
            ["record", "launch", "submission"].map(|field| times.used.latency(machine, field));
        let mut submit_time = Picoseconds(0);
        for flush in step {
            for (info, &(time, bound)) in flush.explanation.steps.iter().zip(&flush.pricing.steps) {
                times.add(info.label.clone(), bound, time, 1);
            }
            for route in flush.transfers.iter().filter(|route| with_uploads || route.from != Machine::HOST_MEMORY) {
                let name = format!("{} -> {}", route.from, route.to);
                if route.picoseconds.is_none() {
                    times.used.gaps.insert(format!("{name} has no price, so it counts nothing"));
                }
                times.unverified.extend(route.unverified.iter().cloned());
                times.add(name.into(), Bound::Transfer, route.picoseconds.unwrap_or_default(), 1);
            }
            times.host += record.times(flush.operations as u64) + launch.times(flush.explanation.steps.len() as u64);
            let submissions = flush.submissions as u64;
            submit_time += submission.times(submissions);
            times.add("submissions".into(), Bound::Latency, submission.times(submissions), submissions);
            times.used.figures.extend(flush.pricing.figures.iter().cloned());
            times.used.gaps.extend(flush.pricing.gaps.iter().cloned());
        }
        // A GPU runs one step while the host records the next, unless the host waits to read and gives no head start.
        let has = |reason| step.iter().any(|flush| flush.reason == reason);
        let waits = has(FlushReason::Read) && !has(FlushReason::HeadStart);
        times.total = if machine.shared_memory().is_some() && !waits {
            times.host += submit_time;
            times.device.max(times.host)
        } else {
            times.device + times.host
        };
        times
    }
}

/// The metered devices that no dry run is using. A device is never closed, so they are reused.
static FREE_LIST: Mutex<Vec<(Device, Arc<Mutex<UsageLog>>)>> = Mutex::new(Vec::new());

/// A private dry device, which admits every allocation to its main space and logs it.
pub struct DryRun {
    device: Device,
    log: Arc<Mutex<UsageLog>>,
    machine: Machine,
}

impl DryRun {
    /// Starts with nothing allocated.
    pub fn new(machine: &Machine) -> Result<Self> {
        let mut free = FREE_LIST.lock();
        let (device, log) = match free.iter().position(|(device, _)| device.counters().live_bytes == 0) {
            Some(index) => free.swap_remove(index),
            None => {
                let log = Arc::<Mutex<UsageLog>>::default();
                (dry::open(Some(log.clone()))?, log)
            }
        };
        *log.lock() = UsageLog::default();
        device.set_machine(Some(machine))?;
        Ok(Self { device, log, machine: machine.clone() })
    }

    /// Where the program is to run.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The peak of the whole program, and the time of its median step after the first.
    pub fn finish(self) -> Fit {
        let log = std::mem::take(&mut *self.log.lock());
        let (machine, steps) = (&self.machine, log.steps());
        let later = steps.get(1..).filter(|later| !later.is_empty());
        let time = |step: &&[LoggedFlush]| StepTimes::of(step, machine, later.is_some());
        let mut ranked: Vec<_> = later.unwrap_or(&steps).iter().map(|step| (time(step).total, step)).collect();
        ranked.sort_by_key(|(total, _)| *total);
        let step = ranked.get(ranked.len().saturating_sub(1) / 2).map_or(&[][..], |(_, step)| step);
        let mut times = time(&step);

        let mut notices: Vec<_> = times.used.gaps.into_iter().collect();
        notices.extend(match steps.len() {
            0 => Some("nothing ran, so there is no step to time".into()),
            1 => Some("there is one step, whose uploads are taken to be the model's and count nothing".into()),
            _ => None,
        });
        times.used.figures.insert(format!("{}.capacity", machine.main().name));
        let mut unverified = machine.unverified(times.used.figures.iter().map(String::as_str));
        unverified.extend(times.unverified);
        unverified.sort();
        unverified.dedup();
        let parts = times.parts.into_iter().filter(|(_, (time, _))| time.0 > 0);
        let admission = machine.main().admit_total(Bytes(log.peak));
        Fit {
            machine: machine.name().into(),
            fits: admission.fits,
            peak_bytes: log.peak,
            admission,
            step_ms: times.total.ms(),
            device_ms: times.device.ms(),
            host_ms: times.host.ms(),
            bound: Bound::Latency,
            dispatches: step.iter().map(|flush| flush.explanation.steps.len() as u64).sum(),
            parts: parts
                .map(|((name, bound), (time, count))| Part { name: name.to_string(), ms: time.ms(), count, bound })
                .collect(),
            largest: log.largest.clone(),
            unverified,
            notices,
            scaling: None,
            backward: step.iter().map(|flush| flush.backward).fold(BackwardStats::default(), BackwardStats::merge),
        }
        .sorted()
    }
}

impl Drop for DryRun {
    fn drop(&mut self) {
        // This frees its plans, and cannot fail on a dry device.
        drop(self.device.set_machine(None));
        FREE_LIST.lock().push((self.device, self.log.clone()));
    }
}
