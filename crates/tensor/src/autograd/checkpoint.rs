//! Activation checkpointing, built on two hooks. A capture hook logs the operations of a region, and a pack hook saves a
//! position in that log instead of each activation. The backward pass records the logged operations again. So the
//! script's closure runs once and may borrow, and a dropout draws the same mask.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tefra_graph::{DType, Op, Shape, Site};

use super::saved_tensor::{PackGuard, Packed, UnpackCache};
use crate::context::{backward_site, is_grad_enabled};
use crate::stream::{CaptureGuard, OpRequest, Stream, TensorData};
use crate::{Device, Tensor};

enum LoggedOperand {
    /// The result of the logged operation with this index.
    Logged(usize),
    /// The checkpoint's input.
    Input,
    /// Any other tensor from outside the region, such as a weight.
    External(Arc<TensorData>),
}

struct LoggedOp {
    op: Op,
    scalar: u64,
    operands: SmallVec<[LoggedOperand; 3]>,
    dtype: DType,
    shape: Shape,
    site: Site,
    device: Device,
}

/// One call of [`Tensor::checkpoint`].
struct RegionLog {
    input: Arc<TensorData>,
    log: Mutex<Vec<LoggedOp>>,
}

/// A region whose closure is running.
struct OpenRegion {
    region: Arc<RegionLog>,
    /// The log index of each result, by address. The weak handle keeps the address from being reused.
    results: FxHashMap<*const TensorData, (Weak<TensorData>, usize)>,
}

thread_local! {
    static OPEN: RefCell<Option<OpenRegion>> = const { RefCell::new(None) };
}

/// Closes this thread's region when it is dropped.
struct RegionGuard;

impl Drop for RegionGuard {
    fn drop(&mut self) {
        OPEN.set(None);
    }
}

/// The capture hook. It leaves out commits, so that state such as running statistics is not updated twice.
fn log_operation(operation: &OpRequest<'_>, result: &Arc<TensorData>) {
    let &OpRequest { op, scalar, operands, dtype, shape, site } = operation;
    OPEN.with_borrow_mut(|open| {
        let Some(OpenRegion { region, results }) = open.as_mut().filter(|_| *op != Op::Commit) else { return };
        let operand = |&data: &&Arc<TensorData>| match results.get(&Arc::as_ptr(data)) {
            Some(&(_, index)) => LoggedOperand::Logged(index),
            None if Arc::ptr_eq(data, &region.input) => LoggedOperand::Input,
            None => LoggedOperand::External(data.clone()),
        };
        let (operands, mut log) = (operands.iter().map(operand).collect(), region.log.lock());
        log.push(LoggedOp {
            op: op.clone(),
            scalar,
            operands,
            dtype,
            shape: shape.into(),
            site,
            device: result.device,
        });
        results.insert(Arc::as_ptr(result), (Arc::downgrade(result), log.len() - 1));
    });
}

/// An activation that was not kept: the result of a logged operation.
struct Activation {
    region: Arc<RegionLog>,
    index: usize,
}

/// The pack hook.
fn pack_activation(data: &Arc<TensorData>) -> Option<Arc<dyn Packed>> {
    OPEN.with_borrow(|open| {
        let OpenRegion { region, results } = open.as_ref()?;
        let &(_, index) = results.get(&Arc::as_ptr(data))?;
        Some(Arc::new(Activation { region: region.clone(), index }) as _)
    })
}

impl Packed for Activation {
    fn unpack(&self, grad_output: &Tensor, cache: &mut UnpackCache) -> Arc<TensorData> {
        // The backward pass may itself run inside a region, whose log must not get these operations.
        let _outside = CaptureGuard::set(None);
        let cached = cache.take().and_then(|cached| cached.downcast::<Recomputation>().ok());
        let mut recomputation = cached
            .filter(|cached| Arc::ptr_eq(&cached.region, &self.region))
            .unwrap_or_else(|| Box::new(Recomputation::new(&self.region, grad_output)));
        let result = recomputation.result(self.index);
        *cache = Some(recomputation);
        result
    }
}

/// What a backward pass has recomputed of the region that it is in.
struct Recomputation {
    region: Arc<RegionLog>,
    input: Arc<TensorData>,
    results: FxHashMap<usize, Arc<TensorData>>,
}

impl Recomputation {
    /// Starts from an opaque copy of the input that depends on `grad_output`. So the scheduler neither merges the
    /// recomputation with the forward pass, nor runs it early.
    fn new(region: &Arc<RegionLog>, grad_output: &Tensor) -> Self {
        let input = Tensor::from(region.input.clone());
        let copy =
            if grad_output.device() == input.device() { input.computed_after(grad_output) } else { input.opaque() };
        Self { region: region.clone(), input: copy.data, results: FxHashMap::default() }
    }

    /// Records a logged operation again, after those that it depends on.
    fn result(&mut self, wanted: usize) -> Arc<TensorData> {
        let (log, mut stack) = (self.region.log.lock(), vec![wanted]);
        while let Some(&index) = stack.last() {
            let &LoggedOp { ref op, scalar, ref operands, dtype, ref shape, site, device } = &log[index];
            let operands = operands.iter().map(|operand| match operand {
                LoggedOperand::Logged(other) => self.results.get(other).ok_or(*other),
                LoggedOperand::Input => Ok(&self.input),
                LoggedOperand::External(data) => Ok(data),
            });
            let result = match operands.collect::<Result<SmallVec<[_; 4]>, _>>() {
                Err(missing) => {
                    stack.push(missing);
                    continue;
                }
                Ok(_) if self.results.contains_key(&index) => break,
                Ok(ref operands) => {
                    Stream::record(device, &OpRequest { op, scalar, operands, dtype, shape, site: backward_site(site) })
                }
            };
            self.results.insert(index, result);
            stack.pop();
        }
        self.results[&wanted].clone()
    }
}

impl Tensor {
    /// Runs `work` on this tensor, but saves none of its activations for the backward pass, which recomputes them. That
    /// trades time for memory. The gradients are the same, bit for bit, random operations included.
    ///
    /// `work` may use any other tensors and layers. A checkpoint within another changes nothing.
    pub fn checkpoint<T>(&self, work: impl FnOnce(&Self) -> T) -> T {
        if !is_grad_enabled() || OPEN.with_borrow(Option::is_some) {
            return work(self);
        }
        let region = Arc::new(RegionLog { input: self.data.clone(), log: Mutex::default() });
        OPEN.set(Some(OpenRegion { region, results: FxHashMap::default() }));
        let _guards = (RegionGuard, CaptureGuard::set(Some(log_operation)), PackGuard::set(Some(pack_activation)));
        work(self)
    }
}
