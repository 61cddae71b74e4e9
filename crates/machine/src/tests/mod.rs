mod files;
mod queries;
mod random;

use crate::Machine;

#[track_caller]
fn machine(text: &str) -> Machine {
    Machine::parse("test.vx", text).unwrap()
}
