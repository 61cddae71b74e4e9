//! Trains a diffusion model on Fashion-MNIST, and saves a grid of its samples, with a row for each class.
//!
//! Usage: `diffusion [STEPS] [OUTPUT.png] [DATA] [WIDTH]`

use std::error::Error;
use std::f64::consts::FRAC_PI_2;
use std::time::Instant;

use tefra::RandomState;
use tefra::options::Resize;
use tefra::prelude::*;
use tefra_datasets::{Dataset, Images, Loader, make_grid, save_image};

const USAGE: &str = "usage: diffusion [STEPS] [OUTPUT.png] [DATA] [WIDTH]";
const BATCH_SIZE: usize = 128;
const SAMPLES_PER_CLASS: usize = 10;
const SAMPLING_STEPS: usize = 50;
const GROUPS: usize = 8;
const FREQUENCIES: usize = 32;

// ANCHOR: block
/// Two convolutions beside a shortcut. Between them, the condition is added to every pixel.
#[derive(Module)]
struct Block {
    first: nn::Sequential,
    condition: nn::Linear,
    second: nn::Sequential,
    shortcut: Option<nn::Conv2d>,
}

/// A norm, an activation and a convolution that keeps the size.
fn norm_conv(inputs: usize, outputs: usize, device: &Device) -> nn::Sequential {
    let activation = nn::Sequential::new().then(nn::GroupNorm::new(GROUPS, inputs, device)).then(nn::SiLU);
    activation.then(nn::Conv2d::new(inputs, outputs, 3, device).padding(1))
}

impl Block {
    fn new(inputs: usize, outputs: usize, condition: usize, device: &Device) -> Self {
        Self {
            first: norm_conv(inputs, outputs, device),
            condition: nn::Linear::new(condition, outputs, device),
            second: norm_conv(outputs, outputs, device),
            shortcut: (inputs != outputs).then(|| nn::Conv2d::new(inputs, outputs, 1, device)),
        }
    }

    #[tefra::scoped]
    fn forward(&self, x: &Tensor, condition: &Tensor) -> Tensor {
        let hidden = self.first.forward(x) + self.condition.forward(condition).reshape((x.size(0), -1, 1, 1));
        self.second.forward(&hidden) + self.shortcut.as_ref().map_or_else(|| x.clone(), |layer| layer.forward(x))
    }
}
// ANCHOR_END: block

// ANCHOR: unet
/// Works at the images' size, at a half and at a quarter of it.
#[derive(Module)]
struct UNet {
    time: nn::Sequential,
    class: nn::Embedding,
    stem: nn::Conv2d,
    down: [Block; 2],
    middle: [Block; 2],
    up: [Block; 2],
    head: nn::Sequential,
}

impl UNet {
    fn new(channels: usize, classes: usize, width: usize, device: &Device) -> Self {
        let condition = 4 * width;
        let block = |(inputs, outputs)| Block::new(inputs * width, outputs * width, condition, device);
        let time = nn::Sequential::new().then(nn::Linear::new(2 * FREQUENCIES, condition, device)).then(nn::SiLU);
        Self {
            time: time.then(nn::Linear::new(condition, condition, device)),
            class: nn::Embedding::new(classes, condition, device),
            stem: nn::Conv2d::new(channels, width, 3, device).padding(1),
            down: [(1, 1), (1, 2)].map(block),
            middle: [(2, 2), (2, 2)].map(block),
            up: [(2 + 2, 1), (1 + 1, 1)].map(block),
            head: norm_conv(width, channels, device),
        }
    }

    /// The velocity of noisy images, each with its angle and its class.
    fn forward(&self, noisy: &Tensor, angles: &Tensor, classes: &Tensor) -> Tensor {
        let phases = angles.reshape([-1, 1]) * Tensor::linspace(0.0, 5.0, FREQUENCIES, &noisy.device()).exp();
        let time = self.time.forward(&Tensor::cat([phases.sin(), phases.cos()], 1));
        let condition = (time + self.class.forward(classes)).silu();

        let (mut x, mut skips) = (self.stem.forward(noisy), Vec::new());
        for block in &self.down {
            let skip = block.forward(&x, &condition);
            x = skip.avg_pool2d(2);
            skips.push(skip);
        }
        for block in &self.middle {
            x = block.forward(&x, &condition);
        }
        for (block, skip) in self.up.iter().zip(skips.into_iter().rev()) {
            let enlarged = x.interpolate(Resize::Size(&skip.shape()[2..]));
            x = block.forward(&Tensor::cat([enlarged, skip], 1), &condition);
        }
        self.head.forward(&x).to_dtype(DType::F32)
    }
}
// ANCHOR_END: unet

