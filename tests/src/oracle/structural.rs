//! Views, reductions, indexing and products, each as a script writes it and in the interpreter's arithmetic.

use tefra::options::{Conv, MaxPool, Order};
use tefra::{DType, Tensor};

use super::array::{Array, Index, Slide, for_each_index, resized, with};
use super::draw::{Draw, Precision, upload};

/// The most multiply-adds in a product, which the interpreter does slowly.
pub const MAX_WORK: usize = 1_500_000;

impl Draw<'_> {
    /// An operation that only moves elements: `source` gives the operand's index for each of the result's.
    fn moved(
        &mut self,
        name: String,
        x: usize,
        shape: Vec<usize>,
        tensor: impl Fn(&Tensor) -> Tensor + 'static,
        source: impl Fn(&[usize]) -> Index + 'static,
    ) {
        self.add(
            name,
            &[x],
            Precision::Exact,
            move |x| tensor(&x[0]),
            move |x| Array::from_fn(&shape, |index| x[0].at(&source(index))),
        );
    }

    pub fn view(&mut self, x: usize, shape: Vec<usize>) {
        let axis = self.rng.below(shape.len());
        let (size, count) = (shape[axis], 1 + self.rng.below(shape[axis]));
        let start = self.rng.below(size - count + 1);
        match self.rng.below(10) {
            0..=2 => {
                let order = self.rng.shuffled((0..shape.len()).collect::<Vec<_>>());
                let (to, axes) = (order.iter().map(|&axis| shape[axis]).collect(), order.clone());
                let source = move |index: &[usize]| {
                    (0..order.len()).map(|axis| index[order.iter().position(|&other| other == axis).unwrap()]).collect()
                };
                self.moved(format!("permute {axes:?}"), x, to, move |x| x.permute(&axes), source);
            }
            3 | 4 => {
                let (mut to, mut left) = (vec![1; 1 + self.rng.below(4)], shape.iter().product::<usize>());
                while let Some(factor) = (2..=left).find(|&factor| left.is_multiple_of(factor)) {
                    let axis = self.rng.below(to.len());
                    (to[axis], left) = (to[axis] * factor, left / factor);
                }
                let sizes = to.clone();
                self.add(
                    "reshape",
                    &[x],
                    Precision::Exact,
                    move |x| x[0].reshape(&sizes),
                    move |x| Array { shape: to.clone(), ..x[0].clone() },
                );
            }
            5 => {
                let source = move |index: &[usize]| with(index, axis, index[axis] + start);
                self.moved(
                    format!("narrow {axis} from {start}"),
                    x,
                    resized(&shape, axis, count),
                    move |x| x.narrow(axis, start, count),
                    source,
                );
            }
            6 => self.moved(
                format!("flip {axis}"),
                x,
                shape,
                move |x| x.flip(axis),
                move |index| with(index, axis, size - 1 - index[axis]),
            ),
            7 if shape.len() < 5 => {
                let (run, step) = (count.min(1 + self.rng.below(5)), 1 + self.rng.below(4));
                let to = [resized(&shape, axis, (size - run) / step + 1), vec![run]].concat();
                let source =
                    move |index: &[usize]| with(&index[..shape.len()], axis, index[axis] * step + index[shape.len()]);
                self.moved(format!("unfold {axis} by {step}"), x, to, move |x| x.unfold(axis, run, step), source);
            }
            8 if shape.len() < 5 => {
                let to = [&shape[..axis], &[self.rng.size(8)], &shape[axis..]].concat();
                let (sizes, source) = (to.clone(), move |index: &[usize]| {
                    index[..axis].iter().chain(&index[axis + 1..]).copied().collect()
                });
                self.moved(format!("expand {axis}"), x, to, move |x| x.unsqueeze(axis).expand(&sizes), source);
            }
            _ => {
                let part = self.partner(resized(&shape, axis, count));
                let is_cat = self.rng.below(2) == 0;
                let (start, to) = if is_cat { (size, resized(&shape, axis, size + count)) } else { (start, shape) };
                let reference = move |x: &[Array]| {
                    let inside = |at: usize| (start..start + count).contains(&at);
                    Array::from_fn(&to, |index| {
                        if inside(index[axis]) {
                            x[1].at(&with(index, axis, index[axis] - start))
                        } else {
                            x[0].at(index)
                        }
                    })
                };
                let tensor = move |x: &[Tensor]| {
                    if is_cat { Tensor::cat(x, axis) } else { x[0].slice_scatter(axis, start, &x[1]) }
                };
                self.add(format!("write along {axis} from {start}"), &[x, part], Precision::Exact, tensor, reference);
            }
        }
    }

    pub fn reduction(&mut self, x: usize, shape: Vec<usize>) {
        use Precision::{Exact, Jumps, Rounded, Sum};
        let axis = self.rng.below(shape.len());
        let axes: Vec<_> = (0..shape.len()).filter(|&other| other == axis || self.rng.below(3) == 0).collect();
        let length: usize = axes.iter().map(|&axis| shape[axis]).product();
        type Row = (&'static str, Precision, fn(&Tensor, &[usize]) -> Tensor, f64, fn(f64, f64) -> f64);
        let choice = self.rng.below(9);
        let (name, precision, tensor, start, combine): Row = match choice {
            0..=2 => ("sum", Sum, |x, axes| x.sum(axes), 0.0, |a, b| a + b),
            3 => ("amax", Exact, |x, axes| x.amax(axes), f64::NEG_INFINITY, f64::max),
            4 => ("amin", Exact, |x, axes| x.amin(axes), f64::INFINITY, f64::min),
            5 if length <= 8 => ("prod", Rounded, |x, axes| x.prod(axes), 1.0, |a, b| a * b),
            6 => return self.centre(x, shape, axis),
            _ => {
                type Row = (&'static str, Precision, fn(&Tensor, usize) -> Tensor, fn(Vec<f64>) -> Vec<f64>);
                let (name, precision, tensor, reference) = self.rng.pick::<Row>(&[
                    (
                        "cumsum",
                        Sum,
                        |x, axis| x.cumsum(axis),
                        |line| {
                            line.iter()
                                .scan(0.0, |sum, x| {
                                    *sum += x;
                                    Some(*sum)
                                })
                                .collect()
                        },
                    ),
                    (
                        "softmax",
                        Rounded,
                        |x, axis| x.softmax(axis),
                        |line| {
                            let total: f64 = line.iter().map(|x| x.exp()).sum();
                            line.iter().map(|x| x.exp() / total).collect()
                        },
                    ),
                    (
                        "argsort",
                        Jumps,
                        |x, axis| x.argsort_with(axis, Order::Descending),
                        |line| {
                            let mut order: Vec<_> = (0..line.len()).collect();
                            order.sort_by(|&a, &b| line[b].partial_cmp(&line[a]).unwrap());
                            order.into_iter().map(|at| at as f64).collect()
                        },
                    ),
                ]);
                return self.add(
                    format!("{name} {axis}"),
                    &[x],
                    precision,
                    move |x| tensor(&x[0], axis),
                    move |x| x[0].map_lines(axis, reference),
                );
            }
        };
        let again = axes.clone();
        self.add(
            format!("{name} {axes:?}"),
            &[x],
            precision,
            move |x| tensor(&x[0], &again),
            move |x| x[0].reduce(&axes, start, combine),
        );
    }

    /// Takes the mean of each line from its elements.
    fn centre(&mut self, x: usize, shape: Vec<usize>, axis: usize) {
        let (kept, length) = (resized(&shape, axis, 1), shape[axis] as f64);
        let reference = move |x: &[Array]| Array {
            shape: kept.clone(),
            ..x[0].reduce(&[axis], 0.0, |a, b| a + b).map(|sum| sum / length)
        };
        let mean = self.next_value();
        self.add(format!("mean {axis}"), &[x], Precision::Sum, move |x| x[0].mean(tefra::keepdim(axis)), reference);
        let reference = move |x: &[Array]| Array::from_fn(&shape, |index| x[0].at(index) - x[1].at(index));
        self.add("sub", &[x, mean], Precision::Rounded, |x| &x[0] - &x[1], reference);
    }

    pub fn indexing(&mut self, x: usize, shape: Vec<usize>) {
        let axis = self.rng.below(shape.len());
        let to = resized(&shape, axis, self.rng.size(20_000 * shape[axis] / shape.iter().product::<usize>()));
        let whole_rows = self.rng.below(2) == 0;
        let index_shape = if whole_rows { resized(&vec![1; shape.len()], axis, to[axis]) } else { to.clone() };
        let index = Array::from_fn(&index_shape, |_| self.rng.below(shape[axis]) as f64);
        let copy = index.clone();
        let on_device = move |x: &Tensor| {
            let index = upload(&copy, &x.device()).to_dtype(DType::I64);
            if whole_rows { index.reshape(-1) } else { index }
        };
        let source = move |at: &[usize]| with(at, axis, index.at(at) as usize);
        if self.rng.below(2) == 0 {
            let tensor = move |x: &Tensor| {
                if whole_rows { x.index_select(axis, &on_device(x)) } else { x.gather(axis, &on_device(x)) }
            };
            return self.moved(format!("gather {axis}"), x, to, tensor, source);
        }
        let added = self.partner(to);
        let tensor = move |x: &[Tensor]| {
            (if whole_rows { Tensor::index_add } else { Tensor::scatter_add })(&x[0], axis, &on_device(&x[0]), &x[1])
        };
        self.add(format!("scatter_add {axis}"), &[x, added], Precision::Sum, tensor, move |x| {
            let mut sum = x[0].clone();
            for_each_index(&x[1].shape, |at| *sum.at_mut(&source(at)) += x[1].at(at));
            sum
        });
    }

    pub fn matmul(&mut self, x: usize, shape: Vec<usize>) {
        let (batch, depth, count) =
            (&shape[..shape.len() - 2], shape[shape.len() - 1], shape.iter().product::<usize>());
        let mut other: Vec<_> =
            batch[self.rng.below(batch.len() + 1)..].iter().map(|&size| self.rng.pick(&[1, size, size])).collect();
        other.extend([depth, self.rng.size((MAX_WORK / count).min(20_000 / depth.max(count / depth)))]);
        let other = if self.rng.below(3) == 0 {
            self.partner(other)
        } else {
            self.scaled_input(other, 2.0 / (depth as f64).sqrt())
        };
        // Up to this depth, every sum of bytes is exact in `f32`.
        if depth <= 512 && self.rng.below(5) == 0 {
            return self.matmul_int8(x, other);
        }
        // The same operand, lying transposed in memory.
        let turned =
            |x: &Tensor| (x.transpose(-1, -2).reshape(-1) * 1.0).reshape(x.transpose(-1, -2).shape()).transpose(-1, -2);
        let turn = self.rng.below(3) == 0;
        let tensor = move |x: &[Tensor]| x[0].matmul(&if turn { turned(&x[1]) } else { x[1].clone() });
        self.add("matmul", &[x, other], Precision::Sum, tensor, |x| x[0].matmul(&x[1]));
    }

    /// The product of two values that are rounded to bytes on the way, the first of them signed or not.
    fn matmul_int8(&mut self, x: usize, other: usize) {
        let (dtype, least) = self.rng.pick(&[(DType::I8, -128.0), (DType::U8, 0.0)]);
        let bytes = |x: &Tensor, dtype, least: f64| (x * 64.0).floor().clamp(least, least + 255.0).to_dtype(dtype);
        let reference = |x: &Array, least: f64| x.map(|x| (x * 64.0).floor().clamp(least, least + 255.0));
        self.add(
            format!("matmul_int8 of {dtype}"),
            &[x, other],
            Precision::Jumps,
            move |x| {
                bytes(&x[0], dtype, least).matmul_int8(&bytes(&x[1], DType::I8, -128.0)).to_dtype(DType::F32) / 4096.0
            },
            move |x| reference(&x[0], least).matmul(&reference(&x[1], -128.0)).map(|sum| sum / 4096.0),
        );
    }

    pub fn image(&mut self, x: usize, shape: Vec<usize>) {
        let (kernel, stride, dilation) =
            (1 + self.rng.below(3), self.rng.pick(&[1, 1, 2, 3]), self.rng.pick(&[1, 1, 2]));
        let slide = Slide { kernel, stride, padding: self.rng.below(kernel / 2 + 1), dilation };
        if slide.outputs(shape[2].min(shape[3])).is_none() {
            return;
        }
        if self.rng.below(3) == 0 {
            let options = MaxPool::new().stride(stride).padding(slide.padding).dilation(dilation);
            let tensor = move |x: &[Tensor]| x[0].max_pool2d_with(kernel, options.clone());
            return self
                .add(format!("max_pool2d {slide:?}"), &[x], Precision::Exact, tensor, move |x| x[0].max_pool2d(slide));
        }
        let groups =
            Some(self.rng.pick(&[1, 1, 2, 3, shape[1]])).filter(|&groups| shape[1].is_multiple_of(groups)).unwrap_or(1);
        let outputs =
            groups * self.rng.size((MAX_WORK / 4 / (shape.iter().product::<usize>() * kernel * kernel)).min(65));
        let depth = shape[1] / groups * kernel * kernel;
        let weight = self.scaled_input(vec![outputs, shape[1] / groups, kernel, kernel], 2.0 / (depth as f64).sqrt());
        let options = Conv::new().stride(stride).padding(slide.padding).dilation(dilation).groups(groups);
        let tensor = move |x: &[Tensor]| x[0].conv2d_with(&x[1], None, options.clone());
        self.add(format!("conv2d {slide:?}"), &[x, weight], Precision::Sum, tensor, move |x| x[0].conv2d(&x[1], slide));
    }
}
