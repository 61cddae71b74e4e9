//! ONNX files in and out of Tefra. This crate knows the format and its operators, and no device or kernel.
//!
//! ```
//! use tefra::prelude::*;
//! use tefra_onnx::OnnxModel;
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("layer.onnx");
//! let device = Device::cpu()?;
//! let layer = nn::Linear::new(4, 2, &device);
//! tefra_onnx::export(&layer, &Tensor::randn([1, 4], &device), &path)?;
//!
//! let model = OnnxModel::open(&path, &device)?;
//! assert_eq!(model.forward(&Tensor::randn([5, 4], &device)).shape(), [5, 2]);
//! # Ok::<(), tefra::Error>(())
//! ```
//!
//! | Folder | Its job |
//! |---|---|
//! | `import` | Turns a file into a program, fuses what an exporter took apart, and interprets it |
//! | `operators` | Each operator, in tensor operations |
//! | `export` | Captures a module's operations at several sizes, and writes one graph that gives them all |

#[macro_use]
mod error;

mod array;
mod export;
mod import;
mod operators;
mod proto;
mod signature;
mod value;

pub use array::read_tensor;
pub use export::{Export, export};
pub use import::OnnxModel;
pub use signature::{Dimension, Signature, ValueInfo};
