//! Operations from your own GLSL, which are scheduled, profiled and traced like any other.
//!
//! ```
//! use tefra::kernel::{Kernel, glsl};
//! use tefra::prelude::*;
//!
//! let cube = Kernel::new("cube", ["x"], glsl!(r"
//!     void main() {
//!         uint i = position();
//!         if (i < result_count) store(i, x(i) * x(i) * x(i));
//!     }
//! "))
//! .gradient(|gradient, [x], _| [gradient * x.square() * 3.0])
//! .on_cpu(|[x]| x * x * x);
//!
//! let x = Tensor::from_slice(&[1.0_f32, 2.0], 2, &Device::best()?).with_grad();
//! let y = cube.call([&x]);
//! assert_eq!(y.to_vec::<f32>()?, [1.0, 8.0]);
//! assert_eq!(y.sum(..).backward().get(&x).unwrap().to_vec::<f32>()?, [3.0, 12.0]);
//! # Ok::<(), tefra::Error>(())
//! ```
//!
//! The code defines `void main()`, and must store every element of the result. It can use:
//!
//! | | |
//! |---|---|
//! | `x(i)` | Element `i` of the input `x`, in row-major order: a `float`, an `int` or a `bool` |
//! | `store(i, value)` | Writes element `i` of the result |
//! | `x_count`, `x_size(axis)`, `result_count`, `result_size(axis)` | Sizes, known at run time |
//! | `workgroup()`, `invocation()`, `position()` | The thread's workgroup, its index in that, and its index in the dispatch |
//! | `WORKGROUPS`, `INVOCATIONS` | The number of workgroups, and their size |
//! | `TIMER_START(name)`, `TIMER_STOP(name)` | The ends of a region for in-kernel timers |
//!
//! An index out of range is an error with the caller's line, as for any operation.

pub use tefra_derive::glsl;
pub use tefra_tensor::kernel::{Call, Glsl, Kernel};
