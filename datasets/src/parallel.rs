//! Work on many items, spread over the cores.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rayon::prelude::*;
use tefra::Result;

/// Each item's result, in order; or the error of the first item that fails, whatever the timing.
pub fn try_map<T: Sync, U: Send>(items: &[T], work: impl Fn(&T) -> Result<U> + Sync) -> Result<Vec<U>> {
    let first_failure = AtomicUsize::new(usize::MAX);
    let attempt = |(index, item)| {
        let result = (index < first_failure.load(Relaxed)).then(|| work(item))?;
        Some(result.inspect_err(|_| _ = first_failure.fetch_min(index, Relaxed)))
    };
    items.par_iter().enumerate().filter_map(attempt).collect::<Vec<_>>().into_iter().collect()
}
