//! Batches in a seeded order, made ahead of the training loop on another thread.
//!
//! A loader chooses the items of each step. The rest is shared: `Settings` cuts a step into micro-batches and those into the
//! ranks' shares, `Prefetch` uploads them, and an `Epoch` hands them to the loop.

mod epoch;
mod indexed;
mod prefetch;
mod sampling;
mod settings;
mod source;
mod stream;

pub use epoch::Epoch;
pub use indexed::Loader;
pub use source::{BatchSource, Cut, MicroBatch, Place, SourceFacts};
pub use stream::{IterableDataset, StreamLoader};
