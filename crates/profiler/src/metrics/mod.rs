//! Metrics: what each is, which can be collected together, and the switch that allows collection.

mod grouping;
mod metric;
mod partition;
mod switch;
#[cfg(test)]
mod tests;

pub use grouping::{Group, Passes, Set, groups, sets};
pub use metric::{Basis, Metric, Source};
pub use switch::{CollectionGuard, disable, enable, is_enabled};
