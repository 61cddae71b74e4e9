//! Reading traces, which are untrusted. Tensors stay in the file until they are needed, and flushes are streamed.

mod catalog;
mod cursor;

pub use catalog::{Catalog, TensorReader};
pub use cursor::{Cursor, Event, RecordedFlush};
