//! Finding out whether a launcher has started this process as one of several.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicBool, Ordering};

use tefra_runtime::{Error, ErrorKind, Rank, Result, settings};

use crate::{Transport, World};

/// What Open MPI's `mpirun`, MPICH's `mpiexec` and Slurm's `srun` set to the number of processes. One may run inside
/// another, so the innermost comes first.
const SIZES: [&str; 3] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"];
/// What other launchers set, which do not say how many processes there are.
const RANKS: [&str; 3] = ["PMIX_RANK", "PMI_RANK", "PALS_RANKID"];

/// The variable that tells of other processes, and their number if it is known.
struct Launcher {
    variable: &'static str,
    ranks: Option<usize>,
}

impl Launcher {
    fn find() -> Result<Option<Self>> {
        if settings::switch("TEFRA_ALONE", false)? {
            return Ok(None);
        }
        let mut set = SIZES.into_iter().chain(RANKS).filter_map(|name| Some((name, settings::text(name)?)));
        let Some((variable, text)) = set.next() else { return Ok(None) };
        let ranks = text.parse().ok().filter(|_| SIZES.contains(&variable));
        Ok((ranks != Some(1)).then_some(Self { variable, ranks }))
    }

    fn error(&self, but: &str) -> Error {
        let (count, variable) = (self.ranks.map_or("several".into(), |ranks| ranks.to_string()), self.variable);
        let message = format!(
            "a launcher has started this process as one of {count} ({variable} is set), but {but}. To run separate \
             copies on purpose, set TEFRA_ALONE=1"
        );
        Error::new(ErrorKind::Unsupported, message)
    }
}

/// The world of a build that has no MPI: a single rank, or an error under a launcher.
pub fn join_without_mpi() -> Result<World> {
    Launcher::find()?.map_or(Ok(World::alone()), |launcher| {
        Err(launcher.error("Tefra was built without MPI, so each would train alone; build it with `--features mpi`"))
    })
}

/// The world of the job that started this process. Without a launcher, `open` is not called.
pub fn join<T: Transport + 'static>(open: impl FnOnce() -> Result<T> + Send + 'static) -> Result<World> {
    static HAS_JOINED: AtomicBool = AtomicBool::new(false);
    let Some(launcher) = Launcher::find()? else { return Ok(World::alone()) };
    let misplaced = |why| Err(Error::new(ErrorKind::Invalid, format_args!("ranks::init: {why}")));
    if HAS_JOINED.swap(true, Ordering::Relaxed) {
        return misplaced("a process joins its job once; clone the World that the first call returned");
    }
    if tefra_runtime::is_any_device_open() {
        return misplaced("a device is open already; call this first, since the rank decides which GPU is the best");
    }
    let world = World::over(open)?;
    if launcher.ranks.is_some_and(|ranks| ranks != world.ranks()) {
        return Err(launcher.error(&format!(
            "MPI counts {}; use the launcher of the MPI that Tefra was built with, or give srun an --mpi that it knows",
            world.ranks()
        )));
    }
    // All ranks leave this collective at nearly the same moment, which is what lines up the clocks of their traces.
    let job = world.agree("joining the job", RandomState::new().hash_one(0))?;
    let (rank, ranks, local_rank) = (world.rank(), world.ranks(), world.local_rank());
    Rank { rank, ranks, local_rank, job, joined: tefra_profiler::now() }.assume();
    Ok(world)
}
