//! A physical device's features and limits, and those of them that Tefra uses. Nothing here opens a device.

use std::ffi::CStr;

use ash::{Entry, ext, khr, vk};
use tefra_plan::{
    ALIGNMENT, Capabilities, DeviceReport, DotProperties, Feature, GpuLimits, Heap, IntegerUnits, Native, Subgroups,
    Unavailable,
};

use crate::architecture::Identity;
use crate::matrices::{Matrices, Query};
use crate::options::Options;
use crate::reported::Reported;
use crate::visibility::Address;

/// The most push constants that a kernel gets, whatever the device allows.
pub const MAX_PUSH_BYTES: usize = 256;

/// The specification's least `maxMemoryAllocationSize`.
const MINIMUM_BUFFER_BYTES: u64 = 1 << 30;

const REQUIRED: [&str; 3] = ["bufferDeviceAddress", "scalarBlockLayout", "timelineSemaphore"];

/// The optional features that a device is opened with. The default is none.
#[derive(Clone, Copy, Default)]
pub struct OptionalFeatures {
    pub int64: bool,
    pub storage8: bool,
    pub storage16: bool,
    pub special_floats: bool,
    pub host_query_reset: bool,
    pub statistics: bool,
    pub subgroup_clock: bool,
    pub device_clock: bool,
    /// A query can count a dispatch's threads.
    pub invocations: bool,
    /// It has `VK_KHR_performance_query`, which is enabled only along with metrics.
    pub perf_counters: bool,
    /// Set if there is `shaderIntegerDotProduct`.
    pub dot: Option<DotProperties>,
    /// Subgroups can shuffle, and a pipeline can ask for full ones.
    pub full_subgroups: bool,
    /// What custom kernels may do with subgroups.
    pub subgroup_operations: vk::SubgroupFeatureFlags,
    pub subgroup_int64: bool,
    pub dynamic_broadcast: bool,
    /// The least and the greatest width that a pipeline can ask for.
    pub subgroup_range: Option<(usize, usize)>,
    /// The extension that reads the device's clock from the host.
    pub calibration: Option<&'static CStr>,
    pub matrices: Matrices,
}

pub fn text<E>(name: Result<&CStr, E>) -> String {
    name.unwrap_or_default().to_string_lossy().into_owned()
}

/// One enumerated device, as Tefra will treat it: under `TEFRA_MIN_SPEC`, with the specification's minimum limits.
#[derive(Clone)]
pub struct Physical {
    pub handle: vk::PhysicalDevice,
    pub properties: vk::PhysicalDeviceProperties,
    pub memory: vk::PhysicalDeviceMemoryProperties,
    pub families: Vec<vk::QueueFamilyProperties>,
    pub optional: OptionalFeatures,
    pub identity: Identity,
    pub address: Address,
    /// The variable that hides it, with its value.
    pub hidden_by: Option<String>,
    /// Whether it has `VK_EXT_memory_budget`.
    pub has_budget: bool,
    pub max_buffer_bytes: usize,
    /// Whether the portability subset must be enabled.
    pub portability: bool,
    pub min_spec: bool,
    pub submission_flops: u64,
    pub native: Native,
    index: usize,
    driver: String,
    required: [bool; 3],
    subgroup_size: usize,
    subgroups_per_workgroup: usize,
    unused_matrices: Option<&'static str>,
}

