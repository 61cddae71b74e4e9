//! Scheduling, tested with no device.

mod hopper;
mod random;

use proptest::test_runner::{Config, RngSeed};
use tefra_decisions::Topic;
use tefra_graph::{AxisSet, Binary, DType, Graph, Node, NodeId, Op, Reduction, Site, Start, Unary, Window};
use tefra_plan::{Capabilities, GpuLimits, KernelKind, Kind, Strides};

use crate::check::check;
use crate::{InputLayout, InputStart, PlanCache, Request, Schedule, ScheduleError, schedule};

const GPU: Capabilities = Capabilities {
    integers: tefra_plan::IntegerUnits::NONE,
    max_buffer_bytes: 1 << 30,
    max_elements: i32::MAX as usize,
    submission_flops: 1 << 40,
    gpu: Some(GpuLimits::MINIMUM),
};

/// A fixed seed, so that a failure repeats.
pub fn config() -> Config {
    Config { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Config::default() }
}

#[derive(Default)]
struct Script {
    graph: Graph,
    inputs: Vec<InputLayout>,
}

impl Script {
    fn op(&mut self, op: Op, inputs: &[NodeId], shape: &[usize]) -> NodeId {
        self.graph.push(Node { op, inputs: inputs.into(), dtype: DType::F32, shape: shape.into() }, Site::here())
    }

    fn input(&mut self, shape: &[usize], donated: bool) -> NodeId {
        self.inputs.push(InputLayout {
            strides: Strides::strided(shape.iter().product(), 1),
            start: InputStart::Zero,
            donated,
        });
        self.op(Op::Input(self.inputs.len() as u32 - 1), &[], shape)
    }

    /// An operation with the shape of its first operand.
    fn like(&mut self, op: Op, inputs: &[NodeId]) -> NodeId {
        let shape = self.graph[inputs[0]].shape.clone();
        self.op(op, inputs, &shape)
    }

    fn transposed(&mut self, x: NodeId) -> NodeId {
        let shape = [self.graph[x].shape[1], self.graph[x].shape[0]];
        self.op(Op::Permute([1, 0].into_iter().collect()), &[x], &shape)
    }

    fn request<'a>(&'a self, outputs: &'a [NodeId]) -> Request<'a> {
        Request { graph: &self.graph, inputs: &self.inputs, outputs }
    }

    fn schedule(&self, outputs: &[NodeId]) -> Schedule {
        schedule(self.request(outputs), &GPU).unwrap()
    }
}

const ADD: Op = Op::Binary(Binary::Add);
const EXP: Op = Op::Unary(Unary::Exp);

fn levels(schedule: &Schedule) -> Vec<u32> {
    schedule.plan.steps.iter().map(|step| step.level).collect()
}

fn reasons(schedule: &Schedule, topic: Topic) -> Vec<&str> {
    let decisions = schedule.explanation.choices.iter().map(|choice| &choice.decision);
    decisions.filter(|decision| decision.topic == topic).map(|decision| decision.because.as_str()).collect()
}

/// `count` matmuls, each of the one before.
fn chain(count: usize, side: usize) -> (Script, NodeId) {
    let mut script = Script::default();
    let weight = script.input(&[side, side], false);
    let last = (0..count).fold(weight, |x, _| script.like(Op::Matmul, &[x, weight]));
    (script, last)
}

#[test]
fn unused_and_repeated_operations_are_dropped() {
    let mut script = Script::default();
    let x = script.input(&[8, 8], false);
    let [first, second, unused] = [Op::Matmul, Op::Matmul, ADD].map(|op| script.like(op, &[x, x]));
    script.like(Op::Matmul, &[unused, x]);
    let sum = script.like(ADD, &[first, second]);
    let schedule = script.schedule(&[sum]);
    assert_eq!(schedule.plan.labels, ["matmul+add 8x8x8".into()]);
    assert_eq!(reasons(&schedule, Topic::Simplify).len(), 2);
}

#[test]
fn views_cost_no_dispatch_and_no_memory() {
    let mut script = Script::default();
    let x = script.input(&[6, 8], true);
    let turned = script.transposed(x);
    let part = script.op(Op::Slice(Window { axis: 0, start: Start::Fixed(7), step: -2 }), &[turned], &[4, 6]);
    let flat = script.op(Op::Reshape, &[part], &[24]);
    let schedule = script.schedule(&[flat]);
    assert!(schedule.plan.steps.is_empty() && schedule.allocations.is_empty());
    let output = &schedule.outputs[0];
    assert_eq!([0, 1, 6, 23].map(|position| output.offset.fixed + output.strides.at(position)), [7, 15, 5, 41]);
}

