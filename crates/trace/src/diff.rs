//! What changed between two traces.
//!
//! Operations are matched by their name, type, pass and scopes, and never by their line, since editing a script moves it.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;

use serde::Serialize;
use tefra_attribution::{Report, printable};
use tefra_graph::NodeId;
use tefra_runtime::Result;

use crate::Trace;
use crate::display::{Operation, describe_steps};
use crate::format::Digest;
use crate::read::{Cursor, RecordedFlush, TensorReader};

/// The rows of each list that are printed.
const SHOWN: usize = 10;

/// A figure that differs.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Change {
    /// What it is a figure of.
    pub what: String,
    /// The line that it concerns: in the second trace, unless only the first has it.
    pub source: Option<String>,
    /// The figure in the first trace.
    pub a: f64,
    /// The figure in the second.
    pub b: f64,
}

/// A result, or an input that was handed in, whose bits differ.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ValueChange {
    /// Its operation, in the second trace.
    pub operation: Operation,
    /// The first step in which it differs, as the first trace counts.
    pub first_step: u64,
    /// Its largest relative difference, estimated from its norm and a few of its elements. It is infinite, and null in
    /// JSON, where the two differ in what is not finite.
    pub difference: f64,
    /// The step of that difference.
    pub step: u64,
}

/// What changed between two traces, in the steps that they share. Each list has its largest change first.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Diff {
    /// Whether structure, decisions and values are all the same. Times never are.
    pub same: bool,
    /// The number of steps that were compared.
    pub steps: u64,
    /// What to know before trusting it.
    pub notices: Vec<String>,
    /// How often each operation was recorded, ranked by the elements that the change adds or removes.
    pub structure: Vec<Change>,
    /// How often each decision was made.
    pub decisions: Vec<Change>,
    /// Milliseconds per step: the wall time, the host's, and each kernel's.
    pub time: Vec<Change>,
    /// Values.
    pub values: Vec<ValueChange>,
    /// The first step in which any value differs.
    pub first_different_step: Option<u64>,
}

/// A figure of both traces for each key, with the weight by which its change is ranked.
#[derive(Default)]
struct Deltas<K>(BTreeMap<K, (Change, f64)>);

impl<K: Ord> Deltas<K> {
    fn add(&mut self, key: K, side: Side, amount: f64, describe: impl FnOnce() -> (String, Option<String>, f64)) {
        let (change, _) = self.0.entry(key).or_insert_with(|| {
            let (what, source, weight) = describe();
            (Change { what, source, a: 0.0, b: 0.0 }, weight)
        });
        *(if side == Side::A { &mut change.a } else { &mut change.b }) += amount;
    }

    fn ranked(self) -> Vec<Change> {
        let mut changes: Vec<_> = self.0.into_values().filter(|(change, _)| change.a != change.b).collect();
        let size = |(change, weight): &(Change, f64)| (change.a - change.b).abs() * weight;
        changes.sort_by(|x, y| size(y).total_cmp(&size(x)));
        changes.into_iter().map(|(change, _)| change).collect()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    A,
    B,
}

type OperationKey = (String, bool, Option<String>, Vec<String>);

fn operation_key(operation: &Operation) -> OperationKey {
    (operation.signature(), operation.backward, operation.module.clone(), operation.scopes.clone())
}

/// The values of one step, by the key of their operation and the number of earlier values with that key.
type StepValues = BTreeMap<(OperationKey, usize), (Operation, Digest)>;

/// Reads a trace one step at a time.
struct StepReader<'t> {
    cursor: Cursor<'t>,
    tensors: TensorReader<'t>,
    ahead: Option<Box<RecordedFlush<'t>>>,
    /// For each graph with its sites: its runs, and its operations.
    graphs: BTreeMap<(u64, u64), (u64, Vec<Operation>)>,
}

impl<'t> StepReader<'t> {
    fn new(trace: &'t Trace) -> Result<Self> {
        let mut cursor = trace.cursor()?;
        Ok(Self { ahead: cursor.next_flush()?, cursor, tensors: trace.tensors()?, graphs: BTreeMap::new() })
    }

