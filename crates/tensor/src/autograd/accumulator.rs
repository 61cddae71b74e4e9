//! Sums the gradients that reach one node of the tape, in time that is linear in the number of its slices.

use std::collections::BTreeMap;

use tefra_graph::Op;

use crate::Tensor;
use crate::args::constant;
use crate::primitives::SliceSpec;

/// So many slices at run-time starts are each padded to the full size.
const MAX_PADDED: usize = 8;

/// The gradient of a slice of consecutive indices. The rest of the sliced tensor's gradient is zero.
struct SliceGrad {
    spec: SliceSpec,
    gradient: Tensor,
}

impl SliceGrad {
    fn end(&self) -> usize {
        self.spec.start + self.gradient.shape()[self.spec.axis]
    }

    /// With zeros around it. For a single index that is a select, so that those of several fuse into one kernel.
    fn padded(&self, shape: &[usize]) -> Tensor {
        let (SliceSpec { axis, start, .. }, zeros) = (self.spec, self.gradient.zeros_of(shape));
        if self.end() == start + 1 && i32::try_from(shape[axis]).is_ok() {
            return zeros.arange_along(axis).eq(start).where_cond(&self.gradient, constant(0));
        }
        zeros.overwritten(self.spec, &self.gradient)
    }
}

/// A gradient on its way down a chain of overwrites, each of which has zeroed a slice of it. A slice that misses those
/// is read from the gradient as it first was, so that none of the zeroed versions need ever be computed.
pub struct Punctured {
    whole: Tensor,
    axis: usize,
    /// The end of each zeroed range, by its start.
    holes: BTreeMap<usize, usize>,
}

impl Punctured {
    /// Takes a slice of `gradient`, of which `known` may tell the history.
    pub fn take(known: Option<Self>, gradient: &Tensor, spec: SliceSpec, count: usize) -> (Tensor, Self) {
        let misses = |known: &Self| {
            let nearest = known.holes.range(..spec.start + count).next_back();
            known.axis == spec.axis && nearest.is_none_or(|(_, &end)| end <= spec.start)
        };
        let fresh = || Self { whole: gradient.clone(), axis: spec.axis, holes: BTreeMap::new() };
        let mut punctured = known.filter(misses).unwrap_or_else(fresh);
        punctured.holes.extend((count > 0).then_some((spec.start, spec.start + count)));
        (punctured.whole.sliced(spec, count), punctured)
    }
}

/// The gradients of slices are kept separate until the end. Those of a `split` then become one concatenation, where
/// padding each and adding them would cost the full size for every slice.
#[derive(Default)]
pub struct GradAccumulator {
    dense: Option<Tensor>,
    slices: Vec<SliceGrad>,
    /// Set while the only gradient is one that an overwrite passed on.
    punctured: Option<Punctured>,
}

impl GradAccumulator {
    pub fn add(&mut self, gradient: Tensor) {
        self.punctured = None;
        self.dense = Some(match self.dense.take() {
            Some(earlier) => earlier + gradient,
            None => gradient,
        });
    }

    pub fn add_punctured(&mut self, gradient: Tensor, history: Punctured) {
        let is_first = self.dense.is_none();
        self.add(gradient);
        self.punctured = is_first.then_some(history);
    }

    pub fn add_slice(&mut self, spec: SliceSpec, gradient: Tensor) {
        self.slices.push(SliceGrad { spec, gradient });
    }

    /// The total, for a node of this shape. At least one gradient must have been added.
    pub fn finish(mut self, shape: &[usize]) -> (Tensor, Option<Punctured>) {
        let mut slices = std::mem::take(&mut self.slices);
        slices.sort_by_key(|slice| (slice.spec.axis, slice.spec.moving, slice.spec.start));
        for alike in slices.chunk_by(|a, b| (a.spec.axis, a.spec.moving) == (b.spec.axis, b.spec.moving)) {
            let SliceSpec { axis, moving, .. } = alike[0].spec;
            let end = alike.iter().try_fold(0, |end, slice| (slice.spec.start == end).then(|| slice.end()));
            // Run-time starts must not shape the plan, unless they cover the axis as an `unbind` does.
            if !moving || end == Some(shape[axis]) {
                alike.chunk_by(|a, b| a.end() <= b.spec.start).for_each(|disjoint| self.add(joined(disjoint, shape)));
            } else if alike.len() <= MAX_PADDED {
                alike.iter().for_each(|slice| self.add(slice.padded(shape)));
            } else {
                let indices =
                    Vec::from_iter(alike.iter().flat_map(|slice| slice.spec.start as i64..slice.end() as i64));
                let (zeros, parts) = (alike[0].gradient.zeros_of(shape), alike.iter().map(|slice| &slice.gradient));
                self.add(zeros.index_add(
                    axis,
                    &Tensor::from_slice(&indices, indices.len(), &zeros.device()),
                    &Tensor::cat(parts, axis),
                ));
            }
        }
        (self.dense.expect("a node is visited only once a gradient has reached it"), self.punctured)
    }
}

/// Disjoint slices of one axis, in ascending order, with zeros between them.
fn joined(slices: &[SliceGrad], shape: &[usize]) -> Tensor {
    let (axis, first) = (slices[0].spec.axis, &slices[0].gradient);
    let zeros = |count| first.zeros_of(&first.shape_with(axis, count));
    let (mut parts, mut end) = (Vec::new(), 0);
    for slice in slices {
        parts.extend((slice.spec.start > end).then(|| zeros(slice.spec.start - end)));
        parts.push(slice.gradient.clone());
        end = slice.end();
    }
    parts.extend((shape[axis] > end).then(|| zeros(shape[axis] - end)));
    match &parts[..] {
        [only] => only.clone(),
        _ => Tensor::primitive(Op::Concat(axis), &Vec::from_iter(&parts), first.dtype(), shape.into()),
    }
}
