//! Files that ask for more than they should, which are encoded here field by field.

use std::fs;
use std::path::Path;

use tefra::prelude::*;
use tefra_onnx::OnnxModel;
use tefra_tests::{cpu, floats};

use super::assert_refused;

fn varint(value: u64) -> Vec<u8> {
    if value < 128 { vec![value as u8] } else { [vec![value as u8 | 128], varint(value >> 7)].concat() }
}

fn number(tag: u64, value: u64) -> Vec<u8> {
    [varint(tag << 3), varint(value)].concat()
}

fn field(tag: u64, bytes: impl AsRef<[u8]>) -> Vec<u8> {
    [&varint(tag << 3 | 2), &varint(bytes.as_ref().len() as u64), bytes.as_ref()].concat()
}

/// A node's fields.
fn node(op_type: &str, inputs: &[&str], output: &str, rest: &[u8]) -> Vec<u8> {
    [inputs.iter().flat_map(|input| field(1, input)).collect(), field(2, output), field(4, op_type), rest.into()]
        .concat()
}

fn subgraph(name: &str, graph: &[u8]) -> Vec<u8> {
    field(5, [field(1, name), field(6, graph), number(20, 5)].concat())
}

/// The input or output of a graph, of floats.
fn value(tag: u64, name: &str) -> Vec<u8> {
    field(tag, [field(1, name), field(2, field(1, number(1, 1)))].concat())
}

/// A graph of `x` that gives `y`.
fn open(folder: &Path, nodes: &[Vec<u8>], rest: &[u8], functions: &[u8]) -> tefra::Result<OnnxModel> {
    let graph =
        [nodes.iter().flat_map(|node| field(1, node)).collect(), value(11, "x"), value(12, "y"), rest.into()].concat();
    fs::write(
        folder.join("model.onnx"),
        [&number(1, 9), &field(7, graph), &field(8, number(2, 18)), functions].concat(),
    )
    .unwrap();
    OnnxModel::open(folder.join("model.onnx"), &cpu())
}

fn external(name: &str, count: u64, location: &str) -> Vec<u8> {
    let entry = field(13, [field(1, "location"), field(2, location)].concat());
    field(5, [number(1, count), number(2, 1), field(8, name), entry, number(14, 1)].concat())
}

#[test]
fn all_that_is_unsupported_is_listed_at_once() {
    let unknown = field(5, [field(1, "flavour"), number(20, 2)].concat());
    let nodes = [
        node("Unique", &["x"], "a", &[]),
        node("Unique", &["a"], "b", &[]),
        node("Fused", &["b"], "c", &field(7, "com.example")),
        node("Relu", &["c"], "y", &unknown),
    ];
    let parts = ["model.onnx", "Unique (2 times)", "com.example.Fused", "Relu with the attribute flavour"];
    assert_refused(open(tempfile::tempdir().unwrap().path(), &nodes, &[], &[]), &parts);
}

#[test]
fn nodes_run_in_the_order_of_their_needs_and_a_cycle_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let with =
        |input| open(folder.path(), &[node("Neg", &["a"], "y", &[]), node("Relu", &[input], "a", &[])], &[], &[]);
    assert_eq!(floats(&with("x").unwrap().forward(&Tensor::new([2.0, -3.0], &cpu()))), [-2.0, 0.0]);
    assert_refused(with("y"), &["depends on its own result"]);
    assert_refused(with("z"), &["nothing gives the value \"z\""]);
}

#[test]
fn external_data_is_read_only_from_the_models_folder_and_only_as_far_as_it_goes() {
    let outer = tempfile::tempdir().unwrap();
    let (folder, secret) = (outer.path().join("model"), outer.path().join("other"));
    fs::create_dir(&folder).unwrap();
    for path in [&folder.join("weights"), &secret] {
        fs::write(path, [1_f32.to_le_bytes(), 2_f32.to_le_bytes()].as_flattened()).unwrap();
    }
    let with = |tensors: &[u8]| open(&folder, &[node("Add", &["x", "w"], "y", &[])], tensors, &[]);
    assert_eq!(floats(&with(&external("w", 2, "weights")).unwrap().forward(&Tensor::ones(2, &cpu()))), [2.0, 3.0]);
    for location in ["../other", secret.to_str().unwrap(), ""] {
        assert_refused(with(&external("w", 2, location)), &["\"w\"", "outside the model's folder"]);
    }
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink(&secret, folder.join("link")).unwrap();
        assert_refused(with(&external("w", 2, "link")), &["no file in the model's folder"]);
    }
    assert_refused(with(&external("w", 1 << 38, "weights")), &["which has only 8"]);
    assert_refused(
        with(&[external("w", 2, "weights"), external("v", 2, "weights")].concat()),
        &["more than the 8 bytes"],
    );
    assert_refused(with(&field(5, [number(1, 1 << 38), number(2, 1), field(8, "w")].concat())), &["bytes, but has 0"]);
}

#[test]
fn nesting_functions_entries_and_loops_are_bounded() {
    let folder = tempfile::tempdir().unwrap();
    let open = |nodes: &[Vec<u8>], functions: &[u8]| open(folder.path(), nodes, &[], functions);
    let nested =
        (0..40).fold(Vec::new(), |inner, _| node("If", &["x"], "y", &subgraph("then_branch", &field(1, inner))));
    assert_refused(open(&[nested], &[]), &["nests more than 64"]);
    assert_refused(open(&vec![Vec::new(); 2_200_000], &[]), &["the limit is 2097152"]);

    let function = |own: usize, called: usize| {
        let calls = [("x", "a"), ("a", "y")]
            .map(|(input, output)| field(7, node(&format!("F{called}"), &[input], output, &[])));
        field(25, [field(1, format!("F{own}")), field(4, "x"), field(5, "y"), calls.concat()].concat())
    };
    let call = [node("F0", &["x"], "y", &[])];
    assert_refused(open(&call, &function(0, 0)), &["nested more than 32 deep"]);
    assert_refused(
        open(&call, &Vec::from_iter((0..30).flat_map(|own| function(own, own + 1)))),
        &["with its functions inlined"],
    );

    let body = [value(11, "turn"), value(11, "go"), value(11, "state"), value(12, "go"), value(12, "state")].concat();
    let endless = open(&[node("Loop", &["", "", "x"], "y", &subgraph("body", &body))], &[]).unwrap();
    assert_refused(endless.run([("x", &Tensor::ones(2, &cpu()))]), &["(Loop)", "over 1000000 nodes"]);
}
