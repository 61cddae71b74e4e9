//! The gradient rules of composed operations. They are the same on every device, so the CPU checks them.

use approx::abs_diff_eq;
use tefra::Grad;
use tefra::prelude::*;
use tefra_tests::conformance::is_internal;
use tefra_tests::{alone, cpu, floats};

/// A function of an input `[2, 4, 3]` and of two vectors `[4]`.
type Function = fn(&Tensor, &Tensor, &Tensor) -> Tensor;

fn labels(x: &Tensor) -> Tensor {
    Tensor::new([[0, 3, 1], [2, -100, 2]], &x.device())
}

fn indices(x: &Tensor) -> Tensor {
    Tensor::new([3, 0, 3, 1], &x.device())
}

/// A matrix `[4, 4]` with a large diagonal.
fn dominant(w: &Tensor, b: &Tensor) -> Tensor {
    w.outer(b) * 0.5 + (w.ones_like() * 6.0).diag(0)
}

const FUNCTIONS: &[(&str, Function)] = &[
    ("sigmoid", |x, _, _| x.sigmoid()),
    ("logsigmoid", |x, _, _| x.logsigmoid()),
    ("silu", |x, _, _| x.silu()),
    ("gelu", |x, _, _| x.gelu()),
    ("gelu with tanh", |x, _, _| x.gelu_with(Approximate::Tanh)),
    ("softplus", |x, _, _| x.softplus()),
    ("mish", |x, _, _| x.mish()),
    ("elu", |x, _, _| x.elu_with(0.7)),
    ("hardswish", |x, _, _| x.hardswish()),
    ("rsqrt", |x, _, _| (x + 3.0).rsqrt()),
    ("clamp", |x, w, b| x.transpose(1, 2).clamp(w * 0.01 - 0.63, b * 0.01 + 0.8)),
    ("softmax", |x, _, _| x.softmax(1)),
    ("log_softmax", |x, _, _| x.log_softmax(-1)),
    ("logsumexp", |x, _, _| x.logsumexp([0, 2])),
    ("std", |x, _, _| x.std(1)),
    ("vector_norm", |x, _, _| x.vector_norm_with(1, 3.0)),
    ("max", |x, _, _| x.max(1).0),
    ("topk", |x, _, _| x.topk(2, 1).0),
    ("layer_norm", |x, w, b| x.transpose(1, 2).layer_norm(4, Some(w), Some(b), 1e-5)),
    ("layer_norm without a weight", |x, _, b| x.transpose(1, 2).layer_norm(4, None, Some(b), 1e-5)),
    ("rms_norm", |x, w, _| x.transpose(1, 2).rms_norm(4, Some(w), 1e-5)),
    ("group_norm", |x, w, b| x.group_norm(2, Some(w), Some(b), 1e-5)),
    ("batch_norm", |x, w, b| x.batch_norm(None, Some(w), Some(b), BatchNormOptions::new().training(true))),
    ("cosine_similarity", |x, w, _| x.cosine_similarity(&w.unsqueeze(1), 1)),
    ("cross_entropy", |x, _, _| x.cross_entropy(&labels(x))),
    ("cross_entropy of each", |x, _, _| {
        x.cross_entropy_with(&labels(x), CrossEntropy::new().reduction(Reduction::None))
    }),
    ("cross_entropy with options", |x, w, _| {
        x.cross_entropy_with(&labels(x), CrossEntropy::new().weight(&w.exp()).label_smoothing(0.2))
    }),
    ("binary_cross_entropy", |x, w, _| x.i((0, .., 0)).sigmoid().binary_cross_entropy(&w.sigmoid())),
    ("index_select", |x, _, _| x.index_select(1, &indices(x))),
    ("embedding", |x, _, _| indices(x).embedding(&x.i(0))),
    ("scatter", |x, w, _| x.flatten(0, -1).scatter(0, &indices(x), w)),
    ("scatter_add", |_, w, b| w.scatter_add(0, &indices(w), b)),
    ("tensor indices", |x, _, _| x.i((-1, indices(x), indices(x) % 3 - 1))),
    ("slice_assign", |x, w, _| x.slice_assign((1.., .., 1), w)),
    ("unbind", |x, _, _| Tensor::stack(x.flatten(0, 1).unbind(0).iter().rev(), 1)),
    ("pad", |x, _, _| x.pad_with([2, -1, 0, 1], PadMode::Reflect).roll(1, 1)),
    ("avg_pool2d", |x, _, _| x.avg_pool2d_with(2, AvgPool::new().stride(1).padding(1).count_include_pad(false))),
    ("adaptive_avg_pool2d", |x, _, _| x.adaptive_avg_pool2d([3, 2])),
    ("max_pool2d", |x, _, _| x.max_pool2d(2)),
    ("conv1d", |x, w, b| x.conv1d(&w.outer(b).unsqueeze(2), Some(b))),
    ("interpolate", |x, _, _| x.interpolate_with(Resize::Size(&[5]), Interpolate::new().mode(Interpolation::Cubic))),
    ("group_norm of many pixels", |x, w, b| {
        Tensor::cat([x, &x.sin(), &x.square()], 2).repeat([1, 1, 2]).group_norm(2, Some(w), Some(b), 1e-5)
    }),
    ("instance_norm", |x, w, b| x.instance_norm(None, Some(w), Some(b), BatchNormOptions::new())),
    ("asin and acos", |x, _, _| (x * 0.5).asin() + 2.0 * (x * 0.4).acos()),
    ("atan and atanh", |x, _, _| x.atan() + (x * 0.5).atanh()),
    ("sinh and cosh", |x, _, _| x.sinh() * 0.5 + x.cosh()),
    ("asinh and acosh", |x, _, _| x.asinh() + (x + 3.0).acosh()),
    ("exp2", |x, _, _| x.exp2()),
    ("erfc", |x, _, _| x.erfc()),
    ("erfinv", |x, _, _| (x * 0.5).erfinv()),
    ("lgamma", |x, _, _| (x * 0.5 + 4.0).lgamma()),
    ("logit", |x, _, _| (x * 0.25 + 0.5).logit()),
    ("selu", |x, _, _| x.selu()),
    ("prelu", |x, w, _| x.prelu(w)),
    ("logaddexp", |x, w, _| x.logaddexp(w.unsqueeze(1))),
    ("hypot", |x, w, _| x.hypot(w.unsqueeze(1) + 3.0)),
    ("xlogy", |x, w, _| x.xlogy(w.unsqueeze(1) + 4.0)),
    ("cumprod", |x, _, _| x.cumprod(1)),
    ("cummax", |x, _, _| x.cummax(1).0),
    ("logcumsumexp", |x, _, _| x.logcumsumexp(1)),
    ("median", |x, _, _| x.median(1).0),
    ("quantile", |x, _, _| x.quantile(0.3, 1)),
    ("nanmean", |x, _, _| x.nanmean(1)),
    ("scatter_reduce", |_, w, b| w.scatter_reduce(0, &indices(w), b, ScatterReduce::Prod)),
    ("index_put", |x, w, _| x.flatten(0, -1).index_put([indices(x)], w)),
    ("masked_scatter", |x, w, _| w.masked_scatter(&indices(x).gt(0), x)),
    ("cdist", |x, _, _| x.i(0).cdist(&x.i(1))),
    ("cross", |x, _, _| x.i(0).cross(&x.i(1), 1)),
    ("conv3d", |x, w, b| x.unsqueeze(0).conv3d(&w.outer(b).reshape([2, 1, 2, 2, 2]), None)),
    ("max_pool3d", |x, _, _| x.unsqueeze(0).max_pool3d(2)),
    ("grid_sample", |x, w, b| {
        x.unsqueeze(0).grid_sample(&(Tensor::stack([w, b], 1) * 0.13 + 0.5).reshape([1, 2, 2, 2]))
    }),
    ("fold", |x, _, _| x.im2col(2).fold([4, 3], 2)),
    ("embedding_bag", |x, w, _| {
        let options = Bags::new().mode(BagMode::Sum).per_sample_weights(&w.reshape([2, 2]));
        indices(x).reshape([2, 2]).embedding_bag_with(&x.i(0), None, options)
    }),
    ("triplet_margin_loss", |x, w, _| x.i(0).triplet_margin_loss(&(x.i(1) + 2.0), &(w.unsqueeze(1) + x.i(1)))),
    ("rfft and irfft", |x, _, _| x.rfft(1).sin().irfft(1)),
    ("stft", |x, w, _| x.flatten(1, 2).stft_with(4, Stft::new().window(w))),
    ("solve", |x, w, b| dominant(w, b).solve(x)),
    ("solve_triangular", |x, w, b| dominant(w, b).solve_triangular(x, false)),
    ("inv", |_, w, b| dominant(w, b).inv()),
    ("slogdet", |_, w, b| dominant(w, b).slogdet().1 / 7.0),
    ("cholesky", |_, w, b| (dominant(w, b) + dominant(b, w)).cholesky()),
    ("einsum", |x, w, b| Tensor::einsum("aij,i,k->kja", [x, w, b])),
    ("attention", |x, _, _| {
        x.scaled_dot_product_attention_with(&x.flip(0), &x.flip(2), Attention::new().is_causal(true))
    }),
];

