//! Pools. Those that PyTorch has too take Tefra's kernels, and the rest a view of their windows.

use tefra::options::{AvgPool, MaxPool};
use tefra::{DType, Result, Tensor, keepdim};

use super::call::sizes;
use super::window::{Window, pad_spatial};
use super::{Call, Operator, many, one, unary};
use crate::error::unsupported;
use crate::value::strided;

pub const OPERATORS: &[Operator] = &[
    many("MaxPool", "auto_pad ceil_mode dilations kernel_shape pads storage_order strides", max_pool),
    one("AveragePool", "auto_pad ceil_mode count_include_pad dilations kernel_shape pads strides", average_pool),
    one("LpPool", "auto_pad ceil_mode dilations kernel_shape p pads strides", lp_pool),
    one("MaxUnpool", "kernel_shape pads strides", max_unpool),
    unary("GlobalMaxPool", |x| x.amax(keepdim(spatial_axes(x)))),
    unary("GlobalAveragePool", |x| x.mean(keepdim(spatial_axes(x)))),
    one("GlobalLpPool", "p", |c| {
        Ok(c.tensor(0)?.vector_norm_with(keepdim(spatial_axes(&c.tensor(0)?)), c.int("p", 2)? as f64))
    }),
];

fn spatial_axes(x: &Tensor) -> Vec<usize> {
    (2..x.rank()).collect()
}

struct Pool {
    window: Window,
    ceil_mode: bool,
    /// How far the last window of each axis reaches beyond its padding.
    overhang: Vec<i64>,
}

impl Pool {
    fn new(call: &Call<'_>) -> Result<Self> {
        let window = Window::new(call, &sizes(call.ints("kernel_shape")?.unwrap_or_default())?)?;
        let (ceil_mode, mut overhang) = (call.flag("ceil_mode")?, Vec::new());
        for (axis, &size) in call.value(0)?.shape()[2..].iter().enumerate() {
            let ([before, after], stride) = (window.pads[axis], window.strides[axis] as i64);
            let padded = before + size as i64 + after;
            let mut steps =
                (padded - window.reach(axis, 1) as i64 + if ceil_mode { stride - 1 } else { 0 }).div_euclid(stride);
            ensure!(
                steps >= 0,
                "windows of {:?} do not fit in an input of shape {:?}",
                window.kernel,
                call.value(0)?.shape()
            );
            // No window starts in the padding after the image.
            steps -= i64::from(ceil_mode && steps > 0 && steps * stride >= before + size as i64);
            overhang.push(window.reach(axis, steps as usize + 1) as i64 - padded);
        }
        Ok(Self { window, ceil_mode, overhang })
    }

    /// The padding, if PyTorch's pools would take it.
    fn plain_padding(&self) -> Option<Vec<usize>> {
        let padding = self.window.symmetric_padding()?;
        padding.iter().zip(&self.window.kernel).all(|(padding, kernel)| *padding <= kernel / 2).then_some(padding)
    }

    /// Pads the input with one value and the overhang with another, and gives each window's elements as a last axis.
    fn windows(&self, x: &Tensor, [padding, beyond]: [f64; 2]) -> Tensor {
        let Window { kernel, strides, dilations, .. } = &self.window;
        let mut windows =
            pad_spatial(&self.window.padded(x, padding), self.overhang.iter().map(|&after| [0, after]), beyond);
        for axis in 0..kernel.len() {
            let spans = windows.unfold(axis + 2, self.window.reach(axis, 1), strides[axis]);
            windows = strided(&spans, windows.rank(), 0, dilations[axis] as isize, kernel[axis]);
        }
        windows.flatten(x.rank(), -1)
    }
}

