//! Ending a job in which a rank hangs. A collective does not say who is missing, so the ranks that wait tell each other.

use std::io::Write;
use std::time::{Duration, Instant};

use mpi::request::StaticScope;
use mpi::topology::SimpleCommunicator;
use mpi::traits::*;
use tefra_runtime::{Error, ErrorKind, Result, settings};

const VARIABLE: &str = "TEFRA_RANK_TIMEOUT";
const DEFAULT_SECONDS: u64 = 1800;
/// How long the ranks have to answer.
const REPLY_TIME: Duration = Duration::from_secs(2);
/// The only point-to-point message, so any that arrives means that a rank has timed out.
static PRESENT: u8 = 1;

/// How long a rank waits for the others; `None` for ever.
pub fn timeout() -> Result<Option<Duration>> {
    let parse = |text: String| {
        let wrong = |_| Error::new(ErrorKind::Invalid, format_args!("{VARIABLE} is `{text}`; expected whole seconds"));
        text.parse().map_err(wrong)
    };
    let seconds = settings::text(VARIABLE).map_or(Ok(DEFAULT_SECONDS), parse)?;
    Ok((seconds > 0).then(|| Duration::from_secs(seconds)))
}

/// Whether another rank has waited too long.
pub fn is_aborting(world: &SimpleCommunicator) -> bool {
    world.any_process().immediate_probe().is_some()
}

/// Names the ranks that do not answer, and aborts all. MPI cannot take back the collective that they are missing from.
pub fn abort_job(world: &SimpleCommunicator) -> ! {
    let own = world.rank();
    for rank in (0..world.size()).filter(|&rank| rank != own) {
        // A rank that hangs never takes its message.
        std::mem::forget(world.process_at_rank(rank).immediate_send(StaticScope, &PRESENT));
    }
    let (start, mut absent) = (Instant::now(), Vec::from_iter((0..world.size()).filter(|&rank| rank != own)));
    while start.elapsed() < REPLY_TIME {
        match world.any_process().immediate_matched_probe() {
            Some((message, status)) => {
                message.matched_receive::<u8>();
                absent.retain(|&rank| rank != status.source_rank());
            }
            None => std::thread::sleep(Duration::from_millis(1)),
        }
    }
    if (0..own).all(|rank| absent.contains(&rank)) {
        let who = match &absent[..] {
            [] => "a rank came too late".into(),
            [rank] => format!("rank {rank} did not come"),
            ranks => format!("the ranks {ranks:?} did not come"),
        };
        let advice =
            format!("if that is slow work and no hang, raise {VARIABLE}, whose default is {DEFAULT_SECONDS} s");
        drop(writeln!(std::io::stderr(), "error: {who} to a collective in the time allowed; {advice}"));
    } else {
        // The lowest rank that answered prints the error, and aborts the others.
        std::thread::sleep(5 * REPLY_TIME);
    }
    world.abort(1)
}
