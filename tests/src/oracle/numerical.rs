//! Scans, transforms, solvers and sparse products, each as a script writes it and in the interpreter's arithmetic.

use std::f64::consts::TAU;

use tefra::options::{BagMode, Bags, Fft, FftNorm, Reduction, ScatterReduce};
use tefra::{DType, Tensor, keepdim};

use super::array::{Array, for_each_index, resized, with};
use super::draw::{Draw, Precision, upload};
use super::elementwise::Pairwise;
use super::structural::MAX_WORK;

fn integers(array: &Array, beside: &Tensor) -> Tensor {
    upload(array, &beside.device()).to_dtype(DType::I64)
}

fn running(mut line: Vec<f64>, combine: fn(f64, f64) -> f64) -> Vec<f64> {
    (1..line.len()).for_each(|at| line[at] = combine(line[at - 1], line[at]));
    line
}

fn log_add_exp(a: f64, b: f64) -> f64 {
    if a == f64::NEG_INFINITY { b } else { a.max(b) + (-(a - b).abs()).exp().ln_1p() }
}

/// Each row of the last axis times a matrix, in a new shape.
fn transformed(x: &Array, matrix: &Array, shape: &[usize]) -> Array {
    let rows = Array { shape: vec![x.data.len() / matrix.shape[0], matrix.shape[0]], data: x.data.clone() };
    Array { shape: shape.to_vec(), ..rows.matmul(matrix) }
}

/// The real or the imaginary part of a term of the orthonormal DFT, for parts that alternate along the spectrum.
fn dft(sample: usize, float: usize, length: usize) -> f64 {
    let (sine, cosine) = (TAU * (sample * (float / 2) % length) as f64 / length as f64).sin_cos();
    [cosine, -sine][float % 2] / (length as f64).sqrt()
}

/// By Gauss-Jordan elimination with partial pivoting.
fn inverse(a: &Array) -> Array {
    let n = a.shape[0];
    let augmented = |i| Vec::from_iter((0..2 * n).map(|j| if j < n { a.at(&[i, j]) } else { f64::from(j == n + i) }));
    let mut rows = Vec::from_iter((0..n).map(augmented));
    for step in 0..n {
        let pivot = (step..n).max_by(|&i, &j| rows[i][step].abs().total_cmp(&rows[j][step].abs())).unwrap();
        rows.swap(step, pivot);
        let unit = Vec::from_iter(rows[step].iter().map(|x| x / rows[step][step]));
        for row in &mut rows {
            let multiplier = row[step];
            row.iter_mut().zip(&unit).for_each(|(x, unit)| *x -= multiplier * unit);
        }
        rows[step] = unit;
    }
    Array::from_fn(&a.shape, |at| rows[at[0]][n + at[1]])
}

fn cholesky(a: &Array) -> Array {
    let mut lower = a.map(|_| 0.0);
    for (i, j) in (0..a.shape[0]).flat_map(|i| (0..=i).map(move |j| (i, j))) {
        let rest = a.at(&[i, j]) - (0..j).map(|k| lower.at(&[i, k]) * lower.at(&[j, k])).sum::<f64>();
        *lower.at_mut(&[i, j]) = if i == j { rest.sqrt() } else { rest / lower.at(&[j, j]) };
    }
    lower
}

/// Minus the logarithm of the sum over the alignments of some labels, with 0 for the blank.
fn ctc_loss(score: impl Fn(usize, usize) -> f64, times: usize, labels: &[f64]) -> f64 {
    let states = Vec::from_iter(labels.iter().flat_map(|&label| [0, label as usize]).chain([0]));
    let start = |state: usize| if state < 2 { score(0, states[state]) } else { f64::NEG_INFINITY };
    let mut alphas = Vec::from_iter((0..states.len()).map(start));
    for time in 1..times {
        for state in (0..states.len()).rev() {
            let back = if state >= 2 && states[state] != states[state - 2] { 2 } else { state.min(1) };
            let arriving = alphas[state - back..=state].iter().copied().fold(f64::NEG_INFINITY, log_add_exp);
            alphas[state] = arriving + score(time, states[state]);
        }
    }
    -alphas.into_iter().rev().take(2).fold(f64::NEG_INFINITY, log_add_exp)
}

