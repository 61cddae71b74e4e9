//! A product's operands, each a matrix whose rows are the result's rows or columns and whose columns are the depth. A
//! block is used where it lies if the microkernel can read it well there, and is packed otherwise.

use tefra_graph::ConvPass;
use tefra_plan::{Access, Gemm, Run, Strides};

use super::im2col::Patches;
use super::microkernel::{Panels, ROWS, Shape};
use crate::frame::Frame;
use crate::tile::Tile;
use crate::transfer::Strided;
use crate::view::{Grid, View};

/// Floats in a cache line.
const LINE: usize = crate::memory::LINE / size_of::<f32>();

/// With a depth stride beyond this, a block falls on too few cache sets to be read again and again where it lies.
const NEAR: isize = 128;

/// The distance between packed lines: an odd number of cache lines, which spreads them over all sets, unless short.
pub fn pitch(length: usize) -> usize {
    let lines = length.div_ceil(LINE);
    LINE * if lines > 4 { lines | 1 } else { lines }
}

pub enum Operand {
    Matrix {
        view: View,
        products: Strides,
    },
    /// A convolution's image: each pixel of the result with the elements under its kernel.
    Image {
        patches: Patches,
        pixels_are_depth: bool,
    },
}

impl Operand {
    /// `a` and `b`.
    pub fn of(product: &Gemm) -> [Self; 2] {
        let Gemm { a, b, .. } = product;
        let matrix = |access: &Access, products, free, depth| Self::Matrix {
            view: View::new(access, Grid::new(free, depth)),
            products,
        };
        let Some(shape) = &product.conv else {
            let plain = |access: &Access, free: usize, depth: usize| {
                matrix(access, access.axes[0].clone(), access.axes[free].clone(), access.axes[depth].clone())
            };
            return [plain(a, 1, 2), plain(b, 2, 1)];
        };
        let line = |size: usize, stride: usize| Strides::strided(size, stride as isize);
        let image = |access, pixels_are_depth| Self::Image { patches: Patches::new(access, shape), pixels_are_depth };
        let ([m, n, k], groups) = (shape.product(), shape.conv.groups as usize);
        match shape.conv.pass {
            ConvPass::Forward => [image(a, false), matrix(b, line(groups, n * k), line(n, k), line(k, 1))],
            ConvPass::InputGrad => {
                let taps = shape.conv.sliding.kernel.iter().map(|&size| size as usize).product();
                let depth = [(taps, n), (shape.output[2] / groups, taps * n)];
                let depth = depth.into_iter().map(|(size, stride)| Run { size, stride: stride as isize }).collect();
                [image(a, false), matrix(b, line(groups, n * k), line(n, 1), depth)]
            }
            ConvPass::WeightGrad => [matrix(a, line(groups, m), line(m, 1), line(k, groups * m)), image(b, true)],
        }
    }

    /// Sixteenths of a cycle to pack an element on the right; `None` if it cannot stand there.
    pub fn sixteenths_to_pack(&self) -> Option<usize> {
        match self {
            Self::Image { pixels_are_depth: false, .. } => None,
            _ => Some(if self.lies_by_depth() { 6 } else { 2 }),
        }
    }

    /// Whether it has to be transposed to stand on the right.
    pub fn lies_by_depth(&self) -> bool {
        matches!(self, Self::Matrix { view, .. } if view.grid.step(0).abs() > 1)
    }

    /// Its patches, if most of their taps fall between the image's pixels: those of a strided input gradient.
    pub fn patches_with_gaps(&self) -> Option<&Patches> {
        match self {
            Self::Image { patches, .. } if patches.has_gaps() => Some(patches),
            _ => None,
        }
    }

    /// The same for two products only if they share the operand.
    pub fn product_offset(&self, product: usize) -> isize {
        match self {
            Self::Matrix { products, .. } => products.at(product),
            Self::Image { .. } => product as isize,
        }
    }

    /// # Safety
    /// The block must lie within the operand, and `buffer` must have room for it in either orientation.
    pub unsafe fn as_left(&self, frame: &Frame<'_>, product: usize, block: Tile, buffer: *mut f32) -> Strided {
        let by_rows = Strided::rows(buffer, pitch(block.size[1]));
        let by_depth = Strided::rows(buffer, pitch(block.size[0]));
        // SAFETY: the caller vouches for the block and the buffer.
        unsafe {
            match self {
                Self::Matrix { view, products } => {
                    let bound = view.bind(frame).shifted(products.at(product));
                    bound.in_place(block).filter(|place| place.strides[1].abs() <= NEAR).unwrap_or_else(|| {
                        let packed = if view.grid.is_transposed() { by_depth.transposed() } else { by_rows };
                        bound.read(block, packed);
                        packed
                    })
                }
                Self::Image { patches, pixels_are_depth: false } => {
                    patches.read(frame, product, block, by_rows);
                    by_rows
                }
                Self::Image { patches, pixels_are_depth: true } => {
                    patches.read(frame, product, block.transposed(), by_depth);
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
        frame: &Frame<'_>,
        product: usize,
        block: Tile,
        shape: Shape,
        rows: usize,
        buffer: *mut f32,
    ) -> Panels {
        let ([columns, depth], panel) = (block.size, shape.panel());
        let ragged = !columns.is_multiple_of(shape.lanes);
        let (start, line) = (buffer.cast_const(), columns.next_multiple_of(shape.lanes).min(panel));
        // SAFETY: the caller vouches for the block and the buffer. Padding is cleared because stale subnormals are
        // slow.
        unsafe {
            match self {
                Self::Matrix { view, products } => {
                    let bound = view.bind(frame).shifted(products.at(product));
                    if let Some(Strided { start, strides: [1, depth_stride] }) = bound.in_place(block)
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
                        bound.read(piece, Strided::rows(to, line).transposed());
                    }
                    Panels { start, depth_stride: line as isize, panel_stride: line * depth }
                }
                Self::Image { patches, .. } => {
                    if ragged {
                        buffer.write_bytes(0, pitch(columns) * depth);
                    }
                    patches.read(frame, product, block.transposed(), Strided::rows(buffer, pitch(columns)));
                    Panels { start, depth_stride: pitch(columns) as isize, panel_stride: panel }
                }
            }
        }
    }
}
