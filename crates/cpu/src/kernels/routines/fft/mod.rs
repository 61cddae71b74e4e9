//! Real FFTs. Short rows are transformed a vector of them at a time, and a long one by itself, so that no butterfly
//! ever mixes lanes. A signal of even length is taken for a complex one of half that length.

mod bluestein;
mod complex;
mod four_step;
mod stockham;

use tefra_plan::{Fft, Ty};

use self::bluestein::AnyLength;
use self::complex::Complex;
use self::four_step::FourStep;
use self::stockham::Stockham;
use super::{Body, Call, VECTOR};
use crate::isa::{Isa, vectorized};
use crate::kernel::Requirements;
use crate::transfer::{RawMatrix, Transfer};

/// A worker's memory.
struct Buffers<'a, const L: usize> {
    /// What is transformed, and afterwards the result.
    data: &'a mut [Complex<L>],
    spare: &'a mut [Complex<L>],
    tiles: &'a mut [Complex<VECTOR>],
}

/// The forward complex FFT of `L` rows, at a length with no prime factor above 7.
trait Transform<const L: usize>: Send + Sync {
    fn new(length: usize) -> Self;

    /// What it needs of [`Buffers::tiles`].
    fn tile_length(&self) -> usize;

    fn run(&self, isa: Isa, buffers: &mut Buffers<'_, L>);
}

/// Copies at most `L` rows of `length` floats into the lanes.
fn transpose_in<const L: usize>(isa: Isa, rows: &[f32], length: usize, lanes: &mut [Complex<L>]) {
    let (size, lanes) = ([rows.len() / length, length], &mut lanes[..length.div_ceil(2)]);
    if size[0] < L {
        lanes.fill(Complex::ZERO);
    }
    let (from, to) = (RawMatrix::rows(rows.as_ptr().cast_mut(), length), RawMatrix::rows(lanes.as_mut_ptr(), L));
    assert!(size[0] <= L);
    // SAFETY: both slices hold the rectangle.
    unsafe { Transfer { from, to: to.transposed(), size }.copy(isa, Ty::F32) }
}

/// The inverse of [`transpose_in`].
fn transpose_out<const L: usize>(isa: Isa, lanes: &[Complex<L>], rows: &mut [f32], length: usize) {
    let (size, lanes) = ([rows.len() / length, length], &lanes[..length.div_ceil(2)]);
    let (from, to) = (RawMatrix::rows(lanes.as_ptr().cast_mut(), L), RawMatrix::rows(rows.as_mut_ptr(), length));
    assert!(size[0] <= L);
    // SAFETY: both slices hold the rectangle.
    unsafe { Transfer { from: from.transposed(), to, size }.copy(isa, Ty::F32) }
}

struct RealFft<T, const L: usize> {
    sizes: Fft,
    complex: AnyLength<T>,
    /// For an even length, `-i * exp(-2 pi i * k / length)` for each `k` below half of it.
    twiddles: Vec<Complex<1>>,
}

pub fn body(sizes: Fft, isa: Isa) -> Box<dyn Body> {
    // Beyond the first length, empty lanes cost too much. Beyond the second, a vector of rows overflows the cache.
    if sizes.length <= if sizes.rows < VECTOR / 2 { 512 } else { 4096 } {
        Box::new(RealFft::<Stockham, VECTOR>::new(sizes, isa))
    } else {
        Box::new(RealFft::<FourStep, 1>::new(sizes, isa))
    }
}

/// Separates the spectra of the even and the odd samples, or joins them: the formula is its own inverse, given its
/// operands in the other order.
#[inline(always)]
fn untangle<const L: usize>(a: Complex<L>, b: Complex<L>, twiddle: Complex<1>) -> Complex<L> {
    a + b.conjugate() + (a - b.conjugate()) * twiddle.splat()
}

impl<T: Transform<L>, const L: usize> RealFft<T, L> {
    fn new(sizes: Fft, isa: Isa) -> Self {
        let half = if sizes.length.is_multiple_of(2) { sizes.length / 2 } else { 0 };
        let twiddles = (0..half).map(|k| Complex::root(k, sizes.length).times_minus_i()).collect();
        Self { sizes, complex: AnyLength::new(isa, if half > 0 { half } else { sizes.length }), twiddles }
    }

    /// The length of each of the two buffers, which holds the half spectrum too.
    fn buffer_length(&self) -> usize {
        self.complex.padded + 1
    }

