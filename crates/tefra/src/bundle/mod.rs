//! One guard around a region of host code, which starts and stops a chosen set of components together.
//!
//! ```
//! use tefra::bundle::{Bundle, GpuInterval, Tracker, WallClock};
//! use tefra::prelude::*;
//!
//! let device = Device::best()?;
//! let loss = Tracker::new("loss", "");
//! let bundle = Bundle::new().with(WallClock).with(GpuInterval::on(&device)).with(loss.clone());
//! let epoch = bundle.start("epoch")?;
//! for step in 0..3 {
//!     let _step = bundle.start("step")?;
//!     loss.record(Tensor::full(4, step as f32, &device).mean(..).item::<f32>()?.into());
//! }
//! epoch.stop()?;
//!
//! let tree = bundle.tree()?;
//! println!("{tree}");
//! assert_eq!(tree.find(&["epoch", "step"]).unwrap().calls, 3);
//! assert_eq!(tree.find(&["epoch"]).unwrap().reading("loss").unwrap().mean, 1.0);
//! # Ok::<(), tefra::Error>(())
//! ```

mod components;

use std::fmt;
use std::sync::Arc;
use std::thread::ThreadId;

pub use components::{CpuTime, GpuInterval, KernelTimers, Marker, PeakMemory, Tracker, WallClock};
use parking_lot::Mutex;
pub use tefra_attribution::{Node, Reading, Tree};
pub use tefra_profiler::Statistics;

use crate::{Device, Error, Result, timers};

/// Ends what [`Component::start`] began, and says what it read.
pub type Stop = Box<dyn FnOnce(&mut Readings) -> Result<()>>;

/// Something that is started and stopped around a region. Regions nest and run on any thread, so what one call needs to
/// remember belongs in its [`Stop`].
///
/// ```
/// use tefra::bundle::{Component, Stop};
///
/// struct Dispatches(tefra::Device);
///
/// impl Component for Dispatches {
///     fn start(&self, _region: &str) -> tefra::Result<Stop> {
///         let (device, before) = (self.0, self.0.counters().dispatches);
///         Ok(Box::new(move |readings| {
///             readings.add("dispatches", "", (device.counters().dispatches - before) as f64);
///             Ok(())
///         }))
///     }
///
///     fn device(&self) -> Option<tefra::Device> {
///         Some(self.0)
///     }
/// }
/// ```
pub trait Component: Send + Sync + 'static {
    /// Begins a call of the region with this name.
    fn start(&self, region: &str) -> Result<Stop>;

    /// The device that it watches, if any. Operations are lazy, so the bundle finishes this thread's pending work there
    /// before any component starts, and again before any stops.
    fn device(&self) -> Option<Device> {
        None
    }
}

/// What the components read from one call of a region.
#[derive(Debug, Default)]
pub struct Readings {
    figures: Vec<(String, String, Statistics)>,
    timers: Vec<timers::TimerSession>,
}

impl Readings {
    /// Adds a value. Text shows the units `s` and `B` with prefixes.
    pub fn add(&mut self, name: &str, unit: &str, value: f64) {
        self.figures.push((name.into(), unit.into(), Statistics::of(value)));
    }
}

#[derive(Default)]
struct CallTree {
    /// Its children are the roots.
    top: Node,
    /// The regions that have not ended: the thread of each, and the index of each node on the way to its own.
    open: Vec<(ThreadId, Vec<usize>)>,
    /// The first error of a region that was dropped.
    unreported: Option<Error>,
}

impl CallTree {
    fn node(&mut self, path: &[usize]) -> &mut Node {
        path.iter().fold(&mut self.top, |node, &child| &mut node.children[child])
    }

    fn enter(&mut self, name: &str) -> Vec<usize> {
        let thread = std::thread::current().id();
        let mut path = self.open.iter().rfind(|open| open.0 == thread).map_or(Vec::new(), |open| open.1.clone());
        let siblings = &mut self.node(&path).children;
        path.push(siblings.iter().position(|node| node.name == name).unwrap_or_else(|| {
            let mut node = Node::default();
            node.name = name.into();
            siblings.push(node);
            siblings.len() - 1
        }));
        self.open.push((thread, path.clone()));
        path
    }

