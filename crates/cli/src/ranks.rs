//! Running a command as one of a job's ranks. Only rank 0 prints.

use std::process::ExitCode;

use tefra::ranks::World;

use crate::output::{self, Failure, Outcome};

/// The feature is not the facade's, so that turning it on builds only this crate again.
fn join() -> tefra::Result<World> {
    #[cfg(feature = "mpi")]
    return tefra_mpi::init();
    #[cfg(not(feature = "mpi"))]
    tefra::ranks::init()
}

/// Runs a command in the job that started this process, if one did, and prints how it ended.
pub fn run(as_json: bool, command: impl FnOnce(&World) -> Outcome) -> ExitCode {
    let world = match join() {
        Ok(world) => world,
        Err(error) => return output::finish(Err(error.into()), as_json),
    };
    if !world.is_first() {
        output::keep_quiet();
    }
    // One more barrier lets rank 0 hear of any failure. It prints before any rank leaves, and so before the launcher
    // can end it.
    let outcome = match command(&world) {
        Ok(report) => world.barrier().map(|()| report).map_err(Failure::from),
        Err(Failure::Usage(cause)) => Err(Failure::Usage(world.fail(cause).to_string())),
        Err(Failure::Failed(cause)) => Err(Failure::Failed(world.fail(cause).to_string())),
    };
    output::finish(outcome, as_json)
}
