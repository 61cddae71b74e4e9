//! Packing temporaries into slabs. A range is reused only from the level after its last use, so that reuse never needs a
//! barrier of its own.

use std::cmp::Reverse;
use std::collections::BTreeMap;

/// Packing by size compares every pair, so it is tried only for so many temporaries, and only to win back this much.
const MOST_COMPARED: usize = 4096;
const LEAST_WASTE: usize = 1 << 20;

/// The levels from a temporary's first write to its last use, and its aligned size.
#[derive(Clone, Copy, Debug)]
pub struct Life {
    pub first: u32,
    pub last: u32,
    pub bytes: usize,
}

/// Where a temporary lies.
#[derive(Clone, Copy, Debug, Default)]
pub struct Spot {
    pub slab: usize,
    pub offset: usize,
    /// How many of its bytes served an earlier level.
    pub reused: usize,
}

pub struct Packing {
    pub spots: Vec<Spot>,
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

    fn give_back(&mut self, offset: usize, bytes: usize) {
        let bytes = bytes + self.free.remove(&(offset + bytes)).unwrap_or(0);
        match self.free.range_mut(..offset).next_back() {
            Some((start, size)) if start + *size == offset => *size += bytes,
            _ => drop(self.free.insert(offset, bytes)),
        }
    }
}

/// Places each temporary as its level comes, as an allocator would. Also returns the most bytes that are alive at once.
fn by_level(lives: &[Life], limit: usize) -> (Packing, usize) {
    let mut events: Vec<_> =
        lives.iter().zip(0..).flat_map(|(life, id)| [(life.first, true, id), (life.last + 1, false, id)]).collect();
    events.sort_by_key(|&(level, begins, id): &(u32, bool, usize)| (level, begins, Reverse(lives[id].bytes)));
    let mut spots = vec![Spot::default(); lives.len()];
    let (mut slabs, mut live, mut fullest) = (Vec::<Slab>::new(), 0, (0, 0));
    for (level, begins, id) in events {
        let (bytes, spot) = (lives[id].bytes, &mut spots[id]);
        if !begins {
            slabs[spot.slab].give_back(spot.offset, bytes);
            live -= bytes;
            continue;
        }
        let before: usize = slabs.iter().map(|slab| slab.bytes).sum();
        let found = slabs.iter_mut().enumerate().find_map(|(number, slab)| Some((number, slab.take(bytes, limit)?)));
        let (slab, offset) = found.unwrap_or_else(|| {
            slabs.push(Slab { bytes, ..Slab::default() });
            (slabs.len() - 1, 0)
        });
        *spot = Spot { slab, offset, reused: bytes - (slabs.iter().map(|slab| slab.bytes).sum::<usize>() - before) };
        live += bytes;
        fullest = fullest.max((live, level));
    }
    (Packing { spots, slabs: slabs.iter().map(|slab| slab.bytes).collect(), fullest: fullest.1 }, fullest.0)
}

/// Places the temporaries in one slab, in this order, each as low as those beside it in time allow.
fn in_order<Key: Ord>(lives: &[Life], key: impl Fn(&Life) -> Key) -> (Vec<Spot>, usize) {
    let mut order: Vec<_> = (0..lives.len()).collect();
    order.sort_by_key(|&id| key(&lives[id]));
    let (mut spots, mut lowest_first) = (vec![Spot::default(); lives.len()], Vec::<usize>::new());
    for id in order {
        let (life, mut offset) = (lives[id], 0);
        for &other in
            lowest_first.iter().filter(|&&other| lives[other].first <= life.last && life.first <= lives[other].last)
        {
            if offset + life.bytes <= spots[other].offset {
                break;
            }
            offset = offset.max(spots[other].offset + lives[other].bytes);
        }
        spots[id].offset = offset;
        lowest_first.insert(lowest_first.partition_point(|&other| spots[other].offset <= offset), id);
    }
    for (id, life) in lives.iter().enumerate() {
        let (mut reached, end) = (spots[id].offset, spots[id].offset + life.bytes);
        for &earlier in lowest_first.iter().filter(|&&other| lives[other].last < life.first) {
            let (from, to) = (spots[earlier].offset, end.min(spots[earlier].offset + lives[earlier].bytes));
            spots[id].reused += to.saturating_sub(reached.max(from));
            reached = reached.max(to);
        }
    }
    let bytes = spots.iter().zip(lives).map(|(spot, life)| spot.offset + life.bytes).max().unwrap_or(0);
    (spots, bytes)
}

/// The tightest of a few packings, in slabs of at most `limit` bytes unless one temporary is larger.
pub fn pack(lives: &[Life], limit: usize) -> Packing {
    let (mut packing, least) = by_level(lives, limit);
    for by_length in [true, false] {
        let total: usize = packing.slabs.iter().sum();
        if lives.len() > MOST_COMPARED || total < least + LEAST_WASTE {
            break;
        }
        // What the backward pass needs nests like a stack, which the longest lives first fill without a hole.
        let (spots, bytes) = in_order(lives, |life| Reverse((by_length.then_some(life.last - life.first), life.bytes)));
        if bytes < total && bytes <= limit {
            (packing.spots, packing.slabs) = (spots, vec![bytes]);
        }
    }
    packing
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn lives(list: &[(u32, u32, usize)]) -> Vec<Life> {
        list.iter().map(|&(first, last, mib)| Life { first, last, bytes: mib << 20 }).collect()
    }

    #[test]
    fn a_hole_that_is_too_small_for_what_comes_later_is_avoided() {
        let lives = lives(&[(0, 1, 4), (1, 3, 2), (2, 3, 6)]);
        assert_eq!(by_level(&lives, usize::MAX).0.slabs, [12 << 20]);
        let packing = pack(&lives, usize::MAX);
        assert_eq!(packing.slabs, [8 << 20]);
        assert_eq!(packing.spots.iter().map(|spot| spot.reused >> 20).collect::<Vec<_>>(), [0, 0, 4]);
    }

    proptest! {
        #![proptest_config(crate::tests::config())]

        #[test]
        fn temporaries_that_live_together_never_share_a_byte(
            drawn in prop::collection::vec((0..20_u32, 0..8_u32, 1..10_usize), 1..40),
            limit in prop::sample::select(&[40 << 20, usize::MAX][..]),
        ) {
            let lives = lives(&Vec::from_iter(drawn.iter().map(|&(first, length, mib)| (first, first + length, mib))));
            let Packing { spots, slabs, .. } = pack(&lives, limit);
            assert!(slabs.iter().all(|&bytes| bytes <= limit));
            for (id, (life, spot)) in lives.iter().zip(&spots).enumerate() {
                assert!(spot.offset + life.bytes <= slabs[spot.slab]);
                for (other, its) in lives.iter().zip(&spots).take(id) {
                    let in_time = life.first <= other.last && other.first <= life.last;
                    let in_place = spot.offset < its.offset + other.bytes && its.offset < spot.offset + life.bytes;
                    assert!(!(in_time && in_place && spot.slab == its.slab), "{life:?} and {other:?}");
                }
            }
        }
    }
}
