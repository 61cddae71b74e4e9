//! Choosing the clock that kernels read, and finding how long its ticks are.

use ash::vk;
use tefra_profiler::ShaderClock;

use crate::Result;
use crate::backend::Vulkan;
use crate::block::MemoryKind;
use crate::frame::Frame;
use crate::pipeline::{Language, Recipe};
use crate::pool::FirstWriter;

const TRIALS: usize = 16;
/// How close the three best trials must be.
const AGREEMENT: f64 = 1.02;

/// Timestamps enclose the kernel's ticks, so every trial is too long, and the least is the best.
fn consensus_period(periods: &mut [f64]) -> Option<f64> {
    periods.sort_by(f64::total_cmp);
    match *periods {
        [best, _, third, ..] if best > 0.0 && third <= best * AGREEMENT => Some(best),
        _ => None,
    }
}

impl Vulkan {
    /// The subgroup's clock, which is the finer, unless it is missing, does not advance, or wraps; then the device's.
    pub fn choose_clock(&self) -> Result<Option<ShaderClock>> {
        let features = &self.device.physical.optional;
        for (device_wide, offered) in [(false, features.subgroup_clock), (true, features.device_clock)] {
            if offered && let Some(clock) = self.try_clock(device_wide)? {
                return Ok(Some(clock));
            }
        }
        Ok(None)
    }

    fn try_clock(&self, device_wide: bool) -> Result<Option<ShaderClock>> {
        let (device, source) = (&self.device, tefra_kernels::clock_shader(device_wide));
        let recipe = Recipe { kernel: &"shader clock".into(), source: &source, language: Language::PLAIN_GLSL };
        let pipeline = self.pipelines.get_or_compile(&[recipe])?.remove(0);
        self.call(|| {
            let result = self.pool.take(MemoryKind::Host, 12, FirstWriter::Other)?;
            let record = |frame: &mut Frame| {
                let (raw, commands, address) = (&device.raw, frame.commands, result.address.to_le_bytes());
                // SAFETY: the frame is recording, and the kernel takes one address, at which it writes three words.
                unsafe {
                    raw.cmd_bind_pipeline(commands, vk::PipelineBindPoint::COMPUTE, pipeline.raw());
                    raw.cmd_push_constants(commands, self.pipelines.layout, vk::ShaderStageFlags::COMPUTE, 0, &address);
                    frame.stamp();
                    raw.cmd_dispatch(commands, 1, 1, 1);
                    frame.stamp();
                }
            };
            let mut periods = Vec::new();
            let trials = if device.physical.can_time(device.compute.family) { TRIALS } else { 1 };
            for _ in 0..trials {
                let (_, time) = self.compute.time_alone(record)?;
                let (mut ticks, mut went_back) = ([0; 8], [0; 4]);
                // SAFETY: the kernel has finished.
                unsafe {
                    result.read(0, &mut ticks);
                    result.read(8, &mut went_back);
                }
                let ticks = u64::from_le_bytes(ticks);
                if ticks == 0 || went_back != [0; 4] {
                    return Ok(None);
                }
                periods.push(time.as_nanos() as f64 / ticks as f64);
            }
            Ok(Some(ShaderClock::new(device_wide, consensus_period(&mut periods))))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::consensus_period;

    #[test]
    fn a_period_needs_three_trials_that_agree_on_a_clock_that_moves() {
        assert_eq!(consensus_period(&mut [3.0, 0.505, 0.5, 0.502]), Some(0.5));
        assert_eq!(consensus_period(&mut [3.0, 0.6, 0.5, 0.5]), None);
        assert_eq!(consensus_period(&mut [0.0, 0.0, 0.0]), None);
    }
}
