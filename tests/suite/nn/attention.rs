//! The attention kernels, against the same in plain operations on the CPU.

use tefra::device::DeviceType;
use tefra::options::Attention;
use tefra::prelude::*;
use tefra::{Grad, RandomState};
use tefra_tests::{alone, assert_close, device, floats, mismatch, panic_of};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mask {
    None,
    /// Bools `[batch, 1, 1, keys]`.
    Padding,
    /// Floats `[heads, queries, keys]`, some of them negative infinity.
    Bias,
}

#[derive(Clone, Copy, Debug)]
struct Case {
    /// Batch, heads and shared heads.
    heads: [usize; 3],
    /// Queries and keys.
    lengths: [usize; 2],
    /// Of keys and of values.
    widths: [usize; 2],
    causal: bool,
    valid: Option<usize>,
    mask: Mask,
    dropout: f64,
}

const CAUSAL: Case = Case {
    heads: [2, 2, 2],
    lengths: [131, 131],
    widths: [16, 16],
    causal: true,
    valid: None,
    mask: Mask::None,
    dropout: 0.0,
};
const EVERYTHING: Case = Case {
    heads: [1, 4, 2],
    lengths: [45, 110],
    widths: [13, 36],
    causal: true,
    valid: Some(101),
    mask: Mask::Bias,
    dropout: 0.3,
};
const ONE_QUERY: Case = Case { heads: [1, 1, 1], lengths: [1, 8300], widths: [20, 6], valid: Some(8250), ..EVERYTHING };

/// Whether to leave most cases out: a software driver takes seconds to build the kernels of each.
fn is_slow() -> bool {
    device().report().device_type == DeviceType::Software && std::env::var_os("TEFRA_LONG").is_none()
}

/// All cases, or on a slow device the `few`.
fn cases(few: &[Case]) -> Vec<Case> {
    let mut cases = few.to_vec();
    if !is_slow() {
        cases = Vec::from([
            CAUSAL,
            EVERYTHING,
            ONE_QUERY,
            Case { lengths: [3, 200], widths: [150, 260], causal: false, mask: Mask::Padding, ..CAUSAL },
            Case { heads: [8, 8, 8], lengths: [70, 70], widths: [4, 4], ..CAUSAL },
            Case { heads: [8, 16, 16], lengths: [20, 20], widths: [4, 4], ..CAUSAL },
            Case { lengths: [70, 9], widths: [1, 3], ..CAUSAL },
            Case { lengths: [70, 90], widths: [64, 64], valid: Some(20), dropout: 0.5, ..CAUSAL },
            Case { lengths: [5, 7], widths: [8, 8], valid: Some(0), ..CAUSAL },
            Case { heads: [1, 3, 1], lengths: [200, 100], widths: [128, 128], causal: false, ..CAUSAL },
            Case { heads: [2, 4, 2], lengths: [1, 300], widths: [64, 140], valid: Some(257), ..CAUSAL },
            Case { valid: Some(3), ..ONE_QUERY },
        ]);
    }
    cases
}

impl Case {
    /// The output and the three gradients, for operands that `dtype` holds exactly. A mask that requires a gradient
    /// brings in the `plain` operations, which run in `f32`.
    fn run(&self, dtype: DType, device: &Device, plain: bool) -> [Tensor; 4] {
        let Self { heads: [batch, heads, shared], lengths: [queries, keys], widths: [width, value_width], .. } = *self;
        RandomState::new(7, 0).apply(|| {
            let cpu = Device::cpu().unwrap();
            let draw = |[heads, rows, width]: [usize; 3]| {
                let drawn = Tensor::randn([batch, rows, heads, width], &cpu).to_dtype(dtype).to_device(device);
                drawn.to_dtype(if plain { DType::F32 } else { dtype }).transpose(1, 2).with_grad()
            };
            let [query, key] = [[heads, queries, width], [shared, keys, width]].map(draw);
            let [value, cotangent] = [[shared, keys, value_width], [heads, queries, value_width]].map(draw);
            let mut mask = match self.mask {
                Mask::None => None,
                Mask::Padding => Some(Tensor::rand([batch, 1, 1, keys], device).gt(0.3)),
                Mask::Bias => Some((Tensor::rand([heads, queries, keys], device) - 0.2).relu().log()),
            };
            if plain {
                let addend = match mask {
                    Some(seen) if self.mask == Mask::Padding => seen.where_cond(0.0, f64::NEG_INFINITY),
                    addend => addend.unwrap_or_else(|| Tensor::zeros(1, device)),
                };
                mask = Some(addend.with_grad());
            }
            let mut options = Attention::new().is_causal(self.causal).dropout_p(self.dropout).enable_gqa(true);
            options =
                mask.iter().fold(self.valid.into_iter().fold(options, Attention::valid_keys), Attention::attn_mask);
            let output = query.scaled_dot_product_attention_with(&key, &value, options);
            let [of_query, of_key, of_value] = Grad::weighted(&output, &cotangent.detach()).wrt([&query, &key, &value]);
            [output.detach(), of_query, of_key, of_value]
        })
    }

