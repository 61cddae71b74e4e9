//! The CPU's choices. They are the same on every processor and for every number of threads.

/// Work is split until there are this many independent tasks.
const MIN_TASKS: usize = 16;

/// Rows that lie side by side in memory are reduced together, so this many make only one task.
const ROWS_PER_TASK: usize = 64;

pub fn row_chunk(rows: usize, length: usize) -> usize {
    let splits = MIN_TASKS.div_ceil(rows.div_ceil(ROWS_PER_TASK));
    // A bound on the chunk is also one on the rounding error, which grows with the terms of each partial sum.
    length.div_ceil(splits).next_multiple_of(16).clamp(4096, 65_536)
}

/// The widest vector. A short row is quicker summed in order than folded.
pub fn partials(chunk: usize) -> usize {
    if chunk >= 32 { 16 } else { 1 }
}

pub fn gemm_chunk([batch, m, n, k]: [usize; 4]) -> usize {
    let tiles = batch * m.div_ceil(96) * n.div_ceil(128);
    k.div_ceil(MIN_TASKS.div_ceil(tiles)).next_multiple_of(64).max(2048)
}

/// Within a chunk the sum is carried in `f64`, so chunks serve only to share a few long rows among threads.
pub fn scan_chunk(rows: usize) -> usize {
    if rows >= MIN_TASKS { usize::MAX } else { 65_536 }
}
