//! A mock layer between the back end and the loader, which makes calls fail and changes their results.

use std::ffi::{CStr, c_char, c_void};
use std::mem::transmute;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use ash::{Entry, vk};
use parking_lot::{Mutex, MutexGuard};
use spirv::Op;

use crate::instance;

/// How the driver misbehaves.
#[derive(Default)]
pub struct FaultPlan {
    /// Every call of this function gives this error.
    pub refuse: Option<(&'static str, vk::Result)>,
    /// After this many calls, the next gives this error. It is cleared when that has happened.
    pub fail_after: Option<(usize, vk::Result)>,
    /// Which of the three required features to deny.
    pub hide: [bool; 3],
    pub no_devices: bool,
    /// Every timestamp reads the same.
    pub dead_clock: bool,
    /// The budget of every heap. As on RADV, allocations beyond it succeed.
    pub budget: Option<u64>,
    /// Multiplying cooperative matrices adds nothing to the accumulator.
    pub idle_matrices: bool,
}

pub static FAULTS: Mutex<Option<FaultPlan>> = Mutex::new(None);
/// The SPIR-V that the driver was last given.
pub static LAST_MODULE: Mutex<Vec<u32>> = Mutex::new(Vec::new());
/// The live allocations of the test that has the layer, with their sizes.
static ALLOCATIONS: Mutex<Vec<(Handle, u64)>> = Mutex::new(Vec::new());
static REAL: OnceLock<Entry> = OnceLock::new();

/// One test's exclusive use of the mock layer.
pub struct MockGuard {
    pub entry: Entry,
    _lifecycle: MutexGuard<'static, ()>,
}

pub fn inject(faults: FaultPlan) {
    *FAULTS.lock() = Some(faults);
}

/// The loader behind the mock layer, where Vulkan is usable.
pub fn lock_mock() -> Option<MockGuard> {
    static LOCK: Mutex<()> = Mutex::new(());
    super::rig::shared(false)?;
    REAL.get_or_init(|| instance::load().unwrap());
    let alone = LOCK.lock();
    inject(FaultPlan::default());
    ALLOCATIONS.lock().clear();
    // SAFETY: the function behaves as the loader's does.
    let entry = unsafe { Entry::from_static_fn(ash::StaticFn { get_instance_proc_addr }) };
    Some(MockGuard { entry, _lifecycle: alone })
}

fn faults<T>(read: impl FnOnce(&mut FaultPlan) -> T) -> T {
    read(FAULTS.lock().get_or_insert_default())
}

fn failure(call: &str) -> Option<vk::Result> {
    // A wait polls any number of times, and the polls count as one call.
    static POLLING: AtomicBool = AtomicBool::new(false);
    let polls = call == "vkGetSemaphoreCounterValue";
    if POLLING.swap(polls, Ordering::Relaxed) && polls {
        return None;
    }
    faults(|faults| match &mut faults.fail_after {
        Some((0, _)) => faults.fail_after.take().map(|(_, error)| error),
        Some((left, _)) => {
            *left -= 1;
            None
        }
        None => faults.refuse.filter(|&(name, _)| name == call).map(|(_, error)| error),
    })
}

type Function = unsafe extern "system" fn();
type Handle = u64;
type Pointer = *mut c_void;

/// The instance through which the loader's own functions are found. They serve every instance and device.
static INSTANCE: Mutex<vk::Instance> = Mutex::new(vk::Instance::null());

/// The loader's function of this name, as the type `F`.
unsafe fn real<F>(name: &str) -> F {
    let instance = if name == "vkCreateInstance" { vk::Instance::null() } else { *INSTANCE.lock() };
    let name = std::ffi::CString::new(name).unwrap();
    // SAFETY: the caller names the function's type.
    unsafe { std::mem::transmute_copy(&REAL.get().unwrap().get_instance_proc_addr(instance, name.as_ptr()).unwrap()) }
}

macro_rules! fallible {
    ($($name:ident($($argument:ident: $kind:ty),*) $(then $after:expr)?;)*) => {
        fn fallible(name: &str) -> Option<Function> {
            $(if name == stringify!($name) {
                type Signature = unsafe extern "system" fn($($kind),*) -> vk::Result;
                unsafe extern "system" fn call($($argument: $kind),*) -> vk::Result {
                    // SAFETY: the arguments are those of the real function, and its results are then valid.
                    failure(stringify!($name)).unwrap_or_else(|| unsafe {
                        let result = real::<Signature>(stringify!($name))($($argument),*);
                        $($after;)?
                        result
                    })
                }
                // SAFETY: callers cast it back to its own type.
                return Some(unsafe { transmute::<Signature, Function>(call) });
            })*
            None
        }
    };
}

fallible! {
    vkCreateInstance(a: Pointer, b: Pointer, made: *mut vk::Instance) then *INSTANCE.lock() = *made;
    vkEnumeratePhysicalDevices(a: Pointer, count: *mut u32, c: Pointer)
        then if faults(|faults| faults.no_devices) { *count = 0; return vk::Result::SUCCESS };
    vkCreateDevice(a: Pointer, b: Pointer, c: Pointer, d: Pointer);
    vkCreateSemaphore(a: Pointer, b: Pointer, c: Pointer, d: Pointer);
    vkCreateBuffer(a: Pointer, b: Pointer, c: Pointer, d: Pointer);
    vkAllocateMemory(a: Pointer, info: *const vk::MemoryAllocateInfo<'_>, c: Pointer, made: *mut Handle)
        then ALLOCATIONS.lock().push((*made, (*info).allocation_size));
    vkMapMemory(a: Pointer, b: Handle, c: u64, d: u64, e: u32, f: Pointer);
    vkBindBufferMemory(a: Pointer, b: Handle, c: Handle, d: u64);
    vkCreateCommandPool(a: Pointer, b: Pointer, c: Pointer, d: Pointer);
    vkAllocateCommandBuffers(a: Pointer, b: Pointer, c: Pointer);
    vkResetCommandPool(a: Pointer, b: Handle, c: u32);
    vkBeginCommandBuffer(a: Pointer, b: Pointer);
    vkEndCommandBuffer(a: Pointer);
    vkQueueSubmit(a: Pointer, b: u32, c: Pointer, d: Handle);
    vkWaitSemaphores(a: Pointer, b: Pointer, c: u64);
    vkGetSemaphoreCounterValue(a: Pointer, b: Handle, c: Pointer);
    vkCreateQueryPool(a: Pointer, b: Pointer, c: Pointer, d: Pointer);
    vkGetQueryPoolResults(a: Pointer, b: Handle, c: u32, d: u32, bytes: usize, results: *mut u8, g: u64, h: u32)
        then if faults(|faults| faults.dead_clock) { results.write_bytes(1, bytes) };
    vkCreatePipelineLayout(a: Pointer, b: Pointer, c: Pointer, d: Pointer);
    vkCreatePipelineCache(a: Pointer, b: Pointer, c: Pointer, d: Pointer);
    vkCreateComputePipelines(a: Pointer, b: Handle, c: u32, d: Pointer, e: Pointer, f: Pointer);
}

unsafe extern "system" fn free_memory(
    device: vk::Device,
    memory: vk::DeviceMemory,
    callbacks: *const vk::AllocationCallbacks<'_>,
) {
    ALLOCATIONS.lock().retain(|&(live, _)| live != vk::Handle::as_raw(memory));
    // SAFETY: the arguments are those of the real function.
    unsafe { real::<vk::PFN_vkFreeMemory>("vkFreeMemory")(device, memory, callbacks) }
}

unsafe extern "system" fn get_budget(_: vk::PhysicalDevice, properties: *mut vk::PhysicalDeviceMemoryProperties2<'_>) {
    // SAFETY: the back end calls this only for the budget, which is the one link of its chain.
    let budget = unsafe { &mut *(*properties).p_next.cast::<vk::PhysicalDeviceMemoryBudgetPropertiesEXT<'_>>() };
    budget.heap_usage.fill(ALLOCATIONS.lock().iter().map(|&(_, bytes)| bytes).sum());
    budget.heap_budget.fill(faults(|faults| faults.budget).unwrap_or(u64::MAX));
}

unsafe extern "system" fn create_module(
    device: vk::Device,
    info: *const vk::ShaderModuleCreateInfo<'_>,
    callbacks: *const vk::AllocationCallbacks<'_>,
    made: *mut vk::ShaderModule,
) -> vk::Result {
    // SAFETY: the arguments are those of the real function.
    let given = unsafe { std::slice::from_raw_parts((*info).p_code, (*info).code_size / 4) };
    let (mut code, is_idle) = (given[..5].to_vec(), faults(|faults| faults.idle_matrices));
    for (at, opcode, operands) in crate::spirv::instructions(given) {
        match operands {
            &[ty, result, _, _, sum, ..] if is_idle && opcode == Op::CooperativeMatrixMulAddKHR as u32 => {
                code.extend([4 << 16 | Op::CopyObject as u32, ty, result, sum]);
            }
            _ => code.extend(&given[at..=at + operands.len()]),
        }
    }
    LAST_MODULE.lock().clone_from(&code);
    let info = vk::ShaderModuleCreateInfo::default().code(&code);
    // SAFETY: as above.
    let create =
        || unsafe { real::<vk::PFN_vkCreateShaderModule>("vkCreateShaderModule")(device, &info, callbacks, made) };
    failure("vkCreateShaderModule").unwrap_or_else(create)
}

unsafe extern "system" fn get_features(device: vk::PhysicalDevice, features: *mut vk::PhysicalDeviceFeatures2<'_>) {
    let hide = faults(|faults| faults.hide);
    // SAFETY: the arguments are those of the real function, and each link of the chain is of the type that it states.
    unsafe {
        real::<vk::PFN_vkGetPhysicalDeviceFeatures2>("vkGetPhysicalDeviceFeatures2")(device, features);
        let mut link = features.cast::<vk::BaseOutStructure<'_>>();
        while !link.is_null() {
            if (*link).s_type == vk::StructureType::PHYSICAL_DEVICE_VULKAN_1_2_FEATURES {
                let v12 = &mut *link.cast::<vk::PhysicalDeviceVulkan12Features<'_>>();
                let all = [&mut v12.buffer_device_address, &mut v12.scalar_block_layout, &mut v12.timeline_semaphore];
                all.into_iter().zip(hide).filter(|(_, hidden)| *hidden).for_each(|(feature, _)| *feature = vk::FALSE);
            }
            link = (*link).p_next;
        }
    }
}

unsafe extern "system" fn get_instance_proc_addr(instance: vk::Instance, name: *const c_char) -> Option<Function> {
    // SAFETY: the name is a C string, and callers cast each function back to its own type.
    unsafe {
        match CStr::from_ptr(name).to_str().unwrap() {
            "vkGetDeviceProcAddr" => Some(transmute::<vk::PFN_vkGetDeviceProcAddr, Function>(get_device_proc_addr)),
            "vkGetPhysicalDeviceFeatures2" => {
                Some(transmute::<vk::PFN_vkGetPhysicalDeviceFeatures2, Function>(get_features))
            }
            "vkGetPhysicalDeviceMemoryProperties2" => {
                Some(transmute::<vk::PFN_vkGetPhysicalDeviceMemoryProperties2, Function>(get_budget))
            }
            other => fallible(other).or_else(|| REAL.get().unwrap().get_instance_proc_addr(instance, name)),
        }
    }
}

unsafe extern "system" fn get_device_proc_addr(device: vk::Device, name: *const c_char) -> Option<Function> {
    // SAFETY: the arguments are those of the real function.
    unsafe {
        match CStr::from_ptr(name).to_str().unwrap() {
            "vkFreeMemory" => Some(transmute::<vk::PFN_vkFreeMemory, Function>(free_memory)),
            "vkCreateShaderModule" => Some(transmute::<vk::PFN_vkCreateShaderModule, Function>(create_module)),
            other => {
                fallible(other).or_else(|| real::<vk::PFN_vkGetDeviceProcAddr>("vkGetDeviceProcAddr")(device, name))
            }
        }
    }
}
