//! Faults of numerics and fusion that users of other frameworks have met.

use tefra::options::{Approximate, Attention, BatchNormOptions, CrossEntropy, Rounding};
use tefra::prelude::*;
use tefra::{ErrorKind, bf16, f16};
use tefra_tests::{alone, assert_close, device, floats, tensor};

#[test]
fn a_transposed_matrix_reduces_along_its_own_last_axis() {
    let x = Tensor::new([[1.0, 2.0, 3.0, 4.0], [5.0, 8.0, 11.0, 14.0]], &device()).t();
    assert_close(&x.mean(-1), &[3.0, 5.0, 7.0, 9.0]);
    assert_close(&x.var_with(-1, 0.0), &[4.0, 9.0, 16.0, 25.0]);
}

#[test]
fn a_matrix_replaced_by_itself_plus_its_transpose_does_not_race() {
    for size in [2, 1024] {
        let counting: Vec<_> = (1..=size * size).map(|value| value as f32).collect();
        let mut x = tensor(&counting, [size, size]);
        x += x.t();
        let want = (0..size * size).map(|at| counting[at] + counting[at % size * size + at / size]);
        assert!(floats(&x).into_iter().eq(want));
    }
}

#[test]
fn equal_maxima_share_the_gradient_of_amax_but_not_of_max() {
    let x = tensor(&[5.0, 5.0, 1.0], 3).with_grad();
    assert_close(x.amax(..).backward().get(&x).unwrap(), &[0.5, 0.5, 0.0]);
    assert_close(x.max(0).0.backward().get(&x).unwrap(), &[1.0, 0.0, 0.0]);
}

#[test]
fn a_gradient_reaches_the_layer_before_each_fused_operation() {
    let fused: [fn(&Tensor) -> Tensor; 7] = [
        |x| x.softmax(-1),
        |x| x.log_softmax(-1),
        |x| x.layer_norm(3, None, None, 1e-5),
        |x| x.rms_norm(3, None, 1e-5),
        |x| x.group_norm(1, None, None, 1e-5),
        |x| x.batch_norm(None, None, None, BatchNormOptions::new().training(true)),
        |x| x.scaled_dot_product_attention(x, x),
    ];
    let x = tensor(&[1.0, 0.0, 0.5, -1.0, 0.25, 2.0], [3, 2]);
    let weight = tensor(&[0.3, -0.2, 0.1, 0.4, -0.5, 0.6], [3, 2]).with_grad();
    for operation in fused {
        let gradients = operation(&x.linear(&weight, None)).i((0, 0)).backward();
        assert!(floats(gradients.get(&weight).unwrap()).iter().any(|slope| slope.abs() > 1e-3));
    }
}

#[test]
fn a_wholly_masked_row_of_attention_is_zeros_with_finite_gradients() {
    let visible = Tensor::new([[true, true], [false, false]], &device());
    for mask in [visible.clone(), visible.where_cond(0.0, f64::NEG_INFINITY)] {
        let [query, key, value] = [[100.0, 1.0], [-200.0, -200.0], [2.0, 4.0]].map(|x| tensor(&x, [2, 1]).with_grad());
        let mixed = query.scaled_dot_product_attention_with(&key, &value, Attention::new().attn_mask(&mask));
        let gradients = mixed.sum(..).backward();
        assert_close(&mixed, &[3.0, 0.0]);
        assert_close(gradients.get(&query).unwrap(), &[0.0, 0.0]);
        assert_close(gradients.get(&key).unwrap(), &[-50.0, 50.0]);
        assert_close(gradients.get(&value).unwrap(), &[0.5, 0.5]);
    }
}

#[test]
fn activations_and_their_gradients_saturate_without_nan() {
    let saturates = |function: fn(&Tensor) -> Tensor, values: [f64; 4], slopes: [f64; 4]| {
        let x = tensor(&[-100.0, -14.0, 21.0, 100.0], 4).with_grad();
        let y = function(&x);
        let gradients = y.sum(..).backward();
        assert_close(&y, &values);
        assert_close(gradients.get(&x).unwrap(), &slopes);
    };
    for ramp in [Tensor::gelu, |x: &Tensor| x.gelu_with(Approximate::Tanh), Tensor::softplus] {
        saturates(ramp, [0.0, 0.0, 21.0, 100.0], [0.0, 0.0, 1.0, 1.0]);
    }
    for ramp in [Tensor::silu, Tensor::mish] {
        saturates(ramp, [0.0, -1.164e-5, 21.0, 100.0], [0.0, -1.081e-5, 1.0, 1.0]);
    }
    saturates(Tensor::tanh, [-1.0, -1.0, 1.0, 1.0], [0.0; 4]);
    saturates(Tensor::sigmoid, [0.0, 0.0, 1.0, 1.0], [0.0; 4]);
}

