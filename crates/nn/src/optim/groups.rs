//! Param groups: which update rule and which options apply to a parameter.

use rustc_hash::FxHashMap;
use tefra_tensor::DType;

use super::rate::GroupRate;
use super::rule::Algorithm;
use crate::nn::cell::TensorSpec;
use crate::nn::visitor::{Leaf, walk};
use crate::nn::{Module, Param};

/// Chooses parameters by path and handle.
pub type Selector = Box<dyn Fn(&str, &Param) -> bool + Send + Sync>;

pub struct ParamGroup {
    /// `None` for the default group, which takes the parameters that no other selects.
    pub select: Option<Selector>,
    pub rule: Box<dyn Algorithm>,
    pub rate: GroupRate,
    pub decay: f64,
    pub decay_only: Option<Selector>,
}

impl ParamGroup {
    pub fn state_names(&self) -> &'static [&'static str] {
        self.rule.state(self.rate.momentum(0).is_some())
    }

    /// The name and the spec of each tensor that is kept for a parameter.
    pub fn state_specs(&self, parameter: TensorSpec) -> impl Iterator<Item = (&'static str, TensorSpec)> {
        self.state_names().iter().map(move |&name| {
            let shape = self.rule.state_shape(name, &parameter.shape);
            (name, TensorSpec { shape, dtype: DType::F32, device: parameter.device })
        })
    }
}

/// A parameter's group, by index, and whether weight decay applies to it.
#[derive(Clone, Copy, PartialEq)]
pub struct Membership {
    pub group: usize,
    pub decays: bool,
}

impl Membership {
    /// A selector chooses a tied parameter by any of its paths. The default group is the first.
    pub fn new(groups: &[ParamGroup], paths: &[String], param: &Param) -> Self {
        let chooses = |select: &Selector| paths.iter().any(|path| select(path, param));
        let group = groups.iter().position(|group| group.select.as_ref().is_some_and(chooses)).unwrap_or(0);
        Self { group, decays: groups[group].decay_only.as_ref().is_none_or(chooses) }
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
