//! What a trace holds, in brief.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;
use tefra_attribution::printable;
use tefra_runtime::Result;

use crate::display::{counted, describe_steps};
use crate::format::framing::Frames;
use crate::format::{self, Id};
use crate::read::{Catalog, Cursor, Event, RecordedFlush};

/// The most graphs, and the most failures, that a summary prints.
const SHOWN: usize = 10;

/// A device on which a trace was recorded.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct RecordedDevice {
    /// `cpu` or `vulkan:N`.
    pub selector: String,
    /// Its name.
    pub name: String,
    /// Its driver, or the CPU back end's instruction set.
    pub driver: String,
    /// Its whole report, as the text of a JSON object.
    #[serde(serialize_with = "as_json")]
    pub report: String,
}

fn as_json<S: serde::Serializer>(text: &str, serializer: S) -> Result<S::Ok, S::Error> {
    serde_json::from_str(text).unwrap_or(serde_json::Value::Null).serialize(serializer)
}

impl From<&format::Device> for RecordedDevice {
    fn from(device: &format::Device) -> Self {
        let [selector, name, driver, report] =
            [&device.selector, &device.name, &device.driver, &device.report].map(|text| text.0.clone());
        Self { selector, name, driver, report }
    }
}

impl fmt::Display for RecordedDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}; {})", printable(&self.selector), printable(&self.name), printable(&self.driver))
    }
}

/// One distinct graph of a trace.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct RecordedGraph {
    /// The number of times that it ran.
    pub runs: u64,
    /// Its operations, inputs and views among them.
    pub operations: usize,
    /// The dispatches of its last run.
    pub dispatches: usize,
    /// The step in which it first ran.
    pub first_step: u64,
    /// What caused that run.
    pub reason: String,
    /// The line that caused it.
    pub source: String,
}

/// What a trace holds. It displays as `tefra trace show` prints it, and serializes under the names of its fields.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// The size of the file.
    pub bytes: u64,
    /// The version of its format.
    pub format_version: u32,
    /// The version of Tefra that wrote it.
    pub written_by: String,
    /// Whether it leaves out all user data.
    pub structure_only: bool,
    /// Whether the recording ended cleanly.
    pub complete: bool,
    /// Why a flight recorder wrote it.
    pub cause: Option<String>,
    /// The rank that recorded it, if its job had several.
    pub rank: Option<u64>,
    /// The number of those.
    pub ranks: Option<u64>,
    /// The devices that flushed.
    pub devices: Vec<RecordedDevice>,
    /// The steps that end within it.
    pub steps: u64,
    /// The number of the first of them.
    pub first_step: Option<u64>,
    /// The number of the last.
    pub last_step: Option<u64>,
    /// The steps whose inputs and results are stored in full.
    pub stored_steps: u64,
    /// Its flushes.
    pub flushes: u64,
    /// The submissions that were timed.
    pub submissions: u64,
    /// Its distinct tensors.
    pub tensors: u64,
    /// Their size.
    pub tensor_bytes: u64,
    /// Its distinct graphs, those that account for the most operations first.
    pub graphs: Vec<RecordedGraph>,
    /// The names of the custom kernels whose code it carries.
    pub custom_kernels: Vec<String>,
    /// Each flush that failed or never returned, in words.
    pub failures: Vec<String>,
    /// What to know before relying on it.
    pub warnings: Vec<String>,
}

impl Summary {
    /// Walks a whole trace, and so checks it. `read` has reached the end of its whole frames.
    pub(crate) fn of(catalog: &Catalog, mut cursor: Cursor<'_>, read: &Frames) -> Result<Self> {
        let (length, bytes) = (read.position, read.length);
        let start = catalog.start.as_ref();
        let mut summary = Self {
            bytes,
            format_version: read.version,
            written_by: start.map(|start| start.writer.0.clone()).unwrap_or_default(),
            structure_only: start.is_some_and(|start| start.structure_only),
            complete: catalog.end.is_some(),
            rank: catalog.rank.as_ref().map(|rank| rank.rank),
            ranks: catalog.rank.as_ref().map(|rank| rank.ranks),
            cause: start.and_then(|start| Some(start.cause.clone()?.0)),
            tensors: catalog.tensors.values().len() as u64,
            tensor_bytes: catalog.tensors.values().map(|tensor| tensor.bytes as u64).sum(),
            ..Self::default()
        };
        for node in catalog.graphs.values().flatten() {
            if let tefra_graph::Op::Custom(kernel) = &node.op {
                summary.custom_kernels.push(kernel.name.to_string());
            }
        }
        summary.custom_kernels.sort_unstable();
        summary.custom_kernels.dedup();
        let mut graphs = BTreeMap::new();
        while let Some(event) = cursor.next()? {
            match event {
                Event::Flush(flush) => summary.count(&flush, &mut graphs),
                Event::Submission(_) => summary.submissions += 1,
                _ => {}
            }
        }
        // A flight recorder defines a graph again in each segment.
        for graph in graphs.into_values() {
            let key = |graph: &RecordedGraph| (graph.operations, graph.dispatches, graph.source.clone());
            match summary.graphs.iter_mut().find(|other| summary.cause.is_some() && key(other) == key(&graph)) {
                Some(other) => other.runs += graph.runs,
                None => summary.graphs.push(graph),
            }
        }
        summary.graphs.sort_by_key(|graph| std::cmp::Reverse(graph.runs * graph.operations as u64));

        let kept = format!("its whole frames, with {}, can be used", counted(summary.steps, "step"));
        summary.warnings.extend(match (summary.complete, bytes - length) {
            (true, 0) => None,
            (true, extra) => Some(format!(
                "the {} after the end of the trace, at offset {length}, mean nothing",
                counted(extra, "byte")
            )),
            (false, 0) => Some(format!("the file was cut short, or is still being written: it has no end; {kept}")),
            (false, _) => Some(format!("the file was cut short, inside the frame at offset {length}; {kept}")),
        });
        if summary.complete && summary.flushes == 0 {
            let wanted = start.map(|start| start.steps).filter(|&(first, _)| first > 1);
            let when = wanted.map_or("while it was recorded".into(), |(first, last)| {
                format!("in {}", describe_steps(&(first..=last)))
            });
            summary.warnings.push(format!("it is empty: the program ran nothing {when}"));
        }
        Ok(summary)
    }

