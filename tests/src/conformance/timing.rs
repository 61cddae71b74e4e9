//! Times cases in the format of the conformance cases, without judging their results.

use std::path::Path;
use std::time::{Duration, Instant};

use serde_json::Value;
use tefra::{Device, Grad, Tensor, no_grad};

use super::arguments::{Arguments, Parsed, Refusal};
use super::operators;
use super::store::Store;

const LEAST_RUNS: usize = 6;
const LEAST_TIME: Duration = Duration::from_millis(100);

/// The least time of a case's operator, and if it has gradients, of the operator with those.
#[derive(Debug)]
pub struct Timing {
    /// The case's id.
    pub id: String,
    /// Without gradients.
    pub forward: Duration,
    /// With the gradient of the last output that has one.
    pub with_backward: Option<Duration>,
}

fn least_time(device: Device, work: impl Fn() -> Parsed<Vec<Tensor>>) -> Parsed<Duration> {
    let (mut times, began) = (Vec::new(), Instant::now());
    while times.len() < LEAST_RUNS || began.elapsed() < LEAST_TIME {
        let start = Instant::now();
        let _results = work()?;
        device.synchronize()?;
        times.push(start.elapsed());
    }
    Ok(times.into_iter().min().unwrap_or_default())
}

fn time_case(case: &Value, store: &Store) -> Parsed<Timing> {
    let op = case["op"].as_str().ok_or("the case names no operator")?;
    let arguments = Arguments::new(op, case, store)?;
    // A result that is a view would cost nothing, so `copy` has it written in row-major order.
    let finish = |x: Tensor| if case["copy"] == true { Tensor::cat([x.narrow(0, 0, 0), x], 0) } else { x };
    let run = || Parsed::Ok(Vec::from_iter(operators::apply(op, &arguments)?.into_iter().map(finish)));
    let (forward, leaves) = (least_time(store.device, || no_grad(run))?, arguments.leaves());
    let with_backward = if leaves.is_empty() {
        None
    } else {
        let differentiated =
            || Ok(run()?.into_iter().rfind(Tensor::requires_grad).ok_or("no output has a gradient")?);
        let cotangent = Parsed::map(differentiated(), |output| output.randn_like())?;
        let leaves = Vec::from_iter(leaves.iter().map(|(_, leaf, _)| leaf));
        Some(least_time(store.device, || {
            let output = differentiated()?;
            let gradients = Grad::weighted(&output, &cotangent).wrt_slice(&leaves);
            Ok(gradients.into_iter().map(finish).chain([output]).collect())
        })?)
    };
    Ok(Timing { id: case["id"].as_str().unwrap_or(op).into(), forward, with_backward })
}

/// Times each case of one `.json` file, whose tensors are in the `.safetensors` file beside it.
pub fn time(file: &Path, device: Device) -> Result<Vec<Timing>, String> {
    let (cases, store) = super::read_file(file, device)?;
    cases
        .iter()
        .map(|case| time_case(case, &store).map_err(|(Refusal::Rejected(why) | Refusal::Failed(why))| why))
        .collect()
}
