//! `Tensor::backward`, and the gradients that it returns.

use std::collections::BTreeMap;

use super::engine::{BackwardOptions, Root, root, run_backward};
use super::node::leaf_id;
use crate::{Operand, Tensor};

impl Tensor {
    /// The gradients of this one-element tensor for every parameter and leaf that it depends on. It frees the tensors
    /// that the forward pass saved for them.
    ///
    /// ```
    /// # use tefra_tensor::*;
    /// let x = Tensor::new([1.0, 2.0], &Device::cpu()?).with_grad();
    /// let gradients = x.square().sum(..).backward();
    /// assert_eq!(gradients.get(&x).unwrap().to_vec::<f32>()?, [2.0, 4.0]);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Panics
    /// If there is more than one element, if nothing here requires a gradient, or on a second call.
    #[track_caller]
    #[must_use = "gradients are returned, not stored: give them to an optimizer's step"]
    pub fn backward(&self) -> Gradients {
        Gradients::collect([root("backward", self, None)], BackwardOptions::default())
    }
}

/// The gradients of parameters and leaves, keyed by their identity.
#[derive(Clone, Debug, Default)]
pub struct Gradients {
    by_id: BTreeMap<u64, Tensor>,
}

/// The gradients by the ids of their leaves.
pub fn gradient_map(gradients: &mut Gradients) -> &mut BTreeMap<u64, Tensor> {
    &mut gradients.by_id
}

#[track_caller]
fn id_of(leaf: &Tensor) -> u64 {
    let Some(id) = leaf_id(leaf) else {
        panic!("only parameters and tensors from with_grad have their gradients kept, and {leaf:?} is neither")
    };
    id
}

#[track_caller]
fn check_like(name: &str, gradient: &Tensor, like: &Tensor) {
    let (shape, device) = (like.shape(), like.device());
    assert!(
        gradient.dtype().is_float() && gradient.shape() == shape && gradient.device() == device,
        "{name}: expected a gradient of floats with shape {shape:?} on {device}, but got {gradient:?}"
    );
}

impl Gradients {
    /// The gradient of a parameter's value, or of a tensor from [`Tensor::with_grad`]; `None` if the loss does not
    /// depend on it.
    ///
    /// # Panics
    /// If the tensor is not such a leaf.
    #[track_caller]
    pub fn get(&self, leaf: &Tensor) -> Option<&Tensor> {
        self.by_id.get(&id_of(leaf))
    }

    /// Sets the gradient of a leaf, and returns the one that it had.
    ///
    /// # Panics
    /// As [`Gradients::get`] does; or if the gradient is not of floats, with the leaf's shape and device.
    #[track_caller]
    pub fn insert(&mut self, leaf: &Tensor, gradient: Tensor) -> Option<Tensor> {
        check_like("insert", &gradient, leaf);
        self.by_id.insert(id_of(leaf), gradient)
    }

    /// Takes out the gradient of a leaf. It panics as [`Gradients::get`] does.
    #[track_caller]
    pub fn remove(&mut self, leaf: &Tensor) -> Option<Tensor> {
        self.by_id.remove(&id_of(leaf))
    }

    /// Multiplies every gradient by a number or a 0-dim tensor.
    #[track_caller]
    pub fn scale(&mut self, factor: impl Operand) {
        for gradient in self.by_id.values_mut() {
            let scaled = &*gradient * &factor;
            check_like("scale", &scaled, gradient);
            *gradient = scaled;
        }
    }

    /// Replaces every gradient by a function of it, as in `|gradient| gradient.clamp(-1.0, 1.0)`.
    ///
    /// # Panics
    /// If a result is not of floats, with the gradient's shape and device.
    #[track_caller]
    pub fn apply(&mut self, mut change: impl FnMut(&Tensor) -> Tensor) {
        for gradient in self.by_id.values_mut() {
            let changed = change(gradient);
            check_like("apply", &changed, gradient);
            *gradient = changed;
        }
    }

    /// The number of leaves that have a gradient.
    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    /// Whether no leaf has a gradient.
    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    /// Adds other gradients to these, as over micro-batches.
    #[track_caller]
    pub fn accumulate(&mut self, other: Self) {
        for (id, gradient) in other.by_id {
            self.add(id, &gradient);
        }
    }

    /// Runs a backward pass, and keeps the leaves' gradients.
    #[track_caller]
    pub(super) fn collect(roots: impl IntoIterator<Item = Root>, options: BackwardOptions) -> Self {
        let mut gradients = Self::default();
        run_backward(roots, options, |node, gradient| {
            if let Some(id) = node.leaf_id {
                gradients.add(id, gradient);
            }
        });
        gradients
    }

    #[track_caller]
    fn add(&mut self, id: u64, gradient: &Tensor) {
        let total = match self.by_id.get(&id) {
            Some(earlier) => earlier + gradient,
            None => gradient.clone(),
        };
        self.by_id.insert(id, total);
    }
}
