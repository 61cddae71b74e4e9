//! What can be proved about shaders without a device. Their results are tested through the public API.

use std::collections::HashSet;

use glslang::{Compiler, CompilerOptions, ShaderInput, ShaderSource, ShaderStage, SpirvVersion, Target, VulkanVersion};
use spirv::{Decoration, Op};
use tefra_graph::{Binary, Compare, Conv, ConvPass, DType, Reduction, SlidingWindow, Slot, Unary};
use tefra_plan::{
    Access, ConvShape, Gemm, GpuLimits, Instr, KernelKind, Kind, Offset, Pooling, Reg, RowReduction, SizeMode, Step,
    Store, Strides, Tile, Ty,
};

use crate::shader;

mod attention;
mod int8;
mod matrices;
mod validity;

const GENEROUS: GpuLimits = GpuLimits {
    workgroup_invocations: 1024,
    shared_bytes: 49_152,
    push_constant_bytes: 256,
    subgroup_width: Some(32),
    storage8: true,
    storage16: true,
    preserves_special_floats: true,
    ..GpuLimits::MINIMUM
};

fn dense(buffer: u32, dtype: DType, axes: &[usize]) -> Access {
    Access::contiguous(buffer, dtype, axes)
}

/// A step that stores its last register.
fn step(kind: KernelKind, axes: &[usize], expr: Vec<(Ty, Kind)>, result: DType) -> Step {
    let stores = vec![Store { value: Reg(expr.len() as u32 - 1), to: dense(0, result, axes), per_row: false }];
    let expr = expr.into_iter().map(|(ty, kind)| Instr { ty, kind }).collect();
    Step { kind, axes: axes.to_vec(), expr, stores, level: 0, stable_sizes: None, parts: 1 }
}

fn bare(kind: KernelKind, axes: &[usize], result: DType) -> Step {
    step(kind, axes, vec![(result.into(), Kind::KernelOutput)], result)
}

fn every_float_function() -> Step {
    let mut expr = vec![(Ty::F32, Kind::Load(dense(1, DType::F16, &[8])))];
    for &op in Unary::ALL {
        expr.push((Ty::F32, Kind::Unary(op, Reg(expr.len() as u32 - 1))));
    }
    for &op in Binary::ALL.iter().filter(|op| op.supports(DType::F32)) {
        expr.push((Ty::F32, Kind::Binary(op, Reg(0), Reg(expr.len() as u32 - 1))));
    }
    step(KernelKind::Elementwise, &[8], expr, DType::BF16)
}

fn every_other_kind(dtype: DType) -> Step {
    let ty = Ty::from(dtype);
    let expr = vec![
        (Ty::I32, Kind::Position(Offset::default(), [Strides::strided(7, 1)].into())),
        (Ty::F32, Kind::Random(Slot(0), Reg(0))),
        (Ty::F32, Kind::Narrow(DType::F16, Reg(1))),
        (Ty::I64, Kind::Convert(Reg(2))),
        (Ty::I32, Kind::Check { index: Reg(3), size: 5, tag: Slot(1) }),
        (ty, Kind::Gather { from: dense(1, dtype, &[7]), index: Reg(4), stride: -7 }),
        (ty, Kind::Scalar(Slot(2))),
        (ty, Kind::Convert(Reg(3))),
        (Ty::Bool, Kind::NoFault),
        (Ty::Bool, Kind::Compare(Compare::Le, Reg(5), Reg(6))),
        (Ty::Bool, Kind::Binary(Binary::Min, Reg(8), Reg(9))),
        (ty, Kind::Select(Reg(10), Reg(5), Reg(7))),
    ];
    step(KernelKind::Elementwise, &[7], expr, dtype)
}

fn centered(dtype: DType, axes: [usize; 2], partials: usize, across: bool) -> Step {
    let ty = Ty::from(dtype);
    let expr = vec![
        (ty, Kind::Load(dense(1, dtype, &axes))),
        (ty, Kind::Reduce(Reduction::Max, Reg(0))),
        (ty, Kind::Binary(Binary::Sub, Reg(0), Reg(1))),
        (ty, Kind::Reduce(Reduction::Sum, Reg(2))),
        (ty, Kind::Binary(Binary::Div, Reg(2), Reg(3))),
    ];
    step(KernelKind::Reduce(RowReduction { partials, chunk: axes[1], across }), &axes, expr, dtype)
}

