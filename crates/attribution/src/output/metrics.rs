//! Timers, metrics and call trees as tables for a terminal.

use std::fmt::{self, Display, Formatter};

use tefra_profiler::KernelTimes;
use tefra_profiler::metrics::{Basis, Metric};

use super::text::Align::{Left, Right};
use super::text::{TextTable, paragraph};
use crate::timers::ticks;
use crate::units::{bytes, percent, rate, time};
use crate::{Measurements, Node, TimerReport, Tree};

/// The kernels that are shown.
const KERNELS: usize = 12;
/// The metrics in one table.
const COLUMNS: usize = 4;

/// A number of any size and sign, with a prefix where its unit takes one.
fn figure(value: f64, unit: &str) -> String {
    let is_amount = value.is_finite() && value >= 0.0;
    let number = match unit {
        "s" if is_amount => return time(value * 1e3),
        "ns" if is_amount => return time(value / 1e6),
        "B" if is_amount => return bytes(value.round() as u64),
        _ if (1e5..1e18).contains(&value) => {
            return format!("{}{}", rate(Some(value)), if unit.ends_with("/s") { unit } else { "" });
        }
        _ if value.abs() < 1e5 && (value.fract() == 0.0 || value.abs() >= 100.0) => format!("{value:.0}"),
        _ if (0.01..100.0).contains(&value.abs()) => format!("{value:.3}"),
        _ => format!("{value:.2e}"),
    };
    if unit == "%" { number + unit } else { number }
}

fn write_kernel(f: &mut Formatter<'_>, kernel: &KernelTimes, period: Option<f64>) -> fmt::Result {
    let KernelTimes { dispatches, workgroups, invocations, .. } = kernel;
    let waves = kernel
        .waves
        .map(|waves| format!(" At once: {:.0} workgroups. Tail: {}.", waves.concurrent, percent(waves.tail, 1.0)));
    let counts = format!("Dispatches: {dispatches}. Workgroups: {workgroups}. Invocations: {invocations}.");
    writeln!(f)?;
    paragraph(f, "", &format!("{}. {counts}{}", kernel.kernel, waves.unwrap_or_default()))?;
    let figures = ["count", "total", "share", "min", "mean", "max", "deviation", "imbalance", "~mean time"];
    let figures = figures.map(|heading| (heading, Right));
    let mut table = TextTable::new(&[&[("  region", Left)], &figures[..if period.is_some() { 9 } else { 8 }]].concat());
    for region in &kernel.regions {
        let [count, total, min, max] =
            [region.count, region.total, region.min, region.max].map(|n| figure(n as f64, ""));
        let [mean, deviation] = [region.mean, region.deviation].map(|ticks| figure(ticks.round(), ""));
        let (name, share) = (format!("  {}", region.name), percent(region.total as f64, ticks(kernel) as f64));
        let imbalance = format!("{:.2}", region.imbalance);
        let mean_time = period.map(|period| time(region.mean * period / 1e6)).unwrap_or_default();
        table.push(&[&name, &count, &total, &share, &min, &mean, &max, &deviation, &imbalance, &mean_time]);
    }
    table.fmt(f)
}

fn write_rest(f: &mut Formatter<'_>, kernels: usize) -> fmt::Result {
    if kernels > KERNELS { writeln!(f, "({} more kernels are in the JSON)", kernels - KERNELS) } else { Ok(()) }
}

impl Display for TimerReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.notices.iter().try_for_each(|notice| paragraph(f, "! ", notice))?;
        let Some(clock) = self.clock.filter(|_| !self.kernels.is_empty()) else { return Ok(()) };
        let owner = if clock.device_wide { "device" } else { "subgroup" };
        let period = clock.nanoseconds_per_tick.map(|period| format!(", calibrated at about {period:.3} ns each"));
        writeln!(f, "In-kernel timers, in ticks of the {owner}'s clock{}.", period.unwrap_or_default())?;
        self.kernels.iter().take(KERNELS).try_for_each(|kernel| write_kernel(f, kernel, clock.nanoseconds_per_tick))?;
        write_rest(f, self.kernels.len())
    }
}

