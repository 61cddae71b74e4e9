//! A model with all that it needs to be used: its labels, its vocabulary, and what is done to its inputs.

mod baseline;
mod evaluate;
mod files;
mod folder;
mod generate;
mod generation_config;
mod language;
mod names;
mod native;
mod network;
mod predict;
mod quantize;
mod quantized;
mod settings;
mod tokenizer;
mod vision;

use std::collections::BTreeMap;

use serde_json::{Map, Value};
use tefra::prelude::*;
use tefra::{Error, Result};
use tefra_datasets::{Preprocessing, TableEncoding, Tokenizer};

pub use baseline::{Baseline, ClassScore};
pub use evaluate::{Evaluation, Part, Score};
pub(crate) use files::read_settings;
pub use generate::{Generation, Token};
pub use network::Network;
pub use predict::{Guess, Prediction};
pub use quantize::{QuantizeOptions, QuantizeReport, QuantizedLayer};

use self::language::Boundaries;
use self::names::Layout;
use crate::Lora;
use crate::decoder::Decoder;
use crate::training::invalid;

/// What a model takes, and what its outputs mean.
#[derive(Clone, Debug)]
enum Inputs {
    /// With a label for each class.
    Images(Preprocessing, Vec<String>),
    Text(Tokenizer, Boundaries),
    Table(TableEncoding),
}

/// A [`Network`] with its labels, vocabulary and preprocessing: what a model's folder holds. It is a module, with the
/// network's parameters under the same paths, so an optimizer trains it as it is.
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
    network: Network,
    #[module(skip)]
    inputs: Inputs,
    #[module(skip)]
    lora: Option<Lora>,
    #[module(skip)]
    is_quantized: bool,
    /// Whether its run was of format 1, which held images out by their position.
    #[module(skip)]
    pub(crate) holds_out_by_position: bool,
    #[module(skip)]
    layout: Layout,
    #[module(skip)]
    kept_settings: Map<String, Value>,
    #[module(skip)]
    kept_files: BTreeMap<&'static str, Vec<u8>>,
}

impl Pretrained {
    fn new(network: Network, inputs: Inputs, layout: Layout) -> Self {
        let (kept_settings, kept_files) = Default::default();
        Self {
            network,
            inputs,
            lora: None,
            is_quantized: false,
            holds_out_by_position: false,
            layout,
            kept_settings,
            kept_files,
        }
    }

    /// A classifier of images, with a label for each class.
    ///
    /// # Panics
    /// If the network is a language model, or has another number of classes.
    #[track_caller]
    pub fn for_images(network: impl Into<Network>, preprocessing: Preprocessing, labels: Vec<String>) -> Self {
        let network = network.into();
        assert!(network.decoder().is_none(), "for_images: expected a classifier, but got a language model");
        let (classes, named) = (network.outputs(), labels.len());
        assert!(classes == named, "for_images: the network has {classes} classes, but there are {named} labels");
        Self::new(network, Inputs::Images(preprocessing, labels), Layout::Tefra)
    }

    /// A language model. Its texts end with the tokenizer's `<|endoftext|>`, `</s>` or the like, if that has one.
    ///
    /// # Panics
    /// If the network is not one, or has fewer tokens than the tokenizer.
    #[track_caller]
    pub fn for_text(network: impl Into<Network>, tokenizer: Tokenizer) -> Self {
        let network = network.into();
        let layout = match network {
            Network::Gpt(_) => Layout::TransformersGpt2,
            Network::Llama(_) => Layout::TransformersLlama,
            _ => panic!("for_text: expected a language model, but got a classifier"),
        };
        let (known, needed) = (network.outputs(), tokenizer.len());
        assert!(known >= needed, "for_text: the network has {known} tokens, but the tokenizer has {needed}");
        let (boundaries, tokenizer_config) = Boundaries::of_new(&tokenizer);
        let kept_files = BTreeMap::from([(language::TOKENIZER_CONFIG, tokenizer_config)]);
        Self { kept_files, ..Self::new(network, Inputs::Text(tokenizer, boundaries), layout) }
    }

