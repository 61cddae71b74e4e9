//! The fused expression: its functions, its strided accesses, and its reductions.

use tefra_graph::{Binary, Compare, Reduction, Unary};
use tefra_plan::RowReduction;

use super::*;

/// Two axes that change places in memory, and the direction of each axis: forward, backward or broadcast.
type Layout = ([usize; 2], [isize; 4]);

fn layouts(may_broadcast: bool) -> impl Strategy<Value = Layout> {
    ([0..12_usize, 0..12_usize], prop::array::uniform4(select(vec![1, 1, 1, -1, isize::from(!may_broadcast)])))
}

/// The sizes and strides of a layout, and the elements that it needs.
fn laid_out(sizes: &[usize], ([first, second], directions): Layout) -> (Vec<(usize, isize)>, usize) {
    let mut order: Vec<usize> = (0..sizes.len()).rev().collect();
    order.swap(first % sizes.len(), second % sizes.len());
    let (mut dims, mut count) = (vec![(0, 0); sizes.len()], 1);
    for axis in order {
        dims[axis] = (sizes[axis], directions[axis] * count as isize);
        count *= if directions[axis] == 0 { 1 } else { sizes[axis] };
    }
    (dims, count)
}

fn check_strides(sizes: &[usize], cut: usize, layouts: [Layout; 3], across: bool) {
    let count = sizes.iter().product::<usize>();
    let axes = |dims: &[(usize, isize)]| match cut {
        0 => AxisStrides::from([strides_of(dims)]),
        _ => [strides_of(&dims[..cut]), strides_of(&dims[cut..])].into(),
    };
    let [(a, a_count), (b, b_count), (out, _)] = layouts.map(|layout| laid_out(sizes, layout));
    let mut case = Case::new(&Vec::from_iter(axes(&a).iter().map(Strides::count)));
    if cut > 0 {
        case.step.kind = KernelKind::Reduce(RowReduction { partials: 1, chunk: case.step.axes[1], across });
    }
    let (wide, narrow) = (Vec::from_iter(0..a_count as i32), Vec::from_iter((0..b_count).map(|at| at as i8)));
    let (first, second) = (case.load(DType::I32, &wide, axes(&a)), case.load(DType::I8, &narrow, axes(&b)));
    let position = case.push(Ty::I32, Kind::Position(Offset { fixed: 3, ..Offset::default() }, axes(&b)));
    let product = case.push(Ty::I32, Kind::Binary(Binary::Mul, second, position));
    let sum = case.push(Ty::I32, Kind::Binary(Binary::Add, first, product));
    let stored = case.store_at(sum, DType::I32, axes(&out), false);

    let got: Vec<i32> = case.run().get(&stored);
    let [a, b, out] = [a, b, out].map(|dims| strides_of(&dims));
    for index in 0..count {
        let at = |strides: &Strides| (strides.at(index) - strides.extent().0) as usize;
        let expected = wide[at(&a)] + i32::from(narrow[at(&b)]) * (3 + b.at(index) as i32);
        assert_eq!(got[at(&out)], expected, "at {index} of {:?}", case.step);
    }
}

proptest! {
    #![proptest_config(config(300))]

    #[test]
    fn loads_stores_and_positions_follow_any_strides(
        outer in select(&[1, 7, 70][..]),
        inner in prop::collection::vec(select(&[1, 2, 3, 5, 9, 16][..]), 0..4),
        (a, b, out) in (layouts(true), layouts(true), layouts(false)),
        (cut, across) in (0..12_usize, any::<bool>()),
    ) {
        check_strides(&[&[outer], &inner[..]].concat(), cut % (inner.len() + 1), [a, b, out], across);
    }
}

