//! Quantizing a whole model.

use std::path::{Path, PathBuf};

use tefra::nn::{Activations, LayerMut, Quantization, Quantize};
use tefra::prelude::*;
use tefra::{Error, Result};
use tefra_datasets::ReadOptions;

use crate::error::invalid;
use crate::families::Model;
use crate::pretrained::Pretrained;

/// The inputs that share a scale in a language model.
const GROUP: usize = 64;
/// A layer may keep one input channel in so many in `f32`, which adds 2% of its size in floats; and at most so many.
const INPUTS_PER_OUTLIER: usize = 48;
const MAX_OUTLIERS: usize = 16;
/// Outliers cost a second matmul, so they are kept only where they leave at most this share of the error.
const MAX_ERROR_RATIO: f64 = 0.7;
/// Beside a weight of fewer elements, merely starting that matmul slows a token down, so only so many such layers have one.
const SMALL_WEIGHT: usize = 1 << 20;
const MAX_SMALL_WITH_OUTLIERS: usize = 24;

/// The settings of [`Pretrained::quantize`].
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct QuantizeOptions {
    group: Option<Option<usize>>,
    activations: Activations,
    data: Option<PathBuf>,
    reading: ReadOptions,
    keep_float: usize,
}

impl QuantizeOptions {
    /// Dynamic activations, with groups of 64 in a language model and a scale for each output channel in any other.
    pub fn new() -> Self {
        Self::default()
    }

    /// The inputs that share a scale, a multiple of 32; or with `None`, all of an output channel's. Convolutions, and
    /// layers whose inputs it does not divide, have one scale for each output channel.
    pub fn group(self, inputs: Option<usize>) -> Self {
        Self { group: Some(inputs), ..self }
    }

    /// What the layers do with their inputs. Calibrated ones need [`QuantizeOptions::data`].
    pub fn activations(self, activations: Activations) -> Self {
        Self { activations, ..self }
    }

    /// A source as for [`Pretrained::evaluate`], whose training part is sampled to calibrate, to find outliers and to
    /// measure errors. Without it a language model is shown random tokens, and any other nothing.
    pub fn data(self, source: impl AsRef<Path>) -> Self {
        Self { data: Some(source.as_ref().into()), ..self }
    }

    /// How that data is written, if it is a text or a table.
    pub fn reading(self, reading: ReadOptions) -> Self {
        Self { reading, ..self }
    }

    /// Leaves this many layers in floating point: those with the largest errors.
    pub fn keep_float(self, layers: usize) -> Self {
        Self { keep_float: layers, ..self }
    }

    /// The settings for a layer with a weight of this shape, before outliers.
    fn for_layer(&self, shape: &[usize], is_language: bool) -> Result<Quantization> {
        let plain = Quantization::new().with_activations(self.activations);
        match (self.group.unwrap_or(is_language.then_some(GROUP)), shape) {
            (Some(group), _) if group == 0 || !group.is_multiple_of(32) => {
                Err(invalid(format!("a group of {group} is no positive multiple of 32")))
            }
            (Some(group), [_, inputs]) if inputs.is_multiple_of(group) => Ok(plain.with_group(group)),
            _ => Ok(plain),
        }
    }
}

/// What [`Pretrained::quantize`] did to one layer.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct QuantizedLayer {
    /// Its path. A head that is tied to the token embedding goes by the embedding's.
    pub name: String,
    /// The shape that its weight had.
    pub shape: Vec<usize>,
    /// How it is quantized; `None` if it was left in floating point.
    pub quantization: Option<Quantization>,
    /// See [`Quantize::quantization_error`]. For a layer that was left, what it would have been.
    pub error: f64,
}

/// What [`Pretrained::quantize`] did.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct QuantizeReport {
    /// Four bytes for each parameter.
    pub bytes_before: usize,
    /// The bytes in the model's tensors now.
    pub bytes_after: usize,
    /// Whether the model was run, so that errors are those of outputs and not of weights.
    pub observed: bool,
    /// The layers.
    pub layers: Vec<QuantizedLayer>,
}