fn every_kernel() -> Vec<Step> {
    let (float, int) = (|axes: &[usize]| dense(1, DType::F32, axes), |axes: &[usize]| dense(2, DType::I32, axes));
    let sliding = SlidingWindow { kernel: [2, 2], stride: [2, 2], padding: [0, 0], dilation: [1, 1] };
    let pool = Pooling { x: float(&[64]), values: dense(2, DType::F16, &[64]), sliding, input: [4, 4], output: [2, 2] };
    let tile = Some(Tile::simt([32, 32, 8], [2, 4], 1));
    let matmul = Gemm { a: float(&[1, 9, 12]), b: float(&[1, 12, 7]), batch: 1, k: 12, chunk: 8, tile, conv: None };
    let sort = |run, halves| KernelKind::Sort { keys: float(&[2, 300]), descending: true, run, halves, only: None };
    let scatter = KernelKind::Scatter {
        levels: Vec::new(),
        makes_level: false,
        op: Reduction::Max,
        index: int(&[5]),
        order: int(&[5]),
        source: float(&[5, 4]),
    };
    let mut steps = vec![
        centered(DType::F32, [3, 512], 256, false),
        centered(DType::I64, [40, 999], 128, true),
        bare(KernelKind::Gemm(matmul.clone()), &[2, 9, 7], DType::F32),
        bare(KernelKind::MaxPool(pool.clone()), &[4, 4], DType::F32),
        bare(KernelKind::MaxPoolGrad(pool), &[16, 4], DType::F32),
        bare(
            KernelKind::Scan {
                op: Reduction::Sum,
                factors: None,
                source: float(&[2, 300]),
                chunk: 200,
                carry: Some(float(&[2, 2])),
            },
            &[2, 300],
            DType::F32,
        ),
        bare(sort(256, None), &[2, 300], DType::I32),
        bare(sort(512, Some(int(&[2, 300]))), &[2, 300], DType::I32),
        bare(scatter, &[3, 4], DType::F32),
    ];
    for pass in [ConvPass::Forward, ConvPass::InputGrad, ConvPass::WeightGrad] {
        let shape =
            ConvShape { conv: Conv { pass, sliding, groups: 1 }, images: 1, input: [4, 4, 4], output: [2, 2, 4] };
        let [m, n, k] = shape.gemm_sizes();
        let gemm = Gemm { a: float(&[64]), b: float(&[64]), k, chunk: k, conv: Some(shape), ..matmul.clone() };
        steps.push(bare(KernelKind::Gemm(gemm), &[1, m, n], DType::F32));
    }
    steps
}

fn compile(source: &str) -> Vec<u32> {
    let target = match crate::needs_spirv_1_6(source) {
        true => Target::Vulkan { version: VulkanVersion::Vulkan1_3, spirv_version: SpirvVersion::SPIRV1_6 },
        false => Target::Vulkan { version: VulkanVersion::Vulkan1_2, spirv_version: SpirvVersion::SPIRV1_5 },
    };
    let (text, options) = (ShaderSource::from(source), CompilerOptions { target, ..Default::default() });
    let input = ShaderInput::new(&text, ShaderStage::Compute, &options, None::<&[(&str, Option<&str>)]>, None).unwrap();
    let compiled = Compiler::acquire().unwrap().create_shader(input).and_then(|shader| shader.compile());
    compiled.unwrap_or_else(|error| {
        let lines: Vec<_> = source.lines().zip(1..).map(|(line, number)| format!("{number:4} {line}")).collect();
        panic!("{}\n{error}", lines.join("\n"))
    })
}

/// The opcode and the operands of each instruction.
fn instructions(spirv: &[u32]) -> impl Iterator<Item = (Op, &[u32])> {
    let mut rest = &spirv[5..];
    std::iter::from_fn(move || {
        let instruction = rest.split_off(..(*rest.first()? >> 16) as usize)?;
        Some((Op::from_u32(instruction[0] & 0xffff).unwrap(), &instruction[1..]))
    })
}