#[test]
fn a_function_follows_its_reference_and_gives_the_same_bits_in_every_lane_and_in_a_loops_tail() {
    let mut period = noise(0, 30).iter().map(|x| x * 12.0).collect::<Vec<_>>();
    period.extend([0.0, -0.0, 0.5, -2.5, 1e-40, 100.0, -100.0]);
    let x = period.repeat(301);
    for &op in Unary::ALL {
        let mut case = Case::new(&[x.len()]);
        let loaded = case.load(DType::F32, &x, dense(&[x.len()]));
        let result = case.push(Ty::F32, Kind::Unary(op, loaded));
        // Which NaN a function gives is not promised.
        let is_number = case.push(Ty::Bool, Kind::Compare(Compare::Eq, result, result));
        let result = case.push(Ty::F32, Kind::Select(is_number, result, loaded));
        let out = case.store(result, DType::F32);
        let got: Vec<f32> = case.run().get(&out);
        assert_same(&got, &got[..period.len()].repeat(301), op);
        for (&x, &got) in period.iter().zip(&got) {
            let want = op.reference()(x.into()) as f32;
            approx::assert_relative_eq!(got, if want.is_nan() { x } else { want }, epsilon = 4e-7, max_relative = 1e-6);
        }
    }
}

#[test]
fn a_scalar_operand_works_on_either_side() {
    let x = noise(0, 1500);
    let mut case = Case::new(&[x.len()]);
    let (loaded, slot) = (case.load(DType::F32, &x, dense(&[x.len()])), case.slot(0.25f32.to_bits().into()));
    let quarter = case.push(Ty::F32, Kind::Scalar(slot));
    let left = case.push(Ty::F32, Kind::Binary(Binary::Div, quarter, loaded));
    let right = case.push(Ty::F32, Kind::Binary(Binary::Sub, left, quarter));
    let less = case.push(Ty::Bool, Kind::Compare(Compare::Lt, quarter, loaded));
    let chosen = case.push(Ty::F32, Kind::Select(less, right, quarter));
    let out = case.store(chosen, DType::F32);
    let expected: Vec<f32> = x.iter().map(|&x| if 0.25 < x { 0.25 / x - 0.25 } else { 0.25 }).collect();
    assert_same(&case.run().get(&out), &expected, ());
}

#[test]
fn a_choice_by_a_comparison_with_each_rows_number_is_false_for_nan_and_may_overwrite_its_operand() {
    let period = [f32::NAN, -1.0, -0.0, 0.0, 0.5, f32::INFINITY];
    type Holds = fn(&f32, &f32) -> bool;
    let relations: [(_, Holds); 4] =
        [(Compare::Eq, f32::eq), (Compare::Ne, f32::ne), (Compare::Lt, f32::lt), (Compare::Le, f32::le)];
    for ((relation, holds), columns) in relations.into_iter().flat_map(|relation| [(relation, 12), (relation, 1500)]) {
        for is_swapped in [false, true] {
            let x = period.repeat(columns);
            let mut case = Case::new(&[x.len()]);
            let loaded = case.load(DType::F32, &x, dense(&[x.len()]));
            let bound = case.load(DType::F32, &period, [strides_of(&[(period.len(), 1), (columns, 0)])].into());
            let (a, b) = if is_swapped { (bound, loaded) } else { (loaded, bound) };
            let condition = case.push(Ty::Bool, Kind::Compare(relation, a, b));
            let chosen = case.push(Ty::F32, Kind::Select(condition, loaded, bound));
            let to = case.step.expr[loaded.index()].kind.access().unwrap().clone();
            case.step.stores.push(tefra_plan::Store { value: chosen, to: to.clone(), per_row: false });
            let expected = x.iter().enumerate().map(|(at, x)| {
                let bound = &period[at / columns];
                if if is_swapped { holds(bound, x) } else { holds(x, bound) } { *x } else { *bound }
            });
            assert_same(&case.run().get(&to), &Vec::from_iter(expected), (relation, columns, is_swapped));
        }
    }
}

#[test]
fn a_float_becomes_an_integer_as_in_rust() {
    for x in (0..=u32::MAX).step_by(1 << 14).flat_map(|bits| [bits, bits.wrapping_sub(1)]).map(f32::from_bits) {
        assert_eq!(crate::math::to_i32(x), x as i32, "{x}");
    }
}

