//! Mistakes that must not compile, and what the compiler says about them.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

/// The errors in a file, each with its line and its label; `None` outside Cargo, where there may be no compiler.
fn errors_in(source: &str) -> Option<Vec<String>> {
    let Some(cargo) = std::env::var_os("CARGO") else {
        eprintln!("skipped: outside cargo, the compiler cannot be found");
        return None;
    };
    let dependencies = std::env::current_exe().unwrap().with_file_name("");
    let files = fs::read_dir(&dependencies).unwrap().map(|entry| entry.unwrap().path());
    let is_tefra = |path: &PathBuf| {
        let name = path.file_name().unwrap().to_string_lossy();
        name.starts_with("libtefra-") && name.ends_with(".rlib")
    };
    let newest = files.filter(is_tefra).max_by_key(|path| path.metadata().unwrap().modified().unwrap()).unwrap();

    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("script.rs"), format!("use tefra::prelude::*; {source}")).unwrap();
    let output = Command::new(PathBuf::from(cargo).with_file_name("rustc"))
        .args([
            "script.rs",
            "--edition=2024",
            "--crate-type=lib",
            "--emit=metadata",
            "--error-format=short",
            "-Awarnings",
        ])
        .args([format!("--extern=tefra={}", newest.display()), format!("-Ldependency={}", dependencies.display())])
        .current_dir(&folder)
        .output();
    let stderr = String::from_utf8(output.unwrap().stderr).unwrap();
    Some(stderr.lines().filter(|line| !line.starts_with("error: aborting")).map(String::from).collect())
}

#[test]
fn each_first_mistake_gets_one_error_at_its_place_with_advice() {
    let mistakes = [
        ("fn a(x: &Tensor) -> Tensor { x.mean(()) }", "write `..` for all axes"),
        ("fn b(x: &Tensor) -> Tensor { x.sum(keepdim(-1)) + x.amax(()) }", "write `..` for all axes"),
        ("fn c(x: &Tensor, scale: f32) -> Tensor { (0.5 * x).exp() + (scale * x).exp() }", "`&x * scale`"),
        ("fn d(x: Tensor, count: usize) -> Tensor { (2 * &x).exp() + count / x }", "put the number on the right"),
        ("#[derive(Module)] struct E { layer: nn::Linear,\n width: usize }", "`#[module(skip)]`"),
        ("#[derive(Module)] enum F { Plain(nn::Linear),\n Bare(Tensor) }", "`nn::Param`"),
        ("struct G; impl Optimizer for G {}", "`optim::UpdateRule`"),
    ];
    let Some(errors) = errors_in(&mistakes.map(|(source, _)| source).join("\n")) else { return };
    assert_eq!(errors.len(), mistakes.len(), "{errors:#?}");
    let mut line = 0;
    for (source, advice) in mistakes {
        line += source.lines().count();
        let is_it = |error: &String| error.starts_with(&format!("script.rs:{line}:")) && error.contains(advice);
        assert!(errors.iter().any(is_it), "expected {advice:?} at line {line} in {errors:#?}");
    }
}