fn max_pool(call: &Call<'_>) -> Result<Vec<Tensor>> {
    let (pool, given) = (Pool::new(call)?, call.tensor(0)?);
    let x = if given.dtype().is_float() { given.clone() } else { given.to_dtype(DType::F32) };
    let Window { kernel, strides, dilations, .. } = &pool.window;
    let options = MaxPool::new().stride(strides).dilation(dilations);
    let (padded, options) = match pool.plain_padding() {
        Some(padding) => (x.clone(), options.padding(padding).ceil_mode(pool.ceil_mode)),
        None => {
            let pads =
                pool.window.pads.iter().zip(&pool.overhang).map(|(&[before, after], beyond)| [before, after + beyond]);
            (pad_spatial(&x, pads, f64::NEG_INFINITY), options)
        }
    };
    let maxima = match kernel.len() {
        1 => padded.max_pool1d_with(kernel, options),
        2 => padded.max_pool2d_with(kernel, options),
        _ => padded.max_pool3d_with(kernel, options),
    };
    let mut outputs = vec![maxima.to_dtype(given.dtype())];
    if call.wants(1) {
        let order = Vec::from_iter((0..x.rank()).map(|axis| if axis < 2 { axis } else { x.rank() + 1 - axis }));
        let stored = |x: Tensor| Result::<_>::Ok(if call.flag("storage_order")? { x.permute(&order) } else { x });
        let offsets = stored(Tensor::arange(x.numel(), call.device).reshape(stored(x.clone())?.shape()))?;
        let taps = pool.windows(&x, [f64::NEG_INFINITY; 2]).argmax(keepdim(-1));
        outputs.push(pool.windows(&offsets, [0.0; 2]).gather(-1, &taps).squeeze(-1));
    }
    Ok(outputs)
}

fn average_pool(call: &Call<'_>) -> Result<Tensor> {
    let (pool, x, counts_padding) = (Pool::new(call)?, call.tensor(0)?, call.flag("count_include_pad")?);
    let Window { kernel, strides, dilations, .. } = &pool.window;
    let Some(padding) = pool.plain_padding().filter(|_| dilations.iter().all(|&dilation| dilation == 1)) else {
        if counts_padding
            && dilations.iter().any(|&dilation| dilation > 1)
            && pool.overhang.iter().any(|&beyond| beyond > 0)
        {
            // ONNX's reference counts what lies beyond the padding, and ONNX Runtime does not.
            return Err(unsupported("count_include_pad with dilated windows that reach beyond the padding"));
        }
        let ones = Tensor::ones([&[1, 1], &x.shape()[2..]].concat(), call.device);
        let counts = pool.windows(&ones, [counts_padding.into(), 0.0]).sum(-1);
        return Ok((pool.windows(&x, [0.0; 2]).sum(-1) / counts).to_dtype(x.dtype()));
    };
    let options =
        AvgPool::new().stride(strides).padding(padding).ceil_mode(pool.ceil_mode).count_include_pad(counts_padding);
    Ok(match kernel.len() {
        1 => x.avg_pool1d_with(kernel, options),
        2 => x.avg_pool2d_with(kernel, options),
        _ => x.avg_pool3d_with(kernel, options),
    })
}

fn lp_pool(call: &Call<'_>) -> Result<Tensor> {
    Ok(Pool::new(call)?.windows(&call.tensor(0)?, [0.0; 2]).vector_norm_with(-1, call.int("p", 2)? as f64))
}

fn max_unpool(call: &Call<'_>) -> Result<Tensor> {
    let ([x, indices], kernel) = (call.tensors()?, sizes(call.ints("kernel_shape")?.unwrap_or_default())?);
    ensure!(indices.shape() == x.shape(), "the indices {indices:?} do not fit the maxima {x:?}");
    let window = Window::as_listed(call, &kernel)?;
    let size = |axis: usize| match axis.checked_sub(2) {
        Some(spatial) => window.reach(spatial, x.size(axis)) as i64 - window.pads[spatial].iter().sum::<i64>(),
        None => x.size(axis) as i64,
    };
    let shape = call.optional_list(2, "output_shape")?.unwrap_or_else(|| (0..x.rank()).map(size).collect());
    let zeros = Tensor::zeros(sizes(&shape)?, call.device).to_dtype(x.dtype());
    Ok(zeros.flatten(0, -1).scatter(0, &indices.flatten(0, -1), x.flatten(0, -1)).reshape(zeros.shape()))
}
