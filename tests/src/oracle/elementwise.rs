//! Operations on single elements, each as a script writes it and in the interpreter's arithmetic.

use tefra::options::Rounding;
use tefra::{DType, Tensor, bf16, f16};
use tefra_tensor::internal::commit;

use super::array::Array;
use super::draw::{Draw, Precision};

pub type Pairwise = (&'static str, Precision, fn(&Tensor, &Tensor) -> Tensor, fn(f64, f64) -> f64);

impl Draw<'_> {
    pub fn unary(&mut self, x: usize) {
        use Precision::{Exact, Periodic, Rounded};
        type Row = (&'static str, Precision, fn(&Tensor) -> Tensor, fn(f64) -> f64);
        let (name, precision, tensor, reference) = self.rng.pick::<Row>(&[
            ("neg", Exact, |x| -x, |x| -x),
            ("abs", Exact, |x| x.abs(), f64::abs),
            ("relu", Exact, |x| x.relu(), |x| x.max(0.0)),
            ("exp", Rounded, |x| x.exp(), f64::exp),
            ("expm1", Rounded, |x| x.expm1(), f64::exp_m1),
            ("log", Rounded, |x| (x.square() + 0.5).log(), |x| (x * x + 0.5).ln()),
            ("log1p", Rounded, |x| x.square().log1p(), |x| (x * x).ln_1p()),
            ("sqrt", Rounded, |x| (x.square() + 0.25).sqrt(), |x| (x * x + 0.25).sqrt()),
            ("sin", Periodic, |x| x.sin(), f64::sin),
            ("cos", Periodic, |x| x.cos(), f64::cos),
            ("tan", Rounded, |x| x.tanh().tan(), |x| x.tanh().tan()),
            ("tanh", Rounded, |x| x.tanh(), f64::tanh),
            ("erf", Rounded, |x| x.erf(), libm::erf),
            ("affine", Rounded, |x| 0.75 * x + 0.125, |x| 0.75 * x + 0.125),
            ("checkpoint", Periodic, |x| x.checkpoint(|x| x.sin().square()), |x| x.sin().powi(2)),
        ]);
        self.add(name, &[x], precision, move |x| tensor(&x[0]), move |x| x[0].map(reference));
    }

    pub fn pairwise(&mut self, x: usize, shape: Vec<usize>, (name, precision, tensor, reference): Pairwise) {
        let other = self.stretching_partner(&shape);
        let operands = self.rng.shuffled(vec![x, other]);
        let reference = move |x: &[Array]| Array::from_fn(&shape, |index| reference(x[0].at(index), x[1].at(index)));
        self.add(name, &operands, precision, move |x| tensor(&x[0], &x[1]), reference);
    }

    pub fn binary(&mut self, x: usize, shape: Vec<usize>) {
        use Precision::{Exact, Rounded};
        let row = self.rng.pick::<Pairwise>(&[
            ("add", Rounded, |a, b| a + b, |a, b| a + b),
            ("sub", Rounded, |a, b| a - b, |a, b| a - b),
            ("mul", Rounded, |a, b| a * b, |a, b| a * b),
            ("div", Rounded, |a, b| a / (b.square() + 1.0), |a, b| a / (b * b + 1.0)),
            ("pow", Rounded, |a, b| (a.square() + 0.5).pow(b.tanh()), |a, b| (a * a + 0.5).powf(b.tanh())),
            ("atan2", Rounded, |a, b| a.atan2(b.square() + 0.5), |a, b| a.atan2(b * b + 0.5)),
            ("maximum", Exact, |a, b| a.maximum(b), f64::max),
            ("minimum", Exact, |a, b| a.minimum(b), f64::min),
            ("where", Exact, |a, b| a.gt(b).where_cond(a, b), f64::max),
        ]);
        self.pairwise(x, shape, row);
    }

    pub fn jump(&mut self, x: usize, shape: Vec<usize>) {
        use Precision::Jumps;
        fn whole(x: &Tensor) -> Tensor {
            (x * 8.0).to_dtype(DType::I64)
        }
        let row = self.rng.pick::<Pairwise>(&[
            ("floor and ceil", Jumps, |a, b| a.floor() + b.ceil(), |a, b| a.floor() + b.ceil()),
            ("round and trunc", Jumps, |a, b| a.round() - b.trunc(), |a, b| a.round_ties_even() - b.trunc()),
            ("fmod", Jumps, |a, b| a.fmod(b.abs().maximum(0.25)), |a, b| a % b.abs().max(0.25)),
            ("lt or eq", Jumps, |a, b| a.lt(b).logical_or(a.eq(b)), |a, b| (a <= b).into()),
            ("commit", Jumps, |a, b| commit(&a.maximum(b), &a.minimum(b)).unwrap(), f64::max),
            ("le and ne", Jumps, |a, b| a.le(b).logical_and(a.ne(b)), |a, b| (a < b).into()),
            (
                "integer div",
                Jumps,
                |a, b| whole(a).div_with(whole(b).abs() + 1, Rounding::Trunc),
                |a, b| ((a * 8.0).trunc() / ((b * 8.0).trunc().abs() + 1.0)).trunc(),
            ),
            (
                "i8 mul",
                Jumps,
                |a, b| whole(a).to_dtype(DType::I8) * whole(b).to_dtype(DType::I8),
                |a, b| (((a * 8.0) as i64 * (b * 8.0) as i64) as i8).into(),
            ),
            (
                "f16 mul",
                Jumps,
                |a, b| a.to_dtype(DType::F16) * b.to_dtype(DType::F16),
                |a, b| (f16::from_f32(a as f32) * f16::from_f32(b as f32)).into(),
            ),
            (
                "bf16 add",
                Jumps,
                |a, b| a.to_dtype(DType::BF16) + b.to_dtype(DType::BF16),
                |a, b| (bf16::from_f32(a as f32) + bf16::from_f32(b as f32)).into(),
            ),
        ]);
        self.pairwise(x, shape, row);
    }
}
