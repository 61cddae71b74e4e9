//! One image in 8 or 16 bits, and its resizing, which has Pillow's arithmetic since pretrained models were fed by it.

use std::ops::Range;

use crate::ResizeFilter;

/// Weights are fixed-point numbers with this many bits after the point.
const WEIGHT_BITS: u32 = 22;

/// Grey or colour pixels as `[channels, height, width]`.
pub struct Picture {
    pub shape: [usize; 3],
    pub samples: Vec<u16>,
    /// The largest sample: 255 or 65,535.
    pub white: u16,
}

/// An axis is resized to `length`, of which `kept` is computed.
pub struct Span {
    pub length: usize,
    pub kept: Range<usize>,
}

/// The weights that make one pixel from those that begin at `first`.
struct Taps {
    first: usize,
    weights: Vec<i64>,
}

impl Picture {
    pub fn of_bytes(shape: [usize; 3], bytes: &[u8]) -> Self {
        Self { shape, samples: bytes.iter().copied().map(u16::from).collect(), white: u8::MAX.into() }
    }

    pub fn is_16_bit(&self) -> bool {
        self.white == u16::MAX
    }

    /// The samples in 8 bits.
    pub fn bytes(&self) -> Vec<u8> {
        match self.is_16_bit() {
            true => self.samples.iter().map(|&sample| ((u32::from(sample) + 128) / 257) as u8).collect(),
            false => self.samples.iter().map(|&sample| sample as u8).collect(),
        }
    }

    /// The samples from 0 to 1.
    pub fn floats(&self) -> Vec<f32> {
        self.samples.iter().map(|&sample| f32::from(sample) / f32::from(self.white)).collect()
    }

    /// Colour to grey, by the weights of ITU-R 601.
    pub fn into_grey(self) -> Self {
        let [3, height, width] = self.shape else { return self };
        let plane = height * width;
        let luma = |at: usize| {
            let [red, green, blue] = [0, 1, 2].map(|channel| u64::from(self.samples[channel * plane + at]));
            ((red * 19_595 + green * 38_470 + blue * 7_471 + 0x8000) >> 16) as u16
        };
        Self { shape: [1, height, width], samples: (0..plane).map(luma).collect(), ..self }
    }

    pub fn into_colour(self) -> Self {
        let [1, height, width] = self.shape else { return self };
        Self { shape: [3, height, width], samples: self.samples.repeat(3), ..self }
    }

    pub fn resized(self, rows: Span, columns: Span, interpolation: ResizeFilter) -> Self {
        let [channels, height, width] = self.shape;
        let shape = [channels, rows.kept.len(), columns.kept.len()];
        if shape == self.shape && (rows.length, columns.length) == (height, width) {
            return self;
        }
        let (down, across) = (taps(height, rows, interpolation), taps(width, columns, interpolation));
        let top = down.iter().map(|taps| taps.first).min().unwrap_or(0);
        let bottom = down.iter().map(|taps| taps.first + taps.weights.len()).max().unwrap_or(0);
        let mut samples = Vec::with_capacity(shape.iter().product());
        for plane in self.samples.chunks_exact(height * width) {
            let needed = plane[top * width..bottom * width].chunks_exact(width);
            let narrow = Vec::from_iter(
                needed.flat_map(|row| across.iter().map(|taps| taps.blend(&row[taps.first..], 1, self.white))),
            );
            for taps in &down {
                let rows = &narrow[(taps.first - top) * across.len()..];
                samples.extend((0..across.len()).map(|column| taps.blend(&rows[column..], across.len(), self.white)));
            }
        }
        Self { shape, samples, ..self }
    }
}

impl Taps {
    fn blend(&self, pixels: &[u16], stride: usize, white: u16) -> u16 {
        let terms = self.weights.iter().zip(pixels.iter().step_by(stride));
        let sum: i64 = terms.map(|(weight, &pixel)| weight * i64::from(pixel)).sum();
        ((sum + (1 << (WEIGHT_BITS - 1))) >> WEIGHT_BITS).clamp(0, white.into()) as u16
    }
}

fn taps(source: usize, span: Span, interpolation: ResizeFilter) -> Vec<Taps> {
    let scale = source as f64 / span.length as f64;
    let centres = span.kept.map(|pixel| (pixel as f64 + 0.5) * scale);
    let (filter, radius): (fn(f64) -> f64, f64) = match interpolation {
        ResizeFilter::Nearest => {
            let nearest = |centre| Taps { first: (centre as usize).min(source - 1), weights: vec![1 << WEIGHT_BITS] };
            return centres.map(nearest).collect();
        }
        ResizeFilter::Bilinear => (triangle, 1.0),
        ResizeFilter::Bicubic => (cubic, 2.0),
    };
    // Shrinking widens the filter, so that every source pixel counts.
    let spread = scale.max(1.0);
    let around = |centre: f64| {
        let first = (centre - radius * spread + 0.5) as usize;
        let end = ((centre + radius * spread + 0.5) as usize).min(source);
        let weights = Vec::from_iter((first..end).map(|at| filter(((at as f64 - centre + 0.5) / spread).abs())));
        let total: f64 = weights.iter().sum();
        let fixed = |weight: &f64| (weight / total * f64::from(1 << WEIGHT_BITS)).round() as i64;
        Taps { first, weights: weights.iter().map(fixed).collect() }
    };
    centres.map(around).collect()
}

fn triangle(distance: f64) -> f64 {
    (1.0 - distance).max(0.0)
}

/// Keys' cubic, with a = -0.5.
fn cubic(distance: f64) -> f64 {
    match distance {
        ..1.0 => (1.5 * distance - 2.5) * distance * distance + 1.0,
        1.0..2.0 => ((-0.5 * distance + 2.5) * distance - 4.0) * distance + 2.0,
        _ => 0.0,
    }
}
