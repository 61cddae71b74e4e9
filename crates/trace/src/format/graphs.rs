//! Nodes and sites, to and from the format. The names here belong to the format, whatever reports call an operation.

use tefra_graph::{
    Attention, AttentionResult, AxisSet, Binary, Compare, Conv, ConvPass, DType, Node, NodeId, Op, Phase, Reduction,
    Scope, ScopeName, Site, SiteInfo, Sliding, Slot, Start, Unary, Window,
};

use crate::format::{self, Text};

/// A function from an enum to its names, and the inverse.
macro_rules! names {
    ($name:ident, $parse:ident, $type:ident { $($variant:ident = $text:literal),* $(,)? } $(else $other:literal)?) => {
        pub fn $name(value: $type) -> &'static str {
            match value { $($type::$variant => $text,)* $(_ => $other,)? }
        }

        pub fn $parse(name: &str) -> Option<$type> {
            match name { $($text => Some($type::$variant),)* _ => None }
        }
    };
}
pub(super) use names;

names!(unary_name, parse_unary, Unary {
    Neg = "neg", Abs = "abs", Exp = "exp", Expm1 = "expm1", Log = "log", Log1p = "log1p", Sqrt = "sqrt", Sin = "sin",
    Cos = "cos", Tan = "tan", Tanh = "tanh", Erf = "erf", Floor = "floor", Ceil = "ceil", Round = "round",
    Trunc = "trunc", FastExp = "fast_exp", Logistic = "logistic", NormalCdf = "normal_cdf",
});
names!(binary_name, parse_binary, Binary {
    Add = "add", Sub = "sub", Mul = "mul", Div = "div", Rem = "rem", Pow = "pow", Atan2 = "atan2", Max = "max",
    Min = "min",
});
names!(compare_name, parse_compare, Compare { Eq = "eq", Ne = "ne", Lt = "lt", Le = "le" });
names!(reduce_name, parse_reduce, Reduction {
    Sum = "reduce_sum", Prod = "reduce_prod", Max = "reduce_max", Min = "reduce_min",
});
names!(scatter_name, parse_scatter, Reduction {
    Sum = "scatter_sum", Prod = "scatter_prod", Max = "scatter_max", Min = "scatter_min",
});
names!(conv_name, parse_conv, ConvPass {
    Forward = "conv", InputGrad = "conv_input_grad", WeightGrad = "conv_weight_grad",
});
names!(attention_name, parse_attention, AttentionResult {
    Output = "attention", Peak = "attention_peak", Total = "attention_total", QueryGrad = "attention_query_grad",
    KeyGrad = "attention_key_grad", ValueGrad = "attention_value_grad",
});

fn window_attributes(window: &Window) -> Vec<i64> {
    let (moving, start) = match window.start {
        Start::Fixed(start) => (0, start as i64),
        Start::Moving(slot) => (1, slot.0.into()),
    };
    vec![window.axis as i64, moving, start, window.step as i64]
}

fn sliding_attributes(sliding: &Sliding) -> Vec<i64> {
    [sliding.kernel, sliding.stride, sliding.padding, sliding.dilation].into_iter().flatten().map(i64::from).collect()
}

fn write_op(op: &Op) -> (&'static str, Vec<i64>) {
    match op {
        Op::Input(number) => ("input", vec![(*number).into()]),
        Op::Scalar(slot) => ("scalar", vec![slot.0.into()]),
        Op::Constant(bits) => ("constant", vec![*bits as i64]),
        Op::Iota => ("iota", vec![]),
        Op::Random(slot) => ("random", vec![slot.0.into()]),
        Op::Unary(op) => (unary_name(*op), vec![]),
        Op::Binary(op) => (binary_name(*op), vec![]),
        Op::Compare(op) => (compare_name(*op), vec![]),
        Op::Select => ("select", vec![]),
        Op::Cast => ("cast", vec![]),
        Op::Reshape => ("reshape", vec![]),
        Op::Permute(order) => ("permute", order.iter().map(|&axis| axis.into()).collect()),
        Op::Expand => ("expand", vec![]),
        Op::Slice(window) => ("slice", window_attributes(window)),
        Op::Unfold { axis, step } => ("unfold", vec![*axis as i64, *step as i64]),
        Op::Opaque => ("opaque", vec![]),
        Op::Concat(axis) => ("concat", vec![*axis as i64]),
        Op::Overwrite(window) => ("overwrite", window_attributes(window)),
        Op::Reduce(op, axes) => (reduce_name(*op), vec![axes.0.into()]),
        Op::Cumsum => ("cumsum", vec![]),
        Op::Argsort { descending } => ("argsort", vec![(*descending).into()]),
        Op::CheckIndex(size) => ("check_index", vec![*size as i64]),
        Op::CheckDivisor => ("check_divisor", vec![]),
        Op::Gather(axis) => ("gather", vec![*axis as i64]),
        Op::Scatter(op) => (scatter_name(*op), vec![]),
        Op::Matmul => ("matmul", vec![]),
        Op::Int8Matmul => ("matmul_int8", vec![]),
        Op::Conv(conv) => {
            (conv_name(conv.pass), [sliding_attributes(&conv.sliding), vec![conv.groups.into()]].concat())
        }
        &Op::Attention(Attention { result, causal, counted, dropout, masked }) => {
            (attention_name(result), [causal, counted, dropout, masked].map(i64::from).into())
        }
        Op::MaxPool(sliding) => ("max_pool", sliding_attributes(sliding)),
        Op::MaxPoolGrad(sliding) => ("max_pool_grad", sliding_attributes(sliding)),
        Op::Custom(kernel) => ("custom", super::custom::write(kernel)),
        Op::Commit => ("commit", vec![]),
    }
}

