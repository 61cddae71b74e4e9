//! Instrumented launches: in-kernel timers, metrics and markers.

use std::sync::Arc;

use slotmap::DefaultKey;
use tefra_graph::Site;
use tefra_plan::{Launch, Sizes};
use tefra_profiler::metrics::{Metric, Source};
use tefra_profiler::{Probe, Sample, ShaderClock, Wanted};

use crate::backends::{self, Inspector};
use crate::{Device, Error, ErrorKind, Result};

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
        self.device.inspector().inspect(|inspector| inspector.mark(None));
        self.device.0.inspection.update(|subscribers| subscribers.markers -= 1);
    }
}

impl Device {
    fn inspector(self) -> Option<Inspector<'static>> {
        backends::inspector(&*self.0.backend)
    }

    /// The clock that in-kernel timers read, if there is one.
    pub fn shader_clock(self) -> Result<Option<ShaderClock>> {
        Ok(self.inspector().map(Inspector::clock).transpose()?.flatten())
    }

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
        Ok(standard.chain(self.inspector().map(Inspector::metrics).transpose()?.into_iter().flatten()).collect())
    }

    /// Why it has no metric from a source.
    pub fn why_unavailable(self, source: Source) -> &'static str {
        self.inspector().map_or("the CPU back end runs no shaders", |inspector| inspector.lacks(source))
    }

    /// The number of passes needed to collect these hardware counters.
    pub fn counter_passes(self, counters: &[u32]) -> u32 {
        self.inspector().map_or(1, |inspector| inspector.passes(counters))
    }

    /// Instruments launches from now on. Each one's samples go to `listener` before its flush returns.
    pub fn listen(self, wanted: Wanted, listener: impl Fn(&[Sample]) + Send + Sync + 'static) -> Result<ListenerGuard> {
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
        self.inspector().inspect(|inspector| inspector.mark(Some(name)));
        MarkerGuard { device: self, _span: tracing::info_span!(target: "tefra::marker", "marker", name).entered() }
    }

    /// Launches a plan with the instrumentation that the subscribers want. `sites` gives the site of each step's main operation.
    pub(crate) fn inspect(self, launch: &Launch<'_>, sizes: Sizes, sites: impl Iterator<Item = Site>) -> Result<()> {
        let subscribers = self.0.inspection.update(|subscribers| subscribers.clone());
        let sites: Vec<_> = sites.filter(|_| subscribers.markers > 0).collect();
        for (site, kernel) in sites.iter().zip(&launch.plan.labels) {
            let scope = site.info().scope;
            tracing::trace!(target: "tefra::marker", ?kernel, scopes = ?scope.labels(), module = ?scope.module_path(), %site);
        }
        let Some(inspector) = self.inspector() else { return Ok(self.0.backend.launch(launch)?) };
        let wanted = subscribers.wanted().expect("a listener that conflicts is refused");
        let samples = inspector.launch(launch, sizes, &sites, &wanted)?;
        subscribers.listeners.values().for_each(|(_, listener)| listener(&samples));
        Ok(())
    }
}
