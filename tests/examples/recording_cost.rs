//! What recording only the structure adds to a step of `cnn`:
//! `cargo run --release -p tefra-tests --example recording_cost -- --device D`.
//!
//! A machine's speed drifts by more than this cost, so short runs with and without a recording take turns, and each is
//! compared with its neighbour. Opening and finishing the file are timed with the steps.

use std::error::Error;
use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use tefra::Device;
use tefra::trace::Recorder;
use tefra_models::{Bench, Workload};
use tefra_tests::split_device_option;

const PAIRS: usize = 201;
const STEPS: usize = 10;

/// The seconds that some steps take, recorded if there is a file.
fn seconds(bench: &mut Bench, file: Option<&Path>) -> tefra::Result<f64> {
    let start = Instant::now();
    let recording = file.map(|file| Recorder::new(file).structure_only(true).start()).transpose()?;
    bench.run(STEPS)?;
    if let Some(recording) = recording {
        recording.finish()?;
    }
    Ok(start.elapsed().as_secs_f64())
}

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let (selector, rest) = split_device_option(std::env::args().skip(1));
    if !rest.is_empty() {
        eprintln!("usage: recording_cost [--device auto|cpu|vulkan|vulkan:N]");
        return Ok(ExitCode::from(2));
    }
    let device = selector.map_or_else(Device::best, |selector| Device::open(&selector))?;
    let folder = tempfile::tempdir()?;
    let mut bench = Bench::new(Workload::Cnn, &device)?;
    bench.run(STEPS)?;

    let mut percents = Vec::new();
    for pair in 0..PAIRS {
        let file = folder.path().join(format!("{pair}.trace"));
        let (plain, recorded);
        if pair.is_multiple_of(2) {
            plain = seconds(&mut bench, None)?;
            recorded = seconds(&mut bench, Some(&file))?;
        } else {
            recorded = seconds(&mut bench, Some(&file))?;
            plain = seconds(&mut bench, None)?;
        }
        percents.push(100.0 * (recorded / plain - 1.0));
    }
    percents.sort_by(f64::total_cmp);

    // The number of samples below the true median is binomial, with a deviation of half the root of their number.
    let (middle, reach) = (PAIRS / 2, (1.96 * (PAIRS as f64).sqrt() / 2.0).ceil() as usize);
    let [low, median, high] = [middle - reach, middle, middle + reach].map(|rank| percents[rank]);
    println!("median of {PAIRS} pairs of {STEPS} steps: {median:+.2}% (95% confidence: {low:+.2}% to {high:+.2}%)");
    Ok(ExitCode::SUCCESS)
}