    /// The name of each result, what the kernels give, and what the plain operations do.
    fn results(&self, dtype: DType) -> impl Iterator<Item = (&str, Vec<f32>, Vec<f32>)> {
        let (got, want) = (self.run(dtype, &device(), false), self.run(dtype, &Device::cpu().unwrap(), true));
        assert!(got.iter().all(|result| result.dtype() == dtype));
        let names = ["output", "gradient of the query", "gradient of the key", "gradient of the value"];
        names.into_iter().zip(got).zip(want).map(|((name, got), want)| (name, floats(&got), floats(&want)))
    }
}

#[test]
fn attention_and_its_gradients_match_the_plain_operations_at_ragged_sizes() {
    for case in cases(&[EVERYTHING, ONE_QUERY]) {
        for (name, got, want) in case.results(DType::F32) {
            let want: Vec<_> = want.into_iter().map(f64::from).collect();
            assert_eq!(mismatch(&got, &want), None, "the {name} of {case:?}");
        }
    }
}

#[test]
fn attention_in_half_types_is_off_by_no_more_than_their_rounding() {
    let f16 = cases(&[Case { lengths: [45, 45], widths: [8, 8], ..CAUSAL }]);
    let all = f16.into_iter().map(|case| (case, DType::F16, 1.0 / 1024.0));
    for (case, dtype, epsilon) in all.chain(cases(&[]).into_iter().map(|case| (case, DType::BF16, 1.0 / 128.0))) {
        for (name, got, want) in case.results(dtype) {
            let allowed = 2.0 * epsilon * want.iter().fold(0.0_f32, |largest, x| largest.max(x.abs()));
            let wrong = got.iter().zip(&want).find(|(got, want)| !(0.0..=allowed).contains(&(*got - *want).abs()));
            assert_eq!(wrong, None, "the {name} of {case:?} in {dtype}");
        }
    }
}

#[test]
fn attention_gives_the_same_bits_on_any_number_of_threads() {
    // With three threads, the one shared head is too few for a task to take it whole.
    let case = Case { heads: [1, 2, 1], lengths: [150, 230], valid: Some(211), ..EVERYTHING };
    let digest = |threads| {
        tefra_tests::stderr_alone(&[("TEFRA_THREADS", threads)], || {
            let results = case.run(DType::F32, &Device::cpu().unwrap(), false);
            let bits = results.iter().flat_map(floats).map(|x| u64::from(x.to_bits()));
            eprint!("digest {}", bits.fold(0_u64, |digest, bits| digest.wrapping_mul(1_000_003).wrapping_add(bits)));
        })
    };
    if let Some(one) = digest("1") {
        assert!(one.starts_with("digest"), "{one}");
        assert_eq!(Some(one), digest("3"));
    }
}

#[test]
fn attention_that_falls_wholly_on_one_key_gives_queries_and_keys_no_gradient() {
    let random = |rows: usize| Tensor::randn([rows, 24], &device()) * 100.0;
    for keys in [1, 5] {
        let [query, key] =
            [(); 2].map(|()| (Tensor::eye(5, &device()) * 100.0).narrow(0, 0, keys).repeat([1, 2]).with_grad());
        let output = query.repeat([2, 1]).scaled_dot_product_attention(&key, &random(keys));
        for gradient in Grad::weighted(&output, &random(2 * keys)).wrt([&query, &key]) {
            assert_eq!(floats(&gradient), vec![0.0; 10 * keys]);
        }
    }
}

