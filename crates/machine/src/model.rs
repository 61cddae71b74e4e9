//! A validated machine: loading one, and queries about its spaces.

use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use serde::Serialize;

use crate::blocks::{BUILT_IN, Blocks};
use crate::error::{Result, Source, suggest};
use crate::syntax::File;
use crate::{Bytes, Compute, MAX_FILE_BYTES, MachineError, Managed, Scope, Space, Topology, parser, validate};

/// A validated machine file, with its host's if it has one. It is cheap to clone, and displays as a file that reads back equal.
#[derive(Clone, Debug, Serialize)]
pub struct Machine {
    pub(crate) name: Arc<str>,
    #[serde(flatten)]
    pub(crate) blocks: Arc<Blocks>,
    #[serde(skip)]
    pub(crate) files: Vec<Arc<File>>,
    #[serde(skip)]
    pub(crate) is_as_measured: bool,
}

impl PartialEq for Machine {
    fn eq(&self, other: &Self) -> bool {
        self.blocks == other.blocks
    }
}

fn too_large(name: &str) -> MachineError {
    let problem = format!("{name} has over {MAX_FILE_BYTES} bytes, the most that a machine file may have");
    MachineError::new(problem, "check that it is the right file")
}

impl Machine {
    /// The space of the host's memory, from which tensors are uploaded.
    pub const HOST_MEMORY: &str = BUILT_IN[0];

    /// The names of the machines that are built in.
    pub fn fleet() -> impl Iterator<Item = &'static str> {
        tefra_fleet::MACHINES.iter().map(|(name, _)| *name)
    }

    /// The machine of the fleet with this name, or else the file at this path. Write `./h100` for a file of that name.
    pub fn load(machine: impl AsRef<Path>) -> Result<Self> {
        let (path, name) = (machine.as_ref(), machine.as_ref().to_string_lossy());
        if let Some((name, text)) = tefra_fleet::MACHINES.iter().find(|(known, _)| *known == name) {
            return Self::parse(name, text);
        }
        let mut bytes = Vec::new();
        let read =
            std::fs::File::open(path).and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes));
        if let Err(cause) = read {
            let problem = format!("`{name}` is no name in the fleet, and cannot be read as a file: {cause}");
            return Err(MachineError::new(problem, suggest(&name, Self::fleet())));
        }
        if bytes.len() > MAX_FILE_BYTES {
            return Err(too_large(&name));
        }
        Self::parse(&name, &encoding_rs::UTF_8.decode(&bytes).0)
    }

    /// Parses and validates a file's text. Errors and reports call it `name`.
    pub fn parse(name: &str, text: &str) -> Result<Self> {
        if text.len() > MAX_FILE_BYTES {
            return Err(too_large(name));
        }
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        let source = Arc::new(Source { name: crate::error::printable(name), text });
        Self::from_files(&source.name, vec![Arc::new(parser::parse(&source)?)])
    }

    /// This machine in a host. A name that both declare is an error.
    pub fn with_host(&self, host: &Self) -> Result<Self> {
        let joined = Self::from_files(&self.name, [&self.files[..], &host.files].concat())?;
        Ok(if self.is_as_measured { joined.as_measured() } else { joined })
    }

    /// The comment with which its file begins, on one line.
    pub fn title(&self) -> Option<String> {
        self.files[0].title.clone()
    }

    pub(crate) fn from_files(name: &str, files: Vec<Arc<File>>) -> Result<Self> {
        Ok(Self { name: name.into(), blocks: Arc::new(validate::merge(&files)?), files, is_as_measured: false })
    }

    /// The name in the fleet, or the path.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The declared spaces, the host's last.
    pub fn spaces(&self) -> &[Space] {
        &self.blocks.spaces
    }

    /// The topologies. The first is the device's.
    pub fn topologies(&self) -> &[Topology] {
        &self.blocks.topologies
    }

    /// The device's rates and latencies.
    pub fn compute(&self) -> Option<&Compute> {
        self.blocks.compute.as_ref()
    }

    /// A declared or built-in space, as `HBM` or `Memory::HBM`.
    pub fn space(&self, name: &str) -> Result<&Space> {
        let name = name.strip_prefix("Memory::").unwrap_or(name);
        self.blocks.find(name).ok_or_else(|| {
            let known = self.blocks.all_spaces().map(|space| space.name.as_str());
            MachineError::new(format_args!("{} has no space `{name}`", self.name), suggest(name, known))
        })
    }

    /// Where the device's tensors live: the `memory` of the file's first topology, or else its first space.
    pub fn main(&self) -> &Space {
        self.blocks.find(&self.blocks.main).expect("a valid machine has its main space")
    }

    /// Whether a space is the main one, or within it.
    #[doc(hidden)]
    pub fn is_local(&self, space: &Space) -> bool {
        self.blocks.ancestors(&space.name).any(|other| other.name == self.blocks.main)
    }

    /// A workgroup's shared memory: the smallest space within the main one that a multiprocessor or a workgroup has to
    /// itself, and that is no cache. A machine that has one is planned for as a GPU.
    pub fn shared_memory(&self) -> Option<&Space> {
        let is_shared = |space: &&Space| {
            matches!(space.scope, Scope::Sm | Scope::Cta)
                && space.managed != Some(Managed::Cached)
                && self.is_local(space)
        };
        self.spaces().iter().filter(is_shared).min_by_key(|space| space.capacity.unwrap_or(Bytes(u64::MAX)))
    }

    /// The number of multiprocessors: the replicas of the shared memory, or of the nearest space around it that has any.
    pub fn multiprocessors(&self) -> Option<u64> {
        let around = self.blocks.ancestors(&self.shared_memory()?.name);
        let of_units = around.filter(|space| space.scope != Scope::Device && space.replicas.is_some());
        of_units.min_by_key(|space| space.scope)?.replicas
    }

    /// Whether the device allows the dtype with this name.
    pub fn allows(&self, dtype: &str) -> bool {
        let own = self.topologies().iter().find(|topology| topology.memory == self.blocks.main);
        own.and_then(|topology| topology.dtypes.as_ref()).is_none_or(|dtypes| dtypes.iter().any(|name| name == dtype))
    }
}
