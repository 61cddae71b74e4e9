//! The FFT of one long row, by Bailey's four steps: the row is a matrix, whose columns are transformed a vector at a
//! time, multiplied by twiddle factors, transposed, and transformed again.

use super::complex::Complex;
use super::stockham::Stockham;
use super::{Buffers, Transform, VECTOR, transpose_out};
use crate::isa::{Isa, vectorized};

pub struct FourStep {
    /// The rows and the columns of the matrix.
    sizes: [usize; 2],
    /// The transforms of those lengths.
    transforms: [Stockham; 2],
    /// A twiddle factor is the product of two: that of its strip's first column, `[strips, rows]`,
    strip_twiddles: Vec<Complex<1>>,
    /// and that of its lane, `[rows]`.
    lane_twiddles: Vec<Complex<VECTOR>>,
}

/// Loads `width` columns from `first` on, of a matrix whose rows are `pitch` long.
#[inline(always)]
fn load_strip(matrix: &[Complex<1>], pitch: usize, first: usize, width: usize, strip: &mut [Complex<VECTOR>]) {
    for (row, to) in matrix.chunks_exact(pitch).zip(strip) {
        let mut lanes = Complex::ZERO;
        for (lane, z) in row[first..][..width].iter().enumerate() {
            (lanes.re[lane], lanes.im[lane]) = (z.re[0], z.im[0]);
        }
        *to = lanes;
    }
}

#[inline(always)]
fn store_strip(matrix: &mut [Complex<1>], pitch: usize, first: usize, width: usize, strip: &[Complex<VECTOR>]) {
    for (row, &lanes) in matrix.chunks_exact_mut(pitch).zip(strip) {
        for (lane, z) in row[first..][..width].iter_mut().enumerate() {
            *z = Complex { re: [lanes.re[lane]], im: [lanes.im[lane]] };
        }
    }
}

/// Calls one of those two, with a width that the compiler knows unless the strip is the ragged last one.
macro_rules! on_strip {
    ($isa:expr, $function:ident($matrix:expr, $pitch:expr, $first:expr, $strip:expr)) => {{
        let (matrix, strip) = ($matrix, $strip);
        match $pitch - $first {
            VECTOR.. => vectorized!($isa, $function(matrix, $pitch, $first, VECTOR, strip)),
            width => $function(matrix, $pitch, $first, width, strip),
        }
    }};
}

impl Transform<1> for FourStep {
    fn new(length: usize) -> Self {
        let rows = (1..=length.isqrt()).rfind(|&rows| length.is_multiple_of(rows)).expect("1 divides every length");
        let sizes = [rows, length / rows];
        let of_strip = |at: usize| Complex::root(at / rows * VECTOR * (at % rows), length);
        let of_lanes = |row: usize| {
            let roots: [_; VECTOR] = std::array::from_fn(|lane| Complex::root(row * lane, length));
            Complex { re: roots.map(|z| z.re[0]), im: roots.map(|z| z.im[0]) }
        };
        Self {
            sizes,
            transforms: sizes.map(Stockham::new),
            strip_twiddles: (0..sizes[1].div_ceil(VECTOR) * rows).map(of_strip).collect(),
            lane_twiddles: (0..rows).map(of_lanes).collect(),
        }
    }

    fn tile_length(&self) -> usize {
        2 * self.sizes[1]
    }

    fn run(&self, isa: Isa, buffers: &mut Buffers<'_, 1>) {
        let [rows, columns] = self.sizes;
        let (matrix, transposed) = (&mut buffers.data[..rows * columns], &mut buffers.spare[..rows * columns]);
        let (mut strip, mut spare) = buffers.tiles.split_at_mut(columns);
        for (first, twiddles) in (0..columns).step_by(VECTOR).zip(self.strip_twiddles.chunks(rows)) {
            on_strip!(isa, load_strip(&*matrix, columns, first, &mut *strip));
            self.transforms[0].run_passes(isa, &mut strip, &mut spare);
            let values = strip.iter_mut().zip(twiddles.iter().zip(&self.lane_twiddles));
            vectorized!(isa, {
                for (value, (of_strip, &of_lanes)) in values {
                    *value = *value * (of_lanes * of_strip.splat());
                }
            });
            let lines = &mut transposed[first * rows..columns.min(first + VECTOR) * rows];
            transpose_out(isa, strip, bytemuck::cast_slice_mut(lines), 2 * rows);
        }
        for first in (0..rows).step_by(VECTOR) {
            on_strip!(isa, load_strip(&*transposed, rows, first, &mut *strip));
            self.transforms[1].run_passes(isa, &mut strip, &mut spare);
            on_strip!(isa, store_strip(&mut *transposed, rows, first, &*strip));
        }
        std::mem::swap(&mut buffers.data, &mut buffers.spare);
    }
}
