//! A report as tables for a terminal.

use std::fmt::{self, Formatter};

use super::text::Align::{Left, Right};
use super::text::{TextTable, paragraph};
use crate::units::{bytes, percent, rate, time};
use crate::{MemoryPeak, MemoryRole, Report, Row};

/// The rows of a table that are shown; the rest are summed up in one more.
const ROWS: usize = 10;
/// The slowest kernels, whose operations and decisions are spelled out.
const EXPLAINED: usize = 3;

fn with_pass(name: &str, backward: bool) -> String {
    if backward { format!("{name} (backward)") } else { name.into() }
}

/// The rows to show, and the others.
fn split<T>(rows: &[T]) -> (&[T], &[T]) {
    rows.split_at(if rows.len() > ROWS + 1 { ROWS } else { rows.len() })
}

impl Report {
    fn write_summary(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for notice in &self.notices {
            paragraph(f, "! ", notice)?;
        }
        let steps = if self.steps > 0 { format!("Steps: {}. ", self.steps) } else { String::new() };
        let counts = format!("{steps}Submissions: {}. Dispatches: {}.", self.submissions, self.dispatches);
        paragraph(f, "", &format!("Profile of {} ({}). {counts}", self.device, self.device_name))?;

        let columns = [("", Left), ("total", Right), ("", Right), ("per step", Right)];
        let mut table = TextTable::new(&columns[..if self.steps > 0 { 4 } else { 3 }]);
        for (name, ms) in [
            ("Wall time".into(), Some(self.wall_ms)),
            (format!("  {} busy", self.noun()), self.gpu_busy_ms),
            (format!("  {} idle inside submissions", self.noun()), self.gpu_idle_ms),
            ("  host and driver".into(), self.host_ms),
        ] {
            match ms {
                Some(ms) => table.push(&[&name, &time(ms), &percent(ms, self.wall_ms), &time(ms / self.steps as f64)]),
                None => table.push(&[&name, "unknown"]),
            }
        }
        write!(f, "\n{table}")?;

        if !self.advice.is_empty() {
            writeln!(f, "\nAdvice")?;
        }
        self.advice.iter().try_for_each(|advice| paragraph(f, "* ", &format!("{}: {}", advice.source, advice.message)))
    }

    fn write_rows(&self, f: &mut Formatter<'_>, title: &str, rows: &[Row], by_line: bool) -> fmt::Result {
        let last = if by_line { "slowest kernel" } else { "line" };
        let predicts = rows.iter().any(|row| row.predicted_ms.is_some());
        let headings = ["time", "predicted", "of busy", "runs", "FLOP/s", "bytes/s"].into_iter();
        let figures: Vec<_> =
            headings.filter(|&heading| predicts || heading != "predicted").map(|heading| (heading, Right)).collect();
        let mut table = TextTable::new(&[&[(title, Left)], &figures[..], &[(last, Left)]].concat());
        let mut push = |name: &str, rows: &[Row], rest: &[&str]| {
            let ms: f64 = rows.iter().map(|row| row.ms).sum();
            let mark = if rows.iter().any(|row| row.shared) { "~" } else { "" };
            let predicted =
                rows.iter().filter_map(|row| row.predicted_ms).reduce(|a, b| a + b).map_or("-".into(), time);
            let predicted = &[&*predicted][..usize::from(predicts)];
            let time = if self.timed { format!("{mark}{}", time(ms)) } else { "-".into() };
            let count = rows.iter().map(|row| row.count).sum::<u64>().to_string();
            let share = percent(ms, self.gpu_busy_ms.unwrap_or(0.0));
            table.push(&[&[name, &time], predicted, &[&share, &count], rest].concat());
        };
        let (shown, others) = split(rows);
        for row in shown {
            let last = if by_line { row.kernels.first() } else { row.source.as_ref() };
            let rest = [&*rate(row.flops_per_s), &rate(row.bytes_per_s), last.map_or("", String::as_str)];
            push(&with_pass(&row.name, row.backward), std::slice::from_ref(row), &rest);
        }
        if !others.is_empty() {
            push(&format!("({} more)", others.len()), others, &[]);
        }
        write!(f, "\n{table}")
    }

