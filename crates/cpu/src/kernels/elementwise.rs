//! Element-wise steps.

use tefra_plan::{Kind, Step, Strides};

use crate::expr::CompiledExpr;
use crate::kernel::{ExprKernel, TASK, block_for, transposes};
use crate::tile::TileGrid;
use crate::view::MatrixStrides;

/// How a step's one axis becomes a matrix. An index is unravelled as `[outer, promoted, skipped, column]`, and its row
/// is `[outer, skipped, promoted]`. The iteration order is free, so the dim along which a transposed access is
/// contiguous can be made the one that runs down a block.
#[derive(Clone, Copy)]
struct IndexSplit {
    promoted: usize,
    skipped: usize,
    columns: usize,
}

impl IndexSplit {
    fn shape(self, count: usize) -> [usize; 4] {
        [count / (self.promoted * self.skipped * self.columns), self.promoted, self.skipped, self.columns]
    }

    fn grid(self, strides: &Strides) -> Option<MatrixStrides> {
        if self.columns == strides.count() {
            return Some(MatrixStrides::new(Strides::default(), strides.clone()));
        }
        let mut axes = strides.split(&self.shape(strides.count()))?;
        axes.swap(1, 2);
        Some(MatrixStrides::of(&axes))
    }

    /// The same columns, with the access contiguous down them, if its unit stride is in a dim of the rows.
    fn promoting(self, strides: &Strides) -> Option<Self> {
        strides.dims().last().filter(|inner| inner.stride.abs() > 1)?;
        let axes = strides.split(&[strides.count() / self.columns, self.columns])?;
        let (rows, columns) = (&axes[0], &axes[1]);
        let at = rows.dims().iter().position(|dim| dim.stride == 1)?;
        let skipped = rows.dims()[at + 1..].iter().map(|dim| dim.size).product();
        (columns.stride()?.abs() > 1).then_some(Self { promoted: rows.dims()[at].size, skipped, ..self })
    }
}

impl ExprKernel {
    /// The positions become a matrix whose rows end where the innermost dim of some access does. Then what is broadcast
    /// along a row or a column is computed once for it, and what is transposed is moved in square blocks.
    pub fn elementwise(step: &Step) -> (Self, CompiledExpr) {
        let count = step.axes[0];
        let loads = step.expr.iter().filter_map(|instr| instr.kind.axis_strides());
        let axis_strides: Vec<&Strides> =
            loads.chain(step.stores.iter().map(|store| &store.to.axes[..])).map(|w| &w[0]).collect();
        let fits = |split: &IndexSplit| axis_strides.iter().all(|strides| strides.splits_at(&split.shape(count)));
        let plain = |columns| IndexSplit { promoted: 1, skipped: 1, columns };
        let widths =
            axis_strides.iter().filter_map(|strides| Some(strides.dims().last()?.size)).filter(|&columns| columns >= 8);
        let mut split = widths.map(plain).filter(fits).min_by_key(|split| split.columns).unwrap_or(plain(count));
        // Of several faults, the one that is reported is the first in the order of the positions.
        if !step.expr.iter().any(|instr| matches!(instr.kind, Kind::Check { .. })) {
            split = axis_strides.iter().filter_map(|strides| split.promoting(strides)).find(fits).unwrap_or(split);
        }
        let layout = |axis_strides: &[Strides]| split.grid(&axis_strides[0]).expect("every access can be split there");

        let columns = split.columns;
        let whole = [count / columns, columns];
        let block = block_for(whole, transposes(step, layout));
        let blocks = TASK / (block[0] * block[1]);
        let tile = if block[1] == columns { [block[0] * blocks, columns] } else { [block[0], block[1] * blocks] };
        let kernel = Self { tiling: TileGrid { whole, tile }, rows: tile[0], transposed: false, cycles: 0 };
        (kernel, CompiledExpr::new(step, &layout, block, None))
    }
}
