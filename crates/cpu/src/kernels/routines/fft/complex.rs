//! Complex numbers in lanes, each lane of another transform.

use std::f64::consts::FRAC_PI_2;
use std::ops::{Add, Mul, Sub};

/// `L` complex numbers. In memory, an array of them is a matrix of floats with a column for each lane.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Complex<const L: usize> {
    pub re: [f32; L],
    pub im: [f32; L],
}

impl Complex<1> {
    /// `exp(-2 pi i * phase / period)`, exact at the quarter turns.
    pub fn root(phase: usize, period: usize) -> Self {
        let quarters = 4 * (phase % period);
        let (sine, cosine) = libm::sincos((quarters % period) as f64 / period as f64 * FRAC_PI_2);
        (0..quarters / period).fold(Self { re: [cosine as f32], im: [-sine as f32] }, |z, _| z.times_minus_i())
    }

    #[inline(always)]
    pub fn splat<const L: usize>(self) -> Complex<L> {
        Complex { re: [self.re[0]; L], im: [self.im[0]; L] }
    }
}

impl<const L: usize> Complex<L> {
    pub const ZERO: Self = Self { re: [0.0; L], im: [0.0; L] };

    /// Applies a function of two pairs `[re, im]` in each lane.
    #[inline(always)]
    fn zip(mut self, other: Self, function: impl Fn([f32; 2], [f32; 2]) -> [f32; 2]) -> Self {
        for lane in 0..L {
            [self.re[lane], self.im[lane]] = function([self.re[lane], self.im[lane]], [other.re[lane], other.im[lane]]);
        }
        self
    }

    #[inline(always)]
    pub fn conjugate(self) -> Self {
        self.zip(self, |[re, im], _| [re, -im])
    }

    #[inline(always)]
    pub fn real_part(self) -> Self {
        Self { re: self.re, ..Self::ZERO }
    }

    #[inline(always)]
    pub fn times_minus_i(self) -> Self {
        self.zip(self, |[re, im], _| [im, -re])
    }

    #[inline(always)]
    pub fn scaled(self, factor: f32) -> Self {
        self.zip(self, |[re, im], _| [re * factor, im * factor])
    }
}

impl<const L: usize> Add for Complex<L> {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        self.zip(other, |[a, b], [c, d]| [a + c, b + d])
    }
}

impl<const L: usize> Sub for Complex<L> {
    type Output = Self;

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        self.zip(other, |[a, b], [c, d]| [a - c, b - d])
    }
}

impl<const L: usize> Mul for Complex<L> {
    type Output = Self;

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        self.zip(other, |[a, b], [c, d]| [a * c - b * d, a * d + b * c])
    }
}

// SAFETY: it is nothing but floats, with no padding.
unsafe impl<const L: usize> bytemuck::Zeroable for Complex<L> {}
// SAFETY: likewise.
unsafe impl<const L: usize> bytemuck::Pod for Complex<L> {}
