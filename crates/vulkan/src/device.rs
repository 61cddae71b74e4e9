//! The logical device, which every other object keeps alive, and the translation of its errors.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ash::prelude::VkResult;
use ash::{ext, khr, nvx, vk};
use tefra_plan::{BackendError, Native};

use crate::instance::{Instance, LIFECYCLE};
use crate::matrices::MatrixFeatureChain;
use crate::options::Options;
use crate::perf_counters::PerfCounters;
use crate::physical::Physical;
use crate::{Result, validation};

/// A queue's family, and its index in that.
#[derive(Clone, Copy)]
pub struct QueueId {
    pub family: u32,
    pub index: u32,
}

pub struct Device {
    pub raw: ash::Device,
    pub physical: Physical,
    pub compute: QueueId,
    /// A queue whose copies do not wait behind kernels.
    pub transfer: Option<QueueId>,
    /// Present if compiler statistics are wanted and supported.
    pub executables: Option<khr::pipeline_executable_properties::Device>,
    /// Present if it runs PTX.
    pub binary_import: Option<nvx::binary_import::Device>,
    pub calibrate: Option<vk::PFN_vkGetCalibratedTimestampsKHR>,
    pub hardware: Option<PerfCounters>,
    /// Present along with `hardware`.
    pub performance_query: Option<khr::performance_query::Device>,
    pub debug: Option<ext::debug_utils::Device>,
    /// Whether the validation layer is enabled.
    pub validated: bool,
    /// Whether shaders are rewritten as [`crate::metal`] describes.
    pub is_metal: bool,
    /// How long a wait may go on with no submission finishing.
    pub timeout: Option<Duration>,
    instance: ash::Instance,
    validation: &'static validation::Log,
    lost: OnceLock<BackendError>,
    is_stuck: AtomicBool,
}

impl Device {
    /// Opens a usable device.
    pub fn new(instance: &Instance, physical: &Physical, options: &Options) -> Result<Self> {
        let refused = |call: &str, error: vk::Result| {
            BackendError::Driver(format!("{} could not be opened: {call} gave {error:?}", physical.name()))
        };
        // Counters are listed only while metrics are enabled, because their queue family may be a slower one.
        let wanted = physical.optional.perf_counters && tefra_profiler::metrics::is_enabled();
        let counters = if wanted { PerfCounters::find(instance, physical) } else { Ok(None) };
        let counters = counters.map_err(|error| refused("listing its counters", error))?;
        let family = physical.compute_family().expect("a usable device has a compute queue") as u32;
        let family = counters.as_ref().map_or(family, |counters| counters.family);
        let compute = QueueId { family, index: 0 };
        let transfer = transfer_queue(physical, family);
        let statistics = options.statistics && physical.optional.statistics;
        let open = |physical: &Physical| create(instance, physical, compute, transfer, statistics, counters.is_some());
        let mut physical = physical.clone();
        let mut opened = open(&physical);
        if opened.is_err() && physical.native == Native::Hopper {
            physical.native = Native::Refused;
            opened = open(&physical);
        }
        let raw = opened.map_err(|error| refused("vkCreateDevice", error))?;
        let calibrate = physical.optional.calibration.map(|name| {
            if name == khr::calibrated_timestamps::NAME {
                khr::calibrated_timestamps::Device::new(&instance.raw, &raw).fp().get_calibrated_timestamps_khr
            } else {
                ext::calibrated_timestamps::Device::new(&instance.raw, &raw).fp().get_calibrated_timestamps_ext
            }
        });
        Ok(Self {
            executables: statistics.then(|| khr::pipeline_executable_properties::Device::new(&instance.raw, &raw)),
            performance_query: counters.is_some().then(|| khr::performance_query::Device::new(&instance.raw, &raw)),
            hardware: counters,
            debug: instance.has_markers.then(|| ext::debug_utils::Device::new(&instance.raw, &raw)),
            binary_import: (physical.native == Native::Hopper)
                .then(|| nvx::binary_import::Device::new(&instance.raw, &raw)),
            is_metal: physical.identity.driver == vk::DriverId::MOLTENVK && instance.fast_math_is_off,
            timeout: options.timeout,
            instance: instance.raw.clone(),
            raw,
            physical,
            compute,
            transfer,
            calibrate,
            validated: instance.validated,
            validation: instance.validation,
            lost: OnceLock::new(),
            is_stuck: AtomicBool::new(false),
        })
    }

    /// Fails once the device has been lost, or the validation layer has found an error.
    pub fn check_health(&self) -> Result<()> {
        self.lost.get().map_or_else(|| self.validation.check(), |lost| Err(lost.clone()))
    }

