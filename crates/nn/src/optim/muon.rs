//! Muon: momentum, orthogonalized by a Newton-Schulz iteration.

use tefra_tensor::{DType, Tensor};

use super::rule::{Algorithm, Hyperparams, UpdateFn, fraction};

/// The coefficients of the odd quintic that each iteration applies to the singular values.
const COEFFICIENTS: [f64; 3] = [3.4445, -4.775, 2.0315];
/// The least norm that an update is divided by.
const EPSILON: f64 = 1e-7;

optimizer! {
    /// Muon, as `torch.optim.Muon`: Nesterov momentum 0.95, five iterations in `bf16`, and decoupled weight decay 0.1.
    ///
    /// It updates matrices only. Give everything else, and usually the embeddings and the head, to a group:
    ///
    /// ```
    /// # use tefra::prelude::*;
    /// let optimizer = optim::Muon::new(0.02).group(|_, param| param.rank() != 2, optim::AdamW::new(3e-4));
    /// ```
    Muon,
    MuonRule =
        MuonRule { momentum: 0.95, nesterov: true, iterations: 5, dtype: DType::BF16, matches_adamw: false },
    weight_decay: 0.1
}

#[derive(Clone, Copy)]
struct MuonRule {
    momentum: f64,
    nesterov: bool,
    iterations: usize,
    dtype: DType,
    matches_adamw: bool,
}

impl Muon {
    /// Sets the momentum.
    #[track_caller]
    pub fn momentum(mut self, momentum: f64) -> Self {
        self.rule().momentum = fraction("momentum", momentum);
        self
    }

    /// Uses plain momentum.
    pub fn without_nesterov(mut self) -> Self {
        self.rule().nesterov = false;
        self
    }

    /// Sets the number of Newton-Schulz iterations.
    pub fn iterations(mut self, iterations: usize) -> Self {
        self.rule().iterations = iterations;
        self
    }

    /// Sets the float dtype of the iteration.
    #[track_caller]
    pub fn iteration_dtype(mut self, dtype: DType) -> Self {
        assert!(dtype.is_float(), "iteration_dtype: expected a float dtype, but got {dtype}");
        self.rule().dtype = dtype;
        self
    }

    /// Scales each matrix's rate by `0.2 * sqrt(max(rows, columns))`, so that AdamW's rates carry over. By default the
    /// scale is `sqrt(max(1, rows / columns))`.
    pub fn match_rms_adamw(mut self) -> Self {
        self.rule().matches_adamw = true;
        self
    }
}

impl MuonRule {
    fn orthogonalized(&self, matrix: &Tensor) -> Tensor {
        let is_tall = matrix.size(0) > matrix.size(1);
        // The Gram matrix of the wide form is the smaller one.
        let wide = |matrix: Tensor| if is_tall { matrix.transpose(0, 1) } else { matrix };
        // Each line is computed in `f32` and rounded once, as PyTorch's `addmm` is.
        let rounded = |tensor: Tensor| tensor.to_dtype(self.dtype).to_dtype(DType::F32);
        let [a, b, c] = COEFFICIENTS;
        let mut x = wide(rounded(matrix.clone()));
        x = rounded(&x / rounded(x.square().sum(..).sqrt()).maximum(EPSILON));
        for _ in 0..self.iterations {
            let gram = rounded(x.matmul(&x.transpose(0, 1)));
            let polynomial = rounded(&gram * b + gram.matmul(&gram) * c);
            x = rounded(&x * a + polynomial.matmul(&x));
        }
        wide(x)
    }

    fn rate_scale(&self, matrix: &Tensor) -> f64 {
        let [rows, columns] = matrix.dims().map(|size| size.max(1) as f64);
        if self.matches_adamw { 0.2 * rows.max(columns).sqrt() } else { (rows / columns).max(1.0).sqrt() }
    }
}

impl Algorithm for MuonRule {
    fn name(&self) -> &'static str {
        "Muon"
    }

    fn state(&self, _: bool) -> &'static [&'static str] {
        &["momentum_buffer"]
    }

    fn is_elementwise(&self) -> bool {
        false
    }

    fn unsupported_shape(&self, shape: &[usize]) -> Option<&'static str> {
        (shape.len() != 2).then_some(
            "Muon updates only matrices; add `.group(|_, param| param.rank() != 2, optim::AdamW::new(rate))`",
        )
    }

    fn update(&self, hyper: &Hyperparams) -> UpdateFn {
        let (rule, rate, decayed) = (*self, hyper.rate, hyper.decoupled_decay());
        let momentum = hyper.momentum.unwrap_or(self.momentum);
        let [momentum, one_minus_momentum] = [momentum, 1.0 - momentum].map(|x| hyper.scalar(x));
        Box::new(move |weight, gradient, state| {
            let buffer = &mut state[0];
            *buffer += (gradient - &*buffer) * &one_minus_momentum;
            let direction = if rule.nesterov { gradient + (&*buffer - gradient) * &momentum } else { buffer.clone() };
            decayed(weight) - rule.orthogonalized(&direction) * (rate * rule.rate_scale(weight))
        })
    }
}
