//! The hazard and bounds checker. Kernels reach memory by address, where no validation layer can follow, so every plan
//! passes through here before it runs. It looks only at the finished plan, and shares nothing with the passes.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tefra_plan::{ALIGNMENT, Access, BufferId, Dim, Kind, Offset, Plan, Step};

use crate::schedule::{LaunchBound, Schedule};

type Checked<T = ()> = Result<T, String>;

fn dims(access: &Access) -> impl Iterator<Item = &Dim> {
    access.axes.iter().flat_map(|strides| strides.dims())
}

fn reach<'a>(dims: impl Iterator<Item = &'a Dim>) -> (isize, isize) {
    dims.map(|dim| (dim.size as isize - 1) * dim.stride)
        .fold((0, 0), |(low, high), end| (low + end.min(0), high + end.max(0)))
}

/// Every access of a step, with the dim that a gather's index adds to it. One that can load nothing is left out.
fn touched(step: &Step) -> Checked<Vec<(&Access, Dim)>> {
    let none = Dim { size: 1, stride: 0 };
    let mut all: Vec<_> = step
        .kind
        .accesses()
        .into_iter()
        .chain(step.stores.iter().map(|store| &store.to))
        .chain(step.as_loop().into_iter().flat_map(|repeated| &repeated.state))
        .map(|access| (access, none))
        .collect();
    for instr in &step.expr {
        match &instr.kind {
            Kind::Load(access) => all.push((access, none)),
            Kind::Gather { from, index, stride } => match step.expr[index.index()].kind {
                Kind::Check { size: 0, .. } => {}
                Kind::Check { size, .. } => all.push((from, Dim { size, stride: *stride })),
                _ => return Err("a gather's index is not checked".into()),
            },
            _ => {}
        }
    }
    Ok(all)
}

fn check_bounds(schedule: &Schedule, inputs: usize) -> Checked<Vec<LaunchBound>> {
    let mut bounds = FxHashMap::<_, LaunchBound>::default();
    for step in &schedule.plan.steps {
        let mut covers = step.expr.iter().filter_map(|instr| instr.kind.axis_strides());
        if covers.any(|axis_strides| !axis_strides.iter().map(|strides| strides.count()).eq(step.axes.iter().copied()))
        {
            return Err("an access does not cover its step's positions".into());
        }
        for (access, indexed) in touched(step)? {
            let (place, bytes) = (schedule.plan.place(access.buffer), schedule.buffer_bytes[access.buffer.0 as usize]);
            let available = place.binding.checked_sub(inputs).map(|allocation| schedule.allocations[allocation]);
            if !place.offset.is_multiple_of(ALIGNMENT)
                || available.is_some_and(|available| place.offset + bytes.unwrap_or(0) > available)
            {
                return Err(format!("{:?} is misplaced in its allocation", access.buffer));
            }
            let (low, high) = reach(dims(access).chain([&indexed]));
            let reach = (access.offset.fixed + low, access.offset.fixed + high);
            let (offset, element_bytes) = (Offset { fixed: 0, ..access.offset.clone() }, access.dtype.size());
            // A donated input's memory is as large as the launch finds it.
            let bytes = bytes.filter(|_| available.is_some());
            let bound = LaunchBound { binding: place.binding, bytes, element_bytes, offset: offset.clone(), reach };
            if bytes.is_some() && offset.moving.is_empty() {
                bound.check(&[], &|_| 0)?;
            } else {
                let known = &mut bounds.entry((place, bytes, offset, element_bytes)).or_insert(bound).reach;
                *known = (known.0.min(reach.0), known.1.max(reach.1));
            }
        }
    }
    Ok(bounds.into_values().collect())
}

/// Whether no element is written twice by these stores.
fn are_disjoint(stores: &[&Access]) -> bool {
    let is_injective = |access: &&Access| {
        let mut sorted_dims: SmallVec<[_; 8]> = dims(access).map(|dim| (dim.stride.unsigned_abs(), dim.size)).collect();
        sorted_dims.sort_unstable();
        sorted_dims
            .into_iter()
            .try_fold(0, |span, (stride, size)| (stride > span).then_some(span + stride * (size - 1)))
            .is_some()
    };
    // Slices of one axis are disjoint modulo the stride of the next axis out.
    let apart_modulo = |period: isize| {
        let interval = |access: &&Access| {
            let (low, high) = reach(dims(access).filter(|dim| dim.stride % period != 0));
            let start = (access.offset.fixed + low).rem_euclid(period);
            (access.offset.moving.is_empty() && start + (high - low) < period).then_some((start, start + (high - low)))
        };
        let Some(mut intervals) = stores.iter().map(interval).collect::<Option<Vec<_>>>() else { return false };
        intervals.sort_unstable();
        intervals.windows(2).all(|pair| pair[0].1 < pair[1].0)
    };
    let mut periods = dims(stores[0]).map(|dim| dim.stride.abs()).chain([isize::MAX]);
    stores.iter().all(is_injective) && (stores.len() == 1 || periods.any(apart_modulo))
}

/// The steps that write and read one buffer, in their order.
#[derive(Default)]
struct Uses<'a> {
    writes: Vec<(&'a Step, &'a Access)>,
    reads: Vec<(&'a Step, &'a Access)>,
}

