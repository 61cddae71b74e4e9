//! Reports of real runs. A loaded machine only ever adds time, so each bound here holds from one side.

use std::time::{Duration, Instant};

use tefra::prelude::*;
use tefra::profile::{self, MemoryRole, Options, Report, Row};
use tefra_tests::{alone, device, floats, panic_of};

use super::{TrainingLoop, here, resident, submit};

/// Checks that the buckets add up to the wall time, and each table to its bucket.
#[track_caller]
fn assert_accounted(report: &Report) {
    let [busy, idle, host] = [report.gpu_busy_ms, report.gpu_idle_ms, report.host_ms].map(Option::unwrap);
    let is_close = |got: f64, want: f64| approx::abs_diff_eq!(got, want, epsilon = 1e-6);
    assert!(busy > 0.0 && idle >= 0.0 && host >= 0.0 && is_close(busy + idle + host, report.wall_ms), "{report}");
    assert!(is_close(report.host.iter().map(|row| row.ms).sum(), host), "{report}");
    for rows in [&report.by_scope, &report.by_module, &report.by_user_scope, &report.by_source, &report.by_kernel] {
        assert!(is_close(rows.iter().map(|row| row.ms).sum(), busy), "{report}");
    }
}

fn names(rows: &[Row]) -> Vec<(&str, bool)> {
    let mut names: Vec<_> = rows.iter().map(|row| (&*row.name, row.backward)).collect();
    names.sort_unstable();
    names
}

#[test]
fn an_injected_sleep_lands_in_the_host_bucket_before_the_line_that_follows_it() {
    alone(&[], || {
        let (x, started) = (resident([64, 64]), Instant::now());
        let (line, report) = profile::run(&device(), || {
            floats(&x.matmul(&x));
            std::thread::sleep(Duration::from_millis(200));
            (x.matmul(&x).to_vec::<f32>(), here!()).1
        })
        .unwrap();
        assert_accounted(&report);
        assert!(report.host_ms >= Some(200.0) && report.wall_ms <= started.elapsed().as_secs_f64() * 1e3, "{report}");
        let slept = report.host.iter().find(|row| row.activity == "script" && row.source.as_ref() == Some(&line));
        assert!(slept.is_some_and(|row| row.ms >= 200.0), "{report}");
    });
}

#[derive(Module)]
struct Lopsided {
    first: nn::Linear,
    slow: nn::Linear,
    last: nn::Linear,
}

#[test]
fn an_injected_slow_layer_tops_the_tables_under_its_own_name_and_line() {
    alone(&[], || {
        let linear = |inputs, outputs| nn::Linear::new(inputs, outputs, &device());
        let model = Lopsided { first: linear(4, 1024), slow: linear(1024, 1024), last: linear(1024, 4) };
        model.register_paths();
        let x = resident([256, 4]);
        let forward = || {
            let hidden = model.first.forward(&x).relu();
            let (hidden, line) = (model.slow.forward(&hidden), here!());
            floats(&model.last.forward(&hidden.relu()));
            line
        };
        forward();
        // The others have 256 times less arithmetic, so only a stall of the machine can lift one to the top.
        let attempts = (0..5).map(|_| profile::run(&device(), forward).unwrap());
        let (line, report) = attempts.into_iter().find(|(_, report)| report.by_module[0].name == "slow").unwrap();
        assert_accounted(&report);
        let top = &report.by_module[0];
        assert_eq!((top.source.as_ref(), &report.by_source[0].name), (Some(&line), &line), "{report}");
        assert_eq!(report.by_scope[0].name, "slow");
        assert!(top.flops >= 2 * 256 * 1024 * 1024 && top.bytes >= 4 * (1024 * 1024 + 2 * 256 * 1024), "{top:?}");
        for (rate, amount) in [(top.flops_per_s, top.flops), (top.bytes_per_s, top.bytes)] {
            approx::assert_abs_diff_eq!(rate.unwrap() * top.ms / 1e3 / amount as f64, 1.0, epsilon = 1e-9);
        }
        assert!(!top.decisions.is_empty());
    });
}

#[test]
fn modules_and_scopes_have_their_passes_apart() {
    alone(&[], || {
        let mut trainer = TrainingLoop::new();
        trainer.update(&trainer.loss());
        let step = || trainer.update(&tefra::scope("outer", || tefra::scope("inner", || trainer.loss())));
        let ((), report) = profile::run(&device(), step).unwrap();
        assert_accounted(&report);
        for backward in [false, true] {
            assert!(names(&report.by_module).contains(&("2", backward)), "{report}");
            assert!(names(&report.by_user_scope).contains(&("outer/inner", backward)), "{report}");
            assert!(names(&report.by_scope).contains(&("outer/inner/0", backward)), "{report}");
        }
        assert!(
            report.steps == 1 && report.by_source.iter().all(|row| row.name.starts_with("tests/suite/")),
            "{report}"
        );
    });
}

