//! PyTorch's own cases, and the runner that judges them.

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tefra_tests::conformance::{is_internal, run};
use tefra_tests::{alone, device, shared_data};

fn assert_all_pass_and_no_decision_blames_a_line_of_tefra(cases: &str) {
    let Some(folder) = shared_data(cases) else { return };
    alone(&[], || {
        device().decisions().set_capacity(usize::MAX);
        let outcome = run(&folder, device()).unwrap();
        assert!(outcome.failures.is_empty(), "{}", outcome.failures.join("\n"));
        let sources: Vec<_> = device().decisions().decisions().iter().filter_map(|decision| decision.source).collect();
        assert!(outcome.passed > 0 && sources.len() >= outcome.passed);
        let internal = sources.iter().filter(|site| is_internal(&site.info().file)).map(ToString::to_string);
        assert_eq!(internal.collect::<std::collections::BTreeSet<_>>(), [].into());
    });
}

#[test]
fn the_first_set_of_pytorch_cases_passes() {
    assert_all_pass_and_no_decision_blames_a_line_of_tefra("conformance");
}

#[test]
fn the_second_set_of_pytorch_cases_passes() {
    assert_all_pass_and_no_decision_blames_a_line_of_tefra("conformance-2");
}

#[test]
fn attention_is_exact_where_one_key_has_nearly_all_the_weight() {
    let Some(folder) = shared_data("faults/attention") else { return };
    let outcome = run(&folder, device()).unwrap();
    assert_eq!((outcome.passed, outcome.failures), (1, vec![]));
}

#[test]
fn the_runner_fails_whatever_is_wrong_or_unknown() {
    let x = json!({"tensor": "x", "strided": true});
    let square = |changes: Value| {
        let mut case = json!({
            "op": "square", "args": {"input": x}, "outputs": ["squares"], "grad_outputs": ["x"], "grads": {"input": "doubled"}
        });
        case.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        case
    };
    let cases = json!([
        square(json!({"id": "right"})),
        {"id": "rejected", "op": "unsqueeze", "args": {"input": x, "dim": 2}, "error": true},
        square(json!({"id": "1 value", "outputs": ["x"]})),
        square(json!({"id": "2 gradient", "grads": {"input": "squares"}})),
        square(json!({"id": "3 accepted", "error": true})),
        square(json!({"id": "4 operator", "op": "cube", "error": true})),
        square(json!({"id": "5 argument", "args": {"input": x, "out": null}})),
        {"id": "6 panic", "op": "unsqueeze", "args": {"input": x, "dim": 2}, "outputs": ["x"]},
    ]);
    let vectors = [("x", [2.0_f32, -3.0]), ("squares", [4.0, 9.0]), ("doubled", [8.0, 18.0])];
    let bytes = vectors.map(|(name, values)| (name, values.map(f32::to_le_bytes).concat()));
    let views = bytes.iter().map(|(name, bytes)| (*name, TensorView::new(Dtype::F32, vec![2], bytes).unwrap()));
    let folder = tempfile::tempdir().unwrap();
    assert!(run(folder.path(), device()).is_err());
    std::fs::write(folder.path().join("some.json"), cases.to_string()).unwrap();
    std::fs::write(folder.path().join("some.safetensors"), safetensors::serialize(views, None).unwrap()).unwrap();

    let outcome = run(folder.path(), device()).unwrap();
    let reasons =
        ["output 0", "gradient of input", "not rejected", "cube is unknown", "no argument out", "out of range"];
    assert_eq!((outcome.passed, outcome.failures.len()), (2, reasons.len()), "{outcome:?}");
    for (failure, reason) in outcome.failures.iter().zip(reasons) {
        assert!(failure.contains(reason), "{failure}");
    }
}
