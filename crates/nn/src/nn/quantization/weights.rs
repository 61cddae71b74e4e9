//! The arithmetic of quantized weights. Each is seen as a matrix `[outputs, inputs]`.

use tefra_tensor::options::Conv;
use tefra_tensor::{Axes, DType, Result, Tensor, autocast, keepdim};

use super::observer::InputStats;
use super::{Activations, Quantization, refuse};
use crate::nn::cell::{Cell, Content, TensorSpec};
use crate::nn::{Buffer, Module, Param};

/// The largest integer that is used. Leaving out -128 keeps the range symmetric.
pub const LARGEST: f32 = 127.0;
/// The least magnitude that a scale is made for, so that zeros do not divide by zero.
pub const TINY: f32 = 1e-30;

/// The axes of an image, which has one scale.
pub const IMAGE: [isize; 3] = [-3, -2, -1];

/// The scales that fit the largest magnitude along these axes, which are kept.
#[track_caller]
pub fn absmax_scales(x: &Tensor, axes: impl Axes) -> Tensor {
    x.abs().amax(keepdim(axes)).clamp_min(TINY) / LARGEST
}

/// What a quantized layer holds beside its integers `q`. The weight is `q * weight_scale`, but for the outliers'
/// columns, where `q` is zero.
#[derive(Debug, Module)]
pub struct Scales {
    /// `[groups, outputs]`.
    weight_scale: Buffer,
    /// 0-dim, if the activations are calibrated.
    input_scale: Option<Buffer>,
    /// `i32` `[outliers]`, the same as bools `[inputs]`, and their weights `[outliers, outputs]`.
    outlier_channel: Option<Buffer>,
    outlier_mask: Option<Buffer>,
    outlier_weight: Option<Buffer>,
    #[module(skip)]
    pub settings: Quantization,
}

/// A parameter that never has a gradient, with the scope id of the one that it replaces.
pub fn frozen(content: Content, scope_id: u64) -> Param {
    Param { cell: Cell::new(false, content), scope_id }
}

/// Fails unless all of these new parts of a layer were computed. One that was not holds its error, and must replace nothing.
#[track_caller]
pub fn check_computed(parts: &[&dyn Module]) -> Result<()> {
    let mut tensors = parts.iter().flat_map(|part| part.state_dict());
    tensors.try_for_each(|(_, tensor)| tensor.into_result()?.device().synchronize())
}

impl Scales {
    /// Quantizes a weight, `[outputs, ..]`, whose last axes are its inputs.
    #[track_caller]
    pub fn of(
        weight: &Tensor,
        scope_id: u64,
        settings: Quantization,
        stats: Option<&InputStats>,
    ) -> Result<(Param, Self)> {
        let matrix = weight.detach().to_dtype(DType::F32).flatten(1, -1);
        let (inputs, groups) = (matrix.size(1), settings.groups(matrix.size(1))?);
        let is_calibrated = settings.activations == Activations::Calibrated;
        let stats = match stats {
            _ if !is_calibrated && settings.outliers == 0 => None,
            None => return refuse("calibration and outliers need inputs; call set_observing, then forward"),
            some => some,
        };
        for (what, numbers) in
            [("its weight", &matrix)].into_iter().chain(stats.map(|stats| ("an input", &stats.largest)))
        {
            if !numbers.abs().amax(..).item::<f32>()?.is_finite() {
                return refuse(format_args!("{what} holds a NaN or an infinity"));
            }
        }

        let channels = stats.filter(|_| settings.outliers > 0).map(|stats| stats.energy.topk(settings.outliers, 0).1);
        let mask = channels.as_ref().map(|channels| channels.one_hot(inputs).any(0));
        let masked = |x: &Tensor| mask.as_ref().map_or_else(|| x.clone(), |mask| x.masked_fill(mask, 0));
        let input_scale =
            stats.filter(|_| is_calibrated).map(|stats| absmax_scales(&masked(&stats.largest), -1).squeeze(0));
        let (integers, scales) = masked(&matrix).quantize_int8(groups);

        // A concatenation is row-major, which the GEMMs read fastest.
        let stored = |tensor: Tensor| Buffer::from_tensor(&Tensor::cat(tensor.chunk(2, 0), 0));
        let integers = Tensor::cat(integers.reshape(weight.shape()).chunk(2, 0), 0);
        let scales = Self {
            weight_scale: stored(scales.t()),
            outlier_mask: mask.as_ref().map(Buffer::from_tensor),
            input_scale: input_scale.as_ref().map(Buffer::from_tensor),
            outlier_weight: channels.as_ref().map(|channels| stored(matrix.index_select(1, channels).t())),
            outlier_channel: channels.map(|channels| stored(channels.to_dtype(DType::I32))),
            settings,
        };
        let integers = frozen(Content::holding(&integers), scope_id);
        check_computed(&[&integers, &scales]).map(|()| (integers, scales))
    }

