//! One compute pipeline: how it is built, and what the driver's compiler says about it.

use std::sync::Arc;

use ash::vk;
use tefra_plan::{BackendError, Counters, DiskCache, PipelineStatistics};
use xxhash_rust::xxh3::Xxh3;

use crate::device::Device;
use crate::physical::text;
use crate::{Result, explained, metal, spirv};

/// What a pipeline is built from.
pub struct Recipe<'a> {
    pub kernel: &'a Arc<str>,
    pub source: &'a str,
    pub language: Language,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Language {
    Glsl {
        full_subgroups: bool,
        /// The width to pin its subgroups to.
        width: Option<usize>,
    },
    Ptx,
}

impl Language {
    /// GLSL that asks nothing of subgroups.
    pub const PLAIN_GLSL: Self = Self::Glsl { full_subgroups: false, width: None };
}

impl Recipe<'_> {
    /// Equal for two recipes exactly when one driver would build the same pipeline from them.
    pub fn key(&self, device: &Device) -> u128 {
        let (uuid, numbers) = device.physical.driver_identity();
        let mut hasher = Xxh3::new();
        hasher.update(&uuid);
        numbers.iter().for_each(|number| hasher.update(&number.to_le_bytes()));
        if let Language::Glsl { full_subgroups, width } = self.language {
            hasher.update(&width.unwrap_or(0).to_le_bytes());
            hasher.update(&[full_subgroups.into(), device.executables.is_some().into(), device.is_metal.into()]);
        }
        hasher.update(self.source.as_bytes());
        hasher.digest128()
    }
}

/// One of the compiler's statistics.
pub struct Figure {
    pub name: String,
    pub description: String,
    pub value: f64,
}

pub struct Pipeline {
    pub raw: vk::Pipeline,
    /// The label of the first step that needed it.
    kernel: Arc<str>,
    device: Arc<Device>,
}

impl Pipeline {
    /// Builds a pipeline through a `VkPipelineCache` of its own, so that the driver's binary is one file on disk, and
    /// takes no memory once the pipeline is gone.
    pub fn build(
        device: &Arc<Device>,
        layout: vk::PipelineLayout,
        recipe: &Recipe<'_>,
        disk: &DiskCache,
        counters: &Counters,
    ) -> Result<Self> {
        let code = spirv::get_or_compile(recipe.kernel, recipe.source, disk, counters)?;
        if let Some(origin) = tefra_kernels::Origin::of(recipe.source)
            && let Some(refusal) = crate::custom::refusal(&code, device)
        {
            return Err(BackendError::Invalid(format!("the kernel `{}` in {} {refusal}", recipe.kernel, origin.file)));
        }
        let code = if device.is_metal { metal::without_precise_calls(&code) } else { code };
        let key = recipe.key(device);
        let binary = disk.load(key);
        let mut objects = BuildObjects { device, module: vk::ShaderModule::null(), cache: vk::PipelineCache::null() };
        // SAFETY: the code is the compiler's, and the binary is this driver's; the checksums of both were verified.
        unsafe {
            let info = vk::ShaderModuleCreateInfo::default().code(&code);
            objects.module = device.check("vkCreateShaderModule", device.raw.create_shader_module(&info, None))?;
            let info = vk::PipelineCacheCreateInfo::default().initial_data(binary.as_deref().unwrap_or_default());
            objects.cache = device.check("vkCreatePipelineCache", device.raw.create_pipeline_cache(&info, None))?;
        }
        // Code that the validation layer has rejected might crash the driver.
        device.check_health()?;
        let refused = |cause| format!("the driver cannot build the kernel `{}`: {cause}", recipe.kernel);
        let raw = objects.link(layout, recipe).map_err(explained(refused))?;
        let pipeline = Self { raw, kernel: recipe.kernel.clone(), device: device.clone() };
        device.name(raw, recipe.kernel);
        if binary.is_none() {
            // SAFETY: the cache is live, and this thread's alone.
            let binary = unsafe { device.raw.get_pipeline_cache_data(objects.cache) };
            disk.store(key, &device.check("vkGetPipelineCacheData", binary)?);
        }
        Ok(pipeline)
    }

