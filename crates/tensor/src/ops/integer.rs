//! Exact integer arithmetic: dot products of every width, and int8 matmuls and convolutions.

use tefra_graph::{DType, GROUP_UNIT, Op, Reduction, Shape};

use super::check::per_axis;
use super::linalg::matmul_batch;
use super::options::{Conv, IntegerDot, PadMode, Rounding};
use super::promotion::{common_shape, concat_shapes};
use crate::Tensor;
use crate::args::constant;
use crate::autograd::ToSave;
use crate::primitives::SliceSpec;

impl Tensor {
    #[track_caller]
    fn expect_bytes(&self, name: &str) {
        assert!(matches!(self.dtype(), DType::I8 | DType::U8), "{name}: expected i8 or u8, but got {self:?}");
    }

    /// The shape of an int8 matmul.
    #[track_caller]
    fn int8_shape(&self, name: &str, other: &Self) -> Shape {
        self.expect_bytes(name);
        other.expect_bytes(name);
        let (a, b) = (self.shape(), other.shape());
        let ([.., m, _], [.., _, n]) = (a, b) else {
            panic!("{name}: expected matrices or batches of them, but got shapes {a:?} and {b:?}")
        };
        concat_shapes(&[&matmul_batch(name, a, b), &[*m, *n]])
    }

