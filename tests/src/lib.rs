//! What Tefra's tests share. The tests themselves are the modules of `suite/`, and use only the public interface.

pub mod conformance;
mod harness;
pub mod onnx_cases;
pub mod oracle;
pub mod readers;

pub use harness::{
    alone, assert_close, cpu, device, floats, mismatch, panic_of, shared_data, split_device_option, stderr_alone,
    tensor,
};