#[test]
fn attention_never_reads_the_keys_beyond_the_valid_ones() {
    for queries in [2, 1] {
        let query = Tensor::zeros([queries, 4], &device()).with_grad();
        let cache = Tensor::new([2.0, 4.0, f32::NAN], &device()).unsqueeze(1).repeat([1, 4]).with_grad();
        let output = query.scaled_dot_product_attention_with(&cache, &cache, Attention::new().valid_keys(2));
        let [of_query, of_cache] = Grad::of(&output.sum(..)).wrt([&query, &cache]);
        assert_close(&output, &vec![3.0; 4 * queries]);
        assert_close(&of_query, &vec![2.0; 4 * queries]);
        assert_close(&of_cache, &[0.5, 0.5, 0.0].map(|slope| [slope * queries as f64; 4]).concat());
    }
    let x = Tensor::zeros([3, 4], &device());
    let (message, _) =
        panic_of(|| x.scaled_dot_product_attention_with(&x, &x, Attention::new().valid_keys(4))).unwrap();
    assert!(message.contains("valid_keys is 4, but the keys have shape [3, 4]"), "{message}");
}

#[test]
fn a_nan_in_a_query_reaches_its_output_and_no_other() {
    let query = Tensor::new([[0.0; 4], [f32::NAN; 4]], &device());
    let value = Tensor::new([[2.0; 4], [4.0; 4], [9.0; 4]], &device());
    let output = query.scaled_dot_product_attention_with(&value, &value, Attention::new().valid_keys(2));
    assert_close(&output, &[[3.0; 4], [f64::NAN; 4]].concat());
}

#[test]
fn attention_drops_each_weight_independently_and_anew() {
    const SIZE: usize = 256;
    let cpu = Device::cpu().unwrap();
    let (same, identity) = (Tensor::zeros([2, SIZE, 1], &cpu), Tensor::eye(SIZE, &cpu));
    let draw = || same.scaled_dot_product_attention_with(&same, &identity, Attention::new().dropout_p(0.25));
    let [first, second] = RandomState::new(3, 0).apply(|| [draw(), draw()].map(|weights| weights * SIZE));
    assert!(
        floats(&first).iter().all(|&weight| weight == 0.0 || approx::abs_diff_eq!(weight, 1.0 / 0.75, epsilon = 1e-6))
    );

    // Each has mean 0 and variance 1, and so has any product of independent ones.
    let [first, second] = [first, second].map(|weights| (weights - 1.0) * 3_f64.sqrt());
    let (across, down) = (&first * first.roll(1, 2), &first * first.roll(1, 1));
    let corners = &across * across.roll(1, 1);
    let products = [first.clone(), &first * second, &first * first.flip(0), across, down, corners];
    for (number, product) in products.iter().enumerate() {
        let mean = product.mean(..).item::<f32>().unwrap();
        assert!(mean.abs() < 4.0 / SIZE as f32, "product {number} has mean {mean}");
    }
}

#[test]
fn second_derivatives_of_attention_are_those_of_the_plain_operations() {
    let cpu = Device::cpu().unwrap();
    let curvature = |plain: bool| {
        RandomState::new(5, 0).apply(|| {
            let x = Tensor::randn([4, 6, 3], &cpu).with_grad();
            let zeros = Tensor::zeros(6, &cpu);
            let options = Attention::new().attn_mask(&if plain { zeros.with_grad() } else { zeros });
            let options = options.is_causal(true).valid_keys(5).dropout_p(0.2).enable_gqa(true);
            let output = x.i((.., ..4)).scaled_dot_product_attention_with(&x.i(..2), &x.i(2..), options);
            let [slope] = Grad::of(&output.square().sum(..)).differentiable().wrt([&x]);
            let [curvature] = Grad::of(&slope.square().sum(..)).wrt([&x]);
            curvature
        })
    };
    assert_close(&curvature(false), &floats(&curvature(true)).into_iter().map(f64::from).collect::<Vec<_>>());
}

#[test]
fn the_memory_of_attention_is_linear_in_the_length() {
    if is_slow() {
        return;
    }
    alone(&[], || {
        let peak = |length: usize| {
            let x = Tensor::randn([1, 1, length, 8], &device()).with_grad();
            let seen = Tensor::arange(length, &device()).gt(2);
            let options = Attention::new().is_causal(true).dropout_p(0.1).attn_mask(&seen);
            device().reset_peak_bytes();
            floats(x.scaled_dot_product_attention_with(&x, &x, options).sum(..).backward().get(&x).unwrap());
            device().counters().peak_bytes
        };
        // The scores alone would be 128 times the input.
        let (short, long) = (peak(512), peak(1024));
        assert!(long <= 2 * short + 4096 && long < 12 * 1024 * 8 * 4, "{short} bytes, and then {long}");
    });
}

