//! The decisions' side of the join. A run repeats a few plans many times, so each kind of work and each decision is
//! described once, and counted.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::Serialize;
use tefra_decisions::{Decision, Explanation, FlushRecord, LogEntry, Topic};
use tefra_graph::{DispatchId, Site};

use crate::location::{LocationCache, SourceLocation};

/// The arithmetic that a GPU does in the time it takes to move a byte, roughly. It only weighs dispatches that share an
/// interval against each other.
const FLOPS_PER_BYTE: f64 = 16.0;

/// One of the operations in a dispatch.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
#[non_exhaustive]
pub struct Operation {
    /// The primitive.
    pub name: String,
    /// The `file:line` that recorded it, or whose gradient it is.
    pub source: String,
    /// The path of its module.
    pub module: Option<String>,
    /// Whether it is part of a gradient.
    pub backward: bool,
}

/// A decision, and how often it applied.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
#[non_exhaustive]
pub struct CountedDecision {
    /// Where in Tefra it was made.
    pub topic: Topic,
    /// What was chosen.
    pub chosen: String,
    /// What was not.
    pub instead_of: String,
    /// Why.
    pub because: String,
    /// The figure that was needed, where one decided.
    pub required: Option<u64>,
    /// The figure that it was held against.
    pub available: Option<u64>,
    /// The kernel of the dispatch that it shaped.
    pub kernel: Option<String>,
    /// The `file:line` that it concerns.
    pub source: Option<String>,
    /// The times that it applied within the report's window.
    pub count: u64,
}

impl CountedDecision {
    /// The choice, the alternative and the reason, as one clause.
    pub(crate) fn summary(&self) -> String {
        format!("{}, instead of {}, because {}", self.chosen, self.instead_of, self.because)
    }
}

/// Where some device work came from.
#[derive(Debug)]
pub enum WorkOrigin {
    /// The source location of its main operation.
    Script(Arc<SourceLocation>),
    Copy,
    /// A dispatch whose record the log has dropped.
    Unknown,
}

/// One step of a plan, at one set of sites; or a copy.
#[derive(Debug)]
pub struct DeviceWork {
    pub label: Arc<str>,
    pub origin: WorkOrigin,
    pub operations: Vec<Operation>,
    pub flops: u64,
    pub bytes: u64,
    pub predicted: Option<tefra_decisions::Predicted>,
    /// Indices into [`Catalog::decisions`].
    pub decisions: Vec<usize>,
}

impl DeviceWork {
    /// Its weight in the division of an interval that it shares.
    pub fn weight(&self) -> f64 {
        (self.flops as f64).max(self.bytes as f64 * FLOPS_PER_BYTE).max(1.0)
    }

    pub fn location(&self) -> Option<&SourceLocation> {
        if let WorkOrigin::Script(location) = &self.origin { Some(location) } else { None }
    }
}

/// A plan at one set of sites.
struct PlanEntry {
    first_work: usize,
    decisions: Vec<usize>,
}

#[derive(Default)]
pub struct Catalog {
    pub works: Vec<DeviceWork>,
    pub decisions: Vec<CountedDecision>,
    /// For each flush, the decisions about it as a whole.
    pub flushes: Vec<Vec<usize>>,
    pub locations: LocationCache,
    /// The work and the flush of each dispatch.
    dispatches: FxHashMap<DispatchId, (usize, usize)>,
    /// The decision and the site of each dispatch that belongs to no flush, as those of the tuner's trials.
    standalone: FxHashMap<DispatchId, (usize, Site)>,
    /// The work that no logged plan has: by its label, whether it is a dispatch, and its standalone decision.
    works_outside_plans: FxHashMap<(Arc<str>, bool, Option<usize>), usize>,
    decision_numbers: FxHashMap<CountedDecision, usize>,
}

