//! Building pipelines, and keeping them.

use std::fs;
use std::path::Path;

use tefra_kernels::{Parameter, Shader};
use tefra_plan::{Backend, BufferId};

use super::rig::{self, Job, Stall, on_both};
use crate::instance::Instance;
use crate::options::Options;

/// Computes on a newly opened device with this cache, and returns the number of shaders that it had to compile.
fn compiled_with(place: (&Instance, usize), cache: &Path) -> u64 {
    let vulkan = rig::open(place, &Options { cache: Some(cache.into()), ..Options::default() }).unwrap();
    let data = rig::filled(&vulkan, 1).unwrap();
    Job::chain(&vulkan, &[2, 3, 2]).unwrap().launch(&[&data], &[0]).unwrap();
    assert_eq!((rig::words(&vulkan, &data), vulkan.counters.pipelines_built.get()), (Ok([12; 64]), 2));
    vulkan.counters.shaders_compiled.get()
}

#[test]
fn a_truncated_cache_is_rebuilt() {
    let Some(place) = rig::shared(false) else { return };
    let cache = tempfile::tempdir().unwrap();
    assert_eq!([0, 1].map(|_| compiled_with(place, cache.path())), [2, 0]);
    let within = |folder: &Path| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let files: Vec<_> = within(cache.path()).flat_map(|shard| within(&shard)).collect();
    assert_eq!(files.len(), 4, "SPIR-V and a binary for each of two kernels");
    for file in files {
        let whole = fs::read(&file).unwrap();
        fs::write(file, &whole[..whole.len() - 4]).unwrap();
    }
    assert_eq!([0, 1].map(|_| compiled_with(place, cache.path())), [2, 0]);
}

#[test]
fn a_cache_that_cannot_be_written_only_costs_time() {
    let Some(place) = rig::shared(false) else { return };
    let not_a_folder = tempfile::NamedTempFile::new().unwrap();
    assert_eq!([0, 1].map(|_| compiled_with(place, not_a_folder.path())), [2, 2]);
}

#[test]
fn devices_can_fill_one_cache_at_once() {
    let Some(place) = rig::shared(false) else { return };
    let cache = tempfile::tempdir().unwrap();
    std::thread::scope(|scope| (0..3).for_each(|_| drop(scope.spawn(|| compiled_with(place, cache.path())))));
    assert_eq!(compiled_with(place, cache.path()), 0);
}

#[test]
fn idle_pipelines_are_bounded_and_none_is_taken_from_work_in_flight() {
    let Some(place) = rig::shared(false) else { return };
    let mut vulkan = rig::open(place, &Options::default()).unwrap();
    vulkan.pipelines.idle_limit = 1;
    let data = rig::filled(&vulkan, 1).unwrap();
    let built_for = |factor| {
        let before = vulkan.counters.pipelines_built.get();
        Job::chain(&vulkan, &[factor]).unwrap();
        vulkan.counters.pipelines_built.get() - before
    };
    let stall = Stall::new(&vulkan);
    Job::chain(&vulkan, &[7]).unwrap().launch(&[&data], &[0]).unwrap();
    assert_eq!([1, 2, 3, 2, 7, 1].map(built_for), [1, 1, 1, 0, 0, 1]);
    drop(stall);
    assert_eq!(rig::words(&vulkan, &data), Ok([7; 64]));
}

#[test]
fn a_compile_error_names_the_kernel_and_shows_the_line() {
    on_both(|vulkan| {
        let shader = rig::shader("void main() {\n  nonsense = 1;\n}", Vec::new());
        let error = Job::new(vulkan, rig::plan([0]), vec![shader]).err().unwrap().to_string();
        assert!(error.contains("`step 0`") && error.contains("6 |   nonsense = 1;"), "{error}");
    });
}

#[test]
fn subgroups_take_each_width_in_the_range_and_no_other() {
    let Some(place) = rig::shared(false) else { return };
    let vulkan = rig::open(place, &Options::default()).unwrap();
    let width = || vulkan.capabilities().gpu.unwrap().subgroup_width;
    let (Some(usual), Some((least, most))) = (width(), vulkan.report().subgroups.unwrap().controllable) else {
        return eprintln!("skipped: subgroups cannot be pinned");
    };
    let text = "#extension GL_KHR_shader_subgroup_basic : require
        layout(local_size_x = 128) in;
        layout(push_constant) uniform Block { Words to; };
        void main() { if (gl_LocalInvocationID.x == 0) to.at[0] = gl_SubgroupSize; }";
    let shader = Shader { full_subgroups: true, ..rig::shader(text, vec![Parameter::Address(BufferId(0))]) };
    let output = vulkan.allocate(4).unwrap();
    for pinned in (least..=most).filter(|width| width.is_power_of_two()) {
        vulkan.set_subgroup_width(Some(pinned)).unwrap();
        let mut job = Job::chain(&vulkan, &[1]).unwrap();
        job.program = vulkan.link(&job.plan, vec![shader.clone().into()], width()).unwrap();
        job.launch(&[&output], &[]).unwrap();
        assert_eq!(rig::words(&vulkan, &output), Ok([pinned as u32]));
    }
    for wrong in [0, least / 2, least + 1, most * 2] {
        let error = vulkan.set_subgroup_width(Some(wrong)).unwrap_err().to_string();
        assert!(error.contains(&format!("from {least} to {most}")), "{error}");
    }
    vulkan.set_subgroup_width(None).unwrap();
    assert_eq!(width(), Some(usual));
}

#[test]
fn statistics_come_exactly_when_they_are_offered_and_wanted() {
    let Some(place) = rig::shared(false) else { return };
    for statistics in [true, false] {
        let vulkan = rig::open(place, &Options { statistics, ..Options::default() }).unwrap();
        Job::chain(&vulkan, &[1, 2]).unwrap();
        let all = vulkan.pipeline_statistics();
        let kernels: Vec<_> = all.iter().filter(|one| !one.figures.is_empty()).map(|one| &one.kernel[..]).collect();
        let expected = statistics && vulkan.device.physical.optional.statistics;
        assert_eq!(kernels, if expected { &["step 0", "step 1"][..] } else { &[] });
    }
}
