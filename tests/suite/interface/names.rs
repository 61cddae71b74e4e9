//! No two public types share a name, so any can be imported beside any other.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// The roots of the public crates, and the modules that `tefra` takes whole from internal ones.
const ROOTS: [&str; 7] = [
    "crates/tefra/src/lib",
    "datasets/src/lib",
    "models/src/lib",
    "crates/nn/src/nn",
    "crates/nn/src/optim",
    "crates/tensor/src/ops/options",
    "crates/tensor/src/ops/index",
];

/// One type, which a second module offers too.
const OFFERED_TWICE: [&str; 2] = ["Lora", "Statistics"];

fn file_of(module: &Path) -> Option<PathBuf> {
    [module.with_extension("rs"), module.join("mod.rs")].into_iter().find(|file| file.exists())
}

fn words(text: &str) -> impl DoubleEndedIterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

/// Notes the types that a module and its public children define or re-export. It relies on rustfmt's indentation.
fn collect(module: &Path, places: &mut BTreeMap<String, BTreeSet<PathBuf>>) {
    let file = file_of(module).unwrap_or_else(|| panic!("there is no module {}", module.display()));
    let (source, mut names) = (fs::read_to_string(&file).unwrap(), Vec::new());
    let folder = if module.ends_with("lib") { module.parent().unwrap() } else { module };
    for item in source.split("\npub ").skip(1) {
        let (statement, mut start) = (item.split(';').next().unwrap(), words(item));
        match (start.next().unwrap(), start.next().unwrap()) {
            ("struct" | "enum" | "trait" | "type", name) => names.push(name),
            ("use", child) if statement.ends_with("::*") => collect(&folder.join(child), places),
            ("use", _) => names.extend(statement.split(',').filter_map(|path| words(path).next_back())),
            ("mod", child) if !statement.contains('{') => collect(&folder.join(child), places),
            _ => {}
        }
    }
    for builders in source.split("\nbuilders! {").skip(1).filter_map(|rest| rest.split("\n}").next()) {
        names.extend(builders.lines().filter_map(|line| line.strip_prefix("    ")?.strip_suffix(" {")));
    }
    for name in names.into_iter().filter(|name| name.starts_with(char::is_uppercase)) {
        places.entry(name.into()).or_default().insert(file.clone());
    }
}

#[test]
fn no_two_public_types_share_a_name() {
    let Some(workspace) = crate::architecture::workspace() else { return };
    let mut places = BTreeMap::new();
    ROOTS.iter().for_each(|root| collect(&workspace.join(root), &mut places));
    let each_way = ["Tensor", "Linear", "Conv", "Reduction", "TimerSession", "FitPart", "Loader", "Trainer"];
    assert!(each_way.iter().all(|name| places.contains_key(*name)), "some types were not found: {places:#?}");

    places.retain(|name, files| files.len() > 1 + usize::from(OFFERED_TWICE.contains(&&**name)));
    assert!(places.is_empty(), "{places:#?}");
}
