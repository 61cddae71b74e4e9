//! A complex FFT of any length. One with a large prime factor becomes a convolution with a chirp, after Bluestein.

use tefra_plan::Fft;

use super::complex::Complex;
use super::four_step::FourStep;
use super::{Buffers, Transform};
use crate::isa::{Isa, inlined, vectorized};

pub struct AnyLength<T> {
    pub transform: T,
    /// The length of that transform.
    pub padded: usize,
    /// `exp(-pi i * k^2 / length)`; empty if the length needs no convolution.
    chirp: Vec<Complex<1>>,
    /// The spectrum of the conjugate chirp, over `padded`.
    filter: Vec<Complex<1>>,
}

fn filter(isa: Isa, chirp: &[Complex<1>], padded: usize) -> Vec<Complex<1>> {
    let tap = |k: usize| chirp.get(k.min(padded - k)).map_or(Complex::ZERO, |z| z.conjugate());
    let transform = FourStep::new(padded);
    let (mut data, mut spare) = (Vec::from_iter((0..padded).map(tap)), vec![Complex::ZERO; padded]);
    let mut tiles = vec![Complex::ZERO; transform.tile_length()];
    let mut buffers = Buffers { data: &mut data, spare: &mut spare, tiles: &mut tiles };
    transform.run(isa, &mut buffers);
    buffers.data.iter().map(|z| z.scaled(1.0 / padded as f32)).collect()
}

/// Replaces each value by a function of it and of its factor.
fn combine<const L: usize>(
    isa: Isa,
    values: &mut [Complex<L>],
    factors: &[Complex<1>],
    function: impl Fn(Complex<L>, Complex<L>) -> Complex<L>,
) {
    vectorized!(isa, {
        for (value, factor) in values.iter_mut().zip(factors) {
            *value = function(*value, factor.splat());
        }
    })
}

impl<T> AnyLength<T> {
    pub fn new<const L: usize>(isa: Isa, length: usize) -> Self
    where
        T: Transform<L>,
    {
        let padded = Fft::padded(length);
        let chirp = Vec::from_iter((0..length).filter(|_| padded != length).map(|k| Complex::root(k * k, 2 * length)));
        let filter = if chirp.is_empty() { Vec::new() } else { filter(isa, &chirp, padded) };
        Self { transform: T::new(padded), padded, chirp, filter }
    }

    pub fn run<const L: usize>(&self, isa: Isa, buffers: &mut Buffers<'_, L>)
    where
        T: Transform<L>,
    {
        if self.chirp.is_empty() {
            return self.transform.run(isa, buffers);
        }
        combine(isa, buffers.data, &self.chirp, inlined!(|x, chirp| x * chirp));
        buffers.data[self.chirp.len()..].fill(Complex::ZERO);
        self.transform.run(isa, buffers);
        // The forward transform between two conjugations is the inverse one.
        combine(
            isa,
            buffers.data,
            &self.filter,
            inlined!(|x: Complex<L>, filter: Complex<L>| (x * filter).conjugate()),
        );
        self.transform.run(isa, buffers);
        combine(isa, buffers.data, &self.chirp, inlined!(|x: Complex<L>, chirp| x.conjugate() * chirp));
    }
}
