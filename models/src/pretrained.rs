//! A network with its task: what a model's folder holds.

use std::ops::Deref;
use std::path::Path;
use std::sync::Arc;

use serde_json::{Map, Value};
use tefra::Result;
use tefra::nn::Lora;
use tefra::prelude::*;
use tefra_datasets::{ReadOptions, Tokenizer};

use crate::checkpoint::WeightLayout;
use crate::error::invalid;
use crate::families::{Model, Network};
use crate::tasks::{Evaluation, ImageClasses, ModelTask, Part, Prediction, Speech, TextClasses};

/// A [`Network`] with its [`ModelTask`], which has its labels, vocabulary and preprocessing. It is a module, with the
/// network's parameters under the same paths, so an optimizer trains it as it is. It has the methods of
/// its [`Model`] too, such as `forward_with` and `hidden_states`.
///
/// ```no_run
/// use tefra::prelude::*;
/// use tefra_models::Pretrained;
///
/// let model = Pretrained::open("hf:timm/resnet18.a1_in1k", &Device::best()?)?;
/// let predictions = model.predict(&["cat.jpg"], 1)?;
/// println!("{}", predictions[0].top[0].label);
/// # Ok::<(), tefra::Error>(())
/// ```
#[derive(Module)]
pub struct Pretrained {
    #[module(flatten)]
    pub(crate) network: Network,
    #[module(skip)]
    pub(crate) task: Arc<dyn ModelTask>,
    #[module(skip)]
    pub(crate) task_name: &'static str,
    #[module(skip)]
    pub(crate) lora: Option<Lora>,
    #[module(skip)]
    pub(crate) is_quantized: bool,
    #[module(skip)]
    pub(crate) layout: WeightLayout,
    /// The `config.json` that `transformers` wrote, so that saving gives back the keys that mean nothing here.
    #[module(skip)]
    pub(crate) kept_config: Map<String, Value>,
    /// The folder or the hub's model that it was opened from.
    #[module(skip)]
    pub(crate) origin: Option<String>,
}

impl Pretrained {
    /// Pairs a model of any family with a task.
    ///
    /// # Panics
    /// If the task needs another number of outputs than the model's head has.
    #[track_caller]
    pub fn new<T: ModelTask>(network: impl Into<Network>, task: T) -> Self {
        let network = network.into();
        if let Some((has, needs)) = network.outputs().zip(task.outputs()) {
            assert!(has == needs, "Pretrained: the network has {has} outputs, but the task needs {needs}");
        }
        Self::from_parts(network, Arc::new(task), T::name())
    }

    pub(crate) fn from_parts(network: Network, task: Arc<dyn ModelTask>, task_name: &'static str) -> Self {
        let layout = network.layout();
        Self {
            network,
            task,
            task_name,
            lora: None,
            is_quantized: false,
            layout,
            kept_config: Map::new(),
            origin: None,
        }
    }

    /// The layers.
    pub fn network(&self) -> &dyn Model {
        &*self.network
    }

    /// What the model is for.
    pub fn task(&self) -> &dyn ModelTask {
        &*self.task
    }

    /// The task, if it has this type.
    pub fn task_as<T: ModelTask>(&self) -> Option<&T> {
        self.task().downcast_ref()
    }

    /// The name of each class; none unless it is a classifier.
    pub fn class_names(&self) -> &[String] {
        self.task.class_names()
    }

    /// For a model of text, its vocabulary.
    pub fn tokenizer(&self) -> Option<&Tokenizer> {
        self.task.tokenizer()
    }

    /// Freezes the model, and gives each of the targets an adapter to train: by default, every linear layer but the head.
    /// The outputs stay the same until the adapters are trained. A classifier's head is still trained, with its pooler.
    pub fn add_lora(&mut self, lora: &Lora) -> Result<()> {
        if self.lora.is_some() {
            let advice = match self.is_quantized {
                true => "they cannot be merged into integers, so train them on without adding more",
                false => "save it and open it to merge them",
            };
            return Err(invalid(format!("the model has adapters already; {advice}")));
        }
        let (layers, head) = (self.network.linear_paths(), self.network.head_paths());
        let is_left_out = |path: &&String| head.contains(path) || self.layout.layer_names(path).1.is_none();
        let left_out = Vec::from_iter(layers.iter().filter(is_left_out));
        if left_out.len() == layers.len() {
            return Err(invalid("LoRA needs a model of text, or another that has linear layers before its head"));
        }
        left_out.into_iter().fold(lora.clone(), Lora::except).apply(&mut self.network)?;
        if !self.trained_head().is_empty() {
            self.network.head().into_iter().chain(self.network.pooler()).for_each(Module::unfreeze);
        }
        self.lora = Some(lora.clone());
        Ok(())
    }

