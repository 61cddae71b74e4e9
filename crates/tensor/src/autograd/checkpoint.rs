//! Activation checkpointing. The operations of a region are logged as they are recorded, and the tape keeps places in that
//! log rather than tensors. The backward pass records them again, so the script's closure runs once and may borrow, and
//! a dropout draws the same mask.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tefra_graph::{DType, Op, Shape, Site};

use crate::context::{backward_site, is_grad_enabled};
use crate::stream::{Operation, Stream};
use crate::tensor::Data;
use crate::{Device, Tensor};

#[derive(Clone)]
enum Operand {
    /// The result of the logged operation with this number.
    Inner(usize),
    /// The checkpoint's own input. Recomputation starts from a copy that is made only when the gradient has arrived.
    Input,
    Outer(Arc<Data>),
}

struct Logged {
    op: Op,
    scalar: u64,
    operands: SmallVec<[Operand; 3]>,
    dtype: DType,
    shape: Shape,
    site: Site,
    device: Device,
}

pub struct Region {
    input: Arc<Data>,
    log: Mutex<Vec<Logged>>,
}

struct Open {
    region: Arc<Region>,
    /// By address. The weak handle keeps the address from being used again.
    results: FxHashMap<*const Data, (Weak<Data>, usize)>,
}

thread_local! {
    static OPEN: RefCell<Option<Open>> = const { RefCell::new(None) };
}

/// Replaces this thread's open region until it is dropped.
pub struct RegionGuard(Option<Open>);

impl RegionGuard {
    /// Keeps operations out of any region.
    pub fn suspend() -> Self {
        Self(OPEN.take())
    }
}

impl Drop for RegionGuard {
    fn drop(&mut self) {
        OPEN.set(self.0.take());
    }
}

/// Records an operation, and logs it if a region is open. A change of state is never done twice.
#[inline]
pub fn record(device: Device, operation: &Operation<'_>) -> Arc<Data> {
    let result = Stream::record(device, operation);
    if OPEN.with_borrow(Option::is_some) && *operation.op != Op::Commit {
        log(device, operation, &result);
    }
    result
}

fn log(device: Device, operation: &Operation<'_>, result: &Arc<Data>) {
    let &Operation { op, scalar, operands, dtype, shape, site } = operation;
    let (op, shape) = (op.clone(), shape.into());
    OPEN.with_borrow_mut(|open| {
        let Open { region, results } = open.as_mut().expect("a region is open");
        let operand = |&data: &&Arc<Data>| match results.get(&Arc::as_ptr(data)) {
            Some(&(_, number)) => Operand::Inner(number),
            None if Arc::ptr_eq(data, &region.input) => Operand::Input,
            None => Operand::Outer(data.clone()),
        };
        let mut log = region.log.lock();
        log.push(Logged { op, scalar, operands: operands.iter().map(operand).collect(), dtype, shape, site, device });
        results.insert(Arc::as_ptr(result), (Arc::downgrade(result), log.len() - 1));
    });
}

/// A tensor that a gradient will need.
#[derive(Clone)]
pub enum Kept {
    Held(Arc<Data>),
    Recomputed(Arc<Region>, usize),
}

impl Kept {
    pub fn new(data: &Arc<Data>) -> Self {
        let logged = OPEN.with_borrow(|open| {
            let open = open.as_ref()?;
            Some(Self::Recomputed(open.region.clone(), open.results.get(&Arc::as_ptr(data))?.1))
        });
        logged.unwrap_or_else(|| Self::Held(data.clone()))
    }
}

/// What one backward pass has recomputed of the region that it is in.
#[derive(Default)]
pub struct Replay {
    /// The region, and the copy of its input.
    region: Option<(Arc<Region>, Arc<Data>)>,
    results: FxHashMap<usize, Arc<Data>>,
}

impl Replay {
    /// The tensor, recomputed if need be, and then no sooner than `gradient`.
    pub fn fetch(&mut self, kept: &Kept, gradient: &Tensor) -> Arc<Data> {
        let (region, wanted) = match kept {
            Kept::Held(data) => return data.clone(),
            Kept::Recomputed(region, number) => (region, *number),
        };
        if !self.region.as_ref().is_some_and(|(current, _)| Arc::ptr_eq(current, region)) {
            let (_outside, input) = (RegionGuard::suspend(), Tensor::from(region.input.clone()));
            let operands = [&input, &gradient.detach()];
            let operands = &operands[..if gradient.device() == input.device() { 2 } else { 1 }];
            let copy = Tensor::primitive(Op::Opaque, operands, input.dtype(), input.data.shape.clone());
            *self = Self { region: Some((region.clone(), copy.data)), results: FxHashMap::default() };
        }
        let (Self { region: Some((_, input)), results }, log) = (self, region.log.lock()) else { unreachable!() };
        let mut stack = vec![wanted];
        while let Some(&number) = stack.last() {
            let Logged { op, scalar, operands, dtype, shape, site, device } = &log[number];
            let operands = operands.iter().map(|operand| match operand {
                Operand::Inner(other) => results.get(other).cloned().ok_or(*other),
                Operand::Input => Ok(input.clone()),
                Operand::Outer(data) => Ok(data.clone()),
            });
            match operands.collect::<Result<SmallVec<[_; 4]>, _>>() {
                Err(missing) => stack.push(missing),
                Ok(_) if results.contains_key(&number) => drop(stack.pop()),
                Ok(operands) => {
                    let operands: SmallVec<[_; 4]> = operands.iter().collect();
                    let site = backward_site(*site);
                    let result = Stream::record(
                        *device,
                        &Operation { op, scalar: *scalar, operands: &operands, dtype: *dtype, shape, site },
                    );
                    results.insert(number, result);
                }
            }
        }
        results[&wanted].clone()
    }
}

impl Tensor {
    /// Runs `work` on this tensor, but keeps none of its intermediate results for the backward pass, which computes them
    /// again. That trades time for memory. The gradients are the same, bit for bit, random operations included.
    ///
    /// `work` may use any other tensors and layers. A checkpoint within another changes nothing.
    pub fn checkpoint<T>(&self, work: impl FnOnce(&Self) -> T) -> T {
        if !is_grad_enabled() || OPEN.with_borrow(Option::is_some) {
            return work(self);
        }
        let region = Arc::new(Region { input: self.data.clone(), log: Mutex::default() });
        let _region = RegionGuard(OPEN.replace(Some(Open { region, results: FxHashMap::default() })));
        work(self)
    }
}
