//! Reductions in the order that [`tefra_plan::RowReduction`] specifies, with the rows along either axis of a block.

use tefra_graph::{DType, Reduction};
use tefra_plan::Ty;

use super::ReduceSpec;
use super::loops::Operand;
use crate::element::{Number, with_number, with_reduction};
use crate::isa::{Isa, VECTOR, vectorized};

/// One block of the chunks being reduced.
#[derive(Clone, Copy)]
pub struct ReduceBlock {
    pub reducing: ReduceSpec,
    pub size: [usize; 2],
    /// Whether it begins its chunks.
    pub first: bool,
    /// Whether it ends them.
    pub last: bool,
}

impl ReduceBlock {
    /// Accumulates a block. After the last, the state begins with one result for each row of the step.
    ///
    /// # Safety
    /// `values` must hold the block. `state` must lie elsewhere, with room for the partial sums of every column if the
    /// reduced axis is 0, and else for the block's rows and the partial sums.
    pub unsafe fn reduce(&self, isa: Isa, reduction: Reduction, values: Operand, state: *mut u8) {
        let (ReduceSpec { axis, partials, .. }, [rows, columns]) = (self.reducing, self.size);
        let identity = reduction.identity(match values.ty {
            Ty::F32 => DType::F32,
            Ty::I32 => DType::I32,
            _ => DType::I64,
        });
        with_number!(values.ty, T => {
            let state_length = if axis == 0 { partials * columns } else { rows + partials };
            // SAFETY: the caller guarantees both.
            let (values, state) = unsafe {
                let values = std::slice::from_raw_parts(values.start.cast::<T>(), rows * columns);
                (values, std::slice::from_raw_parts_mut(state.cast::<T>(), state_length))
            };
            let identity = T::decode(identity);
            with_reduction!(reduction, T, combine => {
                vectorized!(isa, self.accumulate(values, state, identity, combine))
            })
        })
    }

    #[inline(always)]
    fn accumulate<T: Copy>(&self, values: &[T], state: &mut [T], identity: T, combine: impl Fn(T, T) -> T + Copy) {
        let (ReduceSpec { axis, partials, .. }, [rows, columns]) = (self.reducing, self.size);
        if axis == 1 && self.first && self.last && partials == VECTOR {
            for (result, row) in state.iter_mut().zip(values.chunks_exact(columns)) {
                *result = fold_vector(accumulate_vector([identity; VECTOR], row, identity, combine), combine);
            }
        } else if axis == 1 && self.first && self.last && partials == 1 {
            for (result, row) in state.iter_mut().zip(values.chunks_exact(columns)) {
                *result = row.iter().fold(identity, |sum, &value| combine(sum, value));
            }
        } else {
            // Down the columns, the partial sums of all columns lie side by side, and the block is one long row for
            // them. Along the rows, each row's partial sums start where its result belongs, and the next row's
            // overwrite the rest.
            let (width, length) = if axis == 0 { (columns, rows * columns) } else { (1, columns) };
            for (row, values) in values.chunks_exact(length).enumerate() {
                let sums = &mut state[row..row + partials * width];
                if self.first {
                    sums.fill(identity);
                }
                accumulate_strided(sums, values, identity, combine);
                if self.last {
                    fold(sums, width, combine);
                }
            }
        }
    }
}

#[inline(always)]
fn combine_into<T: Copy>(sums: &mut [T], values: &[T], combine: impl Fn(T, T) -> T) {
    for (sum, &value) in sums.iter_mut().zip(values) {
        *sum = combine(*sum, value);
    }
}

/// Element `i` goes to the sum at `i` modulo their number.
#[inline(always)]
fn accumulate_strided<T: Copy>(sums: &mut [T], values: &[T], identity: T, combine: impl Fn(T, T) -> T + Copy) {
    if let Ok(vector) = <&mut [T; VECTOR]>::try_from(&mut *sums) {
        *vector = accumulate_vector(*vector, values, identity, combine);
    } else {
        for values in values.chunks(sums.len()) {
            combine_into(sums, values, combine);
        }
    }
}

/// Halves the sums until `width` are left.
#[inline(always)]
fn fold<T: Copy>(mut sums: &mut [T], width: usize, combine: impl Fn(T, T) -> T + Copy) {
    while sums.len() > width {
        let (low, high) = sums.split_at_mut(sums.len() / 2);
        combine_into(low, high, combine);
        sums = low;
    }
}

#[inline(always)]
fn accumulate_vector<T: Copy>(
    mut sums: [T; VECTOR],
    values: &[T],
    identity: T,
    combine: impl Fn(T, T) -> T + Copy,
) -> [T; VECTOR] {
    let (vectors, rest) = values.as_chunks::<VECTOR>();
    for vector in vectors {
        combine_into(&mut sums, vector, combine);
    }
    if !rest.is_empty() {
        // Combining with the identity changes no bit of a partial sum that began as the identity.
        let mut padded = [identity; VECTOR];
        for (partial, padded) in padded.iter_mut().enumerate() {
            if let Some(&value) = rest.get(partial) {
                *padded = value;
            }
        }
        combine_into(&mut sums, &padded, combine);
    }
    sums
}

#[inline(always)]
fn fold_vector<T: Copy>(mut sums: [T; VECTOR], combine: impl Fn(T, T) -> T + Copy) -> T {
    for half in [8, 4, 2, 1] {
        let (low, high) = sums.split_at_mut(half);
        combine_into(low, &high[..half], combine);
    }
    sums[0]
}
