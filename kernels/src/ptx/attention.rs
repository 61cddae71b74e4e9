//! The hooks of `attention.ptx`.

use minijinja::{Value, context};
use tefra_plan::hopper::{ATOM, FlashTile, VECTOR, WARPGROUP, WGMMA_ROWS};
use tefra_plan::{Access, Attention, AttentionKernel, AttentionPass, BackendError, ScalarOperand, Step};

use super::{BARRIER_BYTES, Hooks, KernelSpec, TensorMap, unsupported};
use crate::Parameter;

/// The statistics of each streamed row that go through shared memory; see `attention/scores.ptx`.
const STATS: usize = 5;

/// The bytes that a group of heads streams, which should stay in the L2 cache.
const HEAD_GROUP_BYTES: usize = 12 << 20;

/// The most columns of each gradient that a block with resident keys has registers for.
const WIDEST_SLICE: usize = 128;

fn scalar_operand(hooks: &mut Hooks, scalar_operand: &ScalarOperand) -> Value {
    match scalar_operand {
        ScalarOperand::Scalar(slot) => context! { scalar => hooks.parameter(Parameter::Scalar32(*slot)) },
        ScalarOperand::Memory(access) => context! { scalar => (), access => hooks.access(access, 1) },
    }
}

fn operands(hooks: &mut Hooks, accesses: &[&Access], rows: usize) -> Option<Value> {
    let operand = |access: &&Access| {
        let map = hooks.map(TensorMap::of(access, [1, 2], rows)?);
        Some(context! { map, stack => hooks.axis(&access.axes[0]) })
    };
    accesses.iter().map(operand).collect()
}

/// The stores of each result.
fn results(hooks: &mut Hooks, step: &Step) -> Value {
    let result = |number: usize| {
        let stores: Vec<_> = step.stores.iter().filter(|store| store.value.index() == number).collect();
        let columns = stores.first().and_then(|store| store.to.axes.get(2));
        let width = if columns.is_some() { VECTOR } else { 1 };
        context! {
            head_dim => columns.map_or(0, |columns| columns.count()),
            stores => stores.iter().map(|store| hooks.access(&store.to, width)).collect::<Value>(),
        }
    };
    (0..3).map(result).collect()
}

/// The layout of shared memory: resident operands, pipeline stages, the streamed rows' statistics, and barriers.
fn shared_memory(tile: FlashTile, atoms: usize, resident_operands: usize) -> (Value, usize) {
    let [resident_bytes, streamed_bytes] = [WGMMA_ROWS, tile.n].map(|rows| 2 * ATOM * atoms * rows);
    let ring = tile.warpgroups * resident_operands * resident_bytes;
    let (stats_start, stats_bytes) = (ring + tile.stages * 2 * streamed_bytes, STATS * tile.n * size_of::<f32>());
    let full = stats_start + tile.warpgroups * 2 * stats_bytes;
    let [empty, arrived] = [1, 2].map(|rings| full + rings * tile.stages * BARRIER_BYTES);
    (
        context! { resident_bytes, streamed_bytes, ring, stats_start, stats_bytes, full, empty, arrived },
        arrived + BARRIER_BYTES,
    )
}

pub(super) fn attention(hooks: &mut Hooks, step: &Step, attention: &Attention) -> Result<KernelSpec, BackendError> {
    let AttentionKernel::Wgmma(tile) = attention.kernel else { unreachable!("{:?} is not in PTX", attention.kernel) };
    let (sizes, keys_resident) = (attention.sizes, attention.pass == AttentionPass::KeyValueGrad);
    let of_queries: Vec<_> =
        [&attention.query].into_iter().chain(attention.backward.iter().map(|back| &back.gradient)).collect();
    let of_keys = vec![&attention.key, &attention.value];
    let (resident, streamed) = if keys_resident { (of_keys, of_queries) } else { (of_queries, of_keys) };
    let unaddressable = || unsupported(step, "an operand that TMA cannot address");

    let (atoms, head_dim) = (FlashTile::atoms(&sizes), sizes.max_head_dim().next_multiple_of(16));
    let columns = if keys_resident { head_dim.min(WIDEST_SLICE) } else { head_dim };
    let (layout, shared_bytes) = shared_memory(tile, atoms, resident.len());
    let [resident_heads, resident_rows] = sizes.resident_rows(attention.pass);
    let (blocks, slices) = (resident_rows.div_ceil(tile.m()), head_dim.div_ceil(columns));
    let head_groups = (resident_heads * 4 * sizes.streamed_rows(attention.pass) * head_dim).div_ceil(HEAD_GROUP_BYTES);
    let head_group = resident_heads.div_ceil(head_groups);
    let filled = context! {
        dtype => attention.query.dtype.name(),
        warpgroups => tile.warpgroups,
        block_n => tile.n,
        stages => tile.stages,
        // Sizes that are not compiled in take a few more registers.
        blocks_per_sm => tile.blocks_per_sm - usize::from(!(hooks.knows(sizes.queries) && hooks.knows(sizes.keys)) && tile.blocks_per_sm > 3),
        keys_resident,
        atoms,
        head_dim,
        columns,
        slices,
        causal => attention.causal,
        grouped => sizes.group > 1,
        group => hooks.divisor(sizes.group),
        heads => hooks.size(sizes.heads),
        queries => hooks.size(sizes.queries),
        keys => hooks.size(sizes.keys),
        resident_heads => hooks.size(resident_heads),
        last_block => hooks.size(blocks - 1),
        head_group => hooks.size(head_group),
        group_blocks => hooks.divisor(head_group * blocks),
        resident_operands => operands(hooks, &resident, WGMMA_ROWS).ok_or_else(unaddressable)?,
        streamed_operands => operands(hooks, &streamed, tile.n).ok_or_else(unaddressable)?,
        scale => scalar_operand(hooks, &attention.scale),
        valid_keys => attention.valid.as_ref().map(|valid| scalar_operand(hooks, valid)),
        mask => attention.mask.as_ref().map(|mask| hooks.access(mask, 1)),
        dropout => attention.dropout.as_ref().map(|dropout| context! {
            seeds => hooks.access(&dropout.seeds, 1),
            threshold => scalar_operand(hooks, &dropout.threshold),
            keep_scale => scalar_operand(hooks, &dropout.keep_scale),
        }),
        backward => attention.backward.as_ref().map(|back| context! {
            row_max => hooks.access(&back.row_maxes, 1),
            row_sum => hooks.access(&back.row_sums, 1),
            delta => hooks.access(&back.deltas, 1),
        }),
        results => results(hooks, step),
        ..layout
    };
    let (blocks, threads) = (resident_heads * blocks * slices, tile.warpgroups * WARPGROUP);
    Ok(KernelSpec { file: "attention.ptx", hooks: filled, blocks, threads, shared_bytes })
}
