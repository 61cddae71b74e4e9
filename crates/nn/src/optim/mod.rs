//! Optimizers, schedules and weight averages, with PyTorch's formulas and defaults.
//!
//! ```
//! use tefra::prelude::*;
//!
//! let device = Device::cpu()?;
//! let mut model = nn::Linear::new(4, 1, &device);
//! let mut optimizer = optim::AdamW::new(optim::OneCycle::new(0.1, 100)).clip_norm(1.0);
//! for _ in 0..100 {
//!     let loss = model.forward(&Tensor::ones([8, 4], &device)).square().mean(..);
//!     optimizer.step(&mut model, loss.backward())?;
//! }
//! # Ok::<(), tefra::Error>(())
//! ```

#[macro_use]
mod optimizer;

mod adam;
mod average;
mod clip;
mod engine;
mod half_copies;
mod history;
mod muon;
mod pack;
mod rmsprop;
mod rule;
mod saved;
mod scaling;
mod schedule;
mod sgd;
mod update;

pub use adam::{Adam, AdamW};
pub use average::WeightAverage;
pub use clip::gradient_norm;
pub use muon::Muon;
pub use optimizer::Optimizer;
pub use rmsprop::RmsProp;
pub use scaling::LossScale;
pub use schedule::{Cosine, OneCycle, Schedule, StepDecay, Warmup};
pub use sgd::Sgd;