#[test]
fn an_epilogue_joins_its_gemm_through_a_transpose() {
    let mut script = Script::default();
    let (x, bias) = (script.input(&[16, 16], false), script.input(&[16], false));
    let product = script.like(Op::Matmul, &[x, x]);
    let turned = script.transposed(product);
    let shifted = script.like(ADD, &[turned, bias]);
    let result = script.like(EXP, &[shifted]);
    let schedule = script.schedule(&[result]);
    assert_eq!(schedule.plan.labels, ["matmul+add+exp 16x16x16".into()]);
    assert_eq!(schedule.allocations, [16 * 16 * 4]);
}

#[test]
fn a_softmax_is_one_reduction_kernel_with_one_store() {
    let mut script = Script::default();
    let x = script.input(&[5, 100], false);
    let largest = script.op(Op::Reduce(Reduction::Max, AxisSet(2)), &[x], &[5, 1]);
    let shifted = script.like(Op::Binary(Binary::Sub), &[x, largest]);
    let raised = script.like(EXP, &[shifted]);
    let total = script.op(Op::Reduce(Reduction::Sum, AxisSet(2)), &[raised], &[5, 1]);
    let result = script.like(Op::Binary(Binary::Div), &[raised, total]);
    let [step] = &script.schedule(&[result]).plan.steps[..] else { panic!("expected one step") };
    assert_eq!(step.expr.iter().filter(|instr| matches!(instr.kind, Kind::Reduce(..))).count(), 2);
    assert!(matches!(step.kind, KernelKind::Reduce(_)) && step.stores.len() == 1 && step.reads().count() == 1);
}

#[test]
fn sums_of_one_operand_share_a_kernel_even_when_they_are_split() {
    let mut script = Script::default();
    let (x, y) = (script.input(&[100_000, 4], false), script.input(&[100_000, 4], false));
    let product = script.like(Op::Binary(Binary::Mul), &[x, y]);
    let sums = [x, product].map(|terms| script.op(Op::Reduce(Reduction::Sum, AxisSet(1)), &[terms], &[4]));
    let schedule = script.schedule(&sums);
    assert_eq!(levels(&schedule), [0, 1, 1]);
    assert_eq!(schedule.plan.steps[0].reads().count(), 2);
}

#[test]
fn a_temporary_overwrites_an_operand_only_if_nothing_else_reads_it_then_or_later() {
    for (read_later, buffers) in [(false, 2), (true, 3)] {
        let (mut script, product) = chain(1, 64);
        let largest = script.op(Op::Reduce(Reduction::Max, AxisSet(2)), &[product], &[64, 1]);
        let shifted = script.like(Op::Binary(Binary::Sub), &[product, largest]);
        let result = script.like(Op::Matmul, &[shifted, if read_later { product } else { shifted }]);
        assert_eq!(script.schedule(&[result]).allocations.iter().sum::<usize>(), buffers * 64 * 64 * 4);
    }
}

#[test]
fn a_refused_fusion_gives_its_reason() {
    let (mut script, product) = chain(1, 8);
    let turned = script.transposed(product);
    let symmetric = script.like(ADD, &[product, turned]);
    let schedule = script.schedule(&[symmetric]);
    assert_eq!(levels(&schedule), [0, 1]);
    assert!(reasons(&schedule, Topic::Fusion).iter().any(|reason| reason.contains("other positions")));
}

#[test]
fn independent_work_shares_a_level() {
    let mut script = Script::default();
    let inputs = [0; 3].map(|_| script.input(&[8, 8], false));
    let squares = inputs.map(|x| script.like(Op::Matmul, &[x, x]));
    let fourths = squares.map(|x| script.like(Op::Matmul, &[x, x]));
    let schedule = script.schedule(&fourths);
    assert_eq!(levels(&schedule), [0, 0, 0, 1, 1, 1]);
    assert_eq!(schedule.plan.batches.len(), 1);
}

#[test]
fn a_gemm_is_launched_before_the_small_kernels_of_its_level() {
    let mut script = Script::default();
    let x = script.input(&[8, 8], false);
    let outputs = [script.like(EXP, &[x]), script.like(Op::Matmul, &[x, x])];
    assert_eq!(script.schedule(&outputs).plan.labels, ["matmul 8x8x8".into(), "exp 64".into()]);
}

