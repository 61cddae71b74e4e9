//! Differentiation beyond a plain `backward`.

use tefra::prelude::*;
use tefra::{Grad, custom_gradient};
use tefra_tests::{alone, assert_close, device, floats, panic_of, tensor};

#[test]
fn no_gradient_flows_through_a_detached_tensor() {
    let x = tensor(&[3.0], 1).with_grad();
    assert_close((&x * x.detach()).backward().get(&x).unwrap(), &[3.0]);
}

#[test]
fn gradients_can_be_asked_for_chosen_inputs_and_intermediates() {
    let (x, unused) = (tensor(&[1.0, 2.0], 2).with_grad(), tensor(&[5.0], 1).with_grad());
    let squares = x.square();
    let (y, weights) = (&squares * 3.0, tensor(&[1.0, 10.0], 2));
    let [of_squares, of_x] = Grad::weighted(&y, &weights).and(&x, &weights).wrt([&squares, &x]);
    assert_close(&of_squares, &[3.0, 30.0]);
    assert_close(&of_x, &[7.0, 130.0]);
    assert!(panic_of(|| Grad::of(&y.sum(..)).wrt([&unused])).unwrap().0.contains("does not depend on input 0"));
    assert_close(&Grad::of(&y.sum(..)).allow_unused().wrt([&unused])[0], &[0.0]);
    assert_close(y.sum(..).backward().get(&x).unwrap(), &[6.0, 12.0]);
}

#[test]
fn a_gradient_penalty_is_differentiated_again() {
    // The slope of tanh(w x) in x is w s, with s = 1 - tanh^2. Its square has the derivative 2 w s^2 (1 - 2 w x tanh).
    let (w, x) = (tensor(&[0.5], [1, 1]).with_grad(), tensor(&[2.0], [1, 1]).with_grad());
    let [slope] = Grad::of(&x.matmul(&w).tanh()).differentiable().wrt([&x]);
    let t = 1.0_f64.tanh();
    assert_close(slope.square().backward().get(&w).unwrap(), &[(1.0 - t * t).powi(2) * (1.0 - 2.0 * t)]);
}

#[test]
fn gradients_add_up_over_micro_batches() {
    let w = tensor(&[1.0, -1.0], 2).with_grad();
    let mut total = (&w * tensor(&[1.0, 2.0], 2)).sum(..).backward();
    tefra::flush().unwrap();
    total.accumulate((&w * tensor(&[10.0, 20.0], 2)).sum(..).backward());
    assert_close(total.get(&w).unwrap(), &[11.0, 22.0]);
}

#[test]
fn a_second_backward_names_the_line_that_was_freed() {
    let (y, line) = (tensor(&[1.0], 1).with_grad().exp(), line!());
    drop(y.backward());
    assert!(panic_of(|| y.backward()).unwrap().0.contains(&format!("{}:{line}", file!())));
}

#[test]
fn a_custom_gradient_replaces_the_backward_function_and_differentiates_again() {
    let x = tensor(&[2.0], 1).with_grad();
    let y = custom_gradient([&x], |[x]| x.floor(), |gradient, [x], _| [gradient * x.square()]);
    let [first] = Grad::of(&y).differentiable().wrt([&x]);
    assert_close(&first, &[4.0]);
    assert_close(&Grad::of(&first).wrt([&x])[0], &[4.0]);
}

#[test]
fn a_custom_gradient_cannot_cut_or_misshape_one_silently() {
    let (x, captured) = (tensor(&[2.0], 1).with_grad(), tensor(&[3.0], 1).with_grad());
    let hidden = panic_of(|| custom_gradient([&x], |[x]| x * &captured, |gradient, _, _| [gradient.clone()]));
    assert!(hidden.unwrap().0.contains("not among the inputs"));
    let misshapen = custom_gradient([&x], |[x]| x * 2.0, |gradient, _, _| [gradient.expand([3])]);
    assert!(panic_of(|| misshapen.backward()).unwrap().0.contains("gave shape [3] for input 0"));
}

#[test]
fn checkpointing_gives_the_same_bits_with_dropout_in_less_memory() {
    alone(&[], || {
        let device = device();
        let run = |checkpointed: bool| {
            tefra::seed(1);
            let weights = [0; 8].map(|_| ((Tensor::rand([16, 16], &device) - 0.5) * 0.5).with_grad());
            let mut x = Tensor::rand([512, 16], &device);
            device.synchronize().unwrap();
            device.reset_peak_bytes();
            for weight in &weights {
                let dropout = |x: Tensor| Tensor::rand(x.shape(), &device).lt(0.8).where_cond(x / 0.8, 0.0);
                let block = |x: &Tensor| x + (0..4).fold(x.clone(), |x, _| dropout(x.matmul(weight).tanh()));
                x = if checkpointed { x.checkpoint(block) } else { block(&x) };
            }
            let gradients = x.square().sum(..).backward();
            let bits: Vec<_> =
                weights.iter().flat_map(|weight| floats(gradients.get(weight).unwrap())).map(f32::to_bits).collect();
            (bits, device.counters().peak_bytes)
        };
        let ((plain, plain_peak), (recomputed, peak)) = (run(false), run(true));
        assert!(plain == recomputed && plain.iter().all(|&bits| bits != 0));
        assert!(2 * peak < plain_peak, "{peak} bytes with checkpoints, {plain_peak} without");
    });
}

#[test]
fn a_checkpoint_gives_the_same_bits_around_a_read_a_backward_pass_and_another_checkpoint() {
    let gradients = |checkpointed: bool| {
        let run =
            |x: &Tensor, work: &dyn Fn(&Tensor) -> Tensor| if checkpointed { x.checkpoint(work) } else { work(x) };
        let (x, w) = (tensor(&[0.3, -0.7, 1.1], 3).with_grad(), tensor(&[2.0, 0.5, -1.0], 3).with_grad());
        let earlier = run(&x, &|x| (x * &w).sin().exp());
        let y = run(&earlier, &|hidden| {
            let scaled = (hidden * &w).tanh();
            assert!(floats(&scaled).iter().all(|value| value.abs() < 1.0));
            let [slope] = Grad::of(&earlier.sum(..)).wrt([&x]);
            run(&(scaled * slope), &|inner| inner.cos().square())
        });
        let gradients = y.sum(..).backward();
        [x, w].map(|leaf| floats(gradients.get(&leaf).unwrap()))
    };
    let plain = gradients(false);
    assert!(plain.iter().flatten().all(|&value| value != 0.0), "{plain:?}");
    assert_eq!(gradients(true), plain);
}

#[test]
fn the_gradients_of_slices_add_up_whether_they_leave_gaps_or_overlap() {
    let x = tensor(&[0.0; 12], [2, 6]).with_grad();
    let (pairs, triples, rows) = (x.split(2, 1), x.split(3, 1), x.unbind(0));
    let loss =
        pairs[0].sum(..) + pairs[2].sum(..) * 2.0 + triples[1].sum(..) * 10.0 + rows[1].sum(..) * 100.0 + x.sum(..);
    let want = [2.0, 2.0, 1.0, 11.0, 13.0, 13.0, 102.0, 102.0, 101.0, 111.0, 113.0, 113.0];
    assert_close(loss.backward().get(&x).unwrap(), &want);
}
