//! A physical device's features and limits, and those of them that Tefra uses. Nothing here opens a device.

use std::ffi::CStr;

use ash::{Entry, amd, ext, khr, nv, vk};
use tefra_plan::{
    ALIGNMENT, Capabilities, DeviceReport, DeviceType, DotProperties, Feature, GpuLimits, Heap, IntegerUnits, Native,
    Subgroups, Unavailable,
};

use crate::matrices::{Matrices, Query};
use crate::options::Options;

/// The most push constants that a kernel gets, whatever the device allows.
pub const MAX_PUSH_BYTES: usize = 256;

/// The specification's least `maxMemoryAllocationSize`.
const MINIMUM_BUFFER_BYTES: u64 = 1 << 30;

/// The operations that one multiprocessor does in 0.25 s at a quarter of its peak. Watchdogs allow about two seconds.
pub const SUBMISSION_FLOPS_PER_UNIT: u64 = 16_000_000_000;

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

/// What the driver reports. Structures that need a later version or an extension stay zero without it.
#[derive(Default)]
struct Reported {
    base: vk::PhysicalDeviceProperties,
    base_features: vk::PhysicalDeviceFeatures,
    v11: vk::PhysicalDeviceVulkan11Properties<'static>,
    v12: vk::PhysicalDeviceVulkan12Properties<'static>,
    v11_features: vk::PhysicalDeviceVulkan11Features<'static>,
    v12_features: vk::PhysicalDeviceVulkan12Features<'static>,
    buffers: vk::PhysicalDeviceMaintenance4Properties<'static>,
    widths: vk::PhysicalDeviceSubgroupSizeControlProperties<'static>,
    width_features: vk::PhysicalDeviceSubgroupSizeControlFeatures<'static>,
    executables: vk::PhysicalDevicePipelineExecutablePropertiesFeaturesKHR<'static>,
    dot: vk::PhysicalDeviceShaderIntegerDotProductProperties<'static>,
    dot_features: vk::PhysicalDeviceShaderIntegerDotProductFeatures<'static>,
    clocks: vk::PhysicalDeviceShaderClockFeaturesKHR<'static>,
    counters: vk::PhysicalDevicePerformanceQueryFeaturesKHR<'static>,
    nvidia: vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV<'static>,
    amd: vk::PhysicalDeviceShaderCorePropertiesAMD<'static>,
}

impl Reported {
    fn query(instance: &ash::Instance, handle: vk::PhysicalDevice, has: impl Fn(&CStr) -> bool) -> Self {
        // SAFETY: the handle came from this instance.
        let mut reported = Self { base: unsafe { instance.get_physical_device_properties(handle) }, ..Self::default() };
        let version = reported.base.api_version;
        if version < vk::API_VERSION_1_2 {
            return reported;
        }
        let mut properties =
            vk::PhysicalDeviceProperties2::default().push_next(&mut reported.v11).push_next(&mut reported.v12);
        let mut features = vk::PhysicalDeviceFeatures2::default()
            .push_next(&mut reported.v11_features)
            .push_next(&mut reported.v12_features);
        if version >= vk::API_VERSION_1_3 || has(khr::maintenance4::NAME) {
            properties = properties.push_next(&mut reported.buffers);
        }
        if version >= vk::API_VERSION_1_3 || has(ext::subgroup_size_control::NAME) {
            properties = properties.push_next(&mut reported.widths);
            features = features.push_next(&mut reported.width_features);
        }
        if has(khr::pipeline_executable_properties::NAME) {
            features = features.push_next(&mut reported.executables);
        }
        if version >= vk::API_VERSION_1_3 || has(khr::shader_integer_dot_product::NAME) {
            properties = properties.push_next(&mut reported.dot);
            features = features.push_next(&mut reported.dot_features);
        }
        if has(khr::shader_clock::NAME) {
            features = features.push_next(&mut reported.clocks);
        }
        if has(khr::performance_query::NAME) {
            features = features.push_next(&mut reported.counters);
        }
        if has(nv::shader_sm_builtins::NAME) {
            properties = properties.push_next(&mut reported.nvidia);
        }
        if has(amd::shader_core_properties::NAME) {
            properties = properties.push_next(&mut reported.amd);
        }
        // SAFETY: the chains hold only structures of the device's version and extensions.
        unsafe {
            instance.get_physical_device_properties2(handle, &mut properties);
            instance.get_physical_device_features2(handle, &mut features);
        }
        reported.base_features = features.features;
        reported
    }

