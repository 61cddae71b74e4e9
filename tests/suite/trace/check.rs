//! `Trace::check` passes what is right, and names what is wrong.

use std::cell::Cell;

use tefra::options::Attention;
use tefra::prelude::*;
use tefra::trace::{MismatchKind, Recorder, ReplayMismatch};
use tefra_graph::Unary;
use tefra_plan::{KernelKind, Kind, Step};
use tefra_tests::oracle::Program;
use tefra_tests::{alone, device};

use super::wrong::wrong_device;
use super::{Run, Scratch, noting, on_cpu, record, record_with};

fn train_cnn(device: &Device, steps: usize) {
    tefra::seed(0);
    let mut model = nn::Sequential::new()
        .then(nn::Conv2d::new(1, 4, 3, device).padding(1))
        .then(nn::ReLU)
        .then(nn::MaxPool2d::new(2))
        .then(nn::Flatten::new())
        .then(nn::Linear::new(64, 3, device));
    let mut optimizer = optim::AdamW::new(1e-2);
    for _ in 0..steps {
        let labels = Tensor::from_slice(&[0_i64, 2], 2, device);
        let loss = model.forward(&Tensor::randn([2, 1, 8, 8], device)).cross_entropy(&labels);
        optimizer.step(&mut model, loss.backward()).unwrap();
    }
}

fn is_gemm(step: &Step, kind: &Kind) -> bool {
    matches!((&step.kind, kind), (KernelKind::Gemm(_), Kind::KernelOutput))
}

fn applies(kind: &Kind, function: Unary) -> bool {
    matches!(kind, Kind::Unary(applied, _) if *applied == function)
}

fn mismatch(file: &Scratch, device: &Device) -> ReplayMismatch {
    let checked = file.open().check(device).unwrap();
    assert!(!checked.passed, "{checked}");
    checked.mismatch.unwrap()
}

#[test]
fn a_cnn_passes_between_the_cpu_and_the_device_both_ways() {
    alone(&[], || {
        let cpu = Device::cpu().unwrap();
        let other = if device() == cpu { wrong_device(Some("another"), 1.0 + f32::EPSILON, is_gemm) } else { device() };
        let checked = record(|| train_cnn(&cpu, 2)).open().check(&other).unwrap();
        assert!(checked.passed && checked.steps == 2 && checked.compared_with_cpu == checked.flushes, "{checked}");

        let file = record_with(|recorder| recorder.value_budget(1 << 20), || train_cnn(&other, 2));
        let checked = file.open().check(&cpu).unwrap();
        assert!(checked.passed && checked.steps == 2 && checked.unchecked == 0, "{checked}");
    });
}

#[test]
fn random_programs_draw_every_numerical_primitive_and_their_traces_replay_and_pass_the_check() {
    on_cpu(|cpu| {
        let names = "atan exp2 copysign bitwise_and bitwise_or bitwise_xor cumprod cummax cummin linear_scan \
                     argselect rfft irfft ctc_lattice lu solve_triangular spmm scatter_prod";
        let mut missing = Vec::from_iter(names.split(' '));
        for seed in (0..600).step_by(3) {
            let program = Program::draw(seed, 6 + seed as usize % 20);
            let trace = record_with(|recorder| recorder.value_budget(1 << 24), || drop(program.run(&cpu, None)));
            let (trace, before) = (trace.open(), missing.len());
            let graph = trace.to_dot(None).unwrap();
            missing.retain(|name| !graph.contains(&format!("label=\"{name} ")));
            if missing.len() < before {
                let checked = trace.check(&wrong_device(Some("another"), 1.0 + f32::EPSILON, is_gemm)).unwrap();
                assert!(checked.passed && checked.unchecked == 0, "{checked}\n{program}");
            }
            if missing.is_empty() {
                return;
            }
        }
        panic!("no program has {missing:?}");
    });
}

#[test]
fn attention_passes_on_another_device_unless_its_scale_is_off_by_one_percent() {
    alone(&[], || {
        let cpu = Device::cpu().unwrap();
        let file = record(|| {
            tefra::seed(0);
            let x = (Tensor::randn([2, 20, 8], &cpu) * 0.5).with_grad();
            let options = Attention::new().scale(1.0).is_causal(true).valid_keys(17).dropout_p(0.1);
            let mixed = x.scaled_dot_product_attention_with(&x.sin(), &x.cos(), options);
            mixed.square().sum(..).backward().get(&x).unwrap().to_bytes().unwrap();
        });
        let is_attention = |step: &Step, _: &Kind| matches!(step.kind, KernelKind::Attention(_));
        let other =
            if device() == cpu { wrong_device(Some("another"), 1.0 + f32::EPSILON, is_attention) } else { device() };
        let checked = file.open().check(&other).unwrap();
        assert!(checked.passed && checked.compared_with_cpu > 0, "{checked}");

        let found = mismatch(&file, &wrong_device(Some("another"), 1.01, is_attention));
        assert_eq!(&*found.operation.name, "attention");
        let is_backward =
            |step: &Step, _: &Kind| matches!(&step.kind, KernelKind::Attention(pass) if pass.backward.is_some());
        let found = mismatch(&file, &wrong_device(Some("another"), 1.01, is_backward));
        assert_eq!(&*found.operation.name, "attention_query_grad");
    });
}

