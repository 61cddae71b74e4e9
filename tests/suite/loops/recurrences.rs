//! Recurrent layers as one operation, and rows of different lengths. `nn/peers` has PyTorch's values for them.

use tefra::Grad;
use tefra::prelude::*;
use tefra_tests::{alone, device, floats, panic_of};

use super::assert_near;

const LENGTHS: [usize; 3] = [4, 1, 3];

/// The output, and the last states side by side, from an input, a first hidden state and perhaps lengths.
type Run = Box<dyn Fn(&Tensor, &Tensor, Option<&Tensor>) -> [Tensor; 2]>;

/// Two layers in both directions of each kind, with their parameters.
fn layers(hidden: usize) -> [(Run, Vec<Tensor>); 2] {
    let values = |layer: &dyn Module| Vec::from_iter(layer.named_parameters().iter().map(|(_, param)| param.value()));
    let lstm = nn::Lstm::new(5, hidden, &device()).layers(2).bidirectional();
    let gru = nn::Gru::new(5, hidden, &device()).layers(2).bidirectional();
    let parameters = (values(&lstm), values(&gru));
    let lstm = move |x: &Tensor, h: &Tensor, lengths: Option<&Tensor>| {
        let first = Some((h, &h.cos()));
        let (y, (h, c)) =
            lengths.map_or_else(|| lstm.forward_with(x, first), |lengths| lstm.forward_padded(x, lengths, first));
        [y, Tensor::cat([h, c], 2)]
    };
    let gru = move |x: &Tensor, h: &Tensor, lengths: Option<&Tensor>| {
        lengths.map_or_else(|| gru.forward_with(x, Some(h)), |lengths| gru.forward_padded(x, lengths, Some(h))).into()
    };
    [(Box::new(lstm), parameters.0), (Box::new(gru), parameters.1)]
}

fn operands(hidden: usize) -> [Tensor; 3] {
    let [x, h] = [[4, 3, 5], [4, 3, hidden]].map(|shape| Tensor::randn(shape, &device()).with_grad());
    [x, h, Tensor::new(LENGTHS.map(|length| length as i64), &device())]
}

fn loss([output, last]: &[Tensor; 2]) -> Tensor {
    (output + 1.0).square().sum(..) + last.sin().sum(..)
}

#[test]
fn a_padded_batch_gives_what_each_row_gives_alone_whatever_the_padding_holds() {
    for (run, parameters) in layers(6) {
        let [x, h, lengths] = operands(6);
        let is_real = Tensor::arange(4, &device()).unsqueeze(1).lt(&lengths).unsqueeze(2);
        let together = run(&is_real.where_cond(&x, f64::NAN), &h, Some(&lengths));
        let rows = LENGTHS.iter().enumerate().map(|(row, &length)| {
            let [output, last] = run(&x.narrow(1, row, 1).narrow(0, 0, length), &h.narrow(1, row, 1), None);
            (output.pad([0, 0, 0, 0, 0, 4 - length]), last)
        });
        let (outputs, lasts): (Vec<_>, Vec<_>) = rows.unzip();
        let apart = [Tensor::cat(outputs, 1), Tensor::cat(lasts, 1)];
        let inputs = Vec::from_iter([&x, &h].into_iter().chain(&parameters));
        let all = |results: &[Tensor; 2]| [results.to_vec(), Grad::of(&loss(results)).wrt_slice(&inputs)].concat();
        all(&together)
            .iter()
            .zip(all(&apart))
            .enumerate()
            .for_each(|(number, (got, want))| assert_near(got, &want, number));
    }
}

#[test]
fn the_fused_gradients_are_those_of_the_plain_operations_and_those_differentiate_again() {
    // At this width a GPU splits the sums of both passes.
    for (run, parameters) in layers(72) {
        let [x, h, lengths] = operands(72);
        // The first state depends on the weights too, which must not count twice.
        let loss = |x: &Tensor| loss(&run(x, &(&h * parameters[1].sum(..)).tanh(), Some(&lengths)));
        let (inputs, total) = (Vec::from_iter([&x, &h].into_iter().chain(&parameters)), loss(&x));
        let plain = Grad::of(&total).differentiable().wrt_slice(&inputs);
        Grad::of(&total)
            .wrt_slice(&inputs)
            .iter()
            .zip(&plain)
            .enumerate()
            .for_each(|(number, (got, want))| assert_near(got, want, number));

        let direction = x.detach().cos();
        let [curvature] = Grad::weighted(&plain[0], &direction).wrt([&x]);
        let slope = |step: f64| Grad::of(&loss(&(&x + &direction * step))).wrt([&x])[0].clone();
        let error = (&curvature - (slope(0.01) - slope(-0.01)) / 0.02).abs().amax(..) / curvature.abs().amax(..);
        assert!(floats(&error)[0] < 0.01, "{error}");
    }
}

#[test]
fn a_length_of_zero_keeps_the_first_state_and_one_beyond_the_batch_is_an_error() {
    let (gru, [x, h, _]) = (nn::Gru::new(5, 6, &device()), operands(6));
    let run = |lengths: [i64; 3]| gru.forward_padded(&x, &Tensor::new(lengths, &device()), Some(&h.narrow(0, 0, 1)));
    let (output, last) = run([0, 4, 0]);
    assert_eq!((floats(&output.i((.., 0))), floats(&last.i((0, 2)))), (vec![0.0; 24], floats(&h.i((0, 2)))));
    for (lengths, culprit) in [([1, 5, 1], "5"), ([-1, 1, 1], "-1")] {
        let error = run(lengths).1.to_vec::<f32>().unwrap_err().to_string();
        assert!(error.contains(culprit) && error.contains("recurrences.rs"), "{error}");
    }
    let (message, _) = panic_of(|| gru.forward_padded(&x, &Tensor::new([1_i64, 2], &device()), None)).unwrap();
    assert!(message.contains("a length for each of 3 rows"), "{message}");
}

#[test]
fn a_recurrence_takes_as_large_a_plan_and_the_same_kernels_at_any_length() {
    alone(&[], || {
        let (device, lstm) = (device(), nn::Lstm::new(4, 8, &device()));
        let cost = |time: usize| {
            let (x, before) = (Tensor::ones([time, 2, 4], &device), device.counters());
            floats(&no_grad(|| lstm.forward(&x)));
            let after = device.counters();
            (after.plan_bytes - before.plan_bytes, after.dispatches - before.dispatches)
        };
        let [_, short, long] = [3, 10, 500].map(cost);
        assert!(long.0 < short.0 * 5 / 4 && long.1 - short.1 == 2 * 490, "{short:?} and {long:?}");
    });
}
