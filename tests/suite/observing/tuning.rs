//! The autotuner, as a script sees it.

use tefra::profile;
use tefra_tests::{alone, device, floats};

use super::{here, resident};

#[test]
fn a_recurring_matmul_is_tuned_visibly_and_keeps_its_bits() {
    if device().report().index.is_none() {
        return eprintln!("skipped: only Vulkan devices are tuned");
    }
    let cache = tempfile::tempdir().unwrap();
    alone(&[("TEFRA_TUNE_SECONDS", "3600"), ("TEFRA_CACHE_DIR", cache.path().to_str().unwrap())], || {
        let (a, b) = (resident([3, 8]), resident([8, 5]));
        let multiply = || (floats(&(a.matmul(&b) / 3.0)), here!());
        let (results, report) = profile::run(&device(), || [(); 4].map(|()| multiply())).unwrap();
        assert!(results.iter().all(|result| *result == results[0]));
        assert_eq!(report.unjoined_dispatches, 0, "{report}");

        let verdict = report.decisions.iter().find(|decision| decision.because.contains("in a trial")).unwrap();
        let trials =
            report.by_kernel.iter().filter_map(|row| Some((row, row.name.strip_prefix("tuning matmul 3x5x8: ")?)));
        let trials: Vec<_> = trials.filter(|(_, tile)| tile.contains("tiles")).collect();
        assert_eq!(trials.len(), 6, "{report}");
        for (row, tile) in trials {
            assert!(verdict.chosen.contains(tile) || verdict.instead_of.contains(tile), "{tile}: {verdict:?}");
            let timed = row.decisions.iter().find(|decision| decision.chosen.ends_with(tile)).unwrap();
            assert!(row.ms > 0.0 && timed.source.as_ref() == Some(&results[0].1), "{report}");
        }
    });
}
