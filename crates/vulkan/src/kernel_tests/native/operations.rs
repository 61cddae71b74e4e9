//! Every operation that an epilogue may have, on every bit pattern, against its GLSL.

use tefra_graph::{Binary, Compare, DType, Reduction, Slot, Unary};
use tefra_plan::{
    Access, Backend, Gemm, Instr, KernelKind, Kind, Offset, Reg, RowReduction, SizeMode, Step, Ty, hopper,
};

use super::{Case, Job, hopper};
use crate::kernel_tests::{access, step};

const SIDE: usize = 8192;

const FACTORS: usize = 0;
const OPERANDS: [usize; 2] = [1, 2];
const RESULTS: [usize; 2] = [3, 4];
const FOUND: usize = 5;

fn whole(buffer: usize, dtype: DType) -> Access {
    access(buffer, dtype, &[(1, 0), (SIDE, SIDE), (SIDE, 1)])
}

/// Loads of a dtype, an instruction or a few, and a store in a dtype.
struct Operation(DType, Vec<(Ty, Kind)>, DType);

fn operations() -> Vec<Operation> {
    use DType::{BF16, Bool, F16, F32, I32};
    let (a, b, mut all) = (Reg(0), Reg(1), Vec::new());
    let mut add = |from, kind, to| all.push(Operation(from, vec![(Ty::from(to), kind)], to));
    for op in [Unary::Neg, Unary::Abs, Unary::Exp, Unary::FastExp, Unary::Logistic, Unary::NormalCdf] {
        add(F32, Kind::Unary(op, a), F32);
    }
    for dtype in [F32, I32] {
        for op in [Binary::Add, Binary::Sub, Binary::Mul, Binary::Max, Binary::Min] {
            add(dtype, Kind::Binary(op, a, b), dtype);
        }
        for op in [Compare::Eq, Compare::Ne, Compare::Lt, Compare::Le] {
            add(dtype, Kind::Compare(op, a, b), Bool);
        }
        add(I32, Kind::Random(Slot(1), a), dtype);
    }
    add(F32, Kind::Binary(Binary::Div, a, b), F32);
    for half in [BF16, F16] {
        add(F32, Kind::Narrow(half, a), F32);
        add(F32, Kind::Narrow(half, a), half);
        add(half, Kind::Unary(Unary::Neg, a), F32);
        add(half, Kind::Unary(Unary::Neg, a), half);
    }
    add(I32, Kind::Convert(a), F32);
    add(Bool, Kind::Convert(a), F32);
    add(Bool, Kind::Binary(Binary::Max, a, b), Bool);
    add(Bool, Kind::Binary(Binary::Min, a, b), Bool);
    add(Bool, Kind::Select(a, b, a), Bool);
    all.push(Operation(
        F32,
        vec![(Ty::Bool, Kind::Compare(Compare::Lt, a, b)), (Ty::F32, Kind::Select(Reg(2), b, a))],
        F32,
    ));
    all
}

impl Operation {
    fn step(&self, kind: KernelKind, result: usize) -> Step {
        let Self(from, instructions, to) = self;
        let loads = OPERANDS.map(|buffer| (Ty::from(*from), Kind::Load(whole(buffer, *from))));
        step(
            kind,
            &[1, SIDE, SIDE],
            [&loads, &instructions[..]].concat(),
            vec![(1 + instructions.len(), whole(result, *to))],
        )
    }

    /// As the epilogue of a GEMM that it ignores.
    fn in_ptx(&self) -> Step {
        let factor = |axes: [(usize, usize); 2]| access(FACTORS, DType::BF16, &[(1, 0), axes[0], axes[1]]);
        let (a, b) = (factor([(SIDE, 64), (64, 1)]), factor([(64, 1), (SIDE, 64)]));
        let tile = hopper::gemm_tiles().find(|tile| tile.n == 128);
        self.step(KernelKind::Gemm(Gemm { a, b, batch: 1, k: 64, chunk: 64, tile, conv: None }), RESULTS[0])
    }

    fn in_glsl(&self) -> Step {
        let mut step = self.step(KernelKind::Elementwise, RESULTS[1]);
        let flatten = |access: &mut Access| access.axes = [tefra_plan::Strides::strided(SIDE * SIDE, 1)].into();
        step.axes = vec![SIDE * SIDE];
        flatten(&mut step.stores[0].to);
        for Instr { kind, .. } in &mut step.expr {
            if let Kind::Load(access) = kind {
                flatten(access);
            }
        }
        step
    }
}

