//! Reading the records that a timed kernel leaves, which the kernels' `timers.glsl` describes.

use std::ops::Range;

use tefra_kernels::Records;
use tefra_profiler::{KernelTimes, Region, RegionCounters, Waves};

fn from_words(words: &[u32]) -> u128 {
    words.iter().rev().fold(0, |high, &word| high << 32 | u128::from(word))
}

fn sums(words: &[u32]) -> RegionCounters {
    let (count, total) = (from_words(&words[..2]) as u64, from_words(&words[2..4]) as u64);
    RegionCounters { count, total, min: !words[4], max: words[5], squares: from_words(&words[6..9]) }
}

/// When a workgroup ran, if that took less than 2^31 ticks.
fn lifetime(record: &[u32]) -> Range<u64> {
    const TOP: u32 = 1 << 31;
    let began = from_words(&record[..2]) as u64;
    let ended = if record[0] < TOP { record[2] } else { record[3] ^ TOP };
    began..began.saturating_add(ended.wrapping_sub(record[0]).into())
}

pub fn read(kernel: &str, layout: &Records, words: &[u32], has_device_clock: bool) -> KernelTimes {
    let records = || words.chunks(layout.words());
    let region = |(number, name): (usize, &String)| {
        let start = Records::HEADER_WORDS + number * Records::REGION_WORDS;
        Region::of(name, &records().map(|record| sums(&record[start..])).collect::<Vec<_>>())
    };
    let regions = layout.regions.iter().enumerate().filter_map(region).collect();
    let waves = has_device_clock.then(|| Waves::of(&records().map(lifetime).collect::<Vec<_>>())).flatten();
    KernelTimes::new(kernel, layout.workgroups as u64, layout.invocations as u64, regions, waves)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_lifetime_survives_a_wrap_of_the_low_word() {
        for began in [5 << 32, (5 << 32) + (1 << 31) - 20, (6 << 32) - 20_u64] {
            let ends = [10, 30, 25].map(|later| (began + later) as u32);
            let latest = |flip: u32| ends.iter().map(|end| end ^ flip).max().unwrap();
            assert_eq!(
                super::lifetime(&[began as u32, (began >> 32) as u32, latest(0), latest(1 << 31)]),
                began..began + 30
            );
        }
    }
}
