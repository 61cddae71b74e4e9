//! Vulkan's rules, for kernels that no driver at hand can be given.

use std::io::Write;
use std::process::{Command, Stdio};

use spirv::{Capability, Op};
use tefra_graph::DType;
use tefra_plan::{GpuLimits, SizeMode, Step, settings};

use super::{compile, instructions};
use crate::{Clocks, shader, timed_shader};

/// Whether a device with these limits is opened with the feature behind a capability.
fn is_enabled(capability: Capability, limits: &GpuLimits) -> bool {
    use Capability::*;
    let has = |dtype| limits.matrices.get(dtype).is_some();
    match capability {
        Shader | PhysicalStorageBufferAddresses => true,
        // The caller chooses these.
        ShaderClockKHR | DotProductInput4x8BitPacked | DotProduct => true,
        GroupNonUniform | GroupNonUniformShuffle => limits.subgroup_width.is_some(),
        StorageBuffer16BitAccess => limits.storage16,
        StorageBuffer8BitAccess => limits.storage8,
        SignedZeroInfNanPreserve => limits.preserves_special_floats,
        Float16 | VulkanMemoryModel | VulkanMemoryModelDeviceScope | CooperativeMatrixKHR => {
            limits.matrices.iter().next().is_some()
        }
        Int8 => has(DType::I8) || has(DType::U8),
        BFloat16TypeKHR | BFloat16CooperativeMatrixKHR => has(DType::BF16),
        CooperativeMatrixReductionsNV | CooperativeMatrixConversionsNV | CooperativeMatrixPerElementOperationsNV => {
            limits.matrix_elements
        }
        _ => false,
    }
}

fn validate(program: &str, spirv: &[u32]) {
    let version = if spirv[1] >= 0x1_0600 { "vulkan1.3" } else { "vulkan1.2" };
    let arguments = ["--target-env", version, "--scalar-block-layout", "-"];
    let started = Command::new(program).args(arguments).stdin(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child = started.unwrap_or_else(|error| panic!("TEFRA_SPIRV_VAL is {program}: {error}"));
    let bytes: Vec<_> = spirv.iter().flat_map(|word| word.to_le_bytes()).collect();
    child.stdin.take().unwrap().write_all(&bytes).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

/// A step's SPIR-V. With timers and without, it must need only what the device enables, and pass the program that
/// `TEFRA_SPIRV_VAL` names.
pub fn valid_code(step: &Step, limits: &GpuLimits, sizes: SizeMode) -> Vec<u32> {
    let (timed, _) = timed_shader(step, limits, sizes, Clocks { subgroup: true, device: true }).unwrap();
    let [plain, _] = [shader(step, limits, sizes).unwrap(), timed].map(|shader| {
        let spirv = compile(&shader.source);
        for (_, operands) in instructions(&spirv).filter(|&(opcode, _)| opcode == Op::Capability) {
            let capability = Capability::from_u32(operands[0]).unwrap();
            assert!(is_enabled(capability, limits), "{capability:?} in {step:?}");
            assert!(capability != Capability::CooperativeMatrixKHR || shader.full_subgroups, "{step:?}");
        }
        match settings::text("TEFRA_SPIRV_VAL") {
            Some(program) => validate(&program, &spirv),
            None => eprintln!("skipped the validation: TEFRA_SPIRV_VAL names no spirv-val that knows bf16"),
        }
        spirv
    });
    plain
}