    /// From signals in `spare` to half spectra in `spare`.
    fn forward(&self, isa: Isa, buffers: &mut Buffers<'_, L>) {
        let (half, twiddles) = (self.twiddles.len(), &self.twiddles[..]);
        if half == 0 {
            let samples = bytemuck::cast_slice::<_, f32>(buffers.spare).as_chunks().0;
            buffers.data.iter_mut().zip(samples).for_each(|(z, &re)| *z = Complex { re, ..Complex::ZERO });
            self.complex.run(isa, buffers);
            buffers.data[0] = buffers.data[0].real_part();
            return std::mem::swap(&mut buffers.data, &mut buffers.spare);
        }
        std::mem::swap(&mut buffers.data, &mut buffers.spare);
        self.complex.run(isa, buffers);
        let (packed, bins) = (&buffers.data[..half], &mut buffers.spare[..=half]);
        vectorized!(isa, {
            let pairs = packed[1..].iter().zip(packed[1..].iter().rev()).zip(&twiddles[1..]);
            for (bin, ((&a, &b), &twiddle)) in bins[1..].iter_mut().zip(pairs) {
                *bin = untangle(a, b, twiddle).scaled(0.5);
            }
            let (even, odd) = (packed[0], packed[0].times_minus_i());
            (bins[0], bins[half]) = ((even + odd).real_part(), (even - odd).real_part());
        })
    }

    /// From half spectra in `spare` to signals in `spare`. An inverse transform is the forward one of the reversed
    /// spectrum.
    fn inverse(&self, isa: Isa, buffers: &mut Buffers<'_, L>) {
        let (length, half, twiddles) = (self.sizes.length, self.twiddles.len(), &self.twiddles[..]);
        let (bins, reversed) = (&buffers.spare[..self.sizes.bins()], &mut *buffers.data);
        if half == 0 {
            for (k, &bin) in bins.iter().enumerate().skip(1) {
                (reversed[k], reversed[length - k]) = (bin.conjugate(), bin);
            }
            reversed[0] = bins[0].real_part();
            self.complex.run(isa, buffers);
            let samples = bytemuck::cast_slice_mut::<_, f32>(buffers.spare).as_chunks_mut().0;
            return samples.iter_mut().zip(&buffers.data[..length]).for_each(|(sample, z)| *sample = z.re);
        }
        vectorized!(isa, {
            let pairs = bins[1..half].iter().rev().zip(&bins[1..half]).zip(&twiddles[1..]);
            for (z, ((&a, &b), &twiddle)) in reversed[1..].iter_mut().zip(pairs) {
                *z = untangle(a, b, twiddle);
            }
            reversed[0] = untangle(bins[half].real_part(), bins[0].real_part(), twiddles[0]);
        });
        self.complex.run(isa, buffers);
        std::mem::swap(&mut buffers.data, &mut buffers.spare);
    }
}

impl<T: Transform<L>, const L: usize> Body for RealFft<T, L> {
    fn requirements(&self) -> Requirements {
        let (tasks, padded) = (self.sizes.rows.div_ceil(L), self.complex.padded);
        let scratch = self.complex.transform.tile_length() * size_of::<Complex<VECTOR>>()
            + 2 * self.buffer_length() * size_of::<Complex<L>>();
        Requirements { tasks, cycles: tasks * L * padded * (4 + padded.ilog2() as usize / 2), scratch }
    }

    unsafe fn run(&self, call: &Call<'_>, task: usize) {
        let (Fft { rows, length, inverse }, isa) = (self.sizes, call.isa);
        let [taken, given] = if inverse { [2 * self.sizes.bins(), length] } else { [length, 2 * self.sizes.bins()] };
        let of_rows = |floats: usize| task * L * floats..rows.min((task + 1) * L) * floats;
        // SAFETY: all are floats, the tasks partition the rows, and the scratch memory holds the tiles and two buffers.
        let (operand, result, mut buffers) = unsafe {
            let tiles = call.scratch(0, self.complex.transform.tile_length());
            let (data, spare) =
                call.scratch(size_of_val(tiles), 2 * self.buffer_length()).split_at_mut(self.buffer_length());
            (call.input(0), call.result(of_rows(given)), Buffers { data, spare, tiles })
        };
        transpose_in(isa, &operand[of_rows(taken)], taken, buffers.spare);
        if inverse {
            self.inverse(isa, &mut buffers)
        } else {
            self.forward(isa, &mut buffers)
        }
        transpose_out(isa, buffers.spare, result, given);
    }
}
