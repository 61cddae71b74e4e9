//! Producer-consumer fusion. It applies when each position of the consumer needs only what the same position of the
//! producer has in registers, once the element-wise one of the two has taken on the other's iteration order.

use std::borrow::Cow;

use tefra_plan::{Access, Instr, KernelKind, Kind, Store, Strides};

use crate::kernel::{KernelIr, PendingKernel};
use crate::layout::{Reorder, join};

const ELSEWHERE: &str = "it reads other positions than the one that it computes";

/// The store of `producer` that an access reads.
fn source<'a>(producer: &'a PendingKernel, access: &Access) -> Option<&'a Store> {
    producer.stores.iter().find(|store| store.to.buffer == access.buffer)
}

/// The consumer's loads of the producer's results.
fn fused_loads<'a>(
    producer: &'a PendingKernel,
    consumer: &'a PendingKernel,
) -> impl Iterator<Item = (&'a Access, &'a Store)> {
    consumer.expr.accesses().filter_map(|load| Some((load, source(producer, load)?)))
}

/// An element-wise consumer in the producer's order.
fn in_producer_order<'a>(
    producer: &PendingKernel,
    consumer: &'a PendingKernel,
    read: &Strides,
    store: &Store,
) -> Option<Cow<'a, PendingKernel>> {
    if consumer.count() == producer.count() {
        return consumer.reordered(&Reorder::between(read, &store.to.axes[0])?, 1, &producer.axes);
    }
    if !store.per_row || consumer.count() != producer.axes[0] {
        return None;
    }
    let per_row = &store.to.axes[0].split(&producer.axes)?[0];
    let mut consumer = consumer.reordered(&Reorder::between(read, per_row)?, producer.axes[1], &producer.axes)?;
    consumer.to_mut().stores.iter_mut().for_each(|store| store.per_row = true);
    Some(consumer)
}

/// Both kernels over the same positions, in the same order.
fn align<'a>(
    producer: &'a PendingKernel,
    consumer: &'a PendingKernel,
) -> Result<[Cow<'a, PendingKernel>; 2], &'static str> {
    let leading = fused_loads(producer, consumer).min_by_key(|(_, store)| store.per_row);
    let (load, store) = leading.ok_or("it must wait for that kernel to finish")?;
    match (&producer.kind, &consumer.kind) {
        (_, KernelKind::Elementwise) => {
            let consumer = in_producer_order(producer, consumer, &load.axes[0], store).ok_or(ELSEWHERE)?;
            Ok([Cow::Borrowed(producer), consumer])
        }
        (KernelKind::Elementwise, _) if producer.count() == consumer.count() => {
            let reorder = Reorder::between(&store.to.axes[0], &load.axes[0]).ok_or(ELSEWHERE)?;
            Ok([producer.reordered(&reorder, 1, &consumer.axes).ok_or(ELSEWHERE)?, Cow::Borrowed(consumer)])
        }
        (KernelKind::Reduce(first), KernelKind::Reduce(second))
            if first == second && producer.axes == consumer.axes =>
        {
            Ok([producer, consumer].map(Cow::Borrowed))
        }
        (KernelKind::Elementwise, _) | (KernelKind::Reduce(_), KernelKind::Reduce(_)) => Err(ELSEWHERE),
        _ => Err("each of the two has a tiling of its own"),
    }
}

/// An attention that also stores one of its results where `consumer` would copy it. So the gradients of queries, keys
/// and values that were sliced from one projection go straight into the gradient of that.
fn fuse_copy_into_attention(producer: &PendingKernel, consumer: &PendingKernel) -> Option<PendingKernel> {
    let (KernelKind::Elementwise, [Instr { kind: Kind::Load(load), .. }], [copy]) =
        (&consumer.kind, &consumer.expr.instrs[..], &consumer.stores[..])
    else {
        return None;
    };
    let result =
        source(producer, load).filter(|result| result.to.offset == load.offset && load.dtype == copy.to.dtype)?;
    let strides = Reorder::between(&load.axes[0], &join(&result.to.axes))?.apply(&copy.to.axes[0])?;
    let axes = strides.split(&result.to.axes.iter().map(Strides::count).collect::<Vec<_>>())?;
    let mut merged = producer.clone();
    merged.stores.push(Store { to: Access { axes, ..copy.to.clone() }, ..*result });
    merged.after.extend(&consumer.after);
    merged.expr.nodes.extend_from_slice(&consumer.expr.nodes);
    Some(merged)
}

/// Why two kernels cannot be merged, as far as a glance shows.
pub fn can_merge(ir: &KernelIr, producer: &PendingKernel, consumer: &PendingKernel) -> Result<(), &'static str> {
    let gathered = consumer
        .expr
        .instrs
        .iter()
        .filter_map(|instr| if let Kind::Gather { from, .. } = &instr.kind { Some(from) } else { None });
    if consumer.kind.accesses().into_iter().chain(gathered).any(|access| source(producer, access).is_some()) {
        return Err(ELSEWHERE);
    }
    if [producer, consumer].iter().any(|kernel| matches!(kernel.kind, KernelKind::Custom { .. })) {
        return Err("nothing is fused into a custom kernel");
    }
    if [producer, consumer].iter().any(|kernel| matches!(kernel.kind, KernelKind::Loop(_))) {
        return Err("a loop has no epilogue, and reads only memory");
    }
    if [producer, consumer].iter().any(|kernel| matches!(kernel.kind, KernelKind::Routine(_))) {
        return Err("a routine has no epilogue, and reads only memory");
    }
    if producer.is_split() || consumer.is_split() {
        return Err("a sum is split among workers, whose partial sums pass through memory");
    }
    if fused_loads(producer, consumer).any(|(load, _)| ir.buffer(load.buffer).writers.len() > 1) {
        return Err("several kernels write what it reads");
    }
    Ok(())
}

/// One kernel that does the work of both, and still has all their stores; or else why there is none. They must have
/// passed [`can_merge`].
pub fn merge(producer: &PendingKernel, consumer: &PendingKernel) -> Result<PendingKernel, &'static str> {
    if matches!(producer.kind, KernelKind::Attention(_)) {
        return fuse_copy_into_attention(producer, consumer)
            .ok_or("attention has no epilogue, and can absorb only a copy");
    }
    let [producer, consumer] = align(producer, consumer)?;
    if fused_loads(&producer, &consumer).any(|(load, store)| *load != store.to) {
        return Err(ELSEWHERE);
    }

    let mut merged = producer.into_owned();
    if consumer.kind != KernelKind::Elementwise {
        merged.axes.clone_from(&consumer.axes);
    }
    let leads = consumer.kind != KernelKind::Elementwise
        || (merged.kind == KernelKind::Elementwise && consumer.expr.arithmetic() > merged.expr.arithmetic());
    let stores = &merged.stores;
    let moved = merged
        .expr
        .append(&consumer.expr, |load| stores.iter().find(|store| store.to == *load).map(|store| store.value));
    merged
        .stores
        .extend(consumer.stores.iter().map(|store| Store { value: moved[store.value.index()], ..store.clone() }));
    merged.after.extend(&consumer.after);
    merged.notes.extend_from_slice(&consumer.notes);
    if leads || merged.kind == KernelKind::Elementwise {
        merged.position = consumer.position;
    }
    if leads {
        (merged.kind, merged.main) = (consumer.kind.clone(), consumer.main);
    }
    Ok(merged)
}
