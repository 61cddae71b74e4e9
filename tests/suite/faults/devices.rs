//! What a script sees when a back end fails. `crates/vulkan` holds the driver's failures against the same contract.

use std::sync::{Arc, Mutex};

use tefra::ErrorKind;
use tefra::prelude::*;
use tefra_plan::{
    Backend, BackendError, Buffer, Capabilities, DeviceReport, FaultCell, Launch, Memory, Plan, Program, SizeMode,
};

/// When the back end fails, and how.
#[derive(Default)]
pub struct Script {
    /// The calls that succeed first.
    pub after: usize,
    /// How often that call fails; a lost device fails in every call.
    pub times: usize,
    pub error: Option<BackendError>,
    /// A panic in place of the next launch's result.
    pub panics: bool,
    pub failing: Option<&'static str>,
    pub releases: usize,
}

struct Flaky(Box<dyn Backend>, Arc<Mutex<Script>>);

/// The CPU back end, behind a script.
pub fn flaky_device() -> (Device, Arc<Mutex<Script>>) {
    let script = Arc::<Mutex<Script>>::default();
    let device = tefra_runtime::Device::with_backend(|profiler, counters| {
        Ok(Box::new(Flaky(tefra_cpu::open(profiler, counters)?, script.clone())))
    });
    (tefra_tensor::internal::wrap_device(device.unwrap()), script)
}

impl Flaky {
    fn call(&self, name: &'static str) -> Result<&dyn Backend, BackendError> {
        let script = &mut *self.1.lock().unwrap();
        let Some(error) = script.error.clone().filter(|_| script.times > 0) else { return Ok(&*self.0) };
        if script.after > 0 {
            script.after -= 1;
        } else if *script.failing.get_or_insert(name) == name || matches!(error, BackendError::Lost(_)) {
            script.times -= 1;
            return Err(error);
        }
        Ok(&*self.0)
    }
}

impl Backend for Flaky {
    fn report(&self) -> DeviceReport {
        self.0.report()
    }

    fn capabilities(&self) -> Capabilities {
        self.0.capabilities()
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer, BackendError> {
        self.call("allocate")?.allocate(bytes)
    }

    fn upload(&self, bytes: &[u8]) -> Result<Buffer, BackendError> {
        self.call("upload")?.upload(bytes)
    }

    fn download(&self, memory: &dyn Memory, offset: usize, into: &mut [u8]) -> Result<(), BackendError> {
        self.call("download")?.download(memory, offset, into)
    }

    fn is_ready(&self, memory: &dyn Memory) -> Result<bool, BackendError> {
        self.call("is_ready")?.is_ready(memory)
    }

    fn fault_cell(&self) -> Result<Box<dyn FaultCell>, BackendError> {
        self.call("fault_cell")?.fault_cell()
    }

    fn prepare(&self, plan: &Plan, sizes: SizeMode) -> Result<Program, BackendError> {
        self.call("prepare")?.prepare(plan, sizes)
    }

    fn launch(&self, launch: &Launch<'_>) -> Result<(), BackendError> {
        self.call("launch")?.launch(launch)?;
        let panics = std::mem::take(&mut self.1.lock().unwrap().panics);
        assert!(!panics, "a bug in a back end");
        Ok(())
    }

    fn synchronize(&self) -> Result<(), BackendError> {
        self.call("synchronize")?.synchronize()
    }

    fn release_memory(&self) {
        self.1.lock().unwrap().releases += 1;
        self.0.release_memory();
    }

    fn clock_advances(&self) -> bool {
        self.0.clock_advances()
    }
}

/// Four steps that each halve a weight's distance from 16, then a read. `failed` is told of each error, and says whether
/// to try that step again.
fn train(device: &Device, arm: impl FnOnce(), mut failed: impl FnMut(tefra::Error) -> bool) -> Option<Vec<f32>> {
    let mut weight = nn::Param::from_tensor(&Tensor::from_slice(&[0.0_f32, 32.0], 2, device));
    let mut optimizer = optim::Sgd::new(0.25);
    // Planning starts anew only on a new device, and the first launch gives a later loss something to name.
    (weight.value() * 1.0).to_vec::<f32>().unwrap();
    arm();
    for _ in 0..4 {
        let mut step = || {
            let loss = (weight.value() - Tensor::from_slice(&[16.0_f32], 1, device)).square().sum(..);
            optimizer.step(&mut weight, loss.backward())
        };
        while let Err(error) = step() {
            failed(error).then_some(())?;
        }
    }
    loop {
        match device.synchronize().and_then(|()| weight.value().is_ready()).and_then(|_| weight.value().to_vec()) {
            Ok(weights) => return Some(weights),
            Err(error) => failed(error).then_some(())?,
        }
    }
}

/// Makes each call of a short training fail in turn, and returns the errors that the script saw.
fn sweep(error: BackendError, times: usize) -> Vec<tefra::Error> {
    let (mut seen, is_lost) = (Vec::new(), matches!(error, BackendError::Lost(_)));
    for after in 0.. {
        let (device, script) = flaky_device();
        let arm = || *script.lock().unwrap() = Script { after, times, error: Some(error.clone()), ..Script::default() };
        let weights = train(&device, arm, |error| {
            seen.push(error);
            !is_lost
        });
        let Script { failing, releases, .. } = std::mem::take(&mut *script.lock().unwrap());
        let Some(call) = failing else {
            assert!(after > 12, "the training made only {after} calls");
            break;
        };
        assert_eq!(weights, (!is_lost).then(|| vec![15.0, 17.0]), "call {after}, {call}");
        assert_eq!(releases > 0, matches!(error, BackendError::OutOfMemory { .. }), "call {after}, {call}");
        drop(tefra::flush());
        assert_eq!(device.counters().live_bytes, 0, "call {after}, {call}");
    }
    seen
}

#[track_caller]
fn assert_all_name_this_file(errors: &[tefra::Error], kind: ErrorKind) {
    assert!(errors.len() > 12);
    for error in errors {
        assert!(error.kind() == kind && error.to_string().contains(&format!(" at {}:", file!())), "{error}");
    }
}

#[test]
fn whichever_call_runs_out_of_memory_once_the_script_never_knows() {
    assert_eq!(sweep(BackendError::OutOfMemory { requested: 8 }, 1), []);
}

#[test]
fn whichever_call_runs_out_of_memory_twice_the_error_has_lines_and_the_step_can_be_taken_again() {
    assert_all_name_this_file(&sweep(BackendError::OutOfMemory { requested: 8 }, 2), ErrorKind::OutOfMemory);
}

#[test]
fn whichever_call_the_driver_refuses_the_error_has_lines_and_the_step_can_be_taken_again() {
    assert_all_name_this_file(&sweep(BackendError::Driver("refused".into()), 1), ErrorKind::Internal);
}

#[test]
fn whichever_call_loses_the_device_the_error_has_lines() {
    assert_all_name_this_file(&sweep(BackendError::Lost("reset".into()), usize::MAX), ErrorKind::DeviceLost);
}

#[test]
fn a_loss_that_shows_only_at_the_read_names_the_operations_that_were_started() {
    let (device, script) = flaky_device();
    let (result, line) = (Tensor::from_slice(&[1.0_f32; 3], 3, &device).exp(), line!());
    tefra::flush().unwrap();
    *script.lock().unwrap() = Script { times: 9, error: Some(BackendError::Lost("reset".into())), ..Script::default() };
    let error = result.to_vec::<f32>().unwrap_err().to_string();
    assert!(error.contains(&format!("exp f32[3] at {}:{line}", file!())), "{error}");
}
