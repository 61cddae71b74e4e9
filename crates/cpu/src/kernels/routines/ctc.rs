//! The forward algorithm of CTC, with vectors along the states. A task is one sequence.

use super::{Body, Call};
use crate::isa::vectorized;
use crate::kernel::Requirements;
use crate::math::{exp, log};

/// The impossible states that stand before the first, so that every state has two before it.
const MARGIN: usize = 2;

pub struct Lattice {
    pub times: usize,
    pub batch: usize,
    pub states: usize,
}

#[inline(always)]
fn log_sum_exp(a: f32, b: f32, c: f32) -> f32 {
    // A finite shift, so that three impossible paths give negative infinity and not NaN.
    let shift = a.max(b).max(c.max(f32::MIN));
    log(exp(a - shift) + exp(b - shift) + exp(c - shift)) + shift
}

#[inline(always)]
fn advance(arriving: &mut [f32], leaving: &[f32], skips: &[f32]) {
    let sources = leaving[2..].iter().zip(&leaving[1..]).zip(leaving.iter().zip(skips));
    for (arriving, ((&stayed, &advanced), (&skipped, &skip))) in arriving.iter_mut().zip(sources) {
        *arriving = log_sum_exp(stayed, advanced, skipped + skip);
    }
}

impl Body for Lattice {
    fn requirements(&self) -> Requirements {
        let cycles = 6 * self.times * self.batch * self.states;
        Requirements { tasks: self.batch, cycles, scratch: (MARGIN + self.states) * size_of::<f32>() }
    }

    unsafe fn run(&self, call: &Call<'_>, sequence: usize) {
        let &Self { times, batch, states } = self;
        let row = move |time: usize| (time * batch + sequence) * states..(time * batch + sequence + 1) * states;
        // SAFETY: all are floats, each row of the result is taken once, and the scratch memory holds one with its margin.
        unsafe {
            let [emissions, skips, initial] = [0, 1, 2].map(|number| call.input::<f32>(number));
            let leaving = call.scratch::<f32>(0, MARGIN + states);
            leaving.fill(f32::NEG_INFINITY);
            vectorized!(call.isa, {
                for time in 0..times {
                    let arriving = call.result::<f32>(row(time));
                    if time == 0 {
                        arriving.copy_from_slice(&initial[row(0)]);
                    } else {
                        advance(arriving, leaving, &skips[row(0)]);
                    }
                    let terms = arriving.iter().zip(&emissions[row(time)]);
                    for (leaving, (arrived, emission)) in leaving[MARGIN..].iter_mut().zip(terms) {
                        *leaving = arrived + emission;
                    }
                }
            })
        }
    }
}