impl Physical {
    pub fn describe(
        entry: &Entry,
        instance: &ash::Instance,
        handle: vk::PhysicalDevice,
        index: usize,
        options: &Options,
        layer: Option<u32>,
    ) -> Result<Self, vk::Result> {
        // SAFETY: the handle came from this instance.
        let (extensions, memory, families) = unsafe {
            (
                instance.enumerate_device_extension_properties(handle)?,
                instance.get_physical_device_memory_properties(handle),
                instance.get_physical_device_queue_family_properties(handle),
            )
        };
        let has = |name: &CStr| extensions.iter().any(|extension| extension.extension_name_as_c_str() == Ok(name));
        let reported = Reported::query(instance, handle, has);
        let query = Query { entry, instance, handle, has: &has, layer };
        let calibration = [khr::calibrated_timestamps::NAME, ext::calibrated_timestamps::NAME]
            .into_iter()
            .find(|name| has(name) && calibrates_device_clock(&query, name));
        let min_spec = options.min_spec;
        let mut optional = if min_spec { OptionalFeatures::default() } else { reported.optional(calibration) };
        if optional.full_subgroups && optional.storage16 && !options.no_tensor_cores {
            optional.matrices = query.matrices(&reported.v12_features);
            optional.matrices.elements &= reported.base.api_version >= vk::API_VERSION_1_3 && !options.no_matrix2;
        }
        let identity = reported.identity();
        let unused_matrices =
            identity.objection_to_matrices().filter(|_| optional.matrices.any() && !options.any_tensor_cores);
        if unused_matrices.is_some() {
            optional.matrices = Matrices::default();
        }
        let max_buffer_bytes = if min_spec { MINIMUM_BUFFER_BYTES } else { reported.max_buffer_bytes() };
        let features = &reported.v12_features;
        Ok(Self {
            handle,
            properties: reported.base,
            memory,
            families,
            optional,
            submission_flops: options.submission_flops.unwrap_or(identity.submission_flops()),
            identity,
            address: reported.address(),
            hidden_by: None,
            has_budget: has(ext::memory_budget::NAME) && !min_spec,
            max_buffer_bytes: max_buffer_bytes as usize / ALIGNMENT * ALIGNMENT,
            portability: has(khr::portability_subset::NAME),
            min_spec,
            native: crate::native::support::detect(&reported.base, has, options),
            index,
            driver: reported.driver(),
            required: [features.buffer_device_address, features.scalar_block_layout, features.timeline_semaphore]
                .map(|present| present == vk::TRUE),
            subgroup_size: reported.v11.subgroup_size as usize,
            subgroups_per_workgroup: reported.widths.max_compute_workgroup_subgroups as usize,
            unused_matrices,
        })
    }

    pub fn name(&self) -> String {
        self.identity.name.clone()
    }

    /// What differs between any two drivers or chips that might compile a kernel differently.
    pub fn driver_identity(&self) -> ([u8; 16], [u32; 3]) {
        let properties = &self.properties;
        (properties.pipeline_cache_uuid, [properties.vendor_id, properties.device_id, properties.driver_version])
    }

    /// The family of the queue that runs kernels. One without graphics costs less per submission.
    pub fn compute_family(&self) -> Option<usize> {
        let has = |family: usize, flag| self.families[family].queue_flags.contains(flag);
        let untimed = |family: usize| !self.can_time(family as u32);
        let computing = (0..self.families.len()).filter(|&family| has(family, vk::QueueFlags::COMPUTE));
        computing.min_by_key(|&family| (untimed(family), has(family, vk::QueueFlags::GRAPHICS)))
    }

    /// Whether a family's work can be timed. Only the host can reset the queries of a queue that merely copies.
    pub fn can_time(&self, family: u32) -> bool {
        let family = &self.families[family as usize];
        family.timestamp_valid_bits > 0
            && (family.queue_flags.contains(vk::QueueFlags::COMPUTE) || self.optional.host_query_reset)
    }

    pub fn unusable(&self) -> Option<Unavailable> {
        if let Some(setting) = self.hidden_by.clone() {
            return Some(Unavailable::Hidden { device: self.name(), setting });
        }
        let feature = REQUIRED.into_iter().zip(self.required).find(|(_, present)| !present).map(|(name, _)| name);
        let feature = feature.or(self.compute_family().is_none().then_some("VK_QUEUE_COMPUTE_BIT"))?;
        Some(Unavailable::MissingFeature { device: self.name(), feature: feature.into() })
    }

    /// What kernels may assume, with subgroups of the default width or of one that is asked for.
    pub fn limits(&self, width: Option<usize>) -> GpuLimits {
        if self.min_spec {
            return GpuLimits::MINIMUM;
        }
        let (limits, optional) = (&self.properties.limits, &self.optional);
        let preferred = self.identity.preferred_subgroup().filter(|_| optional.subgroup_range.is_some());
        let mut width = width.or(preferred).unwrap_or(self.subgroup_size);
        let mut invocations = limits.max_compute_work_group_invocations.min(limits.max_compute_work_group_size[0]);
        if let Some((least, most)) = optional.subgroup_range {
            width = width.min(most).max(least);
            invocations = invocations.min(width.saturating_mul(self.subgroups_per_workgroup).try_into().unwrap_or(!0));
        }
        GpuLimits {
            workgroup_invocations: invocations as usize,
            workgroup_count: limits.max_compute_work_group_count.map(|count| count as usize),
            shared_bytes: limits.max_compute_shared_memory_size as usize,
            push_constant_bytes: MAX_PUSH_BYTES.min(limits.max_push_constants_size as usize),
            compute_units: self.identity.estimated_units(),
            registers: self.identity.registers(width),
            subgroup_width: optional.full_subgroups.then_some(width),
            int64: optional.int64,
            storage8: optional.storage8,
            storage16: optional.storage16,
            preserves_special_floats: optional.special_floats,
            matrices: optional.matrices.subgroup,
            matrix_elements: optional.matrices.elements,
            native: self.native,
        }
    }