impl Catalog {
    pub fn new(entries: &[&LogEntry]) -> Self {
        let mut catalog = Self::default();
        let mut plans = FxHashMap::<(*const Explanation, &[Site]), PlanEntry>::default();
        for entry in entries {
            let counted = match entry {
                LogEntry::Single(decision) => {
                    let number = catalog.intern_decision(decision, None, decision.source);
                    catalog.standalone.extend(decision.dispatch.zip(decision.source.map(|site| (number, site))));
                    vec![number]
                }
                LogEntry::Flush(record) => {
                    let key = (Arc::as_ptr(&record.explanation), &*record.sites);
                    let plan = plans.entry(key).or_insert_with(|| catalog.describe(record));
                    catalog.add_flush(record, plan)
                }
            };
            counted.into_iter().for_each(|decision| catalog.decisions[decision].count += 1);
        }
        catalog
    }

    /// Returns all the flush's decisions.
    fn add_flush(&mut self, record: &FlushRecord, plan: &PlanEntry) -> Vec<usize> {
        let flush = self.flushes.len();
        self.dispatches.extend(record.ids.iter().enumerate().map(|(step, id)| (id, (plan.first_work + step, flush))));
        let own = record.decisions().take(record.decision_count() - record.explanation.choices.len());
        let own: Vec<_> = own.map(|decision| self.intern_decision(&decision, None, decision.source)).collect();
        let all = [&own[..], &plan.decisions].concat();
        self.flushes.push(own);
        all
    }

    fn describe(&mut self, record: &FlushRecord) -> PlanEntry {
        let (first_work, explanation) = (self.works.len(), &record.explanation);
        for (number, step) in explanation.steps.iter().enumerate() {
            let operations = step.operations.iter().map(|(name, node)| {
                let location = self.locations.of(record.sites[node.index()]);
                let (source, module) = (location.source.clone(), location.module.clone());
                Operation { name: name.to_string(), source, module, backward: location.backward }
            });
            self.works.push(DeviceWork {
                label: step.label.clone(),
                operations: operations.collect(),
                origin: WorkOrigin::Script(self.locations.of(record.sites[step.main.index()])),
                flops: step.flops,
                bytes: step.bytes,
                predicted: explanation.forecast.as_ref().map(|forecast| forecast.steps[number]),
                decisions: Vec::new(),
            });
        }
        let mut decisions = Vec::new();
        for choice in &explanation.choices {
            let kernel = choice.step.map(|step| explanation.steps[step].label.to_string());
            let number =
                self.intern_decision(&choice.decision, kernel, choice.node.map(|node| record.sites[node.index()]));
            decisions.push(number);
            if let Some(step) = choice.step {
                self.works[first_work + step].decisions.push(number);
            }
        }
        PlanEntry { first_work, decisions }
    }

    fn intern_decision(&mut self, decision: &Decision, kernel: Option<String>, site: Option<Site>) -> usize {
        let uncounted = CountedDecision {
            topic: decision.topic,
            chosen: decision.chosen.clone(),
            instead_of: decision.instead_of.clone(),
            because: decision.because.clone(),
            required: decision.required,
            available: decision.available,
            kernel,
            source: site.map(|site| self.locations.of(site).source.clone()),
            count: 0,
        };
        *self.decision_numbers.entry(uncounted).or_insert_with_key(|uncounted| {
            self.decisions.push(uncounted.clone());
            self.decisions.len() - 1
        })
    }

    /// The index of an interval's work, and of its flush if the log has that.
    pub fn join(&mut self, label: &Arc<str>, dispatch: Option<DispatchId>) -> (usize, Option<usize>) {
        if let Some(&(work, flush)) = dispatch.and_then(|id| self.dispatches.get(&id)) {
            return (work, Some(flush));
        }
        let standalone = dispatch.and_then(|id| self.standalone.get(&id)).copied();
        let key = (label.clone(), dispatch.is_some(), standalone.map(|(decision, _)| decision));
        let work = self.works_outside_plans.entry(key).or_insert_with(|| {
            let (origin, decisions) = match standalone {
                Some((decision, site)) => (WorkOrigin::Script(self.locations.of(site)), vec![decision]),
                None => (if dispatch.is_some() { WorkOrigin::Unknown } else { WorkOrigin::Copy }, Vec::new()),
            };
            let (label, operations) = (label.clone(), Vec::new());
            self.works.push(DeviceWork { label, origin, operations, flops: 0, bytes: 0, predicted: None, decisions });
            self.works.len() - 1
        });
        (*work, None)
    }
}