impl Uses<'_> {
    /// The first and the last level at which it is live.
    fn lifetime(&self, outlives: bool) -> (u32, u32) {
        let last = self.writes.iter().chain(&self.reads).map(|(step, _)| step.level).max().unwrap_or(0);
        (self.writes.first().map_or(0, |(step, _)| step.level), if outlives { u32::MAX - 1 } else { last })
    }

    /// Whether it overwrites `old` in place: its writer reads each element of `old` only where it stores.
    fn follows_in_place(&self, old: &Self) -> bool {
        let Some(&(writer, to)) = self.writes.first() else { return false };
        let same = |load: &Access| {
            let moving = |access: &Access| {
                access.axes.iter().map(|strides| (!strides.is_constant()).then(|| strides.clone())).collect::<Vec<_>>()
            };
            (&load.offset, load.dtype, moving(load)) == (&to.offset, to.dtype, moving(to))
        };
        let is_load = |load: &Access| {
            writer.expr.iter().any(|instr| matches!(&instr.kind, Kind::Load(access) if std::ptr::eq(access, load)))
        };
        old.writes.iter().all(|(earlier, _)| earlier.level < writer.level)
            && old.reads.iter().all(|&(reader, load)| reader.level < writer.level || (is_load(load) && same(load)))
    }
}

fn uses(plan: &Plan) -> FxHashMap<BufferId, Uses<'_>> {
    let mut uses = FxHashMap::<_, Uses<'_>>::default();
    uses.reserve(plan.buffers.len());
    for step in &plan.steps {
        step.reads().for_each(|access| uses.entry(access.buffer).or_default().reads.push((step, access)));
        step.stores.iter().for_each(|store| uses.entry(store.to.buffer).or_default().writes.push((step, &store.to)));
    }
    uses
}

fn check_order(schedule: &Schedule, inputs: usize, uses: &FxHashMap<BufferId, Uses<'_>>) -> Checked {
    for (id, Uses { writes, reads }) in uses {
        let starts_filled =
            schedule.plan.place(*id).binding < inputs || schedule.buffer_bytes[id.0 as usize] == Some(0);
        match (writes.last(), reads.first()) {
            (None, _) if !starts_filled => return Err(format!("{id:?} is read but never written")),
            (Some((writer, _)), Some((reader, _))) if writer.level >= reader.level => {
                return Err(format!("{id:?} is read at level {} and written at level {}", reader.level, writer.level));
            }
            _ => {}
        }
        for level in writes.chunk_by(|a, b| a.0.level == b.0.level) {
            if !are_disjoint(&level.iter().map(|(_, to)| *to).collect::<SmallVec<[_; 4]>>()) {
                return Err(format!("writes to {id:?} overlap at level {}", level[0].0.level));
            }
        }
    }
    Ok(())
}

/// Buffers that share memory must not be alive at one level, except across an update in place.
fn check_sharing(schedule: &Schedule, uses: &FxHashMap<BufferId, Uses<'_>>) -> Checked {
    let is_output = |binding: usize| schedule.outputs.iter().any(|output| output.binding == binding);
    let mut events = Vec::new();
    for (&id, own) in uses.iter().filter(|(id, _)| schedule.buffer_bytes[id.0 as usize] != Some(0)) {
        let is_input = schedule.buffer_bytes[id.0 as usize].is_none();
        let (first, last) = own.lifetime(!is_input && is_output(schedule.plan.place(id).binding));
        if is_input || !own.writes.is_empty() {
            events.extend([(first, true, !is_input, id), (last + 1, false, false, id)]);
        }
    }
    events.sort_unstable();
    let mut live = BTreeMap::<(usize, usize), (usize, BufferId)>::new();
    for (level, begins, _, id) in events {
        let place = schedule.plan.place(id);
        let (start, end) = (
            (place.binding, place.offset),
            place.offset.saturating_add(schedule.buffer_bytes[id.0 as usize].unwrap_or(usize::MAX)),
        );
        if !begins {
            if live.get(&start).is_some_and(|(_, owner)| *owner == id) {
                live.remove(&start);
            }
            continue;
        }
        let below = live.range((place.binding, 0)..(place.binding, end)).next_back();
        if let Some((_, (_, other))) = below.filter(|(_, (other_end, _))| *other_end > place.offset)
            && (schedule.plan.place(*other) != place || !uses[&id].follows_in_place(&uses[other]))
        {
            return Err(format!("{id:?} and {other:?} share memory at level {level}"));
        }
        live.insert(start, (end, id));
    }
    Ok(())
}

/// Checks all that can be known without a launch, and returns the bounds that cannot.
pub fn check(schedule: &Schedule, inputs: usize) -> Checked<Vec<LaunchBound>> {
    let steps = &schedule.plan.steps;
    if !steps.is_sorted_by_key(|step| step.level) {
        return Err("its steps are not in the order of their levels".into());
    }
    for level in steps.chunk_by(|a, b| a.level == b.level) {
        let any = |test: fn(&Kind) -> bool| level.iter().flat_map(|step| &step.expr).any(|instr| test(&instr.kind));
        let has_custom = level.iter().any(|step| matches!(step.kind, tefra_plan::KernelKind::Custom { .. }));
        if any(|kind| *kind == Kind::NoFault) && (has_custom || any(|kind| matches!(kind, Kind::Check { .. }))) {
            return Err(format!("level {} both raises faults and looks for them", level[0].level));
        }
    }
    let uses = uses(&schedule.plan);
    check_order(schedule, inputs, &uses)?;
    check_sharing(schedule, &uses)?;
    check_bounds(schedule, inputs)
}
