//! A mock layer that adds `VK_KHR_performance_query` and compiler statistics to a real driver, and logs those calls and
//! the markers. Kernels and copies still run on the real driver.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_void};
use std::sync::OnceLock;

use ash::vk::{self, Handle};
use ash::{Entry, khr};
use parking_lot::{Mutex, MutexGuard};

use crate::instance;

const ADDED: [&CStr; 2] = [khr::performance_query::NAME, khr::pipeline_executable_properties::NAME];
const POOL: u64 = 0xfeed;

/// Each counter's name, unit and storage. A pass reads two, but the last takes three passes.
const COUNTERS: [(&CStr, vk::PerformanceCounterUnitKHR, vk::PerformanceCounterStorageKHR); 4] = {
    use vk::{PerformanceCounterStorageKHR as Storage, PerformanceCounterUnitKHR as Unit};
    [
        (c"GPU active cycles", Unit::CYCLES, Storage::UINT64),
        (c"VALU Busy (%)", Unit::PERCENTAGE, Storage::FLOAT32),
        (c"Waves", Unit::GENERIC, Storage::INT32),
        (c"L2 hit ratio", Unit::GENERIC, Storage::FLOAT64),
    ]
};

pub struct State {
    /// The calls outside command buffers, each submission with the commands in it.
    pub log: Vec<String>,
    /// Whether another process has the profiling lock.
    pub is_contended: bool,
    commands: BTreeMap<u64, Vec<String>>,
    chosen: Vec<u32>,
    instance: vk::Instance,
}

pub static STATE: Mutex<State> = Mutex::new(State {
    log: Vec::new(),
    is_contended: false,
    commands: BTreeMap::new(),
    chosen: Vec::new(),
    instance: vk::Instance::null(),
});
static REAL: OnceLock<Entry> = OnceLock::new();

/// The loader behind the layer, and one test's exclusive use of it, where Vulkan is usable.
pub fn turn() -> Option<(Entry, MutexGuard<'static, ()>)> {
    static TURN: Mutex<()> = Mutex::new(());
    super::rig::shared(false)?;
    REAL.get_or_init(|| instance::load().unwrap());
    // SAFETY: the function answers as the loader's does.
    Some((unsafe { Entry::from_static_fn(ash::StaticFn { get_instance_proc_addr }) }, TURN.lock()))
}

fn log(call: impl Into<String>) {
    STATE.lock().log.push(call.into());
}

fn command(buffer: vk::CommandBuffer, name: impl Into<String>) {
    STATE.lock().commands.entry(buffer.as_raw()).or_default().push(name.into());
}

type Function = unsafe extern "system" fn();
type Pointer = *mut c_void;

unsafe fn real<F>(name: &str) -> F {
    let instance = if name == "vkCreateInstance" { vk::Instance::null() } else { STATE.lock().instance };
    let name = CString::new(name).unwrap();
    // SAFETY: the caller names the function's type.
    unsafe { std::mem::transmute_copy(&REAL.get().unwrap().get_instance_proc_addr(instance, name.as_ptr()).unwrap()) }
}

/// Takes the structure of a type out of a chain, and returns it.
unsafe fn unlink<T: vk::TaggedStructure>(head: *mut c_void) -> Option<*mut T> {
    let mut link = head.cast::<vk::BaseOutStructure<'_>>();
    // SAFETY: the caller gives a chain that it may change.
    unsafe {
        while !(*link).p_next.is_null() {
            let next = (*link).p_next;
            if (*next).s_type == T::STRUCTURE_TYPE {
                (*link).p_next = (*next).p_next;
                return Some(next.cast());
            }
            link = next;
        }
    }
    None
}

/// Answers either half of an enumeration.
unsafe fn enumerate<T: Copy>(items: &[T], count: *mut u32, into: *mut T) -> vk::Result {
    // SAFETY: the caller of an enumeration makes room for as many as it was told.
    unsafe {
        *count = items.len() as u32;
        if !into.is_null() {
            into.copy_from(items.as_ptr(), items.len());
        }
    }
    vk::Result::SUCCESS
}

