//! Making, indexing, moving, showing and storing tensors.

use tefra::ErrorKind;
use tefra::index::{Ellipsis, NewAxis, slice, step};
use tefra::prelude::*;
use tefra_tests::{assert_close, device, floats, tensor};

fn assert_holds(x: &Tensor, shape: &[usize], elements: &[i64]) {
    assert_eq!((x.shape(), &x.to_vec::<i64>().unwrap()[..]), (shape, elements));
}

#[test]
fn constructors_give_pytorchs_values_and_dtypes() {
    let device = device();
    assert_holds(&Tensor::arange(3, &device), &[3], &[0, 1, 2]);
    assert_holds(&Tensor::arange_with(5, -2, -3, &device), &[3], &[5, 2, -1]);
    assert_holds(&Tensor::new([[1_i64], [2]], &device).full_like(7), &[2, 1], &[7, 7]);
    assert_eq!(Tensor::arange_with(0, 1.0, 0.25, &device).to_vec::<f32>().unwrap(), [0.0, 0.25, 0.5, 0.75]);
    assert_eq!(floats(&Tensor::linspace(0.1, 0.7, 7, &device).i(step(.., 6))), [0.1, 0.7]);
    assert_eq!(floats(&Tensor::linspace(2.0, 3.0, 1, &device)), [2.0]);
    assert_eq!(floats(&Tensor::eye(2, &device)), [1.0, 0.0, 0.0, 1.0]);
}

#[test]
fn vectors_and_slices_nest_as_arrays_do() {
    let (device, rows) = (device(), vec![[1_i64, 2], [3, 4], [5, 6]]);
    assert_holds(&Tensor::new(&rows, &device), &[3, 2], &[1, 2, 3, 4, 5, 6]);
    assert_holds(&Tensor::new([&rows[1..], &rows[..2]], &device), &[2, 2, 2], &[3, 4, 5, 6, 1, 2, 3, 4]);
    assert_holds(&Tensor::new(&rows[..0], &device), &[0, 2], &[]);
    assert_holds(&Tensor::new(vec![Vec::<i64>::new(); 2], &device), &[2, 0], &[]);
    assert_eq!(Tensor::new(vec![0.5], &device).dtype(), DType::F32);
}

#[test]
fn a_literal_on_the_left_needs_no_type_and_any_number_stands_on_the_right() {
    let x = tensor(&[2.0, 4.0], 2);
    assert_eq!(floats(&(0.5 * &x).square()), [1.0, 4.0]);
    assert_eq!(floats(&(1 - &x).abs()), [1.0, 3.0]);
    assert_eq!(floats(&((x + 1_u16 - 2_i16) * 6_u32 / 2_u64 + -1_isize)), [2.0, 8.0]);
}

#[test]
fn rand_like_stays_below_one_in_every_float_dtype() {
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        let like = Tensor::zeros([200, 200], &device()).to_dtype(dtype);
        let drawn = tefra::RandomState::new(1, 0).apply(|| like.rand_like());
        assert_eq!((drawn.shape(), drawn.dtype()), (like.shape(), dtype));
        assert!(floats(&drawn).iter().all(|value| (0.0..1.0).contains(value)), "{dtype}");
        assert_mean(&drawn, 0.5, 0.29);
    }
}

#[test]
fn dtypes_promote_by_category_then_by_rank() {
    let [vector, single] = [&[2][..], &[]].map(|shape| move |dtype| Tensor::ones(shape, &device()).to_dtype(dtype));
    assert_eq!((vector(DType::F16) * 2.5).dtype(), DType::F16);
    assert_eq!((vector(DType::F16) * single(DType::F32)).dtype(), DType::F16);
    assert_eq!((vector(DType::F16) * vector(DType::BF16)).dtype(), DType::F32);
    assert_eq!((vector(DType::I64) * single(DType::F16)).dtype(), DType::F16);
    assert_eq!((vector(DType::U8) + single(DType::I64)).dtype(), DType::U8);
    assert_eq!((vector(DType::Bool) + 1).dtype(), DType::I64);
    assert_eq!(vector(DType::I8).clamp(0, 0.5).dtype(), DType::F32);
    assert_eq!(vector(DType::Bool).square().dtype(), DType::I64);
    assert_eq!(vector(DType::U8).sum(..).dtype(), DType::I64);
}

#[test]
fn every_dtype_is_sorted_gathered_joined_and_reduced() {
    for &dtype in DType::ALL {
        let x = tensor(&[1.0, 0.0, 1.0, 0.0], 4).to_dtype(dtype);
        let (sorted, order) = x.sort(0);
        let joined = Tensor::cat([sorted, x.scatter(0, &order.i(..1), true), x.amax(keepdim(0))], 0);
        assert_eq!((joined.dtype(), floats(&joined)), (dtype, vec![0.0, 0.0, 1.0, 1.0, 1.0, 1.0, 1.0, 0.0, 1.0]));
    }
}

