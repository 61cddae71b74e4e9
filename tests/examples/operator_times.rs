//! Times a file of operator cases, and prints a line of JSON for each. `tests/peers/operator_times.py` writes such
//! files, and compares the times with PyTorch's. `--profile` also prints the profile of all the runs.

use std::error::Error;
use std::path::Path;

use serde_json::json;
use tefra::{Device, profile};
use tefra_tests::conformance::{Timing, time};
use tefra_tests::split_device_option;

fn main() -> Result<(), Box<dyn Error>> {
    let (selector, rest) = split_device_option(std::env::args().skip(1));
    let device = selector.map_or_else(Device::best, |selector| Device::open(&selector))?;
    let timings = match &rest[..] {
        [file] => time(Path::new(file), device)?,
        [file, flag] if flag == "--profile" => {
            let (timings, report) = profile::run(&device, || time(Path::new(file), device))?;
            eprintln!("{report}");
            timings?
        }
        _ => return Err("usage: operator_times CASES.json [--profile] [--device auto|cpu|vulkan|vulkan:N]".into()),
    };
    for Timing { id, forward, with_backward } in timings {
        let seconds = [Some(forward), with_backward].into_iter().flatten().map(|time| time.as_secs_f64());
        println!("{}", json!({"id": id, "seconds": Vec::from_iter(seconds)}));
    }
    Ok(())
}
