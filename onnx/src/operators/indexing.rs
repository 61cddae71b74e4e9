//! Reading and writing at the positions that a tensor holds. Negative ones count from the end.

use std::collections::BTreeMap;

use tefra::options::ScatterReduce;
use tefra::{DType, Result, Tensor};

use super::shape::as_matrix;
use super::{Call, Operator, many, one, resolve_axis, shaping};
use crate::value::{Host, Number, Value};

pub const OPERATORS: &[Operator] = &[
    shaping("Gather", "axis", gather),
    one("GatherElements", "axis", |c| Ok(c.tensor(0)?.gather(c.axis(0)?, &indices(c, c.axis(0)?)?))),
    one("GatherND", "batch_dims", gather_nd),
    one("Scatter", "axis", scatter_elements),
    one("ScatterElements", "axis reduction", scatter_elements),
    one("ScatterND", "reduction", scatter_nd),
    one("TensorScatter", "axis mode", tensor_scatter),
    one("OneHot", "axis", one_hot),
    one("Trilu", "upper", trilu),
    one("ReverseSequence", "batch_axis time_axis", reverse_sequence),
    one("NonZero", "", |c| Ok(c.tensor(0)?.nonzero()?.t())),
    one("Compress", "axis", compress),
    many("Unique", "axis sorted", unique),
];

fn wrapped(index: &Tensor, size: usize) -> Tensor {
    index.lt(0).where_cond(index + size, index)
}

/// The second input, as positions along an axis of the first.
fn indices(call: &Call<'_>, axis: usize) -> Result<Tensor> {
    Ok(wrapped(&call.tensor(1)?, call.value(0)?.shape()[axis]))
}

/// `0..size` along one of so many axes.
pub fn positions(size: usize, axis: usize, rank: usize, call: &Call<'_>) -> Tensor {
    along(&Tensor::arange(size, call.device), axis, rank)
}

/// A vector along one of so many axes.
pub fn along(vector: &Tensor, axis: usize, rank: usize) -> Tensor {
    vector.reshape(Vec::from_iter((0..rank).map(|other| if other == axis { vector.numel() } else { 1 })))
}

fn gather(call: &Call<'_>) -> Result<Value> {
    let (x, index, axis) = (call.value(0)?, call.value(1)?, call.axis(0)?);
    let shape = [&x.shape()[..axis], index.shape(), &x.shape()[axis + 1..]].concat();
    let resolve = |position: &Number| resolve_axis(position.int(), x.shape()[axis]).ok();
    let known = index.as_host().map(|index| index.numbers.iter().map(resolve).collect::<Option<Vec<_>>>());
    ensure!(known != Some(None), "an index is outside axis {axis} of the shape {:?}", x.shape());
    match (known.flatten().as_deref(), x.as_host()) {
        (Some(&[position]), _) => x.slice(axis, position, 1, 1).reshape(&shape),
        (Some(positions), Some(list)) if x.rank() == 1 => {
            Ok(Host { dtype: list.dtype, shape, numbers: positions.iter().map(|&at| list.numbers[at]).collect() }
                .into())
        }
        _ => Ok(call.tensor(0)?.index_select(axis, &indices(call, axis)?.flatten(0, -1)).reshape(shape).into()),
    }
}

/// The data as rows, and the row that each tuple of indices names, with the shape of all those rows.
fn rows_and_offsets(call: &Call<'_>, batch_axes: usize) -> Result<(Tensor, Tensor, Vec<usize>)> {
    let [x, index] = call.tensors()?;
    let (tuples, end) = (&index.shape()[..index.rank().saturating_sub(1)], batch_axes.saturating_add(index.size(-1)));
    let fits = end <= x.rank() && tuples.get(..batch_axes) == Some(&x.shape()[..batch_axes]);
    ensure!(fits, "indices of shape {:?} do not fit data of shape {:?}", index.shape(), x.shape());
    let (mut offsets, mut is_outside) = (Tensor::full(tuples, 0, call.device), Tensor::full((), false, call.device));
    for (axis, &size) in x.shape()[..end].iter().enumerate() {
        let position = match axis.checked_sub(batch_axes) {
            Some(entry) => wrapped(&index.select(-1, entry), size),
            None => positions(size, axis, tuples.len(), call),
        };
        is_outside = is_outside | position.lt(0) | position.ge(size);
        offsets = offsets * size + position;
    }
    // Otherwise an index beyond one axis would land in the next row, with no fault.
    let offsets = is_outside.where_cond(-1, offsets).flatten(0, -1);
    Ok((x.reshape(as_matrix(x.shape(), end)), offsets, [tuples, &x.shape()[end..]].concat()))
}

fn gather_nd(call: &Call<'_>) -> Result<Tensor> {
    let (rows, offsets, shape) = rows_and_offsets(call, call.int("batch_dims", 0)? as usize)?;
    Ok(rows.index_select(0, &offsets).reshape(shape))
}

