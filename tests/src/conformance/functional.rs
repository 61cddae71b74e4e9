//! The operators of `torch.nn.functional`, as calls of Tefra's.

use tefra::Tensor;
use tefra::options::{
    Approximate, Attention, AvgPool, BagMode, Bags, BatchNormOptions, Bce, BceWithLogits, Conv, ConvTranspose,
    CrossEntropy, CtcLoss, GridPadding, GridSample, HuberLoss, Interpolate, Interpolation, KlDiv, MarginLoss, MaxPool,
    NllLoss, Normalize, PadMode, Patches, Resize, SmoothL1Loss, Softplus, TripletMarginLoss,
};

use super::arguments::{Arguments, Parsed, Refusal};

/// Calls a builder's method, if there is a value for it.
pub fn set<B, T>(builder: B, method: impl FnOnce(B, T) -> B, value: Option<T>) -> B {
    match value {
        Some(value) => method(builder, value),
        None => builder,
    }
}

pub fn attention(a: &Arguments<'_>) -> Parsed<Tensor> {
    let options = Attention::new().is_causal(a.flag("is_causal")?).enable_gqa(a.flag("enable_gqa")?);
    let options = set(options, Attention::attn_mask, a.optional_tensor("attn_mask")?);
    let options = set(options, Attention::scale, a.optional("scale", Arguments::float)?);
    Ok(a.tensor("query")?.scaled_dot_product_attention_with(a.tensor("key")?, a.tensor("value")?, options))
}

pub fn apply(op: &str, x: &Tensor, a: &Arguments<'_>) -> Parsed<Tensor> {
    let (weight, bias) = (a.optional_tensor("weight")?, a.optional_tensor("bias")?);
    Ok(match op {
        "linear" => x.linear(a.tensor("weight")?, bias),
        "leaky_relu" => x.leaky_relu(a.float("negative_slope")?),
        "elu" => x.elu_with(a.float("alpha")?),
        "gelu" => match a.text("approximate")? {
            "none" => x.gelu(),
            "tanh" => x.gelu_with(Approximate::Tanh),
            _ => return Err(a.no_variant("approximate")),
        },
        "softplus" => x.softplus_with(Softplus::new().beta(a.float("beta")?).threshold(a.float("threshold")?)),
        "hardtanh" => x.hardtanh(a.float("min_val")?, a.float("max_val")?),
        "conv1d" => x.conv1d_with(a.tensor("weight")?, bias, convolution(a)?),
        "conv2d" => x.conv2d_with(a.tensor("weight")?, bias, convolution(a)?),
        "conv3d" => x.conv3d_with(a.tensor("weight")?, bias, convolution(a)?),
        "conv_transpose1d" => x.conv_transpose1d_with(a.tensor("weight")?, bias, transposed(a)?),
        "conv_transpose2d" => x.conv_transpose2d_with(a.tensor("weight")?, bias, transposed(a)?),
        "conv_transpose3d" => x.conv_transpose3d_with(a.tensor("weight")?, bias, transposed(a)?),
        "max_pool1d" => x.max_pool1d_with(a.integers("kernel_size")?, max_pool(a)?),
        "max_pool2d" => x.max_pool2d_with(a.integers("kernel_size")?, max_pool(a)?),
        "max_pool3d" => x.max_pool3d_with(a.integers("kernel_size")?, max_pool(a)?),
        "avg_pool1d" => x.avg_pool1d_with(a.integers("kernel_size")?, avg_pool(a)?),
        "avg_pool2d" => x.avg_pool2d_with(a.integers("kernel_size")?, avg_pool(a)?),
        "avg_pool3d" => x.avg_pool3d_with(a.integers("kernel_size")?, avg_pool(a)?),
        "adaptive_avg_pool1d" => x.adaptive_avg_pool1d(a.output_size(x)?),
        "adaptive_avg_pool2d" => x.adaptive_avg_pool2d(a.output_size(x)?),
        "adaptive_avg_pool3d" => x.adaptive_avg_pool3d(a.output_size(x)?),
        "adaptive_max_pool2d" => x.adaptive_max_pool2d(a.output_size(x)?),
        "interpolate" => interpolate(x, a)?,
        "grid_sample" => x.grid_sample_with(a.tensor("grid")?, grid_sample(a)?),
        "pixel_shuffle" => x.pixel_shuffle(a.count("upscale_factor")?),
        "pixel_unshuffle" => x.pixel_unshuffle(a.count("downscale_factor")?),
        "im2col" => x.im2col_with(a.integers("kernel_size")?, patches(a)?),
        "fold" => x.fold_with(a.integers("output_size")?, a.integers("kernel_size")?, patches(a)?),
        "pad" => x.pad_with(a.integers("pad")?, pad_mode("mode", a)?),
        "prelu" => x.prelu(a.tensor("weight")?),
        "embedding_bag" => x.embedding_bag_with(a.tensor("weight")?, a.optional_tensor("offsets")?, bags(a)?),
        "embedding" => match a.optional("padding_idx", Arguments::integer)? {
            Some(padding) => x.embedding_with(a.tensor("weight")?, padding),
            None => x.embedding(a.tensor("weight")?),
        },
        "layer_norm" => x.layer_norm(a.integers("normalized_shape")?, weight, bias, a.float("eps")?),
        "rms_norm" => {
            let eps = a.optional("eps", Arguments::float)?.unwrap_or(f32::EPSILON.into());
            x.rms_norm(a.integers("normalized_shape")?, weight, eps)
        }
        "group_norm" => x.group_norm(a.count("num_groups")?, weight, bias, a.float("eps")?),
        "batch_norm" | "instance_norm" => {
            let (mut mean, mut variance) =
                (a.optional_tensor("running_mean")?.cloned(), a.optional_tensor("running_var")?.cloned());
            if mean.is_some() != variance.is_some() {
                return Err(Refusal::Rejected("the running statistics come as a pair".into()));
            }
            let running = mean.as_mut().zip(variance.as_mut());
            let options = BatchNormOptions::new().momentum(a.float("momentum")?).eps(a.float("eps")?);
            match op {
                "batch_norm" => x.batch_norm(running, weight, bias, options.training(a.flag("training")?)),
                _ => x.instance_norm(running, weight, bias, options.training(a.flag("use_input_stats")?)),
            }
        }
        "normalize" => x.normalize_with(a.integers("dim")?, Normalize::new().p(a.float("p")?).eps(a.float("eps")?)),
        _ => loss(op, x, a.tensor("target")?, weight, a)?,
    })
}

