//! Operators against values worked out by hand.

use tefra::options::{
    Addmm, Attention, AvgPool, BatchNormOptions, Conv, ConvTranspose, CrossEntropy, HuberLoss, Interpolate,
    Interpolation, KlDiv, MaxPool, Order, PadMode, Reduction, Resize, Rounding,
};
use tefra::prelude::*;
use tefra_tests::{assert_close, device, panic_of, tensor};

const LN_2: f64 = std::f64::consts::LN_2;

fn integers(x: &Tensor) -> Vec<i64> {
    x.to_vec().unwrap()
}

/// The numbers from 1, in a shape.
fn counting<const N: usize>(shape: [usize; N]) -> Tensor {
    tensor(&(1..=shape.iter().product::<usize>()).map(|value| value as f32).collect::<Vec<_>>(), shape)
}

#[test]
fn division_rounds_and_remainders_take_signs_as_in_python() {
    let (a, b) = (Tensor::new([7_i64, -7, 7, -7], &device()), Tensor::new([2_i64, 2, -2, -2], &device()));
    assert_close(&(&a / &b), &[3.5, -3.5, -3.5, 3.5]);
    assert_eq!(integers(&a.div_with(&b, Rounding::Floor)), [3, -4, -4, 3]);
    assert_eq!(integers(&a.div_with(&b, Rounding::Trunc)), [3, -3, -3, 3]);
    assert_eq!(integers(&(&a % &b)), [1, 1, -1, -1]);
    assert_eq!(integers(&a.fmod(&b)), [1, -1, 1, -1]);
    assert_close(&(7.5 % &b), &[1.5, 1.5, -0.5, -0.5]);
    assert_close(&tensor(&[1.0], 1).div_with(0.1, Rounding::Floor), &[9.0]);
    let (bases, exponents) =
        (Tensor::new([3_i64, -2, -1, 5, 0], &device()), Tensor::new([39, 5, -3, -1, 0], &device()));
    assert_eq!(integers(&bases.pow(exponents)), [3_i64.pow(39), -32, -1, 0, 1]);
}

#[test]
fn reductions_take_one_axis_several_or_all() {
    let x = tensor(&[3.0, 1.0, 2.0, 0.0, 5.0, 5.0], [2, 3]);
    assert_eq!((x.sum(keepdim(..)).shape(), x.prod(keepdim(0)).shape()), (&[1, 1][..], &[1, 3][..]));
    assert_close(&x.prod(1), &[6.0, 0.0]);
    assert_close(&x.var(1), &[1.0, 25.0 / 3.0]);
    assert_close(&x.vector_norm([0, 1]), &[8.0]);
    assert_close(&x.cumsum(0), &[3.0, 1.0, 2.0, 3.0, 6.0, 7.0]);
    assert_close(&x.all(1), &[1.0, 0.0]);
    assert_eq!((integers(&x.argmax(..)), integers(&x.min(1).1)), (vec![4], vec![1, 0]));
    assert_eq!(integers(&x.argsort_with(1, Order::Descending)), [0, 2, 1, 1, 2, 0]);
    assert_close(&x.topk_with(2, 1, Order::Ascending).0, &[1.0, 2.0, 0.0, 5.0]);
    assert_close(&x.i((.., ..0)).logsumexp(1), &[f64::NEG_INFINITY; 2]);
}

#[test]
fn rearrangements_move_each_element_where_pytorch_does() {
    let (x, row) = (counting([2, 3]), counting([3]));
    assert_close(&x.roll(1, ..), &[6.0, 1.0, 2.0, 3.0, 4.0, 5.0]);
    assert_close(&x.diagonal_with(1, 0, 1), &[2.0, 6.0]);
    assert_close(&x.triu(1), &[0.0, 2.0, 3.0, 0.0, 0.0, 6.0]);
    assert_close(&row.unfold(0, 2, 1), &[1.0, 2.0, 2.0, 3.0]);
    assert_close(&row.repeat(2), &[1.0, 2.0, 3.0, 1.0, 2.0, 3.0]);
    assert_close(&row.repeat_interleave(2, 0), &[1.0, 1.0, 2.0, 2.0, 3.0, 3.0]);
    assert_close(&Tensor::cat(x.chunk(2, 1).iter().rev(), 1), &[3.0, 1.0, 2.0, 6.0, 4.0, 5.0]);
    assert_close(&row.pad([2, -1]), &[0.0, 0.0, 1.0, 2.0]);
    assert_close(&row.pad_with([2, 1], PadMode::Reflect), &[3.0, 2.0, 1.0, 2.0, 3.0, 2.0]);
    assert_close(&row.pad_with([2, 1], PadMode::Replicate), &[1.0, 1.0, 1.0, 2.0, 3.0, 3.0]);
    assert_close(&row.pad_with([2, 1], PadMode::Circular), &[2.0, 3.0, 1.0, 2.0, 3.0, 1.0]);
}

