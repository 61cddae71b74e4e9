//! Properties of the plans of random graphs.

use proptest::prelude::*;
use proptest::sample::Index;

use super::*;
use crate::tiling::large::{HOPPER, LARGE};

/// The kind of an operation, its two operands among the latest values, and whether its result is an output.
type Draw = (u8, Index, Index, bool);

fn draws(count: std::ops::Range<usize>) -> impl Strategy<Value = Vec<Draw>> {
    prop::collection::vec((0..12_u8, any::<Index>(), any::<Index>(), prop::bool::weighted(0.15)), count)
}

/// A graph of square matrices, and its outputs.
fn program(draws: &[Draw], side: usize) -> (Script, Vec<NodeId>) {
    let (mut script, square) = (Script::default(), [side, side]);
    let (mut values, mut outputs) =
        ([false, true, true].map(|donated| script.input(&square, donated)).to_vec(), vec![]);
    for (kind, a, b, is_output) in draws {
        let [a, b] = [a, b].map(|index| *index.get(&values[values.len().saturating_sub(6)..]));
        let value = match kind {
            0 | 1 => script.like(ADD, &[a, b]),
            2 | 3 => script.like(EXP, &[a]),
            4 => script.like(Op::Matmul, &[a, b]),
            5 => script.transposed(a),
            6 | 7 => {
                let (axes, shape) = if *kind == 6 { (1, [1, side]) } else { (2, [side, 1]) };
                let sums = script.op(Op::Reduce(Reduction::Sum, AxisSet(axes)), &[a], &shape);
                script.like(ADD, &[b, sums])
            }
            8 => script.like(Op::Commit, &[a, b]),
            9 => script.like(Op::Opaque, &[a, b]),
            10 => {
                let row = Window { axis: 0, start: Start::Fixed(1), step: 1 };
                let part = script.op(Op::Slice(row), &[b], &[1, side]);
                script.like(Op::Overwrite(row), &[a, part])
            }
            _ => {
                let node = Node { op: Op::Cast, inputs: [b][..].into(), dtype: DType::I32, shape: square[..].into() };
                let index = script.graph.push(node, Site::here());
                script.like(Op::Gather(0), &[a, index])
            }
        };
        values.push(value);
        outputs.extend(is_output.then_some(value));
    }
    outputs.extend(values.last());
    (script, outputs)
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn every_graph_gets_a_plan_that_passes_the_checker_and_skips_no_level(
        draws in draws(1..40),
        side in prop::sample::select(&[8, 2048][..]),
        gpu in prop::sample::select(vec![None, Some(LARGE), Some(HOPPER)]),
    ) {
        let (script, outputs) = program(&draws, side);
        let mut levels = levels(&schedule(script.request(&outputs), &Capabilities { gpu, ..GPU })?);
        levels.dedup();
        prop_assert!(levels.iter().copied().eq(0..levels.len() as u32), "{levels:?}");
    }
}
