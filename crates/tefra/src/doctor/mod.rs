//! Checks that a device computes what it should: what `tefra doctor` does.
//!
//! ```
//! let checks = tefra::doctor::examine(&tefra::Device::cpu()?)?;
//! assert!(checks.iter().all(|check| check.failure.is_none()));
//! # Ok::<(), tefra::Error>(())
//! ```

mod cases;

use std::fmt;
use std::time::{Duration, Instant};

use self::cases::{CASES, Case};
use crate::{DType, Device, Result, Tensor};

/// A plan's third run has kernels with their sizes compiled in.
const RUNS: usize = 3;

/// What a check's results are compared with, besides its own earlier runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reference {
    /// Plain loops in `f64`.
    Arithmetic,
    /// The CPU back end.
    Cpu,
    /// Nothing else, since the device is the CPU back end.
    Itself,
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Arithmetic => "f64",
            Self::Cpu => "cpu",
            Self::Itself => "itself",
        })
    }
}

/// The result for one family of kernels.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Check {
    /// What was computed.
    pub name: &'static str,
    /// What it was compared with.
    pub reference: Reference,
    /// The largest difference from that, as a fraction of the result's largest element; `None` if there is none to take.
    pub error: Option<f64>,
    /// The largest error that passes.
    pub tolerance: f64,
    /// What is wrong, if anything.
    pub failure: Option<String>,
    /// The time that it took, with that of compiling its kernels.
    pub time: Duration,
}

/// Runs each family of kernels, forward and backward, three times on small inputs. The runs must give the same bits, and
/// agree with a [`Reference`]. A device that is wrong or fails gives checks with a failure, and no error.
///
/// It leaves the caller's generator and pending operations alone.
pub fn examine(device: &Device) -> Result<Vec<Check>> {
    examine_with(device, |_, _, _| {})
}

/// As [`examine`], and before each check it calls `starting` with its name, its number from 1, and the number of all.
pub fn examine_with(device: &Device, starting: impl Fn(&str, usize, usize) + Sync) -> Result<Vec<Check>> {
    let (cpu, _waiting) = (Device::cpu()?, device.wait_for_kernels());
    let one = |(case, number): (&Case, usize)| {
        starting(case.name, number, CASES.len());
        check(case, device, &cpu)
    };
    let all = || CASES.iter().zip(1..).map(one).collect();
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().name("tefra-doctor".into()).spawn_scoped(scope, all)?;
        Ok(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

fn check(case: &Case, device: &Device, cpu: &Device) -> Check {
    let reference = match case.exact {
        Some(_) => Reference::Arithmetic,
        None if device == cpu => Reference::Itself,
        None => Reference::Cpu,
    };
    let (start, mut error, failed_before) = (Instant::now(), None, device.report().failed_checks.len());
    let mut find_failure = || -> Result<Option<String>> {
        let first = results(case, device)?;
        let wanted = match reference {
            Reference::Arithmetic => case.exact.map(|exact| exact()),
            Reference::Cpu => Some(results(case, cpu)?),
            Reference::Itself => None,
        };
        if let Some((worst, result, element, got, wanted)) = wanted.and_then(|wanted| worst_difference(&first, &wanted))
        {
            error = Some(worst);
            if worst > case.tolerance {
                return Ok(Some(format!("element {element} of result {result} is {got}; expected {wanted}")));
            }
        }
        let bits = |results: &[Vec<f64>]| Vec::from_iter(results.iter().flatten().map(|number| number.to_bits()));
        for run in 2..=RUNS {
            if bits(&results(case, device)?) != bits(&first) {
                return Ok(Some(format!("run {run} has other bits than the first")));
            }
        }
        // The results are right because a plainer kernel has replaced the one that was to be examined.
        Ok(device.report().failed_checks.get(failed_before).cloned())
    };
    let failure = find_failure().unwrap_or_else(|error| Some(error.to_string()));
    Check { name: case.name, reference, error, tolerance: case.tolerance, failure, time: start.elapsed() }
}

fn results(case: &Case, device: &Device) -> Result<Vec<Vec<f64>>> {
    crate::seed(0);
    (case.run)(device)?.iter().map(numbers).collect()
}

/// Widened on the host, so that no kernel but those under test has a part in it.
fn numbers(tensor: &Tensor) -> Result<Vec<f64>> {
    Ok(match tensor.dtype() {
        DType::I64 => tensor.to_vec::<i64>()?.into_iter().map(|number| number as f64).collect(),
        _ => tensor.to_vec::<f32>()?.into_iter().map(f64::from).collect(),
    })
}

/// The largest error, the indices of its result and its element, and the two values there.
fn worst_difference(got: &[Vec<f64>], wanted: &[Vec<f64>]) -> Option<(f64, usize, usize, f64, f64)> {
    let differences = got.iter().zip(wanted).enumerate().flat_map(|(result, (got, wanted))| {
        let finite = wanted.iter().filter(|number| number.is_finite());
        let scale = finite.fold(f64::MIN_POSITIVE, |scale, number| scale.max(number.abs()));
        got.iter().zip(wanted).enumerate().map(move |(element, (&got, &wanted))| {
            let error = match (got - wanted).abs() / scale {
                _ if got == wanted || got.is_nan() && wanted.is_nan() => 0.0,
                error if error.is_nan() => f64::INFINITY,
                error => error,
            };
            (error, result, element, got, wanted)
        })
    });
    differences.max_by(|a, b| a.0.total_cmp(&b.0))
}
