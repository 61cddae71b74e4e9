//! Results that take the memory of an operand which is read no more.

use std::collections::BTreeMap;

use tefra_decisions::{Decision, Topic};
use tefra_plan::{Access, BufferId, Instr, KernelKind, Kind, Store};

use crate::Request;
use crate::kernel::{Kernel, Work};

/// The buffers that a store could overwrite as far as its own kernel goes: those that it reads only there.
fn overwritable(work: &Work, kernel: &Kernel, store: &Store) -> Vec<BufferId> {
    let target = work.buffer(store.to.buffer);
    let is_whole = |access: &Access| {
        let moving = access.axes[0].dims().iter().filter(|run| run.stride != 0);
        moving.map(|run| run.size).product::<usize>() * access.dtype.size() == target.bytes
    };
    let is_early = store.per_row && !kernel.stores.iter().all(|store| store.per_row);
    if !is_whole(&store.to) || is_early || store.is_column_sum(&kernel.body.instrs) {
        return Vec::new();
    }
    let here = |kind: &Kind| matches!(kind, Kind::Load(load) if Access { buffer: store.to.buffer, ..load.clone() } == store.to);
    let fits = |&id: &BufferId| {
        let buffer = work.buffer(id);
        let mut reads =
            kernel.body.instrs.iter().filter(|instr| instr.kind.access().is_some_and(|access| access.buffer == id));
        buffer.bytes == target.bytes
            && !buffer.is_output
            && kernel.core.accesses().iter().all(|access| access.buffer != id)
            && reads.all(|instr| here(&instr.kind))
    };
    kernel.body.accesses().map(|access| access.buffer).filter(fits).collect()
}

/// For each output that takes over an input's memory, that input.
pub fn donate(work: &mut Work, request: Request<'_>) -> BTreeMap<BufferId, BufferId> {
    let readers = work.readers();
    let mut wishes = Vec::new();
    for (number, kernel) in work.kernels.iter().enumerate() {
        for store in kernel.stores.iter().filter(|store| work.buffer(store.to.buffer).is_output) {
            let is_donated = |id: &BufferId| work.buffer(*id).input.is_some_and(|input| request.inputs[input].donated);
            let inputs = overwritable(work, kernel, store).into_iter().filter(is_donated);
            wishes.extend(inputs.map(|input| (number, store.to.buffer, input)));
        }
    }
    let free_from = |work: &Work, number: usize, input: BufferId| {
        let others = readers[input.0 as usize].iter().filter(|&&other| other != number);
        others.map(|&other| work.kernels[other].level + 1).max().unwrap_or(0)
    };
    // Nothing waits for a parameter's update, so it can wait for the old value's last reader.
    for &(number, _, input) in &wishes {
        if work.kernels[number].body.commits() && !work.kernels[number].has_dependents {
            work.kernels[number].level = work.kernels[number].level.max(free_from(work, number, input));
        }
    }
    let mut first_written = BTreeMap::new();
    for kernel in &work.kernels {
        for store in &kernel.stores {
            first_written
                .entry(store.to.buffer)
                .and_modify(|level: &mut u32| *level = kernel.level.min(*level))
                .or_insert(kernel.level);
        }
    }
    let (mut donors, mut given) = (BTreeMap::new(), vec![false; work.buffers.len()]);
    for (number, output, input) in wishes {
        let level = work.kernels[number].level;
        let is_free = free_from(work, number, input) <= level && first_written[&output] == level;
        if is_free && !given[input.0 as usize] && !donors.contains_key(&output) {
            given[input.0 as usize] = true;
            donors.insert(output, input);
            let chosen = format!("update {} bytes in place", work.buffer(output).bytes);
            let decision = Decision::new(Topic::Reuse, chosen, "a new buffer", "nothing holds the old value any more");
            let node = work.buffer(output).node;
            work.kernels[number].notes.push((node, decision));
        }
    }
    // What is left of copying a buffer onto itself is nothing.
    work.kernels.retain(|kernel| match (&kernel.body.instrs[..], &kernel.stores[..]) {
        ([Instr { kind: Kind::Load(from), .. }], [store]) => donors.get(&store.to.buffer) != Some(&from.buffer),
        _ => true,
    });
    donors
}

/// For each temporary that takes over the memory of another, the first owner of that memory. The kernels must be in the
/// order of their levels.
pub fn inherit(work: &mut Work) -> BTreeMap<BufferId, BufferId> {
    let (readers, mut owners, mut notes) = (work.readers(), BTreeMap::new(), Vec::new());
    for (number, kernel) in work.kernels.iter().enumerate() {
        if !matches!(kernel.core, KernelKind::Map | KernelKind::Rows(_)) {
            continue;
        }
        let mut taken = Vec::new();
        for store in kernel.stores.iter().filter(|store| !store.per_row) {
            let target = work.buffer(store.to.buffer);
            if target.is_output || target.writers.len() > 1 {
                continue;
            }
            let is_spent = |id: &BufferId| {
                let mut others = readers[id.0 as usize].iter().filter(|&&other| other != number);
                work.buffer(*id).input.is_none()
                    && !taken.contains(id)
                    && others.all(|&other| work.kernels[other].level < kernel.level)
            };
            if let Some(old) = overwritable(work, kernel, store).into_iter().find(is_spent) {
                taken.push(old);
                owners.insert(store.to.buffer, owners.get(&old).copied().unwrap_or(old));
                let chosen = format!("write {} bytes over an operand", target.bytes);
                notes.push((
                    number,
                    target.node,
                    Decision::new(Topic::Reuse, chosen, "new memory", "it is read no more"),
                ));
            }
        }
    }
    notes.into_iter().for_each(|(number, node, decision)| work.kernels[number].notes.push((node, decision)));
    owners
}
