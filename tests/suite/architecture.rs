//! Data flows one way through the crates, and each can be packaged alone.

use std::path::{Path, PathBuf};

/// Each crate's folder, and all of Tefra's crates that it may depend on directly.
const ALLOWED: &[(&str, &[&str])] = &[
    ("crates/graph", &[]),
    ("crates/files", &[]),
    ("fleet", &[]),
    ("crates/machine", &["fleet"]),
    ("crates/plan", &["graph", "profiler"]),
    ("crates/decisions", &["graph"]),
    ("crates/profiler", &["graph"]),
    ("crates/schedule", &["machine", "graph", "plan", "decisions"]),
    ("kernels", &["graph", "plan"]),
    ("crates/vulkan", &["graph", "plan", "profiler", "kernels"]),
    ("crates/cpu", &["graph", "plan", "profiler"]),
    ("crates/runtime", &["machine", "graph", "plan", "decisions", "profiler", "schedule", "vulkan", "cpu"]),
    ("crates/predict", &["machine", "graph", "plan", "decisions", "schedule", "vulkan", "runtime"]),
    ("crates/attribution", &["files", "graph", "decisions", "profiler"]),
    (
        "crates/trace",
        &["files", "machine", "graph", "plan", "decisions", "profiler", "runtime", "predict", "attribution"],
    ),
    ("crates/tensor", &["files", "machine", "graph", "decisions", "runtime", "predict", "trace"]),
    ("crates/probe", &["machine", "decisions", "profiler", "runtime", "predict", "attribution", "tensor"]),
    ("crates/derive", &[]),
    ("crates/nn", &["files", "graph", "tensor", "derive"]),
    ("crates/ranks", &["graph", "decisions", "profiler", "runtime", "tensor", "nn"]),
    ("crates/mpi", &["runtime", "ranks"]),
    (
        "crates/tefra",
        &[
            "graph",
            "decisions",
            "profiler",
            "runtime",
            "attribution",
            "trace",
            "tensor",
            "derive",
            "nn",
            "machine",
            "predict",
            "probe",
            "ranks",
            "mpi",
        ],
    ),
    ("datasets", &["files", "tefra", "runtime"]),
    ("onnx", &["files", "graph", "tensor", "tefra"]),
    ("models", &["files", "tefra", "datasets", "onnx"]),
    ("crates/cli", &["files", "tefra", "mpi", "datasets", "onnx", "models"]),
];

pub fn workspace() -> Option<PathBuf> {
    let root = std::env::var_os("CARGO_MANIFEST_DIR").map(|tests| PathBuf::from(tests).join(".."));
    if root.is_none() {
        eprintln!("skipped: outside cargo, the crates cannot be found");
    }
    root
}

#[test]
fn each_crate_depends_only_on_those_before_it_in_the_flow() {
    let Some(root) = workspace() else { return };
    for folder in std::fs::read_dir(root.join("crates")).unwrap() {
        let folder = format!("crates/{}", folder.unwrap().file_name().display());
        assert!(ALLOWED.iter().any(|(known, _)| *known == folder), "{folder} has no row here");
    }
    for (folder, allowed) in ALLOWED {
        let manifest = std::fs::read_to_string(root.join(folder).join("Cargo.toml")).unwrap();
        let section = manifest.split("\n[").find(|section| section.starts_with("dependencies]")).unwrap_or_default();
        let names = section.lines().filter_map(|line| line.split(['.', ' ']).next());
        for name in names.filter(|name| name.starts_with("tefra")) {
            assert!(allowed.contains(&name.trim_start_matches("tefra-")), "{folder} must not depend on {name}");
        }
    }
}

/// What the sources under a folder embed from outside their crate, whose root is `depth` folders above it.
fn embedded_from_outside(folder: &Path, depth: usize) -> Vec<String> {
    let mut found = Vec::new();
    for path in std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            found.extend(embedded_from_outside(&path, depth + 1));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let source = std::fs::read_to_string(&path).unwrap();
            let uses = ["include!(", "include_str!(", "include_bytes!("].map(|call| source.split(call).skip(1));
            let files = uses.into_iter().flatten().filter_map(|rest| rest.split('"').nth(1));
            let outside = files.filter(|file| file.starts_with(&"../".repeat(depth + 1)));
            found.extend(outside.map(|file| format!("{} embeds {file}", path.display())));
        }
    }
    found
}

#[test]
fn no_crate_embeds_a_file_that_its_package_would_lack() {
    let Some(root) = workspace() else { return };
    let folders = ALLOWED.iter().map(|(folder, _)| *folder).chain(["tests"]);
    let found = Vec::from_iter(folders.flat_map(|folder| embedded_from_outside(&root.join(folder).join("src"), 1)));
    assert!(found.is_empty(), "{found:#?}");
}
