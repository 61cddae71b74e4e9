//! The step of each model among the workloads.

use tefra::Result;
use tefra::prelude::*;

use super::networks::{Bert, ConvNext, LstmModel};
use super::{Scale, Step, Workload};
use crate::checkpoint::WeightFormat;
use crate::families::{
    Cnn, Gpt, GptConfig, Inputs, Llama, LlamaConfig, Mlp, Model, Network, ResNet, ResNetConfig, Stem,
};
use crate::train::step::gradients;

/// Random batches that stay on the device, and are used in turn.
const BATCHES: usize = 8;
/// The lengths that ragged batches take in turn.
pub const LENGTHS: usize = 24;
/// The tokens of a prompt, and of the run that is decoded after it.
pub const DECODED: usize = 128;

/// Inputs and labels.
type Batch = (Tensor, Tensor);

fn images(shape: [usize; 4], classes: i64, device: &Device) -> Vec<Batch> {
    (0..BATCHES).map(|_| (Tensor::randn(shape, device), Tensor::randint(0, classes, shape[0], device))).collect()
}

fn texts(shape: [usize; 2], vocabulary: usize, device: &Device) -> Vec<Batch> {
    let tokens = |shape: &[usize]| Tensor::randint(0, vocabulary as i64, shape, device);
    (0..BATCHES).map(|_| (tokens(&shape), tokens(&[shape[0] * shape[1]]))).collect()
}

/// Texts in two classes, each of which fills at least half of its row, and is padded with zeros.
fn padded_texts([rows, length]: [usize; 2], vocabulary: usize, device: &Device) -> Batch {
    let lengths = Tensor::randint(length as i64 / 2, length as i64 + 1, [rows, 1], device);
    let ids = Tensor::randint(1, vocabulary as i64, [rows, length], device);
    (Tensor::arange(length, device).lt(lengths).where_cond(ids, 0), Tensor::randint(0, 2, rows, device))
}

fn llama(scale: Scale) -> (LlamaConfig, usize) {
    match scale {
        Scale::Full => (LlamaConfig::new(49_152, 2048, 32, 15, 960).kv_heads(5), 49_152),
        Scale::Small => (LlamaConfig::new(4096, 2048, 4, 3, 192).kv_heads(1), 4096),
    }
}

/// A model's step, and its number of parameters. Nothing is computed yet, but for a prompt.
pub fn step(workload: Workload, precision: DType, device: &Device) -> Result<(Step, usize)> {
    let sgd = optim::Sgd::new(0.01).momentum(0.9);
    let gpt = |config: GptConfig, rows| {
        let (model, optimizer) = (Gpt::new(&config, device), adamw().clip_norm(1.0));
        training(model, optimizer, precision, texts([rows, config.n_positions], config.vocab_size, device))
    };
    let imagenet = |scale: Scale| images(scale.pick([64, 3, 224, 224], [4, 3, 64, 64]), 1000, device);
    Ok(match workload {
        Workload::Mlp => {
            training(Mlp::new([1, 28, 28], 10, device), sgd, precision, images([64, 1, 28, 28], 10, device))
        }
        Workload::Cnn => {
            training(Cnn::new([3, 32, 32], 100, device), sgd, precision, images([64, 3, 32, 32], 100, device))
        }
        Workload::GptTiny => gpt(GptConfig::tiny(65), 12),
        Workload::ResNet18 => {
            let model = ResNet::new(&ResNetConfig::resnet18(10).stem(Stem::Small), device);
            training(model, sgd, precision, images([256, 3, 32, 32], 10, device))
        }
        Workload::GptChar => gpt(GptConfig::char(65), 64),
        Workload::Gpt2 => gpt(GptConfig::gpt2().vocabulary(50_304), 8),
        Workload::Bert(scale) | Workload::BertRagged(scale) => {
            let [vocabulary, layers, width, rows] = scale.pick([30_522, 12, 768, 32], [4096, 4, 256, 8]);
            let [fixed, shortest, longest] = scale.pick([128, 37, 181], [64, 19, 91]);
            let ragged =
                (0..LENGTHS).map(|number| shortest + 7 * number % LENGTHS * (longest - shortest) / (LENGTHS - 1));
            let lengths = if workload == Workload::Bert(scale) { vec![fixed; BATCHES] } else { ragged.collect() };
            let batches = lengths.into_iter().map(|length| padded_texts([rows, length], vocabulary, device)).collect();
            training(Bert::new(vocabulary, layers, width, device), adamw(), precision, batches)
        }
        Workload::Llama(scale) => {
            let ((config, vocabulary), shape) = (llama(scale), scale.pick([4, 2048], [2, 256]));
            training(Llama::new(&config, device), adamw(), precision, texts(shape, vocabulary, device))
        }
        Workload::ResNet50(scale) => {
            training(ResNet::new(&ResNetConfig::resnet50(1000), device), sgd, precision, imagenet(scale))
        }
        Workload::ConvNext(scale) => training(ConvNext::new(device), adamw(), precision, imagenet(scale)),
        Workload::Lstm(scale) => {
            let (vocabulary, width, shape) = scale.pick((10_000, 512, [64, 128]), (2000, 128, [16, 32]));
            training(LstmModel::new(vocabulary, width, device), adamw(), precision, texts(shape, vocabulary, device))
        }
        Workload::Decode(scale) => decoding(scale, precision, *device)?,
        Workload::Lora3b(scale) | Workload::Qlora3b(scale) => {
            let config = scale.pick(LlamaConfig::llama3_2_3b(), LlamaConfig::smollm2_135m());
            let format = if workload == Workload::Lora3b(scale) { WeightFormat::F32 } else { WeightFormat::Nf4 };
            adapting(&config, format, scale.pick([2, 4096], [2, 256]), precision, device)?
        }
        Workload::Qlora8b => adapting(&LlamaConfig::llama3_1_8b(), WeightFormat::Nf4, [2, 2048], precision, device)?,
        _ => unreachable!("{} is no model", workload.name()),
    })
}

