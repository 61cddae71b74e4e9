//! Layers whose weights are integers of 8 or 4 bits.

mod blockwise;
mod hook;
mod layers;
mod observer;
mod weights;

use std::fmt;

use tefra_graph::GROUP_UNIT;
use tefra_tensor::{Error, ErrorKind, Result};

pub use self::blockwise::BlockFormat;
use super::Module;

/// What a quantized layer does with its input.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activations {
    /// Rounds it to 8 bits, with a scale found anew for each row or image; with grouped weights, for each group of a row.
    #[default]
    Dynamic,
    /// Rounds it with one scale, from the largest magnitude that the layer has observed. Larger inputs saturate, and a
    /// NaN counts as zero.
    Calibrated,
    /// Leaves it as it is. Only the weights are quantized, and the matmul is of floats.
    Float,
}

/// How to quantize a layer. Numbers become integers from -127 to 127 times a scale, so zero stays exact.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Quantization {
    group: Option<usize>,
    activations: Activations,
    outliers: usize,
}

impl Quantization {
    /// One scale for each output channel, and dynamic activations.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives each run of this many inputs a scale of its own, in each output channel. It must be a multiple of 32 that
    /// divides the inputs. Not for convolutions.
    pub fn with_group(self, inputs: usize) -> Self {
        Self { group: Some(inputs), ..self }
    }

    /// Sets what is done with the input.
    pub fn with_activations(self, activations: Activations) -> Self {
        Self { activations, ..self }
    }

    /// Keeps this many input channels in `f32`, with their weights: those that were observed to be the largest, and
    /// would take all the precision of their neighbours (Dettmers et al., 2022). Only for a linear layer.
    pub fn with_outliers(self, channels: usize) -> Self {
        Self { outliers: channels, ..self }
    }

    /// The inputs that share a scale, unless all of an output channel's do.
    pub fn group(&self) -> Option<usize> {
        self.group
    }

    /// What is done with the input.
    pub fn activations(&self) -> Activations {
        self.activations
    }

    /// The input channels that stay in `f32`.
    pub fn outliers(&self) -> usize {
        self.outliers
    }

    /// The number of groups in a row of this many inputs.
    fn groups(&self, inputs: usize) -> Result<usize> {
        match self.group {
            _ if self.outliers >= inputs => {
                refuse(format!("{} outliers leave none of its {inputs} inputs", self.outliers))
            }
            None => Ok(1),
            Some(group) if group.is_multiple_of(GROUP_UNIT) && inputs.is_multiple_of(group) => Ok(inputs / group),
            Some(group) => refuse(format!("a group of {group} is no multiple of 32 that divides its {inputs} inputs")),
        }
    }
}

impl fmt::Display for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut words = vec![self.group.map_or_else(|| "per channel".into(), |group| format!("groups of {group}"))];
        words.push(["dynamic", "calibrated", "weights only"][self.activations as usize].into());
        words.extend((self.outliers > 0).then(|| format!("{} channels in f32", self.outliers)));
        f.pad(&words.join(", "))
    }
}

fn refuse<T>(because: impl fmt::Display) -> Result<T> {
    Err(Error::new(ErrorKind::Invalid, format_args!("the layer cannot be quantized so: {because}")))
}

/// A layer whose weight can become `i8` in place: [`Linear`](super::Linear), [`Conv2d`](super::Conv2d) or
/// [`Embedding`](super::Embedding). On an error, no method changes the layer.
///
/// A quantized weight is frozen for good. Gradients still reach the bias, and pass through to the input as if nothing
/// were rounded, so the layers around it can be trained.
///
/// ```
/// # use tefra::prelude::*;
/// use tefra::nn::{Quantization, Quantize};
///
/// # let device = Device::cpu()?;
/// let (mut layer, x) = (nn::Linear::new(256, 10, &device), Tensor::randn([4, 256], &device));
/// let before = layer.forward(&x);
/// layer.quantize(&Quantization::new().with_group(64))?;
/// assert_eq!(layer.weight().dtype(), DType::I8);
/// assert!((layer.forward(&x) - before).abs().amax(..).item::<f32>()? < 0.03);
/// # Ok::<(), tefra::Error>(())
/// ```
pub trait Quantize: Module {
    /// Starts afresh to gather statistics of the inputs that `forward` is given, or stops and forgets them. Calibration
    /// and outliers need them. The first input is kept whole.
    fn set_observing(&mut self, observing: bool);

    /// Whether it has gathered any. An embedding never does.
    fn has_observed(&self) -> bool;

    /// The root mean square of what [`Quantize::quantize`] would change, over that of what it changes: the output for
    /// the first input observed, without the bias; or if there is none, the weight.
    fn quantization_error(&self, settings: &Quantization) -> Result<f64>;

    /// Replaces the weight by integers and scales. A layer that shared the weight keeps the floats.
    fn quantize(&mut self, settings: &Quantization) -> Result<()>;

    /// Gives the layer the tensors that [`Quantize::quantize`] would, as zeros, so that saved ones can be loaded.
    fn expect_quantized(&mut self, settings: &Quantization) -> Result<()>;

    /// How the layer is quantized, if it is.
    fn quantization(&self) -> Option<Quantization>;

    /// Makes `forward` round its weight and input as a quantized layer would, but in floats and with a straight-through
    /// gradient, so that training adapts to the rounding. `None` ends that. Settings that need observation are refused.
    fn fake_quantize(&mut self, settings: Option<&Quantization>) -> Result<()>;
}