    /// The compiler's figures, if the driver keeps any.
    pub fn statistics(&self) -> Option<PipelineStatistics> {
        let figures = self.figures()?.into_iter().map(|figure| (figure.name, figure.value));
        Some(PipelineStatistics::new(self.kernel.to_string(), figures.collect()))
    }

    pub fn figures(&self) -> Option<Vec<Figure>> {
        use vk::PipelineExecutableStatisticFormatKHR as Format;
        let executables = self.device.executables.as_ref()?;
        let info = vk::PipelineInfoKHR::default().pipeline(self.raw);
        // SAFETY: the feature is enabled, so the pipeline was built to capture statistics; it has an executable 0.
        let statistics = unsafe {
            executables.get_pipeline_executable_properties(&info).ok()?.first()?;
            let info = vk::PipelineExecutableInfoKHR::default().pipeline(self.raw);
            executables.get_pipeline_executable_statistics(&info).ok()?
        };
        let figure = |statistic: &vk::PipelineExecutableStatisticKHR<'_>| {
            // SAFETY: the format says which member of the union is set.
            let value = unsafe {
                match statistic.format {
                    Format::BOOL32 => statistic.value.b32.into(),
                    Format::INT64 => statistic.value.i64 as f64,
                    Format::UINT64 => statistic.value.u64 as f64,
                    Format::FLOAT64 => statistic.value.f64,
                    _ => return None,
                }
            };
            Some(Figure {
                name: text(statistic.name_as_c_str()),
                description: text(statistic.description_as_c_str()),
                value,
            })
        };
        Some(statistics.iter().filter_map(figure).collect())
    }
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        // SAFETY: a frame in flight keeps its program, and the program its pipelines.
        unsafe { self.device.raw.destroy_pipeline(self.raw, None) }
    }
}

/// The objects that are needed only while a pipeline is built.
struct BuildObjects<'a> {
    device: &'a Device,
    module: vk::ShaderModule,
    cache: vk::PipelineCache,
}

impl BuildObjects<'_> {
    fn link(&self, layout: vk::PipelineLayout, recipe: &Recipe<'_>) -> Result<vk::Pipeline> {
        let mut stage = vk::PipelineShaderStageCreateInfo::default()
            .stage(vk::ShaderStageFlags::COMPUTE)
            .module(self.module)
            .name(c"main");
        let mut pin = vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo::default();
        if let Language::Glsl { width: Some(width), .. } = recipe.language {
            pin = pin.required_subgroup_size(width as u32);
            stage = stage.push_next(&mut pin);
        }
        if let Language::Glsl { full_subgroups: true, .. } = recipe.language {
            stage = stage.flags(vk::PipelineShaderStageCreateFlags::REQUIRE_FULL_SUBGROUPS);
        }
        let mut info = vk::ComputePipelineCreateInfo::default().stage(stage).layout(layout);
        if self.device.executables.is_some() {
            info = info.flags(vk::PipelineCreateFlags::CAPTURE_STATISTICS_KHR);
        }
        // SAFETY: the module, the cache and the layout are live, and the kernel was written for the device's limits.
        let built = unsafe { self.device.raw.create_compute_pipelines(self.cache, &[info], None) };
        Ok(self.device.check("vkCreateComputePipelines", built.map_err(|(_, error)| error))?[0])
    }
}

impl Drop for BuildObjects<'_> {
    fn drop(&mut self) {
        // SAFETY: a pipeline needs neither once it is built, and either may be null.
        unsafe {
            self.device.raw.destroy_shader_module(self.module, None);
            self.device.raw.destroy_pipeline_cache(self.cache, None);
        }
    }
}
