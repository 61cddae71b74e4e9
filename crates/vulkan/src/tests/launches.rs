//! Running plans.

use std::time::Duration;

use tefra_graph::Slot;
use tefra_kernels::{Parameter, Shader};
use tefra_plan::{Backend, BufferId, Fault, Offset, Place};

use super::rig::{self, Job, Stall, on_both};
use crate::backend::IN_FLIGHT;
use crate::instance::{self, Instance};

#[test]
fn levels_batches_and_launches_run_in_order() {
    on_both(|vulkan| {
        let mut plan = rig::plan([0, 0, 1, 2, 3]);
        plan.batches = vec![0..3, 3..5];
        let shaders = [(0, 1, 2), (0, 2, 3), (1, 1, 2), (1, 0, 3), (0, 0, 2)].map(|(a, b, by)| rig::affine(a, b, by));
        let job = Job::new(vulkan, plan, shaders.into()).unwrap();
        let [a, b, c] = [1, 0, 0].map(|word| rig::filled(vulkan, word).unwrap());
        let (mut expected, mut before) = (1u32, 0);
        for term in 0..10 {
            job.launch(&[&a, &b, &c], &[term.into()]).unwrap();
            (before, expected) = (expected, expected.wrapping_mul(24).wrapping_add(21 * term));
        }
        assert_eq!(rig::words(vulkan, &a), Ok([expected; 64]));
        assert_eq!(rig::words(vulkan, &c), Ok([before.wrapping_mul(3).wrapping_add(9); 64]));
        let tally = vulkan.counters.tally();
        assert_eq!((tally.submissions, tally.barriers, tally.pipelines_built), (20, 20, 2));
    });
}

#[test]
fn every_kind_of_parameter_arrives_whether_pushed_or_in_a_table() {
    let moving = Offset { fixed: 5, moving: [(Slot(0), -4)].into() };
    let parameters = |buffer, padding| {
        let first = [Parameter::Address(BufferId(buffer)), Parameter::Serial, Parameter::Scalar64(Slot(1))];
        let then = [Parameter::Scalar32(Slot(1)), Parameter::Offset(moving.clone())];
        first.into_iter().chain(then).chain((0..padding).map(Parameter::Word)).collect()
    };
    let pushed = "layout(push_constant, scalar) uniform Block { Words to; uint given[7]; };
        void main() { for (int i = 0; i < 7; i++) to.at[i] = given[i]; }";
    let tabled =
        "layout(buffer_reference, scalar, buffer_reference_align = 16) buffer Table { Words to; uint given[105]; };
        layout(push_constant) uniform Block { Table table; };
        void main() { for (int i = 0; i < 7; i++) table.to.at[i] = table.given[i < 6 ? i : 104]; }";
    let tabled = |buffer| Shader { in_table: true, ..rig::shader(tabled, parameters(buffer, 100)) };
    on_both(|vulkan| {
        let mut plan = rig::plan([0, 0, 0]);
        plan.buffers = (0..3).map(|buffer| Place { binding: 0, offset: 256 * buffer }).collect();
        let job = Job::new(vulkan, plan, vec![rig::shader(pushed, parameters(0, 2)), tabled(1), tabled(2)]).unwrap();
        let outputs = [2, 3].map(|_| vulkan.allocate(768).unwrap());
        let stall = Stall::new(vulkan);
        job.launch(&[&outputs[0]], &[2, 9 << 32 | 8]).unwrap();
        job.launch(&[&outputs[1]], &[3, 9 << 32 | 8]).unwrap();
        drop((job, stall));
        for (output, offset) in outputs.iter().zip([-3i32, -7]) {
            let words = rig::words::<192>(vulkan, output).unwrap();
            for (got, last) in words.chunks(64).zip([1, 99, 99]) {
                assert_eq!(got[..7], [77, 8, 9, 8, offset as u32, 0, last]);
            }
        }
    });
}