impl Draw<'_> {
    pub fn numerical(&mut self, x: usize, shape: Vec<usize>) {
        match (self.rng.below(9), shape.len()) {
            (0, _) | (_, 0) => self.special(x, shape),
            (1 | 2, _) => self.scan(x, shape),
            (3, _) => self.select(x, shape),
            (4, _) => self.scatter_prod(x, shape),
            (5, ..=4) => self.fft(x, shape),
            (6 | 7, 2) => self.bags(x, shape),
            (6 | 7, 3) => self.ctc(x, shape),
            (_, 2..) => self.solve(x, shape),
            _ => {}
        }
    }

    fn special(&mut self, x: usize, shape: Vec<usize>) {
        use Precision::{Exact, Jumps, Rounded};
        fn bits(a: &Tensor, b: &Tensor) -> Tensor {
            let (a, b) = ((a * 8.0).to_dtype(DType::I64), (b * 8.0).to_dtype(DType::I32));
            (&a & &b) + ((a | 5) ^ (b & 12))
        }
        let row = self.rng.pick::<Pairwise>(&[
            ("atan and exp2", Rounded, |a, b| a.atan() * b.exp2(), |a, b| a.atan() * b.exp2()),
            ("copysign", Exact, |a, b| a.copysign(b - 0.125), |a, b| a.copysign(b - 0.125)),
            ("bitwise", Jumps, bits, |a, b| {
                let (a, b) = ((a * 8.0) as i64, (b * 8.0) as i64);
                ((a & b) + ((a | 5) ^ (b & 12))) as f64
            }),
        ]);
        self.pairwise(x, shape, row);
    }

    fn scan(&mut self, x: usize, shape: Vec<usize>) {
        use Precision::{Exact, Staged};
        type Row = (&'static str, Precision, fn(&Tensor, usize) -> Tensor, fn(Vec<f64>) -> Vec<f64>);
        let axis = self.rng.below(shape.len());
        let rows: [Row; 4] = [
            ("cummax", Exact, |x, axis| x.cummax(axis).0, |line| running(line, f64::max)),
            ("cummin", Exact, |x, axis| x.cummin(axis).0, |line| running(line, f64::min)),
            ("logcumsumexp", Staged, |x, axis| x.logcumsumexp(axis), |line| running(line, log_add_exp)),
            ("cumprod", Staged, |x, axis| x.cumprod(axis), |line| running(line, |a, b| a * b)),
        ];
        let (name, precision, tensor, reference) = self.rng.pick(&rows);
        let tensor = move |x: &[Tensor]| tensor(&x[0], axis);
        self.add(format!("{name} {axis}"), &[x], precision, tensor, move |x| x[0].map_lines(axis, reference));
    }

    fn select(&mut self, x: usize, shape: Vec<usize>) {
        let axis = self.rng.below(shape.len());
        let (position, to) = (self.rng.below(shape[axis]), resized(&shape, axis, 1));
        let reference = move |x: &[Array]| {
            Array::from_fn(&to, |at| *x[0].line(at, axis).select_nth_unstable_by(position, f64::total_cmp).1)
        };
        let tensor = move |x: &[Tensor]| x[0].kthvalue(position + 1, keepdim(axis)).0;
        self.add(format!("kthvalue {axis}"), &[x], Precision::Exact, tensor, reference);
    }

    fn scatter_prod(&mut self, x: usize, shape: Vec<usize>) {
        let axis = self.rng.below(shape.len());
        let from = resized(&shape, axis, self.rng.size(2 * shape[axis]));
        let index = Array::from_fn(&from, |_| self.rng.below(shape[axis]) as f64);
        let (factors, copy) = (self.partner(from), index.clone());
        let tensor = move |x: &[Tensor]| x[0].scatter_reduce(axis, &integers(&copy, &x[0]), &x[1], ScatterReduce::Prod);
        self.add(format!("scatter_reduce prod {axis}"), &[x, factors], Precision::Staged, tensor, move |x| {
            let mut product = x[0].clone();
            for_each_index(&x[1].shape, |at| *product.at_mut(&with(at, axis, index.at(at) as usize)) *= x[1].at(at));
            product
        });
    }

    fn fft(&mut self, x: usize, shape: Vec<usize>) {
        let (&size, outer) = shape.split_last().unwrap();
        if shape.iter().product::<usize>() * size > MAX_WORK {
            return;
        }
        let ortho = || Fft::new().norm(FftNorm::Ortho);
        if size.is_multiple_of(2) && self.rng.below(2) == 0 {
            let length = (size - 1 - self.rng.below(2)).max(1);
            // Every bin but the zero and the Nyquist frequency stands for its conjugate too.
            let copies = |bin: usize| if bin == 0 || 2 * bin == length { 1.0 } else { 2.0 };
            let matrix = Array::from_fn(&[size, length], |at| copies(at[0] / 2) * dft(at[1], at[0], length));
            let (to, options) = ([outer, &[length]].concat(), ortho().n(length));
            let tensor = move |x: &[Tensor]| x[0].unflatten(-1, [size / 2, 2]).irfft_with(-1, options.clone());
            return self.add("irfft", &[x], Precision::Staged, tensor, move |x| transformed(&x[0], &matrix, &to));
        }
        let matrix = Array::from_fn(&[size, 2 * (size / 2 + 1)], |at| dft(at[0], at[1], size));
        let (to, tensor) = ([outer, &[size / 2 + 1, 2]].concat(), move |x: &[Tensor]| x[0].rfft_with(-1, ortho()));
        self.add("rfft", &[x], Precision::Staged, tensor, move |x| transformed(&x[0], &matrix, &to));
    }

    /// Each multiplies the value's columns by a well-conditioned function of a new matrix.
    fn solve(&mut self, x: usize, shape: Vec<usize>) {
        fn eye(a: &Tensor) -> Tensor {
            Tensor::eye(a.size(0), &a.device())
        }
        type Row = (&'static str, fn(&Tensor, &Tensor) -> Tensor, fn(&Array) -> Array);
        let (axis, size) = (shape.len() - 2, shape[shape.len() - 2]);
        if size > 65 {
            return;
        }
        let (name, tensor, matrix) = self.rng.pick::<Row>(&[
            (
                "solve",
                // The large entries are off the diagonal, so that rows must be swapped.
                |a, x| (a + eye(a).flip(0)).solve(x),
                |a| inverse(&Array::from_fn(&a.shape, |at| a.at(at) + f64::from(at[0] + at[1] + 1 == a.shape[0]))),
            ),
            (
                "solve_triangular",
                |a, x| (a + eye(a)).solve_triangular(x, true),
                |a| {
                    let entry = |at: &[usize]| f64::from(at[0] <= at[1]) * a.at(at) + f64::from(at[0] == at[1]);
                    inverse(&Array::from_fn(&a.shape, entry))
                },
            ),
            (
                "cholesky",
                |a, x| (a + a.t() + 2.0 * eye(a)).cholesky().matmul(x),
                |a| {
                    let entry = |at: &[usize]| a.at(at) + a.at(&[at[1], at[0]]) + 2.0 * f64::from(at[0] == at[1]);
                    cholesky(&Array::from_fn(&a.shape, entry))
                },
            ),
        ]);
        let a = self.scaled_input(vec![size, size], 0.4 / (size as f64).sqrt());
        let reference = move |x: &[Array]| {
            let matrix = matrix(&x[0]);
            x[1].map_lines(axis, |line| matrix.matmul(&Array { shape: vec![size, 1], data: line }).data)
        };
        self.add(name, &[a, x], Precision::Staged, move |x| tensor(&x[0], &x[1]), reference);
    }

    fn bags(&mut self, x: usize, shape: Vec<usize>) {
        let (count, taps, is_ragged) = (self.rng.size(33), self.rng.size(17), self.rng.below(2) == 0);
        let start = |bag: usize| if is_ragged && bag > 0 { self.rng.below(count * taps + 1) } else { bag * taps };
        let mut starts = Vec::from_iter((0..count).map(start));
        starts.sort_unstable();
        let offsets = Array::from_fn(&[count], |at| starts[at[0]] as f64);
        let entries = if is_ragged { vec![count * taps] } else { vec![count, taps] };
        let index = Array::from_fn(&entries, |_| self.rng.below(shape[0]) as f64);
        let (factors, copy) = (self.partner(entries), index.clone());
        let tensor = move |x: &[Tensor]| {
            let offsets = is_ragged.then(|| integers(&offsets, &x[0]));
            let options = Bags::new().mode(BagMode::Sum).per_sample_weights(&x[1]);
            integers(&copy, &x[0]).embedding_bag_with(&x[0], offsets.as_ref(), options)
        };
        starts.push(count * taps);
        self.add("embedding_bag", &[x, factors], Precision::Sum, tensor, move |x| {
            Array::from_fn(&[count, shape[1]], |at| {
                let term = |entry: usize| x[1].data[entry] * x[0].at(&[index.data[entry] as usize, at[1]]);
                (starts[at[0]]..starts[at[0] + 1]).map(term).sum()
            })
        });
    }

    fn ctc(&mut self, x: usize, shape: Vec<usize>) {
        let [times @ 2..=65, batch, classes @ (2..)] = shape[..] else { return };
        let targets = Array::from_fn(&[batch, times / 2], |_| (1 + self.rng.below(classes - 1)) as f64);
        let lengths = Array::from_fn(&[batch], |_| (1 + self.rng.below(times)) as f64);
        let counts = lengths.map(|length| self.rng.below(length as usize / 2 + 1) as f64);
        let given = [targets.clone(), lengths.clone(), counts.clone()];
        let tensor = move |x: &[Tensor]| {
            let [targets, lengths, counts] = given.each_ref().map(|array| integers(array, &x[0]));
            x[0].tanh().ctc_loss_with(&targets, &lengths, &counts, Reduction::None)
        };
        self.add("ctc_loss", &[x], Precision::Staged, tensor, move |x| {
            Array::from_fn(&[batch], |at| {
                let labels = &targets.line(&[at[0], 0], 1)[..counts.at(at) as usize];
                ctc_loss(|time, class| x[0].at(&[time, at[0], class]).tanh(), lengths.at(at) as usize, labels)
            })
        });
    }
}
