//! What the doctor computes. Sizes are ragged, to exercise the edges of tiles and subgroups.

use crate::options::{Attention, Conv};
use crate::prelude::*;
use crate::{Error, ErrorKind, Result};

/// A few hundred roundings of `f32`.
const F32_TOLERANCE: f64 = 5e-5;

pub struct Case {
    pub name: &'static str,
    pub tolerance: f64,
    /// Gives tensors of `f32` or `i64`.
    pub run: fn(&Device) -> Result<Vec<Tensor>>,
    pub exact: Option<fn() -> Vec<Vec<f64>>>,
}

const fn case(name: &'static str, tolerance: f64, run: fn(&Device) -> Result<Vec<Tensor>>) -> Case {
    Case { name, tolerance, run, exact: None }
}

pub static CASES: &[Case] = &[
    Case { exact: Some(exact_functions), ..case("elementary functions", 2e-6, functions) },
    Case { exact: Some(exact_sums), ..case("long sums", F32_TOLERANCE, sums) },
    Case { exact: Some(exact_matmul), ..case("product, f32", F32_TOLERANCE, |device| matmul(DType::F32, device)) },
    Case { exact: Some(exact_matmul), ..case("product, f16", 1e-3, |device| matmul(DType::F16, device)) },
    Case { exact: Some(exact_matmul), ..case("product, bf16", 8e-3, |device| matmul(DType::BF16, device)) },
    Case { exact: Some(exact_integer_matmul), ..case("product, i8", 0.0, integer_matmul) },
    case("NaN, infinity and rounding", 0.0, special_values),
    case("64-bit integers", 0.0, integers),
    case("random bits", 0.0, |device| Ok(vec![Tensor::rand(1001, device)])),
    case("sort and scan", 0.0, |device| {
        let x = test_tensor([3, 701], device);
        Ok(vec![x.argsort(1), x.cumsum(1)])
    }),
    case("linear layer and loss", F32_TOLERANCE, |device| {
        let labels = Tensor::from_slice(&Vec::from_iter((0..37_i64).map(|row| row % 11)), 37, device);
        let inputs = [test_tensor([37, 45], device), test_tensor([11, 45], device), test_tensor([11], device)];
        Ok(with_gradients(inputs, |[x, weight, bias]| x.linear(weight, Some(bias)).gelu().cross_entropy(&labels)))
    }),
    case("layer norm", F32_TOLERANCE, |device| {
        let inputs = [test_tensor([19, 257], device), test_tensor([257], device)];
        Ok(with_gradients(inputs, |[x, weight]| x.layer_norm(257, Some(weight), None, 1e-5)))
    }),
    case("convolution and pooling", F32_TOLERANCE, |device| {
        let inputs = [test_tensor([2, 5, 17, 13], device), test_tensor([9, 5, 3, 3], device)];
        let options = Conv::new().stride(2).padding(1);
        Ok(with_gradients(inputs, |[x, weight]| x.conv2d_with(weight, None, options).max_pool2d(2)))
    }),
    case("convolution, bf16", 8e-3, |device| {
        Ok(with_gradients([test_tensor([3, 64, 10, 9], device), test_tensor([72, 64, 3, 3], device)], |inputs| {
            let [x, weight] = inputs.each_ref().map(|input| input.to_dtype(DType::BF16));
            x.conv2d_with(&weight, None, Conv::new().padding(1)).to_dtype(DType::F32)
        }))
    }),
    case("attention, f32", F32_TOLERANCE, |device| Ok(attention(DType::F32, device))),
    case("attention, f16", 1e-2, |device| Ok(attention(DType::F16, device))),
    case("embedding", 0.0, |device| {
        let ids = Tensor::from_slice(&Vec::from_iter((0..300_i64).map(|at| at * at % 23)), 300, device);
        Ok(with_gradients([test_tensor([23, 9], device)], |[table]| ids.embedding(table)))
    }),
    case("optimizer step", F32_TOLERANCE, |device| {
        let mut weight = nn::Param::from_tensor(&test_tensor([1025], device));
        let gradients = (weight.value() + 3.0).square().sum(..).backward();
        optim::AdamW::new(0.1).clip_norm(1.0).step(&mut weight, gradients)?;
        Ok(vec![weight.value()])
    }),
    case("index out of range", 0.0, bad_index),
];

