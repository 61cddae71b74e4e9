//! The recorder. An operation becomes a graph node in a stream, and a flush hands the graph to the runtime.
//!
//! Each thread has one stream for each device. Only that thread records into it, but any thread may flush it. No code
//! holds the locks of two streams at once.

use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;
use tefra_decisions::FlushReason;
use tefra_graph::{DType, Graph, Node, NodeId, Op, Shape, Site, Start, shape_of};
use tefra_runtime::{Error, ErrorKind, Faults, Flush, Result, Value};

use crate::Device;
use crate::free_list::FreeList;
use crate::head_start::HeadStart;

/// A training step of a large transformer records a few thousand nodes.
const NODE_BUDGET: usize = 1 << 16;
/// The most memory that only pending operations keep alive, such as batches that the script has dropped.
const BYTE_BUDGET: usize = 8 << 30;
/// An early flush writes what the script holds at that moment, which might otherwise have stayed in registers.
const HEAD_START_BYTES: usize = 4 << 20;
/// The low bits of [`TensorData::cached_node`], which hold the node. The rest is the epoch.
const NODE_BITS: u32 = 22;

pub const PANICKED: &str = "the flush that was to compute this tensor panicked";

thread_local! {
    static STREAMS: RefCell<Vec<Option<StreamOwner>>> = const { RefCell::new(Vec::new()) };
    static CAPTURE_HOOK: Cell<Option<CaptureHook>> = const { Cell::new(None) };
}

/// Stream capture: is called with each operation that this thread records, and its result.
pub type CaptureHook = fn(&OpRequest<'_>, &Arc<TensorData>);

thread_local_guard! {
    /// Installs a capture hook, or suspends the one that is installed, until it is dropped.
    pub struct CaptureGuard(CAPTURE_HOOK: Option<CaptureHook>)
}

#[inline]
pub fn is_capturing() -> bool {
    CAPTURE_HOOK.get().is_some()
}

/// Where a tensor's elements come from.
pub enum DataSource {
    /// An operation in this stream. The tensor is pending until the stream is flushed.
    Recorded(Arc<Stream>),
    /// One number everywhere, which each flush that uses it records anew. A `structural` one is a constant of the graph;
    /// any other is a run-time input, which can change without a new plan.
    Filled { bits: u64, structural: bool },
    /// Device memory that was there from the start, as after an upload.
    Materialized,
}

/// What all handles to one tensor share.
pub struct TensorData {
    pub shape: Shape,
    pub dtype: DType,
    pub device: Device,
    pub source: DataSource,
    /// Its node in the stream that last used it, tagged with that stream's epoch.
    cached_node: AtomicU64,
    /// Its device memory once it has been computed, or the reason why it could not be.
    pub result: OnceLock<Result<Value>>,
}

impl TensorData {
    pub fn new(shape: Shape, dtype: DType, device: Device, source: DataSource) -> Self {
        Self { shape, dtype, device, source, cached_node: AtomicU64::new(0), result: OnceLock::new() }
    }

    pub fn materialized(shape: Shape, dtype: DType, device: Device, result: Result<Value>) -> Self {
        Self { result: result.into(), ..Self::new(shape, dtype, device, DataSource::Materialized) }
    }
}

/// A number that no other stream, and no other flush of this one, has.
fn next_epoch() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// One thread's queue of operations for one device.
pub struct Stream {
    device: Device,
    pending: Mutex<PendingGraph>,
}

/// A thread's ownership of its stream. Dropping it breaks the reference cycle between the stream and its tensors.
struct StreamOwner(Arc<Stream>);

impl Drop for StreamOwner {
    fn drop(&mut self) {
        let PendingGraph { handles, weak_handles, free_list, .. } = &mut *self.0.pending.lock();
        weak_handles.extend(handles.drain(..).map(|(node, data)| (node, Arc::downgrade(&data))));
        *free_list = FreeList::new();
    }
}

/// What has been recorded since the last flush.
#[derive(Default)]
struct PendingGraph {
    epoch: u64,
    graph: Graph,
    inputs: Vec<Value>,
    /// At least what a flush would free of those.
    input_bytes: usize,
    /// The result of each pending operation. Those with another handle at the flush are its outputs.
    handles: Vec<(NodeId, Arc<TensorData>)>,
    /// What `handles` held when the owning thread exited.
    weak_handles: Vec<(NodeId, Weak<TensorData>)>,
    /// Each entry has this stream as its source, and no result.
    free_list: FreeList<TensorData>,
    outputs: Vec<NodeId>,
    faults: Faults,
    head_start: HeadStart,
}

/// An operation to record.
pub struct OpRequest<'a> {
    pub op: &'a Op,
    /// The key of a random operation, or the run-time start of a slice. The stream assigns its slot.
    pub scalar: u64,
    pub operands: &'a [&'a Arc<TensorData>],
    pub dtype: DType,
    pub shape: &'a [usize],
    pub site: Site,
}

