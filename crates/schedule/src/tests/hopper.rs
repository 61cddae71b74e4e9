//! Plans for a GPU that runs PTX.

use tefra_graph::AttentionResult;
use tefra_plan::{Implementation, Native};

use super::*;
use crate::tiling::large::HOPPER;

impl Script {
    fn half(&mut self, op: Op, inputs: &[NodeId], shape: &[usize]) -> NodeId {
        self.graph.push(Node { op, inputs: inputs.into(), dtype: DType::BF16, shape: shape.into() }, Site::here())
    }

    fn half_input(&mut self, shape: &[usize], start: InputStart) -> NodeId {
        self.inputs.push(InputLayout { strides: Strides::strided(shape.iter().product(), 1), start, donated: false });
        self.half(Op::Input(self.inputs.len() as u32 - 1), &[], shape)
    }

    fn gemm(&mut self, [m, n, k]: [usize; 3]) -> NodeId {
        let operands = [[m, k], [k, n]].map(|shape| self.half_input(&shape, InputStart::Zero));
        self.half(Op::Matmul, &operands, &[m, n])
    }

    fn schedule_for(&self, native: Native, outputs: &[NodeId]) -> Schedule {
        let gpu = Some(GpuLimits { native, ..HOPPER });
        schedule(self.request(outputs), &Capabilities { gpu, ..GPU }).unwrap()
    }
}

fn implementations(schedule: &Schedule) -> Vec<Implementation> {
    schedule.plan.steps.iter().map(|step| step.kind.implementation(Some(&HOPPER))).collect()
}

#[test]
fn an_epilogue_ends_before_an_operation_that_has_no_ptx_and_says_so() {
    let mut script = Script::default();
    let gemm = script.gemm([512; 3]);
    let grown = script.half(EXP, &[gemm], &[512; 2]);
    assert_eq!(implementations(&script.schedule_for(Native::Hopper, &[grown])), [Implementation::Hopper]);

    let waved = script.half(Op::Unary(Unary::Sin), &[grown], &[512; 2]);
    let schedule = script.schedule_for(Native::Hopper, &[waved]);
    assert_eq!(implementations(&schedule), [Implementation::Hopper, Implementation::Simt]);
    assert!(reasons(&schedule, Topic::Fusion).iter().any(|reason| reason.contains("PTX kernel")));
}

#[test]
fn where_the_driver_runs_no_ptx_a_gemm_is_in_spirv_and_its_decision_says_why() {
    let mut script = Script::default();
    let gemm = script.gemm([512; 3]);
    for native in [Native::TurnedOff, Native::NoExtension, Native::NoCompiler, Native::Refused] {
        let schedule = script.schedule_for(native, &[gemm]);
        assert_eq!(implementations(&schedule), [Implementation::CooperativeMatrices]);
        assert!(reasons(&schedule, Topic::Kernel)[0].ends_with(&native.to_string()), "{native:?}");
    }
}

#[test]
fn attention_copies_an_operand_that_tma_cannot_address_and_keeps_its_kernel() {
    for (start, steps) in [(InputStart::MultipleOf(8), 1), (InputStart::MultipleOf(1), 2)] {
        let (mut script, shape) = (Script::default(), [4, 128, 64]);
        let [query, key, value] =
            [start, InputStart::Zero, InputStart::Zero].map(|start| script.half_input(&shape, start));
        let scale = script.op(Op::Constant(0), &[], &[]);
        let result = AttentionResult::Output;
        let op = tefra_graph::Attention { result, causal: true, counted: false, dropout: false, masked: false };
        let output = script.half(Op::Attention(op), &[query, key, value, scale], &shape);
        let implementations = implementations(&script.schedule_for(Native::Hopper, &[output]));
        assert_eq!((implementations.len(), implementations.last()), (steps, Some(&Implementation::Hopper)));
    }
}

#[test]
fn a_gemm_sums_the_columns_of_its_result_unless_that_is_split() {
    for (sizes @ [m, n, _], sums) in [([4096, 512, 256], 1), ([2048, 1024, 100_000], 0)] {
        let mut script = Script::default();
        let gemm = script.gemm(sizes);
        let wide = script.like(Op::Cast, &[gemm]);
        let total = script.op(Op::Reduce(Reduction::Sum, AxisSet(1)), &[wide], &[n]);
        let schedule = script.schedule_for(Native::Hopper, &[gemm, total]);
        assert_eq!(schedule.plan.steps[0].column_sums(), sums, "{m}x{n}");
        assert!(sums == 0 || levels(&schedule) == [0, 1], "{:?}", schedule.plan.labels);
    }
}