#[test]
fn indexing_follows_python() {
    let x = Tensor::arange(24, &device()).reshape([2, 3, 4]);
    assert_holds(&x.i((-1, .., -2)), &[3], &[14, 18, 22]);
    assert_holds(&x.i((0, 1..=1, slice(1, -1))), &[1, 2], &[5, 6]);
    assert_holds(&x.i((1, -1..100, step(1.., 2))), &[1, 2], &[21, 23]);
    assert_holds(&x.i((Ellipsis, 0, NewAxis, ..=-4)), &[2, 1, 1], &[0, 12]);
    assert_holds(&x.i(5..), &[0, 3, 4], &[]);
    let ends = Tensor::new([0, -1], &device());
    assert_holds(&x.i((.., &ends, &ends)), &[2, 2], &[0, 11, 12, 23]);
    assert_holds(&x.i((&ends, ..1, ends.unsqueeze(1))), &[2, 2, 1], &[0, 12, 3, 15]);
}

#[test]
fn assignment_gives_a_new_value_and_leaves_the_old() {
    let (x, ends) = (Tensor::arange(6, &device()).reshape([2, 3]), Tensor::new([0_i64, -1], &device()));
    assert_holds(&x.slice_assign((-1, step(.., 2)), &ends), &[2, 3], &[0, 1, 2, 0, 4, -1]);
    assert_holds(&x.slice_assign((.., 1..), 9), &[2, 3], &[0, 9, 9, 3, 9, 9]);
    assert_holds(&x.slice_assign((&ends, &ends), 7), &[2, 3], &[7, 1, 2, 3, 4, 7]);
    assert_holds(&x.slice_assign(.., 1), &[2, 3], &[1; 6]);
    assert_holds(&x, &[2, 3], &[0, 1, 2, 3, 4, 5]);
}

#[test]
fn shapes_that_depend_on_values_are_read() {
    let x = Tensor::new([[3_i64, 0, 3], [0, 0, 1]], &device());
    assert_holds(&x.nonzero().unwrap(), &[3, 2], &[0, 0, 0, 2, 1, 2]);
    assert_holds(&x.index_mask(&Tensor::new([false, true], &device())).unwrap(), &[1, 3], &[0, 0, 1]);
    assert_holds(&x.masked_select(&x.gt(9)).unwrap(), &[0], &[]);
    assert_holds(&x.unique().unwrap(), &[3], &[0, 1, 3]);
    assert_holds(&x.i(..0).unique().unwrap(), &[0], &[]);
    let (_, inverse, counts) = x.unique_with_inverse_and_counts().unwrap();
    assert_holds(&inverse, &[2, 3], &[2, 0, 2, 0, 0, 1]);
    assert_holds(&counts, &[3], &[3, 1, 2]);
    let y = tensor(&[1.0, -2.0], 2).with_grad();
    assert_close(y.index_mask(&y.lt(0)).unwrap().backward().get(&y).unwrap(), &[0.0, 1.0]);
}

#[test]
fn a_gradient_crosses_back_between_devices() {
    let (cpu, x) = (Device::cpu().unwrap(), tensor(&[1.0, 2.0, 3.0, 4.0], [2, 2]).with_grad());
    let moved = x.t().to_device(&cpu);
    let gradients = (&moved * Tensor::arange(4, &cpu).reshape([2, 2])).sum(..).backward();
    assert_eq!((moved.device(), floats(&moved)), (cpu, vec![1.0, 3.0, 2.0, 4.0]));
    let gradient = gradients.get(&x).unwrap();
    assert_eq!((gradient.device(), floats(gradient)), (device(), vec![0.0, 2.0, 1.0, 3.0]));
}

/// Within five standard errors of a mean of draws.
#[track_caller]
fn assert_mean(draws: &Tensor, mean: f32, deviation: f32) {
    let values = floats(draws);
    let got = values.iter().sum::<f32>() / values.len() as f32;
    approx::assert_abs_diff_eq!(got, mean, epsilon = 5.0 * deviation / (values.len() as f32).sqrt());
}

#[test]
fn random_functions_follow_their_distributions_and_the_seed() {
    const COUNT: usize = 20_000;
    let device = device();
    tefra::seed(1);
    let normal = Tensor::randn(COUNT, &device);
    assert_mean(&normal, 0.0, 1.0);
    assert_mean(&normal.square(), 1.0, 1.42);
    assert_mean(&normal.gt(2.0), 0.02275, 0.15);
    let dice = Tensor::randint(-2, 4, COUNT, &device);
    assert_holds(&dice.unique().unwrap(), &[6], &[-2, -1, 0, 1, 2, 3]);
    assert_mean(&dice, 0.5, 1.71);
    assert_mean(&Tensor::full(COUNT, 0.2, &device).bernoulli(), 0.2, 0.4);
    let dropped = Tensor::ones(COUNT, &device).dropout(0.75);
    assert_eq!(floats(&dropped.unique().unwrap()), [0.0, 4.0]);
    assert_mean(&dropped, 1.0, 1.74);
    let order = Tensor::randperm(100, &device);
    assert!(floats(&order.sort(0).0) == floats(&Tensor::arange(100, &device)) && !floats(&order).is_sorted());
    tefra::seed(1);
    assert_eq!(floats(&Tensor::randn(COUNT, &device)), floats(&normal));
}

