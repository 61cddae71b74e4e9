//! Running a tensor-core kernel beside the SIMT one, on synthetic operands, before its first use.
//!
//! A driver that lays out or loads cooperative matrices otherwise than a kernel expects gives wrong numbers and no error.
//! `VK_NVX_binary_import` has no specification, and a PTX epilogue relies on how this driver compiles GLSL. A driver that
//! has passed a check is remembered on disk.

pub mod miniature;
mod verdicts;

use std::slice::from_ref;

use half::{bf16, f16};
use tefra_graph::{DType, DispatchIds, random};
use tefra_plan::{
    Access, AttentionKernel, Backend, BackendError, DiskCache, Int8Path, Int8Tile, KernelKind, Launch, Plan, Program,
    ScoreTile, SizeMode, Step, Tile,
};

use self::miniature::{SCALARS, miniature};
use self::verdicts::TensorCores;
pub use self::verdicts::Verdicts;
use crate::Result;
use crate::backend::Vulkan;

/// The tile that tensor cores are checked against.
const SIMT_TILE: Tile = Tile::simt([32, 32, 8], [2, 4], 1);

/// Buffers 0 and 1 are a GEMM's operands. These two are for attention, and any from the third on hold noise.
const ROW_MAXES: u32 = 2;
const ROW_SUMS: u32 = 3;
const FIRST_FREE: u32 = 4;

/// The same step on the kernel that uses no tensor cores.
pub fn reference(step: &Step) -> Step {
    let mut reference = step.clone();
    match &mut reference.kind {
        KernelKind::Gemm(gemm) => gemm.tile = Some(SIMT_TILE),
        KernelKind::Attention(attention) => attention.kernel = AttentionKernel::Tiles(ScoreTile { m: 16, n: 32 }),
        KernelKind::Int8Gemm(gemm) => (gemm.path, gemm.tile) = (Int8Path::Plain, Some(Int8Tile::words(128, [4, 4]))),
        _ => {}
    }
    reference
}

/// An element of a buffer, given a number in `[-1, 1)`. GEMM operands have few significant bits, so that their sums are
/// exact in any order. Row maxes and sums keep weights below 1, which the reference treats specially, and well within
/// the range of `f16`.
pub fn test_value(buffer: u32, noise: f32) -> f32 {
    match buffer {
        0 | 1 => (8.0 * noise).floor() / 16.0 + 1.0 / 32.0,
        ROW_MAXES => 3.0 + noise,
        ROW_SUMS => 8.0 + noise,
        _ => noise,
    }
}

fn encode(dtype: DType, value: f32) -> impl Iterator<Item = u8> {
    let bits: u32 = match dtype {
        DType::Bool => (value > -0.5).into(),
        DType::I8 | DType::U8 => ((256.0 * value) as i32).cast_unsigned(),
        DType::I32 => value.to_bits().wrapping_mul(0x9e37_79b9) | 1,
        DType::BF16 => bf16::from_f32(value).to_bits().into(),
        DType::F16 => f16::from_f32(value).to_bits().into(),
        _ => value.to_bits(),
    };
    bits.to_le_bytes().into_iter().take(dtype.size())
}

fn decode(dtype: DType, bytes: &[u8]) -> f64 {
    match (dtype, bytes) {
        (DType::BF16, &[low, high]) => bf16::from_le_bytes([low, high]).into(),
        (DType::F16, &[low, high]) => f16::from_le_bytes([low, high]).into(),
        (DType::F32, &[a, b, c, d]) => f32::from_le_bytes([a, b, c, d]).into(),
        _ => bytes.iter().fold(0.0, |number, &byte| 256.0 * number + f64::from(byte)),
    }
}

/// A number in `[-1, 1)`.
fn noise(seed: u32, index: usize) -> f32 {
    2.0 * random::uniform(random::bits(seed.into(), index as u32)) - 1.0
}

