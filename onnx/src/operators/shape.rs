//! Operators that read a shape, or rearrange elements by one.

use tefra::options::PadMode;
use tefra::{DType, Result, Tensor};

use super::call::{resolve_axes, sizes};
use super::{Call, Operator, many, one, shaping};
use crate::error::invalid;
use crate::value::{Host, Number, Value};

pub const OPERATORS: &[Operator] = &[
    shaping("Shape", "start end", shape),
    shaping("Size", "", |c| {
        Ok(Host::scalar(DType::I64, Number::Int(c.value(0)?.shape().iter().product::<usize>() as i64)).into())
    }),
    shaping("Reshape", "allowzero", reshape),
    shaping("Flatten", "axis", flatten),
    shaping("Squeeze", "axes", squeeze),
    shaping("Unsqueeze", "axes", unsqueeze),
    shaping("Transpose", "perm", transpose),
    shaping("Expand", "", expand),
    shaping("Slice", "starts ends axes", slice),
    shaping("Concat", "axis", concat),
    many("Split", "axis split num_outputs", split),
    one("Tile", "", |c| Ok(c.tensor(0)?.repeat(c.list(1, "repeats")?))),
    one("Pad", "mode pads value", pad),
    one("CenterCropPad", "axes", center_crop_pad),
    one("DepthToSpace", "blocksize mode", depth_to_space),
    one("SpaceToDepth", "blocksize mode", space_to_depth),
];

/// A position that counts from the end if it is negative, and is then held within bounds.
fn clamped(position: i64, size: usize, [least, most]: [i64; 2]) -> i64 {
    if position < 0 { position + size as i64 } else { position }.max(least).min(most)
}

fn shape(call: &Call<'_>) -> Result<Value> {
    let shape = call.value(0)?.shape();
    let [start, end] = [call.int("start", 0)?, call.int("end", i64::MAX)?]
        .map(|at| clamped(at, shape.len(), [0, shape.len() as i64]) as usize);
    Ok(Host::sizes(&shape[start..end.max(start)]).into())
}

fn reshape(call: &Call<'_>) -> Result<Value> {
    let (x, given, copies_zeros) = (call.value(0)?, call.list(1, "shape")?, !call.flag("allowzero")?);
    let free = given.iter().position(|&size| size == -1);
    let known = given.iter().enumerate().map(|(axis, &size)| match size {
        _ if Some(axis) == free => 1,
        0 if copies_zeros => x.shape().get(axis).map_or(-1, |&size| size as i64),
        _ => size,
    });
    let mut shape = sizes(&Vec::from_iter(known))?;
    if let Some(axis) = free {
        let rest = tefra_graph::element_count(&shape)
            .filter(|&count| count > 0 && x.shape().iter().product::<usize>().is_multiple_of(count));
        let rest = rest.ok_or_else(|| invalid(format_args!("the shape {:?} cannot become {given:?}", x.shape())))?;
        shape[axis] = x.shape().iter().product::<usize>() / rest;
    }
    x.reshape(&shape)
}

/// As a matrix, whose rows are the axes before this one.
pub fn as_matrix(shape: &[usize], axis: usize) -> [usize; 2] {
    [shape[..axis].iter().product(), shape[axis..].iter().product()]
}

fn flatten(call: &Call<'_>) -> Result<Value> {
    let x = call.value(0)?;
    let axis = if call.int("axis", 1)? == x.rank() as i64 { x.rank() } else { call.axis(1)? };
    x.reshape(&as_matrix(x.shape(), axis))
}

fn squeeze(call: &Call<'_>) -> Result<Value> {
    let (x, axes, is_listed) = (call.value(0)?, call.axes(1)?, call.optional(1).is_some() || call.has("axes"));
    ensure!(
        !is_listed || axes.iter().all(|&axis| x.shape()[axis] == 1),
        "the axes {axes:?} of {:?} are not all 1",
        x.shape()
    );
    let kept = x.shape().iter().enumerate().filter(|&(axis, &size)| size != 1 || !axes.contains(&axis));
    x.reshape(&Vec::from_iter(kept.map(|(_, &size)| size)))
}

