//! Who holds the memory when there is most of it.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use serde::Serialize;
use tefra_decisions::{FlushRecord, MemoryRole};

use crate::location::LocationCache;

/// The buffers of one line, module and role.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct MemoryOwner {
    /// Why they are held.
    pub role: MemoryRole,
    /// The path of their module.
    pub module: Option<String>,
    /// Their `file:line`.
    pub source: Option<String>,
    /// Whether they belong to the backward pass.
    pub backward: bool,
    /// Their size.
    pub bytes: u64,
}

/// The flush of the window during which most bytes were live.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct MemoryPeak {
    /// The device's live bytes.
    pub bytes: u64,
    /// The `file:line` that caused the flush.
    pub source: String,
    /// Who held them, largest first.
    pub owners: Vec<MemoryOwner>,
}

pub fn peak(records: &[&FlushRecord], locations: &mut LocationCache) -> Option<MemoryPeak> {
    let record = records.iter().max_by_key(|record| record.live_bytes)?;
    let mut held = BTreeMap::<_, u64>::new();
    let mut other = record.live_bytes;
    // A temporary counts where the time of its dispatch does: a layer's output is often named for the ReLU after it.
    let steps = record.explanation.steps.iter().rev();
    let mains: FxHashMap<_, _> =
        steps.flat_map(|step| step.operations.iter().map(|&(_, node)| (node, step.main))).collect();
    for buffer in &record.explanation.peak {
        let main = mains.get(&buffer.node).filter(|_| buffer.role == MemoryRole::Temporary);
        let location = locations.of(record.sites[main.unwrap_or(&buffer.node).index()]);
        let owner = (buffer.role, location.module.clone(), Some(location.source.clone()), location.backward);
        let bytes = held.entry(owner).or_default();
        *bytes = bytes.saturating_add(buffer.bytes);
        other = other.saturating_sub(buffer.bytes);
    }
    held.insert((MemoryRole::Other, None, None, false), other);
    let owner = |((role, module, source, backward), bytes)| MemoryOwner { role, module, source, backward, bytes };
    let mut owners: Vec<_> = held.into_iter().filter(|&(_, bytes)| bytes > 0).map(owner).collect();
    owners.sort_by_key(|owner| std::cmp::Reverse(owner.bytes));
    Some(MemoryPeak { bytes: record.live_bytes, source: locations.of(record.site).source.clone(), owners })
}
