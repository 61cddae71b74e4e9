//! Seeded random programs against the `f64` interpreter. `TEFRA_TEST_GRAPHS=A..B` runs other seeds.

use tefra::device::DeviceType;
use tefra_tests::device;
use tefra_tests::oracle::Program;

fn seeds() -> std::ops::Range<u64> {
    match std::env::var("TEFRA_TEST_GRAPHS") {
        Ok(range) => {
            range.split_once("..").map(|(first, end)| first.parse().unwrap()..end.parse().unwrap()).expect("A..B")
        }
        // Each program compiles dozens of shaders, which takes a software driver seconds.
        Err(_) if device().report().device_type == DeviceType::Cpu => 0..600,
        Err(_) => 0..40,
    }
}

/// What is wrong with a program's values, gradients, or independence from flushes.
fn fault(seed: u64) -> Option<String> {
    let program = Program::draw(seed, 6 + seed as usize % 20);
    let whole = program.run(&device(), None);
    let bits = |results: &[Vec<f32>]| {
        results.iter().map(|result| result.iter().map(|x| x.to_bits()).collect()).collect::<Vec<Vec<_>>>()
    };
    // On its third run a plan gets specialized kernels.
    let reruns = [Some(seed), None, None].into_iter().take(if seed.is_multiple_of(4) { 3 } else { 1 });
    let same_bits =
        |flushes| match bits(&program.run(&device(), flushes)).iter().zip(bits(&whole)).position(|(a, b)| *a != b) {
            Some(result) => Err(format!("result {result} has other bits in a rerun with flushes {flushes:?}")),
            None => Ok(()),
        };
    program
        .check(&whole)
        .and_then(|()| reruns.into_iter().try_for_each(same_bits))
        .err()
        .map(|fault| format!("{fault}\n{program}"))
}

#[test]
fn random_graphs_match_the_interpreter_and_finite_differences_wherever_flushes_fall() {
    let threads = std::thread::available_parallelism().unwrap().get();
    let faults: Vec<_> = std::thread::scope(|scope| {
        let share =
            |first| scope.spawn(move || seeds().skip(first).step_by(threads).filter_map(fault).collect::<Vec<_>>());
        (0..threads).map(share).collect::<Vec<_>>().into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    assert!(
        faults.is_empty(),
        "{} of {} programs failed:\n{}",
        faults.len(),
        seeds().count(),
        faults[..faults.len().min(5)].join("\n")
    );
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