    /// Zeros in the place of what [`Self::of`] gives for a weight of this spec.
    pub fn expected(spec: TensorSpec, scope_id: u64, settings: Quantization) -> Result<(Param, Self)> {
        let (outputs, inputs) = (spec.shape[0], spec.shape[1..].iter().product());
        let buffer = |shape: &[usize], dtype| Buffer::zeros(shape, dtype, spec.device);
        let outliers = Some(settings.outliers).filter(|&count| count > 0);
        let scales = Self {
            weight_scale: buffer(&[settings.groups(inputs)?, outputs], DType::F32),
            outlier_mask: outliers.map(|_| buffer(&[inputs], DType::Bool)),
            input_scale: (settings.activations == Activations::Calibrated).then(|| buffer(&[], DType::F32)),
            outlier_channel: outliers.map(|count| buffer(&[count], DType::I32)),
            outlier_weight: outliers.map(|count| buffer(&[count, outputs], DType::F32)),
            settings,
        };
        Ok((frozen(Content::zeros(&spec.shape, DType::I8, spec.device), scope_id), scales))
    }

    /// The same cells, for a layer that shares the weight.
    pub fn tied(&self) -> Self {
        let tied = |buffer: &Option<Buffer>| buffer.as_ref().map(Buffer::tied);
        Self {
            weight_scale: self.weight_scale.tied(),
            outlier_mask: tied(&self.outlier_mask),
            input_scale: tied(&self.input_scale),
            outlier_channel: tied(&self.outlier_channel),
            outlier_weight: tied(&self.outlier_weight),
            settings: self.settings,
        }
    }

    /// The present values, with these integers.
    #[track_caller]
    pub fn values(&self, integers: &Param) -> QuantizedWeight {
        QuantizedWeight {
            integers: integers.value(),
            scales: self.weight_scale.value().to_dtype(DType::F32),
            mask: self.outlier_mask.as_ref().map(Buffer::value),
            input_scale: floats(&self.input_scale),
            outliers: self.outlier_channel.as_ref().map(Buffer::value).zip(floats(&self.outlier_weight)),
            activations: self.settings.activations,
        }
    }
}

#[track_caller]
fn floats(buffer: &Option<Buffer>) -> Option<Tensor> {
    Some(buffer.as_ref()?.value().to_dtype(DType::F32))
}

/// A quantized weight, as tensors. Results are `f32`.
#[derive(Clone)]
pub struct QuantizedWeight {
    integers: Tensor,
    scales: Tensor,
    mask: Option<Tensor>,
    input_scale: Option<Tensor>,
    outliers: Option<(Tensor, Tensor)>,
    activations: Activations,
}

impl QuantizedWeight {
    /// The same, but whatever is computed from it waits for a tensor. Otherwise every layer's floats would be made at the
    /// start of a step, and take as much memory as those of a model that is not quantized.
    #[track_caller]
    pub fn after(&self, tensor: &Tensor) -> Self {
        Self { scales: self.scales.computed_after(tensor), ..self.clone() }
    }