#[test]
fn repeated_indices_add_up_or_leave_the_last() {
    let (x, index) = (counting([2, 3]), Tensor::new([[2, 2], [0, 1]], &device()));
    assert_close(&x.gather(1, &index), &[3.0, 3.0, 4.0, 5.0]);
    assert_close(&x.scatter(1, &index, -&x), &[1.0, 2.0, -2.0, -4.0, -5.0, 6.0]);
    assert_close(&x.scatter_add(1, &index, &x), &[1.0, 2.0, 6.0, 8.0, 10.0, 6.0]);
    let table = counting([3, 1]).with_grad();
    assert_close(index.embedding_with(&table, -3).sum(..).backward().get(&table).unwrap(), &[0.0, 1.0, 2.0]);
    assert_eq!(integers(&index.i(1).one_hot_inferred().unwrap()), [1, 0, 0, 1]);
}

#[test]
fn products_contract_the_axes_that_they_name() {
    let (x, row) = (counting([2, 2]), counting([2]));
    assert_close(&Tensor::einsum("ii", [&x]), &[5.0]);
    assert_close(&Tensor::einsum("...j, j", [&x, &row]), &[5.0, 11.0]);
    assert_close(&Tensor::einsum("ij,jk,k->ki", [&x, &x, &row]), &[7.0, 15.0, 20.0, 44.0]);
    assert_close(&row.addmm(&x, &x), &[8.0, 12.0, 16.0, 24.0]);
    assert_close(&(row * f64::NAN).addmm_with(&x, &x, Addmm::new().beta(0).alpha(2)), &[14.0, 20.0, 30.0, 44.0]);
}

#[test]
fn windows_slide_with_their_stride_and_padding() {
    let (image, ones) = (counting([1, 3, 3]), tensor(&[1.0; 4], [1, 1, 2, 2]));
    assert_close(&image.conv2d(&ones, Some(&tensor(&[0.5], 1))), &[12.5, 16.5, 24.5, 28.5]);
    assert_close(&image.conv2d_with(&ones, None, Conv::new().stride(2).padding(1)), &[1.0, 5.0, 11.0, 28.0]);
    assert_close(
        &counting([1, 3]).conv1d_with(&ones.i(0).narrow(1, 0, 1), None, Conv::new().same_padding()),
        &[3.0, 5.0, 3.0],
    );
    let options = ConvTranspose::new().stride([1, 2]).output_padding([0, 1]);
    assert_close(
        &counting([1, 1, 2]).conv_transpose2d_with(&ones.narrow(2, 0, 1), None, options),
        &[1.0, 1.0, 2.0, 2.0, 0.0],
    );
    assert_close(&image.max_pool2d_with(2, MaxPool::new().ceil_mode(true)), &[5.0, 6.0, 8.0, 9.0]);
    assert_close(&image.avg_pool2d_with(2, AvgPool::new().padding(1)), &[0.25, 1.25, 2.75, 7.0]);
    assert_close(&image.avg_pool2d_with(2, AvgPool::new().padding(1).count_include_pad(false)), &[1.0, 2.5, 5.5, 7.0]);
    assert_close(&image.adaptive_avg_pool2d([2, 1]), &[3.5, 6.5]);
    let linear = Interpolate::new().mode(Interpolation::Linear);
    assert_close(&counting([1, 1, 2]).interpolate_with(Resize::Size(&[4]), linear), &[1.0, 1.25, 1.75, 2.0]);
}

#[test]
fn batch_norm_updates_its_running_statistics_only_in_training() {
    let (x, mut mean, mut variance) = (tensor(&[1.0, 5.0], [2, 1]).with_grad(), tensor(&[1.0], 1), tensor(&[0.0], 1));
    let options = BatchNormOptions::new().momentum(0.5).eps(0.0);
    assert_close(
        &x.batch_norm(Some((&mut mean, &mut variance)), None, None, options.clone().training(true)),
        &[-1.0, 1.0],
    );
    assert_close(&x.batch_norm(Some((&mut mean, &mut variance)), None, None, options), &[-0.5, 1.5]);
    assert_close(&Tensor::cat([&mean, &variance], 0), &[2.0, 4.0]);
    assert!(!mean.requires_grad() && !variance.requires_grad());
}

