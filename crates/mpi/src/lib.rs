//! The ranks' transport over MPI. This is the only crate that links to it, and it holds nothing else, so that turning the
//! feature on builds little.

#![cfg(feature = "mpi")]

mod watchdog;

use std::time::{Duration, Instant};

use mpi::Threading;
use mpi::collective::SystemOperation;
use mpi::environment::Universe;
use mpi::topology::SimpleCommunicator;
use mpi::traits::*;
use tefra_ranks::{RankInfo, Transport, World};
use tefra_runtime::{Error, ErrorKind, Result};

/// A wait polls for this long before it starts to sleep.
const SPIN_TIME: Duration = Duration::from_micros(500);
const POLL_INTERVAL: Duration = Duration::from_micros(50);

/// Joins the job that started this process, or is alone if none did.
pub fn init() -> Result<World> {
    tefra_ranks::join(Mpi::open)
}

struct Mpi {
    world: SimpleCommunicator,
    rank_info: RankInfo,
    /// How long to wait for the others at a collective.
    timeout: Option<Duration>,
    /// Dropping it finalizes MPI, so it comes last.
    _universe: Universe,
}

impl Mpi {
    fn open() -> Result<Self> {
        let timeout = watchdog::timeout()?;
        let unusable = |why| Error::new(ErrorKind::Unsupported, why);
        // Only the thread that opens the transport calls MPI.
        let (universe, threading) = mpi::initialize_with_threading(Threading::Funneled).ok_or_else(|| {
            unusable("the program has initialized MPI itself, and Tefra needs to be the one that does")
        })?;
        if threading < Threading::Funneled {
            return Err(unusable("this MPI was built without threads; Tefra needs MPI_THREAD_FUNNELED"));
        }
        let world = universe.world();
        let local_rank = world.split_shared(world.rank()).rank() as usize;
        let rank_info = RankInfo { rank: world.rank() as usize, ranks: world.size() as usize, local_rank };
        Ok(Self { world, rank_info, timeout, _universe: universe })
    }

    /// The communicator, once all ranks are here. A blocking collective would spin until then, on a core that the
    /// backward pass may need.
    fn after_barrier(&self) -> &SimpleCommunicator {
        let (start, mut barrier) = (Instant::now(), self.world.immediate_barrier());
        while let Err(pending) = barrier.test() {
            barrier = pending;
            let waited = start.elapsed();
            if waited < SPIN_TIME {
                std::thread::yield_now();
            } else if self.timeout.is_some_and(|timeout| waited > timeout) || watchdog::is_aborting(&self.world) {
                watchdog::abort_job(&self.world);
            } else {
                std::thread::sleep(POLL_INTERVAL);
            }
        }
        &self.world
    }
}

impl Transport for Mpi {
    fn rank_info(&self) -> RankInfo {
        self.rank_info
    }

    fn disable_timeout(&mut self) {
        self.timeout = None;
    }

    fn all_gather(&mut self, own: &[u8], all: &mut [u8]) {
        self.after_barrier().all_gather_into(own, all);
    }

    fn all_to_all(&mut self, outgoing: &[u8], incoming: &mut [u8]) {
        self.after_barrier().all_to_all_into(outgoing, incoming);
    }

    fn broadcast(&mut self, bytes: &mut [u8]) {
        self.after_barrier().process_at_rank(0).broadcast_into(bytes);
    }

    fn all_reduce(&mut self, own: &[f32], total: &mut [f32]) {
        self.after_barrier().all_reduce_into(own, total, SystemOperation::sum());
    }
}