    fn optional(&self, calibration: Option<&'static CStr>) -> OptionalFeatures {
        use vk::SubgroupFeatureFlags as Operations;
        let compute = vk::ShaderStageFlags::COMPUTE;
        let range = (self.widths.min_subgroup_size as usize, self.widths.max_subgroup_size as usize);
        let controllable = self.width_features.subgroup_size_control == vk::TRUE
            && self.widths.required_subgroup_size_stages.contains(compute);
        // Every device that computes has its subgroup operations in that stage.
        let subgroup_operations = self.v11.subgroup_supported_operations;
        OptionalFeatures {
            int64: self.base_features.shader_int64 == vk::TRUE,
            storage8: self.v12_features.storage_buffer8_bit_access == vk::TRUE,
            storage16: self.v11_features.storage_buffer16_bit_access == vk::TRUE,
            special_floats: self.v12.shader_signed_zero_inf_nan_preserve_float32 == vk::TRUE,
            host_query_reset: self.v12_features.host_query_reset == vk::TRUE,
            statistics: self.executables.pipeline_executable_info == vk::TRUE,
            subgroup_clock: self.clocks.shader_subgroup_clock == vk::TRUE,
            device_clock: self.clocks.shader_device_clock == vk::TRUE,
            invocations: self.base_features.pipeline_statistics_query == vk::TRUE,
            perf_counters: self.counters.performance_counter_query_pools == vk::TRUE,
            dot: (self.dot_features.shader_integer_dot_product == vk::TRUE).then(|| crate::dot::properties(&self.dot)),
            full_subgroups: subgroup_operations.contains(Operations::BASIC | Operations::SHUFFLE)
                && self.width_features.compute_full_subgroups == vk::TRUE
                && (controllable || range.0 == range.1),
            subgroup_operations,
            subgroup_int64: self.v12_features.shader_subgroup_extended_types == vk::TRUE,
            dynamic_broadcast: self.v12_features.subgroup_broadcast_dynamic_id == vk::TRUE,
            subgroup_range: controllable.then_some(range),
            calibration,
            matrices: Matrices::default(),
        }
    }

    fn compute_units(&self) -> Option<usize> {
        let amd = &self.amd;
        let amd = amd.shader_engine_count * amd.shader_arrays_per_engine_count * amd.compute_units_per_shader_array;
        Some(self.nvidia.shader_sm_count.max(amd) as usize).filter(|&units| units > 0)
    }

    fn max_buffer_bytes(&self) -> u64 {
        let buffer = Some(self.buffers.max_buffer_size).filter(|&bytes| bytes > 0).unwrap_or(u64::MAX);
        // Shader compilers work out byte offsets in 32 bits.
        self.v11.max_memory_allocation_size.min(buffer).min(u32::MAX.into())
    }