#[test]
fn a_chain_needs_scratch_memory_for_two_links() {
    let (script, last) = chain(20, 64);
    assert_eq!(script.schedule(&[last]).allocations, [64 * 64 * 4, 2 * 64 * 64 * 4]);
}

#[test]
fn scratch_memory_is_cut_at_the_largest_allocation() {
    let (script, last) = chain(20, 64);
    let schedule = schedule(script.request(&[last]), &Capabilities { max_buffer_bytes: 64 * 64 * 4, ..GPU }).unwrap();
    assert_eq!(schedule.allocations, [64 * 64 * 4; 3]);
}

#[test]
fn no_part_of_a_dispatch_is_longer_than_a_submission_and_the_parts_cover_its_grid() {
    let (script, last) = chain(2, 16_384);
    let schedule = script.schedule(&[last]);
    for (step, facts) in schedule.plan.steps.iter().zip(&schedule.explanation.steps) {
        assert!(step.parts > 1 && facts.flops <= step.parts as u64 * GPU.submission_flops);
        let slices = (0..step.parts).flat_map(|part| step.pieces(part)).flat_map(|piece| piece.workgroups(1000));
        assert!(slices.eq(0..1000));
    }
    assert!(schedule.plan.submissions().all(|(steps, _)| steps.len() == 1));
}

#[test]
fn long_work_is_split_into_submissions() {
    let (script, last) = chain(200, 4096);
    let schedule = script.schedule(&[last]);
    let flops = |batch: &std::ops::Range<usize>| {
        schedule.explanation.steps[batch.clone()].iter().map(|step| step.flops).sum::<u64>()
    };
    assert!(schedule.plan.batches.iter().all(|batch| flops(batch) <= GPU.submission_flops));
    assert!(schedule.plan.batches.iter().cloned().flatten().eq(0..200));
    assert_eq!(reasons(&schedule, Topic::Batch).len(), schedule.plan.batches.len() - 1);
}

#[test]
fn a_donated_input_is_updated_in_place_unless_it_is_read_elsewhere() {
    for (donated, transposed, allocations) in [(true, false, 0), (false, false, 1), (true, true, 1)] {
        let mut script = Script::default();
        let x = script.input(&[8, 8], donated);
        let other = if transposed { script.transposed(x) } else { script.like(EXP, &[x]) };
        let sum = script.like(ADD, &[x, other]);
        assert_eq!(script.schedule(&[sum]).allocations.len(), allocations, "{donated} {transposed}");
    }
}

#[test]
fn an_update_stays_whole_when_it_waits_for_a_check() {
    let mut script = Script::default();
    let [x, weight, moment] = [false, true, true].map(|donated| script.input(&[8, 8], donated));
    let mut integers = |op, inputs: &[NodeId]| {
        script.graph.push(Node { op, inputs: inputs.into(), dtype: DType::I32, shape: [8][..].into() }, Site::here())
    };
    let labels = integers(Op::Iota, &[]);
    let checked = integers(Op::CheckIndex(4), &[labels]);
    let gradient = script.like(Op::Matmul, &[x, x]);
    let new_moment = script.like(ADD, &[moment, gradient]);
    let new_weight = script.like(ADD, &[weight, new_moment]);
    let [weight, moment] = [[new_weight, weight], [new_moment, moment]].map(|pair| script.like(Op::Commit, &pair));
    let schedule = script.schedule(&[checked, weight, moment]);
    assert_eq!(schedule.plan.labels, ["check_index+iota 8".into(), "matmul+add+commit 8x8x8".into()]);
    assert_eq!((levels(&schedule), &schedule.allocations[..]), (vec![0, 1], &[32][..]));
}

#[test]
fn a_commit_that_nothing_holds_finishes_before_its_value_is_checked() {
    let mut script = Script::default();
    let [new, old] = [(); 2].map(|()| script.input(&[8], false));
    let committed = script.like(Op::Commit, &[new, old]);
    let mut integers = |op, inputs: &[NodeId]| {
        script.graph.push(Node { op, inputs: inputs.into(), dtype: DType::I32, shape: [8][..].into() }, Site::here())
    };
    let labels = integers(Op::Cast, &[committed]);
    let checked = integers(Op::CheckIndex(4), &[labels]);
    assert_eq!(levels(&script.schedule(&[checked])), [0, 1]);
}

