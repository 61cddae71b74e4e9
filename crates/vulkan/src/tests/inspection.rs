//! Hardware counters, compiler statistics and markers, against a layer that logs each call.

use tefra_graph::{DType, DispatchIds, Phase, Scope, ScopeName, Site, SiteInfo};
use tefra_plan::{Access, Backend, Buffer, BufferId, Instr, Kind, Launch, Offset, Reg, SizeMode, Store, Strides, Ty};
use tefra_profiler::metrics::{self, CollectionGuard, Source};
use tefra_profiler::{Probe, ProbeRequest, Sample};

use super::profiling_driver::{STATE, turn};
use super::rig::{self, Job, affine, filled, words};
use crate::Result;
use crate::backend::Vulkan;
use crate::instance::Instance;
use crate::options::Options;

fn take_log() -> Vec<String> {
    std::mem::take(&mut STATE.lock().log)
}

fn on_layer(test: impl Fn(&Vulkan)) {
    let Some((entry, _alone)) = turn() else { return };
    metrics::enable();
    take_log();
    let instance = Instance::new(entry, &rig::validated(false)).unwrap();
    let options = Options { statistics: true, ..Options::default() };
    let vulkan = rig::open(rig::best(Some(&instance)).unwrap(), &options).unwrap();
    test(&vulkan);
    assert_eq!(instance.validation.errors(), [""; 0]);
}

/// Two steps: binding 0 becomes three times itself plus 1, in place; then binding 1 becomes five times that plus 1.
fn job(vulkan: &Vulkan) -> Job<'_> {
    let access = |buffer| Access {
        buffer: BufferId(buffer),
        dtype: DType::I32,
        offset: Offset::default(),
        axes: [Strides::strided(64, 1)].into(),
    };
    let mut plan = rig::plan([0, 1]);
    for (step, to) in plan.steps.iter_mut().zip([0, 1]) {
        step.expr.push(Instr { ty: Ty::I32, kind: Kind::Load(access(0)) });
        step.stores.push(Store { value: Reg(0), to: access(to), per_row: false });
    }
    Job::new(vulkan, plan, vec![affine(0, 0, 3), affine(0, 1, 5)]).unwrap()
}

fn launch(
    vulkan: &Vulkan,
    job: &Job<'_>,
    [a, b]: &[Buffer; 2],
    sites: &[Site],
    wanted: ProbeRequest,
) -> Result<Vec<Sample>> {
    let (plan, program, faults, ids) = (&job.plan, &job.program, &*job.faults, DispatchIds::reserve(2));
    let launch = Launch { plan, program, bindings: &[&**a, &**b], scalars: &[1], faults, serial: 1, ids };
    vulkan.launch_instrumented(&launch, SizeMode::RunTime, sites, &wanted)
}

#[test]
fn the_drivers_counters_and_statistics_become_metrics_in_sets_of_one_pass() {
    on_layer(|vulkan| {
        assert!(take_log().contains(&"enable counters".into()));
        let mut offered = vulkan.metrics().unwrap();
        offered.retain(|metric| matches!(metric.source, Source::HardwareCounters | Source::Compiler));
        let described: Vec<_> = offered.iter().map(|metric| (&*metric.name, &*metric.unit, metric.adds_up)).collect();
        let expected = [
            ("compiler.register_count", "", false),
            ("hardware.gpu_active_cycles", "cycles", true),
            ("hardware.valu_busy", "%", false),
            ("hardware.waves", "", true),
            ("hardware.l2_hit_ratio", "", false),
        ];
        assert_eq!(described, expected);
        let passes = &|counters: &[u32]| vulkan.counter_passes(counters);
        let sets = metrics::sets(&metrics::groups(&offered, "", "", passes, &CollectionGuard::take().unwrap()), passes);
        assert_eq!(sets.iter().map(|set| set.needs().1.counters).collect::<Vec<_>>(), [vec![3], vec![0, 1], vec![2]]);
    });
}