fn unsqueeze(call: &Call<'_>) -> Result<Value> {
    let (x, axes) = (call.value(0)?, call.list(1, "axes")?);
    ensure!(x.rank() + axes.len() <= tefra_tensor::internal::MAX_RANK, "the result has too many axes");
    let (mut axes, mut shape) = (resolve_axes(&axes, x.rank() + axes.len())?, x.shape().to_vec());
    axes.sort_unstable();
    axes.into_iter().for_each(|axis| shape.insert(axis, 1));
    x.reshape(&shape)
}

fn transpose(call: &Call<'_>) -> Result<Value> {
    let x = call.value(0)?;
    let order = call.ints("perm")?.map_or(Ok((0..x.rank()).rev().collect()), |order| resolve_axes(order, x.rank()))?;
    ensure!(order.len() == x.rank(), "{order:?} does not name each axis of {:?}", x.shape());
    Ok(x.permute(&order))
}

fn expand(call: &Call<'_>) -> Result<Value> {
    let (x, given) = (call.value(0)?, sizes(&call.list(1, "shape")?)?);
    let shape = tefra_graph::broadcast(x.shape(), &given);
    Ok(x.expand(
        &shape.ok_or_else(|| invalid(format_args!("{:?} and {given:?} do not broadcast", x.shape())))?,
        call.device,
    ))
}

fn slice(call: &Call<'_>) -> Result<Value> {
    let (mut x, starts, ends) = (call.value(0)?.clone(), call.list(1, "starts")?, call.list(2, "ends")?);
    let axes = call.optional_list(3, "axes")?.unwrap_or_else(|| (0..starts.len() as i64).collect());
    let steps = call.optional_list(4, "steps")?.unwrap_or_else(|| vec![1; starts.len()]);
    ensure!([ends.len(), axes.len(), steps.len()] == [starts.len(); 3], "its lists differ in length");
    ensure!(!steps.contains(&0), "a step is zero");
    for (at, axis) in resolve_axes(&axes, x.rank())?.into_iter().enumerate() {
        let (size, step) = (x.shape()[axis], steps[at]);
        let last = size as i64 - i64::from(step < 0);
        let (start, end) =
            (clamped(starts[at], size, [0, last]), clamped(ends[at], size, [step.signum().min(0), last]));
        let count = (((end - start) * step.signum()).max(0) as u64).div_ceil(step.unsigned_abs()) as usize;
        x = x.slice(axis, if count == 0 { 0 } else { start as usize }, step as isize, count);
    }
    Ok(x)
}

fn concat(call: &Call<'_>) -> Result<Value> {
    let (parts, axis) = (call.values_from(0)?, call.axis(0)?);
    let hosts: Option<Vec<_>> = parts.iter().map(|part| part.as_host().filter(|host| host.shape.len() == 1)).collect();
    let numbers = hosts.map(|hosts| Vec::from_iter(hosts.iter().flat_map(|host| host.numbers.iter().copied())));
    let dtype = parts[0].dtype();
    Ok(
        match numbers
            .filter(|numbers| numbers.len() <= Host::MAX_ELEMENTS && parts.iter().all(|part| part.dtype() == dtype))
        {
            Some(numbers) => Host { dtype, shape: vec![numbers.len()], numbers }.into(),
            None => Tensor::cat(parts.iter().map(|part| part.tensor(call.device)), axis).into(),
        },
    )
}

