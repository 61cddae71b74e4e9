//! Trains a variational autoencoder on the images that are built in.

use tefra::options::Reduction;
use tefra::prelude::*;
use tefra_datasets::{FashionMnist, Loader};

// ANCHOR: model
const LATENT: usize = 16;

#[derive(Module)]
struct Vae {
    encoder: nn::Sequential,
    decoder: nn::Sequential,
}

impl Vae {
    fn new(device: &Device) -> Self {
        let mlp = |inputs, outputs| {
            let hidden = nn::Sequential::new().then(nn::Linear::new(inputs, 256, device)).then(nn::ReLU);
            hidden.then(nn::Linear::new(256, outputs, device))
        };
        Self { encoder: mlp(784, 2 * LATENT), decoder: mlp(LATENT, 784) }
    }

    /// Minus the evidence lower bound, in nats for each image. Pixels are `[batch, 784]`, from 0 to 1.
    fn loss(&self, pixels: &Tensor) -> Tensor {
        let halves = self.encoder.forward(pixels).chunk(2, -1);
        let (mean, log_variance) = (&halves[0], &halves[1]);
        let code = mean + (0.5 * log_variance).exp() * mean.randn_like();
        let misfit = self.decoder.forward(&code).binary_cross_entropy_with_logits_with(pixels, Reduction::Sum);
        let divergence = -0.5 * (1.0 + log_variance - mean.square() - log_variance.exp()).sum(..);
        (misfit + divergence) / pixels.size(0)
    }
}
// ANCHOR_END: model

fn main() -> Result<(), Box<dyn std::error::Error>> {
    tefra::seed(0);
    let device = Device::best()?;
    // ANCHOR: pixels
    let data = FashionMnist::mini();
    let normalization = data.train.normalization().clone();
    let pixels = |images: &Tensor| normalization.denormalize(images).flatten(1, -1);
    // ANCHOR_END: pixels
    let test = pixels(&data.test.all(&device)?.0);
    let loader = Loader::new(data.train, 50).shuffled().on(&device);
    let mut model = Vae::new(&device);
    let mut optimizer = optim::Adam::new(2e-3);
    let mut loss = f32::NAN;
    for epoch in 0..8 {
        for batch in loader.epoch(epoch) {
            let (images, _) = batch?;
            let gradients = model.loss(&pixels(&images)).backward();
            optimizer.step(&mut model, gradients)?;
        }
        loss = no_grad(|| model.loss(&test)).item()?;
        println!("epoch {epoch}: {loss:.1} nats for each test image");
    }
    // A decoder that ignores its code can only draw the mean image, which costs 385.
    if loss < 280.0 { Ok(()) } else { Err("the autoencoder has not learned".into()) }
}