#[test]
fn a_cell_keeps_its_first_fault_and_a_new_cell_is_clear() {
    let text =
        "layout(buffer_reference, scalar, buffer_reference_align = 8) buffer Cell { uint flag, unused; Words mirror; };
        layout(push_constant, scalar) uniform Block { Cell cell; uint serial, tag; };
        void main() {
            if (atomicExchange(cell.flag, 1u) != 0u) return;
            Words mirror = cell.mirror;
            mirror.at[1] = tag; mirror.at[2] = serial; mirror.at[3] = ~2u; mirror.at[4] = ~0u; mirror.at[5] = 10u;
            mirror.at[0] = 6u;
        }";
    on_both(|vulkan| {
        for first in [1, 5] {
            let parameters = vec![Parameter::FaultCell, Parameter::Serial, Parameter::Scalar32(Slot(0))];
            let job = Job::new(vulkan, rig::plan([0]), vec![rig::shader(text, parameters)]).unwrap();
            assert_eq!(job.faults.peek(), None);
            job.launch(&[], &[first.into()]).unwrap();
            job.launch(&[], &[99]).unwrap();
            vulkan.synchronize().unwrap();
            assert_eq!(job.faults.peek(), Some(Fault { tag: first, serial: 77, index: -3, size: 10 }));
        }
    });
}

#[test]
fn a_launch_waits_only_when_three_are_in_flight() {
    // The validation layer can time out when one thread ends a stall while another waits behind it.
    let plain = instance::load().and_then(|entry| Instance::new(entry, &Default::default())).ok();
    let Some(place) = rig::best(plain.as_ref()) else { return };
    let vulkan = &rig::open(place, &Default::default()).unwrap();
    let (job, data) = (Job::chain(vulkan, &[1]).unwrap(), rig::filled(vulkan, 0).unwrap());
    std::thread::scope(|scope| {
        let _stall = Stall::new(vulkan);
        (0..IN_FLIGHT).for_each(|_| assert!(job.launch(&[&data], &[1]).is_ok()));
        let fourth = scope.spawn(|| job.launch(&[&data], &[1]).unwrap());
        std::thread::sleep(Duration::from_millis(50));
        assert!(rig::filled(vulkan, 0).is_ok() && !fourth.is_finished());
    });
    assert_eq!(rig::words(vulkan, &data), Ok([IN_FLIGHT as u32 + 1; 64]));
}

#[test]
fn what_belongs_to_another_device_is_refused() {
    let Some(place) = rig::shared(false) else { return };
    let [here, there] = [0, 1].map(|_| rig::open(place, &Default::default()).unwrap());
    let (own, foreign) = (rig::filled(&here, 1).unwrap(), rig::filled(&there, 1).unwrap());
    let (mut job, other) = (Job::chain(&here, &[1]).unwrap(), Job::chain(&there, &[1]).unwrap());
    assert!(job.launch(&[&foreign], &[0]).unwrap_err().to_string().contains("another device"));
    assert!(rig::words::<1>(&here, &foreign).is_err());
    job.program = other.program;
    assert!(job.launch(&[&own], &[0]).unwrap_err().to_string().contains("another device"));
}

#[test]
fn a_shader_beyond_the_limits_is_refused_with_both_figures() {
    let Some(place) = rig::shared(true) else { return };
    let vulkan = rig::open(place, &Default::default()).unwrap();
    let refusal = |shader| Job::new(&vulkan, rig::plan([0]), vec![shader]).err().unwrap().to_string();
    let wide = refusal(Shader { grid: [65_536, 1, 1], ..rig::affine(0, 0, 1) });
    assert!(wide.contains("65536") && wide.contains("65535"), "{wide}");
    let long = refusal(Shader { parameters: vec![Parameter::Word(0); 33], ..rig::affine(0, 0, 1) });
    assert!(long.contains("132") && long.contains("128"), "{long}");
}
