//! Times an encoder as an ONNX file and in its own family: `onnx_times FILE.onnx MODEL [--device D]`.
//!
//! Each time is the least of twenty, taken in turns, for 32 texts of up to 64 tokens, with their hidden states read.

use std::time::Instant;

use tefra::prelude::*;
use tefra_models::{Inputs, Pretrained};
use tefra_onnx::OnnxModel;
use tefra_tests::split_device_option;

fn main() -> tefra::Result<()> {
    let (selector, rest) = split_device_option(std::env::args().skip(1));
    let [file, folder] = &rest[..] else { panic!("usage: onnx_times FILE.onnx MODEL [--device D]") };
    let device = selector.map_or_else(Device::best, |selector| Device::open(&selector))?;
    let (imported, own) = (OnnxModel::open(file, &device)?, Pretrained::open(folder, &device)?);
    let ids = Tensor::randint(1000, 30_000, [32, 64], &device);
    let mask = Tensor::arange(64, &device).lt((Tensor::arange(32, &device) + 33).unsqueeze(1)).to_dtype(DType::I64);
    let types = ids.zeros_like();
    let sides: [&dyn Fn() -> tefra::Result<Tensor>; 2] = [
        &|| {
            Ok(imported.run([("input_ids", &ids), ("attention_mask", &mask), ("token_type_ids", &types)])?["last_hidden_state"].clone())
        },
        &|| Ok(own.hidden_states(Inputs::new(&ids).mask(&mask).with("token_types", &types))),
    ];
    own.eval();
    let (_kernels, mut least) = (device.wait_for_kernels(), [f64::INFINITY; 2]);
    for _ in 0..20 {
        for (side, least) in sides.iter().zip(&mut least) {
            let start = Instant::now();
            no_grad(side)?.to_bytes()?;
            *least = least.min(start.elapsed().as_secs_f64() * 1e3);
        }
    }
    println!("imported {:.2} ms, own family {:.2} ms: {:.2} times", least[0], least[1], least[0] / least[1]);
    Ok(())
}
