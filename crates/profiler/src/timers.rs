//! What in-kernel timers found, from the sums that each workgroup left.

use std::ops::Range;

use serde::Serialize;

use crate::Statistics;

/// The clock that kernels read.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ShaderClock {
    /// Whether it is one clock for the whole device, and not one for each subgroup.
    pub device_wide: bool,
    /// Its period, if it could be calibrated against timestamps. A GPU that changes its frequency changes this.
    pub nanoseconds_per_tick: Option<f64>,
}

impl ShaderClock {
    #[doc(hidden)]
    pub fn new(device_wide: bool, nanoseconds_per_tick: Option<f64>) -> Self {
        Self { device_wide, nanoseconds_per_tick }
    }
}

/// The passes of one workgroup's invocations through one region.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default)]
pub struct RegionCounters {
    pub count: u64,
    pub total: u64,
    /// These three take a pass of 2^32 ticks or more as 2^32 - 1.
    pub min: u32,
    pub max: u32,
    pub squares: u128,
}

/// One marked region of a kernel, in ticks. A pass is one invocation going from the start mark to the stop mark.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Region {
    /// The name in its marks.
    pub name: String,
    /// The number of passes.
    pub count: u64,
    /// Their sum. Invocations run side by side, so it is far more than the kernel took.
    pub total: u64,
    /// The shortest.
    pub min: u64,
    /// The longest.
    pub max: u64,
    /// Their mean.
    pub mean: f64,
    /// Their standard deviation.
    pub deviation: f64,
    /// Whether a pass took 2^32 ticks or more. Then `min`, `max` and `deviation` are too low; the rest are exact.
    pub saturated: bool,
    /// The spread across workgroups: each one's total, 0 for one that never entered.
    pub workgroups: Statistics,
    /// The workgroup with the greatest total.
    pub slowest_workgroup: u64,
    /// That total over the mean one: 1 if the work is even.
    pub imbalance: f64,
}

impl Region {
    /// `None` if no invocation went through it.
    #[doc(hidden)]
    pub fn of(name: &str, workgroups: &[RegionCounters]) -> Option<Self> {
        let entered = || workgroups.iter().filter(|sums| sums.count > 0);
        let (min, max) = (entered().map(|sums| sums.min).min()?, entered().map(|sums| sums.max).max()?);
        let sum = |part: fn(&RegionCounters) -> u64| entered().map(part).fold(0, u64::saturating_add);
        let (count, total) = (sum(|sums| sums.count), sum(|sums| sums.total));
        let mean = total as f64 / count as f64;
        let squares: f64 = entered().map(|sums| sums.squares as f64).sum();
        let spread: Statistics = workgroups.iter().map(|sums| sums.total as f64).collect();
        Some(Self {
            name: name.into(),
            count,
            total,
            min: min.into(),
            max: max.into(),
            mean,
            deviation: (squares / count as f64 - mean * mean).max(0.0).sqrt(),
            saturated: max == u32::MAX,
            slowest_workgroup: (0..workgroups.len()).rev().max_by_key(|&number| workgroups[number].total)? as u64,
            imbalance: imbalance(&spread),
            workgroups: spread,
        })
    }

    fn passes(&self) -> Statistics {
        let (total, min, max) = (self.total as f64, self.min as f64, self.max as f64);
        Statistics { count: self.count, total, min, max, mean: self.mean, deviation: self.deviation }
    }

    fn merge(&mut self, other: &Self) {
        let mut passes = self.passes();
        passes.merge(&other.passes());
        (self.count, self.mean, self.deviation) = (passes.count, passes.mean, passes.deviation);
        self.total = self.total.saturating_add(other.total);
        (self.min, self.max) = (self.min.min(other.min), self.max.max(other.max));
        self.saturated |= other.saturated;
        if other.workgroups.max > self.workgroups.max {
            self.slowest_workgroup = other.slowest_workgroup;
        }
        self.workgroups.merge(&other.workgroups);
        self.imbalance = imbalance(&self.workgroups);
    }
}

fn imbalance(totals: &Statistics) -> f64 {
    if totals.mean > 0.0 { totals.max / totals.mean } else { 1.0 }
}

/// How the workgroups of a dispatch followed each other. Over several dispatches, each figure is their mean.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Waves {
    /// The most that ran at one time.
    pub concurrent: f64,
    /// The part of the dispatch, at its end, in which no more than half of that many ran: a ragged last wave.
    pub tail: f64,
}

impl Waves {
    /// From each workgroup's start and end on one clock. `None` if the clock did not move.
    #[doc(hidden)]
    pub fn of(lifetimes: &[Range<u64>]) -> Option<Self> {
        let lifetimes = lifetimes.iter().filter(|lifetime| lifetime.start < lifetime.end);
        let mut events: Vec<_> = lifetimes.flat_map(|lifetime| [(lifetime.start, 1), (lifetime.end, -1)]).collect();
        events.sort_unstable();
        let mut running = 0_i64;
        for (_, change) in &mut events {
            running += *change;
            *change = running;
        }
        let concurrent = events.iter().map(|&(_, running)| running).max()?;
        let tail_start = events[events.iter().rposition(|&(_, running)| 2 * running > concurrent)? + 1].0;
        let (first, last) = (events[0].0, events[events.len() - 1].0);
        Some(Self { concurrent: concurrent as f64, tail: (last - tail_start) as f64 / (last - first) as f64 })
    }
}

