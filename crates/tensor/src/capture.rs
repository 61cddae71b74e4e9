//! Writes down what a function records, for an exporter: its primitives, the well-known operations that they make up, and
//! its reads.

use std::cell::RefCell;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tefra_graph::{DType, Op, Recurrence, Site};

use crate::context::current_site;
use crate::options::Approximate;
use crate::stream::{CaptureGuard, DataSource, OpRequest, Stream, TensorData, is_capturing};
use crate::{Device, Tensor};

pub use crate::ops::convolution::WindowAxis;

/// An operation that is made of primitives here, and that other programs have whole. Its operands are in the order of the
/// method's arguments.
#[derive(Clone, Debug)]
pub enum Composite {
    /// With a matrix as its weight.
    Linear,
    /// Where the output's size is not what the windows give, they reach beyond the padding at the end.
    Conv {
        /// Whether it is the transpose.
        is_transposed: bool,
        /// One for each spatial axis.
        axes: Vec<WindowAxis>,
        /// The groups of channels.
        groups: usize,
    },
    /// A max pool, or an average pool.
    Pool {
        /// One for each spatial axis.
        axes: Vec<WindowAxis>,
        /// Whether a last, partial window counts.
        ceil_mode: bool,
        /// For an average: whether the padding counts.
        counts_padding: Option<bool>,
    },
    /// Over the axes from this one on, with this epsilon.
    LayerNorm(usize, f64),
    /// Likewise.
    RmsNorm(usize, f64),
    /// In so many groups, with this epsilon.
    GroupNorm(usize, f64),
    /// `(x, weight, bias, running mean, running variance)`, with this epsilon.
    BatchNorm(f64),
    /// `(query, key, value, mask)`, whose batch axes are the same.
    Attention {
        /// The scores' factor.
        scale: f64,
        /// Whether a query sees no later key.
        is_causal: bool,
        /// The most keys that it then sees.
        window: Option<usize>,
    },
    /// The hidden states of `recur`.
    Recurrence(Recurrence),
    /// `(those hidden states)`: the last state of the same call.
    LastState,
    /// Along this axis.
    IndexSelect(usize),
    /// Along this axis.
    Softmax(isize),
    /// Along this axis.
    LogSoftmax(isize),
    /// With this approximation.
    Gelu(Approximate),
    /// `relu`.
    Relu,
    /// `sigmoid`.
    Sigmoid,
    /// `silu`.
    Silu,
}

/// Where a captured value comes from.
#[derive(Clone, Debug)]
pub enum Origin {
    /// The function's input with this number.
    Input(usize),
    /// One number everywhere, encoded as a scalar is.
    Filled(u64),
    /// A tensor that was there before, or that was uploaded.
    Stored(Tensor),
    /// A primitive, with the start of its window if that moves.
    Primitive(Op, u64),
    /// It takes the place of the primitives that gave the same tensor.
    Composite(Composite),
}

/// A value that a function computed or used.
#[derive(Clone, Debug)]
pub struct Captured {
    /// What gives it.
    pub origin: Origin,
    /// The positions of earlier values; `None` for an optional one that is absent.
    pub operands: Vec<Option<usize>>,
    /// The type of its elements.
    pub dtype: DType,
    /// Its sizes.
    pub shape: Vec<usize>,
    /// Where it was made, or first used.
    pub site: Site,
}

/// All that one call of a function did.
#[derive(Debug, Default)]
pub struct Capture {
    /// In the order in which they arose, the inputs first.
    pub values: Vec<Captured>,
    /// The positions of its results.
    pub outputs: Vec<usize>,
    /// The position of each value that the host read, and where it did.
    pub reads: Vec<(usize, Site)>,
}

#[derive(Default)]
struct Tracer {
    capture: Capture,
    /// By address. Holding each tensor keeps its address from being reused.
    positions: FxHashMap<usize, (usize, Arc<TensorData>)>,
}

thread_local! {
    static TRACER: RefCell<Option<Tracer>> = const { RefCell::new(None) };
}

impl Tracer {
    fn add(&mut self, data: &Arc<TensorData>, origin: Origin, operands: Vec<Option<usize>>, site: Site) -> usize {
        let position = self.capture.values.len();
        self.capture.values.push(Captured { origin, operands, dtype: data.dtype, shape: data.shape.to_vec(), site });
        self.positions.insert(Arc::as_ptr(data).addr(), (position, data.clone()));
        position
    }

    fn position(&mut self, data: &Arc<TensorData>, site: Site) -> usize {
        if let Some(&(position, _)) = self.positions.get(&Arc::as_ptr(data).addr()) {
            return position;
        }
        let origin = match data.source {
            DataSource::Filled { bits, .. } => Origin::Filled(bits),
            _ => Origin::Stored(data.clone().into()),
        };
        self.add(data, origin, Vec::new(), site)
    }
}

fn with_tracer(work: impl FnOnce(&mut Tracer)) {
    TRACER.with_borrow_mut(|tracer| tracer.as_mut().map(work));
}

fn log_primitive(request: &OpRequest<'_>, result: &Arc<TensorData>) {
    with_tracer(|tracer| {
        let operands = request.operands.iter().map(|operand| Some(tracer.position(operand, request.site))).collect();
        tracer.add(result, Origin::Primitive(request.op.clone(), request.scalar), operands, request.site);
    });
}

/// Calls a function of these inputs, which must be distinct tensors. Unless it reads a result, nothing is computed.
#[track_caller]
pub fn capture(inputs: &[Tensor], device: Device, function: impl FnOnce() -> Vec<Tensor>) -> Capture {
    struct Uninstall;
    impl Drop for Uninstall {
        fn drop(&mut self) {
            TRACER.take();
        }
    }
    let (site, mut tracer) = (current_site(), Tracer::default());
    for (number, input) in inputs.iter().enumerate() {
        tracer.add(&input.data, Origin::Input(number), Vec::new(), site);
    }
    Stream::with_side_stream(device, || {
        let _installed = (Uninstall, TRACER.replace(Some(tracer)), CaptureGuard::set(Some(log_primitive)));
        let outputs = function();
        let mut tracer = TRACER.take().expect("captures do not nest");
        tracer.capture.outputs = outputs.iter().map(|output| tracer.position(&output.data, site)).collect();
        tracer.capture
    })
}

/// A number that the handles to one tensor share, while any is alive.
pub fn identity(tensor: &Tensor) -> usize {
    Arc::as_ptr(&tensor.data).addr()
}

impl Tensor {
    /// Tells a capture, if one is running, that this is the result of an operation that it should keep whole.
    #[track_caller]
    #[inline]
    pub(crate) fn captured_as(self, composite: impl FnOnce() -> Composite, operands: &[Option<&Self>]) -> Self {
        if is_capturing() {
            self.log_composite(composite(), operands);
        }
        self
    }

    #[track_caller]
    #[cold]
    fn log_composite(&self, composite: Composite, operands: &[Option<&Self>]) {
        let site = current_site();
        with_tracer(|tracer| {
            let operands = operands.iter().map(|operand| Some(tracer.position(&(*operand)?.data, site))).collect();
            tracer.add(&self.data, Origin::Composite(composite), operands, site);
        });
    }

    pub(crate) fn log_read(&self, site: Site) {
        with_tracer(|tracer| {
            let position = tracer.position(&self.data, site);
            tracer.capture.reads.push((position, site));
        });
    }
}
