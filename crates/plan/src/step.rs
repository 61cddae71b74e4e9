//! One dispatch: a core that yields a value at each position, a body that goes on from there, and its stores.

use tefra_graph::{Conv, ConvPass, Reduction, Sliding};

use crate::{Access, Attention, Instr, Kind, Store, Tile};

/// Reductions along rows, any number of them, each of which may use those before it: a sum, a softmax, a norm.
///
/// The order of a reduction follows from the row's length, `chunk` and `lanes`, and from nothing else. Within a part,
/// lane `l` starts from the identity and takes in elements `l`, `l + lanes`, ... in turn. Then, for `d = lanes / 2` down
/// to 1, each lane `l < d` takes in lane `l + d`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rows {
    /// A power of two.
    pub lanes: usize,
    /// The length of the parts into which a row is cut, each reduced on its own; the last may be shorter. With more than
    /// one part, the step has one reduction, which it stores per row, and nothing else.
    pub chunk: usize,
    /// Whether neighbours in memory are mostly in neighbouring rows, not in one row. This is advice for speed.
    pub across: bool,
}

/// The sizes of a convolution. All three tensors are dense with channels last: `x` is `[images, h, w, c]`, `w` is
/// `[o, kh, kw, c / groups]` and `y` is `[images, oh, ow, o]`. Each group is one product of the batch:
///
/// | Pass | `a`, `b` | `m` | `n` | `k` |
/// |---|---|---|---|---|
/// | `Forward` | `x`, `w` | `(image, oh, ow)` | `o / groups` | `(kh, kw, c / groups)` |
/// | `InputGrad` | `y`, `w` | `(image, h, w)` | `c / groups` | `(kh, kw, o / groups)` |
/// | `WeightGrad` | `y`, `x` | `o / groups` | `(kh, kw, c / groups)` | `(image, oh, ow)` |
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ConvShape {
    /// The pass and the geometry.
    pub conv: Conv,
    /// The number of images.
    pub images: usize,
    /// `[h, w, c]` of `x`.
    pub input: [usize; 3],
    /// `[oh, ow, o]` of `y`.
    pub output: [usize; 3],
}

impl ConvShape {
    /// `[m, n, k]` of each group's product.
    pub fn product(&self) -> [usize; 3] {
        let groups = self.conv.groups as usize;
        let taps = self.conv.sliding.kernel.iter().map(|&size| size as usize).product::<usize>();
        let ([h, w, c], [oh, ow, o]) = (self.input, self.output);
        match self.conv.pass {
            ConvPass::Forward => [self.images * oh * ow, o / groups, taps * (c / groups)],
            ConvPass::InputGrad => [self.images * h * w, c / groups, taps * (o / groups)],
            ConvPass::WeightGrad => [o / groups, taps * (c / groups), self.images * oh * ow],
        }
    }

    /// For a strided input gradient that can be computed by phases: their number, and the most rows and the greatest
    /// depth of one. A phase is the pixels with one remainder by the stride, which all meet the same few taps.
    pub fn phases(&self) -> Option<[usize; 3]> {
        let Sliding { kernel, stride, dilation, .. } = self.conv.sliding;
        let ([down, along], [h, w, _]) = (stride.map(|size| size as usize), self.input);
        let taps = (kernel[0] as usize).div_ceil(down) * (kernel[1] as usize).div_ceil(along);
        let strided = down * along > 1 && down <= h && along <= w;
        (self.conv.pass == ConvPass::InputGrad && strided && dilation == [1, 1]).then(|| {
            let rows = self.images * h.div_ceil(down) * w.div_ceil(along);
            [down * along, rows, taps * (self.output[2] / self.conv.groups as usize)]
        })
    }
}

/// A batch of matrix products, in `f32` whatever the float dtype of the operands.
///
/// The order of each sum may follow from the sizes, `chunk`, the device and whether its tensor cores are used, but never
/// from the operands' layouts, the tile's sizes, the body or the number of threads. One chain of fused multiply-adds,
/// or of multiplications of one shape of matrices, in ascending `k` meets that.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Gemm {
    /// Axes `[batch, m, k]`, of which the last two are straight lines. In a convolution: one axis, the whole tensor.
    pub a: Access,
    /// Axes `[batch, k, n]`, likewise.
    pub b: Access,
    /// The number of products.
    pub batch: usize,
    /// The depth.
    pub k: usize,
    /// The depth of the parts into which each product is cut; the last may be shorter. The step's first coordinate is
    /// `part * batch + product`. A later step adds the parts up.
    pub chunk: usize,
    /// Set on a GPU.
    pub tile: Option<Tile>,
    /// Set if the operands are those of a convolution.
    pub conv: Option<ConvShape>,
}

/// The operands of max pooling and its gradient: floats, dense with channels last, each with one axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Pool {
    /// `[images, h, w, channels]`: the tensor whose largest elements choose.
    pub x: Access,
    /// Forward, the values to take, shaped like `x` and often equal to it. Backward, the gradient of the output.
    pub values: Access,
    /// The geometry. An output whose taps all miss the image is negative infinity, and passes no gradient.
    pub sliding: Sliding,
    /// `[h, w]`.
    pub input: [usize; 2],
    /// `[oh, ow]`.
    pub output: [usize; 2],
}

