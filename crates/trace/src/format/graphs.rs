//! Nodes and sites, to and from the format. Each operation's encoding is part of its declaration, [`Op`].

use tefra_graph::{DType, Encoded, Node, NodeId, Op, Phase, Scope, ScopeName, Site, SiteInfo};

use crate::format::{self, Text};

impl From<&Node> for format::Node {
    fn from(node: &Node) -> Self {
        let Encoded { name, attributes } = node.op.encode();
        Self {
            op: Text(name),
            attributes,
            operands: node.inputs.iter().map(|input| input.0).collect(),
            dtype: node.dtype.name().into(),
            shape: node.shape.iter().map(|&size| size as u64).collect(),
        }
    }
}

impl TryFrom<format::Node> for Node {
    type Error = String;

    fn try_from(node: format::Node) -> Result<Self, String> {
        let unknown =
            |what: String| format!("{what} is unknown to Tefra {}; use a newer one", env!("CARGO_PKG_VERSION"));
        let op = Op::decode(&node.op, &node.attributes)
            .ok_or_else(|| unknown(format!("the operation `{}` with attributes {:?}", node.op, node.attributes)))?;
        let dtype = DType::ALL.iter().find(|dtype| dtype.name() == &*node.dtype);
        Ok(Self {
            op,
            inputs: node.operands.into_iter().map(NodeId).collect(),
            dtype: *dtype.ok_or_else(|| unknown(format!("the dtype `{}`", node.dtype)))?,
            shape: node.shape.into_iter().map(|size| size.try_into().unwrap_or(usize::MAX)).collect(),
        })
    }
}

impl From<Site> for format::Site {
    fn from(site: Site) -> Self {
        let SiteInfo { file, line, scope, phase } = site.info();
        Self {
            file: (*file).into(),
            line,
            backward: phase == Phase::Backward,
            labels: scope.labels().iter().map(|label| Text::from(&**label)).collect(),
            module: scope.module_path().map(Text),
        }
    }
}

impl From<&format::Site> for Site {
    fn from(site: &format::Site) -> Self {
        let labels = site.labels.iter().map(|label| ScopeName::Label((**label).into()));
        let module = site.module.iter().map(|path| ScopeName::Path((**path).into()));
        Self::new(SiteInfo {
            file: (*site.file).into(),
            line: site.line,
            scope: labels.chain(module).fold(Scope::ROOT, Scope::child),
            phase: if site.backward { Phase::Backward } else { Phase::Forward },
        })
    }
}

#[cfg(test)]
mod tests {
    use tefra_graph::{
        Attention, AttentionResult, AxisSet, Binary, Conv, ConvPass, CustomKernel, KernelSource, Reduction,
        SlidingWindow, Slot, Start, Window,
    };

    use super::*;

    #[test]
    fn every_attribute_is_stored_as_version_1_has_it_and_survives() {
        let sliding = SlidingWindow { kernel: [1, 2], stride: [3, 4], padding: [5, 6], dilation: [7, 8] };
        let attention = |result, counted| {
            Op::Attention(Attention { result, causal: true, counted, dropout: !counted, masked: false })
        };
        let cases: [(_, _, &[i64]); _] = [
            (Op::Constant(u64::MAX), "constant", &[-1]),
            (Op::Scalar(Slot(3)), "scalar", &[3]),
            (Op::Select, "select", &[]),
            (Op::Concat(2), "concat", &[2]),
            (Op::Permute([2, 0, 1].into_iter().collect()), "permute", &[2, 0, 1]),
            (Op::Slice(Window { axis: 1, start: Start::Fixed(7), step: -2 }), "slice", &[1, 0, 7, -2]),
            (Op::Overwrite(Window { axis: 2, start: Start::Moving(Slot(5)), step: 3 }), "overwrite", &[2, 1, 5, 3]),
            (Op::Unfold { axis: 1, step: 4 }, "unfold", &[1, 4]),
            (Op::Reduce(Reduction::Min, AxisSet(0b101)), "reduce_min", &[5]),
            (Op::Scatter(Reduction::Prod), "scatter_prod", &[]),
            (Op::Argsort { descending: true }, "argsort", &[1]),
            (Op::Scan(Reduction::Max), "scan_max", &[]),
            (Op::LinearScan, "linear_scan", &[]),
            (Op::Argselect(3), "argselect", &[3]),
            (Op::Rfft, "rfft", &[]),
            (Op::Irfft, "irfft", &[]),
            (Op::CtcLattice, "ctc_lattice", &[]),
            (Op::Lu { pivots: true }, "lu", &[1]),
            (Op::SolveTriangular { upper: false, unit: true }, "solve_triangular", &[0, 1]),
            (Op::SparseMatmul, "spmm", &[]),
            (Op::Binary(Binary::Xor), "bitwise_xor", &[]),
            (Op::Int8Matmul, "matmul_int8", &[]),
            (
                Op::Conv(Conv { pass: ConvPass::WeightGrad, sliding, groups: 9 }),
                "conv_weight_grad",
                &[1, 2, 3, 4, 5, 6, 7, 8, 9],
            ),
            (Op::MaxPoolGrad(sliding), "max_pool_grad", &[1, 2, 3, 4, 5, 6, 7, 8]),
            (attention(AttentionResult::KeyGrad, true), "attention_key_grad", &[1, 1, 0, 0]),
            (attention(AttentionResult::Peak, false), "attention_peak", &[1, 0, 1, 0]),
            (Op::Binary(Binary::Max), "max", &[]),
        ];
        for (op, name, attributes) in cases {
            assert_eq!(op.encode(), Encoded { name: name.into(), attributes: attributes.into() });
            assert_eq!(Op::decode(name, attributes), Some(op));
        }
    }

    #[test]
    fn an_unknown_name_and_attributes_that_do_not_fit_are_refused() {
        let cases: [(_, &[i64]); _] =
            [("", &[]), ("maximum", &[]), ("cast2", &[]), ("cast", &[0]), ("argsort", &[2]), ("gather", &[-1])];
        for (name, attributes) in cases {
            assert_eq!(Op::decode(name, attributes), None, "{name} {attributes:?}");
        }
    }

    #[test]
    fn a_custom_kernel_survives_the_format_and_no_prefix_of_it_does() {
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
}
