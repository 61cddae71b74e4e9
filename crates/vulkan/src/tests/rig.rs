//! An open device, and plans made by hand.

use std::sync::{Arc, LazyLock};

use ash::vk;
use tefra_graph::{DispatchIds, Slot};
use tefra_kernels::{Parameter, Shader};
use tefra_plan::{
    Backend, Buffer, BufferId, FaultCell, KernelKind, Launch, Memory, Place, Plan, Program, Step, settings,
};

use crate::Result;
use crate::backend::Vulkan;
use crate::instance::{self, Instance};
use crate::options::Options;

/// The best usable device of an instance. Without one the test is skipped, unless Vulkan is required.
pub fn best(instance: Option<&Instance>) -> Option<(&Instance, usize)> {
    let usable = instance.into_iter().flat_map(Instance::reports).filter(|report| report.unusable.is_none());
    let best = usable.min_by_key(|report| report.device_type);
    if best.is_none() {
        assert!(
            !settings::switch("TEFRA_REQUIRE_VULKAN", false).unwrap(),
            "Vulkan is required, and no device is usable"
        );
        eprintln!("skipped: no usable Vulkan device");
    }
    Some((instance?, best?.index?))
}

pub fn validated(min_spec: bool) -> Options {
    Options { validate: true, min_spec, ..Options::default() }
}

/// The instance that most tests share.
pub fn shared(min_spec: bool) -> Option<(&'static Instance, usize)> {
    static INSTANCES: LazyLock<[Option<Instance>; 2]> = LazyLock::new(|| {
        [false, true].map(|min_spec| Instance::new(instance::load().ok()?, &validated(min_spec)).ok())
    });
    best(INSTANCES[usize::from(min_spec)].as_ref())
}

pub fn open((instance, index): (&Instance, usize), options: &Options) -> Result<Vulkan> {
    Vulkan::open(instance, index, options, Arc::default(), Arc::default())
}

/// Runs a test on the device as it is, and held to the minimum, where copies are staged and the clock is not
/// calibrated.
pub fn on_both(test: impl Fn(&Vulkan)) {
    for place in [false, true].into_iter().filter_map(shared) {
        test(&open(place, &Options { statistics: true, ..Options::default() }).unwrap());
        assert_eq!(place.0.validation.errors(), [""; 0]);
    }
}

pub const HEADER: &str = "#version 460
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_scalar_block_layout : require
layout(buffer_reference, scalar, buffer_reference_align = 4) coherent buffer Words { uint at[]; };
";

pub fn shader(text: &str, parameters: Vec<Parameter>) -> Shader {
    Shader {
        source: format!("{HEADER}{text}"),
        parameters,
        in_table: false,
        grid: [1; 3],
        is_sliced: false,
        full_subgroups: false,
    }
}

/// `to = from * factor + scalar 0`, on 64 words. The factor is in the source, so each has a pipeline of its own.
pub fn affine(from: u32, to: u32, factor: u32) -> Shader {
    let text = format!(
        "layout(local_size_x = 64) in;
        layout(push_constant, scalar) uniform Block {{ Words from; Words to; uint term; }};
        void main() {{ uint i = gl_GlobalInvocationID.x; to.at[i] = from.at[i] * {factor}u + term; }}"
    );
    let [from, to] = [from, to].map(|buffer| Parameter::Address(BufferId(buffer)));
    shader(&text, vec![from, to, Parameter::Scalar32(Slot(0))])
}

/// A plan of one batch with steps at these levels, in which buffer `n` is binding `n`.
pub fn plan(levels: impl IntoIterator<Item = u32>) -> Plan {
    let step = |level| Step {
        kind: KernelKind::Elementwise,
        axes: vec![64],
        expr: Vec::new(),
        stores: Vec::new(),
        level,
        stable_sizes: None,
        parts: 1,
    };
    let steps: Vec<_> = levels.into_iter().map(step).collect();
    Plan {
        labels: (0..steps.len()).map(|step| format!("step {step}").into()).collect(),
        batches: std::iter::once(0..steps.len()).collect(),
        buffers: (0..8).map(|binding| Place { binding, offset: 0 }).collect(),
        steps,
    }
}