#[test]
fn a_large_offset_costs_softmax_and_the_norms_no_accuracy() {
    let x = tensor(&[1e6, 1e6 + 1.0], [1, 2]).with_grad();
    let loss = x.cross_entropy(&Tensor::new([0], &device()));
    assert_close(loss.backward().get(&x).unwrap(), &[-0.7310586, 0.7310586]);
    assert_close(&loss, &[1.3132617]);
    assert_close(&x.log_softmax(1), &[-1.3132617, -0.3132617]);
    assert_close(&x.layer_norm(2, None, None, 0.0), &[-1.0, 1.0]);
}

#[test]
fn half_types_accumulate_in_f32() {
    let hundreds = Tensor::from_slice(&[f16::from_f32(100.0); 4096], 4096, &device());
    assert_eq!(hundreds.mean(..).item::<f16>().unwrap().to_f32(), 100.0);
    assert_eq!(floats(&hundreds.vector_norm(..)), [6400.0]);
    let ones = Tensor::from_slice(&[bf16::ONE; 1024], 1024, &device());
    assert_eq!(floats(&Tensor::stack([ones.sum(..), ones.cumsum(0).i(-1), ones.matmul(&ones)], 0)), [1024.0; 3]);
}

#[test]
fn a_bad_index_is_an_error_with_the_index_and_the_callers_line() {
    let table = tensor(&[0.0; 20], [10, 2]).with_grad();
    let (ten, minus_one) = (Tensor::new([3_i64, 10], &device()), Tensor::new([3_i64, -1], &device()));
    let smoothing = || CrossEntropy::new().label_smoothing(0.1);
    let only_the_gradient = |loss: Tensor| loss.backward().get(&table).unwrap().clone();
    let mistakes: [(&dyn Fn() -> Tensor, &str, u32); 11] = [
        (&|| ten.embedding(&table), "10", line!()),
        (&|| table.index_select(0, &minus_one), "-1", line!()),
        (&|| table.t().cross_entropy(&ten), "10", line!()),
        (&|| only_the_gradient(table.t().cross_entropy(&ten)), "10", line!()),
        (&|| only_the_gradient(table.t().cross_entropy_with(&ten, smoothing())), "10", line!()),
        (&|| only_the_gradient(ten.embedding(&table).sum(..)), "10", line!()),
        (&|| table.t().accuracy(&minus_one), "-1", line!()),
        (&|| ten.one_hot(10), "10", line!()),
        (&|| table.scatter(0, &ten.unsqueeze(0), 1.0), "10", line!()),
        (&|| table.i(&minus_one - 10), "-11", line!()),
        (&|| ten.div_with(&minus_one + 1, Rounding::Floor), "zero", line!()),
    ];
    for (mistake, index, line) in mistakes {
        let error = mistake().to_bytes().unwrap_err();
        let (message, place) = (error.to_string(), format!("{}:{line}", file!()));
        assert_eq!(error.kind(), ErrorKind::Fault, "{message}");
        assert!(message.contains(&place) && message.contains(&format!(" {index}")), "{place}: {message}");
    }
}

#[test]
fn nan_passes_through_relu_and_the_extremes_as_in_pytorch() {
    let x = tensor(&[1.0, f32::NAN, -2.0, f32::NAN], 4);
    const NAN: f64 = f64::NAN;
    assert_close(&x.relu(), &[1.0, NAN, 0.0, NAN]);
    assert_close(&x.maximum(0.0), &[1.0, NAN, 0.0, NAN]);
    assert_close(&x.minimum(0.0), &[0.0, NAN, -2.0, NAN]);
    assert_close(&x.clamp(-1.0, 0.5), &[0.5, NAN, -1.0, NAN]);
    assert_close(&x.sign(), &[1.0, 0.0, -1.0, 0.0]);
    assert_close(&Tensor::stack([x.amax(..), x.amin(..), x.max(0).0], 0), &[NAN; 3]);
    assert_eq!(Tensor::stack([x.argmax(0), x.argmin(0)], 0).to_vec::<i64>().unwrap(), [1, 1]);
    assert_eq!(x.argsort(0).to_vec::<i64>().unwrap(), [2, 0, 1, 3]);
}

