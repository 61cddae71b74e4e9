//! Cooperative matrices: which a device can multiply, and the features that kernels need in order to.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use ash::{Entry, khr, vk};
use tefra_graph::DType;
use tefra_plan::{Feature, MatrixShape, MatrixShapes};

// `ash` predates these extensions, so their structures are declared here.
const BFLOAT16: &CStr = c"VK_KHR_shader_bfloat16";
const BFLOAT16_FEATURES: i32 = 1_000_141_000;
const BFLOAT16_COMPONENT: vk::ComponentTypeKHR = vk::ComponentTypeKHR::from_raw(1_000_141_000);
const MATRIX2: &CStr = c"VK_NV_cooperative_matrix2";
const MATRIX2_FEATURES: i32 = 1_000_593_000;

/// The versions of Vulkan that brought each extension. An older validation layer takes its use for an error.
const MATRIX_SINCE: u32 = vk::make_api_version(0, 1, 3, 255);
const BFLOAT16_SINCE: u32 = vk::make_api_version(0, 1, 4, 311);
const MATRIX2_SINCE: u32 = vk::make_api_version(0, 1, 3, 300);

/// A structure whose members, after the two that all have, are 32 bits each.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct RawFeatures<const N: usize> {
    kind: vk::StructureType,
    next: *mut c_void,
    words: [u32; N],
}

impl<const N: usize> RawFeatures<N> {
    fn new(kind: i32, words: [u32; N]) -> Self {
        Self { kind: vk::StructureType::from_raw(kind), next: null_mut(), words }
    }
}

// SAFETY: each is laid out as the structure that its `kind` names, and is chained only where that one may be.
unsafe impl<const N: usize> vk::ExtendsPhysicalDeviceFeatures2 for RawFeatures<N> {}
// SAFETY: as above.
unsafe impl<const N: usize> vk::ExtendsDeviceCreateInfo for RawFeatures<N> {}

/// The matrices that a device is opened with. The default is none.
#[derive(Clone, Copy, Default)]
pub struct Matrices {
    pub subgroup: MatrixShapes,
    /// `shaderInt8`, which is enabled along with matrices where the device has it.
    pub int8: bool,
    /// See [`tefra_plan::GpuLimits::matrix_elements`].
    pub elements: bool,
}

/// A device to ask.
pub struct Query<'a> {
    pub entry: &'a Entry,
    pub instance: &'a ash::Instance,
    pub handle: vk::PhysicalDevice,
    pub has: &'a dyn Fn(&CStr) -> bool,
    /// The version of Vulkan that the validation layer knows, if it is enabled.
    pub layer: Option<u32>,
}

impl Query<'_> {
    fn offers(&self, extension: &CStr, since: u32) -> bool {
        let (offered, known) = ((self.has)(extension), self.layer.is_none_or(|layer| layer >= since));
        if offered && !known {
            tracing::warn!("{} is not used, as the validation layer is too old for it", extension.to_string_lossy());
        }
        offered && known
    }

    fn features(&self, wanted: &mut impl vk::ExtendsPhysicalDeviceFeatures2) {
        let mut features = vk::PhysicalDeviceFeatures2::default().push_next(wanted);
        // SAFETY: callers ask only for structures of the device's extensions.
        unsafe { self.instance.get_physical_device_features2(self.handle, &mut features) }
    }

    /// The answer of a function that lists structures. It is empty if the function fails.
    ///
    /// # Safety
    /// The function is one of the device's extensions', and fills an array of what `blank` is.
    pub unsafe fn list<T: Clone>(&self, function: &CStr, blank: T) -> Vec<T> {
        type List<T> = unsafe extern "system" fn(vk::PhysicalDevice, *mut u32, *mut T) -> vk::Result;
        // SAFETY: the caller guarantees the signature, and `count` is the length of the array.
        unsafe {
            let Some(list) = self.entry.get_instance_proc_addr(self.instance.handle(), function.as_ptr()) else {
                return Vec::new();
            };
            let (list, mut count) = (std::mem::transmute::<unsafe extern "system" fn(), List<T>>(list), 0);
            let counted = list(self.handle, &mut count, null_mut()) == vk::Result::SUCCESS;
            let mut all = vec![blank; count as usize];
            let listed = counted && list(self.handle, &mut count, all.as_mut_ptr()) == vk::Result::SUCCESS;
            all.truncate(if listed { count as usize } else { 0 });
            all
        }
    }

    /// The usable matrices of a device that has full subgroups and 16-bit storage.
    pub fn matrices(&self, v12: &vk::PhysicalDeviceVulkan12Features) -> Matrices {
        // Under the memory model, the atomics of every other kernel need its device scope.
        let needed = [v12.vulkan_memory_model, v12.vulkan_memory_model_device_scope, v12.shader_float16];
        if needed.contains(&vk::FALSE) || !self.offers(khr::cooperative_matrix::NAME, MATRIX_SINCE) {
            return Matrices::default();
        }
        let mut features = vk::PhysicalDeviceCooperativeMatrixFeaturesKHR::default();
        self.features(&mut features);
        let mut stages = vk::PhysicalDeviceCooperativeMatrixPropertiesKHR::default();
        let mut properties = vk::PhysicalDeviceProperties2::default().push_next(&mut stages);
        // SAFETY: the device has the extension.
        unsafe { self.instance.get_physical_device_properties2(self.handle, &mut properties) };
        if features.cooperative_matrix == vk::FALSE
            || !stages.cooperative_matrix_supported_stages.contains(vk::ShaderStageFlags::COMPUTE)
        {
            return Matrices::default();
        }

        let mut bfloat16 = RawFeatures::new(BFLOAT16_FEATURES, [vk::FALSE; 3]);
        if self.offers(BFLOAT16, BFLOAT16_SINCE) {
            self.features(&mut bfloat16);
        }
        let [bf16_type, _dot_product, bf16_matrices] = bfloat16.words.map(|word| word == vk::TRUE);
        let int8 = v12.shader_int8 == vk::TRUE;
        let usable = |shape: &MatrixShape| match shape.operands {
            DType::F16 => true,
            DType::BF16 => bf16_type && bf16_matrices,
            _ => int8,
        };
        let blank = vk::CooperativeMatrixPropertiesKHR::default();
        // SAFETY: the device has the extension, and that is the function's structure.
        let offered = unsafe { self.list(c"vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR", blank) };
        let shapes = offered.iter().filter(|entry| entry.scope == vk::ScopeKHR::SUBGROUP).filter_map(|entry| {
            let types = [entry.a_type, entry.b_type, entry.c_type, entry.result_type];
            shape([entry.m_size, entry.n_size, entry.k_size], types, entry.saturating_accumulation)
        });
        let subgroup = largest(shapes.filter(usable));
        if subgroup == MatrixShapes::NONE {
            return Matrices::default();
        }
        let mut matrix2 = RawFeatures::new(MATRIX2_FEATURES, [vk::FALSE; 7]);
        if self.offers(MATRIX2, MATRIX2_SINCE) {
            self.features(&mut matrix2);
        }
        let [_, _, reductions, conversions, per_element, _, _] = matrix2.words.map(|word| word == vk::TRUE);
        Matrices { subgroup, int8, elements: reductions && conversions && per_element }
    }
}

