//! A plan with its pipelines, and the recording of its batches.

use std::any::Any;
use std::iter::repeat;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use ash::vk;
use rayon::prelude::*;
use smallvec::SmallVec;
use tefra_kernels::{Kernel, MapBuilder, Parameter, Ptx, Shader, TensorMap};
use tefra_plan::{BackendError, BufferId, GpuLimits, Launch, LongestSum, Piece, Plan, SizeMode, Step};
use tefra_profiler::Timing;

use crate::Result;
use crate::device::Device;
use crate::frame::Frame;
use crate::inspect::Labels;
use crate::native::Grid;
use crate::physical::MAX_PUSH_BYTES;
use crate::pipeline::{Figure, Language, Recipe};
use crate::pipeline_cache::{Pipelines, Slot, on_compiler_threads};
use crate::pool::Lease;

/// One kernel, ready to record.
struct Dispatch {
    target: Target,
    parameters: Box<[Parameter]>,
    /// Its tensor maps, among the program's.
    maps: Range<usize>,
    slot: Arc<Slot>,
}

enum Target {
    Shader {
        pipeline: vk::Pipeline,
        /// Where its parameters start in the launch's table, if they are too many to push.
        table_offset: Option<usize>,
        grid: [u32; 3],
        is_sliced: bool,
    },
    Ptx(vk::CuFunctionNVX, Grid),
}

impl Target {
    fn of(ptx: &Ptx, slot: &Slot) -> Self {
        Self::Ptx(slot.function(), Grid { blocks: ptx.blocks, threads: ptx.threads, shared_bytes: ptx.shared_bytes })
    }
}

pub struct Program {
    /// The body of each step.
    steps: Vec<SmallVec<[Dispatch; 1]>>,
    /// They come first in each launch's table.
    maps: Vec<TensorMap>,
    /// The size of the table that each launch needs.
    pub table_bytes: usize,
    layout: vk::PipelineLayout,
    /// Set if there are tensor maps.
    map_builder: Option<Arc<Slot>>,
    device: Arc<Device>,
}

/// What one launch's parameters are made from.
pub struct Arguments<'a> {
    pub launch: &'a Launch<'a>,
    /// The device address of each binding.
    pub addresses: &'a [u64],
    pub fault_cell: u64,
    pub table: Option<&'a Lease>,
    /// The site of each step, if markers are on.
    pub sites: &'a [tefra_graph::Site],
    /// The device address of a timed kernel's records.
    pub timers: u64,
}

impl Arguments<'_> {
    fn address(&self, buffer: BufferId) -> u64 {
        let place = self.launch.plan.place(buffer);
        self.addresses[place.binding] + place.offset as u64
    }

    fn table(&self) -> &Lease {
        self.table.expect("a launch has a table if its program needs one")
    }

    /// The device address of one of the program's tensor maps.
    fn map_address(&self, number: usize) -> u64 {
        self.table.map_or(0, |table| table.address + (number * TensorMap::BYTES) as u64)
    }

    /// A dispatch's parameter block. Within a loop, `turn` has its counter and that counter's value.
    fn encode(&self, dispatch: &Dispatch, turn: Option<(tefra_graph::Slot, usize)>) -> SmallVec<[u8; MAX_PUSH_BYTES]> {
        let Launch { scalars, serial, .. } = self.launch;
        let mut block = SmallVec::new();
        for parameter in &dispatch.parameters {
            let value = match parameter {
                Parameter::Address(buffer) => self.address(*buffer),
                Parameter::FaultCell => self.fault_cell,
                Parameter::Timers => self.timers,
                Parameter::TensorMaps => self.map_address(dispatch.maps.start),
                Parameter::Serial => (*serial).into(),
                Parameter::Word(word) => (*word).into(),
                Parameter::Scalar32(slot) | Parameter::Scalar64(slot) => scalars[slot.0 as usize],
                Parameter::Offset(offset) => {
                    let moved = turn.map_or(0, |(counter, turn)| offset.stride_of(counter) * turn as isize);
                    (offset.resolve(scalars) + moved) as u64
                }
            };
            block.extend_from_slice(&(value as u32).to_le_bytes());
            if parameter.bytes() == 8 {
                block.extend_from_slice(&((value >> 32) as u32).to_le_bytes());
            }
        }
        block
    }
}

fn block_bytes(shader: &Shader) -> usize {
    shader.parameters.iter().map(Parameter::bytes).sum()
}

/// The bytes from one turn's parameter block to the next in a table.
fn table_stride(block_bytes: usize) -> usize {
    block_bytes.max(1).next_multiple_of(16)
}

