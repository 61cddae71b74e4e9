//! Predicting a step of several ranks from a node's file.

use tefra::machine::{self, Fit, Machine};
use tefra::prelude::*;

/// A node of two devices. At 1 GB/s, a megabyte takes a millisecond.
fn node(network: &str) -> Machine {
    let text = format!(
        "Memory HBM {{ capacity: 1 GiB, bandwidth: 1000 GB/s }}
         Memory PEER_HBM {{ capacity: 1 GiB, replicas: 1 }}
         Topology Node {{
           memory: Memory::HBM,
           transfer Memory::CPU_DRAM -> Memory::HBM : 8 GB/s, transfer Memory::HBM -> Memory::CPU_DRAM : 8 GB/s,
           transfer Memory::HBM -> Memory::PEER_HBM : 4 GB/s, {network}
         }}
         Compute Cores {{ f32: 1 TFLOP/s, f16: 1 TFLOP/s }}"
    );
    Machine::parse("node", &text).unwrap()
}

const NETWORK: &str =
    "transfer Memory::HBM -> Memory::NIC_RAM : 2 GB/s, transfer Memory::NIC_RAM -> Memory::Remote_HBM : 1 GB/s";

/// Three steps on this many rows, with a million weights in each layer.
fn fit(node: &Machine, layers: usize, rows: usize, mut optimizer: impl Optimizer, is_scaled: bool) -> Fit {
    let program = |device: &Device| {
        let layer = |_| nn::Param::new([1000, 1000], nn::Init::normal(0.0, 1.0), device);
        let mut model = (Vec::from_iter((0..layers).map(layer)), nn::BatchNorm::new(1000, device));
        model.1.freeze();
        for _ in 0..3 {
            let inputs = model.1.forward(&Tensor::randn([rows, 1000], device));
            let loss = model.0.iter().fold(inputs, |x, weight| x.matmul(&weight.value())).square().sum(..);
            let gradients = if is_scaled { optimizer.scaled_backward(&loss) } else { loss.backward() };
            optimizer.step(&mut model, gradients)?;
        }
        Ok(())
    };
    machine::rehearse(node, program).unwrap()
}

fn is_near(got: f64, want: f64) -> bool {
    (got - want).abs() < 1e-6
}

#[test]
fn the_gradients_are_the_parameters_whatever_state_the_optimizer_has() {
    let node = node("");
    let fits = [
        fit(&node, 2, 2, optim::Sgd::new(0.1), false),
        fit(&node, 2, 2, optim::Sgd::new(0.1).momentum(0.9).weight_decay(0.1), true),
        fit(&node, 2, 2, optim::AdamW::new(0.1).clip_norm(1.0), false),
        fit(&node, 2, 2, optim::Adam::new(0.1).weight_decay(0.1), true),
        fit(&node, 2, 2, optim::RmsProp::new(0.1), false),
        fit(&node, 2, 2, optim::Muon::new(0.1), false),
    ];
    assert_eq!(
        fits.map(|fit| fit.across(&node, 2, DType::F32).unwrap().scaling.unwrap().gradient_bytes),
        [8_000_000; 6]
    );
}

#[test]
fn an_all_reduce_takes_two_copies_and_a_ring_over_the_slowest_link() {
    let node = node(NETWORK);
    let alone = fit(&node, 1, 2, optim::Sgd::new(0.1), false);
    let across = |ranks, dtype| alone.clone().across(&node, ranks, dtype).unwrap();
    assert_eq!(across(1, DType::F32).step_ms, alone.step_ms);
    // Each copy of the 4 MB takes half a millisecond.
    let cases =
        [(2, DType::F32, 1.0 + 1.0), (4, DType::F32, 1.0 + 6.0), (1024, DType::BF16, 0.5 + 4.0 * 1023.0 / 1024.0)];
    for (ranks, dtype, ms) in cases {
        let fit = across(ranks, dtype);
        let scaling = fit.scaling.as_ref().unwrap();
        assert!(is_near(scaling.reduce_ms, ms) && is_near(fit.step_ms, alone.step_ms + ms), "{fit}");
        assert_eq!((scaling.nodes, fit.peak_bytes), (ranks / 2, alone.peak_bytes + scaling.gradient_bytes));
        assert!(fit.to_string().contains("This is a prediction"));
    }
}

#[test]
fn a_long_backward_pass_hides_all_but_the_last_bucket() {
    let node = node("");
    let scaling =
        |rows| fit(&node, 8, rows, optim::Sgd::new(0.1), false).across(&node, 2, DType::F32).unwrap().scaling.unwrap();
    let (short, long) = (scaling(2), scaling(4096));
    assert!(is_near(long.reduce_ms, 16.0) && is_near(long.exposed_ms, 16.0 / 4.0), "{long:?}");
    assert!(
        (12.0..16.0).contains(&short.exposed_ms) && short.speedup < long.speedup && long.speedup < 2.0,
        "{short:?}"
    );
}

#[test]
fn a_prediction_needs_a_network_an_optimizer_and_at_most_1024_ranks() {
    let (lone, weighed) = (node(""), node("transfer Memory::HBM -> Memory::Remote_HBM : 300"));
    let refusal = |node: &Machine, ranks| {
        fit(node, 1, 2, optim::Sgd::new(0.1), false).across(node, ranks, DType::F32).unwrap_err().to_string()
    };
    assert!(refusal(&lone, 3).contains("3 ranks need a network") && refusal(&lone, 3).contains("Remote_HBM"));
    assert!(refusal(&weighed, 3).contains("it has only a weight"));
    assert!([0, 1025].iter().all(|&ranks| refusal(&lone, ranks).contains("expected 1 to 1024")));
    let idle = machine::rehearse(&lone, |_| Ok(())).unwrap().across(&lone, 2, DType::F32);
    assert!(idle.unwrap_err().to_string().contains("no optimizer"));
}
