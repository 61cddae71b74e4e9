//! Walking a module. A walk allocates nothing: a path is a list on the stack until someone prints it.

use std::fmt;
use std::ops::ControlFlow;
use std::sync::Arc;

use tefra_tensor::internal::{ScopeGuard, enter_module};

use super::cell::Cell;
use super::{Buffer, Mode, Module, Param};

/// Where a leaf lies in the module that is being walked. It displays as `blocks.3.weight`.
pub(crate) enum Path<'a> {
    Root,
    Name(&'a Self, &'a str),
    Index(&'a Self, usize),
}

impl Path<'_> {
    fn depth(&self) -> u32 {
        match self {
            Self::Root => 0,
            Self::Name(parent, name) => parent.depth() + 1 + name.bytes().filter(|&byte| byte == b'.').count() as u32,
            Self::Index(parent, _) => parent.depth() + 1,
        }
    }
}

impl fmt::Display for Path<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (parent, last): (_, &dyn fmt::Display) = match self {
            Self::Root => return Ok(()),
            Self::Name(parent, name) => (parent, name),
            Self::Index(parent, index) => (parent, index),
        };
        if let Self::Root = parent { write!(f, "{last}") } else { write!(f, "{parent}.{last}") }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Leaf<'a> {
    Param(&'a Param),
    Buffer(&'a Buffer),
    Mode(&'a Mode),
    /// Nothing but a path for reports: a layer of a `Sequential`, which may have no leaves of its own.
    Scope(u64),
}

impl<'a> Leaf<'a> {
    pub fn cell(self) -> Option<&'a Arc<Cell>> {
        match self {
            Self::Param(Param { cell, .. }) | Self::Buffer(Buffer { cell, .. }) => Some(cell),
            Self::Mode(_) | Self::Scope(_) => None,
        }
    }

    pub fn scope_id(self) -> u64 {
        match self {
            Self::Param(&Param { scope_id, .. })
            | Self::Buffer(&Buffer { scope_id, .. })
            | Self::Mode(&Mode { scope_id, .. })
            | Self::Scope(scope_id) => scope_id,
        }
    }
}

/// What a hand-written [`Module::visit`] shows its fields to.
pub struct Visitor<'a> {
    path: &'a Path<'a>,
    on_leaf: &'a mut dyn FnMut(&Path<'_>, Leaf<'_>) -> ControlFlow<()>,
    finished: bool,
}

impl Visitor<'_> {
    /// Visits a field under a name.
    pub fn child(&mut self, name: &str, module: &(impl Module + ?Sized)) {
        self.child_with(name, |inner| module.visit(inner));
    }

    #[doc(hidden)]
    pub fn child_with(&mut self, name: &str, visit: impl FnOnce(&mut Visitor<'_>)) {
        self.descend(&Path::Name(self.path, name), visit);
    }

    /// Visits an element of a list under its index.
    pub fn element(&mut self, index: usize, module: &(impl Module + ?Sized)) {
        self.descend(&Path::Index(self.path, index), |inner| module.visit(inner));
    }

    fn descend(&mut self, path: &Path<'_>, visit: impl FnOnce(&mut Visitor<'_>)) {
        if !self.finished {
            let mut inner = Visitor { path, on_leaf: self.on_leaf, finished: false };
            visit(&mut inner);
            self.finished = inner.finished;
        }
    }

    pub(crate) fn leaf(&mut self, leaf: Leaf<'_>) {
        self.finished = self.finished || (self.on_leaf)(self.path, leaf).is_break();
    }
}

fn walk_until(module: &(impl Module + ?Sized), mut on_leaf: impl FnMut(&Path<'_>, Leaf<'_>) -> ControlFlow<()>) {
    module.visit(&mut Visitor { path: &Path::Root, on_leaf: &mut on_leaf, finished: false });
}

/// Shows `on_leaf` every leaf in the order of declaration; a tied one once for each of its paths.
pub(crate) fn walk(module: &(impl Module + ?Sized), mut on_leaf: impl FnMut(&Path<'_>, Leaf<'_>)) {
    walk_until(module, |path, leaf| {
        on_leaf(path, leaf);
        ControlFlow::Continue(())
    });
}

/// Opens a module's scope, which reports resolve through its first leaf. A module with no leaf stays in its parent's.
pub fn enter<M: Module + ?Sized>(module: &M) -> Option<ScopeGuard> {
    let mut scope = None;
    walk_until(module, |path, leaf| {
        scope = Some(enter_module(kind_of::<M>(), leaf.scope_id(), path.depth()));
        ControlFlow::Break(())
    });
    scope
}

/// The name of a type without its path or its arguments.
pub(crate) fn kind_of<T: ?Sized>() -> &'static str {
    let name = std::any::type_name::<T>();
    let end = name.find('<').unwrap_or(name.len());
    &name[name[..end].rfind(':').map_or(0, |colon| colon + 1)..end]
}
