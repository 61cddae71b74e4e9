//! The algebra of walks. While scheduling, each access has one walk, over the row-major positions of a whole shape. So a
//! reshape changes nothing, and other views cut the walk at the shape's axes, rearrange the pieces and join them again.

use tefra_plan::{Access, Run, Strides};

/// Dense and row-major.
pub fn contiguous(count: usize) -> Strides {
    Strides::strided(count, 1)
}

/// One element, `count` times.
pub fn repeated(count: usize) -> Strides {
    Strides::strided(count, 0)
}

/// The walk over all positions of axes that each have their own.
pub fn join<'a>(axes: impl IntoIterator<Item = &'a Strides>) -> Strides {
    axes.into_iter().flat_map(|walk| walk.dims().iter().copied()).collect()
}

/// Dense, with the digits in the order that they have in `like`.
pub fn dense_like(like: &Strides) -> Strides {
    let mut runs = like.dims().to_vec();
    let mut order: Vec<_> = (0..runs.len()).rev().collect();
    order.sort_by_key(|&digit| runs[digit].stride.unsigned_abs());
    let mut stride = 1;
    for digit in order {
        runs[digit].stride = stride;
        stride *= runs[digit].size as isize;
    }
    runs.into_iter().collect()
}

/// Dense, for a shape `[n, c, h, w]` that lies as `[n, h, w, c]`.
pub fn channels_last(shape: &[usize]) -> Strides {
    let (channels, pixels) = (shape[1], shape[2] * shape[3]);
    let runs = [(shape[0], channels * pixels), (channels, 1), (pixels, channels)];
    runs.into_iter().map(|(size, stride)| Run { size, stride: stride as isize }).collect()
}

/// Another order in which to visit the same positions: see them as a shape, and permute its axes.
pub struct Reorder {
    pub shape: Vec<usize>,
    pub order: Vec<usize>,
}

impl Reorder {
    pub fn apply(&self, walk: &Strides) -> Option<Strides> {
        if self.order.is_sorted() {
            return Some(walk.clone());
        }
        let axes = walk.split(&self.shape)?;
        Some(join(self.order.iter().map(|&axis| &axes[axis])))
    }

    /// The reordering that turns `from` into `to`, if both visit the same elements equally often.
    pub fn between(from: &Strides, to: &Strides) -> Option<Self> {
        let all = || from.dims().iter().chain(to.dims());
        let mut cuts: Vec<_> = all().flat_map(|run| [run.stride, run.stride * run.size as isize]).collect();
        cuts.sort_unstable();
        cuts.dedup();
        let (have, want) = (cut(from, &cuts)?, cut(to, &cuts)?);
        let mut order = Vec::new();
        for digit in want {
            let matching = (0..have.len()).filter(|&at| have[at].stride == digit.stride && !order.contains(&at));
            order.extend(matching.collect::<Vec<_>>());
        }
        let reorder = Self { shape: have.iter().map(|run| run.size).collect(), order };
        (reorder.order.len() == have.len() && reorder.apply(from)? == *to).then_some(reorder)
    }
}

/// The runs of a walk, each divided at every one of the ascending distances that falls inside it.
fn cut(walk: &Strides, cuts: &[isize]) -> Option<Vec<Run>> {
    let mut digits = Vec::new();
    for &run in walk.dims() {
        let mut size = run.size;
        for &at in cuts.iter().rev().filter(|&&at| run.stride < at && at < run.stride * run.size as isize) {
            let inner = (at / run.stride) as usize;
            if at % run.stride != 0 || !size.is_multiple_of(inner) {
                return None;
            }
            digits.push(Run { size: size / inner, stride: at });
            size = inner;
        }
        digits.push(Run { size, stride: run.stride });
    }
    Some(digits)
}

/// The same memory, with one walk for each of these axes.
pub fn with_axes(access: Access, axes: &[usize]) -> Access {
    Access { axes: access.axes[0].split(axes).expect("dense memory has any shape"), ..access }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_split_walk_visits_the_same_elements() {
        let walk = channels_last(&[2, 6, 2, 5]);
        let axes = walk.split(&[4, 3, 10]).unwrap();
        for position in 0..120 {
            assert_eq!(
                walk.at(position),
                axes[0].at(position / 30) + axes[1].at(position / 10 % 3) + axes[2].at(position % 10)
            );
        }
        assert_eq!(join(&axes), walk);
        assert_eq!(walk.split(&[30, 4]), None);
    }

    #[test]
    fn a_reordering_exists_only_between_walks_over_the_same_elements() {
        let walk = channels_last(&[2, 6, 2, 5]);
        assert_eq!(Reorder::between(&walk, &contiguous(120)).unwrap().apply(&walk), Some(contiguous(120)));
        assert!(Reorder::between(&Strides::strided(60, 2), &contiguous(60)).is_none());
        assert!(Reorder::between(&Strides::strided(60, -1), &contiguous(60)).is_none());

        let columns = join(&[repeated(3), contiguous(4), repeated(5)]);
        let rows = join(&[contiguous(4), repeated(15)]);
        assert_eq!(Reorder::between(&columns, &rows).unwrap().apply(&columns), Some(rows));
    }
}
