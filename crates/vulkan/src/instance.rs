//! The loader, the instance, and the devices that it lists.

use std::path::{Path, PathBuf};

use ash::{Entry, LoadingError, ext, khr, vk};
use parking_lot::RwLock;
use tefra_plan::{DeviceReport, Unavailable};

use crate::options::Options;
use crate::physical::Physical;
use crate::{exit, metal, validation, visibility};

/// Held while an instance or a device is made or destroyed: drivers have crashed when two threads did so at once.
///
/// Calls for PTX hold it for reading. Making a device takes a lock of NVIDIA's Vulkan driver and then one of CUDA's, and
/// loading a module takes the two in the other order.
pub static LIFECYCLE: RwLock<()> = RwLock::new(());

/// Loads the system's loader.
pub fn load() -> Result<Entry, Unavailable> {
    let sdk = std::env::var_os("VULKAN_SDK").map(PathBuf::from);
    // SAFETY: a Vulkan loader's initializers ask nothing of the caller.
    let by_name = unsafe { Entry::load() };
    load_first(by_name, if cfg!(target_os = "macos") { macos_libraries(sdk.as_deref()) } else { Vec::new() })
}

/// Where the Vulkan SDK, Homebrew and MacPorts put the loader, none of which macOS searches. After those comes MoltenVK
/// itself, which works without a loader and is all that its own package installs.
pub fn macos_libraries(sdk: Option<&Path>) -> Vec<PathBuf> {
    let prefixes = sdk.into_iter().chain(["/usr/local", "/opt/homebrew", "/opt/local"].map(Path::new));
    let in_each = |name| prefixes.clone().map(move |prefix| prefix.join("lib").join(name));
    ["libvulkan.1.dylib", "libMoltenVK.dylib"].into_iter().flat_map(in_each).collect()
}

/// The library that was loaded by its name, or else the first of the others that loads.
pub fn load_first(by_name: Result<Entry, LoadingError>, others: Vec<PathBuf>) -> Result<Entry, Unavailable> {
    // SAFETY: a Vulkan loader's initializers ask nothing of the caller.
    let by_path = |error| others.iter().find_map(|path| unsafe { Entry::load_from(path) }.ok()).ok_or(error);
    let entry = by_name.or_else(by_path).map_err(|error| Unavailable::NoLoader(error.to_string()))?;
    // Drivers keep threads of their own, so the library must never be unloaded.
    std::mem::forget(entry.clone());
    Ok(entry)
}

/// A Vulkan instance. It is never destroyed.
pub struct Instance {
    pub raw: ash::Instance,
    pub entry: Entry,
    /// Whether `VK_EXT_debug_utils` is enabled.
    pub has_markers: bool,
    /// Whether MoltenVK, if it is among the drivers, has been told to turn off fast math.
    pub fast_math_is_off: bool,
    pub devices: Vec<Physical>,
    /// Whether the validation layer is enabled.
    pub validated: bool,
    pub validation: &'static validation::Log,
}

impl Instance {
    pub fn new(entry: Entry, options: &Options) -> Result<Self, Unavailable> {
        let _driver = exit::hold();
        let _lifecycle = LIFECYCLE.write();
        let failed = |error: vk::Result| Unavailable::NoInstance(format!("{error:?}"));
        let layer = if options.validate { validation_layer(&entry).map_err(failed)? } else { None };
        let validated = layer.is_some();
        let (raw, has_markers, fast_math_is_off) = create(&entry, validated).map_err(failed)?;
        let validation: &'static validation::Log = Box::leak(Box::default());
        if validated {
            let debug = ext::debug_utils::Instance::new(&entry, &raw);
            // SAFETY: the extension is enabled along with the layer, and the log lives for ever.
            unsafe { debug.create_debug_utils_messenger(&validation.messenger(), None) }.map_err(failed)?;
        }
        // SAFETY: the instance is live.
        let handles = match unsafe { raw.enumerate_physical_devices() } {
            Ok(handles) => handles,
            // This is how the loader says that none of its drivers found hardware.
            Err(vk::Result::ERROR_INITIALIZATION_FAILED) => Vec::new(),
            Err(error) => return Err(failed(error)),
        };
        let describe = |(index, handle)| Physical::describe(&entry, &raw, handle, index, options, layer);
        let devices = handles.into_iter().enumerate().map(describe).collect::<Result<Vec<_>, _>>();
        let mut devices = devices.map_err(failed)?;
        let addresses = Vec::from_iter(devices.iter().map(|device| device.address.clone()));
        let variable = |name: &str| std::env::var_os(name).map(|value| value.to_string_lossy().into_owned());
        for (device, setting) in devices.iter_mut().zip(visibility::hidden_by(&addresses, variable)) {
            device.hidden_by = setting;
        }
        Ok(Self { raw, entry, has_markers, fast_math_is_off, devices, validated, validation })
    }

