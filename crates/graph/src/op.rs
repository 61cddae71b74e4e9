//! The primitive operations. One row declares a primitive's variant, its name, its encoding in traces, its arity and
//! its invariants. A node's shape and dtype are part of its meaning: `Reshape` and `Cast` have no fields.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::encoding::{Decoder, Encoded, Field};
use crate::invariants::{Checked, NodeCheck, indexable, require, same_but};
use crate::{
    Attention, AxisSet, Binary, Compare, Conv, CustomKernel, DType, Recurrence, Reduction, SlidingWindow, Slot, Unary,
    Window,
};

/// Each row is `Variant(fields) = "name in traces" as name_in_reports, [operands] => invariants;`. Without `as`, one
/// name is both. Fields are stored in their order; one that names a function or a pass completes the stored name.
macro_rules! primitives {
    (|$node:ident| $(
        $(#[$doc:meta])*
        $variant:ident $(($($field:ident: $type:ty),+))? $({ $($named:ident: $named_type:ty),+ })?
            = $stored:literal $(as $name:expr)?, $operands:pat => $invariants:expr;
    )+) => {
        /// A primitive operation. Operands of `Unary` to `Cast` are broadcast to the node's shape.
        #[derive(Clone, Debug, PartialEq, Eq, Hash)]
        #[allow(missing_docs)]
        pub enum Op {
            $($(#[$doc])* $variant $(($($type),+))? $({ $($named: $named_type),+ })?,)+
        }

        #[allow(unused_variables, irrefutable_let_patterns)]
        impl Op {
            /// A short name for reports.
            pub fn name(&self) -> &'static str {
                match self { $(Self::$variant $(($($field),+))? $({ $($named),+ })? => [$($name,)? $stored][0],)+ }
            }

            /// The operation as a trace stores it.
            pub fn encode(&self) -> Encoded {
                let mut to = Encoded { name: String::new(), attributes: Vec::new() };
                match self {$(
                    Self::$variant $(($($field),+))? $({ $($named),+ })? => {
                        to.name += $stored;
                        $($($field.encode(&mut to);)+)? $($($named.encode(&mut to);)+)?
                    }
                )+}
                to
            }

            /// The inverse of [`Self::encode`]; `None` for an unknown name, or attributes that do not fit it.
            pub fn decode(name: &str, attributes: &[i64]) -> Option<Self> {
                let readers: &[(&str, fn(&mut Decoder<'_>) -> Option<Self>)] = &[$(($stored, |from| {
                    Some(Self::$variant $(($(from.field::<$type>()?),+))? $({ $($named: from.field()?),+ })?)
                })),+];
                readers.iter().find_map(|(prefix, read)| {
                    let mut from = Decoder { name: name.strip_prefix(prefix)?, attributes };
                    read(&mut from).filter(|_| from.name.is_empty() && from.attributes.is_empty())
                })
            }

            pub(crate) fn check(&self, $node: &NodeCheck<'_>) -> Checked {
                match self {$(
                    Self::$variant $(($($field),+))? $({ $($named),+ })? => {
                        let $operands = $node.operands else { return Err("another number of operands") };
                        $invariants
                    }
                )+}
            }
        }
    };
}

primitives! { |node|
    /// The graph's input with this number.
    Input(number: u32) = "input", [] => Ok(());
    /// Filled with a run-time scalar.
    Scalar(slot: Slot) = "scalar" as "fill", [] => node.holds(node.scalar(*slot)?);
    /// Filled with a number that is part of the structure, encoded as a scalar is.
    Constant(bits: u64) = "constant" as "fill", [] => node.holds(*bits);
    /// Each element's row-major position.
    Iota = "iota", [] =>
        require(matches!(node.dtype, DType::I32 | DType::I64), "i32 or i64").and(indexable(node.count()));
    /// [`crate::random::bits`] of each position under the key in the slot: as they are in `i32`, uniform in `f32`.
    Random(key: Slot) = "random", [] => {
        node.scalar(*key)?;
        require(matches!(node.dtype, DType::I32 | DType::F32), "i32 or f32").and(indexable(node.count()))
    };

    /// `(x)`.
    Unary(op: Unary) = "" as op.name(), [_] => node.applies_function(op.supports(node.dtype));
    /// `(a, b)`.
    Binary(op: Binary) = "" as op.name(), [_, _] => node.applies_function(op.supports(node.dtype));
    /// `(a, b)`, giving bools.
    Compare(op: Compare) = "" as op.name(), [a, b] =>
        require(a.dtype == b.dtype && node.dtype == DType::Bool, "bools from one dtype").and(node.broadcasts());
    /// `(condition, if_true, if_false)`.
    Select = "select" as "where", [condition, a, b] =>
        require(condition.dtype == DType::Bool, "a bool condition").and(node.dtype_of(&[a, b])).and(node.broadcasts());
    /// `(x)`. To a float: nearest, ties to even. Float to integer: toward zero, NaN to 0, saturating as `i64` for
    /// `i64`, `u32` and `u64` and as `i32` for the rest. To a narrower integer: wraps. To bool: `x != 0`.
    Cast = "cast", [_] => node.broadcasts();

    /// `(x)`, with the same elements in row-major order.
    Reshape = "reshape", [x] => node.keeps_dtype().and(require(x.count() == node.count(), "as many elements"));
    /// `(x)`. Axis `i` of the result is axis `order[i]` of `x`.
    Permute(order: SmallVec<[u8; 16]>) = "permute", [x] => {
        let rank = x.shape.len();
        require(order.len() == rank && (0..rank as u8).all(|axis| order.contains(&axis)), "each axis once")?;
        let sizes = order.iter().map(|&axis| &x.shape[axis as usize]);
        node.keeps_dtype().and(require(sizes.eq(&node.shape), "permuted sizes"))
    };
    /// `(x)`, broadcast.
    Expand = "expand", [_] => node.keeps_dtype().and(node.broadcasts());
    /// `(x)`, as many indices of the window as the node's shape says.
    Slice(window: Window) = "slice", [x] => node.keeps_dtype().and(node.window(window, x, node));
    /// `(x)`. Windows of `axis` that begin `step` apart; the position within a window is a new last axis.
    Unfold { axis: usize, step: usize } = "unfold", [x] => {
        let (&size, outer) = node.shape.split_last().ok_or("an axis for the windows")?;
        require(same_but(&x.shape, outer, *axis) && *step > 0 && outer[*axis] > 0, "windows along one axis")?;
        let end = (outer[*axis] as u128 - 1) * *step as u128 + size as u128;
        node.keeps_dtype().and(require(end <= x.shape[*axis] as u128, "windows within the axis"))
    };
    /// `(x)` or `(x, after)`: `x`, but never taken for a common subexpression, and computed no sooner than `after`.
    /// It keeps a deliberate recomputation from being undone.
    Opaque = "opaque", ([x] | [x, _]) => node.dtype_of(&[x]).and(node.shape_of(x));
    /// `(inputs...)`, joined along this axis.
    Concat(axis: usize) = "concat" as "cat", inputs @ [_, ..] => {
        require(inputs.iter().all(|x| same_but(&x.shape, &node.shape, *axis)), "the same sizes off the joined axis")?;
        let total: u128 = inputs.iter().map(|x| x.shape[*axis] as u128).sum();
        node.keeps_dtype().and(require(total == node.shape[*axis] as u128, "sizes that add up"))
    };
    /// `(base, update)`: `base`, with `update` in the window.
    Overwrite(window: Window) = "overwrite", [base, update] =>
        node.keeps_dtype().and(node.shape_of(base)).and(node.window(window, base, update));

    /// `(x)` in `f32`, `i32` or `i64`. The node's shape is any with one element for each that is kept.
    Reduce(op: Reduction, axes: AxisSet) = "reduce_" as op.name(), [x] => {
        require(axes.iter().all(|axis| axis < x.shape.len()), "axes that exist")?;
        let kept: usize = (0..x.shape.len()).filter(|&axis| !axes.contains(axis)).map(|axis| x.shape[axis]).product();
        node.keeps_dtype().and(node.accumulates()).and(require(kept == node.count(), "one element for each kept"))
    };
    /// `(x)` in `f32`, `i32` or `i64`: inclusive sums along the last axis.
    Cumsum = "cumsum", [x] =>
        node.keeps_dtype().and(node.accumulates()).and(node.shape_of(x)).and(require(!x.shape.is_empty(), "an axis"));
    /// `(x)`: as `Cumsum`, for any reduction.
    Scan(op: Reduction) = "scan_" as ["scan", "cumprod", "cummax", "cummin"][*op as usize], [x] =>
        node.keeps_dtype().and(node.accumulates()).and(node.shape_of(x)).and(require(!x.shape.is_empty(), "an axis"));
    /// `(a, b)` in `f32`: `y[i] = a[i] * y[i - 1] + b[i]` along the last axis, from zero.
    LinearScan = "linear_scan", [a, b] =>
        node.all_f32().and(node.shape_of(a)).and(node.shape_of(b)).and(require(!a.shape.is_empty(), "an axis"));
    /// `(x)`: the indices of an ascending `Argsort` at this one position, as a last axis of size 1.
    Argselect(position: usize) = "argselect", [x] => {
        let (&length, outer) = x.shape.split_last().ok_or("an axis")?;
        require(*position < length && node.shape.split_last() == Some((&1, outer)), "one position of each row")?;
        indexable(length).and(require(node.dtype == DType::I32, "i32"))
    };
    // ANCHOR: argsort
    /// `(x)`: the `i32` indices that sort the last axis. The sort is stable, and NaN is larger than every number.
    Argsort { descending: bool } = "argsort", [x] => {
        indexable(*node.shape.last().ok_or("an axis")?)?;
        node.shape_of(x).and(require(node.dtype == DType::I32, "i32"))
    };
    // ANCHOR_END: argsort
    /// `(index)`: the same integers as `i32`. One outside `0..size` is a fault.
    CheckIndex(size: usize) = "check_index", [x] => {
        node.shape_of(x).and(indexable(*size))?;
        require(x.dtype.is_integer() && node.dtype == DType::I32, "i32 from integers")
    };
    /// `(divisor)`: the same integers. A zero is a fault.
    CheckDivisor = "check_divisor", [x] =>
        node.shape_of(x).and(node.keeps_dtype()).and(require(node.dtype.is_integer(), "integers"));
    /// `(x, index)`: `x` at each position of `index`, with the index in place of the position along this axis. Along
    /// the other axes `x` has the size of `index`, or 1. An index out of range is a fault.
    Gather(axis: usize) = "gather", [x, index] => {
        require(x.shape.len() == node.shape.len() && *axis < x.shape.len(), "an axis of both operands")?;
        let fits = (0..x.shape.len()).all(|d| d == *axis || x.shape[d] == node.shape[d] || x.shape[d] == 1);
        require(fits && index.dtype.is_integer(), "integer indices that match off the axis")?;
        node.dtype_of(&[x]).and(node.shape_of(index)).and(indexable(x.shape[*axis]))
    };
    /// `(index [m], source [m, k])` giving `[n, k]` in `f32`, `i32` or `i64`: row `i` combines, in a fixed order, the
    /// rows of `source` whose index is `i`. With none, it is the identity. An index out of range is a fault.
    Scatter(op: Reduction) = "scatter_" as ["scatter", "scatter_prod", "scatter_amax", "scatter_amin"][*op as usize], [index, source] => {
        let shapes = (&index.shape[..], &source.shape[..], &node.shape[..]);
        let fits = matches!(shapes, ([m], [rows, k], [_, width]) if m == rows && k == width);
        require(fits && index.dtype.is_integer(), "integer indices [m] and a source [m, k], giving [n, k]")?;
        node.dtype_of(&[source]).and(node.accumulates()).and(indexable(node.shape[0])).and(indexable(index.count()))
    };

    /// `(a [.., m, k], b [.., k, n])` in one float dtype, accumulated in `f32`. The batch axes are broadcast.
    Matmul = "matmul", [a, b] => {
        let fits = node.has_matmul_shapes(a, b) && node.dtype.is_float();
        require(fits, "floats [.., m, k] and [.., k, n], giving [.., m, n]").and(node.gemm_dtypes(a, b))
    };
    /// `(a [.., m, k], b [.., k, n])`, each `i8` or `u8`, giving `i32`, which wraps. The batch axes are broadcast.
    ///
    /// Or `(a, b, s [.., m, g], t [.., g, n])` with scales in `f32`, giving `f32`: `k` is cut into `g` equal groups,
    /// and for each in turn `f32(its sum) * (s * t)` is added to a sum that starts at zero. Each operation rounds.
    Int8Matmul = "matmul_int8", [a, b, scales @ ..] => node.int8_matmul(a, b, scales);
    /// The two operands of its pass, in one float dtype, accumulated in `f32`.
    Conv(conv: Conv) = "" as conv.pass.name(), [a, b] => node.convolution(conv, a, b);
    /// See [`crate::AttentionOperands`].
    Attention(op: Attention) = "" as op.result.name(), operands => op.check(node, operands);
    /// `(weight [gates * hidden, hidden], valid [time, batch], the input's terms [time, batch, gates * hidden], the bias
    /// of the hidden state's terms, the first state [batch, states, hidden])`.
    Recurrence(op: Recurrence) = "" as op.cell.name(), &[weight, valid, terms, bias, initial] =>
        op.check_forward(node, [weight, valid], [terms, bias, initial]);
    /// `(weight, valid, trajectory, the gradient of its states)`.
    RecurrenceGrad(op: Recurrence) = "grad_" as op.cell.gradient_name(), &[weight, valid, trajectory, gradient] =>
        op.check_gradient(node, [weight, valid], [trajectory, gradient]);
    /// `(x [n, c, h, w], values)`: for each output, the element of `values` where `x` is largest under the kernel. Of
    /// equals the first is taken, and of NaNs the last. With `values = x`, this is max pooling.
    MaxPool(sliding: SlidingWindow) = "max_pool", [x, values] => node.pooling(sliding, x, values, node);
    /// `(x, gradient)`: the transpose of `MaxPool`, as a linear map of its `values`.
    MaxPoolGrad(sliding: SlidingWindow) = "max_pool_grad", [x, gradient] => node.pooling(sliding, x, node, gradient);
    /// `(x [rows, n])` in `f32`, giving `[rows, n / 2 + 1, 2]`: the first half of each row's discrete Fourier
    /// transform, as real and imaginary parts.
    Rfft = "rfft", [x] => node.real_fft(x, node);
    /// `(x [rows, n / 2 + 1, 2])`, giving `[rows, n]`: `n` times the inverse of `Rfft`. The imaginary parts of the
    /// zero and Nyquist frequencies are ignored.
    Irfft = "irfft", [x] => node.real_fft(node, x);
    /// `(emissions [time, batch, states], skips [batch, states], initial [batch, states])` in `f32`, all logarithms.
    /// The first time is `initial`. At each later one, a state sums what left it and the two before it, the farthest
    /// times its `skips`. What leaves a state is its result times its emission.
    CtcLattice = "ctc_lattice", [emissions, skips, initial] => {
        let fits = node.shape.len() == 3 && skips.shape[..] == node.shape[1..] && initial.shape == skips.shape;
        node.all_f32().and(node.shape_of(emissions)).and(require(fits, "[time, batch, states], and two [batch, states]"))
    };
    /// `(a [batch, m, n])` in `f32` with `n <= m`, giving `[batch, m, n + 2]`: `L` below the diagonal and `U` from it
    /// on; then the row of `a` that each row came from; then -1 if its step swapped two rows, and otherwise 1.
    Lu { pivots: bool } = "lu", [a] => {
        let fits = matches!(a.shape[..], [batch, m, n] if n <= m && m <= 1 << 24 && node.shape[..] == [batch, m, n + 2]);
        node.all_f32().and(require(fits && a.count() > 0, "[batch, m, n] with elements, giving [batch, m, n + 2]"))
    };
    /// `(a [batch, n, n], b [batch, n, k])` in `f32`: the `x` of `a @ x = b`. It reads only a triangle of `a`, and with
    /// `unit` takes its diagonal for ones.
    SolveTriangular { upper: bool, unit: bool } = "solve_triangular", [a, b] => {
        let fits = matches!(b.shape[..], [batch, n, _] if a.shape[..] == [batch, n, n]);
        node.all_f32().and(node.shape_of(b)).and(require(fits, "[batch, n, n] and [batch, n, k]"))
    };
    /// `(dense [n, k], index [taps, rows], factors [taps, rows])`, giving `[rows, k]` in `f32`: each row adds up the
    /// rows of `dense` that its `i32` indices name, times their factors. An index out of range is left out.
    ///
    /// Or `(dense, index [m], factors [m], offsets [rows + 1])`, where row `i` has the entries from `offsets[i]` to
    /// `offsets[i + 1]`, each held to `0..=m`.
    SparseMatmul = "spmm", [dense, index, factors, offsets @ ..] => node.sparse_matmul([dense, index, factors], offsets);
    /// `(inputs...)`: the result of a user's GLSL. An index out of range is a fault.
    Custom(kernel: Arc<CustomKernel>) = "custom", inputs => kernel.check(inputs, node);
    /// `(new, old)`: `new`, unless a fault is waiting to be reported or the flush fails. State changes through this.
    Commit = "commit", [new, old] => node.keeps_dtype().and(node.shape_of(new)).and(node.shape_of(old));
}

impl Op {
    /// Whether the operation only rearranges its operand.
    pub fn is_view(&self) -> bool {
        matches!(self, Self::Reshape | Self::Permute(_) | Self::Expand | Self::Slice(_) | Self::Unfold { .. })
    }

    /// Whether, with a result of this dtype, it would take a first operand of `u64` for one of `i64` to any effect.
    pub fn reads_sign(&self, result: DType) -> bool {
        match self {
            Self::Cast => result.is_float(),
            Self::Binary(op) => {
                !matches!(op, Binary::Add | Binary::Sub | Binary::Mul | Binary::And | Binary::Or | Binary::Xor)
            }
            _ => matches!(
                self,
                Self::Unary(Unary::Abs)
                    | Self::Compare(Compare::Lt | Compare::Le)
                    | Self::Argsort { .. }
                    | Self::Argselect(_)
            ),
        }
    }

    /// Whether the operation can raise a fault on the device.
    pub fn can_fault(&self) -> bool {
        matches!(self, Self::CheckIndex(_) | Self::CheckDivisor | Self::Gather(_) | Self::Scatter(_) | Self::Custom(_))
    }

    /// Whether each result is a sum of many terms, whose order two devices need not share.
    pub fn is_sum(&self) -> bool {
        use Reduction::Sum;
        matches!(self, Self::Matmul | Self::Conv(_) | Self::Cumsum | Self::Reduce(Sum, _) | Self::Scatter(Sum))
            || matches!(self, Self::Scan(Sum) | Self::LinearScan | Self::SparseMatmul)
    }
}
