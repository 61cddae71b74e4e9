//! Runs ONNX's node tests: `cargo run --release -p tefra-tests --example onnx_conformance -- DIR --device D`.
//!
//! A case that is refused counts as failed, but only one that fails in another way fails the command.

use std::path::Path;
use std::process::ExitCode;

use tefra::Device;
use tefra_tests::{onnx_cases, split_device_option};

fn main() -> tefra::Result<ExitCode> {
    let (selector, rest) = split_device_option(std::env::args().skip(1));
    let [folder] = &rest[..] else {
        eprintln!("usage: onnx_conformance DIR [--device auto|cpu|vulkan|vulkan:N]");
        return Ok(ExitCode::from(2));
    };
    let device = selector.map_or_else(Device::best, |selector| Device::open(&selector))?;
    let outcome = onnx_cases::run(Path::new(folder), &device)?;
    outcome.refused.iter().for_each(|case| println!("REFUSED {case}"));
    outcome.wrong.iter().for_each(|case| println!("WRONG {case}"));
    println!("{} passed, {} failed", outcome.passed, outcome.refused.len() + outcome.wrong.len());
    Ok(if outcome.wrong.is_empty() && outcome.passed > 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
