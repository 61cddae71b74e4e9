//! Devices, logs, decisions and profiles. All of these belong to the whole process, so most tests here run `alone`.

mod advice;
mod decisions;
mod devices;
mod exports;
mod logging;
mod page;
mod profiler;
mod reports;
mod tuning;

use std::io::Write;

use tefra::prelude::*;
use tefra::profile::{Format, Report};
use tefra_tests::device;

/// A name that breaks whatever pastes it into JSON, HTML, a template or a terminal.
const AWKWARD: &str = "a\"b\\c\nd</script><!--<script>/* data */\u{1b}[2J<img src=x>";

/// How a report names the line on which this stands.
macro_rules! here {
    () => {
        format!("{}:{}", file!(), line!())
    };
}
use here;

/// Values that lie on the device, so that using them uploads nothing.
fn resident<const RANK: usize>(shape: [usize; RANK]) -> Tensor {
    let elements: Vec<_> = (0..shape.iter().product()).map(|index: usize| (index % 7) as f32 / 64.0).collect();
    Tensor::from_slice(&elements, shape, &device())
}

/// Makes one submission of one dispatch.
#[track_caller]
fn submit(input: &Tensor) {
    let _held = input.exp();
    tefra::flush().unwrap();
}

fn export(report: &Report, format: Format) -> String {
    let mut bytes = Vec::new();
    report.write(format, &mut bytes).unwrap();
    String::from_utf8(bytes).unwrap()
}

/// Says that a test is skipped, unless `variable` requires what it needs.
fn skip(needs: &str, variable: &str) {
    assert!(std::env::var(variable).as_deref() != Ok("1"), "{variable} is set, and the test needs {needs}");
    // Not `eprintln!`, which the harness hides for a test that passes.
    drop(writeln!(std::io::stderr(), "skipped: the test needs {needs}"));
}

/// Whether Vulkan can be used; if not, the test is skipped.
fn has_vulkan() -> bool {
    Device::vulkan_usable().inspect_err(|_| skip("Vulkan", "TEFRA_REQUIRE_VULKAN")).is_ok()
}

/// A small model with its optimizer and a batch.
struct TrainingLoop {
    model: nn::Sequential,
    optimizer: optim::Sgd,
    inputs: Tensor,
}

impl TrainingLoop {
    fn new() -> Self {
        let linear = |inputs, outputs| nn::Linear::new(inputs, outputs, &device());
        let model = nn::Sequential::new().then(linear(16, 32)).then(nn::ReLU).then(linear(32, 4));
        Self { model, optimizer: optim::Sgd::new(0.01), inputs: resident([8, 16]) }
    }

    fn loss(&self) -> Tensor {
        self.model.forward(&self.inputs).square().mean(..)
    }

    fn update(&mut self, loss: &Tensor) {
        self.optimizer.step(&mut self.model, loss.backward()).unwrap();
    }
}
