//! The autotuner's cache, in memory and on disk.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use tefra_plan::{DeviceReport, DiskCache};

use super::trial::GemmProblem;

/// The outcome of tuning a problem. Numbers are indices into its tiles.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Won {
        winner: usize,
        /// Those that gave other bits.
        refused: Vec<usize>,
        /// Those that were dropped for spilling registers.
        spilling: Vec<usize>,
    },
    /// This budget ran out before its turn.
    OutOfBudget { under: Duration },
}

impl Outcome {
    fn print(&self) -> String {
        match self {
            Self::Won { winner, refused, spilling } => {
                let list = |places: &[usize]| String::from_iter(places.iter().map(|place| format!(" {place}")));
                format!("won {winner}{};{}", list(refused), list(spilling))
            }
            Self::OutOfBudget { under } => format!("untried {}", under.as_nanos()),
        }
    }

    fn parse(text: &str, tiles: usize) -> Option<Self> {
        let (kind, numbers) = text.split_once(' ')?;
        if kind == "untried" {
            return Some(Self::OutOfBudget { under: Duration::from_nanos(numbers.parse().ok()?) });
        }
        let place = |number: &str| number.parse().ok().filter(|&place| place < tiles);
        let list = |text: &str| text.split_whitespace().map(place).collect::<Option<Vec<usize>>>();
        let (places, spilling) = numbers.split_once(';').and_then(|(first, second)| list(first).zip(list(second)))?;
        let (&winner, refused) = places.split_first()?;
        (kind == "won" && !refused.contains(&winner)).then(|| Self::Won { winner, refused: refused.into(), spilling })
    }
}

pub struct TuningCache {
    /// Used where the disk cannot be written.
    recent: HashMap<u128, Outcome>,
    disk: DiskCache,
}

impl TuningCache {
    pub fn new(folder: Option<PathBuf>) -> Self {
        Self { recent: HashMap::new(), disk: DiskCache::new(folder) }
    }

    /// Another release, device, driver or list of candidates gives another key.
    pub fn key(device: &DeviceReport, problem: &GemmProblem) -> u128 {
        let release = env!("CARGO_PKG_VERSION");
        DiskCache::key(&format!("tuning by {release}: {:?}", (&device.name, &device.driver, problem)))
    }

    /// The outcome for a problem with so many tiles. A damaged file is none.
    pub fn load(&self, key: u128, tiles: usize) -> Option<Outcome> {
        let from_disk = || Outcome::parse(str::from_utf8(&self.disk.load(key)?).ok()?, tiles);
        self.recent.get(&key).cloned().or_else(from_disk)
    }

    pub fn keep(&mut self, key: u128, outcome: &Outcome) {
        const MAX_RECENT: usize = 4096;
        if self.recent.len() == MAX_RECENT {
            self.recent.clear();
        }
        self.recent.insert(key, outcome.clone());
        self.disk.store(key, outcome.print().as_bytes());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outcome_is_read_as_it_was_written_and_one_that_makes_no_sense_is_not() {
        let untried = Outcome::OutOfBudget { under: Duration::from_millis(1500) };
        for outcome in [untried, Outcome::Won { winner: 2, refused: vec![1, 3], spilling: vec![0] }] {
            assert_eq!(Outcome::parse(&outcome.print(), 4), Some(outcome));
        }
        for bad in ["", "won", "won ", "won 1", "won 4;", "won 1; 4", "won 1 1;", "won -1;", "lost 1;", "untried soon"]
        {
            assert_eq!(Outcome::parse(bad, 4), None, "{bad}");
        }
    }
}
