//! The autograd tape. Each result that requires a gradient has a node, with its backward function (`grad_fn`), edges to
//! the nodes of its inputs, and its saved tensors. The tape is separate from the stream's graph, so it survives flushes.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use smallvec::SmallVec;
use tefra_graph::{DType, Op, Shape, Site, shape_of};

use super::saved_tensor::{SavedTensor, UnpackCache};
use crate::Tensor;
use crate::context::{current_site, is_grad_enabled};
use crate::free_list::FreeList;

thread_local! {
    static FREE_NODES: RefCell<FreeList<GradNode>> = const { RefCell::new(FreeList::new()) };
}

/// A number larger than all before it: the id of a parameter, or the sequence number of a node.
pub fn fresh_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// Which tensors to save for a backward function, as with PyTorch's `save_for_backward`.
#[derive(Clone, Copy, Default)]
pub struct ToSave(u64);

impl ToSave {
    pub const NOTHING: Self = Self(0);
    pub const OUTPUT: Self = Self(1 << 63);
    /// Every input, and the output.
    pub const ALL: Self = Self(u64::MAX);

    pub const fn input(index: usize) -> Self {
        Self(1 << index)
    }

    /// What the inputs that require a gradient need between them, given what each needs.
    pub fn needed_by(inputs: &[&Tensor], needs: impl Fn(usize) -> Self) -> Self {
        let requiring_grad = inputs.iter().enumerate().filter(|(_, input)| input.requires_grad());
        requiring_grad.fold(Self::NOTHING, |all, (index, _)| all | needs(index))
    }

    fn has_input(self, index: usize) -> bool {
        self.0 >> index.min(62) & 1 == 1
    }
}

impl std::ops::BitOr for ToSave {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// The gradient of each input that requires one, in any float dtype and any shape that sums to the input's.
pub type GradInputs = SmallVec<[Option<Tensor>; 3]>;

/// A backward function.
#[derive(Clone)]
pub(super) enum GradFn {
    /// A primitive's, which allocates nothing: its formula is in `derivatives`. `scalar` is the operation's run-time
    /// scalar, and `length` that of the slice that an overwrite replaced.
    Primitive {
        op: Op,
        scalar: u64,
        length: usize,
    },
    Custom(Arc<dyn Fn(&BackwardCtx<'_>) -> GradInputs + Send + Sync>),
}

/// One input of a node.
#[derive(Clone)]
pub(super) struct Edge {
    /// Set if the input requires a gradient.
    pub node: Option<Arc<GradNode>>,
    saved: Option<SavedTensor>,
}

/// The part of a node that a backward pass frees, unless it retains the graph.
#[derive(Clone)]
pub(super) struct BackwardState {
    pub grad_fn: GradFn,
    pub edges: SmallVec<[Edge; 3]>,
    saved_output: Option<SavedTensor>,
}

/// One node of the tape.
pub struct GradNode {
    /// Larger than that of every input.
    pub(super) sequence_nr: u64,
    /// Set on a leaf: the key of its gradient.
    pub(super) leaf_id: Option<u64>,
    pub(super) shape: Shape,
    pub(super) dtype: DType,
    pub(super) site: Site,
    /// `None` on a leaf, and once it has been freed.
    pub(super) state: Mutex<Option<BackwardState>>,
}

impl GradNode {
    /// Gives back the allocation of a node whose state has been freed.
    pub(super) fn recycle(self: Arc<Self>) {
        FREE_NODES.with_borrow_mut(|free| free.recycle(self));
    }
}

impl Drop for GradNode {
    /// Unlinks a chain of any length without recursion.
    fn drop(&mut self) {
        if self.state.get_mut().is_none() {
            return;
        }
        let take_inputs = |node: &mut Self| {
            node.state.get_mut().take().into_iter().flat_map(|state| state.edges).filter_map(|edge| edge.node)
        };
        let mut stack: SmallVec<[_; 8]> = take_inputs(self).collect();
        while let Some(node) = stack.pop() {
            if let Some(mut last) = Arc::into_inner(node) {
                stack.extend(take_inputs(&mut last));
            }
        }
    }
}

/// The argument of a backward function: PyTorch's `ctx`, with the incoming gradient.
pub struct BackwardCtx<'a> {
    /// The gradient of the output.
    pub grad_output: &'a Tensor,
    pub(super) node: &'a Arc<GradNode>,
    pub(super) state: &'a BackwardState,
    pub(super) unpack_cache: &'a RefCell<UnpackCache>,
}

impl BackwardCtx<'_> {
    fn unpack(&self, saved: Option<&SavedTensor>, grad_node: Option<Arc<GradNode>>) -> Tensor {
        let saved = saved.expect("the backward function declared that it saves this");
        Tensor { data: saved.unpack(self.grad_output, &mut self.unpack_cache.borrow_mut()), grad_node, half: None }
    }

