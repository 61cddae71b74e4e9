//! Times `bf16` GEMMs, and causal attention with its gradients, as `tests/peers/kernel_rates.py` does in PyTorch.
//!
//! Each run is a flush of its own, and counts from the device's timestamp before its first kernel to that after its
//! last. The figure is the median over five windows. It prints a line of JSON for each case.

use std::time::Instant;

use tefra::options::Attention;
use tefra::prelude::*;
use tefra::{Grad, Result, profile};

const GEMMS: [[usize; 3]; 5] =
    [[4096, 4096, 4096], [8192, 3072, 768], [8192, 768, 3072], [16384, 1536, 384], [8192, 8192, 8192]];
const ATTENTIONS: [[usize; 4]; 6] = [
    [64, 6, 256, 64],
    [8, 12, 1024, 64],
    [2, 12, 4096, 64],
    [32, 16, 256, 128],
    [8, 16, 1024, 128],
    [2, 16, 4096, 128],
];
const WINDOW_SECONDS: f64 = 0.03;

fn microseconds<T>(device: &Device, work: impl Fn() -> T) -> Result<f64> {
    let repeat = |runs: usize| {
        let start = Instant::now();
        for _ in 0..runs {
            let _kept = work();
            tefra::flush()?;
        }
        device.synchronize().map(|()| start.elapsed().as_secs_f64() / runs as f64)
    };
    device.synchronize()?;
    // The plan is specialized and tuned meanwhile.
    let _waiting = device.wait_for_kernels();
    repeat(8)?;
    let runs = ((WINDOW_SECONDS / repeat(20)?) as usize).max(20);
    let window = |_| {
        let (ran, report) = profile::run(device, || repeat(runs))?;
        ran.map(|_| 1e3 * (report.wall_ms - report.host_ms.unwrap_or(0.0)) / runs as f64)
    };
    let mut windows = (0..5).map(window).collect::<Result<Vec<_>>>()?;
    windows.sort_by(f64::total_cmp);
    Ok(windows[2])
}

fn main() -> Result<()> {
    let device = Device::best()?;
    let noise = |shape: &[usize]| Tensor::randn(shape, &device).to_dtype(DType::BF16);
    let print = |case: String, microseconds: f64| {
        println!("{}", serde_json::json!({ "case": case, "microseconds": microseconds }));
    };
    for [m, n, k] in GEMMS {
        for layout in ["nt", "nn", "tn"] {
            let matrix = |rows, columns, transposed| match transposed {
                true => noise(&[columns, rows]),
                false => noise(&[rows, columns]),
            };
            let flips = [layout.starts_with('t'), layout.ends_with('t')];
            let stored = [matrix(m, k, flips[0]), matrix(k, n, flips[1])];
            let operand = |at: usize| if flips[at] { stored[at].transpose(0, 1) } else { stored[at].clone() };
            print(format!("gemm {m}x{n}x{k} {layout}"), microseconds(&device, || operand(0).matmul(&operand(1)))?);
        }
    }
    for [batch, heads, length, width] in ATTENTIONS {
        let stored = [(); 4].map(|()| noise(&[batch, length, heads, width]));
        let work = || {
            let [query, key, value] = [0, 1, 2].map(|at| stored[at].transpose(1, 2).with_grad());
            let output = query.scaled_dot_product_attention_with(&key, &value, Attention::new().is_causal(true));
            Grad::weighted(&output, &stored[3].transpose(1, 2)).wrt([&query, &key, &value])
        };
        print(format!("attention {batch}x{heads}x{length}x{width}"), microseconds(&device, work)?);
    }
    Ok(())
}
