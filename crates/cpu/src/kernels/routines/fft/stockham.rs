//! Stockham's FFT of many rows at once, one in each lane. Each pass goes from one buffer to the other, and leaves the
//! results in order.

use tefra_plan::Fft;

use super::complex::Complex;
use super::{Buffers, Transform, VECTOR};
use crate::isa::{Isa, vectorized};

type Lanes = Complex<VECTOR>;

/// Joins `radix` transforms of the length `done`.
struct Pass {
    radix: usize,
    done: usize,
    /// `[done, radix]`.
    twiddles: Vec<Complex<1>>,
    /// The `radix` roots of unity.
    roots: Vec<Complex<1>>,
}

pub struct Stockham {
    length: usize,
    passes: Vec<Pass>,
}

/// The transform of `R` points: 2, 4 or an odd number.
#[inline(always)]
fn butterfly<const R: usize>(x: &[Lanes; R], roots: &[Complex<1>], mut store: impl FnMut(usize, Lanes)) {
    match x[..] {
        [a, b] => {
            store(0, a + b);
            store(1, a - b);
        }
        [a, b, c, d] => {
            let (even, odd) = ([a + c, a - c], [b + d, (b - d).times_minus_i()]);
            for k in 0..2 {
                store(k, even[k] + odd[k]);
                store(k + 2, even[k] - odd[k]);
            }
        }
        // Points `j` and `R - j` meet conjugate roots, and so do the results `k` and `R - k`.
        _ => {
            let mut total = x[0];
            for k in 1..R / 2 + 1 {
                let (mut cosines, mut sines) = (x[0], Lanes::ZERO);
                for j in 1..R / 2 + 1 {
                    let root = roots[j * k % R];
                    cosines = cosines + (x[j] + x[R - j]).scaled(root.re[0]);
                    sines = sines + (x[j] - x[R - j]).scaled(root.im[0]);
                }
                store(k, cosines - sines.times_minus_i());
                store(R - k, cosines + sines.times_minus_i());
                total = total + (x[k] + x[R - k]);
            }
            store(0, total);
        }
    }
}

impl Pass {
    #[inline(always)]
    fn run<const R: usize>(&self, from: &[Lanes], to: &mut [Lanes]) {
        let (done, gap, roots) = (self.done, from.len() / R, &self.roots[..R]);
        for (block, to) in to.chunks_exact_mut(done * R).enumerate() {
            for (k, twiddles) in self.twiddles.as_chunks::<R>().0.iter().enumerate() {
                let mut points = [from[block * done + k]; R];
                for r in 1..R {
                    points[r] = from[block * done + k + r * gap] * twiddles[r].splat();
                }
                butterfly(
                    &points,
                    roots,
                    #[inline(always)]
                    |r, value| to[k + r * done] = value,
                );
            }
        }
    }
}

impl Stockham {
    /// Transforms the first `length` of `data`. The two buffers may change places.
    pub fn run_passes<'a>(&self, isa: Isa, data: &mut &'a mut [Lanes], spare: &mut &'a mut [Lanes]) {
        for pass in &self.passes {
            let (from, to) = (&data[..self.length], &mut spare[..self.length]);
            match pass.radix {
                2 => vectorized!(isa, pass.run::<2>(from, to)),
                3 => vectorized!(isa, pass.run::<3>(from, to)),
                4 => vectorized!(isa, pass.run::<4>(from, to)),
                5 => vectorized!(isa, pass.run::<5>(from, to)),
                _ => vectorized!(isa, pass.run::<7>(from, to)),
            }
            std::mem::swap(data, spare);
        }
    }
}

impl Transform<VECTOR> for Stockham {
    fn new(length: usize) -> Self {
        let passes = Fft::radices(length, &[4, 2, 3, 5, 7]).scan(1, |length, radix| {
            let done = std::mem::replace(length, *length * radix);
            let twiddles = (0..done * radix).map(|at| Complex::root(at / radix * (at % radix), done * radix)).collect();
            Some(Pass { radix, done, twiddles, roots: (0..radix).map(|r| Complex::root(r, radix)).collect() })
        });
        Self { length, passes: passes.collect() }
    }

    fn tile_length(&self) -> usize {
        0
    }

    fn run(&self, isa: Isa, buffers: &mut Buffers<'_, VECTOR>) {
        self.run_passes(isa, &mut buffers.data, &mut buffers.spare);
    }
}
