//! What reports say of each step: its label, its FLOPs and bytes, and the decisions behind it.

use std::fmt::Write;

use tefra_decisions::{Decision, StepInfo, Topic};
use tefra_graph::{DType, Graph, Node, Op};
use tefra_plan::hopper::{self, NotInPtx};
use tefra_plan::{
    Access, Attention, AttentionKernel, Capabilities, Gemm, GpuLimits, Int8Gemm, Int8Path, KernelKind, MmaKind, Native,
    SoftmaxLayout, Step,
};

use crate::expr::computes;
use crate::kernel::{KernelIr, Note, PendingKernel, WhyStored};
use crate::tiling;

/// The most operations that a label names.
const NAMED: usize = 4;

/// Whether a reduction multiplies a matmul's operands, and does not merely add up partial sums.
fn is_gemv(main: &Node, step: &Step, graph: &Graph) -> bool {
    main.op == Op::Matmul && graph[main.inputs[0]].shape.last() == Some(&step.axes[1])
}

fn label(kernel: &PendingKernel, step: &Step, graph: &Graph) -> String {
    let is_copy = kernel.expr.nodes.is_empty();
    let mut names = vec![match &step.kind {
        KernelKind::Elementwise if is_copy && step.reads().next().is_none() => "fill",
        KernelKind::Elementwise if is_copy => "copy",
        KernelKind::Reduce(_) if matches!(graph[kernel.main].op, Op::Attention(_)) => "attention_parts",
        KernelKind::Elementwise if matches!(graph[kernel.main].op, Op::Matmul | Op::Conv(_)) => "sum_parts",
        KernelKind::Reduce(_) if is_gemv(&graph[kernel.main], step, graph) => "gemv",
        KernelKind::Reduce(_) if !matches!(graph[kernel.main].op, Op::Reduce(..)) => "sum_parts",
        KernelKind::Elementwise | KernelKind::Reduce(_) | KernelKind::Loop(_) => graph[kernel.main].op.name(),
        KernelKind::Custom { kernel, .. } => &kernel.name,
        _ => step.kernel_name(),
    }];
    // The nodes of an attention are the results of one pass, which its name covers.
    let is_fused = !matches!(step.kind, KernelKind::Attention(_));
    let fused = kernel.expr.nodes.iter().filter(|&&node| is_fused && node != kernel.main);
    for name in fused.map(|&node| graph[node].op.name()) {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    let more = if names.len() > NAMED { "+.." } else { "" };
    names.truncate(NAMED);
    let sizes = match &step.kind {
        KernelKind::Gemm(gemm) if gemm.batch > 1 => vec![gemm.batch, step.axes[1], step.axes[2], gemm.k],
        KernelKind::Gemm(gemm) => vec![step.axes[1], step.axes[2], gemm.k],
        KernelKind::Int8Gemm(gemm) => [&step.axes[usize::from(step.axes[0] == 1)..], &[gemm.k]].concat(),
        KernelKind::Attention(attention) => {
            vec![attention.sizes.heads, attention.sizes.queries, attention.sizes.keys, attention.sizes.head_dim]
        }
        _ => step.axes.clone(),
    };
    let mut label = names.join("+") + more;
    for (axis, size) in sizes.iter().enumerate() {
        let _ = write!(label, "{}{size}", if axis == 0 { ' ' } else { 'x' });
    }
    label
}

pub fn facts(ir: &KernelIr, kernel: &PendingKernel, step: &Step, graph: &Graph) -> StepInfo {
    let count = step.axes.iter().product::<usize>() as u64;
    let expr = match step.kind {
        // What is constant along a row is computed once for it.
        KernelKind::Reduce(_) => {
            let varies = step.varies_along(1);
            let operands = step.expr.iter().map(|instr| instr.kind.operands()).filter(|operands| !operands.is_empty());
            let evaluations = |varies: bool| if varies { count } else { step.axes[0] as u64 };
            operands.map(|operands| evaluations(operands.iter().any(|reg| varies[reg.index()]))).sum()
        }
        _ => count * step.expr.iter().filter(|instr| computes(&instr.kind)).count() as u64,
    };
    let distinct_bytes = |access: &Access| {
        let dims = access.axes.iter().flat_map(|strides| strides.dims()).filter(|dim| dim.stride != 0);
        (dims.map(|dim| dim.size).product::<usize>() * access.dtype.size()).min(ir.buffer(access.buffer).bytes) as u64
    };
    let mut reads: Vec<_> = step.reads().collect();
    reads.dedup();
    let mut nodes = Vec::from_iter(kernel.expr.nodes.iter().chain([&kernel.main]).copied().filter(|_| ir.explains));
    nodes.sort_unstable();
    nodes.dedup();
    StepInfo {
        label: label(kernel, step, graph).into(),
        operations: nodes.into_iter().map(|node| (graph[node].op.name().into(), node)).collect(),
        main: kernel.main,
        level: step.level,
        flops: step.kernel_flops() + expr,
        bytes: reads.into_iter().chain(step.stores.iter().map(|store| &store.to)).map(distinct_bytes).sum(),
    }
}

fn splits(length: usize, chunk: usize) -> String {
    match length.div_ceil(chunk) {
        1 => String::new(),
        splits => format!(", each sum split into {splits} partitions of {chunk}"),
    }
}

/// Why a step in a half type is not in PTX, on a GPU for which there are such kernels.
fn why_not_native(gpu: &GpuLimits, dtype: DType, not_in_ptx: Option<NotInPtx>) -> String {
    let is_of_note = gpu.native != Native::OtherGpu && matches!(dtype, DType::F16 | DType::BF16);
    not_in_ptx.filter(|_| is_of_note).map_or(String::new(), |not_in_ptx| format!("; it is in SPIR-V, as {not_in_ptx}"))
}

fn gemm_decision(step: &Step, gemm: &Gemm, gpu: Option<&GpuLimits>) -> Decision {
    let (name, split, dtype) = (step.kernel_name(), splits(gemm.k, gemm.chunk), gemm.a.dtype);
    let (Some(tile), Some(gpu)) = (gemm.tile, gpu) else {
        let because = "a sum is split only where there are too few results to share among threads";
        return Decision::new(Topic::Kernel, format!("a packed {name}{split}"), "another split", because);
    };
    let (how, instead_of, because) = match (tile.mma, gpu.matrices.get(dtype)) {
        (MmaKind::Wgmma, _) => (
            "in PTX, by wgmma on",
            "cooperative matrices, or other tiles and splits",
            format!("the device is a Hopper GPU and the operands are {dtype}, and "),
        ),
        (MmaKind::Matrices(matrix), _) => (
            "on tensor cores, in",
            "the SIMT kernel, or other tiles and splits",
            format!("the device multiplies {}, and ", matrix.shape),
        ),
        (MmaKind::Fma { .. }, Some(shape)) => ("on", "tensor cores", format!("it is too thin for their {shape}; and ")),
        (MmaKind::Fma { .. }, None) if matches!(dtype, DType::F16 | DType::BF16) => {
            ("on", "tensor cores", format!("the device has none for {dtype}, or they are turned off; and "))
        }
        (MmaKind::Fma { .. }, None) => ("on", "other tiles and splits", String::new()),
    };
    let sizes = [gemm.batch, step.axes[1], step.axes[2], gemm.k];
    let native = why_not_native(gpu, dtype, hopper::supports_gemm(gpu, sizes, dtype, gemm.conv.as_ref()).err());
    let because = format!("{because}by its sizes, that best spreads its workgroups over the multiprocessors{native}");
    let workgroups = step.axes[0] * step.axes[1].div_ceil(tile.m) * step.axes[2].div_ceil(tile.n);
    Decision::new(Topic::Kernel, format!("{name} {how} {tile}{split}"), instead_of, because)
        .with_figures(workgroups, gpu.compute_units)
}

fn attention_decision(attention: &Attention, gpu: Option<&GpuLimits>) -> Decision {
    let how = match attention.kernel {
        AttentionKernel::Blocked => "in blocks".into(),
        AttentionKernel::Tiles(tile) => format!("on {}x{} tiles", tile.m, tile.n),
        AttentionKernel::Matrices(tile, shape, scores) => {
            let place = if scores == SoftmaxLayout::InMatrices { "in their matrices" } else { "through shared memory" };
            format!("on {}x{} tiles of tensor cores ({shape}), with scores {place}", tile.m, tile.n)
        }
        AttentionKernel::Wgmma(tile) => format!("in PTX, by wgmma on {}x{} tiles", tile.m(), tile.n),
        AttentionKernel::Decode { chunk, .. } => format!("for one query{}", splits(attention.sizes.keys, chunk)),
    };
    let dtype = attention.query.dtype;
    let native = gpu.map_or(String::new(), |gpu| {
        why_not_native(gpu, dtype, hopper::supports_attention(gpu, &attention.sizes, dtype).err())
    });
    let because = format!("computing a block of them where it is needed keeps memory linear in the length{native}");
    Decision::new(Topic::Kernel, format!("{} {how}", attention.name()), "writing its scores to memory", because)
}

pub fn kernel_decision(step: &Step, capabilities: &Capabilities) -> Decision {
    let decision =
        |chosen: String, instead_of: &str, because: &str| Decision::new(Topic::Kernel, chosen, instead_of, because);
    match &step.kind {
        KernelKind::Reduce(rows) => {
            let direction = if rows.across { "across rows" } else { "along rows" };
            let chosen = format!(
                "a row reduction with {} partial sums, reading {direction}{}",
                rows.partials,
                splits(step.axes[1], rows.chunk)
            );
            decision(chosen, "other counts and splits", &format!("there are {} rows of {}", step.axes[0], step.axes[1]))
        }
        KernelKind::Gemm(gemm) => gemm_decision(step, gemm, capabilities.gpu.as_ref()),
        KernelKind::Attention(attention) => attention_decision(attention, capabilities.gpu.as_ref()),
        KernelKind::Int8Gemm(gemm) => int8_decision(gemm, &step.axes, capabilities),
        _ => {
            let (chosen, instead_of, because) = step.rationale();
            decision(chosen, instead_of, because)
        }
    }
}

pub fn notes(
    ir: &KernelIr,
    kernel: &PendingKernel,
    step: &Step,
    facts: &StepInfo,
    (graph, capabilities): (&Graph, &Capabilities),
) -> Vec<Note> {
    let mut notes = vec![(kernel.main, kernel_decision(step, capabilities))];
    if facts.operations.len() > 1 {
        let chosen = format!("one kernel for {} operations", facts.operations.len());
        let decision = Decision::new(Topic::Fusion, chosen, "one for each", "their values can stay in registers");
        notes.push((kernel.main, decision));
    }
    for buffer in step.stores.iter().map(|store| ir.buffer(store.to.buffer)) {
        let Some(WhyStored { because, is_copy }) = buffer.why else { continue };
        let Node { op, dtype, shape, .. } = &graph[buffer.node];
        let decision = match is_copy {
            true => {
                Decision::new(Topic::Layout, format!("copy {dtype}{shape:?} into another layout"), "a view", because)
            }
            false => Decision::new(
                Topic::Fusion,
                format!("write {} {dtype}{shape:?} to memory", op.name()),
                "keeping it in registers",
                because,
            ),
        };
        notes.push((buffer.node, decision));
    }
    if matches!(&step.kind, KernelKind::Gemm(gemm) if gemm.conv.is_some()) {
        let because = "each tap then reads contiguous channels";
        notes.push((kernel.main, Decision::new(Topic::Layout, "channels last in memory", "channels first", because)));
    }
    notes.extend(kernel.notes.iter().cloned());
    notes
}

/// The decision behind a step with these axes.
pub fn int8_decision(gemm: &Int8Gemm, axes: &[usize], capabilities: &Capabilities) -> Decision {
    let dtypes @ [a, b] = [gemm.a.dtype, gemm.b.dtype];
    let (path, because) = tiling::int8_path(capabilities, dtypes, [axes[1], axes[2]]);
    let others = Int8Path::ALL.iter().filter(|&&other| other != path && capabilities.has_int8_path(other));
    let others: Vec<_> = others.map(Int8Path::to_string).collect();
    let instead_of = if others.is_empty() { "instructions that the device lacks".into() } else { others.join(" or ") };
    let tiles = gemm.tile.map_or(String::new(), |tile| format!(", on {tile}"));
    Decision::new(Topic::Kernel, format!("multiply {a} by {b} with {path}{tiles}"), instead_of, because)
}
