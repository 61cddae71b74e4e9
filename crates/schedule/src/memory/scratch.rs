//! Packs temporaries into slabs. A range is reused only from the level after its last use, so reuse needs no barrier.

use std::cmp::Reverse;
use std::collections::BTreeMap;

/// Packing by size compares every pair, so it is tried only for so many temporaries, and only if this much is wasted.
const MAX_COMPARED: usize = 4096;
const MIN_WASTE: usize = 1 << 20;

/// The levels from a temporary's first write to its last use, and its aligned size.
#[derive(Clone, Copy, Debug)]
pub struct Lifetime {
    pub first: u32,
    pub last: u32,
    pub bytes: usize,
}

/// Where a temporary lies.
#[derive(Clone, Copy, Debug, Default)]
pub struct Placement {
    pub slab: usize,
    pub offset: usize,
    /// How many of its bytes served an earlier level.
    pub reused: usize,
}

pub struct Packing {
    pub placements: Vec<Placement>,
    /// The size of each.
    pub slabs: Vec<usize>,
    /// The level at which most bytes are alive.
    pub fullest: u32,
}

/// One allocation of scratch memory.
#[derive(Default)]
struct Slab {
    bytes: usize,
    /// The size of each free range, by its offset.
    free: BTreeMap<usize, usize>,
}

impl Slab {
    /// The smallest free range that will do; else the end, if the slab may grow that far.
    fn take(&mut self, bytes: usize, limit: usize) -> Option<usize> {
        let best = self.free.iter().filter(|&(_, &size)| size >= bytes).min_by_key(|&(_, &size)| size);
        let tail = || self.free.last_key_value().filter(|&(offset, size)| offset + size == self.bytes);
        let (offset, size) = best.or_else(tail).map_or((self.bytes, 0), |(&offset, &size)| (offset, size));
        if offset > 0 && offset + bytes > limit {
            return None;
        }
        self.free.remove(&offset);
        if size > bytes {
            self.free.insert(offset + bytes, size - bytes);
        }
        self.bytes = self.bytes.max(offset + bytes);
        Some(offset)
    }

    fn release(&mut self, offset: usize, bytes: usize) {
        let bytes = bytes + self.free.remove(&(offset + bytes)).unwrap_or(0);
        match self.free.range_mut(..offset).next_back() {
            Some((start, size)) if start + *size == offset => *size += bytes,
            _ => drop(self.free.insert(offset, bytes)),
        }
    }
}

/// Places each temporary as its level comes, as an allocator would. Also returns the most bytes that are alive at once.
fn by_level(lifetimes: &[Lifetime], limit: usize) -> (Packing, usize) {
    let mut events: Vec<_> = lifetimes
        .iter()
        .zip(0..)
        .flat_map(|(lifetime, id)| [(lifetime.first, true, id), (lifetime.last + 1, false, id)])
        .collect();
    events.sort_by_key(|&(level, begins, id): &(u32, bool, usize)| (level, begins, Reverse(lifetimes[id].bytes)));
    let mut placements = vec![Placement::default(); lifetimes.len()];
    let (mut slabs, mut live, mut fullest) = (Vec::<Slab>::new(), 0, (0, 0));
    for (level, begins, id) in events {
        let (bytes, placement) = (lifetimes[id].bytes, &mut placements[id]);
        if !begins {
            slabs[placement.slab].release(placement.offset, bytes);
            live -= bytes;
            continue;
        }
        let before: usize = slabs.iter().map(|slab| slab.bytes).sum();
        let found = slabs.iter_mut().enumerate().find_map(|(number, slab)| Some((number, slab.take(bytes, limit)?)));
        let (slab, offset) = found.unwrap_or_else(|| {
            slabs.push(Slab { bytes, ..Slab::default() });
            (slabs.len() - 1, 0)
        });
        *placement =
            Placement { slab, offset, reused: bytes - (slabs.iter().map(|slab| slab.bytes).sum::<usize>() - before) };
        live += bytes;
        fullest = fullest.max((live, level));
    }
    (Packing { placements, slabs: slabs.iter().map(|slab| slab.bytes).collect(), fullest: fullest.1 }, fullest.0)
}