    /// The paths of the layers that are trained whole beside adapters. A head that gives tokens is not.
    pub(crate) fn trained_head(&self) -> Vec<String> {
        let is_classifier = self.head().is_some() && !self.is_causal() && self.task_as::<Speech>().is_none();
        if is_classifier { self.network.duplicate().head_paths() } else { Vec::new() }
    }

    /// Makes a model of images or an encoder of texts tell these classes apart. Unless they are its own, in the same order, it
    /// gets a new head with random weights.
    pub fn set_classes(&mut self, labels: Vec<String>) -> Result<()> {
        if labels.is_empty() {
            return Err(invalid("a classifier needs at least one class"));
        }
        if labels == self.class_names() {
            return Ok(());
        }
        match ImageClasses::with_labels(self.task(), labels.clone()) {
            Some(task) => self.replace_head(task),
            None => self.replace_head(TextClasses::with_labels(self.task(), labels)?),
        }
    }

    /// Takes on a task that needs other outputs.
    pub(crate) fn replace_head<T: ModelTask>(&mut self, task: T) -> Result<()> {
        let outputs = task.outputs().expect("the task needs a head");
        if self.network.new_head(outputs) {
            self.layout = self.network.layout();
        } else {
            let (_, head) = self.network.head_mut().ok_or_else(|| invalid("the model has no head to replace"))?;
            *head = nn::Linear::new(head.weight().shape()[1], outputs, &head.weight().device());
        }
        self.network.register_paths();
        (self.task, self.task_name) = (Arc::new(task), T::name());
        Ok(())
    }

    /// Measures the model on a built-in dataset, a folder of images, a text file or a table, each read with the
    /// model's own preprocessing, tokenizer or encoding. Classes are matched by name.
    pub fn evaluate(&self, source: impl AsRef<Path>, part: Part) -> Result<Evaluation> {
        self.evaluate_with(source, part, ReadOptions::new())
    }

    /// As [`Pretrained::evaluate`], with a chosen encoding, decimal mark or columns.
    pub fn evaluate_with(&self, source: impl AsRef<Path>, part: Part, reading: ReadOptions) -> Result<Evaluation> {
        self.task.evaluate(self.network(), source.as_ref(), part, reading)
    }

    /// Classifies image files after the model's own preprocessing, or for a model of a table or of texts predicts each
    /// row of these files. Each prediction has at most `top` classes.
    pub fn predict(&self, inputs: &[impl AsRef<Path>], top: usize) -> Result<Vec<Prediction>> {
        let mut predictions = Vec::new();
        let keep = |prediction| {
            predictions.push(prediction);
            Ok(())
        };
        self.predict_each(inputs, top, ReadOptions::new(), keep).map(|()| predictions)
    }

    /// As [`Pretrained::predict`], with a chosen encoding or columns, and handing over each prediction as it is made.
    pub fn predict_each(
        &self,
        inputs: &[impl AsRef<Path>],
        top: usize,
        reading: ReadOptions,
        mut take: impl FnMut(Prediction) -> Result<()>,
    ) -> Result<()> {
        let paths: Vec<&Path> = inputs.iter().map(AsRef::as_ref).collect();
        self.task.predict(self.network(), &paths, top, reading, &mut take)
    }
}

impl Deref for Pretrained {
    type Target = dyn Model;

    fn deref(&self) -> &dyn Model {
        self.network()
    }
}

impl Forward for Pretrained {
    /// Applies the network to inputs that are already preprocessed or encoded.
    fn forward(&self, input: &Tensor) -> Tensor {
        self.network.forward(input)
    }
}

impl std::fmt::Debug for Pretrained {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pretrained").field("network", &self.network).field("lora", &self.lora).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use tefra::RandomState;

    use super::*;
    use crate::{Gpt, GptConfig};

    #[test]
    fn measuring_drops_nothing_out_and_keeps_the_mode_however_that_was_set() {
        RandomState::new(1, 0).apply(|| {
            let (device, ids) = (Device::cpu().unwrap(), [0, 1, 2, 1, 0]);
            let gpt = Gpt::new(&GptConfig::new(3, 4, 1, 1, 8).dropout(0.5), &device);
            gpt.eval();
            let model = Pretrained::for_text(gpt, Tokenizer::characters("abc"));
            let logits = || model.forward(&Tensor::from_slice(&[0_i64, 1], [1, 2], &device)).to_vec::<f32>().unwrap();
            let (before, perplexity) = (logits(), model.perplexity(&ids).unwrap());
            assert_eq!(logits(), before);

            model.eval();
            model.network().train();
            assert_eq!(model.perplexity(&ids).unwrap(), perplexity);
            assert_ne!(logits(), before);
        });
    }
}