    pub fn reports(&self) -> Vec<DeviceReport> {
        self.devices.iter().map(Physical::report).collect()
    }

    /// Why none of the devices can be used: the reason of the most promising one.
    pub fn unavailable(&self) -> Option<Unavailable> {
        let best = self.reports().into_iter().min_by_key(|report| (report.unusable.is_some(), report.device_type));
        best.map_or(Some(Unavailable::NoDevices), |report| report.unusable)
    }
}

/// The version of Vulkan that the validation layer knows, if it is installed.
fn validation_layer(entry: &Entry) -> Result<Option<u32>, vk::Result> {
    // SAFETY: the call has no preconditions.
    let layers = unsafe { entry.enumerate_instance_layer_properties() }?;
    Ok(layers.iter().find(|layer| layer.layer_name_as_c_str() == Ok(validation::LAYER)).map(|layer| layer.spec_version))
}

/// The instance, whether it has markers, and whether it took MoltenVK's setting.
fn create(entry: &Entry, validated: bool) -> Result<(ash::Instance, bool, bool), vk::Result> {
    // SAFETY: the call has no preconditions.
    let offered = unsafe { entry.enumerate_instance_extension_properties(None) }?;
    let application = vk::ApplicationInfo::default().engine_name(c"Tefra").api_version(vk::API_VERSION_1_3);
    let mut info = vk::InstanceCreateInfo::default().application_info(&application);
    let (mut extensions, mut layers) = (Vec::new(), Vec::new());
    let has = |name| offered.iter().any(|extension| extension.extension_name_as_c_str() == Ok(name));
    let has_markers = validated || has(ext::debug_utils::NAME);
    extensions.extend(has_markers.then_some(ext::debug_utils::NAME.as_ptr()));
    // Without this, the loader hides MoltenVK.
    if has(khr::portability_enumeration::NAME) {
        extensions.push(khr::portability_enumeration::NAME.as_ptr());
        info = info.flags(vk::InstanceCreateFlags::ENUMERATE_PORTABILITY_KHR);
    }
    let (has_settings, settings) = (has(ext::layer_settings::NAME), [metal::fast_math_off()]);
    let mut settings = vk::LayerSettingsCreateInfoEXT::default().settings(&settings);
    if has_settings {
        extensions.push(ext::layer_settings::NAME.as_ptr());
        info = info.push_next(&mut settings);
    }
    let mut checks = vk::ValidationFeaturesEXT::default()
        .enabled_validation_features(&[vk::ValidationFeatureEnableEXT::SYNCHRONIZATION_VALIDATION])
        // The layer's own cache is a file that all processes share, whatever features their devices enable.
        .disabled_validation_features(&[vk::ValidationFeatureDisableEXT::SHADER_VALIDATION_CACHE]);
    if validated {
        layers.push(validation::LAYER.as_ptr());
        extensions.push(ext::validation_features::NAME.as_ptr());
        info = info.push_next(&mut checks);
    }
    let info = info.enabled_extension_names(&extensions).enabled_layer_names(&layers);
    // SAFETY: every name is a static string that the loader or the layer offers.
    Ok((unsafe { entry.create_instance(&info, None) }?, has_markers, has_settings))
}