/// A listed shape, if kernels can use it: operands of one type, wide accumulators that do not saturate, and sizes that
/// divide the tiles.
fn shape(sizes: [u32; 3], [a, b, c, result]: [vk::ComponentTypeKHR; 4], saturating: vk::Bool32) -> Option<MatrixShape> {
    use vk::ComponentTypeKHR as Type;
    let operands = match (a, c) {
        (Type::FLOAT16, Type::FLOAT32) => DType::F16,
        (BFLOAT16_COMPONENT, Type::FLOAT32) => DType::BF16,
        (Type::SINT8, Type::SINT32) => DType::I8,
        (Type::UINT8, Type::UINT32) => DType::U8,
        _ => return None,
    };
    let regular = sizes.iter().all(|size| size.is_power_of_two() && (8..=64).contains(size));
    (a == b && c == result && saturating == vk::FALSE && regular)
        .then(|| MatrixShape::new(operands, sizes.map(|size| size as usize)))
}

/// For each dtype, the largest shape.
fn largest(shapes: impl Iterator<Item = MatrixShape>) -> MatrixShapes {
    let mut shapes: Vec<_> = shapes.collect();
    shapes.sort_by_key(|shape| (shape.m * shape.n * shape.k, shape.m, shape.n));
    shapes.into_iter().fold(MatrixShapes::NONE, MatrixShapes::with)
}

/// The structures that enable matrices, apart from the core versions' own.
pub struct MatrixFeatureChain(vk::PhysicalDeviceCooperativeMatrixFeaturesKHR<'static>, RawFeatures<3>, RawFeatures<7>);

impl Default for MatrixFeatureChain {
    fn default() -> Self {
        Self(
            vk::PhysicalDeviceCooperativeMatrixFeaturesKHR::default().cooperative_matrix(true),
            RawFeatures::new(BFLOAT16_FEATURES, [vk::TRUE, vk::FALSE, vk::TRUE]),
            RawFeatures::new(MATRIX2_FEATURES, [false, false, true, true, true, false, false].map(u32::from)),
        )
    }
}

impl Matrices {
    pub fn any(&self) -> bool {
        self.subgroup != MatrixShapes::NONE
    }

    /// The extensions, each with whether it is used.
    fn extensions(&self) -> [(&'static CStr, bool); 3] {
        [
            (khr::cooperative_matrix::NAME, self.any()),
            (BFLOAT16, self.subgroup.get(DType::BF16).is_some()),
            (MATRIX2, self.elements),
        ]
    }

    pub fn features(&self) -> [Feature; 3] {
        self.extensions().map(|(name, used)| Feature::new(&name.to_string_lossy(), false, used))
    }

    /// Adds the extensions that are used, and their features, to the description of a device.
    pub fn enable<'a>(
        &self,
        mut info: vk::DeviceCreateInfo<'a>,
        MatrixFeatureChain(matrix, bfloat16, matrix2): &'a mut MatrixFeatureChain,
        extensions: &mut Vec<&'static CStr>,
    ) -> vk::DeviceCreateInfo<'a> {
        let structures: [&mut dyn vk::ExtendsDeviceCreateInfo; 3] = [matrix, bfloat16, matrix2];
        for ((name, _), structure) in self.extensions().into_iter().zip(structures).filter(|((_, used), _)| *used) {
            extensions.push(name);
            info = info.push_next(structure);
        }
        info
    }
}