fn split(call: &Call<'_>) -> Result<Vec<Tensor>> {
    let (x, axis, count) = (call.tensor(0)?, call.axis(0)?, call.outputs.len());
    ensure!(call.count("num_outputs", Some(count))? == count, "num_outputs is not the number of its outputs");
    let (size, each) = (x.size(axis), x.size(axis).div_ceil(count));
    let even = || (0..count).map(|part| each.min(size.saturating_sub(part * each)) as i64).collect();
    Ok(x.split_with_sizes(call.optional_list(1, "split")?.unwrap_or_else(even), axis))
}

/// Pads some axes, each by so much before and after it. Negative amounts crop.
pub fn pad_axes(x: &Tensor, amounts: impl IntoIterator<Item = (usize, [i64; 2])>, mode: PadMode) -> Tensor {
    let mut pairs = vec![[0; 2]; x.rank()];
    amounts.into_iter().for_each(|(axis, pair)| pairs[x.rank() - 1 - axis] = pair);
    if pairs.as_flattened().iter().all(|&amount| amount == 0) {
        x.clone()
    } else {
        x.pad_with(pairs.as_flattened(), mode)
    }
}

fn pad(call: &Call<'_>) -> Result<Tensor> {
    let (x, pads, axes) = (call.tensor(0)?, call.list(1, "pads")?, call.axes(3)?);
    ensure!(pads.len() == 2 * axes.len(), "expected two pads for each of {} axes, but got {}", axes.len(), pads.len());
    let value = match call.optional_numbers(2)?.and_then(|numbers| numbers.first().copied()) {
        Some(Number::Int(value)) => value.into(),
        Some(Number::Float(value)) => value.into(),
        None => call.float("value", 0.0)?.into(),
    };
    let modes = [
        ("constant", PadMode::Constant(value)),
        ("reflect", PadMode::Reflect),
        ("edge", PadMode::Replicate),
        ("wrap", PadMode::Circular),
    ];
    let (amounts, mode) = (
        axes.iter().enumerate().map(|(at, &axis)| (axis, [pads[at], pads[axes.len() + at]])),
        call.choice("mode", &modes)?,
    );
    let part = |bound: fn(i64, i64) -> i64| {
        amounts.clone().map(move |(axis, pair)| (axis, pair.map(|amount| bound(amount, 0))))
    };
    let (crop, grow) =
        (|x: &Tensor| pad_axes(x, part(i64::min), modes[0].1), |x: &Tensor| pad_axes(x, part(i64::max), mode));
    // A crop may reach into constant padding, and comes before any other.
    Ok(if mode == modes[0].1 { crop(&grow(&x)) } else { grow(&crop(&x)) })
}

fn center_crop_pad(call: &Call<'_>) -> Result<Tensor> {
    let x = call.tensor(0)?;
    let growth =
        call.axes(2)?.into_iter().zip(call.list(1, "shape")?).map(|(axis, size)| (axis, size - x.size(axis) as i64));
    Ok(pad_axes(&x, growth.map(|(axis, added)| (axis, [added / 2, added - added / 2])), PadMode::Constant(0.into())))
}

/// The size of a block, and whether the channel comes before the position in it.
fn blocks(call: &Call<'_>) -> Result<(usize, bool)> {
    let size = call.count("blocksize", None)?;
    ensure!(size <= 1 << 15, "its blocksize is {size}");
    Ok((size, call.choice("mode", &[("DCR", false), ("CRD", true)])?))
}

fn depth_to_space(call: &Call<'_>) -> Result<Tensor> {
    let (x, (size, is_channel_first)) = (call.tensor(0)?, blocks(call)?);
    let x = if is_channel_first { x } else { x.unflatten(1, (size * size, -1)).transpose(1, 2).flatten(1, 2) };
    Ok(x.pixel_shuffle(size))
}

fn space_to_depth(call: &Call<'_>) -> Result<Tensor> {
    let (size, is_channel_first) = blocks(call)?;
    let y = call.tensor(0)?.pixel_unshuffle(size);
    Ok(if is_channel_first { y } else { y.unflatten(1, (-1, size * size)).transpose(1, 2).flatten(1, 2) })
}
