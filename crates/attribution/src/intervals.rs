//! Sets of time ranges, and the division of time among ranges that overlap.

use std::ops::Range;

/// Nanoseconds from the start of a report's window.
pub type TimeRange = Range<u64>;

/// Sorted ranges, none of which is empty or touches another.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct IntervalSet(Vec<TimeRange>);

impl FromIterator<TimeRange> for IntervalSet {
    fn from_iter<I: IntoIterator<Item = TimeRange>>(ranges: I) -> Self {
        let mut ranges: Vec<_> = ranges.into_iter().filter(|range| !range.is_empty()).collect();
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.dedup_by(|next, kept| {
            let joins = next.start <= kept.end;
            if joins {
                kept.end = kept.end.max(next.end);
            }
            joins
        });
        Self(ranges)
    }
}

impl IntervalSet {
    pub fn ranges(&self) -> &[TimeRange] {
        &self.0
    }

    pub fn length(&self) -> u64 {
        self.0.iter().map(|range| range.end - range.start).sum()
    }

    /// The parts of `range` that are not covered.
    pub fn gaps(&self, range: &TimeRange) -> Self {
        let first = self.0.partition_point(|covered| covered.end <= range.start);
        let (mut gaps, mut from) = (Vec::new(), range.start);
        for covered in self.0[first..].iter().take_while(|covered| covered.start < range.end) {
            gaps.push(from..covered.start);
            from = covered.end;
        }
        gaps.push(from..range.end);
        gaps.retain(|gap| !gap.is_empty());
        Self(gaps)
    }

    pub fn without(&self, other: &Self) -> Self {
        Self(self.0.iter().flat_map(|range| other.gaps(range).0).collect())
    }
}

/// Each range's nanoseconds, when every instant is divided equally among the ranges that contain it. They add up to the
/// length of the union.
pub fn apportion(ranges: &[TimeRange]) -> Vec<f64> {
    let mut edges = Vec::with_capacity(2 * ranges.len());
    for (index, range) in ranges.iter().enumerate().filter(|(_, range)| !range.is_empty()) {
        edges.extend([(range.start, true, index), (range.end, false, index)]);
    }
    edges.sort_unstable();
    // `earned` is what a range would have got had it been open from the start.
    let (mut shares, mut earned, mut reached, mut open) = (vec![0.0; ranges.len()], 0.0, 0, 0_usize);
    for (moment, opens, index) in edges {
        if open > 0 {
            earned += (moment - reached) as f64 / open as f64;
        }
        reached = moment;
        shares[index] += if opens { -earned } else { earned };
        open = if opens { open + 1 } else { open - 1 };
    }
    shares
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interval_set_merges_what_touches_and_subtracts_exactly() {
        let set = IntervalSet::from_iter([20..30, 0..5, 5..10, 22..25, 40..40]);
        assert_eq!((set.ranges(), set.length()), (&[0..10, 20..30][..], 20));
        assert_eq!(set.gaps(&(3..35)).ranges(), [10..20, 30..35]);
        assert_eq!(set.without(&IntervalSet::from_iter([2..4, 8..25])).ranges(), [0..2, 4..8, 25..30]);
    }

    #[test]
    fn a_moment_is_shared_equally_among_the_ranges_that_contain_it() {
        assert_eq!(apportion(&[0..10, 6..16, 7..7, 20..21]), [8.0, 8.0, 0.0, 1.0]);
    }
}
