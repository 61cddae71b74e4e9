//! What NVIDIA's assembler makes of each case, which needs no GPU. `TEFRA_PTXAS` names it.

use std::process::Command;

use tefra_kernels::{Kernel, MapBuilder};
use tefra_plan::{GpuLimits, Native, hopper, settings};

use super::{Case, attention, check_all, gemm, miniature, operations};

const LIMITS: GpuLimits = GpuLimits { native: Native::Hopper, compute_units: 132, ..GpuLimits::MINIMUM };

/// Fails on an error, a spill, or any remark such as that `wgmma` is serialized or `setmaxnreg` ignored.
fn assemble(ptxas: &str, source: &str) -> Result<(), String> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("kernel.ptx"), source).unwrap();
    let output = Command::new(ptxas).args(["-arch=sm_90a", "-v", "kernel.ptx"]).current_dir(&folder).output().unwrap();
    let report = String::from_utf8_lossy(&output.stderr);
    let has_no_spill = report.contains(" 0 bytes spill stores, 0 bytes spill loads");
    let is_clean = has_no_spill && !["Performance Loss", "warning"].iter().any(|remark| report.contains(remark));
    if output.status.success() && is_clean {
        Ok(())
    } else {
        Err(report.lines().take(8).collect::<Vec<_>>().join("\n"))
    }
}

fn ptxas() -> Option<String> {
    let ptxas = settings::text("TEFRA_PTXAS");
    if ptxas.is_none() {
        eprintln!("skipped: TEFRA_PTXAS is not set");
    }
    ptxas
}

#[test]
fn every_kernel_assembles_with_no_spill_and_no_serialized_wgmma() {
    let Some(ptxas) = ptxas() else { return };
    assemble(&ptxas, MapBuilder::source()).unwrap();
    let mut cases: Vec<_> = [gemm::cases(), attention::cases(), operations::cases()].into_iter().flatten().collect();
    let shrunk = |case: &Case| Case {
        name: format!("the miniature of {}", case.name),
        step: miniature(&case.step),
        sizes: tefra_plan::SizeMode::RunTime,
        scalars: Vec::new(),
    };
    cases.extend(cases.iter().step_by(9).map(shrunk).collect::<Vec<_>>());
    check_all(&cases, |case| {
        let kernels = tefra_kernels::kernels(std::slice::from_ref(&case.step), &LIMITS, case.sizes).unwrap();
        let [Kernel::Ptx(ptx)] = &kernels[..] else { panic!("{} is not in PTX", case.name) };
        assert!(ptx.shared_bytes as usize <= hopper::SHARED_BYTES, "{}", case.name);
        assemble(&ptxas, &ptx.source).map_err(|report| format!("{}:\n{report}", case.name))
    });
}

#[test]
fn a_kernel_that_spills_is_refused() {
    let Some(ptxas) = ptxas() else { return };
    // It holds 64 words at once.
    let copy = |registers: usize| {
        let each = |line: fn(usize) -> String| (0..64).map(line).collect::<String>();
        let loads = each(|word| format!("ld.volatile.global.b32 word{word}, [at+{}];", 4 * word));
        let stores = each(|word| format!("st.volatile.global.b32 [at], word{word};"));
        format!(
            ".version 8.3 .target sm_90a .address_size 64
             .visible .entry main(.param .b64 address) .maxnreg {registers} {{
                 .reg .b64 at; .reg .b32 word<64>; ld.param.b64 at, [address]; {loads} {stores} ret;
             }}"
        )
    };
    assemble(&ptxas, &copy(128)).unwrap();
    assert!(assemble(&ptxas, &copy(32)).unwrap_err().contains("bytes spill stores"));
}
