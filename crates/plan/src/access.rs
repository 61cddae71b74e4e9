//! How a step's positions map to memory.

use smallvec::SmallVec;
use tefra_graph::{DType, Slot};

/// One digit of an index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Run {
    /// How many values the digit takes.
    pub size: usize,
    /// How far, in elements, each moves. Zero repeats an element; negative walks backward.
    pub stride: isize,
}

/// A map from an index to a distance in elements. The index is written in mixed radix, one digit for each run, most
/// significant first, and each digit is multiplied by its stride.
///
/// A walk is always in its shortest form: no run has size 1, and no two neighbours could be one run. So two walks of
/// one length are equal exactly when they are the same map, and the walk of length 1 has no runs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Strides(SmallVec<[Run; 2]>);

impl Strides {
    /// `size` elements, `stride` apart.
    pub fn strided(size: usize, stride: isize) -> Self {
        [Run { size, stride }].into_iter().collect()
    }

    /// The runs, most significant first.
    pub fn dims(&self) -> &[Run] {
        &self.0
    }

    /// The number of indices.
    pub fn count(&self) -> usize {
        self.0.iter().map(|run| run.size).product()
    }

    /// The distance at an index.
    pub fn at(&self, mut index: usize) -> isize {
        let mut distance = 0;
        for run in self.0.iter().rev() {
            distance += (index % run.size) as isize * run.stride;
            index /= run.size;
        }
        distance
    }

    /// The one stride, if the walk is a straight line. The walk of length 1 has stride 0.
    pub fn stride(&self) -> Option<isize> {
        match self.0[..] {
            [] => Some(0),
            [run] => Some(run.stride),
            _ => None,
        }
    }

    /// The number of indices after which the distances repeat, or else the number of all.
    pub fn period(&self) -> usize {
        self.0.iter().skip_while(|run| run.stride == 0).map(|run| run.size).product()
    }

    /// Whether every index gives distance 0.
    pub fn is_constant(&self) -> bool {
        self.stride() == Some(0)
    }

    /// A walk for each axis of a shape; `None` if an axis ends inside a run without dividing it.
    pub fn split(&self, shape: &[usize]) -> Option<Vec<Self>> {
        let mut runs = self.dims().to_vec();
        let mut axes = vec![Self::default(); shape.len()];
        for (axis, &size) in axes.iter_mut().zip(shape).rev() {
            let (mut left, mut taken) = (size, Vec::new());
            while left > 1 {
                let run = runs.pop()?;
                let size = left.min(run.size);
                if !run.size.is_multiple_of(size) || !left.is_multiple_of(size) {
                    return None;
                }
                if run.size > size {
                    runs.push(Run { size: run.size / size, stride: run.stride * size as isize });
                }
                taken.push(Run { size, stride: run.stride });
                left /= size;
            }
            *axis = taken.into_iter().rev().collect();
        }
        Some(axes)
    }

    /// The least and the greatest distance.
    pub fn extent(&self) -> (isize, isize) {
        let ends = self.0.iter().map(|run| run.size.saturating_sub(1) as isize * run.stride);
        ends.fold((0, 0), |(low, high), end| (low + end.min(0), high + end.max(0)))
    }
}

impl FromIterator<Run> for Strides {
    fn from_iter<I: IntoIterator<Item = Run>>(runs: I) -> Self {
        let mut short = SmallVec::<[Run; 2]>::new();
        for run in runs.into_iter().filter(|run| run.size != 1) {
            match short.last_mut() {
                Some(last) if last.stride == run.stride * run.size as isize => {
                    *last = Run { size: last.size * run.size, stride: run.stride }
                }
                _ => short.push(run),
            }
        }
        Self(short)
    }
}

/// Where an access starts, in elements from the start of its buffer.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Offset {
    /// The part that the plan knows.
    pub fixed: isize,
    /// Run-time scalars, each with the number of elements that it moves per unit.
    pub moving: SmallVec<[(Slot, isize); 1]>,
}

impl Offset {
    /// The offset in one launch.
    pub fn resolve(&self, scalars: &[u64]) -> isize {
        self.moving.iter().fold(self.fixed, |sum, &(slot, stride)| sum + scalars[slot.0 as usize] as isize * stride)
    }

    /// Whether the offset is a multiple of `elements` in every launch.
    pub fn is_multiple_of(&self, elements: isize) -> bool {
        self.fixed % elements == 0 && self.moving.iter().all(|(_, stride)| stride % elements == 0)
    }
}

/// An index into [`crate::Plan::buffers`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BufferId(pub u32);

/// A view of a buffer. The element at a position is `offset`, plus each axis's walk at its coordinate.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Access {
    /// The buffer.
    pub buffer: BufferId,
    /// The type in memory. Loading widens it to a [`crate::Ty`]; storing narrows exactly.
    pub dtype: DType,
    /// The element at position zero.
    pub offset: Offset,
    /// One walk for each axis.
    pub axes: Vec<Strides>,
}

impl Access {
    /// A whole buffer in row-major order.
    pub fn contiguous(buffer: u32, dtype: DType, sizes: &[usize]) -> Self {
        let axis = |axis: usize| Strides::strided(sizes[axis], sizes[axis + 1..].iter().product::<usize>() as isize);
        Self { buffer: BufferId(buffer), dtype, offset: Offset::default(), axes: (0..sizes.len()).map(axis).collect() }
    }

    /// The least and the greatest offset that its axes add to [`Self::offset`].
    pub fn extent(&self) -> (isize, isize) {
        self.axes.iter().map(Strides::extent).fold((0, 0), |sum, (low, high)| (sum.0 + low, sum.1 + high))
    }

    /// Whether, along `axis`, each aligned group of `width` positions is one aligned group of `width` elements.
    pub fn is_vector(&self, axis: usize, width: usize) -> bool {
        let aligned = |run: &Run| run.stride % width as isize == 0;
        let Some((inner, outer)) = self.axes[axis].dims().split_last() else { return width == 1 };
        inner.stride == 1
            && inner.size % width == 0
            && outer.iter().all(aligned)
            && self.offset.is_multiple_of(width as isize)
            && self.axes.iter().enumerate().all(|(other, walk)| other == axis || walk.dims().iter().all(aligned))
    }

    /// Whether, along `axis`, each aligned group of `width` positions is one element.
    pub fn is_repeated(&self, axis: usize, width: usize) -> bool {
        self.axes[axis].dims().last().is_none_or(|inner| inner.stride == 0 && inner.size % width == 0)
    }
}
