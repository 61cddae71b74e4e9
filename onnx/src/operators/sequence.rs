//! Sequences of tensors, which exporters make of a split into a varying number of parts, and of a list that a loop fills.

use tefra::{DType, Result, Tensor};

use super::call::sizes;
use super::{Call, Operator, sequential};
use crate::error::invalid;
use crate::value::{Entry, Host, Number, Value};

pub const OPERATORS: &[Operator] = &[
    sequential("Identity", "", |c| c.entry(0).cloned()),
    sequential("SequenceEmpty", "dtype", |c| sequence(c, Vec::new())),
    sequential("SequenceConstruct", "", |c| sequence(c, c.values_from(0)?)),
    sequential("SequenceLength", "", |c| {
        Ok(Value::from(Host::scalar(DType::I64, Number::Int(c.sequence()?.len() as i64))).into())
    }),
    sequential("SequenceAt", "", |c| Ok(c.sequence()?[position(c, c.number(1)?.int())?].clone().into())),
    sequential("SequenceInsert", "", insert),
    sequential("SequenceErase", "", erase),
    sequential("SplitToSequence", "axis keepdims", split),
    sequential("ConcatFromSequence", "axis new_axis", concat),
];

/// Each change copies a sequence, so a long one counts against the loops' limit.
fn sequence(call: &Call<'_>, values: Vec<Value>) -> Result<Entry> {
    call.budget.take(values.len() / 256)?;
    Ok(Entry::Sequence(values.into()))
}

/// A negative position counts from the end.
fn position(call: &Call<'_>, given: i64) -> Result<usize> {
    let length = call.sequence()?.len() as i64;
    ensure!((-length..length).contains(&given), "a sequence of {length} tensors has no position {given}");
    Ok(given.rem_euclid(length) as usize)
}

fn insert(call: &Call<'_>) -> Result<Entry> {
    let mut values = call.sequence()?.to_vec();
    let before = call.optional_number(2)?.map(Number::int).filter(|&given| given != values.len() as i64);
    values.insert(before.map_or(Ok(values.len()), |given| position(call, given))?, call.value(1)?.clone());
    sequence(call, values)
}

fn erase(call: &Call<'_>) -> Result<Entry> {
    let mut values = call.sequence()?.to_vec();
    values.remove(position(call, call.optional_number(1)?.map_or(-1, Number::int))?);
    sequence(call, values)
}

fn split(call: &Call<'_>) -> Result<Entry> {
    let (x, axis) = (call.value(0)?, call.axis(0)?);
    let size = x.shape()[axis];
    let lengths = if call.optional(1).is_some_and(|lengths| lengths.rank() > 0) {
        sizes(&call.list(1, "split")?)?
    } else {
        let each = call.optional_number(1)?.map_or(1, Number::int);
        ensure!(each > 0, "expected parts of a positive length, but got {each}");
        call.budget.take(size / each as usize)?;
        (0..size).step_by(each as usize).map(|start| (size - start).min(each as usize)).collect()
    };
    let total = lengths.iter().try_fold(0_usize, |total, &length| total.checked_add(length));
    ensure!(total == Some(size), "parts of {lengths:?} do not add up to axis {axis} of the shape {:?}", x.shape());
    let (drops_axis, mut start) = (call.optional(1).is_none() && call.int("keepdims", 1)? == 0, 0);
    let part = |length| {
        let part = x.slice(axis, start, 1, length);
        start += length;
        if drops_axis { part.reshape(&[&x.shape()[..axis], &x.shape()[axis + 1..]].concat()) } else { Ok(part) }
    };
    sequence(call, lengths.into_iter().map(part).collect::<Result<_>>()?)
}

fn concat(call: &Call<'_>) -> Result<Entry> {
    let parts = Vec::from_iter(call.sequence()?.iter().map(|part| part.tensor(call.device)));
    let axis = call.optional_int("axis")?.ok_or_else(|| invalid("it lacks its axis"))?;
    ensure!(!parts.is_empty(), "its sequence is empty");
    Ok(if call.flag("new_axis")? { Tensor::stack(parts, axis) } else { Tensor::cat(parts, axis) }.into())
}
