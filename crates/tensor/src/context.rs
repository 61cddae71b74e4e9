//! Each thread's recording context: the grad mode, the open scopes, and the current source line.

use std::cell::{Cell, RefCell};
use std::panic::Location;

use rustc_hash::FxHashMap;
use tefra_graph::{Phase, Scope, ScopeName, Site, SiteInfo};

thread_local! {
    static GRAD_ENABLED: Cell<bool> = const { Cell::new(true) };
    static SCOPE: Cell<Scope> = const { Cell::new(Scope::ROOT) };
    static FORCED_SITE: Cell<Option<Site>> = const { Cell::new(None) };
    // These caches keep the lock and the strings of the process-wide tables off the hot path.
    static SITES: RefCell<FxHashMap<(usize, Scope), Site>> = RefCell::default();
    static BACKWARD_SITES: RefCell<FxHashMap<Site, Site>> = RefCell::default();
    static LABEL_SCOPES: RefCell<FxHashMap<(Scope, &'static str), Scope>> = RefCell::default();
    static MODULE_SCOPES: RefCell<FxHashMap<(Scope, u64, u32), Scope>> = RefCell::default();
}

/// Whether this thread's operations are recorded for autograd.
pub fn is_grad_enabled() -> bool {
    GRAD_ENABLED.get()
}

/// Runs `work` on this thread with autograd off, as for evaluation.
///
/// ```
/// # use tefra_tensor::*;
/// let x = Tensor::ones(3, &Device::cpu()?).with_grad();
/// assert!(!no_grad(|| x.exp()).requires_grad());
/// # Ok::<(), Error>(())
/// ```
pub fn no_grad<T>(work: impl FnOnce() -> T) -> T {
    let _guard = GradModeGuard::set(false);
    work()
}

thread_local_guard! {
    /// Sets the grad mode until it is dropped.
    pub struct GradModeGuard(GRAD_ENABLED: bool)
}

/// Runs `work` under a name, which reports show beside its operations and their gradients. Scopes nest.
///
/// Each distinct name is kept for the life of the process, so do not put a step's number in one.
pub fn scope<T>(name: &str, work: impl FnOnce() -> T) -> T {
    let _guard = ScopeGuard::set(SCOPE.get().child(ScopeName::Label(name.into())));
    work()
}

thread_local_guard! {
    /// Keeps a scope open on this thread until it is dropped.
    pub struct ScopeGuard(SCOPE: Scope)
}

/// As [`scope`], for a hot path: it keeps the caller's line, and allocates only the first time.
pub fn enter_label(name: &'static str) -> ScopeGuard {
    let parent = SCOPE.get();
    let child = || parent.child(ScopeName::Label(name.into()));
    ScopeGuard::set(LABEL_SCOPES.with_borrow_mut(|scopes| *scopes.entry((parent, name)).or_insert_with(child)))
}

/// Opens the scope of a module; see [`ScopeName::Module`].
pub fn enter_module(kind: &'static str, cell: u64, depth: u32) -> ScopeGuard {
    let parent = SCOPE.get();
    let child = || parent.child(ScopeName::Module { kind, cell, depth });
    ScopeGuard::set(MODULE_SCOPES.with_borrow_mut(|scopes| *scopes.entry((parent, cell, depth)).or_insert_with(child)))
}

/// The site of an operation that is recorded now.
#[track_caller]
pub fn current_site() -> Site {
    let at = Location::caller();
    FORCED_SITE.get().unwrap_or_else(|| {
        let scope = SCOPE.get();
        let intern = || Site::new(SiteInfo { file: at.file().into(), line: at.line(), scope, phase: Phase::Forward });
        SITES.with_borrow_mut(|sites| *sites.entry((std::ptr::from_ref(at).addr(), scope)).or_insert_with(intern))
    })
}

thread_local_guard! {
    /// Attributes every operation on this thread to one site until it is dropped, even those inside closures.
    pub struct SiteGuard(FORCED_SITE: Option<Site>)
}

impl SiteGuard {
    /// The caller's line, under the scopes that are open now.
    #[track_caller]
    pub fn here() -> Self {
        Self::at(current_site())
    }

    /// A site from an earlier call of [`current_site`].
    pub fn at(site: Site) -> Self {
        Self::set(Some(site))
    }
}

/// The site of the gradient of an operation.
pub fn backward_site(forward: Site) -> Site {
    let intern = || Site::new(SiteInfo { phase: Phase::Backward, ..forward.info() });
    BACKWARD_SITES.with_borrow_mut(|sites| *sites.entry(forward).or_insert_with(intern))
}