impl Measurements {
    fn write_table(&self, f: &mut Formatter<'_>, metrics: &[Metric]) -> fmt::Result {
        let headings = metrics.iter().map(|metric| (&*metric.name, Right));
        let columns = [("Kernel", Left), ("runs", Right)].into_iter().chain(headings).chain([("line", Left)]);
        let mut table = TextTable::new(&columns.collect::<Vec<_>>());
        if metrics.iter().any(|metric| metric.basis != Basis::Measured) {
            let bases: Vec<_> = metrics.iter().map(|metric| format!("({})", metric.basis)).collect();
            table.push(&["", ""].into_iter().chain(bases.iter().map(String::as_str)).collect::<Vec<_>>());
        }
        for kernel in self.by_kernel.iter().take(KERNELS) {
            let value =
                |metric: &Metric| kernel.values.get(&metric.name).map_or("-".into(), |&v| figure(v, &metric.unit));
            let cells = [kernel.kernel.clone(), kernel.dispatches.to_string()].into_iter();
            let cells: Vec<_> = cells.chain(metrics.iter().map(value)).chain([kernel.source.clone()]).collect();
            table.push(&cells.iter().map(String::as_str).collect::<Vec<_>>());
        }
        write!(f, "\n{table}")
    }
}

impl Display for Measurements {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "Metrics. Dispatches: {}. Replays: {}.", self.by_dispatch.len(), self.replays)?;
        (1..).zip(&self.sets).try_for_each(|(number, set)| paragraph(f, &format!("  {number}: "), &set.join(", ")))?;
        self.metrics.chunks(COLUMNS).try_for_each(|metrics| self.write_table(f, metrics))?;
        write_rest(f, self.by_kernel.len())?;
        self.timers.iter().try_for_each(|timers| write!(f, "\n{timers}"))
    }
}

/// Each node with its path, parents first.
fn flatten<'a>(nodes: &'a [Node], path: &[&'a str], into: &mut Vec<(Vec<&'a str>, &'a Node)>) {
    for node in nodes {
        let path = [path, &[&node.name]].concat();
        into.push((path.clone(), node));
        flatten(&node.children, &path, into);
    }
}

impl Display for Tree {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut nodes = Vec::new();
        flatten(&self.roots, &[], &mut nodes);
        let figures = ["count", "total", "mean", "min", "max", "deviation"].map(|heading| (heading, Right));
        let mut table =
            TextTable::new(&[&[("Region", Left), ("calls", Right), ("reading", Left)], &figures[..]].concat());
        for (path, node) in &nodes {
            let mut lead = ["  ".repeat(path.len() - 1) + &node.name, node.calls.to_string()];
            if node.readings.is_empty() {
                table.push(&[&lead[0], &lead[1]]);
            }
            for reading in &node.readings {
                let (all, unit) = (reading.statistics, &*reading.unit);
                let [total, mean, min, max, deviation] =
                    [all.total, all.mean, all.min, all.max, all.deviation].map(|value| figure(value, unit));
                let is_shown = matches!(unit, "" | "s" | "ns" | "B" | "%");
                let name = if is_shown { reading.name.clone() } else { format!("{} ({unit})", reading.name) };
                let [region, calls] = std::mem::take(&mut lead);
                table.push(&[&region, &calls, &name, &all.count.to_string(), &total, &mean, &min, &max, &deviation]);
            }
        }
        table.fmt(f)?;
        for (path, timers) in nodes.iter().filter_map(|(path, node)| Some((path, node.timers.as_ref()?))) {
            writeln!(f)?;
            paragraph(f, "Within ", &path.join(" > "))?;
            timers.fmt(f)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::figure;

    #[test]
    fn a_figure_of_any_size_and_sign_is_short() {
        let cases =
            [(0.0025, "s"), (2048.0, "B"), (3.5e9, "FLOP/s"), (-2.5, "s"), (1e-5, ""), (42.0, "%"), (f64::NAN, "B")];
        let shown = ["2.50 ms", "2.00 KiB", "3.50 GFLOP/s", "-2.500", "1.00e-5", "42%", "NaN"];
        assert_eq!(cases.map(|(value, unit)| figure(value, unit)), shown);
    }
}