#[test]
fn attention_scales_its_scores_and_shares_grouped_heads() {
    let (query, key) = (tensor(&[0.0, 1.0, 0.0, 1.0], [4, 1, 1]), tensor(&[0.0, 1.0, 1.0, 0.0], [2, 2, 1]));
    let options = Attention::new().scale(3.0_f64.ln()).enable_gqa(true);
    assert_close(
        &query.scaled_dot_product_attention_with(&key, &counting([2, 2, 1]), options),
        &[1.5, 1.75, 3.5, 3.25],
    );
}

#[test]
fn classification_losses_weigh_smooth_and_ignore() {
    let probabilities = tensor(&[0.5, 0.25, 0.25, 0.125, 0.375, 0.5, 0.25, 0.25, 0.5], [3, 3]);
    let (logits, labels) = (probabilities.log(), Tensor::new([1_u8, 2, 0], &device()));
    let loss = |options| logits.cross_entropy_with(&labels, options);
    assert_close(&logits.cross_entropy(&labels), &[5.0 / 3.0 * LN_2]);
    assert_close(&loss(CrossEntropy::new().ignore_index(0)), &[1.5 * LN_2]);
    assert_close(&loss(CrossEntropy::new().weight(&counting([3]))), &[1.5 * LN_2]);
    assert_close(&loss(CrossEntropy::new().label_smoothing(0.3).reduction(Reduction::None)).i(0), &[1.9 * LN_2]);
    assert_close(&logits.i(0).cross_entropy(&probabilities.i(0)), &[1.5 * LN_2]);
    assert_close(&logits.nll_loss(&labels), &[5.0 / 3.0 * LN_2]);
    assert_close(&logits.accuracy(&labels), &[1.0 / 3.0]);
}

#[test]
fn element_wise_losses_follow_their_formulas() {
    let (x, target) = (tensor(&[0.5, -3.0], 2), tensor(&[0.0, 1.0], 2));
    assert_close(&x.mse_loss(&target), &[8.125]);
    assert_close(&x.l1_loss_with(&target, Reduction::Sum), &[4.5]);
    assert_close(&x.smooth_l1_loss(&target), &[1.8125]);
    assert_close(&x.huber_loss_with(&target, HuberLoss::new().delta(2.0).reduction(Reduction::None)), &[0.125, 6.0]);
    assert_close(&tensor(&[0.5, 0.0], 2).binary_cross_entropy(&target), &[(LN_2 + 100.0) / 2.0]);
    assert_close(&tensor(&[0.0, -500.0], 2).binary_cross_entropy_with_logits(&target), &[(LN_2 + 500.0) / 2.0]);
    assert_close(&x.kl_div_with(&target, KlDiv::new().reduction(Reduction::Sum)), &[3.0]);
}

#[test]
fn every_loss_takes_a_bare_reduction() {
    let (halves, labels) = (tensor(&[0.5; 4], [2, 2]), Tensor::new([0, 1], &device()));
    let (zeros, ones) = (halves.zeros_like(), halves.ones_like());
    assert_close(&zeros.cross_entropy_with(&labels, Reduction::Sum), &[2.0 * LN_2]);
    assert_close(&halves.nll_loss_with(&labels, Reduction::None), &[-0.5, -0.5]);
    assert_close(&halves.huber_loss_with(&ones, Reduction::Sum), &[0.5]);
    assert_close(&halves.smooth_l1_loss_with(&ones, Reduction::Sum), &[0.5]);
    assert_close(&halves.binary_cross_entropy_with(&ones, Reduction::Sum), &[4.0 * LN_2]);
    assert_close(&zeros.binary_cross_entropy_with_logits_with(&ones, Reduction::BatchMean), &[2.0 * LN_2]);
    assert_close(&halves.kl_div_with(&ones, Reduction::Sum), &[-2.0]);
}

#[test]
fn a_loss_stretches_either_operand_to_the_other() {
    let (matrix, row) = (counting([2, 2]), counting([2]));
    assert_close(&matrix.mse_loss(&row), &[2.0]);
    assert_close(&row.l1_loss(&matrix), &[1.0]);
    assert_close(&row.unsqueeze(0).mse_loss(&row), &[0.0]);
}

