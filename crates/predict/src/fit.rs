//! Whether a program fits a machine, and how fast it would run.

use std::fmt;

use serde::Serialize;
use tefra_machine::{Admission, Bound, Bytes, Picoseconds, printable};
use tefra_runtime::machine::HeldTensors;
use tefra_runtime::{Error, ErrorKind, Result};

use crate::usage::BackwardStats;

/// The most parts that are displayed.
const SHOWN: usize = 8;

/// One kind of kernel, one route, or the submissions, within a step.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Part {
    /// The kernel's label, or the route's ends.
    pub name: String,
    /// The time of all its runs.
    pub ms: f64,
    /// Its runs.
    pub count: u64,
    /// What limits it.
    pub bound: Bound,
}

/// The breakdown of a [`Fit`] for several ranks.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Scaling {
    /// Always true: this follows from declared rates, and no job has been run.
    pub prediction: bool,
    /// The ranks, each with a device and a batch of its own.
    pub ranks: u64,
    /// The nodes that they fill.
    pub nodes: u64,
    /// The size of one rank's gradients, as they are sent.
    pub gradient_bytes: u64,
    /// The time to copy them to the host, all-reduce them and copy them back.
    pub reduce_ms: f64,
    /// The part of that which the backward pass does not hide.
    pub exposed_ms: f64,
    /// The step of one process.
    pub alone_ms: f64,
    /// The items per second of all ranks, over those of one process.
    pub speedup: f64,
}

impl fmt::Display for Scaling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { ranks, nodes, speedup, .. } = self;
        let [reduce, exposed, alone] = [self.reduce_ms, self.exposed_ms, self.alone_ms].map(time);
        let place = if *nodes == 1 { "one node".into() } else { format!("{nodes} nodes") };
        writeln!(f, "ranks      {ranks} on {place}, each with this batch. This is a prediction, and no measurement")?;
        let size = Bytes(self.gradient_bytes).rounded();
        writeln!(f, "gradients  {size}, all-reduced in {reduce}, of which the backward pass leaves {exposed} exposed")?;
        write!(f, "speedup    {speedup:.1} times the items per second of one process, whose step is {alone}")
    }
}

/// What a machine file predicts for a program. It displays as a report, and serializes under the names of its fields.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Fit {
    /// The machine's name.
    pub machine: String,
    /// Whether the peak is within the main space's capacity.
    pub fits: bool,
    /// The most that tensors and scratch take in the main space.
    pub peak_bytes: u64,
    /// The peak against the capacity, with the margin.
    pub admission: Admission,
    /// The time of a step: the longer of the next two where they overlap, and otherwise their sum.
    pub step_ms: f64,
    /// The time of its parts.
    pub device_ms: f64,
    /// The host's time to record and launch it.
    pub host_ms: f64,
    /// What limits most of the step.
    pub bound: Bound,
    /// The kernels that it runs.
    pub dispatches: u64,
    /// Its parts, slowest first.
    pub parts: Vec<Part>,
    /// The lines that hold the most memory in the largest plan, largest first.
    pub largest: Vec<HeldTensors>,
    /// The figures behind this prediction that nobody has measured.
    pub unverified: Vec<String>,
    /// What was left out, and why.
    pub notices: Vec<String>,
    /// Set by [`Fit::across`]. Its fields serialize beside these.
    #[serde(flatten)]
    pub scaling: Option<Scaling>,
    #[serde(skip)]
    pub(crate) backward: BackwardStats,
}

pub(crate) fn time(ms: f64) -> Picoseconds {
    Picoseconds((ms * 1e9).round() as u64)
}

impl Fit {
    /// The milliseconds of the parts that one thing limits.
    pub fn ms_bound_by(&self, bound: Bound) -> f64 {
        self.parts.iter().filter(|part| part.bound == bound).fold(0.0, |sum, part| sum + part.ms)
    }

    /// Sorts the parts, and finds the bound.
    pub(crate) fn sorted(mut self) -> Self {
        self.parts.sort_by(|a, b| b.ms.total_cmp(&a.ms));
        let bounds = self.parts.iter().map(|part| (self.ms_bound_by(part.bound), part.bound));
        let most = bounds.max_by(|a, b| a.0.total_cmp(&b.0)).filter(|_| self.device_ms >= self.host_ms);
        Self { bound: most.map_or(Bound::Latency, |(_, bound)| bound), ..self }
    }

    /// An error, with the margin and the largest tensors, unless the peak is admitted.
    pub fn require(&self) -> Result<()> {
        let tensors: String = self.largest.iter().map(|held| format!("\n  {held}")).collect();
        let message = format!(
            "out of memory by {}, before anything was allocated: {}\nthe largest tensors, by line:{tensors}",
            self.machine, self.admission
        );
        if self.admission.admitted { Ok(()) } else { Err(Error::new(ErrorKind::OutOfMemory, message)) }
    }
}

impl fmt::Display for Fit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "machine    {}", self.machine)?;
        writeln!(f, "fits       {}: {}", if self.fits { "yes" } else { "no" }, self.admission)?;
        let [step, device, host] = [self.step_ms, self.device_ms, self.host_ms].map(time);
        writeln!(f, "step       {step}, bound by {}: {device} on the device, {host} on the host", self.bound)?;
        self.scaling.iter().try_for_each(|scaling| writeln!(f, "{scaling}"))?;
        let bounds = [Bound::Arithmetic, Bound::Bandwidth, Bound::Latency, Bound::Transfer];
        let shares = bounds.map(|bound| format!("{bound} {}", time(self.ms_bound_by(bound))));
        writeln!(f, "device     {}", shares.join(", "))?;

        writeln!(f, "\n{:>9}  {:>5}  {:<10}  slowest parts of the step", "time", "runs", "bound")?;
        for part in self.parts.iter().take(SHOWN) {
            writeln!(f, "{:>9}  {:>5}  {:<10}  {}", time(part.ms), part.count, part.bound, printable(&part.name))?;
        }
        writeln!(f, "\n{:>9}  largest tensors at the peak, by line", "size")?;
        self.largest.iter().try_for_each(|held| writeln!(f, "{held}"))?;
        if !self.unverified.is_empty() {
            write!(f, "\n! This rests on unverified figures: {}.", self.unverified.join(", "))?;
        }
        self.notices.iter().try_for_each(|notice| write!(f, "\n! Note: {notice}."))
    }
}