/// A multiple of 1/64 from -1 to 1, which every float type holds exactly. `salt` tells arrays apart.
fn test_value(index: usize, salt: usize) -> f64 {
    (((index + salt) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 57) as f64 / 64.0 - 1.0
}

fn test_tensor(shape: impl AsRef<[usize]>, device: &Device) -> Tensor {
    let (shape, count) = (shape.as_ref(), shape.as_ref().iter().product());
    Tensor::from_slice(&Vec::from_iter((0..count).map(|index| test_value(index, count) as f32)), shape, device)
}

/// A result, and then the gradient of a weighted sum of it for each input.
fn with_gradients<const N: usize>(inputs: [Tensor; N], function: impl FnOnce(&[Tensor; N]) -> Tensor) -> Vec<Tensor> {
    let inputs = inputs.map(|input| input.with_grad());
    let result = function(&inputs);
    let gradients = (&result * (test_tensor(result.shape(), &result.device()) + 0.25)).sum(..).backward();
    let gradient = |input| gradients.get(input).expect("each input has a part in the result").clone();
    [result.detach()].into_iter().chain(inputs.iter().map(gradient)).collect()
}

const POINTS: usize = 1003;

fn functions(device: &Device) -> Result<Vec<Tensor>> {
    let x = test_tensor([POINTS], device) * 8.0;
    let positive = x.abs() + 0.125;
    Ok(vec![x.exp(), x.tanh(), x.sin(), positive.log(), positive.sqrt(), &x / &positive])
}

fn exact_functions() -> Vec<Vec<f64>> {
    let functions: [fn(f64, f64) -> f64; 6] =
        [|x, _| x.exp(), |x, _| x.tanh(), |x, _| x.sin(), |_, p| p.ln(), |_, p| p.sqrt(), |x, p| x / p];
    let points = || (0..POINTS).map(|index| test_value(index, POINTS) * 8.0);
    functions.iter().map(|function| points().map(|x| function(x, x.abs() + 0.125)).collect()).collect()
}

const SUMMED: [usize; 2] = [7, 20_011];

fn sums(device: &Device) -> Result<Vec<Tensor>> {
    let squares = test_tensor(SUMMED, device).square();
    Ok(vec![squares.sum(1), squares.sum(0)])
}

fn exact_sums() -> Vec<Vec<f64>> {
    let [rows, columns] = SUMMED;
    let square = |row: usize, column: usize| test_value(row * columns + column, rows * columns).powi(2);
    vec![
        (0..rows).map(|row| (0..columns).map(|column| square(row, column)).sum()).collect(),
        (0..columns).map(|column| (0..rows).map(|row| square(row, column)).sum()).collect(),
    ]
}

/// M, K and N. They are ragged, and large enough for every kind of kernel.
const MATMUL: [usize; 3] = [259, 168, 200];

fn matmul(dtype: DType, device: &Device) -> Result<Vec<Tensor>> {
    let [rows, terms, columns] = MATMUL;
    let [left, right] = [[rows, terms], [terms, columns]].map(|shape| test_tensor(shape, device).to_dtype(dtype));
    Ok(vec![left.matmul(&right).to_dtype(DType::F32)])
}

fn exact_matmul() -> Vec<Vec<f64>> {
    let [rows, terms, columns] = MATMUL;
    let term = |at: usize, term: usize| {
        test_value(at / columns * terms + term, rows * terms)
            * test_value(term * columns + at % columns, terms * columns)
    };
    vec![(0..rows * columns).map(|at| (0..terms).map(|index| term(at, index)).sum()).collect()]
}

fn integer_matmul(device: &Device) -> Result<Vec<Tensor>> {
    let [rows, terms, columns] = MATMUL;
    let [left, right] =
        [[rows, terms], [terms, columns]].map(|shape| (test_tensor(shape, device) * 64.0).to_dtype(DType::I8));
    Ok(vec![left.matmul_int8(&right).to_dtype(DType::I64)])
}

fn exact_integer_matmul() -> Vec<Vec<f64>> {
    exact_matmul().iter().map(|sums| sums.iter().map(|sum| sum * 4096.0).collect()).collect()
}

fn special_values(device: &Device) -> Result<Vec<Tensor>> {
    let values = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 1.000_488_3, -1.003_906_3, 70_000.0, 0.0];
    let x = Tensor::from_slice(&values, values.len(), device);
    let through = |dtype| x.to_dtype(dtype).to_dtype(DType::F32);
    Ok(vec![x.relu(), x.amax(0), (&x * 1e3).tanh(), through(DType::F16), through(DType::BF16)])
}

fn integers(device: &Device) -> Result<Vec<Tensor>> {
    let x = Tensor::from_slice(&[-3_000_000_019_i64, -7, 0, 1, 4_294_967_297, 1 << 40], 6, device);
    Ok(vec![&x * 4099 + 1, x.remainder(1009), x.sum(0)])
}

fn attention(dtype: DType, device: &Device) -> Vec<Tensor> {
    let x = test_tensor([1, 2, 67, 64], device);
    let inputs = [x.clone(), x.roll(5, 2), x.roll(7, 3)];
    with_gradients(inputs, |inputs| {
        let [query, key, value] = inputs.each_ref().map(|input| input.to_dtype(dtype));
        query.scaled_dot_product_attention_with(&key, &value, Attention::new().is_causal(true)).to_dtype(DType::F32)
    })
}

fn bad_index(device: &Device) -> Result<Vec<Tensor>> {
    let table = test_tensor([10], device);
    let pick = |index: i64| table.index_select(0, &Tensor::from_slice(&[index], 1, device));
    match pick(10).to_vec::<f32>() {
        Err(error) if error.kind() == ErrorKind::Fault => Ok(vec![pick(9)]),
        Err(error) => Err(error),
        Ok(got) => Err(Error::new(ErrorKind::Internal, format_args!("element 10 of ten gave {got:?}, and no error"))),
    }
}