    fn write_gaps(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let figures = ["measured", "predicted", "runs"].map(|heading| (heading, Right));
        let mut table =
            TextTable::new(&[&[("Largest gaps", Left)], &figures[..], &[("bound", Left), ("line", Left)]].concat());
        for gap in self.gaps.iter().take(ROWS) {
            let measured = format!("{}{}", if gap.shared { "~" } else { "" }, time(gap.measured_ms));
            let (count, line) = (gap.count.to_string(), with_pass(&gap.source, gap.backward));
            table.push(&[&gap.kernel, &measured, &time(gap.predicted_ms), &count, gap.bound, &line]);
        }
        write!(f, "\n{table}")
    }

    fn write_host(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut table =
            TextTable::new(&[("time", Right), ("of host", Right), ("Host and driver", Left), ("line", Left)]);
        let mut push = |ms: f64, name: &str, source: Option<&str>| {
            table.push(&[&time(ms), &percent(ms, self.host_ms.unwrap_or(0.0)), name, source.unwrap_or("")]);
        };
        let (shown, others) = split(&self.host);
        shown.iter().for_each(|row| push(row.ms, row.description(), row.source.as_deref()));
        if !others.is_empty() {
            push(others.iter().map(|row| row.ms).sum(), &format!("({} more)", others.len()), None);
        }
        write!(f, "\n{table}")
    }
}

fn write_memory(f: &mut Formatter<'_>, peak: &MemoryPeak) -> fmt::Result {
    writeln!(f)?;
    paragraph(f, "", &format!("Memory peaks at {}, in a flush at {}", bytes(peak.bytes), peak.source))?;
    let mut table =
        TextTable::new(&[("size", Right), ("of peak", Right), ("role", Left), ("module", Left), ("line", Left)]);
    let mut push = |size: u64, rest: &[&str]| {
        table.push(&[&[&*bytes(size), &percent(size as f64, peak.bytes as f64)], rest].concat());
    };
    let (shown, others) = split(&peak.owners);
    for owner in shown {
        let source = match owner.role {
            MemoryRole::Other => "tensors outside this flush, and gaps in its scratch memory".into(),
            _ => with_pass(owner.source.as_deref().unwrap_or(""), owner.backward),
        };
        let role = format!("{:?}", owner.role).to_lowercase();
        push(owner.bytes, &[&role, owner.module.as_deref().unwrap_or(""), &source]);
    }
    if !others.is_empty() {
        let size = others.iter().map(|owner| owner.bytes).fold(0, u64::saturating_add);
        push(size, &[&format!("({} more)", others.len())]);
    }
    write!(f, "{table}")
}

fn write_explanation(f: &mut Formatter<'_>, kernel: &Row) -> fmt::Result {
    writeln!(f)?;
    paragraph(f, "", &format!("Inside {}", kernel.name))?;
    let lines: Vec<_> = kernel.operations.chunk_by(|a, b| (&a.source, a.backward) == (&b.source, b.backward)).collect();
    let (lines, other_lines) = split(&lines);
    for line in lines {
        let names: Vec<_> = line.iter().map(|operation| &*operation.name).collect();
        paragraph(f, "  holds ", &format!("{} at {}", names.join(", "), with_pass(&line[0].source, line[0].backward)))?;
    }
    let (decisions, other_decisions) = split(&kernel.decisions);
    for decision in decisions {
        paragraph(f, &format!("  {}: ", decision.topic), &decision.summary())?;
    }
    match other_lines.len() + other_decisions.len() {
        0 => Ok(()),
        more => writeln!(f, "  ({more} more)"),
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.write_summary(f)?;
        let locations = || self.detail.works.iter().filter_map(|work| work.location());
        if locations().any(|location| location.module.is_some()) {
            self.write_rows(f, "By module", &self.by_module, false)?;
        }
        if locations().any(|location| location.labels.is_some()) {
            self.write_rows(f, "By scope", &self.by_user_scope, false)?;
        }
        if !self.by_kernel.is_empty() {
            self.write_rows(f, "By source line", &self.by_source, true)?;
            self.write_rows(f, "By kernel", &self.by_kernel, false)?;
        }
        if !self.gaps.is_empty() {
            self.write_gaps(f)?;
        }
        let mut explained = self.by_kernel.iter().filter(|row| !row.operations.is_empty()).take(EXPLAINED);
        explained.try_for_each(|row| write_explanation(f, row))?;
        if !self.host.is_empty() {
            self.write_host(f)?;
        }
        self.memory.iter().try_for_each(|peak| write_memory(f, peak))?;
        self.measurements.iter().try_for_each(|measurements| write!(f, "\n{measurements}"))
    }
}
