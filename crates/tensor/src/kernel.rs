//! Operations from a user's own GLSL.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use tefra_graph::{CustomKernel, DType, KernelSource, Op, Shape};

use crate::args::resolve_shape;
use crate::autograd::ToSave;
use crate::context::SiteGuard;
use crate::{Error, Result, Sizes, Tensor, custom_gradient};

/// GLSL, with the file and the line that its compile errors should name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Glsl(KernelSource);

impl Glsl {
    /// Text that errors call `name`, and count from line 1: for `include_str!`, or for code that a program makes.
    pub fn named(name: &str, text: &str) -> Self {
        Self::at(name, 1, text)
    }

    /// The text of a file.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let bytes = std::fs::read(path).map_err(|cause| Error::io(path, cause))?;
        match std::str::from_utf8(&bytes) {
            Ok(text) if !text.contains('\0') => Ok(Self::named(&path.display().to_string(), text)),
            _ => Err(Error::invalid_file(path, "expected GLSL as UTF-8 text")),
        }
    }

    #[doc(hidden)]
    pub fn at(file: &str, line: u32, text: &str) -> Self {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        Self(KernelSource { text: text.into(), file: file.into(), line })
    }
}

type Gradient<const N: usize> = dyn Fn(&Tensor, [Tensor; N], &Tensor) -> [Tensor; N] + Send + Sync;
type CpuForm<const N: usize> = dyn Fn([&Tensor; N]) -> Tensor + Send + Sync;

/// A compute shader with `N` inputs and one result. It is compiled when it first runs, and a compile error comes from
/// the read that needed it.
#[derive(Clone)]
#[must_use]
pub struct Kernel<const N: usize> {
    code: CustomKernel,
    gradient: Option<Arc<Gradient<N>>>,
    on_cpu: Option<Arc<CpuForm<N>>>,
}

#[track_caller]
fn expect_identifier(kernel: &str, name: &str) {
    assert!(
        CustomKernel::is_identifier(name),
        "{kernel}: {name:?} cannot be a name in GLSL; expected ASCII letters and digits, with single underscores within"
    );
}

impl<const N: usize> Kernel<N> {
    /// The size of a workgroup unless [`Kernel::invocations`] sets one. Every device allows it.
    pub const DEFAULT_INVOCATIONS: usize = 128;

    /// A kernel that reports call `name`, and whose code knows its inputs by these names.
    ///
    /// # Panics
    /// If there is no input, or if their names are not distinct identifiers other than `result`.
    #[track_caller]
    pub fn new(name: &str, inputs: [&str; N], source: Glsl) -> Self {
        assert!(N > 0, "{name}: a kernel needs at least one input, which says on which device it runs");
        for (number, &input) in inputs.iter().enumerate() {
            expect_identifier(name, input);
            assert!(input != "result" && !inputs[..number].contains(&input), "{name}: the name `{input}` is taken");
        }
        let code = CustomKernel {
            name: name.into(),
            source: source.0,
            inputs: inputs.map(Arc::from).into(),
            constants: Vec::new(),
            invocations: Self::DEFAULT_INVOCATIONS as u32,
            workgroups: 0,
            flops: 0,
        };
        Self { code, gradient: None, on_cpu: None }
    }

    /// Sets the size of a workgroup, which the code has as `INVOCATIONS`.
    #[track_caller]
    pub fn invocations(mut self, count: usize) -> Self {
        self.code.invocations = self.positive("invocations", count);
        self
    }

    /// Defines a macro as an integer, or defines it anew. Each set of values is compiled on its own.
    #[track_caller]
    pub fn define(mut self, name: &str, value: i32) -> Self {
        expect_identifier(&self.code.name, name);
        self.code.constants.retain(|(other, _)| &**other != name);
        self.code.constants.push((name.into(), value));
        self
    }

    /// Differentiates it by `backward(gradient, inputs, result)`, as [`custom_gradient`] does. That may call other
    /// kernels. Without one, a gradient that reaches the kernel is a panic.
    pub fn gradient(
        self,
        backward: impl Fn(&Tensor, [Tensor; N], &Tensor) -> [Tensor; N] + Send + Sync + 'static,
    ) -> Self {
        Self { gradient: Some(Arc::new(backward)), ..self }
    }

    /// What to compute in its place on the CPU, which cannot run GLSL. Without this, running it there is an error.
    pub fn on_cpu(self, form: impl Fn([&Tensor; N]) -> Tensor + Send + Sync + 'static) -> Self {
        Self { on_cpu: Some(Arc::new(form)), ..self }
    }