    pub fn capabilities(&self, limits: GpuLimits) -> Capabilities {
        Capabilities {
            max_buffer_bytes: self.max_buffer_bytes,
            max_elements: i32::MAX as usize,
            submission_flops: self.submission_flops,
            gpu: Some(limits),
            integers: IntegerUnits {
                dot: self.optional.dot.map(|_| "shaderIntegerDotProduct"),
                accelerated: self.optional.dot.unwrap_or_default(),
                ..IntegerUnits::NONE
            },
        }
    }

    pub fn report(&self) -> DeviceReport {
        let (limits, optional) = (self.limits(None), &self.optional);
        let required = REQUIRED.into_iter().zip(self.required).map(|(name, present)| Feature::new(name, true, present));
        let others = [
            ("shaderInt64", optional.int64),
            ("storageBuffer8BitAccess", optional.storage8),
            ("storageBuffer16BitAccess", optional.storage16),
            ("shaderSignedZeroInfNanPreserveFloat32", optional.special_floats),
            ("subgroupSizeControl", optional.subgroup_range.is_some()),
            ("computeFullSubgroups", optional.full_subgroups),
            ("shaderIntegerDotProduct", optional.dot.is_some()),
            ("hostQueryReset", optional.host_query_reset),
            ("pipelineExecutableInfo", optional.statistics),
            ("VK_KHR_calibrated_timestamps", optional.calibration.is_some()),
            ("VK_EXT_memory_budget", self.has_budget),
        ];
        let heap = |heap: &vk::MemoryHeap| Heap::new(heap.size, heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
        let mut report = DeviceReport::new(self.name(), self.identity.device_type, self.driver.clone());
        report.index = Some(self.index);
        report.features = required.chain(others.map(|(name, present)| Feature::new(name, false, present))).collect();
        report.features.extend(optional.matrices.features());
        report.matrices = limits.matrices.iter().collect();
        report.unused_matrices = self.unused_matrices;
        report.native = Some(self.native);
        report.integer_dot_product = optional.dot;
        report.subgroups =
            (self.subgroup_size > 0).then(|| Subgroups::new(self.subgroup_size, optional.subgroup_range));
        report.max_workgroup_invocations = Some(limits.workgroup_invocations);
        report.max_workgroup_count = Some(limits.workgroup_count);
        report.max_shared_bytes = Some(limits.shared_bytes);
        report.max_push_constant_bytes = Some(limits.push_constant_bytes);
        report.compute_units = self.identity.compute_units.filter(|_| !self.min_spec);
        report.submission_flops = Some(self.submission_flops);
        report.slower_than_cpu = self.identity.is_slower_than_cpu();
        report.heaps = self.memory.memory_heaps_as_slice().iter().map(heap).collect();
        report.timestamps = self.compute_family().is_some_and(|family| self.can_time(family as u32));
        report.unusable = self.unusable();
        report
    }
}

/// Whether this one of the two calibration extensions, which the device has, covers the device's own clock.
fn calibrates_device_clock(query: &Query<'_>, name: &CStr) -> bool {
    let list = if name == khr::calibrated_timestamps::NAME {
        c"vkGetPhysicalDeviceCalibrateableTimeDomainsKHR"
    } else {
        c"vkGetPhysicalDeviceCalibrateableTimeDomainsEXT"
    };
    // SAFETY: the device has the extension, and its function lists time domains.
    unsafe { query.list(list, vk::TimeDomainKHR::CLOCK_MONOTONIC) }.contains(&vk::TimeDomainKHR::DEVICE)
}
