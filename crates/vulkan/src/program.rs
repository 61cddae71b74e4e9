//! A plan with its pipelines, and the recording of its batches.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use ash::vk;
use tefra_kernels::{Parameter, Shader};
use tefra_plan::{
    Attention, AttentionKernel, AttentionPass, BackendError, Core, GpuLimits, Launch, Plan, ScoreTile, Step,
};
use tefra_profiler::Timing;

use crate::Result;
use crate::device::Device;
use crate::frame::Frame;
use crate::inspect::Labels;
use crate::physical::MAX_PUSH_BYTES;
use crate::pipeline::{Figure, Recipe};
use crate::pipelines::{Pipelines, Slot};
use crate::pool::Lease;

/// One step, ready to record.
struct Dispatch {
    pipeline: vk::Pipeline,
    parameters: Box<[Parameter]>,
    /// Where its parameters start in the launch's table, if they are too many to push.
    table_offset: Option<usize>,
    grid: [u32; 3],
    level: u32,
}

pub struct Program {
    dispatches: Vec<Dispatch>,
    /// The size of the table that each launch needs.
    pub table_bytes: usize,
    layout: vk::PipelineLayout,
    /// One for each step.
    slots: Vec<Arc<Slot>>,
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
    /// Gives each word of a parameter block to `put`, with its byte offset, and returns the block's size.
    fn encode(&self, parameters: &[Parameter], mut put: impl FnMut(usize, [u8; 4])) -> usize {
        let Launch { plan, scalars, serial, .. } = self.launch;
        let mut at = 0;
        for parameter in parameters {
            let value = match parameter {
                Parameter::Address(buffer) => {
                    let place = plan.place(*buffer);
                    self.addresses[place.binding] + place.offset as u64
                }
                Parameter::FaultCell => self.fault_cell,
                Parameter::Timers => self.timers,
                Parameter::Serial => (*serial).into(),
                Parameter::Word(word) => (*word).into(),
                Parameter::Scalar32(slot) | Parameter::Scalar64(slot) => scalars[slot.0 as usize],
                Parameter::Offset(offset) => offset.resolve(scalars) as u64,
            };
            put(at, (value as u32).to_le_bytes());
            if size(parameter) == 8 {
                put(at + 4, ((value >> 32) as u32).to_le_bytes());
            }
            at += size(parameter);
        }
        at
    }
}

fn size(parameter: &Parameter) -> usize {
    match parameter {
        Parameter::Address(_) | Parameter::FaultCell | Parameter::Timers | Parameter::Scalar64(_) => 8,
        Parameter::Serial | Parameter::Word(_) | Parameter::Scalar32(_) | Parameter::Offset(_) => 4,
    }
}

fn block_bytes(shader: &Shader) -> usize {
    shader.parameters.iter().map(size).sum()
}

/// Refuses a shader that a driver would run wrongly without a word.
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

/// The keys or queries that a workgroup sweeps over, and the most that its loops allow.
fn attention_sum(attention: &Attention) -> (usize, usize) {
    let sizes = attention.sizes;
    let all = if attention.pass == AttentionPass::KeyValueGrad { sizes.group * sizes.queries } else { sizes.keys };
    let chunks = sizes.widest().div_ceil(ScoreTile::DEPTH);
    // Four elements that are no vector are loaded in a loop of their own.
    let gradient = attention.backward.iter().map(|back| &back.gradient);
    let mut operands = [&attention.query, &attention.key, &attention.value].into_iter().chain(gradient);
    let load = if operands.all(|operand| operand.is_vector(2, 4)) { 1 } else { 6 };
    let (terms, per_round, turns) = match attention.kernel {
        AttentionKernel::Tiles(ScoreTile { own, other }) => {
            let dots = chunks * ((own + other) / 16 * load + 12);
            let sums = chunks.min(4) * (other / 16 * load + other / 4 + 3);
            (all, other, if attention.pass == AttentionPass::Forward { 1 } else { 2 } * (dots + sums + 3))
        }
        AttentionKernel::Matrices(tile, ..) => (all, tile.other, 16 * chunks * (load - 1) + 21),
        AttentionKernel::Decode { invocations, chunk } => (chunk, invocations, (16 * chunks + 32) * load + 44),
        AttentionKernel::Blocked => return (0, 0),
    };
    (terms, 56_000 / turns * per_round)
}

