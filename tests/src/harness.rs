//! Devices, tolerances, panics and processes.

use std::cell::{Cell, RefCell};
use std::panic::AssertUnwindSafe;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Once, OnceLock};

use tefra::device::WaitForKernels;
use tefra::{DType, Device, RandomState, Sizes, Tensor};

/// Gives the test's thread a fixed seed unless it chose one, so that no test passes by luck. Tests choose small seeds, and
/// a thread that chose none has 64 random bits.
fn fix_seed() {
    let is_first = std::thread::current().name().is_some() && !SEEN.replace(true);
    if is_first && RandomState::current().seed() > u32::MAX.into() {
        RandomState::new(0, 0).restore();
    }
}

thread_local! {
    static SEEN: Cell<bool> = const { Cell::new(false) };
}

/// The device under test: that of `TEFRA_DEVICE`, or else the best. A plan's third run on it has specialized kernels.
pub fn device() -> Device {
    static WAITING: OnceLock<WaitForKernels> = OnceLock::new();
    fix_seed();
    let device = Device::best().expect("the device under test opens");
    WAITING.get_or_init(|| device.wait_for_kernels());
    device
}

/// The CPU, whatever is under test.
pub fn cpu() -> Device {
    fix_seed();
    Device::cpu().expect("the CPU opens")
}

/// An `f32` tensor on the device under test.
#[track_caller]
pub fn tensor(elements: &[f32], shape: impl Sizes) -> Tensor {
    Tensor::from_slice(elements, shape, &device())
}

/// A tensor's elements as `f32`.
#[track_caller]
pub fn floats(tensor: &Tensor) -> Vec<f32> {
    tensor.to_dtype(DType::F32).to_vec().expect("the tensor can be read")
}

/// The first element that is out of tolerance, in words.
///
/// NaNs and infinities must match. Elsewhere `|got - want| <= 1e-5 * scale + 1e-4 * |want|`, where `scale` is the median
/// of the finite expected magnitudes, clamped to `[1, 100]`.
pub fn mismatch(got: &[f32], want: &[f64]) -> Option<String> {
    if got.len() != want.len() {
        return Some(format!("{} elements, expected {}", got.len(), want.len()));
    }
    let mut magnitudes: Vec<_> = want.iter().filter(|value| value.is_finite()).map(|value| value.abs()).collect();
    let last = magnitudes.len().checked_sub(1);
    let scale =
        last.map_or(1.0, |last| magnitudes.select_nth_unstable_by(last / 2, f64::total_cmp).1.clamp(1.0, 100.0));
    let is_close = |got: f64, want: f64| match want.is_finite() {
        true => approx::abs_diff_eq!(got, want, epsilon = 1e-5 * scale + 1e-4 * want.abs()),
        false => got == want || (got.is_nan() && want.is_nan()),
    };
    let at = (0..got.len()).find(|&at| !is_close(got[at].into(), want[at]))?;
    Some(format!("element {at} of {} is {}, expected {}", got.len(), got[at], want[at]))
}

/// Panics unless a tensor is within the tolerance of [`mismatch`].
#[track_caller]
pub fn assert_close(got: &Tensor, want: &[f64]) {
    if let Some(mismatch) = mismatch(&floats(got), want) {
        panic!("{got:?}: {mismatch}");
    }
}

/// The message and the `file:line` of the panic that `work` raises, which is not printed; `None` if it returns.
pub fn panic_of<T>(work: impl FnOnce() -> T) -> Option<(String, String)> {
    thread_local! {
        static CAUGHT: RefCell<Option<Option<(String, String)>>> = const { RefCell::new(None) };
    }
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let print = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            CAUGHT.with_borrow_mut(|caught| match (caught, panic.location()) {
                (Some(slot), Some(at)) => {
                    let payload = panic.payload();
                    let text = payload
                        .downcast_ref::<String>()
                        .map(String::as_str)
                        .or(payload.downcast_ref::<&str>().copied());
                    *slot = Some((text.unwrap_or_default().into(), format!("{}:{}", at.file(), at.line())));
                }
                _ => print(panic),
            });
        }));
    });
    CAUGHT.set(Some(None));
    let panicked = std::panic::catch_unwind(AssertUnwindSafe(work)).is_err();
    CAUGHT.take().flatten().filter(|_| panicked)
}

/// Runs the calling test's body in a process of its own, with these variables set. A device's counters, logs and limits
/// belong to the whole process, so a test that looks at them must not share it.
pub fn alone(variables: &[(&str, &str)], body: impl FnOnce()) {
    eprint!("{}", stderr_alone(variables, body).unwrap_or_default());
}

/// As [`alone`], and returns what that process wrote to standard error; `None` within it.
pub fn stderr_alone(variables: &[(&str, &str)], body: impl FnOnce()) -> Option<String> {
    const MARK: &str = "TEFRA_TEST_ALONE";
    if std::env::var_os(MARK).is_some() {
        fix_seed();
        body();
        return None;
    }
    let name = std::thread::current().name().expect("the harness names each test's thread").to_owned();
    let mut command = Command::new(std::env::current_exe().expect("the test binary has a path"));
    let output =
        command.args([&name, "--exact", "--nocapture"]).env(MARK, "1").envs(variables.iter().copied()).output();
    let output = output.expect("the test binary starts");
    let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success() && stdout.contains("1 passed"), "{}\n{stdout}\n{stderr}", output.status);
    Some(stderr.into_owned())
}

/// A file or folder of other people's test data, under `TEFRA_TEST_DATA`. If that is unset, says that the test is skipped.
pub fn shared_data(name: &str) -> Option<PathBuf> {
    let folder = std::env::var_os("TEFRA_TEST_DATA").filter(|folder| !folder.is_empty());
    if folder.is_none() {
        // Not `eprintln!`, which the harness hides for a test that passes.
        let note = format!("skipped: the test needs `{name}`, and TEFRA_TEST_DATA is unset\n");
        drop(std::io::Write::write_all(&mut std::io::stderr(), note.as_bytes()));
    }
    folder.map(|folder| PathBuf::from(folder).join(name))
}

/// Takes `--device D` or `--device=D` out of an example's arguments, and returns it beside the rest.
pub fn split_device_option(arguments: impl Iterator<Item = String>) -> (Option<String>, Vec<String>) {
    let (mut arguments, mut selector, mut rest) = (arguments.peekable(), None, Vec::new());
    while let Some(argument) = arguments.next() {
        match argument.strip_prefix("--device=") {
            Some(value) => selector = Some(value.into()),
            None if argument == "--device" && arguments.peek().is_some() => selector = arguments.next(),
            None => rest.push(argument),
        }
    }
    (selector, rest)
}
