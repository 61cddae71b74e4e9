//! The rules that span several blocks. The parser checks that no figure is zero.

use std::collections::BTreeMap;
use std::sync::Arc;

use petgraph::algo::tarjan_scc;
use petgraph::graph::{DiGraph, NodeIndex};

use crate::blocks::{BUILT_IN, Blocks};
use crate::error::{Result, Span, suggest};
use crate::syntax::{File, Spanned};
use crate::{Cost, MAX_DEPTH, Space, Topology};

/// Merges a machine's file with its host's, and validates the result.
pub fn merge(files: &[Arc<File>]) -> Result<Blocks> {
    let spaces: Vec<_> = files.iter().flat_map(|file| &file.spaces).collect();
    let topologies: Vec<_> = files.iter().flat_map(|file| &file.topologies).collect();
    let computes = files.iter().flat_map(|file| &file.compute);
    check_unique("Memory", spaces.iter().map(|space| (&space.block.name, &space.span)))?;
    check_unique("Topology", topologies.iter().map(|(topology, _)| (&topology.block.name, &topology.span)))?;
    check_unique("Compute", computes.map(|compute| (&compute.block.name, &compute.span)))?;

    let is_implied = |name: &&str| spaces.iter().all(|space| space.block.name != *name);
    let compute = |file: &Arc<File>| file.compute.as_ref().map(|compute| compute.block.clone());
    let first_memory = files[0].topologies.first().map(|(topology, _)| &topology.block.memory);
    let mut blocks = Blocks {
        spaces: spaces.iter().map(|space| space.block.clone()).collect(),
        implied: BUILT_IN.into_iter().filter(is_implied).map(Space::named).collect(),
        compute: compute(&files[0]),
        host_compute: files[1..].iter().find_map(compute),
        main: first_memory.unwrap_or_else(|| &spaces[0].block.name).clone(),
        ..Blocks::default()
    };
    for (name, span) in files.iter().flat_map(|file| &file.references) {
        if blocks.find(name).is_none() {
            let remedy = suggest(name, blocks.all_spaces().map(|space| space.name.as_str()));
            return Err(span.error(format_args!("the space `{name:.40}` is not declared"), remedy));
        }
    }
    resolve_containment(&mut blocks, &spaces)?;
    spaces.iter().try_for_each(|space| check_fits_parent(&blocks, space))?;
    for (topology, _) in &topologies {
        let visible = visible(&blocks, topology)?;
        blocks.topologies.push(Topology { visible, ..topology.block.clone() });
    }
    check_link_costs(&blocks, &topologies)?;
    blocks.figures = crate::figures::collect_figures(&blocks, files)?;
    Ok(blocks)
}

fn check_unique<'a>(kind: &str, names: impl Iterator<Item = (&'a String, &'a Span)>) -> Result<()> {
    let mut seen = BTreeMap::new();
    for (name, span) in names {
        if let Some(first) = seen.insert(name, span) {
            let problem = format!("`{kind} {name}` is declared twice, first at {}", first.location());
            return Err(span.error(problem, "rename or remove one of them"));
        }
    }
    Ok(())
}

/// Checks that `within` forms a forest of bounded depth. A space with no scope of its own inherits its parent's.
fn resolve_containment(blocks: &mut Blocks, declared: &[&Spanned<Space>]) -> Result<()> {
    let mut graph = DiGraph::<&Space, ()>::new();
    let nodes: BTreeMap<_, _> = blocks.all_spaces().map(|space| (&space.name, graph.add_node(space))).collect();
    for space in &blocks.spaces {
        if let Some(parent) = &space.within {
            graph.add_edge(nodes[&space.name], nodes[parent], ());
        }
    }
    let mut resolved: Vec<_> = graph.node_weights().map(|space| (space.scope, 1)).collect();
    // Components come in reverse topological order, so a parent comes before its children.
    for component in tarjan_scc(&graph) {
        let node: NodeIndex = *component.iter().min().expect("no component is empty");
        let Some(parent) = graph.neighbors(node).next() else { continue };
        let space = declared[node.index()];
        if component.contains(&parent) {
            let cycle = blocks.ancestors(&space.block.name).take(component.len() + 1);
            let problem =
                format!("`within` forms a cycle: {}", Vec::from_iter(cycle.map(|space| &*space.name)).join(" in "));
            return Err(space.field("within").error(problem, "remove `within` from the outermost space"));
        }
        let (inherited, depth) = resolved[parent.index()];
        if depth == MAX_DEPTH {
            return Err(space.field("within").error(format_args!("spaces nest over {MAX_DEPTH} deep"), "join some"));
        }
        let scope = if space.fields.contains_key("scope") { space.block.scope } else { inherited };
        resolved[node.index()] = (scope, depth + 1);
    }
    blocks.spaces.iter_mut().zip(resolved).for_each(|(space, (scope, _))| space.scope = scope);
    Ok(())
}

fn check_fits_parent(blocks: &Blocks, space: &Spanned<Space>) -> Result<()> {
    let Space { name, capacity, scope, .. } = &space.block;
    for ancestor in blocks.ancestors(name).skip(1) {
        if let Some((own, other)) = capacity.zip(ancestor.capacity).filter(|(own, other)| own > other) {
            let problem = format!("`{name}` holds {own}, more than the {other} of `{}` around it", ancestor.name);
            return Err(space.field("capacity").error(problem, "give the capacity of one replica, or mend `within`"));
        }
        if let Some(span) = space.fields.get("scope").filter(|_| *scope < ancestor.scope) {
            let problem = format!("`{name}` has scope {scope}, wider than `{}` around it", ancestor.name);
            return Err(span.error(problem, format_args!("use {} or a narrower one", ancestor.scope)));
        }
    }
    Ok(())
}

fn visible(blocks: &Blocks, topology: &Spanned<Topology>) -> Result<Vec<String>> {
    let Topology { memory, visible, .. } = &topology.block;
    match topology.fields.get("visible") {
        Some(_) if visible.contains(memory) => Ok(visible.clone()),
        Some(span) => {
            Err(span.error("the main space is not visible", format_args!("add `Memory::{memory}` to the list")))
        }
        None => {
            let is_within = |space: &&Space| blocks.ancestors(&space.name).any(|other| other.name == *memory);
            Ok(blocks.all_spaces().filter(is_within).map(|space| space.name.clone()).collect())
        }
    }
}

fn check_link_costs(blocks: &Blocks, topologies: &[&(Spanned<Topology>, Vec<Span>)]) -> Result<()> {
    let mut seen = BTreeMap::new();
    for (topology, link_spans) in topologies {
        for (link, span) in topology.block.links.iter().zip(link_spans) {
            let (from, to, owner) = (&link.from, &link.to, &topology.block.name);
            if from == to {
                return Err(span.error(format_args!("`{from}` transfers to itself"), "remove the transfer"));
            }
            // Two topologies may both describe the link between them, if they agree.
            if let Some((first, cost, other)) = seen.insert((from, to), (span, link.cost, owner))
                && (cost != link.cost || other == owner)
            {
                let problem = format!("the transfer {from} -> {to} is declared twice, first at {}", first.location());
                return Err(span.error(problem, "keep one, so that it has one cost"));
            }
            if link.cost != Cost::Containment && crate::route::containment_time(blocks, from, to, 1).is_ok() {
                let problem = format!("the transfer {from} -> {to} has two costs: its own, and that of its spaces");
                return Err(span.error(problem, "remove what follows `:`, or a space's bandwidth"));
            }
        }
    }
    Ok(())
}