#[test]
fn counters_are_read_in_the_order_of_the_specification_and_each_pass_starts_from_the_same_memory() {
    on_layer(|vulkan| {
        let (job, buffers) = (job(vulkan), [2, 0].map(|word| filled(vulkan, word).unwrap()));
        take_log();
        let wanted = ProbeRequest { counters: vec![0, 1, 2, 3], compiler: true, ..ProbeRequest::default() };
        let samples = launch(vulkan, &job, &buffers, &[], wanted).unwrap();

        let pass = |index| format!("submit pass {index}: begin query, bind, dispatch, barrier, end query");
        let passes = [0, 1, 2].map(pass);
        let (restore, read) = ("submit: copy, barrier", "read query 0 of 1: 32 bytes, stride 32, other flags 0");
        let expected = [
            &["lock", "create queries [0, 1, 2, 3]"][..],
            &["begin"; 3],
            &["submit: reset, copy, barrier", &passes[0], restore, &passes[1], restore, &passes[2], read],
            &["begin"; 3],
            &["submit: reset, barrier", &passes[0], &passes[1], &passes[2], read],
            &["destroy commands", "destroy queries", "unlock"],
        ];
        assert_eq!(take_log(), expected.concat());

        assert_eq!(buffers.each_ref().map(|buffer| words(vulkan, buffer).unwrap()), [[7; 64], [36; 64]]);
        let counted = (0..).map(Probe::Counter).zip([2_f64.powi(40), 87.5, 12.0, 0.25]);
        let figures: Vec<_> = [(Probe::Compiler("Register Count".into()), 40.0)].into_iter().chain(counted).collect();
        assert!(samples.len() == 2 && samples.iter().all(|sample| sample.figures == figures), "{samples:?}");
    });
}

#[test]
fn a_lock_that_another_process_holds_is_an_error_before_anything_is_written() {
    on_layer(|vulkan| {
        let (job, buffers) = (job(vulkan), [2, 0].map(|word| filled(vulkan, word).unwrap()));
        let wanted = ProbeRequest { counters: vec![1], ..ProbeRequest::default() };
        take_log();
        STATE.lock().is_contended = true;
        let refused = launch(vulkan, &job, &buffers, &[], wanted.clone());
        STATE.lock().is_contended = false;
        assert!(refused.unwrap_err().to_string().contains("profiling lock"));
        assert_eq!(take_log(), ["lock"]);

        launch(vulkan, &job, &buffers, &[], wanted).unwrap();
        assert!(!take_log().iter().any(|call| call.contains("copy") || call.contains("pass 1")));
        assert_eq!(words(vulkan, &buffers[1]).unwrap(), [36; 64]);
    });
}

#[test]
fn markers_nest_as_scopes_do_and_a_plain_launch_has_none() {
    on_layer(|vulkan| {
        let (job, buffers) = (job(vulkan), [2, 0].map(|word| filled(vulkan, word).unwrap()));
        let log = take_log();
        assert!(["Tefra kernels", "step 0", "step 1"].iter().all(|name| log.contains(&format!("name {name:?}"))));

        let train = Scope::ROOT.child(ScopeName::Label("train\0".into()));
        let site = |scope, phase| Site::new(SiteInfo { file: "".into(), line: 1, scope, phase });
        let sites =
            [site(train.child(ScopeName::Path("blocks.0".into())), Phase::Forward), site(train, Phase::Backward)];
        vulkan.mark(Some("epoch"));
        launch(vulkan, &job, &buffers, &sites, ProbeRequest::default()).unwrap();
        vulkan.mark(None);
        job.launch(&buffers.each_ref(), &[1]).unwrap();
        let marked = "submit: <train\\0, <blocks.0, <step 0, bind, dispatch, barrier, >, >, <backward, <step 1, bind, \
                      dispatch, >, >, >, barrier";
        let plain = "submit: bind, dispatch, barrier, bind, dispatch, barrier";
        assert_eq!(take_log(), ["<epoch", "begin once", marked, ">", "begin once", plain]);
    });
}
