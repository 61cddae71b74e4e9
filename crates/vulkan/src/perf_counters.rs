//! A device's hardware counters, as `VK_KHR_performance_query` lists them.

use ash::prelude::VkResult;
use ash::{khr, vk};
use tefra_profiler::Probe;
use tefra_profiler::metrics::Metric;

use crate::instance::Instance;
use crate::physical::{Physical, text};

pub struct PerfCounter {
    name: String,
    description: String,
    unit: vk::PerformanceCounterUnitKHR,
    storage: vk::PerformanceCounterStorageKHR,
}

impl PerfCounter {
    fn list(api: &khr::performance_query::Instance, device: vk::PhysicalDevice, family: u32) -> VkResult<Vec<Self>> {
        // SAFETY: the device has the extension, and both lists are as long as it says.
        let (counters, descriptions) = unsafe {
            let count = api.enumerate_physical_device_queue_family_performance_query_counters_len(device, family)?;
            let (mut counters, mut texts) = (vec![Default::default(); count], vec![Default::default(); count]);
            api.enumerate_physical_device_queue_family_performance_query_counters(
                device,
                family,
                &mut counters,
                &mut texts,
            )?;
            (counters, texts)
        };
        let counter = |(counter, about): (&vk::PerformanceCounterKHR, &vk::PerformanceCounterDescriptionKHR)| {
            let mut description = text(about.description_as_c_str());
            if about.flags.contains(vk::PerformanceCounterDescriptionFlagsKHR::CONCURRENTLY_IMPACTED) {
                description += " (other processes' work counts too)";
            }
            Self { name: text(about.name_as_c_str()), description, unit: counter.unit, storage: counter.storage }
        };
        Ok(counters.iter().zip(&descriptions).map(counter).collect())
    }

    pub fn add_to(&self, metrics: &mut Vec<Metric>, index: u32) {
        use vk::PerformanceCounterUnitKHR as Unit;
        let (unit, adds_up) = match self.unit {
            Unit::PERCENTAGE => ("%", false),
            Unit::NANOSECONDS => ("ns", true),
            Unit::BYTES => ("B", true),
            Unit::BYTES_PER_SECOND => ("B/s", false),
            Unit::KELVIN => ("K", false),
            Unit::WATTS => ("W", false),
            Unit::VOLTS => ("V", false),
            Unit::AMPS => ("A", false),
            Unit::HERTZ => ("Hz", false),
            Unit::CYCLES => ("cycles", true),
            // A plain number is a count if it is an integer, and as a rule a ratio if not.
            _ => {
                use vk::PerformanceCounterStorageKHR as Storage;
                ("", ![Storage::FLOAT32, Storage::FLOAT64].contains(&self.storage))
            }
        };
        Metric::add_from_driver(metrics, Probe::Counter(index), [&self.name, unit, &self.description], adds_up);
    }

    pub fn value(&self, result: vk::PerformanceCounterResultKHR) -> Option<f64> {
        use vk::PerformanceCounterStorageKHR as Storage;
        // SAFETY: the storage says which member of the union is set.
        Some(unsafe {
            match self.storage {
                Storage::INT32 => result.int32.into(),
                Storage::INT64 => result.int64 as f64,
                Storage::UINT32 => result.uint32.into(),
                Storage::UINT64 => result.uint64 as f64,
                Storage::FLOAT32 => result.float32.into(),
                Storage::FLOAT64 => result.float64,
                _ => return None,
            }
        })
    }
}

/// The counters of one queue family.
pub struct PerfCounters {
    pub counters: Vec<PerfCounter>,
    pub family: u32,
    physical: vk::PhysicalDevice,
    api: khr::performance_query::Instance,
}

impl PerfCounters {
    /// Those of the best compute family that has any, on a device that has the extension.
    pub fn find(instance: &Instance, physical: &Physical) -> VkResult<Option<Self>> {
        let api = khr::performance_query::Instance::new(&instance.entry, &instance.raw);
        let computes = |&family: &usize| physical.families[family].queue_flags.contains(vk::QueueFlags::COMPUTE);
        for family in physical.compute_family().into_iter().chain((0..physical.families.len()).filter(computes)) {
            let counters = PerfCounter::list(&api, physical.handle, family as u32)?;
            if !counters.is_empty() {
                return Ok(Some(Self { counters, family: family as u32, physical: physical.handle, api }));
            }
        }
        Ok(None)
    }

    pub fn choose<'a>(&self, indices: &'a [u32]) -> vk::QueryPoolPerformanceCreateInfoKHR<'a> {
        let exists = |&index: &u32| (index as usize) < self.counters.len();
        assert!(!indices.is_empty() && indices.iter().all(exists), "{indices:?} are not this device's counters");
        vk::QueryPoolPerformanceCreateInfoKHR::default().queue_family_index(self.family).counter_indices(indices)
    }

    /// The number of passes needed to collect these counters.
    pub fn passes(&self, indices: &[u32]) -> u32 {
        let chosen = self.choose(indices);
        // SAFETY: the family has these counters.
        unsafe { self.api.get_physical_device_queue_family_performance_query_passes(self.physical, &chosen) }
    }
}