    /// The next step that has a flush.
    fn upcoming(&self) -> Option<u64> {
        self.ahead.as_ref().map(|flush| flush.step)
    }

    /// Skips to a step, counts its graphs, and returns its values.
    fn take(&mut self, step: u64) -> Result<StepValues> {
        let (mut values, mut seen) = (StepValues::new(), BTreeMap::<OperationKey, usize>::new());
        while let Some(flush) = self.ahead.take_if(|flush| flush.step <= step) {
            self.ahead = self.cursor.next_flush()?;
            if flush.step < step {
                continue;
            }
            let describe = || (0..flush.graph.nodes().len() as u32).map(|node| flush.operation(NodeId(node))).collect();
            let (runs, operations) =
                self.graphs.entry((flush.call.graph, flush.call.sites)).or_insert_with(|| (0, describe()));
            *runs += 1;
            let mut digests = Vec::new();
            for (node, tensor) in flush.given() {
                digests.push((node, self.tensors.read(tensor, flush.graph[node].dtype)?.digest()));
            }
            let results = flush.digests().unwrap_or_default().iter().cloned();
            for (node, digest) in digests.into_iter().chain(flush.outputs.iter().copied().zip(results)) {
                let operation = &operations[node.index()];
                let earlier = seen.entry(operation_key(operation)).or_default();
                values.insert((operation_key(operation), *earlier), (operation.clone(), digest));
                *earlier += 1;
            }
        }
        Ok(values)
    }

    fn count_operations(&self, side: Side, deltas: &mut Deltas<OperationKey>) {
        for (runs, operations) in self.graphs.values() {
            for operation in operations {
                let elements = operation.shape.iter().product::<usize>().max(1) as f64;
                let describe = || (operation.signature(), Some(operation.location()), elements);
                deltas.add(operation_key(operation), side, *runs as f64, describe);
            }
        }
    }
}

fn decisions(reports: [(Side, &Report); 2]) -> Vec<Change> {
    let mut deltas = Deltas::default();
    for (side, report) in reports {
        for decision in &report.decisions {
            let of = decision.kernel.as_ref().map(|kernel| format!(" [{kernel}]")).unwrap_or_default();
            let what = format!("{}{of}: {}, instead of {}", decision.topic, decision.chosen, decision.instead_of);
            deltas.add(what.clone(), side, decision.count as f64, || (what, decision.source.clone(), 1.0));
        }
    }
    deltas.ranked()
}

fn times(reports: [(Side, &Report); 2], steps: u64) -> Vec<Change> {
    let mut deltas = Deltas::default();
    let are_timed = reports.iter().all(|(_, report)| report.timed);
    for (side, report) in reports {
        let mut add = |what: &str, source: &Option<String>, ms: f64| {
            deltas.add(what.to_owned(), side, ms / steps as f64, || (what.into(), source.clone(), 1.0));
        };
        add("wall time", &None, report.wall_ms);
        if are_timed {
            add("host and driver", &None, report.host_ms.unwrap_or_default());
            report.by_kernel.iter().for_each(|row| add(&row.name, &row.source, row.ms));
        }
    }
    deltas.ranked()
}

impl Trace {
    fn step_range(&self) -> Result<RangeInclusive<u64>> {
        let (first, last) =
            self.summary.first_step.zip(self.summary.last_step).ok_or_else(|| self.missing_steps(&(1..=1)))?;
        Ok(first.min(last)..=last)
    }

