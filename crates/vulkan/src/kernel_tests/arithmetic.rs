//! Single instructions, against the host's arithmetic.

use tefra_graph::{Binary, Cost, DType, Reduction, Slot, Unary, random};
use tefra_plan::{Backend, KernelKind, Kind, Reg, RowReduction, SizeMode, Ty};

use super::{access, device, noise, run, step, to_bytes, to_floats};

const EXACT: f64 = 0.0;
const APPROXIMATE: [Unary; 3] = [Unary::FastExp, Unary::Logistic, Unary::NormalCdf];

/// Runs instructions of the registers 0 and 1, which hold the two operands, and returns the bytes of each.
fn apply(device: &dyn Backend, dtype: DType, operands: [Vec<u8>; 2], kinds: Vec<(DType, Kind)>) -> Vec<Vec<u8>> {
    let count = operands[0].len() / dtype.size();
    let whole = |buffer, dtype| access(buffer, dtype, &[(count, 1)]);
    let stores = kinds.iter().zip(2..).map(|((dtype, _), number)| (number, whole(number, *dtype))).collect();
    let loads = (0..2).map(|buffer| (dtype, Kind::Load(whole(buffer, dtype))));
    let expr = loads.chain(kinds).map(|(dtype, kind)| (Ty::from(dtype), kind)).collect();
    run(device, &step(KernelKind::Elementwise, &[count], expr, stores), SizeMode::RunTime, &operands)
}

fn special_floats() -> Vec<f32> {
    let small = [0.0, 1e-30, 1e-8, 0.29, 0.35, 0.5, 0.999_999_9, 1.0, 1.000_000_1, 1.5, 2.0, 2.5, 3.0, 9.0, 31.0, 33.0];
    let large = [88.5, 100.0, 65_519.9, 65_520.0, 16_777_215.0, 2_147_483_648.0, 9.223_372e18, f32::MAX, f32::INFINITY];
    small.into_iter().chain(large).flat_map(|x| [x, -x]).chain([f32::NAN]).collect()
}

/// Numbers of every size but subnormal, which a device may flush. The count is odd, so the kernel is quick to compile.
fn floats(seed: u64) -> Vec<f32> {
    let any = (0..4000).map(|position| f32::from_bits(random::bits(seed, position)));
    let scaled =
        [1.0, 12.0, 120.0, 1e4].into_iter().flat_map(|scale| noise(seed, 2000).into_iter().map(move |x| x * scale));
    special_floats().into_iter().chain(any.map(|x| if x.is_normal() { x } else { 1.0 })).chain(scaled).collect()
}

fn float_pairs() -> [Vec<f32>; 2] {
    let special = special_floats();
    let crossed = special.iter().flat_map(|&a| special.iter().map(move |&b| (a, b)));
    let whole_exponents = noise(3, 2001).into_iter().zip(noise(4, 2001)).map(|(a, b)| (a * 9.0, (b * 40.0).round()));
    let (a, b) = crossed.chain(floats(1).into_iter().zip(floats(2))).chain(whole_exponents).unzip();
    [a, b]
}

fn agrees(got: f32, want: f64, relative: f64) -> bool {
    let rounded = want as f32;
    got.to_bits() == rounded.to_bits()
        || got.is_nan() && want.is_nan()
        || want != 0.0 && got.abs().max(rounded.abs()) <= f32::MIN_POSITIVE
        || want != 0.0 && rounded.is_finite() && (f64::from(got) - want).abs() <= relative * want.abs()
}

#[test]
fn functions_of_one_float_are_within_a_millionth_and_have_the_special_values_of_c() {
    let Some(device) = device() else { return };
    let tolerance = |op: Unary| match op.cost() {
        _ if op == Unary::Sqrt => 2e-7,
        Cost::Trivial | Cost::Short => EXACT,
        Cost::Polynomial | Cost::Scalar => 1e-6,
    };
    let accurate = Unary::ALL.iter().filter(|op| !APPROXIMATE.contains(op));
    let cases: Vec<_> = accurate.map(|&op| (op, op.reference(), tolerance(op))).collect();
    let inputs = floats(0);
    let kinds = cases.iter().map(|case| (DType::F32, Kind::Unary(case.0, Reg(0)))).collect();
    let results = apply(device, DType::F32, [to_bytes(&inputs), to_bytes(&inputs)], kinds);
    for ((op, reference, relative), result) in cases.into_iter().zip(results) {
        for (&x, got) in inputs.iter().zip(to_floats(&result)) {
            let want = reference(x.into());
            assert!(agrees(got, want, relative), "{op:?}({x:e}) is {got:e}, not {want:e}");
        }
    }
}

