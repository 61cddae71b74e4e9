//! A file's definitions.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tefra_decisions::Explanation;
use tefra_graph::{DType, Node, Site};
use tefra_runtime::Result;

use crate::format::framing::{Frames, Tensors};
use crate::format::{self, Call, Frame, Id, Nanos, Start};
use crate::host_tensor::HostTensor;

/// The definitions of one kind.
pub struct IdMap<T>(FxHashMap<Id, T>);

impl<T> Default for IdMap<T> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<T> IdMap<T> {
    fn define(&mut self, id: Id, value: T) -> Result<(), String> {
        self.0.insert(id, value).map_or(Ok(()), |_| Err(format!("it defines id {id} again")))
    }

    pub fn get(&self, id: Id, what: &str) -> Result<&T, String> {
        self.0.get(&id).ok_or_else(|| format!("it refers to {what} {id}, which the file does not define"))
    }

    pub fn values(&self) -> impl ExactSizeIterator<Item = &T> {
        self.0.values()
    }
}

/// Where a tensor is, and enough to check a use of it.
pub struct TensorEntry {
    offset: u64,
    pub bytes: usize,
    /// Whether every byte is 0 or 1.
    could_be_bools: bool,
}

#[derive(Default)]
pub struct Catalog {
    pub start: Option<Start>,
    pub end: Option<Nanos>,
    pub training: bool,
    pub rank: Option<format::Rank>,
    pub devices: IdMap<format::Device>,
    pub sites: IdMap<Site>,
    pub graphs: IdMap<Vec<Node>>,
    pub site_lists: IdMap<Arc<[Site]>>,
    pub calls: IdMap<Call>,
    /// Each with the least number of nodes that its graph must have.
    pub plans: IdMap<(Arc<Explanation>, usize)>,
    pub tensors: IdMap<TensorEntry>,
    /// Sites may be defined again, so their lists wait for the end of the file.
    unresolved: IdMap<Vec<Id>>,
}

impl Catalog {
    pub fn add(&mut self, frame: Frame, offset: u64) -> Result<(), String> {
        if self.end.is_some() {
            return Err("it comes after the frame that ends the trace".into());
        }
        if self.start.is_some() == matches!(frame, Frame::Start(_)) {
            return Err("the first frame, and no other, must start the trace".into());
        }
        match frame {
            Frame::Start(start) => self.start = Some(start),
            Frame::End(at) => self.end = Some(at),
            Frame::Training(()) => self.training = true,
            Frame::Rank(rank) if rank.rank >= rank.ranks => return Err("its rank is not among its ranks".into()),
            Frame::Rank(rank) => self.rank = Some(rank),
            Frame::Device((id, device)) => self.devices.define(id, device)?,
            Frame::Site((id, site)) => drop(self.sites.0.insert(id, (&site).into())),
            Frame::Graph((id, nodes)) => {
                self.graphs.define(id, nodes.into_iter().map(Node::try_from).collect::<Result<_, _>>()?)?;
            }
            Frame::Sites((id, sites)) => self.unresolved.define(id, sites)?,
            Frame::Call((id, call)) => self.calls.define(id, call)?,
            Frame::Plan((id, plan)) => {
                let (explanation, nodes) = plan.read()?;
                self.plans.define(id, (Arc::new(explanation), nodes))?;
            }
            Frame::Tensor(id, elements) => {
                let could_be_bools = elements.iter().all(|&byte| byte <= 1);
                self.tensors.define(id, TensorEntry { offset, bytes: elements.len(), could_be_bools })?;
            }
            _ => {}
        }
        Ok(())
    }

    /// Finishes the catalog, once it has seen every frame.
    pub fn resolve(&mut self) -> Result<(), String> {
        for (id, sites) in std::mem::take(&mut self.unresolved.0) {
            let sites = sites.into_iter().map(|site| self.sites.get(site, "site").copied());
            self.site_lists.define(id, sites.collect::<Result<_, _>>()?)?;
        }
        Ok(())
    }

    /// Checks that a tensor can be the value of a node.
    pub fn check_tensor(&self, id: Id, node: &Node) -> Result<(), String> {
        let (entry, needed) = (self.tensors.get(id, "tensor")?, node.count() * node.dtype.size());
        if entry.bytes != needed {
            return Err(format!(
                "tensor {id} has {} bytes, but {}{:?} takes {needed}",
                entry.bytes, node.dtype, node.shape
            ));
        }
        if node.dtype == DType::Bool && !entry.could_be_bools {
            return Err(format!("tensor {id} is used as bools, but has bytes other than 0 and 1"));
        }
        Ok(())
    }
}

/// Fetches tensors from the file.
pub struct TensorReader<'t> {
    pub catalog: &'t Catalog,
    pub frames: Frames,
}

impl TensorReader<'_> {
    /// A tensor that has passed [`Catalog::check_tensor`] for a node of this dtype.
    pub fn read(&mut self, id: Id, dtype: DType) -> Result<HostTensor> {
        let entry = self.catalog.tensors.get(id, "tensor").expect("its use has been checked");
        self.frames.seek(entry.offset)?;
        let is_same =
            |bytes: &[u8]| bytes.len() == entry.bytes && (dtype != DType::Bool || bytes.iter().all(|&b| b <= 1));
        match self.frames.next(Tensors::Read)? {
            Some(Frame::Tensor(found, bytes)) if found == id && is_same(&bytes) => Ok(HostTensor { dtype, bytes }),
            _ => Err(self.frames.invalid(entry.offset, "it has changed since the file was opened")),
        }
    }
}
