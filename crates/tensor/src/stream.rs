//! The recorder. Each thread has a stream for each device, and only that thread adds to it; any thread may flush it.
//! No code holds the locks of two streams.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;
use tefra_decisions::FlushReason;
use tefra_graph::{DType, Graph, Node, NodeId, Op, Site, Start, shape_of};
use tefra_runtime::{Error, ErrorKind, Faults, Flush, Result, Value};

use crate::Device;
use crate::spares::Spares;
use crate::tensor::{Data, Source};

/// A training step of a large transformer records a few thousand nodes.
const NODE_BUDGET: usize = 1 << 16;
/// Pending operations keep their inputs alive. Those of a GPT-2 step are 1.5 GB.
const BYTE_BUDGET: usize = 8 << 30;
/// The low bits of [`Data::place`], which hold the node. The rest is the epoch.
const NODE_BITS: u32 = 22;

pub const PANICKED: &str = "the flush that was to compute this tensor panicked";

thread_local! {
    static STREAMS: RefCell<Vec<Option<Owned>>> = const { RefCell::new(Vec::new()) };
}

/// A number that no other stream, and no other flush of this one, has.
fn next_epoch() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

pub struct Stream {
    device: Device,
    pending: Mutex<Pending>,
}

/// A stream in its thread's hands. It holds its tensors, to use them again, and they hold it; dropping this ends the cycle.
struct Owned(Arc<Stream>);

impl Drop for Owned {
    fn drop(&mut self) {
        let Pending { handles, orphans, spares, .. } = &mut *self.0.pending.lock();
        orphans.extend(handles.drain(..).map(|(node, data)| (node, Arc::downgrade(&data))));
        *spares = Spares::new();
    }
}

#[derive(Default)]
struct Pending {
    epoch: u64,
    graph: Graph,
    inputs: Vec<Value>,
    input_bytes: usize,
    handles: Vec<(NodeId, Arc<Data>)>,
    /// The same, once the stream's thread has let go of it.
    orphans: Vec<(NodeId, Weak<Data>)>,
    /// Each has this stream as its source, and no result.
    spares: Spares<Data>,
    outputs: Vec<NodeId>,
    faults: Faults,
}

/// An operation to record.
pub struct Operation<'a> {
    pub op: &'a Op,
    /// The key of a random operation, or the start of a moving window. Its slot is filled in here.
    pub scalar: u64,
    pub operands: &'a [&'a Arc<Data>],
    pub dtype: DType,
    pub shape: &'a [usize],
    pub site: Site,
}

impl Pending {
    #[inline(always)]
    fn push(&mut self, op: Op, data: &Data, inputs: SmallVec<[NodeId; 4]>, site: Site) -> NodeId {
        let node = self.graph.push(Node { op, inputs, dtype: data.dtype, shape: shape_of(&data.shape) }, site);
        if node.0 < 1 << NODE_BITS {
            data.place.store(self.epoch << NODE_BITS | u64::from(node.0), Ordering::Relaxed);
        }
        node
    }

    /// The node that stands for a tensor that is not pending in another stream.
    #[inline]
    fn node_for(&mut self, data: &Data, site: Site) -> Result<NodeId> {
        let place = data.place.load(Ordering::Relaxed);
        if place >> NODE_BITS == self.epoch {
            Ok(NodeId(place as u32 & ((1 << NODE_BITS) - 1)))
        } else {
            self.bring_in(data, site)
        }
    }

