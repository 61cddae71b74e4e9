//! Words and figures for each step: its label, its work, and the decisions behind it.

use tefra_decisions::{Decision, StepFacts, Topic};
use tefra_graph::{DType, Graph};
use tefra_plan::hopper::{self, Declined};
use tefra_plan::{
    Access, Attention, AttentionKernel, Capabilities, Gemm, GpuLimits, Int8Path, Int8Product, KernelKind, Multiplier,
    Native, Scores, Step,
};

use crate::kernel::{Kernel, Note, Work};
use crate::tiling;

/// The most operations that a label names.
const NAMED: usize = 4;

fn label(kernel: &Kernel, step: &Step, graph: &Graph) -> String {
    let is_copy = kernel.body.nodes.is_empty();
    let mut names = vec![match &step.core {
        KernelKind::Map if is_copy && step.reads().next().is_none() => "fill",
        KernelKind::Map if is_copy => "copy",
        KernelKind::Rows(_) if matches!(graph[kernel.main].op, tefra_graph::Op::Attention(_)) => "attention_parts",
        KernelKind::Rows(_) if !matches!(graph[kernel.main].op, tefra_graph::Op::Reduce(..)) => "sum_parts",
        KernelKind::Map | KernelKind::Rows(_) => graph[kernel.main].op.name(),
        KernelKind::Custom { kernel, .. } => &kernel.name,
        _ => step.kernel_name(),
    }];
    // The nodes of an attention are the results of one pass, which its name covers.
    let is_fused = !matches!(step.core, KernelKind::Attention(_));
    for name in
        kernel.body.nodes.iter().filter(|&&node| is_fused && node != kernel.main).map(|&node| graph[node].op.name())
    {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    let more = if names.len() > NAMED { "+.." } else { "" };
    names.truncate(NAMED);
    let sizes = match &step.core {
        KernelKind::Gemm(product) if product.batch > 1 => vec![product.batch, step.axes[1], step.axes[2], product.k],
        KernelKind::Gemm(product) => vec![step.axes[1], step.axes[2], product.k],
        KernelKind::Int8Product(product) => [&step.axes[usize::from(step.axes[0] == 1)..], &[product.k]].concat(),
        KernelKind::Attention(core) => vec![core.sizes.heads, core.sizes.queries, core.sizes.keys, core.sizes.width],
        _ => step.axes.clone(),
    };
    format!("{}{more} {}", names.join("+"), sizes.iter().map(usize::to_string).collect::<Vec<_>>().join("x"))
}

pub fn facts(work: &Work, kernel: &Kernel, step: &Step, graph: &Graph) -> StepFacts {
    let count = kernel.count() as u64;
    let body = match step.core {
        // What is constant along a row is computed once for it.
        KernelKind::Rows(_) => {
            let varies = step.varies_along(1);
            let operands = step.body.iter().map(|instr| instr.kind.operands()).filter(|operands| !operands.is_empty());
            operands
                .map(
                    |operands| if operands.iter().any(|reg| varies[reg.index()]) { count } else { step.axes[0] as u64 },
                )
                .sum()
        }
        _ => count * kernel.body.arithmetic() as u64,
    };
    let distinct_bytes = |access: &Access| {
        let runs = access.axes.iter().flat_map(|walk| walk.dims()).filter(|run| run.stride != 0);
        (runs.map(|run| run.size).product::<usize>() * access.dtype.size()).min(work.buffer(access.buffer).bytes) as u64
    };
    let mut reads: Vec<_> = step.reads().collect();
    reads.dedup();
    let mut nodes = kernel.body.nodes.clone();
    nodes.push(kernel.main);
    nodes.sort_unstable();
    nodes.dedup();
    StepFacts {
        label: label(kernel, step, graph).into(),
        operations: nodes.into_iter().map(|node| (graph[node].op.name().into(), node)).collect(),
        main: kernel.main,
        level: step.level,
        flops: step.kernel_flops() + body,
        bytes: reads.into_iter().chain(step.stores.iter().map(|store| &store.to)).map(distinct_bytes).sum(),
    }
}

fn parts(length: usize, chunk: usize) -> String {
    match length.div_ceil(chunk) {
        1 => String::new(),
        parts => format!(", each sum split into {parts} parts of {chunk}"),
    }
}

/// Why a step in a half type is not in PTX, on a GPU for which there are such kernels.
fn why_not_native(gpu: &GpuLimits, dtype: DType, declined: Option<Declined>) -> String {
    let is_of_note = gpu.native != Native::OtherGpu && matches!(dtype, DType::F16 | DType::BF16);
    declined.filter(|_| is_of_note).map_or(String::new(), |declined| format!("; it is in SPIR-V, as {declined}"))
}

fn choice_of_product(step: &Step, product: &Gemm, gpu: Option<&GpuLimits>) -> Decision {
    let (name, split, dtype) = (step.kernel_name(), parts(product.k, product.chunk), product.a.dtype);
    let (Some(tile), Some(gpu)) = (product.tile, gpu) else {
        let because = "a sum is split only where there are too few results to share among threads";
        return Decision::new(Topic::Kernel, format!("a packed {name}{split}"), "another split", because);
    };
    let (how, instead_of, because) = match (tile.multiplier, gpu.matrices.get(dtype)) {
        (Multiplier::Wgmma, _) => (
            "in PTX, by wgmma on",
            "cooperative matrices, or other tiles and splits",
            format!("the device is a Hopper GPU and the operands are {dtype}, and "),
        ),
        (Multiplier::Matrices(matrix), _) => (
            "on tensor cores, in",
            "the plain kernel, or other tiles and splits",
            format!("the device multiplies {}, and ", matrix.shape),
        ),
        (Multiplier::Fma, Some(shape)) => ("on", "tensor cores", format!("it is too thin for their {shape}; and ")),
        (Multiplier::Fma, None) if matches!(dtype, DType::F16 | DType::BF16) => {
            ("on", "tensor cores", format!("the device has none for {dtype}, or they are turned off; and "))
        }
        (Multiplier::Fma, None) => ("on", "other tiles and splits", String::new()),
    };
    let sizes = [product.batch, step.axes[1], step.axes[2], product.k];
    let native = why_not_native(gpu, dtype, hopper::takes_gemm(gpu, sizes, dtype, product.conv.as_ref()).err());
    let because = format!("{because}by its sizes, that best spreads its workgroups over the multiprocessors{native}");
    let workgroups = step.axes[0] * step.axes[1].div_ceil(tile.m) * step.axes[2].div_ceil(tile.n);
    Decision::new(Topic::Kernel, format!("{name} {how} {tile}{split}"), instead_of, because)
        .with_figures(workgroups, gpu.compute_units)
}

fn choice_of_attention(attention: &Attention, gpu: Option<&GpuLimits>) -> Decision {
    let how = match attention.kernel {
        AttentionKernel::Blocked => "in blocks".into(),
        AttentionKernel::Tiles(tile) => format!("on {}x{} tiles", tile.own, tile.other),
        AttentionKernel::Matrices(tile, shape, scores) => {
            let place = if scores == Scores::InPlace { "in their matrices" } else { "through shared memory" };
            format!("on {}x{} tiles of tensor cores ({shape}), with scores {place}", tile.own, tile.other)
        }
        AttentionKernel::Wgmma(tile) => format!("in PTX, by wgmma on {}x{} tiles", tile.own(), tile.other),
        AttentionKernel::Decode { chunk, .. } => format!("for one query{}", parts(attention.sizes.keys, chunk)),
    };
    let dtype = attention.query.dtype;
    let native = gpu.map_or(String::new(), |gpu| {
        why_not_native(gpu, dtype, hopper::takes_attention(gpu, &attention.sizes, dtype).err())
    });
    let because = format!("computing a block of them where it is needed keeps memory linear in the length{native}");
    Decision::new(Topic::Kernel, format!("{} {how}", attention.name()), "writing its scores to memory", because)
}

pub fn choice_of_kernel(step: &Step, capabilities: &Capabilities) -> Decision {
    let decision =
        |chosen: String, instead_of: &str, because: &str| Decision::new(Topic::Kernel, chosen, instead_of, because);
    match &step.core {
        KernelKind::Rows(rows) => {
            let direction = if rows.across { "across rows" } else { "along rows" };
            let chosen = format!(
                "a row kernel with {} lanes, reading {direction}{}",
                rows.lanes,
                parts(step.axes[1], rows.chunk)
            );
            decision(chosen, "other lanes and splits", &format!("there are {} rows of {}", step.axes[0], step.axes[1]))
        }
        KernelKind::Gemm(product) => choice_of_product(step, product, capabilities.gpu.as_ref()),
        KernelKind::Attention(attention) => choice_of_attention(attention, capabilities.gpu.as_ref()),
        KernelKind::Int8Product(product) => choice_of_int8_path(product, &step.axes, capabilities),
        _ => {
            let (chosen, instead_of, because) = step.rationale();
            decision(chosen, instead_of, because)
        }
    }
}

pub fn notes(work: &Work, kernel: &Kernel, step: &Step, facts: &StepFacts, capabilities: &Capabilities) -> Vec<Note> {
    let mut notes = vec![(kernel.main, choice_of_kernel(step, capabilities))];
    if facts.operations.len() > 1 {
        let chosen = format!("one kernel for {} operations", facts.operations.len());
        notes.push((
            kernel.main,
            Decision::new(Topic::Fusion, chosen, "one for each", "their values can stay in registers"),
        ));
    }
    for buffer in step.stores.iter().map(|store| work.buffer(store.to.buffer)) {
        notes.extend(buffer.why.clone().map(|why| (buffer.node, why)));
    }
    if matches!(&step.core, KernelKind::Gemm(product) if product.conv.is_some()) {
        let because = "each tap then reads one run of channels";
        notes.push((kernel.main, Decision::new(Topic::Layout, "channels last in memory", "channels first", because)));
    }
    notes.extend(kernel.notes.iter().cloned());
    notes
}

/// The decision behind a step with these axes.
pub fn choice_of_int8_path(product: &Int8Product, axes: &[usize], capabilities: &Capabilities) -> Decision {
    let dtypes @ [a, b] = [product.a.dtype, product.b.dtype];
    let (path, because) = tiling::int8_path(capabilities, dtypes, [axes[1], axes[2]]);
    let others = Int8Path::ALL.iter().filter(|&&other| other != path && capabilities.has_int8_path(other));
    let others: Vec<_> = others.map(Int8Path::to_string).collect();
    let instead_of = if others.is_empty() { "instructions that the device lacks".into() } else { others.join(" or ") };
    let tiles = product.tile.map_or(String::new(), |tile| format!(", on {tile}"));
    Decision::new(Topic::Kernel, format!("multiply {a} by {b} with {path}{tiles}"), instead_of, because)
}