fn convolution(a: &Arguments<'_>) -> Parsed<Conv> {
    let options =
        Conv::new().stride(a.integers("stride")?).dilation(a.integers("dilation")?).groups(a.count("groups")?);
    Ok(match a.text("padding") {
        Ok("same") => options.same_padding(),
        Ok("valid") => options,
        _ => options.padding(a.integers("padding")?),
    })
}

fn transposed(a: &Arguments<'_>) -> Parsed<ConvTranspose> {
    let options = ConvTranspose::new().stride(a.integers("stride")?).dilation(a.integers("dilation")?);
    Ok(options.padding(a.integers("padding")?).output_padding(a.integers("output_padding")?).groups(a.count("groups")?))
}

fn max_pool(a: &Arguments<'_>) -> Parsed<MaxPool> {
    let options = MaxPool::new().padding(a.integers("padding")?).dilation(a.integers("dilation")?);
    Ok(set(options, MaxPool::stride, a.pooling_stride()?).ceil_mode(a.flag("ceil_mode")?))
}

fn avg_pool(a: &Arguments<'_>) -> Parsed<AvgPool> {
    let options = AvgPool::new().padding(a.integers("padding")?).ceil_mode(a.flag("ceil_mode")?);
    let options = set(options, AvgPool::stride, a.pooling_stride()?).count_include_pad(a.flag("count_include_pad")?);
    Ok(set(options, AvgPool::divisor_override, a.optional("divisor_override", Arguments::integer)?))
}

fn patches(a: &Arguments<'_>) -> Parsed<Patches> {
    Ok(Patches::new().stride(a.integers("stride")?).padding(a.integers("padding")?).dilation(a.integers("dilation")?))
}

pub fn pad_mode(name: &str, a: &Arguments<'_>) -> Parsed<PadMode> {
    use PadMode::{Circular, Constant, Reflect, Replicate};
    let constant = Constant(a.optional("value", Arguments::scalar)?.unwrap_or(0.into()));
    a.variant(name, &[("constant", constant), ("reflect", Reflect), ("replicate", Replicate), ("circular", Circular)])
}

fn grid_sample(a: &Arguments<'_>) -> Parsed<GridSample> {
    use GridPadding::{Border, Reflection, Zeros};
    use Interpolation::{Cubic, Linear, Nearest};
    let mode = a.variant("mode", &[("bilinear", Linear), ("nearest", Nearest), ("bicubic", Cubic)])?;
    let padding = a.variant("padding_mode", &[("zeros", Zeros), ("border", Border), ("reflection", Reflection)])?;
    let align_corners = a.optional("align_corners", Arguments::flag)? == Some(true);
    Ok(GridSample::new().mode(mode).padding_mode(padding).align_corners(align_corners))
}

fn bags(a: &Arguments<'_>) -> Parsed<Bags> {
    let mode = a.variant("mode", &[("sum", BagMode::Sum), ("mean", BagMode::Mean), ("max", BagMode::Max)])?;
    let options = Bags::new().mode(mode).include_last_offset(a.flag("include_last_offset")?);
    let options = set(options, Bags::per_sample_weights, a.optional_tensor("per_sample_weights")?);
    Ok(set(options, Bags::padding_idx, a.optional("padding_idx", Arguments::integer)?))
}