    /// A thread has a path open only once, since its next region nests within its last.
    fn leave(&mut self, path: &[usize], readings: &Readings) {
        self.open.retain(|(thread, open)| *thread != std::thread::current().id() || open != path);
        let node = self.node(path);
        node.calls += 1;
        readings.figures.iter().for_each(|(name, unit, statistics)| node.add(name, unit, statistics));
        readings.timers.iter().for_each(|session| node.timers = Some(session.report(node.timers.take())));
    }
}

/// A set of components, and the call tree into which its regions go. Clones share the tree, so one with a further
/// component can serve the regions that deserve it.
#[derive(Clone, Default)]
#[must_use]
pub struct Bundle {
    components: Vec<Arc<dyn Component>>,
    shared: Arc<Mutex<CallTree>>,
}

impl Bundle {
    /// No components, and a new tree.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a component. They start in their order, and stop in reverse.
    pub fn with(mut self, component: impl Component) -> Self {
        self.components.push(Arc::new(component));
        self
    }

    /// Starts a region, within the last that this thread has open in the same tree.
    #[track_caller]
    pub fn start(&self, name: &str) -> Result<BundleRegion> {
        self.shared.lock().unreported.take().map_or(Ok(()), Err)?;
        let mut devices = Vec::new();
        for device in self.components.iter().filter_map(|component| component.device()) {
            if !devices.contains(&device) {
                device.synchronize()?;
                devices.push(device);
            }
        }
        let stops = self.components.iter().map(|component| component.start(name)).collect::<Result<_>>()?;
        let path = Some(self.shared.lock().enter(name));
        Ok(BundleRegion { path, stops, devices, shared: self.shared.clone() })
    }

    /// Runs `work` as a region. Operations whose results nothing holds are not run, so return the tensors that matter.
    #[track_caller]
    pub fn run<T>(&self, name: &str, work: impl FnOnce() -> T) -> Result<T> {
        let region = self.start(name)?;
        let result = work();
        region.stop().map(|()| result)
    }

    /// The calls that have ended so far.
    pub fn tree(&self) -> Result<Tree> {
        let (mut shared, mut tree) = (self.shared.lock(), Tree::default());
        tree.roots.clone_from(&shared.top.children);
        shared.unreported.take().map_or(Ok(tree), Err)
    }
}

impl fmt::Debug for Bundle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bundle").field("components", &self.components.len()).finish_non_exhaustive()
    }
}

/// A call of a region, which ends when this is stopped or dropped. If it is dropped, an error in ending it comes from
/// the bundle's next [`Bundle::start`] or [`Bundle::tree`].
#[must_use = "the region ends when this is dropped"]
pub struct BundleRegion {
    /// `None` once it has ended.
    path: Option<Vec<usize>>,
    /// These are not `Send`, which keeps a region on its thread.
    stops: Vec<Stop>,
    devices: Vec<Device>,
    shared: Arc<Mutex<CallTree>>,
}

impl BundleRegion {
    /// Ends the call. Every component stops, even if one fails.
    #[track_caller]
    pub fn stop(mut self) -> Result<()> {
        self.end()
    }

    #[track_caller]
    fn end(&mut self) -> Result<()> {
        let Some(path) = self.path.take() else { return Ok(()) };
        let (mut result, mut readings) = (Ok(()), Readings::default());
        for device in self.devices.iter().filter(|_| !std::thread::panicking()) {
            result = result.and(device.synchronize());
        }
        for stop in self.stops.drain(..).rev() {
            let mut own = Readings::default();
            result = result.and(stop(&mut own));
            readings.figures.splice(..0, own.figures);
            readings.timers.extend(own.timers);
        }
        self.shared.lock().leave(&path, &readings);
        result
    }
}

impl Drop for BundleRegion {
    fn drop(&mut self) {
        if let Err(error) = self.end() {
            self.shared.lock().unreported.get_or_insert(error);
        }
    }
}

impl fmt::Debug for BundleRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BundleRegion").field("devices", &self.devices).finish_non_exhaustive()
    }
}
