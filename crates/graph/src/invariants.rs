//! The checks from which each primitive's invariants are built.

use crate::{Conv, DType, Node, SlidingWindow, Slot, Start, Window, broadcasts_to};

/// The size of a quantization group in [`crate::Op::Int8Matmul`] is a multiple of this.
pub const GROUP_UNIT: usize = 32;

/// The longest signal of [`crate::Op::Rfft`], so that its phases fit 32 bits.
pub const MAX_FFT: usize = 1 << 28;

/// On failure, what should have held.
pub(crate) type Checked = Result<(), &'static str>;

pub(crate) fn require(holds: bool, expected: &'static str) -> Checked {
    if holds { Ok(()) } else { Err(expected) }
}

pub(crate) fn same_but(a: &[usize], b: &[usize], axis: usize) -> bool {
    a.len() == b.len() && axis < a.len() && (0..a.len()).all(|other| other == axis || a[other] == b[other])
}

pub(crate) fn indexable(size: usize) -> Checked {
    require(i32::try_from(size).is_ok(), "at most 2^31 - 1 positions")
}

fn slides(sliding: &SlidingWindow, image: &[usize], output: &[usize]) -> Checked {
    require(image.len() == 4 && output.len() == 4 && image[0] == output[0], "two batches of images, equally long")?;
    let fits = |axis: usize| {
        let [kernel, stride, dilation] = [sliding.kernel, sliding.stride, sliding.dilation].map(|v| v[axis] as u128);
        let reach = (output[2 + axis].max(image[2 + axis]) as u128) * stride + kernel * dilation;
        kernel > 0 && stride > 0 && dilation > 0 && reach + u128::from(sliding.padding[axis]) < 1 << 31
    };
    require(fits(0) && fits(1), "a positive kernel, stride and dilation that reach less than 2^31")
}

/// A node that is being checked, with its operands and the graph's scalars.
pub(crate) struct NodeCheck<'a> {
    pub node: &'a Node,
    pub operands: &'a [&'a Node],
    pub scalars: &'a [u64],
}

impl std::ops::Deref for NodeCheck<'_> {
    type Target = Node;

    fn deref(&self) -> &Node {
        self.node
    }
}