pub(super) fn cases() -> Vec<Case> {
    let case = |operation: Operation| {
        let name = format!("{:?} from {} to {}", operation.1, operation.0, operation.2);
        Case { name, step: operation.in_ptx(), sizes: SizeMode::Specialized, scalars: Vec::new() }
    };
    operations().into_iter().map(case).collect()
}

/// Counts up from the first scalar in one operand, and draws the other.
fn fill() -> Step {
    let flat = |buffer| access(buffer, DType::I32, &[(SIDE * SIDE, 1)]);
    let position = Kind::Position(Offset::default(), flat(0).axes);
    let expr =
        [position, Kind::Scalar(Slot(0)), Kind::Binary(Binary::Add, Reg(0), Reg(1)), Kind::Random(Slot(1), Reg(2))];
    step(
        KernelKind::Elementwise,
        &[SIDE * SIDE],
        expr.map(|kind| (Ty::I32, kind)).into(),
        vec![(2, flat(OPERANDS[0])), (3, flat(OPERANDS[1]))],
    )
}

/// For each row of words, one more than the last place where the two results differ.
fn find_differences() -> Step {
    let words = |buffer| access(buffer, DType::I32, &[(SIDE, SIDE), (SIDE, 1)]);
    let integer = |kind| (Ty::I32, kind);
    let expr = vec![
        integer(Kind::Load(words(RESULTS[0]))),
        integer(Kind::Load(words(RESULTS[1]))),
        (Ty::Bool, Kind::Compare(Compare::Ne, Reg(0), Reg(1))),
        integer(Kind::Convert(Reg(2))),
        integer(Kind::Position(Offset { fixed: 1, ..Offset::default() }, words(0).axes)),
        integer(Kind::Binary(Binary::Mul, Reg(3), Reg(4))),
        integer(Kind::Reduce(Reduction::Max, Reg(5))),
    ];
    let rows = KernelKind::Reduce(RowReduction { partials: 128, chunk: SIDE, across: false });
    let mut step = step(rows, &[SIDE, SIDE], expr, vec![(6, access(FOUND, DType::I32, &[(SIDE, 1), (1, 0)]))]);
    step.stores[0].per_row = true;
    step
}

#[test]
fn every_fused_operation_has_the_bits_of_its_glsl_on_all_inputs() {
    let Some(device) = hopper() else { return };
    let mut failures = Vec::new();
    let zeros = vec![0; 4 * SIDE * SIDE];
    let mut buffers: Vec<_> = (0..=FOUND).map(|_| device.upload(&zeros).unwrap()).collect();
    for (operation, case) in operations().into_iter().zip(cases()) {
        assert!(case.step.expr.iter().all(|instr| hopper::can_fuse(&case.step.expr, instr)), "{}", case.name);
        let steps = vec![fill(), case.step, operation.in_glsl(), find_differences()];
        let job = Job::new(device, steps, SizeMode::Specialized).unwrap();
        let word = |buffer: &tefra_plan::Buffer, at: usize| {
            let mut bytes = [0; 4];
            device.download(&**buffer, 4 * at, &mut bytes).unwrap();
            u32::from_le_bytes(bytes)
        };
        let mut differences = (0..1 << 32).step_by(SIDE * SIDE).filter_map(|first| {
            job.launch(device, &buffers, &[first, 0x0123_4567_89ab_cdef]);
            let mut found = [[0; 4]; SIDE];
            device.download(&*buffers[FOUND], 0, found.as_flattened_mut()).unwrap();
            let at = found.into_iter().map(u32::from_le_bytes).max()?.checked_sub(1)? as usize;
            let [a, b, ptx, glsl] =
                [OPERANDS[0], OPERANDS[1], RESULTS[0], RESULTS[1]].map(|buffer| word(&buffers[buffer], at));
            Some(format!("{a:#x}, {b:#x} gives {ptx:#x} in PTX and {glsl:#x} in GLSL"))
        });
        if let Some(difference) = differences.next() {
            failures.push(format!("{}: {difference}; last {:?}", case.name, differences.last()));
            RESULTS.into_iter().for_each(|result| buffers[result] = device.upload(&zeros).unwrap());
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
