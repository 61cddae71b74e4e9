//! Comparing one operation with the CPU back end, within a tolerance that fits the operation.
//!
//! Both sides get the same operands, so a ReLU or a pooling tie cannot flip, and nothing amplifies an earlier rounding.
//! What is left to differ is the last bits of an elementary function, the order of a sum, and subnormals.

use tefra_graph::{Attention, AttentionResult, DType, NodeId, Op, Reduction, Unary};
use tefra_runtime::{Result, Value};

use super::mismatch::{Mismatch, MismatchKind};
use super::op_runner::OpRunner;
use crate::host_tensor::{HostTensor, distance, relative};
use crate::read::RecordedFlush;

/// The least relative tolerance of a long sum or product, whose rounding errors can all have one sign.
const ACCUMULATION: f64 = 1e-3;
/// What a sum may be off by, as a part of the sum of its terms' magnitudes: it may cancel to nearly nothing.
const CANCELLATION: f64 = 1e-5;
/// The absolute error of a function near a root that is not at zero.
const NEAR_ROOT: f64 = 1e-6;

/// The relative tolerance of a float dtype, the error below which nothing counts, and its largest number.
fn limits(dtype: DType) -> (f64, f64, f64) {
    match dtype {
        DType::F16 => (2e-3, half::f16::MIN_POSITIVE_SUBNORMAL.into(), half::f16::MAX.into()),
        DType::BF16 => (8e-3, f32::MIN_POSITIVE.into(), half::bf16::MAX.into()),
        _ => (1e-4, f32::MIN_POSITIVE.into(), f32::MAX.into()),
    }
}

/// Whether each result of an operation mixes a whole row or matrix, so that its error follows the largest of them.
fn mixes(op: &Op) -> bool {
    matches!(op, Op::Rfft | Op::Irfft | Op::CtcLattice | Op::Lu { .. } | Op::SolveTriangular { .. })
}

fn largest_finite(array: &HostTensor) -> f64 {
    array.numbers().filter(|x| x.is_finite()).fold(0.0, |most, x| x.abs().max(most))
}

/// One operation, with its operands on the reference device.
pub struct OpCheck<'a> {
    pub flush: &'a RecordedFlush<'a>,
    pub node: NodeId,
    pub operands: &'a [Value],
    pub reference: &'a mut OpRunner,
}

impl OpCheck<'_> {
    fn run(&mut self, operands: Vec<Value>) -> Result<HostTensor> {
        let graph = &self.flush.graph;
        HostTensor::read(&self.reference.run(graph, self.node, operands, graph[self.node].dtype)?)
    }

    /// The reference's result after a function has been applied to each float among the operands.
    fn run_mapped(&mut self, function: fn(f64) -> f64) -> Result<HostTensor> {
        let map = |value| HostTensor::read(value)?.map_floats(function).upload(self.reference.device, self.flush.site);
        let operands = self.operands.iter().map(map).collect::<Result<_>>()?;
        self.run(operands)
    }

    /// What any element of an attention's result may be off by. Its terms cancel, and no run on magnitudes bounds them,
    /// as the weights would change: so the bound comes from the largest elements of the operands.
    fn attention_floor(&self, op: Attention, expected: &HostTensor) -> Result<f64> {
        let sizes: Vec<_> = HostTensor::read_all(self.operands)?.iter().map(largest_finite).collect();
        let of = op.operands(&sizes).expect("the graph is valid");
        let graph = &self.flush.graph;
        let width = |operand: usize| graph[graph[self.node].inputs[operand]].shape.last().map_or(1.0, |&n| n as f64);
        let gradient = of.backward.map_or(0.0, |[gradient, ..]| gradient);
        let slope = of.scale * gradient * of.value * width(2).sqrt();
        let terms = match op.result {
            AttentionResult::Peak => return Ok(CANCELLATION * of.scale * of.query * of.key * width(0)),
            AttentionResult::Total => return Ok(0.0),
            AttentionResult::Output => of.value,
            AttentionResult::QueryGrad => slope * of.key,
            AttentionResult::KeyGrad => slope * of.query,
            AttentionResult::ValueGrad => gradient,
        };
        Ok(limits(expected.dtype).0 * largest_finite(expected) + CANCELLATION * terms)
    }

    /// Compares a result with the reference's.
    pub fn compare(mut self, got: &HostTensor) -> Result<Option<Mismatch>> {
        let expected = self.run(self.operands.to_vec())?;
        if got.same_bits(&expected) {
            return Ok(None);
        }
        let op = &self.flush.graph[self.node].op;
        let (mut tolerance, mut floor, largest) = limits(got.dtype);
        if op.is_sum()
            || matches!(op, Op::Reduce(Reduction::Prod, _) | Op::Scatter(Reduction::Prod) | Op::Scan(Reduction::Prod))
        {
            tolerance = tolerance.max(ACCUMULATION);
        } else if mixes(op) {
            tolerance = tolerance.max(ACCUMULATION);
            floor += CANCELLATION * largest_finite(&expected);
        } else if let Op::Attention(attention) = op {
            tolerance = tolerance.max(ACCUMULATION);
            floor += self.attention_floor(*attention, &expected)?;
        } else if matches!(op, Op::Unary(Unary::Sin | Unary::Cos | Unary::Tan | Unary::Log)) {
            floor = NEAR_ROOT;
        }
        let is_float = got.dtype.is_float();
        let magnitudes = (is_float && op.is_sum()).then(|| self.run_mapped(f64::abs)).transpose()?;
        // One side may overflow where the other just does not.
        let bounded = |number: f64| number.clamp(-largest, largest);
        let allowed = |expected: &HostTensor, at: usize| {
            let cancelled = magnitudes.as_ref().map_or(0.0, |sums| CANCELLATION * bounded(sums.get(at)));
            if is_float { tolerance * bounded(expected.get(at)).abs() + floor + cancelled } else { 0.0 }
        };
        let error = |expected: &HostTensor, at: usize| distance(bounded(got.get(at)), bounded(expected.get(at)));
        let agrees = |expected: &HostTensor, at: usize| {
            // Whether a sum with infinite terms is infinite or NaN depends on its order.
            let both_special = (op.is_sum() || mixes(op) || matches!(op, Op::Attention(_)))
                && !got.get(at).is_finite()
                && !expected.get(at).is_finite();
            got.same_at(expected, at) || (is_float && (both_special || error(expected, at) <= allowed(expected, at)))
        };

        let mut outliers: Vec<_> = (0..got.len()).filter(|&at| !agrees(&expected, at)).collect();
        if !outliers.is_empty() {
            // A GPU may read a subnormal as zero.
            let flushed =
                self.run_mapped(|x| if x.abs() < f32::MIN_POSITIVE.into() { 0_f64.copysign(x) } else { x })?;
            outliers.retain(|&at| !agrees(&flushed, at));
        }
        let excess = |&at: &usize| relative(error(&expected, at), allowed(&expected, at));
        Ok(outliers.into_iter().max_by(|a, b| excess(a).total_cmp(&excess(b))).map(|at| Mismatch {
            tolerance: if is_float { tolerance } else { 0.0 },
            ..Mismatch::new(self.flush, self.node, MismatchKind::Operation).at(got, &expected, at)
        }))
    }
}
