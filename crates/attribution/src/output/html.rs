//! A report as one page. The data goes in as JSON, and the page's scripts put it on show as text, never as markup.

use std::io::{self, Write};

use rustc_hash::FxHashMap;
use serde_json::{Value, json};

use super::tracks::{self, SliceContent, Track};
use crate::catalog::DeviceWork;
use crate::{DispatchMetrics, Measurements, Report, Row};

const TEMPLATE: &str = include_str!("../page/page.html");
const STYLE: &str = include_str!("../page/page.css");
const SCRIPT: &str = concat!(
    include_str!("../page/common.js"),
    include_str!("../page/metrics.js"),
    include_str!("../page/details.js"),
    include_str!("../page/timeline.js"),
    include_str!("../page/tables.js"),
    include_str!("../page/roofline.js"),
    include_str!("../page/main.js"),
);

/// A row without what the page can find through its works.
fn row(row: &Row) -> Value {
    json!({
        "name": row.name, "backward": row.backward, "ms": row.ms, "shared": row.shared, "count": row.count,
        "flops": row.flops, "bytes": row.bytes, "flops_per_s": row.flops_per_s, "bytes_per_s": row.bytes_per_s,
        "source": row.source, "works": row.works, "predicted_ms": row.predicted_ms,
    })
}

fn work(work: &DeviceWork) -> Value {
    let location = work.location().map(|location| {
        json!({ "source": location.source, "module": location.module, "scope": location.labels, "backward": location.backward })
    });
    json!({
        "label": work.label, "place": location, "operations": work.operations,
        "flops": work.flops, "bytes": work.bytes, "decisions": work.decisions,
    })
}

/// A track as columns of numbers, which keeps 100,000 dispatches to a few megabytes. `subjects` are indices of works on
/// the device, and of the track's `calls` on the host.
fn track(track: &Track<'_>) -> Value {
    let (mut calls, mut call_numbers) = (Vec::new(), FxHashMap::default());
    let (mut gaps, mut lengths, mut reached) = (Vec::new(), Vec::new(), 0);
    let (mut subjects, mut flushes, mut shares) = (Vec::new(), Vec::new(), Vec::new());
    for (range, subject) in &track.slices {
        gaps.push(range.start - reached);
        lengths.push(range.end - range.start);
        reached = range.end;
        match subject {
            SliceContent::Submission => {}
            SliceContent::Host(span, description) => {
                subjects.push(*call_numbers.entry((description, &span.source)).or_insert_with(|| {
                    calls.push(json!({ "label": description, "source": span.source }));
                    calls.len() - 1
                }));
            }
            SliceContent::Device(event) => {
                subjects.push(event.work);
                flushes.push(event.flush);
                shares.push(event.shared.then_some(event.nanoseconds.round() as u64));
            }
        }
    }
    json!({
        "name": track.name, "on_host": track.on_host, "gaps": gaps, "lengths": lengths,
        "subjects": subjects, "calls": calls, "flushes": flushes, "shares": shares,
    })
}

/// Each dispatch is its flush, its work, and its values in the order of the metrics.
fn measurements(Measurements { metrics, by_kernel, by_dispatch, timers, .. }: &Measurements) -> Value {
    let dispatch = |DispatchMetrics { flush, work, values, .. }: &DispatchMetrics| {
        json!([flush, work, metrics.iter().map(|metric| values.get(&metric.name)).collect::<Vec<_>>()])
    };
    let by_dispatch: Value = by_dispatch.iter().map(dispatch).collect();
    json!({ "metrics": metrics, "by_kernel": by_kernel, "by_dispatch": by_dispatch, "timers": timers })
}

fn data(report: &Report) -> Value {
    let rows = |rows: &[Row]| rows.iter().map(row).collect::<Value>();
    let host = report.host.iter().map(|row| json!({ "name": row.description(), "source": row.source, "ms": row.ms }));
    json!({
        "device": report.device, "device_name": report.device_name, "noun": report.noun(),
        "notices": report.notices, "advice": report.advice, "timed": report.timed,
        "wall_ms": report.wall_ms, "gpu_busy_ms": report.gpu_busy_ms, "gpu_idle_ms": report.gpu_idle_ms,
        "host_ms": report.host_ms, "steps": report.steps, "submissions": report.submissions,
        "dispatches": report.dispatches,
        "by_module": rows(&report.by_module), "by_user_scope": rows(&report.by_user_scope),
        "by_source": rows(&report.by_source), "by_kernel": rows(&report.by_kernel),
        "host": host.collect::<Value>(), "memory": report.memory, "decisions": report.decisions,
        "measurements": report.measurements.as_ref().map(measurements),
        "flushes": report.detail.flushes, "gaps": report.gaps,
        "works": report.detail.works.iter().map(work).collect::<Value>(),
        "tracks": tracks::of(report).iter().map(track).collect::<Value>(),
    })
}

pub fn write(report: &Report, to: &mut dyn Write) -> io::Result<()> {
    // JSON has `<` only within strings, where this escape means the same and cannot end the element.
    let data = data(report).to_string().replace('<', "\\u003c");
    // The data goes in last, so that nothing in it is taken for a placeholder.
    let page = TEMPLATE.replacen("/* style */", STYLE, 1).replacen("/* script */", SCRIPT, 1);
    to.write_all(page.replacen("/* data */", &data, 1).as_bytes())
}
