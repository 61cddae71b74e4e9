//! The HTML page, in headless Chromium. `page.js` uses it as a person would, and reports what it saw.

use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};
use tefra::profile::{self, Format, Options, Report};
use tefra_tests::{alone, device, floats};

use super::{AWKWARD, export, here, resident, skip};

const FLAGS: [&str; 10] = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--window-size=1400,1000",
    "--timeout=120000",
    "--dump-dom",
];

/// The browser of `TEFRA_CHROMIUM`, or one on the path; without one, the test is skipped.
fn chromium() -> Option<PathBuf> {
    let folders: Vec<_> = std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect();
    let names = ["chromium", "chromium-browser", "google-chrome"];
    let mut on_path = names.iter().flat_map(|name| folders.iter().map(move |folder| folder.join(name)));
    let chosen = std::env::var_os("TEFRA_CHROMIUM").filter(|path| !path.is_empty()).map(PathBuf::from);
    let found = chosen.or_else(|| on_path.find(|path| path.is_file()));
    if found.is_none() {
        skip("Chromium, on PATH or in TEFRA_CHROMIUM", "TEFRA_REQUIRE_BROWSER");
    }
    found
}

/// What the driver saw on a report's page, which must have raised no error and asked for nothing else.
fn drive(browser: PathBuf, report: &Report) -> Value {
    let folder = tempfile::tempdir().unwrap();
    let (page, driver) =
        (folder.path().join("page.html"), format!("<script>{}</script></head>", include_str!("page.js")));
    std::fs::write(&page, export(report, Format::Html).replacen("</head>", &driver, 1)).unwrap();
    let mut command = Command::new(browser);
    command.args(FLAGS).arg(format!("--user-data-dir={}", folder.path().join("browser").display()));
    // Chromium refuses to start as root with its sandbox.
    #[cfg(unix)]
    if std::os::unix::fs::MetadataExt::uid(&page.metadata().unwrap()) == 0 {
        command.arg("--no-sandbox");
    }
    let output = command.arg(&page).output().expect("the browser starts");
    let dom = String::from_utf8_lossy(&output.stdout);
    let Some((hex, _)) = dom.split_once("data-seen=\"").and_then(|(_, rest)| rest.split_once('"')) else {
        panic!("the driver did not finish: {}\n{}", output.status, String::from_utf8_lossy(&output.stderr));
    };
    let bytes: Vec<_> = (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect();
    let seen: Value = serde_json::from_slice(&bytes).unwrap();
    assert_eq!((&seen["errors"], &seen["foreign_elements"]), (&json!([]), &json!(0)), "{seen:#}");
    seen
}

#[test]
fn the_page_shows_names_as_text_sorts_zooms_and_explains_a_dispatch_that_is_clicked() {
    alone(&[], || {
        let Some(browser) = chromium() else { return };
        let (line, report) = Options::new()
            .isolated(true)
            .run(&device(), || {
                let (x, y) = (resident([128, 128]), resident([8, 8]));
                let (matmul, line) = (tefra::scope(AWKWARD, || x.matmul(&x)), here!());
                floats(&matmul);
                (0..3).for_each(|_| drop(floats(&tefra::scope("small", || y.exp()))));
                line
            })
            .unwrap();
        let seen = drive(browser, &report);
        assert_eq!(seen["by_runs"], json!([["(copies)", "small", AWKWARD], [AWKWARD, "small", "(copies)"]]));
        assert_eq!((&seen["filtered"], &seen["circles"]), (&json!(["small"]), &json!(2)));
        let (details, decision) = (seen["details"].as_str().unwrap(), &report.decisions);
        let kernel = decision.iter().find(|decision| decision.kernel.is_some()).unwrap();
        for part in [AWKWARD, &line, "matmul 128x128x128", &kernel.chosen, "a pending tensor was read"] {
            assert!(details.contains(part), "{part:?} is not in {details:?}");
        }
        assert!(seen["next_details"].as_str().unwrap().starts_with("exp 64"), "{seen:#}");
        assert!(seen["zoom"].as_f64().unwrap() > 2.0, "{seen:#}");
    });
}

#[test]
fn the_page_of_100_000_dispatches_stays_small_and_paints_by_the_pixel() {
    alone(&[], || {
        // The page is the same for any device, and software Vulkan would take long over this.
        let Some(browser) = chromium().filter(|_| device().report().index.is_none()) else { return };
        let x = resident([2, 2]);
        let step = |_| drop(floats(&(0..100).fold(x.clone(), |chain, _| chain.matmul(&x))));
        let ((), report) = profile::run(&device(), || (0..1000).for_each(step)).unwrap();
        assert!(report.dispatches == 100_000 && export(&report, Format::Html).len() < 4 << 20, "{report}");
        let seen = drive(browser, &report);
        assert!((1..10_000).contains(&seen["rectangles"].as_u64().unwrap()), "{}", seen["rectangles"]);
        assert!(seen["elements"].as_u64().unwrap() < 3000 && seen["details"].as_str().unwrap().contains(file!()));
    });
}

#[test]
fn the_page_shows_a_dispatch_with_its_metrics() {
    alone(&[("TEFRA_ENABLE_METRICS", "1")], || {
        let Some(browser) = chromium() else { return };
        let (x, mut wanted) = (resident([64, 64]), tefra::metrics::list(&device()).unwrap());
        wanted.retain(|metric| ["time.isolated", "model.flops", "timers.ticks"].contains(&&*metric.name));
        let report = tefra::metrics::collect(&device(), &wanted, || Ok(x.matmul(&x).sum(1))).unwrap();
        let seen = drive(browser, &report);
        assert!(seen["details"].as_str().unwrap().contains("model.flops (modelled)524,288"), "{seen:#}");
        assert!(seen["next_details"].as_str().unwrap().contains("model.flops (modelled)4,096"), "{seen:#}");
    });
}

#[test]
fn the_page_of_an_empty_region_opens() {
    alone(&[], || {
        let Some(browser) = chromium() else { return };
        let seen = drive(browser, &profile::run(&device(), || ()).unwrap().1);
        assert_eq!(seen["details"], "Nothing ran on the device");
    });
}
