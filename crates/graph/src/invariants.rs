//! What must hold of every graph. The scheduler assumes all of it, so a graph from a file is checked first.

use std::fmt;

use crate::{
    Binary, DType, Graph, MAX_RANK, Node, NodeId, Op, Sliding, Slot, Start, Unary, Window, broadcast, element_count,
};

/// A node that breaks an invariant.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    /// The first such node.
    pub node: NodeId,
    /// The name of its operation.
    pub op: &'static str,
    /// What should have held.
    pub expected: &'static str,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "node {} ({}) is invalid: expected {}", self.node.0, self.op, self.expected)
    }
}

impl std::error::Error for Violation {}

type Checked = Result<(), &'static str>;

fn require(holds: bool, expected: &'static str) -> Checked {
    if holds { Ok(()) } else { Err(expected) }
}

fn stretches(from: &[usize], to: &[usize]) -> bool {
    broadcast(from, to).is_some_and(|shape| shape[..] == *to)
}

fn same_but(a: &[usize], b: &[usize], axis: usize) -> bool {
    a.len() == b.len() && axis < a.len() && (0..a.len()).all(|other| other == axis || a[other] == b[other])
}

fn accumulates(dtype: DType) -> Checked {
    require(matches!(dtype, DType::F32 | DType::I32 | DType::I64), "f32, i32 or i64")
}

fn indexable(size: usize) -> Checked {
    require(i32::try_from(size).is_ok(), "at most 2^31 - 1 positions")
}

fn slides(sliding: &Sliding, image: &[usize], output: &[usize]) -> Checked {
    require(image.len() == 4 && output.len() == 4 && image[0] == output[0], "two batches of images, equally long")?;
    let fits = |axis: usize| {
        let [kernel, stride, dilation] = [sliding.kernel, sliding.stride, sliding.dilation].map(|v| v[axis] as u128);
        let reach = (output[2 + axis].max(image[2 + axis]) as u128) * stride + kernel * dilation;
        kernel > 0 && stride > 0 && dilation > 0 && reach + u128::from(sliding.padding[axis]) < 1 << 31
    };
    require(fits(0) && fits(1), "a positive kernel, stride and dilation that reach less than 2^31")
}

/// The sums of a matmul or a convolution are `f32`, and are either rounded to the operands' dtype or left so.
fn multiplies(a: &Node, b: &Node, dtype: DType) -> Checked {
    let fits = a.dtype.is_float() && a.dtype == b.dtype && [a.dtype, DType::F32].contains(&dtype);
    require(fits, "floats of one dtype, giving that or f32")
}

fn int8_matmul(node: &Node, a: &Node, b: &Node, scales: &[&Node]) -> Checked {
    let fits = matches!((&a.shape[..], &b.shape[..], &node.shape[..]), ([x @ .., m, k], [y @ .., depth, n], [z @ .., rows, columns])
        if k == depth && m == rows && n == columns && stretches(x, z) && stretches(y, z));
    let bytes = [a, b].iter().all(|x| matches!(x.dtype, DType::I8 | DType::U8));
    require(fits && bytes, "i8 or u8 [.., m, k] and [.., k, n], giving [.., m, n]")?;
    let [s, t] = scales else { return require(scales.is_empty() && node.dtype == DType::I32, "i32, or two scales") };
    let (along, down) = (a.shape.len() - 1, b.shape.len() - 2);
    let fits = same_but(&a.shape, &s.shape, along) && same_but(&b.shape, &t.shape, down);
    require(fits && s.shape[along] == t.shape[down], "scales [.., m, g] and [.., g, n]")?;
    let whole = s.shape[along] > 0 && a.shape[along].is_multiple_of(s.shape[along].saturating_mul(crate::GROUP_UNIT));
    require(whole && [node, s, t].iter().all(|x| x.dtype == DType::F32), "f32 for groups of a multiple of 32")
}

impl Graph {
    /// Checks every node, with the present values of the scalars. Inputs must be numbered in their order.
    pub fn validate(&self) -> Result<(), Violation> {
        let mut inputs = 0;
        for (index, node) in self.nodes().iter().enumerate() {
            let mut check = || {
                require(node.inputs.iter().all(|input| input.index() < index), "operands that come earlier")?;
                require(node.shape.len() <= MAX_RANK, "at most 16 axes")?;
                require(element_count(&node.shape).is_some(), "a size that can be addressed")?;
                if let Op::Input(number) = node.op {
                    require(number == inputs, "inputs numbered in order")?;
                    inputs += 1;
                }
                self.check_node(node)
            };
            check().map_err(|expected| Violation { node: NodeId(index as u32), op: node.op.name(), expected })?;
        }
        Ok(())
    }