/// What a step computes before its body. Each variant gives the step's axes. No core reads what its step writes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum KernelKind {
    /// `[count]`. Nothing: the body is all.
    Map,
    /// `[rows, length]`. Nothing, but the body may reduce.
    Rows(Rows),
    /// `[parts * batch, m, n]`.
    Gemm(Gemm),
    /// `[batch, m, n]`: `I32`, or with scales `F32`.
    Int8Product(crate::Int8Product),
    /// Those of its first result. It has several, and no body but for them: see [`crate::AttentionPass`].
    Attention(Box<Attention>),
    /// `[images * oh * ow, channels]`, as [`tefra_graph::Op::MaxPool`].
    MaxPool(Pool),
    /// `[images * h * w, channels]`. The outputs that chose an input are added in row-major order.
    MaxPoolGrad(Pool),
    /// `[rows, length]`: inclusive sums that start anew every `chunk` elements, in an order that follows from the sizes.
    Scan {
        /// Axes `[rows, length]`.
        source: Access,
        /// The length of a part.
        chunk: usize,
        /// Axes `[rows, parts]`: inclusive sums of the parts' totals. Part `p > 0` adds element `p - 1` to each result.
        carry: Option<Access>,
    },
    /// `[rows, length]`: the `I32` indices, counted from the row's start, that sort each `run` elements of a row, as
    /// [`tefra_graph::Op::Argsort`].
    Sort {
        /// Axes `[rows, length]`, in any dtype.
        keys: Access,
        /// Whether the largest comes first.
        descending: bool,
        /// The length of the sorted runs.
        run: usize,
        /// Axes `[rows, length]`: such indices for runs half as long, which then only need merging. On a GPU it is
        /// absent only for runs of at most [`crate::GpuLimits::sort_run`]; on the CPU, a run is the whole row.
        halves: Option<Access>,
    },
    /// `[count]`, as [`tefra_graph::Op::Custom`]. The body is the core alone, and the code makes the step's one store.
    Custom {
        /// The call.
        kernel: std::sync::Arc<tefra_graph::CustomKernel>,
        /// Each operand that has elements, dense, with one axis.
        inputs: Vec<Option<Access>>,
        /// The dtype and shape of each operand, and then of the result.
        tensors: Vec<(tefra_graph::DType, tefra_graph::Shape)>,
        /// The scalar whose low word is the tag of its faults.
        tag: tefra_graph::Slot,
    },
    /// `[n, k]`, as [`tefra_graph::Op::Scatter`].
    Scatter {
        /// How rows combine, starting from the identity.
        op: Reduction,
        /// Axis `[m]`, `i32`: each source row's destination, or -1 for none.
        index: Access,
        /// Axis `[m]`, `i32`: the stable ascending argsort of `index`.
        order: Access,
        /// Axes `[m, k]`.
        source: Access,
    },
}

impl KernelKind {
    /// The memory that it reads.
    pub fn accesses(&self) -> Vec<&Access> {
        match self {
            Self::Map | Self::Rows(_) => Vec::new(),
            Self::Gemm(product) => vec![&product.a, &product.b],
            Self::Int8Product(product) => product.accesses(),
            Self::Attention(attention) => attention.accesses(),
            Self::MaxPool(pool) | Self::MaxPoolGrad(pool) => vec![&pool.x, &pool.values],
            Self::Scan { source: first, carry: second, .. } | Self::Sort { keys: first, halves: second, .. } => {
                std::iter::once(first).chain(second).collect()
            }
            Self::Custom { inputs, .. } => inputs.iter().flatten().collect(),
            Self::Scatter { index, order, source, .. } => vec![index, order, source],
        }
    }
}

/// One dispatch.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Step {
    /// What comes before the body.
    pub core: KernelKind,
    /// The size of each axis of positions, none of them zero. Accesses in the body and stores have these axes.
    pub axes: Vec<usize>,
    /// The fused expression. Every instruction is needed by some store.
    pub body: Vec<Instr>,
    /// The results: at least one.
    pub stores: Vec<Store>,
    /// Steps of one level are independent, and may overlap. A barrier stands between levels.
    pub level: u32,
}

impl Step {
    /// For each instruction, whether its value can differ along an axis. Those that cannot may be computed once.
    pub fn varies_along(&self, axis: usize) -> Vec<bool> {
        let mut varies = Vec::with_capacity(self.body.len());
        for Instr { kind, .. } in &self.body {
            varies.push(match kind {
                Kind::Core | Kind::ColumnSum(_) => true,
                Kind::Reduce(..) => axis == 0,
                _ => {
                    kind.walks().is_some_and(|walks| !walks[axis].is_constant())
                        || kind.operands().iter().any(|reg| varies[reg.index()])
                }
            });
        }
        varies
    }

    /// The memory that the core and the body read.
    pub fn reads(&self) -> impl Iterator<Item = &Access> {
        self.core.accesses().into_iter().chain(self.body.iter().filter_map(|instr| instr.kind.access()))
    }

    /// The kind of kernel, for reports.
    pub fn kernel_name(&self) -> &'static str {
        match &self.core {
            KernelKind::Map => "map",
            KernelKind::Rows(_) => "rows",
            KernelKind::Gemm(Gemm { conv: Some(shape), .. }) => tefra_graph::Op::Conv(shape.conv).name(),
            KernelKind::Gemm(_) => "matmul",
            KernelKind::Int8Product(_) => "matmul_int8",
            KernelKind::Attention(attention) => attention.name(),
            KernelKind::MaxPool(_) => "max_pool",
            KernelKind::MaxPoolGrad(_) => "max_pool_grad",
            KernelKind::Scan { .. } => "scan",
            KernelKind::Sort { .. } => "sort",
            KernelKind::Custom { .. } => "custom",
            KernelKind::Scatter { .. } => "scatter",
        }
    }
}
