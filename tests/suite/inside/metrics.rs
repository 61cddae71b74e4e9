//! Metrics, their groups and sets, and their collection from a trace.

use std::path::Path;
use std::sync::{Arc, Mutex};

use tefra::metrics::{self, Basis, Collection, Source};
use tefra::prelude::*;
use tefra::trace::{Recorder, Trace};
use tefra::{ErrorKind, timers};
use tefra_runtime::{Flush, LaunchResult, Observer, Value, WeakId};
use tefra_tests::{alone, device};

use super::{assert_mentions, bits, resident};

/// Records three steps of training, and returns the last weights.
fn record(path: &Path) -> Vec<u32> {
    let recording = Recorder::new(path).start().unwrap();
    let (mut layer, mut optimizer, x) = (nn::Linear::new(8, 4, &device()), optim::Sgd::new(0.1), resident(&[4, 8]));
    for _ in 0..3 {
        let gradients = layer.forward(&x).square().sum(..).backward();
        optimizer.step(&mut layer, gradients).unwrap();
    }
    recording.finish().unwrap();
    bits(&layer.weight().value())
}

/// Keeps the bytes of what each flush commits.
#[derive(Default)]
struct Commits(Mutex<Vec<Vec<u8>>>);

impl Observer for Commits {
    fn flush(
        &self,
        _: tefra_runtime::Device,
        flush: &Flush<'_>,
        _: &WeakId,
        launch: &mut dyn FnMut() -> LaunchResult,
    ) -> LaunchResult {
        let (outputs, record) = launch()?;
        for (value, &node) in outputs.iter().zip(flush.outputs) {
            let node = &flush.graph[node];
            if node.op == tefra_graph::Op::Commit && node.shape.len() == 2 {
                let mut bytes = vec![0; value.dense_bytes()];
                value.peek(&mut bytes)?;
                self.0.lock().unwrap().push(bytes);
            }
        }
        Ok((outputs, record))
    }

    fn read(&self, _: &Value) {}
}

#[test]
fn every_metric_is_joined_by_dispatch_and_each_pass_ends_with_the_weights_of_a_plain_replay() {
    alone(&[("TEFRA_ENABLE_METRICS", "1")], || {
        let (device, folder) = (device(), tempfile::tempdir().unwrap());
        let path = folder.path().join("run.trace");
        let (weights, trace) = (record(&path), Trace::open(&path).unwrap());
        let commits = Arc::<Commits>::default();
        tefra_runtime::observe(commits.clone());
        trace.replay(&device).unwrap();
        let plain = std::mem::take(&mut *commits.0.lock().unwrap());
        assert!(plain.len() == 3 && plain[0] != plain[2]);
        assert_eq!(plain[2], weights.iter().flat_map(|bits| bits.to_le_bytes()).collect::<Vec<_>>());

        let mut wanted = metrics::list(&device).unwrap();
        wanted.retain(|metric| metric.source != Source::HardwareCounters);
        let has = |source| wanted.iter().any(|metric| metric.source == source);
        let replays = 1 + usize::from(device.report().index.is_some()) + usize::from(has(Source::PipelineStatistics));
        let report = trace.metrics(&device, &wanted).unwrap();
        let found = report.measurements.as_ref().unwrap();
        assert_eq!((found.replays, found.by_dispatch.len() as u64), (replays, report.dispatches), "{report}");
        assert_eq!(*commits.0.lock().unwrap(), vec![plain; replays].concat());

        for row in report.by_kernel.iter().filter(|row| row.source.is_some()) {
            let kernel = found.by_kernel.iter().find(|kernel| kernel.kernel == row.name).unwrap();
            let value = |name: &str| kernel.values[name];
            assert_eq!((kernel.dispatches, value("model.flops")), (row.count, row.flops as f64));
            let rate = value("model.bytes") / value("time.isolated") * 1e9;
            assert!((value("rate.bytes") / rate - 1.0).abs() < 1e-9, "{kernel:?}");
            assert!(kernel.source.contains(file!()), "{kernel:?}");
        }
        assert_eq!(found.timers.is_some(), has(Source::InKernelTimers));
        // The driver's count of invocations, and the kernel's own.
        for times in found.timers.iter().flat_map(|timers| &timers.kernels) {
            let kernel = found.by_kernel.iter().find(|kernel| kernel.kernel == times.kernel).unwrap();
            assert_eq!(kernel.values["pipeline.invocations"], times.region("epilogue").unwrap().count as f64);
            assert!(kernel.values["timers.ticks"] > 0.0 && kernel.values["timers.imbalance"] >= 1.0 - 1e-9);
        }
        assert_mentions(found, &["time.isolated", "(modelled)"]);
    });
}

