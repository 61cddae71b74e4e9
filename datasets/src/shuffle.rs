//! The order of an epoch. Saved runs resume by it, so it must never change.

/// The increment of SplitMix64 (Steele, Lea and Flood, 2014).
const GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;

/// The output of SplitMix64 at a position in a seed's sequence.
pub fn split_mix(seed: u64, position: u64) -> u64 {
    let state = seed.wrapping_add(GAMMA.wrapping_mul(position.wrapping_add(1)));
    let state = (state ^ (state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let state = (state ^ (state >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    state ^ (state >> 31)
}

/// The number below `end` at a position in a seed's sequence.
pub fn below(end: usize, seed: u64, position: u64) -> usize {
    ((u128::from(split_mix(seed, position)) * end as u128) >> 64) as usize
}

/// A Fisher-Yates shuffle that depends only on the length, the seed and the epoch.
pub fn shuffle(order: &mut [usize], seed: u64, epoch: usize) {
    let key = split_mix(seed, epoch as u64);
    for last in (1..order.len()).rev() {
        order.swap(last, below(last + 1, key, last as u64));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn the_order_is_the_same_in_every_release() {
        assert_eq!(split_mix(0, 0), 0xe220_a839_7b1d_cdaf);
        let mut order = [0, 1, 2, 3, 4, 5, 6, 7];
        shuffle(&mut order, 7, 2);
        assert_eq!(order, [4, 3, 5, 7, 6, 0, 2, 1]);
    }

    #[test]
    fn every_order_is_about_as_likely() {
        let mut counts = HashMap::new();
        for epoch in 0..6000 {
            let mut order = [0, 1, 2];
            shuffle(&mut order, 0, epoch);
            *counts.entry(order).or_insert(0) += 1;
        }
        assert!(counts.len() == 6 && counts.values().all(|count| (880..1120).contains(count)), "{counts:?}");
    }
}