fn adamw() -> optim::AdamW {
    optim::AdamW::new(3e-4).weight_decay(0.1)
}

fn training(
    model: impl Module + Forward + Send + 'static,
    optimizer: impl Optimizer + 'static,
    precision: DType,
    batches: Vec<Batch>,
) -> (Step, usize) {
    minimizing(model, optimizer, precision, batches, |model, (inputs, labels)| {
        model.forward(inputs).flatten(0, -2).cross_entropy(labels)
    })
}

fn minimizing<M: Module + Send + 'static>(
    mut model: M,
    mut optimizer: impl Optimizer + 'static,
    precision: DType,
    batches: Vec<Batch>,
    loss: fn(&M, &Batch) -> Tensor,
) -> (Step, usize) {
    let parameters = model.parameter_count();
    let step = move |number: usize| {
        let loss = autocast(precision, || loss(&model, &batches[number % batches.len()]));
        let gradients = gradients(&optimizer, &loss, precision);
        optimizer.step(&mut model, gradients)?;
        Ok(loss)
    };
    (Box::new(step), parameters)
}

/// The frozen weights are in the step's precision, and are packed if the format says so.
fn adapting(
    config: &LlamaConfig,
    format: WeightFormat,
    shape: [usize; 2],
    precision: DType,
    device: &Device,
) -> Result<(Step, usize)> {
    let mut model = Network::from(Llama::new(config, device));
    model.cast_to(precision)?;
    for (_, param) in model.named_parameters() {
        format.pack(&mut *model, param)?;
    }
    nn::Lora::new(8).except("lm_head").apply(&mut model)?;
    Ok(minimizing(model, adamw(), precision, texts(shape, config.sizes.vocab_size, device), |model, (ids, targets)| {
        model.cross_entropy(&model.hidden_states(Inputs::new(ids)), targets)
    }))
}

/// Each step uploads a token, and reads back the likeliest next one. Each run starts again from the prompt's cache.
fn decoding(scale: Scale, precision: DType, device: Device) -> Result<(Step, usize)> {
    let (config, vocabulary) = llama(scale);
    let model = Llama::new(&config, &device);
    model.cast_to(precision)?;
    let parameters = model.parameter_count();
    let likeliest = move |ids: &Tensor, cache: &mut _| {
        no_grad(|| model.forward_with(Inputs::new(ids).cache(cache)).i((0, -1)).argmax(0))
    };
    let mut prompt = Vec::new();
    let first = likeliest(&Tensor::randint(0, vocabulary as i64, [1, DECODED], &device), &mut prompt);
    // The dry device computes nothing, and so has nothing to read.
    let is_dry = device.report().device_type == tefra::device::DeviceType::Dry;
    let read = move |token: &Tensor| if is_dry { tefra::flush().map(|()| 0) } else { token.item::<i64>() };
    let first = read(&first)?;
    let (mut token, mut cache) = (first, Vec::new());
    let step = move |number: usize| {
        if number.is_multiple_of(DECODED) {
            (token, cache) = (first, prompt.clone());
        }
        let next = likeliest(&Tensor::from_slice(&[token], [1, 1], &device), &mut cache);
        token = read(&next)?;
        Ok(next)
    };
    Ok((Box::new(step), parameters))
}
