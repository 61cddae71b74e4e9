//! Strided views: how the positions of a step map to elements of memory.

use smallvec::SmallVec;
use tefra_graph::{DType, Slot};

/// One dimension of a [`Strides`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Dim {
    /// Its length.
    pub size: usize,
    /// In elements. Zero broadcasts, and a negative stride goes backward.
    pub stride: isize,
}

/// Maps a linear index to an element offset: the index is unravelled over the dims, outermost first, and each
/// coordinate is multiplied by its stride.
///
/// The dims are always coalesced: none has size 1, and no two neighbours could be merged. So two of one length are
/// equal exactly when they are the same map, and the one of length 1 has no dims.
#[derive(Debug, Default, PartialEq, Eq, Hash)]
pub struct Strides(SmallVec<[Dim; 2]>);

// Planning copies little else as often, and a derived clone would go dim by dim.
impl Clone for Strides {
    #[inline]
    fn clone(&self) -> Self {
        Self(match self.0[..] {
            [dim] => SmallVec::from_buf_and_len([dim; 2], 1),
            [outer, inner] => SmallVec::from_buf([outer, inner]),
            _ => SmallVec::from_slice(&self.0),
        })
    }
}

impl Strides {
    /// `size` elements, `stride` apart.
    #[inline]
    pub fn strided(size: usize, stride: isize) -> Self {
        Self(SmallVec::from_buf_and_len([Dim { size, stride }; 2], usize::from(size != 1)))
    }

    /// The dims, outermost first.
    #[inline]
    pub fn dims(&self) -> &[Dim] {
        &self.0
    }

    /// The number of indices.
    #[inline]
    pub fn count(&self) -> usize {
        self.0.iter().map(|dim| dim.size).product()
    }

    /// The element offset of an index.
    pub fn at(&self, mut index: usize) -> isize {
        let mut offset = 0;
        for dim in self.0.iter().rev() {
            offset += (index % dim.size) as isize * dim.stride;
            index /= dim.size;
        }
        offset
    }

    /// The stride, if there is at most one dim. With none it is 0.
    #[inline]
    pub fn stride(&self) -> Option<isize> {
        match self.0[..] {
            [] => Some(0),
            [dim] => Some(dim.stride),
            _ => None,
        }
    }

    /// The number of indices after which the offsets repeat, or else the number of all.
    pub fn period(&self) -> usize {
        self.0.iter().skip_while(|dim| dim.stride == 0).map(|dim| dim.size).product()
    }

    /// Whether every index gives offset 0.
    #[inline]
    pub fn is_constant(&self) -> bool {
        self.stride() == Some(0)
    }

    /// Strides for each axis of a shape; `None` if an axis ends inside a dim without dividing it.
    pub fn split(&self, shape: &[usize]) -> Option<AxisStrides> {
        if *shape == [self.count()] && shape[0] > 0 {
            return Some([self.clone()].into());
        }
        let mut axes = vec![Self::default(); shape.len()];
        self.cut(shape, |axis, dim| axes[axis].0.insert(0, dim))?;
        Some(AxisStrides(axes.into()))
    }

    /// Whether [`Self::split`] would succeed.
    pub fn splits_at(&self, shape: &[usize]) -> bool {
        self.cut(shape, |_, _| {}).is_some()
    }

    /// Gives out the pieces of its dims, innermost first, each with its axis of a shape.
    #[inline]
    fn cut(&self, shape: &[usize], mut take: impl FnMut(usize, Dim)) -> Option<()> {
        let (mut dims, mut rest) = (self.0.iter().rev().copied(), None);
        for (axis, &size) in shape.iter().enumerate().rev() {
            let mut left = size;
            while left > 1 {
                let dim: Dim = rest.take().or_else(|| dims.next())?;
                let size = left.min(dim.size);
                if !dim.size.is_multiple_of(size) || !left.is_multiple_of(size) {
                    return None;
                }
                if dim.size > size {
                    rest = Some(Dim { size: dim.size / size, stride: dim.stride * size as isize });
                }
                take(axis, Dim { size, stride: dim.stride });
                left /= size;
            }
        }
        Some(())
    }

    /// The least and the greatest offset.
    pub fn extent(&self) -> (isize, isize) {
        let ends = self.0.iter().map(|dim| dim.size.saturating_sub(1) as isize * dim.stride);
        ends.fold((0, 0), |(low, high), end| (low + end.min(0), high + end.max(0)))
    }
}

