//! Batch norm on a batch so large that its statistics are taken in parts.

use tefra::options::BatchNormOptions;
use tefra::prelude::*;
use tefra_tests::{assert_close, device};

#[test]
fn a_large_batch_far_from_zero_gets_the_statistics_and_gradients_of_f64() {
    const SHAPE: [usize; 3] = [7002, 3, 101];
    let channel = |at: usize| at / SHAPE[2] % SHAPE[1];
    // Samples drift, so the parts' means differ; and the very first element is far out.
    let element =
        |at: usize| 100.0 + (at % 17 * channel(at)) as f32 + (at / 500_000) as f32 + f32::from(at == 0) * 900.0;
    let elements: Vec<_> = (0..SHAPE.iter().product()).map(element).collect();
    let mean_of = |term: &dyn Fn(usize, f64) -> f64| {
        let mut sums = [0.0; 3];
        elements.iter().enumerate().for_each(|(at, &x)| sums[channel(at)] += term(channel(at), x.into()));
        sums.map(|sum| sum / (SHAPE[0] * SHAPE[2]) as f64)
    };
    let means = mean_of(&|_, x| x);
    let variances = mean_of(&|channel, x| (x - means[channel]).powi(2));

    let (x, weight) = (Tensor::from_slice(&elements, SHAPE, &device()), Tensor::ones(3, &device()).with_grad());
    let (bias, mut mean, mut variance) = (weight.zeros_like().with_grad(), weight.zeros_like(), weight.zeros_like());
    let options = BatchNormOptions::new().training(true).momentum(1.0);
    let y = x.batch_norm(Some((&mut mean, &mut variance)), Some(&weight), Some(&bias), options);
    let gradients = (y * (&x - 100.0)).mean([0, 2]).sum(..).backward();
    assert_close(&mean, &means);
    assert_close(&variance, &variances);
    assert_close(gradients.get(&weight).unwrap(), &variances.map(f64::sqrt));
    assert_close(gradients.get(&bias).unwrap(), &means.map(|mean| mean - 100.0));
}
