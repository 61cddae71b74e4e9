//! Einstein summation, as matmuls from left to right.

use std::borrow::Borrow;
use std::collections::BTreeMap;

use tefra_graph::{DType, Shape};

use super::promotion::promote;
use crate::Tensor;

/// The name of an axis. The order is that of an implicit output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    /// One of those that `...` stands for, counted back from its end: the last is -1.
    Ellipsis(isize),
    Letter(char),
}

/// Reads the subscripts of one tensor. `dots` says how many axes `...` stands for, given the number of letters.
fn subscripts(text: &str, dots: impl FnOnce(usize) -> usize) -> Result<Vec<Label>, String> {
    let letters = |text: &str| -> Result<Vec<Label>, String> {
        match text.chars().find(|letter| !letter.is_ascii_alphabetic()) {
            Some(other) => Err(format!("{other:?} is neither a letter nor part of one \"...\"")),
            None => Ok(text.chars().map(Label::Letter).collect()),
        }
    };
    let Some((before, after)) = text.split_once("...") else { return letters(text) };
    let (before, after) = (letters(before)?, letters(after)?);
    let count = dots(before.len() + after.len()) as isize;
    Ok(before.into_iter().chain((-count..0).map(Label::Ellipsis)).chain(after).collect())
}

/// The labels of each operand, and of the output.
fn parse(equation: &str, shapes: &[&[usize]]) -> Result<(Vec<Vec<Label>>, Vec<Label>), String> {
    let equation: String = equation.chars().filter(|letter| !letter.is_whitespace()).collect();
    let (left, right) = equation.split_once("->").map_or((&equation[..], None), |(left, right)| (left, Some(right)));
    if left.split(',').count() != shapes.len() {
        return Err(format!("it names {} operands", left.split(',').count()));
    }
    let (mut inputs, mut seen) = (Vec::new(), BTreeMap::<Label, (usize, usize)>::new());
    for (text, shape) in left.split(',').zip(shapes) {
        let labels = subscripts(text, |letters| shape.len().saturating_sub(letters))?;
        if labels.len() != shape.len() {
            return Err(format!("{text:?} does not name each axis of {shape:?}"));
        }
        for (axis, (&label, &size)) in labels.iter().zip(*shape).enumerate() {
            let (known, uses) = seen.entry(label).or_insert((1, 0));
            let off_diagonal = labels[..axis].iter().zip(*shape).any(|(&other, &own)| other == label && own != size);
            if off_diagonal || (*known != 1 && size != 1 && *known != size) {
                return Err(format!("axis {axis} of {shape:?} has another size than an earlier one of its name"));
            }
            (*known, *uses) = (if size == 1 { *known } else { size }, *uses + 1);
        }
        inputs.push(labels);
    }
    let is_dots = |label: &Label| matches!(label, Label::Ellipsis(_));
    let output: Vec<_> = match right {
        Some(text) => subscripts(text, |_| seen.keys().filter(|label| is_dots(label)).count())?,
        None => {
            seen.iter().filter(|(label, (_, uses))| *uses == 1 || is_dots(label)).map(|(&label, _)| label).collect()
        }
    };
    if output.iter().enumerate().any(|(at, label)| !seen.contains_key(label) || output[..at].contains(label)) {
        return Err("the output may name only axes of the operands, each once".into());
    }
    Ok((inputs, output))
}

/// A tensor whose axes have distinct labels.
struct EinsumTerm {
    tensor: Tensor,
    labels: Vec<Label>,
}

impl EinsumTerm {
    /// Takes diagonals, and drops axes of size 1, so that what is left needs no broadcasting.
    #[track_caller]
    fn new(tensor: &Tensor, labels: &[Label]) -> Self {
        let sized = labels.iter().zip(tensor.shape()).filter(|&(_, &size)| size != 1);
        let (mut labels, mut tensor) = (sized.map(|(&label, _)| label).collect::<Vec<_>>(), tensor.squeeze(..));
        let repeat = |labels: &[Label]| {
            (0..labels.len())
                .find_map(|second| Some((labels[..second].iter().position(|&l| l == labels[second])?, second)))
        };
        while let Some((first, second)) = repeat(&labels) {
            tensor = tensor.diagonal_with(0, first, second);
            labels.remove(second);
            labels[first..].rotate_left(1);
        }
        Self { tensor, labels }
    }