/// Distinct numbers between -1.6 and 1.6, none near zero or another, so that a small step crosses no kink.
fn spread(count: usize, salt: usize) -> Tensor {
    let values: Vec<_> = (0..count).map(|at| ((at * 13 + salt) % 32) as f32 * 0.1 - 1.55).collect();
    Tensor::from_slice(&values, count, &cpu())
}

/// The function of one vector that holds all three arguments.
fn call(function: Function, packed: &Tensor) -> Tensor {
    let parts = packed.split_with_sizes([24, 4, 4], 0);
    function(&parts[0].reshape([2, 4, 3]), &parts[1], &parts[2])
}

/// A loss and its gradient. The square makes the gradient that reaches each rule depend on the input too.
fn loss_and_gradient(function: Function, packed: &Tensor, differentiable: bool) -> (Tensor, Tensor) {
    let output = call(function, packed).flatten(0, -1);
    let loss = (&output * spread(output.numel(), 5) + output.square() * 0.25).sum(..);
    let grad = if differentiable { Grad::of(&loss).differentiable() } else { Grad::of(&loss) };
    let [gradient] = grad.wrt([packed]);
    (loss, gradient)
}

#[track_caller]
fn assert_near(what: &str, got: &[f32], want: &[f32], tolerance: f32) {
    let scale = want.iter().fold(0.0_f32, |largest, value| largest.max(value.abs()));
    assert!(scale > 0.0 && got.len() == want.len(), "{what}: {got:?}, expected {want:?}");
    let is_near = got.iter().zip(want).all(|(got, want)| abs_diff_eq!(got, want, epsilon = tolerance * scale));
    assert!(is_near, "{what}: {got:?}, expected {want:?}");
}