    fn count(&mut self, flush: &RecordedFlush<'_>, graphs: &mut BTreeMap<Id, RecordedGraph>) {
        self.flushes += 1;
        if flush.ends_step {
            self.steps += 1;
            self.first_step.get_or_insert(flush.step);
            self.last_step = Some(flush.step);
            self.stored_steps += u64::from(flush.stored().is_some());
        }
        let is_its =
            |known: &RecordedDevice| known.selector == *flush.device.selector && known.name == *flush.device.name;
        if !self.devices.iter().any(is_its) {
            self.devices.push(flush.device.into());
        }
        let graph = graphs.entry(flush.call.graph).or_insert_with(|| RecordedGraph {
            runs: 0,
            operations: flush.graph.nodes().len(),
            dispatches: 0,
            first_step: flush.step,
            reason: flush.reason.to_string(),
            source: flush.site.to_string(),
        });
        graph.runs += 1;
        match &flush.results {
            Some(results) => graph.dispatches = results.explanation.steps.len(),
            None => {
                let what =
                    flush.failure.as_ref().map_or("did not return".into(), |error| format!("failed: {}", error.0));
                self.failures.push(format!("in step {}, the flush at {} {what}", flush.step, flush.site));
            }
        }
    }
}

fn size(bytes: u64) -> String {
    match bytes {
        ..1024 => counted(bytes, "byte"),
        1024..1_048_576 => format!("{:.1} KiB", bytes as f64 / 1024.0),
        _ => format!("{:.1} MiB", bytes as f64 / 1_048_576.0),
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (version, writer) = (self.format_version, printable(&self.written_by));
        write!(f, "file      {}, format {version}, written by Tefra {writer}", size(self.bytes))?;
        self.cause.iter().try_for_each(|cause| write!(f, "\ncause     {}", printable(cause)))?;
        self.rank.zip(self.ranks).iter().try_for_each(|(rank, ranks)| write!(f, "\nrank      {rank} of {ranks}"))?;
        self.devices.iter().try_for_each(|device| write!(f, "\ndevice    {device}"))?;
        let range = self.first_step.zip(self.last_step).map(|(first, last)| format!(" ({first} to {last})"));
        write!(f, "\nsteps     {}{}, in {}", self.steps, range.unwrap_or_default(), counted(self.flushes, "flush"))?;
        if self.structure_only {
            write!(f, "\ndata      none: structure only")?;
        } else {
            let (tensors, stored) = (counted(self.tensors, "tensor"), counted(self.stored_steps, "step"));
            write!(f, "\ndata      {tensors}, {}; all the values of {stored}", size(self.tensor_bytes))?;
        }
        write!(f, "\ntimings   {}", counted(self.submissions, "submission"))?;
        if !self.custom_kernels.is_empty() {
            write!(f, "\ncode      custom kernels: {}", printable(&self.custom_kernels.join(", ")))?;
        }
        self.failures.iter().take(SHOWN).try_for_each(|failure| write!(f, "\nfailure   {}", printable(failure)))?;
        if !self.graphs.is_empty() {
            write!(f, "\n\n    runs  operations  dispatches   from step  first ran because")?;
        }
        for graph in self.graphs.iter().take(SHOWN) {
            let RecordedGraph { runs, operations, dispatches, first_step, reason, .. } = graph;
            let source = printable(&graph.source);
            write!(f, "\n{runs:>8} {operations:>11} {dispatches:>11} {first_step:>11}  {reason}, at {source}")?;
        }
        if self.graphs.len() > SHOWN {
            write!(f, "\nand {} more", self.graphs.len() - SHOWN)?;
        }
        Ok(())
    }
}
