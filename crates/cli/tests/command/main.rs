//! The `tefra` command, run as users run it. `TEFRA_BIN` names another binary to test.

mod bench;
mod chats;
mod devices;
mod encoders;
mod encodings;
mod faults;
mod harness;
mod machine;
mod metrics;
mod models;
mod onnx;
mod outputs;
mod precision;
mod profile;
mod quantize;
mod ranks;
mod recipes;
mod released;
mod resume;
mod scores;
mod trace;
mod train;
mod usage;
