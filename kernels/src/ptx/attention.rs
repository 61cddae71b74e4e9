//! The hooks of `attention.ptx`.

use minijinja::{Value, context};
use tefra_plan::hopper::{FlashTile, PANEL, VECTOR, WARPGROUP, WGMMA_ROWS};
use tefra_plan::{Access, Attention, AttentionKernel, AttentionPass, BackendError, Setting, Sizes, Step};

use super::{BARRIER_BYTES, Hooks, KernelSpec, TensorMap, unsupported};
use crate::Parameter;

/// The facts of each other row that go through shared memory; see `attention/scores.ptx`.
const FACTS: usize = 5;

/// The bytes of others that a band of heads sweeps over, which should stay in the L2 cache.
const BAND_BYTES: usize = 12 << 20;

/// The most columns of each gradient that a block which owns keys has registers for.
const WIDEST_SLICE: usize = 128;

fn setting(hooks: &mut Hooks, setting: &Setting) -> Value {
    match setting {
        Setting::Scalar(slot) => context! { scalar => hooks.parameter(Parameter::Scalar32(*slot)) },
        Setting::Memory(access) => context! { scalar => (), access => hooks.access(access, 1) },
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
            width => columns.map_or(0, |columns| columns.count()),
            stores => stores.iter().map(|store| hooks.access(&store.to, width)).collect::<Value>(),
        }
    };
    (0..3).map(result).collect()
}

/// Where things lie in shared memory: the own operands, the ring of stages, the others' facts, and the barriers.
fn shared_memory(tile: FlashTile, panels: usize, own_operands: usize) -> (Value, usize) {
    let [own_bytes, other_bytes] = [WGMMA_ROWS, tile.other].map(|rows| 2 * PANEL * panels * rows);
    let ring = tile.warpgroups * own_operands * own_bytes;
    let (fact_start, fact_bytes) = (ring + tile.stages * 2 * other_bytes, FACTS * tile.other * size_of::<f32>());
    let full = fact_start + tile.warpgroups * 2 * fact_bytes;
    let [empty, arrived] = [1, 2].map(|rings| full + rings * tile.stages * BARRIER_BYTES);
    (context! { own_bytes, other_bytes, ring, fact_start, fact_bytes, full, empty, arrived }, arrived + BARRIER_BYTES)
}

pub(super) fn attention(hooks: &mut Hooks, step: &Step, core: &Attention) -> Result<KernelSpec, BackendError> {
    let AttentionKernel::Wgmma(tile) = core.kernel else { unreachable!("{:?} is not in PTX", core.kernel) };
    let (sizes, owns_keys) = (core.sizes, core.pass == AttentionPass::KeyValueGrad);
    let of_queries: Vec<_> = [&core.query].into_iter().chain(core.backward.iter().map(|back| &back.gradient)).collect();
    let of_keys = vec![&core.key, &core.value];
    let (own, others, swept) =
        if owns_keys { (of_keys, of_queries, sizes.group * sizes.queries) } else { (of_queries, of_keys, sizes.keys) };
    let unaddressable = || unsupported(step, "an operand that TMA cannot address");

    let (panels, width) = (FlashTile::panels(&sizes), sizes.widest().next_multiple_of(16));
    let columns = if owns_keys { width.min(WIDEST_SLICE) } else { width };
    let (layout, shared_bytes) = shared_memory(tile, panels, own.len());
    let [own_heads, own_rows] = sizes.owners(core.pass);
    let (blocks, slices) = (own_rows.div_ceil(tile.own()), width.div_ceil(columns));
    let bands = (own_heads * 4 * swept * width).div_ceil(BAND_BYTES);
    let band = own_heads.div_ceil(bands);
    let filled = context! {
        dtype => core.query.dtype.name(),
        warpgroups => tile.warpgroups,
        other => tile.other,
        stages => tile.stages,
        // Sizes that are not compiled in take a few more registers.
        resident => tile.resident - usize::from(hooks.sizes == Sizes::RunTime && tile.resident > 3),
        owns_keys,
        panels,
        width,
        columns,
        slices,
        causal => core.causal,
        grouped => sizes.group > 1,
        group => hooks.divisor(sizes.group),
        heads => hooks.size(sizes.heads),
        queries => hooks.size(sizes.queries),
        keys => hooks.size(sizes.keys),
        own_heads => hooks.size(own_heads),
        last_block => hooks.size(blocks - 1),
        band => hooks.size(band),
        band_blocks => hooks.divisor(band * blocks),
        own_operands => operands(hooks, &own, WGMMA_ROWS).ok_or_else(unaddressable)?,
        other_operands => operands(hooks, &others, tile.other).ok_or_else(unaddressable)?,
        scale => setting(hooks, &core.scale),
        counted => core.valid.as_ref().map(|valid| setting(hooks, valid)),
        mask => core.mask.as_ref().map(|mask| hooks.access(mask, 1)),
        dropout => core.dropout.as_ref().map(|dropout| context! {
            seeds => hooks.access(&dropout.seeds, 1),
            threshold => setting(hooks, &dropout.threshold),
            boost => setting(hooks, &dropout.boost),
        }),
        backward => core.backward.as_ref().map(|back| context! {
            peak => hooks.access(&back.peaks, 1),
            total => hooks.access(&back.totals, 1),
            delta => hooks.access(&back.deltas, 1),
        }),
        results => results(hooks, step),
        ..layout
    };
    let (blocks, threads) = (own_heads * blocks * slices, tile.warpgroups * WARPGROUP);
    Ok(KernelSpec { file: "attention.ptx", hooks: filled, blocks, threads, shared_bytes })
}
