//! What people type first, and the names that they find.

mod advice;
mod names;

use tefra::prelude::*;
use tefra_tests::{device, floats, panic_of, tensor};

#[test]
fn masks_combine_with_rusts_operators() {
    let (a, b) = (tensor(&[1.0, 1.0, -1.0, -1.0], 4), tensor(&[1.0, -1.0, 1.0, -1.0], 4));
    assert_eq!(floats(&(a.gt(0) & b.gt(0))), [1.0, 0.0, 0.0, 0.0]);
    assert_eq!(floats(&(&a.gt(0) | &b.gt(0))), [1.0, 1.0, 1.0, 0.0]);
    let mut mask = a.gt(0) ^ b.gt(0);
    mask &= !a.gt(0);
    assert_eq!(mask.to_vec::<bool>().unwrap(), [false, false, true, false]);
    assert!(panic_of(|| &a & &b).is_some());
}

#[test]
fn an_iterator_of_tensors_has_a_sum_and_a_product_with_gradients() {
    let x = tensor(&[3.0], ()).with_grad();
    let losses = vec![x.square(), &x * 2.0, tensor(&[1.0], ())];
    assert_eq!(floats(&losses.iter().product()), [54.0]);
    let total: Tensor = losses.into_iter().sum();
    assert_eq!((floats(&total), floats(total.backward().get(&x).unwrap())), (vec![16.0], vec![8.0]));
    assert!(panic_of(|| Vec::<Tensor>::new().into_iter().sum::<Tensor>()).unwrap().0.contains("no tensor"));
}

#[test]
fn what_the_compiler_suggests_for_minus_one_among_sizes_works() {
    let x = Tensor::zeros([2, 3, 4], &device());
    assert_eq!(x.reshape([x.shape()[0], usize::MAX]).shape(), [2, 12]);
    assert_eq!(x.i((.., 1..usize::MAX)).shape(), [2, 2, 4]);
}

#[test]
fn the_prelude_has_the_options_of_operations() {
    let x = Tensor::ones([1, 1, 4, 4], &device());
    let y = x.conv2d_with(&x, None, Conv::new().padding(2)).interpolate(Resize::Size(&[2])).i((Ellipsis, NewAxis));
    assert_eq!(y.mse_loss_with(&y, Reduction::None).shape(), [1, 1, 2, 2, 1]);
}