#[test]
fn a_kernel_that_is_wrong_by_one_percent_is_caught_at_its_operation() {
    on_cpu(|cpu| {
        let line = Cell::new(0);
        let file = record(|| {
            Run::new(&cpu)
                .train_with(5, |step, logits| if step < 3 { logits } else { noting!(line, logits.tanh()) * 2.0 });
        });
        // Under its own name it is compared with the CPU; under the CPU's, it first fails the checksums.
        for name in [Some("another"), None] {
            let found = mismatch(&file, &wrong_device(name, 1.01, |_, kind| applies(kind, Unary::Tanh)));
            assert_eq!((found.step, found.kind, &*found.operation.name), (3, MismatchKind::Operation, "tanh"));
            assert_eq!((&*found.operation.file, found.operation.line), (file!(), line.get()));
            assert!(approx::abs_diff_eq!(found.error, 0.01, epsilon = 1e-5), "{found}");

            let found = mismatch(&file, &wrong_device(name, 1.01, is_gemm));
            assert_eq!(
                (found.step, &*found.operation.name, found.operation.module.as_deref()),
                (1, "matmul", Some("hidden"))
            );
            assert!(approx::abs_diff_eq!(found.error, 0.01, epsilon = 1e-5), "{found}");
        }
    });
}

#[test]
fn one_percent_is_caught_in_a_long_sum_that_cancels_and_in_a_tiny_result() {
    on_cpu(|cpu| {
        tefra::seed(0);
        let file = record(|| {
            Tensor::randn([4, 65536], &cpu).matmul(&Tensor::randn([65536, 4], &cpu)).to_bytes().unwrap();
            Tensor::from_slice(&[1e-30_f32], 1, &cpu).tanh().to_bytes().unwrap();
        });
        assert_eq!(mismatch(&file, &wrong_device(Some("another"), 1.01, is_gemm)).operation.name, "matmul");
        assert_eq!(mismatch(&file, &wrong_device(Some("another"), 1.01, |_, kind| applies(kind, Unary::Tanh))).step, 2);
    });
}

#[test]
fn a_fault_that_shows_only_when_fused_is_reported_with_its_kernel() {
    on_cpu(|cpu| {
        let file = record(|| {
            let x = Tensor::from_slice(&[0.1_f32, 0.2, 0.3, 0.4], [2, 2], &cpu);
            let y = x.sin().tanh();
            let result = y.matmul(&x).cos();
            drop(y);
            result.to_bytes().unwrap();
        });
        let after_sin = |step: &Step, kind: &Kind| {
            applies(kind, Unary::Tanh) && step.expr.iter().any(|instr| applies(&instr.kind, Unary::Sin))
        };
        let found = mismatch(&file, &wrong_device(Some("another"), 1.01, after_sin));
        let kernel: Vec<_> = found.kernel.iter().map(|operation| &*operation.name).collect();
        assert_eq!(
            (found.kind, &*found.operation.name, &kernel[..]),
            (MismatchKind::FusedKernel, "tanh", &["sin", "tanh"][..])
        );

        let found = file.open().find_nan(&wrong_device(None, f32::NAN, after_sin)).unwrap().unwrap();
        assert_eq!((&*found.operation.name, found.kernel.len()), ("tanh", 2));
    });
}

#[test]
fn the_same_device_must_give_identical_bits() {
    on_cpu(|cpu| {
        let file = record(|| Run::new(&cpu).train(2));
        let found = mismatch(&file, &wrong_device(None, 1.0 + f32::EPSILON, is_gemm));
        assert_eq!((found.step, found.kind), (1, MismatchKind::Checksum));
    });
}

#[test]
fn a_recording_from_a_wrong_device_fails_on_the_cpu() {
    on_cpu(|cpu| {
        let file = record(|| Run::new(&wrong_device(Some("another"), 1.01, is_gemm)).train(2));
        let found = mismatch(&file, &cpu);
        assert_eq!((found.step, found.kind), (1, MismatchKind::StoredValues));
    });
}

#[test]
fn a_flipped_relu_in_stored_values_is_no_mismatch() {
    on_cpu(|cpu| {
        let other = wrong_device(Some("another"), 1.0 + f32::EPSILON, is_gemm);
        let file = record(|| {
            let x = Tensor::from_slice(&[1.0_f32], [1, 1], &other).with_grad();
            let edge = x.matmul(&Tensor::from_slice(&[3.0_f32], [1, 1], &other)) - 3.0;
            let gradients = edge.relu().sum(..).backward();
            drop(edge);
            assert!(gradients.get(&x).unwrap().item::<f32>().unwrap() > 2.0, "the CPU's is 0");
        });
        let checked = file.open().check(&cpu).unwrap();
        assert!(checked.passed && checked.compared_with_stored == 1, "{checked}");
    });
}

#[test]
fn steps_with_nothing_to_compare_are_counted_apart() {
    on_cpu(|cpu| {
        let other = wrong_device(Some("another"), 1.0 + 8.0 * f32::EPSILON, is_gemm);
        let file = record_with(|recorder: Recorder| recorder.value_budget(0), || Run::new(&other).train(17));
        let checked = file.open().check(&cpu).unwrap();
        assert_eq!((file.open().summary().stored_steps, checked.compared_with_stored, checked.unchecked), (2, 2, 15));
    });
}
