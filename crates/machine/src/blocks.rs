//! What a machine file declares.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use crate::units::{Bandwidth, Bytes, Picoseconds, Quantity};

/// The spaces that need no declaration. The first is the host's memory.
pub(crate) const BUILT_IN: [&str; 5] = ["CPU_DRAM", "GPU_HBM", "NPU_HBM", "NIC_RAM", "Remote_HBM"];

/// Declares an enum whose variants are read and displayed as words.
macro_rules! keywords {
    ($(#[$attribute:meta])* $name:ident { $($(#[$variant_attribute:meta])* $variant:ident = $word:literal,)* }) => {
        $(#[$attribute])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
        #[serde(rename_all = "snake_case")]
        #[non_exhaustive]
        pub enum $name { $($(#[$variant_attribute])* $variant,)* }

        impl $name {
            pub(crate) const WORDS: &[(&str, Self)] = &[$(($word, Self::$variant),)*];

            /// In lower case.
            pub fn name(self) -> &'static str {
                Self::WORDS[self as usize].0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.name())
            }
        }
    };
}

keywords! {
    /// What limits some work.
    Bound {
        /// The rate of operations.
        Arithmetic = "arithmetic",
        /// The bandwidth of memory.
        Bandwidth = "bandwidth",
        /// Fixed times: of dispatches and submissions, and of the host's recording.
        Latency = "latency",
        /// A link between spaces.
        Transfer = "transfer",
    }
}

keywords! {
    /// Who shares one copy of a space, widest first.
    #[derive(Default)]
    Scope {
        /// The whole device.
        #[default]
        Device = "device",
        /// One multiprocessor.
        Sm = "sm",
        /// One workgroup.
        Cta = "cta",
        /// One thread.
        Thread = "thread",
    }
}

keywords! {
    /// What fills a space.
    Managed {
        /// The program.
        Explicit = "explicit",
        /// The hardware.
        Cached = "cached",
    }
}

keywords! {
    /// How the stages of a transfer into a space combine.
    #[derive(Default)]
    Crossing {
        /// Their times add up.
        #[default]
        Sequenced = "sequenced",
        /// They overlap, and the slowest counts.
        Streamed = "streamed",
    }
}

/// A `Memory` block.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Space {
    /// Without `Memory::`.
    pub name: String,
    /// The space that contains it.
    pub within: Option<String>,
    /// Of one replica. Without one, there is no limit.
    pub capacity: Option<Bytes>,
    /// Each tensor takes a multiple of this.
    pub granule: Option<Bytes>,
    /// Parsed, but not used.
    pub alignment: Option<Bytes>,
    /// Of one replica.
    pub bandwidth: Option<Bandwidth>,
    /// In hertz.
    pub clock: Option<u64>,
    /// How many copies exist.
    pub replicas: Option<u64>,
    /// What fills it.
    pub managed: Option<Managed>,
    /// Its own, or else its parent's, or else the device.
    pub scope: Scope,
    /// The NUMA node of the host that it is.
    pub node: Option<u32>,
    /// How the stages of a transfer into it combine.
    pub crossing: Crossing,
    /// Whether exceeding the capacity only warns.
    pub overcommit: bool,
}

impl Space {
    pub(crate) fn named(name: &str) -> Self {
        Self { name: name.into(), ..Self::default() }
    }
}

/// Where the cost of a link comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Cost {
    /// The bandwidths of the spaces that it passes.
    Containment,
    /// So many bytes a second.
    Rate(Bytes),
    /// No time, but a weight by which routes are ranked.
    Weight(u64),
    /// It is read in place, for free.
    Shared,
}

/// A `transfer`, in one direction.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Link {
    /// The space that it leaves.
    pub from: String,
    /// The space that it enters.
    pub to: String,
    /// Where its cost comes from.
    pub cost: Cost,
    /// Any of `sync`, `relaxed` and `copy_engine`. They are parsed, but not used.
    pub flags: Vec<String>,
}

/// A `Topology` block.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Topology {
    /// Its name.
    pub name: String,
    /// Its main space.
    pub memory: String,
    /// The spaces that it lists, or else the main one and all within it.
    pub visible: Vec<String>,
    /// The dtypes that it allows; `None` for all.
    pub dtypes: Option<Vec<String>>,
    /// The text of `arch`, `chip`, `offload` and `levels`.
    pub kept: BTreeMap<String, String>,
    /// Its transfers.
    pub links: Vec<Link>,
}

impl Topology {
    pub(crate) fn named(name: &str) -> Self {
        Self { name: name.into(), ..Self::default() }
    }
}

/// A `Compute` block.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Compute {
    /// Its name.
    pub name: String,
    /// Operations a second: of dense GEMMs, under each dtype's name; and under `convolution` and `elementwise`.
    pub rates: BTreeMap<String, u64>,
    /// Under `dispatch`, `product`, `submission`, `record` and `launch`.
    pub latencies: BTreeMap<String, Picoseconds>,
}

impl Compute {
    #[doc(hidden)]
    pub fn named(name: &str) -> Self {
        Self { name: name.into(), ..Self::default() }
    }
}

/// The measurement of a figure.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Measured {
    /// The result.
    pub value: Quantity,
    /// How, and on what.
    pub method: String,
}

/// One declared number that admission or a prediction uses.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Figure {
    /// As `HBM.bandwidth`, `Cores.f32` or `CPU_DRAM -> HBM`.
    pub name: String,
    /// The declared value, which is the one that is used.
    pub value: Quantity,
    /// Where the value comes from.
    pub source: Option<String>,
    /// Its measurement, if the file has one.
    pub measured: Option<Measured>,
}

impl Figure {
    /// Whether its value is a measured one.
    pub fn is_verified(&self) -> bool {
        self.measured.as_ref().is_some_and(|measured| measured.value == self.value)
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.name, self.value)?;
        match &self.measured {
            Some(measured) if !self.is_verified() => write!(f, " (measured: {})", measured.value),
            _ => Ok(()),
        }
    }
}

/// The validated blocks of a machine file and of its host's.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub(crate) struct Blocks {
    pub spaces: Vec<Space>,
    pub topologies: Vec<Topology>,
    pub compute: Option<Compute>,
    pub host_compute: Option<Compute>,
    pub figures: Vec<Figure>,
    pub main: String,
    /// The built-in spaces that no file declares.
    #[serde(skip)]
    pub implied: Vec<Space>,
}

impl Blocks {
    pub fn all_spaces(&self) -> impl Iterator<Item = &Space> {
        self.spaces.iter().chain(&self.implied)
    }

    pub fn find(&self, name: &str) -> Option<&Space> {
        self.all_spaces().find(|space| space.name == name)
    }

    /// The space and its ancestors, innermost first.
    pub fn ancestors<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a Space> + use<'a> {
        std::iter::successors(self.find(name), |space| self.find(space.within.as_ref()?))
    }

    pub fn links(&self) -> impl Iterator<Item = &Link> {
        self.topologies.iter().flat_map(|topology| &topology.links)
    }
}
