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
mod base;
mod clip;
mod custom;
mod early_flush;
mod flat;
mod grad_scaler;
mod groups;
mod half_copies;
mod muon;
mod param_state;
mod plateau;
mod rate;
mod rmsprop;
mod rule;
mod schedule;
mod sgd;
mod state_dict;
mod step;
mod step_count;
mod update;

pub use adam::{Adam, AdamW};
pub use average::WeightAverage;
pub use clip::gradient_norm;
pub use custom::{Custom, StepInfo, UpdateRule};
pub use grad_scaler::LossScale;
pub use muon::Muon;
pub use optimizer::Optimizer;
pub use plateau::ReduceOnPlateau;
pub use rmsprop::RmsProp;
pub use schedule::{Cosine, Feedback, Goal, OneCycle, Schedule, StepDecay, Warmup};
pub use sgd::Sgd;