impl FromIterator<Dim> for Strides {
    fn from_iter<I: IntoIterator<Item = Dim>>(dims: I) -> Self {
        let mut short = SmallVec::<[Dim; 2]>::new();
        for dim in dims.into_iter().filter(|dim| dim.size != 1) {
            match short.last_mut() {
                Some(last) if last.stride == dim.stride * dim.size as isize => {
                    *last = Dim { size: last.size * dim.size, stride: dim.stride }
                }
                _ => short.push(dim),
            }
        }
        Self(short)
    }
}

/// The strides of each axis of an access. While a plan is being made there is mostly one, which needs no heap.
#[derive(Debug, Default, PartialEq, Eq, Hash)]
pub struct AxisStrides(SmallVec<[Strides; 1]>);

impl Clone for AxisStrides {
    #[inline]
    fn clone(&self) -> Self {
        Self(match &self.0[..] {
            [only] => SmallVec::from_buf([only.clone()]),
            axes => axes.to_vec().into(),
        })
    }
}

impl std::ops::Deref for AxisStrides {
    type Target = SmallVec<[Strides; 1]>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl std::ops::DerefMut for AxisStrides {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

impl<'a> IntoIterator for &'a AxisStrides {
    type Item = &'a Strides;
    type IntoIter = std::slice::Iter<'a, Strides>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.iter()
    }
}

impl FromIterator<Strides> for AxisStrides {
    fn from_iter<I: IntoIterator<Item = Strides>>(axes: I) -> Self {
        Self(axes.into_iter().collect())
    }
}

impl<const N: usize> From<[Strides; N]> for AxisStrides {
    #[inline]
    fn from(axes: [Strides; N]) -> Self {
        let mut all = SmallVec::with_capacity(N);
        axes.into_iter().for_each(|strides| all.push(strides));
        Self(all)
    }
}

/// Where an access starts, in elements from the start of its buffer.
#[derive(Debug, Default, PartialEq, Eq, Hash)]
pub struct Offset {
    /// The part that the plan knows.
    pub fixed: isize,
    /// Run-time scalars, each with the number of elements that it moves per unit.
    pub moving: SmallVec<[(Slot, isize); 1]>,
}

impl Clone for Offset {
    #[inline]
    fn clone(&self) -> Self {
        Self { fixed: self.fixed, moving: if self.moving.is_empty() { SmallVec::new() } else { self.moving.clone() } }
    }
}

impl Offset {
    /// The offset in one launch.
    pub fn resolve(&self, scalars: &[u64]) -> isize {
        self.moving.iter().fold(self.fixed, |sum, &(slot, stride)| sum + scalars[slot.0 as usize] as isize * stride)
    }

    /// The elements that it moves for each unit of a scalar.
    pub fn stride_of(&self, scalar: Slot) -> isize {
        self.moving.iter().filter(|(slot, _)| *slot == scalar).map(|(_, stride)| stride).sum()
    }

    /// Whether the offset is a multiple of `elements` in every launch.
    pub fn is_multiple_of(&self, elements: isize) -> bool {
        self.fixed % elements == 0 && self.moving.iter().all(|(_, stride)| stride % elements == 0)
    }
}

/// An index into [`crate::Plan::buffers`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BufferId(pub u32);

/// A view of a buffer. The element at a position is `offset`, plus what each axis's strides give for its coordinate.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Access {
    /// The buffer.
    pub buffer: BufferId,
    /// The type in memory. Loading widens it to a [`crate::Ty`]; storing narrows exactly.
    pub dtype: DType,
    /// The element at position zero.
    pub offset: Offset,
    /// The strides of each axis.
    pub axes: AxisStrides,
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
        let aligned = |dim: &Dim| dim.stride % width as isize == 0;
        let Some((inner, outer)) = self.axes[axis].dims().split_last() else { return width == 1 };
        inner.stride == 1
            && inner.size % width == 0
            && outer.iter().all(aligned)
            && self.offset.is_multiple_of(width as isize)
            && self.axes.iter().enumerate().all(|(other, strides)| other == axis || strides.dims().iter().all(aligned))
    }

    /// Whether, along `axis`, each aligned group of `width` positions is one element.
    pub fn is_repeated(&self, axis: usize, width: usize) -> bool {
        self.axes[axis].dims().last().is_none_or(|inner| inner.stride == 0 && inner.size % width == 0)
    }
}