/// In each body, the first name given here calls the driver's own function.
macro_rules! layer {
    ($real:ident; $(fn $name:ident($($argument:ident: $kind:ty),*) $(-> $result:ty)? $body:block)*) => {
        fn hook(name: &str) -> Option<Function> {
            $(if name == stringify!($name) {
                type Signature = unsafe extern "system" fn($($kind),*) $(-> $result)?;
                #[allow(unused_unsafe, unused_variables)]
                unsafe extern "system" fn call($($argument: $kind),*) $(-> $result)? {
                    // SAFETY: the arguments are those that the specification gives the function.
                    unsafe {
                        let $real = |$($argument: $kind),*| real::<Signature>(stringify!($name))($($argument),*);
                        $body
                    }
                }
                // SAFETY: callers cast it back to its own type.
                return Some(unsafe { std::mem::transmute::<Signature, Function>(call) });
            })*
            None
        }
    };
}

layer! { driver;
    fn vkCreateInstance(info: Pointer, allocator: Pointer, made: *mut vk::Instance) -> vk::Result {
        let result = driver(info, allocator, made);
        STATE.lock().instance = *made;
        result
    }
    fn vkGetDeviceProcAddr(device: Pointer, name: *const c_char) -> Option<Function> {
        hook(CStr::from_ptr(name).to_str().unwrap()).or_else(|| driver(device, name))
    }
    fn vkEnumerateDeviceExtensionProperties(
        device: Pointer, layer: Pointer, count: *mut u32, into: *mut vk::ExtensionProperties
    ) -> vk::Result {
        let (mut all, mut found) = (vec![vk::ExtensionProperties::default(); 1024], 1024);
        driver(device, layer, &mut found, all.as_mut_ptr()).result().unwrap();
        all.truncate(found as usize);
        all.extend(ADDED.map(|name| vk::ExtensionProperties::default().extension_name(name).unwrap()));
        enumerate(&all, count, into)
    }
    fn vkGetPhysicalDeviceFeatures2(device: Pointer, features: Pointer) {
        if let Some(counters) = unlink::<vk::PhysicalDevicePerformanceQueryFeaturesKHR>(features) {
            (*counters).performance_counter_query_pools = vk::TRUE;
        }
        if let Some(executables) = unlink::<vk::PhysicalDevicePipelineExecutablePropertiesFeaturesKHR>(features) {
            (*executables).pipeline_executable_info = vk::TRUE;
        }
        driver(device, features)
    }
    fn vkCreateDevice(device: Pointer, info: *mut vk::DeviceCreateInfo<'_>, allocator: Pointer, made: Pointer) -> vk::Result {
        let mut info = *info;
        let names = std::slice::from_raw_parts(info.pp_enabled_extension_names, info.enabled_extension_count as usize);
        let (added, kept): (Vec<_>, Vec<_>) = names.iter().partition(|&&name| ADDED.contains(&CStr::from_ptr(name)));
        unlink::<vk::PhysicalDevicePipelineExecutablePropertiesFeaturesKHR>((&raw mut info).cast());
        let counters = unlink::<vk::PhysicalDevicePerformanceQueryFeaturesKHR>((&raw mut info).cast());
        let has_feature = counters.is_some_and(|counters| (*counters).performance_counter_query_pools == vk::TRUE);
        if has_feature && added.iter().any(|&name| CStr::from_ptr(name) == ADDED[0]) {
            log("enable counters");
        }
        driver(device, &mut info.enabled_extension_names(&kept), allocator, made)
    }

    fn vkEnumeratePhysicalDeviceQueueFamilyPerformanceQueryCountersKHR(
        device: Pointer, family: u32, count: *mut u32, counters: *mut vk::PerformanceCounterKHR<'_>,
        texts: *mut vk::PerformanceCounterDescriptionKHR<'_>
    ) -> vk::Result {
        let text = |name| vk::PerformanceCounterDescriptionKHR::default().name(name)?.description(c"Made up");
        let counter = |unit, storage| vk::PerformanceCounterKHR::default().unit(unit).storage(storage);
        enumerate(&COUNTERS.map(|(name, ..)| text(name).unwrap()), count, texts).result().unwrap();
        enumerate(&COUNTERS.map(|(_, unit, storage)| counter(unit, storage)), count, counters)
    }
    fn vkGetPhysicalDeviceQueueFamilyPerformanceQueryPassesKHR(
        device: Pointer, info: *const vk::QueryPoolPerformanceCreateInfoKHR<'_>, passes: *mut u32
    ) {
        let chosen = std::slice::from_raw_parts((*info).p_counter_indices, (*info).counter_index_count as usize);
        *passes = if chosen.contains(&3) { 3 } else { chosen.len().div_ceil(2) as u32 };
    }
    fn vkAcquireProfilingLockKHR(device: Pointer, info: Pointer) -> vk::Result {
        log("lock");
        if STATE.lock().is_contended { vk::Result::TIMEOUT } else { vk::Result::SUCCESS }
    }
    fn vkReleaseProfilingLockKHR(device: Pointer) {
        log("unlock");
    }
    fn vkCreateQueryPool(
        device: Pointer, info: *mut vk::QueryPoolCreateInfo<'_>, allocator: Pointer, made: *mut u64
    ) -> vk::Result {
        if (*info).query_type != vk::QueryType::PERFORMANCE_QUERY_KHR {
            return driver(device, info, allocator, made);
        }
        let mut info = *info;
        let info = *unlink::<vk::QueryPoolPerformanceCreateInfoKHR>((&raw mut info).cast()).unwrap();
        let chosen = std::slice::from_raw_parts(info.p_counter_indices, info.counter_index_count as usize);
        log(format!("create queries {chosen:?}"));
        (*made, STATE.lock().chosen) = (POOL, chosen.into());
        vk::Result::SUCCESS
    }
    fn vkDestroyQueryPool(device: Pointer, pool: u64, allocator: Pointer) {
        if pool == POOL { log("destroy queries") } else { driver(device, pool, allocator) }
    }
    fn vkGetQueryPoolResults(
        device: Pointer, pool: u64, first: u32, count: u32, bytes: usize, data: Pointer, stride: u64, flags: u32
    ) -> vk::Result {
        if pool != POOL {
            return driver(device, pool, first, count, bytes, data, stride, flags);
        }
        let flags = vk::QueryResultFlags::from_raw(flags).as_raw() & !vk::QueryResultFlags::WAIT.as_raw();
        log(format!("read query {first} of {count}: {bytes} bytes, stride {stride}, other flags {flags}"));
        for (place, &index) in STATE.lock().chosen.iter().enumerate().take(bytes / 8) {
            let result = &mut *data.cast::<vk::PerformanceCounterResultKHR>().add(place);
            result.uint64 = u64::MAX;
            match index {
                0 => result.uint64 = 1 << 40,
                1 => result.float32 = 87.5,
                2 => result.int32 = 12,
                _ => result.float64 = 0.25,
            }
        }
        vk::Result::SUCCESS
    }

    fn vkBeginCommandBuffer(buffer: vk::CommandBuffer, info: *const vk::CommandBufferBeginInfo<'_>) -> vk::Result {
        let is_once = (*info).flags.contains(vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT);
        log(if is_once { "begin once" } else { "begin" });
        STATE.lock().commands.remove(&buffer.as_raw());
        driver(buffer, info)
    }
    fn vkDestroyCommandPool(device: Pointer, pool: u64, allocator: Pointer) {
        log("destroy commands");
        driver(device, pool, allocator)
    }
    fn vkCmdResetQueryPool(buffer: vk::CommandBuffer, pool: u64, first: u32, count: u32) {
        if pool == POOL { command(buffer, "reset") } else { driver(buffer, pool, first, count) }
    }
    fn vkCmdBeginQuery(buffer: vk::CommandBuffer, pool: u64, query: u32, flags: u32) {
        if pool == POOL { command(buffer, "begin query") } else { driver(buffer, pool, query, flags) }
    }
    fn vkCmdEndQuery(buffer: vk::CommandBuffer, pool: u64, query: u32) {
        if pool == POOL { command(buffer, "end query") } else { driver(buffer, pool, query) }
    }
    fn vkCmdBindPipeline(buffer: vk::CommandBuffer, point: i32, pipeline: u64) {
        command(buffer, "bind");
        driver(buffer, point, pipeline)
    }
    fn vkCmdDispatch(buffer: vk::CommandBuffer, x: u32, y: u32, z: u32) {
        command(buffer, "dispatch");
        driver(buffer, x, y, z)
    }
    fn vkCmdCopyBuffer(buffer: vk::CommandBuffer, from: u64, to: u64, count: u32, regions: Pointer) {
        command(buffer, "copy");
        driver(buffer, from, to, count, regions)
    }
    fn vkCmdPipelineBarrier(
        buffer: vk::CommandBuffer, a: u32, b: u32, c: u32, d: u32, e: Pointer, f: u32, g: Pointer, h: u32, i: Pointer
    ) {
        command(buffer, "barrier");
        driver(buffer, a, b, c, d, e, f, g, h, i)
    }
    fn vkQueueSubmit(queue: Pointer, count: u32, infos: *mut vk::SubmitInfo<'_>, fence: u64) -> vk::Result {
        let mut infos = std::slice::from_raw_parts(infos, count as usize).to_vec();
        for info in &mut infos {
            let pass = unlink::<vk::PerformanceQuerySubmitInfoKHR>(std::ptr::from_mut(info).cast());
            let pass = pass.map(|pass| format!(" pass {}", (*pass).counter_pass_index)).unwrap_or_default();
            let commands = STATE.lock().commands[&(*info.p_command_buffers).as_raw()].join(", ");
            log(format!("submit{pass}: {commands}"));
        }
        driver(queue, count, infos.as_mut_ptr(), fence)
    }

    fn vkCreateComputePipelines(
        device: Pointer, cache: u64, count: u32, info: *const vk::ComputePipelineCreateInfo<'_>, allocator: Pointer,
        made: Pointer
    ) -> vk::Result {
        let flags = (*info).flags & !vk::PipelineCreateFlags::CAPTURE_STATISTICS_KHR;
        driver(device, cache, count, &(*info).flags(flags), allocator, made)
    }
    fn vkGetPipelineExecutablePropertiesKHR(
        device: Pointer, info: Pointer, count: *mut u32, into: *mut vk::PipelineExecutablePropertiesKHR<'_>
    ) -> vk::Result {
        enumerate(&[Default::default()], count, into)
    }
    fn vkGetPipelineExecutableStatisticsKHR(
        device: Pointer, info: Pointer, count: *mut u32, into: *mut vk::PipelineExecutableStatisticKHR<'_>
    ) -> vk::Result {
        let statistic = vk::PipelineExecutableStatisticKHR::default().name(c"Register Count").unwrap();
        let statistic = statistic.format(vk::PipelineExecutableStatisticFormatKHR::UINT64);
        enumerate(&[statistic.value(vk::PipelineExecutableStatisticValueKHR { u64: 40 })], count, into)
    }

    fn vkSetDebugUtilsObjectNameEXT(device: Pointer, info: *const vk::DebugUtilsObjectNameInfoEXT<'_>) -> vk::Result {
        log(format!("name {:?}", CStr::from_ptr((*info).p_object_name)));
        driver(device, info)
    }
    fn vkCmdBeginDebugUtilsLabelEXT(buffer: vk::CommandBuffer, label: *const vk::DebugUtilsLabelEXT<'_>) {
        command(buffer, format!("<{}", CStr::from_ptr((*label).p_label_name).to_string_lossy()));
        driver(buffer, label)
    }
    fn vkCmdEndDebugUtilsLabelEXT(buffer: vk::CommandBuffer) {
        command(buffer, ">");
        driver(buffer)
    }
    fn vkQueueBeginDebugUtilsLabelEXT(queue: Pointer, label: *const vk::DebugUtilsLabelEXT<'_>) {
        log(format!("<{}", CStr::from_ptr((*label).p_label_name).to_string_lossy()));
        driver(queue, label)
    }
    fn vkQueueEndDebugUtilsLabelEXT(queue: Pointer) {
        log(">");
        driver(queue)
    }
}

unsafe extern "system" fn get_instance_proc_addr(instance: vk::Instance, name: *const c_char) -> Option<Function> {
    // SAFETY: the arguments are those of the real function.
    unsafe {
        hook(CStr::from_ptr(name).to_str().unwrap())
            .or_else(|| REAL.get().unwrap().get_instance_proc_addr(instance, name))
    }
}