    /// Only these output channels.
    #[track_caller]
    pub fn rows(&self, index: &Tensor) -> Self {
        let mut rows = Self { integers: index.embedding(&self.integers), ..self.clone() };
        rows.scales = self.scales.index_select(1, index);
        if let Some((_, weight)) = &mut rows.outliers {
            *weight = weight.index_select(1, index);
        }
        rows
    }

    /// The integers times their scales, as a matrix.
    #[track_caller]
    fn scaled(&self) -> Tensor {
        let (matrix, groups) = (self.integers.flatten(1, -1), self.scales.size(0));
        (matrix.unflatten(1, [groups, matrix.size(1) / groups]) * self.scales.t().unsqueeze(2)).flatten(1, 2)
    }

    /// The weight that this stands for, in the shape of the integers.
    #[track_caller]
    pub fn dequantized(&self) -> Tensor {
        let mut matrix = self.scaled();
        if let Some((channels, weight)) = &self.outliers {
            let one_hot = channels.one_hot(matrix.size(1)).to_dtype(DType::F32);
            matrix += autocast(DType::F32, || weight.t().matmul(&one_hot));
        }
        matrix.reshape(self.integers.shape())
    }

    /// Rows as `i8`, and the scales of their groups.
    #[track_caller]
    fn round_input(&self, rows: &Tensor) -> (Tensor, Tensor) {
        let groups = self.scales.size(0);
        let Some(scale) = &self.input_scale else { return rows.quantize_int8(groups) };
        ((rows / scale).round().clamp(-LARGEST, LARGEST).to_dtype(DType::I8), scale.expand([rows.size(0), groups]))
    }

    /// Maps `[rows, inputs]` to `[rows, outputs]`.
    #[track_caller]
    pub fn linear(&self, input: &Tensor) -> Tensor {
        let input = input.to_dtype(DType::F32);
        let x = if let Some(mask) = &self.mask { input.masked_fill(mask, 0) } else { input.clone() };
        let output = match self.activations {
            // One row is multiplied as the integers are read, and the floats never reach memory.
            Activations::Float if x.size(0) == 1 => (self.scaled() * x).sum(1).unsqueeze(0),
            Activations::Float => x.linear(&self.after(&x).scaled(), None).to_dtype(DType::F32),
            _ => match self.round_input(&x) {
                (x, scales) if scales.size(1) == 1 => x.matmul_int8(&self.integers.t()) * (scales * &self.scales),
                (x, scales) => x.matmul_int8_scaled(&self.integers.t(), &scales, &self.scales),
            },
        };
        let Some((channels, weight)) = &self.outliers else { return output };
        output + autocast(DType::F32, || input.index_select(1, channels).matmul(weight))
    }

    /// Maps images to images. The integers are `[outputs, rows, columns, inputs / groups]`.
    #[track_caller]
    pub fn convolve(&self, images: &Tensor, options: &Conv) -> Tensor {
        let x = images.to_dtype(DType::F32);
        if self.activations == Activations::Float {
            return self.convolve_floats(&x, options);
        }
        let scales = match &self.input_scale {
            Some(scale) => scale.clone(),
            None => absmax_scales(&x, IMAGE),
        };
        let x = (x / &scales).round().clamp(-LARGEST, LARGEST).to_dtype(DType::I8);
        x.conv2d_int8(&self.integers.permute([0, 3, 1, 2]), options.clone())
            * (scales * self.scales.reshape([-1, 1, 1]))
    }

    /// As [`Self::convolve`], with the input as it is.
    #[track_caller]
    pub fn convolve_floats(&self, images: &Tensor, options: &Conv) -> Tensor {
        let weight = self.after(images).dequantized().permute([0, 3, 1, 2]);
        images.to_dtype(DType::F32).conv2d_with(&weight, None, options.clone()).to_dtype(DType::F32)
    }
}