fn interpolate(x: &Tensor, a: &Arguments<'_>) -> Parsed<Tensor> {
    let (mode, spatial) = match a.text("mode")? {
        "nearest" => (Interpolation::Nearest, None),
        "nearest-exact" => (Interpolation::NearestExact, None),
        "area" => (Interpolation::Area, None),
        "linear" => (Interpolation::Linear, Some(1)),
        "bilinear" => (Interpolation::Linear, Some(2)),
        "trilinear" => (Interpolation::Linear, Some(3)),
        "bicubic" => (Interpolation::Cubic, Some(2)),
        _ => return Err(a.no_variant("mode")),
    };
    if spatial.is_some_and(|axes| axes + 2 != x.rank()) {
        return Err(Refusal::Rejected("a mode cannot name another number of axes than the input has".into()));
    }
    let options =
        Interpolate::new().mode(mode).align_corners(a.optional("align_corners", Arguments::flag)? == Some(true));
    let options = set(options, Interpolate::antialias, a.optional("antialias", Arguments::flag)?);
    match (a.optional("size", Arguments::counts)?, a.optional("scale_factor", Arguments::floats)?) {
        (Some(sizes), None) => Ok(x.interpolate_with(Resize::Size(&sizes), options)),
        (None, Some(factors)) => Ok(x.interpolate_with(Resize::ScaleFactor(&factors), options)),
        _ => Err(Refusal::Rejected("a resizing has either sizes or factors".into())),
    }
}

fn loss(op: &str, x: &Tensor, target: &Tensor, weight: Option<&Tensor>, a: &Arguments<'_>) -> Parsed<Tensor> {
    let reduction = a.reduction()?;
    Ok(match op {
        "cross_entropy" => {
            let options = CrossEntropy::new().reduction(reduction).ignore_index(a.integer("ignore_index")?);
            let smoothing = Some(a.float("label_smoothing")?).filter(|&smoothing| smoothing != 0.0);
            let options = set(options, CrossEntropy::label_smoothing, smoothing);
            x.cross_entropy_with(target, set(options, CrossEntropy::weight, weight))
        }
        "nll_loss" => {
            let options = NllLoss::new().reduction(reduction).ignore_index(a.integer("ignore_index")?);
            x.nll_loss_with(target, set(options, NllLoss::weight, weight))
        }
        "mse_loss" => x.mse_loss_with(target, reduction),
        "l1_loss" => x.l1_loss_with(target, reduction),
        "huber_loss" => x.huber_loss_with(target, HuberLoss::new().reduction(reduction).delta(a.float("delta")?)),
        "smooth_l1_loss" => {
            x.smooth_l1_loss_with(target, SmoothL1Loss::new().reduction(reduction).beta(a.float("beta")?))
        }
        "binary_cross_entropy" => {
            x.binary_cross_entropy_with(target, set(Bce::new().reduction(reduction), Bce::weight, weight))
        }
        "binary_cross_entropy_with_logits" => {
            let options = set(BceWithLogits::new().reduction(reduction), BceWithLogits::weight, weight);
            let options = set(options, BceWithLogits::pos_weight, a.optional_tensor("pos_weight")?);
            x.binary_cross_entropy_with_logits_with(target, options)
        }
        "kl_div" => x.kl_div_with(target, KlDiv::new().reduction(reduction).log_target(a.flag("log_target")?)),
        _ => return Err(format!("the operator {op} is unknown").into()),
    })
}

/// A loss that has other tensors than an input and a target.
pub fn loss_of_several(op: &str, a: &Arguments<'_>) -> Parsed<Tensor> {
    let reduction = a.reduction()?;
    if op == "ctc_loss" {
        let options =
            CtcLoss::new().reduction(reduction).blank(a.count("blank")?).zero_infinity(a.flag("zero_infinity")?);
        let lengths = [a.tensor("input_lengths")?, a.tensor("target_lengths")?];
        // PyTorch's gradient is that of the logits.
        let log_probs = a.tensor("log_probs")?.log_softmax(-1);
        return Ok(log_probs.ctc_loss_with(a.tensor("targets")?, lengths[0], lengths[1], options));
    }
    if op == "triplet_margin_loss" {
        let options = TripletMarginLoss::new().reduction(reduction).margin(a.float("margin")?).p(a.float("p")?);
        let options = options.eps(a.float("eps")?).swap(a.flag("swap")?);
        return Ok(a.tensor("anchor")?.triplet_margin_loss_with(a.tensor("positive")?, a.tensor("negative")?, options));
    }
    let (first, second, target) = (a.tensor("input1")?, a.tensor("input2")?, a.tensor("target")?);
    let options = MarginLoss::new().reduction(reduction).margin(a.float("margin")?);
    Ok(match op {
        "cosine_embedding_loss" => first.cosine_embedding_loss_with(second, target, options),
        _ => first.margin_ranking_loss_with(second, target, options),
    })
}