/// Refuses a step whose longest sum might be cut short; see [`crate::physical::Physical::cuts_long_loops`].
fn admit_sum(kernel: &str, step: &Step) -> Result<()> {
    // A turn takes in at least one term of a product, and four of a scatter. The margin is for the kernel's other loops.
    let (terms, most) = match &step.core {
        Core::Product(product) => (product.chunk, 56_000),
        // Operands that cannot be read by whole words take a turn for each byte of each of a few lines.
        Core::Int8Product(product) => {
            (product.k, if product.a.is_vector(2, 4) && product.b.is_vector(1, 4) { 250_000 } else { 14_000 })
        }
        Core::Attention(attention) => attention_sum(attention),
        Core::Scatter { index, .. } => (index.axes[0].count(), 250_000),
        _ => return Ok(()),
    };
    if terms <= most {
        return Ok(());
    }
    Err(BackendError::Unsupported(format!(
        "the kernel `{kernel}` may add {terms} terms in a row, and the limit here is {most}, because this software \
         driver ends a loop after 65,535 turns; use the CPU back end"
    )))
}

impl Program {
    /// Builds the pipelines for a plan's shaders, one for each step. `pinned` is the subgroup width that was asked for.
    pub fn new(
        device: &Arc<Device>,
        pipelines: &Pipelines,
        plan: &Plan,
        shaders: Vec<Shader>,
        pinned: Option<usize>,
    ) -> Result<Self> {
        let limits = device.physical.limits(pinned);
        let controllable = device.physical.optional.subgroup_range.is_some();
        let mut recipes = Vec::with_capacity(shaders.len());
        for ((shader, kernel), step) in shaders.iter().zip(&plan.labels).zip(&plan.steps) {
            admit(kernel, shader, &limits)?;
            if device.physical.cuts_long_loops() {
                admit_sum(kernel, step)?;
            }
            let width = limits.subgroup_width.filter(|_| controllable && shader.full_subgroups).or(pinned);
            recipes.push(Recipe { kernel, source: &shader.source, full_subgroups: shader.full_subgroups, width });
        }
        let slots = pipelines.obtain(&recipes)?;
        let mut table_bytes = 0;
        let mut dispatches = Vec::with_capacity(shaders.len());
        for (index, shader) in shaders.into_iter().enumerate() {
            let table_offset = shader.in_table.then_some(table_bytes);
            if shader.in_table {
                table_bytes += block_bytes(&shader).max(1).next_multiple_of(16);
            }
            let (pipeline, level) = (slots[index].raw(), plan.steps[index].level);
            let parameters = shader.parameters.into();
            dispatches.push(Dispatch { pipeline, parameters, table_offset, grid: shader.grid, level });
        }
        Ok(Self { dispatches, table_bytes, layout: pipelines.layout, slots, device: device.clone() })
    }

