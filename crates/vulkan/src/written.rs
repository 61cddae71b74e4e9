//! Checks on the SPIR-V of a custom kernel. It may use what Tefra's own kernels never do, and a driver need not survive
//! that.

use rustc_hash::FxHashMap;
use tefra_plan::{GpuLimits, KernelKind, Sizes, Step};

use crate::Result;
use crate::device::Device;
use crate::spirv::{DECORATE, instructions, translate};

/// The shared memory that a user's code in this step declares, which only compiling it can tell. It needs no device.
pub fn written_shared_bytes(step: &Step, limits: &GpuLimits) -> Result<u64> {
    let KernelKind::Custom { kernel, .. } = &step.core else { return Ok(0) };
    let shader = tefra_kernels::shader(step, limits, Sizes::RunTime)?;
    Ok(shared_bytes(&translate(&kernel.name, &shader.source)?))
}

/// What its `shared` variables take, with a vector of three as large as one of four.
fn shared_bytes(words: &[u32]) -> u64 {
    const WORKGROUP: u32 = 4;
    // The size of each type, or of what a pointer's points at; and the value of each integer constant.
    let mut known = FxHashMap::<u32, u64>::default();
    let mut total = 0_u64;
    for (_, opcode, operands) in instructions(words) {
        let of = |id: &u32| known.get(id).copied().unwrap_or(0);
        let (id, number) = match (opcode, operands) {
            (20, [boolean]) => (boolean, 4),
            (21 | 22, [number, bits, ..]) => (number, u64::from(bits / 8)),
            (23, [vector, part, count]) => (vector, of(part) * u64::from(count.next_power_of_two())),
            (24, [matrix, column, count]) => (matrix, of(column) * u64::from(*count)),
            (28, [array, element, length]) => (array, of(element).saturating_mul(of(length))),
            (30, [structure, members @ ..]) => (structure, members.iter().map(of).fold(0, u64::saturating_add)),
            (32, [pointer, _, target]) => (pointer, of(target)),
            (43 | 50, [_, constant, value, ..]) => (constant, (*value).into()),
            (59, [pointer, _, WORKGROUP, ..]) => {
                total = total.saturating_add(of(pointer));
                continue;
            }
            _ => continue,
        };
        known.insert(*id, number);
    }
    total
}

/// What needs a capability, unless the device was opened with it.
fn lacking(capability: u32, device: &Device) -> Option<String> {
    const SUBGROUPS: [&str; 7] = ["vote", "arithmetic", "ballot", "shuffle", "shuffle_relative", "clustered", "quad"];
    let optional = &device.physical.optional;
    let (present, feature) = match capability {
        // Shader, basic subgroups and device addresses. A shader clock is judged where it is read.
        1 | 61 | 5347 | 5055 => return None,
        9 => (false, "float16_t".into()),
        10 => (false, "double".into()),
        11 => (optional.int64, "64-bit integers".into()),
        // The flags are in the order of the capabilities.
        62..=68 => (
            optional.subgroup_operations.as_raw() >> (capability - 61) & 1 == 1,
            format!("GL_KHR_shader_subgroup_{}", SUBGROUPS[capability as usize - 62]),
        ),
        4433 => (optional.storage16, "16-bit storage".into()),
        4448 => (optional.storage8, "8-bit storage".into()),
        4466 => (optional.special_floats, "SignedZeroInfNanPreserve".into()),
        other => (false, format!("the SPIR-V capability {other}")),
    };
    (!present).then_some(feature)
}

/// Why the device must not be given this code, if it must not.
pub fn refusal(words: &[u32], device: &Device) -> Option<String> {
    const EXECUTION_MODE: u32 = 16;
    const CAPABILITY: u32 = 17;
    const CONSTANT: u32 = 43;
    const READ_CLOCK: u32 = 5056;
    const LOCAL_SIZE: u32 = 17;
    const BINDING: u32 = 33;
    const DEVICE_SCOPE: u32 = 1;
    let mut device_scopes = Vec::new();
    for (_, opcode, operands) in instructions(words) {
        let feature = match (opcode, operands) {
            (DECORATE, [_, BINDING, ..]) => {
                return Some("declares a binding; read its inputs by their names, and write with `store`".into());
            }
            (EXECUTION_MODE, [_, LOCAL_SIZE, _, others @ ..]) if others != [1, 1] => {
                return Some("gives its workgroups a second axis; they have one, as long as its `invocations`".into());
            }
            (CAPABILITY, &[capability]) => lacking(capability, device),
            (CONSTANT, [_, constant, DEVICE_SCOPE]) => {
                device_scopes.push(constant);
                None
            }
            (READ_CLOCK, [_, _, scope]) if device_scopes.contains(&scope) => {
                (!device.offer.device_clock).then(|| "the device's clock".into())
            }
            (READ_CLOCK, _) => (!device.offer.subgroup_clock).then(|| "the subgroup's clock".into()),
            _ => None,
        };
        if let Some(feature) = feature {
            return Some(format!("uses {feature}, which custom kernels do not have on this device"));
        }
    }
    let (needed, most) = (shared_bytes(words), device.physical.limits(None).shared_bytes);
    (needed > most as u64).then(|| format!("needs {needed} bytes of shared memory, and the device has {most}"))
}
