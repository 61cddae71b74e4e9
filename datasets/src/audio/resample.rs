//! One channel from one rate to another, as it arrives, by `rubato`'s windowed sinc.

use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Async, FixedAsync, Resampler, SincInterpolationParameters};

/// The samples that go in at once.
const CHUNK: usize = 4096;

pub struct Resampling {
    /// `None` if the rates are equal.
    resampler: Option<Async<f32>>,
    ratio: f64,
    waiting: Vec<f32>,
    /// The samples that have come in, and those that the filter has given, its delay included.
    taken: usize,
    given: usize,
}

impl Resampling {
    pub fn new(from: usize, to: usize) -> Self {
        let (ratio, filter) = (to as f64 / from as f64, SincInterpolationParameters::default());
        let build =
            || Async::new_sinc(ratio, 1.0, &filter, CHUNK, 1, FixedAsync::Input).expect("both rates are positive");
        Self { resampler: (from != to).then(build), ratio, waiting: Vec::new(), taken: 0, given: 0 }
    }

    /// The samples that these complete.
    pub fn push(&mut self, samples: impl ExactSizeIterator<Item = f32>) -> Vec<f32> {
        let Some(resampler) = &mut self.resampler else { return samples.collect() };
        self.taken += samples.len();
        self.waiting.extend(samples);
        let mut output = Vec::new();
        for chunk in self.waiting.as_chunks::<CHUNK>().0 {
            let chunk = InterleavedSlice::new(&chunk[..], 1, CHUNK).expect("the chunk is whole");
            output.extend(resampler.process(&chunk, None).expect("the chunk is whole").take_data());
        }
        self.waiting.drain(..self.waiting.len() / CHUNK * CHUNK);
        let delayed = resampler.output_delay().saturating_sub(self.given).min(output.len());
        self.given += output.len();
        output.split_off(delayed)
    }

    /// Those that are still in the filter.
    pub fn finish(mut self) -> Vec<f32> {
        let Some(delay) = self.resampler.as_ref().map(Resampler::output_delay) else { return Vec::new() };
        let owed = ((self.taken as f64 * self.ratio).ceil() as usize).saturating_sub(self.given.saturating_sub(delay));
        let mut rest = self.push(std::iter::repeat_n(0.0, 2 * CHUNK));
        rest.truncate(owed);
        rest
    }
}
