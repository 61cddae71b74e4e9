//! The gradients of many slices and overwrites of one tensor.

use tefra::Grad;
use tefra::prelude::*;
use tefra_tests::{alone, device, floats};

const SIZE: usize = 20;

/// Starts and lengths: tiling the axis in each direction, a few, many with gaps, and many that overlap.
fn windows() -> [Vec<(usize, usize)>; 5] {
    let each = |starts: &mut dyn Iterator<Item = usize>, length| Vec::from_iter(starts.map(|start| (start, length)));
    let overlapping = vec![(0, 3), (5, 2), (2, 4), (9, 3), (5, 2), (8, 0), (10, 1), (13, 7), (19, 1)];
    [
        each(&mut (0..SIZE), 1),
        each(&mut (0..SIZE).step_by(2).rev(), 2),
        vec![(3, 4), (1, 4)],
        each(&mut (1..SIZE).step_by(2), 1),
        overlapping,
    ]
}

#[test]
fn each_element_gets_the_gradients_of_all_the_slices_that_hold_it() {
    for windows in windows() {
        let (x, mut expected) = (Tensor::zeros([2, SIZE], &device()).with_grad(), [0.0; SIZE]);
        let mut loss = x.sum(..) * 0.0;
        for (weight, &(start, length)) in (1..).zip(&windows) {
            loss += x.narrow(1, start, length).sum(..) * weight;
            expected[start..start + length].iter_mut().for_each(|sum| *sum += weight as f32);
        }
        assert_eq!(floats(&Grad::of(&loss).wrt([&x])[0]), [expected; 2].concat(), "{windows:?}");
    }
}

#[test]
fn an_overwritten_element_gives_its_gradient_to_its_last_writer_and_to_whoever_read_it_before() {
    for (windows, reads_midway) in windows().into_iter().flat_map(|windows| [(windows.clone(), false), (windows, true)])
    {
        let base = Tensor::zeros(SIZE, &device()).with_grad();
        let parts = Vec::from_iter(windows.iter().map(|&(_, length)| Tensor::zeros(length, &device()).with_grad()));
        // For each element: which tensor's element it holds.
        let (mut out, mut holders) = (base.clone(), Vec::from_iter((0..SIZE).map(|at| (0, at))));
        let mut expected = Vec::from_iter(
            [SIZE].into_iter().chain(windows.iter().map(|window| window.1)).map(|length| vec![0.0; length]),
        );
        let mut loss = base.sum(..) * 0.0;
        for (number, &(start, length)) in windows.iter().enumerate() {
            out = out.slice_assign(start..start + length, &parts[number]);
            (0..length).for_each(|at| holders[start + at] = (number + 1, at));
            if number + 1 == windows.len() || reads_midway && number == windows.len() / 3 {
                loss += (&out * (Tensor::arange(SIZE, &device()) + 1)).sum(..);
                (1..).zip(&holders).for_each(|(weight, &(tensor, at))| expected[tensor][at] += weight as f32);
            }
        }
        let gradients = Grad::of(&loss).allow_unused().wrt_slice(&Vec::from_iter([&base].into_iter().chain(&parts)));
        assert_eq!(Vec::from_iter(gradients.iter().map(floats)), expected, "{windows:?}");
    }
}

#[test]
fn a_loop_through_time_moves_bytes_in_proportion_to_its_length() {
    alone(&[], || {
        let device = device();
        device.decisions().set_capacity(1);
        let bytes = |times: usize, skipped: usize| {
            let x = Tensor::ones([times, 8], &device).with_grad();
            let out = (skipped..times).fold(x.zeros_like(), |out, t| out.slice_assign(t, x.i(t).exp()));
            let [gradient] = Grad::of(&out.square().sum(..)).wrt([&x]);
            drop(out);
            floats(&gradient);
            let Some(tefra_decisions::LogEntry::Flush(record)) = device.decisions().entries().pop() else {
                panic!("no flush")
            };
            record.explanation.steps.iter().map(|step| step.bytes).sum::<u64>()
        };
        for skipped in [0, 1] {
            let (short, long) = (bytes(20, skipped), bytes(80, skipped));
            assert!(long < 5 * short, "{short} and {long}");
        }
    });
}