#[test]
fn random_bits_are_those_of_the_graph() {
    let mut case = Case::new(&[5001]);
    let (position, key) = (case.push(Ty::I32, Kind::Position(Offset::default(), dense(&[5001]))), case.slot(99 << 30));
    let drawn = case.push(Ty::I32, Kind::Random(key, position));
    let out = case.store(drawn, DType::I32);
    assert_eq!(case.run().get::<u32>(&out), Vec::from_iter((0..5001).map(|at| random::bits(99 << 30, at))));
}

#[test]
fn two_buffers_can_trade_their_contents_in_place() {
    let values = [noise(0, 3000), noise(9000, 3000)];
    let mut case = Case::new(&[3000]);
    let places = values.each_ref().map(|values| case.buffer(DType::F32, values, dense(&[3000])));
    let loaded = places.each_ref().map(|place| case.push(Ty::F32, Kind::Load(place.clone())));
    case.step.stores = [0, 1].map(|at| Store { value: loaded[1 - at], to: places[at].clone(), per_row: false }).into();
    let outcome = case.run();
    assert_same(&outcome.get(&places[0]), &values[1], ());
    assert_same(&outcome.get(&places[1]), &values[0], ());
}

#[test]
fn a_choice_by_one_condition_outlasts_later_operations_and_stores() {
    let (old, other) = (noise(0, 3000), noise(9000, 3000));
    for condition in [false, true] {
        let mut case = Case::new(&[3000]);
        let (place, slot) = (case.buffer(DType::F32, &old, dense(&[3000])), case.slot(condition.into()));
        let (loaded, holds) = (case.push(Ty::F32, Kind::Load(place.clone())), case.push(Ty::Bool, Kind::Scalar(slot)));
        let negated = case.push(Ty::F32, Kind::Unary(Unary::Neg, loaded));
        let chosen = case.push(Ty::F32, Kind::Select(holds, negated, loaded));
        let start = case.load(DType::F32, &other, dense(&[3000]));
        let later = (0..4).fold(start, |x, _| case.push(Ty::F32, Kind::Unary(Unary::Neg, x)));
        case.step.stores.push(Store { value: later, to: place.clone(), per_row: false });
        let out = case.store(chosen, DType::F32);
        let outcome = case.run();
        let expected: Vec<f32> = old.iter().map(|&x| if condition { -x } else { x }).collect();
        assert_same(&outcome.get(&out), &expected, condition);
        assert_same(&outcome.get(&place), &other, condition);
    }
}

#[test]
fn a_bad_index_gathers_zero_and_the_one_at_the_least_position_is_reported() {
    let mut indices: Vec<i64> = (0..50_000).map(|at| at % 3).collect();
    (indices[20_000], indices[45_000]) = (1 << 32, -1);
    let mut case = Case::new(&[indices.len()]);
    let (index, tag) = (case.load(DType::I64, &indices, dense(&[indices.len()])), case.slot(77));
    let index = case.push(Ty::I32, Kind::Check { index, size: 3, tag });
    let from = case.floats(DType::BF16, &[1.0, 9.0, 2.0, 9.0, 3.0], [Strides::strided(indices.len(), 0)].into());
    let gathered = case.push(Ty::F32, Kind::Gather { from, index, stride: 2 });
    let out = case.store(gathered, DType::F32);
    let outcome = case.run();
    let expected = indices.iter().map(|&index| if (0..3).contains(&index) { index as f32 + 1.0 } else { 0.0 });
    assert_same(&outcome.get(&out), &Vec::from_iter(expected), ());
    assert_eq!(outcome.fault, Some(Fault { tag: 77, serial: 5, index: 1 << 32, size: 3 }));
}

fn canonical_sum(values: impl Iterator<Item = f32>, partials: usize) -> f32 {
    let mut sums = vec![0.0; partials];
    values.enumerate().for_each(|(at, value)| sums[at % partials] += value);
    while sums.len() > 1 {
        let half = sums.len() / 2;
        sums = (0..half).map(|partial| sums[partial] + sums[partial + half]).collect();
    }
    sums[0]
}