/// Every buffer that some steps touch, with a margin. `value` takes a buffer, an index and a number in `[-1, 1)`.
pub fn contents(steps: &[Step], scalars: &[u64], value: impl Fn(u32, usize, f32) -> f32) -> Vec<Vec<u8>> {
    let touched = |step| Step::reads(step).chain(step.stores.iter().map(|store| &store.to));
    let accesses: Vec<&Access> = steps.iter().flat_map(touched).collect();
    let filled = |buffer: u32| {
        let Some(access) = accesses.iter().find(|access| access.buffer.0 == buffer) else { return Vec::new() };
        let last = access.offset.resolve(scalars) + access.extent().1;
        let element = |index| encode(access.dtype, value(buffer, index, noise(buffer, index)));
        (0..last as usize + 64).flat_map(element).collect()
    };
    (0..=accesses.iter().map(|access| access.buffer.0).max().unwrap_or(0)).map(filled).collect()
}

/// The first element of a step's result that is not as its reference's, with both values. A GEMM's must be equal.
/// Attention's may be as far off as rounding its weights and itself to `bf16` explains.
fn first_mismatch(step: &Step, dtype: DType, got: &[u8], wanted: &[u8]) -> Option<(usize, f64, f64)> {
    const NEIGHBOURS: usize = 12;
    if got == wanted {
        return None;
    }
    let [got, wanted] = [got, wanted].map(|all| Vec::from_iter(all.chunks(dtype.size()).map(|one| decode(dtype, one))));
    let tolerance = if matches!(step.kind, KernelKind::Attention(_)) { 1.0 / 64.0 } else { 0.0 };
    // Below its least normal number, `f16` has a fixed spacing.
    let least = if step.stores[0].to.dtype == DType::F16 { 1e-4 } else { 1e-28 };
    let agrees = |at: usize| {
        let near = wanted[at.saturating_sub(NEIGHBOURS)..wanted.len().min(at + NEIGHBOURS)].iter();
        let size = || near.map(|value| value.abs()).filter(|&size| size < f32::MAX.into()).fold(least, f64::max);
        got[at] == wanted[at]
            || got[at].is_nan() && wanted[at].is_nan()
            || (got[at] - wanted[at]).abs() <= tolerance * size()
    };
    (0..got.len()).find(|&at| !agrees(at)).map(|at| (at, got[at], wanted[at]))
}

/// Steps that run in turn, in which buffer `n` is binding `n`.
pub fn plan_of(steps: Vec<Step>, bindings: usize) -> Plan {
    Plan::sequential(steps, bindings, |step| format!("check of {}", step.kernel_name()))
}

impl Vulkan {
    /// Runs a plan on its own copy of the contents, and reads back the whole of each buffer that these steps store to.
    fn run_on(
        &self,
        (plan, program): (&Plan, &Program),
        contents: &[Vec<u8>],
        scalars: &[u64],
        steps: &[Step],
    ) -> Result<Vec<Vec<u8>>> {
        let buffers = contents.iter().map(|bytes| self.upload(bytes)).collect::<Result<Vec<_>>>()?;
        let bindings = &Vec::from_iter(buffers.iter().map(|buffer| &**buffer));
        let (faults, ids) = (&*self.fault_cell()?, DispatchIds::reserve(plan.steps.len()));
        self.call(|| self.submit(&Launch { plan, program, bindings, scalars, faults, serial: 0, ids }, &[], false))?;
        let read = |buffer: usize| {
            let mut bytes = vec![0; contents[buffer].len()];
            self.download(bindings[buffer], 0, &mut bytes).map(|()| bytes)
        };
        steps.iter().flat_map(|step| &step.stores).map(|store| read(store.to.buffer.0 as usize)).collect()
    }

