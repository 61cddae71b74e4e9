//! Runs folders of operator cases through the public interface. The book's page on adding an operator gives the format.

mod arguments;
mod functional;
mod math;
mod operators;
mod signatures;
mod store;
mod timing;

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use serde_json::Value;
use tefra::{DType, Device, ErrorKind, Tensor};

use self::arguments::{Arguments, Refusal};
use self::store::Store;
pub use self::timing::{Timing, time};
use crate::{mismatch, panic_of};

/// What became of a folder's cases.
#[derive(Debug, Default)]
pub struct Outcome {
    /// The number that passed.
    pub passed: usize,
    /// Each of the rest, with its id and the reason, in the order of their ids. A file that cannot be read counts as one.
    pub failures: Vec<String>,
}

/// Whether a source file is one of Tefra's own, which no panic or report should blame.
pub fn is_internal(file: &str) -> bool {
    Path::new(file).components().any(|part| part.as_os_str() == "crates")
}

/// Runs every case of every `<op>.json` in a folder, on all cores.
pub fn run(folder: &Path, device: Device) -> Result<Outcome, String> {
    let listing = std::fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<PathBuf> = listing.map_err(|error| format!("{}: {error}", folder.display()))?;
    files.retain(|file| file.extension().is_some_and(|extension| extension == "json"));
    if files.is_empty() {
        return Err(format!("{}: there is no .json file of cases", folder.display()));
    }
    files.sort();
    let (files, outcome) = (Mutex::new(files), Mutex::new(Outcome::default()));
    let next = || files.lock().expect("no worker panics").pop();
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while let Some(file) = next() {
                    let results =
                        run_file(&file, device).unwrap_or_else(|why| vec![Err(format!("{}: {why}", file.display()))]);
                    let mut outcome = outcome.lock().expect("no worker panics");
                    outcome.passed += results.iter().flatten().count();
                    outcome.failures.extend(results.into_iter().filter_map(Result::err));
                }
            });
        }
    });
    let mut outcome = outcome.into_inner().expect("no worker panics");
    outcome.failures.sort();
    Ok(outcome)
}

fn read_file(file: &Path, device: Device) -> Result<(Vec<Value>, Store), String> {
    let text = std::fs::read(file).map_err(|error| error.to_string())?;
    let cases = serde_json::from_slice(&text).map_err(|error| error.to_string())?;
    Ok((cases, Store::read(&file.with_extension("safetensors"), device)?))
}

fn run_file(file: &Path, device: Device) -> Result<Vec<Result<(), String>>, String> {
    let (cases, store) = read_file(file, device)?;
    let named =
        |case: &Value| judge(case, &store).map_err(|why| format!("{}: {why}", case["id"].as_str().unwrap_or("?")));
    Ok(cases.iter().map(named).collect())
}

fn judge(case: &Value, store: &Store) -> Result<(), String> {
    let must_be_rejected = case["error"] == true;
    let mut result = None;
    let panic = panic_of(|| result = Some(attempt(case, store, must_be_rejected)));
    let result = match panic {
        Some((message, at)) if is_internal(&at) => return Err(format!("a panic blames {at}: {message}")),
        Some((message, _)) => Err(Refusal::Rejected(message)),
        None => result.expect("the attempt returned"),
    };
    match result {
        Err(Refusal::Rejected(_)) if must_be_rejected => Ok(()),
        Err(Refusal::Rejected(why) | Refusal::Failed(why)) => Err(why),
        Ok(()) if must_be_rejected => Err("the call was not rejected".into()),
        Ok(()) => Ok(()),
    }
}

fn attempt(case: &Value, store: &Store, must_be_rejected: bool) -> Result<(), Refusal> {
    let op = case["op"].as_str().ok_or("the case names no operator")?;
    let arguments = Arguments::new(op, case, store)?;
    let outputs = operators::apply(op, &arguments)?;
    if must_be_rejected {
        return outputs.iter().try_for_each(|output| Ok(output.to_bytes().map(drop)?));
    }
    let keys = case["outputs"].as_array().ok_or("the case has no outputs")?;
    if keys.len() != outputs.len() {
        return Err(format!("{} outputs, expected {}", outputs.len(), keys.len()).into());
    }
    let gradients = match case["grad_outputs"].as_array() {
        Some(cotangents) => differentiate(&outputs, cotangents, &arguments, store)?,
        None => Vec::new(),
    };
    for (number, (output, key)) in outputs.iter().zip(keys).enumerate() {
        compare(output, key, store).map_err(|why| why.about(&format!("output {number}")))?;
    }
    for (name, gradient, key) in &gradients {
        compare(gradient, key, store).map_err(|why| why.about(&format!("the gradient of {name}")))?;
    }
    Ok(())
}

/// For each tensor that the case differentiates: its argument's name, its gradient, and the key of what is expected.
fn differentiate(
    outputs: &[Tensor],
    cotangents: &[Value],
    arguments: &Arguments<'_>,
    store: &Store,
) -> Result<Vec<(String, Tensor, Value)>, Refusal> {
    let mut loss = Tensor::zeros((), &store.device);
    for (output, key) in outputs.iter().zip(cotangents).filter(|(_, key)| !key.is_null()) {
        let cotangent = store.get(key)?;
        if cotangent.shape != output.shape() {
            return Err(format!("an output has shape {:?}, expected {:?}", output.shape(), cotangent.shape).into());
        }
        loss += (output * cotangent.upload(&store.device)).sum(..);
    }
    let gradients = loss.backward();
    let of_leaf = |(name, leaf, key): &(String, Tensor, Value)| match gradients.get(leaf) {
        Some(gradient) => (name.clone(), gradient.clone(), key.clone()),
        // The cases have zeros for an argument that the result does not depend on.
        None => (name.clone(), leaf.zeros_like(), key.clone()),
    };
    Ok(arguments.leaves().iter().map(of_leaf).collect())
}

fn compare(got: &Tensor, key: &Value, store: &Store) -> Result<(), Refusal> {
    let want = store.get(key)?;
    if got.shape() != want.shape || got.dtype() != want.dtype {
        return Err(format!("it is {got:?}, expected {}{:?}", want.dtype, want.shape).into());
    }
    let difference = if want.dtype == DType::F32 {
        let want: Vec<f64> = want.bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes).into()).collect();
        mismatch(&got.to_vec()?, &want)
    } else {
        let (got, size) = (got.to_bytes()?, want.dtype.size());
        let first = got.chunks(size).zip(want.bytes.chunks(size)).enumerate().find(|(_, (got, want))| got != want);
        first.map(|(at, (got, want))| format!("element {at} has the bytes {got:?}, expected {want:?}"))
    };
    difference.map_or(Ok(()), |why| Err(why.into()))
}

impl From<tefra::Error> for Refusal {
    fn from(error: tefra::Error) -> Self {
        if error.kind() == ErrorKind::Fault {
            Self::Rejected(error.to_string())
        } else {
            Self::Failed(error.to_string())
        }
    }
}
