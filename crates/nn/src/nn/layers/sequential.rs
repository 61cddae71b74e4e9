//! Layers one after another.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use tefra_tensor::Tensor;
use tefra_tensor::internal::{enter_module, fresh_id};

use crate::nn::visitor::{Leaf, kind_of};
use crate::nn::{Copies, Duplicate, Forward, LayerMut, Module, Visitor};

/// What a [`Sequential`] needs of a layer whose type it has forgotten.
trait Layer: Module + Any + Send + Sync {
    // Through a trait object, the caller's line passes only where the trait itself asks for it.
    #[track_caller]
    fn call(&self, input: &Tensor) -> Tensor;

    fn boxed_duplicate(&self, copies: &mut Copies) -> Box<dyn Layer>;
}

impl<T: Module + Forward + Duplicate + Send + Sync + 'static> Layer for T {
    fn call(&self, input: &Tensor) -> Tensor {
        self.forward(input)
    }

    fn boxed_duplicate(&self, copies: &mut Copies) -> Box<dyn Layer> {
        Box::new(self.duplicate_with(copies))
    }
}

struct Entry {
    layer: Box<dyn Layer>,
    kind: &'static str,
    scope_id: u64,
}

impl Module for Entry {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.leaf(Leaf::Scope(self.scope_id));
        self.layer.visit(visitor);
    }

    fn named_layers_mut(&mut self) -> Vec<(String, LayerMut<'_>)> {
        self.layer.named_layers_mut()
    }
}

impl Duplicate for Entry {
    fn duplicate_with(&self, copies: &mut Copies) -> Self {
        Self { layer: self.layer.boxed_duplicate(copies), kind: self.kind, scope_id: fresh_id() }
    }
}

#[derive(Module)]
struct Function(#[module(skip)] Arc<dyn Fn(&Tensor) -> Tensor + Send + Sync>);

impl Forward for Function {
    fn forward(&self, input: &Tensor) -> Tensor {
        (self.0)(input)
    }
}

/// Layers of any types, applied in order, and named by their positions: `0.weight`, `2.bias`.
///
/// ```
/// # use tefra::prelude::*;
/// # let device = Device::cpu()?;
/// let model = nn::Sequential::new()
///     .then(nn::Linear::new(4, 8, &device))
///     .then(nn::ReLU)
///     .then(nn::Linear::new(8, 2, &device))
///     .then_fn(|x| x * 0.5);
/// assert_eq!(model.forward(&Tensor::ones([3, 4], &device)).shape(), [3, 2]);
/// # Ok::<(), tefra::Error>(())
/// ```
#[derive(Default, Module)]
pub struct Sequential(Vec<Entry>);

impl Sequential {
    /// No layers: the identity.
    pub fn new() -> Self {
        Self::default()
    }

    /// With one more layer at the end.
    #[must_use]
    pub fn then<L: Module + Forward + Duplicate + Send + Sync + 'static>(mut self, layer: L) -> Self {
        self.0.push(Entry { layer: Box::new(layer), kind: kind_of::<L>(), scope_id: fresh_id() });
        self
    }

    /// With a function at the end. Parameters that it captures are no part of the module, and are not trained.
    #[must_use]
    pub fn then_fn(self, function: impl Fn(&Tensor) -> Tensor + Send + Sync + 'static) -> Self {
        self.then(Function(Arc::new(function)))
    }

    /// The layer at a position, if there is one and it has this type.
    pub fn get<L: 'static>(&self, position: usize) -> Option<&L> {
        let layer: &dyn Any = &*self.0.get(position)?.layer;
        layer.downcast_ref()
    }

    /// The number of layers.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there is no layer.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Forward for Sequential {
    #[track_caller]
    fn forward(&self, input: &Tensor) -> Tensor {
        let mut output = input.clone();
        for entry in &self.0 {
            let _scope = enter_module(entry.kind, entry.scope_id, 0);
            output = entry.layer.call(&output);
        }
        output
    }
}

impl fmt::Debug for Sequential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kinds: Vec<_> = self.0.iter().map(|entry| entry.kind).collect();
        write!(f, "Sequential({})", kinds.join(", "))
    }
}
