//! Shrinking a failing program to a small one that still fails.

use super::Program;
use super::draw::Operation;
use super::rng::Rng;

impl Program {
    /// A program that still `fails`, and from which no output or operation can be taken away.
    pub fn shrink(mut self, fails: impl Fn(&Self) -> bool) -> Self {
        loop {
            let Some(smaller) = self.simplifications().find(&fails) else { return self };
            self = smaller;
        }
    }

    /// Programs with fewer outputs or fewer computed values, the boldest first.
    fn simplifications(&self) -> impl Iterator<Item = Self> {
        let values = 0..self.operations.len();
        let one_output = values.clone().filter(|&value| self.outputs != [value]).map(|value| (vec![value], None));
        let fewer_outputs = self
            .outputs
            .iter()
            .filter(|_| self.outputs.len() > 2)
            .map(|dropped| (Vec::from_iter(self.outputs.iter().copied().filter(|output| output != dropped)), None));
        let computed = values.rev().filter(|&value| !self.operations[value].operands.is_empty());
        let cuts = computed.map(|value| (self.outputs.clone(), Some(value)));
        one_output.chain(fewer_outputs).chain(cuts).filter_map(|(outputs, cut)| self.slice(&outputs, cut))
    }

    /// What these outputs depend on, with an input in place of the value `cut`. `None` if `f32` cannot compute that.
    fn slice(&self, outputs: &[usize], cut: Option<usize>) -> Option<Self> {
        let mut operations = self.operations.clone();
        if let Some(cut) = cut {
            operations[cut] = Operation::input(self.values[cut].want.map(|x| f64::from(x as f32)));
        }
        let mut is_live = Vec::from_iter((0..operations.len()).map(|value| outputs.contains(&value)));
        for (value, operation) in operations.iter().enumerate().rev() {
            if is_live[value] {
                operation.operands.iter().for_each(|&operand| is_live[operand] = true);
            }
        }
        let renumbered = |value: usize| is_live[..value].iter().filter(|&&is_live| is_live).count();
        let outputs = outputs.iter().map(|&output| renumbered(output)).collect();
        let mut program = Self { seed: self.seed, operations: Vec::new(), values: Vec::new(), outputs };
        let mut rng = Rng::new(self.seed);
        let mut live = operations.into_iter().zip(&is_live).filter(|(_, is_live)| **is_live);
        let is_admitted = live.all(|(mut operation, _)| {
            operation.operands.iter_mut().for_each(|operand| *operand = renumbered(*operand));
            program.admit(operation, &mut rng)
        });
        is_admitted.then_some(program)
    }
}
