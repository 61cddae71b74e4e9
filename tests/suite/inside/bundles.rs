//! Bundles of components, and their call tree.

use std::sync::{Arc, Mutex};

use serde_json::Value;
use tefra::bundle::{
    Bundle, Component, CpuTime, GpuInterval, KernelTimers, Marker, PeakMemory, Stop, Tracker, WallClock,
};
use tefra::prelude::*;
use tefra::profile::Timing;
use tefra_tests::{alone, device, stderr_alone};

use super::{assert_mentions, bits, resident};

#[test]
fn regions_nest_into_a_tree_with_the_readings_of_every_component() {
    alone(&[], || {
        let (device, loss) = (device(), Tracker::new("loss", "nats"));
        let bundle = Bundle::new().with(WallClock).with(CpuTime).with(GpuInterval::on(&device));
        let bundle = bundle.with(PeakMemory::on(&device)).with(Marker::on(&device)).with(loss.clone());
        let (x, large) = (resident(&[32, 32]), 4.0 * 128.0 * 1024.0);
        let live = device.counters().live_bytes as f64;

        let epoch = bundle.start("epoch").unwrap();
        bundle.run("large", || Tensor::rand([128, 1024], &device)).map(drop).unwrap();
        for value in [1.0, 3.0] {
            let _step = bundle.start("step").unwrap();
            bundle.clone().with(KernelTimers::on(&device)).run("inner", || x.sum(1)).map(drop).unwrap();
            loss.record(value);
        }
        epoch.stop().unwrap();
        loss.record(100.0);
        bundle.run("step", || ()).unwrap();

        let tree = bundle.tree().unwrap();
        let reading = |path: &[&str], name| tree.find(path).unwrap().reading(name).unwrap();
        let (epoch, step, inner) = (&["epoch"][..], &["epoch", "step"][..], &["epoch", "step", "inner"][..]);
        assert_eq!([epoch, step, inner, &["step"]].map(|path| tree.find(path).unwrap().calls), [1, 2, 2, 1]);
        for path in [epoch, step] {
            let loss = reading(path, "loss");
            assert_eq!((loss.count, loss.min, loss.max, loss.mean, loss.deviation), (2, 1.0, 3.0, 2.0, 1.0));
        }
        assert_eq!(tree.find(inner).unwrap().reading("loss"), None);
        for name in ["wall_clock", "cpu_time", "gpu_interval", "gpu_busy"] {
            let [outer, inner] = [epoch, inner].map(|path| reading(path, name).total);
            assert!(outer > inner && inner > 0.0, "{name} in\n{tree}");
        }
        assert_eq!(reading(&["step"], "gpu_busy").total, 0.0);
        assert_eq!([epoch, inner].map(|path| reading(path, "peak_memory").max - live), [large, 128.0]);
        assert_eq!((device.counters().peak_bytes as f64, device.profiler().timing()), (live + large, Timing::Off));
        let timers = tree.find(inner).unwrap().timers.as_ref().unwrap();
        assert_eq!(timers.kernel("sum").map(|kernel| kernel.dispatches), timers.clock.map(|_| 2));
        assert_mentions(&tree, &["\n    inner", "loss (nats)", "Within epoch > step > inner"]);
    });
}

/// Notes its starts and stops, and fails to stop in the region `broken`.
struct LoggingComponent(&'static str, Arc<Mutex<Vec<String>>>);

impl Component for LoggingComponent {
    fn start(&self, region: &str) -> tefra::Result<Stop> {
        let (name, log, is_broken) = (self.0, self.1.clone(), region == "broken");
        log.lock().unwrap().push(format!("start {name}"));
        Ok(Box::new(move |readings| {
            log.lock().unwrap().push(format!("stop {name}"));
            readings.add(name, "", 7.0);
            if is_broken { Err(tefra::Error::new(tefra::ErrorKind::Io, "the meter is gone")) } else { Ok(()) }
        }))
    }
}

#[test]
fn a_users_components_start_in_order_and_all_stop_and_no_error_is_lost() {
    let log = Arc::<Mutex<Vec<String>>>::default();
    let bundle = Bundle::new().with(LoggingComponent("a", log.clone())).with(LoggingComponent("b", log.clone()));
    drop(bundle.start("broken").unwrap());
    assert_eq!(*log.lock().unwrap(), ["start a", "start b", "stop b", "stop a"]);
    assert_mentions(bundle.tree().unwrap_err(), &["the meter is gone"]);
    assert!(bundle.run("broken", || ()).is_err());
    assert_eq!(bundle.tree().unwrap().find(&["broken"]).unwrap().reading("a").unwrap().total, 14.0);
}

#[test]
fn each_thread_nests_on_its_own_and_names_stay_text() {
    const AWKWARD: &str = "a\"b\\c\nd</script>\u{1b}[2J\0";
    let count = Tracker::new(AWKWARD, AWKWARD);
    let bundle = Bundle::new().with(count.clone());
    let (outer, inner) = (bundle.start("outer").unwrap(), bundle.start(AWKWARD).unwrap());
    std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| bundle.run("worker", || count.record(1.0))))));
    drop((outer, inner));
    let tree = bundle.tree().unwrap();
    assert_eq!(tree.find(&["worker"]).unwrap().reading(AWKWARD).unwrap().count, 4);
    assert!(tree.find(&["outer", AWKWARD]).unwrap().readings.is_empty());
    let json: Value = serde_json::from_str(&tree.to_json()).unwrap();
    assert_eq!((&json["roots"][0]["children"][0]["name"], &json["roots"][1]["calls"]), (&AWKWARD.into(), &4.into()));
    assert_eq!(tree.to_string().matches(char::is_control).count(), 4, "{tree}");
}

#[test]
fn a_marker_puts_the_scopes_of_its_dispatches_into_the_log_and_only_its_own() {
    let log = stderr_alone(&[("TEFRA_LOG", "trace")], || {
        let (x, bundle) = (resident(&[8]), Bundle::new().with(Marker::on(&device())));
        bundle.run("the\0region", || tefra::scope("marked", || x.exp())).map(drop).unwrap();
        bits(&tefra::scope("unmarked", || x.sin()));
    });
    let Some(log) = log else { return };
    let marked: Vec<_> = log.lines().filter(|line| line.contains("scopes=")).collect();
    assert_eq!(marked.len(), 1, "{log}");
    assert_mentions(marked[0], &["region", "marked", "exp 8", file!()]);
}
