//! Turns the Rust blocks of the README and the book into doctests.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn pages(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            found.extend(pages(&path)?);
        } else if path.extension().is_some_and(|extension| extension == "md") {
            found.push(path);
        }
    }
    Ok(found)
}

/// Whether a block is nothing but part of a source file, which Cargo compiles where it lies.
fn is_included(code: &[&str]) -> bool {
    code.iter().all(|line| line.is_empty() || (line.starts_with("{{#include ") && line.contains(".rs")))
}

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=src\ncargo::rerun-if-changed=../README.md");
    let mut doctests = String::new();
    for page in pages(Path::new("src"))?.into_iter().chain(["../README.md".into()]) {
        let text = fs::read_to_string(&page)?;
        let name = page.with_extension("").to_string_lossy().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        let mut lines = (1..).zip(text.lines());
        while let Some((number, fence)) = lines.find(|(_, line)| line.trim_start().starts_with("```rust")) {
            let code = Vec::from_iter(lines.by_ref().map(|(_, line)| line).take_while(|line| line.trim() != "```"));
            if !is_included(&code) {
                // No block is excused: of its attributes, only `no_run` counts.
                let attribute = if fence.contains("no_run") { "no_run" } else { "" };
                let doc = format!("```{attribute}\n{}\n```", code.join("\n"));
                writeln!(doctests, "#[cfg(doctest)] #[doc = {doc:?}] mod {}_{number} {{}}", name.to_lowercase())
                    .expect("a string takes any text");
            }
        }
    }
    fs::write(Path::new(&env::var_os("OUT_DIR").expect("Cargo sets it")).join("blocks.rs"), doctests)
}