impl PendingGraph {
    #[inline(always)]
    fn push(&mut self, op: Op, data: &TensorData, inputs: SmallVec<[NodeId; 4]>, site: Site) -> NodeId {
        let node = self.graph.push(Node { op, inputs, dtype: data.dtype, shape: shape_of(&data.shape) }, site);
        if node.0 < 1 << NODE_BITS {
            data.cached_node.store(self.epoch << NODE_BITS | u64::from(node.0), Ordering::Relaxed);
        }
        node
    }

    /// The node of a tensor, which must not be pending in another stream.
    #[inline]
    fn node_for(&mut self, data: &TensorData, site: Site) -> Result<NodeId> {
        let cached = data.cached_node.load(Ordering::Relaxed);
        if cached >> NODE_BITS == self.epoch {
            Ok(NodeId(cached as u32 & ((1 << NODE_BITS) - 1)))
        } else {
            self.push_input(data, site)
        }
    }

    /// Adds a node for a number or a computed tensor.
    #[inline(never)]
    fn push_input(&mut self, data: &TensorData, site: Site) -> Result<NodeId> {
        let op = match data.source {
            DataSource::Filled { bits, structural: true } => Op::Constant(bits),
            DataSource::Filled { bits, structural: false } => Op::Scalar(self.graph.push_scalar(bits)),
            _ => {
                let result = data.result.get().expect("a tensor outside the stream has been flushed");
                let value = self.faults.admit(result.as_ref().map_err(Clone::clone)?)?;
                self.input_bytes += value.held_bytes().min(value.dense_bytes());
                self.inputs.push(value);
                Op::Input(self.inputs.len() as u32 - 1)
            }
        };
        Ok(self.push(op, data, SmallVec::new(), site))
    }

    /// Adds an operation, none of whose operands is pending in a stream other than this `stream`.
    fn record(&mut self, stream: &Arc<Stream>, operation: &OpRequest<'_>) -> Arc<TensorData> {
        let &OpRequest { op, scalar, operands, dtype, shape, site } = operation;
        let (mut op, mut inputs) = (op.clone(), SmallVec::new());
        for operand in operands {
            match self.node_for(operand, site) {
                Ok(node) => inputs.push(node),
                Err(error) => return TensorData::materialized(shape.into(), dtype, stream.device, Err(error)).into(),
            }
        }
        match &mut op {
            Op::Random(slot) => *slot = self.graph.push_scalar(scalar),
            Op::Slice(window) | Op::Overwrite(window) if matches!(window.start, Start::Moving(_)) => {
                window.start = Start::Moving(self.graph.push_scalar(scalar));
            }
            _ => {}
        }
        let fresh =
            |shape| TensorData::new(shape_of(shape), dtype, stream.device, DataSource::Recorded(stream.clone()));
        // A recycled entry's cached node is of an earlier epoch, so it never matches.
        let data =
            self.free_list.reuse_or(shape, |old, shape| (old.shape, old.dtype) = (shape_of(shape), dtype), fresh);
        let handle = data.clone();
        let node = self.push(op, &data, inputs, site);
        self.handles.push((node, handle));
        data
    }