/// Refuses a shader that a driver would silently run wrongly.
fn admit(kernel: &str, shader: &Shader, limits: &GpuLimits) -> Result<()> {
    let need = if !shader.in_table && block_bytes(shader) > limits.push_constant_bytes {
        format!("{} bytes of push constants, and the device has {}", block_bytes(shader), limits.push_constant_bytes)
    } else if shader.grid.iter().zip(limits.workgroup_count).any(|(&count, most)| count as usize > most) {
        format!("{:?} workgroups, and the device allows {:?}", shader.grid, limits.workgroup_count)
    } else if shader.full_subgroups && limits.subgroup_width.is_none() {
        "full subgroups, and the device lacks computeFullSubgroups".into()
    } else {
        return Ok(());
    };
    Err(BackendError::Unsupported(format!("the kernel `{kernel}` needs {need}")))
}

/// Refuses a step whose longest sum might be cut short; see [`crate::architecture::Identity::cuts_long_loops`].
fn admit_sum(kernel: &str, step: &Step) -> Result<()> {
    let Some(LongestSum { terms, within_loop_limit: most }) = step.longest_sum() else { return Ok(()) };
    if terms <= most {
        return Ok(());
    }
    Err(BackendError::Unsupported(format!(
        "the kernel `{kernel}` may add {terms} terms in a row, and the limit here is {most}, because this software \
         driver ends a loop after 65,535 turns; use the CPU back end"
    )))
}

/// The source of each kernel of a plan. For a large model's new shape, printing takes longer than all else.
pub fn generate_kernels(plan: &Plan, limits: &GpuLimits, sizes: SizeMode) -> Result<Vec<Kernel>> {
    const STEPS_PER_TASK: usize = 8;
    let print = |steps| tefra_kernels::kernels(steps, limits, sizes);
    if plan.steps.len() <= STEPS_PER_TASK {
        return print(&plan.steps);
    }
    let printed = || plan.steps.par_chunks(STEPS_PER_TASK).map(print).collect::<Result<Vec<_>>>();
    Ok(on_compiler_threads(printed)?.into_iter().flatten().collect())
}

/// What each kernel of a plan is built from, and then the builder of tensor maps if there are any. `pinned` is the
/// subgroup width that was asked for.
pub fn recipes<'a>(
    device: &Device,
    plan: &'a Plan,
    kernels: &'a [Kernel],
    pinned: Option<usize>,
) -> Result<Vec<Recipe<'a>>> {
    static MAP_BUILDER: LazyLock<Arc<str>> = LazyLock::new(|| "tensor maps".into());
    let (limits, controllable) = (device.physical.limits(pinned), device.physical.optional.subgroup_range.is_some());
    let steps = plan.steps.iter().zip(&plan.labels).flat_map(|(step, label)| step.body().iter().zip(repeat(label)));
    let mut recipes = Vec::with_capacity(kernels.len());
    for (printed, (step, kernel)) in kernels.iter().zip(steps) {
        let shader = match printed {
            Kernel::Shader(shader) => shader,
            Kernel::Ptx(ptx) => {
                recipes.push(Recipe { kernel, source: &ptx.source, language: Language::Ptx });
                continue;
            }
        };
        admit(kernel, shader, &limits)?;
        if device.physical.identity.cuts_long_loops() {
            admit_sum(kernel, step)?;
        }
        let width = limits.subgroup_width.filter(|_| controllable && shader.full_subgroups).or(pinned);
        let language = Language::Glsl { full_subgroups: shader.full_subgroups, width };
        recipes.push(Recipe { kernel, source: &shader.source, language });
    }
    if map_count(kernels) > 0 {
        recipes.push(Recipe { kernel: &MAP_BUILDER, source: MapBuilder::source(), language: Language::Ptx });
    }
    Ok(recipes)
}

fn map_count(kernels: &[Kernel]) -> usize {
    kernels.iter().map(|kernel| if let Kernel::Ptx(ptx) = kernel { ptx.maps.len() } else { 0 }).sum()
}

impl Program {
    /// Builds the pipelines for a plan's kernels, as [`tefra_kernels::kernels`] lists them.
    pub fn new(
        device: &Arc<Device>,
        pipelines: &Pipelines,
        plan: &Plan,
        kernels: Vec<Kernel>,
        pinned: Option<usize>,
    ) -> Result<Self> {
        let slots = pipelines.get_or_compile(&recipes(device, plan, &kernels, pinned)?)?;
        let (mut maps, mut table_bytes) = (Vec::new(), map_count(&kernels) * TensorMap::BYTES);
        let mut kernels = kernels.into_iter().zip(&slots);
        let mut dispatch = |turns: usize| {
            let ((kernel, slot), first_map) = (kernels.next().expect("each step of a body has a kernel"), maps.len());
            let (target, parameters) = match kernel {
                Kernel::Shader(shader) => {
                    let table_offset = shader.in_table.then_some(table_bytes);
                    if shader.in_table {
                        table_bytes += turns * table_stride(block_bytes(&shader));
                    }
                    let Shader { grid, is_sliced, parameters, .. } = shader;
                    (Target::Shader { pipeline: slot.raw(), table_offset, grid, is_sliced }, parameters)
                }
                Kernel::Ptx(mut ptx) => {
                    maps.append(&mut ptx.maps);
                    (Target::of(&ptx, slot), ptx.parameters)
                }
            };
            Dispatch { target, parameters: parameters.into(), maps: first_map..maps.len(), slot: slot.clone() }
        };
        let steps =
            plan.steps.iter().map(|step| step.body().iter().map(|_| dispatch(step.turns())).collect()).collect();
        let map_builder = slots.last().cloned().filter(|_| !maps.is_empty());
        Ok(Self { steps, maps, table_bytes, layout: pipelines.layout, map_builder, device: device.clone() })
    }