#[test]
fn overwriting_part_of_a_donated_input_copies_nothing() {
    let mut script = Script::default();
    let (cache, entry) = (script.input(&[4, 100, 8], true), script.input(&[4, 1, 8], false));
    let start = Start::Moving(script.graph.push_scalar(17));
    let grown = script.like(Op::Overwrite(Window { axis: 1, start, step: 1 }), &[cache, entry]);
    let schedule = script.schedule(&[grown]);
    assert!(schedule.allocations.is_empty());
    assert_eq!(schedule.plan.steps.iter().map(|step| step.axes[0]).collect::<Vec<_>>(), [32]);
    let bytes = |binding| [4 * 100 * 8 * 4, 4 * 8 * 4][binding];
    assert!(schedule.check_launch(&[99], bytes).is_ok());
    assert!(schedule.check_launch(&[100], bytes).is_err());
}

#[test]
fn a_tensor_over_the_limit_is_refused_with_both_figures() {
    let mut script = Script::default();
    let huge = script.op(Op::Constant(0), &[], &[(1 << 30) + 1]);
    let error = schedule(script.request(&[huge]), &GPU).unwrap_err();
    assert!(
        matches!(error, ScheduleError::TooLarge { required: 4_294_967_300, available: 1_073_741_824, .. }),
        "{error}"
    );
}

#[test]
fn the_checker_refuses_each_kind_of_broken_plan() {
    let (script, last) = chain(4, 16);
    let sound = script.schedule(&[last]);
    let refusal = |break_it: fn(&mut Schedule)| {
        let mut schedule = sound.clone();
        break_it(&mut schedule);
        check(&schedule, 1).unwrap_err()
    };
    assert!(refusal(|schedule| schedule.plan.steps[1].level = 0).contains("read at level 0 and written at level 0"));
    assert!(refusal(|schedule| drop(schedule.plan.steps.remove(0))).contains("never written"));
    assert!(refusal(|schedule| schedule.plan.buffers[2] = schedule.plan.buffers[1]).contains("share memory"));
    assert!(refusal(|schedule| schedule.plan.buffers[4] = schedule.plan.buffers[0]).contains("share memory"));
    assert!(refusal(|schedule| schedule.plan.steps[0].stores[0].to.offset.fixed = 1).contains("outside a buffer"));
    assert!(
        refusal(|schedule| schedule.plan.steps[0].stores[0].to.axes[1] = Strides::strided(16, 8)).contains("overlap")
    );
    assert!(refusal(|schedule| schedule.plan.steps.insert(0, schedule.plan.steps[0].clone())).contains("overlap"));
    assert!(refusal(|schedule| schedule.allocations[1] -= 1).contains("misplaced"));
}

#[test]
fn the_cache_ignores_scalars_and_says_what_else_differed() {
    let scaled = |size: usize, factor: f32| {
        let mut script = Script::default();
        let x = script.input(&[size], false);
        let slot = script.graph.push_scalar(factor.to_bits().into());
        let factor = script.op(Op::Scalar(slot), &[], &[]);
        let result = script.like(Op::Binary(Binary::Mul), &[x, factor]);
        (script, [result])
    };
    let mut cache = PlanCache::default();
    let (first, outputs) = scaled(4, 0.0);
    cache.insert(first.request(&outputs), "plan", 1000, 50_000);
    assert_eq!(cache.find(scaled(4, 1.0).0.request(&outputs)), Some(&"plan"));
    let miss = cache.explain_miss(scaled(5, 0.0).0.request(&outputs));
    assert_eq!((miss.difference.as_str(), miss.shape_changed), ("input has shape [5] where it had [4]", true));
    assert!(cache.explain_miss(first.request(&[NodeId(1), outputs[0]])).difference.contains("still held"));

    for size in 10..1000 {
        cache.insert(scaled(size, 0.0).0.request(&outputs), "other", 1000, 50_000);
    }
    assert!(cache.find(first.request(&outputs)).is_some(), "a stream of new shapes leaves a plan that recurs");
    // The cache has room for about thirty.
    let mut misses = |sizes: std::ops::Range<usize>| {
        let is_missing = |&size: &usize| {
            let script = scaled(size, 0.0).0;
            let is_missing = cache.find(script.request(&outputs)).is_none();
            is_missing.then(|| cache.insert(script.request(&outputs), "later", 1000, 50_000)).is_some()
        };
        sizes.filter(is_missing).count()
    };
    assert_eq!([(); 3].map(|()| misses(2000..2020)), [20, 19, 0], "a new loop gets in on its second round");
    for _ in 0..2 {
        misses(3000..3100);
    }
    assert!(cache.find(first.request(&outputs)).is_none(), "the least recently used plan is dropped");
    assert!((48_000..=50_000).contains(&cache.bytes()), "{}", cache.bytes());
}
