//! A machine as a file.

use std::fmt::{self, Display, Formatter};

use crate::{Bandwidth, Compute, Cost, Crossing, Machine, Quantity, Space, Topology};

/// A text as a machine file writes it: in quotes, on one line.
#[doc(hidden)]
pub fn quoted(text: &str) -> String {
    format!("\"{}\"", crate::error::printable(text).replace('\\', "\\\\").replace('"', "\\\""))
}

fn field(f: &mut Formatter<'_>, name: &str, value: Option<impl Display>) -> fmt::Result {
    value.map_or(Ok(()), |value| writeln!(f, "  {name}: {value},"))
}

fn reference(space: &String) -> String {
    format!("Memory::{space}")
}

fn space(f: &mut Formatter<'_>, space: &Space) -> fmt::Result {
    writeln!(f, "Memory {} {{", space.name)?;
    field(f, "within", space.within.as_ref().map(reference))?;
    field(f, "capacity", space.capacity)?;
    field(f, "granule", space.granule)?;
    field(f, "alignment", space.alignment)?;
    field(f, "bandwidth", space.bandwidth.map(Quantity::Bandwidth))?;
    field(f, "clock", space.clock.map(Quantity::Hertz))?;
    field(f, "replicas", space.replicas)?;
    field(f, "managed", space.managed)?;
    field(f, "scope", Some(space.scope))?;
    field(f, "node", space.node)?;
    field(f, "crossing", Some(space.crossing).filter(|crossing| *crossing != Crossing::Sequenced))?;
    writeln!(f, "{}}}", if space.overcommit { "  overcommit,\n" } else { "" })
}

fn topology(f: &mut Formatter<'_>, topology: &Topology) -> fmt::Result {
    let list = |items: &[String]| format!("[{}]", items.join(", "));
    writeln!(f, "Topology {} {{", topology.name)?;
    topology.kept.iter().try_for_each(|(name, text)| field(f, name, Some(text)))?;
    field(f, "memory", Some(reference(&topology.memory)))?;
    field(f, "visible", Some(list(&topology.visible.iter().map(reference).collect::<Vec<_>>())))?;
    field(f, "dtypes", topology.dtypes.as_deref().map(list))?;
    for link in &topology.links {
        write!(f, "  transfer {} -> {}", reference(&link.from), reference(&link.to))?;
        match link.cost {
            Cost::Containment => Ok(()),
            Cost::Rate(rate) => write!(f, " : {}", Quantity::Bandwidth(Bandwidth::PerSecond(rate))),
            Cost::Weight(weight) => write!(f, " : {weight}"),
            Cost::Shared => f.write_str(" : shared"),
        }?;
        link.flags.iter().try_for_each(|flag| write!(f, " {flag}"))?;
        writeln!(f, ",")?;
    }
    writeln!(f, "}}")
}

fn compute(f: &mut Formatter<'_>, compute: &Compute) -> fmt::Result {
    writeln!(f, "Compute {} {{", compute.name)?;
    compute.rates.iter().try_for_each(|(name, &rate)| field(f, name, Some(Quantity::Rate(rate))))?;
    compute.latencies.iter().try_for_each(|(name, &time)| field(f, name, Some(Quantity::Time(time))))?;
    writeln!(f, "}}")
}

/// A host's `Compute` block is left out, as a file has one.
impl Display for Machine {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.title().map_or(Ok(()), |title| writeln!(f, "// {title}"))?;
        self.spaces().iter().try_for_each(|each| space(f, each))?;
        self.topologies().iter().try_for_each(|each| topology(f, each))?;
        self.compute().map_or(Ok(()), |each| compute(f, each))?;

        let is_of_host = |name: &str| {
            let mut fields = self.blocks.host_compute.iter().flat_map(|host| {
                host.rates.keys().chain(host.latencies.keys()).map(|field| format!("{}.{field}", host.name))
            });
            fields.any(|field| field == name)
        };
        let mut evidence = String::new();
        for figure in self.figures().iter().filter(|figure| !is_of_host(&figure.name)) {
            if let Some(source) = &figure.source {
                evidence += &format!("  source [{}]: {},\n", figure.name, quoted(source));
            }
            if let Some(measured) = &figure.measured {
                evidence += &format!("  measured {}: {} {},\n", figure.name, measured.value, quoted(&measured.method));
            }
        }
        if evidence.is_empty() { Ok(()) } else { writeln!(f, "Evidence {{\n{evidence}}}") }
    }
}
