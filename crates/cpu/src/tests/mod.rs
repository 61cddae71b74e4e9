//! Single steps against plain references. Each runs with every instruction set and two thread counts, which must all
//! give the same bits.

mod expr;
mod gemm;
mod launch;
mod primitives;

use std::sync::Arc;

use bytemuck::Pod;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use tefra_graph::{DType, DispatchIds, Slot, random};
use tefra_plan::{
    Access, AxisStrides, Backend, BackendError, BufferId, Dim, Fault, Instr, KernelKind, Kind, Launch, Offset, Plan,
    Reg, SizeMode, Step, Store, Strides, Ty,
};

use crate::backend::Cpu;
use crate::isa::Isa;

/// A fixed seed, so that a failure repeats.
fn config(cases: u32) -> ProptestConfig {
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..ProptestConfig::default() }
}

fn pair<T: Clone + std::fmt::Debug + 'static>(choices: &'static [T]) -> impl Strategy<Value = [T; 2]> {
    [select(choices), select(choices)]
}

const FLOATS: &[DType] = &[DType::F32, DType::F32, DType::F16, DType::BF16];

/// Seeded numbers in `[-1, 1)`.
fn noise(seed: u64, count: usize) -> Vec<f32> {
    (0..count as u32).map(|position| 2.0 * random::uniform(random::bits(seed, position)) - 1.0).collect()
}

/// Seeded whole numbers below a limit.
fn integers(seed: u64, count: usize, limit: usize) -> impl Iterator<Item = usize> {
    (0..count as u32).map(move |position| random::bits(seed, position) as usize % limit)
}

fn strides_of(dims: &[(usize, isize)]) -> Strides {
    dims.iter().map(|&(size, stride)| Dim { size, stride }).collect()
}

/// Row-major strides for these sizes.
fn dense(sizes: &[usize]) -> AxisStrides {
    Access::contiguous(0, DType::F32, sizes).axes
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| if value.is_nan() { u32::MAX } else { value.to_bits() }).collect()
}

#[track_caller]
fn assert_same(got: &[f32], expected: &[f32], case: impl std::fmt::Debug) {
    assert_eq!(got.len(), expected.len());
    if let Some(at) = bits(got).iter().zip(bits(expected)).position(|(&got, expected)| got != expected) {
        panic!("element {at} is {}, not {}, in {case:?}", got[at], expected[at]);
    }
}

/// One step and its memory.
struct Case {
    step: Step,
    memory: Vec<Vec<u8>>,
    scalars: Vec<u64>,
}

#[derive(PartialEq)]
struct Outcome {
    memory: Vec<Vec<u8>>,
    fault: Option<Fault>,
}

impl Outcome {
    fn get<T: Pod>(&self, access: &Access) -> Vec<T> {
        bytemuck::pod_collect_to_vec(&self.memory[access.buffer.0 as usize])
    }
}

impl Case {
    fn new(axes: &[usize]) -> Self {
        let step = Step {
            kind: KernelKind::Elementwise,
            axes: axes.into(),
            expr: Vec::new(),
            stores: Vec::new(),
            level: 0,
            stable_sizes: None,
            parts: 1,
        };
        Self { step, memory: Vec::new(), scalars: Vec::new() }
    }

    /// A new buffer, seen through strides whose least offset is its first element.
    fn buffer<T: Pod>(&mut self, dtype: DType, values: &[T], axes: AxisStrides) -> Access {
        self.memory.push(bytemuck::cast_slice(values).to_vec());
        let offset =
            Offset { fixed: -axes.iter().map(|strides| strides.extent().0).sum::<isize>(), ..Offset::default() };
        Access { buffer: BufferId(self.memory.len() as u32 - 1), dtype, offset, axes }
    }

    /// A buffer of floats that the dtype holds exactly.
    fn floats(&mut self, dtype: DType, values: &[f32], axes: AxisStrides) -> Access {
        match dtype {
            DType::F16 => self.buffer(dtype, &Vec::from_iter(values.iter().map(|&x| half::f16::from_f32(x))), axes),
            DType::BF16 => self.buffer(dtype, &Vec::from_iter(values.iter().map(|&x| half::bf16::from_f32(x))), axes),
            _ => self.buffer(dtype, values, axes),
        }
    }

    fn push(&mut self, ty: Ty, kind: Kind) -> Reg {
        self.step.expr.push(Instr { ty, kind });
        Reg(self.step.expr.len() as u32 - 1)
    }

    fn load<T: Pod>(&mut self, dtype: DType, values: &[T], axes: AxisStrides) -> Reg {
        let access = self.buffer(dtype, values, axes);
        self.push(dtype.into(), Kind::Load(access))
    }

    fn slot(&mut self, bits: u64) -> Slot {
        self.scalars.push(bits);
        Slot(self.scalars.len() as u32 - 1)
    }

    fn store_at(&mut self, value: Reg, dtype: DType, axes: AxisStrides, per_row: bool) -> Access {
        let bytes = axes.iter().map(Strides::count).product::<usize>() * dtype.size();
        let to = self.buffer(dtype, &vec![0xabu8; bytes], axes);
        self.step.stores.push(Store { value, to: to.clone(), per_row });
        to
    }

    fn store(&mut self, value: Reg, dtype: DType) -> Access {
        self.store_at(value, dtype, dense(&self.step.axes), false)
    }

    /// The outputs of a kernel.
    fn run_kernel<T: Pod>(mut self, kind: KernelKind, dtype: DType) -> Vec<T> {
        self.step.kind = kind;
        let value = self.push(dtype.into(), Kind::KernelOutput);
        let out = self.store(value, dtype);
        self.run().get(&out)
    }

    fn plan(&self) -> Plan {
        Plan::sequential(vec![self.step.clone()], self.memory.len(), |_| "step".into())
    }

    fn launch(&self, cpu: &Cpu, plan: &Plan) -> Result<Outcome, BackendError> {
        let buffers = self.memory.iter().map(|bytes| cpu.upload(bytes)).collect::<Result<Vec<_>, _>>()?;
        let bindings: Vec<_> = buffers.iter().map(|buffer| &**buffer).collect();
        let (program, faults) = (&cpu.prepare(plan, SizeMode::RunTime)?, &*cpu.fault_cell()?);
        let ids = DispatchIds::reserve(plan.steps.len());
        cpu.launch(&Launch { plan, program, bindings: &bindings, scalars: &self.scalars, faults, serial: 5, ids })?;
        let mut memory = self.memory.clone();
        bindings.iter().zip(&mut memory).try_for_each(|(buffer, bytes)| cpu.download(*buffer, 0, bytes))?;
        Ok(Outcome { memory, fault: faults.peek() })
    }

    fn run(&self) -> Outcome {
        let plan = self.plan();
        let on = |isa, threads| self.launch(&cpu(isa, threads), &plan).unwrap();
        let first = on(Isa::best(), 1);
        for isa in Isa::available() {
            assert!(on(isa, 3) == first, "{} on three threads gives other bits for {:?}", isa.name(), self.step);
        }
        first
    }
}

fn cpu(isa: Isa, threads: usize) -> Cpu {
    Cpu::new(isa, threads, Arc::default(), Arc::default()).unwrap()
}