    /// A saved input.
    pub fn input(&self, index: usize) -> Tensor {
        let edge = &self.state.edges[index];
        self.unpack(edge.saved.as_ref(), edge.node.clone())
    }

    /// The saved output.
    pub fn output(&self) -> Tensor {
        self.unpack(self.state.saved_output.as_ref(), Some(self.node.clone()))
    }

    /// The shape of an input that requires a gradient.
    pub fn input_shape(&self, index: usize) -> &[usize] {
        &self.state.edges[index].node.as_ref().expect("the input requires a gradient").shape
    }

    /// Calls `grad_input` for each input that requires a gradient.
    pub fn grad_inputs(&self, mut grad_input: impl FnMut(usize) -> Tensor) -> GradInputs {
        let edges = self.state.edges.iter().enumerate();
        edges.map(|(index, edge)| edge.node.is_some().then(|| grad_input(index))).collect()
    }
}

/// The tensor's value as a leaf whose gradient is keyed by `id`.
#[track_caller]
pub fn leaf(tensor: &Tensor, id: u64) -> Tensor {
    assert!(tensor.dtype().is_float(), "only floats have gradients, but this is {tensor:?}");
    tensor.clone().with_grad_node(Some(id), None, current_site())
}

/// The key of a leaf's gradient; `None` for any other tensor.
pub fn leaf_id(tensor: &Tensor) -> Option<u64> {
    tensor.grad_node.as_ref()?.leaf_id
}

impl Tensor {
    /// The same value, as a new leaf whose gradient [`Tensor::backward`] computes.
    #[track_caller]
    pub fn with_grad(&self) -> Self {
        leaf(self, fresh_id())
    }

    /// Whether a gradient would flow back through this tensor.
    pub fn requires_grad(&self) -> bool {
        self.grad_node.is_some()
    }

    /// The same value, through which no gradient flows.
    pub fn detach(&self) -> Self {
        self.data.clone().into()
    }

    /// The result of an identity operation: this tensor, detached under `no_grad`.
    pub(crate) fn alias(&self) -> Self {
        if is_grad_enabled() { self.clone() } else { self.detach() }
    }

    /// Whether a float result of these inputs requires a gradient.
    pub(crate) fn needs_grad(inputs: &[&Self]) -> bool {
        inputs.iter().any(|input| input.requires_grad()) && is_grad_enabled()
    }

    #[inline(always)]
    fn with_grad_node(mut self, leaf_id: Option<u64>, state: Option<BackwardState>, site: Site) -> Self {
        let (sequence_nr, dtype) = (fresh_id(), self.dtype());
        let make =
            || GradNode { sequence_nr, leaf_id, shape: shape_of(self.shape()), dtype, site, state: state.into() };
        self.grad_node = Some(FREE_NODES.with_borrow_mut(|free| free.allocate(make)));
        self
    }

    /// Puts this result on the tape, and saves only what the inputs that require a gradient need.
    pub(super) fn attach_grad_fn(
        self,
        grad_fn: GradFn,
        inputs: &[&Self],
        to_save: impl Fn(usize) -> ToSave,
        site: Site,
    ) -> Self {
        let to_save = ToSave::needed_by(inputs, to_save);
        let edge = |(index, input): (usize, &&Self)| Edge {
            node: input.grad_node.clone(),
            saved: to_save.has_input(index).then(|| SavedTensor::new(&input.data)),
        };
        let saved_output = (to_save.0 & ToSave::OUTPUT.0 != 0).then(|| SavedTensor::new(&self.data));
        let edges = inputs.iter().enumerate().map(edge).collect();
        self.with_grad_node(None, Some(BackwardState { grad_fn, edges, saved_output }), site)
    }

    /// Gives a result that was computed under `no_grad` its own backward function, as `torch.autograd.Function` does.
    ///
    /// The function should get its tensors from the [`BackwardCtx`], so that it can be differentiated again. A tensor
    /// that it captures instead must be detached, and is a constant to a second derivative.
    #[track_caller]
    pub(crate) fn with_grad_fn(
        self,
        inputs: &[&Self],
        to_save: ToSave,
        backward: impl Fn(&BackwardCtx<'_>) -> GradInputs + Send + Sync + 'static,
    ) -> Self {
        if self.dtype().is_float() && Self::needs_grad(inputs) {
            self.attach_grad_fn(GradFn::Custom(Arc::new(backward)), inputs, |_| to_save, current_site())
        } else {
            self
        }
    }

    /// As [`Tensor::with_grad_fn`], for a result of one input, whose gradient `backward` returns.
    #[track_caller]
    pub(crate) fn with_unary_grad_fn(
        self,
        input: &Self,
        to_save: ToSave,
        backward: impl Fn(&BackwardCtx<'_>) -> Self + Send + Sync + 'static,
    ) -> Self {
        self.with_grad_fn(&[input], to_save, move |ctx| ctx.grad_inputs(|_| backward(ctx)))
    }
}
