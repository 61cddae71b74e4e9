//! Low-rank adaptation (Hu et al., 2021): a frozen weight `W` acts as `W + (alpha / rank) B A`.

use tefra_tensor::internal::SiteGuard;
use tefra_tensor::{DType, Error, ErrorKind, Result, Tensor, autocast, autocast_dtype};

use super::{Forward, ForwardHook, Init, LayerMut, Linear, Module, StateDict, state};

/// Which linear layers get adapters, and of what rank. An adapter's weights are `LAYER.lora.a.weight` and
/// `LAYER.lora.b.weight`.
///
/// ```
/// # use tefra::prelude::*;
/// # let device = Device::cpu()?;
/// let mut block = nn::TransformerBlock::new(64, 4, 256, &device);
/// nn::Lora::new(8).targets(["linear1", "linear2"]).apply(&mut block)?;
/// assert_eq!(block.named_parameters().iter().filter(|(_, param)| param.is_trainable()).count(), 4);
/// # Ok::<(), tefra::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Lora {
    rank: usize,
    alpha: f64,
    targets: Vec<String>,
    excluded: Vec<String>,
}

impl Lora {
    /// Adapters of this rank on every linear layer, with an alpha of twice the rank.
    pub fn new(rank: usize) -> Self {
        Self { rank, alpha: 2.0 * rank as f64, targets: Vec::new(), excluded: Vec::new() }
    }

    /// An adapter's output is scaled by `alpha / rank`.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// Adapts only the layers whose paths end in one of these, such as `q_proj` or `layers.3.mlp.up_proj`: PEFT's
    /// `target_modules`.
    pub fn targets(self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { targets: names.into_iter().map(Into::into).collect(), ..self }
    }

    /// Leaves out the layer that has this whole path.
    pub fn except(mut self, path: impl Into<String>) -> Self {
        self.excluded.push(path.into());
        self
    }

    /// The rank and the alpha.
    pub fn rank_and_alpha(&self) -> (usize, f64) {
        (self.rank, self.alpha)
    }

    /// Freezes a model and adds the adapters, or on an error does neither. The outputs stay the same until the adapters
    /// are trained. A target that matches no layer is an error.
    #[track_caller]
    pub fn apply(&self, model: &mut (impl Module + ?Sized)) -> Result<()> {
        if model.named_parameters().iter().any(|(path, _)| ends_in(path, "lora.a.weight")) {
            return refuse("the model has adapters already".into());
        }
        let (rank, alpha, layers) = (self.rank, self.alpha, self.select(model));
        if let Some(name) = self.targets.iter().find(|name| !layers.iter().any(|(path, _)| ends_in(path, name))) {
            return refuse(format!("LoRA's target `{name}` matches no linear layer that can be adapted"));
        }
        let Some(largest) = layers.iter().flat_map(|(_, layer)| layer.weight().logical_sizes()).min() else {
            return refuse("the model has no linear layer for LoRA to adapt".into());
        };
        if !((1..=largest).contains(&rank) && alpha.is_finite() && alpha > 0.0) {
            return refuse(format!(
                "LoRA has rank {rank} and alpha {alpha}; expected a rank of 1 to {largest}, and a positive alpha"
            ));
        }
        model.freeze();
        for (_, layer) in self.select(model) {
            let (shape, device) = (layer.weight().logical_sizes(), layer.weight().device());
            let a = Linear::new(shape[1], rank, &device).without_bias();
            let b = Linear::new(rank, shape[0], &device).without_bias();
            b.weight().reset(Init::zeros());
            layer.add_hook(Adapter { a, b, scale: alpha / rank as f64 });
        }
        Ok(())
    }

    /// The state of a model that this was applied to, with each adapter folded into its layer's weight: what the model
    /// loads without adapters. It fails if such a weight is quantized, or tied to another layer's.
    #[track_caller]
    pub fn merged_state_dict(&self, model: &(impl Module + ?Sized)) -> Result<StateDict> {
        let (_site, mut merged, cells) = (SiteGuard::here(), model.state_dict(), state::cells(model));
        let adapted = merged.iter().filter_map(|(name, _)| Some(name.strip_suffix("lora.a.weight")?.to_owned()));
        for layer in adapted.collect::<Vec<_>>() {
            let path = format!("{layer}weight");
            if !cells.iter().any(|named| named.paths == [path.as_str()] && named.cell.spec().dtype.is_float()) {
                return refuse(format!("an adapter cannot be merged into `{path}`, which is quantized or tied"));
            }
            let [weight, b, a] = ["weight", "lora.b.weight", "lora.a.weight"]
                .map(|name| merged.remove(&format!("{layer}{name}")).expect("an adapted layer has all three"));
            merged.insert(path, merge(&weight, &b, &a, self.alpha / self.rank as f64));
        }
        Ok(merged)
    }

    fn select<'a>(&self, model: &'a mut (impl Module + ?Sized)) -> Vec<(String, &'a mut Linear)> {
        let is_target = |path: &str| self.targets.is_empty() || self.targets.iter().any(|name| ends_in(path, name));
        let chosen = model.named_layers_mut().into_iter().filter_map(|(path, layer)| match layer {
            LayerMut::Linear(layer) if is_target(&path) && !self.excluded.contains(&path) => Some((path, layer)),
            _ => None,
        });
        chosen.collect()
    }
}

impl Linear {
    /// The weight with which a plain layer computes what this one does: [unpacked](Linear::pack), and with its adapter folded
    /// in. It is `None` if the layer is neither packed nor adapted, or is [quantized](super::Quantize).
    #[track_caller]
    pub fn merged_weight(&self) -> Option<Tensor> {
        let (_site, unpacked) = (SiteGuard::here(), self.unpacked_weight());
        let Some(Adapter { a, b, scale }) = self.hooks.get() else { return unpacked };
        let weight = unpacked.or_else(|| self.weight.dtype().is_float().then(|| self.weight.value().detach()))?;
        Some(merge(&weight, &b.weight.value().detach(), &a.weight.value().detach(), *scale))
    }
}

#[track_caller]
fn merge(weight: &Tensor, b: &Tensor, a: &Tensor, scale: f64) -> Tensor {
    (weight + b.matmul(a) * scale).to_dtype(weight.dtype())
}

fn ends_in(path: &str, name: &str) -> bool {
    path.strip_suffix(name).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

fn refuse<T>(message: String) -> Result<T> {
    Err(Error::new(ErrorKind::Invalid, message))
}

#[derive(Debug, Module)]
struct Adapter {
    #[module(rename = "lora.a")]
    a: Linear,
    #[module(rename = "lora.b")]
    b: Linear,
    #[module(skip)]
    scale: f64,
}

impl ForwardHook<Linear> for Adapter {
    fn forward(&self, _: &Linear, input: &Tensor, inner: &dyn Fn(&Tensor) -> Tensor) -> Tensor {
        let change = || self.b.forward(&(self.a.forward(input) * self.scale));
        // Over a base in a half type, the adapter's own weights stay in `f32`.
        let is_half = matches!(input.dtype(), DType::F16 | DType::BF16) && autocast_dtype() == DType::F32;
        inner(input) + if is_half { autocast(input.dtype(), change) } else { change() }
    }
}
