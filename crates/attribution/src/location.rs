//! A site as a source line, a module path and scope names.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tefra_graph::{Phase, Site};

#[derive(Debug, PartialEq, Eq)]
pub struct SourceLocation {
    /// `file:line`.
    pub source: String,
    pub module: Option<String>,
    /// The user's scopes, outermost first, between slashes.
    pub labels: Option<String>,
    pub backward: bool,
}

/// A path without the folders that Cargo and rustc put before a dependency's.
fn shorten(file: &str) -> String {
    let parts: Vec<_> = file.split(['/', '\\']).collect();
    let after = |marker: [&str; 2]| Some(&parts[parts.windows(2).position(|pair| pair == marker)? + 2..]);
    if let Some([_registry, within @ ..]) = after(["registry", "src"]).filter(|rest| rest.len() > 2) {
        within.join("/")
    } else if let Some([checkout, _revision, within @ ..]) = after(["git", "checkouts"]).filter(|rest| rest.len() > 2) {
        format!("{}/{}", checkout.rsplit_once('-').map_or(*checkout, |(name, _hash)| name), within.join("/"))
    } else if let ["", "rustc", _hash, within @ ..] = &parts[..] {
        within.join("/")
    } else {
        file.into()
    }
}

/// Resolves each site once.
#[derive(Default)]
pub struct LocationCache(FxHashMap<Site, Arc<SourceLocation>>);

impl LocationCache {
    pub fn of(&mut self, site: Site) -> Arc<SourceLocation> {
        let resolve = || {
            let info = site.info();
            let labels = info.scope.labels();
            Arc::new(SourceLocation {
                source: format!("{}:{}", shorten(&info.file), info.line),
                module: info.scope.module_path(),
                labels: (!labels.is_empty()).then(|| labels.join("/")),
                backward: info.phase == Phase::Backward,
            })
        };
        self.0.entry(site).or_insert_with(resolve).clone()
    }
}

#[cfg(test)]
mod tests {
    use super::shorten;

    #[test]
    fn a_dependency_is_named_by_its_package_and_other_paths_stay() {
        for (file, short) in [
            ("/home/a/.cargo/registry/src/index-19/tefra-models-0.1.0/src/cnn.rs", "tefra-models-0.1.0/src/cnn.rs"),
            (r"C:\Users\a\.cargo\registry\src\index-19\nets-1.0.0\src\lib.rs", "nets-1.0.0/src/lib.rs"),
            ("/home/a/.cargo/git/checkouts/my-nets-5f3a/9c1d2e0/src/lib.rs", "my-nets/src/lib.rs"),
            ("/rustc/90b35a/library/core/src/ops/function.rs", "library/core/src/ops/function.rs"),
            ("registry/src/main.rs", "registry/src/main.rs"),
            ("src/main.rs", "src/main.rs"),
        ] {
            assert_eq!(shorten(file), short);
        }
    }
}
