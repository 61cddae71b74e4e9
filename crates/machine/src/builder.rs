//! Building a machine in code, from a device's report or from measurements.

use std::sync::Arc;

use crate::error::{Result, Source, Span, printable};
use crate::syntax::{Evidence, File, Spanned};
use crate::{Compute, Cost, Link, Machine, Measured, Quantity, Scope, Space, Topology};

/// The blocks of a machine that has no file. They are validated as a file's are. No figure may be zero.
#[derive(Default)]
#[doc(hidden)]
pub struct MachineBuilder {
    pub title: Option<String>,
    /// The first is the main space.
    pub spaces: Vec<Space>,
    pub compute: Option<Compute>,
    links: Vec<Link>,
    measurements: Vec<(String, Measured)>,
}

impl MachineBuilder {
    /// Adds a space, and returns it for its fields to be set.
    pub fn space(&mut self, name: &str) -> &mut Space {
        self.spaces.push(Space::named(name));
        self.spaces.last_mut().expect("one was just added")
    }

    /// Adds a transfer in one direction.
    pub fn link(&mut self, from: &str, to: &str, cost: Cost) {
        self.links.push(Link { from: from.into(), to: to.into(), cost, flags: Vec::new() });
    }

    /// Records how a figure, such as `HBM.bandwidth`, was measured.
    pub fn measured(&mut self, figure: &str, value: Quantity, method: &str) {
        self.measurements.push((figure.into(), Measured { value, method: printable(method) }));
    }

    /// Validates the machine. Its links go into a topology, which needs a name. Errors and reports call it `name`.
    pub fn build(self, name: &str, topology: Option<&str>) -> Result<Machine> {
        let name = printable(name);
        let span = Span { source: Arc::new(Source { name: name.clone(), text: String::new() }), offset: 0 };
        let link_spans = vec![span.clone(); self.links.len()];
        let memory = self.spaces[0].name.clone();
        let topology = topology.map(|name| Topology { memory, links: self.links, ..Topology::named(name) });
        let space = |space: Space| {
            let mut space = Spanned::new(space, span.clone());
            space.fields.extend((space.block.scope != Scope::Device).then(|| ("scope".into(), span.clone())));
            space
        };
        let evidence = |(figure, measured)| (figure, span.clone(), Evidence::Measured(measured));
        let file = File {
            title: self.title.as_deref().map(printable),
            spaces: self.spaces.into_iter().map(space).collect(),
            topologies: Vec::from_iter(topology.map(|topology| (Spanned::new(topology, span.clone()), link_spans))),
            compute: self.compute.map(|compute| Spanned::new(compute, span.clone())),
            evidence: self.measurements.into_iter().map(evidence).collect(),
            references: Vec::new(),
        };
        Machine::from_files(&name, vec![Arc::new(file)])
    }
}
