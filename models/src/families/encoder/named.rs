//! A field whose name depends on the family.

use std::ops::Deref;

use tefra::nn::{Copies, LayerMut, Visitor};
use tefra::prelude::*;

/// A module under a path. Flattened into its owner, it lets families share a layer and keep their own parameter names.
#[derive(Debug)]
pub struct Named<M>(pub &'static str, pub M);

impl<M> Deref for Named<M> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.1
    }
}

impl<M: Module> Module for Named<M> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.child(self.0, &self.1);
    }

    fn named_layers_mut(&mut self) -> Vec<(String, LayerMut<'_>)> {
        LayerMut::under(self.0, &mut self.1).into_iter().collect()
    }
}

impl<M: Duplicate> Duplicate for Named<M> {
    fn duplicate_with(&self, copies: &mut Copies) -> Self {
        Self(self.0, self.1.duplicate_with(copies))
    }
}
