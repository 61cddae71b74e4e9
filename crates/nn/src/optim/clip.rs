//! Gradient clipping, on the device.

use tefra_tensor::internal::SiteGuard;
use tefra_tensor::{DType, Gradients, Tensor};

use crate::nn::Module;

#[derive(Default, PartialEq)]
pub struct Clipping {
    pub value: Option<f64>,
    pub norm: Option<f64>,
}

impl Clipping {
    pub fn apply<'a>(&self, gradients: impl Iterator<Item = &'a mut Tensor>) {
        if *self == Self::default() {
            return;
        }
        let mut gradients: Vec<_> = gradients.collect();
        if let Some(bound) = self.value {
            for gradient in &mut gradients {
                **gradient = gradient.maximum(-bound).minimum(bound);
            }
        }
        if let Some(bound) = self.norm
            && let Some(norm) = total_norm(gradients.iter().map(|gradient| &**gradient))
        {
            let scale = (bound / (norm + 1e-6)).minimum(1.0);
            for gradient in gradients {
                *gradient *= scale.to_device(&gradient.device());
            }
        }
    }
}

pub fn total_norm<'a>(gradients: impl Iterator<Item = &'a Tensor>) -> Option<Tensor> {
    let squares = gradients.map(|gradient| gradient.detach().to_dtype(DType::F32).square().sum(..));
    squares.reduce(|total, square| square.to_device(&total.device()) + total).map(|total| total.sqrt())
}

/// The joint L2 norm of a model's gradients, as a 0-dim tensor for a log; `None` if it has none.
#[track_caller]
pub fn gradient_norm(model: &dyn Module, gradients: &Gradients) -> Option<Tensor> {
    let _site = SiteGuard::here();
    let parameters = model.named_parameters();
    let trainable = parameters.iter().filter(|(_, param)| param.is_trainable());
    total_norm(trainable.filter_map(|(_, param)| gradients.get(&param.value())))
}
