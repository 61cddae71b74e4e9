//! Reductions that are large enough for a GPU to make them in parts, or inside their neighbours.

use approx::{abs_diff_eq, assert_abs_diff_eq};
use tefra::Grad;
use tefra::decisions::Topic;
use tefra::device::DeviceType;
use tefra::options::{BatchNormOptions, Conv};
use tefra::prelude::*;
use tefra_tests::conformance::is_internal;
use tefra_tests::{alone, assert_close, device, floats, tensor};

fn waves(count: usize, step: f32) -> Vec<f32> {
    (0..count).map(|at| (step * (at % 100_003) as f32).sin()).collect()
}

#[test]
fn a_norms_own_gradients_are_summed_inside_its_kernel_with_the_bits_that_they_have_outside() {
    const ROWS: usize = 7 * 1024;
    const COLUMNS: usize = 300;
    alone(&[], || {
        let (x, g) = (waves(ROWS * COLUMNS, 0.7), waves(ROWS * COLUMNS, 1.9));
        let [input, gradient] = [&x, &g].map(|values| tensor(values, [ROWS, COLUMNS]));
        let [input, weight, bias] =
            [input, tensor(&[1.0; COLUMNS], COLUMNS), tensor(&[0.0; COLUMNS], COLUMNS)].map(|x| x.with_grad());
        // Without the input's gradient there is no kernel for them to join.
        let gradients = |with_input: bool| {
            let output = input.layer_norm(COLUMNS, Some(&weight), Some(&bias), 0.0);
            tefra::flush().unwrap();
            let all =
                Grad::weighted(&output, &gradient).wrt_slice(&[&weight, &bias, &input][..2 + usize::from(with_input)]);
            tefra::flush().unwrap();
            [floats(&all[0]), floats(&all[1])]
        };
        let (apart, log) = (gradients(false), device().decisions());
        log.set_capacity(1000);
        // The third run has specialized kernels.
        assert!((0..3).all(|_| gradients(true) == apart));
        let report = device().report();
        let has_room = report.max_workgroup_invocations >= Some(512) && report.max_shared_bytes >= Some(32 << 10);
        let is_moved = log
            .decisions()
            .iter()
            .any(|decision| decision.topic == Topic::Fusion && decision.chosen.contains("sum columns"));
        assert_eq!(is_moved, report.device_type != DeviceType::Cpu && has_room);

        let mut wanted = [[0.0; COLUMNS]; 2];
        for (x, g) in x.chunks(COLUMNS).zip(g.chunks(COLUMNS)) {
            let mean = x.iter().map(|&x| f64::from(x)).sum::<f64>() / COLUMNS as f64;
            let variance = x.iter().map(|&x| (f64::from(x) - mean).powi(2)).sum::<f64>() / COLUMNS as f64;
            for column in 0..COLUMNS {
                wanted[0][column] += f64::from(g[column]) * (f64::from(x[column]) - mean) / variance.sqrt();
                wanted[1][column] += f64::from(g[column]);
            }
        }
        for (got, wanted) in apart.iter().zip(&wanted) {
            assert!(
                got.iter().zip(wanted).all(|(&got, want)| abs_diff_eq!(f64::from(got), want, epsilon = 1e-3)),
                "{got:?}"
            );
        }
    });
}

#[test]
fn a_convolutions_batch_statistics_are_right_far_from_zero_and_wherever_a_flush_falls() {
    let images = (tensor(&waves(144 * 64 * 256, 0.7), [144, 64, 16, 16]) + 4.0).to_dtype(DType::BF16);
    let filter = ((tensor(&waves(64 * 64, 1.3), [64, 64, 1, 1]) + 1.0) / 64.0).to_dtype(DType::BF16);
    let statistics = |flushes: bool| {
        let (mut mean, mut variance) = (tensor(&[0.0; 64], 64), tensor(&[0.0; 64], 64));
        let convolved = images.conv2d_with(&filter, None, Conv::new());
        if flushes {
            tefra::flush().unwrap();
        }
        let options = BatchNormOptions::new().training(true).momentum(1.0);
        let _normalized = convolved.batch_norm(Some((&mut mean, &mut variance)), None, None, options);
        ([floats(&mean), floats(&variance)], floats(&convolved))
    };
    let ([means, variances], values) = statistics(false);
    assert_eq!(statistics(true).0, [means.clone(), variances.clone()]);
    for channel in 0..64 {
        let own = || values.chunks(256).skip(channel).step_by(64).flatten().map(|&x| f64::from(x));
        let mean = own().sum::<f64>() / (144.0 * 256.0);
        let variance = own().map(|x| (x - mean).powi(2)).sum::<f64>() / (144.0 * 256.0 - 1.0);
        assert!(mean * mean > 300.0 * variance, "the values should lie far from zero");
        assert_abs_diff_eq!(f64::from(means[channel]) / mean, 1.0, epsilon = 1e-5);
        assert_abs_diff_eq!(f64::from(variances[channel]) / variance, 1.0, epsilon = 1e-3);
    }
}

#[test]
fn no_decision_about_a_large_batch_norm_blames_a_line_of_tefra() {
    alone(&[], || {
        device().decisions().set_capacity(1000);
        let images = Tensor::randn([144, 64, 16, 16], &device()).to_dtype(DType::BF16);
        let _normalized = images.batch_norm(None, None, None, BatchNormOptions::new().training(true));
        tefra::flush().unwrap();
        let sources: Vec<_> = device().decisions().decisions().iter().filter_map(|decision| decision.source).collect();
        assert!(!sources.is_empty() && !sources.iter().any(|site| is_internal(&site.info().file)), "{sources:?}");
    });
}

#[test]
fn cross_entropy_of_many_classes_is_right_where_whole_stretches_are_ruled_out() {
    const CLASSES: usize = 50_304;
    let mut logits: Vec<_> = waves(3 * CLASSES, 0.7).iter().map(|x| 9.0 * x + 300.0).collect();
    logits[CLASSES..CLASSES + 30_000].fill(f32::NEG_INFINITY);
    let (labels, x) = ([7, 50_303, -100], tensor(&logits, [3, CLASSES]).with_grad());
    let loss = x.cross_entropy(&Tensor::from_slice(&labels, 3, &device()));
    let gradient = floats(loss.backward().get(&x).unwrap());

    let mut total = 0.0;
    for (row, label) in labels.into_iter().enumerate().take(2) {
        let logits = &logits[row * CLASSES..][..CLASSES];
        let sum = logits.iter().map(|&x| (f64::from(x) - 300.0).exp()).sum::<f64>();
        total += sum.ln() - (f64::from(logits[label as usize]) - 300.0);
        for (class, &logit) in logits.iter().enumerate() {
            let want = ((f64::from(logit) - 300.0).exp() / sum - f64::from(class as i64 == label)) / 2.0;
            assert_abs_diff_eq!(f64::from(gradient[row * CLASSES + class]), want, epsilon = 1e-5 * want.abs());
        }
    }
    assert_close(&loss, &[total / 2.0]);
    assert!(gradient[2 * CLASSES..].iter().all(|&slope| slope == 0.0));
}