    fn slot(&self, slot: Slot) -> Result<u64, &'static str> {
        self.scalars().get(slot.0 as usize).copied().ok_or("a scalar that exists")
    }

    fn check_window(&self, window: &Window, whole: &Node, part: &Node) -> Checked {
        require(same_but(&whole.shape, &part.shape, window.axis), "the same sizes off the window's axis")?;
        let first = match window.start {
            Start::Fixed(first) => first as i128,
            Start::Moving(slot) => self.slot(slot)?.into(),
        };
        let (count, size) = (part.shape[window.axis] as i128, whole.shape[window.axis] as i128);
        let last = first + (count - 1) * window.step as i128;
        require(window.step != 0, "a step other than zero")?;
        require(count == 0 || (first < size && (0..size).contains(&last)), "a window within the axis")
    }

    fn check_node(&self, node: &Node) -> Checked {
        let operands: Vec<&Node> = node.inputs.iter().map(|&input| &self[input]).collect();
        let (dtype, shape) = (node.dtype, &node.shape[..]);
        let kept = |operands: &[&Node]| require(operands.iter().all(|x| x.dtype == dtype), "operands of its own dtype");
        let stretch = || require(operands.iter().all(|x| stretches(&x.shape, shape)), "operands that broadcast to it");
        let alike = |x: &Node| require(x.shape == node.shape, "the shape of its operand");
        let encoded = |bits: u64| {
            let float = f32::from_bits(bits as u32);
            let again =
                if dtype.is_float() { dtype.encode_float(float.into()) } else { dtype.encode_integer(bits as _) };
            require(again == bits || (dtype.is_float() && float.is_nan()), "a number of its dtype")
        };
        let is_u64 = operands.first().is_some_and(|x| x.dtype == DType::U64);
        require(!(is_u64 && node.op.reads_sign(dtype)), "no u64, where the sign matters")?;
        match (&node.op, &operands[..]) {
            (Op::Input(_), []) => Ok(()),
            (Op::Constant(bits), []) => encoded(*bits),
            (Op::Scalar(slot), []) => encoded(self.slot(*slot)?),
            (Op::Iota, []) => {
                require(matches!(dtype, DType::I32 | DType::I64), "i32 or i64").and(indexable(node.count()))
            }
            (Op::Random(slot), []) => {
                self.slot(*slot)?;
                require(matches!(dtype, DType::I32 | DType::F32), "i32 or f32").and(indexable(node.count()))
            }
            (Op::Unary(op), [_]) => {
                let fits = dtype.is_float() || (dtype.is_integer() && matches!(op, Unary::Neg | Unary::Abs));
                require(fits, "a dtype that the function takes").and(kept(&operands)).and(stretch())
            }
            (Op::Binary(op), [_, _]) => {
                let fits = match op {
                    Binary::Pow | Binary::Atan2 => dtype.is_float(),
                    Binary::Max | Binary::Min => true,
                    _ => dtype != DType::Bool,
                };
                require(fits, "a dtype that the function takes").and(kept(&operands)).and(stretch())
            }
            (Op::Compare(_), [a, b]) => {
                require(a.dtype == b.dtype && dtype == DType::Bool, "bools from one dtype").and(stretch())
            }
            (Op::Select, [condition, ..]) if operands.len() == 3 => {
                require(condition.dtype == DType::Bool, "a bool condition").and(kept(&operands[1..])).and(stretch())
            }
            (Op::Cast, [_]) => stretch(),
            (Op::Expand, [_]) => kept(&operands).and(stretch()),
            (Op::Reshape, [x]) => kept(&operands).and(require(x.count() == node.count(), "as many elements")),
            (Op::Permute(order), [x]) => {
                let rank = x.shape.len();
                require(order.len() == rank && (0..rank as u8).all(|axis| order.contains(&axis)), "each axis once")?;
                kept(&operands)
                    .and(require(order.iter().map(|&axis| &x.shape[axis as usize]).eq(shape), "permuted sizes"))
            }
            (Op::Slice(window), [x]) => kept(&operands).and(self.check_window(window, x, node)),
            (Op::Overwrite(window), [base, part]) => {
                kept(&operands).and(alike(base)).and(self.check_window(window, base, part))
            }
            (&Op::Unfold { axis, step }, [x]) => {
                let (&run, outer) = shape.split_last().ok_or("an axis for the runs")?;
                require(same_but(&x.shape, outer, axis) && step > 0 && outer[axis] > 0, "runs along one axis")?;
                let reach = (outer[axis] as u128 - 1) * step as u128 + run as u128;
                kept(&operands).and(require(reach <= x.shape[axis] as u128, "runs within the axis"))
            }
            (Op::Opaque, [x] | [x, _]) => kept(&operands[..1]).and(alike(x)),
            (&Op::Concat(axis), [_, ..]) => {
                require(
                    operands.iter().all(|x| same_but(&x.shape, shape, axis)),
                    "the same sizes off the joined axis",
                )?;
                let total: u128 = operands.iter().map(|x| x.shape[axis] as u128).sum();
                kept(&operands).and(require(total == shape[axis] as u128, "sizes that add up"))
            }
            (Op::Reduce(_, axes), [x]) => {
                require(axes.iter().all(|axis| axis < x.shape.len()), "axes that exist")?;
                let left: usize =
                    (0..x.shape.len()).filter(|&axis| !axes.contains(axis)).map(|axis| x.shape[axis]).product();
                kept(&operands).and(accumulates(dtype)).and(require(left == node.count(), "one element for each kept"))
            }
            (Op::Cumsum, [x]) => {
                kept(&operands).and(accumulates(dtype)).and(alike(x)).and(require(!shape.is_empty(), "an axis"))
            }
            (Op::Argsort { .. }, [x]) => {
                indexable(*shape.last().ok_or("an axis")?)?;
                alike(x).and(require(dtype == DType::I32, "i32"))
            }
            (&Op::CheckIndex(size), [x]) => alike(x)
                .and(indexable(size))
                .and(require(x.dtype.is_integer() && dtype == DType::I32, "i32 from integers")),
            (Op::CheckDivisor, [x]) => alike(x).and(kept(&operands)).and(require(dtype.is_integer(), "integers")),
            (&Op::Gather(axis), [x, index]) => {
                require(x.shape.len() == shape.len() && axis < shape.len(), "an axis of both operands")?;
                let fits = (0..shape.len()).all(|d| d == axis || x.shape[d] == shape[d] || x.shape[d] == 1);
                require(fits && index.dtype.is_integer(), "integer indices that match off the axis")?;
                kept(&operands[..1]).and(alike(index)).and(indexable(x.shape[axis]))
            }
            (Op::Scatter(_), [index, source]) => {
                let fits = matches!((&index.shape[..], &source.shape[..], shape), ([m], [rows, k], [_, width]) if m == rows && k == width);
                require(fits && index.dtype.is_integer(), "integer indices [m] and a source [m, k], giving [n, k]")?;
                kept(&operands[1..]).and(accumulates(dtype)).and(indexable(shape[0])).and(indexable(index.count()))
            }
            (Op::Matmul, [a, b]) => {
                let fits = matches!((&a.shape[..], &b.shape[..], shape), ([x @ .., m, k], [y @ .., depth, n], [z @ .., rows, columns])
                    if k == depth && m == rows && n == columns && stretches(x, z) && stretches(y, z));
                require(fits && dtype.is_float(), "floats [.., m, k] and [.., k, n], giving [.., m, n]")
                    .and(multiplies(a, b, dtype))
            }
            (Op::Int8Matmul, [a, b, scales @ ..]) => int8_matmul(node, a, b, scales),
            (Op::Conv(conv), [a, b]) => {
                let [x, w, y] = conv.pass.roles(&a.shape[..], &b.shape[..], shape);
                slides(&conv.sliding, x, y)?;
                let groups = conv.groups as usize;
                let fits = groups > 0 && x[1].is_multiple_of(groups) && y[1].is_multiple_of(groups);
                let [height, width] = conv.sliding.kernel.map(|size| size as usize);
                require(fits && w == [y[1], x[1] / groups, height, width], "a weight that matches the channels")?;
                multiplies(a, b, dtype)
            }
            (Op::Attention(attention), _) => attention.check(node, &operands),
            (Op::MaxPool(sliding) | Op::MaxPoolGrad(sliding), [x, other]) => {
                let (full, pooled) = if matches!(node.op, Op::MaxPool(_)) { (*other, node) } else { (node, *other) };
                slides(sliding, &x.shape, &pooled.shape)?;
                require(full.shape == x.shape && pooled.shape[1] == x.shape[1], "matching images")?;
                require(x.shape[2] > 0 && x.shape[3] > 0 && dtype.is_float(), "float images with pixels")
                    .and(kept(&operands))
            }
            (Op::Custom(kernel), _) => kernel.check(&operands, node),
            (Op::Commit, [new, old]) => kept(&operands).and(alike(new)).and(alike(old)),
            _ => Err("another number of operands"),
        }
    }
}