    /// Records a call whose result has the shape and dtype of the first input, with an invocation for each element.
    #[track_caller]
    pub fn call(&self, inputs: [&Tensor; N]) -> Tensor {
        self.returning(inputs[0].shape()).call(inputs)
    }

    /// Starts a call whose result has this shape.
    #[track_caller]
    pub fn returning(&self, shape: impl Sizes) -> Call<'_, N> {
        let shape = resolve_shape(&self.code.name, &shape.list());
        Call { kernel: self, shape, dtype: None, workgroups: None, flops: 0 }
    }

    #[track_caller]
    fn positive(&self, what: &str, count: usize) -> u32 {
        let fits = (1..=u32::MAX as usize).contains(&count);
        assert!(fits, "{}: expected from 1 to 2^32 - 1 {what}, but got {count}", self.code.name);
        count as u32
    }
}

impl<const N: usize> fmt::Debug for Kernel<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kernel")
            .field("name", &self.code.name)
            .field("inputs", &self.code.inputs)
            .finish_non_exhaustive()
    }
}

/// One call of a [`Kernel`], before its inputs are given.
#[derive(Clone, Debug)]
#[must_use]
pub struct Call<'a, const N: usize> {
    kernel: &'a Kernel<N>,
    shape: Shape,
    dtype: Option<DType>,
    workgroups: Option<usize>,
    flops: u64,
}

impl<const N: usize> Call<'_, N> {
    /// Sets the result's dtype, which is otherwise that of the first input.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    /// Sets the number of workgroups, which is otherwise enough to give each element of the result an invocation.
    pub fn workgroups(self, count: usize) -> Self {
        Self { workgroups: Some(count), ..self }
    }

    /// Says how many arithmetic operations the call does, for the rates in reports.
    pub fn flops(self, flops: u64) -> Self {
        Self { flops, ..self }
    }

    /// Records the call.
    ///
    /// # Panics
    /// If the inputs are on several devices, or a tensor is `i64`, `u32` or `u64` or has over 2^31 - 1 elements.
    #[track_caller]
    pub fn call(self, inputs: [&Tensor; N]) -> Tensor {
        let Kernel { code, gradient, on_cpu } = self.kernel;
        let (name, dtype) = (code.name.clone(), self.dtype.unwrap_or(inputs[0].dtype()));
        let tensors = inputs.iter().zip(&code.inputs).map(|(input, name)| (&**name, input.dtype(), input.shape()));
        for (role, dtype, shape) in tensors.chain([("result", dtype, &self.shape[..])]) {
            assert!(CustomKernel::takes(dtype), "{name}: `{role}` is {dtype}, which kernels do not take; use i32");
            let fits = tefra_graph::element_count(shape).is_some_and(|count| i32::try_from(count).is_ok());
            assert!(fits, "{name}: `{role}` has shape {shape:?}, which is over the limit of 2^31 - 1 elements");
        }
        let device = inputs[0].device();
        if let Some(other) = inputs.iter().map(|input| input.device()).find(|other| *other != device) {
            panic!("{name}: the inputs are on {device} and on {other}; move one with to_device");
        }
        let _site = SiteGuard::here();
        if let Some(form) = on_cpu.as_ref().filter(|_| !device.0.is_vulkan()) {
            let result = form(inputs);
            let fits = result.dtype() == dtype && *result.shape() == *self.shape;
            assert!(fits, "{name}: its form for the CPU gave {result:?}, but the call returns {dtype}{:?}", self.shape);
            return result;
        }

        let count: usize = self.shape.iter().product();
        let workgroups = self.workgroups.unwrap_or(count.div_ceil(code.invocations as usize));
        let workgroups = if count == 0 { 0 } else { self.kernel.positive("workgroups", workgroups) };
        let op = Op::Custom(Arc::new(CustomKernel { workgroups, flops: self.flops, ..code.clone() }));
        let result = Tensor::primitive(op, &inputs.map(Tensor::detach).each_ref(), dtype, self.shape);
        if let Some(backward) = gradient.clone() {
            return custom_gradient(inputs, |_| result, move |g, inputs, result| backward(g, inputs, result));
        }
        let at = std::panic::Location::caller();
        result.with_grad_fn(&inputs, ToSave::NOTHING, move |_| {
            panic!(
                "the kernel `{name}` at {at} has no gradient; give it one with Kernel::gradient, or detach its inputs"
            )
        })
    }
}
