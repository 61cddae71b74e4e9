//! Times loops whose shapes vary or that never flush, each beside its easy twin:
//! `cargo run --release -p tefra-tests --example loops -- --device D [NAME..]`.
//!
//! Each side runs in a process of its own, from its first step, so that planning, compiling and all memory count.

use std::process::Command;
use std::time::{Duration, Instant};

use tefra::prelude::*;
use tefra::{Gradients, Result};
use tefra_tests::split_device_option;

const TOKENS: usize = 256;
const TIME_STEPS: usize = 2000;

/// Ends a step, and is told whether its shape may be new.
type Lap<'a> = &'a mut dyn FnMut(bool);

/// Runs the loop, or its twin.
type Case = fn(is_twin: bool, &Device, lap: Lap<'_>) -> Result<()>;

const CASES: [(&str, &str, Case); 7] = [
    ("lstm", "lengths of 25 to 55, over 40", encoder_and_decoder),
    ("shapes", "500 shapes, over one", |is_twin, device, lap| {
        transformer(
            (0..500).map(|step| if is_twin { [8, 35] } else { [4 + step % 10, 10 + step * 7 / 10 % 50] }),
            device,
            lap,
        )
    }),
    // Ten passes, so that both sides have built all that they will in the background.
    ("lengths", "100 lengths, four steps at a time, over one", |is_twin, device, lap| {
        transformer((0..4000).map(|step| [8, if is_twin { 70 } else { 20 + step / 4 * 37 % 100 }]), device, lap)
    }),
    ("no-grad", "100 batches read at the end, over flushing each", joined_batches),
    ("micro-batches", "64 in a step, over flushing each", micro_batches),
    ("slice-assign", "over stack", |is_twin, device, lap| over_time(true, !is_twin, device, lap)),
    ("index", "x.i(t), over unbind", |is_twin, device, lap| over_time(is_twin, false, device, lap)),
];

fn tokens(shape: [usize; 2], device: &Device) -> Tensor {
    Tensor::randint(0, TOKENS as i64, shape, device)
}

fn encoder_and_decoder(is_twin: bool, device: &Device, lap: Lap<'_>) -> Result<()> {
    let lstm = || nn::Lstm::new(64, 128, device);
    let mut model = (nn::Embedding::new(TOKENS, 64, device), [lstm(), lstm()], nn::Linear::new(128, TOKENS, device));
    let mut optimizer = optim::AdamW::new(1e-3);
    for step in 0..310 {
        let lengths =
            if is_twin { [40; 2] } else { [step * 7 % 31, (step * 11 + step / 31) % 31].map(|more| 25 + more) };
        let ((embedding, [encoder, decoder], head), [source, target]) =
            (&model, lengths.map(|time| tokens([time, 16], device)));
        let (_, (hidden, cell)) = encoder.forward_with(&embedding.forward(&source), None);
        let (states, _) = decoder.forward_with(&embedding.forward(&target), Some((&hidden, &cell)));
        let gradients = head.forward(&states).flatten(0, 1).cross_entropy(&target.flatten(0, 1)).backward();
        optimizer.step(&mut model, gradients)?;
        lap(true);
    }
    Ok(())
}

fn language_model(device: &Device) -> impl Module + Forward + use<> {
    let block = || nn::TransformerBlock::new(64, 4, 256, device).batch_first().causal();
    nn::Sequential::new()
        .then(nn::Embedding::new(TOKENS, 64, device))
        .then(block())
        .then(block())
        .then(nn::Linear::new(64, TOKENS, device))
}

fn gradients(model: &impl Forward, ids: &Tensor) -> Gradients {
    model.forward(ids).flatten(0, 1).cross_entropy(&ids.flatten(0, 1)).backward()
}

fn transformer(shapes: impl Iterator<Item = [usize; 2]>, device: &Device, lap: Lap<'_>) -> Result<()> {
    let (mut model, mut optimizer) = (language_model(device), optim::AdamW::new(1e-3));
    let mut last = None;
    for shape in shapes {
        let gradients = gradients(&model, &tokens(shape, device));
        optimizer.step(&mut model, gradients)?;
        lap(last.replace(shape) != Some(shape));
    }
    Ok(())
}

fn joined_batches(is_twin: bool, device: &Device, lap: Lap<'_>) -> Result<()> {
    let (model, mut results) = (language_model(device), Vec::new());
    for _ in 0..100 {
        results.push(no_grad(|| model.forward(&tokens([32, 64], device)).argmax(-1)));
        if is_twin {
            tefra::flush()?;
        }
    }
    Tensor::cat(results, 0).to_vec::<i64>().map(|_| lap(true))
}

fn micro_batches(is_twin: bool, device: &Device, lap: Lap<'_>) -> Result<()> {
    let (mut model, mut optimizer) = (language_model(device), optim::AdamW::new(1e-3));
    for _ in 0..3 {
        let mut total = gradients(&model, &tokens([32, 64], device));
        for _ in 1..64 {
            if is_twin {
                tefra::flush()?;
            }
            total.accumulate(gradients(&model, &tokens([32, 64], device)));
        }
        optimizer.step(&mut model, total)?;
        lap(true);
    }
    Ok(())
}

fn over_time(unbinds: bool, assigns: bool, device: &Device, lap: Lap<'_>) -> Result<()> {
    let x = Tensor::randn([TIME_STEPS, 16, 64], device).with_grad();
    for _ in 0..5 {
        let (inputs, mut states) = (if unbinds { x.unbind(0) } else { Vec::new() }, Vec::new());
        let (mut h, mut out) = (Tensor::zeros([16, 64], device), x.zeros_like());
        for t in 0..TIME_STEPS {
            h = (h * 0.5 + inputs.get(t).cloned().unwrap_or_else(|| x.i(t))).tanh();
            if assigns { out = out.slice_assign(t, &h) } else { states.push(h.clone()) }
        }
        let loss = if assigns { out } else { Tensor::stack(states, 0) }.square().sum(..);
        drop(inputs);
        loss.backward().get(&x).expect("the loss depends on it").sum(..).item::<f32>().map(|_| lap(true))?;
    }
    Ok(())
}

/// The most memory that the process has had, where Linux tells.
fn resident_megabytes() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")?.parse::<f64>().ok());
    Some(kibibytes? * 1024.0 / 1e6)
}

