//! The interpreter's result of one operation, and whether Tefra can be held to it.
//!
//! Beside the exact value run twins that are disturbed as `f32` rounding would disturb it: they stray where a result is lost
//! to cancellation. Two neighbours, whose inputs are moved a little in opposite directions, show where an operation that
//! selects is at a kink, or so near one that rounding may choose the other side. A finite difference is no reference there.

use super::array::Array;
use super::draw::{Operation, Precision};
use super::rng::Rng;
use crate::mismatch;

/// How much larger than a twin's drift the tolerance must be.
const MARGIN: f64 = 4.0;
const MAX_ELEMENTS: usize = 40_000;
const MAX_PHASE_ERROR: f64 = 1e-5;
/// How far the inputs of the neighbours are moved.
const DISTANCE: f64 = 1e-5;

pub struct Value {
    pub want: Array,
    /// There are several, since the errors of one may cancel by chance.
    twins: [Array; 3],
    neighbours: [Array; 2],
    /// The largest distance of an element from the middle of its neighbours.
    bend: f64,
    /// Whether Tefra's value is `want` to the bit.
    exact: bool,
}

impl Value {
    /// The farthest that an element of a twin has strayed.
    fn drift(&self) -> f64 {
        self.twins
            .iter()
            .flat_map(|twin| twin.zip(&self.want, |twin, want| (twin - want).abs()).data)
            .fold(0.0, f64::max)
    }

    /// The result of an operation, unless it is too large, ill-conditioned or at a kink.
    pub fn of(operation: &Operation, operands: &[&Self], rng: &mut Rng) -> Option<Self> {
        let precision = operation.precision;
        let exact_operands = operands.iter().all(|operand| operand.exact);
        match precision {
            Precision::Jumps if !exact_operands => return None,
            // At a crest the value hides an error in the phase, and the slope does not.
            Precision::Periodic if operands[0].drift() > MAX_PHASE_ERROR => return None,
            _ => {}
        }
        let apply = |pick: &dyn Fn(&Self) -> Array| {
            (operation.reference)(&Vec::from_iter(operands.iter().map(|value| pick(value))))
        };
        let want = apply(&|value| value.want.clone());
        if want.data.len() > MAX_ELEMENTS || !want.data.iter().all(|x| x.abs() < 1e4) {
            return None;
        }
        let size = match precision {
            Precision::Exact | Precision::Jumps => want.map(|_| 0.0),
            Precision::Rounded | Precision::Periodic | Precision::Staged => want.map(|x| 2.0 * x.abs()),
            Precision::Sum => {
                let size =
                    apply(&|value| value.want.map(|x| x * x)).zip(&want, |squares, sum| squares.sqrt() + sum.abs());
                // A long sum is rounded many times at about its full size.
                size.zip(&apply(&|value| value.want.map(|_| 1.0)), |size, terms| size * (terms.sqrt() / 8.0).max(1.0))
            }
        };
        // Errors need not cancel: adding one number to many rounds most of them the same way.
        let mut error = || size.map(|size| f64::from(f32::EPSILON) * size * (rng.signed() + 0.125));
        let twins = std::array::from_fn(|twin| {
            let unrounded = match precision {
                Precision::Staged => {
                    let mut rng = Rng::new(twin as u64);
                    let mut rounded = |x: f64| x * (1.0 + f64::from(f32::EPSILON) * rng.signed());
                    (operation.reference)(&Vec::from_iter(
                        operands.iter().map(|value| value.twins[twin].map(&mut rounded)),
                    ))
                }
                _ if exact_operands => want.clone(),
                _ => apply(&|value| value.twins[twin].clone()),
            };
            unrounded.zip(&error(), |x, error| x + error)
        });
        let strays = |twin: &Array| {
            let drifted = want.zip(twin, |want, twin| want + MARGIN * (twin - want));
            mismatch(&Vec::from_iter(drifted.data.iter().map(|&x| x as f32)), &want.data).is_some()
        };
        if twins.iter().any(strays) {
            return None;
        }

        let is_input = operation.name == "input";
        let shift = if is_input { want.map(|_| DISTANCE * rng.signed()) } else { error().map(|x| MARGIN * MARGIN * x) };
        let neighbours = [(0, 1.0), (1, -1.0)].map(|(side, sign)| match precision {
            Precision::Jumps => want.clone(),
            _ => apply(&|value| value.neighbours[side].clone()).zip(&shift, |x, shift| x + sign * shift),
        });
        let bends = neighbours[0].zip(&neighbours[1], |a, b| (a + b) / 2.0).zip(&want, |middle, x| (middle - x).abs());
        let bend = bends.data.into_iter().fold(0.0, f64::max);
        // Away from its kinks, an operation that adds no error only passes on the bends of its operands.
        let is_at_kink =
            precision == Precision::Exact && !is_input && operands.iter().all(|operand| bend > operand.bend);
        let exact = exact_operands && matches!(precision, Precision::Exact | Precision::Jumps);
        (!is_at_kink || bend == 0.0).then_some(Self { want, twins, neighbours, bend, exact })
    }
}