#[test]
fn binary_cross_entropy_is_nan_where_either_operand_is_no_probability() {
    let (good, mixed) = (tensor(&[0.5; 4], 4), tensor(&[-0.1, 0.0, 1.0, 1.1], 4));
    for (input, target) in [(&good, &mixed), (&mixed, &good)] {
        assert_close(&input.binary_cross_entropy_with(target, Reduction::None).isnan(), &[1.0, 0.0, 0.0, 1.0]);
    }
}

#[test]
fn each_mistake_panics_at_the_callers_line_and_names_its_cause() {
    let (x, ids) = (counting([2, 3]), Tensor::new([0_i64, 1, 0], &device()));
    let (image, kernel) = (counting([1, 2, 2]), counting([1, 1, 3, 3]));
    let mistakes: &[(&dyn Fn() -> Tensor, &str, u32)] = &[
        (&|| x.sum([0, -2]), "twice", line!()),
        (&|| x.i((.., ..0)).amax(1), "no elements", line!()),
        (&|| ids.mean(..), "floats", line!()),
        (&|| &ids % 0, "division by zero", line!()),
        (&|| ids.pow(-1), "negative powers", line!()),
        (&|| ids.to_dtype(DType::U8) + 300, "does not fit", line!()),
        (&|| x.i((0, 3)), "index 3", line!()),
        (&|| x.i((0, 0, 0)), "too many", line!()),
        (&|| x.i(x.gt(0)), "index_mask", line!()),
        (&|| x.slice_assign(0, &x), "[2, 3]", line!()),
        (&|| x.narrow(1, 2, 2), "do not fit", line!()),
        (&|| x.index_select(0, &x), "no vector", line!()),
        (&|| x.cross_entropy(&ids), "labels of shape [2]", line!()),
        (&|| x.i((.., ..1)).mse_loss(&x.i((.., 0))), "both be broadcast, to [2, 2]", line!()),
        (&|| x.i((.., 0)).huber_loss(&x.i((.., ..1))), "both be broadcast", line!()),
        (&|| Tensor::new([vec![1, 2], vec![3], vec![4, 5, 6]], &device()), "length 1, not 2", line!()),
        (&|| Tensor::cat([&x, &x.t()], 0), "[3, 2]", line!()),
        (&|| Tensor::einsum("ij,ij", [&x, &x.t()]), "[3, 2]", line!()),
        (&|| image.conv2d(&kernel, None), "[1, 1, 3, 3]", line!()),
        (&|| image.max_pool2d(3), "do not fit", line!()),
        (&|| x.layer_norm(2, None, None, 1e-5), "[2, 3]", line!()),
        (&|| x.scaled_dot_product_attention(&x.t(), &x), "[3, 2]", line!()),
        (&|| x.pad_with([3, 0], PadMode::Reflect), "too short", line!()),
        (&|| image.conv3d(&kernel, None), "a weight with 5 axes", line!()),
        (&|| x.max_pool3d(1), "[batch, channels, depth, height, width]", line!()),
        (&|| x.irfft(0), "[.., frequencies, 2]", line!()),
        (&|| x.stft_with(8, Stft::new().center(false)), "n_fft 8 is longer", line!()),
        (&|| x.inv(), "square matrices", line!()),
        (&|| image.solve(&x.t()), "[.., 2, k]", line!()),
        (&|| x.ctc_loss(&ids, &ids, &ids), "expected 1 input_lengths", line!()),
        (&|| ids.embedding_bag(&x, None), "a vector with offsets", line!()),
        (&|| x.kthvalue(4, 1).0, "4", line!()),
        (&|| x.bitwise_and(1), "bitwise_and", line!()),
        (&|| image.pixel_shuffle(2), "[1, 2, 2]", line!()),
        (&|| x.dropout(1.5), "1.5", line!()),
        (&|| Tensor::arange_with(0, 5, -1, &device()), "do not lead", line!()),
        (&|| Tensor::randint(3, 3, 1, &device()), "3..3", line!()),
    ];
    for (mistake, cause, line) in mistakes {
        let (message, at) = panic_of(mistake).unwrap_or_else(|| panic!("line {line} did not panic"));
        assert!(message.contains(cause), "line {line}: {message}");
        assert_eq!(at, format!("{}:{line}", file!()));
    }
}