/// The number of float additions, subtractions and multiplications that a driver may fuse or reorder.
fn loose_operations(spirv: &[u32]) -> usize {
    let (mut precise, mut loose) = (HashSet::new(), 0);
    for (opcode, operands) in instructions(spirv) {
        if opcode == Op::Decorate && operands[1] == Decoration::NoContraction as u32 {
            precise.insert(operands[0]);
        }
        loose += usize::from(matches!(opcode, Op::FAdd | Op::FSub | Op::FMul) && !precise.contains(&operands[1]));
    }
    loose
}

#[test]
fn every_kernel_compiles_and_leaves_no_float_operation_open_to_contraction() {
    let kinds = DType::ALL.iter().map(|&dtype| every_other_kind(dtype));
    for step in every_kernel().into_iter().chain(kinds).chain([every_float_function()]) {
        for (limits, sizes) in [(GpuLimits::MINIMUM, SizeMode::RunTime), (GENEROUS, SizeMode::Specialized)] {
            let spirv = compile(&shader(&step, &limits, sizes).unwrap().source);
            assert_eq!(loose_operations(&spirv), 0, "{step:?}");
        }
    }
}

#[test]
fn marks_compile_to_nothing_until_timers_are_on() {
    let is_mark = |line: &&str| line.trim_start().starts_with("TIMER_ST");
    let mut marked = 0;
    for step in every_kernel() {
        let plain = shader(&step, &GENEROUS, SizeMode::RunTime).unwrap();
        let clocks = crate::Clocks { subgroup: marked % 2 == 0, device: marked % 4 != 0 };
        let (timed, records) = crate::timed_shader(&step, &GENEROUS, SizeMode::RunTime, clocks).unwrap();
        if records.regions.is_empty() {
            assert_eq!(timed, plain);
            continue;
        }
        marked += 1;
        let unmarked = plain.source.lines().filter(|line| !is_mark(line)).collect::<Vec<_>>().join("\n");
        assert!(!unmarked.replace("#define TIMER_ST", "").contains("TIMER_ST"), "a mark shares its line");
        assert_eq!(compile(&plain.source), compile(&unmarked));
        assert_eq!(loose_operations(&compile(&timed.source)), 0);
        let own: Vec<_> = timed.parameters.into_iter().filter(|own| *own != crate::Parameter::Timers).collect();
        assert_eq!((own, timed.grid), (plain.parameters, plain.grid));
    }
    assert!(marked >= 4);
}

#[test]
fn steps_that_differ_only_in_size_share_a_source_until_they_are_specialized() {
    let source = |axes, sizes| shader(&centered(DType::F32, axes, 32, false), &GENEROUS, sizes).unwrap().source;
    assert_eq!(source([3, 100], SizeMode::RunTime), source([100, 100], SizeMode::RunTime));
    assert_eq!(source([3, 100], SizeMode::RunTime), source([70_000, 512], SizeMode::RunTime));
    assert_ne!(source([3, 100], SizeMode::Specialized), source([3, 104], SizeMode::Specialized));
}

#[test]
fn parameters_move_to_a_table_when_push_constants_run_out() {
    let mut expr = vec![(Ty::F32, Kind::Load(dense(1, DType::F32, &[8])))];
    for buffer in 1..20 {
        expr.push((Ty::F32, Kind::Load(dense(buffer + 1, DType::F32, &[8]))));
        expr.push((Ty::F32, Kind::Binary(Binary::Add, Reg(2 * buffer - 2), Reg(2 * buffer - 1))));
    }
    let sum = step(KernelKind::Elementwise, &[8], expr, DType::F32);
    let tabled = shader(&sum, &GpuLimits::MINIMUM, SizeMode::RunTime).unwrap();
    assert!(tabled.in_table);
    compile(&tabled.source);
    assert!(!shader(&sum, &GENEROUS, SizeMode::RunTime).unwrap().in_table);
}

#[test]
fn a_tile_beyond_the_limits_is_refused() {
    let (a, tile) = (dense(1, DType::F32, &[1, 8, 8]), Some(Tile::simt([128, 128, 8], [8, 8], 1)));
    let gemm = Gemm { a: a.clone(), b: a, batch: 1, k: 8, chunk: 8, tile, conv: None };
    let error = shader(&bare(KernelKind::Gemm(gemm), &[1, 8, 8], DType::F32), &GpuLimits::MINIMUM, SizeMode::RunTime);
    assert!(error.unwrap_err().to_string().contains("128 threads"));
}
