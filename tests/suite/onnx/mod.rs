//! ONNX files, in and out. `peers/tiny_onnx.py` wrote the small ones.

mod encoding;
mod export;
mod import;
mod limits;

use std::ffi::OsStr;
use std::process::Command;

use tefra::Result;

/// Runs Python with ONNX's packages, and gives what it prints. `None`, with a note, if they are not installed.
fn python(arguments: &[&OsStr]) -> Option<String> {
    let Some(packages) = std::env::var_os("TEFRA_ONNX_PYTHONPATH") else {
        eprintln!("skipped: the test needs onnx and onnxruntime, and TEFRA_ONNX_PYTHONPATH is unset");
        return None;
    };
    let output = Command::new("python3").args(arguments).env("PYTHONPATH", packages).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Some(String::from_utf8(output.stdout).unwrap())
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, parts: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "expected all of {parts:?} in: {message}");
}
