//! Flash attention, which stores no scores, and its composite of plain operations, which can be differentiated again.

use smallvec::SmallVec;
use tefra_graph::{AttentionOperands, AttentionResult, AxisSet, DType, Op, Reduction};

use crate::args::constant;
use crate::autograd::ToSave;
use crate::context::is_grad_enabled;
use crate::{Scalar, Tensor};

/// The operands of an attention, checked and broadcast as [`AttentionOperands`] describes them.
pub(super) struct FlashAttention {
    causal: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: Tensor,
    valid: Option<Tensor>,
    dropout: Option<[Tensor; 3]>,
    mask: Option<Tensor>,
}

impl FlashAttention {
    pub fn new([query, key, value]: [Tensor; 3], scale: f64, causal: bool, mask: Option<Tensor>) -> Self {
        let scale = Tensor::filled(scale.into(), false, DType::F32, &[], query.device());
        Self { causal, query, key, value, scale, valid: None, dropout: None, mask }
    }

    fn scalar(&self, value: impl Into<Scalar>, dtype: DType) -> Tensor {
        Tensor::filled(value.into(), false, dtype, &[], self.query.device())
    }

    /// The shape with one element for each query.
    fn rows(&self) -> &[usize] {
        &self.query.shape()[..self.query.rank() - 1]
    }

    pub fn set_valid_keys(&mut self, keys: usize) {
        self.valid = Some(self.scalar(keys, DType::I32));
    }

    /// Odd numbers form a group under wrapping multiplication. So the product of two random ones is uniform, and
    /// independent of all others in its row and its column, for one multiplication against Threefry's 70 operations.
    #[track_caller]
    pub fn set_dropout(&mut self, probability: f64) {
        let count = self.rows().iter().product::<usize>() + self.key.size(-2);
        let seeds = Tensor::random(DType::I32, [count][..].into(), self.query.device()) * constant(2) + constant(1);
        let threshold = ((probability - 0.5) * 2_f64.powi(32)).round() as i32;
        let keep_scale = if probability < 1.0 { 1.0 / (1.0 - probability) } else { 0.0 };
        self.dropout = Some([seeds, self.scalar(threshold, DType::I32), self.scalar(keep_scale, DType::F32)]);
    }

    /// The output. A mask's gradient is as large as the scores, so where one is wanted, the composite is used.
    #[track_caller]
    pub fn output(&self) -> Tensor {
        let operands = self.operands();
        let learns_mask = self.mask.as_ref().is_some_and(|mask| Tensor::needs_grad(&[mask]));
        if learns_mask || operands.iter().any(|operand| operand.numel() == 0) {
            let weights = self.dropped(&self.weights()).to_dtype(self.query.dtype());
            return weights.matmul(&self.expand_kv(&self.value));
        }
        let output = no_grad!(self.record(AttentionResult::Output, &operands));
        if !Tensor::needs_grad(&operands) {
            return output;
        }
        let row_max = no_grad!(self.record(AttentionResult::Peak, &operands));
        let row_sum = no_grad!(self.record(AttentionResult::Total, &operands));
        let (op, count) = (self.op(AttentionResult::Output), operands.len());
        let saved: SmallVec<[_; 12]> = operands.iter().copied().chain([&row_max, &row_sum]).collect();
        output.with_grad_fn(&saved, ToSave::ALL, move |ctx| {
            let this = Self::saved(op, &(0..count).map(|number| ctx.input(number)).collect::<SmallVec<[_; 9]>>());
            if is_grad_enabled() {
                let gradients = this.composite_gradients(ctx.grad_output);
                return ctx.grad_inputs(|number| gradients[number].clone());
            }
            let sums = [ctx.input(count), ctx.input(count + 1), deltas(&ctx.output(), ctx.grad_output)];
            let operands: SmallVec<[_; 13]> =
                this.operands().into_iter().chain([ctx.grad_output]).chain(&sums).collect();
            let results = [AttentionResult::QueryGrad, AttentionResult::KeyGrad, AttentionResult::ValueGrad];
            ctx.grad_inputs(|number| this.record(results[number], &operands))
        })
    }

    fn op(&self, result: AttentionResult) -> tefra_graph::Attention {
        let (counted, dropout, masked) = (self.valid.is_some(), self.dropout.is_some(), self.mask.is_some());
        tefra_graph::Attention { result, causal: self.causal, counted, dropout, masked }
    }

    fn operands(&self) -> SmallVec<[&Tensor; 9]> {
        let optional = self.valid.iter().chain(self.dropout.iter().flatten()).chain(&self.mask);
        [&self.query, &self.key, &self.value, &self.scale].into_iter().chain(optional).collect()
    }

