//! What the host pays for each operation, measured on a device that computes nothing.
//!
//!     cargo run --release -p tefra-tensor --example recording

use std::hint::black_box;
use std::time::{Duration, Instant};

use tefra_tensor::{Device, Result, Tensor, flush};

const OPERATIONS: u32 = 300;

/// The best of many rounds, in nanoseconds for each operation: to record, and to flush through a cached plan.
fn measure(x: &Tensor, finish: impl Fn(Tensor) -> Tensor) -> Result<[f64; 2]> {
    let mut best = [Duration::MAX; 2];
    for _ in 0..2000 {
        let start = Instant::now();
        let result = finish((0..OPERATIONS / 3).fold(x.clone(), |y, _| (y * x + x).tanh()));
        let recorded = start.elapsed();
        flush()?;
        best = [best[0].min(recorded), best[1].min(start.elapsed() - recorded)];
        drop(black_box(result));
    }
    Ok(best.map(|time| time.as_nanos() as f64 / f64::from(OPERATIONS)))
}

fn main() -> Result<()> {
    let device = Device::dry()?;
    let x = Tensor::from_slice(&[0.5_f32; 64], [8, 8], &device);
    let [record, flush] = measure(&x, |y| y)?;
    println!("no gradients:      {record:4.0} ns to record an operation, {flush:3.0} ns of the flush");
    let x = x.with_grad();
    let [record, flush] = measure(&x, |y| y.sum(..).backward().get(&x).expect("the sum depends on it").clone())?;
    println!("with its gradient: {record:4.0} ns to record an operation, {flush:3.0} ns of the flush");
    Ok(())
}
