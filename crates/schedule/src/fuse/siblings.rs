//! Joins reductions that do not depend on each other and read the same memory, such as the two sums in a norm's gradient.
//! They have one level, so no join can make a cycle.

use rustc_hash::FxHashMap;
use tefra_plan::{Access, KernelKind, Store};

use crate::expr::{MAX_ACCESSES, MAX_INSTRUCTIONS};
use crate::kernel::{Kernel, Work};

/// The loads that differ at every position.
pub(super) fn full_loads(kernel: &Kernel) -> impl Iterator<Item = &Access> {
    kernel.body.accesses().filter(|access| access.axes[0].dims().iter().all(|run| run.stride != 0))
}

fn joined(first: &Kernel, second: &Kernel) -> Option<Kernel> {
    if first.core != second.core || first.axes != second.axes {
        return None;
    }
    let mut both = first.clone();
    let moved = both.body.append(&second.body, |_| None);
    both.stores.extend(second.stores.iter().map(|store| Store { value: moved[store.value.index()], ..store.clone() }));
    both.notes.extend(second.notes.iter().cloned());
    both.has_dependents |= second.has_dependents;
    let accesses = both.body.accesses().count() + both.stores.len();
    (both.body.instrs.len() <= MAX_INSTRUCTIONS && accesses <= MAX_ACCESSES).then_some(both)
}

/// Runs last, when levels stand for all that kernels wait for.
pub fn join_siblings(work: &mut Work) {
    let mut kernels = Vec::<Kernel>::with_capacity(work.kernels.len());
    let mut latest_reader = FxHashMap::<(u32, Access), usize>::default();
    for kernel in std::mem::take(&mut work.kernels) {
        // An update may yet move to a later level.
        if !matches!(kernel.core, KernelKind::Rows(_)) || kernel.body.commits() {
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
    }
    work.kernels = kernels;
}
