//! The back end on a real driver, with small shaders of the tests' own, under the validation layer where it is installed.

mod availability;
mod custom;
pub mod driver;
mod failures;
mod inspection;
mod launches;
mod memory;
mod other_gpus;
mod pipelines;
mod processes;
mod profiling;
mod profiling_driver;
mod rig;
