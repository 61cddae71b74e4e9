//! Trains the small convolutional network on all ranks, and again on rank 0 alone with the same global batches, and
//! prints how far apart they are. `tests/run-mpi` runs it under `mpirun`.
//!
//! The argument `small` suits a software driver, which takes long over each new shape. With `misshapen`, the last rank's
//! model has a class too many; with `slow`, that rank dawdles in each step; with `hangs`, it stops for good.

use std::time::Duration;

use tefra::prelude::*;
use tefra::ranks::World;
use tefra::{Gradients, Result};
use tefra_datasets::{FashionMnist, Loader};
use tefra_models::Cnn;

#[derive(Clone, Copy)]
struct Settings {
    steps: usize,
    batch_size: usize,
    /// The side of the square that is cut from the middle of each image.
    side: usize,
    classes: usize,
    pause: Duration,
    tries_bf16: bool,
}

/// Four ranks cannot divide its batch evenly.
const USUAL: Settings =
    Settings { steps: 20, batch_size: 10, side: 28, classes: 10, pause: Duration::ZERO, tries_bf16: true };

struct Run {
    first_gradients: Vec<f32>,
    /// The same, sent as `bf16`.
    rounded_gradients: Vec<f32>,
    last_loss: f32,
    identical: bool,
}

fn flat(model: &Cnn, gradients: &Gradients) -> Result<Vec<f32>> {
    let read = |param: &nn::Param| gradients.get(&param.value()).expect("every parameter is used").to_vec();
    Ok(model.named_parameters().iter().map(|(_, param)| read(param)).collect::<Result<Vec<_>>>()?.concat())
}

fn train(world: &World, settings: Settings) -> Result<Run> {
    let Settings { steps, batch_size, side, classes, pause, tries_bf16 } = settings;
    // Only the broadcast can make the ranks start alike.
    tefra::seed(world.rank() as u64);
    let device = Device::best()?;
    let mut model = Cnn::new([1, side, side], classes, &device);
    let loader = Loader::new(FashionMnist::mini().train, batch_size).shuffled().shared_among(world).on(&device);
    let mut rounding = world.replicate(&model)?.reduce_as(DType::BF16);
    let mut replica = world.replicate(&model)?.bucket_bytes(128 << 10);
    let mut optimizer = optim::AdamW::new(1e-3).clip_norm(1.0);

    let (mut first_gradients, mut rounded_gradients, mut last_loss) = (Vec::new(), Vec::new(), 0.0);
    for (step, batch) in loader.epoch(0).take(steps).enumerate() {
        let (images, labels) = batch?;
        let images = images.narrow(2, 14 - side / 2, side).narrow(3, 14 - side / 2, side);
        let (items, loss) = (labels.size(0), model.forward(&images).cross_entropy(&labels));
        std::thread::sleep(pause);
        let gradients = replica.backward(&loss, items)?;
        if step == 0 {
            first_gradients = flat(&model, &gradients)?;
        }
        if step == 0 && tries_bf16 {
            rounded_gradients =
                flat(&model, &rounding.backward(&model.forward(&images).cross_entropy(&labels), items)?)?;
        }
        optimizer.step(&mut model, gradients)?;
        last_loss = world.mean(&loss, items)?.item()?;
    }
    Ok(Run { first_gradients, rounded_gradients, last_loss, identical: replica.are_identical()? })
}

/// The distance between two vectors, over the length of the second.
fn distance(got: &[f32], want: &[f32]) -> f64 {
    let norm = |squares: &mut dyn Iterator<Item = f32>| squares.map(|x| f64::from(x).powi(2)).sum::<f64>().sqrt();
    norm(&mut got.iter().zip(want).map(|(got, want)| got - want)) / norm(&mut want.iter().copied())
}

fn main() -> Result<()> {
    // This is `tefra::ranks::init`, without building the facade and all that follows it a second time.
    let world = tefra_mpi::init()?;
    let is_last = world.rank() + 1 == world.ranks();
    let settings = match std::env::args().nth(1).as_deref() {
        Some("misshapen") => return train(&world, Settings { classes: 10 + usize::from(is_last), ..USUAL }).map(drop),
        Some("slow") => {
            let pause = Duration::from_millis(if is_last { 500 } else { 0 });
            return train(&world, Settings { steps: 4, pause, ..USUAL }).map(drop);
        }
        Some("hangs") => {
            let pause = if is_last { Duration::MAX } else { Duration::ZERO };
            return train(&world, Settings { pause, ..USUAL }).map(drop);
        }
        Some("small") => Settings { batch_size: 2 * world.ranks(), side: 8, tries_bf16: false, ..USUAL },
        _ => USUAL,
    };
    let shared = train(&world, settings)?;
    if world.is_first() {
        let alone = train(&World::alone(), settings)?;
        println!(
            r#"{{"ranks":{},"gradients":{:e},"bf16_gradients":{:e},"loss":{},"loss_alone":{},"identical":{}}}"#,
            world.ranks(),
            distance(&shared.first_gradients, &alone.first_gradients),
            distance(&shared.rounded_gradients, &alone.first_gradients),
            shared.last_loss,
            alone.last_loss,
            shared.identical
        );
    }
    Ok(())
}
