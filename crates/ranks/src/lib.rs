//! Data-parallel training: the process group, its collectives, and the all-reduce of gradients. This crate knows no
//! MPI: its messages go through a [`Transport`].

mod communicator;
mod launcher;
mod reducer;
mod replica;
mod transport;
mod world;

pub use launcher::{join, join_without_mpi};
pub use replica::Replica;
pub use transport::{RankInfo, Transport};
pub use world::World;
