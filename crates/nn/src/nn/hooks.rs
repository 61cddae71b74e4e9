//! Wrapping or replacing what a layer computes, without changing its type. LoRA and quantization are both done so.

use std::any::Any;
use std::fmt::Debug;

use tefra_tensor::Tensor;
use tefra_tensor::internal::SiteGuard;

use super::{Copies, Duplicate, Module, Visitor};

/// A module that stands around the forward pass of a layer of type `L`. Its parameters count as the layer's.
pub trait ForwardHook<L>: Module + Debug + Any + Send + Sync {
    /// The layer's output. `inner` computes what it would be without this hook.
    fn forward(&self, layer: &L, input: &Tensor, inner: &dyn Fn(&Tensor) -> Tensor) -> Tensor;
}

type DuplicateHook<L> = fn(&dyn Any, &mut Copies) -> Box<dyn ForwardHook<L>>;

/// A layer's hooks, the innermost first, each with the function that duplicates its type.
#[derive(Debug)]
pub(crate) struct ForwardHooks<L>(Vec<(Box<dyn ForwardHook<L>>, DuplicateHook<L>)>);

impl<L: 'static> ForwardHooks<L> {
    pub fn new() -> Self {
        Self(Vec::new())
    }

    pub fn push<H: ForwardHook<L> + Duplicate>(&mut self, hook: H) {
        self.0.push((Box::new(hook), |hook, copies| {
            Box::new(hook.downcast_ref::<H>().expect("a hook keeps its type").duplicate_with(copies))
        }));
    }

    pub fn push_innermost(&mut self, hook: impl ForwardHook<L> + Duplicate) {
        self.push(hook);
        self.0.rotate_right(1);
    }

    pub fn get<H: Any>(&self) -> Option<&H> {
        self.0.iter().find_map(|(hook, _)| (&**hook as &dyn Any).downcast_ref())
    }

    pub fn remove<H: Any>(&mut self) -> Option<H> {
        let index = self.0.iter().position(|(hook, _)| (&**hook as &dyn Any).is::<H>())?;
        (self.0.remove(index).0 as Box<dyn Any>).downcast().ok().map(|hook| *hook)
    }

    /// Runs the hooks around `plain`, the layer's own computation. All of it is attributed to the caller's line.
    #[track_caller]
    pub fn run(&self, layer: &L, input: &Tensor, plain: &dyn Fn(&Tensor) -> Tensor) -> Tensor {
        let _site = SiteGuard::here();
        self.run_innermost(self.0.len(), layer, input, plain)
    }

    fn run_innermost(&self, count: usize, layer: &L, input: &Tensor, plain: &dyn Fn(&Tensor) -> Tensor) -> Tensor {
        let Some(last) = count.checked_sub(1) else { return plain(input) };
        self.0[last].0.forward(layer, input, &|input| self.run_innermost(last, layer, input, plain))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl<L> Module for ForwardHooks<L> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.0.iter().for_each(|(hook, _)| hook.visit(visitor));
    }
}

impl<L: 'static> Duplicate for ForwardHooks<L> {
    fn duplicate_with(&self, copies: &mut Copies) -> Self {
        Self(self.0.iter().map(|(hook, copy)| (copy(&**hook, copies), *copy)).collect())
    }
}