    /// The program of a launch, if this device prepared it.
    pub fn recognize<'a>(device: &Arc<Device>, launch: &Launch<'a>) -> Result<&'a Arc<Self>> {
        let program = (&**launch.program as &dyn Any)
            .downcast_ref::<Arc<Self>>()
            .filter(|program| Arc::ptr_eq(&program.device, device) && program.steps.len() == launch.plan.steps.len());
        program.ok_or_else(|| BackendError::Unsupported("the program is for another device or plan".into()))
    }

    /// Records one of [`Plan::submissions`], and returns the number of barriers in it.
    ///
    /// Under [`Timing::On`] there is one timestamp between levels, so a dispatch has the interval of its level, one
    /// barrier included. Under [`Timing::Isolated`] each dispatch runs alone, between two of its own.
    pub fn record(
        self: &Arc<Self>,
        frame: &mut Frame,
        (batch, part): (Range<usize>, usize),
        arguments: &Arguments<'_>,
        timing: Timing,
    ) -> Result<usize> {
        let (timed, isolated) = (timing != Timing::Off, timing == Timing::Isolated);
        let physical = &self.device.physical;
        // A timestamp between two levels holds up the second. Behind its first dispatch, it is written meanwhile.
        let overlapped = timing == Timing::On && physical.identity.stamps_promptly() && !physical.min_spec;
        frame.keeps = Some(self.clone());
        let mut barriers = self.build_maps(frame.commands, batch.clone(), arguments);
        if timed {
            frame.reserve_stamps(2 * batch.len() + 2)?;
            frame.stamp();
        }
        let (steps, first, mut bound) = (&arguments.launch.plan.steps, batch.start, vk::Pipeline::null());
        let mut labels = Labels::new(&self.device, frame.commands);
        for step in batch {
            let waits = step > first && (isolated || steps[step - 1].level != steps[step].level);
            if waits {
                if timed && !overlapped {
                    frame.stamp();
                }
                frame.barrier(overlapped);
                barriers += 1;
                if isolated {
                    frame.stamp();
                }
            }
            if let Some(&site) = arguments.sites.get(step) {
                labels.enter(site, &arguments.launch.plan.labels[step]);
            }
            let commands = frame.commands;
            barriers += self.record_step(commands, (step, part), arguments, &mut bound, || {
                if waits && overlapped {
                    frame.stamp_barrier();
                }
            });
            if timed {
                frame.span(arguments.launch.plan.labels[step].clone(), Some(arguments.launch.ids.get(step)));
            }
        }
        if timed {
            frame.stamp();
        }
        Ok(barriers)
    }

    /// Records one step, with its tensor maps and nothing else. The caller keeps the program until it has run.
    pub fn record_alone(&self, commands: vk::CommandBuffer, step: usize, arguments: &Arguments<'_>) {
        self.build_maps(commands, step..step + 1, arguments);
        for part in 0..arguments.launch.plan.steps[step].parts {
            if part > 0 {
                // SAFETY: the buffer is recording.
                unsafe { self.device.compute_barrier(commands, vk::PipelineStageFlags::empty()) };
            }
            self.record_step(commands, (step, part), arguments, &mut vk::Pipeline::null(), || {});
        }
    }

    /// Records a part of a step, and returns the barriers within it. It calls `started` after the first dispatch.
    fn record_step(
        &self,
        commands: vk::CommandBuffer,
        (step, part): (usize, usize),
        arguments: &Arguments<'_>,
        bound: &mut vk::Pipeline,
        mut started: impl FnMut(),
    ) -> usize {
        let (body, step) = (&self.steps[step], &arguments.launch.plan.steps[step]);
        let mut barriers = 0;
        for (number, piece) in step.pieces(part).enumerate() {
            if number > 0 {
                // SAFETY: the buffer is recording.
                unsafe { self.device.compute_barrier(commands, vk::PipelineStageFlags::empty()) };
                barriers += 1;
            }
            let turn = step.as_loop().map(|repeated| (repeated.counter, piece.turn));
            self.dispatch(commands, (&body[piece.kernel], piece), turn, arguments, bound);
            if number == 0 {
                started();
            }
        }
        barriers
    }

    pub fn spills(&self, step: usize) -> u64 {
        self.steps[step].iter().map(|dispatch| dispatch.slot.spills()).sum()
    }

    /// What the driver's compiler says about a step's pipeline.
    pub fn figures(&self, step: usize) -> Vec<Figure> {
        self.steps[step][0].slot.figures()
    }

    /// Records the building of some steps' tensor maps, if they have any. Returns the number of barriers that took.
    fn build_maps(&self, commands: vk::CommandBuffer, steps: Range<usize>, arguments: &Arguments<'_>) -> usize {
        let steps = &self.steps[steps];
        let maps = steps.first().zip(steps.last()).map_or(0..0, |(first, last)| first[0].maps.start..last[0].maps.end);
        let Some(function) = self.map_builder.as_ref().filter(|_| !maps.is_empty()).map(|slot| slot.function()) else {
            return 0;
        };
        for (number, map) in maps.clone().zip(&self.maps[maps.clone()]) {
            let description = map.describe(arguments.address(map.buffer), arguments.launch.scalars);
            // SAFETY: this part of the table is for these steps alone, and they have not been submitted.
            unsafe { arguments.table().write(number * TensorMap::BYTES + TensorMap::DESCRIPTION, &description) };
        }
        let builder = MapBuilder::new(arguments.map_address(maps.start), maps.len());
        let grid = Grid { blocks: builder.blocks, threads: MapBuilder::THREADS, shared_bytes: 0 };
        // SAFETY: the buffer is recording, and the frame keeps the function.
        unsafe {
            self.device.launch_ptx(commands, function, grid, &builder.parameters);
            self.device.compute_barrier(commands, vk::PipelineStageFlags::empty());
        }
        1
    }

    fn dispatch(
        &self,
        commands: vk::CommandBuffer,
        (dispatch, piece): (&Dispatch, Piece),
        turn: Option<(tefra_graph::Slot, usize)>,
        arguments: &Arguments<'_>,
        bound: &mut vk::Pipeline,
    ) {
        let mut block = arguments.encode(dispatch, turn);
        let (pipeline, table_offset, [x, y, z], is_sliced) = match dispatch.target {
            Target::Shader { pipeline, table_offset, grid, is_sliced } => (pipeline, table_offset, grid, is_sliced),
            Target::Ptx(function, grid) => {
                *bound = vk::Pipeline::null();
                // SAFETY: the buffer is recording, the frame keeps the function, and all else was printed with it.
                return unsafe { self.device.launch_ptx(commands, function, grid, &block) };
            }
        };
        if let Some(start) = table_offset {
            let start = start + turn.map_or(0, |(_, turn)| turn) * table_stride(block.len());
            // SAFETY: the table is this launch's alone, and has not been submitted.
            unsafe { arguments.table().write(start, &block) };
            block = SmallVec::from_slice(&(arguments.table().address + start as u64).to_le_bytes());
        }
        let raw = &self.device.raw;
        // SAFETY: the buffer is recording, the frame keeps the pipeline, and `admit` checked the sizes.
        unsafe {
            if std::mem::replace(bound, pipeline) != pipeline {
                raw.cmd_bind_pipeline(commands, vk::PipelineBindPoint::COMPUTE, pipeline);
            }
            if !block.is_empty() {
                raw.cmd_push_constants(commands, self.layout, vk::ShaderStageFlags::COMPUTE, 0, &block);
            }
            if !is_sliced {
                return raw.cmd_dispatch(commands, x, y, z);
            }
            let (slice, most) = (piece.workgroups((x * y * z) as usize), GpuLimits::MINIMUM.workgroup_count[0]);
            for first in slice.clone().step_by(most) {
                let (offset, word) = (block.len() as u32, (first as u32).to_le_bytes());
                raw.cmd_push_constants(commands, self.layout, vk::ShaderStageFlags::COMPUTE, offset, &word);
                raw.cmd_dispatch(commands, most.min(slice.end - first) as u32, 1, 1);
            }
        }
    }

    /// Logs each step with its shape and grid, if anything listens.
    pub fn log(&self, plan: &Plan) {
        if tracing::enabled!(target: "tefra::dispatch", tracing::Level::TRACE) {
            for ((step, kernel), body) in plan.steps.iter().zip(&plan.labels).zip(&self.steps) {
                let grid = match body[0].target {
                    Target::Shader { grid, .. } => grid,
                    Target::Ptx(_, grid) => [grid.blocks, 1, 1],
                };
                tracing::trace!(target: "tefra::dispatch", ?kernel, shape = ?step.axes, ?grid, level = step.level);
            }
        }
    }
}
