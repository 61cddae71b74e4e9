//! Joins a kernel with one that reads its results. That works when each position of the reader needs only what the same
//! position of the writer has in its registers, once the element-wise one of the two has taken the other's order.

use tefra_plan::{Access, Instr, KernelKind, Kind, Store, Strides};

use crate::kernel::{Kernel, Work};
use crate::layout::{Reorder, join};

const ELSEWHERE: &str = "it reads other positions than the one that it computes";

/// The store of `writer` that an access reads.
fn source<'a>(writer: &'a Kernel, access: &Access) -> Option<&'a Store> {
    writer.stores.iter().find(|store| store.to.buffer == access.buffer)
}

/// The reader's loads of the writer's results, those per element first.
fn links<'a>(writer: &'a Kernel, reader: &'a Kernel) -> Vec<(&'a Access, &'a Store)> {
    let mut links: Vec<_> = reader.body.accesses().filter_map(|load| Some((load, source(writer, load)?))).collect();
    links.sort_by_key(|(_, store)| store.per_row);
    links
}

/// An element-wise reader in the writer's order.
fn follow_writer(writer: &Kernel, reader: &Kernel, read: &Strides, store: &Store) -> Option<Kernel> {
    if reader.count() == writer.count() {
        return reader.reordered(&Reorder::between(read, &store.to.axes[0])?, 1, &writer.axes);
    }
    if !store.per_row || reader.count() != writer.axes[0] {
        return None;
    }
    let per_row = &store.to.axes[0].split(&writer.axes)?[0];
    let mut reader = reader.reordered(&Reorder::between(read, per_row)?, writer.axes[1], &writer.axes)?;
    reader.stores.iter_mut().for_each(|store| store.per_row = true);
    Some(reader)
}

/// Both kernels over the same positions, in the same order.
fn align(writer: &Kernel, reader: &Kernel) -> Result<(Kernel, Kernel), &'static str> {
    let links = links(writer, reader);
    let &(load, store) = links.first().ok_or("it must wait for that kernel to finish")?;
    match (&writer.core, &reader.core) {
        (_, KernelKind::Map) => {
            Ok((writer.clone(), follow_writer(writer, reader, &load.axes[0], store).ok_or(ELSEWHERE)?))
        }
        (KernelKind::Map, _) if writer.count() == reader.count() => {
            let reorder = Reorder::between(&store.to.axes[0], &load.axes[0]).ok_or(ELSEWHERE)?;
            Ok((writer.reordered(&reorder, 1, &reader.axes).ok_or(ELSEWHERE)?, reader.clone()))
        }
        (KernelKind::Rows(first), KernelKind::Rows(second)) if first == second && writer.axes == reader.axes => {
            Ok((writer.clone(), reader.clone()))
        }
        (KernelKind::Map, _) | (KernelKind::Rows(_), KernelKind::Rows(_)) => Err(ELSEWHERE),
        _ => Err("each of the two has a tiling of its own"),
    }
}

/// An attention that also stores one of its results where `reader` would copy it. So the gradients of queries, keys and
/// values that were cut from one projection go straight into the gradient of that.
fn redirect(writer: &Kernel, reader: &Kernel) -> Option<Kernel> {
    let (KernelKind::Map, [Instr { kind: Kind::Load(load), .. }], [copy]) =
        (&reader.core, &reader.body.instrs[..], &reader.stores[..])
    else {
        return None;
    };
    let result =
        source(writer, load).filter(|result| result.to.offset == load.offset && load.dtype == copy.to.dtype)?;
    let walk = Reorder::between(&load.axes[0], &join(&result.to.axes))?.apply(&copy.to.axes[0])?;
    let axes = walk.split(&result.to.axes.iter().map(Strides::count).collect::<Vec<_>>())?;
    let mut merged = writer.clone();
    merged.stores.push(Store { to: Access { axes, ..copy.to.clone() }, ..*result });
    merged.after.extend(&reader.after);
    merged.body.nodes.extend(&reader.body.nodes);
    Some(merged)
}

/// One kernel that does the work of both, and still has all their stores; or else why there is none.
pub fn merge(work: &Work, writer: &Kernel, reader: &Kernel) -> Result<Kernel, &'static str> {
    let gathered = reader
        .body
        .instrs
        .iter()
        .filter_map(|instr| if let Kind::Gather { from, .. } = &instr.kind { Some(from) } else { None });
    if reader.core.accesses().into_iter().chain(gathered).any(|access| source(writer, access).is_some()) {
        return Err(ELSEWHERE);
    }
    if [writer, reader].iter().any(|kernel| matches!(kernel.core, KernelKind::Custom { .. })) {
        return Err("nothing is fused into a custom kernel");
    }
    if writer.is_split() || reader.is_split() {
        return Err("a sum is split among workers, whose parts meet in memory");
    }
    if links(writer, reader).iter().any(|(load, _)| work.buffer(load.buffer).writers.len() > 1) {
        return Err("several kernels write what it reads");
    }
    if matches!(writer.core, KernelKind::Attention(_)) {
        return redirect(writer, reader).ok_or("attention has no epilogue, and can take in only a copy");
    }
    let (mut merged, reader) = align(writer, reader)?;
    if links(&merged, &reader).iter().any(|(load, store)| **load != store.to) {
        return Err(ELSEWHERE);
    }

    let leads = reader.core != KernelKind::Map
        || (merged.core == KernelKind::Map && reader.body.arithmetic() > merged.body.arithmetic());
    let stores = &merged.stores;
    let moved =
        merged.body.append(&reader.body, |load| stores.iter().find(|store| store.to == *load).map(|store| store.value));
    merged.stores.extend(reader.stores.into_iter().map(|store| Store { value: moved[store.value.index()], ..store }));
    merged.after.extend(reader.after);
    merged.notes.extend(reader.notes);
    if leads {
        (merged.core, merged.main) = (reader.core, reader.main);
    }
    Ok(merged)
}
