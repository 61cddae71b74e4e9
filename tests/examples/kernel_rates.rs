//! Times `bf16` GEMMs, and causal attention, group norm and pooling with their gradients, as
//! `tests/peers/kernel_rates.py` does in PyTorch.
//!
//! Each run is a flush of its own, and counts from the device's timestamp before its first kernel to that after its
//! last. The figure is the median over five windows. It prints a line of JSON for each case.

use std::time::Instant;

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
const IMAGES: [[usize; 4]; 3] = [[128, 64, 28, 28], [16, 320, 64, 64], [64, 256, 14, 14]];
const WINDOW_SECONDS: f64 = 0.03;

/// Of channels-last images, with a weight and a bias.
type ImageLayer = fn(&Tensor, &[Tensor; 2]) -> Tensor;

const IMAGE_LAYERS: [(&str, ImageLayer); 4] = [
    ("group_norm", |x, [weight, bias]| x.group_norm(32, Some(weight), Some(bias), 1e-5)),
    ("avg_pool 2", |x, _| x.avg_pool2d(2)),
    ("avg_pool 3", |x, _| x.avg_pool2d_with(3, AvgPool::new().stride(1).padding(1))),
    ("max_pool 3", |x, _| x.max_pool2d_with(3, MaxPool::new().stride(2).padding(1))),
];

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
    for [batch, channels, height, width] in IMAGES {
        let (stored, affine) = (noise(&[batch, height, width, channels]), [(); 2].map(|()| noise(&[channels])));
        for (name, layer) in IMAGE_LAYERS {
            let run = |x: &Tensor, affine: &[Tensor; 2]| layer(&x.movedim(-1, 1), affine).movedim(1, -1);
            let gradient = no_grad(|| run(&stored, &affine)).randn_like();
            let work = || {
                let (x, affine) = (stored.with_grad(), affine.each_ref().map(Tensor::with_grad));
                let output = run(&x, &affine);
                (Grad::weighted(&output, &gradient).all(), output.detach())
            };
            print(format!("{name} {batch}x{channels}x{height}x{width}"), microseconds(&device, work)?);
        }
    }
    Ok(())
}