/// A plan that is ready to launch.
pub struct Job<'a> {
    vulkan: &'a Vulkan,
    pub plan: Plan,
    pub program: Program,
    pub faults: Box<dyn FaultCell>,
}

impl<'a> Job<'a> {
    pub fn new(vulkan: &'a Vulkan, plan: Plan, shaders: Vec<Shader>) -> Result<Self> {
        Ok(Self {
            vulkan,
            program: vulkan.link(&plan, shaders.into_iter().map(Into::into).collect(), None)?,
            faults: vulkan.fault_cell()?,
            plan,
        })
    }

    /// A chain of steps, each of which multiplies binding 0 by a factor and adds the scalar.
    pub fn chain(vulkan: &'a Vulkan, factors: &[u32]) -> Result<Self> {
        let shaders = factors.iter().map(|&factor| affine(0, 0, factor)).collect();
        Self::new(vulkan, plan(0..factors.len() as u32), shaders)
    }

    pub fn launch(&self, bindings: &[&Buffer], scalars: &[u64]) -> Result<DispatchIds> {
        let bindings: Vec<&dyn Memory> = bindings.iter().map(|buffer| &***buffer).collect();
        let ids = DispatchIds::reserve(self.plan.steps.len());
        let (plan, program, faults) = (&self.plan, &self.program, &*self.faults);
        self.vulkan.launch(&Launch { plan, program, bindings: &bindings, scalars, faults, serial: 77, ids })?;
        Ok(ids)
    }
}

/// 64 copies of a word, on the device.
pub fn filled(vulkan: &Vulkan, word: u32) -> Result<Buffer> {
    vulkan.upload(&word.to_le_bytes().repeat(64))
}

pub fn words<const N: usize>(vulkan: &Vulkan, buffer: &Buffer) -> Result<[u32; N]> {
    let mut bytes = [[0; 4]; N];
    vulkan.download(&**buffer, 0, bytes.as_flattened_mut())?;
    Ok(bytes.map(u32::from_le_bytes))
}

/// Holds up the compute queue until it is dropped, so that whatever is launched meanwhile stays in flight.
pub struct Stall<'a> {
    vulkan: &'a Vulkan,
    semaphore: vk::Semaphore,
}

impl<'a> Stall<'a> {
    pub fn new(vulkan: &'a Vulkan) -> Self {
        let (raw, place) = (&vulkan.device.raw, vulkan.device.compute);
        let mut kind = vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        let mut values = vk::TimelineSemaphoreSubmitInfo::default().wait_semaphore_values(&[1]);
        // SAFETY: no other thread is using the queue when a test stalls it.
        unsafe {
            let semaphore =
                raw.create_semaphore(&vk::SemaphoreCreateInfo::default().push_next(&mut kind), None).unwrap();
            let wait = vk::SubmitInfo::default()
                .wait_semaphores(std::slice::from_ref(&semaphore))
                .wait_dst_stage_mask(&[vk::PipelineStageFlags::ALL_COMMANDS])
                .push_next(&mut values);
            raw.queue_submit(raw.get_device_queue(place.family, place.index), &[wait], vk::Fence::null()).unwrap();
            Self { vulkan, semaphore }
        }
    }
}

impl Drop for Stall<'_> {
    fn drop(&mut self) {
        let (raw, timeline) = (&self.vulkan.device.raw, &self.vulkan.compute.timeline);
        let held = timeline.submitted();
        // SAFETY: every test launches behind its stall, so the semaphore is unused once that work has finished.
        unsafe {
            raw.signal_semaphore(&vk::SemaphoreSignalInfo::default().semaphore(self.semaphore).value(1)).unwrap();
            let wait = vk::SemaphoreWaitInfo::default().semaphores(std::slice::from_ref(&timeline.semaphore));
            raw.wait_semaphores(&wait.values(&[held]), u64::MAX).unwrap();
            raw.destroy_semaphore(self.semaphore, None);
        }
    }
}
