//! An operand of a GEMM, as `gemm/producer.ptx` takes it.

use minijinja::{Value, context};
use tefra_plan::hopper::{ATOM, VECTOR};
use tefra_plan::{Access, Strides};

use super::{Hooks, TensorMap};

/// An operand's layout, and how it reaches shared memory.
pub(super) struct Operand {
    /// The tile's size along M or N.
    pub tile_mn: usize,
    /// Whether it is contiguous along K.
    pub k_major: bool,
    /// Set if TMA copies it.
    pub map: Option<TensorMap>,
    /// The first element of each GEMM of the batch, as one axis.
    pub stack: Access,
    /// How an index along M or N, and one along K, give an address.
    pub sides: [Value; 2],
    /// The height, width and channels of an image, outside which it is zero.
    pub image: Option<[usize; 3]>,
    /// The elements that one load of a gather takes.
    pub copy_width: usize,
    /// The stride between the elements of one row of shared memory.
    pub inner_stride: isize,
}

/// The most elements, of those that cp.async can move at once, of which `holds` is true.
pub(super) fn widest_copy(holds: impl Fn(usize) -> bool) -> usize {
    [VECTOR, 2].into_iter().find(|&copy_width| holds(copy_width)).unwrap_or(1)
}

pub(super) fn strided(hooks: &mut Hooks, stride: isize) -> Value {
    context! { kind => "strided", stride => hooks.word(stride) }
}

impl Operand {
    /// A batch of matrices, given which of its axes are M or N, and K.
    pub fn matrices(hooks: &mut Hooks, access: &Access, [mn_index, k_index]: [usize; 2], tile_mn: usize) -> Self {
        let [mn_stride, k_stride] =
            [mn_index, k_index].map(|axis| access.axes[axis].stride().expect("a matrix has straight axes"));
        let k_major = k_stride == 1 || mn_stride != 1 && k_stride.abs() <= mn_stride.abs();
        let (axes, box_rows) = if k_major { ([mn_index, k_index], tile_mn) } else { ([k_index, mn_index], ATOM) };
        Self {
            tile_mn,
            k_major,
            map: TensorMap::of(access, axes, box_rows),
            stack: stack(access, access.axes[0].clone()),
            sides: [mn_stride, k_stride].map(|stride| strided(hooks, stride)),
            image: None,
            copy_width: widest_copy(|copy_width| access.is_vector(axes[1], copy_width)),
            inner_stride: if k_major { k_stride } else { mn_stride },
        }
    }

    /// Its bytes in a stage.
    pub fn bytes(&self) -> usize {
        2 * ATOM * if self.k_major { self.tile_mn } else { self.tile_mn.next_multiple_of(ATOM) }
    }

    /// Its hooks, given where in a stage it starts.
    pub fn hooks(self, hooks: &mut Hooks, start: usize) -> Value {
        let last_hw = self.image.map_or(0, |[height, width, _]| (height - 1) << 16 | (width - 1));
        let [mn_index, k_index] = self.sides;
        context! {
            start,
            mn_index,
            k_index,
            k_major => self.k_major,
            // The rows whose addresses a thread holds, or the swizzle atoms.
            mn_count => if self.k_major { self.tile_mn / 16 } else { self.tile_mn.div_ceil(ATOM) },
            copy_width => if self.map.is_some() { VECTOR } else { self.copy_width },
            map => self.map.map(|map| hooks.map(map)),
            stack => hooks.access(&self.stack, 1),
            image => self.image.map(|sizes| sizes.map(|size| hooks.size(size))),
            last_hw => if self.image.is_some() { hooks.size(last_hw) } else { "0".into() },
            inner_stride => if self.inner_stride == 1 { "1".into() } else { hooks.word(self.inner_stride) },
        }
    }
}

pub(super) fn stack(access: &Access, batch_strides: Strides) -> Access {
    Access { axes: [batch_strides].into(), ..access.clone() }
}
