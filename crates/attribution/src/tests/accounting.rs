use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tefra_decisions::PeakBuffer;

use super::*;
use crate::host::ACTIVITIES;
use crate::{Format, MemoryRole, Report, Row};

#[track_caller]
fn assert_ms(got: f64, want: f64) {
    approx::assert_abs_diff_eq!(got, want, epsilon = 1e-9);
}

fn total(rows: &[Row]) -> f64 {
    rows.iter().map(|row| row.ms).sum()
}

fn ten_submissions() -> ProfileWindow {
    let mut window = gpu_window(1000);
    for start in (0..1000).step_by(100) {
        submit(&mut window, start + 10..start + 60, &[(0..50, 1)]);
    }
    window
}

#[test]
fn sixteen_overlapping_intervals_report_no_more_than_their_submission() {
    let staggered: Vec<_> = (0..16).map(|index| (index..185 + index, 1)).collect();
    for dispatches in [vec![(0..200, 1); 16], staggered] {
        let mut window = gpu_window(1000);
        submit(&mut window, 300..500, &dispatches);
        let report = Report::new(&window);
        assert_eq!((report.gpu_busy_ms, report.gpu_idle_ms, report.host_ms), (Some(0.2), Some(0.0), Some(0.8)));
        assert_eq!(window.profiles[0].gpu_time(), Duration::from_micros(200));
        assert_ms(total(&report.by_kernel), 0.2);
    }
}

#[test]
fn a_shared_interval_is_divided_by_work_and_marked() {
    let mut window = gpu_window(1000);
    submit(&mut window, 0..200, &[(0..100, 3000), (0..100, 1000), (120..130, 9000)]);
    let report = Report::new(&window);
    let rows: Vec<_> = report.by_source.iter().map(|row| (&*row.name, row.ms, row.shared)).collect();
    assert_eq!(rows, [("main.rs:0", 0.075, true), ("main.rs:1", 0.025, true), ("main.rs:2", 0.01, false)]);
    assert_eq!((report.gpu_idle_ms, report.by_source[2].flops_per_s), (Some(0.09), Some(9e8)));
    assert!(report.to_string().starts_with("! Shared figures"), "{report}");
}

#[test]
fn the_buckets_add_up_to_the_wall_time_and_the_rows_to_their_buckets_however_things_overlap() {
    let range = |within: u64| (0..within, 0..within / 3).prop_map(|(start, length)| start..start + length);
    // For each host activity: a submission, its four dispatches, and a span.
    let events = vec((range(1100), vec(range(60), 4), range(1100)), ACTIVITIES.len());
    let config =
        ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Default::default() };
    proptest!(config, |(events in events)| {
        let mut window = gpu_window(1000);
        window.wall.start = Duration::from_micros(100);
        for ((activity, ..), (submission, dispatches, on_host)) in ACTIVITIES.into_iter().zip(events) {
            submit(&mut window, submission, &Vec::from_iter(dispatches.into_iter().zip(0..)));
            span(&mut window, activity, on_host, 7);
        }
        let report = Report::new(&window);
        let [busy, idle, host] = [report.gpu_busy_ms, report.gpu_idle_ms, report.host_ms].map(Option::unwrap);
        assert!(busy >= 0.0 && idle >= 0.0 && host >= 0.0);
        assert_ms(busy + idle + host, 0.9);
        assert_ms(report.host.iter().map(|row| row.ms).sum(), host);
        for rows in [&report.by_kernel, &report.by_source, &report.by_scope, &report.by_module] {
            assert_ms(total(rows), busy);
        }
    });
}

#[test]
fn host_time_goes_to_its_activity_and_the_rest_to_the_line_that_came_next() {
    let mut window = gpu_window(1000);
    span(&mut window, HostActivity::LoaderWait, 0..100, 5);
    span(&mut window, HostActivity::Upload, 50..120, 4);
    span(&mut window, HostActivity::Launch, 500..650, 9);
    submit(&mut window, 600..950, &[(0..350, 1)]);
    let report = Report::new(&window);
    let rows: Vec<_> = report.host.iter().map(|row| (row.activity, row.source.as_deref(), row.ms)).collect();
    let expected = [
        ("script", Some("main.rs:9"), 0.38),
        ("launch", Some("main.rs:9"), 0.1),
        ("loader", Some("main.rs:5"), 0.1),
        ("script", None, 0.05),
        ("upload", Some("main.rs:4"), 0.02),
    ];
    assert_eq!(rows, expected);
}

