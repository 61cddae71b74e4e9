//! Seeded random programs, and a plain `f64` interpreter to hold Tefra against.
//!
//! Each operation is drawn together with its meaning in plain arrays. One whose value or slope `f32` cannot be expected to
//! give is drawn again, so the tolerance never has to be widened for an unlucky program.

mod array;
mod attention;
mod draw;
mod elementwise;
mod half;
mod numerical;
mod rng;
mod shrink;
mod structural;
mod value;

use array::Array;
use draw::{Operation, Precision};
pub use half::HalfProgram;
use rng::Rng;
use tefra::{Device, Grad, Tensor};
use value::Value;

use crate::{floats, mismatch};

/// A random program. It displays as its listing.
pub struct Program {
    seed: u64,
    operations: Vec<Operation>,
    values: Vec<Value>,
    /// The values that are compared: all that nothing reads, and some others.
    outputs: Vec<usize>,
}

/// What a run gave: the outputs, and then the gradient for each input.
pub type Results = Vec<Vec<f32>>;

impl Program {
    /// A program of about `length` operations. Every third has scans, transforms and solvers too. The others go
    /// without, since those fuse with nothing.
    pub fn draw(seed: u64, length: usize) -> Self {
        let (mut rng, mut program) =
            (Rng::new(seed), Self { seed, operations: Vec::new(), values: Vec::new(), outputs: Vec::new() });
        while program.operations.len() < length {
            let (count, shapes) =
                (program.operations.len(), program.values.iter().map(|value| value.want.shape.clone()).collect());
            let drawn = draw::operations(&mut rng, shapes, seed.is_multiple_of(3));
            if !drawn.into_iter().all(|operation| program.admit(operation, &mut rng)) {
                program.operations.truncate(count);
                program.values.truncate(count);
            }
        }
        let is_read = |value: usize| program.operations.iter().any(|operation| operation.operands.contains(&value));
        program.outputs = (0..program.values.len()).filter(|&value| !is_read(value) || rng.below(8) == 0).collect();
        program
    }

    fn admit(&mut self, operation: Operation, rng: &mut Rng) -> bool {
        let operands: Vec<_> = operation.operands.iter().map(|&operand| &self.values[operand]).collect();
        let Some(value) = Value::of(&operation, &operands, rng) else { return false };
        self.operations.push(operation);
        self.values.push(value);
        true
    }

    fn inputs(&self) -> impl Iterator<Item = usize> {
        (0..self.operations.len()).filter(|&value| self.operations[value].name == "input")
    }

    /// Seeded numbers in the shape of a value: its cotangent, or a direction in which to move it.
    fn weights(&self, value: usize, salt: u64) -> Array {
        let mut rng = Rng::new(self.seed ^ (value as u64) << 32 ^ salt << 48);
        self.values[value].want.map(|_| rng.signed())
    }

    /// Runs the program and its backward pass. `flushes` seeds the places after which to flush.
    pub fn run(&self, device: &Device, flushes: Option<u64>) -> Results {
        let mut rng = flushes.map(Rng::new);
        let mut tensors: Vec<Option<Tensor>> = Vec::new();
        for (number, operation) in self.operations.iter().enumerate() {
            let operands: Vec<_> =
                operation.operands.iter().map(|&operand| tensors[operand].clone().unwrap()).collect();
            let result = (operation.tensor)(&operands, device);
            assert_eq!(result.shape(), self.values[number].want.shape, "the shape of v{number} in\n{self}");
            tensors.push(Some(result));
            drop(operands);
            // A value is dropped after its last use, as in a script, so that it can be fused away or overwritten.
            for &operand in operation.operands.iter().filter(|operand| !self.outputs.contains(operand)) {
                let is_read_later = self.operations[number + 1..].iter().any(|later| later.operands.contains(&operand));
                tensors[operand].take_if(|tensor| {
                    !is_read_later && (self.operations[operand].name != "input" || !tensor.requires_grad())
                });
            }
            if rng.as_mut().is_some_and(|rng| rng.below(3) == 0) {
                tefra::flush().unwrap_or_else(|error| panic!("{error}\n{self}"));
            }
        }
        let tensor = |value: usize| tensors[value].as_ref().unwrap();
        let seeds = self.outputs.iter().filter(|&&output| tensor(output).requires_grad());
        let mut seeds = seeds.map(|&output| (tensor(output), draw::upload(&self.weights(output, 1), device)));
        let first = seeds.next().map(|(result, cotangent)| Grad::weighted(result, &cotangent));
        let gradients = first
            .map(|first| seeds.fold(first, |grad, (result, cotangent)| grad.and(result, &cotangent)).all())
            .unwrap_or_default();
        let gradient =
            |input: usize| gradients.get(tensor(input)).cloned().unwrap_or_else(|| tensor(input).zeros_like());
        let wanted: Vec<_> =
            self.outputs.iter().map(|&output| tensor(output).detach()).chain(self.inputs().map(gradient)).collect();
        drop((gradients, tensors));
        tefra::flush().unwrap_or_else(|error| panic!("{error}\n{self}"));
        wanted.iter().map(floats).collect()
    }

