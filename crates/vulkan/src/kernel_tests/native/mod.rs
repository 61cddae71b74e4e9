//! The PTX kernels. On Hopper each case runs beside its SPIR-V reference; anywhere, `ptxas` assembles it.

mod assembly;
mod attention;
mod gemm;
mod operations;

use std::any::Any;

use rayon::prelude::*;
use tefra_graph::DispatchIds;
use tefra_plan::{Backend, Buffer, Launch, Native, Plan, Program, SizeMode, Step, settings};

use crate::backend::Vulkan;
use crate::check::miniature::{SCALARS, miniature};
use crate::check::{contents, plan_of, reference, test_value};

/// A step in PTX, with what it runs on.
struct Case {
    name: String,
    step: Step,
    sizes: SizeMode,
    scalars: Vec<u64>,
}

/// The device, if it runs PTX.
fn hopper() -> Option<&'static Vulkan> {
    let device = super::device().filter(|device| device.report().native == Some(Native::Hopper));
    if device.is_none() {
        assert!(!settings::switch("TEFRA_REQUIRE_NATIVE", false).unwrap(), "a device that runs PTX is required");
        eprintln!("skipped: no device runs PTX");
    }
    (device? as &dyn Any).downcast_ref()
}

/// Checks every case, on all cores, and fails with all that is wrong.
fn check_all<T: Sync>(cases: &[T], check: impl Fn(&T) -> Result<(), String> + Sync) {
    let failures: Vec<_> = cases.par_iter().filter_map(|case| check(case).err()).collect();
    assert!(failures.is_empty(), "{} of {} cases failed:\n{}", failures.len(), cases.len(), failures.join("\n"));
}

/// A plan that runs some steps in turn, in which buffer `n` is binding `n`.
struct Job {
    plan: Plan,
    program: Program,
}

impl Job {
    fn new(device: &Vulkan, steps: Vec<Step>, sizes: SizeMode) -> Result<Self, String> {
        let plan = plan_of(steps, 16);
        Ok(Self { program: device.prepare_unchecked(&plan, sizes).map_err(|error| error.to_string())?, plan })
    }

    fn launch(&self, device: &dyn Backend, buffers: &[Buffer], scalars: &[u64]) {
        let (bindings, faults) = (Vec::from_iter(buffers.iter().map(|buffer| &**buffer)), device.fault_cell().unwrap());
        let (Self { plan, program }, ids) = (self, DispatchIds::reserve(self.plan.steps.len()));
        device
            .launch(&Launch { plan, program, bindings: &bindings, scalars, faults: &*faults, serial: 0, ids })
            .unwrap();
    }
}

impl Case {
    fn compare_with_reference(
        &self,
        device: &Vulkan,
        reference: Vec<Step>,
        value: impl Fn(u32, usize, f32) -> f32,
    ) -> Result<(), String> {
        let contents = contents(&[std::slice::from_ref(&self.step), &reference].concat(), &self.scalars, value);
        // With `--nocapture`, these name a case that never returns.
        eprintln!("started {}", self.name);
        let mismatch = device.run_and_compare((&self.step, self.sizes), reference, &contents, &self.scalars);
        eprintln!("finished {}", self.name);
        let failure = mismatch.unwrap_or_else(|error| Some(error.to_string()));
        failure.map_or(Ok(()), |failure| Err(format!("{}: {failure}", self.name)))
    }
}

#[test]
fn devices_open_and_close_while_another_loads_ptx() {
    let Some(device) = hopper() else { return };
    let (instance, index) = (crate::INSTANCE.as_ref().unwrap(), device.report().index.unwrap());
    let open = || Vulkan::open(instance, index, &Default::default(), Default::default(), Default::default()).unwrap();
    let loading = open();
    std::thread::scope(|scope| {
        scope.spawn(|| (0..4).for_each(|_| drop(open())));
        check_all(&gemm::cases(), |case| Job::new(&loading, vec![case.step.clone()], case.sizes).map(drop));
    });
}

#[test]
fn the_check_before_first_use_passes_every_kernel_and_sees_a_wrong_one() {
    let Some(device) = hopper() else { return };
    let cases: Vec<_> = gemm::cases().into_iter().chain(attention::cases()).collect();
    let plan = plan_of(cases.iter().map(|case| case.step.clone()).collect(), 0);
    device.check_kernels(&device.unchecked_kernels(&plan)).unwrap();
    assert_eq!(device.unchecked_kernels(&plan), []);

    for case in [&cases[0], &cases[cases.len() - 1]] {
        let small = miniature(&case.step);
        let mut other = reference(&small);
        match &mut other.kind {
            tefra_plan::KernelKind::Gemm(gemm) => gemm.b.offset.fixed = 8,
            tefra_plan::KernelKind::Attention(attention) => attention.causal ^= true,
            _ => unreachable!(),
        }
        let wrong = Case { name: case.name.clone(), step: small, sizes: SizeMode::RunTime, scalars: SCALARS.into() };
        let failure = wrong
            .compare_with_reference(device, vec![other], |buffer, _, noise| test_value(buffer, noise))
            .unwrap_err();
        assert!(failure.contains("where the plain kernel gives"), "{failure}");
    }
}
