//! Interning: each graph, site, plan and tensor is written once, and then referred to by its id.

use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;
use serde::Serialize;
use tefra_decisions::Explanation;
use tefra_graph::{Graph, Node, Site};
use tefra_profiler::Timing;
use tefra_runtime::Device;
use xxhash_rust::xxh3::{xxh3_128, xxh3_128_with_seed};

use crate::format::{self, Frame, Id, Text, framing};

/// The most nodes that are kept in order to recognize a graph without encoding it.
const REMEMBERED_NODES: usize = 1 << 18;

/// Where frames go.
pub type FrameSink = Box<dyn FnMut(Frame) + Send>;

struct RecentGraph {
    nodes: Vec<Node>,
    sites: Vec<Site>,
    ids: (Id, Id),
}

/// What has been defined so far.
#[derive(Default)]
struct Interned {
    by_content: FxHashMap<u128, Id>,
    devices: FxHashMap<usize, Id>,
    sites: FxHashMap<Site, (Id, format::Site)>,
    graphs: FxHashMap<u64, RecentGraph>,
    /// By address, which the `Weak` keeps from being used again.
    plans: FxHashMap<usize, (Weak<Explanation>, Id)>,
}

pub struct Definitions {
    sink: FrameSink,
    last: Id,
    interned: Interned,
    /// Whether a site has been defined since their module paths were last resolved.
    pub has_new_sites: bool,
    /// The size of all tensors that have been written.
    pub tensor_bytes: u64,
}

impl Definitions {
    pub fn new(sink: FrameSink) -> Self {
        Self { sink, last: 0, interned: Interned::default(), has_new_sites: false, tensor_bytes: 0 }
    }

    pub fn write(&mut self, frame: Frame) {
        (self.sink)(frame);
    }

    /// From now on, nothing refers to what has been written so far.
    pub fn forget(&mut self) {
        self.interned = Interned::default();
    }

    fn fresh_id(&mut self) -> Id {
        self.last += 1;
        self.last
    }

    fn intern(&mut self, hash: u128, frame: impl FnOnce(Id) -> Frame) -> Id {
        if let Some(&id) = self.interned.by_content.get(&hash) {
            return id;
        }
        let id = self.fresh_id();
        self.interned.by_content.insert(hash, id);
        self.write(frame(id));
        id
    }

    pub fn define<T: Serialize>(&mut self, body: T, frame: fn((Id, T)) -> Frame) -> Id {
        // Bodies of different types can encode alike.
        let seed = xxh3_128(std::any::type_name::<T>().as_bytes()) as u64;
        self.intern(xxh3_128_with_seed(&framing::encode(&body), seed), |id| frame((id, body)))
    }

    pub fn tensor(&mut self, elements: Vec<u8>) -> Id {
        let (size, before) = (elements.len() as u64, self.last);
        let id = self.intern(xxh3_128(&elements), |id| Frame::Tensor(id, elements));
        self.tensor_bytes += if id > before { size } else { 0 };
        id
    }

    pub fn device(&mut self, device: Device) -> Id {
        if let Some(&id) = self.interned.devices.get(&device.number()) {
            return id;
        }
        let (id, report) = (self.fresh_id(), device.report());
        let described = format::Device {
            selector: Text(report.selector()),
            name: report.name.as_str().into(),
            kind: Text(report.device_type.to_string()),
            driver: report.driver.as_str().into(),
            report: Text(serde_json::to_string(&report).expect("a report is plain data")),
            clock_advances: device.clock_advances(),
            isolated: device.profiler().timing() == Timing::Isolated,
            choice: device.decisions().choice_of_device().as_ref().map(Into::into),
        };
        self.write(Frame::Device((id, described)));
        self.interned.devices.insert(device.number(), id);
        id
    }

    pub fn site(&mut self, site: Site) -> Id {
        if let Some((id, _)) = self.interned.sites.get(&site) {
            return *id;
        }
        let (id, resolved) = (self.fresh_id(), format::Site::from(site));
        self.write(Frame::Site((id, resolved.clone())));
        self.interned.sites.insert(site, (id, resolved));
        self.has_new_sites = true;
        id
    }

    /// Defines again each site whose module has got its path since: a model's modules are named only by its optimizer.
    pub fn resolve_sites(&mut self) {
        for (&site, (id, written)) in &mut self.interned.sites {
            let resolved = format::Site::from(site);
            if resolved != *written {
                (self.sink)(Frame::Site((*id, resolved.clone())));
                *written = resolved;
            }
        }
        self.has_new_sites = false;
    }

    /// The ids of a graph's nodes, and of their sites.
    pub fn graph(&mut self, graph: &Graph) -> (Id, Id) {
        let recent = self.interned.graphs.get(&graph.structure_hash());
        if let Some(recent) = recent.filter(|recent| recent.sites == graph.sites() && recent.nodes == graph.nodes()) {
            return recent.ids;
        }
        let sites = graph.sites().iter().map(|&site| self.site(site)).collect();
        let nodes = graph.nodes().iter().map(format::Node::from).collect();
        let ids = (self.define(nodes, Frame::Graph), self.define(sites, Frame::Sites));
        if self.interned.graphs.values().map(|recent| recent.nodes.len()).sum::<usize>() > REMEMBERED_NODES {
            self.interned.graphs.clear();
        }
        let recent = RecentGraph { nodes: graph.nodes().to_vec(), sites: graph.sites().to_vec(), ids };
        self.interned.graphs.insert(graph.structure_hash(), recent);
        ids
    }

    pub fn plan(&mut self, explanation: &Arc<Explanation>) -> Id {
        let address = Arc::as_ptr(explanation).addr();
        if let Some((_, id)) = self.interned.plans.get(&address) {
            return *id;
        }
        let id = self.define(format::Plan::from(&**explanation), Frame::Plan);
        self.interned.plans.retain(|_, (plan, _)| plan.strong_count() > 0);
        self.interned.plans.insert(address, (Arc::downgrade(explanation), id));
        id
    }
}