    /// What changed from this trace to another. Steps of one number are compared; if there are none, first with first.
    pub fn diff(&self, other: &Self) -> Result<Diff> {
        let (all_a, all_b) = (self.step_range()?, other.step_range()?);
        let shared = *all_a.start().max(all_b.start())..=*all_a.end().min(all_b.end());
        let (in_a, in_b) = if shared.is_empty() {
            let span = (all_a.end() - all_a.start()).min(all_b.end() - all_b.start());
            (*all_a.start()..=all_a.start() + span, *all_b.start()..=all_b.start() + span)
        } else {
            (shared.clone(), shared)
        };
        let mut notices = Vec::new();
        if all_a != all_b {
            let [all_a, all_b, in_a, in_b] = [&all_a, &all_b, &in_a, &in_b].map(describe_steps);
            notices.push(format!("A has {all_a} and B has {all_b}; {in_a} of A and {in_b} of B are compared."));
        }
        if self.summary.structure_only || other.summary.structure_only {
            notices.push("Values are not compared, because a trace holds structure only.".into());
        } else if self.summary.cause.is_some() || other.summary.cause.is_some() {
            notices.push("Only inputs are compared, because a flight recorder keeps no results.".into());
        }

        let (mut a, mut b, mut steps) = (StepReader::new(self)?, StepReader::new(other)?, 0);
        let mut values = BTreeMap::<_, ValueChange>::new();
        // Steps are taken as they come: a file's numbers may have any gaps.
        while let Some(step) = a.upcoming().map(|step| step.max(*in_a.start())).filter(|step| in_a.contains(step)) {
            let (before, after) = (a.take(step)?, b.take(step - in_a.start() + in_b.start())?);
            steps += 1;
            for (key, (operation, new)) in after {
                let Some((_, old)) = before.get(&key).filter(|(_, old)| old.checksum != new.checksum) else { continue };
                let difference = old.difference(&new, operation.shape.iter().product());
                let change = values.entry(key).or_insert(ValueChange { operation, first_step: step, difference, step });
                if difference > change.difference {
                    (change.difference, change.step) = (difference, step);
                }
            }
        }
        let mut values: Vec<_> = values.into_values().collect();
        values.sort_by(|x, y| y.difference.total_cmp(&x.difference));

        let mut structure = Deltas::default();
        b.count_operations(Side::B, &mut structure);
        a.count_operations(Side::A, &mut structure);
        let reports = [(Side::B, &other.report(in_b, None)?), (Side::A, &self.report(in_a, None)?)];
        let (structure, decisions) = (structure.ranked(), decisions(reports));
        Ok(Diff {
            same: structure.is_empty() && decisions.is_empty() && values.is_empty(),
            steps,
            notices,
            structure,
            decisions,
            time: times(reports, steps.max(1)),
            first_different_step: values.iter().map(|change| change.first_step).min(),
            values,
        })
    }
}

/// A heading and its first rows.
fn section<T>(
    f: &mut fmt::Formatter<'_>,
    name: &str,
    head: &str,
    rows: &[T],
    row: impl Fn(&T) -> String,
) -> fmt::Result {
    if rows.is_empty() {
        return write!(f, "\n\n{name}: no change");
    }
    write!(f, "\n\n{name}\n{head}")?;
    rows.iter().take(SHOWN).try_for_each(|item| write!(f, "\n{}", row(item)))?;
    if rows.len() > SHOWN { write!(f, "\n  and {} more", rows.len() - SHOWN) } else { Ok(()) }
}

impl fmt::Display for Diff {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Compared {}.", crate::display::counted(self.steps, "step"))?;
        self.first_different_step.iter().try_for_each(|step| write!(f, " Values first differ in step {step}."))?;
        self.notices.iter().try_for_each(|notice| write!(f, "\n{notice}"))?;
        let row = |decimals: usize| {
            move |Change { what, source, a, b }: &Change| {
                let at = source.as_ref().map(|source| format!(", at {}", printable(source))).unwrap_or_default();
                format!("{a:>10.decimals$} {b:>10.decimals$} {:>+10.decimals$}  {}{at}", b - a, printable(what))
            }
        };
        let head = format!("{:>10} {:>10} {:>10}", "A", "B", "change");
        section(f, "Structure", &format!("{head}  runs of"), &self.structure, row(0))?;
        section(f, "Decisions", &format!("{head}  times made"), &self.decisions, row(0))?;
        section(f, "Time", &format!("{head}  ms per step"), &self.time, row(3))?;
        let head = format!("{:>10} {:>10} {:>10}  estimated relative difference of", "largest", "in step", "from step");
        section(f, "Values", &head, &self.values, |ValueChange { operation, first_step, difference, step }| {
            format!("{difference:>10.2e} {step:>10} {first_step:>10}  {operation}")
        })
    }
}