    fn axes(&self, labels: &[Label]) -> Shape {
        labels.iter().filter_map(|label| self.labels.iter().position(|own| own == label)).collect()
    }

    fn sizes(&self, labels: &[Label]) -> Shape {
        self.axes(labels).iter().map(|&axis| self.tensor.shape()[axis]).collect()
    }

    /// Sums over the axes that nothing needs any more.
    #[track_caller]
    fn sum_except(self, needed: impl Fn(&Label) -> bool) -> Self {
        let (labels, unneeded): (Vec<_>, Vec<_>) = self.labels.iter().partition(|label| needed(label));
        if unneeded.is_empty() {
            return self;
        }
        Self { tensor: self.tensor.sum(&self.axes(&unneeded)[..]).to_dtype(self.tensor.dtype()), labels }
    }

    /// The tensor with one axis for each group of labels.
    #[track_caller]
    fn grouped(&self, groups: &[&[Label]]) -> Tensor {
        let shape: Shape = groups.iter().map(|group| self.sizes(group).iter().product()).collect();
        self.tensor.permuted(&self.axes(&groups.concat())).reshaped(&shape)
    }

    #[track_caller]
    fn contract(self, other: Self, needed: &[Label]) -> Self {
        let left = self.sum_except(|label| needed.contains(label) || other.labels.contains(label));
        let right = other.sum_except(|label| needed.contains(label) || left.labels.contains(label));
        let (shared, rows): (Vec<Label>, Vec<_>) = left.labels.iter().partition(|label| right.labels.contains(label));
        let (batch, contracted): (Vec<Label>, Vec<_>) = shared.iter().partition(|label| needed.contains(label));
        let columns: Vec<_> = right.labels.iter().copied().filter(|label| !shared.contains(label)).collect();
        let (a, b) = (left.grouped(&[&batch, &rows, &contracted]), right.grouped(&[&batch, &contracted, &columns]));
        let shape = [&left.sizes(&batch)[..], &left.sizes(&rows), &right.sizes(&columns)].concat();
        let output = if contracted.is_empty() { a * b } else { a.matmul(&b) };
        Self { tensor: output.reshaped(&shape), labels: [batch, rows, columns].concat() }
    }
}

impl Tensor {
    /// Sums products of elements, as an equation in Einstein's notation says. `...` stands for axes that broadcast.
    /// Without `->`, the output has the letters that occur once, in alphabetical order. Operands are contracted from
    /// left to right.
    ///
    /// ```
    /// # use tefra_tensor::*;
    /// let x = Tensor::new([[1.0, 2.0], [3.0, 4.0]], &Device::cpu()?);
    /// assert_eq!(Tensor::einsum("ij,ji->", [&x, &x]).item::<f32>()?, 29.0);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn einsum(equation: &str, operands: impl IntoIterator<Item = impl Borrow<Self>>) -> Self {
        let operands: Vec<Self> = operands.into_iter().map(|operand| operand.borrow().clone()).collect();
        let shapes: Vec<_> = operands.iter().map(Self::shape).collect();
        let (inputs, output) = match parse(equation, &shapes) {
            Ok(labels) => labels,
            Err(because) => panic!("einsum: {equation:?} does not fit shapes {shapes:?}: {because}"),
        };
        let dtype = operands.iter().map(Self::dtype).fold(DType::Bool, promote);
        let mut result = EinsumTerm::new(&operands[0].to_dtype(dtype), &inputs[0]);
        for next in 1..operands.len() {
            let needed = [&inputs[next + 1..].concat(), &output[..]].concat();
            result = result.contract(EinsumTerm::new(&operands[next].to_dtype(dtype), &inputs[next]), &needed);
        }
        result.sum_except(|label| output.contains(label)).grouped(&output.chunks(1).collect::<Vec<_>>())
    }
}
