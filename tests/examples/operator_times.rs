//! Times a file of operator cases, and prints a line of JSON for each. `tests/peers/operator_times.py` writes such
//! files, and compares the times with PyTorch's.

use std::path::Path;
use std::process::ExitCode;

use serde_json::json;
use tefra::Device;
use tefra_tests::conformance::{Timing, time};
use tefra_tests::split_device_option;

fn main() -> ExitCode {
    let (selector, rest) = split_device_option(std::env::args().skip(1));
    let [file] = &rest[..] else {
        eprintln!("usage: operator_times CASES.json [--device auto|cpu|vulkan|vulkan:N]");
        return ExitCode::from(2);
    };
    let device = selector.map_or_else(Device::best, |selector| Device::open(&selector));
    match device.map_err(|error| error.to_string()).and_then(|device| time(Path::new(file), device)) {
        Ok(timings) => {
            for Timing { id, forward, with_backward } in timings {
                let seconds = [Some(forward), with_backward].into_iter().flatten().map(|time| time.as_secs_f64());
                println!("{}", json!({"id": id, "seconds": Vec::from_iter(seconds)}));
            }
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
