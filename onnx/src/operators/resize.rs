//! Resampling: along each axis by a table of taps that the host works out, or at the points of a grid.

use tefra::options::{GridPadding, GridSample, Interpolation};
use tefra::{DType, Result, Tensor};

use super::call::sizes;
use super::indexing::along;
use super::quantization::to_integers;
use super::{Call, Operator, one};
use crate::value::Number;

const RESIZE: &str = "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside extrapolation_value \
                      keep_aspect_ratio_policy mode nearest_mode";

/// The entries of one axis's table.
const MAX_TAPS: usize = 1 << 20;

pub const OPERATORS: &[Operator] = &[
    one("Resize", RESIZE, resize),
    one("Upsample", "mode scales", resize),
    one("GridSample", "align_corners mode padding_mode", grid_sample),
    one("AffineGrid", "align_corners", |c| {
        Ok(c.tensor(0)?.affine_grid_with(c.list(1, "size")?, c.flag("align_corners")?))
    }),
];

const MODES: [(&str, Interpolation); 5] = [
    ("nearest", Interpolation::Nearest),
    ("linear", Interpolation::Linear),
    ("bilinear", Interpolation::Linear),
    ("cubic", Interpolation::Cubic),
    ("bicubic", Interpolation::Cubic),
];

fn grid_sample(call: &Call<'_>) -> Result<Tensor> {
    let mode = if call.has("mode") { call.choice("mode", &MODES)? } else { Interpolation::Linear };
    let paddings =
        [("zeros", GridPadding::Zeros), ("border", GridPadding::Border), ("reflection", GridPadding::Reflection)];
    let options = GridSample::new().mode(mode).padding_mode(call.choice("padding_mode", &paddings)?);
    Ok(call.tensor(0)?.grid_sample_with(&call.tensor(1)?, options.align_corners(call.flag("align_corners")?)))
}

type Rounding = fn(f64) -> f64;

/// How one axis is resized.
struct AxisResize {
    axis: usize,
    input: usize,
    output: usize,
    scale: f64,
    /// The ends of the region of interest, as fractions of the axis.
    region: [f64; 2],
}

fn resize(call: &Call<'_>) -> Result<Tensor> {
    let x = call.tensor(0)?;
    let resized = resized_axes(call, &x)?.iter().try_fold(x.clone(), |x, axis| axis.apply(call, &x))?;
    let is_filtered = call.choice("mode", &MODES)? != Interpolation::Nearest;
    let saturates = is_filtered && x.dtype().is_integer() && x.dtype().size() <= 2;
    if saturates {
        to_integers(resized, &Tensor::zeros((), call.device), x.dtype())
    } else {
        Ok(resized.to_dtype(x.dtype()))
    }
}

fn resized_axes(call: &Call<'_>, x: &Tensor) -> Result<Vec<AxisResize>> {
    let floats = |position| {
        Result::<_>::Ok(Vec::from_iter(call.optional_numbers(position)?.into_iter().flatten().map(Number::float)))
    };
    let (axes, wanted) = (call.axes(4)?, sizes(&call.optional_list(3, "sizes")?.unwrap_or_default())?);
    let (mut scales, region) = match call.floats("scales")? {
        Some(scales) => (scales.to_vec(), Vec::new()),
        None if call.opset < 11 => (floats(1)?, Vec::new()),
        None => (floats(2)?, floats(1)?),
    };
    ensure!(
        scales.len() + wanted.len() == axes.len() && (scales.is_empty() || wanted.is_empty()),
        "expected a scale or a size for each axis"
    );
    let inputs = axes.iter().map(|&axis| x.size(axis) as f64);
    // ONNX Runtime rounds this product to `f32`, so that 10 times 0.7 is 7.
    let mut outputs = Vec::from_iter(inputs.clone().zip(&scales).map(|(size, scale)| (size * scale) as f32 as usize));
    if !wanted.is_empty() {
        (scales, outputs) = (inputs.clone().zip(&wanted).map(|(size, &wanted)| wanted as f64 / size).collect(), wanted);
        let policies =
            [("stretch", None), ("not_larger", Some(f64::min as fn(f64, f64) -> f64)), ("not_smaller", Some(f64::max))];
        if let Some(scale) =
            call.choice("keep_aspect_ratio_policy", &policies)?.and_then(|pick| scales.iter().copied().reduce(pick))
        {
            (scales, outputs) = (vec![scale; axes.len()], inputs.map(|size| (size * scale).round() as usize).collect());
        }
    }
    let crops = call.text("coordinate_transformation_mode")? == Some("tf_crop_and_resize");
    ensure!(!crops || region.len() == 2 * axes.len(), "expected a start and an end in roi for each axis");
    let all = axes.iter().enumerate().map(|(at, &axis)| {
        let region = if crops { [region[at], region[axes.len() + at]] } else { [0.0, 1.0] };
        AxisResize { axis, input: x.size(axis), output: outputs[at], scale: scales[at], region }
    });
    Ok(all.filter(|axis| axis.scale != 1.0 || axis.region != [0.0, 1.0]).collect())
}

