//! Tefra through its public interface, on the device of `TEFRA_DEVICE`. It is one binary, to keep the build short.

mod architecture;
mod augmentation;
mod autograd;
mod basics;
mod conformance;
mod exactness;
mod faults;
mod inside;
mod int8;
mod laziness;
mod limits;
mod machines;
mod nn;
mod numerics;
mod observing;
mod operators;
mod pretrained;
mod random_graphs;
mod ranks;
mod recipes;
mod rules;
mod tensor_cores;
mod tensors;
mod trace;
mod trainer;