type Visit<'a> = dyn FnMut(&str, &[usize], &mut dyn Quantize) -> Result<()> + 'a;

impl dyn Model {
    /// Visits each layer that can be quantized, with its path and its weight's shape; the token embedding and the head
    /// come last. An embedding that is tied to the head is not visited, and follows the head.
    pub(crate) fn each_layer(&mut self, visit: &mut Visit<'_>) -> Result<()> {
        let paths = self.named_parameters();
        let mut show = |layer: &mut dyn Quantize| {
            let weight = layer.named_parameters().swap_remove(0).1;
            let (path, _) = paths.iter().find(|(_, other)| other.is_tied_to(&weight)).expect("it is the network's");
            visit(path.trim_end_matches(".weight"), &weight.shape(), layer)
        };
        let addresses = (self.token_embedding().map(std::ptr::from_ref), self.head().map(std::ptr::from_ref));
        let (mut tokens, mut head) = (None, None);
        for (_, layer) in self.named_layers_mut() {
            match layer {
                LayerMut::Embedding(layer) if addresses.0 == Some(layer) => tokens = Some(layer),
                LayerMut::Linear(layer) if addresses.1 == Some(layer) => head = Some(layer),
                LayerMut::Linear(layer) => show(layer)?,
                LayerMut::Conv2d(layer) => show(layer)?,
                _ => {}
            }
        }
        match (tokens, head) {
            (Some(tokens), Some(head)) if tokens.weight().is_tied_to(head.weight()) => {
                show(head).map(|()| tokens.tie_to(head))
            }
            (tokens, head) => {
                tokens.map_or(Ok(()), |tokens| show(tokens))?;
                head.map_or(Ok(()), |head| show(head))
            }
        }
    }

    /// Removes each batch norm that follows a convolution, after giving both to `fold`.
    pub(crate) fn remove_norms(&mut self, fold: impl Fn(&mut nn::Conv2d, &nn::BatchNorm) -> Result<()>) -> Result<()> {
        let mut pairs = self.foldable_norms().into_iter();
        pairs.try_for_each(|(conv, norm)| norm.take().map_or(Ok(()), |norm| fold(conv, &norm)))
    }
}

impl Pretrained {
    /// Whether the model came from [`Pretrained::quantize`].
    pub fn is_quantized(&self) -> bool {
        self.is_quantized
    }

    /// Turns the weights of linear layers, convolutions and the token embedding into 8-bit integers, with batch norms
    /// folded in. In a language model, a few input channels stay in `f32` wherever that pays. On an error nothing changes.
    ///
    /// ```no_run
    /// # use tefra::prelude::*;
    /// # use tefra_models::{Pretrained, QuantizeOptions};
    /// let mut model = Pretrained::open("hf:openai-community/gpt2", &Device::best()?)?;
    /// let report = model.quantize(&QuantizeOptions::new())?;
    /// println!("{} bytes, from {}", report.bytes_after, report.bytes_before);
    /// model.save("gpt2-int8")?;
    /// # Ok::<(), tefra::Error>(())
    /// ```
    pub fn quantize(&mut self, options: &QuantizeOptions) -> Result<QuantizeReport> {
        self.check_plain_floats()?;
        if options.activations == Activations::Calibrated && options.data.is_none() {
            return Err(invalid("calibrated activations need data to calibrate on; name some with --data"));
        }
        let (mut network, is_language, mut count) = (self.network.duplicate(), self.tokenizer().is_some(), 0);
        network.eval();
        network.remove_norms(|conv, norm| conv.fold_batch_norm(norm))?;
        network.each_layer(&mut |_, shape, layer| {
            count += 1;
            layer.set_observing(true);
            options.for_layer(shape, is_language).map(drop)
        })?;
        let kept = options.keep_float;
        if kept >= count {
            return Err(invalid(format!("keeping {kept} layers in floating point leaves none of the {count}")));
        }
        let batches = self.task.calibration_inputs(self.network(), options.data.as_deref(), options.reading.clone())?;
        for batch in &batches {
            drop(no_grad(|| network.forward(batch)));
            tefra::flush()?;
        }

        let mut layers = plan(&mut *network, options, is_language)?;
        let mut worst_first: Vec<_> = layers.iter_mut().collect();
        worst_first.sort_by(|a, b| b.error.total_cmp(&a.error));
        worst_first[..kept].iter_mut().for_each(|layer| layer.quantization = None);
        let mut planned = layers.iter_mut();
        network.each_layer(&mut |_, _, layer| {
            let planned = planned.next().expect("the layers are the same");
            planned.quantization.iter().try_for_each(|settings| layer.quantize(settings))?;
            planned.quantization = layer.quantization();
            layer.set_observing(false);
            Ok(())
        })?;

        let bytes_before = 4 * self.parameter_count();
        let bytes_after = network.state_dict().iter().map(|(_, tensor)| tensor.numel() * tensor.dtype().size()).sum();
        network.set_training(self.network.is_training());
        (self.network, self.is_quantized) = (network, true);
        Ok(QuantizeReport { bytes_before, bytes_after, observed: !batches.is_empty(), layers })
    }

