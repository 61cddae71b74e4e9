//! How the warp-specialized GEMM divides its threads and registers among its roles.

use minijinja::{Value, context};
use tefra_plan::Tile;
use tefra_plan::hopper::WARPGROUP;

/// The threads of a block, and their registers.
///
/// All start with an equal share, and then trade. But `ptxas` takes no `wgmma` whose sums would not fit that first share,
/// so the more threads run the epilogue, the narrower each multiplication is.
pub(super) struct WarpRoles {
    /// The threads that run the epilogue for each multiplying warpgroup.
    pub team: usize,
    pub threads: usize,
    /// The columns of the widest `wgmma`.
    widest: usize,
    /// What each thread starts with.
    registers: usize,
    multiplier: usize,
    pub epilogue: usize,
    producer: usize,
}

impl WarpRoles {
    pub fn new(tile: Tile, gathers: bool) -> Self {
        let (sums, along) = (tile.per_thread[0] * tile.per_thread[1] / WARPGROUP, tile.per_thread[1]);
        // A gather needs more registers than 20 warps would leave it.
        let team = if gathers { 64 } else { 128 };
        let (threads, widest, [registers, multiplier, epilogue, producer]) = match (team, sums) {
            (64, ..=64) => (512, along, [128; 4]),
            (64, ..=96) => (512, along, [128, 136, 120, 120]),
            (64, _) => (512, 128, [128, 160, 88, 104]),
            (_, ..=64) => (640, along, [96; 4]),
            (_, ..=96) => (640, 128, [96, 128, 96, 32]),
            _ => (640, 128, [96, 160, 64, 32]),
        };
        Self { team, threads, widest, registers, multiplier, epilogue, producer }
    }

    pub fn hooks(&self) -> Value {
        let Self { team, threads, widest, registers, multiplier, epilogue, producer } = *self;
        context! { team, threads, widest, registers, multiplier, epilogue, producer }
    }
}
