//! In-place updates: results that overwrite an operand which is dead after their kernel.

use std::collections::BTreeMap;

use tefra_decisions::{Decision, Topic};
use tefra_plan::{Access, BufferId, Instr, KernelKind, Kind, Store};

use crate::Request;
use crate::kernel::{KernelIr, PendingKernel};

/// The buffers that a store could overwrite, as far as its own kernel goes: those read only where it stores.
fn overwritable(ir: &KernelIr, kernel: &PendingKernel, store: &Store) -> Vec<BufferId> {
    let target = ir.buffer(store.to.buffer);
    let is_whole = |access: &Access| {
        let moving = access.axes[0].dims().iter().filter(|dim| dim.stride != 0);
        moving.map(|dim| dim.size).product::<usize>() * access.dtype.size() == target.bytes
    };
    let is_early = store.per_row && !kernel.stores.iter().all(|store| store.per_row);
    if !is_whole(&store.to) || is_early || store.is_column_sum(&kernel.expr.instrs) {
        return Vec::new();
    }
    let here = |kind: &Kind| matches!(kind, Kind::Load(load) if Access { buffer: store.to.buffer, ..load.clone() } == store.to);
    let fits = |&id: &BufferId| {
        let buffer = ir.buffer(id);
        let mut reads =
            kernel.expr.instrs.iter().filter(|instr| instr.kind.access().is_some_and(|access| access.buffer == id));
        buffer.bytes == target.bytes
            && !buffer.is_output
            && kernel.kind.accesses().iter().all(|access| access.buffer != id)
            && reads.all(|instr| here(&instr.kind))
    };
    kernel.expr.accesses().map(|access| access.buffer).filter(fits).collect()
}

/// For each output that takes over an input's memory, that input.
pub fn donate(ir: &mut KernelIr, request: Request<'_>) -> BTreeMap<BufferId, BufferId> {
    let readers = ir.readers();
    let mut candidates = Vec::new();
    for (number, kernel) in ir.kernels.iter().enumerate() {
        for store in kernel.stores.iter().filter(|store| ir.buffer(store.to.buffer).is_output) {
            let is_donated = |id: &BufferId| ir.buffer(*id).input.is_some_and(|input| request.inputs[input].donated);
            let inputs = overwritable(ir, kernel, store).into_iter().filter(is_donated);
            candidates.extend(inputs.map(|input| (number, store.to.buffer, input)));
        }
    }
    let free_from = |ir: &KernelIr, number: usize, input: BufferId| {
        let others = readers[input.0 as usize].iter().filter(|&&other| other != number);
        others.map(|&other| ir.kernels[other].level + 1).max().unwrap_or(0)
    };
    // Nothing waits for a parameter's update, so it can wait for the old value's last reader.
    for &(number, _, input) in &candidates {
        if ir.kernels[number].expr.commits() && !ir.kernels[number].has_dependents {
            ir.kernels[number].level = ir.kernels[number].level.max(free_from(ir, number, input));
        }
    }
    let mut first_written = BTreeMap::new();
    for kernel in &ir.kernels {
        for store in &kernel.stores {
            first_written
                .entry(store.to.buffer)
                .and_modify(|level: &mut u32| *level = kernel.level.min(*level))
                .or_insert(kernel.level);
        }
    }
    let (mut donors, mut given) = (BTreeMap::new(), vec![false; ir.buffers.len()]);
    for (number, output, input) in candidates {
        let level = ir.kernels[number].level;
        let is_free = free_from(ir, number, input) <= level && first_written[&output] == level;
        if is_free && !given[input.0 as usize] && !donors.contains_key(&output) {
            given[input.0 as usize] = true;
            donors.insert(output, input);
            ir.note(number, |ir| {
                let (chosen, because) = (
                    format!("update {} bytes in place", ir.buffer(output).bytes),
                    "nothing holds the old value any more",
                );
                (ir.buffer(output).node, Decision::new(Topic::Reuse, chosen, "a new buffer", because))
            });
        }
    }
    // A copy of a buffer onto itself is dropped.
    ir.kernels.retain(|kernel| match (&kernel.expr.instrs[..], &kernel.stores[..]) {
        ([Instr { kind: Kind::Load(from), .. }], [store]) => donors.get(&store.to.buffer) != Some(&from.buffer),
        _ => true,
    });
    donors
}

/// For each temporary that overwrites another, the first owner of that memory. Kernels must be sorted by level.
pub fn reuse_operands(ir: &mut KernelIr) -> BTreeMap<BufferId, BufferId> {
    let (readers, mut owners, mut notes) = (ir.readers(), BTreeMap::new(), Vec::new());
    for (number, kernel) in ir.kernels.iter().enumerate() {
        if !matches!(kernel.kind, KernelKind::Elementwise | KernelKind::Reduce(_) | KernelKind::Gemm(_)) {
            continue;
        }
        let mut taken = Vec::new();
        for store in kernel.stores.iter().filter(|store| !store.per_row) {
            let target = ir.buffer(store.to.buffer);
            if target.is_output || target.writers.len() > 1 {
                continue;
            }
            let is_dead = |id: &BufferId| {
                let mut others = readers[id.0 as usize].iter().filter(|&&other| other != number);
                ir.buffer(*id).input.is_none()
                    && !taken.contains(id)
                    && others.all(|&other| ir.kernels[other].level < kernel.level)
            };
            if let Some(old) = overwritable(ir, kernel, store).into_iter().find(is_dead) {
                taken.push(old);
                owners.insert(store.to.buffer, owners.get(&old).copied().unwrap_or(old));
                notes.push((number, target.node, target.bytes));
            }
        }
    }
    for (number, node, bytes) in notes {
        let chosen = || format!("write {bytes} bytes over an operand");
        ir.note(number, |_| (node, Decision::new(Topic::Reuse, chosen(), "new memory", "it is read no more")));
    }
    owners
}