    /// The exact `[.., m, k] @ [.., k, n]` of `i8` or `u8` operands, in `i32`, which wraps. Batch axes broadcast.
    ///
    /// It is fastest where both are contiguous along `k`, as in `x.matmul_int8(&weight.t())`.
    ///
    /// ```
    /// # use tefra_tensor::*;
    /// let device = Device::cpu()?;
    /// let (a, b) = (Tensor::new([[255_u8, 255]], &device), Tensor::new([[-128_i8], [-128]], &device));
    /// assert_eq!(a.matmul_int8(&b).item::<i32>()?, -65_280);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn matmul_int8(&self, other: &Self) -> Self {
        Self::primitive(Op::Int8Matmul, &[self, other], DType::I32, self.int8_shape("matmul_int8", other))
    }

    /// As [`Tensor::matmul_int8`], with `k` cut into equal groups that each have scales of their own: `[.., m, groups]`
    /// and `[.., groups, n]` in `f32`. The result is the `f32` sum, in ascending order, of each group's exact matmul
    /// times the product of its two scales. The group size must be a multiple of 32.
    #[track_caller]
    pub fn matmul_int8_scaled(&self, other: &Self, scales: &Self, other_scales: &Self) -> Self {
        let name = "matmul_int8_scaled";
        let (shape, k, groups) = (self.int8_shape(name, other), self.size(-1), scales.shape().last().copied());
        let Some(groups) = groups.filter(|&groups| groups > 0 && k.is_multiple_of(groups * GROUP_UNIT)) else {
            panic!("{name}: scales of shape {:?} do not cut a depth of {k} into multiples of 32", scales.shape())
        };
        for (scales, operand, axis) in [(scales, self, self.rank() - 1), (other_scales, other, other.rank() - 2)] {
            assert!(scales.dtype() == DType::F32, "{name}: expected scales in f32, but got {scales:?}");
            scales.expect_shape(name, "scales", &operand.shape_with(axis, groups));
        }
        assert!(!Self::needs_grad(&[scales, other_scales]), "{name}: the scales can get no gradient; detach them");
        Self::primitive(Op::Int8Matmul, &[self, other, scales, other_scales], DType::F32, shape)
    }

    /// As [`Tensor::conv2d_with`] with no bias, for images and a weight that are each `i8` or `u8`: exact, in `i32`.
    ///
    /// It is fastest where the weight lies in memory with its input channels last.
    #[track_caller]
    pub fn conv2d_int8(&self, weight: &Self, options: Conv) -> Self {
        let (name, groups) = ("conv2d_int8", options.groups);
        self.expect_bytes(name);
        weight.expect_bytes(name);
        if self.rank() == 3 {
            return self.unsqueeze(0).conv2d_int8(weight, options).squeeze(0);
        }
        let (x, w) = (self.shape(), weight.shape());
        let (&[images, channels, ..], &[outputs, inputs, _, _], 4) = (x, w, x.len()) else {
            panic!(
                "{name}: expected a weight with 4 axes, and an input with as many or one fewer, but got {w:?} and {x:?}"
            )
        };
        let fits = groups > 0 && outputs.is_multiple_of(groups) && inputs * groups == channels && !w.contains(&0);
        assert!(fits, "{name}: a weight of shape {w:?} in {groups} groups does not match an input of shape {x:?}");
        let stride = per_axis(name, "stride", &options.stride, 2, 1);
        let dilation = per_axis(name, "dilation", &options.dilation, 2, 1);
        let extents = [0, 1].map(|axis| (w[2 + axis] - 1) * dilation[axis] + 1);
        let padding = match &options.padding {
            Some(padding) => per_axis(name, "padding", padding, 2, 0).into_iter().map(|size| [size; 2]).collect(),
            None => {
                assert!(stride == [1, 1], "{name}: same padding needs stride 1, not {stride:?}");
                extents.map(|extent| [(extent - 1) / 2, extent / 2]).to_vec()
            }
        };

        // Implicit im2col: the matmul reads a view of the padded images, `[images, oh, ow, channels, kh, kw]`.
        let mut windows = self.permuted(&[0, 2, 3, 1]);
        for axis in [1, 0] {
            if padding[axis] != [0, 0] {
                windows = windows.extended(1 + axis, padding[axis], PadMode::Constant(0.into()));
            }
        }
        for axis in [0, 1] {
            let Some(room) = windows.shape()[1 + axis].checked_sub(extents[axis]) else {
                panic!(
                    "{name}: a weight of shape {w:?} with dilation {dilation:?} is larger than the padded input, {x:?}"
                )
            };
            let mut shape = windows.shape_with(1 + axis, room / stride[axis] + 1);
            shape.push(extents[axis]);
            let taps = SliceSpec { step: dilation[axis] as isize, ..SliceSpec::fixed(4 + axis, 0) };
            windows =
                windows.unary_op(Op::Unfold { axis: 1 + axis, step: stride[axis] }, shape).sliced(taps, w[2 + axis]);
        }
        let (height, width, reduced_size) = (windows.shape()[1], windows.shape()[2], inputs * w[2] * w[3]);
        let windows = windows.reshaped(&[images * height * width, groups, inputs, w[2] * w[3]]).permuted(&[1, 0, 3, 2]);
        let filters =
            weight.permuted(&[0, 2, 3, 1]).reshaped(&[groups, outputs / groups, reduced_size]).permuted(&[0, 2, 1]);
        let sums = windows.reshaped(&[groups, images * height * width, reduced_size]).matmul_int8(&filters);
        sums.permuted(&[1, 0, 2]).reshaped(&[images, height, width, outputs]).permuted(&[0, 3, 1, 2])
    }

    /// The dot products along the last axis of two tensors of integers, which have one width and either signedness.
    /// The other axes broadcast. The result wraps; it has 32 bits, or 64 for operands of 64, and is unsigned if both are.
    #[track_caller]
    pub fn integer_dot(&self, other: &Self) -> Self {
        self.integer_dot_with(other, IntegerDot::new())
    }

    /// As [`Tensor::integer_dot`]: of packed bytes, into another dtype, or added to an accumulator with saturation.
    ///
    /// ```
    /// # use tefra_tensor::{options::IntegerDot, *};
    /// let device = Device::cpu()?;
    /// let (words, sum) = (Tensor::new([0x8080_8080_u32], &device), Tensor::new(i32::MAX - 5, &device));
    /// let packed = IntegerDot::new().packed([DType::I8, DType::I8]);
    /// assert_eq!(words.integer_dot_with(&words, packed.clone()).item::<i32>()?, 4 * 128 * 128);
    /// assert_eq!(words.integer_dot_with(&words, packed.accumulator(&sum)).item::<i32>()?, i32::MAX);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn integer_dot_with(&self, other: &Self, options: IntegerDot) -> Self {
        let name = "integer_dot";
        let fits =
            self.dtype().is_integer() && other.dtype().is_integer() && self.dtype().size() == other.dtype().size();
        assert!(fits, "{name}: expected integers of one width, but got {self:?} and {other:?}");
        let fits = self.rank() > 0 && self.shape().last() == other.shape().last();
        assert!(fits, "{name}: shapes {:?} and {:?} must end in equal sizes", self.shape(), other.shape());
        let (a, b) = match options.packed {
            Some([first, second]) => (self.unpacked(first), other.unpacked(second)),
            None => (self.alias(), other.alias()),
        };
        let (width, unsigned) = (a.dtype().size(), a.dtype().is_unsigned() && b.dtype().is_unsigned());
        let usual =
            [[DType::I32, DType::U32], [DType::I64, DType::U64]][usize::from(width == 8)][usize::from(unsigned)];
        let dtype = options.dtype.or(options.accumulator.as_ref().map(Self::dtype)).unwrap_or(usual);
        assert!(
            dtype.is_integer() && dtype.size() >= width && dtype.is_unsigned() == unsigned,
            "{name}: {} by {} cannot give {dtype}; the result must be as wide or wider, and unsigned only if both are",
            a.dtype(),
            b.dtype()
        );
        let shape = common_shape(name, &a.shape()[..a.rank() - 1], &b.shape()[..b.rank() - 1]);
        let dots = if width == 1 && dtype.size() < 8 {
            a.unsqueeze(-2).matmul_int8(&b.unsqueeze(-1)).reshaped(&shape)
        } else {
            let working = if dtype.size() == 8 { DType::I64 } else { DType::I32 };
            let products = a.to_dtype(working) * b.to_dtype(working);
            products.reduced(Reduction::Sum, [shape.len()].into_iter().collect(), false)
        };
        let Some(accumulator) = &options.accumulator else { return dots.to_dtype(dtype) };
        assert!(accumulator.dtype() == dtype, "{name}: expected an accumulator of {dtype}, but got {accumulator:?}");
        accumulator.expect_broadcasts_to(name, "an accumulator", &shape);
        dots.to_dtype(dtype).saturating_sum(accumulator)
    }

    /// Cuts the last axis into equal groups, and rounds each to `i8` from -127 to 127. Returns those integers, and each
    /// group's scale in `f32`, `[.., groups]`. Neither has a gradient. A group that holds a NaN gets that for its scale.
    #[track_caller]
    pub fn quantize_int8(&self, groups: usize) -> (Self, Self) {
        self.expect_float("quantize_int8");
        let (axis, shape) = (self.existing_axis("quantize_int8", -1), self.shape());
        let fits = shape[axis] > 0 && shape[axis].is_multiple_of(groups);
        assert!(fits, "quantize_int8: the last axis of shape {shape:?} does not make {groups} groups");
        let grouped = self.detach().to_f32().reshaped(&[&shape[..axis], &[groups, shape[axis] / groups]].concat());
        // Zeros must not be divided by zero.
        let scales = grouped.abs().amax(crate::keepdim(-1)).maximum(constant(1e-30)) / constant(127);
        let integers = (grouped / &scales).round().to_dtype(DType::I8).reshaped(shape);
        (integers, scales.reshaped(&self.shape_with(axis, groups)))
    }

    /// The nearest of the multiples -127 to 127 of `scale`, which broadcasts to this tensor: what quantizing to `i8` and
    /// back would give. The gradient passes straight through, except where the range is exceeded; the scale gets none.
    ///
    /// ```
    /// # use tefra_tensor::*;
    /// let device = Device::cpu()?;
    /// let x = Tensor::new([0.8_f32, 100.0], &device).with_grad();
    /// let rounded = x.fake_quantize(&Tensor::new(0.5_f32, &device));
    /// assert_eq!(rounded.to_vec::<f32>()?, [1.0, 63.5]);
    /// assert_eq!(rounded.sum(..).backward().get(&x).unwrap().to_vec::<f32>()?, [1.0, 0.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn fake_quantize(&self, scale: &Self) -> Self {
        self.expect_float("fake_quantize");
        scale.expect_float("fake_quantize");
        scale.expect_broadcasts_to("fake_quantize", "a scale", self.shape());
        assert!(!Self::needs_grad(&[scale]), "fake_quantize: the scale can get no gradient; detach it");
        let steps = (self.detach().to_f32() / scale).round();
        let saturates = steps.abs().gt(constant(127));
        let rounded = (steps.clamp(constant(-127), constant(127)) * scale).to_dtype(self.dtype());
        rounded.with_unary_grad_fn(self, ToSave::NOTHING, move |ctx| saturates.where_cond(constant(0), ctx.grad_output))
    }

    /// The four bytes of each word in turn, the lowest first.
    #[track_caller]
    fn unpacked(&self, dtype: DType) -> Self {
        let fits = self.dtype().size() == 4 && matches!(dtype, DType::I8 | DType::U8);
        assert!(
            fits,
            "integer_dot: expected words of i32 or u32 that hold i8 or u8, but got {self:?} that holds {dtype}"
        );
        let places = Self::new([1_u32, 1 << 8, 1 << 16, 1 << 24], &self.device());
        let bytes = self.to_dtype(DType::U32).unsqueeze(-1).div_with(&places, Rounding::Trunc).to_dtype(dtype);
        bytes.flatten(-2, -1)
    }

    /// The sum of integers of one dtype, or the end of its range that the sum lies beyond.
    #[track_caller]
    fn saturating_sum(&self, other: &Self) -> Self {
        let (dtype, sum) = (self.dtype(), self + other);
        let end = |bits: i64| Self::filled(bits.into(), true, dtype, &[], self.device());
        if dtype.is_unsigned() {
            return sum.lt(self).where_cond(end(-1), &sum);
        }
        let (least, falls) = (-1 << (8 * dtype.size() - 1), other.lt(constant(0)));
        sum.lt(self).ne(&falls).where_cond(falls.where_cond(end(least), end(!least)), &sum)
    }
}