    /// The interpreter's sum of the weighted outputs, with one input moved.
    fn objective(&self, moved: usize, step: &Array, scale: f64) -> f64 {
        let mut changed = vec![None; self.values.len()];
        changed[moved] = Some(self.values[moved].want.zip(step, |x, step| x + scale * step));
        for (number, operation) in self.operations.iter().enumerate().skip(moved + 1) {
            // What jumps has no slope: it is held as it is.
            if operation.precision != Precision::Jumps && operation.operands.iter().any(|&at| changed[at].is_some()) {
                let operand = |&at: &usize| changed[at].as_ref().unwrap_or(&self.values[at].want).clone();
                changed[number] = Some((operation.reference)(&Vec::from_iter(operation.operands.iter().map(operand))));
            }
        }
        let change = |&output: &usize| {
            let change = changed[output].as_ref()?.zip(&self.values[output].want, |moved, still| moved - still);
            Some(change.zip(&self.weights(output, 1), |change, weight| change * weight).data.iter().sum::<f64>())
        };
        self.outputs.iter().filter_map(change).sum()
    }

    /// Holds each output against the interpreter, and each gradient against a finite difference in a random direction.
    pub fn check(&self, results: &Results) -> Result<(), String> {
        let (outputs, gradients) = results.split_at(self.outputs.len());
        for (&output, got) in self.outputs.iter().zip(outputs) {
            mismatch(got, &self.values[output].want.data)
                .map_or(Ok(()), |mismatch| Err(format!("v{output}: {mismatch}")))?;
        }
        for (input, gradient) in self.inputs().zip(gradients) {
            let direction = self.weights(input, 2);
            let slope = |step: f64| {
                (self.objective(input, &direction, step) - self.objective(input, &direction, -step)) / (2.0 * step)
            };
            let terms = || gradient.iter().zip(&direction.data).map(|(&gradient, step)| f64::from(gradient) * step);
            let (got, size) = (terms().sum::<f64>(), terms().map(|term| term * term).sum::<f64>().sqrt());
            // A short step is lost in the rounding of a long sum, and a long one may cross a kink.
            let steps = [1e-8, 1e-6];
            if !steps.iter().any(|&step| (got - slope(step)).abs() <= 1e-3 * size.max(1.0)) {
                let want = steps.map(slope);
                return Err(format!(
                    "the gradient of v{input} gives a slope of {got}, and finite differences {want:?}"
                ));
            }
        }
        Ok(())
    }
}

impl std::fmt::Display for Program {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        writeln!(f, "seed {}, outputs {:?}", self.seed, self.outputs)?;
        for (number, (operation, value)) in self.operations.iter().zip(&self.values).enumerate() {
            writeln!(f, "  v{number} {:?} = {} of {:?}", value.want.shape, operation.name, operation.operands)?;
        }
        Ok(())
    }
}