#[test]
fn row_operations_are_one_kernel_and_their_gradients_few() {
    alone(&[], || {
        let x = tensor(&[0.5; 640], [64, 10]).with_grad();
        let (weight, labels) = (tensor(&[1.0; 10], 10), Tensor::from_slice(&[1_i64; 64], 64, &device()));
        let kernels = |make: &dyn Fn() -> Vec<Tensor>| {
            let (before, _held) = (device().counters().dispatches, make());
            device().synchronize().unwrap();
            device().counters().dispatches - before
        };
        let rows: [&dyn Fn() -> Tensor; 5] = [
            &|| x.softmax(-1),
            &|| x.log_softmax(-1),
            &|| x.layer_norm(10, Some(&weight), Some(&weight), 1e-5),
            &|| x.rms_norm(10, Some(&weight), 1e-5),
            &|| x.gelu(),
        ];
        for row in rows {
            assert_eq!(kernels(&|| vec![row()]), 1);
            let y = row();
            device().synchronize().unwrap();
            assert_eq!(kernels(&|| tefra::Grad::weighted(&y, &x.detach()).wrt([&x]).into()), 1);
        }
        // Beside the product, one kernel checks and counts the labels. Then one takes each row through the loss and its
        // gradient, and one adds up the losses.
        let last_layer = || {
            let logits = x.matmul(&weight.expand([10, 10]));
            let loss = logits.cross_entropy(&labels);
            let [gradient] = tefra::Grad::of(&loss).wrt([&logits]);
            vec![gradient, loss]
        };
        assert_eq!(kernels(&last_layer), 4);
        let halves = || {
            let halves = x.chunk(2, 1);
            let [first, second] = [0, 1].map(|half| halves[half].detach());
            tefra::Grad::weighted(&halves[0], &second).and(&halves[1], &first).wrt([&x]).into()
        };
        // Each half is written into its place, with no zeros before and no sum after.
        assert_eq!(kernels(&halves), 2);
    });
}

#[test]
fn changing_numbers_and_starts_need_no_new_plan() {
    alone(&[], || {
        let x = tensor(&[0.5; 64], [8, 8]);
        let step = |at: usize| {
            let (number, start) = (at as f64 / 4.0, at + 1);
            let y = x.pow(number).clamp(-number, number).lerp(&x, number).leaky_relu(number).tril(at).roll(at, 0);
            let y = y.slice_assign((at, start..start + 2), number).layer_norm(8, None, None, number + 0.5);
            floats(&(y.i((start..start + 2, at)) + Tensor::arange_with(at, at + 2, 1, &device())));
        };
        step(0);
        let before = device().counters().plans_built;
        (1..5).for_each(step);
        assert_eq!(device().counters().plans_built, before);
    });
}

#[test]
fn an_activations_gradient_holds_no_memory_from_the_forward_pass_but_its_input() {
    const LAYERS: usize = 8;
    alone(&[], || {
        let (x, weight) = (tensor(&[0.5; 1 << 14], [1024, 16]).with_grad(), tensor(&[0.1; 256], [16, 16]));
        let before = device().counters().live_bytes;
        device().reset_peak_bytes();
        let gradients = (0..LAYERS).fold(x.clone(), |x, _| x.matmul(&weight).silu()).sum(..).backward();
        floats(gradients.get(&x).unwrap());
        let tensors = (device().counters().peak_bytes - before) as usize / (4 * x.numel());
        assert!(tensors < LAYERS + 5, "{tensors} tensors were live at once");
    });
}

#[test]
fn functions_of_converted_flags_and_positions_have_the_same_bits_fused_as_apart() {
    let (device, x) = (device(), tensor(&[-1.0, 2.0, 0.5, -3.0, 4.0, 1.0, -2.0], 7));
    let sources: [&dyn Fn() -> Tensor; 5] =
        [&|| x.gt(0.0), &|| x.gt(0.0).to_dtype(DType::I32), &|| x.gt(0.0).to_dtype(DType::I64), &|| x.sign(), &|| {
            Tensor::arange(2, &device)
        }];
    for (number, source) in sources.into_iter().enumerate() {
        let bits = |apart: bool| {
            let results = {
                let values = source().to_dtype(DType::F32);
                if apart {
                    tefra::flush().unwrap();
                }
                [values.exp(), values.exp().tanh(), values.sin(), values.erf()]
            };
            results.map(|result| result.to_bytes().unwrap())
        };
        let expected = bits(true);
        // On its third run a plan gets kernels that know its sizes.
        (0..4).for_each(|run| assert_eq!(bits(false), expected, "source {number}, run {run}"));
    }
}
