//! The check that keeps a launch within its memory, whatever its scalars and bindings.

use std::ops::Range;

use tefra_plan::{Access, BackendError, BufferId, Kind, Offset, Plan, Step};

use crate::context::LaunchContext;

/// The elements that one access, or several with fixed offsets in one buffer, can touch.
struct AccessRange {
    buffer: BufferId,
    offset: Offset,
    /// Bytes per element.
    unit: isize,
    /// Relative to the offset.
    elements: Range<isize>,
}

/// What a plan can touch. The index of a gather is checked where it is used.
pub struct Bounds(Vec<AccessRange>);

impl Bounds {
    pub fn of(plan: &Plan) -> Result<Self, BackendError> {
        let mut fixed: Vec<Option<Range<isize>>> = vec![None; plan.buffers.len()];
        let mut ranges = Vec::new();
        for step in &plan.steps {
            check_positions(step)?;
            let loads = step.expr.iter().filter_map(|instr| match &instr.kind {
                Kind::Load(access) => Some(access),
                _ => None,
            });
            let accesses = step.kind.accesses().into_iter().chain(loads).chain(step.stores.iter().map(|s| &s.to));
            let accesses = accesses.chain(step.as_loop().into_iter().flat_map(|repeated| &repeated.state));
            for reach in accesses.filter_map(AccessRange::of) {
                if reach.offset.moving.is_empty() {
                    let bytes = reach.bytes(reach.offset.fixed);
                    let known = fixed[reach.buffer.0 as usize].get_or_insert(bytes.clone());
                    *known = known.start.min(bytes.start)..known.end.max(bytes.end);
                } else {
                    ranges.push(reach);
                }
            }
        }
        ranges.extend((0..).zip(fixed).filter_map(|(buffer, bytes)| {
            Some(AccessRange { buffer: BufferId(buffer), offset: Offset::default(), unit: 1, elements: bytes? })
        }));
        Ok(Self(ranges))
    }

    pub fn check(&self, context: &LaunchContext<'_>) -> Result<(), BackendError> {
        for reach in &self.0 {
            let (bytes, available) = (reach.bytes(context.resolve(&reach.offset)), context.buffer(reach.buffer).bytes);
            if bytes.start < 0 || bytes.end as usize > available {
                let buffer = reach.buffer.0;
                return Err(BackendError::Driver(format!(
                    "the plan touches bytes {bytes:?} of buffer {buffer}, which has {available}; this is a bug in Tefra"
                )));
            }
        }
        Ok(())
    }
}

/// Memory is indexed with the processor's own width, but a position that a fused expression computes with is an `i32`.
fn check_positions(step: &Step) -> Result<(), BackendError> {
    for instr in &step.expr {
        let Kind::Position(offset, axis_strides) = &instr.kind else { continue };
        let last = offset.fixed + axis_strides.iter().map(|strides| strides.extent().1).sum::<isize>();
        if i32::try_from(last).is_err() {
            return Err(BackendError::Unsupported(format!(
                "an operation counts positions up to {last}, but the CPU back end's limit is {}; split the tensor",
                i32::MAX
            )));
        }
    }
    Ok(())
}

impl AccessRange {
    fn of(access: &Access) -> Option<Self> {
        if access.axes.iter().any(|strides| strides.count() == 0) {
            return None;
        }
        let (low, high) = access.extent();
        let elements = low..high + 1;
        Some(Self { buffer: access.buffer, offset: access.offset.clone(), unit: access.dtype.size() as _, elements })
    }

    fn bytes(&self, offset: isize) -> Range<isize> {
        let at = |element_offset: isize| offset.saturating_add(element_offset).saturating_mul(self.unit);
        at(self.elements.start)..at(self.elements.end)
    }
}
