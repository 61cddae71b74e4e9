//! The benchmark workloads, and how a step is timed. `tests/peers/torch_step.py` does the same work in PyTorch.

mod matrices;

use std::fmt;
use std::time::{Duration, Instant};

use tefra::machine::{self, Fit, Machine};
use tefra::prelude::*;
use tefra::{Error, ErrorKind, Result};

use crate::families::{Cnn, Gpt, GptConfig, Mlp, ResNet, ResNetConfig, Stem};
use crate::train::fit::{REHEARSED_STEPS, limiting_machine};
use crate::train::training::{check_precision, gradients};

/// Random batches that stay on the device, and are used in turn.
const BATCHES: usize = 8;
/// The steps of a warm-up window, and the fewest of a timed one.
const MIN_STEPS: usize = 5;
const WINDOWS: usize = 5;

/// Something to time. A model's step is forward, backward, and an update: for images by SGD with momentum,
/// and for text by AdamW after clipping the gradients to a norm of 1.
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
    /// Every workload, with matrices of this many rows.
    pub fn all(size: usize) -> Vec<Self> {
        let models = [Self::Mlp, Self::Cnn, Self::GptTiny, Self::ResNet18, Self::GptChar, Self::Gpt2];
        let on_matrices = [Self::Matmul, Self::Copy, Self::Chain, Self::LayerNorm, Self::Softmax, Self::AdamW];
        [models, on_matrices.map(|workload| workload(size))].concat()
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
            Self::Matmul(_) => "matmul",
            Self::Copy(_) => "copy",
            Self::Chain(_) => "chain",
            Self::LayerNorm(_) => "layer-norm",
            Self::Softmax(_) => "softmax",
            Self::AdamW(_) => "adamw",
        }
    }

    /// The precision in which it is usually timed: `bf16` for the three large models, and otherwise `f32`.
    pub fn precision(&self) -> DType {
        if matches!(self, Self::ResNet18 | Self::GptChar | Self::Gpt2) { DType::BF16 } else { DType::F32 }
    }

    /// What a machine file predicts for it, in a precision. Nothing is computed.
    pub fn fit(self, precision: DType, machine: &Machine) -> Result<Fit> {
        machine::rehearse(machine, |device| {
            Bench::in_precision(self, precision, device)?.run(REHEARSED_STEPS - 1).map(drop)
        })
    }

    /// The step, and the number of parameters. Nothing is computed yet.
    fn prepare(self, precision: DType, device: &Device) -> Result<(Step, usize)> {
        Ok(match self {
            Self::Mlp => image_step(Mlp::new([1, 28, 28], 10, device), [64, 1, 28, 28], 10, precision, device),
            Self::Cnn => image_step(Cnn::new([3, 32, 32], 100, device), [64, 3, 32, 32], 100, precision, device),
            Self::GptTiny => text_step(&GptConfig::tiny(65), 12, precision, device),
            Self::ResNet18 => {
                let model = ResNet::new(&ResNetConfig::resnet18(10).stem(Stem::Small), device);
                image_step(model, [256, 3, 32, 32], 10, precision, device)
            }
            Self::GptChar => text_step(&GptConfig::char(65), 64, precision, device),
            Self::Gpt2 => text_step(&GptConfig::gpt2().vocabulary(50_304), 8, precision, device),
            Self::Matmul(size)
            | Self::Copy(size)
            | Self::Chain(size)
            | Self::LayerNorm(size)
            | Self::Softmax(size)
            | Self::AdamW(size) => (matrices::step(self, size, precision, device)?, 0),
        })
    }
}

/// Starts a step, given its number, and returns its result.
type Step = Box<dyn FnMut(usize) -> Result<Tensor> + Send>;

/// A workload that is ready to run on a device.
///
/// ```no_run
/// use tefra_models::{Bench, Workload};
///
/// let measurement = Bench::new(Workload::Cnn, &tefra::Device::best()?)?.measure()?;
/// println!("{:?} a step", measurement.step);
/// # Ok::<(), tefra::Error>(())
/// ```
pub struct Bench {
    workload: Workload,
    precision: DType,
    device: Device,
    step: Step,
    parameters: usize,
    first_step: Duration,
    window: Duration,
}

/// What [`Bench::measure`] found. Counts are those of the timed windows, which follow the warm-up.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Measurement {
    /// The time of a step: the median over five windows, each closed by waiting for the device.
    pub step: Duration,
    /// The time to make the model and its data, and to finish the first step.
    pub first_step: Duration,
    /// The most memory that the device's tensors and scratch held since the workload was made.
    pub peak_bytes: u64,
    /// The steps that were timed.
    pub steps: usize,
    /// Kernels run per step.
    pub dispatches: f64,
    /// Submissions per step.
    pub submissions: f64,
    /// Plans built, in all.
    pub plans_built: u64,
    /// Pipelines built, in all.
    pub pipelines_built: u64,
    /// For a matmul, 10^12 floating-point operations per second.
    pub tflops: Option<f64>,
    /// For the other operations on matrices, 10^9 bytes per second, counting each operand and each result once.
    pub gb_per_s: Option<f64>,
}

impl Bench {
    /// Seeds this thread's generator with 0, makes the model and its data, and runs the first step, in
    /// [`Workload::precision`].
    pub fn new(workload: Workload, device: &Device) -> Result<Self> {
        Self::in_precision(workload, workload.precision(), device)
    }