    fn saved(op: tefra_graph::Attention, operands: &[Tensor]) -> Self {
        let AttentionOperands { query, key, value, scale, valid, dropout, mask, .. } =
            op.operands(operands).expect("all the operands were saved");
        Self { causal: op.causal, query, key, value, scale, valid, dropout, mask }
    }

    #[track_caller]
    fn record(&self, result: AttentionResult, operands: &[&Tensor]) -> Tensor {
        let dtype = self.query.dtype();
        let (dtype, shape) = match result {
            AttentionResult::Output => (dtype, self.query.shape_with(self.query.rank() - 1, self.value.size(-1))),
            AttentionResult::Peak | AttentionResult::Total => (DType::F32, self.rows().into()),
            AttentionResult::QueryGrad => (dtype, self.query.shape().into()),
            AttentionResult::KeyGrad => (dtype, self.key.shape().into()),
            AttentionResult::ValueGrad => (dtype, self.value.shape().into()),
        };
        Tensor::primitive(Op::Attention(self.op(result)), operands, dtype, shape)
    }

    /// How many query heads share each key head.
    fn group(&self) -> usize {
        if self.query.rank() > 2 && self.query.size(-3) != self.key.size(-3) {
            self.query.size(-3) / self.key.size(-3)
        } else {
            1
        }
    }

    /// Keys or values, repeated for each query head. Those that are not valid become zeros.
    #[track_caller]
    fn expand_kv(&self, shared: &Tensor) -> Tensor {
        let shared = match &self.valid {
            Some(valid) => self.arange(shared.size(-2)).unsqueeze(1).lt(valid).where_cond(shared, constant(0)),
            None => shared.clone(),
        };
        if self.group() == 1 { shared } else { shared.repeat_interleave(self.group(), -3) }
    }

    #[track_caller]
    fn arange(&self, count: usize) -> Tensor {
        Tensor::iota([count][..].into(), self.query.device())
    }

    /// The weights before dropout, in `f32`.
    #[track_caller]
    fn weights(&self) -> Tensor {
        let (queries, keys, masked) = (self.query.size(-2), self.key.size(-2), constant(f64::NEG_INFINITY));
        let transposed = self.expand_kv(&self.key).to_f32().transpose(-1, -2);
        let mut scores = self.query.to_f32().matmul(&transposed) * &self.scale;
        match &self.mask {
            Some(mask) if mask.dtype() == DType::Bool => scores = mask.where_cond(scores, masked),
            Some(mask) => scores += mask.to_f32(),
            None => {}
        }
        let visible = match (self.causal, &self.valid) {
            (true, None) => Some(self.arange(queries).unsqueeze(1) + constant(1)),
            (true, Some(valid)) => Some(self.arange(queries).unsqueeze(1) + constant(1 - queries as i64) + valid),
            (false, valid) => valid.clone(),
        };
        if let Some(visible) = visible {
            scores = self.arange(keys).lt(visible).where_cond(scores, constant(f64::NEG_INFINITY));
        }
        scores.masked_softmax()
    }

    /// Applies the dropout mask to a tensor in the shape of the scores.
    #[track_caller]
    fn dropped(&self, scores: &Tensor) -> Tensor {
        let Some([seeds, threshold, keep_scale]) = &self.dropout else { return scores.clone() };
        let rows = self.rows().iter().product::<usize>();
        let of_queries = seeds.narrow(0, 0, rows).reshaped(self.rows()).unsqueeze(-1);
        let is_kept = (of_queries * seeds.narrow(0, rows, self.key.size(-2))).ge(threshold);
        is_kept.where_cond(scores * keep_scale, constant(0))
    }

    /// The gradients of the queries, the keys and the values.
    fn composite_gradients(&self, gradient: &Tensor) -> [Tensor; 3] {
        let (weights, gradient, last) = (self.weights(), gradient.to_f32(), self.query.rank() - 1);
        let [key, value] = [&self.key, &self.value].map(|shared| self.expand_kv(shared).to_f32());
        let d_weights = self.dropped(&gradient.matmul(&value.transpose(-1, -2)));
        let mean = (&d_weights * &weights).reduced(Reduction::Sum, AxisSet(1 << last), true);
        let d_scores = (d_weights - mean) * &weights * &self.scale;
        let over_group = |each: Tensor| match self.group() {
            1 => each,
            group => each.unflatten(-3, [self.key.size(-3), group]).sum(-3),
        };
        [
            d_scores.matmul(&key),
            over_group(d_scores.transpose(-1, -2).matmul(&self.query.to_f32())),
            over_group(self.dropped(&weights).transpose(-1, -2).matmul(&gradient)),
        ]
    }
}

/// FlashAttention's delta: each query's dot product of its output with that output's gradient.
fn deltas(output: &Tensor, gradient: &Tensor) -> Tensor {
    let last = AxisSet(1 << (gradient.rank() - 1));
    (gradient.to_f32() * output.to_f32()).reduced(Reduction::Sum, last, false)
}
