//! Checks on the SPIR-V of a custom kernel. It may use what Tefra's own kernels never do, and a driver need not survive
//! that.

use rustc_hash::FxHashMap;
use spirv::{Capability, Decoration, ExecutionMode, Op, Scope, StorageClass};
use tefra_plan::{GpuLimits, KernelKind, SizeMode, Step};

use crate::Result;
use crate::device::Device;
use crate::spirv::{instructions, translate};

/// The shared memory that a user's code in this step declares, which only compiling it can tell. It needs no device.
pub fn custom_shared_bytes(step: &Step, limits: &GpuLimits) -> Result<u64> {
    let KernelKind::Custom { kernel, .. } = &step.kind else { return Ok(0) };
    let shader = tefra_kernels::shader(step, limits, SizeMode::RunTime)?;
    Ok(shared_bytes(&translate(&kernel.name, &shader.source)?))
}

/// What its `shared` variables take, with a vector of three as large as one of four.
fn shared_bytes(words: &[u32]) -> u64 {
    const WORKGROUP: u32 = StorageClass::Workgroup as u32;
    // The size of each type, or of what a pointer's points at; and the value of each integer constant.
    let mut known = FxHashMap::<u32, u64>::default();
    let mut total = 0_u64;
    for (_, opcode, operands) in instructions(words) {
        let of = |id: &u32| known.get(id).copied().unwrap_or(0);
        let (id, number) = match (Op::from_u32(opcode), operands) {
            (Some(Op::TypeBool), [boolean]) => (boolean, 4),
            (Some(Op::TypeInt | Op::TypeFloat), [number, bits, ..]) => (number, u64::from(bits / 8)),
            (Some(Op::TypeVector), [vector, part, count]) => (vector, of(part) * u64::from(count.next_power_of_two())),
            (Some(Op::TypeMatrix), [matrix, column, count]) => (matrix, of(column) * u64::from(*count)),
            (Some(Op::TypeArray), [array, element, length]) => (array, of(element).saturating_mul(of(length))),
            (Some(Op::TypeStruct), [structure, members @ ..]) => {
                (structure, members.iter().map(of).fold(0, u64::saturating_add))
            }
            (Some(Op::TypePointer), [pointer, _, target]) => (pointer, of(target)),
            (Some(Op::Constant | Op::SpecConstant), [_, constant, value, ..]) => (constant, (*value).into()),
            (Some(Op::Variable), [pointer, _, WORKGROUP, ..]) => {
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
    use Capability::*;
    use ash::vk::SubgroupFeatureFlags as Flags;
    let optional = &device.physical.optional;
    let subgroup = |flag, name| (optional.subgroup_operations.contains(flag), format!("GL_KHR_shader_subgroup_{name}"));
    let (present, feature) = match Capability::from_u32(capability) {
        // A shader clock is checked where it is read.
        Some(Shader | GroupNonUniform | PhysicalStorageBufferAddresses | ShaderClockKHR) => return None,
        Some(Float16) => (false, "float16_t".into()),
        Some(Float64) => (false, "double".into()),
        Some(Int64) => (optional.int64, "64-bit integers".into()),
        Some(GroupNonUniformVote) => subgroup(Flags::VOTE, "vote"),
        Some(GroupNonUniformArithmetic) => subgroup(Flags::ARITHMETIC, "arithmetic"),
        Some(GroupNonUniformBallot) => subgroup(Flags::BALLOT, "ballot"),
        Some(GroupNonUniformShuffle) => subgroup(Flags::SHUFFLE, "shuffle"),
        Some(GroupNonUniformShuffleRelative) => subgroup(Flags::SHUFFLE_RELATIVE, "shuffle_relative"),
        Some(GroupNonUniformClustered) => subgroup(Flags::CLUSTERED, "clustered"),
        Some(GroupNonUniformQuad) => subgroup(Flags::QUAD, "quad"),
        Some(StorageBuffer16BitAccess) => (optional.storage16, "16-bit storage".into()),
        Some(StorageBuffer8BitAccess) => (optional.storage8, "8-bit storage".into()),
        Some(SignedZeroInfNanPreserve) => (optional.special_floats, "SignedZeroInfNanPreserve".into()),
        _ => (false, format!("the SPIR-V capability {capability}")),
    };
    (!present).then_some(feature)
}

/// Why the device must not be given this code, if it must not.
pub fn refusal(words: &[u32], device: &Device) -> Option<String> {
    const LOCAL_SIZE: u32 = ExecutionMode::LocalSize as u32;
    const BINDING: u32 = Decoration::Binding as u32;
    const DEVICE_SCOPE: u32 = Scope::Device as u32;
    let mut device_scopes = Vec::new();
    for (_, opcode, operands) in instructions(words) {
        let feature = match (Op::from_u32(opcode), operands) {
            (Some(Op::Decorate), [_, BINDING, ..]) => {
                return Some("declares a binding; read its inputs by their names, and write with `store`".into());
            }
            (Some(Op::ExecutionMode), [_, LOCAL_SIZE, _, others @ ..]) if others != [1, 1] => {
                return Some("gives its workgroups a second axis; they have one, as long as its `invocations`".into());
            }
            (Some(Op::Capability), &[capability]) => lacking(capability, device),
            (Some(Op::Constant), [_, constant, DEVICE_SCOPE]) => {
                device_scopes.push(constant);
                None
            }
            (Some(Op::ReadClockKHR), [_, _, scope]) if device_scopes.contains(&scope) => {
                (!device.physical.optional.device_clock).then(|| "the device's clock".into())
            }
            (Some(Op::ReadClockKHR), _) => {
                (!device.physical.optional.subgroup_clock).then(|| "the subgroup's clock".into())
            }
            _ => None,
        };
        if let Some(feature) = feature {
            return Some(format!("uses {feature}, which custom kernels do not have on this device"));
        }
    }
    let (needed, most) = (shared_bytes(words), device.physical.limits(None).shared_bytes);
    (needed > most as u64).then(|| format!("needs {needed} bytes of shared memory, and the device has {most}"))
}
