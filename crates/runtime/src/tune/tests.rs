//! The tuner on a Vulkan device. Which tile wins depends on timing, so nothing here expects one.

use std::time::Duration;

use tefra_graph::{DType, Graph, Node, Op, Site};
use tefra_plan::{KernelKind, Strides, settings};
use tefra_schedule::{InputLayout, InputStart, Request, Schedule};

use super::store::Outcome;
use super::trial::{gemm_step, pick_winner};
use super::{Tuner, groups, parse_budget};
use crate::Device;

const AMPLE: Option<Duration> = Some(Duration::from_secs(3600));

/// A device of its own, with a plan for one GEMM of these columns.
fn planned(columns: usize) -> Option<(Device, Graph, Schedule)> {
    let Some(index) = tefra_vulkan::reports().iter().find(|report| report.unusable.is_none()).and_then(|r| r.index)
    else {
        assert!(!settings::switch("TEFRA_REQUIRE_VULKAN", false).unwrap(), "no Vulkan device is usable");
        eprintln!("skipped: no usable Vulkan device");
        return None;
    };
    let device = Device::with_backend(|profiler, counters| tefra_vulkan::open(index, profiler, counters)).unwrap();
    let mut graph = Graph::default();
    let mut push = |op, inputs: &[_], shape: &[usize]| {
        graph.push(Node { op, inputs: inputs.into(), dtype: DType::F32, shape: shape.into() }, Site::here())
    };
    let operands = [push(Op::Input(0), &[], &[3, 8]), push(Op::Input(1), &[], &[8, columns])];
    let outputs = &[push(Op::Matmul, &operands, &[3, columns])];
    let layout = |count| InputLayout { strides: Strides::strided(count, 1), start: InputStart::Zero, donated: false };
    let request = Request { graph: &graph, inputs: &[24, 8 * columns].map(layout), outputs };
    let schedule = tefra_schedule::schedule(request, &device.0.backend.capabilities()).unwrap();
    Some((device, graph, schedule))
}

#[test]
fn outcomes_outlive_the_tuner_and_only_a_larger_budget_or_a_damaged_file_brings_a_new_trial() {
    let Some((device, graph, schedule)) = planned(8) else { return };
    let folder = tempfile::tempdir().unwrap();
    // The reason for the tile, and whether anything ran.
    let tune = |budget, spent| {
        let (mut tuner, before) =
            (Tuner { spent, ..Tuner::new(budget, Some(folder.path().into())) }, device.counters());
        let group = tuner.groups(device, &schedule).pop()?;
        let (needs_trial, winner) =
            (tuner.needs_trial(device, &group), tuner.winner(device, &group.problem, graph.sites()[0]).unwrap());
        let ran = device.counters().dispatches > before.dispatches;
        assert!(needs_trial || !ran);
        Some((winner.because, ran))
    };
    let expect = |budget, spent, words: &str, ran| {
        let outcome = tune(budget, spent).unwrap();
        assert!(outcome.0.contains(words) && outcome.1 == ran, "{outcome:?}");
    };
    let (none, second) = (Duration::ZERO, Duration::from_secs(1));
    assert_eq!((tune(None, none), tune(Some(none), none)), (None, None));
    expect(Some(second), second, "1 s ran out", false);
    expect(Some(second), none, "1 s ran out", false);
    device.set_memory_limit(Some(16));
    expect(AMPLE, none, "trial failed: out of memory", false);
    device.set_memory_limit(None);
    expect(AMPLE, none, "in a trial", true);
    expect(AMPLE, none, "in an earlier trial", false);
    let only = |folder: &std::path::Path| std::fs::read_dir(folder).unwrap().next().unwrap().unwrap().path();
    std::fs::write(only(&only(folder.path())), "won 1").unwrap();
    expect(AMPLE, none, "in a trial", true);
    assert_eq!(device.counters().live_bytes, 0);
}

#[test]
fn a_tile_that_gives_other_bits_is_refused() {
    // With one column, the digest of a row is that of one element.
    let Some((device, _, schedule)) = planned(1) else { return };
    let mut problem = groups(&schedule, &device.0.backend.capabilities()).remove(0).problem;
    problem.tiles.truncate(3);
    let mut plan = problem.plan();
    let KernelKind::Gemm(gemm) = &mut plan.steps[gemm_step(1)].kind else { panic!("it is not a GEMM") };
    (gemm.k, gemm.chunk) = (4, 4);
    let outcome = problem.benchmark(&plan, device, Site::here(), Duration::ZERO).unwrap();
    assert!(matches!(&outcome, Outcome::Won { winner: 0 | 2, refused, .. } if *refused == [1]), "{outcome:?}");
}

#[test]
fn an_alternative_must_win_clearly() {
    let outcome = |times: [Option<u64>; 3]| pick_winner(&times.map(|time| time.map(Duration::from_micros)), |_| false);
    assert_eq!(outcome([Some(100), Some(98), None]), Outcome::Won { winner: 0, refused: vec![2], spilling: vec![] });
    assert_eq!(outcome([Some(100), Some(96), Some(90)]), Outcome::Won { winner: 2, refused: vec![], spilling: vec![] });
}

#[test]
fn a_tile_that_spills_is_dropped_unless_all_do() {
    let times = [100, 50, 120].map(|time| Some(Duration::from_micros(time)));
    for (spills, winner, spilling) in [(&[1][..], 0, vec![1]), (&[0, 1], 2, vec![0, 1]), (&[0, 1, 2], 1, vec![])] {
        assert_eq!(pick_winner(&times, |at| spills.contains(&at)), Outcome::Won { winner, refused: vec![], spilling });
    }
}

#[test]
fn a_budget_is_a_number_of_seconds() {
    assert_eq!(parse_budget("2.5"), Ok(Duration::from_millis(2500)));
    for bad in ["soon", "-1", "nan", "inf", "1e40", "5s"] {
        assert!(parse_budget(bad).unwrap_err().to_string().contains("TEFRA_TUNE_SECONDS"), "{bad}");
    }
}