    /// Runs a step, and then the steps that stand for it, each on its own copy of the contents. Says where in the whole
    /// of the buffers that it stores to they first differ.
    pub fn run_and_compare(
        &self,
        (step, sizes): (&Step, SizeMode),
        reference: Vec<Step>,
        contents: &[Vec<u8>],
        scalars: &[u64],
    ) -> Result<Option<String>> {
        let run = |steps: Vec<Step>, sizes: SizeMode| {
            let plan = &plan_of(steps, contents.len());
            self.run_on((plan, &self.prepare_unchecked(plan, sizes)?), contents, scalars, from_ref(step))
        };
        let (got, wanted) = (run(vec![step.clone()], sizes)?, run(reference, SizeMode::RunTime)?);
        Ok(step.stores.iter().enumerate().find_map(|(result, store)| {
            let (at, got, wanted) = first_mismatch(step, store.to.dtype, &got[result], &wanted[result])?;
            Some(format!("element {at} of result {result} is {got}, where the plain kernel gives {wanted}"))
        }))
    }

    /// It covers the kernel's source, so that a kernel which has changed is checked anew.
    fn key_of_check(&self, small: &Step) -> u128 {
        let physical = &self.device.physical;
        let kernel =
            tefra_kernels::kernels(from_ref(small), &physical.limits(*self.subgroup_width.lock()), SizeMode::RunTime);
        DiskCache::key(&format!("{} {:?} {kernel:?}", env!("CARGO_PKG_VERSION"), physical.driver_identity()))
    }

    /// The miniatures of those of a plan's kernels on tensor cores that this driver has not passed yet.
    pub fn unchecked_kernels(&self, plan: &Plan) -> Vec<Step> {
        let mut unchecked = Vec::new();
        for small in
            plan.steps.iter().flat_map(Step::body).filter(|step| TensorCores::of(step).is_some()).map(miniature)
        {
            if self.verdicts.lock().passed.contains(&small) || unchecked.contains(&small) {
                continue;
            }
            match self.pipelines.disk.load(self.key_of_check(&small)) {
                Some(_) => self.verdicts.lock().passed.extend([small]),
                None => unchecked.push(small),
            }
        }
        unchecked
    }

    /// Runs each miniature beside its reference. The first that differs, or that the driver cannot build, is the error.
    pub fn check_kernels(&self, miniatures: &[Step]) -> Result<()> {
        // This builds all of them at once, and keeps them meanwhile. A failure is met again below.
        let pairs = miniatures.iter().flat_map(|small| [small.clone(), reference(small)]).collect();
        let _built = self.prepare_unchecked(&plan_of(pairs, 0), SizeMode::RunTime);
        for small in miniatures {
            let contents = contents(from_ref(small), &SCALARS, |buffer, _, noise| test_value(buffer, noise));
            match self.run_and_compare((small, SizeMode::RunTime), vec![reference(small)], &contents, &SCALARS) {
                Ok(None) => {}
                Ok(Some(cause)) | Err(BackendError::Driver(cause)) => return Err(self.distrust(small, &cause)),
                Err(error) => return Err(error),
            }
            self.pipelines.disk.store(self.key_of_check(small), b"passed");
            self.verdicts.lock().passed.insert(small.clone());
        }
        Ok(())
    }

    /// Stops using the tensor cores that a step failed on. Under validation it is only an error, so that no test of a kernel
    /// passes on the one that replaces it.
    fn distrust(&self, step: &Step, cause: &str) -> BackendError {
        let (cores, device) =
            (TensorCores::of(step).expect("only such steps are checked"), self.device.physical.name());
        let failure = format!("{} on {cores} failed its check on {device}: {cause}", step.kernel_name());
        if !self.device.validated {
            let mut verdicts = self.verdicts.lock();
            verdicts.failed.push((cores, failure.clone()));
            self.counters.failed_checks.add(1);
        }
        BackendError::Driver(failure)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn synthetic_floats_are_read_back_as_they_were_meant() {
        for dtype in [DType::F32, DType::BF16, DType::F16] {
            assert_eq!(decode(dtype, &encode(dtype, -0.375).collect::<Vec<_>>()), -0.375, "{dtype}");
        }
    }
}
