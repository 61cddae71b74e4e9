//! Where each figure comes from, and whether anyone has measured it.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::blocks::Blocks;
use crate::error::{Result, suggest};
use crate::syntax::{Evidence, File};
use crate::{Bandwidth, Bytes, Cost, Figure, Machine, Picoseconds, Quantity};

/// Replaces each figure by what `visitor` returns for its name and value.
fn map_figures(blocks: &mut Blocks, mut visitor: impl FnMut(String, Quantity) -> Quantity) {
    for space in &mut blocks.spaces {
        let mut visit_field = |field, value| visitor(format!("{}.{field}", space.name), value);
        space.capacity = space.capacity.map(|size| Bytes(visit_field("capacity", Quantity::Size(size)).number()));
        space.bandwidth = space.bandwidth.map(|old| match visit_field("bandwidth", Quantity::Bandwidth(old)) {
            Quantity::Bandwidth(new) => new,
            _ => old,
        });
        space.clock = space.clock.map(|clock| visit_field("clock", Quantity::Hertz(clock)).number());
        space.replicas = space.replicas.map(|count| visit_field("replicas", Quantity::Count(count)).number());
    }
    for link in blocks.topologies.iter_mut().flat_map(|topology| &mut topology.links) {
        if let Cost::Rate(rate) = &mut link.cost {
            let value = Quantity::Bandwidth(Bandwidth::PerSecond(*rate));
            *rate = Bytes(visitor(format!("{} -> {}", link.from, link.to), value).number());
        }
    }
    for compute in blocks.compute.iter_mut().chain(&mut blocks.host_compute) {
        for (field, rate) in &mut compute.rates {
            *rate = visitor(format!("{}.{field}", compute.name), Quantity::Rate(*rate)).number();
        }
        for (field, time) in &mut compute.latencies {
            *time = Picoseconds(visitor(format!("{}.{field}", compute.name), Quantity::Time(*time)).number());
        }
    }
}

/// Every figure, with what the files' evidence says about it.
pub(crate) fn collect_figures(blocks: &Blocks, files: &[Arc<File>]) -> Result<Vec<Figure>> {
    let (mut figures, mut indices) = (Vec::new(), BTreeMap::new());
    map_figures(&mut blocks.clone(), |name, value| {
        indices.entry(name.clone()).or_insert_with(|| {
            figures.push(Figure { name, value, source: None, measured: None });
            figures.len() - 1
        });
        value
    });
    for (name, span, evidence) in files.iter().flat_map(|file| &file.evidence) {
        let Some(&index) = indices.get(name) else {
            let remedy = suggest(name, indices.keys().map(String::as_str));
            return Err(span.error(format_args!("the figure `{name:.80}` is not declared"), remedy));
        };
        let is_repeated = match evidence {
            Evidence::Source(text) => figures[index].source.replace(text.clone()).is_some(),
            Evidence::Measured(measured) => figures[index].measured.replace(measured.clone()).is_some(),
        };
        if is_repeated {
            return Err(span.error(format_args!("`{name}` has this kind of evidence twice"), "keep one"));
        }
    }
    Ok(figures)
}

impl Machine {
    /// Its capacities, bandwidths, clocks, replicas, rates and latencies.
    pub fn figures(&self) -> &[Figure] {
        &self.blocks.figures
    }

    /// The same machine, with measured values in place of the declared ones.
    #[must_use]
    pub fn as_measured(&self) -> Self {
        let mut blocks = Blocks::clone(&self.blocks);
        for figure in &mut blocks.figures {
            figure.value = figure.measured.as_ref().map_or(figure.value, |measured| measured.value);
        }
        let values: BTreeMap<_, _> = blocks.figures.iter().map(|figure| (figure.name.clone(), figure.value)).collect();
        map_figures(&mut blocks, |name, _| values[&name]);
        Self { blocks: Arc::new(blocks), is_as_measured: true, ..self.clone() }
    }

    /// Describes each of the named figures that is not verified.
    pub fn unverified<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> Vec<String> {
        let names: Vec<_> = names.into_iter().collect();
        let used = self.figures().iter().filter(|figure| names.contains(&figure.name.as_str()));
        used.filter(|figure| !figure.is_verified()).map(Figure::to_string).collect()
    }
}
