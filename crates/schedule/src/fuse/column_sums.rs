//! Moves the first stage of a long column sum, such as a bias's or a norm's gradient or a batch norm's statistics, into
//! a kernel that has its terms in registers anyway. It adds in the same order there, so the bits stay.

use tefra_decisions::{Decision, Topic};
use tefra_graph::Reduction;
use tefra_plan::{Access, GpuLimits, KernelKind, Kind, ROW_GROUP, RowReduction, Store};

use super::horizontal::full_loads;
use super::{Fusion, KernelKey};
use crate::expr::{MAX_ACCESSES, MAX_INSTRUCTIONS};
use crate::kernel::PendingKernel;
use crate::layout::Reorder;

/// Whether a kernel only sums element-wise terms over groups of rows.
fn sums_row_groups(kernel: &PendingKernel) -> bool {
    let instrs = &kernel.expr.instrs;
    let is_sum = |reg: tefra_plan::Reg| matches!(instrs[reg.index()].kind, Kind::Reduce(Reduction::Sum, _));
    matches!(kernel.kind, KernelKind::Reduce(RowReduction { partials: 1, chunk: ROW_GROUP, .. }))
        && kernel.axes[1] == ROW_GROUP
        && kernel.stores.iter().all(|store| is_sum(store.value))
        && !kernel.expr.has(|kind| kind.operands().into_iter().any(is_sum))
        && kernel.after.is_empty()
        && !kernel.expr.can_fault()
        && !kernel.expr.commits()
}

/// The sums as a fused expression over the host's positions.
fn over_positions_of(host: &PendingKernel, sums: &PendingKernel) -> Option<PendingKernel> {
    let columns = *host.axes.last()?;
    if host.count() != sums.count() || !sums.axes[0].is_multiple_of(columns) {
        return None;
    }
    let by_rows = Reorder { shape: vec![sums.axes[0] / columns, columns, ROW_GROUP], order: vec![0, 2, 1] };
    let mut sums = sums.reordered(&by_rows, 1, &host.axes)?.into_owned();
    for instr in &mut sums.expr.instrs {
        if let Kind::Reduce(_, terms) = instr.kind {
            instr.kind = Kind::ColumnSum(terms);
        }
    }
    Some(sums)
}

/// The host with the sums fused in, if it already loads or stores some of their terms, contiguously along its rows.
fn hosting(host: &PendingKernel, sums: &PendingKernel, gpu: &GpuLimits) -> Option<PendingKernel> {
    let sums = over_positions_of(host, sums)?;
    let is_written = |load: &Access| host.stores.iter().any(|store| store.to.buffer == load.buffer);
    let stored = |load: &Access| {
        let is_by_element = |store: &&Store| store.is_by_element(&host.expr.instrs);
        host.stores.iter().filter(is_by_element).find(|store| store.to == *load).map(|store| store.value)
    };
    let is_at_hand = |load: &Access| stored(load).is_some() || host.expr.accesses().any(|other| other == load);
    let is_along_rows = |load: &Access| load.axes[0].dims().last().is_some_and(|dim| dim.stride == 1);
    if sums.expr.accesses().any(|load| is_written(load) && stored(load).is_none())
        || !full_loads(&sums).any(|load| is_at_hand(load) && is_along_rows(load))
    {
        return None;
    }
    let mut both = host.clone();
    let moved = both.expr.append(&sums.expr, stored);
    let store = |store: Store| Store { value: moved[store.value.index()], per_row: false, ..store };
    both.stores.extend(sums.stores.into_iter().map(store));
    let chosen = format!("sum columns over each {ROW_GROUP} rows in a neighbouring kernel");
    let because = "that has the terms in registers";
    both.notes.push((sums.main, Decision::new(Topic::Fusion, chosen, "reading them again", because)));
    let fits = both.expr.instrs.len() <= MAX_INSTRUCTIONS
        && both.expr.accesses().count() + both.stores.len() <= MAX_ACCESSES
        && both.kind.sums_columns(&both.axes, &both.expr.instrs, gpu)
        && both.kind.implementation(Some(gpu)).accepts_epilogue(&both.expr.instrs, &both.stores);
    fits.then_some(both)
}

impl Fusion<'_> {
    /// The kernels that might host another's sums without waiting longer: those of its own level that read what it
    /// reads, which need load nothing more, and then its latest dependency.
    fn neighbours(&self, key: KernelKey) -> Vec<KernelKey> {
        let (awaited, level) = (self.dependencies(key), self.kernels[key].level);
        let readers = full_loads(&self.kernels[key]).flat_map(|load| self.readers_of(load.buffer));
        let mut neighbours: Vec<_> =
            readers.filter(|&reader| reader != key && self.kernels[reader].level == level).collect();
        let is_last = |&host: &KernelKey| {
            awaited.iter().all(|&other| other == host || self.kernels[other].level < self.kernels[host].level)
        };
        neighbours.extend(awaited.iter().copied().filter(is_last));
        neighbours
    }

    /// Returns whether it moved any. Each kernel must be at the lowest level that it can have.
    pub(super) fn move_column_sums(&mut self) -> bool {
        let Some(gpu) = self.gpu else { return false };
        let mut has_moved = false;
        for key in self.remaining() {
            if !sums_row_groups(&self.kernels[key]) {
                continue;
            }
            let neighbours = self.neighbours(key);
            let hosted = |host: KernelKey| Some((host, hosting(&self.kernels[host], &self.kernels[key], gpu)?));
            if let Some((host, both)) = neighbours.into_iter().find_map(hosted) {
                self.absorb(host, key, both);
                has_moved = true;
            }
        }
        has_moved
    }
}
