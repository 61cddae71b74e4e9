//! Models that are encoded here, field by field.

use std::fs;
use std::path::Path;

use tefra_onnx::OnnxModel;
use tefra_tests::cpu;

fn varint(value: u64) -> Vec<u8> {
    if value < 128 { vec![value as u8] } else { [vec![value as u8 | 128], varint(value >> 7)].concat() }
}

pub fn number(tag: u64, value: u64) -> Vec<u8> {
    [varint(tag << 3), varint(value)].concat()
}

pub fn field(tag: u64, bytes: impl AsRef<[u8]>) -> Vec<u8> {
    [&varint(tag << 3 | 2), &varint(bytes.as_ref().len() as u64), bytes.as_ref()].concat()
}

/// A node's fields.
pub fn node(op_type: &str, inputs: &[&str], output: &str, rest: &[u8]) -> Vec<u8> {
    [inputs.iter().flat_map(|input| field(1, input)).collect(), field(2, output), field(4, op_type), rest.into()]
        .concat()
}

pub fn subgraph(name: &str, graph: &[u8]) -> Vec<u8> {
    field(5, [field(1, name), field(6, graph), number(20, 5)].concat())
}

/// The input or output of a graph, of floats.
pub fn value(tag: u64, name: &str) -> Vec<u8> {
    field(tag, [field(1, name), field(2, field(1, number(1, 1)))].concat())
}

/// A graph of `x` that gives `y`.
pub fn open(folder: &Path, nodes: &[Vec<u8>], rest: &[u8], functions: &[u8]) -> tefra::Result<OnnxModel> {
    let graph =
        [nodes.iter().flat_map(|node| field(1, node)).collect(), value(11, "x"), value(12, "y"), rest.into()].concat();
    fs::write(
        folder.join("model.onnx"),
        [&number(1, 9), &field(7, graph), &field(8, number(2, 18)), functions].concat(),
    )
    .unwrap();
    OnnxModel::open(folder.join("model.onnx"), &cpu())
}

/// An initializer of floats, with one axis.
pub fn list(name: &str, numbers: &[f32]) -> Vec<u8> {
    let bytes = Vec::from_iter(numbers.iter().flat_map(|number| number.to_le_bytes()));
    field(5, [number(1, numbers.len() as u64), number(2, 1), field(8, name), field(9, bytes)].concat())
}

/// An attribute that is an integer.
pub fn int(name: &str, value: u64) -> Vec<u8> {
    field(5, [field(1, name), number(3, value), number(20, 2)].concat())
}
