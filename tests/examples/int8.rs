//! Times a square int8 matmul on each path that a device has: `int8 [SIZE] [--device D]`.

use std::time::Instant;

use tefra::prelude::*;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (selector, rest) = tefra_tests::split_device_option(std::env::args().skip(1));
    let device = selector.as_deref().map_or_else(Device::best, Device::open)?;
    let size: usize = rest.first().map_or(Ok(4096), |size| size.parse())?;
    let [a, b] = [(); 2].map(|()| (Tensor::rand([size, size], &device) * 255.0 - 128.0).to_dtype(DType::I8));
    let repeats = if device.report().index.is_some() { 10 } else { 1 };
    let seconds = || {
        let start = Instant::now();
        for _ in 0..repeats {
            let _held = a.matmul_int8(&b.t());
            tefra::flush()?;
        }
        device.synchronize().map(|()| start.elapsed().as_secs_f64() / f64::from(repeats))
    };
    println!("{size}^3 on {}", device.report().name);
    for path in device.int8_paths() {
        device.force_int8_path(Some(path))?;
        let mut times = (0..7).map(|_| seconds()).collect::<tefra::Result<Vec<_>>>()?;
        times.sort_by(f64::total_cmp);
        println!("{path:<30} {:>9.3} TOP/s", 2.0 * (size as f64).powi(3) / times[3] / 1e12);
    }
    Ok(())
}
