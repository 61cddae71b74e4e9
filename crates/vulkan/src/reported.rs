//! The properties and features that a driver reports of a device.

use std::ffi::CStr;

use ash::{amd, ext, khr, nv, vk};
use tefra_plan::DeviceType;

use crate::architecture::Identity;
use crate::matrices::Matrices;
use crate::physical::{OptionalFeatures, text};
use crate::visibility::Address;

/// What the driver reports. Structures that need a later version or an extension stay zero without it.
#[derive(Default)]
pub struct Reported {
    pub base: vk::PhysicalDeviceProperties,
    base_features: vk::PhysicalDeviceFeatures,
    pub v11: vk::PhysicalDeviceVulkan11Properties<'static>,
    pub v12: vk::PhysicalDeviceVulkan12Properties<'static>,
    v11_features: vk::PhysicalDeviceVulkan11Features<'static>,
    pub v12_features: vk::PhysicalDeviceVulkan12Features<'static>,
    buffers: vk::PhysicalDeviceMaintenance4Properties<'static>,
    pub widths: vk::PhysicalDeviceSubgroupSizeControlProperties<'static>,
    width_features: vk::PhysicalDeviceSubgroupSizeControlFeatures<'static>,
    executables: vk::PhysicalDevicePipelineExecutablePropertiesFeaturesKHR<'static>,
    dot: vk::PhysicalDeviceShaderIntegerDotProductProperties<'static>,
    dot_features: vk::PhysicalDeviceShaderIntegerDotProductFeatures<'static>,
    clocks: vk::PhysicalDeviceShaderClockFeaturesKHR<'static>,
    counters: vk::PhysicalDevicePerformanceQueryFeaturesKHR<'static>,
    nvidia: vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV<'static>,
    amd: vk::PhysicalDeviceShaderCorePropertiesAMD<'static>,
    pci: Option<vk::PhysicalDevicePCIBusInfoPropertiesEXT<'static>>,
}

impl Reported {
    pub fn query(instance: &ash::Instance, handle: vk::PhysicalDevice, has: impl Fn(&CStr) -> bool) -> Self {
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
        if has(ext::pci_bus_info::NAME) {
            properties = properties.push_next(reported.pci.insert(Default::default()));
        }
        // SAFETY: the chains hold only structures of the device's version and extensions.
        unsafe {
            instance.get_physical_device_properties2(handle, &mut properties);
            instance.get_physical_device_features2(handle, &mut features);
        }
        reported.base_features = features.features;
        reported
    }

    pub fn optional(&self, calibration: Option<&'static CStr>) -> OptionalFeatures {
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

    pub fn identity(&self) -> Identity {
        let narrowest =
            Some(self.widths.min_subgroup_size).filter(|&width| width > 0).unwrap_or(self.v11.subgroup_size);
        Identity {
            vendor: self.base.vendor_id,
            driver: self.v12.driver_id,
            name: text(self.base.device_name_as_c_str()),
            device_type: match self.base.device_type {
                vk::PhysicalDeviceType::DISCRETE_GPU => DeviceType::Discrete,
                vk::PhysicalDeviceType::INTEGRATED_GPU => DeviceType::Integrated,
                vk::PhysicalDeviceType::CPU => DeviceType::Software,
                _ => DeviceType::Virtual,
            },
            narrowest_subgroup: narrowest as usize,
            has_mixed_dot: self.dot.integer_dot_product4x8_bit_packed_mixed_signedness_accelerated == vk::TRUE,
            compute_units: self.compute_units(),
        }
    }

    pub fn address(&self) -> Address {
        let pci = self.pci.map(|pci| [pci.pci_domain, pci.pci_bus, pci.pci_device, pci.pci_function]);
        Address::new(self.base.vendor_id, pci, self.v11.device_uuid, self.compute_units().unwrap_or(0))
    }

    fn compute_units(&self) -> Option<usize> {
        let amd = &self.amd;
        let amd = amd.shader_engine_count * amd.shader_arrays_per_engine_count * amd.compute_units_per_shader_array;
        Some(self.nvidia.shader_sm_count.max(amd) as usize).filter(|&units| units > 0)
    }

    pub fn max_buffer_bytes(&self) -> u64 {
        let buffer = Some(self.buffers.max_buffer_size).filter(|&bytes| bytes > 0).unwrap_or(u64::MAX);
        // Shader compilers work out byte offsets in 32 bits.
        self.v11.max_memory_allocation_size.min(buffer).min(u32::MAX.into())
    }

    pub fn driver(&self) -> String {
        let version = self.base.api_version;
        let version = format!("Vulkan {}.{}", vk::api_version_major(version), vk::api_version_minor(version));
        let name = format!("{} {}", text(self.v12.driver_name_as_c_str()), text(self.v12.driver_info_as_c_str()));
        if name.trim().is_empty() { version } else { format!("{}, {version}", name.trim()) }
    }
}
