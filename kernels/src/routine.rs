//! Routines: the constants and grids of FFTs, CTC's lattice, eliminations and sparse matmuls.

use tefra_plan::{Fft, FftStage, ROUTINE_THREADS, Routine, RoutineKind, SPARSE_UNROLL, SizeMode};

use crate::source::{LaunchConfig, ShaderBuilder};
use crate::template::{fill, glsl};

pub(crate) fn routine(source: &mut ShaderBuilder<'_>, routine: &Routine) -> LaunchConfig {
    // A compiler that knew the sizes would work out twiddle factors itself, with other roundings than the device's.
    source.sizes = SizeMode::RunTime;
    let (count, threads) = (source.step.axes[0], source.default_threads());
    let (kernel, operands, dispatch): (_, &[&str], _) = match routine.kind {
        RoutineKind::FftStage(fft, stage) => {
            let values = fft_stage(source, fft, stage, count);
            (glsl!("fft.comp"), &["operand"], LaunchConfig::covering(values, threads, threads))
        }
        RoutineKind::CtcLattice { times, batch, states } => {
            sizes(source, [("TIMES", times), ("BATCH", batch), ("STATES", states)]);
            let operands = &["emissions", "skips", "initial"];
            (glsl!("ctc_lattice.comp"), operands, LaunchConfig::covering(batch, 1, ROUTINE_THREADS))
        }
        RoutineKind::Lu { batch, rows, columns, pivots } => {
            sizes(source, [("ROWS", rows), ("COLUMNS", columns)]);
            source.define("PIVOTS", u8::from(pivots));
            (glsl!("lu.comp"), &["matrix"], LaunchConfig::covering(batch, 1, ROUTINE_THREADS))
        }
        RoutineKind::SolveTriangular { batch, size, columns, upper, unit } => {
            sizes(source, [("BATCH", batch), ("SIZE", size), ("COLUMNS", columns)]);
            sizes(source, [("UPPER", upper.into()), ("UNIT", unit.into())]);
            let dispatch = LaunchConfig::covering(batch * columns, ROUTINE_THREADS, ROUTINE_THREADS);
            (glsl!("solve_triangular.comp"), &["matrix", "sides"], dispatch)
        }
        RoutineKind::SparseMatmul { rows, dense_rows, width, entries, taps } => {
            sizes(source, [("ROWS", rows), ("DENSE_ROWS", dense_rows), ("COLUMNS", width), ("ENTRIES", entries)]);
            source.size("TAPS", taps.unwrap_or(0));
            source.constants([("HAS_OFFSETS", taps.is_none().into()), ("IN_FLIGHT", SPARSE_UNROLL)]);
            let operands = &["dense", "indices", "factors", "offsets"];
            (glsl!("sparse_matmul.comp"), operands, LaunchConfig::covering(count, threads, threads))
        }
        RoutineKind::Fft(_) | RoutineKind::Scatter { .. } => unreachable!("only the CPU runs {:?}", routine.kind),
    };
    for (name, access) in operands.iter().zip(&routine.inputs) {
        source.loader(&format!("load_{name}"), access, 1);
        source.define(&format!("{name}(index)"), format!("load_{name}(uvec3(index, 0u, 0u))[0]"));
    }
    let result = source.address(source.step.stores[0].to.buffer);
    source.push(&fill(glsl!("include/routine_result.glsl"), &[("buffer", &result)]));
    source.push(kernel);
    dispatch
}

fn sizes<const N: usize>(source: &mut ShaderBuilder<'_>, sizes: [(&str, usize); N]) {
    sizes.into_iter().for_each(|(name, size)| source.size(name, size));
}

/// Defines a stage's constants, and returns the number of real or complex values among its `count` floats.
fn fft_stage(source: &mut ShaderBuilder<'_>, fft: Fft, stage: FftStage, count: usize) -> usize {
    let (name, values) = match stage {
        FftStage::Load => ("LOAD", count / 2),
        FftStage::Pass { radix, done, .. } => {
            sizes(source, [("RADIX", radix), ("DONE", done)]);
            ("PASS", count / 2)
        }
        FftStage::Convolve => ("CONVOLVE", count / 2),
        FftStage::Store => ("STORE", if fft.inverse { count } else { count / 2 }),
    };
    source.needs_i64 = true;
    source.define(name, 1);
    sizes(source, [("ROWS", fft.rows), ("LENGTH", fft.length), ("PADDED", Fft::padded(fft.length))]);
    sizes(source, [("INVERSE", fft.inverse.into()), ("VALUES", values)]);
    values
}
