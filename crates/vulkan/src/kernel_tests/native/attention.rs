//! Each pass of attention, against the kernel that computes in `f32` throughout.

use tefra_graph::{AttentionResult, DType, Slot};
use tefra_plan::hopper::FlashTile;
use tefra_plan::{
    Access, Attention, AttentionBackward, AttentionDropout, AttentionKernel, AttentionPass, AttentionSizes, Dim,
    KernelKind, Kind, ScalarOperand, SizeMode, Ty,
};

use super::{Case, check_all, hopper, reference};
use crate::kernel_tests::{access, step};

const KEYS: usize = 1;
const VALUES: usize = 2;
const MASK: usize = 4;
const ROW_MAXES: usize = 6;
const ROW_SUMS: usize = 7;

const SCALE: Slot = Slot(0);
const VALID: Slot = Slot(1);

#[derive(Clone, Copy, Debug)]
struct Problem {
    sizes: AttentionSizes,
    dtype: DType,
    scale: f32,
    causal: bool,
    valid: Option<usize>,
    dropout: bool,
    mask: Option<DType>,
}

impl Problem {
    fn new(group: usize, [queries, keys]: [usize; 2], [head_dim, value_dim]: [usize; 2]) -> Self {
        let sizes = AttentionSizes { heads: 6 * group, group, queries, keys, head_dim, value_dim };
        Self { sizes, dtype: DType::BF16, scale: 0.5, causal: false, valid: None, dropout: false, mask: None }
    }

    /// Laid out as `[2, rows, heads of one, head_dim]`.
    fn by_head(&self, buffer: usize, [heads, rows, head_dim]: [usize; 3]) -> Access {
        let mut access = access(buffer, self.dtype, &[(heads, 0), (rows, heads / 2 * head_dim), (head_dim, 1)]);
        let dims = [(2, rows * heads / 2 * head_dim), (heads / 2, head_dim)];
        access.axes[0] = dims.into_iter().map(|(size, stride)| Dim { size, stride: stride as isize }).collect();
        access
    }

    fn case(&self, pass: AttentionPass, sizes: SizeMode) -> Case {
        let AttentionSizes { heads, queries, keys, head_dim, value_dim, .. } = self.sizes;
        let shared = self.sizes.kv_heads();
        let each_query = |buffer| access(buffer, DType::F32, &[(heads * queries, 1)]);
        let (causal, counted, dropout, masked) = (self.causal, self.valid.is_some(), self.dropout, self.mask.is_some());
        let op = tefra_graph::Attention { result: AttentionResult::Output, causal, counted, dropout, masked };
        let attention = Attention {
            pass,
            kernel: AttentionKernel::Wgmma(FlashTile::of(pass, &self.sizes, op)),
            sizes: self.sizes,
            query: self.by_head(0, [heads, queries, head_dim]),
            key: self.by_head(KEYS, [shared, keys, head_dim]),
            value: self.by_head(VALUES, [shared, keys, value_dim]),
            scale: ScalarOperand::Scalar(SCALE),
            causal: self.causal,
            valid: self.valid.map(|_| ScalarOperand::Scalar(VALID)),
            dropout: self.dropout.then(|| AttentionDropout {
                seeds: access(3, DType::I32, &[(heads * queries + keys, 1)]),
                threshold: ScalarOperand::Scalar(Slot(2)),
                keep_scale: ScalarOperand::Memory(access(9, DType::F32, &[(1, 0)])),
            }),
            mask: self.mask.map(|dtype| access(MASK, dtype, &[(heads, queries), (queries, keys), (keys, 1)])),
            backward: (pass != AttentionPass::Forward).then(|| AttentionBackward {
                gradient: self.by_head(5, [heads, queries, value_dim]),
                row_maxes: each_query(ROW_MAXES),
                row_sums: each_query(ROW_SUMS),
                deltas: each_query(8),
            }),
        };
        let results = match pass {
            AttentionPass::Forward => {
                vec![self.by_head(10, [heads, queries, value_dim]), each_query(11), each_query(12)]
            }
            AttentionPass::QueryGrad => vec![self.by_head(10, [heads, queries, head_dim])],
            _ => vec![self.by_head(10, [shared, keys, head_dim]), self.by_head(11, [shared, keys, value_dim])],
        };
        let (axes, expr) = (
            results[0].axes.iter().map(|strides| strides.count()).collect::<Vec<_>>(),
            vec![(Ty::F32, Kind::KernelOutput); results.len()],
        );
        let mut stores: Vec<_> = results.into_iter().enumerate().collect();
        if self.dropout {
            stores.push((
                0,
                access(13, self.dtype, &[(axes[0], axes[1] * (axes[2] + 1)), (axes[1], axes[2] + 1), (axes[2], 1)]),
            ));
        }
        let scalars = vec![self.scale.to_bits().into(), self.valid.unwrap_or(0) as u64, (-1_i32 << 30) as u32 as u64];
        Case {
            name: format!("{pass:?} of {self:?}, {sizes:?}"),
            step: step(KernelKind::Attention(Box::new(attention)), &axes, expr, stores),
            sizes,
            scalars,
        }
    }

