//! A PTX kernel beside its SPIR-V reference, on synthetic operands.
//!
//! `VK_NVX_binary_import` has no specification, and an epilogue relies on how this driver compiles GLSL. So each kind
//! of kernel is checked before its first use. A driver that has passed once is remembered on disk.

use half::{bf16, f16};
use tefra_graph::{DType, DispatchIds, random};
use tefra_plan::{
    Access, AttentionKernel, Backend, BackendError, DiskCache, GpuLimits, Implementation, KernelKind, Launch, Plan,
    Program, ScoreTile, Sizes, Step,
};

use super::miniature::{SCALARS, miniature};
use crate::Result;
use crate::backend::Vulkan;
use crate::matrix_check::SIMT_TILE;

/// Buffers 0 and 1 are a GEMM's operands. These two are for attention, and any from the third on hold noise.
pub const ROW_MAXES: u32 = 2;
pub const ROW_SUMS: u32 = 3;
pub const FIRST_FREE: u32 = 4;

/// The same step on the kernel that uses no tensor cores.
pub fn reference(step: &Step) -> Step {
    let mut reference = step.clone();
    match &mut reference.kind {
        KernelKind::Gemm(gemm) => gemm.tile = Some(SIMT_TILE),
        KernelKind::Attention(attention) => attention.kernel = AttentionKernel::Tiles(ScoreTile { m: 16, n: 32 }),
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

/// Every buffer that some steps touch, with a margin. `value` takes a buffer, an index and a number in `[-1, 1)`.
pub fn contents(steps: &[Step], scalars: &[u64], value: impl Fn(u32, usize, f32) -> f32) -> Vec<Vec<u8>> {
    let touched = |step| Step::reads(step).chain(step.stores.iter().map(|store| &store.to));
    let accesses: Vec<&Access> = steps.iter().flat_map(touched).collect();
    let filled = |buffer: u32| {
        let Some(access) = accesses.iter().find(|access| access.buffer.0 == buffer) else { return Vec::new() };
        let last = access.offset.resolve(scalars) + access.extent().1;
        let noise = |index: usize| 2.0 * random::uniform(random::bits(buffer.into(), index as u32)) - 1.0;
        (0..last as usize + 64).flat_map(|index| encode(access.dtype, value(buffer, index, noise(index)))).collect()
    };
    (0..=accesses.iter().map(|access| access.buffer.0).max().unwrap_or(0)).map(filled).collect()
}

/// The first element of a step's result that is not as its reference's. A GEMM's must be equal. Attention's may be as
/// far off as rounding its weights and itself to `bf16` explains.
fn first_mismatch(step: &Step, got: &[f64], wanted: &[f64]) -> Option<usize> {
    const NEIGHBOURS: usize = 12;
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
    (0..got.len()).find(|&at| !agrees(at))
}

/// Steps that run in turn, in which buffer `n` is binding `n`.
pub fn plan_of(steps: Vec<Step>, bindings: usize) -> Plan {
    Plan::sequential(steps, bindings, |step| format!("check of {}", step.kernel_name()))
}

impl Vulkan {
    /// As [`Backend::prepare`], with no check.
    pub fn prepare_unchecked(&self, plan: &Plan, sizes: Sizes) -> Result<Program> {
        let head_dim = *self.subgroup_width.lock();
        self.link(plan, tefra_kernels::kernels(&plan.steps, &self.device.physical.limits(head_dim), sizes)?, head_dim)
    }

    /// Runs a step, and then the steps that stand for it, each on its own copy of the contents. Says where in the whole
    /// of the buffers that it stores to they first differ.
    pub fn run_and_compare(
        &self,
        (step, sizes): (&Step, Sizes),
        reference: Vec<Step>,
        contents: &[Vec<u8>],
        scalars: &[u64],
    ) -> Result<Option<String>> {
        let run = |steps: Vec<Step>, sizes: Sizes| {
            let plan = &plan_of(steps, contents.len());
            let (program, faults) = (&self.prepare_unchecked(plan, sizes)?, self.fault_cell()?);
            let buffers = contents.iter().map(|bytes| self.upload(bytes)).collect::<Result<Vec<_>>>()?;
            let (bindings, ids) =
                (&Vec::from_iter(buffers.iter().map(|buffer| &**buffer)), DispatchIds::reserve(plan.steps.len()));
            let launch = Launch { plan, program, bindings, scalars, faults: &*faults, serial: 0, ids };
            self.call(|| self.submit_as(&launch, &[], false))?;
            let stored = |to: &Access| {
                let mut bytes = contents[to.buffer.0 as usize].clone();
                self.download(bindings[to.buffer.0 as usize], 0, &mut bytes)?;
                Ok(bytes.chunks(to.dtype.size()).map(|element| decode(to.dtype, element)).collect())
            };
            step.stores.iter().map(|store| stored(&store.to)).collect::<Result<Vec<Vec<_>>>>()
        };
        let (got, wanted) = (run(vec![step.clone()], sizes)?, run(reference, Sizes::RunTime)?);
        Ok(got.iter().zip(&wanted).enumerate().find_map(|(result, (got, wanted))| {
            let at = first_mismatch(step, got, wanted)?;
            Some(format!("element {at} of result {result} is {}, where SPIR-V gives {}", got[at], wanted[at]))
        }))
    }

    fn key_of_check(&self, small: &Step) -> u128 {
        DiskCache::key(&format!("{} {:?} {small:?}", env!("CARGO_PKG_VERSION"), self.device.physical.driver_identity()))
    }

    /// The miniatures of those PTX kernels in a plan that this driver has not passed yet.
    pub fn unchecked_kernels(&self, plan: &Plan, limits: &GpuLimits) -> Vec<Step> {
        let in_ptx = plan.steps.iter().filter(|step| step.kind.implementation(Some(limits)) == Implementation::Hopper);
        let (mut unchecked, mut sound) = (Vec::new(), self.sound_kernels.lock());
        for small in in_ptx.map(miniature) {
            if sound.contains(&small) || unchecked.contains(&small) {
                continue;
            }
            match self.pipelines.disk.load(self.key_of_check(&small)) {
                Some(_) => sound.extend([small]),
                None => unchecked.push(small),
            }
        }
        unchecked
    }

    /// Runs each miniature beside its reference.
    pub fn check_kernels(&self, miniatures: &[Step]) -> Result<()> {
        // This builds all of them at once, and keeps them meanwhile.
        let pairs = miniatures.iter().flat_map(|small| [small.clone(), reference(small)]).collect();
        let _built = self.prepare_unchecked(&plan_of(pairs, 0), Sizes::RunTime)?;
        for small in miniatures {
            let contents =
                contents(std::slice::from_ref(small), &SCALARS, |buffer, _, noise| test_value(buffer, noise));
            if let Some(mismatch) =
                self.run_and_compare((small, Sizes::RunTime), vec![reference(small)], &contents, &SCALARS)?
            {
                return Err(BackendError::Driver(format!(
                    "the PTX kernel for {} failed its check on {}: {mismatch}\nthis is a bug in Tefra or in the driver; \
                     TEFRA_NATIVE=0 runs without PTX kernels",
                    small.kernel_name(),
                    self.device.physical.name(),
                )));
            }
            self.pipelines.disk.store(self.key_of_check(small), b"passed");
            self.sound_kernels.lock().insert(small.clone());
        }
        Ok(())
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
