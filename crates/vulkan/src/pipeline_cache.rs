//! A device's pipelines and PTX functions: one for each distinct source, built in parallel, and bounded in number.

use std::sync::{Arc, OnceLock};

use ash::vk;
use parking_lot::Mutex;
use rayon::iter::{ParallelBridge, ParallelIterator};
use rayon::{ThreadPool, ThreadPoolBuilder};
use rustc_hash::{FxHashMap, FxHashSet};
use tefra_plan::{BACKGROUND_THREAD, BackendError, Counters, DiskCache, PipelineStatistics};

use crate::device::Device;
use crate::native::Function;
use crate::pipeline::{Figure, Language, Pipeline, Recipe};
use crate::{Result, exit};

/// Pipelines that are kept although no program uses them.
const IDLE_PIPELINES: usize = 512;

/// Both compilers recurse over a kernel's expressions.
const COMPILER_STACK_BYTES: usize = 32 << 20;

/// The threads that compile, one for each core. They start with the first pipeline. What is built in the background has
/// threads of its own, so that a step never waits behind it, and leaves the script a core.
fn compiler_threads() -> Result<&'static ThreadPool> {
    static POOLS: [OnceLock<ThreadPool>; 2] = [const { OnceLock::new() }; 2];
    let is_background = usize::from(std::thread::current().name() == Some(BACKGROUND_THREAD));
    if let Some(pool) = POOLS[is_background].get() {
        return Ok(pool);
    }
    let threads = std::thread::available_parallelism().map_or(1, usize::from) - is_background;
    let pool = ThreadPoolBuilder::new().num_threads(threads.max(2)).thread_name(|_| "tefra-compile".into());
    let pool = pool.stack_size(COMPILER_STACK_BYTES).build();
    pool.map(|pool| POOLS[is_background].get_or_init(|| pool)).map_err(refused)
}

fn refused(error: impl std::fmt::Display) -> BackendError {
    BackendError::Driver(format!("the system refused a thread to compile shaders on: {error}"))
}