    /// Makes later kernels, and `also` other stages, wait for earlier kernels and see what they wrote.
    ///
    /// # Safety
    /// `commands` must be recording, for a queue that runs kernels.
    pub unsafe fn compute_barrier(&self, commands: vk::CommandBuffer, also: vk::PipelineStageFlags) {
        use vk::AccessFlags as Access;
        let later = Access::SHADER_READ | Access::SHADER_WRITE;
        let barrier = [vk::MemoryBarrier::default().src_access_mask(Access::SHADER_WRITE).dst_access_mask(later)];
        let (compute, flags) = (vk::PipelineStageFlags::COMPUTE_SHADER, vk::DependencyFlags::empty());
        // SAFETY: the caller guarantees that the buffer is recording.
        unsafe { self.raw.cmd_pipeline_barrier(commands, compute, compute | also, flags, &barrier, &[], &[]) }
    }

    /// Makes all earlier copies, and kernels if the queue `computes`, visible to all later work and to the host.
    ///
    /// # Safety
    /// `commands` must be recording.
    pub unsafe fn full_barrier(&self, commands: vk::CommandBuffer, computes: bool) {
        use vk::{AccessFlags as Access, PipelineStageFlags as Stage};
        let (mut stages, mut writes, mut reads) = (Stage::TRANSFER, Access::TRANSFER_WRITE, Access::TRANSFER_READ);
        if computes {
            stages |= Stage::COMPUTE_SHADER;
            writes |= Access::SHADER_WRITE;
            reads |= Access::SHADER_READ;
        }
        let (later, flags) = (writes | reads | Access::HOST_READ, vk::DependencyFlags::empty());
        let barrier = [vk::MemoryBarrier::default().src_access_mask(writes).dst_access_mask(later)];
        // SAFETY: the caller guarantees that the buffer is recording, and its family has these stages.
        unsafe { self.raw.cmd_pipeline_barrier(commands, stages, stages | Stage::HOST, flags, &barrier, &[], &[]) }
    }

    /// Whether a wait has timed out, so that any other would too.
    pub fn is_stuck(&self) -> bool {
        self.is_stuck.load(Ordering::Relaxed)
    }

    /// Makes every later call fail, for the first cause that was given.
    fn lose(&self, cause: String) -> BackendError {
        self.lost.get_or_init(|| BackendError::Lost(cause)).clone()
    }

    /// Gives the device up, since what is `pending` has taken longer than the timeout.
    pub fn time_out(&self, pending: impl std::fmt::Display) -> BackendError {
        self.is_stuck.store(true, Ordering::Relaxed);
        self.lose(format!(
            "{} has finished nothing for {} s, with {pending} pending\nAnother process may be holding the GPU, or a custom \
             kernel may never end. TEFRA_DEVICE_TIMEOUT sets the time to wait",
            self.physical.name(),
            self.timeout.unwrap_or_default().as_secs_f64(),
        ))
    }

    /// Whether the process has more of a heap than `VK_EXT_memory_budget` grants it. RADV allows that with no error, and
    /// moves the rest to the host, where kernels reach it over the bus.
    pub fn is_over_budget(&self, heap: usize) -> bool {
        if !self.physical.has_budget {
            return false;
        }
        let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
        let mut properties = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
        // SAFETY: the device has the extension.
        unsafe { self.instance.get_physical_device_memory_properties2(self.physical.handle, &mut properties) };
        budget.heap_usage[heap] > budget.heap_budget[heap]
    }

    /// Turns the result of the named call into the back end's. A lost device is remembered.
    pub fn check<T>(&self, call: &str, result: VkResult<T>) -> Result<T> {
        result.map_err(|error| match error {
            vk::Result::ERROR_OUT_OF_HOST_MEMORY | vk::Result::ERROR_OUT_OF_DEVICE_MEMORY => {
                BackendError::OutOfMemory { requested: 0 }
            }
            vk::Result::ERROR_DEVICE_LOST => {
                let gflop = self.physical.submission_flops as f64 / 1e9;
                self.lose(format!(
                    "{call} reported it on {}\nIf the system's watchdog ended a submission, shorter ones help: try \
                     TEFRA_SUBMISSION_GFLOP={}, down from {gflop}. Otherwise look in the system's log for a reset of the \
                     GPU, update its driver, and run `tefra doctor`",
                    self.physical.name(),
                    gflop / 4.0,
                ))
            }
            _ => BackendError::Driver(format!("{call} gave {error:?} on {}", self.physical.name())),
        })
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        let _lifecycle = LIFECYCLE.write();
        // SAFETY: each of the device's objects holds it, so all are gone, and the queues waited for their work.
        unsafe { self.raw.destroy_device(None) }
    }
}

