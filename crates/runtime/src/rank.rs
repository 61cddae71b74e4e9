//! Which of a job's processes this is. That decides its GPU and the names of its traces.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

static RANK: OnceLock<Rank> = OnceLock::new();

/// This process's rank in a distributed job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rank {
    /// Its number, from 0.
    pub rank: usize,
    /// The number of processes.
    pub ranks: usize,
    /// Its number among those of its machine.
    pub local_rank: usize,
    /// A number that the ranks of one job share, and those of no other.
    pub job: u64,
    /// When all the ranks synchronized, on this one's profiling clock.
    pub joined: Duration,
}

impl Rank {
    /// Makes it the rank of this process, unless that already has one.
    pub fn assume(self) {
        RANK.get_or_init(|| self);
    }

    /// `None` for a process that has joined no job.
    pub fn current() -> Option<Self> {
        RANK.get().copied()
    }
}

/// The path with the rank before its extension, if there are several ranks.
pub fn path_of_rank(path: &Path, rank: usize, ranks: usize) -> PathBuf {
    let Some(stem) = path.file_stem().filter(|_| ranks > 1) else { return path.into() };
    let mut name = stem.to_owned();
    name.push(format!(".rank{rank}"));
    if let Some(extension) = path.extension() {
        name.push(".");
        name.push(extension);
    }
    path.with_file_name(name)
}
