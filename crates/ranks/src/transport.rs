//! What the ranks need of a library that carries messages.

/// A process's rank, the world size, and its local rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RankInfo {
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
    /// This process's rank and the world size.
    fn rank_info(&self) -> RankInfo;

    /// Lifts any limit on how long the next calls wait for the other ranks.
    fn disable_timeout(&mut self) {}

    /// Fills `all` with each rank's `own`, in the order of the ranks.
    fn all_gather(&mut self, own: &[u8], all: &mut [u8]);

    /// Splits `outgoing` into a chunk for each rank, and fills `incoming` with the chunks that are meant for this one.
    fn all_to_all(&mut self, outgoing: &[u8], incoming: &mut [u8]);

    /// Replaces the bytes with those of rank 0.
    fn broadcast(&mut self, bytes: &mut [u8]);

    /// Fills `total` with the sums over all ranks, which have the same bits on each.
    fn all_reduce(&mut self, own: &[f32], total: &mut [f32]);
}
