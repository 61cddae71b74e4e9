//! Seeded random programs: small ones against the `f64` interpreter, and large ones in half types against the CPU.
//! `TEFRA_TEST_GRAPHS=A..B` and `TEFRA_TEST_HALF_GRAPHS=A..B` run other seeds.

use std::ops::Range;

use rayon::prelude::*;
use tefra::device::DeviceType;
use tefra_tests::oracle::{HalfProgram, Program, Results};
use tefra_tests::{cpu, device, panic_of};

fn seeds(variable: &str, usual: Range<u64>) -> Range<u64> {
    let parse = |range: String| range.split_once("..").map(|(first, end)| first.parse().unwrap()..end.parse().unwrap());
    std::env::var(variable).map_or(usual, |range| parse(range).expect("A..B"))
}

/// Whether reruns have the bits of a run in one flush. On its third run a plan gets specialized kernels.
fn same_bits(seed: u64, whole: &Results, run: impl Fn(Option<u64>) -> Results) -> Result<(), String> {
    let bits = |result: &Vec<f32>| result.iter().map(|x| x.to_bits()).collect::<Vec<_>>();
    let mut reruns = [Some(seed), None, None].into_iter().take(if seed.is_multiple_of(4) { 3 } else { 1 });
    reruns.try_for_each(|flushes| match run(flushes).iter().zip(whole).position(|(a, b)| bits(a) != bits(b)) {
        Some(result) => Err(format!("result {result} has other bits in a rerun with flushes {flushes:?}")),
        None => Ok(()),
    })
}

fn assert_no_faults(seeds: Range<u64>, fault: fn(u64) -> Option<String>) {
    assert!(!seeds.is_empty(), "there is no seed in {seeds:?}");
    let faults: Vec<_> = seeds.clone().into_par_iter().filter_map(fault).collect();
    let first = faults[..faults.len().min(5)].join("\n");
    assert!(faults.is_empty(), "{} of {} programs failed:\n{first}", faults.len(), seeds.count());
}

/// What is wrong with a program's values, gradients, or independence from flushes.
fn fault_of(program: &Program, seed: u64) -> Option<String> {
    let mut fault = None;
    let panic = panic_of(|| {
        let whole = program.run(&device(), None);
        let same_bits = || same_bits(seed, &whole, |flushes| program.run(&device(), flushes));
        fault = program.check(&whole).and_then(|()| same_bits()).err();
    });
    fault.or(panic.map(|(message, line)| format!("{line}: {message}")))
}

/// The fault of a seed's program, with the listing of the least program that still has one.
fn fault(seed: u64) -> Option<String> {
    let program = Program::draw(seed, 6 + seed as usize % 20);
    let fault = fault_of(&program, seed)?;
    Some(format!("{fault}\nshrunk to {}", program.shrink(|program| fault_of(program, seed).is_some())))
}

fn half_fault(seed: u64) -> Option<String> {
    let program = HalfProgram(seed);
    let (whole, listing) = program.run(&device(), None);
    let same_bits = || same_bits(seed, &whole, |flushes| program.run(&device(), flushes).0);
    let checked = HalfProgram::check(&whole, &program.run(&cpu(), None).0);
    checked.and_then(|()| same_bits()).err().map(|fault| format!("{fault}\n{listing}"))
}

#[test]
fn random_graphs_match_the_interpreter_and_finite_differences_wherever_flushes_fall() {
    // Each program compiles dozens of shaders, which takes a software driver seconds.
    let usual = if device().report().device_type == DeviceType::Cpu { 0..600 } else { 0..40 };
    assert_no_faults(seeds("TEFRA_TEST_GRAPHS", usual), fault);
}

#[test]
fn large_programs_in_half_types_match_the_cpu_wherever_flushes_fall() {
    let usual = if device().report().device_type == DeviceType::Software { 1..3 } else { 0..40 };
    assert_no_faults(seeds("TEFRA_TEST_HALF_GRAPHS", usual), half_fault);
}

#[test]
fn the_comparison_with_the_cpu_notices_one_misplaced_element() {
    let (reference, _) = HalfProgram(1).run(&cpu(), None);
    let mut spoiled = reference.clone();
    let largest = (0..spoiled[0].len()).max_by(|&a, &b| spoiled[0][a].abs().total_cmp(&spoiled[0][b].abs())).unwrap();
    spoiled[0][largest] *= 0.97;
    assert!(HalfProgram::check(&spoiled, &reference).is_err());
}

#[test]
fn the_program_that_attends_to_a_single_key_with_large_gradients_matches() {
    assert_eq!(fault(97_556), None);
}

/// Scores in the thousands are known to about 2e-4 in `f32`, so where two nearly tie, no kernel can meet the tolerance.
#[test]
fn the_program_that_first_draws_attention_with_huge_tied_scores_draws_again_and_matches() {
    assert_eq!(fault(12_023), None);
}

#[test]
fn a_failing_program_shrinks_to_the_operation_at_fault_and_its_inputs() {
    let has_matmul = |program: &Program| program.to_string().contains("= matmul");
    let programs = Vec::from_iter((0..30).map(|seed| Program::draw(seed, 20)).filter(has_matmul));
    assert!(programs.len() >= 3);
    for program in programs {
        let shrunk = program.shrink(has_matmul);
        assert!(has_matmul(&shrunk) && shrunk.to_string().lines().count() <= 4, "{shrunk}");
        assert_eq!(shrunk.check(&shrunk.run(&cpu(), None)), Ok(()));
    }
}

#[test]
fn the_interpreter_notices_a_small_error_in_a_value_or_a_gradient() {
    let program = Program::draw(1, 10);
    let results = program.run(&device(), None);
    assert_eq!(program.check(&results), Ok(()));
    for spoiled in [0, results.len() - 1] {
        let mut results = results.clone();
        results[spoiled].iter_mut().for_each(|x| *x += 0.01 * x.abs().max(1.0));
        assert!(program.check(&results).is_err());
    }
}
