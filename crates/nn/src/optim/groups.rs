//! Param groups: which update rule and which options apply to a parameter.

use rustc_hash::FxHashMap;

use super::Schedule;
use super::rule::UpdateRule;
use crate::nn::visitor::{Leaf, walk};
use crate::nn::{Module, Param};

/// Chooses parameters by path and handle.
pub type Selector = Box<dyn Fn(&str, &Param) -> bool + Send + Sync>;

/// A param group's options, besides those of its update rule.
pub struct GroupOptions {
    pub schedule: Box<dyn Schedule>,
    pub decay: f64,
    pub decay_only: Option<Selector>,
}

pub struct ParamGroup {
    pub select: Selector,
    pub options: GroupOptions,
    pub rule: Box<dyn UpdateRule>,
}

/// Which options apply to a parameter.
#[derive(Clone, Copy, PartialEq)]
pub struct GroupMembership {
    /// `None` for the default group.
    group: Option<usize>,
    pub decays: bool,
}

pub struct ParamGroups {
    /// For the parameters that no added group selects.
    pub defaults: GroupOptions,
    pub added: Vec<ParamGroup>,
}

impl ParamGroups {
    /// A selector chooses a tied parameter by any of its paths.
    pub fn membership(&self, paths: &[String], param: &Param) -> GroupMembership {
        let chooses = |select: &Selector| paths.iter().any(|path| select(path, param));
        let group = self.added.iter().position(|group| chooses(&group.select));
        let options = group.map_or(&self.defaults, |group| &self.added[group].options);
        GroupMembership { group, decays: options.decay_only.as_ref().is_none_or(chooses) }
    }

    pub fn group_of<'a>(
        &'a self,
        own: &'a dyn UpdateRule,
        membership: GroupMembership,
    ) -> (&'a dyn UpdateRule, &'a GroupOptions) {
        membership.group.map_or((own, &self.defaults), |group| (&*self.added[group].rule, &self.added[group].options))
    }

    pub fn state_names(&self, own: &dyn UpdateRule, membership: GroupMembership) -> &'static [&'static str] {
        let (rule, options) = self.group_of(own, membership);
        rule.state(options.schedule.momentum(0).is_some())
    }

    /// The kinds of the optimizer and its groups, as in `Muon+AdamW`.
    pub fn kinds(&self, own: &dyn UpdateRule) -> String {
        self.added.iter().fold(own.name().into(), |kinds, group| format!("{kinds}+{}", group.rule.name()))
    }
}

/// Every path of each parameter, by its id. A tied one has several.
pub fn paths_of_parameters(model: &dyn Module) -> FxHashMap<u64, Vec<String>> {
    let mut paths = FxHashMap::<u64, Vec<String>>::default();
    walk(model, |path, leaf| {
        if let Leaf::Param(param) = leaf {
            paths.entry(param.cell.id).or_default().push(path.to_string());
        }
    });
    paths
}
