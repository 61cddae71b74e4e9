//! A report as a timeline in the Trace Event format, which Perfetto and `chrome://tracing` open.

use std::io::{self, Write};

use serde_json::{Value, json};

use super::tracks::{self, SliceContent};
use crate::Report;

impl Report {
    /// The name and arguments of a slice. Each kind of dispatch spells out its decisions only once, or they would be
    /// most of the file.
    fn slice(&self, subject: SliceContent<'_>, explained: &mut [bool]) -> (String, Value) {
        let describe = |&index: &usize| format!("{}: {}", self.decisions[index].topic, self.decisions[index].summary());
        match subject {
            SliceContent::Host(span, description) => (description.into(), json!({ "source": span.source })),
            SliceContent::Submission => ("submission".into(), json!({})),
            SliceContent::Device(event) => {
                let work = &self.detail.works[event.work];
                let Some(location) = work.location() else { return (work.label.to_string(), json!({})) };
                let holds =
                    work.operations.iter().map(|operation| format!("{} at {}", operation.name, operation.source));
                let mut arguments = json!({
                    "source": location.source,
                    "module": location.module,
                    "scope": location.labels,
                    "backward": location.backward,
                    "holds": holds.collect::<Vec<_>>(),
                    "flops": work.flops,
                    "bytes": work.bytes,
                    "shared": event.shared,
                });
                if !std::mem::replace(&mut explained[event.work], true) {
                    arguments["decisions"] = work.decisions.iter().map(describe).collect();
                }
                (work.label.to_string(), arguments)
            }
        }
    }
}

/// The event that names a process or a thread.
fn naming(kind: &str, pid: usize, tid: usize, name: &str) -> Value {
    json!({ "ph": "M", "name": kind, "pid": pid, "tid": tid, "args": { "name": name } })
}

/// One of the reports of a timeline.
pub struct RankTimeline<'a> {
    pub report: &'a Report,
    /// What the names of its processes start with.
    pub prefix: String,
    /// When it starts, in nanoseconds.
    pub offset: u64,
}

pub fn write(timelines: &[RankTimeline<'_>], to: &mut dyn Write) -> io::Result<()> {
    write!(to, r#"{{"displayTimeUnit":"ns","traceEvents":["#)?;
    let mut separator = "";
    let mut emit = |event: Value| write!(to, "{}{event}", std::mem::replace(&mut separator, ",\n"));
    for (number, RankTimeline { report, prefix, offset }) in timelines.iter().enumerate() {
        let (host, device) = (2 * number + 1, 2 * number + 2);
        emit(naming("process_name", host, 0, &format!("{prefix}Host")))?;
        emit(naming("process_name", device, 0, &format!("{prefix}{} ({})", report.device, report.device_name)))?;
        let advice = report.advice.iter().map(|advice| format!("{}: {}", advice.source, advice.message));
        for message in report.notices.iter().cloned().chain(advice) {
            emit(json!({ "ph": "i", "s": "g", "name": message, "pid": host, "tid": 0, "ts": 0 }))?;
        }
        let mut explained = vec![false; report.detail.works.len()];
        let microseconds = |nanoseconds: u64| nanoseconds as f64 / 1e3;
        for (track, tid) in tracks::of(report).into_iter().zip(1..) {
            let pid = if track.on_host { host } else { device };
            emit(naming("thread_name", pid, tid, track.name))?;
            for (range, subject) in track.slices {
                let (name, args) = report.slice(subject, &mut explained);
                let (ts, dur) =
                    (microseconds(range.start.saturating_add(*offset)), microseconds(range.end - range.start));
                emit(json!({ "ph": "X", "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args }))?;
            }
        }
    }
    writeln!(to, "]}}")
}
