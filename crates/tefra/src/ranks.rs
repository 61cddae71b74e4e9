//! Data-parallel training: the same script on several devices or machines, under `mpirun` or `srun`. That needs the
//! feature `mpi`; a script that is started alone runs alone, with or without it.
//!
//! ```
//! use tefra::prelude::*;
//!
//! let world = tefra::ranks::init()?;
//! let device = Device::cpu()?;
//! let mut model = nn::Linear::new(1, 1, &device);
//! let mut replica = world.replicate(&model)?;
//! let mut optimizer = optim::Sgd::new(0.1);
//!
//! let batch = [1.0_f32, 2.0, 3.0, 4.0, 5.0];
//! let share = &batch[world.share_of(batch.len())];
//! let inputs = Tensor::from_slice(share, [share.len(), 1], &device);
//! let loss = model.forward(&inputs).mse_loss(&(&inputs * 2.0));
//! optimizer.step(&mut model, replica.backward(&loss, share.len())?)?;
//! # Ok::<(), tefra::Error>(())
//! ```

pub use tefra_ranks::{Replica, World};

/// Joins the job that started this process. Call it once, before any device is opened. Without a launcher the world has
/// one rank, and MPI is not started.
///
/// In a build without the feature `mpi`, it fails under a launcher, rather than let each process train alone.
pub fn init() -> crate::Result<World> {
    #[cfg(feature = "mpi")]
    return tefra_mpi::init();
    #[cfg(not(feature = "mpi"))]
    tefra_ranks::join_without_mpi()
}