#[test]
fn the_short_functions_of_activations_are_as_close_as_they_promise() {
    let Some(device) = device() else { return };
    let inputs = floats(0);
    let kinds = APPROXIMATE.map(|op| (DType::F32, Kind::Unary(op, Reg(0))));
    let results = apply(device, DType::F32, [to_bytes(&inputs), to_bytes(&inputs)], kinds.into());
    let [exp, logistic, normal] = [0, 1, 2].map(|at| to_floats(&results[at]));
    for (at, x) in inputs.into_iter().map(f64::from).enumerate() {
        assert!(agrees(exp[at], x.exp(), 1e-5), "fast_exp({x:e}) is {:e}", exp[at]);
        assert!(
            agrees(logistic[at], 1.0 / (1.0 + (-x).exp()), 1e-5) || x < -87.0 && logistic[at] < 2e-38,
            "logistic({x:e})"
        );
        let want = 0.5 * libm::erfc(-x / std::f64::consts::SQRT_2);
        assert!((f64::from(normal[at]) - want).abs() < 4e-7 || x.is_nan() && normal[at].is_nan(), "normal_cdf({x:e})");
    }
}

#[test]
fn functions_of_two_floats_agree_with_c() {
    let Some(device) = device() else { return };
    let tolerance = |op: Binary| match op {
        Binary::Rem | Binary::Copysign | Binary::Max | Binary::Min => EXACT,
        Binary::Div => 3e-7,
        // An error in the logarithm grows with the exponent, to about 90 times its size.
        Binary::Pow => 2e-5,
        _ => 1e-6,
    };
    let of_floats = Binary::ALL.iter().filter(|op| op.supports(DType::F32));
    let cases: Vec<_> = of_floats.map(|&op| (op, op.reference(), tolerance(op))).collect();
    let [a, b] = float_pairs();
    let kinds = cases.iter().map(|case| (DType::F32, Kind::Binary(case.0, Reg(0), Reg(1)))).collect();
    let results = apply(device, DType::F32, [to_bytes(&a), to_bytes(&b)], kinds);
    for ((op, reference, relative), result) in cases.into_iter().zip(results) {
        for ((&a, &b), got) in a.iter().zip(&b).zip(to_floats(&result)) {
            let want = reference(a.into(), b.into());
            assert!(agrees(got, want, relative), "{op:?}({a:e}, {b:e}) is {got:e}, not {want:e}");
        }
    }
}

#[test]
fn quotients_and_roots_that_can_be_exact_are() {
    let Some(device) = device() else { return };
    let multiples = (1..4096).flat_map(|n| [1, 3, n, 4095].map(|times| ((n * times) as f32, n as f32)));
    let equals = floats(5).into_iter().filter(|x| x.is_normal()).map(|x| (x, x));
    let (a, b): (Vec<_>, Vec<_>) = multiples.chain(equals).unzip();
    let kinds = [Kind::Binary(Binary::Div, Reg(0), Reg(1)), Kind::Unary(Unary::Sqrt, Reg(0))];
    let results = apply(device, DType::F32, [to_bytes(&a), to_bytes(&b)], kinds.map(|kind| (DType::F32, kind)).into());
    for (((a, b), quotient), root) in a.into_iter().zip(b).zip(to_floats(&results[0])).zip(to_floats(&results[1])) {
        assert_eq!(quotient, a / b, "{a} / {b}");
        assert!(a != b * b || root == b, "the root of {a} is {root}");
    }
}

#[test]
fn floats_narrow_to_the_nearest_even_and_saturate_as_integers() {
    let Some(device) = device() else { return };
    let ties =
        (0..0x8000u32).flat_map(|i| [0x3280_0000 + (i << 14 | 0x1000), 0x3280_0000 + (i << 14), i << 17 | 0x8000]);
    let inputs: Vec<_> = floats(6).into_iter().chain(ties.map(f32::from_bits).filter(|x| x.is_normal())).collect();
    let narrow = |dtype| (DType::F32, Kind::Narrow(dtype, Reg(0)));
    let convert = |dtype| (dtype, Kind::Convert(Reg(0)));
    let kinds = vec![narrow(DType::F16), narrow(DType::BF16), convert(DType::I32), convert(DType::I64)];
    let results = apply(device, DType::F32, [to_bytes(&inputs), to_bytes(&inputs)], kinds);
    let (f16s, bf16s) = (to_floats(&results[0]), to_floats(&results[1]));
    for (i, &x) in inputs.iter().enumerate() {
        assert!(agrees(f16s[i], half::f16::from_f32(x).into(), EXACT), "{x:e} as f16 is {:e}", f16s[i]);
        assert!(agrees(bf16s[i], half::bf16::from_f32(x).into(), EXACT), "{x:e} as bf16 is {:e}", bf16s[i]);
        assert_eq!(i32::from_le_bytes(results[2].as_chunks().0[i]), x as i32, "{x:e}");
        assert_eq!(i64::from_le_bytes(results[3].as_chunks().0[i]), x as i64, "{x:e}");
    }
}

