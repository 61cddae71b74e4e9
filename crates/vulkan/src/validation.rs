//! The errors that the Khronos validation layer reports.

use std::ffi::{CStr, c_void};
use std::sync::atomic::{AtomicBool, Ordering};

use ash::vk;
use parking_lot::Mutex;
use tefra_plan::BackendError;

use crate::Result;

pub const LAYER: &CStr = c"VK_LAYER_KHRONOS_validation";

/// One mistake tends to repeat with every dispatch, and the first reports are the useful ones.
const KEPT: usize = 64;

/// The errors reported under one instance.
#[derive(Default)]
pub struct Log {
    any: AtomicBool,
    errors: Mutex<Vec<String>>,
}

impl Log {
    /// The description of a messenger that writes to this log.
    pub fn messenger(&'static self) -> vk::DebugUtilsMessengerCreateInfoEXT<'static> {
        vk::DebugUtilsMessengerCreateInfoEXT::default()
            .message_severity(vk::DebugUtilsMessageSeverityFlagsEXT::ERROR)
            .message_type(vk::DebugUtilsMessageTypeFlagsEXT::VALIDATION)
            .pfn_user_callback(Some(record))
            .user_data(std::ptr::from_ref(self).cast_mut().cast())
    }

    pub fn errors(&self) -> Vec<String> {
        self.errors.lock().clone()
    }

    /// Fails with the first error, once there has been one.
    pub fn check(&self) -> Result<()> {
        if self.any.load(Ordering::Acquire) {
            return Err(BackendError::Driver(format!("Vulkan validation failed: {}", self.errors.lock()[0])));
        }
        Ok(())
    }
}

unsafe extern "system" fn record(
    _: vk::DebugUtilsMessageSeverityFlagsEXT,
    _: vk::DebugUtilsMessageTypeFlagsEXT,
    data: *const vk::DebugUtilsMessengerCallbackDataEXT<'_>,
    log: *mut c_void,
) -> vk::Bool32 {
    // SAFETY: the layer passes valid data, and the static log that `messenger` gave it.
    let (message, log) = unsafe { ((*data).message_as_c_str(), &*log.cast::<Log>()) };
    let mut errors = log.errors.lock();
    if errors.len() < KEPT {
        errors.push(message.unwrap_or_default().to_string_lossy().into_owned());
    }
    log.any.store(true, Ordering::Release);
    vk::FALSE
}
