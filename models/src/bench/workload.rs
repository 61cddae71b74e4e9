//! What can be timed.

use tefra::machine::{self, Fit, Machine};
use tefra::{DType, Device, Result};

use super::{Bench, Step, matrices, steps};
#[cfg(doc)]
use crate::families::{Cnn, GptConfig, Llama, Mlp, ResNet};
use crate::train::fit::REHEARSED_STEPS;

/// The size of a published model among the workloads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scale {
    /// As published, for a GPU.
    Full,
    /// With smaller inputs, and for text a smaller model, to suit a CPU.
    Small,
}

impl Scale {
    pub(super) fn pick<T>(self, full: T, small: T) -> T {
        if self == Self::Full { full } else { small }
    }
}

/// Something to time. A model's step is forward, backward, and an update: by SGD with momentum for the MLP, the CNN
/// and the ResNets, and otherwise by AdamW. The GPTs' gradients are first clipped to a norm of 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Workload {
    /// An [`Mlp`] on 64 images of 1 x 28 x 28, in 10 classes.
    Mlp,
    /// A [`Cnn`] on 64 images of 3 x 32 x 32, in 100 classes.
    Cnn,
    /// [`GptConfig::tiny`] on 12 sequences of 64 tokens, of 65 kinds.
    GptTiny,
    /// A [`ResNet`]-18 with the small stem on 256 images of 3 x 32 x 32, in 10 classes.
    ResNet18,
    /// [`GptConfig::char`] on 64 sequences of 256 tokens, of 65 kinds.
    GptChar,
    /// [`GptConfig::gpt2`] on 8 sequences of 1,024 tokens, with the vocabulary padded to 50,304.
    Gpt2,
    /// BERT-base with two classes, dropout and a padding mask, on 32 sequences of 128 tokens.
    Bert(Scale),
    /// The same, cycling through 24 lengths from 37 to 181.
    BertRagged(Scale),
    /// A [`Llama`] in SmolLM2-360M's shape on 4 sequences of 2,048 tokens.
    Llama(Scale),
    /// A [`ResNet`]-50 on 64 images of 3 x 224 x 224, in 1,000 classes.
    ResNet50(Scale),
    /// ConvNeXt-T on the same.
    ConvNext(Scale),
    /// Two LSTM layers of 512 on 64 sequences of 128 tokens, of 10,000 kinds.
    Lstm(Scale),
    /// No training: one greedy token of that [`Llama`], read back, in a run of 128 after a prompt of 128.
    Decode(Scale),
    /// Adapters of rank 8 on every linear layer but the head of Llama 3.2 3B in `bf16`, on 2 sequences of 4,096 tokens. The
    /// small scale is SmolLM2-135M in `f32`, on 2 of 256.
    Lora3b(Scale),
    /// The same over NF4.
    Qlora3b(Scale),
    /// The same for Llama 3.1 8B, on 2 sequences of 2,048 tokens.
    Qlora8b,
    /// The matmul of two square matrices with this many rows.
    Matmul(usize),
    /// Reading one such matrix and writing it negated: as fast as memory goes.
    Copy(usize),
    /// Element-wise arithmetic on two, with a GELU.
    Chain(usize),
    /// A layer norm of each row of one.
    LayerNorm(usize),
    /// A softmax of each row of one.
    Softmax(usize),
    /// An AdamW step of one.
    AdamW(usize),
}

impl Workload {
    const PUBLISHED: [fn(Scale) -> Self; 9] = [
        Self::Bert,
        Self::BertRagged,
        Self::Llama,
        Self::ResNet50,
        Self::ConvNext,
        Self::Lstm,
        Self::Decode,
        Self::Lora3b,
        Self::Qlora3b,
    ];

    /// Every workload, at its full scale, and with matrices of this many rows.
    pub fn all(size: usize) -> Vec<Self> {
        let models = [Self::Mlp, Self::Cnn, Self::GptTiny, Self::ResNet18, Self::GptChar, Self::Gpt2];
        let on_matrices = [Self::Matmul, Self::Copy, Self::Chain, Self::LayerNorm, Self::Softmax, Self::AdamW];
        let published = Self::PUBLISHED.map(|workload| workload(Scale::Full));
        [&models[..], &published, &[Self::Qlora8b], &on_matrices.map(|workload| workload(size))].concat()
    }

