use tefra_decisions::CacheMiss;

use super::*;
use crate::{AdviceKind, Report};

/// The advice for twenty steps of 100, in each of which the device works from 40 to 90, and `also` adds what it likes.
fn advice(also: impl Fn(&mut ProfileWindow, u64, u64)) -> Vec<(AdviceKind, String)> {
    let mut window = gpu_window(2000);
    for step in 0..20 {
        also(&mut window, step, 100 * step);
        submit(&mut window, 100 * step + 40..100 * step + 90, &[(0..50, 1)]);
    }
    Report::new(&window).advice.into_iter().map(|advice| (advice.kind, advice.source)).collect()
}

#[test]
fn a_read_that_drains_the_device_in_every_step_is_named() {
    let found = advice(|window, _, at| span(window, HostActivity::Read, at + 35..at + 95, 7));
    assert_eq!(found, [(AdviceKind::StallingRead, "main.rs:7".into())]);
}

#[test]
fn a_read_that_is_rare_or_leaves_the_device_working_is_no_stall() {
    assert_eq!(advice(|window, _, at| span(window, HostActivity::Read, at + 50..at + 60, 7)), []);
    assert_eq!(advice(|window, _, at| span(window, HostActivity::Read, at + 92..at + 99, 7)), []);
    assert_eq!(advice(|window, _, at| span(window, HostActivity::Read, at + 80..at + 150, 7)), []);
    let every_other = |window: &mut ProfileWindow, step: u64, at| {
        if step.is_multiple_of(2) {
            span(window, HostActivity::Read, at + 35..at + 95, 7);
        }
    };
    assert_eq!(advice(every_other), []);
}

#[test]
fn many_reads_between_two_steps_are_an_evaluation_and_no_stall() {
    let evaluate = |window: &mut ProfileWindow, step, at| {
        for batch in (0..40).step_by(2).filter(|_| step == 10) {
            submit(window, at + batch..at + batch + 1, &[(0..1, 1)]).reason = FlushReason::Read;
            span(window, HostActivity::Read, at + batch..at + batch + 1, 100);
        }
    };
    assert_eq!(advice(evaluate), []);
}

#[test]
fn only_misses_that_recur_outside_initializers_are_named() {
    let misses = |count: u64, reason| {
        advice(|window, step, at| {
            let miss = CacheMiss { difference: "it grew".into(), node: Some(NodeId(1)), shape_changed: true };
            let record = submit(window, at..at + 2, &[(0..1, 1), (1..2, 1)]);
            (record.reason, record.miss) = (reason, (step < count).then_some(miss));
        })
    };
    assert_eq!(misses(20, FlushReason::Requested), [(AdviceKind::CacheMisses, "main.rs:1".into())]);
    assert_eq!(misses(3, FlushReason::Requested), []);
    assert_eq!(misses(20, FlushReason::Initializer), []);
}

#[test]
fn a_loader_is_starved_only_if_the_device_often_waits_for_it() {
    let found = advice(|window, _, at| span(window, HostActivity::LoaderWait, at..at + 30, 3));
    assert_eq!(found, [(AdviceKind::StarvedLoader, "main.rs:3".into())]);
    assert_eq!(advice(|window, _, at| span(window, HostActivity::LoaderWait, at + 38..at + 90, 3)), []);
    let slow_start = |window: &mut ProfileWindow, step, at| {
        span(window, HostActivity::LoaderWait, at..at + if step == 0 { 500 } else { 1 }, 3);
    };
    assert_eq!(advice(slow_start), []);
}
