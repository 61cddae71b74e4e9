//! From GLSL to SPIR-V.

use glslang::error::GlslangError;
use glslang::{Compiler, CompilerOptions, ShaderInput, ShaderSource, ShaderStage, SpirvVersion, Target, VulkanVersion};
use rustc_hash::FxHashSet;
use spirv::{Decoration, GlslStd450Op, Op};
use tefra_kernels::Origin;
use tefra_plan::{BackendError, Counters, DiskCache};
use xxhash_rust::xxh3::xxh3_128;

use crate::Result;

pub const DECORATE: u32 = Op::Decorate as u32;

/// What else decides the SPIR-V of a source. A release of Tefra may bring another compiler.
const TOOLCHAIN: &str = concat!("SPIR-V 1.5 with precise fma from tefra ", env!("CARGO_PKG_VERSION"));

/// The SPIR-V of a kernel, from the disk if it is there.
pub fn get_or_compile(kernel: &str, source: &str, disk: &DiskCache, counters: &Counters) -> Result<Vec<u32>> {
    let key = xxh3_128([TOOLCHAIN, source].concat().as_bytes());
    if let Some(bytes) = disk.load(key) {
        return Ok(bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect());
    }
    let words = translate(kernel, source)?;
    counters.shaders_compiled.add(1);
    disk.store(key, &words.iter().copied().flat_map(u32::to_le_bytes).collect::<Vec<_>>());
    Ok(words)
}

/// The SPIR-V of a kernel, without the cache.
pub fn translate(kernel: &str, source: &str) -> Result<Vec<u32>> {
    let origin = Origin::of(source);
    let words = compile(source).map_err(|log| {
        let message = format!("the kernel `{kernel}` does not compile:\n{}", with_lines(&log, source, origin.as_ref()));
        if origin.is_some() { BackendError::Invalid(message) } else { BackendError::Driver(message) }
    })?;
    Ok(with_precise_arithmetic(words, origin.is_some()))
}

fn compile(source: &str) -> Result<Vec<u32>, String> {
    if source.contains('\0') {
        return Err("its source holds a NUL character".into());
    }
    let compiler = Compiler::acquire().ok_or("the GLSL compiler could not start")?;
    let target = match tefra_kernels::needs_spirv_1_6(source) {
        true => Target::Vulkan { version: VulkanVersion::Vulkan1_3, spirv_version: SpirvVersion::SPIRV1_6 },
        false => Target::Vulkan { version: VulkanVersion::Vulkan1_2, spirv_version: SpirvVersion::SPIRV1_5 },
    };
    let options = CompilerOptions { target, ..CompilerOptions::default() };
    let source = ShaderSource::from(source);
    ShaderInput::new::<(&str, Option<&str>)>(&source, ShaderStage::Compute, &options, None, None)
        .and_then(|input| compiler.create_shader(input)?.compile())
        .map_err(|error| match error {
            GlslangError::PreprocessError(log) | GlslangError::ParseError(log) | GlslangError::LinkError(log) => {
                log.log
            }
            other => other.to_string(),
        })
}

/// The word offset, the opcode and the operands of each instruction.
pub fn instructions(words: &[u32]) -> impl Iterator<Item = (usize, u32, &[u32])> {
    const HEADER_WORDS: usize = 5;
    let mut next = HEADER_WORDS;
    std::iter::from_fn(move || {
        let (at, first) = (next, *words.get(next)?);
        next += (first >> 16).max(1) as usize;
        Some((at, first & 0xffff, words.get(at + 1..next)?))
    })
}

fn is_float_arithmetic(op: Op) -> bool {
    use Op::*;
    matches!(op, FAdd | FSub | FMul | FDiv | FRem | FMod | Dot | OuterProduct)
        || matches!(
            op,
            VectorTimesScalar | MatrixTimesScalar | VectorTimesMatrix | MatrixTimesVector | MatrixTimesMatrix
        )
}

/// Marks every `fma` as `NoContraction`. The compiler leaves that out even under `precise`, and a driver may then split
/// one and regroup its halves with their neighbours, differently in each kernel. In a custom kernel it marks all float
/// arithmetic, as `precise` would, so that timers cannot change a result.
fn with_precise_arithmetic(mut words: Vec<u32>, is_custom: bool) -> Vec<u32> {
    const FMA: u32 = GlslStd450Op::Fma as u32;
    const NO_CONTRACTION: u32 = Decoration::NoContraction as u32;
    let (mut marked, mut start, mut decorations) = (FxHashSet::default(), None, Vec::new());
    for (at, opcode, operands) in instructions(&words) {
        let result_id = match (Op::from_u32(opcode), operands) {
            (Some(Op::Decorate), [target, decoration, ..]) => {
                start.get_or_insert(at);
                marked.extend((*decoration == NO_CONTRACTION).then_some(*target));
                continue;
            }
            (Some(Op::ExtInst), [_, result, _, FMA, ..]) => result,
            (Some(op), [_, result, ..]) if is_custom && is_float_arithmetic(op) => result,
            _ => continue,
        };
        if !marked.contains(result_id) {
            decorations.extend([3 << 16 | DECORATE, *result_id, NO_CONTRACTION]);
        }
    }
    // A shader that reads or writes anything has decorations.
    if let Some(start) = start {
        words.splice(start..start, decorations);
    }
    words
}

/// The compiler's log, with the source line of each error.
fn with_lines(log: &str, source: &str, origin: Option<&Origin<'_>>) -> String {
    let annotate = |message: &str| {
        if let Some((origin, rest)) = origin.zip(message.strip_prefix("ERROR: 1:")) {
            let number: usize = rest.split(':').next()?.parse().ok()?;
            return Some(format!("{}:{rest}\n{number:>6} | {}", origin.file, origin.line(number).unwrap_or_default()));
        }
        if let Some((origin, rest)) = origin.zip(message.strip_prefix("ERROR: 2:")) {
            let cause = rest.split_once(':')?.1.trim().replace("written_main", "main");
            return Some(format!(
                "{}: after the code, which must define `void main()` and close its braces: {cause}",
                origin.file
            ));
        }
        let number: usize = message.strip_prefix("ERROR: 0:")?.split(':').next()?.parse().ok()?;
        Some(format!("{message}\n{number:>6} | {}", source.lines().nth(number.checked_sub(1)?)?))
    };
    let messages = log.trim().lines().filter(|message| !message.ends_with("compilation terminated "));
    let messages = messages.map(|message| annotate(message).unwrap_or_else(|| message.into()));
    messages.collect::<Vec<_>>().join("\n")
}