    /// The same at its small scale, if it has one.
    pub fn small(self) -> Option<Self> {
        Self::PUBLISHED.map(|workload| workload(Scale::Small)).into_iter().find(|small| small.name() == self.name())
    }

    /// The steps after which its work repeats.
    pub(super) fn period(self) -> usize {
        match self {
            Self::BertRagged(_) => steps::LENGTHS,
            Self::Decode(_) => steps::DECODED,
            _ => 1,
        }
    }

    /// What the command line calls it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Mlp => "mlp",
            Self::Cnn => "cnn",
            Self::GptTiny => "gpt-tiny",
            Self::ResNet18 => "resnet18",
            Self::GptChar => "gpt-char",
            Self::Gpt2 => "gpt2",
            Self::Bert(_) => "bert",
            Self::BertRagged(_) => "bert-ragged",
            Self::Llama(_) => "llama",
            Self::ResNet50(_) => "resnet50",
            Self::ConvNext(_) => "convnext",
            Self::Lstm(_) => "lstm",
            Self::Decode(_) => "decode",
            Self::Lora3b(_) => "lora-3b",
            Self::Qlora3b(_) => "qlora-3b",
            Self::Qlora8b => "qlora-8b",
            Self::Matmul(_) => "matmul",
            Self::Copy(_) => "copy",
            Self::Chain(_) => "chain",
            Self::LayerNorm(_) => "layer-norm",
            Self::Softmax(_) => "softmax",
            Self::AdamW(_) => "adamw",
        }
    }

    /// The precision in which it is usually timed: `bf16` for the large models but the LSTM, and otherwise `f32`.
    pub fn precision(&self) -> DType {
        use Workload::*;
        match *self {
            ResNet18 | GptChar | Gpt2 | Qlora8b => DType::BF16,
            Bert(scale) | BertRagged(scale) | Llama(scale) | ResNet50(scale) | ConvNext(scale) | Decode(scale)
            | Lora3b(scale) | Qlora3b(scale) => scale.pick(DType::BF16, DType::F32),
            _ => DType::F32,
        }
    }

    /// What a machine file predicts for it, in a precision. Nothing is computed.
    pub fn fit(self, precision: DType, machine: &Machine) -> Result<Fit> {
        self.fit_within(precision, machine, None)
    }

    /// As [`Workload::fit`], under a [memory limit](Device::set_memory_limit).
    pub fn fit_within(self, precision: DType, machine: &Machine, limit: Option<usize>) -> Result<Fit> {
        machine::rehearse(machine, |device| {
            device.set_memory_limit(limit);
            Bench::in_precision(self, precision, device)?.run(self.period().max(REHEARSED_STEPS - 1)).map(drop)
        })
    }

    /// The step, and the number of parameters.
    pub(super) fn prepare(self, precision: DType, device: &Device) -> Result<(Step, usize)> {
        match self.size() {
            Some(size) => Ok((matrices::step(self, size, precision, device)?, 0)),
            None => steps::step(self, precision, device),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn workloads_have_as_many_parameters_as_in_pytorch() {
        let counts = [
            (Workload::Mlp, 101_770),
            (Workload::Cnn, 298_148),
            (Workload::GptTiny, 804_096),
            (Workload::ResNet18, 11_173_962),
            (Workload::GptChar, 10_745_088),
            (Workload::Gpt2, 124_475_904),
            (Workload::Bert(Scale::Full), 109_483_778),
            (Workload::Llama(Scale::Full), 361_821_120),
            (Workload::ResNet50(Scale::Full), 25_557_032),
            (Workload::ConvNext(Scale::Full), 28_589_128),
            (Workload::Lstm(Scale::Full), 14_452_496),
        ];
        for (workload, count) in counts {
            assert_eq!(workload.prepare(DType::F32, &Device::cpu().unwrap()).unwrap().1, count, "{workload:?}");
        }
    }
}