// ANCHOR: loss
/// The error in the velocity, at a random angle for each image. Pixels are from -1 to 1.
fn loss(model: &UNet, images: &Tensor, classes: &Tensor) -> Tensor {
    let angles = Tensor::rand([images.size(0), 1, 1, 1], &images.device()) * FRAC_PI_2;
    let noise = images.randn_like();
    let noisy = angles.cos() * images + angles.sin() * &noise;
    let velocity = angles.cos() * &noise - angles.sin() * images;
    model.forward(&noisy, &angles, classes).mse_loss(&velocity)
}
// ANCHOR_END: loss

// ANCHOR: sample
/// Turns noise into an image of each of these classes.
fn sample(model: &UNet, mut x: Tensor, classes: &Tensor) -> tefra::Result<Tensor> {
    let angle_at = |step: usize| FRAC_PI_2 * step as f64 / SAMPLING_STEPS as f64;
    for step in (1..=SAMPLING_STEPS).rev() {
        let (angle, next) = (angle_at(step), angle_at(step - 1));
        let velocity = model.forward(&x, &Tensor::full(x.size(0), angle, &x.device()), classes);
        let image = (angle.cos() * &x - angle.sin() * velocity).clamp(-1.0, 1.0);
        let noise = (x - angle.cos() * &image) / angle.sin();
        x = next.cos() * image + next.sin() * noise;
        // Every step then runs the same plan.
        tefra::flush()?;
    }
    Ok(x)
}
// ANCHOR_END: sample

fn main() -> Result<(), Box<dyn Error>> {
    let argument = |place: usize, default: &str| std::env::args().nth(place).unwrap_or_else(|| default.into());
    let count = |place, default| argument(place, default).parse::<usize>().ok().filter(|&count| count > 0).ok_or(USAGE);
    let (steps, output, width) = (count(1, "6000")?, argument(2, "samples.png"), count(4, "64")?);
    if !output.ends_with(".png") || !width.is_multiple_of(GROUPS) {
        return Err(format!("{USAGE}, where WIDTH is a multiple of {GROUPS}").into());
    }

    tefra::seed(0);
    let device = Device::best()?;
    let precision = if device == Device::cpu()? { DType::F32 } else { DType::BF16 };
    let data = Images::open(argument(3, "fashion-mnist"))?;
    let (shape, classes, normalization) =
        (data.train.shape(), data.train.classes(), data.train.normalization().clone());
    let centered = |images: &Tensor| normalization.denormalize(images) * 2.0 - 1.0;
    let mut model = UNet::new(shape[0], classes, width, &device);
    println!("{} parameters, on {device}", model.parameter_count());

    // The same angles and noise each time, so that only the model changes this loss.
    let (images, labels) = data.test.batch(&Vec::from_iter(0..data.test.len().min(BATCH_SIZE)), &device)?;
    let held_out = |model: &UNet| RandomState::new(0, 0).apply(|| no_grad(|| loss(model, &centered(&images), &labels)));
    let (before, start) = (held_out(&model).item::<f32>()?, Instant::now());

    // ANCHOR: train
    let loader = Loader::new(data.train, BATCH_SIZE).shuffled().on(&device);
    let schedule = optim::Warmup::new(steps / 20, optim::Cosine::new(2e-3, steps - steps / 20));
    let mut optimizer = optim::AdamW::new(schedule).betas(0.9, 0.99).clip_norm(1.0);
    for (step, batch) in (1..=steps).zip((0..).flat_map(|epoch| loader.epoch(epoch))) {
        let (images, labels) = batch?;
        let loss = autocast(precision, || loss(&model, &centered(&images), &labels));
        optimizer.step(&mut model, loss.backward())?;
        if step.is_multiple_of(steps.div_ceil(10)) {
            println!("step {step}: loss {:.4}", loss.item::<f32>()?);
        }
    }
    // ANCHOR_END: train
    let after = held_out(&model).item::<f32>()?;
    println!("held-out loss: from {before:.4} to {after:.4}, in {:.1} s", start.elapsed().as_secs_f64());

    // ANCHOR: grid
    let wanted = Tensor::arange(classes, &device).repeat_interleave(SAMPLES_PER_CLASS, 0);
    let noise = Tensor::randn([wanted.size(0), shape[0], shape[1], shape[2]], &device);
    let samples = no_grad(|| sample(&model, noise, &wanted))?;
    save_image(&make_grid(&((samples + 1.0) / 2.0), SAMPLES_PER_CLASS), &output)?;
    // ANCHOR_END: grid
    println!("samples: {output}");
    if after < 0.75 * before { Ok(()) } else { Err("the model has not learned; give it more steps".into()) }
}
