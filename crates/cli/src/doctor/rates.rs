//! The few rates that tell how well a device runs Tefra's kernels.

use std::time::Duration;

use serde::Serialize;
use tefra::{DType, Device};
use tefra_models::{Bench, Measurement, Workload};

use crate::output::{labelled, note};

const WINDOW: Duration = Duration::from_millis(20);
/// Matrices grow until a step takes this long, so that a slow device is not kept for minutes.
const LONG_ENOUGH: Duration = Duration::from_millis(4);

#[derive(Serialize)]
pub struct Rate {
    name: String,
    /// The rows of the square matrices, if it is of an operation on them.
    size: Option<usize>,
    value: Option<f64>,
    unit: &'static str,
    /// Why there is no value.
    error: Option<String>,
}

impl Rate {
    pub fn line(&self) -> String {
        let size = self.size.map_or(String::new(), |size| format!(", at {size} x {size}"));
        match (self.value, &self.error) {
            (Some(value), _) => format!("{:<16} {value:>10.3} {}{size}", self.name, self.unit),
            (_, error) => format!("{:<16} failed: {}", self.name, error.as_deref().unwrap_or_default()),
        }
    }
}

/// Measures the workloads in turn, up to the first that takes long enough.
fn rate(
    device: &Device,
    workloads: &[Workload],
    dtype: DType,
    unit: &'static str,
    of: fn(&Measurement) -> Option<f64>,
) -> Rate {
    let name = format!("{}, {dtype}", workloads[0].name());
    note(labelled("timing", &name));
    let mut rate = Rate { name, size: None, value: None, unit, error: None };
    for &workload in workloads {
        match Bench::in_precision(workload, dtype, device).and_then(|bench| bench.window(WINDOW).measure()) {
            Ok(measured) => {
                (rate.size, rate.value) = (workload.size(), of(&measured));
                if measured.step >= LONG_ENOUGH {
                    break;
                }
            }
            // A device with little memory keeps the rate at the last size.
            Err(error) => return Rate { error: rate.value.is_none().then(|| error.to_string()), ..rate },
        }
    }
    rate
}

pub fn measure(device: &Device) -> Vec<Rate> {
    let matmuls = [256, 1024, 4096].map(Workload::Matmul);
    let matmul = |dtype| rate(device, &matmuls, dtype, "TFLOP/s", |measured| measured.tflops);
    vec![
        matmul(DType::F32),
        matmul(device.half_dtype()),
        rate(device, &[2048, 8192].map(Workload::Copy), DType::F32, "GB/s", |measured| measured.gb_per_s),
        rate(device, &[Workload::Mlp], DType::F32, "ms a step", |measured| Some(measured.step.as_secs_f64() * 1e3)),
    ]
}
