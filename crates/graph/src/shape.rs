//! Shapes, and sets of their axes.

use smallvec::SmallVec;

/// The most axes that a node may have. Composed operations add axes to those of their operands.
pub const MAX_RANK: usize = 16;

/// The size of each axis, outermost first.
pub type Shape = SmallVec<[usize; 4]>;

/// A shape with these sizes. Each recorded operation needs a few, and `SmallVec`'s own copies are several times slower.
#[inline]
pub fn shape_of(sizes: &[usize]) -> Shape {
    if sizes.len() > 4 {
        return Shape::from_slice(sizes);
    }
    Shape::from_buf_and_len(std::array::from_fn(|axis| sizes.get(axis).copied().unwrap_or(0)), sizes.len())
}

/// `a == b`, without the call to `memcmp`, which costs more than comparing a few items.
#[inline]
pub fn same_items<T: PartialEq>(a: &[T], b: &[T]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a == b)
}

/// The number of elements, or `None` if a tensor of this shape could not be addressed.
#[inline]
pub fn element_count(shape: &[usize]) -> Option<usize> {
    const LIMIT: usize = isize::MAX as usize / 16;
    let nonzero = shape.iter().try_fold(1_usize, |count, &size| count.checked_mul(size.max(1)))?;
    (nonzero <= LIMIT).then(|| shape.iter().product())
}

/// The shape that `a` and `b` both broadcast to, with their last axes aligned.
pub fn broadcast(a: &[usize], b: &[usize]) -> Option<Shape> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = shape_of(long);
    for (size, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        if *size == 1 {
            *size = other;
        } else if other != 1 && other != *size {
            return None;
        }
    }
    Some(shape)
}

/// Whether `from` broadcasts to `to` without making it larger.
pub fn broadcasts_to(from: &[usize], to: &[usize]) -> bool {
    broadcast(from, to).is_some_and(|shape| shape[..] == *to)
}

/// A set of axes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct AxisSet(pub u32);

impl AxisSet {
    /// Every axis of a tensor of this rank.
    pub fn all(rank: usize) -> Self {
        (0..rank).collect()
    }

    /// Whether the axis is in the set.
    pub fn contains(self, axis: usize) -> bool {
        axis < 32 && self.0 >> axis & 1 == 1
    }

    /// The axes, ascending.
    pub fn iter(self) -> impl DoubleEndedIterator<Item = usize> {
        (0..32 - self.0.leading_zeros() as usize).filter(move |&axis| self.contains(axis))
    }
}

impl FromIterator<usize> for AxisSet {
    fn from_iter<I: IntoIterator<Item = usize>>(axes: I) -> Self {
        Self(axes.into_iter().fold(0, |bits, axis| bits | 1 << axis))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shape_of_any_rank_is_copied_whole() {
        let sizes = Vec::from_iter(1..=MAX_RANK);
        for rank in 0..=MAX_RANK {
            assert_eq!(shape_of(&sizes[..rank])[..], sizes[..rank]);
        }
    }

    #[test]
    fn an_empty_shape_counts_nothing_unless_its_other_sizes_overflow() {
        assert_eq!(element_count(&[3, 0, 5]), Some(0));
        assert_eq!(element_count(&[]), Some(1));
        assert_eq!(element_count(&[1 << 40, 1 << 40, 0]), None);
    }
}
