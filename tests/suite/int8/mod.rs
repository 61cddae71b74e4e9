//! Integer matmuls and quantization.

mod dots;
mod layers;
mod models;
mod products;

use tefra::{DType, Tensor};
use tefra_tests::device;

/// The least and the greatest number of an integer dtype.
fn range(dtype: DType) -> [i128; 2] {
    let bits = 8 * dtype.size();
    if dtype.is_unsigned() { [0, (1 << bits) - 1] } else { [-1 << (bits - 1), (1 << (bits - 1)) - 1] }
}

fn wrapped(number: i128, dtype: DType) -> i128 {
    let [least, most] = range(dtype);
    number.wrapping_sub(least).rem_euclid(most - least + 1) + least
}

/// Seeded numbers from all over a dtype's range, of which every third is at one of its ends.
fn spread(count: usize, dtype: DType, seed: u64) -> Vec<i128> {
    let number = |at: usize| {
        let mixed = (at as u64 + 1 + (seed << 20)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let mixed = (mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9).rotate_left(24);
        if mixed.is_multiple_of(3) { range(dtype)[(mixed >> 9 & 1) as usize] } else { wrapped(mixed.into(), dtype) }
    };
    (0..count).map(number).collect()
}

fn upload(numbers: &[i128], dtype: DType, shape: &[usize]) -> Tensor {
    let bytes: Vec<_> = numbers.iter().flat_map(|number| number.to_le_bytes().into_iter().take(dtype.size())).collect();
    Tensor::from_bytes(&bytes, dtype, shape, &device())
}

fn numbers(tensor: &Tensor) -> Vec<i128> {
    let number = |bytes: &[u8]| bytes.iter().rev().fold(0, |number, &byte| number << 8 | i128::from(byte));
    tensor.to_bytes().unwrap().chunks(tensor.dtype().size()).map(|at| wrapped(number(at), tensor.dtype())).collect()
}

/// Runs some work once on each path that the device has. The device must be the test's own.
fn on_every_path(work: impl Fn(tefra::device::Int8Path)) {
    for path in device().int8_paths() {
        device().force_int8_path(Some(path)).unwrap();
        work(path);
    }
    device().force_int8_path(None).unwrap();
}

/// The root mean square of a difference, over that of what was expected.
fn relative_error(got: &Tensor, expected: &Tensor) -> f64 {
    assert_eq!(got.shape(), expected.shape());
    let [got, expected] = [got, expected].map(tefra_tests::floats);
    let squares =
        |of: fn(f32, f32) -> f32| got.iter().zip(&expected).map(|(&a, &b)| f64::from(of(a, b)).powi(2)).sum::<f64>();
    (squares(|a, b| a - b) / squares(|_, b| b)).sqrt()
}
