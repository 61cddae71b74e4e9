//! The step that all optimizers share: pair parameters with gradients, record their updates, commit them, flush.

use std::sync::{Arc, OnceLock};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tefra_tensor::internal::{
    AutocastGuard, FlushReason, SiteGuard, enter_label, flush_because, gradient_map, next_launch,
};
use tefra_tensor::{DType, Device, ErrorKind, Gradients, Result, Tensor};

use super::Schedule;
use super::clip::Clipping;
use super::history::{Count, History};
use super::pack::{Cells, Packs};
use super::rule::{Rule, non_negative};
use super::scaling::{LossScale, Policy, undone_unless};
use crate::nn::cell::{Cell, Content};
use crate::nn::visitor::{Leaf, walk};
use crate::nn::{Module, Param};

type Selector = Box<dyn Fn(&str, &Param) -> bool + Send + Sync>;
pub type Pairs = Vec<(Arc<Cell>, Tensor)>;
pub type State = SmallVec<[Tensor; 3]>;

/// What each group has of its own, besides its rule.
pub struct Settings {
    pub schedule: Box<dyn Schedule>,
    pub decay: f64,
    pub decay_only: Option<Selector>,
}

struct Group {
    select: Selector,
    settings: Settings,
    rule: Box<dyn Rule>,
}

/// Which settings apply to a parameter.
#[derive(Clone, Copy, PartialEq)]
pub struct Membership {
    /// `None` for the optimizer's own.
    group: Option<usize>,
    pub decays: bool,
}

/// What is kept for one parameter.
pub struct Slot {
    pub membership: Membership,
    /// Empty until the first update, and while a pack holds it.
    pub state: State,
    pub updates: Count,
    /// See [`Factors::skipped`]. Parameters that have always been updated together share it.
    pub skipped: Option<Arc<Tensor>>,
    /// The latest attempt in which it had a gradient.
    pub attempt: u64,
    /// The half type to which autocast cast it for that attempt.
    pub cast: Option<DType>,
    /// The half copies that were made for it since an update last wrote one.
    pub lost_copies: u8,
}

/// What the factors of an update follow from.
pub type Key = (Membership, u64, Option<*const Tensor>);

impl Slot {
    pub fn new(membership: Membership) -> Self {
        let (state, updates) = (State::new(), Count::default());
        Self { membership, state, updates, skipped: None, attempt: 0, cast: None, lost_copies: 0 }
    }

    pub fn key(&self) -> Key {
        (self.membership, self.updates.total(), self.skipped.as_ref().map(Arc::as_ptr))
    }
}

/// An optimizer without its rule.
pub struct Engine {
    pub(super) settings: Settings,
    pub(super) clipping: Clipping,
    pub(super) allows_missing: bool,
    pub(super) scaling: Policy,
    /// Set by the first scaled backward pass.
    pub(super) loss_scale: OnceLock<LossScale>,
    pub(super) packs: Packs,
    /// Weights link to these weakly.
    pub(super) half_copies: Vec<Tensor>,
    pub(super) slots: FxHashMap<u64, Slot>,
    /// Void steps included, until the next step takes them off.
    pub(super) steps: u64,
    pub(super) history: History,
    groups: Vec<Group>,
    attempts: u64,
}

impl Engine {
    #[track_caller]
    pub(super) fn new(schedule: impl Schedule + 'static, decay: f64) -> Self {
        non_negative("the learning rate", schedule.rate(0));
        Self {
            settings: Settings { schedule: Box::new(schedule), decay, decay_only: None },
            clipping: Clipping::default(),
            allows_missing: false,
            scaling: Policy::default(),
            loss_scale: OnceLock::new(),
            packs: Packs::default(),
            half_copies: Vec::new(),
            slots: FxHashMap::default(),
            steps: 0,
            history: History::default(),
            groups: Vec::new(),
            attempts: 0,
        }
    }

    #[track_caller]
    pub(super) fn add_group(&mut self, select: Selector, (other, rule): (Self, Box<dyn Rule>)) {
        let is_plain = other.clipping == Clipping::default() && other.scaling == Policy::default();
        assert!(
            other.groups.is_empty() && is_plain && !other.allows_missing,
            "group: groups, clipping, loss scaling and allow_missing_gradients act on the whole model; set them on \
             the outer optimizer"
        );
        self.assert_unused("group");
        other.assert_unused("group");
        self.groups.push(Group { select, settings: other.settings, rule });
    }

