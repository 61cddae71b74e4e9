//! PTX kernels, on a device that has them; and that no other claims any.

use tefra::decisions::Topic;
use tefra::device::Native;
use tefra::options::{Attention, Conv};
use tefra::prelude::*;
use tefra::timers;
use tefra_tests::{alone, device, floats};

fn has_ptx() -> bool {
    device().report().native == Some(Native::Hopper)
}

fn noise<const RANK: usize>(shape: [usize; RANK]) -> Tensor {
    Tensor::randn(shape, &device()).to_dtype(DType::BF16)
}

/// The kernel decisions of a large GEMM, convolution and attention, each as what was chosen and why.
fn decisions() -> Vec<String> {
    let (square, image, filter, heads) =
        (noise([256, 256]), noise([4, 64, 8, 8]), noise([64, 64, 3, 3]), noise([2, 64, 64]));
    tefra::flush().unwrap();
    let log = device().decisions();
    log.set_capacity(0);
    log.set_capacity(64);
    let results = [
        square.matmul(&square),
        image.conv2d_with(&filter, None, Conv::new().padding(1)),
        heads.scaled_dot_product_attention_with(&heads, &heads, Attention::new().is_causal(true)),
    ];
    device().synchronize().unwrap();
    drop(results);
    let is_of_gemm = |chosen: &str| ["matmul", "conv", "attention"].iter().any(|name| chosen.contains(name));
    let decisions =
        log.decisions().into_iter().filter(|decision| decision.topic == Topic::Kernel && is_of_gemm(&decision.chosen));
    decisions.map(|decision| format!("{}, because {}", decision.chosen, decision.because)).collect()
}

#[test]
fn ptx_is_a_logged_choice_just_where_the_device_says_that_it_runs() {
    alone(&[], || {
        let decisions = decisions();
        assert_eq!(decisions.len(), 3, "{decisions:?}");
        assert!(decisions.iter().all(|decision| decision.contains("in PTX") == has_ptx()), "{decisions:?}");
    });
}

#[test]
fn a_variable_turns_ptx_off_and_the_log_says_so() {
    alone(&[("TEFRA_NATIVE", "0")], || {
        let is_hopper = device().report().native == Some(Native::TurnedOff);
        for decision in decisions() {
            assert!(!has_ptx() && !decision.contains("in PTX"), "{decision}");
            assert_eq!(decision.contains("TEFRA_NATIVE=0"), is_hopper, "{decision}");
        }
    });
}

#[test]
fn timers_say_which_kernels_they_cannot_see_into() {
    alone(&[], || {
        let square = noise([256, 256]);
        let (_, report) = timers::run(&device(), || floats(&square.matmul(&square))).unwrap();
        let names_it = |notice: &String| notice.contains("cannot see into PTX kernels: matmul");
        assert_eq!(report.notices.iter().any(names_it), has_ptx(), "{report}");
    });
}