fn narrow<T: TryFrom<i64>>(number: i64) -> Option<T> {
    number.try_into().ok()
}

fn read_window(attributes: &[i64]) -> Option<Window> {
    let (axis, start, step) = match *attributes {
        [axis, 0, start, step] => (axis, Start::Fixed(narrow(start)?), step),
        [axis, 1, slot, step] => (axis, Start::Moving(Slot(narrow(slot)?)), step),
        _ => return None,
    };
    Some(Window { axis: narrow(axis)?, start, step: narrow(step)? })
}

fn read_sliding(attributes: &[i64]) -> Option<Sliding> {
    let numbers: Vec<u32> = attributes.iter().map(|&number| narrow(number)).collect::<Option<_>>()?;
    let (&[kernel, stride, padding, dilation], []) = numbers.as_chunks() else { return None };
    Some(Sliding { kernel, stride, padding, dilation })
}

fn read_op(name: &str, attributes: &[i64]) -> Option<Op> {
    Some(match (name, attributes) {
        ("input", &[number]) => Op::Input(narrow(number)?),
        ("scalar", &[slot]) => Op::Scalar(Slot(narrow(slot)?)),
        ("constant", &[bits]) => Op::Constant(bits as u64),
        ("iota", []) => Op::Iota,
        ("random", &[slot]) => Op::Random(Slot(narrow(slot)?)),
        ("select", []) => Op::Select,
        ("cast", []) => Op::Cast,
        ("reshape", []) => Op::Reshape,
        ("permute", order) => Op::Permute(order.iter().map(|&axis| narrow(axis)).collect::<Option<_>>()?),
        ("expand", []) => Op::Expand,
        ("slice", window) => Op::Slice(read_window(window)?),
        ("unfold", &[axis, step]) => Op::Unfold { axis: narrow(axis)?, step: narrow(step)? },
        ("opaque", []) => Op::Opaque,
        ("concat", &[axis]) => Op::Concat(narrow(axis)?),
        ("overwrite", window) => Op::Overwrite(read_window(window)?),
        ("cumsum", []) => Op::Cumsum,
        ("argsort", &[descending @ (0 | 1)]) => Op::Argsort { descending: descending == 1 },
        ("check_index", &[size]) => Op::CheckIndex(narrow(size)?),
        ("check_divisor", []) => Op::CheckDivisor,
        ("gather", &[axis]) => Op::Gather(narrow(axis)?),
        ("matmul", []) => Op::Matmul,
        ("matmul_int8", []) => Op::Int8Matmul,
        ("max_pool", sliding) => Op::MaxPool(read_sliding(sliding)?),
        ("max_pool_grad", sliding) => Op::MaxPoolGrad(read_sliding(sliding)?),
        ("custom", kernel) => Op::Custom(super::custom::read(kernel)?.into()),
        ("commit", []) => Op::Commit,
        (_, &[causal @ (0 | 1), counted @ (0 | 1), dropout @ (0 | 1), masked @ (0 | 1)]) => {
            let [causal, counted, dropout, masked] = [causal, counted, dropout, masked].map(|flag| flag == 1);
            Op::Attention(Attention { result: parse_attention(name)?, causal, counted, dropout, masked })
        }
        (_, []) => (parse_unary(name).map(Op::Unary))
            .or(parse_binary(name).map(Op::Binary))
            .or(parse_compare(name).map(Op::Compare))
            .or(parse_scatter(name).map(Op::Scatter))?,
        (_, &[axes]) => Op::Reduce(parse_reduce(name)?, AxisSet(narrow(axes)?)),
        (_, [sliding @ .., groups]) => {
            Op::Conv(Conv { pass: parse_conv(name)?, sliding: read_sliding(sliding)?, groups: narrow(*groups)? })
        }
    })
}

impl From<&Node> for format::Node {
    fn from(node: &Node) -> Self {
        let (op, attributes) = write_op(&node.op);
        Self {
            op: op.into(),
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
        let op = read_op(&node.op, &node.attributes)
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
    use super::*;

    #[test]
    fn every_attribute_survives_the_format() {
        let sliding = Sliding { kernel: [1, 2], stride: [3, 4], padding: [5, 6], dilation: [7, 8] };
        let ops = [
            Op::Constant(u64::MAX),
            Op::Permute([2, 0, 1].into_iter().collect()),
            Op::Slice(Window { axis: 1, start: Start::Fixed(7), step: -2 }),
            Op::Overwrite(Window { axis: 2, start: Start::Moving(Slot(5)), step: 3 }),
            Op::Unfold { axis: 1, step: 4 },
            Op::Reduce(Reduction::Min, AxisSet(0b101)),
            Op::Scatter(Reduction::Prod),
            Op::Argsort { descending: true },
            Op::Conv(Conv { pass: ConvPass::WeightGrad, sliding, groups: 9 }),
            Op::MaxPoolGrad(sliding),
            Op::Attention(Attention {
                result: AttentionResult::KeyGrad,
                causal: true,
                counted: true,
                dropout: false,
                masked: false,
            }),
            Op::Attention(Attention {
                result: AttentionResult::Peak,
                causal: true,
                counted: false,
                dropout: true,
                masked: false,
            }),
            Op::Binary(Binary::Max),
        ];
        for op in ops {
            let (name, attributes) = write_op(&op);
            assert_eq!(read_op(name, &attributes), Some(op));
        }
    }
}