#[test]
fn first_and_second_derivatives_match_finite_differences() {
    const STEP: f64 = 1.0 / 128.0;
    for &(name, function) in FUNCTIONS {
        let (x, direction) = (spread(32, 0).with_grad(), spread(32, 9) * 0.5);
        let at = |offset: Tensor| loss_and_gradient(function, &(x.detach() + offset).with_grad(), false);
        let slope = |unit: &Tensor| floats(&((at(unit * STEP).0 - at(unit * -STEP).0) / (2.0 * STEP)))[0];
        let slopes: Vec<_> = Tensor::eye(32, &cpu()).unbind(0).iter().map(slope).collect();
        assert_near(name, &floats(&at(x.zeros_like()).1), &slopes, 2e-3);

        let gradient = loss_and_gradient(function, &x, true).1;
        assert_near(&format!("{name}, differentiable"), &floats(&gradient), &slopes, 2e-3);
        let [second] = Grad::weighted(&gradient, &direction).wrt([&x]);
        let change = (at(&direction * STEP).1 - at(&direction * -STEP).1) / (2.0 * STEP);
        assert_near(&format!("{name}, second order"), &floats(&second), &floats(&change), 2e-3);
    }
}

#[test]
fn half_types_keep_their_dtype_and_stay_near_f32() {
    for &(name, function) in FUNCTIONS {
        for (dtype, epsilon) in [(DType::F16, 1.0 / 1024.0), (DType::BF16, 1.0 / 128.0)] {
            let half = spread(32, 0).to_dtype(dtype).with_grad();
            let full = half.detach().to_dtype(DType::F32).with_grad();
            let (output, gradient) = (call(function, &half), loss_and_gradient(function, &half, false).1);
            assert_eq!((output.dtype(), gradient.dtype()), (dtype, dtype), "{name}");
            assert_near(name, &floats(&output), &floats(&call(function, &full)), 2.0 * epsilon);
            assert_near(name, &floats(&gradient), &floats(&loss_and_gradient(function, &full, false).1), 4.0 * epsilon);
        }
    }
}

#[test]
fn every_kernel_is_filed_under_the_scripts_line() {
    alone(&[], || {
        cpu().decisions().set_capacity(usize::MAX);
        for &(_, function) in FUNCTIONS {
            floats(&loss_and_gradient(function, &spread(32, 0).with_grad(), false).1);
        }
        let sources: Vec<_> = cpu().decisions().decisions().iter().filter_map(|decision| decision.source).collect();
        assert!(sources.len() > FUNCTIONS.len());
        assert_eq!(sources.iter().find(|site| is_internal(&site.info().file)).map(ToString::to_string), None);
    });
}
