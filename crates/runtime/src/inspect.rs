//! Instrumented launches: in-kernel timers, metrics and markers.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use slotmap::{DefaultKey, SlotMap};
use tefra_graph::Site;
use tefra_plan::{Launch, SizeMode};
use tefra_profiler::metrics::Metric;
use tefra_profiler::{Probe, ProbeRequest, Sample};

use crate::{Device, Error, ErrorKind, Result};

type Listener = Arc<dyn Fn(&[Sample]) + Send + Sync>;

/// Who wants samples or markers from a device's launches.
#[derive(Clone)]
struct Subscribers {
    listeners: SlotMap<DefaultKey, (ProbeRequest, Listener)>,
    /// The open markers, and one more under `TEFRA_MARKERS`.
    markers: usize,
}

impl Subscribers {
    /// All that the listeners want; `None` if one launch cannot collect it.
    fn wanted(&self) -> Option<ProbeRequest> {
        self.listeners.values().try_fold(ProbeRequest::default(), |all, (wanted, _)| all.and(wanted))
    }
}

/// A device's subscribers. While there are none, a launch pays one atomic load.
pub(crate) struct Inspection {
    is_on: AtomicBool,
    subscribers: Mutex<Subscribers>,
}

impl Inspection {
    pub fn new(markers: bool) -> Self {
        let subscribers = Subscribers { listeners: SlotMap::new(), markers: markers.into() };
        Self { is_on: markers.into(), subscribers: subscribers.into() }
    }

    pub fn is_on(&self) -> bool {
        self.is_on.load(Ordering::Relaxed)
    }

    fn update<T>(&self, change: impl FnOnce(&mut Subscribers) -> T) -> T {
        let subscribers = &mut *self.subscribers.lock();
        let result = change(subscribers);
        self.is_on.store(subscribers.markers > 0 || !subscribers.listeners.is_empty(), Ordering::Relaxed);
        result
    }
}

/// Removes a listener when it is dropped.
pub struct ListenerGuard(Device, DefaultKey);

impl Drop for ListenerGuard {
    fn drop(&mut self) {
        self.0.0.inspection.update(|subscribers| subscribers.listeners.remove(self.1));
    }
}

/// A name around a device's work, for other tools: a `tracing` span, and a label on a Vulkan queue. While one is open,
/// each dispatch is labelled with its scopes too.
pub struct MarkerGuard {
    device: Device,
    _span: tracing::span::EnteredSpan,
}

impl Drop for MarkerGuard {
    fn drop(&mut self) {
        self.device.backend().mark(None);
        self.device.0.inspection.update(|subscribers| subscribers.markers -= 1);
    }
}

impl Device {
    /// The metrics that it can collect.
    pub fn metrics(self) -> Result<Vec<Metric>> {
        let is_timed = self.clock_advances();
        let standard = [
            (Probe::Isolated, is_timed),
            (Probe::Overlapped, is_timed && self.is_vulkan()),
            (Probe::Flops, true),
            (Probe::Bytes, true),
            (Probe::FlopRate, is_timed),
            (Probe::ByteRate, is_timed),
        ];
        let standard = standard.into_iter().filter(|(_, offered)| *offered).map(|(probe, _)| Metric::standard(probe));
        Ok(standard.chain(self.backend().metrics()?).collect())
    }

    /// Instruments launches from now on. Each one's samples go to `listener` before its flush returns.
    pub fn listen(
        self,
        wanted: ProbeRequest,
        listener: impl Fn(&[Sample]) + Send + Sync + 'static,
    ) -> Result<ListenerGuard> {
        self.0.inspection.update(|subscribers| {
            if subscribers.wanted().and_then(|others| others.and(&wanted)).is_none() {
                let message =
                    "timers, queries and hardware counters cannot run while times or other counters are collected";
                return Err(Error::new(ErrorKind::InUse, format_args!("{self} is in use: {message}")));
            }
            Ok(ListenerGuard(self, subscribers.listeners.insert((wanted, Arc::new(listener)))))
        })
    }

    /// Opens a marker.
    pub fn mark(self, name: &str) -> MarkerGuard {
        self.0.inspection.update(|subscribers| subscribers.markers += 1);
        self.backend().mark(Some(name));
        MarkerGuard { device: self, _span: tracing::info_span!(target: "tefra::marker", "marker", name).entered() }
    }

    /// Launches a plan with the instrumentation that the subscribers want. `sites` gives the site of each step's main operation.
    pub(crate) fn inspect(self, launch: &Launch<'_>, sizes: SizeMode, sites: impl Iterator<Item = Site>) -> Result<()> {
        let subscribers = self.0.inspection.update(|subscribers| subscribers.clone());
        let sites: Vec<_> = sites.filter(|_| subscribers.markers > 0).collect();
        for (site, kernel) in sites.iter().zip(&launch.plan.labels) {
            let scope = site.info().scope;
            tracing::trace!(target: "tefra::marker", ?kernel, scopes = ?scope.labels(), module = ?scope.module_path(), %site);
        }

        let wanted = subscribers.wanted().expect("a listener that conflicts is refused");
        let samples = self.backend().launch_instrumented(launch, sizes, &sites, &wanted)?;
        subscribers.listeners.values().for_each(|(_, listener)| listener(&samples));
        Ok(())
    }
}