    /// Makes every layer that [`Pretrained::quantize`] would change round as it then would, in floats and with a
    /// straight-through gradient, so that training adapts to it; see [`Quantize::fake_quantize`]. Only the options' group
    /// and activations count, and `None` ends it.
    pub fn fake_quantize(&mut self, options: Option<&QuantizeOptions>) -> Result<()> {
        self.check_plain_floats()?;
        let is_language = self.tokenizer().is_some();
        self.network.each_layer(&mut |_, shape, layer| {
            layer.fake_quantize(options.map(|options| options.for_layer(shape, is_language)).transpose()?.as_ref())
        })
    }

    fn check_plain_floats(&self) -> Result<()> {
        match (self.is_quantized, &self.lora) {
            (true, _) => Err(invalid("the model is quantized already; start from the one that it was made from")),
            (_, Some(_)) => {
                Err(invalid("the model has adapters; save it and open it to merge them, and then quantize"))
            }
            _ if self.named_parameters().iter().any(|(_, param)| !param.dtype().is_float()) => {
                Err(invalid("the model's weights are packed; open it in f32 to quantize it"))
            }
            _ => Ok(()),
        }
    }
}

/// The settings of each layer of a network that has been shown its samples, and their errors.
fn plan(network: &mut dyn Model, options: &QuantizeOptions, is_language: bool) -> Result<Vec<QuantizedLayer>> {
    // Each candidate is the share of a layer's error that outliers would leave, the layer's index, and their settings.
    let (mut layers, mut candidates) = (Vec::new(), Vec::new());
    network.each_layer(&mut |name, shape, layer| {
        let error_of = |settings| {
            layer.quantization_error(&settings).map_err(|error| Error::new(error.kind(), format!("{name}: {error}")))
        };
        let plain = options.for_layer(shape, is_language)?;
        let (error, with_outliers) =
            (error_of(plain)?, plain.with_outliers((shape[1] / INPUTS_PER_OUTLIER).min(MAX_OUTLIERS)));
        if is_language && with_outliers != plain && layer.has_observed() {
            let share = error_of(with_outliers)? / error;
            candidates.extend((share < MAX_ERROR_RATIO).then_some((share, layers.len(), with_outliers)));
        }
        layers.push(QuantizedLayer { name: name.into(), shape: shape.into(), quantization: Some(plain), error });
        Ok(())
    })?;
    candidates.sort_by(|a, b| a.0.total_cmp(&b.0));
    let (small, large): (Vec<_>, Vec<_>) =
        candidates.into_iter().partition(|&(_, at, _)| layers[at].shape.iter().product::<usize>() < SMALL_WEIGHT);
    for (share, at, with_outliers) in small.into_iter().take(MAX_SMALL_WITH_OUTLIERS).chain(large) {
        layers[at].quantization = Some(with_outliers);
        layers[at].error *= share;
    }
    Ok(layers)
}
