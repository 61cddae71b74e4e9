//! Matmuls of half operands, which run on tensor cores where the device has them.

use tefra::decisions::Topic;
use tefra::options::Conv;
use tefra::prelude::*;
use tefra_tests::{alone, device, floats};

/// Whole numbers from -2 to 2, whose sums here are exact in every dtype and order.
fn whole(shape: &[usize], seed: usize) -> Tensor {
    let values: Vec<_> =
        (0..shape.iter().product()).map(|i: usize| ((i * i + seed * i) % 101 % 5) as f32 - 2.0).collect();
    tefra_tests::tensor(&values, shape)
}

/// The result and both gradients, as they come out in a dtype.
fn with_gradients(
    operands: [&Tensor; 2],
    dtype: DType,
    function: impl Fn(&Tensor, &Tensor) -> Tensor,
) -> Vec<Vec<f32>> {
    let [a, b] = operands.map(|operand| operand.to_dtype(dtype).with_grad());
    let result = function(&a, &b);
    let weights = whole(result.shape(), 3).to_dtype(dtype);
    let gradients = (&result * weights).sum(..).backward();
    [&result, gradients.get(&a).unwrap(), gradients.get(&b).unwrap()].map(floats).into()
}

#[test]
fn half_matmuls_and_their_gradients_match_those_of_f32() {
    let (a, b) = (whole(&[2, 8, 12], 1), whole(&[8, 12], 2));
    let linear = |a: &Tensor, b: &Tensor| (a.matmul(&b.t()) + 1.0).relu();
    let (x, w) = (whole(&[1, 8, 5, 6], 1), whole(&[8, 8, 3, 3], 2));
    let strided = |x: &Tensor, w: &Tensor| x.conv2d_with(w, None, Conv::new().stride(2).padding(1));
    for dtype in [DType::F16, DType::BF16] {
        assert_eq!(with_gradients([&a, &b], dtype, linear), with_gradients([&a, &b], DType::F32, linear), "{dtype}");
        assert_eq!(with_gradients([&x, &w], dtype, strided), with_gradients([&x, &w], DType::F32, strided), "{dtype}");
    }
}

/// Whether the log says that tensor cores were chosen for a matmul of these rows.
fn chosen(dtype: DType, rows: usize) -> bool {
    let log = device().decisions();
    log.set_capacity(0);
    log.set_capacity(4);
    floats(&whole(&[rows, 8], 1).to_dtype(dtype).matmul(&whole(&[8, 8], 2).to_dtype(dtype)));
    log.decisions().iter().any(|decision| decision.topic == Topic::Kernel && decision.chosen.contains("tensor cores"))
}

#[test]
fn tensor_cores_are_a_logged_choice_for_the_dtypes_that_the_device_lists() {
    alone(&[], || {
        for dtype in [DType::F32, DType::F16, DType::BF16] {
            let listed = device().report().matrices.iter().any(|shape| shape.operands == dtype);
            assert_eq!((chosen(dtype, 8), chosen(dtype, 1)), (listed, false), "{dtype}");
        }
    });
}

#[test]
fn a_variable_turns_tensor_cores_off() {
    alone(&[("TEFRA_TENSOR_CORES", "0")], || assert!(device().report().matrices.is_empty() && !chosen(DType::F16, 8)));
}

#[test]
fn attention_does_not_round_its_weights_toward_zero() {
    // Whatever the weights are, they add up to 1. Rounded down, they would give the number just below it.
    let keys: Vec<_> = (0..256 * 8).map(|i| (i as f32).sin() / 2.0).collect();
    let (queries, keys) = (whole(&[8, 8], 1), tefra_tests::tensor(&keys, [256, 8]));
    for dtype in [DType::F16, DType::BF16] {
        let [queries, keys, ones] = [&queries, &keys, &keys.ones_like()].map(|operand| operand.to_dtype(dtype));
        assert_eq!(floats(&queries.scaled_dot_product_attention(&keys, &ones)), [1.0; 64], "{dtype}");
    }
}