    /// Row maxes that no score is far above, and NaN in every key and value that is not valid.
    fn value(&self, buffer: usize, index: usize, noise: f32) -> f32 {
        let row = |head_dim| index / (self.sizes.kv_heads() / 2 * head_dim) % self.sizes.keys;
        let is_invalid = |head_dim| self.valid.is_some_and(|valid| row(head_dim) >= valid);
        match buffer {
            KEYS if is_invalid(self.sizes.head_dim) => f32::NAN,
            VALUES if is_invalid(self.sizes.value_dim) => f32::NAN,
            MASK if self.mask != Some(DType::Bool) && noise < -0.8 => f32::NEG_INFINITY,
            ROW_MAXES => self.scale.abs() * (self.sizes.head_dim as f32).sqrt() * 1.5 + noise,
            ROW_SUMS => 200.0 + 100.0 * noise,
            _ => noise,
        }
    }
}

fn problems() -> [Problem; 16] {
    let (square, f16) = (Problem::new(1, [333; 2], [64; 2]), DType::F16);
    [
        square,
        Problem { causal: true, ..square },
        Problem { causal: true, dropout: true, ..Problem::new(1, [256; 2], [64; 2]) },
        Problem { causal: true, dtype: f16, ..Problem::new(3, [150, 421], [40, 56]) },
        Problem { causal: true, valid: Some(205), ..Problem::new(2, [70, 300], [64; 2]) },
        Problem { causal: true, valid: Some(33), scale: -0.3, ..Problem::new(1, [200, 90], [64; 2]) },
        Problem { mask: Some(DType::Bool), dropout: true, ..Problem::new(2, [131, 77], [128; 2]) },
        Problem { mask: Some(f16), dtype: f16, valid: Some(100), ..Problem::new(1, [45, 190], [96, 72]) },
        Problem { causal: true, scale: 0.3, ..Problem::new(2, [700; 2], [128; 2]) },
        Problem { causal: true, scale: 0.2, ..Problem::new(2, [290; 2], [256; 2]) },
        Problem { mask: Some(DType::F32), scale: 0.2, ..Problem::new(1, [100, 140], [192, 128]) },
        Problem { causal: true, scale: 0.3, ..Problem::new(4, [200; 2], [128; 2]) },
        Problem { mask: Some(DType::BF16), dropout: true, ..Problem::new(1, [90, 120], [64; 2]) },
        // Scores in the hundreds.
        Problem { scale: 16.0, ..square },
        // Long enough for the larger tiles.
        Problem { causal: true, dropout: true, ..Problem::new(1, [1100, 1030], [64; 2]) },
        Problem { causal: true, scale: 0.3, ..Problem::new(1, [1030, 1100], [128; 2]) },
    ]
}

fn with_problems() -> Vec<(Problem, Case)> {
    let passes = [AttentionPass::Forward, AttentionPass::QueryGrad, AttentionPass::KeyValueGrad];
    let all = problems()
        .into_iter()
        .flat_map(|problem| [SizeMode::RunTime, SizeMode::Specialized].map(|sizes| (problem, sizes)));
    all.flat_map(|(problem, sizes)| passes.map(|pass| (problem, problem.case(pass, sizes)))).collect()
}

pub(super) fn cases() -> Vec<Case> {
    with_problems().into_iter().map(|(_, case)| case).collect()
}

#[test]
fn each_pass_of_attention_agrees_with_its_spirv_reference_at_ragged_sizes() {
    let Some(device) = hopper() else { return };
    check_all(&with_problems(), |(problem, case)| {
        case.compare_with_reference(device, vec![reference(&case.step)], |buffer, index, noise| {
            problem.value(buffer as usize, index, noise)
        })
    });
}