/// Runs parallel work on the threads that compile. A thread of its own waits for them: a worker of the script's pool
/// would take up the script's other jobs meanwhile, in the middle of a flush.
pub fn on_compiler_threads<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let pool = compiler_threads()?;
    std::thread::scope(|scope| {
        let waiter = std::thread::Builder::new().spawn_scoped(scope, || pool.install(work)).map_err(refused)?;
        waiter.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

enum Built {
    Pipeline(Pipeline),
    Function(Function),
}

/// A cache entry. The first thread to need it builds the pipeline, while the others wait.
#[derive(Default)]
pub struct Slot {
    built: OnceLock<Built>,
    building: Mutex<()>,
}

impl Slot {
    fn pipeline(&self) -> Option<&Pipeline> {
        if let Built::Pipeline(pipeline) = self.built.get()? { Some(pipeline) } else { None }
    }

    /// The pipeline in a slot that [`Pipelines::get_or_compile`] has returned for GLSL.
    pub fn raw(&self) -> vk::Pipeline {
        self.pipeline().expect("the slot has been filled from GLSL").raw
    }

    /// Likewise for PTX.
    pub fn function(&self) -> vk::CuFunctionNVX {
        let Some(Built::Function(function)) = self.built.get() else { unreachable!("the slot is not of PTX") };
        function.raw
    }

    pub fn spills(&self) -> u64 {
        self.pipeline().and_then(|pipeline| pipeline.statistics()?.spills()).unwrap_or(0)
    }

    /// What the driver's compiler says about it, which for PTX is nothing.
    pub fn figures(&self) -> Vec<Figure> {
        self.pipeline().and_then(Pipeline::figures).unwrap_or_default()
    }
}

#[derive(Default)]
struct Table {
    /// Each slot with the request that last wanted it.
    slots: FxHashMap<u128, (Arc<Slot>, u64)>,
    requests: u64,
}

pub struct Pipelines {
    /// Push constants, and nothing else.
    pub layout: vk::PipelineLayout,
    pub idle_limit: usize,
    table: Mutex<Table>,
    pub disk: DiskCache,
    counters: Arc<Counters>,
    device: Arc<Device>,
}

impl Pipelines {
    pub fn new(device: Arc<Device>, disk: DiskCache, counters: Arc<Counters>) -> Result<Self> {
        let bytes = device.physical.limits(None).push_constant_bytes as u32;
        let ranges = [vk::PushConstantRange::default().stage_flags(vk::ShaderStageFlags::COMPUTE).size(bytes)];
        let info = vk::PipelineLayoutCreateInfo::default().push_constant_ranges(&ranges);
        // SAFETY: the range is within the device's limit.
        let layout =
            device.check("vkCreatePipelineLayout", unsafe { device.raw.create_pipeline_layout(&info, None) })?;
        Ok(Self { layout, idle_limit: IDLE_PIPELINES, table: Mutex::default(), disk, counters, device })
    }

    /// A filled slot for each recipe. The caller must not hold an [`exit::hold`] guard.
    pub fn get_or_compile(&self, recipes: &[Recipe<'_>]) -> Result<Vec<Arc<Slot>>> {
        let keys: Vec<_> = recipes.iter().map(|recipe| recipe.key(&self.device)).collect();
        let slots = self.slots(&keys);
        let mut seen = FxHashSet::default();
        let mut missing: Vec<_> = (0..recipes.len())
            .filter(|&index| slots[index].built.get().is_none() && seen.insert(keys[index]))
            .map(|index| (&*slots[index], &recipes[index]))
            .collect();
        if !missing.is_empty() {
            self.evict();
            // The longest go first, so that no core is left with one at the end.
            missing.sort_by_key(|(_, recipe)| std::cmp::Reverse(recipe.source.len()));
            let build = |(slot, recipe): &(&Slot, &Recipe<'_>)| self.build(slot, recipe);
            on_compiler_threads(|| missing.iter().par_bridge().try_for_each(build))?;
        }
        Ok(slots)
    }

    /// Whether [`Self::get_or_compile`] would build nothing.
    pub fn has_built(&self, recipes: &[Recipe<'_>]) -> bool {
        let keys: Vec<_> = recipes.iter().map(|recipe| recipe.key(&self.device)).collect();
        let table = self.table.lock();
        keys.iter().all(|key| table.slots.get(key).is_some_and(|(slot, _)| slot.built.get().is_some()))
    }

    fn slots(&self, keys: &[u128]) -> Vec<Arc<Slot>> {
        let table = &mut *self.table.lock();
        table.requests += 1;
        let slot = |key: &u128| {
            let (slot, wanted) = table.slots.entry(*key).or_default();
            *wanted = table.requests;
            slot.clone()
        };
        keys.iter().map(slot).collect()
    }

    /// Destroys the pipelines that have been idle longest, beyond the limit.
    fn evict(&self) {
        let _driver = exit::hold();
        let mut table = self.table.lock();
        let idle = table.slots.iter().filter(|(_, (slot, _))| Arc::strong_count(slot) == 1);
        let mut idle: Vec<_> = idle.map(|(&key, &(_, wanted))| (wanted, key)).collect();
        idle.sort_unstable();
        for (_, key) in idle.iter().rev().skip(self.idle_limit) {
            table.slots.remove(key);
        }
    }

    fn build(&self, slot: &Slot, recipe: &Recipe<'_>) -> Result<()> {
        let _building = slot.building.lock();
        if slot.built.get().is_none() {
            let _driver = exit::hold();
            let started = std::time::Instant::now();
            let built = match recipe.language {
                Language::Ptx => Built::Function(Function::build(&self.device, recipe, &self.disk, &self.counters)?),
                _ => Built::Pipeline(Pipeline::build(&self.device, self.layout, recipe, &self.disk, &self.counters)?),
            };
            tracing::debug!(kernel = ?recipe.kernel, language = ?recipe.language, took = ?started.elapsed(), "built");
            slot.built.get_or_init(|| built);
            self.counters.pipelines_built.add(1);
            // Compilers register exit handlers as they lazily initialize, which happens less and less often.
            if self.counters.pipelines_built.get().is_power_of_two() {
                exit::reregister_handler();
            }
        }
        Ok(())
    }

    pub fn statistics(&self) -> Vec<PipelineStatistics> {
        let table = self.table.lock();
        let mut all: Vec<_> = table.slots.values().filter_map(|(slot, _)| slot.pipeline()?.statistics()).collect();
        all.sort_by(|a, b| a.kernel.cmp(&b.kernel));
        all
    }
}

impl Drop for Pipelines {
    fn drop(&mut self) {
        // SAFETY: a layout is needed only while pipelines are built and commands recorded, which borrow this.
        unsafe { self.device.raw.destroy_pipeline_layout(self.layout, None) }
    }
}