/// A step over rows whose first instruction loads `x`, given in row-major order but laid out either way.
fn over_rows(x: &[f32], [rows, length]: [usize; 2], settings: RowReduction, transposed: bool) -> (Case, Reg) {
    let mut case = Case::new(&[rows, length]);
    case.step.kind = KernelKind::Reduce(settings);
    let loaded = if transposed {
        let columns: Vec<f32> = (0..x.len()).map(|at| x[at % rows * length + at / rows]).collect();
        case.load(DType::F32, &columns, dense(&[length, rows]).iter().rev().cloned().collect())
    } else {
        case.load(DType::F32, x, dense(&[rows, length]))
    };
    (case, loaded)
}

const ROW_SHAPES: [[usize; 2]; 9] =
    [[1, 1], [700, 2], [130, 10], [67, 16], [70, 65], [9, 1000], [1, 9001], [33, 4100], [3, 128]];

fn check_row_sums(
    shape @ [rows, length]: [usize; 2],
    settings @ RowReduction { partials, chunk, .. }: RowReduction,
    transposed: bool,
) {
    let x = noise(0, rows * length);
    let (mut case, loaded) = over_rows(&x, shape, settings, transposed);
    let sum = case.push(Ty::F32, Kind::Reduce(Reduction::Sum, loaded));
    let out = case.store_at(sum, DType::F32, dense(&[rows, length.div_ceil(chunk)]), true);
    let splits = x.chunks(length).flat_map(|row| row.chunks(chunk));
    let expected: Vec<f32> = splits.map(|split| canonical_sum(split.iter().copied(), partials)).collect();
    assert_same(&case.run().get(&out), &expected, (shape, settings));
}

proptest! {
    #![proptest_config(config(100))]

    #[test]
    fn chunks_of_rows_are_summed_in_the_canonical_order_in_both_orientations(
        shape in select(&ROW_SHAPES[..]),
        partials in select(&[1, 4, 16, 16, 256][..]),
        (cut, across, transposed) in (0..3_usize, any::<bool>(), any::<bool>()),
    ) {
        let chunk = [shape[1], shape[1].div_ceil(2), 7][cut];
        check_row_sums(shape, RowReduction { partials, chunk, across }, transposed);
    }
}

#[test]
fn a_softmax_has_the_same_bits_whether_its_rows_are_held_or_streamed() {
    for (shape @ [rows, length], across) in ROW_SHAPES.into_iter().flat_map(|shape| [(shape, false), (shape, true)]) {
        let x = noise(0, rows * length);
        let (mut case, loaded) = over_rows(&x, shape, RowReduction { partials: 16, chunk: length, across }, across);
        let largest = case.push(Ty::F32, Kind::Reduce(Reduction::Max, loaded));
        let shifted = case.push(Ty::F32, Kind::Binary(Binary::Sub, loaded, largest));
        let weight = case.push(Ty::F32, Kind::Unary(Unary::Exp, shifted));
        let total = case.push(Ty::F32, Kind::Reduce(Reduction::Sum, weight));
        let share = case.push(Ty::F32, Kind::Binary(Binary::Div, weight, total));
        let (shares, maxima) =
            (case.store(share, DType::F32), case.store_at(largest, DType::F32, dense(&[rows, 1]), true));

        let largest = |row: &[f32]| row.iter().copied().fold(f32::MIN, f32::max);
        let expected = x.chunks(length).flat_map(|row| {
            let largest = largest(row);
            let weights = row.iter().map(move |x| crate::math::exp(x - largest));
            let total = canonical_sum(weights.clone(), 16);
            weights.map(move |weight| weight / total)
        });
        let outcome = case.run();
        assert_same(&outcome.get(&shares), &Vec::from_iter(expected), (shape, across));
        assert_same(&outcome.get(&maxima), &Vec::from_iter(x.chunks(length).map(largest)), (shape, across));
    }
}