#[test]
fn pairs_of_words_compute_as_i64_does() {
    type Reference = fn(i64, i64) -> i64;
    let Some(device) = device() else { return };
    let cases: [(Binary, Reference); 10] = [
        (Binary::Add, i64::wrapping_add),
        (Binary::Sub, i64::wrapping_sub),
        (Binary::Mul, i64::wrapping_mul),
        (Binary::Div, |a, b| if b == 0 { 0 } else { a.wrapping_div(b) }),
        (Binary::Rem, |a, b| if b == 0 { 0 } else { a.wrapping_rem(b) }),
        (Binary::And, |a, b| a & b),
        (Binary::Or, |a, b| a | b),
        (Binary::Xor, |a, b| a ^ b),
        (Binary::Max, i64::max),
        (Binary::Min, i64::min),
    ];
    let special =
        [0, 1, -1, i64::MIN, i64::MAX, 1 << 32, (1 << 32) - 1, (1 << 60) + (1 << 36), (1 << 60) + (1 << 36) + 1];
    let values: Vec<_> = special.into_iter().chain((0..64).map(|i| random::threefry(7, i) as i64 >> i)).collect();
    let pairs: Vec<_> = values.iter().flat_map(|&a| values.iter().map(move |&b| [a, b])).collect();
    let operands = [0, 1].map(|side| pairs.iter().flat_map(|pair| pair[side].to_le_bytes()).collect());
    let kinds = cases.iter().map(|case| (DType::I64, Kind::Binary(case.0, Reg(0), Reg(1))));
    let results = apply(device, DType::I64, operands, kinds.chain([(DType::F32, Kind::Convert(Reg(0)))]).collect());
    let converted = to_floats(&results[cases.len()]);
    for (i, &[a, b]) in pairs.iter().enumerate() {
        for ((op, reference), result) in cases.iter().zip(&results) {
            assert_eq!(i64::from_le_bytes(result.as_chunks().0[i]), reference(a, b), "{op:?}({a}, {b})");
        }
        assert_eq!(converted[i], a as f32, "{a}");
    }
}

/// Both have been wrong on lavapipe: a check among barriers, and a sign that is merged under a condition.
#[test]
fn gathered_values_can_be_raised_to_odd_powers_and_summed() {
    let Some(device) = device() else { return };
    let (table, count) = ([1.0, -2.0, 3.0, -4.0, 5.0, 6.0, 7.0], 65);
    let indices: Vec<_> = (0..count).map(|position| (position * 5 % table.len()) as f32).collect();
    let row = |buffer, stride| access(buffer, DType::F32, &[(1, 0), (count, stride)]);
    let expr = vec![
        (Ty::F32, Kind::Load(row(0, 1))),
        (Ty::I64, Kind::Convert(Reg(0))),
        (Ty::I32, Kind::Check { index: Reg(1), size: table.len(), tag: Slot(0) }),
        (Ty::F32, Kind::Gather { from: row(1, 0), index: Reg(2), stride: 1 }),
        (Ty::F32, Kind::Binary(Binary::Pow, Reg(3), Reg(0))),
        (Ty::F32, Kind::Reduce(Reduction::Sum, Reg(4))),
    ];
    let kind = KernelKind::Reduce(RowReduction { partials: 32, chunk: count, across: false });
    let step = step(kind, &[1, count], expr, vec![(4, row(2, 1)), (5, row(3, 1))]);
    let got = run(device, &step, SizeMode::RunTime, &[to_bytes(&indices), to_bytes(&table)]);
    let powers: Vec<_> = indices.iter().map(|&index| table[index as usize].powi(index as i32)).collect();
    assert_eq!(to_floats(&got[0]), powers);
    assert_eq!(to_floats(&got[1]), vec![powers.iter().sum::<f32>(); count]);
}
