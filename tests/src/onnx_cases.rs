//! Runs ONNX's node tests, in their usual layout: `NAME/model.onnx`, and `NAME/test_data_set_0/{input,output}_N.pb`.

use std::path::Path;

use tefra::{DType, Device, Error, ErrorKind, Result, Tensor, no_grad};
use tefra_onnx::{OnnxModel, read_tensor};

/// How the cases of a folder ended. Each failure is a case's name and a message.
#[derive(Debug, Default)]
pub struct Outcome {
    /// The cases that gave their outputs.
    pub passed: usize,
    /// Those that were refused as unsupported.
    pub refused: Vec<String>,
    /// Those that gave another error, or other values.
    pub wrong: Vec<String>,
}

/// Runs each case of a folder.
pub fn run(folder: &Path, device: &Device) -> Result<Outcome> {
    let entries = std::fs::read_dir(folder).map_err(|cause| Error::io(folder, cause))?;
    let mut cases = Vec::from_iter(entries.flatten().map(|entry| entry.path()).filter(|case| case.is_dir()));
    cases.sort();
    let mut outcome = Outcome::default();
    for case in cases {
        let Err(error) = run_case(&case, device) else {
            outcome.passed += 1;
            continue;
        };
        let list = if error.kind() == ErrorKind::Unsupported { &mut outcome.refused } else { &mut outcome.wrong };
        list.push(format!("{}: {error}", case.file_name().unwrap_or_default().display()));
    }
    Ok(outcome)
}

fn run_case(case: &Path, device: &Device) -> Result<()> {
    let model = OnnxModel::open(case.join("model.onnx"), device)?;
    let read = |role, number| read_tensor(case.join(format!("test_data_set_0/{role}_{number}.pb")), device);
    let signature = model.signature();
    let inputs = (0..signature.inputs.len()).map(|number| read("input", number)).collect::<Result<Vec<_>>>()?;
    let outputs = no_grad(|| model.run(signature.inputs.iter().map(|info| &info.name[..]).zip(&inputs)))?;
    for (number, info) in signature.outputs.iter().enumerate() {
        if let Some(difference) = difference(&outputs[&info.name], &read("output", number)?)? {
            return Err(Error::new(ErrorKind::Invalid, format_args!("{}: {difference}", info.name)));
        }
    }
    Ok(())
}

/// By the tolerances of ONNX's own runner. Integers must be equal.
fn difference(got: &Tensor, want: &Tensor) -> Result<Option<String>> {
    if (got.dtype(), got.shape()) != (want.dtype(), want.shape()) {
        return Ok(Some(format!("expected {want:?}, but got {got:?}")));
    }
    if !want.dtype().is_float() {
        return Ok((got.to_bytes()? != want.to_bytes()?).then(|| format!("expected {want}, but got {got}")));
    }
    let relative = if want.dtype() == DType::BF16 { 2_f64.powi(-6) } else { 1e-3 };
    let [got, want] = [got, want].map(|tensor| tensor.to_dtype(DType::F32).to_vec::<f32>());
    let is_close = |got: f64, want: f64| {
        got == want
            || got.is_nan() && want.is_nan()
            || want.is_finite() && (got - want).abs() <= 1e-7 + relative * want.abs()
    };
    let far = got?.into_iter().zip(want?).enumerate().find(|&(_, (got, want))| !is_close(got.into(), want.into()));
    Ok(far.map(|(at, (got, want))| format!("element {at} is {got:e}, and not {want:e}")))
}