#[test]
fn multinomial_draws_in_proportion_and_refuses_what_are_no_weights() {
    tefra::seed(2);
    let weights = tensor(&[1.0, 0.0, 6.0, 3.0, 0.0], 5);
    for drawn in [weights.multinomial_with(5000, true), weights.expand([5000, 5]).multinomial(1)] {
        for (index, share) in [0.1_f32, 0.0, 0.6, 0.3, 0.0].into_iter().enumerate() {
            assert_mean(&drawn.eq(index), share, (share * (1.0 - share)).sqrt());
        }
    }
    assert_holds(&weights.multinomial(3).sort(0).0, &[3], &[0, 2, 3]);
    assert_eq!(weights.multinomial(4).to_bytes().unwrap_err().kind(), ErrorKind::Fault);
    assert_eq!((weights - 0.5).multinomial(1).to_bytes().unwrap_err().kind(), ErrorKind::Fault);
}

#[test]
fn display_aligns_columns_and_shortens_what_is_large() {
    let device = device();
    let shown = format!("{:.1}", tensor(&[1.0, -20.5, f32::NAN, 4.0], [2, 2]));
    assert_eq!(shown, format!("[[  1.0, -20.5],\n [  NaN,   4.0]]\nf32[2, 2] on {device}"));
    assert_eq!(tensor(&[2.5e-7], ()).to_string(), format!("2.5000e-7 f32[] on {device}"));
    assert_eq!(Tensor::zeros(0, &device).to_string(), format!("[] f32[0] on {device}"));
    let long = Tensor::arange(2000, &device).to_string();
    assert_eq!(long, format!("[   0,    1,    2, ..., 1997, 1998, 1999] i64[2000] on {device}"));
}

fn npy(descr: &str, fortran_order: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': '{descr}', 'fortran_order': {fortran_order}, 'shape': {shape}, }}\n");
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data].concat()
}

#[test]
fn npy_files_round_trip_and_come_in_any_order() {
    let (folder, device) = (tempfile::tempdir().unwrap(), device());
    let path = folder.path().join("x.npy");
    for &dtype in DType::ALL.iter().filter(|&&dtype| dtype != DType::BF16) {
        let matrix = tensor(&[0.0, 1.0, 2.0, 3.0, 4.0, 5.0], [2, 3]).to_dtype(dtype);
        for x in [matrix.t(), matrix.i((1, 1)), matrix.i(..0)] {
            x.save_npy(&path).unwrap();
            let loaded = Tensor::load_npy(&path, &device).unwrap();
            assert_eq!((loaded.dtype(), loaded.shape(), loaded.to_bytes()), (dtype, x.shape(), x.to_bytes()));
        }
    }
    assert_eq!(Tensor::new(tefra::bf16::ONE, &device).save_npy(&path).unwrap_err().kind(), ErrorKind::Unsupported);
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 1);

    std::fs::write(&path, npy(">i8", "True", "(2, 3)", &[1, 4, 2, 5, 3, 6].map(i64::to_be_bytes).concat())).unwrap();
    assert_holds(&Tensor::load_npy(&path, &device).unwrap(), &[2, 3], &[1, 2, 3, 4, 5, 6]);
    std::fs::write(&path, npy("<f8", "False", "(1,)", &1.5_f64.to_le_bytes())).unwrap();
    assert!(Tensor::load_npy(&path, &device).unwrap_err().to_string().contains("load_npy_with"));
    assert_eq!(floats(&Tensor::load_npy_with(&path, DType::F32, &device).unwrap()), [1.5]);
}

#[test]
fn a_damaged_npy_file_is_an_error_that_names_it() {
    let folder = tempfile::tempdir().unwrap();
    let (path, whole) = (folder.path().join("damaged.npy"), npy("<f4", "False", "(2,)", &[0; 8]));
    let damaged = [
        npy("<f4", "False", "(1000000000000,)", &[0; 8]),
        npy("<f4", "False", "(4294967296, 4294967296)", &[]),
        npy("<f4", "False", &format!("{}2,{}", "(".repeat(2000), ")".repeat(2000)), &[0; 8]),
        npy("<f4", "False", "(-2,)", &[0; 8]),
        npy("|O", "False", "(1,)", &[0; 8]),
        b"\x93NUMPY\x02\x00\xff\xff\xff\xff".to_vec(),
    ];
    for file in (0..whole.len()).map(|length| whole[..length].to_vec()).chain(damaged) {
        std::fs::write(&path, file).unwrap();
        let error = Tensor::load_npy(&path, &device()).unwrap_err();
        assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains("damaged.npy"), "{error}");
    }
}