    /// A model of one column of a table.
    ///
    /// # Panics
    /// If the network is not an [`Mlp`](crate::Mlp) with the encoding's number of outputs.
    #[track_caller]
    pub fn for_table(network: impl Into<Network>, encoding: TableEncoding) -> Self {
        let (network, outputs) = (network.into(), encoding.outputs());
        let fits = matches!(network, Network::Mlp(_)) && network.outputs() == outputs;
        assert!(fits, "for_table: expected an Mlp with {outputs} outputs");
        Self::new(network, Inputs::Table(encoding), Layout::Tefra)
    }

    /// The layers.
    pub fn network(&self) -> &Network {
        &self.network
    }

    /// The device that holds the weights.
    pub fn device(&self) -> Device {
        self.network.head().weight().device()
    }

    /// The name of each class; none for a model of text or of numbers.
    pub fn class_names(&self) -> &[String] {
        match &self.inputs {
            Inputs::Images(_, labels) => labels,
            Inputs::Table(encoding) => encoding.class_names().unwrap_or_default(),
            Inputs::Text(..) => &[],
        }
    }

    /// For a model of images, what must be done to them.
    pub fn preprocessing(&self) -> Option<&Preprocessing> {
        if let Inputs::Images(preprocessing, _) = &self.inputs { Some(preprocessing) } else { None }
    }

    /// For a language model, its vocabulary.
    pub fn tokenizer(&self) -> Option<&Tokenizer> {
        if let Inputs::Text(tokenizer, _) = &self.inputs { Some(tokenizer) } else { None }
    }

    /// For a model of a table, how a row becomes numbers.
    pub fn encoding(&self) -> Option<&TableEncoding> {
        if let Inputs::Table(encoding) = &self.inputs { Some(encoding) } else { None }
    }

    /// For a language model, the most tokens that it sees at once.
    pub fn context(&self) -> Option<usize> {
        self.network.decoder().map(Decoder::context)
    }

    /// Makes a model of images tell these classes apart. Unless they are its own, in the same order, it gets a new last
    /// layer with random weights.
    pub fn set_classes(&mut self, labels: Vec<String>) -> Result<()> {
        let Inputs::Images(_, present) = &mut self.inputs else { return Err(self.unsuited("a new head", "images")) };
        if labels.is_empty() {
            return Err(invalid("a classifier needs at least one class"));
        }
        if *present != labels {
            self.network.replace_head(labels.len());
            *present = labels;
        }
        Ok(())
    }

    /// Freezes a language model, and gives each linear layer in its blocks an adapter to train. The outputs stay the
    /// same until the adapters are trained.
    pub fn add_lora(&mut self, lora: &Lora) -> Result<()> {
        if self.lora.is_some() {
            let advice = match self.is_quantized {
                true => "they cannot be merged into integers, so train them on without adding more",
                false => "save it and open it to merge them",
            };
            return Err(invalid(format!("the model has adapters already; {advice}")));
        }
        let Some(decoder) = self.network.decoder_mut() else { return Err(self.unsuited("LoRA", "text")) };
        lora.adapt(decoder)?;
        self.lora = Some(lora.clone());
        Ok(())
    }

    /// The parts of a language model, or the error for a task that needs one.
    fn language(&self, task: &str) -> Result<(&(dyn Decoder + Sync), &Tokenizer, &Boundaries)> {
        match (self.network.decoder(), &self.inputs) {
            (Some(decoder), Inputs::Text(tokenizer, boundaries)) => Ok((decoder, tokenizer, boundaries)),
            _ => Err(self.unsuited(task, "text")),
        }
    }

    fn unsuited(&self, task: &str, needed: &str) -> Error {
        let present = match self.inputs {
            Inputs::Images(..) => "images",
            Inputs::Text(..) => "text",
            Inputs::Table(_) => "a table",
        };
        invalid(format_args!("{task} needs a model of {needed}, but this is a model of {present}"))
    }

    /// Runs some work in eval mode and with no gradients, and leaves the mode as it was.
    fn inferring<T>(&self, work: impl FnOnce() -> T) -> T {
        if !self.network.is_training() {
            return no_grad(work);
        }
        self.eval();
        let result = no_grad(work);
        self.train();
        result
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
