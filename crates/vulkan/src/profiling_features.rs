//! A device's optional features for profiling inside kernels, and how to enable them.

use std::ffi::CStr;

use ash::{khr, vk};

use crate::instance::Instance;
use crate::perf_counters::PerfCounter;
use crate::physical::Physical;

/// The default is none.
#[derive(Default)]
pub struct ProfilingFeatures {
    pub subgroup_clock: bool,
    pub device_clock: bool,
    /// Whether a query can count invocations.
    pub invocations: bool,
    /// Whether it has `VK_KHR_performance_query`, enabled or not.
    pub has_counters: bool,
    /// The queue family that has hardware counters, with its counters. They are listed only while metrics are enabled,
    /// because the family may be a slower one.
    pub counters: Option<(u32, Vec<PerfCounter>)>,
}

/// The structures that enable the features, which must outlive the call that creates the device.
#[derive(Default)]
pub struct ProfilingFeatureChain {
    clocks: vk::PhysicalDeviceShaderClockFeaturesKHR<'static>,
    counters: vk::PhysicalDevicePerformanceQueryFeaturesKHR<'static>,
}

impl ProfilingFeatures {
    pub fn of(instance: &Instance, physical: &Physical, wants_counters: bool) -> Result<Self, vk::Result> {
        if physical.min_spec {
            return Ok(Self::default());
        }
        // SAFETY: the handle came from this instance.
        let extensions = unsafe { instance.raw.enumerate_device_extension_properties(physical.handle) }?;
        let has = |name: &CStr| extensions.iter().any(|extension| extension.extension_name_as_c_str() == Ok(name));
        let ProfilingFeatureChain { mut clocks, mut counters } = ProfilingFeatureChain::default();
        let mut features = vk::PhysicalDeviceFeatures2::default();
        if has(khr::shader_clock::NAME) {
            features = features.push_next(&mut clocks);
        }
        if has(khr::performance_query::NAME) {
            features = features.push_next(&mut counters);
        }
        // SAFETY: the chain holds only structures of the device's extensions.
        unsafe { instance.raw.get_physical_device_features2(physical.handle, &mut features) };
        let mut supported = Self {
            invocations: features.features.pipeline_statistics_query == vk::TRUE,
            subgroup_clock: clocks.shader_subgroup_clock == vk::TRUE,
            device_clock: clocks.shader_device_clock == vk::TRUE,
            has_counters: counters.performance_counter_query_pools == vk::TRUE,
            counters: None,
        };
        if supported.has_counters && wants_counters {
            let computes = |&family: &usize| physical.families[family].queue_flags.contains(vk::QueueFlags::COMPUTE);
            for family in physical.compute_family().into_iter().chain((0..physical.families.len()).filter(computes)) {
                let counters = PerfCounter::list(instance, physical.handle, family as u32)?;
                if !counters.is_empty() {
                    supported.counters = Some((family as u32, counters));
                    break;
                }
            }
        }
        Ok(supported)
    }

    pub fn enable<'a>(
        &self,
        mut info: vk::DeviceCreateInfo<'a>,
        features: &'a mut ProfilingFeatureChain,
        extensions: &mut Vec<&'static CStr>,
    ) -> vk::DeviceCreateInfo<'a> {
        let ProfilingFeatureChain { clocks, counters } = features;
        if self.subgroup_clock || self.device_clock {
            *clocks = clocks.shader_subgroup_clock(self.subgroup_clock).shader_device_clock(self.device_clock);
            info = info.push_next(clocks);
            extensions.push(khr::shader_clock::NAME);
        }
        if self.counters.is_some() {
            *counters = counters.performance_counter_query_pools(true);
            info = info.push_next(counters);
            extensions.push(khr::performance_query::NAME);
        }
        info
    }
}