fn measure(case: Case, is_twin: bool, device: &Device) -> Result<()> {
    let (start, mut ends) = (Instant::now(), Vec::new());
    case(is_twin, device, &mut |is_new| ends.push((start.elapsed(), is_new)))?;
    device.synchronize()?;
    let (seconds, counters) = (start.elapsed().as_secs_f64(), device.counters());
    let longest_ms = |is_new: bool| {
        let steps = ends.windows(2).skip(1).filter(|pair| pair[1].1 == is_new);
        1e3 * steps.map(|pair| pair[1].0 - pair[0].0).max().unwrap_or(Duration::ZERO).as_secs_f64()
    };
    println!(
        "{seconds:8.3} s; longest later step {:5.1} ms, or {:5.1} at the last one's shape; \
         process {:6.1} MB, tensors {:6.1}, plans {:5.1}; {:4} pipelines",
        longest_ms(true),
        longest_ms(false),
        resident_megabytes().unwrap_or(f64::NAN),
        counters.peak_bytes as f64 / 1e6,
        counters.plan_bytes as f64 / 1e6,
        counters.pipelines_built,
    );
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (selector, names) = split_device_option(std::env::args().skip(1));
    let device = selector.map_or_else(Device::best, |selector| Device::open(&selector))?;
    for (name, comparison, case) in
        CASES.into_iter().filter(|case| names.is_empty() || names.iter().any(|name| name == case.0))
    {
        if let Some(side) = names.iter().find(|name| name.starts_with("--")) {
            return Ok(measure(case, side == "--twin", &device)?);
        }
        println!("{name}: {comparison}");
        for side in ["--loop", "--twin"] {
            let status =
                Command::new(std::env::current_exe()?).args(["--device", &device.to_string(), name, side]).status()?;
            assert!(status.success(), "{name} {side} failed");
        }
    }
    Ok(())
}