    /// Why the graph must run before anything is added to it.
    #[inline]
    fn due_flush(&mut self, device: Device) -> Option<FlushReason> {
        if self.head_start.is_due(self.graph.nodes().len()) {
            if self.suits_head_start(device) {
                return Some(FlushReason::HeadStart);
            }
            self.head_start.give_up();
        }
        let over_nodes = (self.graph.nodes().len() >= NODE_BUDGET).then_some(FlushReason::NodeBudget);
        if self.input_bytes >= BYTE_BUDGET {
            self.input_bytes = self.bytes_held_alone();
        }
        over_nodes.or((self.input_bytes >= BYTE_BUDGET).then_some(FlushReason::ByteBudget))
    }

    /// Weights and optimizer state do not count: their cells hold them, or will hold what is committed in their place.
    #[cold]
    fn bytes_held_alone(&self) -> usize {
        let mut bytes = Vec::from_iter(
            self.inputs.iter().map(|value| if value.is_last_reference() { value.held_bytes() } else { 0 }),
        );
        for commit in self.graph.nodes().iter().filter(|node| node.op == Op::Commit) {
            if let Op::Input(number) = self.graph[commit.inputs[1]].op {
                bytes[number as usize] = 0;
            }
        }
        bytes.iter().sum()
    }

    #[cold]
    fn suits_head_start(&self, device: Device) -> bool {
        let is_new = |node: NodeId| !matches!(self.graph[node].op, Op::Overwrite(_)) && !self.graph[node].op.is_view();
        let held = self.handles.iter().filter(|(node, data)| Arc::strong_count(data) > 1 && is_new(*node));
        let bytes = held.map(|&(node, _)| self.graph[node].count() * self.graph[node].dtype.size());
        !crate::is_grad_enabled() && bytes.sum::<usize>() <= HEAD_START_BYTES && device.0.is_vulkan()
    }

    /// The value that a commit falls back to when its flush fails: the old state.
    fn rollback_value(&self, mut node: NodeId) -> Option<Value> {
        while self.graph[node].op == Op::Commit {
            node = self.graph[node].inputs[1];
            if let Op::Input(number) = self.graph[node].op {
                return Some(self.inputs[number as usize].clone());
            }
        }
        None
    }

    fn flush(&mut self, device: Device, reason: FlushReason, site: Site) -> Result<()> {
        if self.graph.nodes().is_empty() {
            return Ok(());
        }
        self.outputs.clear();
        let mut live = SmallVec::<[Arc<TensorData>; 16]>::new();
        let weak_handles = self.weak_handles.drain(..).filter_map(|(node, handle)| Some((node, handle.upgrade()?)));
        for (node, data) in weak_handles {
            self.outputs.push(node);
            live.push(data);
        }
        for (node, data) in self.handles.drain(..) {
            if Arc::strong_count(&data) > 1 {
                self.outputs.push(node);
                live.push(data);
            } else {
                self.free_list.recycle(data);
            }
        }
        let flush = Flush { graph: &self.graph, inputs: &self.inputs, outputs: &self.outputs, reason, site };
        let execute = || if live.is_empty() { Ok(Vec::new()) } else { device.0.execute(flush, &mut self.faults) };
        // After a panic, inputs may be partly overwritten, so they can neither be rolled back to nor be used again.
        let (result, panic) = match catch_unwind(AssertUnwindSafe(execute)) {
            Ok(result) => (result, None),
            Err(panic) => (Err(Error::new(ErrorKind::Internal, PANICKED)), Some(panic)),
        };
        let result =
            result.map(|values| live.iter().zip(values).for_each(|(data, value)| drop(data.result.set(Ok(value)))));
        if let Err(error) = &result {
            for (data, &node) in live.iter().zip(&self.outputs) {
                drop(
                    data.result.set(self.rollback_value(node).filter(|_| panic.is_none()).ok_or_else(|| error.clone())),
                );
            }
        }
        self.head_start.flushed(reason, self.graph.nodes().len());
        self.graph.clear();
        self.inputs.clear();
        self.input_bytes = 0;
        self.epoch = next_epoch();
        panic.map_or(result, |panic| resume_unwind(panic))
    }
}

impl Stream {
    fn create(device: Device) -> StreamOwner {
        StreamOwner(Arc::new(Self {
            device,
            pending: Mutex::new(PendingGraph { epoch: next_epoch(), ..PendingGraph::default() }),
        }))
    }