#[test]
fn a_fused_dispatch_counts_for_its_main_line_and_lists_the_others() {
    alone(&[], || {
        let x = resident([32, 32]);
        let ((_, lines), report) = profile::run(&device(), || {
            let (matmul, first) = (x.matmul(&x), here!());
            let (result, second) = (matmul.exp(), here!());
            (result, [first, second])
        })
        .unwrap();
        assert_eq!(names(&report.by_source), [(&*lines[0], false)]);
        let held: Vec<_> = report.by_kernel[0].operations.iter().map(|held| (&*held.name, &held.source)).collect();
        assert_eq!(held, [("matmul", &lines[0]), ("exp", &lines[1])]);
        assert!(report.to_string().contains(&format!("holds exp at {}", lines[1])), "{report}");
    });
}

#[test]
fn side_by_side_dispatches_are_marked_as_shared_on_a_gpu_and_exact_when_isolated() {
    alone(&[], || {
        let inputs = Vec::from_iter((0..16).map(|index| resident([32 + index, 32 + index])));
        let work = || Vec::from_iter(inputs.iter().map(|x| x.matmul(x)));
        let [(plain, together), (apart, isolated)] =
            [false, true].map(|isolated| Options::new().isolated(isolated).run(&device(), work).unwrap());
        let is_gpu = device().report().index.is_some();
        for (report, shared) in [(&together, is_gpu), (&isolated, false)] {
            assert_accounted(report);
            assert_eq!(Vec::from_iter(report.by_kernel.iter().map(|row| row.shared)), [shared; 16]);
            assert_eq!(report.to_string().starts_with("! Shared figures"), shared);
            assert_eq!(report.to_string().contains("GPU busy"), is_gpu);
        }
        assert!(plain.iter().map(floats).eq(apart.iter().map(floats)));
    });
}

#[test]
fn a_window_of_two_over_ten_submissions_says_that_it_is_truncated() {
    alone(&[], || {
        let x = resident([4096]);
        let work = || {
            std::thread::sleep(Duration::from_millis(50));
            (0..10).for_each(|_| submit(&x));
        };
        let ((), whole) = Options::new().window(10).run(&device(), work).unwrap();
        assert!(!whole.truncated && whole.notices.is_empty() && whole.wall_ms == whole.region_ms, "{whole}");
        let ((), report) = Options::new().window(2).run(&device(), work).unwrap();
        assert_accounted(&report);
        assert_eq!((report.truncated, report.submissions, report.submissions_offered), (true, 2, 10));
        assert!(report.wall_ms + 50.0 <= report.region_ms && report.unjoined_dispatches == 0, "{report}");
        assert!(report.to_string().starts_with("! Truncated: the window kept the last 2 of 10"), "{report}");
        assert!(report.decisions.iter().map(|decision| decision.count).sum::<u64>() < report.decisions_published);
    });
}

#[test]
fn an_empty_window_is_refused_at_the_callers_line() {
    let (message, at) = panic_of(|| Options::new().window(0)).unwrap();
    assert!(message.contains("at least one submission") && at.starts_with(file!()), "{message} at {at}");
}

#[test]
fn memory_at_the_peak_is_divided_among_its_owners() {
    alone(&[], || {
        let (_bystander, column, row) = (resident([1000]), resident([256, 2]), resident([2, 256]));
        let ((_, line), report) = profile::run(&device(), || {
            submit(&row);
            let (square, line) = (column.matmul(&row), here!());
            (square.relu().matmul(&column), line)
        })
        .unwrap();
        let peak = report.memory.unwrap();
        assert_eq!(peak.bytes, device().counters().peak_bytes);
        assert_eq!(peak.owners.iter().map(|owner| owner.bytes).sum::<u64>(), peak.bytes);
        let top = &peak.owners[0];
        assert_eq!((top.role, top.source.as_ref(), top.bytes), (MemoryRole::Temporary, Some(&line), 4 << 16));
        let held = |role| peak.owners.iter().filter(|owner| owner.role == role).map(|owner| owner.bytes).sum::<u64>();
        assert!(held(MemoryRole::Input) == 4096 && held(MemoryRole::Other) >= 4000, "{peak:?}");
    });
}
