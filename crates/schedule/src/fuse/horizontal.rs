//! Horizontal fusion: fuses independent reductions that read the same memory, such as the two sums in a norm's
//! gradient. They have one level, so this cannot make a cycle.

use rustc_hash::FxHashMap;
use tefra_plan::{Access, KernelKind, Store};

use crate::expr::{MAX_ACCESSES, MAX_INSTRUCTIONS};
use crate::kernel::{KernelIr, PendingKernel};

/// The loads that are not broadcast.
pub(super) fn full_loads(kernel: &PendingKernel) -> impl Iterator<Item = &Access> {
    kernel.expr.accesses().filter(|access| access.axes[0].dims().iter().all(|dim| dim.stride != 0))
}

fn joined(first: &PendingKernel, second: &PendingKernel) -> Option<PendingKernel> {
    if first.kind != second.kind || first.axes != second.axes {
        return None;
    }
    let mut both = first.clone();
    let moved = both.expr.append(&second.expr, |_| None);
    both.stores.extend(second.stores.iter().map(|store| Store { value: moved[store.value.index()], ..store.clone() }));
    both.notes.extend(second.notes.iter().cloned());
    both.after.extend(&second.after);
    both.has_dependents |= second.has_dependents;
    let accesses = both.expr.accesses().count() + both.stores.len();
    (both.expr.instrs.len() <= MAX_INSTRUCTIONS && accesses <= MAX_ACCESSES).then_some(both)
}

/// Runs last, when levels capture every dependency.
pub fn fuse_horizontally(ir: &mut KernelIr) {
    let mut kernels = Vec::<PendingKernel>::with_capacity(ir.kernels.len());
    let (mut latest_reader, mut places) = (FxHashMap::<(u32, Access), usize>::default(), Vec::new());
    for kernel in std::mem::take(&mut ir.kernels) {
        // A commit may still move to a later level.
        if !matches!(kernel.kind, KernelKind::Reduce(_)) || kernel.expr.commits() {
            places.push(kernels.len());
            kernels.push(kernel);
            continue;
        }
        let loads: Vec<_> = full_loads(&kernel).map(|load| (kernel.level, load.clone())).collect();
        let mut siblings = loads.iter().filter_map(|load| latest_reader.get(load));
        let place = match siblings.find_map(|&place| Some((place, joined(&kernels[place], &kernel)?))) {
            Some((place, both)) => {
                kernels[place] = both;
                place
            }
            None => {
                kernels.push(kernel);
                kernels.len() - 1
            }
        };
        latest_reader.extend(loads.into_iter().map(|load| (load, place)));
        places.push(place);
    }
    for PendingKernel { after, .. } in &mut kernels {
        after.iter_mut().for_each(|other| *other = places[*other]);
        after.sort_unstable();
        after.dedup();
    }
    ir.kernels = kernels;
}
