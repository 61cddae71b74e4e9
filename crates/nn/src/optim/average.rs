//! A running average of a model's weights.

use tefra_tensor::internal::{SiteGuard, commit};
use tefra_tensor::{DType, Result};

use super::rule::fraction;
use crate::nn::cell::{Content, TensorSpec};
use crate::nn::visitor::{Leaf, walk};
use crate::nn::{Buffer, Duplicate, Module, state};

/// A frozen copy of a model that follows the average of its parameters, as `torch.optim.swa_utils.AveragedModel`.
/// Buffers are copied, not averaged. It is a module itself, so it saves and loads like one. It has the model's
/// dtype: for a model in half precision, `cast_to(DType::F32)` it, or small changes are rounded away.
///
/// ```
/// # use tefra::prelude::*;
/// # let device = Device::cpu()?;
/// let model = nn::Linear::new(4, 2, &device);
/// let mut average = optim::WeightAverage::exponential(&model, 0.999)?;
/// average.update(&model)?; // After each step of the optimizer.
/// let output = average.model().forward(&Tensor::ones([1, 4], &device));
/// # Ok::<(), tefra::Error>(())
/// ```
#[derive(Debug, Module)]
pub struct WeightAverage<M> {
    n_averaged: Buffer,
    module: M,
    #[module(skip)]
    decay: Option<f64>,
}

impl<M: Module + Duplicate> WeightAverage<M> {
    /// An average in which each update counts the same, as in stochastic weight averaging.
    #[track_caller]
    pub fn uniform(model: &M) -> Result<Self> {
        let module = model.duplicate();
        module.freeze();
        Ok(Self { n_averaged: Buffer::zeros(&[], DType::I64, state::home_of(model)?), module, decay: None })
    }

    /// An average that keeps `decay` of itself at each update after the first.
    #[track_caller]
    pub fn exponential(model: &M, decay: f64) -> Result<Self> {
        Ok(Self { decay: Some(fraction("decay", decay)), ..Self::uniform(model)? })
    }

    /// The averaged model.
    pub fn model(&self) -> &M {
        &self.module
    }

    /// Takes in the model's present weights. It reads nothing from the device, and runs with the next flush.
    ///
    /// # Panics
    /// If the model's tensors are not those of the one that was copied.
    #[track_caller]
    pub fn update(&mut self, model: &M) -> Result<()> {
        let _site = SiteGuard::here();
        let (mut averages, mut latest) = (Vec::new(), Vec::new());
        walk(&self.module, |_, leaf| {
            averages.extend(leaf.cell().map(|cell| (cell.clone(), matches!(leaf, Leaf::Param(_)))))
        });
        walk(model, |_, leaf| latest.extend(leaf.cell().map(|cell| cell.value().detach())));
        let shapes = latest.iter().map(|value| TensorSpec::of(value).shape);
        assert!(
            averages.iter().map(|(cell, _)| cell.spec().shape).eq(shapes),
            "update: the model's tensors differ in number or in shape from those of the average"
        );

        let count = self.n_averaged.value();
        let weight = match self.decay {
            Some(decay) => count.eq(0).where_cond(1.0, 1.0 - decay),
            None => 1.0 / (&count + 1),
        };
        let mut changes = vec![(&self.n_averaged.cell, commit(&(&count + 1), &count)?)];
        for ((cell, is_parameter), value) in averages.iter().zip(latest) {
            let old = cell.value().detach();
            let mut new = value.to_device(&old.device());
            if *is_parameter {
                let (weight, average) = (weight.to_device(&old.device()), old.to_dtype(DType::F32));
                new = weight.eq(1.0).where_cond(&new, &average + (&new - &average) * &weight);
            }
            changes.push((cell, commit(&new.to_dtype(old.dtype()), &old)?));
        }
        changes.into_iter().for_each(|(cell, value)| cell.store(Content::Ready(value)));
        Ok(())
    }
}
