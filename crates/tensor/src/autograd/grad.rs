//! Differentiation with more control than `backward` gives: `torch.autograd.grad` and `torch.autograd.Function`.

use super::engine::{BackwardOptions, Root, root, run_backward};
use super::node::ToSave;
use crate::{Gradients, Tensor};

/// Gradients for chosen inputs, of several results or of one with many elements, and of higher order.
///
/// Unlike [`Tensor::backward`], it retains the saved tensors until the last handle to a result is dropped.
///
/// ```
/// # use tefra_tensor::{Device, Grad, Tensor};
/// let x = Tensor::from_slice(&[3.0_f32], 1, &Device::cpu()?).with_grad();
/// let [slope] = Grad::of(&(&x * &x * &x)).differentiable().wrt([&x]);
/// let [curvature] = Grad::of(&slope).wrt([&x]);
/// assert_eq!((slope.item::<f32>()?, curvature.item::<f32>()?), (27.0, 18.0));
/// # Ok::<(), tefra_tensor::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Grad {
    roots: Vec<Root>,
    differentiable: bool,
    allow_unused: bool,
}

impl Grad {
    /// Differentiates a result with one element.
    #[track_caller]
    pub fn of(result: &Tensor) -> Self {
        Self { roots: vec![root("grad", result, None)], differentiable: false, allow_unused: false }
    }

    /// Differentiates `sum(result * cotangent)`.
    #[track_caller]
    pub fn weighted(result: &Tensor, cotangent: &Tensor) -> Self {
        Self { roots: Vec::new(), differentiable: false, allow_unused: false }.and(result, cotangent)
    }

    /// Adds `sum(result * cotangent)` to what is differentiated.
    #[track_caller]
    pub fn and(mut self, result: &Tensor, cotangent: &Tensor) -> Self {
        self.roots.push(root("grad", result, Some(cotangent)));
        self
    }

    /// Lets the gradients be differentiated in their turn: PyTorch's `create_graph`.
    pub fn differentiable(self) -> Self {
        Self { differentiable: true, ..self }
    }

    /// Gives zeros for an input on which the results do not depend, where there would be a panic.
    pub fn allow_unused(self) -> Self {
        Self { allow_unused: true, ..self }
    }

    fn options(&self, stop_at: u64) -> BackwardOptions {
        BackwardOptions { retain_graph: true, create_graph: self.differentiable, stop_at, ..BackwardOptions::default() }
    }

    /// The gradients of every parameter and leaf.
    #[track_caller]
    pub fn all(self) -> Gradients {
        let options = self.options(0);
        Gradients::collect(self.roots, options)
    }

    /// The gradient for each of these tensors, which may be leaves or intermediate results.
    #[track_caller]
    pub fn wrt<const N: usize>(self, inputs: [&Tensor; N]) -> [Tensor; N] {
        self.wrt_slice(&inputs).try_into().expect("there is a gradient for each input")
    }

    /// As [`Grad::wrt`], for a number of inputs that is not known when compiling.
    #[track_caller]
    pub fn wrt_slice(self, inputs: &[&Tensor]) -> Vec<Tensor> {
        let mut sequence_nrs = Vec::new();
        for (number, input) in inputs.iter().enumerate() {
            let Some(node) = &input.grad_node else {
                panic!("grad: input {number}, {input:?}, requires no gradient; make it with with_grad")
            };
            sequence_nrs.push(node.sequence_nr);
        }
        let mut found = vec![None; inputs.len()];
        let options = self.options(sequence_nrs.iter().copied().min().unwrap_or(u64::MAX));
        run_backward(self.roots, options, |node, gradient| {
            let slots =
                found.iter_mut().zip(&sequence_nrs).filter(|(_, sequence_nr)| **sequence_nr == node.sequence_nr);
            slots.for_each(|(slot, _)| *slot = Some(gradient.clone()));
        });
        if let Some(number) = found.iter().position(Option::is_none).filter(|_| !self.allow_unused) {
            panic!(
                "grad: the result does not depend on input {number}, {:?}; call allow_unused to get zeros",
                inputs[number]
            );
        }
        found.into_iter().zip(inputs).map(|(gradient, input)| gradient.unwrap_or_else(|| input.zeros_like())).collect()
    }
}

impl std::fmt::Debug for Grad {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Grad").field("differentiable", &self.differentiable).finish_non_exhaustive()
    }
}

/// Computes `forward(inputs)`, and differentiates it by `backward(gradient, inputs, output)`, which returns a gradient in
/// the shape of each input. A `backward` that is written in tensor operations can be differentiated again.
///
/// ```
/// # use tefra_tensor::{Device, Tensor, custom_gradient};
/// let x = Tensor::from_slice(&[1.4_f32], 1, &Device::cpu()?).with_grad();
/// let straight_through = custom_gradient([&x], |[x]| x.round(), |gradient, _, _| [gradient.clone()]);
/// assert_eq!(straight_through.backward().get(&x).unwrap().item::<f32>()?, 1.0);
/// # Ok::<(), tefra_tensor::Error>(())
/// ```
///
/// # Panics
/// If `forward` uses a tensor that requires a gradient and is not among the inputs, since it would get none.
#[track_caller]
pub fn custom_gradient<const N: usize>(
    inputs: [&Tensor; N],
    forward: impl FnOnce([Tensor; N]) -> Tensor,
    backward: impl Fn(&Tensor, [Tensor; N], &Tensor) -> [Tensor; N] + Send + Sync + 'static,
) -> Tensor {
    let (output, at) = (forward(inputs.map(Tensor::detach)), std::panic::Location::caller());
    assert!(
        !output.requires_grad(),
        "custom_gradient: the function uses a tensor that requires a gradient but is not among the inputs"
    );
    output.with_grad_fn(&inputs, ToSave::ALL, move |ctx| {
        let gradients = backward(ctx.grad_output, std::array::from_fn(|number| ctx.input(number)), &ctx.output());
        ctx.grad_inputs(|number| {
            let (got, want) = (gradients[number].shape(), ctx.input_shape(number));
            assert!(
                got == want,
                "the custom gradient at {at} gave shape {got:?} for input {number}, whose shape is {want:?}"
            );
            gradients[number].clone()
        })
    })
}