    fn driver(&self) -> String {
        let version = self.base.api_version;
        let version = format!("Vulkan {}.{}", vk::api_version_major(version), vk::api_version_minor(version));
        let name = format!("{} {}", text(self.v12.driver_name_as_c_str()), text(self.v12.driver_info_as_c_str()));
        if name.trim().is_empty() { version } else { format!("{}, {version}", name.trim()) }
    }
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
    pub device_type: DeviceType,
    pub max_buffer_bytes: usize,
    /// Whether the portability subset must be enabled.
    pub portability: bool,
    pub min_spec: bool,
    pub native: Native,
    index: usize,
    driver: String,
    driver_id: vk::DriverId,
    required: [bool; 3],
    subgroup_size: usize,
    subgroups_per_workgroup: usize,
    compute_units: Option<usize>,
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
        let max_buffer_bytes = if min_spec { MINIMUM_BUFFER_BYTES } else { reported.max_buffer_bytes() };
        let features = &reported.v12_features;
        Ok(Self {
            handle,
            properties: reported.base,
            memory,
            families,
            optional,
            device_type: match reported.base.device_type {
                vk::PhysicalDeviceType::DISCRETE_GPU => DeviceType::Discrete,
                vk::PhysicalDeviceType::INTEGRATED_GPU => DeviceType::Integrated,
                vk::PhysicalDeviceType::CPU => DeviceType::Software,
                _ => DeviceType::Virtual,
            },
            max_buffer_bytes: max_buffer_bytes as usize / ALIGNMENT * ALIGNMENT,
            portability: has(khr::portability_subset::NAME),
            min_spec,
            native: crate::native::support::detect(&reported.base, has, options),
            index,
            driver: reported.driver(),
            driver_id: reported.v12.driver_id,
            required: [features.buffer_device_address, features.scalar_block_layout, features.timeline_semaphore]
                .map(|present| present == vk::TRUE),
            subgroup_size: reported.v11.subgroup_size as usize,
            subgroups_per_workgroup: reported.widths.max_compute_workgroup_subgroups as usize,
            compute_units: reported.compute_units().filter(|_| !min_spec),
        })
    }

    pub fn name(&self) -> String {
        text(self.properties.device_name_as_c_str())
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

    /// Whether a timestamp at the top of the pipe is written without waiting for the dispatch before it. The
    /// specification lets a driver wait, so this holds only for those on which it has been measured.
    pub fn stamps_promptly(&self) -> bool {
        self.driver_id == vk::DriverId::NVIDIA_PROPRIETARY && !self.min_spec
    }

    /// Whether the driver silently ends a thread's loops after 65,535 iterations in all, as Mesa's software driver
    /// does.
    pub fn cuts_long_loops(&self) -> bool {
        self.driver_id == vk::DriverId::MESA_LLVMPIPE
    }

    pub fn unusable(&self) -> Option<Unavailable> {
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
        let mut width = width.unwrap_or(self.subgroup_size);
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
            // Split-K and reductions are partitioned by this figure, so it must not depend on the number of the host's cores.
            compute_units: self.compute_units.unwrap_or(match self.device_type {
                DeviceType::Discrete => 32,
                DeviceType::Software => 2,
                _ => 8,
            }),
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

    pub fn capabilities(&self, width: Option<usize>) -> Capabilities {
        let limits = self.limits(width);
        Capabilities {
            max_buffer_bytes: self.max_buffer_bytes,
            max_elements: i32::MAX as usize,
            submission_flops: SUBMISSION_FLOPS_PER_UNIT * limits.compute_units as u64,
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
        ];
        let heap = |heap: &vk::MemoryHeap| Heap::new(heap.size, heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
        let mut report = DeviceReport::new(self.name(), self.device_type, self.driver.clone());
        report.index = Some(self.index);
        report.features = required.chain(others.map(|(name, present)| Feature::new(name, false, present))).collect();
        report.features.extend(optional.matrices.features());
        report.matrices = limits.matrices.iter().collect();
        report.native = Some(self.native);
        report.integer_dot_product = optional.dot;
        report.subgroups =
            (self.subgroup_size > 0).then(|| Subgroups::new(self.subgroup_size, optional.subgroup_range));
        report.max_workgroup_invocations = Some(limits.workgroup_invocations);
        report.max_workgroup_count = Some(limits.workgroup_count);
        report.max_shared_bytes = Some(limits.shared_bytes);
        report.max_push_constant_bytes = Some(limits.push_constant_bytes);
        report.compute_units = self.compute_units;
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