#[test]
fn dropped_submissions_shorten_the_wall_time_and_do_not_count_as_the_hosts() {
    let mut window = ten_submissions();
    window.offered.submissions = 10;
    assert!(!Report::new(&window).truncated);
    window.profiles.drain(..8);
    let report = Report::new(&window);
    assert_eq!((report.region_ms, report.wall_ms, report.host_ms), (1.0, 0.19, Some(0.09)));
    assert_eq!((report.truncated, report.steps, report.decisions[0].count), (true, 2, 2));
    assert!(report.to_string().starts_with("! Truncated: the window kept the last 2 of 10 submissions"), "{report}");
}

#[test]
fn dropped_host_spans_truncate_the_report_too() {
    let mut window = ten_submissions();
    span(&mut window, HostActivity::Read, 680..700, 1);
    window.offered.spans = 5;
    let report = Report::new(&window);
    assert_eq!((report.truncated, report.submissions, report.wall_ms), (true, 3, 0.29));
}

#[test]
fn dispatches_whose_decisions_were_dropped_have_a_row_and_a_notice() {
    let mut window = ten_submissions();
    window.entries.drain(..7);
    let report = Report::new(&window);
    assert_eq!((report.unjoined_dispatches, &*report.by_source[0].name), (7, "(decisions dropped)"));
    assert!(report.notices[0].contains("7 of 10 dispatches"), "{report}");
}

#[test]
fn a_dead_clock_is_stated_first_and_leaves_the_buckets_unknown() {
    let mut window = gpu_window(1000);
    submit(&mut window, 100..100, &[(0..0, 5), (0..0, 7)]);
    window.device.clock_advances = false;
    let report = Report::new(&window);
    assert_eq!((report.gpu_busy_ms, report.gpu_idle_ms, report.host_ms, report.host.len()), (None, None, None, 0));
    assert_eq!((&*report.by_kernel[0].name, report.by_kernel[0].flops_per_s), ("k1", None));
    assert!(report.to_string().starts_with("! Dead clock"), "{report}");
    for format in [Format::Json, Format::Perfetto, Format::Html] {
        let mut bytes = Vec::new();
        report.write(format, &mut bytes).unwrap();
        assert!(String::from_utf8(bytes).unwrap().contains("Dead clock"), "{format:?}");
    }
}

#[test]
fn without_timing_the_dispatches_are_still_counted() {
    let report = Report::new(&ProfileWindow { timing: Timing::Off, profiles: Vec::new(), ..ten_submissions() });
    assert_eq!((report.by_source[0].count, report.host_ms), (10, None));
    assert!(report.to_string().starts_with("! Not timed"), "{report}");
}

#[test]
fn the_peak_is_that_of_the_fullest_flush_and_its_owners_add_up() {
    let mut window = ten_submissions();
    let record = submit(&mut window, 970..980, &[(0..5, 1), (5..10, 1)]);
    let holding = |node, bytes, role| PeakBuffer { node: NodeId(node), bytes, role };
    Arc::make_mut(&mut record.explanation).peak = vec![
        holding(0, 100, MemoryRole::Input),
        holding(1, 300, MemoryRole::Temporary),
        holding(1, 200, MemoryRole::Temporary),
    ];
    record.live_bytes = 640;
    submit(&mut window, 990..995, &[(0..5, 1)]).live_bytes = 639;
    let peak = Report::new(&window).memory.unwrap();
    let owners: Vec<_> = peak.owners.iter().map(|owner| (owner.role, owner.source.as_deref(), owner.bytes)).collect();
    let (temporary, input) =
        ((MemoryRole::Temporary, Some("main.rs:1"), 500), (MemoryRole::Input, Some("main.rs:0"), 100));
    assert_eq!((peak.bytes, owners), (640, vec![temporary, input, (MemoryRole::Other, None, 40)]));
}
