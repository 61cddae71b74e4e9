//! In-kernel timers.

use tefra::kernel::{Kernel, glsl};
use tefra::prelude::*;
use tefra::timers::{self, TimerReport};
use tefra_tests::{alone, device};

use super::{assert_mentions, bits, resident, vulkan};

type Work<'a> = &'a dyn Fn() -> Tensor;

/// The device under test, if it has a shader clock.
fn clocked() -> Option<Device> {
    let device = vulkan()?;
    let report = timers::run(&device, || ()).unwrap().1;
    if report.clock.is_none() {
        eprintln!("skipped: {}", report.notices[0]);
    }
    report.clock.map(|_| device)
}

/// Runs `work` with timers off and on, which must give the same bits.
fn timed(device: &Device, work: impl Fn() -> Tensor) -> TimerReport {
    let plain = bits(&work());
    let (result, report) = timers::run(device, work).unwrap();
    assert_eq!(bits(&result), plain);
    report
}

#[test]
fn four_times_the_work_takes_four_times_the_ticks_and_every_thread_is_counted() {
    alone(&[], || {
        let Some(device) = clocked() else { return };
        // Each iteration depends on the last, and their number is not known when compiling.
        let code = glsl!(
            r"float churn(float value, uint turns) {
                [[dont_unroll]] for (uint turn = 0; turn < turns; ++turn) value = fract(value * 1.7 + 0.3) + 0.1 * value;
                return value;
            }
            void main() {
                float value = x(position());
                TIMER_START(short);
                value = churn(value, x_count);
                TIMER_STOP(short);
                TIMER_START(long);
                value = churn(value, 4 * x_count);
                TIMER_STOP(long);
                store(position(), value);
            }"
        );
        let (kernel, x) = (Kernel::new("churn", ["x"], code).invocations(32), resident(&[24 * 32]));
        let report = timed(&device, || kernel.call([&x]));
        let times = report.kernel("churn").unwrap();
        let [short, long] = ["short", "long"].map(|name| times.region(name).unwrap());
        assert_eq!((times.dispatches, times.workgroups, times.invocations), (1, 24, 24 * 32));
        for region in [short, long] {
            assert_eq!((region.count, region.workgroups.count), (24 * 32, 24));
            assert_eq!(region.workgroups.total, region.total as f64);
            assert!(region.min as f64 <= region.mean && region.mean <= region.max as f64, "{report}");
            assert!(region.deviation <= (region.max - region.min) as f64 / 2.0 + 1.0, "{report}");
        }
        // The least pass is the one that no other process interrupted. A shared core can also speed up for a single pass.
        let mut ratios = [(); 15].map(|()| {
            let report = timed(&device, || kernel.call([&x]));
            let least = |name| report.kernel("churn").unwrap().region(name).unwrap().min as f64;
            least("long") / least("short")
        });
        ratios.sort_by(f64::total_cmp);
        assert!((3.0..=5.0).contains(&ratios[ratios.len() / 2]), "{ratios:?}\n{report}");
        assert_eq!(report.nanoseconds(1.0).is_none(), report.to_string().contains("Ticks only"), "{report}");
    });
}

#[test]
fn sums_go_beyond_32_bits_and_an_uneven_workgroup_shows() {
    alone(&[], || {
        let Some(device) = clocked() else { return };
        // Moving a start back stands in for passes of seconds.
        let code = glsl!(
            r"#ifdef TIMER_RECORDS
            #define BACK(t, high, low) { uint b; t.started.x = usubBorrow(t.started.x, low, b); t.started.y -= high + b; }
            #else
            #define BACK(t, high, low)
            #endif
            void main() {
                for (uint turn = 0; turn < 8; ++turn) {
                    TIMER_START(wide);
                    BACK(timer_of_wide, 0, turn % 2 == 0 ? 1000000000u : 3000000000u);
                    TIMER_STOP(wide);
                }
                TIMER_STOP(never_started);
                if (workgroup() == 2 && invocation() < 5) {
                    TIMER_START(uneven);
                    BACK(timer_of_uneven, 100, 0);
                    TIMER_STOP(uneven);
                }
                store(position(), 0.0);
            }"
        );
        let (kernel, x) = (Kernel::new("wide", ["x"], code).invocations(16), resident(&[64]));
        let ((), report) = timers::run(&device, || (0..2).for_each(|_| drop(bits(&kernel.call([&x]))))).unwrap();
        let times = report.kernel("wide").unwrap();
        let near = |got: f64, want: f64| assert!((got / want - 1.0).abs() < 0.1, "{got} is not {want}: {report}");
        let [wide, uneven] = &times.regions[..] else { panic!("{report}") };
        assert_eq!((times.dispatches, wide.count, wide.saturated), (2, 2 * 64 * 8, false));
        assert!(wide.total >= wide.count * 2_000_000_000 && wide.min >= 1_000_000_000 && wide.max >= 3_000_000_000);
        near(wide.mean, 2e9);
        near(wide.deviation, 1e9);
        near(wide.imbalance, 1.0);
        assert_eq!((uneven.count, uneven.slowest_workgroup, uneven.saturated), (10, 2, true));
        near(uneven.mean, 100.0 * 2_f64.powi(32));
        near(uneven.imbalance, 4.0);
        assert_mentions(&report, &["uneven in wide 64 took 2^32 ticks"]);
    });
}

#[test]
fn the_built_in_kernels_mark_their_phases_and_keep_their_bits() {
    alone(&[], || {
        let Some(device) = clocked() else { return };
        let (a, image, weight) = (resident(&[40, 40]), resident(&[1, 4, 6, 6]), resident(&[4, 4, 3, 3]));
        let (phases, heads) = (["load", "multiply", "epilogue"], resident(&[1, 1, 24, 8]));
        let half = a.to_dtype(DType::F16);
        let cases: [(&str, &[&str], Work<'_>); 5] = [
            ("matmul", &phases, &|| a.matmul(&a).relu()),
            ("matmul", &phases, &|| half.matmul(&half)),
            ("conv", &phases, &|| image.conv2d(&weight, None)),
            ("attention", &["load", "multiply", "softmax"], &|| heads.scaled_dot_product_attention(&heads, &heads)),
            ("sum", &["pass", "reduce", "epilogue"], &|| a.sum(1)),
        ];
        for (kernel, phases, work) in cases {
            let report = timed(&device, work);
            let times = report.kernel(kernel).unwrap_or_else(|| panic!("no {kernel} in {report}"));
            assert!(phases.iter().all(|phase| times.region(phase).is_some()), "{report}");
            assert_eq!(times.region("epilogue").unwrap().count, times.invocations, "{report}");
        }
        let submissions = device.counters().submissions;
        bits(&a.matmul(&a).relu().matmul(&a));
        assert_eq!(device.counters().submissions, submissions + 1, "the timers were left on");
    });
}

#[test]
fn without_a_clock_the_report_says_so_and_the_work_is_done() {
    alone(&[("TEFRA_MIN_SPEC", "1")], || {
        let x = resident(&[8, 8]);
        let report = timed(&device(), || x.sum(1));
        assert!(report.clock.is_none() && report.kernels.is_empty() && report.nanoseconds(1.0).is_none());
        assert_mentions(report, &["No shader clock", if vulkan().is_some() { "VK_KHR_shader_clock" } else { "CPU" }]);
    });
}
