//! A GEMM's operands, each a matrix whose rows are the result's rows or columns and whose columns are the depth. A
//! block is used in place if the microkernel can read it well there, and is packed otherwise.

use tefra_graph::ConvPass;
use tefra_plan::{Access, Dim, Gemm, Strides};

use super::im2col::Im2col;
use super::microkernel::{Panels, ROWS, RegisterTile};
use crate::context::LaunchContext;
use crate::tile::Tile;
use crate::transfer::RawMatrix;
use crate::view::{MatrixStrides, View};

/// Floats in a cache line.
const LINE: usize = crate::memory::LINE / size_of::<f32>();

/// With a depth stride beyond this, a block falls on too few cache sets to be read repeatedly in place.
const NEAR: isize = 128;

/// The distance between packed lines: an odd number of cache lines, which spreads them over all sets, unless short.
pub fn pitch(length: usize) -> usize {
    let lines = length.div_ceil(LINE);
    LINE * if lines > 4 { lines | 1 } else { lines }
}

pub enum Operand {
    Matrix {
        view: View,
        batch_strides: Strides,
    },
    /// A convolution's image: each pixel of the result with the elements under its kernel.
    Image {
        im2col: Im2col,
        pixels_are_depth: bool,
    },
}

impl Operand {
    /// `a` and `b`.
    pub fn of(gemm: &Gemm) -> [Self; 2] {
        let Gemm { a, b, .. } = gemm;
        let matrix = |access: &Access, batch_strides, free, depth| Self::Matrix {
            view: View::new(access, MatrixStrides::new(free, depth)),
            batch_strides,
        };
        let Some(shape) = &gemm.conv else {
            let plain = |access: &Access, free: usize, depth: usize| {
                matrix(access, access.axes[0].clone(), access.axes[free].clone(), access.axes[depth].clone())
            };
            return [plain(a, 1, 2), plain(b, 2, 1)];
        };
        let line = |size: usize, stride: usize| Strides::strided(size, stride as isize);
        let image = |access, pixels_are_depth| Self::Image { im2col: Im2col::new(access, shape), pixels_are_depth };
        let ([m, n, k], groups) = (shape.gemm_sizes(), shape.conv.groups as usize);
        match shape.conv.pass {
            ConvPass::Forward => [image(a, false), matrix(b, line(groups, n * k), line(n, k), line(k, 1))],
            ConvPass::InputGrad => {
                let taps = shape.conv.sliding.kernel.iter().map(|&size| size as usize).product();
                let depth = [(taps, n), (shape.output[2] / groups, taps * n)];
                let depth = depth.into_iter().map(|(size, stride)| Dim { size, stride: stride as isize }).collect();
                [image(a, false), matrix(b, line(groups, n * k), line(n, 1), depth)]
            }
            ConvPass::WeightGrad => [matrix(a, line(groups, m), line(m, 1), line(k, groups * m)), image(b, true)],
        }
    }

    /// Sixteenths of a cycle to pack an element on the right; `None` if it cannot stand there.
    pub fn packing_cost(&self) -> Option<usize> {
        match self {
            Self::Image { pixels_are_depth: false, .. } => None,
            _ => Some(if self.is_k_major() { 6 } else { 2 }),
        }
    }

    /// Whether it has to be transposed to stand on the right.
    pub fn is_k_major(&self) -> bool {
        matches!(self, Self::Matrix { view, .. } if view.grid.step(0).abs() > 1)
    }

    /// Its im2col matrix, if most of their taps fall between the image's pixels, as in a strided input gradient.
    pub fn strided_dgrad(&self) -> Option<&Im2col> {
        match self {
            Self::Image { im2col, .. } if im2col.has_gaps() => Some(im2col),
            _ => None,
        }
    }

    /// The same for two GEMMs only if they share the operand.
    pub fn batch_offset(&self, batch_index: usize) -> isize {
        match self {
            Self::Matrix { batch_strides, .. } => batch_strides.at(batch_index),
            Self::Image { .. } => batch_index as isize,
        }
    }

    /// # Safety
    /// The block must lie within the operand, and `buffer` must have room for it in either orientation.
    pub unsafe fn as_left(
        &self,
        context: &LaunchContext<'_>,
        batch_index: usize,
        block: Tile,
        buffer: *mut f32,
    ) -> RawMatrix {
        let by_rows = RawMatrix::rows(buffer, pitch(block.size[1]));
        let by_depth = RawMatrix::rows(buffer, pitch(block.size[0]));
        // SAFETY: the caller guarantees the block and the buffer.
        unsafe {
            match self {
                Self::Matrix { view, batch_strides } => {
                    let bound = view.bind(context).shifted(batch_strides.at(batch_index));
                    bound.in_place(block).filter(|place| place.strides[1].abs() <= NEAR).unwrap_or_else(|| {
                        let packed = if view.grid.is_transposed() { by_depth.transposed() } else { by_rows };
                        bound.read(block, packed);
                        packed
                    })
                }
                Self::Image { im2col, pixels_are_depth: false } => {
                    im2col.read(context, batch_index, block, by_rows);
                    by_rows
                }
                Self::Image { im2col, pixels_are_depth: true } => {
                    im2col.read(context, batch_index, block.transposed(), by_depth);
                    by_depth.transposed()
                }
            }
        }
    }

    /// The block as panels, which `rows` rows in all will multiply.
    ///
    /// # Safety
    /// The block must lie within the operand, and `buffer` must have room for it in whole panels.
    pub unsafe fn as_right(
        &self,
        context: &LaunchContext<'_>,
        batch_index: usize,
        block: Tile,
        shape: RegisterTile,
        rows: usize,
        buffer: *mut f32,
    ) -> Panels {
        let ([columns, depth], panel) = (block.size, shape.panel());
        let ragged = !columns.is_multiple_of(shape.lanes);
        let (start, line) = (buffer.cast_const(), columns.next_multiple_of(shape.lanes).min(panel));
        // SAFETY: the caller guarantees the block and the buffer. Padding is cleared because stale subnormals are slow.
        unsafe {
            match self {
                Self::Matrix { view, batch_strides } => {
                    let bound = view.bind(context).shifted(batch_strides.at(batch_index));
                    if let Some(RawMatrix { start, strides: [1, depth_stride] }) = bound.in_place(block)
                        && !ragged
                        && (depth_stride.unsigned_abs() <= panel || rows <= ROWS)
                    {
                        return Panels { start: start.cast(), depth_stride, panel_stride: panel };
                    }
                    for (index, piece) in block.pieces(0, panel).enumerate() {
                        let to = buffer.add(index * line * depth);
                        if !piece.size[0].is_multiple_of(shape.lanes) {
                            to.write_bytes(0, line * depth);
                        }
                        bound.read(piece, RawMatrix::rows(to, line).transposed());
                    }
                    Panels { start, depth_stride: line as isize, panel_stride: line * depth }
                }
                Self::Image { im2col, .. } => {
                    if ragged {
                        buffer.write_bytes(0, pitch(columns) * depth);
                    }
                    im2col.read(context, batch_index, block.transposed(), RawMatrix::rows(buffer, pitch(columns)));
                    Panels { start, depth_stride: pitch(columns) as isize, panel_stride: panel }
                }
            }
        }
    }
}