    /// The program of a launch, if this device prepared it.
    pub fn recognize<'a>(device: &Arc<Device>, launch: &Launch<'a>) -> Result<&'a Arc<Self>> {
        let program = (&**launch.program as &dyn Any).downcast_ref::<Arc<Self>>().filter(|program| {
            Arc::ptr_eq(&program.device, device) && program.dispatches.len() == launch.plan.steps.len()
        });
        program.ok_or_else(|| BackendError::Unsupported("the program is for another device or plan".into()))
    }

    /// Records one batch, and returns the number of barriers in it.
    ///
    /// Under [`Timing::On`] there is one timestamp between levels, so a dispatch has the interval of its level, one
    /// barrier included. Under [`Timing::Isolated`] each dispatch runs alone, between two of its own.
    pub fn record(
        self: &Arc<Self>,
        frame: &mut Frame,
        batch: Range<usize>,
        arguments: &Arguments<'_>,
        timing: Timing,
    ) -> Result<usize> {
        let (timed, isolated) = (timing != Timing::Off, timing == Timing::Isolated);
        // A timestamp between two levels holds up the second. Behind its first dispatch, it is written meanwhile.
        let overlapped = timing == Timing::On && self.device.physical.stamps_promptly();
        frame.keeps = Some(self.clone());
        if timed {
            frame.reserve_stamps(2 * batch.len() + 2)?;
            frame.stamp();
        }
        let mut barriers = 0;
        let mut previous: Option<&Dispatch> = None;
        let mut labels = Labels::new(&self.device, frame.commands);
        for step in batch {
            let dispatch = &self.dispatches[step];
            let waits = previous.is_some_and(|previous| isolated || previous.level != dispatch.level);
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
            let bound = previous.is_some_and(|previous| previous.pipeline == dispatch.pipeline);
            if let Some(&site) = arguments.sites.get(step) {
                labels.enter(site, &arguments.launch.plan.labels[step]);
            }
            self.dispatch(frame.commands, dispatch, arguments, bound);
            if waits && overlapped {
                frame.stamp_barrier();
            }
            if timed {
                frame.span(arguments.launch.plan.labels[step].clone(), Some(arguments.launch.ids.get(step)));
            }
            previous = Some(dispatch);
        }
        if timed {
            frame.stamp();
        }
        Ok(barriers)
    }

    /// Records one dispatch, and nothing else. The caller keeps the program until it has run.
    pub fn record_alone(&self, commands: vk::CommandBuffer, step: usize, arguments: &Arguments<'_>) {
        self.dispatch(commands, &self.dispatches[step], arguments, false);
    }

    /// What the driver's compiler says about a step's pipeline.
    pub fn figures(&self, step: usize) -> Vec<Figure> {
        self.slots[step].figures()
    }

    fn dispatch(&self, commands: vk::CommandBuffer, dispatch: &Dispatch, arguments: &Arguments<'_>, bound: bool) {
        let mut push = [0; MAX_PUSH_BYTES];
        let pushed = match dispatch.table_offset {
            None => arguments.encode(&dispatch.parameters, |at, word| push[at..at + 4].copy_from_slice(&word)),
            Some(start) => {
                let table = arguments.table.expect("a launch has a table if its program needs one");
                // SAFETY: the table is this launch's alone, and has not been submitted.
                arguments.encode(&dispatch.parameters, |at, word| unsafe { table.write(start + at, &word) });
                push[..8].copy_from_slice(&(table.address + start as u64).to_le_bytes());
                8
            }
        };
        let (raw, [x, y, z]) = (&self.device.raw, dispatch.grid);
        // SAFETY: the buffer is recording, the frame keeps the pipeline, and `admit` checked the sizes.
        unsafe {
            if !bound {
                raw.cmd_bind_pipeline(commands, vk::PipelineBindPoint::COMPUTE, dispatch.pipeline);
            }
            if pushed > 0 {
                raw.cmd_push_constants(commands, self.layout, vk::ShaderStageFlags::COMPUTE, 0, &push[..pushed]);
            }
            raw.cmd_dispatch(commands, x, y, z);
        }
    }

    /// Logs each dispatch with its shape and grid, if anything listens.
    pub fn log(&self, plan: &Plan) {
        if tracing::enabled!(target: "tefra::dispatch", tracing::Level::TRACE) {
            for ((step, kernel), Dispatch { grid, level, .. }) in
                plan.steps.iter().zip(&plan.labels).zip(&self.dispatches)
            {
                tracing::trace!(target: "tefra::dispatch", ?kernel, shape = ?step.axes, ?grid, level);
            }
        }
    }
}
