//! Seeded random programs around one half-precision GEMM, convolution or attention that is large enough for a GPU's
//! fastest kernels. They are too large for the interpreter, so the CPU back end stands in for it.
//!
//! Inputs are short numbers, whose products and sums are exact. So all devices agree on which side of a kink a value is.

use tefra::options::{Approximate, Attention, BatchNormOptions, Conv};
use tefra::{DType, Device, Grad, Tensor};

use super::Results;
use super::rng::Rng;
use crate::floats;

/// A program. Each run draws it anew from its seed, since nothing that is drawn depends on the device.
#[derive(Clone, Copy, Debug)]
pub struct HalfProgram(pub u64);

struct Run<'a> {
    rng: Rng,
    flushes: Option<Rng>,
    device: &'a Device,
    dtype: DType,
    inputs: Vec<Tensor>,
    listing: Vec<String>,
}

impl Run<'_> {
    /// Mostly a multiple of 8, as TMA needs.
    fn size(&mut self, least: usize, spread: usize) -> usize {
        (least + self.rng.below(spread)).next_multiple_of(self.rng.pick(&[1, 2, 8, 8, 16, 64]))
    }

    /// Multiples of `unit`, up to four of them. Now and then they lie transposed, or within a wider tensor.
    fn constant(&mut self, shape: &[usize], unit: f32) -> Tensor {
        let (mut stored, last) = (shape.to_vec(), shape.len() - 1);
        let (is_transposed, margin) = (last > 0 && self.rng.below(3) == 0, self.rng.pick(&[0, 0, 0, 0, 1, 2, 8]));
        if is_transposed {
            stored.swap(last - 1, last);
        }
        stored[last] += margin;
        let values: Vec<_> = (0..stored.iter().product()).map(|_| (self.rng.below(9) as f32 - 4.0) * unit).collect();
        let whole = Tensor::from_slice(&values, &stored[..], self.device).to_dtype(self.dtype);
        self.listing.push(format!("{shape:?} stored as {stored:?}"));
        tefra::flush().unwrap();
        let view = whole.narrow(last, margin, stored[last] - margin);
        if is_transposed { view.transpose(-1, -2) } else { view }
    }

    fn input(&mut self, shape: &[usize], unit: f32) -> Tensor {
        let input = self.constant(shape, unit).with_grad();
        self.inputs.push(input.clone());
        input
    }

    fn note(&mut self, operation: String) {
        self.listing.push(operation);
        if self.flushes.as_mut().is_some_and(|rng| rng.below(2) == 0) {
            tefra::flush().unwrap();
        }
    }

    fn gemm(&mut self) -> Operation {
        let [m, n, k] = match self.rng.below(5) {
            0 => [self.size(48, 100), self.size(48, 100), self.size(3700, 3000)],
            1 => [self.size(2048, 2100), self.size(64, 900), self.size(64, 30)],
            _ => [self.size(204, 300), self.size(204, 300), self.size(204, 300)],
        };
        if self.rng.below(4) == 0 {
            let other_batch = self.rng.pick(&[[2, 3], [1, 3], [2, 1]]);
            let [m, n, k] = [m, n, k].map(|size| size.min(264));
            let (a, b) =
                (self.input(&[2, 3, m, k], 0.25), self.input(&[other_batch[0], other_batch[1], k, n], 1.0 / 32.0));
            return ("matmul".into(), Box::new(move || a.matmul(&b)));
        }
        let (x, weight) = (self.input(&[m, k], 0.25), self.input(&[n, k], 1.0 / 32.0));
        let bias = (self.rng.below(2) == 0).then(|| self.input(&[n], 0.25));
        ("linear".into(), Box::new(move || x.linear(&weight, bias.as_ref())))
    }

    fn convolution(&mut self) -> Operation {
        let (groups, kernel, stride) = (self.rng.pick(&[1, 1, 2]), 1 + self.rng.below(3), self.rng.pick(&[1, 1, 2]));
        let (padding, dilation) = (self.rng.below(kernel), self.rng.pick(&[1, 1, 1, 2]));
        let [inputs, outputs] = [(); 2].map(|()| 8 * (6 + self.rng.below(11)));
        let [height, width] = [(); 2].map(|()| stride * (8 + self.rng.below(9)) + self.rng.below(2));
        let images = self.rng.pick(&[1, 1, 4]) * (3 + 24 / (kernel * kernel));
        let x = self.input(&[images, groups * inputs, height, width], 0.25);
        let weight = self.input(&[groups * outputs, inputs, kernel, kernel], 1.0 / 32.0);
        let options = Conv::new().stride(stride).padding(padding).dilation(dilation).groups(groups);
        (format!("conv2d {options:?}"), Box::new(move || x.conv2d_with(&weight, None, options.clone())))
    }

    fn attention(&mut self) -> Operation {
        let (group, width) = (self.rng.pick(&[1, 1, 2]), self.rng.pick(&[64, 64, 64, 128, 128, 256, 40, 80]));
        let [queries, keys] = [(); 2].map(|()| 32 + self.rng.below(270));
        let query = self.input(&[2, 2 * group, queries, width], 0.5);
        let [key, value] = [(); 2].map(|()| self.input(&[2, 2, keys, width], 0.25));
        let mut options = Attention::new().enable_gqa(group > 1).is_causal(self.rng.below(2) == 0);
        let choice = self.rng.below(7);
        options = match choice {
            0 => options.attn_mask(&self.constant(&[queries, keys], 1.0).gt(-3.0)),
            1 => options.attn_mask(&self.constant(&[2, 1, 1, keys], 0.5)),
            2 => options.dropout_p(0.25),
            3 => options.valid_keys(1 + self.rng.below(keys)),
            _ => options,
        };
        let name = format!("attention with option {choice}");
        (name, Box::new(move || query.scaled_dot_product_attention_with(&key, &value, options.clone())))
    }

    /// An operation that keeps values exact.
    fn exact(&mut self, shape: &[usize]) -> Epilogue {
        match self.rng.below(5) {
            0 => ("relu", Box::new(|x| x.relu())),
            1 => ("dropout", Box::new(|x| x.dropout(0.5))),
            2 => {
                let residual = self.input(shape, 0.25);
                ("residual", Box::new(move |x| x + residual))
            }
            3 => {
                let scale = self.input(&shape[shape.len() - 1..], 0.5);
                ("scale", Box::new(move |x| x * scale))
            }
            _ => ("transpose", Box::new(|x| (x.transpose(-1, -2) * 2.0).transpose(-1, -2))),
        }
    }

    fn smooth(&mut self, shape: &[usize]) -> Epilogue {
        let columns = shape[shape.len() - 1];
        match self.rng.below(9) {
            0 => ("gelu", Box::new(|x| x.gelu())),
            1 => ("gelu by tanh", Box::new(|x| x.gelu_with(Approximate::Tanh))),
            2 => ("silu", Box::new(|x| x.silu())),
            3 => ("sigmoid", Box::new(|x| x.sigmoid())),
            4 => ("tanh", Box::new(|x| x.tanh())),
            5 if columns >= 40 => {
                let [weight, bias] = [(); 2].map(|()| self.input(&[columns], 0.5));
                ("layer_norm", Box::new(move |x| x.layer_norm(columns, Some(&weight), Some(&bias), 0.1)))
            }
            6 if shape.len() == 4 => {
                let [weight, bias] = [(); 2].map(|()| self.input(&shape[1..2], 0.5));
                let options = BatchNormOptions::new().training(true).eps(0.1);
                ("batch_norm", Box::new(move |x| x.batch_norm(None, Some(&weight), Some(&bias), options)))
            }
            _ => ("to f32", Box::new(|x| x.to_dtype(DType::F32))),
        }
    }
}