/// Places the temporaries in one slab, in this order, each as low as those with overlapping lifetimes allow.
fn place_in_order<Key: Ord>(lifetimes: &[Lifetime], key: impl Fn(&Lifetime) -> Key) -> (Vec<Placement>, usize) {
    let mut order: Vec<_> = (0..lifetimes.len()).collect();
    order.sort_by_key(|&id| key(&lifetimes[id]));
    let (mut placements, mut lowest_first) = (vec![Placement::default(); lifetimes.len()], Vec::<usize>::new());
    for id in order {
        let (lifetime, mut offset) = (lifetimes[id], 0);
        for &other in lowest_first
            .iter()
            .filter(|&&other| lifetimes[other].first <= lifetime.last && lifetime.first <= lifetimes[other].last)
        {
            if offset + lifetime.bytes <= placements[other].offset {
                break;
            }
            offset = offset.max(placements[other].offset + lifetimes[other].bytes);
        }
        placements[id].offset = offset;
        lowest_first.insert(lowest_first.partition_point(|&other| placements[other].offset <= offset), id);
    }
    for (id, lifetime) in lifetimes.iter().enumerate() {
        let (mut reached, end) = (placements[id].offset, placements[id].offset + lifetime.bytes);
        for &earlier in lowest_first.iter().filter(|&&other| lifetimes[other].last < lifetime.first) {
            let (from, to) =
                (placements[earlier].offset, end.min(placements[earlier].offset + lifetimes[earlier].bytes));
            placements[id].reused += to.saturating_sub(reached.max(from));
            reached = reached.max(to);
        }
    }
    let bytes = placements
        .iter()
        .zip(lifetimes)
        .map(|(placement, lifetime)| placement.offset + lifetime.bytes)
        .max()
        .unwrap_or(0);
    (placements, bytes)
}

/// The tightest of a few packings, in slabs of at most `limit` bytes unless one temporary is larger.
pub fn pack(lifetimes: &[Lifetime], limit: usize) -> Packing {
    let (mut packing, least) = by_level(lifetimes, limit);
    for by_length in [true, false] {
        let total: usize = packing.slabs.iter().sum();
        if lifetimes.len() > MAX_COMPARED || total < least + MIN_WASTE {
            break;
        }
        // Saved activations nest like a stack, which placing the longest lifetimes first fills without a hole.
        let (placements, bytes) = place_in_order(lifetimes, |lifetime| {
            Reverse((by_length.then_some(lifetime.last - lifetime.first), lifetime.bytes))
        });
        if bytes < total && bytes <= limit {
            (packing.placements, packing.slabs) = (placements, vec![bytes]);
        }
    }
    packing
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn lifetimes(list: &[(u32, u32, usize)]) -> Vec<Lifetime> {
        list.iter().map(|&(first, last, mib)| Lifetime { first, last, bytes: mib << 20 }).collect()
    }

    #[test]
    fn a_hole_that_is_too_small_for_what_comes_later_is_avoided() {
        let lifetimes = lifetimes(&[(0, 1, 4), (1, 3, 2), (2, 3, 6)]);
        assert_eq!(by_level(&lifetimes, usize::MAX).0.slabs, [12 << 20]);
        let packing = pack(&lifetimes, usize::MAX);
        assert_eq!(packing.slabs, [8 << 20]);
        assert_eq!(packing.placements.iter().map(|placement| placement.reused >> 20).collect::<Vec<_>>(), [0, 0, 4]);
    }

    proptest! {
        #![proptest_config(crate::tests::config())]

        #[test]
        fn temporaries_that_live_together_never_share_a_byte(
            drawn in prop::collection::vec((0..20_u32, 0..8_u32, 1..10_usize), 1..40),
            limit in prop::sample::select(&[40 << 20, usize::MAX][..]),
        ) {
            let drawn: Vec<_> = drawn.into_iter().map(|(first, length, mib)| (first, first + length, mib)).collect();
            let lifetimes = lifetimes(&drawn);
            let Packing { placements, slabs, .. } = pack(&lifetimes, limit);
            assert!(slabs.iter().all(|&bytes| bytes <= limit));
            for (id, (lifetime, placement)) in lifetimes.iter().zip(&placements).enumerate() {
                assert!(placement.offset + lifetime.bytes <= slabs[placement.slab]);
                for (other, its) in lifetimes.iter().zip(&placements).take(id) {
                    let in_time = lifetime.first <= other.last && other.first <= lifetime.last;
                    let in_place =
                        placement.offset < its.offset + other.bytes && its.offset < placement.offset + lifetime.bytes;
                    assert!(!(in_time && in_place && placement.slab == its.slab), "{lifetime:?} and {other:?}");
                }
            }
        }
    }
}
