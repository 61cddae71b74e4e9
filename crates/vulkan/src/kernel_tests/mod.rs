//! What the kernels promise beyond the tolerance of the public suite: exact results, and sums in a fixed order. Steps
//! are built by hand, so that every tile and thread layout is reached at small sizes.

mod arithmetic;
mod matrices;
mod native;
mod order;

use std::sync::{Arc, LazyLock};

use tefra_graph::{DType, DispatchIds, random};
use tefra_plan::{
    Access, Backend, BufferId, Instr, KernelKind, Kind, Launch, Offset, Plan, Reg, SizeMode, Step, Store, Strides, Ty,
    settings,
};

/// The first usable device, unless the tests must be skipped.
fn device() -> Option<&'static dyn Backend> {
    static DEVICE: LazyLock<Option<Box<dyn Backend>>> = LazyLock::new(|| {
        let index = crate::reports().iter().find(|report| report.unusable.is_none())?.index?;
        Some(crate::open(index, Arc::default(), Arc::default()).unwrap())
    });
    if DEVICE.is_none() {
        assert!(
            !settings::switch("TEFRA_REQUIRE_VULKAN", false).unwrap(),
            "Vulkan is required, and no device is usable"
        );
        eprintln!("skipped: no usable Vulkan device");
    }
    DEVICE.as_deref()
}

/// An access with a size and a stride for each axis.
fn access(buffer: usize, dtype: DType, axes: &[(usize, usize)]) -> Access {
    let axes = axes.iter().map(|&(size, stride)| Strides::strided(size, stride as isize)).collect();
    Access { buffer: BufferId(buffer as u32), dtype, offset: Offset::default(), axes }
}

fn step(kind: KernelKind, axes: &[usize], expr: Vec<(Ty, Kind)>, stores: Vec<(usize, Access)>) -> Step {
    let expr = expr.into_iter().map(|(ty, kind)| Instr { ty, kind }).collect();
    let stores = stores.into_iter().map(|(reg, to)| Store { value: Reg(reg as u32), to, per_row: false }).collect();
    Step { kind, axes: axes.to_vec(), expr, stores, level: 0, stable_sizes: None, parts: 1 }
}

/// Runs a step whose first buffers are the inputs, and whose stores each fill one of the next. Returns those.
fn run(device: &dyn Backend, step: &Step, sizes: SizeMode, inputs: &[Vec<u8>]) -> Vec<Vec<u8>> {
    let bytes = |store: &Store| store.to.axes.iter().map(Strides::count).product::<usize>() * store.to.dtype.size();
    let mut outputs: Vec<_> = step.stores.iter().map(|store| vec![0xa5; bytes(store)]).collect();
    let buffers: Vec<_> = inputs.iter().chain(&outputs).map(|bytes| device.upload(bytes).unwrap()).collect();
    let plan = Plan::sequential(vec![step.clone()], buffers.len(), |step| step.kernel_name().into());
    let (program, faults) = (device.prepare(&plan, sizes).unwrap(), device.fault_cell().unwrap());
    let bindings: Vec<_> = buffers.iter().map(|buffer| &**buffer).collect();
    let ids = DispatchIds::reserve(1);
    let launch =
        Launch { plan: &plan, program: &program, bindings: &bindings, scalars: &[0], faults: &*faults, serial: 0, ids };
    device.launch(&launch).unwrap();
    for (output, buffer) in outputs.iter_mut().zip(&bindings[inputs.len()..]) {
        device.download(*buffer, 0, output).unwrap();
    }
    outputs
}

/// Seeded numbers in `[-1, 1)`.
fn noise(seed: u64, count: usize) -> Vec<f32> {
    (0..count as u32).map(|position| 2.0 * random::uniform(random::bits(seed, position)) - 1.0).collect()
}

fn to_bytes(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

fn to_floats(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
}
