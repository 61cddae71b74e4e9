//! What a launch counts, times and refuses.

use tefra_graph::Unary;
use tefra_plan::Counters;
use tefra_profiler::{Profiler, Timing};

use super::*;

fn negation(x: &[f32]) -> (Case, Access) {
    let mut case = Case::new(&[x.len()]);
    let loaded = case.load(DType::F32, x, dense(&[x.len()]));
    let negated = case.push(Ty::F32, Kind::Unary(Unary::Neg, loaded));
    let out = case.store(negated, DType::F32);
    (case, out)
}

#[test]
fn each_batch_is_a_submission_with_an_interval_for_each_step() {
    let (profiler, counters) = (Arc::<Profiler>::default(), Arc::<Counters>::default());
    let cpu = Cpu::new(Isa::best(), 1, profiler.clone(), counters.clone()).unwrap();
    let (case, _) = negation(&[1.0]);
    let steps = (0..4).map(|level| Step { level, ..case.step.clone() }).collect();
    let plan =
        Plan { steps, labels: ["a", "b", "c", "d"].map(Into::into).into(), batches: vec![0..3, 3..4], ..case.plan() };
    profiler.set_capacity(10);
    case.launch(&cpu, &plan).unwrap();
    assert_eq!((counters.submissions.get(), counters.barriers.get(), profiler.offered()), (2, 2, 0));

    profiler.set_timing(Timing::On);
    case.launch(&cpu, &plan).unwrap();
    let profiles = profiler.profiles();
    let labels = profiles.iter().map(|profile| profile.parts().iter().map(|part| &*part.label).collect::<String>());
    assert_eq!(Vec::from_iter(labels), ["upload", "upload", "abc", "d", "download", "download"]);
    assert!(profiles[2].parts().iter().all(|part| part.dispatch.is_some()));
    assert_eq!(profiles[2].gpu_time(), profiles[2].whole().duration);
}

#[test]
fn a_moving_offset_beyond_its_buffer_is_refused() {
    let (mut case, out) = negation(&[1.0, 2.0]);
    case.memory[0].extend(3.0f32.to_ne_bytes());
    let slot = case.slot(1);
    let Kind::Load(access) = &mut case.step.expr[0].kind else { unreachable!() };
    access.offset.moving.push((slot, 1));
    assert_eq!(case.run().get::<f32>(&out), [-2.0, -3.0]);

    case.scalars[0] = 2;
    let error = case.launch(&cpu(Isa::best(), 1), &case.plan()).err().unwrap();
    assert!(error.to_string().contains("bytes 8..16 of buffer 0, which has 12"), "{error}");
}

#[test]
fn a_position_beyond_32_bits_is_refused_by_name() {
    let mut case = Case::new(&[3]);
    let position = case.push(Ty::I32, Kind::Position(Offset::default(), [Strides::strided(3, 1 << 30)].into()));
    case.store(position, DType::I32);
    let error = case.launch(&cpu(Isa::best(), 1), &case.plan()).err().unwrap();
    assert!(error.to_string().contains("up to 2147483648, but the CPU back end's limit is 2147483647"), "{error}");
}

#[test]
fn several_threads_can_launch_at_once() {
    let cpu = &cpu(Isa::best(), 2);
    std::thread::scope(|scope| {
        for value in 0..4u8 {
            scope.spawn(move || {
                let (case, out) = negation(&vec![value.into(); 100_000]);
                for _ in 0..10 {
                    let got: Vec<f32> = case.launch(cpu, &case.plan()).unwrap().get(&out);
                    assert!(got.iter().all(|&x| x == -f32::from(value)));
                }
            });
        }
    });
}
