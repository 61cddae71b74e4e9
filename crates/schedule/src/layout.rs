//! The algebra of strides. During scheduling each access has one [`Strides`], over a shape's row-major positions. So a
//! reshape changes nothing, and other views split it at the axes, rearrange the pieces and join them.

use tefra_plan::{Access, Dim, Strides};

/// Dense and row-major.
pub fn contiguous(count: usize) -> Strides {
    Strides::strided(count, 1)
}

/// One element, `count` times.
pub fn repeated(count: usize) -> Strides {
    Strides::strided(count, 0)
}

/// Flattens several axes into one.
pub fn join<'a>(axes: impl IntoIterator<Item = &'a Strides>) -> Strides {
    axes.into_iter().flat_map(|strides| strides.dims().iter().copied()).collect()
}

/// Dense, with the dims in the memory order that they have in `like`.
pub fn dense_like(like: &Strides) -> Strides {
    if like.dims().len() <= 1 {
        return contiguous(like.count());
    }
    let mut dims = like.dims().to_vec();
    let mut order: Vec<_> = (0..dims.len()).rev().collect();
    order.sort_by_key(|&index| dims[index].stride.unsigned_abs());
    let mut stride = 1;
    for index in order {
        dims[index].stride = stride;
        stride *= dims[index].size as isize;
    }
    dims.into_iter().collect()
}

/// Dense, for a shape `[n, c, h, w]` that lies as `[n, h, w, c]`.
pub fn channels_last(shape: &[usize]) -> Strides {
    let (channels, pixels) = (shape[1], shape[2] * shape[3]);
    let dims = [(shape[0], channels * pixels), (channels, 1), (pixels, channels)];
    dims.into_iter().map(|(size, stride)| Dim { size, stride: stride as isize }).collect()
}

/// Another iteration order over the same positions: view them as a shape, and permute its axes.
pub struct Reorder {
    pub shape: Vec<usize>,
    pub order: Vec<usize>,
}

impl Reorder {
    pub fn is_identity(&self) -> bool {
        self.order.is_sorted()
    }

    pub fn apply(&self, strides: &Strides) -> Option<Strides> {
        if self.is_identity() {
            return Some(strides.clone());
        }
        let axes = strides.split(&self.shape)?;
        Some(join(self.order.iter().map(|&axis| &axes[axis])))
    }

    /// The reordering that turns `from` into `to`, if both visit the same elements equally often.
    pub fn between(from: &Strides, to: &Strides) -> Option<Self> {
        if from == to {
            return Some(Self { shape: Vec::new(), order: Vec::new() });
        }
        let all = || from.dims().iter().chain(to.dims());
        let mut cuts: Vec<_> = all().flat_map(|dim| [dim.stride, dim.stride * dim.size as isize]).collect();
        cuts.sort_unstable();
        cuts.dedup();
        let (have, want) = (cut(from, &cuts)?, cut(to, &cuts)?);
        let mut order = Vec::new();
        for dim in want {
            let matching = (0..have.len()).filter(|&at| have[at].stride == dim.stride && !order.contains(&at));
            order.extend(matching.collect::<Vec<_>>());
        }
        let reorder = Self { shape: have.iter().map(|dim| dim.size).collect(), order };
        (reorder.order.len() == have.len() && reorder.apply(from)? == *to).then_some(reorder)
    }
}

/// The dims, each split at every one of these ascending strides that falls inside it.
fn cut(strides: &Strides, cuts: &[isize]) -> Option<Vec<Dim>> {
    let mut dims = Vec::new();
    for &dim in strides.dims() {
        let mut size = dim.size;
        for &at in cuts.iter().rev().filter(|&&at| dim.stride < at && at < dim.stride * dim.size as isize) {
            let inner = (at / dim.stride) as usize;
            if at % dim.stride != 0 || !size.is_multiple_of(inner) {
                return None;
            }
            dims.push(Dim { size: size / inner, stride: at });
            size = inner;
        }
        dims.push(Dim { size, stride: dim.stride });
    }
    Some(dims)
}

/// The same memory, with strides for each of these axes.
pub fn with_axes(access: Access, axes: &[usize]) -> Access {
    Access { axes: access.axes[0].split(axes).expect("dense memory has any shape"), ..access }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn split_strides_visit_the_same_elements() {
        let strides = channels_last(&[2, 6, 2, 5]);
        let axes = strides.split(&[4, 3, 10]).unwrap();
        for position in 0..120 {
            assert_eq!(
                strides.at(position),
                axes[0].at(position / 30) + axes[1].at(position / 10 % 3) + axes[2].at(position % 10)
            );
        }
        assert_eq!(join(&axes), strides);
        assert_eq!(strides.split(&[30, 4]), None);
    }

    #[test]
    fn a_reordering_exists_only_between_strides_over_the_same_elements() {
        let strides = channels_last(&[2, 6, 2, 5]);
        assert_eq!(Reorder::between(&strides, &contiguous(120)).unwrap().apply(&strides), Some(contiguous(120)));
        assert!(Reorder::between(&Strides::strided(60, 2), &contiguous(60)).is_none());
        assert!(Reorder::between(&Strides::strided(60, -1), &contiguous(60)).is_none());

        let columns = join(&[repeated(3), contiguous(4), repeated(5)]);
        let rows = join(&[contiguous(4), repeated(15)]);
        assert_eq!(Reorder::between(&columns, &rows).unwrap().apply(&columns), Some(rows));
    }
}
