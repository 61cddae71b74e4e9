//! Vulkan's rules, for kernels that no driver at hand can be given.

use std::io::Write;
use std::process::{Command, Stdio};

use tefra_graph::DType;
use tefra_plan::{GpuLimits, Sizes, Step, settings};

use super::{compile, instructions};
use crate::{Clocks, shader, timed_shader};

const CAPABILITY: u32 = 17;
const COOPERATIVE_MATRIX: u32 = 6022;

/// Whether a device with these limits is opened with the feature behind a capability.
fn is_enabled(capability: u32, limits: &GpuLimits) -> bool {
    let has = |dtype| limits.matrices.get(dtype).is_some();
    match capability {
        // Shader and device addresses; and shader clocks and dot products, which the caller chooses.
        1 | 5347 | 5055 | 6018 | 6019 => true,
        61 | 65 => limits.subgroup_width.is_some(),
        4433 => limits.storage16,
        4448 => limits.storage8,
        4466 => limits.preserves_special_floats,
        // Float16, and the memory model with its device scope.
        9 | 5345 | 5346 | COOPERATIVE_MATRIX => limits.matrices.iter().next().is_some(),
        39 => has(DType::I8) || has(DType::U8),
        5116 | 5118 => has(DType::BF16),
        5430..=5432 => limits.matrix_elements,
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
pub fn valid_code(step: &Step, limits: &GpuLimits, sizes: Sizes) -> Vec<u32> {
    let (timed, _) = timed_shader(step, limits, sizes, Clocks { subgroup: true, device: true }).unwrap();
    let [plain, _] = [shader(step, limits, sizes).unwrap(), timed].map(|shader| {
        let spirv = compile(&shader.source);
        for (_, operands) in instructions(&spirv).filter(|&(opcode, _)| opcode == CAPABILITY) {
            assert!(is_enabled(operands[0], limits), "the capability {} in {step:?}", operands[0]);
            assert!(operands[0] != COOPERATIVE_MATRIX || shader.full_subgroups, "{step:?}");
        }
        match settings::text("TEFRA_SPIRV_VAL") {
            Some(program) => validate(&program, &spirv),
            None => eprintln!("skipped the validation: TEFRA_SPIRV_VAL names no spirv-val that knows bf16"),
        }
        spirv
    });
    plain
}
