//! The reports of a job's ranks, side by side.
//!
//! A collective ends for all ranks together, so the one that comes last spends the least time in it. That finds a
//! straggler without comparing clocks.

use std::fmt;
use std::io::{self, BufWriter, Write};
use std::time::Duration;

use serde::Serialize;
use tefra_profiler::HostActivity;

use crate::Report;
use crate::intervals::IntervalSet;
use crate::output::perfetto;
use crate::output::text::{Align, TextTable, paragraph};
use crate::units::{self, milliseconds};

/// The part of the wall time for which the others must have waited, on average, for a rank to be called a straggler.
const NOTABLE_DELAY: f64 = 0.1;

/// One rank of a [`Merged`] view.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct RankRow {
    /// Its number.
    pub rank: usize,
    /// `cpu` or `vulkan:N`.
    pub device: String,
    /// Its optimizer steps.
    pub steps: u64,
    /// The time that its report covers.
    pub wall_ms: f64,
    /// The time during which its device ran a dispatch or a copy.
    pub gpu_busy_ms: Option<f64>,
    /// The time in collectives: waiting for the others to arrive, and then the transfer.
    pub collective_ms: f64,
    /// How much less that is than the most of any rank, which is how much later it arrived in all.
    pub late_ms: f64,
}

/// Which rank the others wait for. It displays as a table, and serializes under the names of its fields.
#[derive(Clone, Serialize)]
#[non_exhaustive]
pub struct Merged {
    /// The ranks, in their order.
    pub ranks: Vec<RankRow>,
    /// The rank that was the latest, if the others waited a tenth of the wall time or more for it.
    pub straggler: Option<usize>,
    /// What to know before trusting the figures, in words.
    pub notices: Vec<String>,
    /// Each rank's report, and when that starts on the clock of all, in nanoseconds.
    #[serde(skip)]
    reports: Vec<(Report, u64)>,
}

impl Merged {
    /// From each rank's number, its report, and a moment that all had in common, on its own clock.
    #[doc(hidden)]
    pub fn new(ranks: Vec<(usize, Report, Duration)>, notices: Vec<String>) -> Self {
        let row = |(rank, report, _): &(usize, Report, Duration)| {
            let spans = report.detail.timeline.spans.iter().filter(|span| span.activity == HostActivity::Collective);
            RankRow {
                rank: *rank,
                device: report.device.clone(),
                steps: report.steps,
                wall_ms: report.wall_ms,
                gpu_busy_ms: report.gpu_busy_ms,
                collective_ms: milliseconds(spans.map(|span| span.range.clone()).collect::<IntervalSet>().length()),
                late_ms: 0.0,
            }
        };
        let mut rows: Vec<_> = ranks.iter().map(row).collect();
        let most = rows.iter().map(|row| row.collective_ms).fold(0.0, f64::max);
        rows.iter_mut().for_each(|row| row.late_ms = most - row.collective_ms);
        let latest = rows.iter().max_by(|a, b| a.late_ms.total_cmp(&b.late_ms));
        let straggler = latest.filter(|row| delay(&rows, row) > NOTABLE_DELAY * row.wall_ms).map(|row| row.rank);

        let start = |(_, report, joined): &(usize, Report, Duration)| {
            report.detail.timeline.origin.as_nanos() as i128 - joined.as_nanos() as i128
        };
        let earliest = ranks.iter().map(start).min().unwrap_or(0);
        let placed = |rank: (usize, Report, Duration)| {
            let offset = (start(&rank) - earliest).try_into().unwrap_or(u64::MAX);
            (rank.1, offset)
        };
        Self { ranks: rows, straggler, notices, reports: ranks.into_iter().map(placed).collect() }
    }

    /// A rank's own report.
    pub fn report(&self, rank: usize) -> Option<&Report> {
        Some(&self.reports[self.ranks.iter().position(|row| row.rank == rank)?].0)
    }

    /// Writes the timelines of all ranks on one clock, in the Trace Event format that Perfetto opens.
    pub fn write_perfetto(&self, to: impl Write) -> io::Result<()> {
        let mut to = BufWriter::new(to);
        let mut timelines = Vec::new();
        for (row, (report, offset)) in self.ranks.iter().zip(&self.reports) {
            let prefix =
                format!("Rank {}{}: ", row.rank, if self.straggler == Some(row.rank) { ", the straggler" } else { "" });
            timelines.push(perfetto::RankTimeline { report, prefix, offset: *offset });
        }
        perfetto::write(&timelines, &mut to)?;
        to.flush()
    }
}

/// How long the other ranks waited for this one, on average.
fn delay(rows: &[RankRow], late: &RankRow) -> f64 {
    let waited: f64 = rows.iter().map(|row| row.collective_ms - late.collective_ms).sum();
    waited / (rows.len() - 1).max(1) as f64
}

impl fmt::Display for Merged {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.notices.iter().try_for_each(|notice| paragraph(f, "", notice))?;
        let headings = ["rank", "device", "steps", "wall", "device busy", "in collectives", "late by"];
        let mut table =
            TextTable::new(&headings.map(|name| (name, if name == "device" { Align::Left } else { Align::Right })));
        for row in &self.ranks {
            let [wall, collective, late] = [row.wall_ms, row.collective_ms, row.late_ms].map(units::time);
            let busy = row.gpu_busy_ms.map_or("unknown".into(), units::time);
            table.push(&[&row.rank.to_string(), &row.device, &row.steps.to_string(), &wall, &busy, &collective, &late]);
        }
        writeln!(f, "{table}")?;
        let verdict = match self.ranks.iter().find(|row| Some(row.rank) == self.straggler) {
            None => "No rank held up the others for a tenth of the time.".into(),
            Some(row) => format!(
                "Rank {} is the straggler: the others waited {} for it, which is {} of the time. The report of its own \
                 trace says what it did meanwhile.",
                row.rank,
                units::time(delay(&self.ranks, row)),
                units::percent(delay(&self.ranks, row), row.wall_ms)
            ),
        };
        paragraph(f, "", &verdict)
    }
}

impl fmt::Debug for Merged {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Merged").field("ranks", &self.ranks).field("straggler", &self.straggler).finish_non_exhaustive()
    }
}
