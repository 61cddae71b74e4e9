//! Finds how a number that differs between captures follows from the sizes of earlier values.

use crate::value::Number;

/// Sizes are named by their positions in a list, in which each has its value in every capture.
pub enum Formula {
    /// `scale * product + offset`.
    Affine { factors: Vec<usize>, scale: i64, offset: i64 },
    /// `scale * product ^ exponent`, as in a mean or a scaled score.
    Power { factors: Vec<usize>, scale: f64, exponent: f64 },
}

impl Formula {
    /// The simplest that gives all these values.
    pub fn fit(values: &[Number], sizes: &[Vec<i64>]) -> Option<Self> {
        let count = sizes.len();
        let pairs = (0..count).flat_map(|a| (a..count).map(move |b| vec![a, b]));
        let product = |factors: Vec<usize>| {
            let products = Vec::from_iter(
                (0..values.len()).map(|at| factors.iter().map(|&size| sizes[size][at]).product::<i64>()),
            );
            (factors, products)
        };
        let products = Vec::from_iter((0..count).map(|size| vec![size]).chain(pairs).map(product));
        let is_whole = values.iter().all(|value| value.float().fract() == 0.0 && value.float().abs() < 2_f64.powi(53));
        let affine = products
            .iter()
            .filter(|_| is_whole)
            .filter_map(|(factors, products)| Some((factors, line(products, values)?)));
        if let Some((factors, (scale, offset))) = affine.min_by_key(|(_, (scale, offset))| (*offset != 0, *scale != 1))
        {
            return Some(Self::Affine { factors: factors.clone(), scale, offset });
        }
        products.into_iter().filter(|_| matches!(values[0], Number::Float(_))).find_map(|(factors, products)| {
            [-1.0, 1.0, -0.5, 0.5].into_iter().find_map(|exponent| {
                let mut scales = values
                    .iter()
                    .zip(&products)
                    .map(|(value, &product)| value.float() / (product as f64).powf(exponent));
                let scale = scales.next()?;
                scales.all(|other| (other / scale - 1.0).abs() < 1e-6).then(|| Self::Power {
                    factors: factors.clone(),
                    scale,
                    exponent,
                })
            })
        })
    }
}

/// The whole slope and the offset of a line through all the points.
fn line(xs: &[i64], ys: &[Number]) -> Option<(i64, i64)> {
    let other = xs.iter().position(|&x| x != xs[0])?;
    let scale = (ys[other].int() - ys[0].int()) / (xs[other] - xs[0]);
    let offset = ys[0].int().checked_sub(scale.checked_mul(xs[0])?)?;
    xs.iter().zip(ys).all(|(x, y)| scale.checked_mul(*x) == y.int().checked_sub(offset)).then_some((scale, offset))
}