/// The regions of one kernel, over all its dispatches.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct KernelTimes {
    /// Its label, as in a profile.
    pub kernel: String,
    /// The number of dispatches.
    pub dispatches: u64,
    /// Their workgroups.
    pub workgroups: u64,
    /// Their invocations.
    pub invocations: u64,
    /// Those that were entered, in the order of their first marks.
    pub regions: Vec<Region>,
    /// Absent without a clock for the whole device.
    pub waves: Option<Waves>,
    /// Whether it is in PTX, where timers cannot see. It then has no regions.
    #[serde(skip)]
    pub is_opaque: bool,
}

impl KernelTimes {
    #[doc(hidden)]
    pub fn opaque(kernel: &str) -> Self {
        Self { is_opaque: true, ..Self::new(kernel, 0, 0, Vec::new(), None) }
    }

    #[doc(hidden)]
    pub fn new(kernel: &str, workgroups: u64, size: u64, regions: Vec<Region>, waves: Option<Waves>) -> Self {
        let invocations = workgroups * size;
        Self { kernel: kernel.into(), dispatches: 1, workgroups, invocations, regions, waves, is_opaque: false }
    }

    /// The region with this name, if it was entered.
    pub fn region(&self, name: &str) -> Option<&Region> {
        self.regions.iter().find(|region| region.name == name)
    }

    #[doc(hidden)]
    pub fn merge(&mut self, other: &Self) {
        self.dispatches += other.dispatches;
        self.workgroups += other.workgroups;
        self.invocations += other.invocations;
        for region in &other.regions {
            match self.regions.iter_mut().find(|own| own.name == region.name) {
                Some(own) => own.merge(region),
                None => self.regions.push(region.clone()),
            }
        }
        let share = other.dispatches as f64 / self.dispatches as f64;
        let mix = |own: f64, other: f64| own + share * (other - own);
        self.waves = match (self.waves, other.waves) {
            (Some(a), Some(b)) => {
                Some(Waves { concurrent: mix(a.concurrent, b.concurrent), tail: mix(a.tail, b.tail) })
            }
            (a, b) => a.or(b),
        };
    }

    /// Adds it to the entry of its kernel in a list.
    #[doc(hidden)]
    pub fn add_to(&self, kernels: &mut Vec<Self>) {
        match kernels.iter_mut().find(|other| other.kernel == self.kernel) {
            Some(other) => other.merge(self),
            None => kernels.push(self.clone()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sums(passes: &[u32]) -> RegionCounters {
        RegionCounters {
            count: passes.len() as u64,
            total: passes.iter().map(|&ticks| u64::from(ticks)).sum(),
            min: passes.iter().copied().min().unwrap_or(0),
            max: passes.iter().copied().max().unwrap_or(0),
            squares: passes.iter().map(|&ticks| u128::from(ticks).pow(2)).sum(),
        }
    }

    #[test]
    fn a_region_has_the_figures_of_its_passes_and_shows_an_uneven_workgroup() {
        let region = Region::of("r", &[sums(&[2, 4, 4]), sums(&[]), sums(&[4, 5, 5, 7, 9]), sums(&[])]).unwrap();
        assert_eq!((region.count, region.total, region.min, region.max), (8, 40, 2, 9));
        assert_eq!((region.mean, region.deviation, region.slowest_workgroup, region.imbalance), (5.0, 2.0, 2, 3.0));
        assert_eq!(Region::of("r", &[sums(&[])]), None);

        let mut merged = Region::of("r", &[sums(&[2, 4, 4]), sums(&[])]).unwrap();
        merged.merge(&Region::of("r", &[sums(&[4, 5, 5, 7, 9]), sums(&[])]).unwrap());
        assert_eq!((merged.count, merged.total, merged.min, merged.max, merged.imbalance), (8, 40, 2, 9, 3.0));
        approx::assert_abs_diff_eq!(merged.deviation, 2.0, epsilon = 1e-12);
    }

    #[test]
    fn one_workgroup_too_many_is_a_tail_of_half_the_dispatch() {
        let full = vec![10..20; 4];
        assert_eq!(Waves::of(&[&full[..], &vec![20..30; 4]].concat()), Some(Waves { concurrent: 4.0, tail: 0.0 }));
        assert_eq!(Waves::of(&[&full[..], &vec![20..30; 1]].concat()), Some(Waves { concurrent: 4.0, tail: 0.5 }));
        assert_eq!(Waves::of(&vec![5..5; 3]), None);
    }
}
