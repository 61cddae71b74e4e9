//! What the ranks need of a library that carries messages.

/// Where a process stands in its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// Its number, from 0.
    pub rank: usize,
    /// The number of processes.
    pub ranks: usize,
    /// Its number among those of its machine.
    pub local_rank: usize,
}

/// Collective operations. Every rank makes the same calls in the same order, with buffers of the same lengths, from the
/// thread that opened the transport. A call that cannot complete ends the job. Dropping it is the last collective.
pub trait Transport {
    /// Where this process stands.
    fn place(&self) -> Place;

    /// Lifts any limit on how long the next calls wait for the other ranks.
    fn wait_without_limit(&mut self) {}

    /// Fills `all` with each rank's `own`, in the order of the ranks.
    fn gather(&mut self, own: &[u8], all: &mut [u8]);

    /// Cuts `outgoing` into a piece for each rank, and fills `incoming` with the pieces that are meant for this one.
    fn exchange(&mut self, outgoing: &[u8], incoming: &mut [u8]);

    /// Replaces the bytes with those of rank 0.
    fn broadcast(&mut self, bytes: &mut [u8]);

    /// Fills `total` with the sums over all ranks, which have the same bits on each.
    fn sum(&mut self, own: &[f32], total: &mut [f32]);
}
