//! A custom kernel as a node's attributes.
#![cfg(test)]

use tefra_graph::{CustomKernel, KernelSource, Op};

#[test]
fn a_kernel_survives_the_format_and_no_prefix_of_it_does() {
    let kernel = CustomKernel {
        name: "ö".into(),
        source: KernelSource { text: "{}".into(), file: "a".into(), line: 7 },
        inputs: vec!["x".into(), "y".into()],
        constants: vec![("T".into(), -3)],
        invocations: 64,
        workgroups: 9,
        flops: u64::MAX,
    };
    let op = Op::Custom(kernel.into());
    let attributes = op.encode().attributes;
    assert_eq!(attributes, [64, 9, -1, 7, 2, 1, -3, 2, 0xc3, 0xb6, 1, 97, 2, 123, 125, 1, 120, 1, 121, 1, 84]);
    assert_eq!(Op::decode("custom", &attributes), Some(op));
    assert!((0..attributes.len()).all(|length| Op::decode("custom", &attributes[..length]).is_none()));
    assert_eq!(Op::decode("custom", &[1, 1, 0, 1, 0, i64::MAX]), None);
}