    /// As [`Bench::new`], in `f32`, `bf16` or `f16`. A model runs under [`autocast`]; matrices have the dtype.
    pub fn in_precision(workload: Workload, precision: DType, device: &Device) -> Result<Self> {
        check_precision(precision)?;
        limiting_machine(device).map_or(Ok(()), |machine| workload.fit(precision, &machine)?.require())?;
        tefra::seed(0);
        device.reset_peak_bytes();
        let start = Instant::now();
        let (step, parameters) = workload.prepare(precision, device)?;
        // Making the data must not become part of the first step's plan.
        device.synchronize()?;
        let window = Duration::from_millis(500);
        let mut bench =
            Self { workload, precision, device: *device, step, parameters, first_step: Duration::ZERO, window };
        bench.run(1)?;
        Ok(Self { first_step: start.elapsed(), ..bench })
    }

    /// About how long each timed window lasts, though it has at least five steps. The default is half a second.
    #[must_use]
    pub fn window(self, window: Duration) -> Self {
        Self { window, ..self }
    }

    /// The number of the model's parameters; 0 for an operation on matrices.
    pub fn parameter_count(&self) -> usize {
        self.parameters
    }

    /// Runs some steps, waits for the device, and returns the time that it all took.
    pub fn run(&mut self, steps: usize) -> Result<Duration> {
        let start = Instant::now();
        for number in 0..steps {
            let _ = (self.step)(number)?;
        }
        self.device.synchronize().map(|()| start.elapsed())
    }

    /// Warms up, and times the workload. It fails if the result is then not finite.
    pub fn measure(&mut self) -> Result<Measurement> {
        self.run(MIN_STEPS)?;
        // A GPU's clock can fall to a fifth while kernels compile, and is slow to recover.
        let mut warm = Duration::ZERO;
        while warm < 2 * self.window {
            warm += self.run(MIN_STEPS)?;
        }
        let estimate = self.run(MIN_STEPS)?.div_f64(MIN_STEPS as f64).max(Duration::from_nanos(1));
        let per_window = MIN_STEPS.max(self.window.div_duration_f64(estimate) as usize);

        let before = self.device.counters();
        let mut windows = (0..WINDOWS).map(|_| self.run(per_window)).collect::<Result<Vec<_>>>()?;
        let after = self.device.counters();
        self.check_result()?;

        windows.sort_unstable();
        let step_seconds = windows[WINDOWS / 2].as_secs_f64() / per_window as f64;
        let steps = WINDOWS * per_window;
        Ok(Measurement {
            step: Duration::from_secs_f64(step_seconds),
            first_step: self.first_step,
            peak_bytes: after.peak_bytes,
            steps,
            dispatches: (after.dispatches - before.dispatches) as f64 / steps as f64,
            submissions: (after.submissions - before.submissions) as f64 / steps as f64,
            plans_built: after.plans_built - before.plans_built,
            pipelines_built: after.pipelines_built - before.pipelines_built,
            tflops: match self.workload {
                Workload::Matmul(size) => Some(2.0 * (size as f64).powi(3) / step_seconds / 1e12),
                _ => None,
            },
            gb_per_s: self.workload.least_bytes(self.precision).map(|bytes| bytes as f64 / step_seconds / 1e9),
        })
    }

    fn check_result(&mut self) -> Result<()> {
        let result = (self.step)(0)?.to_dtype(DType::F32).to_vec::<f32>()?;
        result.iter().find(|value| !value.is_finite()).map_or(Ok(()), |value| {
            let message =
                format!("{} computed {value} on {}, so its time means nothing", self.workload.name(), self.device);
            Err(Error::new(ErrorKind::Internal, message))
        })
    }
}

fn image_step(
    model: impl Module + Forward + Send + 'static,
    shape: [usize; 4],
    classes: i64,
    precision: DType,
    device: &Device,
) -> (Step, usize) {
    let batch = || (Tensor::randn(shape, device), Tensor::randint(0, classes, shape[0], device));
    training_step(model, optim::Sgd::new(0.01).momentum(0.9), precision, batch)
}

fn text_step(config: &GptConfig, sequences: usize, precision: DType, device: &Device) -> (Step, usize) {
    let (vocabulary, context) = (config.vocab_size as i64, config.n_positions);
    let batch = || {
        let ids = Tensor::randint(0, vocabulary, [sequences, context], device);
        (ids, Tensor::randint(0, vocabulary, sequences * context, device))
    };
    training_step(Gpt::new(config, device), optim::AdamW::new(3e-4).weight_decay(0.1).clip_norm(1.0), precision, batch)
}

fn training_step(
    mut model: impl Module + Forward + Send + 'static,
    mut optimizer: impl Optimizer + 'static,
    precision: DType,
    batch: impl Fn() -> (Tensor, Tensor),
) -> (Step, usize) {
    let parameters = model.parameter_count();
    let batches: [_; BATCHES] = std::array::from_fn(|_| batch());
    let step = move |number: usize| {
        let (inputs, labels) = &batches[number % BATCHES];
        let loss = autocast(precision, || model.forward(inputs).flatten(0, -2).cross_entropy(labels));
        let gradients = gradients(&optimizer, &loss, precision);
        optimizer.step(&mut model, gradients)?;
        Ok(loss)
    };
    (Box::new(step), parameters)
}

impl fmt::Debug for Bench {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bench").field("workload", &self.workload).field("device", &self.device).finish_non_exhaustive()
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
        ];
        for (workload, count) in counts {
            assert_eq!(workload.prepare(DType::F32, &Device::cpu().unwrap()).unwrap().1, count, "{workload:?}");
        }
    }
}
