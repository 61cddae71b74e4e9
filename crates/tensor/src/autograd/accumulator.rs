//! Sums the gradients that reach one node of the tape.

use tefra_graph::Op;

use crate::Tensor;

/// The gradient of a slice. The rest of the sliced tensor's gradient is zero.
struct SliceGrad {
    axis: usize,
    start: usize,
    gradient: Tensor,
}

impl SliceGrad {
    fn end(&self) -> usize {
        self.start + self.gradient.shape()[self.axis]
    }
}

/// The gradients of slices are kept separate until the end. Those of a `split` then become one concatenation, where
/// padding each and adding them would cost the full size for every slice.
#[derive(Default)]
pub struct GradAccumulator {
    dense: Option<Tensor>,
    slices: Vec<SliceGrad>,
}

impl GradAccumulator {
    pub fn add(&mut self, gradient: Tensor) {
        self.dense = Some(match self.dense.take() {
            Some(earlier) => earlier + gradient,
            None => gradient,
        });
    }

    pub fn add_slice(&mut self, axis: usize, start: usize, gradient: Tensor) {
        self.slices.push(SliceGrad { axis, start, gradient });
    }

    /// The total, for a node of this shape. At least one gradient must have been added.
    pub fn finish(mut self, shape: &[usize]) -> Tensor {
        let mut slices = std::mem::take(&mut self.slices);
        slices.sort_by_key(|slice| (slice.axis, slice.start));
        for disjoint in slices.chunk_by(|a, b| a.axis == b.axis && a.end() <= b.start) {
            let (axis, first) = (disjoint[0].axis, &disjoint[0].gradient);
            let zeros = |count| first.zeros_of(&first.shape_with(axis, count));
            let (mut parts, mut end) = (Vec::new(), 0);
            for slice in disjoint {
                parts.extend((slice.start > end).then(|| zeros(slice.start - end)));
                parts.push(slice.gradient.clone());
                end = slice.end();
            }
            parts.extend((shape[axis] > end).then(|| zeros(shape[axis] - end)));
            let parts: Vec<_> = parts.iter().collect();
            self.add(match parts[..] {
                [only] => only.clone(),
                _ => Tensor::primitive(Op::Concat(axis), &parts, first.dtype(), shape.into()),
            });
        }
        self.dense.expect("a node is visited only once a gradient has reached it")
    }
}