#[test]
fn groups_from_separate_lists_meet_in_sets_and_timing_never_shares_with_instruments() {
    alone(&[], || {
        metrics::enable();
        let device = device();
        let all = metrics::list(&device).unwrap();
        let described = |metric: &metrics::DeviceMetric| !metric.description.is_empty() && !metric.unit.is_empty();
        assert!(all.iter().all(|metric| described(metric) || metric.source != Source::Derived));
        assert!(all.iter().all(|metric| metric.source != Source::Derived || metric.basis == Basis::Modelled));

        let together = metrics::groups(&device, &all, "all", "Everything").unwrap();
        assert_eq!((together[0].name(), together[0].description()), ("all0", "Everything"));
        let apart: Vec<_> = all.chunks(1).flat_map(|one| metrics::groups(&device, one, "", "").unwrap()).collect();
        let sets = metrics::sets(&device, &apart).unwrap();
        assert_eq!((sets.len(), sets.iter().flat_map(|set| set.metrics()).count()), (together.len(), all.len()));
        for set in sets.iter().map(|set| set.metrics()) {
            let has = |sources: &[Source]| set.iter().any(|metric| sources.contains(&metric.source));
            let instruments = [Source::InKernelTimers, Source::PipelineStatistics, Source::HardwareCounters];
            assert!(!(has(&[Source::Timestamps]) && has(&instruments)), "{set:?}");
        }

        let collection = Collection::start(&device, &sets[0]).unwrap();
        assert_eq!(timers::start(&device).unwrap_err().kind(), ErrorKind::InUse);
        drop(collection);
        assert!(timers::start(&device).is_ok());
    });
}

#[test]
fn enabling_twice_does_nothing_and_disabling_waits_for_what_is_alive() {
    alone(&[], || {
        let device = device();
        let wanted = metrics::named(&device, ["time.isolated"]).unwrap();
        assert_mentions(metrics::groups(&device, &wanted, "", "").unwrap_err(), &["TEFRA_ENABLE_METRICS=1"]);
        let is_in_use = || metrics::disable().is_err_and(|error| error.kind() == ErrorKind::InUse);

        metrics::enable();
        let groups = metrics::groups(&device, &wanted, "", "").unwrap();
        metrics::enable();
        assert!(is_in_use());
        let sets = metrics::sets(&device, &groups).unwrap();
        drop(groups);
        assert!(is_in_use());
        let collection = Collection::start(&device, &sets[0]).unwrap();
        drop(sets);
        assert!(is_in_use() && metrics::is_enabled().unwrap());
        bits(&resident(&[4]).exp());
        let report = collection.finish().unwrap();
        assert_eq!(report.measurements.as_ref().unwrap().by_dispatch[0].kernel, "exp 4");
        metrics::disable().unwrap();
        assert!(!metrics::is_enabled().unwrap() && metrics::disable().is_ok());
    });
}

#[test]
fn a_metric_that_cannot_be_had_and_work_that_changes_are_errors_with_their_causes() {
    alone(&[("TEFRA_ENABLE_METRICS", "1")], || {
        let (device, cpu) = (device(), Device::cpu().unwrap());
        assert_mentions(metrics::named(&device, ["time.isolatd"]).unwrap_err(), &["isolatd", "time.isolated"]);
        assert_mentions(metrics::named(&cpu, ["timers.*"]).unwrap_err(), &["timers.*", "runs no shaders"]);
        assert_eq!(metrics::named(&device, ["model.bytes", "model.*"]).unwrap().len(), 2);
        assert_mentions(metrics::collect(&device, &[], || Ok(())).unwrap_err(), &["no metric"]);

        let times = metrics::named(&device, ["time.*"]).unwrap();
        if times.len() > 1 {
            assert_mentions(metrics::groups(&cpu, &times, "", "").unwrap_err(), &["cpu", "time.overlapped"]);
            let mut sizes = 3..;
            let changing = || Ok(resident(&[sizes.next().unwrap()]).exp());
            assert_mentions(metrics::collect(&device, &times, changing).unwrap_err(), &["exp 3", "exp 4"]);
        }
    });
}
