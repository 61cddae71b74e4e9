//! Where each buffer lies: in a donated input, in its own allocation, or in scratch memory that later levels reuse.

mod in_place;
mod scratch;

use std::collections::BTreeMap;

use tefra_decisions::{Decision, MemoryRole, PeakBuffer, Topic};
use tefra_plan::{ALIGNMENT, BufferId, Capabilities, GpuLimits, Implementation, KernelKind, Place};

use self::in_place::{donate, reuse_operands};
use self::scratch::{Lifetime, Packing};
use crate::Request;
use crate::kernel::{KernelIr, PendingKernel};

pub struct MemoryPlan {
    pub places: Vec<Place>,
    pub allocations: Vec<usize>,
    pub first_scratch: usize,
    pub peak: Vec<PeakBuffer>,
}

/// Each scratch buffer with its first writer. A buffer that overwrites an operand only extends its lifetime.
fn lifetimes(ir: &KernelIr, owners: &BTreeMap<BufferId, BufferId>) -> BTreeMap<BufferId, (usize, Lifetime)> {
    let mut lifetimes = BTreeMap::new();
    for (writer, kernel) in ir.kernels.iter().enumerate() {
        for access in kernel.stores.iter().map(|store| &store.to).chain(kernel.reads()) {
            let buffer = ir.buffer(access.buffer);
            if buffer.is_temporary() && buffer.bytes > 0 {
                let owner = *owners.get(&access.buffer).unwrap_or(&access.buffer);
                let bytes = ir.buffer(owner).bytes.next_multiple_of(ALIGNMENT);
                let lifetime = Lifetime { first: kernel.level, last: kernel.level, bytes };
                lifetimes.entry(owner).or_insert((writer, lifetime)).1.last = kernel.level;
            }
        }
    }
    lifetimes
}

/// The order within a level. A GEMM's workgroups spread evenly only over idle multiprocessors, and the level waits for
/// the busiest; a PTX kernel's need whole ones. So small kernels come after them, and fill the gaps.
fn launch_rank(kernel: &PendingKernel, gpu: &GpuLimits) -> u8 {
    match kernel.kind {
        _ if kernel.kind.implementation(Some(gpu)) == Implementation::Hopper => 0,
        KernelKind::Gemm(_) => 1,
        _ => 2,
    }
}

/// Plans memory, and leaves the kernels in the order of their levels, which count up from zero without a gap.
pub fn plan(ir: &mut KernelIr, request: Request<'_>, capabilities: &Capabilities) -> MemoryPlan {
    let donors = donate(ir, request);
    ir.kernels.sort_by_key(|kernel| (kernel.level, capabilities.gpu.as_ref().map(|gpu| launch_rank(kernel, gpu))));
    for (level, kernels) in ir.kernels.chunk_by_mut(|a, b| a.level == b.level).enumerate() {
        kernels.iter_mut().for_each(|kernel| kernel.level = level as u32);
    }

    let mut places = vec![Place { binding: 0, offset: 0 }; ir.buffers.len()];
    let (mut allocations, mut peak) = (Vec::new(), Vec::new());
    let holding =
        |buffer: &crate::kernel::BufferInfo, role| PeakBuffer { node: buffer.node, bytes: buffer.bytes as u64, role };
    for (index, buffer) in ir.buffers.iter().enumerate() {
        if let Some(donor) = donors.get(&BufferId(index as u32)) {
            places[index].binding = ir.buffer(*donor).input.expect("only inputs are donated");
        } else if let Some(input) = buffer.input {
            places[index].binding = input;
            peak.push(holding(buffer, MemoryRole::Input));
        } else if buffer.is_output || (buffer.bytes == 0 && request.inputs.len() + allocations.len() == 0) {
            // An empty buffer that is no output needs only some binding to point at.
            places[index].binding = request.inputs.len() + allocations.len();
            allocations.push(buffer.bytes);
            peak.push(holding(buffer, MemoryRole::Output));
        }
    }
    let owners = reuse_operands(ir);
    let lifetimes = lifetimes(ir, &owners);
    let first_binding = request.inputs.len() + allocations.len();
    let spans: Vec<_> = lifetimes.values().map(|&(_, lifetime)| lifetime).collect();
    let Packing { placements, slabs, fullest } = scratch::pack(&spans, capabilities.max_buffer_bytes);
    for ((&id, &(writer, lifetime)), placement) in lifetimes.iter().zip(placements) {
        places[id.0 as usize] = Place { binding: first_binding + placement.slab, offset: placement.offset };
        if placement.reused > 0 {
            ir.note(writer, |ir| {
                let chosen = "scratch memory of an earlier level";
                let decision = Decision::new(Topic::Reuse, chosen, "new memory", "its bytes are read no more");
                (ir.buffer(id).node, decision.with_figures(lifetime.bytes, placement.reused))
            });
        }
    }
    owners.iter().for_each(|(reuser, owner)| places[reuser.0 as usize] = places[owner.0 as usize]);
    let at_peak = lifetimes.iter().filter(|(_, (_, lifetime))| (lifetime.first..=lifetime.last).contains(&fullest));
    peak.extend(at_peak.map(|(&id, _)| holding(ir.buffer(id), MemoryRole::Temporary)));
    let first_scratch = allocations.len();
    allocations.extend(slabs);
    MemoryPlan { places, allocations, first_scratch, peak }
}
