//! The ranks' transport over MPI. This is the only crate that links to it, and it holds nothing else, so that turning the
//! feature on builds little.

#![cfg(feature = "mpi")]

mod roll_call;

use std::time::{Duration, Instant};

use mpi::Threading;
use mpi::collective::SystemOperation;
use mpi::environment::Universe;
use mpi::topology::SimpleCommunicator;
use mpi::traits::*;
use tefra_ranks::{Place, Transport, World};
use tefra_runtime::{Error, ErrorKind, Result};

/// A wait polls for this long before it starts to sleep.
const EAGER: Duration = Duration::from_micros(500);
const NAP: Duration = Duration::from_micros(50);

/// Joins the job that started this process, or is alone if none did.
pub fn init() -> Result<World> {
    tefra_ranks::join(Mpi::open)
}

struct Mpi {
    world: SimpleCommunicator,
    place: Place,
    /// How long to wait for the others at a collective.
    timeout: Option<Duration>,
    /// Dropping it finalizes MPI, so it comes last.
    _universe: Universe,
}

impl Mpi {
    fn open() -> Result<Self> {
        let timeout = roll_call::timeout()?;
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
        let place = Place { rank: world.rank() as usize, ranks: world.size() as usize, local_rank };
        Ok(Self { world, place, timeout, _universe: universe })
    }

    /// The communicator, once all ranks are here. A blocking collective would spin until then, on a core that the
    /// backward pass may need.
    fn together(&self) -> &SimpleCommunicator {
        let (start, mut barrier) = (Instant::now(), self.world.immediate_barrier());
        while let Err(pending) = barrier.test() {
            barrier = pending;
            let waited = start.elapsed();
            if waited < EAGER {
                std::thread::yield_now();
            } else if self.timeout.is_some_and(|timeout| waited > timeout) || roll_call::is_under_way(&self.world) {
                roll_call::end_job(&self.world);
            } else {
                std::thread::sleep(NAP);
            }
        }
        &self.world
    }
}

impl Transport for Mpi {
    fn place(&self) -> Place {
        self.place
    }

    fn wait_without_limit(&mut self) {
        self.timeout = None;
    }

    fn gather(&mut self, own: &[u8], all: &mut [u8]) {
        self.together().all_gather_into(own, all);
    }

    fn exchange(&mut self, outgoing: &[u8], incoming: &mut [u8]) {
        self.together().all_to_all_into(outgoing, incoming);
    }

    fn broadcast(&mut self, bytes: &mut [u8]) {
        self.together().process_at_rank(0).broadcast_into(bytes);
    }

    fn sum(&mut self, own: &[f32], total: &mut [f32]) {
        self.together().all_reduce_into(own, total, SystemOperation::sum());
    }
}
