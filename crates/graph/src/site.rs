//! Where an operation came from: a line of the user's source, the scopes around it, and the direction of the pass.
//!
//! Sites and scopes are interned for the life of the process, so that a node carries four bytes.

use std::fmt;
use std::hash::Hash;
use std::sync::{Arc, LazyLock};

use parking_lot::RwLock;
use rustc_hash::FxHashMap;

struct Interner<T> {
    values: Vec<T>,
    numbers: FxHashMap<T, u32>,
}

type Table<T> = LazyLock<RwLock<Interner<T>>>;

const fn table<T>() -> Table<T> {
    LazyLock::new(|| RwLock::new(Interner { values: Vec::new(), numbers: FxHashMap::default() }))
}

fn intern<T: Clone + Eq + Hash>(table: &Table<T>, value: T) -> u32 {
    if let Some(&number) = table.read().numbers.get(&value) {
        return number;
    }
    let Interner { values, numbers } = &mut *table.write();
    *numbers.entry(value).or_insert_with_key(|value| {
        values.push(value.clone());
        values.len() as u32 - 1
    })
}

static SITES: Table<SiteInfo> = table();
static SCOPES: Table<(Scope, ScopeName)> = table();
static CELL_PATHS: LazyLock<RwLock<FxHashMap<u64, Arc<str>>>> = LazyLock::new(RwLock::default);

/// Tells reports the path of a parameter or buffer within its model, such as `blocks.3.attn.qkv.weight`.
pub fn name_cell(cell: u64, path: &str) {
    CELL_PATHS.write().insert(cell, path.into());
}

/// Whether an operation was written by the user or derived from one as its gradient.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Phase {
    /// Written by the user.
    Forward,
    /// Part of a gradient.
    Backward,
}

/// One level of a [`Scope`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ScopeName {
    /// A name that the user gave.
    Label(Arc<str>),
    /// A module, identified by one of its parameters or buffers, since a module does not know its own path.
    Module {
        /// The name of its type, which is used until that path is known.
        kind: &'static str,
        /// The id of a parameter or buffer within it.
        cell: u64,
        /// How many components of the cell's path lie inside the module.
        depth: u32,
    },
    /// A module whose path is known, as in a trace.
    Path(Arc<str>),
}

/// A stack of nested scopes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Scope(u32);

impl Scope {
    /// Outside every scope.
    pub const ROOT: Self = Self(0);

    /// This stack with one more level.
    pub fn child(self, name: ScopeName) -> Self {
        Self(intern(&SCOPES, (self, name)) + 1)
    }

    fn levels(self) -> impl Iterator<Item = ScopeName> {
        let entry = |scope: Self| scope.0.checked_sub(1).map(|number| SCOPES.read().values[number as usize].clone());
        std::iter::successors(entry(self), move |(parent, _)| entry(*parent)).map(|(_, name)| name)
    }

    /// The user's labels, outermost first.
    pub fn labels(self) -> Vec<Arc<str>> {
        let label = |name| if let ScopeName::Label(label) = name { Some(label) } else { None };
        let mut labels: Vec<_> = self.levels().filter_map(label).collect();
        labels.reverse();
        labels
    }

    /// The path of the innermost module, or the name of its type if it is the whole model or has not been named.
    pub fn module_path(self) -> Option<String> {
        self.levels().find_map(|name| match name {
            ScopeName::Label(_) => None,
            ScopeName::Path(path) => Some(path.to_string()),
            ScopeName::Module { kind, cell, depth } => {
                let paths = CELL_PATHS.read();
                let parent = |path: &str| (0..depth).try_fold(path.len(), |end, _| path[..end].rfind('.'));
                Some(paths.get(&cell).and_then(|path| Some(&path[..parent(path)?])).unwrap_or(kind).to_owned())
            }
        })
    }
}

/// What a [`Site`] stands for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SiteInfo {
    /// The source file, as the compiler named it.
    pub file: Arc<str>,
    /// The line, counted from 1.
    pub line: u32,
    /// The scopes that were open.
    pub scope: Scope,
    /// Forward or backward.
    pub phase: Phase,
}

/// An interned [`SiteInfo`]. It displays as `file:line`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Site(u32);

impl Site {
    /// The site that stands for this.
    pub fn new(info: SiteInfo) -> Self {
        Self(intern(&SITES, info))
    }

    /// The site of the caller, in the forward pass and outside every scope.
    #[track_caller]
    pub fn here() -> Self {
        let at = std::panic::Location::caller();
        Self::new(SiteInfo { file: at.file().into(), line: at.line(), scope: Scope::ROOT, phase: Phase::Forward })
    }

    /// What it stands for.
    pub fn info(self) -> SiteInfo {
        SITES.read().values[self.0 as usize].clone()
    }

    /// A number that a kernel can report with a fault.
    pub fn tag(self) -> u32 {
        self.0
    }

    /// The site that has this tag.
    pub fn from_tag(tag: u32) -> Option<Self> {
        ((tag as usize) < SITES.read().values.len()).then_some(Self(tag))
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let SiteInfo { file, line, phase, .. } = self.info();
        write!(f, "{file}:{line}{}", if phase == Phase::Backward { " (backward)" } else { "" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_module_scope_resolves_through_its_cell() {
        let module = |depth| ScopeName::Module { kind: "Block", cell: u64::MAX, depth };
        let scope = Scope::ROOT.child(ScopeName::Label("train".into())).child(module(2));
        assert_eq!(scope.module_path().as_deref(), Some("Block"));
        name_cell(u64::MAX, "blocks.3.attn.weight");
        assert_eq!(scope.module_path().as_deref(), Some("blocks.3"));
        assert_eq!(scope.child(module(1)).module_path().as_deref(), Some("blocks.3.attn"));
        assert_eq!(scope.child(module(4)).module_path().as_deref(), Some("Block"));
        assert_eq!(scope.labels(), ["train".into()]);
    }
}