    fn with_owner<T>(device: Device, work: impl FnOnce(&mut Option<StreamOwner>) -> T) -> T {
        let number = device.0.number();
        STREAMS.with_borrow_mut(|streams| {
            if streams.len() <= number {
                streams.resize_with(number + 1, || None);
            }
            work(&mut streams[number])
        })
    }

    /// This thread's stream for a device.
    pub fn current(device: Device) -> Arc<Self> {
        Self::with_owner(device, |slot| slot.get_or_insert_with(|| Self::create(device)).0.clone())
    }

    /// All of this thread's streams.
    pub fn all() -> SmallVec<[Arc<Self>; 2]> {
        STREAMS.with_borrow(|streams| streams.iter().flatten().map(|owner| owner.0.clone()).collect())
    }

    /// Runs `work` on a temporary side stream. This thread's own stream is not flushed, and nothing is captured.
    pub fn with_side_stream<T>(device: Device, work: impl FnOnce() -> T) -> T {
        struct Restore(Device, Option<StreamOwner>);
        impl Drop for Restore {
            fn drop(&mut self) {
                Stream::with_owner(self.0, |slot| *slot = self.1.take());
            }
        }
        let _restore = (Restore(device, Self::with_owner(device, Option::take)), CaptureGuard::set(None));
        work()
    }

    /// Runs the pending graph. If that fails, each of its live tensors carries the error too.
    pub fn flush(&self, reason: FlushReason, site: Site) -> Result<()> {
        self.pending.lock().flush(self.device, reason, site)
    }

    /// The receipt of the next flush.
    pub fn next_launch(&self) -> Result<tefra_runtime::Receipt> {
        self.pending.lock().faults.receipt(self.device.0)
    }

    /// Returns a fault that the device has raised under this stream, once.
    pub fn report_fault(&self, site: Site) -> Result<()> {
        let mut pending = self.pending.lock();
        if pending.faults.is_raised() {
            // Pending operations may depend on the faulty results, so they must run under the same fault cell. Their
            // tensors keep any error.
            drop(pending.flush(self.device, FlushReason::Read, site));
        }
        pending.faults.report()
    }

    /// The stream in which a tensor is pending, unless that is this one.
    #[inline]
    fn foreign_stream<'a>(&self, data: &'a TensorData) -> Option<&'a Self> {
        let DataSource::Recorded(stream) = &data.source else { return None };
        (!std::ptr::eq(&**stream, self) && data.result.get().is_none()).then_some(stream)
    }

    /// Locks the stream, once no operand is pending in another.
    fn lock_after_dependencies(&self, operands: &[&Arc<TensorData>], site: Site) -> MutexGuard<'_, PendingGraph> {
        for stream in operands.iter().filter_map(|data| self.foreign_stream(data)) {
            // The operand carries any error.
            drop(stream.flush(FlushReason::OtherThread, site));
        }
        let mut pending = self.pending.lock();
        if let Some(reason) = pending.due_flush(self.device) {
            drop(pending.flush(self.device, reason, site));
        }
        pending
    }

    /// Adds an operation to this thread's stream. If an operand has failed, the result has failed in the same way.
    pub fn record(device: Device, operation: &OpRequest<'_>) -> Arc<TensorData> {
        // The fast path borrows the stream, which saves a reference count. It must not flush, because a flush calls
        // observers that may borrow the streams too.
        let without_flush = STREAMS.with_borrow(|streams| {
            let StreamOwner(stream) = streams.get(device.0.number())?.as_ref()?;
            let is_local = operation.operands.iter().all(|data| stream.foreign_stream(data).is_none());
            let mut pending = stream.pending.lock();
            (is_local && pending.due_flush(device).is_none()).then(|| pending.record(stream, operation))
        });
        let result = without_flush.unwrap_or_else(|| {
            let stream = Self::current(device);
            stream.lock_after_dependencies(operation.operands, operation.site).record(&stream, operation)
        });
        if let Some(hook) = CAPTURE_HOOK.get() {
            hook(operation, &result);
        }
        result
    }
}