    /// For a setting that decides what state a parameter has.
    #[track_caller]
    pub(super) fn assert_unused(&self, setting: &str) {
        assert!(self.slots.is_empty(), "{setting}: set it before the optimizer's first step or load");
    }

    pub(super) fn steps(&self) -> u64 {
        self.steps - u64::from(self.history.voided())
    }

    /// A selector chooses a tied parameter by any of its paths.
    pub(super) fn membership(&self, paths: &[String], param: &Param) -> Membership {
        let chooses = |select: &Selector| paths.iter().any(|path| select(path, param));
        let group = self.groups.iter().position(|group| chooses(&group.select));
        let settings = group.map_or(&self.settings, |group| &self.groups[group].settings);
        Membership { group, decays: settings.decay_only.as_ref().is_none_or(chooses) }
    }

    pub(super) fn group_of<'a>(&'a self, own: &'a dyn Rule, membership: Membership) -> (&'a dyn Rule, &'a Settings) {
        membership
            .group
            .map_or((own, &self.settings), |group| (&*self.groups[group].rule, &self.groups[group].settings))
    }

    pub(super) fn state_names(&self, own: &dyn Rule, membership: Membership) -> &'static [&'static str] {
        let (rule, settings) = self.group_of(own, membership);
        rule.state(settings.schedule.momentum(0).is_some())
    }

    /// The kinds of the optimizer and its groups, as in `Muon+AdamW`.
    pub(super) fn kinds(&self, own: &dyn Rule) -> String {
        self.groups.iter().fold(own.name().into(), |kinds, group| format!("{kinds}+{}", group.rule.name()))
    }

    #[track_caller]
    pub(super) fn scaled_backward(&self, loss: &Tensor) -> Gradients {
        let _scope = enter_label("optimizer");
        let _site = SiteGuard::here();
        self.loss_scale.get_or_init(|| LossScale::new(self.scaling.initial, [0, 0], &loss.device())).backward(loss)
    }

    #[track_caller]
    pub(super) fn step(&mut self, rule: &dyn Rule, model: &dyn Module, gradients: Gradients) -> Result<()> {
        let _scope = enter_label("optimizer");
        let _modes = (SiteGuard::here(), AutocastGuard::off());

        self.forget_void_steps();
        self.attempts += 1;
        let (paired, buffers) = self.pair(rule, model, gradients);
        let mut bundles = self.bundle(rule, paired);
        self.review_packs(&bundles)?;
        let gradients = bundles.iter().map(|bundle| &bundle.gradient);
        let checked = self.loss_scale.get().map(|scale| scale.after(self.scaling, gradients));
        let (finite, loss_scale) = checked.transpose()?.unzip();
        self.clipping.apply(bundles.iter_mut().map(|bundle| &mut bundle.gradient));
        let buffers = undone_unless(finite.as_ref(), buffers)?;
        let changes = self.record(rule, &bundles, finite)?;
        let was_cast = |cells: &&Cells| cells.iter().any(|cell| self.slots[&cell.id].cast.is_some());
        let cast: Vec<_> = bundles.iter().map(|bundle| &bundle.cells).filter(was_cast).cloned().collect();
        let held = bundles.iter().filter(|_| self.needs_gradient_norm());
        let gradient_bytes = held.map(|bundle| bundle.gradient.numel() * DType::F32.size()).sum();
        let is_loose = |cells: &Cells| cells.len() > 1 && !self.packs.all.iter().any(|pack| pack.serves(cells));
        let loose: Vec<_> = bundles.into_iter().map(|bundle| bundle.cells).filter(is_loose).collect();

        let mut devices = SmallVec::<[Device; 1]>::new();
        for device in changes.iter().map(|change| change.weight.device()) {
            if !devices.contains(&device) {
                devices.push(device);
            }
        }
        let receipts = devices.iter().map(next_launch).collect::<Result<_>>()?;
        buffers.into_iter().for_each(|(cell, value)| cell.store(Content::Ready(value)));
        self.half_copies.clear();
        changes.into_iter().for_each(|change| self.store(change));
        self.loss_scale = loss_scale.map_or_else(OnceLock::new, OnceLock::from);
        let result = flush_because(FlushReason::OptimizerStep);
        if result.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::Fault) {
            self.history.push(receipts);
            self.steps += 1;
            for slot in self.slots.values_mut() {
                slot.updates = slot.updates.after_step(slot.attempt == self.attempts);
            }
        }
        result?;
        loose.into_iter().for_each(|cells| self.pack(cells));
        self.add_half_copies(&cast, gradient_bytes);
        Ok(())
    }

    /// Whether every gradient must be there before any update.
    pub(super) fn needs_gradient_norm(&self) -> bool {
        self.clipping.norm.is_some() || self.loss_scale.get().is_some()
    }

    pub(super) fn slot(&mut self, cell: &Cell) -> &mut Slot {
        self.slots.get_mut(&cell.id).expect("pairing gives each parameter a slot")
    }

    fn forget_void_steps(&mut self) {
        let voided = self.history.voided();
        if voided > 0 {
            self.history.forget(voided);
            self.steps -= u64::from(voided);
            self.slots.values_mut().for_each(|slot| slot.updates = slot.updates.without_latest(voided));
        }
    }

    /// Each trainable parameter, tied or not, with its gradient. Gradients of anything else are dropped. And each
    /// buffer that a skipped step would have to put back, with its earlier value.
    #[track_caller]
    fn pair(&mut self, rule: &dyn Rule, model: &dyn Module, mut gradients: Gradients) -> (Pairs, Pairs) {
        let gradients = gradient_map(&mut gradients);
        let (mut paired, mut missing, mut refused) = (Vec::with_capacity(gradients.len()), Vec::new(), None);
        let (known, mut any_trainable) = (self.slots.len(), false);
        let (mut buffers, mut paths) = (Vec::new(), None);
        walk(model, |path, leaf| {
            if let Leaf::Buffer(buffer) = leaf {
                buffers.extend(buffer.cell.take_value_before_step().map(|before| (buffer.cell.clone(), before)));
            }
            let Leaf::Param(param @ Param { cell, .. }) = leaf else { return };
            if !cell.is_trainable() {
                return;
            }
            any_trainable = true;
            if !self.slots.contains_key(&cell.id) {
                let membership =
                    self.membership(&paths.get_or_insert_with(|| paths_of_parameters(model))[&cell.id], param);
                if let Some(reason) = self.group_of(rule, membership).0.refusal(&param.sizes()) {
                    refused.get_or_insert_with(|| format!("`{path}` is {param:?}, but {reason}"));
                    return;
                }
                self.slots.insert(cell.id, Slot::new(membership));
            }
            let (attempt, allows_missing) = (self.attempts, self.allows_missing);
            let slot = self.slot(cell);
            if let Some(gradient) = gradients.remove(&cell.id) {
                (slot.attempt, slot.cast) = (attempt, cell.casts.take());
                paired.push((cell.clone(), gradient.detach().to_dtype(DType::F32)));
            } else if slot.attempt != attempt && !allows_missing {
                missing.push(format!("`{path}`"));
            }
        });
        if self.slots.len() > known {
            model.register_paths();
        }
        if let Some(refused) = refused {
            panic!("step: {refused}");
        }
        assert!(any_trainable, "step: the model has no trainable parameter; all are frozen, or in skipped fields");
        assert!(
            missing.is_empty(),
            "step: no gradient for {}; the loss does not depend on it, or it was used under no_grad or detached. \
             If that is meant, freeze it, or set allow_missing_gradients() on the optimizer",
            missing.join(", ")
        );
        (paired, buffers)
    }
}

/// Every path of each parameter, by its id. A tied one has several.
pub(super) fn paths_of_parameters(model: &dyn Module) -> FxHashMap<u64, Vec<String>> {
    let mut paths = FxHashMap::<u64, Vec<String>>::default();
    walk(model, |path, leaf| {
        if let Leaf::Param(param) = leaf {
            paths.entry(param.cell.id).or_default().push(path.to_string());
        }
    });
    paths
}
