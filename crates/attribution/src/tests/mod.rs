//! Reports of windows that are written out by hand, so that every figure is known. Times are microseconds.

mod accounting;
mod advice;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tefra_decisions::{Decision, Explanation, FlushReason, FlushRecord, LogEntry, PlanDecision, StepInfo, Topic};
use tefra_graph::{DispatchIds, NodeId, Phase, Scope, Site, SiteInfo};
use tefra_profiler::{HostActivity, HostSpan, Profile, Timing};

use crate::{DeviceInfo, ProfileWindow};

fn micros(range: Range<u64>) -> Range<Duration> {
    Duration::from_micros(range.start)..Duration::from_micros(range.end)
}

fn line(line: u32) -> Site {
    Site::new(SiteInfo { file: "main.rs".into(), line, scope: Scope::ROOT, phase: Phase::Forward })
}

fn gpu_window(length: u64) -> ProfileWindow {
    let device = DeviceInfo { selector: "vulkan:0".into(), name: "Test".into(), is_gpu: true, clock_advances: true };
    ProfileWindow { device, timing: Timing::On, wall: micros(0..length), ..ProfileWindow::default() }
}

/// Adds a flush at line 100 and its submission. Its nth dispatch, given by its interval within the submission and its
/// arithmetic, is called `kn` and comes from line n.
fn submit<'a>(
    window: &'a mut ProfileWindow,
    whole: Range<u64>,
    dispatches: &[(Range<u64>, u64)],
) -> &'a mut FlushRecord {
    let (ids, whole) = (DispatchIds::reserve(dispatches.len()), micros(whole));
    let mut profile = Profile::new(whole.start, whole.end - whole.start);
    let mut explanation = Explanation::default();
    for (step, (interval, flops)) in dispatches.iter().cloned().enumerate() {
        let (label, main, interval) = (Arc::<str>::from(format!("k{step}")), NodeId(step as u32), micros(interval));
        profile.push(label.clone(), interval.start, interval.end - interval.start, Some(ids.get(step)));
        let operations = vec![("add".into(), main)];
        explanation.steps.push(StepInfo { label, operations, main, level: 0, flops, bytes: 0 });
        let decision = Decision::new(Topic::Kernel, "this", "that", "it fits");
        explanation.choices.push(PlanDecision { decision, step: Some(step), node: Some(main) });
    }
    window.profiles.push(Arc::new(profile));
    window.entries.push(LogEntry::Flush(FlushRecord {
        explanation: Arc::new(explanation),
        sites: (0..dispatches.len() as u32).map(line).collect(),
        ids,
        reason: FlushReason::OptimizerStep,
        site: line(100),
        miss: None,
        specialized_after: None,
        live_bytes: 0,
    }));
    let Some(LogEntry::Flush(record)) = window.entries.last_mut() else { unreachable!() };
    record
}

fn span(window: &mut ProfileWindow, activity: HostActivity, range: Range<u64>, at: u32) {
    window.spans.push(HostSpan::new(activity, micros(range), line(at)));
}
