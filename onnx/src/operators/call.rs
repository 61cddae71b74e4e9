//! What an operator's function is given.

use std::cell::Cell;
use std::ops::Deref;

use tefra::{Device, Result, Tensor};

use super::Attributes;
use crate::error::invalid;
use crate::value::{Entry, Number, Value};

/// One run of a node. It has the methods of its [`Attributes`].
pub struct Call<'a> {
    pub inputs: &'a [Option<Entry>],
    pub attributes: &'a Attributes,
    pub opset: i64,
    /// `None` for each that nothing reads.
    pub outputs: &'a [Option<usize>],
    pub device: &'a Device,
    pub budget: &'a StepBudget,
}

/// Bounds all the loops of one run, since a file chooses their lengths.
pub struct StepBudget {
    pub limit: usize,
    pub taken: Cell<usize>,
}

impl StepBudget {
    pub fn take(&self, steps: usize) -> Result<()> {
        self.taken.set(self.taken.get().saturating_add(steps));
        ensure!(
            self.taken.get() <= self.limit,
            "loops have run over {} nodes; with_loop_limit allows more",
            self.limit
        );
        Ok(())
    }
}

/// A negative axis counts from the end.
pub fn resolve_axis(axis: i64, rank: usize) -> Result<usize> {
    ensure!((-(rank as i64)..rank as i64).contains(&axis), "there is no axis {axis} among {rank}");
    Ok(axis.rem_euclid(rank as i64) as usize)
}

pub fn resolve_axes(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    let mut resolved = Vec::new();
    for &axis in axes {
        let axis = resolve_axis(axis, rank)?;
        ensure!(!resolved.contains(&axis), "the axis {axis} is named twice");
        resolved.push(axis);
    }
    Ok(resolved)
}

pub fn sizes(values: &[i64]) -> Result<Vec<usize>> {
    let sizes: Option<_> = values.iter().map(|&size| size.try_into().ok()).collect();
    sizes.ok_or_else(|| invalid(format_args!("expected no negative sizes, but got {values:?}")))
}

impl Deref for Call<'_> {
    type Target = Attributes;

    fn deref(&self) -> &Attributes {
        self.attributes
    }
}

impl Call<'_> {
    pub fn wants(&self, output: usize) -> bool {
        self.outputs.get(output).is_some_and(Option::is_some)
    }

    pub fn entry(&self, position: usize) -> Result<&Entry> {
        let entry = self.inputs.get(position).and_then(Option::as_ref);
        entry.ok_or_else(|| invalid(format_args!("its input number {position} is missing")))
    }

    /// The first input.
    pub fn sequence(&self) -> Result<&[Value]> {
        match self.entry(0)? {
            Entry::Sequence(values) => Ok(values),
            Entry::Value(_) => Err(invalid("expected a sequence, but got a tensor")),
        }
    }

    pub fn optional(&self, position: usize) -> Option<&Value> {
        self.inputs.get(position)?.as_ref()?.value().ok()
    }

    pub fn value(&self, position: usize) -> Result<&Value> {
        self.entry(position)?.value()
    }

    pub fn values_from(&self, first: usize) -> Result<Vec<Value>> {
        (first..self.inputs.len()).map(|position| self.value(position).cloned()).collect()
    }

    pub fn optional_tensor(&self, position: usize) -> Option<Tensor> {
        Some(self.optional(position)?.tensor(self.device))
    }

    pub fn tensor(&self, position: usize) -> Result<Tensor> {
        Ok(self.value(position)?.tensor(self.device))
    }

    /// The first inputs.
    pub fn tensors<const N: usize>(&self) -> Result<[Tensor; N]> {
        let tensors = (0..N).map(|position| self.tensor(position)).collect::<Result<Vec<_>>>()?;
        Ok(tensors.try_into().expect("there are N"))
    }

    /// An input, read on the host.
    pub fn optional_numbers(&self, position: usize) -> Result<Option<Vec<Number>>> {
        self.optional(position).map(|value| Ok(value.read()?.numbers.clone())).transpose()
    }

    pub fn optional_number(&self, position: usize) -> Result<Option<Number>> {
        match self.optional_numbers(position)?.as_deref() {
            None => Ok(None),
            Some(&[number]) => Ok(Some(number)),
            Some(numbers) => {
                Err(invalid(format_args!("expected one number as input {position}, but got {}", numbers.len())))
            }
        }
    }

    pub fn number(&self, position: usize) -> Result<Number> {
        self.value(position)?;
        Ok(self.optional_number(position)?.expect("the input is there"))
    }

    /// Integers that are an input, or in older opsets an attribute.
    pub fn optional_list(&self, position: usize, name: &str) -> Result<Option<Vec<i64>>> {
        match self.optional_numbers(position)? {
            Some(numbers) => Ok(Some(numbers.into_iter().map(Number::int).collect())),
            None => Ok(self.ints(name)?.map(<[i64]>::to_vec)),
        }
    }

    pub fn list(&self, position: usize, name: &str) -> Result<Vec<i64>> {
        self.optional_list(position, name)?.ok_or_else(|| invalid(format_args!("it lacks its {name}")))
    }

    /// The attribute `axis`, as an axis of the first input.
    pub fn axis(&self, default: i64) -> Result<usize> {
        resolve_axis(self.int("axis", default)?, self.value(0)?.rank())
    }

    /// The `axes` of the first input that a list names, or without one all.
    pub fn axes(&self, position: usize) -> Result<Vec<usize>> {
        let rank = self.value(0)?.rank();
        self.optional_list(position, "axes")?.map_or(Ok((0..rank).collect()), |axes| resolve_axes(&axes, rank))
    }
}