/// A copy engine if there is one that can be timed, or else any queue but the one that runs kernels.
fn transfer_queue(physical: &Physical, compute: u32) -> Option<QueueId> {
    use vk::QueueFlags as Flags;
    let candidates = (0..).zip(&physical.families).filter_map(|(family, properties)| {
        let (flags, index) = (properties.queue_flags, u32::from(family == compute));
        let copies = flags.intersects(Flags::TRANSFER | Flags::COMPUTE | Flags::GRAPHICS);
        let other_duties = flags & !(Flags::TRANSFER | Flags::SPARSE_BINDING | Flags::PROTECTED);
        let rank = (!physical.can_time(family), flags.contains(Flags::GRAPHICS), other_duties.as_raw());
        (copies && index < properties.queue_count).then_some((rank, QueueId { family, index }))
    });
    candidates.min_by_key(|&(rank, _)| rank).map(|(_, place)| place)
}

fn create(
    instance: &Instance,
    physical: &Physical,
    compute: QueueId,
    transfer: Option<QueueId>,
    statistics: bool,
    counters: bool,
) -> VkResult<ash::Device> {
    let queues_up_to = |last: QueueId| {
        let priorities = &[1.0, 1.0][..=last.index as usize];
        vk::DeviceQueueCreateInfo::default().queue_family_index(last.family).queue_priorities(priorities)
    };
    let queues = match transfer {
        Some(transfer) if transfer.family == compute.family => vec![queues_up_to(transfer)],
        _ => std::iter::once(compute).chain(transfer).map(queues_up_to).collect(),
    };

    let optional = &physical.optional;
    let (matrices, mut matrix_features) = (&optional.matrices, MatrixFeatureChain::default());
    let base = vk::PhysicalDeviceFeatures::default()
        .shader_int64(optional.int64)
        .pipeline_statistics_query(optional.invocations);
    let mut v11 = vk::PhysicalDeviceVulkan11Features::default().storage_buffer16_bit_access(optional.storage16);
    let mut v12 = vk::PhysicalDeviceVulkan12Features::default()
        .buffer_device_address(true)
        .scalar_block_layout(true)
        .timeline_semaphore(true)
        .storage_buffer8_bit_access(optional.storage8)
        .shader_subgroup_extended_types(optional.subgroup_int64)
        .subgroup_broadcast_dynamic_id(optional.dynamic_broadcast)
        .shader_int8(matrices.int8)
        .shader_float16(matrices.any())
        .vulkan_memory_model(matrices.any())
        .vulkan_memory_model_device_scope(matrices.any())
        .host_query_reset(optional.host_query_reset);
    let mut widths = vk::PhysicalDeviceSubgroupSizeControlFeatures::default()
        .subgroup_size_control(optional.subgroup_range.is_some())
        .compute_full_subgroups(optional.full_subgroups);
    let mut dot = vk::PhysicalDeviceShaderIntegerDotProductFeatures::default().shader_integer_dot_product(true);
    let mut clocks = vk::PhysicalDeviceShaderClockFeaturesKHR::default()
        .shader_subgroup_clock(optional.subgroup_clock)
        .shader_device_clock(optional.device_clock);
    let mut queries = vk::PhysicalDevicePerformanceQueryFeaturesKHR::default().performance_counter_query_pools(true);
    let mut executables =
        vk::PhysicalDevicePipelineExecutablePropertiesFeaturesKHR::default().pipeline_executable_info(true);

    let mut info = vk::DeviceCreateInfo::default()
        .queue_create_infos(&queues)
        .enabled_features(&base)
        .push_next(&mut v11)
        .push_next(&mut v12);
    let mut extensions = Vec::from_iter(optional.calibration);
    if physical.portability {
        extensions.push(khr::portability_subset::NAME);
    }
    if physical.native == Native::Hopper {
        extensions.push(nvx::binary_import::NAME);
    }
    if optional.subgroup_range.is_some() || optional.full_subgroups {
        info = info.push_next(&mut widths);
        if physical.properties.api_version < vk::API_VERSION_1_3 {
            extensions.push(ext::subgroup_size_control::NAME);
        }
    }
    if optional.dot.is_some() {
        info = info.push_next(&mut dot);
        if physical.properties.api_version < vk::API_VERSION_1_3 {
            extensions.push(khr::shader_integer_dot_product::NAME);
        }
    }
    if statistics {
        info = info.push_next(&mut executables);
        extensions.push(khr::pipeline_executable_properties::NAME);
    }
    info = matrices.enable(info, &mut matrix_features, &mut extensions);
    if optional.subgroup_clock || optional.device_clock {
        info = info.push_next(&mut clocks);
        extensions.push(khr::shader_clock::NAME);
    }
    if counters {
        info = info.push_next(&mut queries);
        extensions.push(khr::performance_query::NAME);
    }
    let extensions: Vec<_> = extensions.iter().map(|name| name.as_ptr()).collect();
    let _lifecycle = LIFECYCLE.write();
    // SAFETY: the device offered each of these queues, features and extensions.
    unsafe { instance.raw.create_device(physical.handle, &info.enabled_extension_names(&extensions), None) }
}
