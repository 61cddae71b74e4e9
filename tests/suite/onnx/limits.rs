//! Files that ask for more than they should.

use std::fs;

use tefra::prelude::*;
use tefra_tests::{cpu, floats};

use super::assert_refused;
use super::encoding::{field, int, list, node, number, open, subgraph, value};

fn external(name: &str, count: u64, location: &str) -> Vec<u8> {
    let entry = field(13, [field(1, "location"), field(2, location)].concat());
    field(5, [number(1, count), number(2, 1), field(8, name), entry, number(14, 1)].concat())
}

#[test]
fn all_that_is_unsupported_is_listed_at_once() {
    let unknown = int("flavour", 0);
    let nodes = [
        node("Multinomial", &["x"], "a", &[]),
        node("Multinomial", &["a"], "b", &[]),
        node("Fused", &["b"], "c", &field(7, "com.example")),
        node("Relu", &["c"], "y", &unknown),
    ];
    let parts = ["model.onnx", "Multinomial (2 times)", "com.example.Fused", "Relu with the attribute flavour"];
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

#[test]
fn a_sequence_is_bounded_and_is_not_taken_for_a_tensor() {
    let folder = tempfile::tempdir().unwrap();
    let run = |last, x: Tensor| {
        let model = open(folder.path(), &[node("SplitToSequence", &["x"], "parts", &[]), last], &[], &[]).unwrap();
        model.run([("x", &x)])
    };
    let ones = |count: usize| Tensor::ones(1, &cpu()).expand(count);
    assert_refused(run(node("Clip", &["x", "parts"], "y", &[]), ones(2)), &["(Clip)", "but got a sequence"]);
    assert_refused(run(node("Identity", &["parts"], "y", &[]), ones(2)), &["but got a sequence"]);
    assert_refused(run(node("SequenceLength", &["x"], "y", &[]), ones(2)), &["expected a sequence"]);
    assert_refused(run(node("SequenceAt", &["parts", "x"], "y", &[]), ones(1)), &["has no position 1"]);
    assert_refused(run(node("SequenceLength", &["parts"], "y", &[]), ones(1 << 30)), &["over 1000000 nodes"]);
}

#[test]
fn the_samples_of_a_region_are_bounded() {
    let folder = tempfile::tempdir().unwrap();
    let nodes = [
        node("Flatten", &["corners"], "regions", &int("axis", 0)),
        node("RoiAlign", &["x", "regions", "image"], "y", &[]),
    ];
    let run = |end: f32, image: f32| {
        let numbers = [list("corners", &[0.0, 0.0, end, end]), list("image", &[image])].concat();
        open(folder.path(), &nodes, &numbers, &[]).unwrap().run([("x", &Tensor::ones([1, 1, 2, 2], &cpu()))])
    };
    assert_eq!(floats(&run(2.0, 0.0).unwrap()["y"]), [1.0]);
    assert_refused(run(1e30, 0.0), &["weigh over 33554432 pixels"]);
    assert_refused(run(2.0, 1.0), &["no image 1 among 1"]);
}