#[test]
fn attention_stores_its_gradients_straight_into_that_of_a_joint_projection() {
    alone(&[], || {
        let run = |flushes: bool| {
            let joint = RandomState::new(1, 0).apply(|| Tensor::randn([2, 9, 3 * 4 * 8], &device())).with_grad();
            let parts = joint.chunk(3, -1);
            let [q, k, v] = [0, 1, 2].map(|part| parts[part].unflatten(-1, [4, 8]).transpose(1, 2));
            let mixed = q.scaled_dot_product_attention(&k, &v).transpose(1, 2).flatten(2, 3);
            let cotangent = mixed.detach().sin();
            let apart = flushes.then(|| Grad::weighted(&mixed, &cotangent).wrt([&parts[0], &parts[1], &parts[2]]));
            tefra::flush().unwrap();
            let before = device().counters().dispatches;
            let [gradient] = apart
                .map_or_else(|| Grad::weighted(&mixed, &cotangent).wrt([&joint]), |apart| [Tensor::cat(&apart, -1)]);
            (floats(&gradient), device().counters().dispatches - before)
        };
        let (gradient, dispatches) = run(false);
        assert_eq!(gradient, run(true).0);
        // One for the deltas, and then one for all gradients on the CPU, or two on a GPU.
        assert_eq!(dispatches, if device() == Device::cpu().unwrap() { 2 } else { 3 });
    });
}

#[test]
fn a_checkpoint_around_attention_gives_the_same_bits() {
    let gradient = |checkpointed: bool| {
        RandomState::new(2, 0).apply(|| {
            let x = Tensor::randn([2, 9, 4], &Device::cpu().unwrap()).with_grad();
            let options = Attention::new().is_causal(true).dropout_p(0.3);
            let attend = |x: &Tensor| x.sin().scaled_dot_product_attention_with(x, &x.cos(), options).square();
            let output = if checkpointed { x.checkpoint(attend) } else { attend(&x) };
            floats(output.sum(..).backward().get(&x).unwrap())
        })
    };
    assert_eq!(gradient(true), gradient(false));
}

#[test]
fn a_sliding_window_gives_what_its_mask_does_with_gradients() {
    tefra::seed(0);
    // Queries, keys, valid keys, and the window: in several blocks, after a cache, and for one token.
    for (queries, keys, valid, window) in [(600, 600, 600, 70), (300, 768, 610, 260), (1, 256, 200, 9), (5, 256, 5, 3)]
    {
        let [q, k, v] = [(4, queries), (2, keys), (2, keys)]
            .map(|(heads, time)| Tensor::randn([1, heads, time, 8], &device()).with_grad());
        let distance =
            Tensor::arange(queries, &device()).unsqueeze(1) + (valid - queries) - Tensor::arange(keys, &device());
        let bias = Tensor::randn(keys, &device());
        let plain = Attention::new().is_causal(true).enable_gqa(true);
        let plain = if valid < keys { plain.valid_keys(valid) } else { plain };
        let results = |options| {
            let output = q.scaled_dot_product_attention_with(&k, &v, options);
            let gradients = Grad::of(&output.square().sum(..)).wrt([&q, &k, &v]);
            Tensor::cat(gradients.iter().chain([&output]).map(|x| x.flatten(0, -1)), 0)
        };
        for (own, joined) in [
            (bias.gt(-1), bias.gt(-1) & distance.lt(window)),
            (bias.clone(), distance.lt(window).where_cond(&bias, f32::NEG_INFINITY)),
        ] {
            let difference = results(plain.clone().sliding_window(window).attn_mask(&own))
                - results(plain.clone().attn_mask(&joined));
            assert!(floats(&difference).iter().all(|x| x.abs() < 1e-4), "{queries} queries, window {window}");
        }
    }
}

#[test]
fn a_sliding_window_takes_work_that_is_linear_in_the_length() {
    let flops = |length: usize| {
        let x = Tensor::zeros([1, 1, length, 8], &tefra_tests::cpu());
        let attend = || {
            floats(&x.scaled_dot_product_attention_with(&x, &x, Attention::new().is_causal(true).sliding_window(100)))
        };
        let (_, report) = tefra::profile::run(&x.device(), attend).unwrap();
        report.by_kernel.iter().map(|row| row.flops).sum::<u64>()
    };
    alone(&[], || assert!(flops(4096) < 5 * flops(1024)));
}