type Operation = (String, Box<dyn Fn() -> Tensor>);
type Epilogue = (&'static str, Box<dyn FnOnce(Tensor) -> Tensor>);

impl HalfProgram {
    /// The output and each input's gradient, and the listing. `flushes` seeds the places after which to flush.
    pub fn run(self, device: &Device, flushes: Option<u64>) -> (Results, String) {
        let mut rng = Rng::new(self.0);
        let (dtype, flushes) = (rng.pick(&[DType::BF16, DType::BF16, DType::F16]), flushes.map(Rng::new));
        let mut run =
            Run { rng, flushes, device, dtype, inputs: Vec::new(), listing: vec![format!("{self:?} in {dtype}")] };
        let kind = run.rng.below(5);
        let (name, product) = match kind {
            0 => run.attention(),
            1 => run.convolution(),
            _ => run.gemm(),
        };
        // Making an input flushes. So all are made before the program, given the shape of a result that is never computed.
        let shape = product().shape().to_vec();
        let mut epilogues: Vec<_> = (0..run.rng.below(3) * usize::from(kind > 0)).map(|_| run.exact(&shape)).collect();
        epilogues.push(run.smooth(&shape));
        let weights = run.constant(&shape, 0.25);

        tefra::seed(self.0);
        let mut x = product();
        run.note(name);
        for (name, epilogue) in epilogues {
            x = epilogue(x);
            run.note(name.into());
        }
        let inputs: Vec<_> = run.inputs.iter().collect();
        let gradients = Grad::weighted(&x, &weights.to_dtype(x.dtype())).wrt_slice(&inputs);
        let wanted: Vec<_> = [x.detach()].into_iter().chain(gradients).collect();
        drop(x);
        tefra::flush().unwrap();
        (wanted.iter().map(floats).collect(), run.listing.join("\n  "))
    }

    /// The first element that is further from the reference than rounding in `bf16` explains.
    pub fn check(results: &Results, reference: &Results) -> Result<(), String> {
        const ROUNDING: f32 = 1.0 / 256.0;
        for (number, (got, wanted)) in results.iter().zip(reference).enumerate() {
            let largest = wanted.iter().fold(0.0, |largest: f32, want| largest.max(want.abs()));
            let is_near =
                |at: &usize| (got[*at] - wanted[*at]).abs() <= 2.0 * ROUNDING * (wanted[*at].abs() + largest) + 1e-6;
            if let Some(at) = (0..wanted.len()).find(|at| !is_near(at)) {
                return Err(format!("element {at} of result {number} is {}, not {}", got[at], wanted[at]));
            }
        }
        Ok(())
    }
}