impl NodeCheck<'_> {
    pub fn scalar(&self, slot: Slot) -> Result<u64, &'static str> {
        self.scalars.get(slot.0 as usize).copied().ok_or("a scalar that exists")
    }

    /// The bits encode a number of its dtype.
    pub fn holds(&self, bits: u64) -> Checked {
        let (dtype, float) = (self.dtype, f32::from_bits(bits as u32));
        let again = if dtype.is_float() { dtype.encode_float(float.into()) } else { dtype.encode_integer(bits as _) };
        require(again == bits || (dtype.is_float() && float.is_nan()), "a number of its dtype")
    }

    pub fn dtype_of(&self, operands: &[&Node]) -> Checked {
        require(operands.iter().all(|x| x.dtype == self.dtype), "operands of its own dtype")
    }

    pub fn keeps_dtype(&self) -> Checked {
        self.dtype_of(self.operands)
    }

    pub fn shape_of(&self, operand: &Node) -> Checked {
        require(operand.shape == self.shape, "the shape of its operand")
    }

    pub fn broadcasts(&self) -> Checked {
        require(self.operands.iter().all(|x| broadcasts_to(&x.shape, &self.shape)), "operands that broadcast to it")
    }

    pub fn applies_function(&self, supports_dtype: bool) -> Checked {
        require(supports_dtype, "a dtype that the function takes").and(self.keeps_dtype()).and(self.broadcasts())
    }

    pub fn accumulates(&self) -> Checked {
        require(matches!(self.dtype, DType::F32 | DType::I32 | DType::I64), "f32, i32 or i64")
    }

    pub fn window(&self, window: &Window, whole: &Node, update: &Node) -> Checked {
        require(same_but(&whole.shape, &update.shape, window.axis), "the same sizes off the window's axis")?;
        let first = match window.start {
            Start::Fixed(first) => first as i128,
            Start::Moving(slot) => self.scalar(slot)?.into(),
        };
        let (count, size) = (update.shape[window.axis] as i128, whole.shape[window.axis] as i128);
        let last = first + (count - 1) * window.step as i128;
        require(window.step != 0, "a step other than zero")?;
        require(count == 0 || (first < size && (0..size).contains(&last)), "a window within the axis")
    }

    pub fn has_matmul_shapes(&self, a: &Node, b: &Node) -> bool {
        let ([x @ .., m, k], [y @ .., b_rows, n], [z @ .., rows, columns]) = (&*a.shape, &*b.shape, &*self.shape)
        else {
            return false;
        };
        k == b_rows && m == rows && n == columns && broadcasts_to(x, z) && broadcasts_to(y, z)
    }

    /// A matmul or a convolution accumulates in `f32`, and either rounds to the operands' dtype or does not round.
    pub fn gemm_dtypes(&self, a: &Node, b: &Node) -> Checked {
        let fits = a.dtype.is_float() && a.dtype == b.dtype && [a.dtype, DType::F32].contains(&self.dtype);
        require(fits, "floats of one dtype, giving that or f32")
    }

    pub fn int8_matmul(&self, a: &Node, b: &Node, scales: &[&Node]) -> Checked {
        let bytes = [a, b].iter().all(|x| matches!(x.dtype, DType::I8 | DType::U8));
        require(self.has_matmul_shapes(a, b) && bytes, "i8 or u8 [.., m, k] and [.., k, n], giving [.., m, n]")?;
        let [s, t] = scales else {
            return require(scales.is_empty() && self.dtype == DType::I32, "i32, or two scales");
        };
        let (a_k, b_k) = (a.shape.len() - 1, b.shape.len() - 2);
        let fits = same_but(&a.shape, &s.shape, a_k) && same_but(&b.shape, &t.shape, b_k);
        require(fits && s.shape[a_k] == t.shape[b_k], "scales [.., m, g] and [.., g, n]")?;
        let whole = s.shape[a_k] > 0 && a.shape[a_k].is_multiple_of(s.shape[a_k].saturating_mul(GROUP_UNIT));
        require(whole && [self.node, s, t].iter().all(|x| x.dtype == DType::F32), "f32 for groups of a multiple of 32")
    }

    pub fn convolution(&self, conv: &Conv, a: &Node, b: &Node) -> Checked {
        let [x, w, y] = conv.pass.roles(&a.shape[..], &b.shape[..], &self.shape[..]);
        slides(&conv.sliding, x, y)?;
        let groups = conv.groups as usize;
        let fits = groups > 0 && x[1].is_multiple_of(groups) && y[1].is_multiple_of(groups);
        let [height, width] = conv.sliding.kernel.map(|size| size as usize);
        require(fits && w == [y[1], x[1] / groups, height, width], "a weight that matches the channels")?;
        self.gemm_dtypes(a, b)
    }

    pub fn all_f32(&self) -> Checked {
        require(self.dtype == DType::F32, "f32").and(self.keeps_dtype())
    }

    pub fn real_fft(&self, signal: &Node, spectrum: &Node) -> Checked {
        let fits = matches!(signal.shape[..], [rows, n @ 1..=MAX_FFT] if spectrum.shape[..] == [rows, n / 2 + 1, 2]);
        self.all_f32().and(require(fits, "[rows, n] and [rows, n / 2 + 1, 2], for an n from 1 to 2^28"))
    }

    pub fn sparse_matmul(&self, [dense, index, factors]: [&Node; 3], offsets: &[&Node]) -> Checked {
        let fits = match (&dense.shape[..], &index.shape[..], offsets, &self.shape[..]) {
            ([_, k], [_, m], [], [rows, width]) => k == width && m == rows,
            ([_, k], [_], [offsets], [rows, width]) => k == width && offsets.shape[..] == [rows + 1],
            _ => false,
        };
        require(
            fits && factors.shape == index.shape,
            "[n, k], and entries [taps, rows] or [m] with offsets [rows + 1]",
        )?;
        let are_i32 = offsets.iter().chain([&index]).all(|x| x.dtype == DType::I32);
        require(are_i32 && self.dtype == DType::F32, "i32 positions, and f32")?;
        self.dtype_of(&[dense, factors]).and(indexable(dense.shape[0])).and(indexable(index.count()))
    }

    pub fn pooling(&self, sliding: &SlidingWindow, x: &Node, full: &Node, pooled: &Node) -> Checked {
        slides(sliding, &x.shape, &pooled.shape)?;
        require(full.shape == x.shape && pooled.shape[1] == x.shape[1], "matching images")?;
        let has_pixels = x.shape[2] > 0 && x.shape[3] > 0;
        require(has_pixels && self.dtype.is_float(), "float images with pixels").and(self.keeps_dtype())
    }
}
