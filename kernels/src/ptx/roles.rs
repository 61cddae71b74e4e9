//! How the warp-specialized GEMM divides its threads and registers among its roles.

use minijinja::{Value, context};
use tefra_plan::Tile;
use tefra_plan::hopper::WARPGROUP;

/// The threads of a block, and their registers.
///
/// All threads start with equal registers, and then trade them by `setmaxnreg`. But `ptxas` refuses a `wgmma` whose
/// accumulators would not fit the initial count, so the more threads run the epilogue, the narrower each `wgmma` is.
pub(super) struct WarpRoles {
    /// The threads that run the epilogue for each consumer warpgroup.
    pub epilogue_threads: usize,
    pub threads: usize,
    /// The registers of each of the epilogue's threads.
    pub epilogue: usize,
    pub hooks: Value,
}

impl WarpRoles {
    pub fn new(tile: Tile, gathers: bool) -> Self {
        let (sums, wg_n) = (tile.subtile[0] * tile.subtile[1] / WARPGROUP, tile.subtile[1]);
        // A gather needs more registers than 20 warps would leave it.
        let epilogue_threads = if gathers { 64 } else { 128 };
        // Each thread starts with `registers`, and each role then claims its own number.
        let (threads, max_wgmma_n, [registers, consumer, epilogue, producer]) = match (epilogue_threads, sums) {
            (64, ..=64) => (512, wg_n, [128; 4]),
            (64, ..=96) => (512, wg_n, [128, 136, 120, 120]),
            (64, _) => (512, 128, [128, 160, 88, 104]),
            (_, ..=64) => (640, wg_n, [96; 4]),
            (_, ..=96) => (640, 128, [96, 128, 96, 32]),
            _ => (640, 128, [96, 160, 64, 32]),
        };
        let hooks = context! { epilogue_threads, threads, max_wgmma_n, registers, consumer, epilogue, producer };
        Self { epilogue_threads, threads, epilogue, hooks }
    }
}
