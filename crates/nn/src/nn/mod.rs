//! Parameters, modules and layers, and their files.
//!
//! ```
//! use tefra::prelude::*;
//!
//! #[derive(Module)]
//! struct Mlp {
//!     hidden: nn::Linear,
//!     out: nn::Linear,
//! }
//!
//! impl Mlp {
//!     #[tefra::scoped]
//!     fn forward(&self, x: &Tensor) -> Tensor {
//!         self.out.forward(&self.hidden.forward(x).relu())
//!     }
//! }
//!
//! let device = Device::cpu()?;
//! let model = Mlp { hidden: nn::Linear::new(4, 8, &device), out: nn::Linear::new(8, 2, &device) };
//! assert_eq!(model.forward(&Tensor::ones([3, 4], &device)).shape(), [3, 2]);
//! assert_eq!(model.named_parameters()[3].0, "out.bias");
//! # Ok::<(), tefra::Error>(())
//! ```

mod archive;
pub(crate) mod cell;
mod containers;
mod duplicate;
mod file;
pub(crate) mod flat;
mod hooks;
mod init;
mod layers;
mod lora;
mod module;
mod param;
mod quantization;
pub(crate) mod state;
mod summary;
pub(crate) mod visitor;

pub use duplicate::{Copies, Duplicate};
pub use file::TensorFile;
pub use hooks::ForwardHook;
pub use init::Init;
pub use layers::*;
pub use lora::Lora;
pub use module::{Forward, Module};
pub use param::{Buffer, Mode, Param};
pub use quantization::{Activations, BlockFormat, Quantization, Quantize};
pub use state::{Mismatch, StateDict};
pub use tefra_derive::Module;
pub use visitor::Visitor;