impl AxisResize {
    /// Where in the input each output lies.
    fn sources(&self, call: &Call<'_>) -> Result<Vec<f64>> {
        let (input, output, scale, [start, end]) = (self.input as f64, self.output as f64, self.scale, self.region);
        // The output's length before it is rounded.
        let width = input * scale;
        let half_pixel = |at: f64| (at + 0.5) / scale - 0.5;
        let asymmetric = |at: f64| at / scale;
        let modes: [(_, &dyn Fn(f64) -> f64); 7] = [
            ("half_pixel", if call.opset < 11 { &asymmetric } else { &half_pixel }),
            ("asymmetric", &asymmetric),
            ("tf_half_pixel_for_nn", &|at| (at + 0.5) / scale),
            ("half_pixel_symmetric", &|at| input / 2.0 * (1.0 - output / width) + half_pixel(at)),
            ("pytorch_half_pixel", &|at| if output > 1.0 { half_pixel(at) } else { 0.0 }),
            ("align_corners", &|at| if output > 1.0 { at * (input - 1.0) / (output - 1.0) } else { 0.0 }),
            ("tf_crop_and_resize", &|at| {
                (input - 1.0)
                    * if output > 1.0 { start + at * (end - start) / (output - 1.0) } else { (start + end) / 2.0 }
            }),
        ];
        let source = call.choice("coordinate_transformation_mode", &modes)?;
        // Rounding to `f32` puts a position that should be a whole or a half exactly there.
        Ok((0..self.output).map(|at| f64::from(source(at as f64) as f32)).collect())
    }

    fn apply(&self, call: &Call<'_>, x: &Tensor) -> Result<Tensor> {
        ensure!(
            self.scale > 0.0 && self.input > 0 && self.output <= MAX_TAPS,
            "an axis of {} cannot be scaled by {}",
            self.input,
            self.scale
        );
        let (sources, last) = (self.sources(call)?, (self.input - 1) as f64);
        let y = match call.choice("mode", &MODES)? {
            Interpolation::Nearest => {
                // Old opsets do not say how to round. This is what ONNX Runtime does.
                let old = if self.scale < 1.0 { f64::ceil } else { f64::floor };
                let roundings: [(_, Rounding); 4] = [
                    ("round_prefer_floor", if call.opset < 11 { old } else { |at| (at - 0.5).ceil() }),
                    ("round_prefer_ceil", |at| (at + 0.5).floor()),
                    ("floor", f64::floor),
                    ("ceil", f64::ceil),
                ];
                self.select(x, sources.iter().copied().map(call.choice("nearest_mode", &roundings)?))
            }
            mode => self.filter(call, x, &sources, mode == Interpolation::Cubic)?,
        };
        if self.region == [0.0, 1.0] {
            return Ok(y);
        }
        let is_inside = Tensor::new(Vec::from_iter(sources.iter().map(|at| (0.0..=last).contains(at))), call.device);
        Ok(along(&is_inside, self.axis, y.rank()).where_cond(y, call.float("extrapolation_value", 0.0)?))
    }

    /// Positions beyond an end take the element at that end.
    fn select(&self, x: &Tensor, positions: impl Iterator<Item = f64>) -> Tensor {
        let index = Vec::from_iter(positions.map(|at| (at as i64).clamp(0, self.input as i64 - 1)));
        x.index_select(self.axis, &Tensor::new(index, &x.device()))
    }

    fn filter(&self, call: &Call<'_>, x: &Tensor, sources: &[f64], is_cubic: bool) -> Result<Tensor> {
        let (a, excludes_outside) = (call.float("cubic_coeff_a", -0.75)?, call.flag("exclude_outside")?);
        let sharpness = if call.flag("antialias")? { self.scale.min(1.0) } else { 1.0 };
        let radius = (if is_cubic { 2.0 } else { 1.0 } / sharpness).ceil();
        let taps = 2 * radius.min(MAX_TAPS as f64) as usize;
        ensure!(taps * sources.len() <= MAX_TAPS, "its filter has over {MAX_TAPS} weights along one axis");
        let weight = |tap: f64, source: f64| match (tap - source).abs() * sharpness {
            _ if excludes_outside && !(0.0..self.input as f64).contains(&tap) => 0.0,
            distance if !is_cubic => (1.0 - distance).max(0.0),
            distance @ ..=1.0 => ((a + 2.0) * distance - (a + 3.0)) * distance * distance + 1.0,
            distance @ ..2.0 => (((distance - 5.0) * distance + 8.0) * distance - 4.0) * a,
            _ => 0.0,
        };
        let (mut positions, mut weights) = (Vec::new(), Vec::new());
        for &source in sources {
            let own = (1..=taps).map(|tap| source.floor() - radius + tap as f64);
            let total: f64 = own.clone().map(|tap| weight(tap, source)).sum();
            weights.extend(own.clone().map(|tap| (weight(tap, source) / total) as f32));
            positions.extend(own);
        }
        let terms = self.select(x, positions.into_iter()).to_dtype(DType::F32)
            * along(&Tensor::new(weights, call.device), self.axis, x.rank());
        Ok(terms.unflatten(self.axis, [self.output, taps]).sum(self.axis + 1))
    }
}
