//! The errors that the Khronos validation layer reports.

use std::ffi::{CStr, c_void};
use std::sync::OnceLock;

use ash::vk;

use tefra_plan::BackendError;

use crate::Result;

pub const LAYER: &CStr = c"VK_LAYER_KHRONOS_validation";

/// The first error under one instance. Every later call fails with it.
#[derive(Default)]
pub struct Log(OnceLock<String>);

impl Log {
    /// The description of a messenger that writes to this log.
    pub fn messenger(&'static self) -> vk::DebugUtilsMessengerCreateInfoEXT<'static> {
        vk::DebugUtilsMessengerCreateInfoEXT::default()
            .message_severity(vk::DebugUtilsMessageSeverityFlagsEXT::ERROR)
            .message_type(vk::DebugUtilsMessageTypeFlagsEXT::VALIDATION)
            .pfn_user_callback(Some(record))
            .user_data(std::ptr::from_ref(self).cast_mut().cast())
    }

    #[cfg(test)]
    pub fn errors(&self) -> Vec<String> {
        Vec::from_iter(self.0.get().cloned())
    }

    /// Fails with the first error, once there has been one.
    pub fn check(&self) -> Result<()> {
        self.0.get().map_or(Ok(()), |error| Err(BackendError::Driver(format!("Vulkan validation failed: {error}"))))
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
    log.0.get_or_init(|| message.unwrap_or_default().to_string_lossy().into_owned());
    vk::FALSE
}