fn reduction(call: &Call<'_>) -> Result<Option<ScatterReduce>> {
    use ScatterReduce::*;
    let reductions = [
        ("none", None),
        ("add", Some(Sum)),
        ("mul", Some(Prod)),
        ("max", Some(Amax)),
        ("min", Some(Amin)),
        ("mean", Some(Mean)),
    ];
    call.choice("reduction", &reductions)
}

fn scatter_elements(call: &Call<'_>) -> Result<Tensor> {
    let (x, updates, axis) = (call.tensor(0)?, call.tensor(2)?, call.axis(0)?);
    Ok(match reduction(call)? {
        Some(reduce) => x.scatter_reduce(axis, &indices(call, axis)?, &updates, reduce),
        None => x.scatter(axis, &indices(call, axis)?, &updates),
    })
}

fn scatter_nd(call: &Call<'_>) -> Result<Tensor> {
    let (rows, offsets, _) = rows_and_offsets(call, 0)?;
    let updates = call.tensor(2)?.reshape([offsets.numel(), rows.size(1)]);
    let result = match reduction(call)? {
        Some(reduce) => rows.scatter_reduce(0, &offsets.unsqueeze(1).expand(updates.shape()), &updates, reduce),
        None => rows.index_copy(0, &offsets, &updates),
    };
    Ok(result.reshape(call.value(0)?.shape()))
}

fn tensor_scatter(call: &Call<'_>) -> Result<Tensor> {
    let ([cache, update], axis) = (call.tensors()?, call.axis(-2)?);
    let steps = positions(update.size(axis), axis, cache.rank(), call);
    let index =
        call.optional_tensor(2).into_iter().fold(steps, |steps, starts| steps + along(&starts, 0, cache.rank()));
    let index = if call.choice("mode", &[("linear", false), ("circular", true)])? {
        index.remainder(cache.size(axis))
    } else {
        index
    };
    Ok(cache.scatter(axis, &index.expand(update.shape()), &update))
}

fn one_hot(call: &Call<'_>) -> Result<Tensor> {
    let (index, depth, values) =
        (call.tensor(0)?.to_dtype(DType::I64), call.number(1)?.int().max(0) as usize, call.tensor(2)?);
    let axis = resolve_axis(call.int("axis", -1)?, index.rank() + 1)?;
    let is_hot = wrapped(&index, depth).unsqueeze(axis).eq(positions(depth, axis, index.rank() + 1, call));
    Ok(is_hot.where_cond(values.select(0, 1), values.select(0, 0)))
}

fn trilu(call: &Call<'_>) -> Result<Tensor> {
    let (x, diagonal) = (call.tensor(0)?, call.optional_number(1)?.map_or(0, Number::int));
    Ok(if call.int("upper", 1)? == 0 { x.tril(diagonal) } else { x.triu(diagonal) })
}

fn reverse_sequence(call: &Call<'_>) -> Result<Tensor> {
    let [x, lengths] = call.tensors()?;
    let [batch, time] =
        [call.int("batch_axis", 1)?, call.int("time_axis", 0)?].map(|axis| resolve_axis(axis, x.rank()));
    let (lengths, time) = (along(&lengths, batch?, x.rank()), time?);
    let steps = positions(x.size(time), time, x.rank(), call);
    Ok(x.gather(time, &steps.lt(&lengths).where_cond(&lengths - 1 - &steps, &steps).expand(x.shape())))
}

fn compress(call: &Call<'_>) -> Result<Tensor> {
    let ([x, condition], has_axis) = (call.tensors()?, call.has("axis"));
    let chosen = condition.nonzero()?.squeeze(1);
    Ok(if has_axis { x.index_select(call.axis(0)?, &chosen) } else { x.flatten(0, -1).index_select(0, &chosen) })
}

/// Each element becomes its rank among all, and the host compares the slices of an axis by those.
fn unique(call: &Call<'_>) -> Result<Vec<Tensor>> {
    let x = call.tensor(0)?;
    let (x, axis) = if call.has("axis") { (x, call.axis(0)?) } else { (x.reshape(x.numel()), 0) };
    let ranks = x.movedim(axis, 0).unique_with_inverse_and_counts()?.1.to_vec::<i64>()?;
    ensure!(!ranks.is_empty() || x.size(axis) == 0, "the slices of the shape {:?} are empty", x.shape());
    let mut occurrences = BTreeMap::<_, Vec<usize>>::new();
    for (at, slice) in ranks.chunks(ranks.len().checked_div(x.size(axis)).unwrap_or(1)).enumerate() {
        occurrences.entry(slice).or_default().push(at);
    }
    let (mut groups, mut inverse) = (Vec::from_iter(occurrences.into_values()), vec![0; x.size(axis)]);
    if call.int("sorted", 1)? == 0 {
        groups.sort_unstable();
    }
    (0_i64..).zip(&groups).for_each(|(number, group)| group.iter().for_each(|&at| inverse[at] = number));
    let (firsts, counts): (Vec<_>, Vec<_>) = groups.iter().map(|group| (group[0] as i64, group.len() as i64)).unzip();
    let [firsts, inverse, counts] = [firsts, inverse, counts].map(|list| Tensor::new(list, call.device));
    Ok(vec![x.index_select(axis, &firsts), firsts, inverse, counts])
}
