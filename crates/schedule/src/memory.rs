//! Where each buffer lies: in a donated input, in an allocation of its own, or in scratch memory that later levels reuse.

mod in_place;
mod scratch;

use std::collections::BTreeMap;

use tefra_decisions::{Decision, Holding, Role, Topic};
use tefra_plan::{ALIGNMENT, BufferId, Capabilities, Implementation, Place};

use self::in_place::{donate, inherit};
use self::scratch::{Life, Packing};
use crate::Request;
use crate::kernel::Work;

pub struct MemoryPlan {
    pub places: Vec<Place>,
    pub allocations: Vec<usize>,
    pub peak: Vec<Holding>,
}

/// Each scratch buffer with the first kernel to write it. A buffer that inherits memory only prolongs its owner's life.
fn lives(work: &Work, owners: &BTreeMap<BufferId, BufferId>) -> BTreeMap<BufferId, (usize, Life)> {
    let mut lives = BTreeMap::new();
    for (writer, kernel) in work.kernels.iter().enumerate() {
        for access in kernel.stores.iter().map(|store| &store.to).chain(kernel.reads()) {
            let buffer = work.buffer(access.buffer);
            if buffer.input.is_none() && !buffer.is_output && buffer.bytes > 0 {
                let owner = *owners.get(&access.buffer).unwrap_or(&access.buffer);
                let bytes = work.buffer(owner).bytes.next_multiple_of(ALIGNMENT);
                let life = Life { first: kernel.level, last: kernel.level, bytes };
                lives.entry(owner).or_insert((writer, life)).1.last = kernel.level;
            }
        }
    }
    lives
}

/// Plans memory, and leaves the kernels in the order of their levels, which count up from zero without a gap.
pub fn plan(work: &mut Work, request: Request<'_>, capabilities: &Capabilities) -> MemoryPlan {
    let donors = donate(work, request);
    // A PTX kernel's blocks need whole multiprocessors, and all wait for the last to start: so small kernels come after.
    let gpu = capabilities.gpu.as_ref();
    work.kernels.sort_by_key(|kernel| (kernel.level, kernel.core.implementation(gpu) != Implementation::Hopper));
    for (level, kernels) in work.kernels.chunk_by_mut(|a, b| a.level == b.level).enumerate() {
        kernels.iter_mut().for_each(|kernel| kernel.level = level as u32);
    }

    let mut places = vec![Place { binding: 0, offset: 0 }; work.buffers.len()];
    let (mut allocations, mut peak) = (Vec::new(), Vec::new());
    let holding =
        |buffer: &crate::kernel::Buffer, role| Holding { node: buffer.node, bytes: buffer.bytes as u64, role };
    for (index, buffer) in work.buffers.iter().enumerate() {
        if let Some(donor) = donors.get(&BufferId(index as u32)) {
            places[index].binding = work.buffer(*donor).input.expect("only inputs are donated");
        } else if let Some(input) = buffer.input {
            places[index].binding = input;
            peak.push(holding(buffer, Role::Input));
        } else if buffer.is_output || (buffer.bytes == 0 && request.inputs.len() + allocations.len() == 0) {
            // An empty buffer that is no output needs only some binding to point at.
            places[index].binding = request.inputs.len() + allocations.len();
            allocations.push(buffer.bytes);
            peak.push(holding(buffer, Role::Output));
        }
    }
    let owners = inherit(work);
    let lives = lives(work, &owners);
    let first_binding = request.inputs.len() + allocations.len();
    let spans: Vec<_> = lives.values().map(|&(_, life)| life).collect();
    let Packing { spots, slabs, fullest } = scratch::pack(&spans, capabilities.max_buffer_bytes);
    for ((&id, &(writer, life)), spot) in lives.iter().zip(spots) {
        places[id.0 as usize] = Place { binding: first_binding + spot.slab, offset: spot.offset };
        if spot.reused > 0 {
            let chosen = "scratch memory of an earlier level";
            let decision = Decision::new(Topic::Reuse, chosen, "new memory", "its bytes are read no more");
            let node = work.buffer(id).node;
            work.kernels[writer].notes.push((node, decision.with_figures(life.bytes, spot.reused)));
        }
    }
    owners.iter().for_each(|(heir, owner)| places[heir.0 as usize] = places[owner.0 as usize]);
    let at_peak = lives.iter().filter(|(_, (_, life))| (life.first..=life.last).contains(&fullest));
    peak.extend(at_peak.map(|(&id, _)| holding(work.buffer(id), Role::Temporary)));
    allocations.extend(slabs);
    MemoryPlan { places, allocations, peak }
}
