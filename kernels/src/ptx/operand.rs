//! An operand of a GEMM, as `gemm/producer.ptx` takes it.

use minijinja::{Value, context};
use tefra_plan::hopper::{PANEL, VECTOR};
use tefra_plan::{Access, Strides};

use super::{Hooks, TensorMap};

/// How an operand lies, and how it reaches shared memory.
pub(super) struct Operand {
    /// The rows or columns of the tile that it serves.
    pub lines: usize,
    /// Whether neighbours in memory are neighbours in depth.
    pub k_major: bool,
    /// Set if TMA copies it.
    pub map: Option<TensorMap>,
    /// The first element of each product of the batch, as one axis.
    pub stack: Access,
    /// How a line, and a depth, give a place.
    pub sides: [Value; 2],
    /// The height, width and channels of an image, outside which it is zero.
    pub image: Option<[usize; 3]>,
    /// The elements that one load of a gather takes.
    pub unit: usize,
    /// The distance between the elements of one row of shared memory.
    pub inner_stride: isize,
}

/// The most elements, of those that cp.async can move at once, of which `holds` is true.
pub(super) fn widest_unit(holds: impl Fn(usize) -> bool) -> usize {
    [VECTOR, 2].into_iter().find(|&unit| holds(unit)).unwrap_or(1)
}

pub(super) fn strided(hooks: &mut Hooks, stride: isize) -> Value {
    context! { kind => "strided", stride => hooks.word(stride) }
}

impl Operand {
    /// A stack of matrices, given which of its axes are lines and depths.
    pub fn matrices(hooks: &mut Hooks, access: &Access, [line, depth]: [usize; 2], lines: usize) -> Self {
        let [line_stride, depth_stride] =
            [line, depth].map(|axis| access.axes[axis].stride().expect("a matrix has straight axes"));
        let k_major = depth_stride == 1 || line_stride != 1 && depth_stride.abs() <= line_stride.abs();
        let (axes, box_rows) = if k_major { ([line, depth], lines) } else { ([depth, line], PANEL) };
        Self {
            lines,
            k_major,
            map: TensorMap::of(access, axes, box_rows),
            stack: stack(access, access.axes[0].clone()),
            sides: [line_stride, depth_stride].map(|stride| strided(hooks, stride)),
            image: None,
            unit: widest_unit(|unit| access.is_vector(axes[1], unit)),
            inner_stride: if k_major { depth_stride } else { line_stride },
        }
    }

    /// Its share of a stage.
    pub fn bytes(&self) -> usize {
        2 * PANEL * if self.k_major { self.lines } else { self.lines.next_multiple_of(PANEL) }
    }

    /// Its hooks, given where in a stage it starts.
    pub fn hooks(self, hooks: &mut Hooks, start: usize) -> Value {
        let last_spot = self.image.map_or(0, |[height, width, _]| (height - 1) << 16 | (width - 1));
        let [line, depth] = self.sides;
        context! {
            start,
            line,
            depth,
            k_major => self.k_major,
            // The lines whose places a thread holds, or the panels.
            held => if self.k_major { self.lines / 16 } else { self.lines.div_ceil(PANEL) },
            unit => if self.map.is_some() { VECTOR } else { self.unit },
            map => self.map.map(|map| hooks.map(map)),
            stack => hooks.access(&self.stack, 1),
            image => self.image.map(|sizes| sizes.map(|size| hooks.size(size))),
            last_spot => if self.image.is_some() { hooks.size(last_spot) } else { "0".into() },
            inner_stride => if self.inner_stride == 1 { "1".into() } else { hooks.word(self.inner_stride) },
        }
    }
}

pub(super) fn stack(access: &Access, products: Strides) -> Access {
    Access { axes: vec![products], ..access.clone() }
}