    /// Adds a node for a number or a computed tensor.
    #[inline(never)]
    fn bring_in(&mut self, data: &Data, site: Site) -> Result<NodeId> {
        let op = match data.source {
            Source::Filled { bits, structural: true } => Op::Constant(bits),
            Source::Filled { bits, structural: false } => Op::Scalar(self.graph.push_scalar(bits)),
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
    fn record(&mut self, stream: &Arc<Stream>, operation: &Operation<'_>) -> Arc<Data> {
        let &Operation { op, scalar, operands, dtype, shape, site } = operation;
        let (mut op, mut inputs) = (op.clone(), SmallVec::new());
        for operand in operands {
            match self.node_for(operand, site) {
                Ok(node) => inputs.push(node),
                Err(error) => return Data::given(shape.into(), dtype, stream.device, Err(error)).into(),
            }
        }
        match &mut op {
            Op::Random(slot) => *slot = self.graph.push_scalar(scalar),
            Op::Slice(window) | Op::Overwrite(window) if matches!(window.start, Start::Moving(_)) => {
                window.start = Start::Moving(self.graph.push_scalar(scalar));
            }
            _ => {}
        }
        let fresh = |shape| Data::new(shape_of(shape), dtype, stream.device, Source::Recorded(stream.clone()));
        // A spare's old place is of an earlier epoch, so it is taken for no node.
        let data = self.spares.take(shape, |old, shape| (old.shape, old.dtype) = (shape_of(shape), dtype), fresh);
        let handle = data.clone();
        let node = self.push(op, &data, inputs, site);
        self.handles.push((node, handle));
        data
    }

    fn spent_budget(&self) -> Option<FlushReason> {
        let over_nodes = (self.graph.nodes().len() >= NODE_BUDGET).then_some(FlushReason::NodeBudget);
        over_nodes.or((self.input_bytes >= BYTE_BUDGET).then_some(FlushReason::ByteBudget))
    }

    /// What a commit leaves behind when its flush fails: the state from before.
    fn value_before(&self, mut node: NodeId) -> Option<Value> {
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
        let mut wanted = SmallVec::<[Arc<Data>; 16]>::new();
        let orphans = self.orphans.drain(..).filter_map(|(node, handle)| Some((node, handle.upgrade()?)));
        for (node, data) in orphans {
            self.outputs.push(node);
            wanted.push(data);
        }
        for (node, data) in self.handles.drain(..) {
            if Arc::strong_count(&data) > 1 {
                self.outputs.push(node);
                wanted.push(data);
            } else {
                self.spares.offer(data);
            }
        }
        let flush = Flush { graph: &self.graph, inputs: &self.inputs, outputs: &self.outputs, reason, site };
        let execute = || if wanted.is_empty() { Ok(Vec::new()) } else { device.0.execute(flush, &mut self.faults) };
        // After a panic, inputs may be half overwritten. They must neither stand for a result nor be run on again.
        let (result, panic) = match catch_unwind(AssertUnwindSafe(execute)) {
            Ok(result) => (result, None),
            Err(panic) => (Err(Error::new(ErrorKind::Internal, PANICKED)), Some(panic)),
        };
        let result =
            result.map(|values| wanted.iter().zip(values).for_each(|(data, value)| drop(data.result.set(Ok(value)))));
        if let Err(error) = &result {
            for (data, &node) in wanted.iter().zip(&self.outputs) {
                drop(data.result.set(self.value_before(node).filter(|_| panic.is_none()).ok_or_else(|| error.clone())));
            }
        }
        self.graph.clear();
        self.inputs.clear();
        self.input_bytes = 0;
        self.epoch = next_epoch();
        panic.map_or(result, |panic| resume_unwind(panic))
    }
}

impl Stream {
    fn owned(device: Device) -> Owned {
        Owned(Arc::new(Self { device, pending: Mutex::new(Pending { epoch: next_epoch(), ..Pending::default() }) }))
    }

    fn with_slot<T>(device: Device, work: impl FnOnce(&mut Option<Owned>) -> T) -> T {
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
        Self::with_slot(device, |slot| slot.get_or_insert_with(|| Self::owned(device)).0.clone())
    }

    /// All of this thread's streams.
    pub fn all() -> SmallVec<[Arc<Self>; 2]> {
        STREAMS.with_borrow(|streams| streams.iter().flatten().map(|owned| owned.0.clone()).collect())
    }

    /// Runs `work` with an empty stream in the place of this thread's, which stays as it is.
    pub fn apart<T>(device: Device, work: impl FnOnce() -> T) -> T {
        struct Restore(Device, Option<Owned>);
        impl Drop for Restore {
            fn drop(&mut self) {
                Stream::with_slot(self.0, |slot| *slot = self.1.take());
            }
        }
        let _restore = Restore(device, Self::with_slot(device, Option::take));
        work()
    }

    /// Runs what is pending. If that fails, each tensor that is still wanted carries the error too.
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
            // What is pending may use the fault's results, so it belongs under the same cell. Its tensors keep any error.
            drop(pending.flush(self.device, FlushReason::Read, site));
        }
        pending.faults.report()
    }

    /// The stream in which a tensor is pending, unless that is this one.
    #[inline]
    fn other_than_this<'a>(&self, data: &'a Data) -> Option<&'a Self> {
        let Source::Recorded(stream) = &data.source else { return None };
        (!std::ptr::eq(&**stream, self) && data.result.get().is_none()).then_some(stream)
    }

    /// Locks the stream, once no operand is pending in another.
    fn lock_for(&self, operands: &[&Arc<Data>], site: Site) -> MutexGuard<'_, Pending> {
        for stream in operands.iter().filter_map(|data| self.other_than_this(data)) {
            // The operand carries any error.
            drop(stream.flush(FlushReason::OtherThread, site));
        }
        let mut pending = self.pending.lock();
        if let Some(reason) = pending.spent_budget() {
            drop(pending.flush(self.device, reason, site));
        }
        pending
    }

    /// Adds an operation to this thread's stream. If an operand has failed, the result has failed in the same way.
    pub fn record(device: Device, operation: &Operation<'_>) -> Arc<Data> {
        // Borrowing the stream saves counting a handle to it. But a flush runs observers, which may want the streams.
        let without_flush = STREAMS.with_borrow(|streams| {
            let Owned(stream) = streams.get(device.0.number())?.as_ref()?;
            let is_local = operation.operands.iter().all(|data| stream.other_than_this(data).is_none());
            let mut pending = stream.pending.lock();
            (is_local && pending.spent_budget().is_none()).then(|| pending.record(stream, operation))
        });
        without_flush.unwrap_or_else(|| {
            let stream = Self::current(device);
            stream.lock_for(operation.operands, operation.site).record(&stream, operation)
        })
    }
}
