//! A queue's timestamps, as times on the host's clock.

use std::ops::Range;
use std::time::Duration;

use ash::vk;
use tefra_profiler::now;

use crate::Result;
use crate::device::Device;

/// The two clocks drift apart by some microseconds in this time.
const CALIBRATION_LIFE: Duration = Duration::from_millis(250);

/// One moment on both clocks.
#[derive(Clone, Copy)]
struct Anchor {
    ticks: u64,
    host: Duration,
}

pub struct TimestampClock {
    mask: u64,
    nanoseconds_per_tick: f64,
    anchor: Option<Anchor>,
    calibrated: Option<Duration>,
}

impl TimestampClock {
    pub fn new(valid_bits: u32, nanoseconds_per_tick: f32) -> Self {
        let mask = u64::MAX.checked_shr(64 - valid_bits.min(64)).unwrap_or(0);
        Self { mask, nanoseconds_per_tick: nanoseconds_per_tick.into(), anchor: None, calibrated: None }
    }

    /// The time from one timestamp to a later one, across a wrap if there was one.
    pub fn between(&self, from: u64, to: u64) -> Duration {
        Duration::from_nanos((self.signed(to.wrapping_sub(from)).max(0.0) * self.nanoseconds_per_tick) as u64)
    }

    /// A difference of timestamps, as the number of ticks nearest to zero that it can stand for.
    fn signed(&self, difference: u64) -> f64 {
        let ahead = difference & self.mask;
        if ahead <= self.mask / 2 { ahead as f64 } else { -((self.mask - ahead + 1) as f64) }
    }

    /// Reads both clocks at once, if the driver can and the last reading is old.
    pub fn calibrate(&mut self, device: &Device) -> Result<()> {
        let Some(read) = device.calibrate else { return Ok(()) };
        if self.calibrated.is_some_and(|then| now() - then < CALIBRATION_LIFE) {
            return Ok(());
        }
        let info = vk::CalibratedTimestampInfoKHR::default().time_domain(vk::TimeDomainKHR::DEVICE);
        let mut narrowest = Duration::MAX;
        for _ in 0..3 {
            let (mut ticks, mut deviation, before) = (0, 0, now());
            // SAFETY: the extension is enabled, covers the device's clock, and writes one timestamp for one domain.
            let result = unsafe { read(device.raw.handle(), 1, &info, &mut ticks, &mut deviation) };
            let width = now() - before;
            device.check("vkGetCalibratedTimestamps", result.result())?;
            if width < narrowest {
                narrowest = width;
                self.anchor = Some(Anchor { ticks, host: before + width / 2 });
            }
        }
        self.calibrated = Some(now());
        Ok(())
    }

    /// When work began whose first timestamp is `ticks`, given that the host saw it all happen `within` two moments.
    ///
    /// Those moments settle how often the counter has wrapped. They also correct the anchor whenever it puts the work
    /// outside them, which is all the calibration that a device without the extension gets.
    pub fn host_start(&mut self, ticks: u64, length: Duration, within: Range<Duration>) -> Duration {
        let nanoseconds = |time: Duration| time.as_nanos() as f64;
        let start = self.anchor.map_or(within.start, |anchor| {
            let expected = ((nanoseconds(within.start) - nanoseconds(anchor.host)) / self.nanoseconds_per_tick) as i64;
            let late = self.signed(ticks.wrapping_sub(anchor.ticks).wrapping_sub(expected as u64));
            let start = nanoseconds(anchor.host) + (expected as f64 + late) * self.nanoseconds_per_tick;
            Duration::from_nanos(start.round() as u64)
        });
        let possible = start.min(within.end.saturating_sub(length)).max(within.start);
        if possible != start || self.anchor.is_none() {
            self.anchor = Some(Anchor { ticks, host: possible });
        }
        possible
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn micros(count: u64) -> Duration {
        Duration::from_micros(count)
    }

    #[test]
    fn a_duration_is_scaled_and_survives_a_wrap_of_36_bits() {
        let clock = TimestampClock::new(36, 80.0);
        assert_eq!(clock.between((1 << 36) - 10, 15), Duration::from_nanos(2000));
        assert_eq!(clock.between(0xabc << 40 | 5, 0x123 << 40 | 30), Duration::from_nanos(2000));
        assert_eq!(TimestampClock::new(64, 1.0).between(u64::MAX - 2, 7), Duration::from_nanos(10));
    }

    #[test]
    fn a_timestamp_just_before_another_is_not_a_whole_wrap_after_it() {
        assert_eq!(TimestampClock::new(36, 1.0).between(100, 99), Duration::ZERO);
    }

    #[test]
    fn work_is_placed_rightly_many_wraps_after_the_anchor() {
        let mut clock = TimestampClock::new(36, 1.0);
        assert_eq!(clock.host_start(500, micros(1), micros(10)..micros(20)), micros(10));
        let hour = Duration::from_secs(3600);
        let ticks = (500 + hour.as_nanos() as u64) % (1 << 36);
        assert_eq!(clock.host_start(ticks, micros(1), hour..hour + micros(100)), hour + micros(10));
    }

    #[test]
    fn the_anchor_moves_when_work_would_start_before_its_submission_or_end_after_it_was_seen() {
        let mut clock = TimestampClock::new(64, 1000.0);
        clock.host_start(0, micros(1), micros(100)..micros(200));
        assert_eq!(clock.host_start(100, micros(1), micros(230)..micros(300)), micros(230));
        assert_eq!(clock.host_start(200, micros(1), micros(300)..micros(400)), micros(330));
        assert_eq!(clock.host_start(300, micros(10), micros(400)..micros(425)), micros(415));
        assert_eq!(clock.host_start(400, micros(1), micros(500)..micros(600)), micros(515));
    }
}
